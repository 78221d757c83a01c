//! Runs a replica: gets data that can rejoin the primary, keeps replicating, and notices when the primary is lost.

use std::{convert::Infallible, time::Duration};

use anyhow::{Context as _, Result};
use ashlar_engine_kit::driver::{Shared, waiting};
use ashlar_protocol::failover::{Link, Position, Role, State};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    Engine, PrimaryInfo, Question, Rejoin, ReplicationDriver, ReportedRole, Upstream, certificates,
    freshness::{Freshness, PrimaryState},
    primary::TICK,
};

/// How long a broken link takes to count as lost, after the engine's own timeout for a silent connection.
const LOST_AFTER: Duration = Duration::from_secs(2);
const POLL_PERIOD: Duration = Duration::from_secs(5);
/// The poll period just after a change.
const FAST_POLL_PERIOD: Duration = Duration::from_millis(50);
/// How long a replica must work after a fault before the fault is no longer reported.
const FAULT_CLEARS_AFTER: Duration = Duration::from_secs(2);

/// The state that `keep_replicating` and `watch_link` share.
#[derive(Default)]
struct Tracking {
    /// The primary's newest position.
    primary_position: Option<Position>,
    freshness: Freshness,
    /// Why the primary could not be asked.
    poll_error: Option<String>,
    link: Option<Link>,
    /// When the replica last began or ceased to be synchronous. It may reconnect for that, which is no loss of the
    /// primary.
    login_changed_at: Option<Instant>,
}

/// What the operator's failover record says of this replica's data ID.
#[derive(Default)]
struct Membership {
    is_standby: bool,
    is_synchronous: bool,
}

/// Grows from `FAST_POLL_PERIOD` to `TICK` with the time since the last change.
fn poll_delay(since: Instant) -> Duration {
    (since.elapsed() / 10).clamp(FAST_POLL_PERIOD, TICK)
}

impl<E: Engine> ReplicationDriver<E> {
    pub async fn run_replica(&self, primary: &str, address: &str) -> Result<Infallible> {
        if self.has_data() {
            self.set_waiting("it is recovering, to follow the primary");
            tokio::select! {
                detached = self.engine.detach() => drop(detached?),
                stuck = self.stream_during_recovery(address) => {
                    stuck?;
                    self.discard_data("it cannot start with the log that the primary has")?;
                }
            }
        }
        let tracking = Shared::default();
        let broken = Notify::new();
        tokio::select! {
            result = self.keep_replicating(primary, address, &tracking, &broken) => result,
            result = self.watch_link(primary, &tracking, &broken) => result,
            never = self.run_maintenance(false) => match never {},
        }
    }

    /// Streams the log to an engine that is recovering. Returns if the engine will never start with its data, and the
    /// primary is there to be cloned.
    async fn stream_during_recovery(&self, address: &str) -> Result<()> {
        loop {
            sleep(2 * POLL_PERIOD).await;
            if let Ok(source) = self.poll_primary(address).await
                && !self.engine.stream_during_recovery(&self.upstream(address, &source)?).await?
            {
                return Ok(());
            }
        }
    }

    fn membership(&self) -> Membership {
        match self.desired.borrow().as_ref().map(|desired| &desired.role) {
            Some(Role::Replica { standby: Some(data_id), synchronous, .. }) if *data_id == self.data_id() => {
                Membership { is_standby: true, is_synchronous: *synchronous }
            }
            _ => Membership::default(),
        }
    }

    /// Fails unless the primary has reached this replica's term. Before that, it is not ready for what the term asks of
    /// the replica.
    pub async fn poll_primary(&self, address: &str) -> Result<PrimaryInfo<E::History>> {
        anyhow::ensure!(!address.is_empty(), "it has no address");
        let source: PrimaryInfo<E::History> = self.context.ask_peer(address, &Question::Source).await?;
        let own = self.desired.borrow().as_ref().context("the operator has given this pod no role")?.term;
        anyhow::ensure!(source.term.epoch == own.epoch && source.term >= own, "it has not taken up its newest role");
        Ok(source)
    }

