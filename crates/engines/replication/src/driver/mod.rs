//! The driver of an engine whose failovers the operator decides: it takes orders, and reports how far it has come.

mod archive;
mod backup;
mod copying;
mod engine;
mod follow;
mod freshness;
mod isolation;
mod lead;
mod ledger;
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
};
use async_trait::async_trait;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};

use self::ledger::Ledger;
pub use self::{
    backup::{Backups, restore},
    engine::{Damaged, Engine, Fit, Held, Progress, Source, Upstream},
};

pub fn certificates(context: &Context) -> Option<Certificates> {
    Certificates::find_named(context, ["ca.pem", "cert.pem", "key.pem"])
}

pub fn new<E: Engine>(context: Context) -> Result<Arc<dyn Driver>> {
    let engine = E::new(&context)?;
    let ledger = Shared::new(Ledger::open(context.path(E::VOLUME), engine.has_files())?);
    let (orders, condition, replaced_in, archive) = Default::default();
    let last_asked = Shared::new(Instant::now());
    let member = Member { context, engine, ledger, orders, condition, last_asked, replaced_in, archive };
    member.change(|_| ());
    Ok(Arc::new(member))
}

struct Member<E> {
    context: Context,
    engine: E,
    ledger: Shared<Ledger>,
    /// The newest that are on disk.
    orders: watch::Sender<Option<DesiredRole>>,
    condition: watch::Sender<Condition>,
    archive: archive::Progress,
    /// When a replica last asked for the [`Source`].
    last_asked: Shared<Instant>,
    /// The epoch in which it has found another primary to have succeeded it.
    replaced_in: Shared<Option<i64>>,
}

#[derive(Clone, Default, PartialEq)]
struct Condition {
    state: State,
    changes: u64,
    echo: String,
    role: ReportedRole,
    /// The orders that a primary has carried out.
    led_in: Option<ashlar_protocol::failover::Term>,
    hands_to: Option<String>,
    /// What it is busy with.
    awaited: Option<Waiting>,
    /// Why its last attempt to play its part has failed.
    fault: Option<Waiting>,
    /// Why it has given up its data.
    copies_since: Option<&'static str>,
    is_copying: bool,
    /// Its data is too old to be read.
    is_stale: bool,
    is_blocked: bool,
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

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Question {
    /// For a [`Source`].
    Source,
    /// For the position up to which a replica has received.
    Received,
    /// For the [`ashlar_protocol::failover::Term`] in which it leads, if any. It is no sign of a replica, as `Source` is.
    LedIn,
    /// For [`Engine::answer`].
    Engine(Value),
}

pub async fn ask<A: DeserializeOwned>(context: &Context, address: &str, question: &impl Serialize) -> Result<A> {
    context.ask_peer(address, &Question::Engine(serde_json::to_value(question)?)).await
}

impl Condition {
    fn shown_state(&self) -> State {
        match &self.state {
            _ if self.is_hung || self.fault.is_some() => State::Down,
            State::Primary(leading) => State::Primary(ashlar_protocol::failover::PrimaryStatus {
                switchover_to: self.hands_to.clone(),
                ..leading.clone()
            }),
            state => state.clone(),
        }
    }

    fn is_working(&self) -> bool {
        !self.is_hung && self.fault.is_none() && self.role != ReportedRole::None
    }

    fn shown_role(&self) -> ReportedRole {
        if self.is_working() && !self.is_stale { self.role } else { ReportedRole::None }
    }

