//! Taking orders, starting over after a fault, and stopping.

use std::{convert::Infallible, mem::discriminant, time::Duration};

use anyhow::Result;
use ashlar_engine_kit::driver::waiting;
use ashlar_protocol::failover::{DesiredRole, LastPrimary, Role, State};
use tokio::time::{Instant, sleep, timeout};

use super::{DAMAGE_REMEDY, Damaged, Engine, Held, Member, ReportedRole, ledger};

pub const CHORES_PERIOD: Duration = Duration::from_secs(3);
/// How long a container that has restarted leaves the first word to the operator.
const RESUME_AFTER: Duration = Duration::from_secs(5);
/// How often the engine must fail with signs of damage before they are believed.
const SIGNS_OF_DAMAGE: u32 = 3;
/// After so many the container ends, so that a bad setting shows as a crash loop and is taken back.
const MAX_FAILED_STARTS: u32 = 3;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(15);
/// How long a pod that is stopping waits for the operator to notice.
const NOTICE_TIME: Duration = Duration::from_secs(3);
const HANDOVER_TIME: Duration = Duration::from_secs(25);
const STOP_TIME: Duration = Duration::from_secs(30);

/// Whether what is being done for the old orders is right for the new ones too.
pub fn carries_on(old: &DesiredRole, new: &DesiredRole) -> bool {
    match (&old.role, &new.role) {
        (Role::Replica { address: old_address, .. }, Role::Replica { address, .. }) => {
            old.term.epoch == new.term.epoch && old_address == address
        }
        (old_part, part) => old.term == new.term && old_part == part,
    }
}

impl<E: Engine> Member<E> {
    pub async fn supervise(&self) -> Result<()> {
        self.context.set_notices(self.engine.notices());
        self.awaits("it waits for the operator to tell it its part");
        let result = tokio::select! {
            error = self.obey() => Err(error),
            never = self.watch_over() => match never {},
            () = self.take_leave() => Ok(()),
        };
        self.flush_before_stop().await;
        self.change(|condition| {
            (condition.state, condition.role, condition.led_in) = (State::Down, ReportedRole::None, None)
        });
        self.engine.stop(STOP_TIME).await;
        result
    }

    async fn obey(&self) -> anyhow::Error {
        let mut orders = match self.ledger.with(|ledger| ledger.kept_orders(&self.context.pod().uid)) {
            Some(kept) => timeout(RESUME_AFTER, self.next_orders(None)).await.unwrap_or_else(|_| {
                tracing::info!("no orders have come, so it goes on with the last ones");
                kept
            }),
            None => self.next_orders(None).await,
        };
        loop {
            // What the last orders have led to is no longer true of these. Nothing else runs before that is said.
            if let Err(error) = self.accept(&orders) {
                self.change(|condition| condition.fault = Some(waiting(format!("{error:#}"), DAMAGE_REMEDY)));
                sleep(CHORES_PERIOD).await;
                orders = self.newest_orders().unwrap_or(orders);
                continue;
            }
            self.change(|condition| {
                condition.is_copying = false;
                match (&orders.role, &mut condition.state) {
                    (Role::Primary { .. }, State::Primary(leading)) => leading.is_confirmed = false,
                    _ => (condition.state, condition.led_in) = (State::Starting, None),
                }
                if matches!(condition.role, ReportedRole::Primary(_)) && condition.state == State::Starting {
                    condition.role = ReportedRole::None;
                }
            });
            orders = tokio::select! {
                biased;
                next = self.next_orders(Some(&orders)) => next,
                error = self.persevere(&orders) => return error,
            };
        }
    }

    fn newest_orders(&self) -> Option<DesiredRole> {
        let term = self.ledger.with(|ledger| ledger.entry().term);
        self.context.configuration()?.desired_role.clone().filter(|orders| orders.term >= term)
    }

    /// Those that change nothing in what is being done are accepted on the way.
    async fn next_orders(&self, current: Option<&DesiredRole>) -> DesiredRole {
        let mut configurations = self.context.watch_configuration();
        loop {
            if let Some(new) = self.newest_orders() {
                if !current.is_some_and(|current| carries_on(current, &new)) || self.accept(&new).is_err() {
                    return new;
                }
                self.change(|_| ());
            }
            let _ = configurations.changed().await;
        }
    }

    fn accept(&self, orders: &DesiredRole) -> Result<()> {
        let primary = match &orders.role {
            Role::Primary { .. } => Some(&self.context.pod().name),
            Role::Replica { primary, .. } => Some(primary),
            Role::Detached { .. } | Role::SwitchOver { .. } => None,
        };
        let reign = primary.map(|primary| LastPrimary { epoch: orders.term.epoch, primary: primary.clone() });
        self.ledger.with(|ledger| ledger.accept(orders, reign, &self.context.pod().uid))?;
        let old = self.orders.borrow().clone();
        if old
            .as_ref()
            .is_none_or(|old| discriminant(&old.role) != discriminant(&orders.role) || old.term != orders.term)
        {
            tracing::info!("epoch {}, revision {}: {:?}", orders.term.epoch, orders.term.revision, orders.role);
        }
        if old.as_ref() != Some(orders) {
            self.orders.send_replace(Some(orders.clone()));
        }
        Ok(())
    }

