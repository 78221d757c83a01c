//! The driver's main loop: takes up each desired role, retries after a fault, and stops.

use std::{convert::Infallible, mem::discriminant, time::Duration};

use anyhow::Result;
use ashlar_engine_kit::driver::waiting;
use ashlar_protocol::failover::{DesiredRole, LastPrimary, Role, State};
use tokio::time::{Instant, sleep, timeout};

use super::{Damaged, Engine, Postponed, RETRY_REMEDY, ReplicationDriver, ReportedRole, state_file};

pub const MAINTENANCE_PERIOD: Duration = Duration::from_secs(3);
/// How long a restarted container waits for the operator before it resumes its saved role.
const RESUME_AFTER: Duration = Duration::from_secs(5);
/// How many failures with signs of damage it takes to discard a replica's data.
const SIGNS_OF_DAMAGE: u32 = 3;
/// After this many the container exits, so that a bad setting shows as a crash loop and is rolled back.
const MAX_FAILED_STARTS: u32 = 3;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(15);
/// How long a pod that is stopping waits for the operator to notice.
const NOTICE_TIME: Duration = Duration::from_secs(3);
const HANDOVER_TIME: Duration = Duration::from_secs(25);
const STOP_TIME: Duration = Duration::from_secs(30);

/// Whether the work for the old desired role is right for the new one too, and need not be cancelled.
pub fn continues(old: &DesiredRole, new: &DesiredRole) -> bool {
    match (&old.role, &new.role) {
        (Role::Replica { address: old_address, .. }, Role::Replica { address, .. }) => {
            old.term.epoch == new.term.epoch && old_address == address
        }
        (old_role, role) => old.term == new.term && old_role == role,
    }
}

impl<E: Engine> ReplicationDriver<E> {
    pub async fn supervise(&self) -> Result<()> {
        self.context.set_notices(self.engine.notices());
        self.set_waiting("it waits for the operator to give it a role");
        let result = tokio::select! {
            error = self.run_desired_roles() => Err(error),
            never = self.run_watchdog() => match never {},
            never = self.follow_access() => match never {},
            () = self.wait_for_stop() => Ok(()),
        };
        self.flush_before_stop().await;
        self.update_status(|status| {
            status.state = State::Down;
            status.role = ReportedRole::None;
            status.primary_term = None;
        });
        self.engine.stop(STOP_TIME).await;
        result
    }

    async fn run_desired_roles(&self) -> anyhow::Error {
        let mut desired = match self.state_file.with(|file| file.saved_role(&self.context.pod().uid)) {
            Some(saved) => timeout(RESUME_AFTER, self.next_desired(None)).await.unwrap_or_else(|_| {
                tracing::info!("the operator has sent no role, so it resumes the last one");
                saved
            }),
            None => self.next_desired(None).await,
        };
        loop {
            // The status that the last role reached does not hold for the new term. Nothing is awaited between storing
            // the term and resetting the status, so the two are never reported together.
            if let Err(error) = self.accept(&desired) {
                self.update_status(|status| status.fault = Some(waiting(format!("{error:#}"), RETRY_REMEDY)));
                sleep(MAINTENANCE_PERIOD).await;
                desired = self.newest_desired().unwrap_or(desired);
                continue;
            }
            self.update_status(|status| {
                status.is_cloning = false;
                match (&desired.role, &mut status.state) {
                    (Role::Primary { .. }, State::Primary(primary)) => primary.is_confirmed = false,
                    _ => {
                        status.state = State::Starting;
                        status.primary_term = None;
                    }
                }
                if matches!(status.role, ReportedRole::Primary(_)) && status.state == State::Starting {
                    status.role = ReportedRole::None;
                }
            });
            desired = tokio::select! {
                biased;
                next = self.next_desired(Some(&desired)) => next,
                error = self.run_with_retries(&desired) => return error,
            };
        }
    }

    /// A desired role with an older term than the stored one is ignored.
    fn newest_desired(&self) -> Option<DesiredRole> {
        let term = self.state_file.with(|file| file.stored().term);
        self.context.configuration()?.desired_role.clone().filter(|desired| desired.term >= term)
    }

    /// Waits for a desired role that needs other work. Those that continue the current work are accepted on the way.
    async fn next_desired(&self, current: Option<&DesiredRole>) -> DesiredRole {
        let mut configurations = self.context.watch_configuration();
        loop {
            if let Some(new) = self.newest_desired() {
                if !current.is_some_and(|current| continues(current, &new)) || self.accept(&new).is_err() {
                    return new;
                }
                self.update_status(|_| ());
            }
            let _ = configurations.changed().await;
        }
    }

    fn accept(&self, desired: &DesiredRole) -> Result<()> {
        let primary = match &desired.role {
            Role::Primary { .. } => Some(&self.context.pod().name),
            Role::Replica { primary, .. } => Some(primary),
            Role::Detached { .. } | Role::SwitchOver { .. } => None,
        };
        let last_primary = primary.map(|primary| LastPrimary { epoch: desired.term.epoch, primary: primary.clone() });
        self.state_file.with(|file| file.accept(desired, last_primary, &self.context.pod().uid))?;
        let old = self.desired.borrow().clone();
        if old
            .as_ref()
            .is_none_or(|old| discriminant(&old.role) != discriminant(&desired.role) || old.term != desired.term)
        {
            tracing::info!("epoch {}, revision {}: {:?}", desired.term.epoch, desired.term.revision, desired.role);
        }
        if old.as_ref() != Some(desired) {
            self.desired.send_replace(Some(desired.clone()));
        }
        Ok(())
    }

