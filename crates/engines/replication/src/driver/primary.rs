//! Runs the primary: watches its standbys, and steps down in a switchover.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use anyhow::Result;
use ashlar_engine_kit::driver::{POLL_INTERVAL, keep_declarations};
use ashlar_protocol::{
    Outcome,
    failover::{Commits, Position, PrimaryStatus, Role, State, Term},
};
use tokio::time::{Instant, sleep, timeout};

use super::{Engine, Postponed, Question, ReplicationDriver, ReportedRole, isolation::REPLACED, state_file::random_id};

pub const TICK: Duration = Duration::from_millis(500);
/// How long commits wait for a disconnected standby before the operator is asked to do without it.
const OVERDUE_AFTER: Duration = Duration::from_secs(5);
/// After this long with no standby at all, the operator is down or may not do without one, so waiting clients are
/// disconnected. Few clients time out sooner.
const DISCONNECT_AFTER: Duration = Duration::from_secs(10);
/// How long a running engine may refuse the agent's queries, as when it has no connection to spare.
const QUERY_FAILURE_TIME: Duration = Duration::from_secs(10);
const STEP_DOWN_TIME: Duration = Duration::from_secs(15);
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// How long the operator may take to find a successor.
const SUCCESSOR_TIME: Duration = Duration::from_secs(5);

impl<E: Engine> ReplicationDriver<E> {
    pub async fn run_primary(&self, term: Term, data_id: &str, commits: &Commits) -> Result<Infallible> {
        anyhow::ensure!(self.has_data() && self.data_id() == data_id, "it is to be the primary, but has lost its data");
        anyhow::ensure!(self.replaced_in_epoch.get() != Some(term.epoch), REPLACED);
        if self.status.borrow().primary_term.is_none() {
            self.set_waiting("it is recovering, or applying what it has received, to become the primary");
        }
        self.engine.become_primary(term.epoch, commits).await?;
        self.engine.server().forget_errors();
        if self.state_file.with(|file| file.stored().database.is_empty()) {
            // Without a database ID, replicas only keep damaged data instead of cloning, which is no reason not to
            // serve.
            let _ =
                random_id().and_then(|name| self.state_file.with(|file| file.update(|stored| stored.database = name)));
        }
        self.last_polled.set(Instant::now());
        self.update_status(|status| {
            status.state = State::Primary(PrimaryStatus::default());
            status.role = ReportedRole::Primary(term.epoch);
            status.primary_term = Some(term);
            status.fault = None;
            status.waiting_for = None;
            status.is_stale = false;
            // The replicas have long reported this primary as lost, so the operator would take it for silent.
            status.answered_challenge = self.challenge();
        });
        let data_ids = if let Commits::Synchronous(data_ids) = commits { &data_ids[..] } else { &[] };
        tokio::select! {
            result = self.watch_standbys(data_ids, *commits != Commits::Local) => result,
            () = self.fence_when_replaced(term.epoch) => anyhow::bail!(REPLACED),
            never = self.confirm_standbys(data_ids) => match never {},
            never = self.run_maintenance(true) => match never {},
            never = keep_declarations(&self.context, &self.engine) => match never {},
        }
    }

    fn update_primary_status(&self, change: impl FnOnce(&mut PrimaryStatus)) {
        self.update_status(|status| {
            if let State::Primary(primary) = &mut status.state {
                change(primary);
            }
        });
    }

    async fn confirm_standbys(&self, data_ids: &[String]) -> Infallible {
        if !data_ids.is_empty() {
            while let Err(error) = self.engine.confirm_standbys(data_ids).await {
                tracing::warn!("cannot tell whether a standby has caught up: {error:#}");
                sleep(4 * TICK).await;
            }
            self.update_primary_status(|primary| primary.is_confirmed = true);
        }
        std::future::pending().await
    }

