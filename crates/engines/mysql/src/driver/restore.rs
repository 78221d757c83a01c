//! Fills a volume from a backup or a volume snapshot, and applies the binlog that came after it.

use std::time::Duration;

use anyhow::{Result, ensure};
use ashlar_agent::{RestoreSource, Signal, output};
use ashlar_engine_kit::driver::{POLL_INTERVAL, remove_file, remove_folder};
use ashlar_protocol::failover::Position;
use jiff::Timestamp;
use tokio::{
    process::Command,
    time::{Instant, sleep},
};

use super::{
    MySql, REFUSED_ENGINE,
    backup::BackupMetadata,
    history,
    passwords::run_despite_policy,
    physical,
    relay::{FIRST_FILE, Relay},
    session::{ADDRESS, Row, full_name, literal},
    tables::non_innodb_tables,
};

/// A backup may hold tables that could no longer be created. The zone that `my.cnf` names is not loaded at first.
pub const LOADING: [&str; 6] = [
    "--disabled-storage-engines=",
    "--loose-restrict-fk-on-non-standard-key=OFF",
    "--event-scheduler=OFF",
    "--default-time-zone=+00:00",
    "--innodb-buffer-pool-load-at-startup=OFF",
    "--innodb-buffer-pool-dump-at-shutdown=OFF",
];
/// A restore that is interrupted starts over, so nothing need reach the disk before the end.
pub const WITHOUT_DURABILITY: &str = "SET GLOBAL super_read_only = OFF, GLOBAL sync_binlog = 0, \
    GLOBAL innodb_flush_log_at_trx_commit = 0, GLOBAL max_allowed_packet = 1073741824, \
    GLOBAL log_bin_trust_function_creators = ON";
const NO_SUCH_EVENT: &str = "1539";
const IDLE_TIME: Duration = Duration::from_secs(10);

/// The applier's error code.
#[derive(Debug, thiserror::Error)]
#[error("applying the log fails with error {0}")]
struct NotApplied(String);

/// The series of the image's server, such as 8.4.
async fn own_series() -> Result<String> {
    let printed = output(Command::new("mysqld").arg("--version"), Duration::from_secs(60)).await?.checked()?;
    let version = printed.split_once("Ver ").unwrap_or_default().1;
    Ok(Vec::from_iter(version.split('.').take(2)).join("."))
}

impl MySql {
    /// A server that stops gives its open connections two seconds, so they are closed first.
    async fn shut_down(&self) {
        for session in [&self.probe, &self.control, &self.maintenance] {
            let _ = session.close().await;
        }
        self.server.stop(Signal::SIGTERM, Duration::MAX).await;
    }

    /// A table that InnoDB does not take stays as it is, and a notice names it.
    async fn convert(&self, matches: impl Fn(&str) -> bool) -> Result<()> {
        let session = self.control.another();
        for table in non_innodb_tables(&self.maintenance).await?.iter().filter(|table| matches(&table["engine"])) {
            let name = full_name(table);
            let statement =
                format!("SET innodb_strict_mode = 0, lock_wait_timeout = 10; ALTER TABLE {name} ENGINE = InnoDB");
            match session.run(&statement).await {
                Ok(()) => tracing::info!("{name} is converted from {} to InnoDB", &table["engine"]),
                Err(_) => tracing::warn!("{name} cannot be converted to InnoDB"),
            }
        }
        Ok(())
    }

    /// The restored database could have no replica otherwise. A MERGE table needs its parts as they are.
    async fn convert_refused_engines(&self) -> Result<()> {
        let options = self.options()?;
        let tables = non_innodb_tables(&self.maintenance).await?;
        let is_merged = tables.iter().any(|table| &table["engine"] == "MRG_MYISAM");
        let is_kept = |engine: &str| ["MRG_MYISAM", "FEDERATED"].contains(&engine) || (is_merged && engine == "MyISAM");
        let is_refused =
            |engine: &str| options.refused_engines().iter().any(|refused| refused.eq_ignore_ascii_case(engine));
        self.convert(|engine| engine == "MEMORY" || (is_refused(engine) && !is_kept(engine))).await
    }