    /// Returns only when the engine has failed to start too often.
    async fn run_with_retries(&self, desired: &DesiredRole) -> anyhow::Error {
        if self.status.borrow().is_hung && !matches!(desired.role, Role::Primary { .. }) {
            self.engine.server().kill().await;
        }
        let mut pause = FIRST_RETRY;
        let mut signs = 0;
        loop {
            let started = Instant::now();
            let Err(error) = self.run_role(desired).await;
            let is_full = state_file::is_full(&self.context.path(E::VOLUME));
            let is_damaged = error.is::<Damaged>() || self.engine.server().has_logged(E::is_damage);
            let mut fault = format!("{error:#}");
            // On a full volume, neither signs of damage nor failed starts count.
            if !is_full {
                if let Role::Replica { address, .. } = &desired.role
                    && is_damaged
                    && self.has_data()
                {
                    signs += 1;
                    if signs >= SIGNS_OF_DAMAGE {
                        let Err(cause) = self.discard_damaged_data(address).await else {
                            tracing::warn!("its data is discarded: {fault}");
                            pause = FIRST_RETRY;
                            signs = 0;
                            continue;
                        };
                        fault = format!("{fault}. Its data is kept for now: {cause:#}");
                    }
                } else if self.engine.server().failed_starts.get() >= MAX_FAILED_STARTS {
                    return anyhow::anyhow!("{fault}. {RETRY_REMEDY}");
                }
            }
            let fault = error
                .downcast_ref::<Postponed>()
                .map_or_else(|| waiting(fault, RETRY_REMEDY), |postponed| postponed.0.clone());
            self.update_status(|status| {
                status.fault = Some(fault);
                status.is_full = is_full;
                status.primary_term = None;
                status.is_cloning = false;
            });
            if started.elapsed() > LAST_RETRY {
                pause = FIRST_RETRY;
            }
            sleep(pause).await;
            pause = LAST_RETRY.min(2 * pause);
        }
    }

    async fn run_role(&self, desired: &DesiredRole) -> Result<Infallible> {
        let achieved = match &desired.role {
            Role::Primary { data_id, commits } => return self.run_primary(desired.term, data_id, commits).await,
            Role::Replica { primary, address, .. } => return self.run_replica(primary, address).await,
            Role::SwitchOver { address } => self.step_down(address).await.map(|()| State::Demoted)?,
            Role::Detached { bootstrap } => {
                if *bootstrap && !self.has_data() {
                    self.set_waiting("it is creating the database");
                    self.replace_data(self.engine.bootstrap()).await?;
                }
                self.set_waiting("it is recovering, to report its position");
                let position = if self.has_data() { Some(self.engine.detach().await?) } else { None };
                // A replica that is to bootstrap either has no data or was chosen by the user, so it needs no check.
                if position.is_some() && !*bootstrap {
                    self.engine.check_electable().await?;
                }
                State::Detached(position)
            }
        };
        let waiting_for = Some(waiting("it waits for a primary to be chosen", ""));
        self.update_status(|status| {
            status.state = achieved;
            status.fault = None;
            status.waiting_for = waiting_for;
        });
        self.engine.server().ended().await;
        anyhow::bail!("the engine has ended")
    }

    /// Runs beside the primary's or the replica's work, and is cancelled with it.
    pub async fn run_maintenance(&self, is_primary: bool) -> Infallible {
        loop {
            let result = if self.has_data() { self.engine.maintain(is_primary).await } else { Ok(()) };
            let failure = result.err().map(|error| format!("{}: {error:#}", self.context.pod().name));
            let notices = self.engine.notices().into_iter().chain(failure).chain(self.repeated_clone_notice());
            self.context.set_notices(notices.collect());
            sleep(MAINTENANCE_PERIOD).await;
        }
    }

    /// Resolves when the pod is stopping and is no longer the primary or a synchronous standby, or has waited long
    /// enough for that.
    async fn wait_for_stop(&self) {
        self.context.stopping().await;
        self.update_status(|_| ());
        let is_alone = self.context.configuration().is_none_or(|configuration| configuration.replicas.len() < 2);
        let mut desired = self.desired.subscribe();
        let mut wait_while = async |time_limit, holds: fn(&Role) -> bool| {
            let _ = timeout(
                time_limit,
                desired.wait_for(|desired| !desired.as_ref().is_some_and(|desired| holds(&desired.role))),
            )
            .await;
        };
        let is_relied_on = |role: &Role| {
            matches!(role, Role::Primary { .. } | Role::Replica { standby: Some(_), synchronous: true, .. })
        };
        wait_while(if is_alone { Duration::ZERO } else { NOTICE_TIME }, is_relied_on).await;
        wait_while(HANDOVER_TIME, |role| matches!(role, Role::SwitchOver { .. })).await;
        wait_while(NOTICE_TIME, |role| matches!(role, Role::Detached { .. })).await;
    }
}
