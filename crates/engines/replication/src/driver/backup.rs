//! Giving a backup's worker the data and the log, and starting from what it brings back.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::{Context, RestoreSource, Sink};
use ashlar_engine_kit::driver::POLL_INTERVAL;
use ashlar_protocol::{
    backup::{Advance, Extract, FullBackup, TOO_FAR_BEHIND},
    failover::{Role, Term},
};
use async_trait::async_trait;
use futures::future::BoxFuture;
use jiff::Timestamp;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{Engine, Member, ReportedRole, ledger::Ledger, supervision::carries_on};

const CATCH_UP_TIME: Duration = Duration::from_secs(60);

#[async_trait]
pub trait Backups {
    /// A place in the log. It is stored in repositories, so its shape only ever gains fields.
    type Cursor: Serialize + DeserializeOwned + Send + Sync;
    /// Whether a dump takes locks that a failover or a new standby would wait for.
    const DUMP_HOLDS_UP: bool;

    /// Returns what [`Self::restore`] needs to know.
    async fn dump(&self, sink: &mut Sink<'_>) -> Result<Value>;
    /// Afterwards no client's commit is acknowledged, and the log can still be marked and sent. Leading undoes it.
    async fn end_writes(&self) -> Result<()>;
    /// `since` is in the store, so the log before it is not needed for the archive any more.
    async fn mark(&self, since: Option<Self::Cursor>) -> Result<(Timestamp, Self::Cursor, Advance)>;
    async fn send_log(&self, from: Self::Cursor, to: Self::Cursor, sink: &mut Sink<'_>) -> Result<Self::Cursor>;
    /// Replaces any files, gives the administrator this Cluster's password, and leaves the engine stopped.
    async fn restore(&self, source: &RestoreSource) -> Result<()>;
}

pub fn restore<E: Engine>(context: Context, source: RestoreSource) -> BoxFuture<'static, Result<()>> {
    Box::pin(async move {
        let engine = E::new(&context)?;
        let mut ledger = Ledger::open(context.path(E::VOLUME), engine.has_files())?;
        ensure!(ledger.entry().term == Term::default(), "the volume holds a database that has been in service");
        ledger.rename(false)?;
        engine.restore(&source).await?;
        nix::unistd::sync();
        ledger.update(|entry| entry.is_whole = true)
    })
}

impl<E: Engine> Member<E> {
    pub async fn give(&self, what: Extract, sink: &mut Sink<'_>) -> Result<Value> {
        let role = self.condition.borrow().shown_role();
        match (what, role) {
            (Extract::Full, ReportedRole::None) => anyhow::bail!("it neither leads nor follows"),
            (Extract::Full, _) => Ok(json!(self.take(sink).await?)),
            (Extract::Mark { since, wait_seconds }, _) => {
                Ok(json!(self.give_mark(since, Duration::from_secs(wait_seconds)).await?))
            }
            (Extract::Log { from, to }, _) => self.give_log(from, to, sink).await,
        }
    }

    async fn take(&self, sink: &mut Sink<'_>) -> Result<FullBackup> {
        let start = Timestamp::now();
        let mut orders = self.orders.subscribe();
        let first = orders.borrow().clone().context("it has no orders")?;
        if let Role::Replica { address, .. } = &first.role {
            let goal = self.survey(address).await.context("cannot ask the primary how far it is")?.position;
            let caught_up = async {
                while !self.engine.progress().await?.applied.contains(&goal) {
                    sleep(5 * POLL_INTERVAL).await;
                }
                anyhow::Ok(())
            };
            timeout(CATCH_UP_TIME, caught_up).await.context(TOO_FAR_BEHIND)??;
        }
        let is_needed = |now: &Option<_>| E::DUMP_HOLDS_UP && !now.as_ref().is_some_and(|now| carries_on(&first, now));
        let facts = tokio::select! {
            facts = self.engine.dump(sink) => facts?,
            _ = async { orders.wait_for(is_needed).await.map(drop) } => anyhow::bail!("its part in replication has changed"),
        };
        Ok(FullBackup { start, end: Timestamp::now(), metadata: facts })
    }
}
