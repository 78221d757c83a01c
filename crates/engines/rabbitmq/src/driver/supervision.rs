//! Starting and restarting the broker, monitoring it, and reporting its state.

use std::{
    collections::BTreeSet,
    process::ExitStatus,
    time::{Duration, Instant},
};

use anyhow::Context as _;
use ashlar_api::topology::server;
use ashlar_engine_kit::driver::CertificateWatch;
use ashlar_protocol::Waiting;

use super::{
    COOKIE, Layout, RETRY_INTERVAL, RabbitMq,
    account::Login,
    bridge::{Change, Repair, Status},
    damage::{Inspections, Verdict, damaged},
    plugins::Names,
    quorum::{NodeName, pods},
    volume::Stage,
    waiting,
};

const IDLE_INTERVAL: Duration = Duration::from_secs(3);
/// Fits in the pod's grace period.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(50);
/// Short, because a broker that waits for its peers ignores SIGTERM.
const BOOT_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// A start that fails sooner than this has not timed out waiting for its peers.
const PEER_WAIT: Duration = Duration::from_secs(100);
/// How many starts must fail before a node is rebuilt. All but the first ran while the other nodes were healthy.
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
    awaits_peers: bool,
    has_plugins: bool,
    missing_plugins: Option<Names>,
    is_marked_as_leaving: bool,
    is_current: bool,
    current: BTreeSet<String>,
    inspections: Inspections,
    has_rebalanced: bool,
    applied_login: Option<Login>,
    applied_cookie: Option<String>,
    applied_certificate: CertificateWatch,
}

/// Why a run of the broker ends.
#[derive(PartialEq)]
enum StopReason {
    Exited,
    /// The driver stops the broker, and the [`Stage`] decides how the node continues.
    StartOver,
    /// The node was reset, and now runs a cluster of its own.
    Reset,
    /// A virtual host cannot start, so the node is to be rebuilt.
    Damaged,
}

impl RabbitMq {
    pub(super) async fn supervise(&self) -> anyhow::Result<ExitStatus> {
        let mut failed_starts = 0;
        let mut damage = None;
        let mut may_rebuild = true;
        loop {
            tokio::select! {
                cleared = self.await_start_conditions() => cleared?,
                () = self.context.stopping() => return Ok(ExitStatus::default()),
            }
            let mut run =
                Run { digest: self.launch_digest(), damage: damage.take(), may_rebuild, ..Default::default() };
            let process = self.launch()?;
            let start = Instant::now();
            let stop_reason = tokio::select! {
                _ = process.wait() => StopReason::Exited,
                stop_reason = self.monitor(&mut run) => stop_reason,
                () = self.context.stopping() => StopReason::StartOver,
            };
            self.context.set_ready(false);
            if let Err(error) = self.plugins.note_edits() {
                tracing::warn!("cannot read the list of plugins: {error:#}");
            }
            let status = process.terminate(if run.has_booted { SHUTDOWN_TIMEOUT } else { BOOT_SHUTDOWN_TIMEOUT }).await;
            if self.context.is_stopping() {
                return Ok(status);
            }
            if matches!(self.volume.stage(), Stage::Joining { .. }) {
                self.volume.erase()?;
            }
            // The data is suspect if the same version and settings have started on it before, and no signal killed the
            // broker.
            let record = self.volume.record();
            let is_suspect = stop_reason == StopReason::Exited
                && !run.has_booted
                && status.code().is_some()
                && record.started_with == run.digest
                && (!run.awaits_peers || start.elapsed() < PEER_WAIT);
            let is_damaged = is_suspect || stop_reason == StopReason::Damaged;
            let verdict = if is_damaged { self.check_data_redundancy().await } else { Verdict::Unknown };
            failed_starts = if matches!(verdict, Verdict::Dispensable) { failed_starts + 1 } else { 0 };
            may_rebuild &= stop_reason != StopReason::Damaged;
            match verdict {
                Verdict::Dispensable if stop_reason == StopReason::Damaged || failed_starts >= FAILED_STARTS => {
                    tracing::warn!("this node's files are damaged, and it is rebuilt from the other nodes");
                    self.volume.move_aside()?;
                    failed_starts = 0;
                }
                Verdict::Dispensable => {}
                Verdict::Needed(blocker) => {
                    damage = Some(damaged("RabbitMQ does not start on this node's data", &blocker));
                    self.context.set_waiting(damage.clone());
                    let _ = tokio::time::timeout(DAMAGED_INTERVAL, self.context.stopping()).await;
                }
                Verdict::Unknown if stop_reason == StopReason::Reset => self.volume.move_aside()?,
                // Restart here: the kubelet's growing back-off could keep nodes that wait for each other from ever
                // running together.
                Verdict::Unknown if stop_reason != StopReason::Exited || run.awaits_peers => {}
                Verdict::Unknown if is_suspect && record.peers.is_empty() => anyhow::bail!(
                    "RabbitMQ did not start ({status}); its log has the cause, and no other node has its queues"
                ),
                Verdict::Unknown => {
                    let when = if run.has_booted { "stopped" } else { "did not start" };
                    anyhow::bail!("RabbitMQ {when} ({status}); its log has the cause");
                }
            }
        }
    }

