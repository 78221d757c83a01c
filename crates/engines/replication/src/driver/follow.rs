//! Being a replica: getting data that fits the primary's, staying attached, and noticing when the primary is lost.

use std::{convert::Infallible, time::Duration};

use anyhow::{Context as _, Result};
use ashlar_engine_kit::driver::{Shared, waiting};
use ashlar_protocol::failover::{Link, Position, Role, State};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{
    Engine, Fit, Member, Question, ReportedRole, Source, Upstream, certificates,
    freshness::{Freshness, Primary},
    lead::TICK,
};

/// On top of the time after which the engine gives up a silent connection.
const LOST_AFTER: Duration = Duration::from_secs(2);
const SURVEY_PERIOD: Duration = Duration::from_secs(5);
/// The pace for a while after something has changed.
const HASTE: Duration = Duration::from_millis(50);
/// How long a replica must work after a fault before it is believed.
const PROBATION: Duration = Duration::from_secs(2);

/// What the two loops of a replica tell each other.
#[derive(Default)]
struct Tracking {
    /// The primary's newest position.
    goal: Option<Position>,
    freshness: Freshness,
    /// Why the primary could not be asked.
    obstacle: Option<String>,
    link: Option<Link>,
    /// When it last began or ceased to acknowledge. It may connect anew for that, which is no loss of the primary.
    changed_login: Option<Instant>,
}

/// Slows from `HASTE` to a tick as time passes.
fn pace(since: Instant) -> Duration {
    (since.elapsed() / 10).clamp(HASTE, TICK)
}

impl<E: Engine> Member<E> {
    pub async fn follow(&self, primary: &str, address: &str) -> Result<Infallible> {
        if self.has_data() {
            self.awaits("it is recovering, to follow the primary");
            tokio::select! {
                detached = self.engine.detach() => drop(detached?),
                starved = self.feed(address) => {
                    starved?;
                    self.give_up_data("it cannot start with the log that the primary has")?;
                }
            }
        }
        let tracking = Shared::default();
        let broken = Notify::new();
        tokio::select! {
            result = self.steer(primary, address, &tracking, &broken) => result,
            result = self.watch_link(primary, &tracking, &broken) => result,
            never = self.do_chores(false) => match never {},
        }
    }

    /// Returns if the engine will never come up with the data that it has, and the primary is there to be copied.
    async fn feed(&self, address: &str) -> Result<()> {
        loop {
            sleep(2 * SURVEY_PERIOD).await;
            if let Ok(source) = self.survey(address).await
                && !self.engine.feed(&self.upstream(address, &source)?).await?
            {
                return Ok(());
            }
        }
    }

    /// Whether the record lists this very copy, and whether it is to acknowledge.
    fn seat(&self) -> (bool, bool) {
        match self.orders.borrow().as_ref().map(|orders| &orders.role) {
            Some(Role::Replica { standby: Some(copy), synchronous, .. }) if *copy == self.own_copy() => {
                (true, *synchronous)
            }
            _ => (false, false),
        }
    }

    /// Only a primary that has carried out our orders too is ready for what they make us do.
    pub async fn survey(&self, address: &str) -> Result<Source<E::History>> {
        anyhow::ensure!(!address.is_empty(), "it has no address");
        let source: Source<E::History> = self.context.ask_peer(address, &Question::Source).await?;
        let own = self.orders.borrow().as_ref().context("there are no orders")?.term;
        anyhow::ensure!(source.term.epoch == own.epoch && source.term >= own, "it does not have its newest orders");
        Ok(source)
    }

    pub fn upstream(&self, address: &str, source: &Source<E::History>) -> Result<Upstream> {
        Ok(Upstream {
            address: address.into(),
            copy: self.own_copy(),
            acknowledges: self.seat().1,
            verifies: source.has_certificate && certificates(&self.context).is_some(),
            password: self.context.require(E::REPLICATION_PASSWORD)?,
        })
    }

    async fn steer(
        &self,
        primary: &str,
        address: &str,
        tracking: &Shared<Tracking>,
        broken: &Notify,
    ) -> Result<Infallible> {
        let mut orders = self.orders.subscribe();
        let mut changed = Instant::now();
        let mut may_rewind = true;
        let mut acknowledges = None;
        loop {
            let source = self.survey(address).await;
            let link = tracking.with(|it| {
                it.obstacle = source.as_ref().err().map(|error| format!("{error:#}"));
                it.link
            });
            let is_at_rest = source.is_ok() && link == Some(Link::InSync);
            if let Ok(source) = source {
                let fit = match link {
                    _ if !self.has_data() => Fit::Copy("it has no data"),
                    // A statement on a replica can add a transaction of its own, which would spoil an election.
                    Some(link) if link.is_up() => match self.engine.fit(&source).await? {
                        Fit::Later | Fit::Rewind => Fit::Follows,
                        fit => fit,
                    },
                    _ => self.engine.fit(&source).await?,
                };
                let rewinds = fit == Fit::Rewind && std::mem::take(&mut may_rewind);
                match fit {
                    Fit::Follows => {
                        let upstream = self.upstream(address, &source)?;
                        if acknowledges.replace(upstream.acknowledges) == Some(!upstream.acknowledges) {
                            tracking.with(|it| it.changed_login = Some(Instant::now()));
                        }
                        self.engine.attach(&upstream).await?;
                        if link.is_some_and(Link::is_up) && !source.database.is_empty() {
                            // If the volume is full, the next round tries again.
                            let _ =
                                self.ledger.with(|it| it.update(|entry| entry.database.clone_from(&source.database)));
                        }
                        tracking.with(|it| {
                            it.freshness.mark(&source.position, Instant::now());
                            it.goal = Some(source.position);
                        });
                    }
                    Fit::Later => {}
                    Fit::Foreign => {
                        anyhow::bail!("its volume holds another database than {primary} has, which is left as it is")
                    }
                    Fit::Rewind | Fit::Copy(_) => {
                        self.engine.allow_copy(&self.upstream(address, &source)?, &source).await?;
                        if self.has_data() && !rewinds {
                            let lacking = "it has writes that the primary lacks";
                            self.give_up_data(if let Fit::Copy(cause) = fit { cause } else { lacking })?;
                        }
                        tracking.set(Tracking::default());
                        self.copy_primary(primary, address, &source, rewinds).await?;
                        changed = Instant::now();
                    }
                }
            } else if !self.has_data() {
                let cause = tracking.with(|it| it.obstacle.clone()).unwrap_or_default();
                self.awaits(format!("it has no data, and cannot copy from {primary} yet: {cause}"));
            }
            tokio::select! {
                () = sleep(if is_at_rest { SURVEY_PERIOD } else { pace(changed) }) => {}
                () = broken.notified() => changed = Instant::now(),
                _ = orders.changed() => changed = Instant::now(),
            }
        }
    }

