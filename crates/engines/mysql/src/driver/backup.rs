//! Full backups, and marks in the binlog.

use anyhow::{Result, ensure};
use ashlar_agent::{RestoreSource, Sink};
use ashlar_engine_replication::driver::{Backups, Dumped, Engine};
use ashlar_protocol::backup::Advance;
use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{MySql, archive::Cursor, import};

const SIZE: &str =
    "SELECT sum(file_size) AS bytes FROM information_schema.innodb_tablespaces WHERE space_type <> 'System'";
const SETTINGS: &str = "SELECT substring_index(@@version, '.', 2) AS series, @@disabled_storage_engines AS refused";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupMetadata {
    /// Such as 8.4.
    pub series: String,
    /// The server's `disabled_storage_engines`. Empty in an older agent's backup.
    #[serde(default)]
    pub refused_engines: String,
    /// Whether the backup is a copy of the files, and not a dump.
    #[serde(default)]
    pub is_physical: bool,
}

#[async_trait]
impl Backups for MySql {
    type Cursor = Cursor;
    const DUMP_BLOCKS_FAILOVER: bool = true;

    async fn size(&self) -> Result<u64> {
        Ok(self.maintenance.row(SIZE).await?["bytes"].parse()?)
    }

    async fn dump(&self, prefers_files: bool, sink: &mut Sink<'_>) -> Result<Dumped> {
        let obstacle = if prefers_files { self.why_not_physical().await? } else { None };
        let is_physical = prefers_files && obstacle.is_none();
        let mut notices =
            Vec::from_iter(obstacle.map(|cause| format!("It is a dump, which restores slowly, because {cause}.")));
        if is_physical {
            self.send_files(sink).await?;
        } else {
            notices.extend(self.send_dump(sink).await?);
        }
        let row = self.probe.row(SETTINGS).await?;
        let metadata =
            BackupMetadata { series: row["series"].into(), refused_engines: row["refused"].into(), is_physical };
        Ok(Dumped { metadata: json!(metadata), notices })
    }

    /// Fencing kills a server whose commits hang, and it starts again read-only.
    async fn end_writes(&self) -> Result<()> {
        if self.may_be_writable.get() {
            self.fence().await;
        }
        self.start().await
    }

    async fn mark(&self, since: Option<Cursor>) -> Result<(Timestamp, Cursor, Advance)> {
        let time = Timestamp::now();
        let (executed, history) = self.describe_primary().await?;
        // The gap must come after the import, or the full backup that follows it would lack rows.
        ensure!(history.importers.is_empty(), "{}", import::in_progress_message(&history.importers));
        self.archived.with(|archived| archived.record(since.as_ref().map(|since| &since.executed), &executed));
        let advance = match since.map(|since| since.executed) {
            // After an asynchronous failover, the archive may have what the database has lost.
            Some(stored) if !executed.contains(&stored) => Advance::Gap,
            Some(stored) if stored.contains(&executed) => Advance::None,
            Some(stored) if stored.contains(&history.purged) => Advance::Contiguous,
            _ => Advance::Gap,
        };
        Ok((time, Cursor { executed, place: None }, advance))
    }

    async fn send_log(&self, from: Cursor, to: Cursor, sink: &mut Sink<'_>) -> Result<Cursor> {
        self.send_transactions(from, &to.executed, sink).await
    }

    async fn restore(&self, source: &RestoreSource) -> Result<()> {
        self.restore_from(source).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_of_the_first_release_is_a_dump_that_refuses_no_engine() {
        let facts: BackupMetadata = serde_json::from_str(r#"{"series":"8.4"}"#).unwrap();
        assert!(facts.refused_engines.is_empty() && !facts.is_physical);
    }
}
