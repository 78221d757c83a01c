//! Cluster formation, which must never produce two clusters.
//!
//! Only `postProvision` lets a node bootstrap a cluster, and only once every peer has confirmed that it is empty. Any
//! other empty node waits until a running member admits it, and uses that member as the seed node for peer discovery.

use std::net::IpAddr;

use ashlar_protocol::{Outcome, Waiting};

use super::{
    Layout, RETRY_INTERVAL, RabbitMq,
    peers::Question,
    quorum::{NodeName, pods},
    volume::Stage,
    waiting,
};

impl RabbitMq {
    /// The `postProvision` action.
    pub(super) async fn bootstrap(&self) -> anyhow::Result<Outcome> {
        let Some(desired_nodes) = self.desired_nodes() else {
            return Ok(Outcome::NotYet("the members are not known yet".into()));
        };
        if self.volume.stage() == Stage::Empty {
            let poll = self.poll(&desired_nodes).await;
            if poll.answers.iter().any(|answer| !answer.empty) {
                return Ok(Outcome::Succeeded("a cluster exists already".into()));
            }
            if !poll.unresponsive.is_empty() {
                let unresponsive = pods(&poll.unresponsive);
                return Ok(Outcome::NotYet(format!(
                    "no cluster is bootstrapped until {unresponsive} can confirm that none exists"
                )));
            }
            // If two pods were asked at once, each would find the other empty and bootstrap its own cluster.
            anyhow::ensure!(desired_nodes.first() == Some(&self.node), "only the first pod may bootstrap the cluster");
            self.leave_empty(Stage::Bootstrapping)?;
        }
        Ok(match self.volume.stage() {
            Stage::Empty | Stage::Bootstrapping => Outcome::NotYet("the first node is starting".into()),
            _ => Outcome::Succeeded(String::new()),
        })
    }

    /// Returns once the broker may start.
    pub(super) async fn await_start_conditions(&self) -> anyhow::Result<()> {
        while let Some(blocker) = self.blocker().await? {
            self.context.set_waiting(Some(blocker));
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        Ok(())
    }

    async fn blocker(&self) -> anyhow::Result<Option<Waiting>> {
        // Erlang cannot start unless its name resolves, and peers that get a stale address would boot without this
        // node.
        if !self.resolves_to_this_pod().await {
            let message = format!("{} does not resolve to this pod yet", self.node.host());
            return Ok(Some(waiting(message, "If this lasts, check the headless Service and the cluster's DNS.")));
        }
        let record = self.volume.record();
        if record.has_data_outside(&self.data_folders()) {
            let message =
                "RABBITMQ_QUORUM_DIR or RABBITMQ_STREAM_DIR has changed, so this node's queues would be empty";
            return Ok(Some(waiting(message, "Take that change back.")));
        }
        let is_forgotten = || async { self.poll(&record.peers).await.has_forgotten(&self.node, &record.cluster_id) };
        if record.stage == Stage::Left || is_forgotten().await {
            self.volume.move_aside()?;
        }
        if self.volume.stage() == Stage::Empty { self.discover_cluster().await } else { Ok(None) }
    }

    async fn resolves_to_this_pod(&self) -> bool {
        let own = self.context.pod().ip.parse::<IpAddr>();
        let found = tokio::net::lookup_host((self.node.host(), 0)).await;
        found.is_ok_and(|mut addresses| addresses.any(|address| own == Ok(address.ip())))
    }

    async fn discover_cluster(&self) -> anyhow::Result<Option<Waiting>> {
        let (Some(configuration), Some(desired_nodes)) = (self.context.configuration(), self.desired_nodes()) else {
            let remedy = "Check that the operator runs and can reach this pod's port 3501.";
            return Ok(Some(waiting("this node is empty, and has not heard from the operator", remedy)));
        };
        if !desired_nodes.contains(&self.node) {
            return Ok(Some(waiting("this pod is being removed", "")));
        }
        let poll = self.poll(&desired_nodes).await;
        if let Some((member, cluster)) = poll.running().next() {
            self.plugins.set_shared(cluster.plugins.clone())?;
            return self.ask_to_join(member).await;
        }
        if !(configuration.provisioned && poll.all_empty()) {
            let remedy = "An empty node only ever joins. If this lasts, see why the other pods are not ready.";
            return Ok(Some(waiting("this node is empty, and waits for a running member to join", remedy)));
        }
        if configuration.durable {
            let kind = if self.layout == Layout::Cluster { "Cluster" } else { "RabbitmqCluster" };
            let remedy = format!("Restore the volumes, or delete the {kind} and create it again.");
            return Ok(Some(waiting("this cluster has run before, but every volume is empty", &remedy)));
        }
        // Without volumes, a restart of every pod has lost all data, so the cluster is bootstrapped again.
        if desired_nodes.first() != Some(&self.node) {
            return Ok(Some(waiting("this node is empty, and waits for the first to bootstrap the cluster again", "")));
        }
        self.leave_empty(Stage::Bootstrapping).map(|()| None)
    }

    async fn ask_to_join(&self, member: &NodeName) -> anyhow::Result<Option<Waiting>> {
        let question = Question::Admit { node: self.node.clone() };
        let refusal = self.context.ask_peer::<Option<String>>(member.host(), &question).await;
        match refusal.unwrap_or_else(|error| Some(format!("{error:#}"))) {
            None => self.leave_empty(Stage::Joining { seed: member.clone() }).map(|()| None),
            Some(refusal) => {
                let remedy =
                    "Bring the other members back. If they are lost too, see \"Lost volumes\" in docs/rabbitmq.md.";
                Ok(Some(waiting(format!("this node is empty and cannot join yet: {refusal}"), remedy)))
            }
        }
    }

    /// Enters `stage` only if the node is still empty, since that may have changed while peers were being asked.
    fn leave_empty(&self, stage: Stage) -> anyhow::Result<()> {
        if self.volume.stage() == Stage::Empty { self.volume.enter(stage) } else { Ok(()) }
    }
}