    pub fn upstream(&self, address: &str, source: &PrimaryInfo<E::History>) -> Result<Upstream> {
        Ok(Upstream {
            address: address.into(),
            data_id: self.data_id(),
            acknowledges: self.membership().is_synchronous,
            verifies: source.has_certificate && certificates(&self.context).is_some(),
            password: self.context.require(E::REPLICATION_PASSWORD)?,
        })
    }

    /// Polls the primary, and replicates, rewinds or clones as its answer requires. Only one rewind is tried.
    async fn keep_replicating(
        &self,
        primary: &str,
        address: &str,
        tracking: &Shared<Tracking>,
        broken: &Notify,
    ) -> Result<Infallible> {
        let mut desired = self.desired.subscribe();
        let mut changed = Instant::now();
        let mut may_rewind = true;
        let mut acknowledges = None;
        loop {
            let source = self.poll_primary(address).await;
            let link = tracking.with(|tracking| {
                tracking.poll_error = source.as_ref().err().map(|error| format!("{error:#}"));
                tracking.link
            });
            let is_steady = source.is_ok() && link == Some(Link::InSync);
            if let Ok(source) = source {
                let rejoin = if !self.has_data() {
                    Rejoin::Clone("it has no data")
                } else if link.is_some_and(Link::is_up) {
                    // Even a streaming replica is checked: a statement on it can add an errant transaction, which
                    // would spoil an election.
                    match self.engine.plan_rejoin(&source).await? {
                        Rejoin::Later | Rejoin::Rewind => Rejoin::Replicate,
                        rejoin => rejoin,
                    }
                } else {
                    self.engine.plan_rejoin(&source).await?
                };
                let rewind = rejoin == Rejoin::Rewind && std::mem::take(&mut may_rewind);
                match rejoin {
                    Rejoin::Replicate => {
                        let upstream = self.upstream(address, &source)?;
                        if acknowledges.replace(upstream.acknowledges) == Some(!upstream.acknowledges) {
                            tracking.with(|tracking| tracking.login_changed_at = Some(Instant::now()));
                        }
                        self.engine.replicate_from(&upstream).await?;
                        if link.is_some_and(Link::is_up) && !source.database.is_empty() {
                            // If the volume is full, the next round tries again.
                            let _ = self
                                .state_file
                                .with(|file| file.update(|stored| stored.database.clone_from(&source.database)));
                        }
                        tracking.with(|tracking| {
                            tracking.freshness.mark(&source.position, Instant::now());
                            tracking.primary_position = Some(source.position);
                        });
                    }
                    Rejoin::Later => {}
                    Rejoin::Foreign => {
                        anyhow::bail!("its volume holds another database than {primary} has, which is left as it is")
                    }
                    Rejoin::Rewind | Rejoin::Clone(_) => {
                        self.engine.check_clone(&self.upstream(address, &source)?, &source).await?;
                        if self.has_data() && !rewind {
                            let lacking = "it has writes that the primary lacks";
                            self.discard_data(if let Rejoin::Clone(cause) = rejoin { cause } else { lacking })?;
                        }
                        tracking.set(Tracking::default());
                        self.clone_primary(primary, address, &source, rewind).await?;
                        changed = Instant::now();
                    }
                }
            } else if !self.has_data() {
                let cause = tracking.with(|tracking| tracking.poll_error.clone()).unwrap_or_default();
                self.set_waiting(format!("it has no data, and cannot copy from {primary} yet: {cause}"));
            }
            tokio::select! {
                () = sleep(if is_steady { POLL_PERIOD } else { poll_delay(changed) }) => {}
                () = broken.notified() => changed = Instant::now(),
                _ = desired.changed() => changed = Instant::now(),
            }
        }
    }

