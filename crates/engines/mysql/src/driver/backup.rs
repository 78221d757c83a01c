//! Full backups by mysqldump, and marks in the binlog.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use anyhow::{Result, ensure};
use ashlar_agent::{RestoreSource, Sink};
use ashlar_engine_kit::driver::POLL_INTERVAL;
use ashlar_engine_replication::driver::{Backups, Engine};
use ashlar_protocol::backup::Advance;
use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::{
    process::Command,
    time::{Instant, sleep},
};

use super::{
    MySql,
    archive::Cursor,
    import, list,
    session::{ADDRESS, PORT, Session, USER, identifier, literal},
};

const DUMP: [&str; 8] = [
    "--all-databases",
    "--single-transaction",
    "--source-data=2",
    "--set-gtid-purged=ON",
    "--routines",
    "--events",
    "--triggers",
    "--hex-blob",
];
/// Writers queue up behind the lock that a dump takes for a moment.
const MAX_LOCK_SECONDS: u32 = 15;
const PREPARED_TIME: Duration = Duration::from_secs(30);
const TABLESPACES: &str = "SELECT name AS name, zip_page_size AS size FROM information_schema.innodb_tablespaces \
    WHERE space_type = 'General' AND name <> 'mysql'";
const REFERENCE_SYSTEMS: &str = "SELECT srs_id AS id, srs_name AS name, definition AS definition \
    FROM information_schema.st_spatial_reference_systems WHERE srs_id <> 0 AND NOT organization <=> 'EPSG'";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DumpMetadata {
    /// Such as 8.4. The dump has the system tables, which differ between series.
    pub series: String,
    /// The server's `disabled_storage_engines`. Empty in an older agent's backup.
    #[serde(default)]
    pub refused_engines: String,
}

/// Statements for what tables need and mysqldump leaves out. They go before the dump.
async fn preamble(session: &Session) -> Result<String> {
    let mut text = "SET sql_log_bin = 0, sql_mode = '';\n".to_owned();
    for row in session.rows(TABLESPACES).await? {
        let size = if &row["size"] == "0" { String::new() } else { format!(" FILE_BLOCK_SIZE = {}", &row["size"]) };
        text += &format!("CREATE TABLESPACE {}{size} ENGINE = InnoDB;\n", identifier(&row["name"]));
    }
    for row in session.rows(REFERENCE_SYSTEMS).await? {
        let id = &row["id"];
        let name = literal(&row["name"]);
        let definition = literal(&row["definition"]);
        text += &format!("CREATE SPATIAL REFERENCE SYSTEM IF NOT EXISTS {id} NAME {name} DEFINITION {definition};\n");
    }
    Ok(text + "SET sql_log_bin = 1, sql_mode = DEFAULT;\n")
}

impl MySql {
    pub fn client(&self, program: &str) -> Result<Command> {
        let login = format!("[client]\nuser={USER}\npassword={}\nhost={ADDRESS}\nport={PORT}\n", self.password);
        let mut command = Command::new(program);
        command.arg(format!("--defaults-file={}", self.write_private("client.cnf", &login)?));
        command.args(["--max-allowed-packet=1G", "--default-character-set=utf8mb4"]);
        Ok(command)
    }

    pub async fn series(&self) -> Result<String> {
        Ok(self.probe.row("SELECT substring_index(@@version, '.', 2) AS series").await?["series"].into())
    }

    /// Kills a dump whose FLUSH TABLES waits too long, since every writer waits behind it.
    async fn limit_lock_wait(&self) -> Result<Infallible> {
        let stuck = format!(
            "SELECT id AS id FROM information_schema.processlist \
             WHERE user = '{USER}' AND info LIKE 'FLUSH %TABLES%' AND time > {MAX_LOCK_SECONDS}"
        );
        loop {
            sleep(Duration::from_secs(2)).await;
            if let Some(row) = self.probe.rows(&stuck).await?.first() {
                self.probe.run(&format!("KILL CONNECTION {}", &row["id"])).await?;
                anyhow::bail!("a statement that has run for more than {MAX_LOCK_SECONDS} s is in the way");
            }
        }
    }

    /// Waits for prepared XA transactions to end. A dump has their GTIDs and not their rows, so the binlog could not be
    /// applied after it.
    async fn wait_for_prepared(&self) -> Result<()> {
        let prepared = || async {
            anyhow::Ok(BTreeSet::from_iter(
                self.maintenance.rows("XA RECOVER").await?.iter().map(|row| row["data"].to_owned()),
            ))
        };
        let mut left = prepared().await?;
        let started = Instant::now();
        while !left.is_empty() && started.elapsed() < PREPARED_TIME {
            sleep(25 * POLL_INTERVAL).await;
            left = &left & &prepared().await?;
        }
        let is_archived = self.context.configuration().is_some_and(|configuration| configuration.archived);
        let names = list(&Vec::from_iter(left.iter().map(|name| literal(name))));
        ensure!(
            left.is_empty() || !is_archived,
            "XA transactions stay prepared: {names}. Commit them or roll them back"
        );
        Ok(())
    }
}

#[async_trait]
impl Backups for MySql {
    type Cursor = Cursor;
    const DUMP_BLOCKS_FAILOVER: bool = true;

    async fn dump(&self, sink: &mut Sink<'_>) -> Result<Value> {
        self.wait_for_prepared().await?;
        // The snapshot does not cover the schema, so a backup lock does. The lock ends with this connection.
        let holder = self.control.another();
        let mut command = self.client("mysqldump")?;
        let id =
            holder.row("SET lock_wait_timeout = 60; LOCK INSTANCE FOR BACKUP; SELECT connection_id() AS id").await?;
        sink.send(preamble(&holder).await?.as_bytes()).await?;
        tokio::select! {
            result = sink.run(command.args(DUMP)) => result?,
            Err(error) = self.limit_lock_wait() => return Err(error),
        }
        ensure!(holder.row("SELECT connection_id() AS id").await?["id"] == id["id"], "its lock on the schema was lost");
        let refused_engines = holder.row("SELECT @@disabled_storage_engines AS refused").await?["refused"].to_owned();
        Ok(json!(DumpMetadata { series: self.series().await?, refused_engines }))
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
