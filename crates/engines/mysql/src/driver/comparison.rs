//! Finds what was changed on one side only, as under `sql_log_bin = 0`. The server keeps no trace of that.
//!
//! A replica compares the names of all objects with the primary's, and the rows of small tables that were written
//! recently. It counts the rows of any table that only the primary has written recently. It takes no lock, so a
//! difference counts only if it persists while the primary leaves that object alone.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context as _, Result, ensure};
use tokio::time::{Instant, sleep, timeout};

use super::{
    MySql, history, list,
    row_check::RowCheck,
    session::{Session, error_code, full_name, identifier, literal},
};

const SYSTEM: &str = "('mysql', 'sys', 'information_schema', 'performance_schema')";
const ROW_COUNTERS: &str = "Innodb_rows_(inserted|updated|deleted)";
const SCHEMA_COUNTERS: &str = "Com_(create|alter|drop|rename|truncate|set_password)";
const MAX_TABLE_BYTES: u64 = 16 << 20;
const MAX_TABLES: usize = 100;
/// A table's `update_time` has whole seconds.
const SETTLING_TIME: Duration = Duration::from_millis(1100);
const CATCH_UP_TIME: Duration = Duration::from_secs(5);
/// Comparing takes at most a thirtieth of the time.
const PAUSE_FACTOR: u32 = 30;
const MAX_PAUSE: Duration = Duration::from_secs(900);
/// The error codes of a query that exceeds its execution time. A parallel count gives the second.
const TOO_SLOW: [u16; 2] = [3024, 1317];
const MAX_COUNTED_TABLES: usize = 10;
const COUNT_MILLISECONDS: u32 = 10_000;
/// The two clocks have whole seconds, and are not read at once.
const CLOCK_SECONDS: u64 = 2;
/// An allowance for the time from the end of a clone to the start of its server.
const CLONE_SECONDS: u64 = 60;

/// By the name of an object.
type Digests = BTreeMap<String, String>;

/// Where the last comparison has left off.
#[derive(Clone, Default)]
pub struct Compared {
    /// The change counters of the primary and of the replica before that comparison.
    changes: [String; 2],
    /// The clocks of the primary and of the replica before that comparison.
    seconds: [u64; 2],
    pub next: Option<Instant>,
}

struct Table {
    changed: u64,
    bytes: u64,
}

/// The clocks of both sides when a comparison began, and the start time of the replica's server.
struct Clocks {
    on_primary: u64,
    own: u64,
    own_start: u64,
}

impl Clocks {
    /// A replica that has caught up has written a table no earlier than the primary, unless the write was not in the
    /// binlog. A server forgets these times when it starts.
    fn is_unlogged(&self, on_primary: &Table, own: &Table) -> bool {
        let own_change = if own.changed == 0 { self.own_start.saturating_sub(CLONE_SECONDS) } else { own.changed };
        on_primary.changed + self.own > own_change + self.on_primary + CLOCK_SECONDS
    }
}

async fn counters(session: &Session, pattern: &str) -> Result<String> {
    let rows = session.rows(&format!("SHOW GLOBAL STATUS WHERE variable_name REGEXP '^({pattern})'")).await?;
    Ok(rows.iter().filter_map(|row| row["Value"].parse::<u64>().ok()).sum::<u64>().to_string())
}

/// Differs whenever rows or the schema may have changed.
pub async fn changes(session: &Session) -> Result<String> {
    counters(session, &format!("{ROW_COUNTERS}|{SCHEMA_COUNTERS}")).await
}

async fn objects(session: &Session) -> Result<Digests> {
    let query = format!(
        "SELECT 'database' AS kind, schema_name AS db, '' AS name, 0 AS digest FROM information_schema.schemata \
         UNION ALL SELECT 'table', table_schema, table_name, sum(crc32(column_name)) FROM information_schema.columns \
            WHERE table_schema NOT IN {SYSTEM} GROUP BY 2, 3 \
         UNION ALL SELECT 'routine', routine_schema, routine_name, 0 FROM information_schema.routines WHERE routine_schema <> 'sys' \
         UNION ALL SELECT 'trigger', trigger_schema, trigger_name, 0 FROM information_schema.triggers WHERE trigger_schema <> 'sys'"
    );
    let mut all = Digests::new();
    for row in session.rows(&query).await? {
        let name = if row["name"].is_empty() { identifier(&row["db"]) } else { full_name(&row) };
        all.insert(format!("{} {name}", &row["kind"]), row["digest"].into());
    }
    let accounts =
        "SELECT user AS login, host AS host FROM mysql.user WHERE user NOT LIKE 'ashlar%' AND user <> 'kbreplicator'";
    let accounts = session.rows(accounts).await?;
    all.extend(accounts.iter().map(|row| (format!("account {}@{}", &row["login"], &row["host"]), String::new())));
    Ok(all)
}

