//! The driver of one node of a Redis Cluster. A shard is a Component.
//!
//! Each node announces its pod's FQDN as its hostname, which maps the cluster's node IDs to pods.

mod balance;
mod capacity;
#[cfg(test)]
mod fixture;
mod migration;
mod poll;
mod repair;
mod reshard;
mod switchover;
mod view;

use std::{net::SocketAddr, process::ExitStatus};

use anyhow::Context as _;
use ashlar_agent::{Context, Driver, Metrics, Operation, Process, Sink};
use ashlar_protocol::{Outcome, Waiting, backup::Extract};
use async_trait::async_trait;
use poll::{Poll, expected_pods, port_of};
use repair::Step;
use reshard::Change;
use view::View;

use super::{
    Flavor, Shared,
    address::{addresses_of, component_of, is_in_use},
    awaiting_answers, pod_name,
    report::ReportedRole,
    server::{Server, TICK},
    volume, waiting,
};

pub const NODES_FILE: &str = "/data/nodes.conf";

/// Reads `nodes.conf`. None if the file is missing or damaged.
pub fn saved_view(context: &Context) -> Option<View> {
    View::parse(&std::fs::read_to_string(context.path(NODES_FILE)).ok()?).ok()
}

/// A poll connects to every pod. After this many in a row the problem is a lasting one, so polls become less frequent.
const FAST_POLLS: u32 = 60;

pub struct ClusterDriver {
    server: Server,
    /// Whether a poll since the start has shown that no other node replaced this one. Until then `nodes.conf` may be
    /// stale.
    confirmed: Shared<bool>,
    /// The pods that did not answer the last poll.
    unresponsive: Shared<Vec<String>>,
    /// Held while this pod migrates slots.
    resharding: tokio::sync::Mutex<()>,
}

impl ClusterDriver {
    pub fn new(context: Context) -> anyhow::Result<Self> {
        component_of(&context.pod().fqdn).context("this pod's FQDN names no headless Service")?;
        Ok(Self {
            server: Server::new(context, Flavor::Redis, 6379)?,
            confirmed: Shared::default(),
            unresponsive: Shared::default(),
            resharding: tokio::sync::Mutex::default(),
        })
    }

    async fn start(&self) -> anyhow::Result<Process> {
        self.fail_over_before_start().await;
        let context = &self.server.context;
        if let Some(file) = self.server.damage.get().or_else(|| volume::missing_file(context, true)) {
            self.await_copy(file).await?;
        }
        let (address, bus_port) = self.server.announced()?;
        let mut settings = self.server.data_settings().await?;
        settings.add(&["cluster-enabled", "yes"]);
        settings.add_path("cluster-config-file", &context.path(NODES_FILE));
        settings.add(&["cluster-port", &self.server.listening.bus.to_string()]);
        settings.add(&["cluster-announce-hostname", &context.pod().fqdn]);
        // A pod belongs to its Component, so Redis must never move a replica to another shard.
        settings.add(&["cluster-allow-replica-migration", "no"]);
        if self.server.certificates.is_some() {
            settings.add(&["tls-cluster", "yes"]);
            // TLS clients need a name that is in the certificate, but clients outside Kubernetes cannot resolve a
            // pod's.
            if address.ip().to_string() == context.pod().ip && context.pod().ip != context.pod().host_ip {
                settings.add(&["cluster-preferred-endpoint-type", "hostname"]);
            }
        }
        for (name, value) in self.announcement(address, bus_port) {
            settings.add(&[name, &value]);
        }
        self.server.start(&settings).await
    }

