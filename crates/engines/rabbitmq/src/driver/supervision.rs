//! Starting the broker, watching it, and saying how it is.

use std::{
    collections::BTreeSet,
    process::ExitStatus,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use ashlar_engine_kit::driver::{CertificateWatch, Certificates};
use ashlar_protocol::Waiting;

use super::{
    COOKIE, PASSWORD, RETRY_INTERVAL, RabbitMq, USER,
    bridge::{Change, Repair, Status},
    damage::{Inspections, Verdict, damaged},
    launch::write_cookie,
    plugins::Names,
    quorum::{NodeName, pods},
    volume::Stage,
    waiting,
};

const IDLE_INTERVAL: Duration = Duration::from_secs(3);
/// Within the pod's grace period.
const SHUTDOWN_TIME: Duration = Duration::from_secs(50);
/// A broker that waits for its peers does not heed SIGTERM.
const BOOT_SHUTDOWN_TIME: Duration = Duration::from_secs(5);
/// A start that fails sooner has not given up on its peers.
const PEER_WAIT: Duration = Duration::from_secs(100);
/// All but the first of these have run while the other nodes were well.
const FAILED_STARTS: u32 = 3;
const DAMAGED_INTERVAL: Duration = Duration::from_secs(15);

/// What is known about one run of the broker.
#[derive(Default)]
struct Run {
    digest: String,
    /// Why the last start failed, if the data is at fault.
    damage: Option<Waiting>,
    may_rebuild: bool,
    has_booted: bool,
    awaits_mates: bool,
    has_plugins: bool,
    missing_plugins: Option<Names>,
    is_marked_as_leaving: bool,
    is_current: bool,
    current: BTreeSet<String>,
    inspections: Inspections,
    applied_password: Option<String>,
    applied_cookie: Option<String>,
    applied_certificate: CertificateWatch,
}

/// Why a run of the broker ends.
#[derive(PartialEq)]
enum Ending {
    Exited,
    /// The stage says how the node goes on.
    StartOver,
    Reset,
    Damaged,
}

impl RabbitMq {
    pub(super) async fn supervise(&self) -> anyhow::Result<ExitStatus> {
        let mut failed_starts = 0;
        let mut damage = None;
        let mut may_rebuild = true;
        loop {
            tokio::select! {
                cleared = self.await_clearance() => cleared?,
                () = self.context.stopping() => return Ok(ExitStatus::default()),
            }
            let mut run =
                Run { digest: self.launch_digest(), damage: damage.take(), may_rebuild, ..Default::default() };
            let process = self.launch()?;
            let start = Instant::now();
            let ending = tokio::select! {
                _ = process.wait() => Ending::Exited,
                ending = self.tend(&mut run) => ending,
                () = self.context.stopping() => Ending::StartOver,
            };
            self.context.set_ready(false);
            if let Err(error) = self.plugins.note_edits() {
                tracing::warn!("cannot read the list of plugins: {error:#}");
            }
            let status = process.terminate(if run.has_booted { SHUTDOWN_TIME } else { BOOT_SHUTDOWN_TIME }).await;
            if self.context.is_stopping() {
                return Ok(status);
            }
            if matches!(self.volume.stage(), Stage::Joining { .. }) {
                self.volume.erase()?;
            }
            // The same broker with the same settings has started on this data before, and nothing killed it.
            let record = self.volume.record();
            let is_suspect = ending == Ending::Exited
                && !run.has_booted
                && status.code().is_some()
                && record.started_with == run.digest
                && (!run.awaits_mates || start.elapsed() < PEER_WAIT);
            let is_damaged = is_suspect || ending == Ending::Damaged;
            let verdict = if is_damaged { self.judge_own_data().await } else { Verdict::Unknown };
            failed_starts = if matches!(verdict, Verdict::Dispensable) { failed_starts + 1 } else { 0 };
            may_rebuild &= ending != Ending::Damaged;
            match verdict {
                Verdict::Dispensable if ending == Ending::Damaged || failed_starts >= FAILED_STARTS => {
                    tracing::warn!("this node's files are damaged, and it is rebuilt from the other nodes");
                    self.volume.set_aside()?;
                    failed_starts = 0;
                }
                Verdict::Dispensable => {}
                Verdict::Needed(obstacle) => {
                    damage = Some(damaged("RabbitMQ does not start on this node's data", &obstacle));
                    self.context.set_waiting(damage.clone());
                    let _ = tokio::time::timeout(DAMAGED_INTERVAL, self.context.stopping()).await;
                }
                Verdict::Unknown if ending == Ending::Reset => self.volume.set_aside()?,
                // The kubelet's growing back-off could keep nodes that wait for each other from ever meeting.
                Verdict::Unknown if ending != Ending::Exited || run.awaits_mates => {}
                Verdict::Unknown if is_suspect && record.mates.is_empty() => anyhow::bail!(
                    "RabbitMQ did not start ({status}); its log has the cause, and no other node has its queues"
                ),
                Verdict::Unknown => {
                    let when = if run.has_booted { "stopped" } else { "did not start" };
                    anyhow::bail!("RabbitMQ {when} ({status}); its log has the cause");
                }
            }
        }
    }

    /// Returns when the broker must stop.
    async fn tend(&self, run: &mut Run) -> Ending {
        let mut configurations = self.context.watch_configuration();
        loop {
            // The socket appears only once Erlang runs.
            let (status, failure) = match self.bridge.status().await {
                Ok(status) => (status, None),
                Err(error) => (Status::default(), self.bridge.socket.exists().then_some(error)),
            };
            run.has_booted |= status.running;
            let record = self.volume.record();
            match record.stage {
                // When its peers do not answer, RabbitMQ carries on alone.
                Stage::Joining { .. } if status.running && status.members.len() == 1 => return Ending::StartOver,
                Stage::Left if self.is_wanted() == Some(true) => return Ending::StartOver,
                _ if status.running && record.is_reset(&status.cluster_id, &status.members) => return Ending::Reset,
                _ if run.may_rebuild && run.inspections.needs_rebuild => return Ending::Damaged,
                _ => {}
            }
            let advanced = self.advance(run, &status).await;
            // A broker that is about to fail again stops answering, which is no news.
            let problem = failure.filter(|_| run.has_booted || run.damage.is_none()).map_or(advanced, Err);
            let problem = problem.unwrap_or_else(|error| {
                Some(waiting(format!("{error:#}"), "This is tried again. If it lasts, see the pod's log."))
            });
            let interval = if problem.is_some() { RETRY_INTERVAL } else { IDLE_INTERVAL };
            self.context.set_notices(self.notices(&status, &run.missing_plugins.clone().unwrap_or_default()));
            self.context.set_waiting(problem);
            let _ = tokio::time::timeout(interval, configurations.changed()).await;
        }
    }

    async fn advance(&self, run: &mut Run, status: &Status) -> anyhow::Result<Option<Waiting>> {
        run.awaits_mates = false;
        self.context.set_ready(self.is_serving(run, status));
        if self.volume.stage() == Stage::Left {
            return Ok(Some(waiting("this pod is being removed", "")));
        }
        if status.named {
            self.apply_cookie(run).await?;
        }
        if !status.running {
            (run.is_current, run.current, run.inspections) = Default::default();
            return Ok(Some(self.explain_absence(run, status)));
        }
        self.record_membership(run, status).await?;
        let account = self.apply_account(run).await;
        let plugins = self.apply_plugins(run, status).await;
        self.context.set_ready(self.is_serving(run, status));
        if status.drained && !run.is_marked_as_leaving {
            return Ok(Some(waiting("this node is in maintenance mode", "Run `rabbitmq-upgrade revive` in the pod.")));
        }
        self.apply_certificate(run).await?;
        self.mark_if_leaving(run, status).await?;
        if status.suspended {
            let remedy = "Unless the pod is being removed, run `rabbitmqctl resume_listeners` in it.";
            return Ok(Some(waiting("this node's listeners are suspended", remedy)));
        }
        self.inspect(&mut run.inspections, status).await?;
        account.and(plugins)?;
        // The next upgrade needs them, so this one is not over before. A user who lists flags decides alone.
        if status.lacks_flags && self.context.var("RABBITMQ_FEATURE_FLAGS").is_none() {
            self.context.set_waiting(Some(waiting("this version's feature flags are being enabled", "")));
            self.bridge.change(Change::EnableFlags).await.context("cannot enable the feature flags")?;
        }
        let lack = self.catch_up(run, status).await?;
        if let Some(trouble) = run.inspections.trouble.clone().or(lack) {
            return Ok(Some(trouble));
        }
        match self.find_rift(status).await {
            None => self.import_restored(status).await,
            rift => Ok(rift),
        }
    }

    fn is_serving(&self, run: &Run, status: &Status) -> bool {
        let is_closed = status.suspended || (status.drained && !run.is_marked_as_leaving);
        status.running && !is_closed && run.has_plugins && self.volume.stage().is_member()
    }

    /// A node that has started or joined is whole only once it has what the others wrote without it.
    async fn catch_up(&self, run: &mut Run, status: &Status) -> anyhow::Result<Option<Waiting>> {
        let is_growing = self.volume.stage() == Stage::Growing && self.is_wanted() != Some(false);
        if is_growing && !self.grow().await? {
            (run.is_current, run.current) = Default::default();
            return Ok(Some(waiting("this node is taking its replicas of the queues", "")));
        }
        if !run.is_current
            && status.members.len() > 1
            && let Some(subject) = self.first_behind(&mut run.current).await?
        {
            let remedy = "If this lasts, see the pod's log.";
            return Ok(Some(waiting(format!("this node is catching up with {subject}"), remedy)));
        }
        run.is_current = true;
        run.current = BTreeSet::new();
        self.volume.update(|record| {
            if is_growing && record.stage == Stage::Growing {
                record.stage = Stage::Member;
            }
        })?;
        Ok(None)
    }

    /// RabbitMQ places a queue on the node that has the fewest, so one that is declared again would come back here.
    async fn mark_if_leaving(&self, run: &mut Run, status: &Status) -> anyhow::Result<()> {
        let is_leaving = self.wanted().is_some_and(|wanted| !wanted.is_empty() && !wanted.contains(&self.node));
        run.is_marked_as_leaving = is_leaving || (run.is_marked_as_leaving && status.drained);
        match (is_leaving, status.drained) {
            (true, false) => self.bridge.change(Change::MarkAsLeaving).await,
            (false, true) => self.bridge.change(Change::Revive { node: &self.node }).await,
            _ => Ok(()),
        }
    }

    async fn record_membership(&self, run: &mut Run, status: &Status) -> anyhow::Result<()> {
        let known = self.volume.record();
        let is_founding = known.stage == Stage::Founding;
        let has_new_id = !known.cluster_id.is_empty() && known.cluster_id != status.cluster_id;
        // A lone node that was reset has founded another cluster, with RabbitMQ's `guest` in it.
        let repairs = if is_founding || has_new_id { self.keep_account(true).await? } else { Default::default() };
        if is_founding || repairs.contains(&Repair::Account) {
            self.bridge.change(Change::RemoveGuest).await?;
            if !is_founding {
                let text = "RabbitMQ has started without its queues and users, as after `rabbitmqctl reset`.";
                self.bridge.change(Change::NoteLoss { text }).await?;
            }
        }
        self.volume.update(|record| {
            record.stage = match &record.stage {
                Stage::Founding => Stage::Member,
                Stage::Joining { .. } => Stage::Growing,
                // Should the scale-in be called off, the node takes back the replicas that it gave up.
                Stage::Member if self.is_wanted() == Some(false) => Stage::Growing,
                other => other.clone(),
            };
            record.cluster_id.clone_from(&status.cluster_id);
            record.mates = status.members.iter().filter(|member| **member != self.node).cloned().collect();
            record.mates.sort();
            record.started_with.clone_from(&run.digest);
        })
    }

    async fn apply_account(&self, run: &mut Run) -> anyhow::Result<()> {
        let password = Some(self.context.require(PASSWORD)?);
        self.keep_account(run.applied_password != password).await?;
        run.applied_password = password;
        Ok(())
    }

    /// The operator logs in with this account, so whatever is changed about it by hand is set back.
    pub(super) async fn keep_account(&self, is_new: bool) -> anyhow::Result<Vec<Repair>> {
        let user = self.context.require(USER)?;
        let password = self.context.require(PASSWORD)?;
        let repairs = self.bridge.keep_account(&user, &password, is_new).await;
        let repairs = repairs.with_context(|| format!("cannot set the account {user}"))?;
        if !repairs.is_empty() {
            tracing::info!("set for the user {user}: {repairs:?}");
        }
        Ok(repairs)
    }

    /// A plugin that fails is reported, and does not keep clients from the node.
    async fn apply_plugins(&self, run: &mut Run, status: &Status) -> anyhow::Result<()> {
        let has_changed = self.keep_plugins(status).await;
        run.has_plugins = true;
        if has_changed? || run.missing_plugins.is_none() {
            run.missing_plugins = Some(&self.plugins.listed() - &self.bridge.applications().await?);
        }
        Ok(())
    }

    async fn apply_certificate(&self, run: &mut Run) -> anyhow::Result<()> {
        let reload = async {
            self.bridge.change(Change::ReloadCertificates).await.map(drop).context("cannot reload the certificate")
        };
        run.applied_certificate.reload_if_changed(Certificates::find(&self.context).as_ref(), reload).await
    }

    /// Connections that are open stay so, and every node gets the new cookie before it needs another.
    async fn apply_cookie(&self, run: &mut Run) -> anyhow::Result<()> {
        let cookie = self.context.require(COOKIE)?;
        if run.applied_cookie.as_ref() != Some(&cookie) {
            write_cookie(&self.context, &cookie)?;
            self.bridge.change(Change::SetCookie { cookie: &cookie }).await.context("cannot set the cookie")?;
            run.applied_cookie = Some(cookie);
        }
        Ok(())
    }

    fn explain_absence(&self, run: &mut Run, status: &Status) -> Waiting {
        let mates = self.volume.record().mates;
        let absent: Vec<_> = mates.iter().filter(|mate| !status.connected.contains(mate)).collect();
        // Before Erlang has a name it is connected to nobody, and a failure then is the node's own.
        run.awaits_mates = !run.has_booted && status.named && !absent.is_empty();
        if let Some(damage) = run.damage.clone().filter(|_| !run.has_booted) {
            damage
        } else if status.named && !absent.is_empty() {
            let remedy = "Bring those pods back. If their data is gone, see \"Lost volumes\" in docs/rabbitmq.md.";
            waiting(format!("RabbitMQ is not serving, and cannot reach {}", pods(absent)), remedy)
        } else if run.has_booted {
            waiting(
                "RabbitMQ has stopped serving",
                "See the pod's log. `rabbitmqctl start_app` in the pod, or deleting the pod, starts it.",
            )
        } else {
            waiting("RabbitMQ is starting", "If this lasts, see the pod's log.")
        }
    }

    /// Looks for what no pod's readiness shows: nodes that each run, but not together.
    async fn find_rift(&self, status: &Status) -> Option<Waiting> {
        let is_linked = |node: &NodeName| status.members.contains(node) && status.connected.contains(node);
        let mut others = [status.members.clone(), self.wanted().unwrap_or_default()].concat();
        others.retain(|node| *node != self.node && !is_linked(node));
        others.sort();
        others.dedup();
        let survey = self.survey(&others).await;
        if let Some((node, _)) = survey.running().find(|(_, cluster)| cluster.id != status.cluster_id) {
            let remedy = "Save the messages of the side that you give up, then delete its volume claims and pods.";
            return Some(waiting(format!("{} runs a separate cluster", node.pod()), remedy));
        }
        let mut cut_off: Vec<_> = survey.running().map(|(node, _)| node).chain(&survey.silent).collect();
        cut_off.retain(|node| status.members.contains(node));
        let remedy = "If those pods run, check that ports 4369 and 25672 are open between the pods.";
        (!cut_off.is_empty()).then(|| waiting(format!("this node cannot reach {}", pods(cut_off)), remedy))
    }
}
