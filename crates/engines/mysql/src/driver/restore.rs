//! Loads a dump, and applies the binlog that came after it.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader},
    time::Duration,
};

use anyhow::{Result, ensure};
use ashlar_agent::{RestoreSource, Signal};
use ashlar_engine_kit::driver::POLL_INTERVAL;
use ashlar_protocol::failover::Position;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{
    MySql, REFUSED_ENGINE,
    backup::DumpMetadata,
    history,
    passwords::run_despite_policy,
    relay::{FIRST_FILE, Relay},
    session::{ADDRESS, Row, full_name, literal},
    tables::non_innodb_tables,
};

/// A backup may hold tables that could no longer be created. The zone that `my.cnf` names is not loaded at first.
const LOADING: [&str; 3] = ["--disabled-storage-engines=", "--event-scheduler=OFF", "--default-time-zone=+00:00"];
/// A restore that is interrupted starts over, so nothing need reach the disk before the end.
const WITHOUT_DURABILITY: &str = "SET GLOBAL super_read_only = OFF, GLOBAL sync_binlog = 0, \
    GLOBAL innodb_flush_log_at_trx_commit = 0, GLOBAL max_allowed_packet = 1073741824, \
    GLOBAL log_bin_trust_function_creators = ON";
const NO_SUCH_TABLESPACE: &str = "ERROR 3510 ";
const NO_SUCH_EVENT: &str = "1539";
const IDLE_TIME: Duration = Duration::from_secs(10);

/// The applier's error code.
#[derive(Debug, thiserror::Error)]
#[error("applying the log fails with error {0}")]
struct NotApplied(String);

/// The statements that create the general tablespaces which the tables of a dump are in.
fn tablespaces(dump: impl BufRead) -> Result<String> {
    let mut all = BTreeMap::new();
    for line in dump.split(b'\n') {
        let line = line?;
        let Some(line) = str::from_utf8(&line).ok().filter(|text| text.starts_with(") /*!50100 TABLESPACE `")) else {
            continue;
        };
        let name = line.split_once("TABLESPACE ").and_then(|(_, rest)| rest.split_once(" */")).unwrap_or_default().0;
        let size =
            line.split_once(" KEY_BLOCK_SIZE=").and_then(|(_, rest)| rest.split([' ', ';']).next()?.parse::<u8>().ok());
        // In a name that is properly quoted, backticks come in pairs.
        let inner = name
            .strip_prefix('`')
            .and_then(|text| text.strip_suffix('`'))
            .filter(|text| !text.replace("``", "").contains('`'));
        if inner.is_some_and(|inner| !inner.starts_with("innodb_") && inner != "mysql") {
            all.insert(name.to_owned(), size.map(|size| format!(" FILE_BLOCK_SIZE = {size}K")).unwrap_or_default());
        }
    }
    Ok(all.iter().map(|(name, size)| format!("CREATE TABLESPACE {name}{size} ENGINE = InnoDB; ")).collect())
}

impl MySql {
    /// Returns the code and line of the client's error, if it fails. The rest of its message could quote the data.
    async fn load(&self, source: &RestoreSource, first: &str) -> Result<Option<String>> {
        self.initialize(&LOADING).await?;
        let DumpMetadata { series, .. } = serde_json::from_value(source.facts.clone())?;
        let own = self.series().await?;
        ensure!(series == own, "the backup is of MySQL {series}, and this is {own}");
        self.control.run(&format!("{WITHOUT_DURABILITY}; {first}DO 0")).await?;
        let loaded = source.pipe_into(self.client("mysql")?.arg("--binary-mode")).await?;
        let cause =
            loaded.stderr.lines().find(|line| line.starts_with("ERROR")).and_then(|line| line.split(':').next());
        Ok((!loaded.status.success()).then(|| cause.unwrap_or("the client has failed").into()))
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
        let DumpMetadata { refused_engines, .. } = serde_json::from_value(source.facts.clone())?;
        match self.restore_refusing(source, &refused_engines).await {
            Err(error) if error.downcast_ref::<NotApplied>().is_some_and(|failure| failure.0 == REFUSED_ENGINE) => {
                self.restore_refusing(source, "").await
            }
            result => result,
        }
    }

    async fn restore_refusing(&self, source: &RestoreSource, engines: &str) -> Result<()> {
        let mut load_error = self.load(source, "").await?;
        // An older agent's dump does not create its tablespaces.
        if load_error.as_ref().is_some_and(|error| error.starts_with(NO_SUCH_TABLESPACE)) {
            load_error = self.load(source, &source.read_full(|dump| tablespaces(BufReader::new(dump))).await?).await?;
        }
        ensure!(load_error.is_none(), "the dump does not load: {}", load_error.unwrap_or_default());
        self.set_loaded_events().await?;
        let loaded = history::parse(&self.executed().await?)?;
        let others = non_innodb_tables(&self.maintenance).await?;
        if !source.as_replica {
            // The rows of MEMORY tables would be lost when the server stops.
            self.convert(|engine| engine == "MEMORY").await?;
        }
        self.server.stop(Signal::SIGTERM, Duration::MAX).await;
        if source.as_replica {
            return Ok(());
        }
        let goal = match source.until {
            Some(until) => self.write_relay_logs(source, until, &loaded).await?,
            None => None,
        };
        let refusal = format!("--disabled-storage-engines={engines}");
        // Only at this start does the server read the dump's accounts. A FEDERATED table would pass the binlog's
        // changes on to its remote server.
        self.start_on(ADDRESS, &[&LOADING[..], &["--loose-federated=OFF", refusal.as_str()]].concat()).await?;
        self.control.run(WITHOUT_DURABILITY).await?;
        if let Some(goal) = goal {
            self.replay(&goal, &others).await?;
            // The binlog has what administrators did to the agent's login, but not the repairs.
            self.repair_own_login().await?;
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
        self.server.stop(Signal::SIGTERM, Duration::MAX).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_of_a_first_agent_refuses_no_engine() {
        let facts: DumpMetadata = serde_json::from_str(r#"{"series":"8.4"}"#).unwrap();
        assert_eq!(facts.refused_engines, "");
    }

    #[test]
    fn the_tablespaces_of_a_dump_that_does_not_create_them_are_found_in_its_tables() {
        let dump = ") /*!50100 TABLESPACE `mysql` */ ENGINE=InnoDB;\n) /*!50100 TABLESPACE `innodb_system` */ ENGINE=InnoDB;\n\
            ) /*!50100 TABLESPACE `a``b` */ ENGINE=InnoDB;\n) /*!50100 TABLESPACE `z` */ ENGINE=InnoDB KEY_BLOCK_SIZE=8;\n\
            ) /*!50100 TABLESPACE `x`; DROP DATABASE `d` */\nINSERT INTO t VALUES (') /*!50100 TABLESPACE `no` */');\n";
        assert_eq!(
            tablespaces(dump.as_bytes()).unwrap(),
            "CREATE TABLESPACE `a``b` ENGINE = InnoDB; CREATE TABLESPACE `z` FILE_BLOCK_SIZE = 8K ENGINE = InnoDB; "
        );
    }
}
