//! Binary logs do not expire while a replica or the archive may lack them, and never fill more than a part of the volume.

use std::time::Duration;

use anyhow::Result;
use ashlar_engine_kit::driver::disk_space;
use ashlar_protocol::failover::Position;
use tokio::time::Instant;

use super::{MySql, VOLUME, session::literal};

/// The server starts with this off, since it would purge before the driver could check.
pub const AUTO_PURGE: &str = "binlog_expire_logs_auto_purge";
/// Binlogs may take the volume's size divided by this.
const LOG_SHARE: u64 = 4;
/// More than the time between two checks.
const MARGIN: Duration = Duration::from_secs(30);

/// How far the archive has come, judged by the cursors in its requests.
#[derive(Default)]
pub struct Archived {
    last_mark: Option<(Instant, Position)>,
    /// The archive has all that was committed before this time.
    until: Option<Instant>,
}

impl Archived {
    pub fn record(&mut self, stored: Option<&Position>, executed: &Position) {
        let last = self.last_mark.replace((Instant::now(), executed.clone()));
        if let Some((time, _)) = last.filter(|(_, mark)| stored.is_some_and(|stored| stored.contains(mark))) {
            self.until = Some(time);
        }
    }

    fn has_all_older_than(&self, age: Duration) -> bool {
        self.until.is_some_and(|until| until.elapsed() + MARGIN < age)
    }
}

/// The index of the oldest binlog to keep, or None if all may stay. The last binlog is in use, and always stays.
fn first_to_keep(sizes: &[u64], allowed: u64) -> Option<usize> {
    let mut total = 0;
    let last_to_go = sizes.iter().rposition(|size| {
        total += size;
        total > allowed
    })?;
    Some((last_to_go + 1).min(sizes.len() - 1)).filter(|first| *first > 0)
}

impl MySql {
    /// The server itself keeps a log that a connected replica is reading.
    async fn are_binlogs_needed(&self, age: Duration) -> Result<bool> {
        let Some(configuration) = self.context.configuration() else { return Ok(true) };
        let is_unarchived = configuration.archived && !self.archived.with(|archived| archived.has_all_older_than(age));
        Ok(is_unarchived || self.senders().await?.len() + 1 < configuration.replicas.len())
    }

    pub async fn limit_binlogs(&self, is_primary: bool) -> Result<()> {
        let current = self
            .maintenance
            .row(&format!("SELECT @@{AUTO_PURGE} AS purges, @@binlog_expire_logs_seconds AS age"))
            .await?;
        let is_needed = is_primary && self.are_binlogs_needed(Duration::from_secs(current["age"].parse()?)).await?;
        let may_purge = !is_needed && !self.options()?.is_off(AUTO_PURGE);
        if may_purge != (&current["purges"] == "1") {
            self.maintenance.run(&format!("SET GLOBAL {AUTO_PURGE} = {may_purge}")).await?;
        }
        let allowed = disk_space(&self.context.path(VOLUME)).map_or(u64::MAX, |(size, _)| size / LOG_SHARE);
        let logs = self.maintenance.rows("SHOW BINARY LOGS").await?;
        let sizes = Vec::from_iter(logs.iter().map(|log| log["File_size"].parse().unwrap_or(0)));
        if let Some(first) = first_to_keep(&sizes, allowed) {
            self.maintenance.run(&format!("PURGE BINARY LOGS TO {}", literal(&logs[first]["Log_name"]))).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{super::history::parse, *};

    #[test]
    fn the_oldest_logs_go_until_the_rest_fit() {
        assert_eq!(
            [100, 30, 29, 5].map(|allowed| first_to_keep(&[10, 10, 10], allowed)),
            [None, None, Some(1), Some(2)]
        );
        assert_eq!(first_to_keep(&[10], 5), None);
    }

    #[test]
    fn no_log_expires_before_the_archive_has_stored_what_it_was_last_told_of() {
        let mut archived = Archived::default();
        let may_expire = [("a:1-2", "a:1-5"), ("a:1-4", "a:1-9"), ("a:1-9", "a:1-12")].map(|(stored, executed)| {
            archived.record(parse(stored).ok().as_ref(), &parse(executed).unwrap());
            archived.has_all_older_than(10 * MARGIN)
        });
        assert_eq!(may_expire, [false, false, true]);
        assert!(!archived.has_all_older_than(MARGIN));
    }
}