    async fn watch_standbys(&self, data_ids: &[String], is_synchronous: bool) -> Result<Infallible> {
        let mut desired = self.desired.subscribe();
        let mut answered = Instant::now();
        let mut missing_since = BTreeMap::new();
        let mut could_commit = answered;
        loop {
            let challenge = self.challenge();
            self.engine.server().ensure_running().await?;
            match self.engine.connected_standbys().await {
                Ok(connected) => {
                    answered = Instant::now();
                    let missing: Vec<String> =
                        data_ids.iter().filter(|data_id| !connected.contains(data_id)).cloned().collect();
                    missing_since.retain(|data_id, _| missing.contains(data_id));
                    if !is_synchronous || missing.len() != data_ids.len() {
                        could_commit = answered;
                    }
                    let mut overdue = missing.clone();
                    overdue.retain(|data_id| {
                        missing_since.entry(data_id.clone()).or_insert(answered).elapsed() > OVERDUE_AFTER
                    });
                    self.update_primary_status(|primary| {
                        primary.missing = missing;
                        primary.overdue = overdue;
                    });
                    self.update_status(|status| status.answered_challenge = challenge);
                    if answered - could_commit > DISCONNECT_AFTER {
                        // A failure is retried at the next tick.
                        let _ = self.engine.disconnect_waiting_commits().await;
                    }
                }
                Err(error) if answered.elapsed() > QUERY_FAILURE_TIME => return Err(error),
                Err(_) => self.engine.server().ensure_running().await?,
            }
            tokio::select! {
                () = sleep(TICK) => {}
                () = self.engine.server().ended() => {}
                _ = desired.changed() => {}
            }
        }
    }

    /// Ends writes, and gives the replica at `successor` time to receive the last of them.
    pub async fn step_down(&self, successor: &str) -> Result<()> {
        self.set_waiting("it is handing over");
        self.flush_before_step_down().await;
        // Clients are waiting, so a slow disk gets no extra time. The kill loses no acknowledged write.
        let Ok(last) = timeout(STEP_DOWN_TIME, self.engine.step_down(STEP_DOWN_TIME)).await else {
            self.engine.server().kill().await;
            return Ok(());
        };
        let Some(last) = last? else { return Ok(()) };
        let received = async || self.context.ask_peer::<Position>(successor, &Question::Received).await;
        let drain = async {
            while !received().await.is_ok_and(|position| position.contains(&last)) {
                sleep(POLL_INTERVAL).await;
            }
        };
        // If the successor lacks something, the election will show it.
        let _ = timeout(DRAIN_TIME, drain).await;
        Ok(())
    }

    /// Requests a switchover and waits for it. The operator moves the role once it sees the request and a standby that
    /// can take over.
    pub async fn switch_over(&self, leaving: &str, candidate: Option<String>) -> Result<Outcome> {
        let role = |desired: &Option<ashlar_protocol::failover::DesiredRole>| {
            desired.as_ref().map(|desired| desired.role.clone())
        };
        let mut desired = self.desired.subscribe();
        let is_primary = || matches!(role(&self.desired.borrow()), Some(Role::Primary { .. }));
        if leaving == self.context.pod().name && is_primary() && self.status.borrow().primary_term.is_some() {
            match self.engine.prepare_to_step_down().await {
                Err(error) if error.is::<Postponed>() => return Ok(Outcome::NotYet(error.to_string())),
                prepared => prepared?,
            }
            self.await_archive().await;
            let _request = SwitchoverRequest::new(self, candidate.clone().unwrap_or_default());
            let _ = timeout(
                SUCCESSOR_TIME,
                desired.wait_for(|desired| !matches!(role(desired), Some(Role::Primary { .. }))),
            )
            .await;
        }
        let is_settled =
            |desired: &Option<_>| matches!(role(desired), Some(Role::Primary { .. } | Role::Replica { .. }));
        let _ = timeout(STEP_DOWN_TIME + DRAIN_TIME, desired.wait_for(is_settled)).await;
        Ok(match (role(&self.desired.borrow()), candidate) {
            (Some(Role::Replica { primary, .. }), _) if primary != leaving => Outcome::Succeeded(String::new()),
            (Some(Role::Primary { .. }), _) if leaving != self.context.pod().name => Outcome::Succeeded(String::new()),
            (Some(Role::Primary { .. }), Some(pod)) => {
                Outcome::NotYet(format!("{pod} is no standby that has caught up"))
            }
            (Some(Role::Primary { .. }), None) => Outcome::NotYet("no standby has caught up".into()),
            _ => Outcome::NotYet("there is no other primary yet".into()),
        })
    }
}

/// The request is withdrawn on drop, so that a cancelled call causes no switchover later.
struct SwitchoverRequest<'a, E: Engine>(&'a ReplicationDriver<E>);

impl<'a, E: Engine> SwitchoverRequest<'a, E> {
    fn new(driver: &'a ReplicationDriver<E>, candidate: String) -> Self {
        driver.update_status(|status| status.switchover_to = Some(candidate));
        Self(driver)
    }
}

impl<E: Engine> Drop for SwitchoverRequest<'_, E> {
    fn drop(&mut self) {
        self.0.update_status(|status| status.switchover_to = None);
    }
}