    fn announcement(&self, address: SocketAddr, bus_port: u16) -> [(&'static str, String); 3] {
        let port =
            if self.server.certificates.is_some() { "cluster-announce-tls-port" } else { "cluster-announce-port" };
        [
            ("cluster-announce-ip", address.ip().to_string()),
            (port, address.port().to_string()),
            ("cluster-announce-bus-port", bus_port.to_string()),
        ]
    }

    async fn view(&self) -> anyhow::Result<View> {
        View::parse(&self.server.connection.ask::<String>(("CLUSTER", "NODES")).await?)
    }

    /// Reports the server's state. This loop contacts no peer, so a dead peer cannot delay the report of a new role.
    async fn watch(&self) {
        loop {
            if let Err(error) = self.observe().await {
                self.server.report_unresponsive(&error);
            }
            self.server.update_notices(Some("A shard whose pods are all replaced at once forms again, empty."));
            tokio::time::sleep(TICK).await;
        }
    }

    async fn observe(&self) -> anyhow::Result<()> {
        let info = self.server.info().await?;
        self.server.update_state(&info).await?;
        if info.loading {
            self.server.report_data(&info, self.server.role().filter(|_| info.primary), None);
            return Ok(());
        }
        let view = self.view().await?;
        let role = if view.myself.replica_of.is_some() {
            self.server.replica_role()
        } else {
            (self.confirmed.get() && self.is_primary(&view)).then_some(ReportedRole::Primary)
        };
        let problem = if !view.serves_all_slots() {
            Some(waiting("not all slots are served", "If this lasts, look at the pods of the other shards."))
        } else if view.myself.replica_of.is_some() {
            self.server.replica_problem(&info)
        } else {
            role.is_none().then(|| waiting("this pod is joining its shard", "If this lasts, read this pod's log."))
        };
        let unresponsive = self.unresponsive.get();
        let reason =
            problem.map(|problem| if unresponsive.is_empty() { problem } else { explain(problem, &unresponsive) });
        self.server.report_data(&info, role, reason);
        Ok(())
    }

    /// Whether this node is its shard's primary. A shard that was just added or drained has one too, without slots.
    fn is_primary(&self, view: &View) -> bool {
        let me = &view.myself;
        let alone = || {
            expected_pods(&self.server.context)
                .iter()
                .all(|host| *host == me.host || component_of(host) != Some(me.shard()))
        };
        me.serves_slots()
            || (view.serves_all_slots()
                && !view.siblings().any(|node| node.serves_slots())
                && (view.siblings().any(|node| node.is_replica_of(&me.id)) || alone()))
    }

    /// Whether this node's own view shows nothing to repair, in which case the other pods are not polled.
    async fn is_settled(&self) -> bool {
        let Ok(view) = self.view().await else { return false };
        let expected_pods = expected_pods(&self.server.context);
        let has_role = match &view.myself.replica_of {
            Some(id) => {
                view.siblings().any(|node| node.id == *id && node.replica_of.is_none())
                    && self.server.info().await.is_ok_and(|info| info.linked)
            }
            None => self.confirmed.get() && self.is_primary(&view),
        };
        has_role
            && view.serves_all_slots()
            && view.nodes().count() == expected_pods.len()
            && expected_pods.iter().all(|host| view.nodes().any(|node| node.host == *host && !node.failing))
    }

    async fn repair(&self) {
        let mut polls = 0;
        let mut promotions = 0;
        loop {
            if let Err(error) = self.apply_pod_changes().await {
                self.server.log_error(&error);
            }
            // The first poll always runs: a node that has just started flags no peer as failing, however stale its
            // view.
            if self.confirmed.get() && self.is_settled().await {
                self.unresponsive.set(Vec::new());
                polls = 0;
                promotions = 0;
            } else {
                polls += 1;
                if let Err(error) = self.repair_once(&mut promotions).await {
                    self.server.log_error(&error);
                }
            }
            tokio::time::sleep(if polls < FAST_POLLS { TICK } else { 5 * TICK }).await;
        }
    }

    async fn apply_pod_changes(&self) -> anyhow::Result<()> {
        self.server.reload_certificate().await?;
        let announce = |address, bus_port| async move {
            for (name, value) in self.announcement(address, bus_port) {
                self.server.set(name, &value).await?;
            }
            Ok(())
        };
        self.server.update_announced_address(announce).await
    }

    /// The expected pods, and any primary of this shard that is being scaled in: it has the data while its pod exists.
    async fn hosts_to_ask(&self) -> Vec<String> {
        let mut hosts = expected_pods(&self.server.context);
        let view = self.view().await.unwrap_or_default();
        let departing =
            Vec::from_iter(view.siblings().filter(|node| node.serves_slots() && !hosts.contains(&node.host)));
        for node in departing {
            if let Some(ip) = addresses_of(&node.host).await.pop()
                && is_in_use(ip, self.server.listening.client).await
            {
                hosts.push(node.host.clone());
            }
        }
        hosts
    }

    async fn repair_once(&self, promotions: &mut u32) -> anyhow::Result<()> {
        let context = &self.server.context;
        let poll = Poll::take(&self.server, self.hosts_to_ask().await).await;
        self.unresponsive.set(poll.unresponsive.clone());
        let Some(own) = poll.by_host(&context.pod().fqdn).filter(|own| !own.info.loading) else { return Ok(()) };
        let me = own.node();
        if !own.info.linked
            && me
                .replica_of
                .as_ref()
                .is_some_and(|id| poll.by_id(id).is_some_and(|answer| answer.node().serves_slots()))
        {
            self.server.progress.with(|progress| progress.note_running_primary(tokio::time::Instant::now()));
        }
        let deposed = me.serves_slots()
            && poll.shard_primary(me.shard()).is_some_and(|shard_primary| shard_primary.node().id != me.id);
        self.confirmed.with(|confirmed| *confirmed |= !deposed);
        // A poll can take seconds. Acting on the result is safe only if this node has not changed meanwhile.
        let view = self.view().await?;
        if view.myself != *me {
            return Ok(());
        }
        for step in repair::plan(&view, &poll) {
            self.apply_step(step, &view, promotions).await?;
        }
        Ok(())
    }

    async fn apply_step(&self, step: Step, view: &View, promotions: &mut u32) -> anyhow::Result<()> {
        let connection = &self.server.connection;
        let name = |id: &str| view.node(id).map_or("", |node| pod_name(&node.host)).to_owned();
        match step {
            Step::Meet(address, bus_port) => {
                connection.run(("CLUSTER", "MEET", address.ip().to_string(), address.port(), bus_port)).await
            }
            Step::Replicate(id) => {
                tracing::info!("replicating from {}", name(&id));
                connection.run(("CLUSTER", "REPLICATE", id)).await
            }
            Step::Promote => {
                tracing::info!("the primary is gone for good: taking over");
                *promotions += 1;
                switchover::promote(connection, *promotions).await
            }
            Step::Claim(slots) => {
                tracing::info!("claiming {} slots that nobody serves", slots.len());
                let held: Vec<_> = slots.iter().filter(|slot| view.nodes().any(|node| node.owns(**slot))).collect();
                if !held.is_empty() {
                    connection.run(("CLUSTER", "DELSLOTS", held)).await?;
                }
                connection.run(("CLUSTER", "BUMPEPOCH")).await?;
                connection.run(("CLUSTER", "ADDSLOTS", slots)).await
            }
            Step::Forget(id) => {
                tracing::info!("forgetting node {id}, once pod {}", name(&id));
                connection.run(("CLUSTER", "FORGET", id)).await
            }
        }
    }

    async fn reshard(&self, shard: &str, change: Change) -> anyhow::Result<Outcome> {
        let _alone = self.resharding.lock().await;
        reshard::reshard(&self.server, shard, change).await
    }

    async fn before_shutdown(&self) {
        if let Err(error) = self.switch_over(None).await {
            self.server.log_error(&error);
        }
        // A migration that this pod runs stops after its batch. Waiting for that leaves no slot half migrated.
        drop(self.resharding.lock().await);
    }
}

fn explain(problem: Waiting, unresponsive: &[String]) -> Waiting {
    let cause = awaiting_answers(unresponsive);
    Waiting { message: format!("{}: {}", problem.message, cause.message), remedy: cause.remedy }
}

#[async_trait]
impl Driver for ClusterDriver {
    async fn run(&self) -> anyhow::Result<ExitStatus> {
        let server = &self.server;
        let group =
            || expected_pods(&server.context).into_iter().map(|host| (host.clone(), port_of(server, &host))).collect();
        while let Some(process) = server.before_start(self.start()).await.transpose()? {
            let control_loops = futures::future::join(self.watch(), self.repair());
            if let Some(status) = server.supervise(&process, group, control_loops, self.before_shutdown()).await {
                return Ok(status);
            }
            self.confirmed.set(false);
        }
        Ok(ExitStatus::default())
    }

