//! Loading a dump, and applying the log that came after it.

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
    backup::Facts,
    history,
    passwords::despite_policy,
    relay::{FIRST_FILE, Relay},
    session::{ADDRESS, Row, full_name, literal},
    tables::of_other_engines,
};

/// A backup may hold tables that could no longer be created. The zone that `my.cnf` names is not loaded at first.
const LOADING: [&str; 3] = ["--disabled-storage-engines=", "--event-scheduler=OFF", "--default-time-zone=+00:00"];
/// A restore that is interrupted starts over, so nothing need reach the disk before the end.
const UNGUARDED: &str = "SET GLOBAL super_read_only = OFF, GLOBAL sync_binlog = 0, \
    GLOBAL innodb_flush_log_at_trx_commit = 0, GLOBAL max_allowed_packet = 1073741824, \
    GLOBAL log_bin_trust_function_creators = ON";
const NO_SUCH_TABLESPACE: &str = "ERROR 3510 ";
const NO_SUCH_EVENT: &str = "1539";
const IDLE_TIME: Duration = Duration::from_secs(10);

/// The applier's error code.
#[derive(Debug)]
struct NotApplied(String);

impl std::fmt::Display for NotApplied {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "applying the log fails with error {}", self.0)
    }
}

/// The statements that create the general tablespaces which the tables of a dump are in.
fn tablespaces(dump: impl BufRead) -> Result<String> {
    let mut all = BTreeMap::new();
    for line in dump.split(b'\n') {
        let line = line?;
        let Some(line) = str::from_utf8(&line).ok().filter(|it| it.starts_with(") /*!50100 TABLESPACE `")) else {
            continue;
        };
        let name = line.split_once("TABLESPACE ").and_then(|(_, rest)| rest.split_once(" */")).unwrap_or_default().0;
        let size =
            line.split_once(" KEY_BLOCK_SIZE=").and_then(|(_, rest)| rest.split([' ', ';']).next()?.parse::<u8>().ok());
        // In a name that is properly quoted, backticks come in pairs.
        let inner =
            name.strip_prefix('`').and_then(|it| it.strip_suffix('`')).filter(|it| !it.replace("``", "").contains('`'));
        if inner.is_some_and(|inner| !inner.starts_with("innodb_") && inner != "mysql") {
            all.insert(name.to_owned(), size.map(|size| format!(" FILE_BLOCK_SIZE = {size}K")).unwrap_or_default());
        }
    }
    Ok(all.iter().map(|(name, size)| format!("CREATE TABLESPACE {name}{size} ENGINE = InnoDB; ")).collect())
}

impl MySql {
    /// Returns the client's complaint, if it has one. The rest of its message could quote the data.
    async fn load(&self, source: &RestoreSource, first: &str) -> Result<Option<String>> {
        self.initialize(&LOADING).await?;
        let Facts { series, .. } = serde_json::from_value(source.facts.clone())?;
        let own = self.series().await?;
        ensure!(series == own, "the backup is of MySQL {series}, and this is {own}");
        self.control.run(&format!("{UNGUARDED}; {first}DO 0")).await?;
        let loaded = source.pipe_into(self.client("mysql")?.arg("--binary-mode")).await?;
        let cause = loaded.stderr.lines().find(|line| line.starts_with("ERROR")).and_then(|it| it.split(':').next());
        Ok((!loaded.status.success()).then(|| cause.unwrap_or("the client has failed").into()))
    }

