//! Being the primary, and ceasing to be.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use anyhow::Result;
use ashlar_engine_kit::driver::POLL_INTERVAL;
use ashlar_protocol::{
    Outcome,
    failover::{Commits, Position, PrimaryStatus, Role, State, Term},
};
use tokio::time::{Instant, sleep, timeout};

use super::{Engine, Held, Member, Question, ReportedRole, isolation::REPLACED, ledger::random_name};

pub const TICK: Duration = Duration::from_millis(500);
/// How long commits wait for a standby that is not attached, before the operator is asked to do without it.
const OVERDUE_AFTER: Duration = Duration::from_secs(5);
/// After so long with no standby at all, the operator is away or may not do without one. Few clients time out sooner.
const CUT_AFTER: Duration = Duration::from_secs(10);
/// How long a running engine may refuse the agent's questions, as when it has no connection to spare.
const PATIENCE: Duration = Duration::from_secs(10);
const STEP_DOWN_TIME: Duration = Duration::from_secs(15);
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// How long the operator may take to find a successor.
const WISH_TIME: Duration = Duration::from_secs(5);

impl<E: Engine> Member<E> {
    pub async fn lead(&self, term: Term, copy: &str, commits: &Commits) -> Result<Infallible> {
        anyhow::ensure!(self.has_data() && self.own_copy() == copy, "it is to lead, but has lost its data");
        anyhow::ensure!(self.replaced_in.get() != Some(term.epoch), REPLACED);
        if self.condition.borrow().led_in.is_none() {
            self.awaits("it is recovering, or applying what it has received, to become the primary");
        }
        self.engine.lead(term.epoch, commits).await?;
        self.engine.server().forget_errors();
        if self.ledger.with(|ledger| ledger.entry().database.is_empty()) {
            // Without a name its replicas only keep damaged data, which is no reason not to serve.
            let _ = random_name().and_then(|name| self.ledger.with(|it| it.update(|entry| entry.database = name)));
        }
        self.last_asked.set(Instant::now());
        self.change(|condition| {
            condition.state = State::Primary(PrimaryStatus::default());
            condition.role = ReportedRole::Primary(term.epoch);
            condition.led_in = Some(term);
            condition.fault = None;
            condition.awaited = None;
            condition.is_stale = false;
            // Its replicas have long missed it, so it would be taken for silent.
            condition.echo = self.challenge();
        });
        let copies = if let Commits::Synchronous(copies) = commits { &copies[..] } else { &[] };
        tokio::select! {
            result = self.watch_standbys(copies, *commits != Commits::Local) => result,
            () = self.give_way_to_successor(term.epoch) => anyhow::bail!(REPLACED),
            never = self.confirm(copies) => match never {},
            never = self.do_chores(true) => match never {},
        }
    }

    fn change_leading(&self, change: impl FnOnce(&mut PrimaryStatus)) {
        self.change(|condition| {
            if let State::Primary(leading) = &mut condition.state {
                change(leading);
            }
        });
    }

    async fn confirm(&self, copies: &[String]) -> Infallible {
        if !copies.is_empty() {
            while let Err(error) = self.engine.confirm(copies).await {
                tracing::warn!("cannot tell whether a standby has caught up: {error:#}");
                sleep(4 * TICK).await;
            }
            self.change_leading(|leading| leading.is_confirmed = true);
        }
        std::future::pending().await
    }

    async fn watch_standbys(&self, copies: &[String], is_synchronous: bool) -> Result<Infallible> {
        let mut orders = self.orders.subscribe();
        let mut answered = Instant::now();
        let mut missing_since = BTreeMap::new();
        let mut could_commit = answered;
        loop {
            let challenge = self.challenge();
            self.engine.server().ensure_running().await?;
            match self.engine.attached().await {
                Ok(attached) => {
                    answered = Instant::now();
                    let missing: Vec<String> = copies.iter().filter(|copy| !attached.contains(copy)).cloned().collect();
                    missing_since.retain(|copy, _| missing.contains(copy));
                    could_commit =
                        if is_synchronous && missing.len() == copies.len() { could_commit } else { answered };
                    let mut overdue = missing.clone();
                    overdue
                        .retain(|copy| missing_since.entry(copy.clone()).or_insert(answered).elapsed() > OVERDUE_AFTER);
                    self.change_leading(|leading| (leading.missing, leading.overdue) = (missing, overdue));
                    self.change(|condition| condition.echo = challenge);
                    if answered - could_commit > CUT_AFTER {
                        // It is tried again at the next tick.
                        let _ = self.engine.cut_waiting_commits().await;
                    }
                }
                Err(error) if answered.elapsed() > PATIENCE => return Err(error),
                Err(_) => self.engine.server().ensure_running().await?,
            }
            tokio::select! {
                () = sleep(TICK) => {}
                () = self.engine.server().ended() => {}
                _ = orders.changed() => {}
            }
        }
    }

    pub async fn step_down(&self, successor: &str) -> Result<()> {
        self.awaits("it is handing over");
        self.flush_before_step_down().await;
        // Clients are waiting, so a slow disk gets no more time here. The election loses nothing by the kill.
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

    /// The operator moves the role, once it sees the wish and a standby that can take over.
    pub async fn hand_over(&self, leaving: &str, candidate: Option<String>) -> Result<Outcome> {
        let part = |orders: &Option<ashlar_protocol::failover::DesiredRole>| orders.as_ref().map(|it| it.role.clone());
        let mut orders = self.orders.subscribe();
        let is_leading = || matches!(part(&self.orders.borrow()), Some(Role::Primary { .. }));
        if leaving == self.context.pod().name && is_leading() && self.condition.borrow().led_in.is_some() {
            match self.engine.prepare_to_step_down().await {
                Err(error) if error.is::<Held>() => return Ok(Outcome::NotYet(error.to_string())),
                prepared => prepared?,
            }
            self.await_archive().await;
            let _wish = Wish::make(self, candidate.clone().unwrap_or_default());
            let _ = timeout(WISH_TIME, orders.wait_for(|it| !matches!(part(it), Some(Role::Primary { .. })))).await;
        }
        let is_settled = |it: &Option<_>| matches!(part(it), Some(Role::Primary { .. } | Role::Replica { .. }));
        let _ = timeout(STEP_DOWN_TIME + DRAIN_TIME, orders.wait_for(is_settled)).await;
        Ok(match (part(&self.orders.borrow()), candidate) {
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

/// Withdrawn when it is dropped, so that a request which was cancelled moves nothing later.
struct Wish<'a, E: Engine>(&'a Member<E>);

impl<'a, E: Engine> Wish<'a, E> {
    fn make(member: &'a Member<E>, candidate: String) -> Self {
        member.change(|condition| condition.hands_to = Some(candidate));
        Self(member)
    }
}

impl<E: Engine> Drop for Wish<'_, E> {
    fn drop(&mut self) {
        self.0.change(|condition| condition.hands_to = None);
    }
}
