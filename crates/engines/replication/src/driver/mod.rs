//! The driver of an engine whose failovers the operator decides. It takes up the desired role that the operator sends,
//! and reports its status.

mod access;
mod archive;
mod backup;
mod cloning;
mod engine;
mod freshness;
mod isolation;
mod primary;
mod replica;
mod state_file;
mod supervision;
mod watchdog;

use std::{process::ExitStatus, sync::Arc};

use anyhow::{Context as _, Result};
use ashlar_agent::{Context, Driver, Metrics, Operation, Sink};
use ashlar_engine_kit::driver::{Certificates, Shared, waiting};
use ashlar_protocol::{
    Outcome, Waiting,
    backup::Extract,
    failover::{DesiredRole, ReplicaStatus, State},
    image::Needs,
};
use async_trait::async_trait;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};

use self::state_file::StateFile;
pub use self::{
    access::access,
    backup::{Backups, Dumped, restore},
    engine::{Damaged, Engine, Postponed, PrimaryInfo, Progress, Rejoin, Upstream},
};

/// The pod's TLS files, if TLS is on.
pub fn certificates(context: &Context) -> Option<Certificates> {
    Certificates::find_named(context, ["ca.pem", "cert.pem", "key.pem"])
}

/// Creates the driver for an engine.
pub fn new<E: Engine>(context: Context) -> Result<Arc<dyn Driver>> {
    let engine = E::new(&context)?;
    let state_file = Shared::new(StateFile::open(context.path(E::VOLUME), engine.has_files())?);
    let driver = ReplicationDriver {
        context,
        engine,
        state_file,
        desired: Default::default(),
        status: Default::default(),
        archive: Default::default(),
        last_polled: Shared::new(Instant::now()),
        replaced_in_epoch: Shared::default(),
    };
    driver.update_status(|_| ());
    Ok(Arc::new(driver))
}

struct ReplicationDriver<E> {
    context: Context,
    engine: E,
    state_file: Shared<StateFile>,
    /// The newest desired role whose term is on disk.
    desired: watch::Sender<Option<DesiredRole>>,
    status: watch::Sender<Status>,
    archive: archive::Progress,
    /// When a replica last asked for the [`PrimaryInfo`].
    last_polled: Shared<Instant>,
    /// The epoch in which this pod was the primary, and found that another had replaced it.
    replaced_in_epoch: Shared<Option<i64>>,
}

/// What the driver knows of itself. Every report to the operator and the kubelet is derived from it.
#[derive(Clone, Default, PartialEq)]
struct Status {
    state: State,
    /// Counts the changes of the reported state.
    changes: u64,
    answered_challenge: String,
    role: ReportedRole,
    /// The term that this pod has reached as the primary.
    primary_term: Option<ashlar_protocol::failover::Term>,
    /// The candidate of a switchover that is requested. Empty for any standby.
    switchover_to: Option<String>,
    /// What the driver is busy with.
    waiting_for: Option<Waiting>,
    /// Why the last attempt to take up the desired role failed.
    fault: Option<Waiting>,
    /// Why the data was discarded.
    clone_cause: Option<&'static str>,
    is_cloning: bool,
    /// The data lags too far to serve reads.
    is_stale: bool,
    /// The engine answers a handshake, but lets no new connection in.
    is_blocked: bool,
    /// The engine answers no handshake, or is a primary that has been blocked for too long.
    is_hung: bool,
    is_full: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum ReportedRole {
    #[default]
    None,
    Primary(i64),
    Secondary,
}

/// What one agent asks another. Agents of different releases exchange these, so the names on the wire never change.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Question {
    /// For a [`PrimaryInfo`].
    Source,
    /// For the position up to which a replica has received.
    Received,
    /// For the term in which the peer is the primary, if any. Unlike `Source`, this does not count as a replica's poll.
    #[serde(rename = "ledIn")]
    PrimaryTerm,
    /// For [`Engine::answer`].
    Engine(Value),
}

/// Asks the engine of the replica at `address`, which replies in [`Engine::answer`].
pub async fn ask<A: DeserializeOwned>(context: &Context, address: &str, question: &impl Serialize) -> Result<A> {
    context.ask_peer(address, &Question::Engine(serde_json::to_value(question)?)).await
}

impl Status {
    fn reported_state(&self) -> State {
        if self.is_hung || self.fault.is_some() {
            return State::Down;
        }
        match &self.state {
            State::Primary(primary) => State::Primary(ashlar_protocol::failover::PrimaryStatus {
                switchover_to: self.switchover_to.clone(),
                ..primary.clone()
            }),
            state => state.clone(),
        }
    }

    fn is_working(&self) -> bool {
        !self.is_hung && self.fault.is_none() && self.role != ReportedRole::None
    }

    fn reported_role(&self) -> ReportedRole {
        if self.is_working() && !self.is_stale { self.role } else { ReportedRole::None }
    }

    fn waiting(&self) -> Option<Waiting> {
        if self.is_full {
            Some(waiting("its data volume is full", "Expand the volume."))
        } else if self.is_blocked && self.fault.is_none() {
            Some(waiting(
                "its engine runs, but lets no new connection in",
                "Look for a long lock on a system catalog, or a saturated disk.",
            ))
        } else if self.is_hung {
            Some(waiting("its engine takes no new connection", "If this lasts, it is restarted."))
        } else {
            self.fault.clone().or_else(|| self.waiting_for.clone())
        }
    }
}