    /// A table that InnoDB does not take stays as it is, and a notice names it.
    async fn convert(&self, is_meant: impl Fn(&str) -> bool) -> Result<()> {
        let session = self.control.another();
        for table in of_other_engines(&self.chores).await?.iter().filter(|table| is_meant(&table["engine"])) {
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

    /// The copy could have no replica otherwise. A MERGE table needs its parts as they are.
    async fn convert_refused_engines(&self) -> Result<()> {
        let options = self.options()?;
        let tables = of_other_engines(&self.chores).await?;
        let is_merged = tables.iter().any(|table| &table["engine"] == "MRG_MYISAM");
        let is_kept = |engine: &str| ["MRG_MYISAM", "FEDERATED"].contains(&engine) || (is_merged && engine == "MyISAM");
        let is_refused = |engine: &str| options.refused_engines().iter().any(|it| it.eq_ignore_ascii_case(engine));
        self.convert(|engine| engine == "MEMORY" || (is_refused(engine) && !is_kept(engine))).await
    }

    /// Returns the transactions that it has written.
    async fn write_relay_logs(
        &self,
        source: &RestoreSource,
        until: Timestamp,
        held: &Position,
    ) -> Result<Option<Position>> {
        let mut relay = Relay::new(self.logs.clone());
        for (index, piece) in source.log.iter().enumerate() {
            let add = move |piece: &mut dyn std::io::Read| Ok((relay.add(piece, until.as_microsecond())?, relay));
            let (before, is_over);
            ((before, is_over), relay) = source.read(piece, add).await?;
            ensure!(index > 0 || held.contains(&before), "the log begins after the full backup");
            if is_over {
                break;
            }
        }
        relay.finish()
    }

    /// The server loads no event whose time is over by now, and the log may still alter or drop one.
    async fn skip_change_of_event(&self) -> Result<()> {
        let failed = format!(
            "SELECT applying_transaction AS id FROM performance_schema.replication_applier_status_by_worker \
             WHERE last_error_number = {NO_SUCH_EVENT}"
        );
        let id = self.chores.row(&failed).await?["id"].to_owned();
        tracing::warn!("{id} is left out, since it changes an event whose time is over");
        let statements = format!(
            "SET sql_log_bin = 1; SET gtid_next = {}; BEGIN; COMMIT; SET gtid_next = AUTOMATIC; START REPLICA SQL_THREAD",
            literal(&id)
        );
        self.control.another().run(&statements).await
    }

    /// The server applies the log as a replica would, and skips what the dump already had.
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
            let replica = self.replica().await?;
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
            let lacking = history::text(&history::surplus(goal, &executed));
            ensure!(
                was_busy.elapsed() < IDLE_TIME,
                "the server has read all of the log, and has not applied {lacking}"
            );
            sleep(5 * POLL_INTERVAL).await;
        }
    }

    /// The log names the engine that a client has asked for, also where the server has taken InnoDB in its place. So it
    /// is applied under the refusals of its time, unless it shows that they were lifted after the dump.
    pub async fn restore_from(&self, source: &RestoreSource) -> Result<()> {
        let Facts { refused_engines, .. } = serde_json::from_value(source.facts.clone())?;
        match self.restore_refusing(source, &refused_engines).await {
            Err(error) if error.downcast_ref::<NotApplied>().is_some_and(|it| it.0 == REFUSED_ENGINE) => {
                self.restore_refusing(source, "").await
            }
            result => result,
        }
    }

    async fn restore_refusing(&self, source: &RestoreSource, engines: &str) -> Result<()> {
        let mut complaint = self.load(source, "").await?;
        // The first agents did not put tablespaces into a dump.
        if complaint.as_ref().is_some_and(|it| it.starts_with(NO_SUCH_TABLESPACE)) {
            complaint = self.load(source, &source.read_full(|dump| tablespaces(BufReader::new(dump))).await?).await?;
        }
        ensure!(complaint.is_none(), "the dump does not load: {}", complaint.unwrap_or_default());
        self.set_loaded_events().await?;
        let held = history::parse(&self.executed().await?)?;
        let others = of_other_engines(&self.chores).await?;
        if !source.as_replica {
            // Their rows would go with the server.
            self.convert(|engine| engine == "MEMORY").await?;
        }
        self.server.stop(Signal::SIGTERM, Duration::MAX).await;
        if source.as_replica {
            return Ok(());
        }
        let goal = match source.until {
            Some(until) => self.write_relay_logs(source, until, &held).await?,
            None => None,
        };
        let refusal = format!("--disabled-storage-engines={engines}");
        // Only now does it read the accounts of the dump. A FEDERATED table would pass the log's changes on to its server.
        self.start_on(ADDRESS, &[&LOADING[..], &["--loose-federated=OFF", refusal.as_str()]].concat()).await?;
        self.control.run(UNGUARDED).await?;
        if let Some(goal) = goal {
            self.replay(&goal, &others).await?;
            // The log has what administrators did to it, and not how it was set back.
            self.repair_own_login().await?;
        }
        self.convert_refused_engines().await?;
        if of_other_engines(&self.chores).await?.iter().any(|table| &table["engine"] == "FEDERATED") {
            self.suspend_events().await?;
        }
        let password = literal(&self.context.require("MYSQL_ROOT_PASSWORD")?);
        let reset = format!(
            "ALTER USER IF EXISTS root IDENTIFIED BY {password}, root@localhost IDENTIFIED BY {password}; \
             ALTER USER IF EXISTS root DISCARD OLD PASSWORD, root@localhost DISCARD OLD PASSWORD"
        );
        despite_policy(&self.control.another(), &format!("SET sql_log_bin = 1; {reset}")).await?;
        self.server.stop(Signal::SIGTERM, Duration::MAX).await;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_of_a_first_agent_refuses_no_engine() {
        let facts: Facts = serde_json::from_str(r#"{"series":"8.4"}"#).unwrap();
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