    /// Returns the transactions that it has written.
    async fn write_relay_logs(
        &self,
        source: &RestoreSource,
        until: Timestamp,
        loaded: &Position,
    ) -> Result<Option<Position>> {
        let mut relay = Relay::new(self.logs.clone());
        for (index, piece) in source.log.iter().enumerate() {
            let add = move |piece: &mut dyn std::io::Read| Ok((relay.add(piece, until.as_microsecond())?, relay));
            let (before, is_over);
            ((before, is_over), relay) = source.read(piece, add).await?;
            ensure!(index > 0 || loaded.contains(&before), "the log begins after the full backup");
            if is_over {
                break;
            }
        }
        relay.finish()
    }

    /// The server loads no event whose time is over by now, and the binlog may still alter or drop such an event.
    async fn skip_change_of_event(&self) -> Result<()> {
        let failed = format!(
            "SELECT applying_transaction AS id FROM performance_schema.replication_applier_status_by_worker \
             WHERE last_error_number = {NO_SUCH_EVENT}"
        );
        let id = self.maintenance.row(&failed).await?["id"].to_owned();
        tracing::warn!("{id} is left out, since it changes an event whose time is over");
        let statements = format!(
            "SET sql_log_bin = 1; SET gtid_next = {}; BEGIN; COMMIT; SET gtid_next = AUTOMATIC; START REPLICA SQL_THREAD",
            literal(&id)
        );
        self.control.another().run(&statements).await
    }

    /// The server applies the relay logs as a replica would, and skips the GTIDs that the dump already had.
    async fn replay(&self, goal: &Position, others: &[Row]) -> Result<()> {
        let remote = Vec::from_iter(others.iter().filter(|table| &table["engine"] == "FEDERATED").map(full_name));
        // The dump has read the tables of other engines later than the rest, so they may have a change already.
        let statements = format!(
            "SET GLOBAL replica_parallel_workers = 0, GLOBAL replica_exec_mode = {}; \
             CHANGE REPLICATION SOURCE TO SOURCE_HOST = '{ADDRESS}', RELAY_LOG_FILE = {}, RELAY_LOG_POS = 4; \
             CHANGE REPLICATION FILTER REPLICATE_IGNORE_TABLE = ({}); START REPLICA SQL_THREAD",
            if others.is_empty() { "STRICT" } else { "IDEMPOTENT" },
            literal(&self.logs.join(FIRST_FILE).to_string_lossy()),
            remote.join(", ")
        );
        self.control.run(&statements).await?;
        let mut was_busy = Instant::now();
        loop {
            let replica = self.replica_status().await?;
            let executed = history::parse(&self.executed().await?)?;
            if executed.contains(goal) {
                return self.control.run("STOP REPLICA; RESET REPLICA ALL").await;
            }
            let code = &replica["Last_SQL_Errno"];
            if code == NO_SUCH_EVENT && &replica["Replica_SQL_Running"] == "No" {
                self.skip_change_of_event().await?;
                was_busy = Instant::now();
                continue;
            }
            ensure!(&replica["Replica_SQL_Running"] == "Yes", NotApplied(code.into()));
            if !replica["Replica_SQL_Running_State"].contains("has read all relay log") {
                was_busy = Instant::now();
            }
            let lacking = history::text(&history::subtract(goal, &executed));
            ensure!(
                was_busy.elapsed() < IDLE_TIME,
                "the server has read all of the log, and has not applied {lacking}"
            );
            sleep(5 * POLL_INTERVAL).await;
        }
    }

    /// The binlog names the storage engine that a client asked for, even where the server substituted InnoDB. So it is
    /// applied with the original's `disabled_storage_engines`, unless it shows that those were lifted after the dump.
    pub async fn restore_from(&self, source: &RestoreSource) -> Result<()> {
        if let Some(copy) = &source.database {
            self.check_database_copy(copy).await?;
        }
        let own = own_series().await?;
        let metadata = if source.is_snapshot() {
            BackupMetadata {
                series: own.clone(),
                refused_engines: self.options()?.refused_engines().join(","),
                is_physical: true,
            }
        } else {
            serde_json::from_value(source.facts.clone())?
        };
        let series = &metadata.series;
        let is_upgrade = *series < own && !metadata.is_physical && source.until.is_none();
        ensure!(
            *series == own || is_upgrade,
            "the backup is of MySQL {series}, and this is {own}; only a backup of the method mysqldump moves to a later series"
        );
        match self.restore_refusing(source, &metadata, is_upgrade, &metadata.refused_engines).await {
            // A snapshot's files have been changed by now.
            Err(error)
                if error.downcast_ref::<NotApplied>().is_some_and(|failure| failure.0 == REFUSED_ENGINE)
                    && !source.is_snapshot() =>
            {
                self.restore_refusing(source, &metadata, is_upgrade, "").await
            }
            result => result,
        }
    }