/// By the database's name and the table's.
async fn tables(session: &Session) -> Result<BTreeMap<(String, String), Table>> {
    let query = format!(
        "SELECT table_schema AS db, table_name AS name, unix_timestamp(update_time) AS changed, data_length AS bytes \
         FROM information_schema.tables WHERE engine = 'InnoDB' AND table_schema NOT IN {SYSTEM}"
    );
    let number = |text: &str| text.parse().unwrap_or(0);
    let rows = session.rows(&query).await?;
    let entries = rows.iter().map(|row| {
        (
            (row["db"].into(), row["name"].into()),
            Table { changed: number(&row["changed"]), bytes: number(&row["bytes"]) },
        )
    });
    Ok(entries.collect())
}

/// None for a table that is larger than its statistics say.
async fn checksum(session: &Session, (database, name): &(String, String)) -> Result<Option<String>> {
    let columns = format!(
        "SELECT column_name AS name FROM information_schema.columns WHERE table_schema = {} AND table_name = {} ORDER BY 1",
        literal(database),
        literal(name)
    );
    let columns = session.rows(&columns).await?;
    let values = String::from_iter(
        columns.iter().map(|column| format!(", ifnull(crc32(cast({} AS binary)), '')", identifier(&column["name"]))),
    );
    let query = format!(
        "SELECT /*+ MAX_EXECUTION_TIME(1000) */ concat_ws(' ', count(*), sum(crc32(concat_ws(',', ''{values})))) AS digest FROM {}.{}",
        identifier(database),
        identifier(name)
    );
    digest(session, &query).await
}

/// None for a table that is too large to count in time.
async fn count(session: &Session, (database, name): &(String, String)) -> Result<Option<String>> {
    let table = format!("{}.{}", identifier(database), identifier(name));
    digest(session, &format!("SELECT /*+ MAX_EXECUTION_TIME({COUNT_MILLISECONDS}) */ count(*) AS digest FROM {table}"))
        .await
}

async fn digest(session: &Session, query: &str) -> Result<Option<String>> {
    match session.row(query).await {
        Err(error) if error_code(&error).is_some_and(|code| TOO_SLOW.contains(&code)) => Ok(None),
        row => Ok(Some(row?["digest"].into())),
    }
}

fn differing(one: &Digests, other: &Digests) -> Vec<String> {
    let only_other = other.keys().filter(|name| !one.contains_key(*name));
    one.keys().filter(|name| one.get(*name) != other.get(*name)).chain(only_other).cloned().collect()
}

impl MySql {
    async fn differences(&self, primary: &Session, own: &Session, clocks: &Clocks) -> Result<Vec<String>> {
        let since = self.compared.get().seconds;
        let catch_up = || async { timeout(CATCH_UP_TIME, self.catch_up_with(primary)).await.context("it is behind")? };
        catch_up().await?;
        let primary_tables = tables(primary).await?;
        let own_tables = tables(own).await?;
        let is_recent = |table: &Table, since: u64| table.changed >= since.max(1);
        let mut written = Vec::from_iter(primary_tables.iter().filter(|(name, table)| {
            let is_written =
                own_tables.get(*name).is_some_and(|own| is_recent(table, since[0]) || is_recent(own, since[1]));
            is_written && table.bytes <= MAX_TABLE_BYTES
        }));
        written.sort_by_key(|(_, table)| table.bytes);
        let mut suspects = Vec::new();
        for (name, table) in written.into_iter().take(MAX_TABLES) {
            if checksum(primary, name).await? != checksum(own, name).await? {
                suspects.push((name, table));
            }
        }
        let mut unlogged = Vec::from_iter(primary_tables.iter().filter(|(name, table)| {
            is_recent(table, since[0]) && own_tables.get(*name).is_some_and(|own| clocks.is_unlogged(table, own))
        }));
        let schema_changes = counters(primary, SCHEMA_COUNTERS).await?;
        let primary_objects = objects(primary).await?;
        let mut differing_objects = differing(&primary_objects, &objects(own).await?);
        if suspects.is_empty() && unlogged.is_empty() && differing_objects.is_empty() {
            return Ok(Vec::new());
        }

        sleep(SETTLING_TIME).await;
        catch_up().await?;
        let mut differing_tables = Vec::new();
        for (name, table) in suspects {
            let sums = checksum(own, name).await?.zip(checksum(primary, name).await?);
            if sums.is_some_and(|(own, on_primary)| own != on_primary) {
                differing_tables.push((name, table));
            }
        }
        if !unlogged.is_empty() && differing_tables.is_empty() {
            // A table that is still being written is left to the next comparison.
            let now = tables(primary).await?;
            unlogged.retain(|(name, table)| now.get(*name).is_some_and(|now| now.changed == table.changed));
            for (name, table) in unlogged.into_iter().take(MAX_COUNTED_TABLES) {
                let counts = tokio::try_join!(count(own, name), count(primary, name))?;
                if matches!(counts, (Some(own), Some(on_primary)) if own != on_primary) {
                    differing_tables.push((name, table));
                }
            }
        }
        let still_differing = differing(&primary_objects, &objects(own).await?);
        // A replica has a transaction before the primary shows it.
        let applied = history::parse(&self.executed().await?)?;
        let committed = history::parse(&primary.row("SELECT @@gtid_executed AS executed").await?["executed"])?;
        ensure!(committed.contains(&applied), "it is ahead");
        let is_settled = objects(primary).await? == primary_objects;
        ensure!(is_settled && counters(primary, SCHEMA_COUNTERS).await? == schema_changes, "the schema is changing");
        let now = tables(primary).await?;
        differing_tables.retain(|(name, table)| now.get(*name).is_some_and(|now| now.changed == table.changed));
        differing_objects.retain(|name| still_differing.contains(name));
        let rows = differing_tables
            .iter()
            .map(|((db, name), _)| format!("the rows of {}.{}", identifier(db), identifier(name)));
        Ok(differing_objects.into_iter().chain(rows).collect())
    }