    async fn watch_link(&self, primary: &str, tracking: &Shared<Tracking>, broken: &Notify) -> Result<Infallible> {
        let mut orders = self.orders.subscribe();
        let started = Instant::now();
        let mut last_linked = started;
        let mut changed = started;
        let mut copy = self.own_copy();
        loop {
            let progress = if self.has_data() { Some(self.engine.progress().await) } else { None };
            // A copy may have begun meanwhile, and stopped the engine.
            if !self.has_data() || std::mem::replace(&mut copy, self.own_copy()) != copy {
                last_linked = Instant::now();
                changed = Instant::now();
            } else if let Some(progress) = progress {
                self.engine.server().ensure_running().await?;
                let progress = progress?;
                last_linked = if progress.is_linked { Instant::now() } else { last_linked };
                let is_seated = self.seat().0;
                tracking.with(|it| {
                    let has_all = it.goal.as_ref().is_some_and(|goal| progress.received.contains(goal));
                    let is_changing = it.changed_login.is_some_and(|time| time.elapsed() < LOST_AFTER / 2);
                    let link = match progress.is_linked || (is_changing && it.link.is_some_and(Link::is_up)) {
                        true if has_all || it.link == Some(Link::InSync) => Link::InSync,
                        true => Link::CatchingUp,
                        false if last_linked.elapsed() < LOST_AFTER => Link::Broken,
                        false => Link::Lost,
                    };
                    match (it.link.replace(link).is_some_and(Link::is_up), link.is_up()) {
                        (true, false) => {
                            changed = Instant::now();
                            broken.notify_one();
                        }
                        (false, true) => self.engine.server().forget_errors(),
                        _ => {}
                    }
                    let known = match (&it.obstacle, is_seated) {
                        (None, _) => Primary::Answers,
                        (Some(_), false) => Primary::ServesOthers,
                        (Some(_), true) => Primary::Unknown,
                    };
                    it.freshness.observe(&progress, known, Instant::now());
                    self.report_link(primary, link, it, started.elapsed() > PROBATION);
                });
            }
            let is_at_rest = tracking.with(|it| it.link == Some(Link::InSync));
            tokio::select! {
                () = sleep(if is_at_rest { TICK } else { pace(changed) }) => {}
                _ = orders.changed() => changed = Instant::now(),
            }
        }
    }

    fn report_link(&self, primary: &str, link: Link, tracking: &Tracking, is_proven: bool) {
        let freshness = &tracking.freshness;
        let now = Instant::now();
        let lag_seconds = freshness.lag_seconds(now);
        let is_stale = freshness.is_stale(self.condition.borrow().is_stale, now);
        let awaited = match link {
            _ if link.is_up() && freshness.is_stuck(now) => Some(waiting(
                format!("it has stopped applying what {primary} sends, and serves no reads until it has caught up"),
                "Look on it for a paused replay, a lock, or a long query or statement.",
            )),
            Link::InSync if is_stale => {
                Some(waiting(format!("it serves no reads until it has caught up with {primary}"), ""))
            }
            Link::InSync if self.seat().0 => self.engine.objection(),
            Link::InSync => Some(waiting("it is about to become a standby", "")),
            Link::CatchingUp => Some(waiting(format!("it is catching up with {primary}"), "")),
            Link::Broken => Some(waiting(format!("it is connecting to {primary}"), "")),
            Link::Lost => {
                let cause = tracking.obstacle.clone().unwrap_or_else(|| self.engine.server().recent_errors());
                let cause = if cause.is_empty() { "there is no answer".into() } else { cause };
                let remedy = "Check that pod, and that this one may reach its database and agent ports.";
                Some(waiting(format!("it cannot replicate from {primary}: {cause}"), remedy))
            }
        };
        self.change(|condition| {
            condition.state = State::Replicating { link, lag_seconds };
            condition.awaited = awaited;
            condition.role = if link == Link::InSync { ReportedRole::Secondary } else { condition.role };
            condition.is_stale = is_stale;
            condition.fault.take_if(|_| is_proven);
        });
    }
}
