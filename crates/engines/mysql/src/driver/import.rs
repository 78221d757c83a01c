//! Detects when a dump with GTIDs is being imported into the primary, and when that ends.
//!
//! Such a dump first adds its GTIDs to `gtid_purged`, and then writes under `sql_log_bin = 0`. A clone or a backup that
//! is made meanwhile has all of the GTIDs, and no binlog ever brings it the rest of the rows.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use ashlar_protocol::failover::Position;
use tokio::time::Instant;

use super::{
    MySql,
    history::{self, History},
    list,
    session::USER,
};

/// A connection that has been idle for so long imports nothing.
const IDLE_SECONDS: u32 = 60;
/// How long a connection is suspected without evidence. An application may be busy under the login `root`.
const SUSPICION_TIME: Duration = Duration::from_secs(120);

/// By the id of a connection: whether it has turned `unique_checks` off, as a dump does.
type Connections = BTreeMap<String, bool>;

#[derive(Default)]
pub struct Import {
    /// `gtid_executed` at the last check.
    executed: Option<Position>,
    began: Option<Instant>,
    suspects: Connections,
}

impl Import {
    fn has_begun(&self, purged: &Position, own_id: &str) -> bool {
        self.executed.as_ref().is_some_and(|executed| {
            history::ranges(&history::subtract(purged, executed)).iter().any(|(server, ..)| !server.starts_with(own_id))
        })
    }

    fn observe(&mut self, has_begun: bool, active: &Connections, now: Instant) {
        if has_begun {
            self.began = Some(now);
            for id in active.keys() {
                self.suspects.entry(id.clone()).or_default();
            }
        }
        let is_early = self.began.is_some_and(|began| now - began < SUSPICION_TIME);
        self.suspects.retain(|id, has_loaded| {
            *has_loaded |= active.get(id) == Some(&true);
            active.contains_key(id) && (*has_loaded || is_early)
        });
    }
}

pub fn in_progress_message(connections: &[String]) -> String {
    format!("a dump with GTIDs is being imported, which the binary log does not get (connection {})", list(connections))
}

impl MySql {
    /// The server shows no session's `sql_log_bin`, so this lists every active connection that may set `gtid_purged`.
    async fn possible_importers(&self) -> Result<Connections> {
        let query = format!(
            "SELECT id AS id, trx_unique_checks <=> 0 AS loads FROM information_schema.processlist \
             LEFT JOIN information_schema.innodb_trx ON trx_mysql_thread_id = id \
             WHERE user <> '{USER}' AND (command = 'Query' OR (command = 'Sleep' AND time < {IDLE_SECONDS})) \
             AND (trx_unique_checks = 0 OR concat('''', user) IN (SELECT substring_index(grantee, '''@', 1) \
             FROM information_schema.user_privileges WHERE privilege_type IN ('SUPER', 'SYSTEM_VARIABLES_ADMIN')))"
        );
        Ok(self.probe.rows(&query).await?.iter().map(|row| (row["id"].to_owned(), &row["loads"] == "1")).collect())
    }

    /// Reads a primary's GTIDs and checks for an import under one lock, so no caller learns of a dump's GTIDs without
    /// learning of its import.
    pub async fn read_history(&self, changes: Option<String>) -> Result<(Position, History)> {
        let mut import = self.import.lock().await;
        let row =
            self.probe.row("SELECT @@gtid_executed AS executed, @@gtid_purged AS purged, @@server_uuid AS id").await?;
        let executed = history::parse(&row["executed"])?;
        let purged = history::parse(&row["purged"])?;
        let has_begun = import.has_begun(&purged, &row["id"]);
        if has_begun || !import.suspects.is_empty() {
            let active = self.possible_importers().await?;
            import.observe(has_begun, &active, Instant::now());
        }
        import.executed = Some(executed.clone());
        let importers = import.suspects.keys().cloned().collect();
        Ok((executed, History { uuid: row["id"].into(), purged, changes, importers }))
    }
}

#[cfg(test)]
mod tests {
    use super::{history::parse, *};

    #[test]
    fn an_import_shows_in_ids_of_another_server_that_were_never_in_the_log() {
        let import = Import { executed: parse("old:1-5,own:1-5").ok(), ..Import::default() };
        let has_begun = |purged: &str| import.has_begun(&parse(purged).unwrap(), "own");
        assert_eq!(["", "old:1-5,own:1-9", "other:1-3", "old:1-6"].map(has_begun), [false, false, true, true]);
        assert!(!Import::default().has_begun(&parse("other:1").unwrap(), "own"));
    }

    #[test]
    fn an_import_lasts_as_long_as_its_connection_is_at_work() {
        let mut import = Import::default();
        let start = Instant::now();
        let mut suspects = |second: u64, active: &[(&str, bool)]| {
            let active = Connections::from_iter(active.iter().map(|(id, loads)| (id.to_string(), *loads)));
            import.observe(second == 0, &active, start + Duration::from_secs(second));
            Vec::from_iter(import.suspects.keys().cloned())
        };
        assert_eq!(suspects(0, &[("dump", false), ("pool", false), ("shell", false)]), ["dump", "pool", "shell"]);
        assert_eq!(suspects(3, &[("dump", true), ("pool", false), ("later", true)]), ["dump", "pool"]);
        assert_eq!(suspects(900, &[("dump", false), ("pool", false)]), ["dump"]);
        assert!(suspects(903, &[("pool", false)]).is_empty());
    }
}