    fn waiting(&self) -> Option<Waiting> {
        match &self.fault {
            _ if self.is_full => Some(waiting("its data volume is full", "Expand the volume.")),
            None if self.is_blocked => Some(waiting(
                "its engine runs, but lets no new connection in",
                "Look for a long lock on a system catalog, or a saturated disk.",
            )),
            _ if self.is_hung => Some(waiting("its engine takes no new connection", "If this lasts, it is restarted.")),
            Some(fault) => Some(fault.clone()),
            None => self.awaited.clone(),
        }
    }
}

const DAMAGE_REMEDY: &str =
    "It is tried again. If a replica stays so, check its disk and log, or replace it with a RebuildInstance request.";

impl<E: Engine> Member<E> {
    /// Makes a change, and tells the operator and the kubelet what follows from it and from the ledger.
    fn change(&self, change: impl FnOnce(&mut Condition)) {
        let old = self.condition.borrow().clone();
        let entry = self.ledger.with(|ledger| ledger.entry().clone());
        let mut new = old.clone();
        change(&mut new);
        new.changes += u64::from(new.shown_state() != old.shown_state());
        self.context.set_replica_status(ReplicaStatus {
            data_id: entry.copy,
            has_data: entry.is_whole,
            term: entry.term,
            last_primary: entry.reign,
            state: new.shown_state(),
            answered_challenge: new.echo.clone(),
            changes: new.changes,
            is_stopping: self.context.is_stopping(),
            is_cloning: new.is_copying && new.fault.is_none(),
        });
        self.context.set_waiting(new.waiting());
        self.context.set_ready(new.shown_role() != ReportedRole::None);
        if new.shown_role() != old.shown_role() {
            self.context.probe_now();
        }
        if new != old {
            self.condition.send_replace(new);
        }
    }

    fn awaits(&self, message: impl Into<String>) {
        self.change(|condition| condition.awaited = Some(waiting(message, "")));
    }

    fn has_data(&self) -> bool {
        self.ledger.with(|ledger| ledger.entry().is_whole)
    }

    fn own_copy(&self) -> String {
        self.ledger.with(|ledger| ledger.entry().copy.clone())
    }

    /// The old data loses its name first, and the new is whole only once `work` has ended.
    async fn replace_data(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        self.ledger.with(|ledger| ledger.rename(false))?;
        self.change(|condition| (condition.state, condition.role) = (State::Starting, ReportedRole::None));
        work.await?;
        self.ledger.with(|ledger| ledger.update(|entry| entry.is_whole = true))
    }

    fn challenge(&self) -> String {
        self.orders.borrow().as_ref().map(|orders| orders.challenge.clone()).unwrap_or_default()
    }
}

#[async_trait]
impl<E: Engine> Driver for Member<E> {
    async fn run(&self) -> Result<ExitStatus> {
        self.supervise().await.map(|()| ExitStatus::default())
    }

    async fn operate(&self, operation: Operation) -> Result<Outcome> {
        let role = self.condition.borrow().shown_role();
        let is_working = self.condition.borrow().is_working();
        match operation {
            Operation::Role => match role {
                ReportedRole::Primary(epoch) => Ok(Outcome::Succeeded(format!("primary {epoch}"))),
                ReportedRole::Secondary => Ok(Outcome::Succeeded("secondary".into())),
                ReportedRole::None => anyhow::bail!("it neither leads nor follows yet"),
            },
            Operation::Switchover { current, candidate } => self.hand_over(&current, candidate).await,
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
                self.engine.provision(&statement, &name, &password).await?;
                Ok(Outcome::Succeeded(String::new()))
            }
            other => Err(other.unsupported()),
        }
    }

    async fn collect_metrics(&self, vitals: &mut Metrics) -> Result<()> {
        self.engine.collect_metrics(vitals).await
    }

    async fn extract(&self, what: Extract, sink: &mut Sink<'_>) -> Result<Value> {
        self.give(what, sink).await
    }

    async fn answer(&self, question: Value) -> Result<Value> {
        match serde_json::from_value(question)? {
            Question::Received => Ok(json!(self.engine.progress().await?.received)),
            Question::LedIn => Ok(json!(self.condition.borrow().led_in)),
            Question::Engine(question) => self.engine.answer(question).await,
            Question::Source => {
                let term = self.condition.borrow().led_in.context("it does not lead yet")?;
                let entry = self.ledger.with(|ledger| ledger.entry().clone());
                let is_sole = entry.kept.is_some_and(|kept| kept.orders.is_only_replica);
                anyhow::ensure!(!is_sole, "it has not heard of other members yet");
                self.last_asked.set(Instant::now());
                let (position, history) = self.engine.describe().await?;
                let has_certificate = certificates(&self.context).is_some();
                let now = self.condition.borrow().clone();
                let is_healthy = now.is_working() && !now.is_blocked && !now.is_full && !self.context.is_stopping();
                Ok(json!(Source { term, position, has_certificate, database: entry.database, is_healthy, history }))
            }
        }
    }
}