    async fn persevere(&self, orders: &DesiredRole) -> anyhow::Error {
        if self.condition.borrow().is_hung && !matches!(orders.role, Role::Primary { .. }) {
            self.engine.server().kill().await;
        }
        let mut pause = FIRST_RETRY;
        let mut signs = 0;
        loop {
            let started = Instant::now();
            let Err(error) = self.play(orders).await;
            let is_full = ledger::is_full(&self.context.path(E::VOLUME));
            let is_damaged = error.is::<Damaged>() || self.engine.server().has_logged(E::is_damage);
            let mut fault = format!("{error:#}");
            match &orders.role {
                _ if is_full => {}
                Role::Replica { address, .. } if is_damaged && self.has_data() => {
                    signs += 1;
                    if signs >= SIGNS_OF_DAMAGE {
                        let Err(obstacle) = self.give_up_damaged_data(address).await else {
                            tracing::warn!("its data is given up: {fault}");
                            pause = FIRST_RETRY;
                            signs = 0;
                            continue;
                        };
                        fault = format!("{fault}. Its data is kept for now: {obstacle:#}");
                    }
                }
                _ if self.engine.server().failed_starts.get() >= MAX_FAILED_STARTS => {
                    return anyhow::anyhow!("{fault}. {DAMAGE_REMEDY}");
                }
                _ => {}
            }
            let fault =
                error.downcast_ref::<Held>().map_or_else(|| waiting(fault, DAMAGE_REMEDY), |held| held.0.clone());
            self.change(|it| (it.fault, it.is_full, it.led_in, it.is_copying) = (Some(fault), is_full, None, false));
            pause = if started.elapsed() > LAST_RETRY { FIRST_RETRY } else { pause };
            sleep(pause).await;
            pause = LAST_RETRY.min(2 * pause);
        }
    }

    async fn play(&self, orders: &DesiredRole) -> Result<Infallible> {
        let achieved = match &orders.role {
            Role::Primary { data_id: copy, commits } => return self.lead(orders.term, copy, commits).await,
            Role::Replica { primary, address, .. } => return self.follow(primary, address).await,
            Role::SwitchOver { address } => self.step_down(address).await.map(|()| State::Demoted)?,
            Role::Detached { bootstrap: founds } => {
                if *founds && !self.has_data() {
                    self.awaits("it is creating the database");
                    self.replace_data(self.engine.found()).await?;
                }
                self.awaits("it is recovering, to report its position");
                let position = if self.has_data() { Some(self.engine.detach().await?) } else { None };
                // A member that is to found a database is one that the user has chosen, or has no data.
                if position.is_some() && !*founds {
                    self.engine.allow_election().await?;
                }
                State::Detached(position)
            }
        };
        let awaited = Some(waiting("it waits for a primary to be chosen", ""));
        self.change(|condition| (condition.state, condition.fault, condition.awaited) = (achieved, None, awaited));
        self.engine.server().ended().await;
        anyhow::bail!("the engine has ended")
    }

    /// Runs beside a part, and ends with it.
    pub async fn do_chores(&self, is_leading: bool) -> Infallible {
        loop {
            let result = if self.has_data() { self.engine.tend(is_leading).await } else { Ok(()) };
            let complaint = result.err().map(|error| format!("{}: {error:#}", self.context.pod().name));
            let notices = self.engine.notices().into_iter().chain(complaint).chain(self.repeated_copy_notice());
            self.context.set_notices(notices.collect());
            sleep(CHORES_PERIOD).await;
        }
    }

    /// Resolves when the pod is to stop, and has been relieved of its seat or has waited long enough.
    async fn take_leave(&self) {
        self.context.stopping().await;
        self.change(|_| ());
        let is_alone = self.context.configuration().is_none_or(|configuration| configuration.replicas.len() < 2);
        let mut orders = self.orders.subscribe();
        let mut wait_while = async |patience, holds: fn(&Role) -> bool| {
            let _ = timeout(patience, orders.wait_for(|it| !it.as_ref().is_some_and(|it| holds(&it.role)))).await;
        };
        let is_seated = |part: &Role| {
            matches!(part, Role::Primary { .. } | Role::Replica { standby: Some(_), synchronous: true, .. })
        };
        wait_while(if is_alone { Duration::ZERO } else { NOTICE_TIME }, is_seated).await;
        wait_while(HANDOVER_TIME, |part| matches!(part, Role::SwitchOver { .. })).await;
        wait_while(NOTICE_TIME, |part| matches!(part, Role::Detached { .. })).await;
    }
}