    async fn collect_metrics(&self, metrics: &mut Metrics) -> anyhow::Result<()> {
        super::metrics::collect(&self.server.connection, metrics).await
    }

    async fn operate(&self, operation: Operation) -> anyhow::Result<Outcome> {
        match operation {
            Operation::Role => Ok(self.server.role_probe()),
            Operation::Reconfigure { parameter } => self.server.reconfigure(parameter).await,
            Operation::Switchover { candidate, .. } => self.switch_over(candidate.as_deref()).await,
            Operation::Flush => {
                anyhow::ensure!(!self.view().await?.myself.has_open_slots(), "slots are being moved");
                self.server.flush().await
            }
            Operation::AddShard { shard } => self.reshard(&shard, Change::Add).await,
            Operation::RemoveShard { shard } => self.reshard(&shard, Change::Remove).await,
            other => Err(other.unsupported()),
        }
    }

    async fn extract(&self, what: Extract, sink: &mut Sink<'_>) -> anyhow::Result<serde_json::Value> {
        let slots = async || {
            // Only the primary knows which of the shard's slots are being moved.
            let primary = match self.server.primary_connection().await? {
                Some(connection) => View::parse(&connection.ask::<String>(("CLUSTER", "NODES")).await?)?.myself,
                None => self.view().await?.myself,
            };
            anyhow::ensure!(primary.replica_of.is_none(), "its shard is changing its primary");
            anyhow::ensure!(!primary.has_open_slots(), "slots are being moved");
            Ok(primary.slots)
        };
        let before = slots().await?;
        let taken = self.server.send_backup(what, Some(before.clone()), sink).await?;
        anyhow::ensure!(slots().await? == before, "slots were moved meanwhile");
        Ok(taken)
    }
}
