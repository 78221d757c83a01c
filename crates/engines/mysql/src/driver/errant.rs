//! Errant GTIDs that an administrator's command has added to a replica, and GTIDs that a reset has removed.

use std::{fs::File, io::BufReader, time::Duration};

use anyhow::Result;
use ashlar_engine_replication::driver::Upstream;
use ashlar_protocol::failover::Position;
use tokio::time::{Instant, timeout};

use super::{
    MySql,
    binlog::{self, GtidRanges},
    history,
    row_check::RowCheck,
    session::literal,
};

/// The server logs these statements, though they change no data. It runs FLUSH even while it is read-only.
const HARMLESS: [&str; 3] = ["FLUSH", "ANALYZE", "OPTIMIZE"];
const MAX_TRANSACTIONS: u64 = 1000;
const SEARCHED_FILES: usize = 2;
/// After this long the agent stops waiting, and the commit goes on without it.
const COMMIT_TIME: Duration = Duration::from_secs(3);
const REPEAT_AFTER: Duration = Duration::from_secs(60);

fn harmless_among(file: &mut impl std::io::BufRead, wanted: &Position, found: &mut GtidRanges) -> Result<()> {
    for (transaction, statement) in binlog::first_statements(file, wanted)? {
        // Clients put comments first.
        let after_comment = statement.strip_prefix("/* ").and_then(|rest| rest.split_once("*/"));
        let statement = after_comment.map_or(&*statement, |(_, rest)| rest);
        if HARMLESS
            .iter()
            .any(|word| statement.split_whitespace().next().is_some_and(|first| first.eq_ignore_ascii_case(word)))
        {
            found.add(transaction);
        }
    }
    Ok(())
}

impl MySql {
    /// Whether none of these errant transactions has changed any data.
    pub async fn are_harmless(&self, errant: &Position) -> Result<bool> {
        let count =
            history::ranges(errant).iter().fold(0u64, |count, (_, first, last)| count.saturating_add(last - first + 1));
        if count > MAX_TRANSACTIONS {
            return Ok(false);
        }
        let logs = self.maintenance.rows("SHOW BINARY LOGS").await?;
        let paths = Vec::from_iter(logs.iter().rev().take(SEARCHED_FILES).map(|log| self.logs.join(&log["Log_name"])));
        let wanted = errant.clone();
        let search = move || {
            let mut found = GtidRanges::default();
            for path in paths {
                harmless_among(&mut BufReader::new(File::open(path)?), &wanted, &mut found)?;
            }
            anyhow::Ok(found.position().contains(&wanted))
        };
        Ok(tokio::task::spawn_blocking(search).await?.unwrap_or(false))
    }

    /// Commits an empty transaction on the primary for each errant GTID, so that they spoil no election.
    pub async fn inject_empty_transactions(&self, errant: &Position, upstream: &Upstream) -> Result<()> {
        if self.injected.get().is_some_and(|(ids, time)| ids == *errant && time.elapsed() < REPEAT_AFTER) {
            return Ok(());
        }
        let ranges = history::ranges(errant);
        let ids = ranges
            .iter()
            .flat_map(|(server, first, last)| (*first..=*last).map(move |number| format!("{server}:{number}")));
        let commits = String::from_iter(ids.map(|id| format!("SET gtid_next = {}; BEGIN; COMMIT; ", literal(&id))));
        let primary = self.connect_to(upstream)?;
        let statements = format!("SET sql_log_bin = 1; {commits}DO 0");
        self.injected.set(Some((errant.clone(), Instant::now())));
        let result = timeout(COMMIT_TIME, primary.run(&statements)).await;
        primary.close_later();
        if let Ok(Err(error)) = result {
            tracing::warn!("the primary does not take its transactions: {error:#}");
            self.set_row_check(&RowCheck::Differs)?;
        }
        Ok(())
    }

    /// After `RESET BINARY LOGS AND GTIDS`, a primary would reuse GTIDs that its replicas then skip, and a replica
    /// would apply transactions twice. So the replicas are made to clone again.
    pub async fn handle_gtid_reset(&self, is_primary: bool) -> Result<()> {
        let before = self.last_executed.get();
        let now = history::parse(&self.executed().await?)?;
        match before.filter(|before| !now.contains(before)) {
            Some(before) if is_primary => {
                tracing::warn!("its transaction ids have been reset, so every replica is copied again");
                // No replica and no archive has this new GTID, so all of them start over.
                self.control.run("SET GLOBAL gtid_purged = concat('+', uuid(), ':1')").await?;
                // Replicas recognise their database by the old GTIDs. This fails if a commit has just taken one, which
                // does as well.
                let lost = format!("gtid_subtract({}, @@gtid_executed)", literal(&history::text(&before)));
                let _ = self.control.run(&format!("SET GLOBAL gtid_purged = concat('+', {lost})")).await;
            }
            Some(_) => self.set_row_check(&RowCheck::Differs)?,
            None => {}
        }
        self.last_executed.set(Some(now));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::binlog::{
            MAGIC,
            examples::{begin, event, head, query},
        },
        *,
    };

    #[test]
    fn only_statements_that_change_no_data_are_harmless() {
        let statements = [
            "flush privileges",
            "BEGIN",
            "/* a tool */ ANALYZE TABLE t",
            "DROP TABLE flush",
            "/*!DROP TABLE*/ flush",
            "FLUSH TABLES",
        ];
        let transaction = |(text, number)| [begin(0xaa, number, 0), query(text), event(16, &[0; 12])].concat();
        let file = [MAGIC.to_vec(), head(), statements.into_iter().zip(1..).flat_map(transaction).collect()].concat();
        let server = "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa";
        let mut found = GtidRanges::default();
        harmless_among(&mut &file[..], &history::parse(&format!("{server}:1-5")).unwrap(), &mut found).unwrap();
        assert_eq!(history::text(&found.position()), format!("{server}:1-1,{server}:3-3"));
    }
}