    /// Reports the state of the link, and wakes `keep_replicating` when the link breaks.
    async fn watch_link(&self, primary: &str, tracking: &Shared<Tracking>, broken: &Notify) -> Result<Infallible> {
        let mut desired = self.desired.subscribe();
        let started = Instant::now();
        let mut last_connected = started;
        let mut changed = started;
        let mut data_id = self.data_id();
        loop {
            let progress = if self.has_data() { Some(self.engine.replication_progress().await) } else { None };
            // A clone may have begun meanwhile, and stopped the engine.
            if !self.has_data() || std::mem::replace(&mut data_id, self.data_id()) != data_id {
                last_connected = Instant::now();
                changed = Instant::now();
            } else if let Some(progress) = progress {
                self.engine.server().ensure_running().await?;
                let progress = progress?;
                if progress.is_connected {
                    last_connected = Instant::now();
                }
                let is_listed = self.membership().is_standby;
                tracking.with(|tracking| {
                    let has_all =
                        tracking.primary_position.as_ref().is_some_and(|goal| progress.received.contains(goal));
                    let is_changing = tracking.login_changed_at.is_some_and(|time| time.elapsed() < LOST_AFTER / 2);
                    let is_up = progress.is_connected || (is_changing && tracking.link.is_some_and(Link::is_up));
                    let link = if is_up && (has_all || tracking.link == Some(Link::InSync)) {
                        Link::InSync
                    } else if is_up {
                        Link::CatchingUp
                    } else if last_connected.elapsed() < LOST_AFTER {
                        Link::Broken
                    } else {
                        Link::Lost
                    };
                    match (tracking.link.replace(link).is_some_and(Link::is_up), link.is_up()) {
                        (true, false) => {
                            changed = Instant::now();
                            broken.notify_one();
                        }
                        (false, true) => self.engine.server().forget_errors(),
                        _ => {}
                    }
                    let known = match (&tracking.poll_error, is_listed) {
                        (None, _) => PrimaryState::Answers,
                        (Some(_), false) => PrimaryState::ServesOthers,
                        (Some(_), true) => PrimaryState::Unknown,
                    };
                    tracking.freshness.observe(&progress, known, Instant::now());
                    self.report_link(primary, link, tracking, started.elapsed() > FAULT_CLEARS_AFTER);
                });
            }
            let is_steady = tracking.with(|tracking| tracking.link == Some(Link::InSync));
            tokio::select! {
                () = sleep(if is_steady { TICK } else { poll_delay(changed) }) => {}
                _ = desired.changed() => changed = Instant::now(),
            }
        }
    }

    fn report_link(&self, primary: &str, link: Link, tracking: &Tracking, clears_fault: bool) {
        let freshness = &tracking.freshness;
        let now = Instant::now();
        let lag_seconds = freshness.lag_seconds(now);
        let is_stale = freshness.is_stale(self.status.borrow().is_stale, now);
        let waiting_for = match link {
            Link::InSync | Link::CatchingUp if freshness.is_stuck(now) => Some(waiting(
                format!("it has stopped applying what {primary} sends, and serves no reads until it has caught up"),
                "Look on it for a paused replay, a lock, or a long query or statement.",
            )),
            Link::InSync if is_stale => {
                Some(waiting(format!("it serves no reads until it has caught up with {primary}"), ""))
            }
            Link::InSync if self.membership().is_standby => self.engine.unavailable_reason(),
            Link::InSync => Some(waiting("it is about to become a standby", "")),
            Link::CatchingUp => Some(waiting(format!("it is catching up with {primary}"), "")),
            Link::Broken => Some(waiting(format!("it is connecting to {primary}"), "")),
            Link::Lost => {
                let cause = tracking.poll_error.clone().unwrap_or_else(|| self.engine.server().recent_errors());
                let cause = if cause.is_empty() { "there is no answer".into() } else { cause };
                let remedy = "Check that pod, and that this one may reach its database and agent ports.";
                Some(waiting(format!("it cannot replicate from {primary}: {cause}"), remedy))
            }
        };
        self.update_status(|status| {
            status.state = State::Replicating { link, lag_seconds };
            status.waiting_for = waiting_for;
            if link == Link::InSync {
                status.role = ReportedRole::Secondary;
            }
            status.is_stale = is_stale;
            if clears_fault {
                status.fault = None;
            }
        });
    }
}
