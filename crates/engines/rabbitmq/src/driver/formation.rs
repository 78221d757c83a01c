//! How a node comes to be in the one cluster.
//!
//! Only `postProvision` lets a node found a cluster, and only once every peer has said that it is empty. Any other
//! empty node waits until a running member admits it.

use std::net::IpAddr;

use ashlar_protocol::{Outcome, Waiting};

use super::{
    RETRY_INTERVAL, RabbitMq,
    peers::Question,
    quorum::{NodeName, pods},
    volume::Stage,
    waiting,
};

impl RabbitMq {
    /// The `postProvision` action.
    pub(super) async fn found(&self) -> anyhow::Result<Outcome> {
        let Some(wanted) = self.wanted() else { return Ok(Outcome::NotYet("the members are not known yet".into())) };
        if self.volume.stage() == Stage::Empty {
            let survey = self.survey(&wanted).await;
            if survey.answers.iter().any(|answer| !answer.empty) {
                return Ok(Outcome::Succeeded("a cluster exists already".into()));
            }
            if !survey.silent.is_empty() {
                let silent = pods(&survey.silent);
                return Ok(Outcome::NotYet(format!(
                    "no cluster is founded until {silent} can confirm that none exists"
                )));
            }
            // Two pods that are asked at once would each find the other empty.
            anyhow::ensure!(wanted.first() == Some(&self.node), "only the first pod may found the cluster");
            self.leave_empty(Stage::Founding)?;
        }
        Ok(match self.volume.stage() {
            Stage::Empty | Stage::Founding => Outcome::NotYet("the first node is starting".into()),
            _ => Outcome::Succeeded(String::new()),
        })
    }

    /// Returns once the broker may start.
    pub(super) async fn await_clearance(&self) -> anyhow::Result<()> {
        while let Some(obstacle) = self.obstacle().await? {
            self.context.set_waiting(Some(obstacle));
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        Ok(())
    }

    async fn obstacle(&self) -> anyhow::Result<Option<Waiting>> {
        // Erlang cannot start without its own name, and peers that get a stale address would boot apart from it.
        if !self.name_leads_here().await {
            let message = format!("{} does not resolve to this pod yet", self.node.host());
            return Ok(Some(waiting(message, "If this lasts, check the headless Service and the cluster's DNS.")));
        }
        let record = self.volume.record();
        let is_forgotten = || async { self.survey(&record.mates).await.has_forgotten(&self.node, &record.cluster_id) };
        if record.stage == Stage::Left || is_forgotten().await {
            self.volume.set_aside()?;
        }
        if self.volume.stage() == Stage::Empty { self.seek_cluster().await } else { Ok(None) }
    }

    async fn name_leads_here(&self) -> bool {
        let own = self.context.pod().ip.parse::<IpAddr>();
        let found = tokio::net::lookup_host((self.node.host(), 0)).await;
        found.is_ok_and(|mut addresses| addresses.any(|address| own == Ok(address.ip())))
    }

    async fn seek_cluster(&self) -> anyhow::Result<Option<Waiting>> {
        let (Some(configuration), Some(wanted)) = (self.context.configuration(), self.wanted()) else {
            let remedy = "Check that the operator runs and can reach this pod's port 3501.";
            return Ok(Some(waiting("this node is empty, and has not heard from the operator", remedy)));
        };
        if !wanted.contains(&self.node) {
            return Ok(Some(waiting("this pod is being removed", "")));
        }
        let survey = self.survey(&wanted).await;
        if let Some((member, cluster)) = survey.running().next() {
            self.plugins.follow(cluster.plugins.clone())?;
            return self.ask_to_join(member).await;
        }
        if !(configuration.provisioned && survey.all_empty()) {
            let remedy = "An empty node only ever joins. If this lasts, see why the other pods are not ready.";
            return Ok(Some(waiting("this node is empty, and waits for a running member to join", remedy)));
        }
        if configuration.durable {
            let remedy = "Restore the volumes, or delete the Cluster and create it again.";
            return Ok(Some(waiting("this cluster has run before, but every volume is empty", remedy)));
        }
        // Without volumes, all that a restart of every pod can do is to begin again.
        if wanted.first() != Some(&self.node) {
            return Ok(Some(waiting("this node is empty, and waits for the first to found the cluster again", "")));
        }
        self.leave_empty(Stage::Founding).map(|()| None)
    }

    async fn ask_to_join(&self, member: &NodeName) -> anyhow::Result<Option<Waiting>> {
        let question = Question::Admit { node: self.node.clone() };
        let objection = self.context.ask_peer::<Option<String>>(member.host(), &question).await;
        match objection.unwrap_or_else(|error| Some(format!("{error:#}"))) {
            None => self.leave_empty(Stage::Joining { through: member.clone() }).map(|()| None),
            Some(objection) => {
                let remedy =
                    "Bring the other members back. If they are lost too, see \"Lost volumes\" in docs/rabbitmq.md.";
                Ok(Some(waiting(format!("this node is empty and cannot join yet: {objection}"), remedy)))
            }
        }
    }

    /// The stage may have changed while peers were being asked.
    fn leave_empty(&self, stage: Stage) -> anyhow::Result<()> {
        if self.volume.stage() == Stage::Empty { self.volume.enter(stage) } else { Ok(()) }
    }
}