    /// Returns what differs. If anything does, the replica is cloned again.
    pub async fn compare_now(&self) -> Result<Vec<String>> {
        let (Some(upstream), Some(primary_changes)) = (self.upstream.get(), self.primary_changes.get()) else {
            return Ok(Vec::new());
        };
        if self.row_check() == Some(RowCheck::Differs) {
            return Ok(vec!["its data".into()]);
        } else if self.options()?.has_filters() {
            return Ok(Vec::new());
        }
        let primary = self.connect_to(&upstream)?;
        let own = self.maintenance.another();
        let started = Instant::now();
        let comparing = async {
            let mut seconds = [0u64; 2];
            for (second, session) in seconds.iter_mut().zip([&primary, &own]) {
                *second = session.row("SET lock_wait_timeout = 2; SELECT unix_timestamp() - 1 AS now").await?["now"]
                    .parse()?;
            }
            let changes = [primary_changes, changes(&own).await?];
            let own_start = seconds[1].saturating_sub(counters(&own, "Uptime$").await?.parse()?);
            let clocks = Clocks { on_primary: seconds[0], own: seconds[1], own_start };
            anyhow::Ok((changes, seconds, self.differences(&primary, &own, &clocks).await?))
        };
        let result = comparing.await;
        primary.close_later();
        own.close_later();
        self.compared
            .with(|compared| compared.next = Some(Instant::now() + MAX_PAUSE.min(PAUSE_FACTOR * started.elapsed())));
        let (changes, seconds, differences) = result?;
        self.compared.with(|compared| {
            compared.changes = changes;
            compared.seconds = seconds;
        });
        // The data may have been replaced meanwhile.
        if !differences.is_empty() && self.upstream.get().is_some_and(|now| now.data_id == upstream.data_id) {
            tracing::warn!("it differs from the primary in {}", list(&differences));
            self.set_row_check(&RowCheck::Differs)?;
        }
        Ok(differences)
    }

    /// A comparison without a result is repeated later and causes no notice, since a busy primary is the usual cause.
    pub async fn compare_if_due(&self) -> Result<()> {
        let compared = self.compared.get();
        if compared.next.is_none_or(|next| next <= Instant::now())
            && compared.changes != [self.primary_changes.get().unwrap_or_default(), changes(&self.maintenance).await?]
            && let Err(error) = self.compare_now().await
        {
            tracing::info!("cannot compare it with the primary now: {error:#}");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_counted_if_the_primary_has_written_it_later_than_the_replica() {
        // The primary's clock is 500 s ahead.
        let clocks = Clocks { on_primary: 2500, own: 2000, own_start: 1000 };
        let is_unlogged = |(on_primary, own): (u64, u64)| {
            clocks.is_unlogged(&Table { changed: on_primary, bytes: 0 }, &Table { changed: own, bytes: 0 })
        };
        let cases = [(2400, 1900), (2401, 1900), (2400, 1950), (2400, 1800), (2400, 0), (1490, 0), (1000, 0)];
        assert_eq!(cases.map(is_unlogged), [false, false, false, true, true, true, false]);
    }

    #[test]
    fn an_object_differs_if_one_side_lacks_it_or_has_it_otherwise() {
        let digests = |all: [(&str, &str); 3]| Digests::from(all.map(|(name, digest)| (name.into(), digest.into())));
        let one = digests([("a", "1"), ("b", "1"), ("c", "1")]);
        let other = digests([("a", "1"), ("b", "2"), ("d", "1")]);
        assert_eq!(differing(&one, &other), ["b", "c", "d"]);
    }
}
