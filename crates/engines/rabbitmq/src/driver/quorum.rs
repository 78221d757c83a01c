//! The majority rules: when a node may stop, and when a queue gains or loses a replica.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The smallest group that keeps its majority with one member down. It is also RabbitMQ's default number of replicas.
pub const FAULT_TOLERANT_SIZE: usize = 3;

/// `rabbit@POD.SERVICE.NAMESPACE`
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeName(pub String);

impl NodeName {
    pub fn host(&self) -> &str {
        self.0.split_once('@').map_or(&self.0, |(_, host)| host)
    }

    pub fn pod(&self) -> &str {
        self.host().split_once('.').map_or(self.host(), |(pod, _)| pod)
    }

    /// The node in another pod of the same Component.
    pub fn in_pod(&self, pod: &str) -> Self {
        Self(self.0.replacen(&format!("@{}", self.pod()), &format!("@{pod}"), 1))
    }
}

pub fn pods<'a>(nodes: impl IntoIterator<Item = &'a NodeName>) -> String {
    let mut pods: Vec<_> = nodes.into_iter().map(NodeName::pod).collect();
    pods.sort_unstable();
    pods.join(", ")
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Queue {
    pub vhost: String,
    pub name: String,
}

impl fmt::Display for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "queue {:?} in virtual host {:?}", self.name, self.vhost)
    }
}

/// What a [`Group`] replicates.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Queue(Queue),
    StreamCoordinator,
    Cluster,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Queue(queue) => queue.fmt(f),
            Self::StreamCoordinator => f.write_str("the stream coordinator"),
            Self::Cluster => f.write_str("the cluster"),
        }
    }
}

/// A quorum queue, a stream, the stream coordinator or the cluster: each works only with a majority of its members.
#[derive(Debug, Deserialize)]
pub struct Group {
    pub subject: Subject,
    pub members: Vec<NodeName>,
    /// The members that are up, vote and have caught up.
    #[serde(default)]
    pub healthy: Vec<NodeName>,
    /// The members that are up and have caught up, whether or not they vote.
    #[serde(default)]
    pub current: Vec<NodeName>,
    /// The number of replicas that the queue was declared with, if any.
    pub size: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    Add(&'a NodeName),
    Remove,
    Wait,
}

impl Group {
    fn healthy_without(&self, node: &NodeName) -> usize {
        self.healthy.iter().filter(|member| *member != node).count()
    }

    /// The other members that are down or behind.
    pub fn awaited(&self, node: &NodeName) -> String {
        pods(self.members.iter().filter(|member| *member != node && !self.healthy.contains(member)))
    }

    pub fn has_majority_without(&self, node: &NodeName) -> bool {
        self.healthy_without(node) > self.members.len() / 2
    }

    /// Whether stopping the node now would cost a majority that waiting could save.
    pub fn must_wait_to_stop(&self, node: &NodeName) -> bool {
        self.members.len() >= FAULT_TOLERANT_SIZE && !self.has_majority_without(node)
    }

    /// Whether the node is behind, and has a healthy member to catch up from.
    pub fn is_ahead_of(&self, node: &NodeName) -> bool {
        !self.current.contains(node) && !self.healthy.is_empty()
    }

    pub fn wants_replica_on(&self, node: &NodeName) -> bool {
        !self.members.contains(node) && self.size.is_none_or(|size| self.members.len() < size)
    }

    /// The next step in removing a member. A replacement is added first, so that a queue keeps its size if it can.
    pub fn step_to_remove<'a>(&self, node: &NodeName, successors: &'a [NodeName]) -> Step<'a> {
        if self.healthy.len() <= self.members.len() / 2 {
            return Step::Wait;
        }
        let remaining = self.members.len().saturating_sub(1);
        let is_short =
            matches!(self.subject, Subject::Queue(_)) && remaining < self.size.unwrap_or(FAULT_TOLERANT_SIZE);
        match successors.iter().find(|successor| is_short && !self.members.contains(successor)) {
            Some(successor) => Step::Add(successor),
            None if self.healthy_without(node) > remaining / 2 => Step::Remove,
            None => Step::Wait,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(pod: char) -> NodeName {
        NodeName(format!("rabbit@{pod}.service.namespace"))
    }

    fn nodes(pods: &str) -> Vec<NodeName> {
        pods.chars().map(node).collect()
    }

    fn queue(members: &str, healthy: &str, size: Option<usize>) -> Group {
        let subject = Subject::Queue(Queue { vhost: "/".into(), name: "orders".into() });
        Group { subject, members: nodes(members), healthy: nodes(healthy), current: nodes(healthy), size }
    }

    #[test]
    fn a_stop_waits_exactly_when_waiting_could_save_the_majority() {
        let cases = [
            ("a", "a", false),
            ("ab", "ab", false),
            ("ab", "a", false),
            ("abc", "abc", false),
            ("abc", "bc", false),
            ("abc", "ab", true),
            ("abc", "a", true),
            ("abcd", "abcd", false),
            ("abcd", "abc", true),
            ("abcde", "abcd", false),
            ("abcde", "abc", true),
        ];
        for (members, healthy, waits) in cases {
            assert_eq!(queue(members, healthy, None).must_wait_to_stop(&node('a')), waits, "{healthy} of {members}");
        }
    }

    #[test]
    fn a_replica_is_dispensable_only_beside_a_majority_of_the_whole_queue() {
        let cases =
            [("a", "", false), ("ab", "b", false), ("abc", "ab", false), ("abc", "bc", true), ("abcd", "bc", false)];
        for (members, healthy, is_dispensable) in cases {
            let group = queue(members, healthy, None);
            assert_eq!(group.has_majority_without(&node('a')), is_dispensable, "{healthy} of {members}");
        }
    }

    #[test]
    fn a_new_node_joins_every_queue_below_its_declared_size() {
        assert!(queue("abc", "", None).wants_replica_on(&node('d')));
        assert!(queue("ab", "", Some(3)).wants_replica_on(&node('d')));
        assert!(!queue("abc", "", Some(3)).wants_replica_on(&node('d')));
        assert!(!queue("abc", "", None).wants_replica_on(&node('c')));
    }

    #[test]
    fn a_replica_goes_only_after_its_successor_and_with_a_majority_left() {
        let staying = nodes("abcd");
        let a = node('a');
        let step = |members, healthy, size| queue(members, healthy, size).step_to_remove(&node('e'), &staying);
        assert_eq!(step("cde", "cde", None), Step::Add(&a));
        assert_eq!(step("acde", "cde", None), Step::Remove);
        assert_eq!(step("acde", "de", None), Step::Wait);
        assert_eq!(step("e", "e", Some(1)), Step::Add(&a));
        assert_eq!(step("ae", "e", Some(1)), Step::Wait);
        assert_eq!(step("ae", "ae", Some(1)), Step::Remove);
        assert_eq!(queue("abe", "ae", None).step_to_remove(&node('e'), &[]), Step::Wait);
        assert_eq!(queue("abe", "ab", None).step_to_remove(&node('e'), &[]), Step::Remove);
    }

    #[test]
    fn a_node_name_leads_to_its_pod_and_its_siblings() {
        let node = NodeName("rabbit@rabbit-1.rabbit-1-headless.rabbit-1".into());
        assert_eq!((node.pod(), node.host()), ("rabbit-1", "rabbit-1.rabbit-1-headless.rabbit-1"));
        assert_eq!(node.in_pod("rabbit-10").0, "rabbit@rabbit-10.rabbit-1-headless.rabbit-1");
    }
}