    /// Puts the files in place, and starts the server, which recovers them.
    async fn load_files(&self, source: &RestoreSource, options: &[&str]) -> Result<()> {
        self.server.kill().await;
        if source.is_snapshot() {
            // Only its binlog says which of the last transactions were committed.
            self.start_on(ADDRESS, options).await?;
            self.shut_down().await;
            // Under the original's UUID, the server would give new transactions the original's GTIDs.
            remove_file(&self.data.join("auto.cnf"))?;
            // What `SET PERSIST` has stored is in no other kind of backup either.
            remove_file(&self.data.join("mysqld-auto.cnf"))?;
        } else {
            remove_folder(&self.data).await?;
            source.unpack(&self.data).await?;
            let data = self.data.clone();
            tokio::task::spawn_blocking(move || physical::assemble(&data)).await??;
        }
        remove_folder(&self.logs).await?;
        self.start_on(ADDRESS, options).await?;
        self.control.run(&format!("{WITHOUT_DURABILITY}; RESET REPLICA ALL")).await
    }

    async fn restore_refusing(
        &self,
        source: &RestoreSource,
        metadata: &BackupMetadata,
        is_upgrade: bool,
        engines: &str,
    ) -> Result<()> {
        let refusal = format!("--disabled-storage-engines={engines}");
        // A FEDERATED table would pass the binlog's changes on to its remote server.
        let mut options = [&LOADING[..], &["--loose-federated=OFF", refusal.as_str()]].concat();
        if metadata.is_physical {
            self.load_files(source, &options).await?;
        } else {
            self.load_dump(source).await?;
        }
        if source.as_replica {
            self.shut_down().await;
            return Ok(());
        }
        let loaded = history::parse(&self.executed().await?)?;
        let others = non_innodb_tables(&self.maintenance).await?;
        // The rows of MEMORY tables would be lost when the server stops.
        self.convert(|engine| engine == "MEMORY").await?;
        let mut goal = None;
        // Only at a start does the server read a dump's accounts, and find relay logs.
        if !metadata.is_physical || source.until.is_some() {
            self.shut_down().await;
            if let Some(until) = source.until {
                goal = self.write_relay_logs(source, until, &loaded).await?;
            }
            // The dump has replaced the system tables with those of its own series.
            options.extend(is_upgrade.then_some("--upgrade=FORCE"));
            self.start_on(ADDRESS, &options).await?;
            self.control.run(WITHOUT_DURABILITY).await?;
        }
        if let Some(goal) = goal {
            self.replay(&goal, &others).await?;
            // The binlog has what administrators did to the agent's login, but not the repairs.
            self.repair_own_login().await?;
        }
        if let Some(copy) = &source.database {
            let copied = self.copy_database(copy, source).await;
            self.server.kill().await;
            return copied;
        }
        self.convert_refused_engines().await?;
        if non_innodb_tables(&self.maintenance).await?.iter().any(|table| &table["engine"] == "FEDERATED") {
            self.suspend_events().await?;
        }
        let password = literal(&self.context.require("MYSQL_ROOT_PASSWORD")?);
        let reset = format!(
            "ALTER USER IF EXISTS root IDENTIFIED BY {password}, root@localhost IDENTIFIED BY {password}; \
             ALTER USER IF EXISTS root DISCARD OLD PASSWORD, root@localhost DISCARD OLD PASSWORD"
        );
        run_despite_policy(&self.control.another(), &format!("SET sql_log_bin = 1; {reset}")).await?;
        self.shut_down().await;
        Ok(())
    }
}
