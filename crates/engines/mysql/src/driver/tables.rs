//! Tables of other engines than InnoDB. New ones are refused, but a database may have some from before.
//!
//! A clone leaves them empty. So a primary that has such a table is not cloned, and a replica that has one compares its
//! row count with the primary's before it counts as in sync.

use std::time::Duration;

use anyhow::{Context as _, Result};
use ashlar_engine_replication::driver::{Postponed, Upstream};
use tokio::time::timeout;

use super::{
    MySql, list,
    row_check::RowCheck,
    session::{Row, Session, full_name},
};

/// BLACKHOLE has no rows to lose.
const QUERY: &str = "SELECT table_schema AS db, table_name AS name, engine AS engine FROM information_schema.tables \
    WHERE engine NOT IN ('InnoDB', 'BLACKHOLE', 'PERFORMANCE_SCHEMA') \
    AND NOT (table_schema = 'mysql' AND table_name IN ('general_log', 'slow_log')) ORDER BY 1, 2";
const REMEDY: &str = "On the primary, run ALTER TABLE ... ENGINE=InnoDB for each.";
/// For how long writes to these tables may be held up on the primary.
const LOCK_TIME: Duration = Duration::from_secs(10);

/// Rows with the columns `db`, `name` and `engine`.
pub async fn non_innodb_tables(session: &Session) -> Result<Vec<Row>> {
    session.rows(QUERY).await
}

async fn names(session: &Session) -> Result<Vec<String>> {
    Ok(non_innodb_tables(session).await?.iter().map(full_name).collect())
}

async fn count(session: &Session, tables: &[String]) -> Result<Vec<u64>> {
    let mut counts = Vec::new();
    for table in tables {
        counts.push(session.row(&format!("SELECT count(*) AS n FROM {table}")).await?["n"].parse()?);
    }
    Ok(counts)
}

/// Counts are enough, since a change of a missing row would have stopped the applier.
fn compare_counts(tables: &[String], own: &[u64], on_primary: &[u64]) -> RowCheck {
    let larger = tables.iter().zip(own.iter().zip(on_primary)).filter(|(_, (own, on_primary))| own > on_primary);
    let larger = Vec::from_iter(larger.map(|(table, _)| table.clone()));
    if !larger.is_empty() {
        RowCheck::HasExtraRows(larger)
    } else if own != on_primary {
        RowCheck::Differs
    } else {
        RowCheck::Same
    }
}

pub fn extra_rows_error(tables: &[String]) -> anyhow::Error {
    let remedy = "Dump the rows that you need from this pod, and then replace it with a RebuildInstance request.";
    Postponed::error(format!("it has rows that the primary lacks, in {}", list(tables)), remedy)
}

impl MySql {
    pub async fn tables_notice(&self) -> Result<Option<String>> {
        let tables = names(&self.maintenance).await?;
        Ok((!tables.is_empty()).then(|| {
            format!(
                "No replica can be made, and a crash can lose rows, while tables are not InnoDB: {}. {REMEDY}",
                list(&tables)
            )
        }))
    }

    /// Fails if the primary has non-InnoDB tables. If it cannot be asked, the count after the clone finds them.
    pub async fn ensure_clonable(&self, upstream: &Upstream) -> Result<()> {
        let primary = self.connect_to(upstream)?;
        let tables = timeout(LOCK_TIME, names(&primary)).await.ok().and_then(Result::ok).unwrap_or_default();
        primary.close_later();
        if tables.is_empty() {
            return Ok(());
        }
        let message = format!(
            "it needs a copy of the primary, and a copy would lack the rows of tables that are not InnoDB: {}",
            list(&tables)
        );
        Err(Postponed::error(message, REMEDY))
    }

    /// For a replica that was never compared, and so may come from a clone that lacks the rows of these tables.
    pub async fn ensure_no_unchecked_tables(&self) -> Result<()> {
        let tables = names(&self.maintenance).await?;
        if tables.is_empty() || self.replica_status().await?["Source_Host"].is_empty() {
            return Ok(());
        }
        Err(Postponed::error(format!("it may lack rows of {}", list(&tables)), "Bring the last primary back."))
    }

    /// `tables` are those that the replica had before it began to replicate. A table that has been converted since may
    /// be empty.
    pub async fn count_rows(&self, upstream: &Upstream, tables: &[String]) -> Result<RowCheck> {
        let primary = self.connect_to(upstream)?;
        let own = self.maintenance.another();
        let counting = async {
            self.catch_up_with(&primary).await?;
            let on_primary = names(&primary).await?;
            if !tables.iter().all(|table| on_primary.contains(table)) {
                return Ok(RowCheck::Differs);
            }
            let locks = Vec::from_iter(tables.iter().map(|table| format!("{table} READ"))).join(", ");
            primary.run(&format!("SET lock_wait_timeout = {}; LOCK TABLES {locks}", LOCK_TIME.as_secs())).await?;
            timeout(LOCK_TIME, self.catch_up_with(&primary)).await.context("it is too far behind")??;
            // A table that is marked as crashed cannot be counted.
            let (on_primary, own) = tokio::join!(count(&primary, tables), count(&own, tables));
            let on_primary = on_primary?;
            anyhow::Ok(own.map_or(RowCheck::Differs, |own| compare_counts(tables, &own, &on_primary)))
        };
        let row_check = counting.await;
        primary.close_later();
        row_check.with_context(|| format!("it cannot compare {} with the primary", list(tables)))
    }

    /// Starts replication, and counts once for each start of the server: a restart empties a MEMORY table, and may
    /// damage others.
    pub async fn attach_and_count(&self, upstream: &Upstream) -> Result<()> {
        if self.is_counted.get() {
            return self.receive_from(upstream).await;
        }
        // The list is remembered, since a cancelled attempt may have applied their conversion to InnoDB.
        let found = names(&self.maintenance).await?;
        let tables = self.uncounted.with(|tables| tables.get_or_insert(found).clone());
        self.receive_from(upstream).await?;
        let row_check = if tables.is_empty() { RowCheck::Same } else { self.count_rows(upstream, &tables).await? };
        self.set_row_check(&row_check)?;
        match row_check {
            RowCheck::Same => _ = self.is_counted.set(true),
            RowCheck::Differs => {
                return Err(Postponed::error(
                    format!("its rows differ from the primary's in one of {}", list(&tables)),
                    REMEDY,
                ));
            }
            RowCheck::HasExtraRows(tables) => return Err(extra_rows_error(&tables)),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_with_fewer_rows_is_copied_and_one_with_more_is_kept() {
        let compare_counts = |own: [u64; 2]| compare_counts(&["a".into(), "b".into()], &own, &[5, 0]);
        assert_eq!(
            [[5, 0], [0, 0], [0, 3]].map(compare_counts),
            [RowCheck::Same, RowCheck::Differs, RowCheck::HasExtraRows(vec!["b".into()])]
        );
    }
}
