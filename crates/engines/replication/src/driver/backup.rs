//! Serves full backups and the log to a backup's worker, and restores a volume from them.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::{Context, RestoreSource, Sink};
use ashlar_engine_kit::driver::{POLL_INTERVAL, sync_volume};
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

use super::{Engine, ReplicationDriver, ReportedRole, state_file::StateFile, supervision::continues};

const CATCH_UP_TIME: Duration = Duration::from_secs(60);

/// The result of [`Backups::dump`].
#[derive(Default)]
pub struct Dumped {
    /// What [`Backups::restore`] needs.
    pub metadata: Value,
    /// What users should know of the backup.
    pub notices: Vec<String>,
}

/// What an engine provides for backups and point-in-time recovery.
#[async_trait]
pub trait Backups {
    /// A position in the WAL or binlog. Repositories store it, so fields may only be added.
    type Cursor: Serialize + DeserializeOwned + Send + Sync;
    /// Whether a dump takes locks that a failover or a new standby would wait for.
    const DUMP_BLOCKS_FAILOVER: bool;

    /// About how many bytes a copy of the files has.
    async fn size(&self) -> Result<u64>;
    /// Runs on a replica before it catches up for a backup.
    async fn prepare_primary(&self, _address: &str) {}
    /// Sends a full backup. With `prefers_files`, it need not be one that the first release restores.
    async fn dump(&self, prefers_files: bool, sink: &mut Sink<'_>) -> Result<Dumped>;
    /// Afterwards no client's commit is acknowledged, but the log can still be marked and sent.
    /// [`Engine::become_primary`] undoes this.
    async fn end_writes(&self) -> Result<()>;
    /// Returns the current end of the log, and how it relates to `since`. The archive has the log up to `since`, so the
    /// engine need not keep that part for it.
    async fn mark(&self, since: Option<Self::Cursor>) -> Result<(Timestamp, Self::Cursor, Advance)>;
    /// Sends the log between two marks. Returns the cursor that the worker is to store.
    async fn send_log(&self, from: Self::Cursor, to: Self::Cursor, sink: &mut Sink<'_>) -> Result<Self::Cursor>;
    /// Replaces any files but those of a volume snapshot, gives the administrator this Cluster's password, and leaves the engine stopped.
    async fn restore(&self, source: &RestoreSource) -> Result<()>;
}

/// Restores a backup into a volume that has never been in service. The data counts only once it is all on disk.
pub fn restore<E: Engine>(context: Context, source: RestoreSource) -> BoxFuture<'static, Result<()>> {
    Box::pin(async move {
        let engine = E::new(&context)?;
        let mut state_file = StateFile::open(context.path(E::VOLUME), engine.has_files())?;
        let was_in_service = state_file.stored().term != Term::default();
        if source.is_snapshot() {
            ensure!(was_in_service && state_file.stored().has_data, "the volume holds no whole copy of the snapshot");
        } else {
            ensure!(!was_in_service, "the volume holds a database that has been in service");
        }
        state_file.reset()?;
        engine.restore(&source).await?;
        sync_volume(&context.path(E::VOLUME)).await?;
        state_file.update(|stored| stored.has_data = true)
    })
}

impl<E: Engine> ReplicationDriver<E> {
    pub async fn serve_extract(&self, what: Extract, sink: &mut Sink<'_>) -> Result<Value> {
        let role = self.status.borrow().reported_role();
        match (what, role) {
            (Extract::Size, _) => Ok(json!(self.engine.size().await.ok())),
            (Extract::Full | Extract::Files, ReportedRole::None) => {
                anyhow::bail!("it is neither the primary nor a working replica")
            }
            (Extract::Full, _) => Ok(json!(self.take_full_backup(false, sink).await?)),
            (Extract::Files, _) => Ok(json!(self.take_full_backup(true, sink).await?)),
            (Extract::Mark { since, wait_seconds }, _) => {
                Ok(json!(self.serve_mark(since, Duration::from_secs(wait_seconds)).await?))
            }
            (Extract::Log { from, to }, _) => self.serve_log(from, to, sink).await,
        }
    }

    /// A replica first applies all that the primary has, so the backup holds every commit from before its start.
    async fn take_full_backup(&self, prefers_files: bool, sink: &mut Sink<'_>) -> Result<FullBackup> {
        let start = Timestamp::now();
        let mut desired = self.desired.subscribe();
        let initial = desired.borrow().clone().context("the operator has given it no role")?;
        if let Role::Replica { address, .. } = &initial.role {
            self.engine.prepare_primary(address).await;
            let goal = self.poll_primary(address).await.context("cannot ask the primary how far it is")?.position;
            let caught_up = async {
                while !self.engine.replication_progress().await?.applied.contains(&goal) {
                    sleep(5 * POLL_INTERVAL).await;
                }
                anyhow::Ok(())
            };
            timeout(CATCH_UP_TIME, caught_up).await.context(TOO_FAR_BEHIND)??;
        }
        let must_abort =
            |now: &Option<_>| E::DUMP_BLOCKS_FAILOVER && !now.as_ref().is_some_and(|now| continues(&initial, now));
        let Dumped { metadata, notices } = tokio::select! {
            dumped = self.engine.dump(prefers_files, sink) => dumped?,
            _ = async { desired.wait_for(must_abort).await.map(drop) } => anyhow::bail!("its role in replication has changed"),
        };
        Ok(FullBackup { start, end: Timestamp::now(), metadata, notices })
    }
}
