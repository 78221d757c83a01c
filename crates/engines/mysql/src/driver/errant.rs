//! Transaction ids that an administrator's command has added to a replica, or taken from a member.

use std::{fs::File, io::BufReader, time::Duration};

use anyhow::Result;
use ashlar_engine_replication::driver::Upstream;
use ashlar_protocol::failover::Position;
use tokio::time::{Instant, timeout};

use super::{
    MySql,
    binlog::{self, Runs},
    history,
    session::literal,
    verdict::Verdict,
};

/// The server logs these, though they change no data. It takes the first even while it is read-only.
const HARMLESS: [&str; 3] = ["FLUSH", "ANALYZE", "OPTIMIZE"];
const MAX_TRANSACTIONS: u64 = 1000;
const SEARCHED_FILES: usize = 2;
/// The commit goes on by itself after that.
const COMMIT_TIME: Duration = Duration::from_secs(3);
const REPEAT_AFTER: Duration = Duration::from_secs(60);

fn harmless_among(file: &mut impl std::io::BufRead, wanted: &Position, found: &mut Runs) -> Result<()> {
    for (transaction, statement) in binlog::first_statements(file, wanted)? {
        // Clients put comments first.
        let statement = statement.strip_prefix("/* ").and_then(|it| it.split_once("*/")).map_or(&*statement, |it| it.1);
        if HARMLESS
            .iter()
            .any(|word| statement.split_whitespace().next().is_some_and(|it| it.eq_ignore_ascii_case(word)))
        {
            found.add(transaction);
        }
    }
    Ok(())
}

impl MySql {
    /// Whether none of these transactions of its own has changed any data.
    pub async fn are_harmless(&self, errant: &Position) -> Result<bool> {
        let count =
            history::runs(errant).iter().fold(0u64, |count, (_, first, last)| count.saturating_add(last - first + 1));
        if count > MAX_TRANSACTIONS {
            return Ok(false);
        }
        let logs = self.chores.rows("SHOW BINARY LOGS").await?;
        let paths = Vec::from_iter(logs.iter().rev().take(SEARCHED_FILES).map(|log| self.logs.join(&log["Log_name"])));
        let wanted = errant.clone();
        let search = move || {
            let mut found = Runs::default();
            for path in paths {
                harmless_among(&mut BufReader::new(File::open(path)?), &wanted, &mut found)?;
            }
            anyhow::Ok(found.position().contains(&wanted))
        };
        Ok(tokio::task::spawn_blocking(search).await?.unwrap_or(false))
    }

    /// Gives the primary an empty transaction for each, so that they spoil no election.
    pub async fn excuse(&self, errant: &Position, upstream: &Upstream) -> Result<()> {
        if self.excused.get().is_some_and(|(ids, time)| ids == *errant && time.elapsed() < REPEAT_AFTER) {
            return Ok(());
        }
        let runs = history::runs(errant);
        let ids =
            runs.iter().flat_map(|(server, first, last)| (*first..=*last).map(move |it| format!("{server}:{it}")));
        let commits = String::from_iter(ids.map(|id| format!("SET gtid_next = {}; BEGIN; COMMIT; ", literal(&id))));
        let primary = self.connect_to(upstream)?;
        let statements = format!("SET sql_log_bin = 1; {commits}DO 0");
        self.excused.set(Some((errant.clone(), Instant::now())));
        let result = timeout(COMMIT_TIME, primary.run(&statements)).await;
        primary.close_later();
        if let Ok(Err(error)) = result {
            tracing::warn!("the primary does not take its transactions: {error:#}");
            self.set_verdict(&Verdict::Differs)?;
        }
        Ok(())
    }

    /// After `RESET BINARY LOGS AND GTIDS` a primary would give out ids that its replicas skip, and a replica would
    /// apply transactions twice.
    pub async fn notice_reset(&self, is_leading: bool) -> Result<()> {
        let before = self.last_executed.get();
        let now = history::parse(&self.executed().await?)?;
        match before.filter(|before| !now.contains(before)) {
            Some(before) if is_leading => {
                tracing::warn!("its transaction ids have been reset, so every replica is copied again");
                // No replica and no archive has this one, so all of them start over.
                self.control.run("SET GLOBAL gtid_purged = concat('+', uuid(), ':1')").await?;
                // By these its replicas know it. A commit that has just taken one of them will do as well.
                let lost = format!("gtid_subtract({}, @@gtid_executed)", literal(&history::text(&before)));
                let _ = self.control.run(&format!("SET GLOBAL gtid_purged = concat('+', {lost})")).await;
            }
            Some(_) => self.set_verdict(&Verdict::Differs)?,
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
        let mut found = Runs::default();
        harmless_among(&mut &file[..], &history::parse(&format!("{server}:1-5")).unwrap(), &mut found).unwrap();
        assert_eq!(history::text(&found.position()), format!("{server}:1-1,{server}:3-3"));
    }
}
