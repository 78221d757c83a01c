//! Tables of other engines than InnoDB. New ones are refused, but a database may have some from before.
//!
//! A clone leaves them empty. So no primary that has one is cloned, and a replica that has one counts its rows against
//! the primary's before it is in step.

use std::time::Duration;

use anyhow::{Context as _, Result};
use ashlar_engine_replication::driver::{Held, Upstream};
use tokio::time::timeout;

use super::{
    MySql, list,
    session::{Row, Session, full_name},
    verdict::Verdict,
};

/// BLACKHOLE has no rows to lose.
const QUERY: &str = "SELECT table_schema AS db, table_name AS name, engine AS engine FROM information_schema.tables \
    WHERE engine NOT IN ('InnoDB', 'BLACKHOLE', 'PERFORMANCE_SCHEMA') \
    AND NOT (table_schema = 'mysql' AND table_name IN ('general_log', 'slow_log')) ORDER BY 1, 2";
const REMEDY: &str = "On the primary, run ALTER TABLE ... ENGINE=InnoDB for each.";
/// For how long writes to these tables may be held up on the primary.
const LOCK_TIME: Duration = Duration::from_secs(10);

/// Rows with the columns `db`, `name` and `engine`.
pub async fn of_other_engines(session: &Session) -> Result<Vec<Row>> {
    session.rows(QUERY).await
}

async fn names(session: &Session) -> Result<Vec<String>> {
    Ok(of_other_engines(session).await?.iter().map(full_name).collect())
}

async fn count(session: &Session, tables: &[String]) -> Result<Vec<u64>> {
    let mut counts = Vec::new();
    for table in tables {
        counts.push(session.row(&format!("SELECT count(*) AS n FROM {table}")).await?["n"].parse()?);
    }
    Ok(counts)
}

/// Counts tell: a change of a row that is missing would have stopped the applier.
fn judge(tables: &[String], own: &[u64], primarys: &[u64]) -> Verdict {
    let larger = tables.iter().zip(own.iter().zip(primarys)).filter(|(_, (own, primarys))| own > primarys);
    match Vec::from_iter(larger.map(|(table, _)| table.clone())) {
        larger if !larger.is_empty() => Verdict::HasMore(larger),
        _ if own != primarys => Verdict::Differs,
        _ => Verdict::Same,
    }
}

pub fn has_more(tables: &[String]) -> anyhow::Error {
    let remedy = "Dump the rows that you need from this pod, and then replace it with a RebuildInstance request.";
    Held::error(format!("it has rows that the primary lacks, in {}", list(tables)), remedy)
}

impl MySql {
    pub async fn tables_notice(&self) -> Result<Option<String>> {
        let tables = names(&self.chores).await?;
        Ok((!tables.is_empty()).then(|| {
            format!(
                "No replica can be made, and a crash can lose rows, while tables are not InnoDB: {}. {REMEDY}",
                list(&tables)
            )
        }))
    }

    /// If the primary cannot be asked, the count after the clone finds them.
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
        Err(Held::error(message, REMEDY))
    }

    /// For a replica that was never compared, and so may have come from a clone without their rows.
    pub async fn ensure_no_doubt(&self) -> Result<()> {
        let tables = names(&self.chores).await?;
        if tables.is_empty() || self.replica().await?["Source_Host"].is_empty() {
            return Ok(());
        }
        Err(Held::error(format!("it may lack rows of {}", list(&tables)), "Bring the last primary back."))
    }

    /// `tables` are those that it had before it was attached. One that has been converted since may be an empty one.
    pub async fn count_rows(&self, upstream: &Upstream, tables: &[String]) -> Result<Verdict> {
        let primary = self.connect_to(upstream)?;
        let own = self.chores.another();
        let counting = async {
            self.catch_up_with(&primary).await?;
            let primarys = names(&primary).await?;
            if !tables.iter().all(|table| primarys.contains(table)) {
                return Ok(Verdict::Differs);
            }
            let locks = Vec::from_iter(tables.iter().map(|table| format!("{table} READ"))).join(", ");
            primary.run(&format!("SET lock_wait_timeout = {}; LOCK TABLES {locks}", LOCK_TIME.as_secs())).await?;
            timeout(LOCK_TIME, self.catch_up_with(&primary)).await.context("it is too far behind")??;
            // A table that is marked as crashed cannot be counted.
            let (primarys, own) = tokio::join!(count(&primary, tables), count(&own, tables));
            let primarys = primarys?;
            anyhow::Ok(own.map_or(Verdict::Differs, |own| judge(tables, &own, &primarys)))
        };
        let verdict = counting.await;
        primary.close_later();
        verdict.with_context(|| format!("it cannot compare {} with the primary", list(tables)))
    }

    /// Attaches it, and counts once for each start of the server: a restart empties a MEMORY table, and may damage others.
    pub async fn attach_and_count(&self, upstream: &Upstream) -> Result<()> {
        if self.is_counted.get() {
            return self.receive_from(upstream).await;
        }
        // Remembered, since an attempt that is given up may have applied their conversion.
        let found = names(&self.chores).await?;
        let tables = self.uncounted.with(|tables| tables.get_or_insert(found).clone());
        self.receive_from(upstream).await?;
        let verdict = if tables.is_empty() { Verdict::Same } else { self.count_rows(upstream, &tables).await? };
        self.set_verdict(&verdict)?;
        match verdict {
            Verdict::Same => _ = self.is_counted.set(true),
            Verdict::Differs => {
                return Err(Held::error(
                    format!("its rows differ from the primary's in one of {}", list(&tables)),
                    REMEDY,
                ));
            }
            Verdict::HasMore(tables) => return Err(has_more(&tables)),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replica_with_fewer_rows_is_copied_and_one_with_more_is_kept() {
        let judge = |own: [u64; 2]| judge(&["a".into(), "b".into()], &own, &[5, 0]);
        assert_eq!(
            [[5, 0], [0, 0], [0, 3]].map(judge),
            [Verdict::Same, Verdict::Differs, Verdict::HasMore(vec!["b".into()])]
        );
    }
}