const RETRY_REMEDY: &str =
    "It is tried again. If a replica stays so, check its disk and log, or replace it with a RebuildInstance request.";

impl<E: Engine> ReplicationDriver<E> {
    /// Changes the status, and reports it with the stored state to the operator and the kubelet.
    fn update_status(&self, change: impl FnOnce(&mut Status)) {
        let old = self.status.borrow().clone();
        let stored = self.state_file.with(|file| file.stored().clone());
        let mut new = old.clone();
        change(&mut new);
        new.changes += u64::from(new.reported_state() != old.reported_state());
        self.context.set_replica_status(ReplicaStatus {
            data_id: stored.data_id,
            has_data: stored.has_data,
            term: stored.term,
            last_primary: stored.last_primary,
            state: new.reported_state(),
            answered_challenge: new.answered_challenge.clone(),
            changes: new.changes,
            is_stopping: self.context.is_stopping(),
            is_cloning: new.is_cloning && new.fault.is_none(),
        });
        self.context.set_waiting(new.waiting());
        self.context.set_ready(new.reported_role() != ReportedRole::None);
        if new.reported_role() != old.reported_role() {
            self.context.probe_now();
        }
        if new != old {
            self.status.send_replace(new);
        }
    }

    fn set_waiting(&self, message: impl Into<String>) {
        self.update_status(|status| status.waiting_for = Some(waiting(message, "")));
    }

    fn has_data(&self) -> bool {
        self.state_file.with(|file| file.stored().has_data)
    }

    fn data_id(&self) -> String {
        self.state_file.with(|file| file.stored().data_id.clone())
    }

    /// Renews the data ID before `work` touches any file, and marks the data complete only after `work` has succeeded.
    /// So a crash in between leaves no data that could be elected.
    async fn replace_data(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        self.state_file.with(|file| file.renew_data_id(false))?;
        self.update_status(|status| {
            status.state = State::Starting;
            status.role = ReportedRole::None;
        });
        work.await?;
        self.state_file.with(|file| file.update(|stored| stored.has_data = true))
    }

    fn challenge(&self) -> String {
        self.desired.borrow().as_ref().map(|desired| desired.challenge.clone()).unwrap_or_default()
    }
}

#[async_trait]
impl<E: Engine> Driver for ReplicationDriver<E> {
    async fn run(&self) -> Result<ExitStatus> {
        self.supervise().await.map(|()| ExitStatus::default())
    }

    async fn operate(&self, operation: Operation) -> Result<Outcome> {
        let role = self.status.borrow().reported_role();
        let is_working = self.status.borrow().is_working();
        match operation {
            Operation::Role => match role {
                ReportedRole::Primary(epoch) => Ok(Outcome::Succeeded(format!("primary {epoch}"))),
                ReportedRole::Secondary => Ok(Outcome::Succeeded("secondary".into())),
                ReportedRole::None => anyhow::bail!("it is neither the primary nor a working replica yet"),
            },
            Operation::Switchover { current, candidate } => self.switch_over(&current, candidate).await,
            Operation::Reconfigure { .. } if !is_working => Ok(Outcome::NotYet("the engine is not serving".into())),
            Operation::Reconfigure { parameter } => {
                let (name, value) = parameter.context("no parameter is given")?;
                self.engine.reconfigure(&name, &value).await?;
                Ok(Outcome::Succeeded(String::new()))
            }
            Operation::Account { statement, name, password } => {
                if !matches!(role, ReportedRole::Primary(_)) {
                    return Ok(Outcome::NotYet("this pod is not the primary".into()));
                }
                self.engine.provision_account(&statement, &name, &password).await?;
                Ok(Outcome::Succeeded(String::new()))
            }
            other => Err(other.unsupported()),
        }
    }

    async fn needs(&self) -> Result<Needs> {
        self.engine.needs().await
    }

    async fn collect_metrics(&self, metrics: &mut Metrics) -> Result<()> {
        self.engine.collect_metrics(metrics).await
    }

    async fn extract(&self, what: Extract, sink: &mut Sink<'_>) -> Result<Value> {
        self.serve_extract(what, sink).await
    }

    async fn answer(&self, question: Value) -> Result<Value> {
        match serde_json::from_value(question)? {
            Question::Received => Ok(json!(self.engine.replication_progress().await?.received)),
            Question::PrimaryTerm => Ok(json!(self.status.borrow().primary_term)),
            Question::Engine(question) => self.engine.answer(question).await,
            Question::Source => {
                let term = self.status.borrow().primary_term.context("it is not the primary yet")?;
                let stored = self.state_file.with(|file| file.stored().clone());
                let is_only_replica = stored.saved.is_some_and(|saved| saved.desired.is_only_replica);
                anyhow::ensure!(!is_only_replica, "it has not heard of other replicas yet");
                self.last_polled.set(Instant::now());
                let (position, history) = self.engine.describe_primary().await?;
                let has_certificate = certificates(&self.context).is_some();
                let now = self.status.borrow().clone();
                let is_healthy = now.is_working() && !now.is_blocked && !now.is_full && !self.context.is_stopping();
                Ok(json!(PrimaryInfo {
                    term,
                    position,
                    has_certificate,
                    database: stored.database,
                    is_healthy,
                    history
                }))
            }
        }
    }
}