    /// Reconciles the running broker in a loop, and returns when it must stop.
    async fn monitor(&self, run: &mut Run) -> StopReason {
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
                // When peer discovery fails, RabbitMQ starts as a cluster of one.
                Stage::Joining { .. } if status.running && status.members.len() == 1 => return StopReason::StartOver,
                Stage::Left if self.is_desired() == Some(true) => return StopReason::StartOver,
                _ => {}
            }
            if status.running && record.is_reset(&status.cluster_id, &status.members) {
                return StopReason::Reset;
            }
            if run.may_rebuild && run.inspections.needs_rebuild {
                return StopReason::Damaged;
            }
            let advanced = self.reconcile(run, &status).await;
            // A damaged broker stops answering as it fails again. The damage is the more useful wait reason.
            let wait_reason = failure.filter(|_| run.has_booted || run.damage.is_none()).map_or(advanced, Err);
            let wait_reason = wait_reason.unwrap_or_else(|error| {
                Some(waiting(format!("{error:#}"), "This is tried again. If it lasts, see the pod's log."))
            });
            let interval = if wait_reason.is_some() { RETRY_INTERVAL } else { IDLE_INTERVAL };
            self.context.set_notices(self.notices(&status, &run.missing_plugins.clone().unwrap_or_default()));
            self.context.set_waiting(wait_reason);
            let _ = tokio::time::timeout(interval, configurations.changed()).await;
        }
    }

    async fn reconcile(&self, run: &mut Run, status: &Status) -> anyhow::Result<Option<Waiting>> {
        run.awaits_peers = false;
        self.context.set_ready(self.is_serving(run, status));
        if self.volume.stage() == Stage::Left {
            return Ok(Some(waiting("this pod is being removed", "")));
        }
        if status.named {
            self.apply_cookie(run).await?;
        }
        if !status.running {
            run.is_current = false;
            run.current.clear();
            run.inspections = Inspections::default();
            return Ok(Some(self.explain_not_running(run, status)));
        }
        self.record_membership(run, status).await?;
        let account = self.apply_account(&mut run.applied_login).await;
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
        if status.lacks_flags && self.enables_flags() {
            self.context.set_waiting(Some(waiting("this version's feature flags are being enabled", "")));
            self.bridge.change(Change::EnableFlags).await.context("cannot enable the feature flags")?;
        }
        let catching_up = self.catch_up(run, status).await?;
        if let Some(problem) = run.inspections.problem.clone().or(catching_up) {
            return Ok(Some(problem));
        }
        self.rebalance(run, status).await?;
        match self.find_partition(status).await {
            None => self.import_restored(status).await,
            partition => Ok(partition),
        }
    }

    fn is_serving(&self, run: &Run, status: &Status) -> bool {
        let is_closed = status.suspended || (status.drained && !run.is_marked_as_leaving);
        status.running && !is_closed && run.has_plugins && self.volume.stage().is_member()
    }

    /// Adds a new node's replicas, and waits until this node has caught up with what was written while it was away.
    async fn catch_up(&self, run: &mut Run, status: &Status) -> anyhow::Result<Option<Waiting>> {
        let is_growing = self.volume.stage() == Stage::Growing && self.is_desired() != Some(false);
        if is_growing && !self.grow().await? {
            run.is_current = false;
            run.current.clear();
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

    /// Keeps new queues off a node that is being scaled in. RabbitMQ places a queue on the node that has the fewest, so
    /// a queue that a user declares again to move it would come back here.
    async fn mark_if_leaving(&self, run: &mut Run, status: &Status) -> anyhow::Result<()> {
        let is_leaving = self
            .desired_nodes()
            .is_some_and(|desired_nodes| !desired_nodes.is_empty() && !desired_nodes.contains(&self.node));
        run.is_marked_as_leaving = is_leaving || (run.is_marked_as_leaving && status.drained);
        match (is_leaving, status.drained) {
            (true, false) => self.bridge.change(Change::MarkAsLeaving).await,
            (false, true) => self.bridge.change(Change::Revive { node: &self.node }).await,
            _ => Ok(()),
        }
    }

    async fn record_membership(&self, run: &mut Run, status: &Status) -> anyhow::Result<()> {
        let known = self.volume.record();
        let is_bootstrapping = known.stage == Stage::Bootstrapping;
        let has_new_id = !known.cluster_id.is_empty() && known.cluster_id != status.cluster_id;
        // A single node that was reset has bootstrapped a new cluster, which has RabbitMQ's `guest` user.
        let repairs =
            if is_bootstrapping || has_new_id { self.ensure_account(true).await? } else { Default::default() };
        if is_bootstrapping || repairs.contains(&Repair::Account) {
            if self.login()?.is_none_or(|login| login.user != "guest") {
                self.bridge.change(Change::RemoveGuest).await?;
            }
            if !is_bootstrapping {
                let text = "RabbitMQ has started without its queues and users, as after `rabbitmqctl reset`.";
                self.bridge.change(Change::NoteLoss { text }).await?;
            }
        }
        self.volume.update(|record| {
            record.stage = match &record.stage {
                Stage::Bootstrapping => Stage::Member,
                Stage::Joining { .. } => Stage::Growing,
                // If the scale-in is cancelled, the node adds back the replicas that it gave up.
                Stage::Member if self.is_desired() == Some(false) => Stage::Growing,
                other => other.clone(),
            };
            record.cluster_id.clone_from(&status.cluster_id);
            record.peers = status.members.iter().filter(|member| **member != self.node).cloned().collect();
            record.peers.sort();
            record.started_with.clone_from(&run.digest);
            record.folders = Some(self.data_folders());
        })
    }

    /// The next upgrade needs the flags, but they rule out a way back. So a RabbitmqCluster must ask for them, and a
    /// user's own list is left alone.
    pub(super) fn enables_flags(&self) -> bool {
        let is_wanted = self.layout == Layout::Cluster || self.context.var(server::ENABLES_FLAGS).is_some();
        is_wanted && self.context.var("RABBITMQ_FEATURE_FLAGS").is_none()
    }

    /// Spreads the queues' leaders of a RabbitmqCluster. Its first node does that, since an update restarts it last.
    async fn rebalance(&self, run: &mut Run, status: &Status) -> anyhow::Result<()> {
        let is_wanted = self.layout == Layout::RabbitmqCluster && self.context.var(server::SKIPS_REBALANCE).is_none();
        let is_first = self.desired_nodes().is_some_and(|nodes| nodes.len() > 1 && nodes[0] == self.node);
        let is_whole = status.members.iter().all(|node| *node == self.node || status.connected.contains(node));
        if is_wanted && is_first && is_whole && !run.has_rebalanced {
            self.bridge.change(Change::Rebalance).await.context("cannot rebalance the queues")?;
            run.has_rebalanced = true;
        }
        Ok(())
    }

    /// A plugin that fails to start is reported, but does not make the node unready.
    async fn apply_plugins(&self, run: &mut Run, status: &Status) -> anyhow::Result<()> {
        let has_changed = self.sync_plugins(status).await;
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
        run.applied_certificate.reload_if_changed(self.certificates().as_ref(), reload).await
    }

    /// Applies a changed cookie. Open connections stay open, and every node gets the cookie before it needs a new
    /// connection.
    async fn apply_cookie(&self, run: &mut Run) -> anyhow::Result<()> {
        let cookie = self.context.require(COOKIE)?;
        if run.applied_cookie.as_ref() != Some(&cookie) {
            self.write_cookie(&cookie)?;
            self.bridge.change(Change::SetCookie { cookie: &cookie }).await.context("cannot set the cookie")?;
            run.applied_cookie = Some(cookie);
        }
        Ok(())
    }

    fn explain_not_running(&self, run: &mut Run, status: &Status) -> Waiting {
        let peers = self.volume.record().peers;
        let absent: Vec<_> = peers.iter().filter(|peer| !status.connected.contains(peer)).collect();
        // Before Erlang has a node name it has no connections, so a failure then is not the peers' fault.
        run.awaits_peers = !run.has_booted && status.named && !absent.is_empty();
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

    /// Detects what no pod's readiness shows: a network partition, or a node that runs a separate cluster.
    async fn find_partition(&self, status: &Status) -> Option<Waiting> {
        let is_linked = |node: &NodeName| status.members.contains(node) && status.connected.contains(node);
        let mut others = [status.members.clone(), self.desired_nodes().unwrap_or_default()].concat();
        others.retain(|node| *node != self.node && !is_linked(node));
        others.sort();
        others.dedup();
        let poll = self.poll(&others).await;
        if let Some((node, _)) = poll.running().find(|(_, cluster)| cluster.id != status.cluster_id) {
            let remedy = "Save the messages of the side that you give up, then delete its volume claims and pods.";
            return Some(waiting(format!("{} runs a separate cluster", node.pod()), remedy));
        }
        let mut cut_off: Vec<_> = poll.running().map(|(node, _)| node).chain(&poll.unresponsive).collect();
        cut_off.retain(|node| status.members.contains(node));
        let remedy = "If those pods run, check that ports 4369 and 25672 are open between the pods. If they do not \
                      exist, raise replicas until they do.";
        (!cut_off.is_empty()).then(|| waiting(format!("this node cannot reach {}", pods(cut_off)), remedy))
    }
}
