//! What the drivers of one cluster ask each other.

use std::time::Duration;

use anyhow::Context as _;
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use super::{RabbitMq, plugins::Choices, quorum::NodeName, volume::Stage};

/// Shorter than the time for which a peer waits for the answer.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);

/// Agents of different releases exchange these questions and their answers, so the JSON must not change.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Question {
    /// Answered with a [`NodeStatus`].
    #[serde(rename = "standing")]
    NodeStatus,
    /// An empty node wants to join. Answered with why it must wait, or null.
    Admit { node: NodeName },
    /// The asked node is about to be forgotten, and must never start on its data again.
    Retire { node: NodeName },
    /// Whether the other nodes have all of a node's data. Answered with what they lack, or null.
    Dispensable { node: NodeName },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    pub node: NodeName,
    pub empty: bool,
    /// Set while the node runs as a cluster member.
    pub cluster: Option<Membership>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Membership {
    pub id: String,
    pub members: Vec<NodeName>,
    #[serde(default)]
    pub plugins: Choices,
}

/// The answers of the polled peers, and the peers that gave none.
#[derive(Default)]
pub struct Poll {
    pub answers: Vec<NodeStatus>,
    pub unresponsive: Vec<NodeName>,
}

impl Poll {
    pub fn running(&self) -> impl Iterator<Item = (&NodeName, &Membership)> {
        self.answers.iter().filter_map(|answer| Some((&answer.node, answer.cluster.as_ref()?)))
    }

    pub fn all_empty(&self) -> bool {
        self.unresponsive.is_empty() && self.answers.iter().all(|answer| answer.empty)
    }

    /// Whether the cluster `cluster_id` runs and no longer lists the node. Answers from another cluster are ignored.
    pub fn has_forgotten(&self, node: &NodeName, cluster_id: &str) -> bool {
        let own: Vec<_> = self.running().filter(|(_, cluster)| cluster.id == cluster_id).collect();
        !cluster_id.is_empty() && !own.is_empty() && own.iter().all(|(_, cluster)| !cluster.members.contains(node))
    }
}

impl RabbitMq {
    pub(super) async fn poll(&self, nodes: &[NodeName]) -> Poll {
        let ask = async |node: &NodeName| {
            let answer = self.context.ask_peer::<NodeStatus>(node.host(), &Question::NodeStatus).await;
            // A stale address may lead to another pod.
            answer.ok().filter(|answer| answer.node == *node).ok_or_else(|| node.clone())
        };
        let mut poll = Poll::default();
        let asked: Vec<_> = nodes.iter().filter(|node| **node != self.node).map(ask).collect();
        for result in join_all(asked).await {
            match result {
                Ok(answer) => poll.answers.push(answer),
                Err(node) => poll.unresponsive.push(node),
            }
        }
        poll
    }

    pub(super) async fn reply(&self, question: Question) -> anyhow::Result<Value> {
        Ok(match question {
            Question::NodeStatus => {
                let cluster = self.membership().await.ok();
                to_value(NodeStatus { node: self.node.clone(), empty: self.volume.stage() == Stage::Empty, cluster })?
            }
            Question::Admit { node } => to_value(self.admit(node).await?)?,
            Question::Dispensable { node } => to_value(self.why_needed(&node).await?)?,
            Question::Retire { node } => {
                anyhow::ensure!(node == self.node && self.is_desired() == Some(false), "this pod is not leaving");
                to_value(self.volume.enter(Stage::Left)?)?
            }
        })
    }

    /// This node's cluster, if it is a running member. Never cached, because peers act on the answer.
    pub(super) async fn membership(&self) -> anyhow::Result<Membership> {
        let status = tokio::time::timeout(STATUS_TIMEOUT, self.bridge.status()).await.context("RabbitMQ is busy")??;
        let record = self.volume.record();
        let is_member = record.stage.is_member() && !record.is_reset(&status.cluster_id, &status.members);
        anyhow::ensure!(status.running && is_member, "this node is not a running member");
        Ok(Membership { id: status.cluster_id, members: status.members, plugins: self.plugins.shared() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(pod: char) -> NodeName {
        NodeName(format!("rabbit@{pod}"))
    }

    /// Each peer is given as its cluster's id and members.
    fn poll(peers: &[(&str, &str)]) -> Poll {
        let status = |&(id, members): &(&str, &str)| NodeStatus {
            node: node('b'),
            empty: false,
            cluster: Some(Membership {
                id: id.into(),
                members: members.chars().map(node).collect(),
                plugins: Choices::new(),
            }),
        };
        Poll { answers: peers.iter().map(status).collect(), unresponsive: vec![node('z')] }
    }

    #[test]
    fn a_node_is_forgotten_only_if_all_who_run_its_own_cluster_say_so() {
        let forgotten = |peers: &[_]| poll(peers).has_forgotten(&node('a'), "ours");
        assert!(forgotten(&[("ours", "bc")]));
        assert!(!forgotten(&[]));
        assert!(!forgotten(&[("other", "b")]));
        assert!(!forgotten(&[("ours", "bc"), ("ours", "abc")]));
        assert!(!poll(&[("", "b")]).has_forgotten(&node('a'), ""));
    }
}
