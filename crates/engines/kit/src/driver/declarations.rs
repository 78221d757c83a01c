//! Keeps the declared databases and logins in an engine, and undoes what clients change in them.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use anyhow::Result;
use ashlar_agent::Context;
use ashlar_protocol::declaration::{Declaration, Problem, Verdict};
use async_trait::async_trait;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::POLL_INTERVAL;

/// How often every declaration is compared with the engine.
const PERIOD: Duration = Duration::from_secs(10);
/// A new problem is looked at again this soon, a few times.
const RETRY_DELAY: Duration = Duration::from_secs(1);
const QUICK_RETRIES: u32 = 3;
/// How long one pass works on new declarations. Then the others get their turn, with a fresh catalog.
const PASS_TIME: Duration = Duration::from_secs(2);
const STEP_TIMEOUT: Duration = Duration::from_secs(120);
/// A declaration that needs more changes in a row is being undone as fast as it is applied.
const MAX_CHANGES: u32 = 8;

/// What one step has done for a declaration.
pub enum Step {
    /// It has changed the engine, as described. The next step needs a new catalog.
    Changed(String),
    /// The same, for a change that users must hear of even if the declaration is new to this agent.
    Repaired(String),
    Done(Option<Problem>),
}

impl Step {
    pub fn created_database(declaration: &Declaration, name: &str) -> Self {
        if !declaration.has_existed {
            return Self::Changed(format!("created the database {name}"));
        }
        let cause = if declaration.was_applied { "was dropped or renamed" } else { "is not in this new Cluster" };
        Self::Repaired(format!("the database {name} {cause}, so it has been created again, empty"))
    }
}

/// An engine that takes declarations.
#[async_trait]
pub trait Logins: Sync {
    /// The engine's logins and databases. It is read once for many declarations.
    type Catalog: Send;

    async fn read_catalog(&self) -> Result<Self::Catalog>;

    /// Makes the next change that the declaration needs. Names that it takes must be entered into `catalog`, so that no
    /// other declaration takes them too. The future may be dropped at any point.
    async fn advance(&self, catalog: &mut Self::Catalog, declaration: &Declaration) -> Result<Step>;
}

struct State {
    declaration: Arc<Declaration>,
    due: Instant,
    /// The engine has had all of it, so a further change is a repair.
    is_settled: bool,
    /// How many steps in a row have changed the engine.
    changes: u32,
    /// How many steps in a row have ended with a problem.
    problems: u32,
    last_repair: String,
}

/// Runs for as long as this pod may write to the engine.
pub async fn keep_declarations(context: &Context, engine: &impl Logins) -> Infallible {
    let mut declared = context.declarations().watch();
    let mut states = BTreeMap::<String, State>::new();
    let mut next_round = Instant::now();
    loop {
        let now = Instant::now();
        if next_round <= now {
            next_round = now + PERIOD;
        }
        let in_force = declared.borrow_and_update().clone();
        states.retain(|id, state| in_force.get(id).is_some_and(|current| Arc::ptr_eq(current, &state.declaration)));
        for (id, declaration) in in_force {
            let last_repair = String::new();
            let new = State { declaration, due: now, is_settled: false, changes: 0, problems: 0, last_repair };
            states.entry(id).or_insert(new);
        }
        let due = Vec::from_iter(states.iter_mut().filter(|(_, state)| state.due <= now));
        if !due.is_empty() {
            pass(context, engine, due, next_round).await;
            continue;
        }
        let alarm = states.values().map(|state| state.due).min();
        tokio::select! {
            () = sleep_until(alarm.unwrap_or(now)), if alarm.is_some() => {}
            // Declarations come in bursts.
            _ = declared.changed() => sleep(POLL_INTERVAL).await,
        }
    }
}

async fn pass<L: Logins>(context: &Context, engine: &L, mut due: Vec<(&String, &mut State)>, next_round: Instant) {
    // Repairs go first, then work that has begun, then new objects. A database comes before the logins that use it.
    due.sort_by_key(|(_, state)| {
        (!state.is_settled, state.changes == 0, state.declaration.was_applied, state.declaration.database.is_none())
    });
    let mut catalog = match engine.read_catalog().await {
        Ok(catalog) => catalog,
        Err(error) => {
            // The operator reports a verdict that is long in coming, and the driver an engine that does not answer.
            tracing::warn!("cannot read the logins and databases: {error:#}");
            return sleep(RETRY_DELAY).await;
        }
    };
    let mut deadline = None;
    for (id, state) in due {
        if !state.is_settled && *deadline.get_or_insert(Instant::now() + PASS_TIME) < Instant::now() {
            return;
        }
        if !context.declarations().is_in_force(id) {
            continue;
        }
        let step = timeout(STEP_TIMEOUT, engine.advance(&mut catalog, &state.declaration)).await;
        let step = step.unwrap_or_else(|_| Err(anyhow::anyhow!("it gives no answer in time")));
        if let Some(verdict) = state.record(step, next_round) {
            context.declarations().report(id, verdict);
        }
    }
}

impl State {
    /// Returns the verdict, unless the declaration needs another step at once.
    fn record(&mut self, step: Result<Step>, next_round: Instant) -> Option<Verdict> {
        // The first change of a repair says best what had happened.
        let is_first = self.is_settled && self.changes == 0 && self.problems == 0;
        let is_reported = is_first || matches!(step, Ok(Step::Repaired(_)));
        let problem = match step {
            Ok(Step::Changed(change) | Step::Repaired(change)) => {
                let holder = &self.declaration.holder;
                tracing::info!("{} {}/{}: {change}", holder.kind, holder.namespace, holder.name);
                if is_reported {
                    self.last_repair = format!("{:.0}: {change}", jiff::Timestamp::now());
                }
                self.changes += 1;
                if self.changes < MAX_CHANGES {
                    return None;
                }
                Some(Problem::Refused { message: format!("it accepts a change and does not keep it: {change}") })
            }
            Ok(Step::Done(problem)) => problem,
            Err(error) => Some(Problem::Refused { message: self.describe(&error) }),
        };
        self.changes = 0;
        self.problems = if problem.is_some() { self.problems.saturating_add(1) } else { 0 };
        let is_quick = (1..=QUICK_RETRIES).contains(&self.problems);
        self.due = if is_quick { Instant::now() + RETRY_DELAY } else { next_round };
        // One failed look at what was in order, as when a client's lock is in the way, is not worth a status.
        let is_passing = self.is_settled && self.problems == 1;
        self.is_settled = problem.is_none() || is_passing;
        (!is_passing).then(|| Verdict { problem, last_repair: self.last_repair.clone() })
    }

    fn describe(&self, error: &anyhow::Error) -> String {
        // A client library's error may repeat its cause.
        let mut causes = Vec::from_iter(error.chain().map(ToString::to_string));
        causes.dedup_by(|cause, effect| effect.contains(cause.as_str()));
        let text = causes.join(": ");
        let password = &self.declaration.login.password;
        if password.is_empty() { text } else { text.replace(password, "***") }
    }
}
