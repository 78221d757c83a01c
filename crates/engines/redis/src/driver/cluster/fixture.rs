//! Clusters for tests. A pod is written as `SHARD-ORDINAL`.

use std::ops::RangeInclusive;

use super::{
    poll::{Answer, Poll},
    view::{Node, View},
};

pub fn host(pod: &str) -> String {
    format!("{pod}.{}-headless.ns", pod.split('-').next().unwrap())
}

pub fn primary(id: &str, pod: &str, slots: RangeInclusive<u16>) -> Node {
    let address = "10.0.0.1:6379".parse().ok();
    Node { id: id.into(), host: host(pod), address, bus_port: 16379, slots: vec![slots], ..Node::default() }
}

pub fn replica(id: &str, pod: &str, of: &str) -> Node {
    Node { replica_of: Some(of.into()), slots: Vec::new(), ..primary(id, pod, 0..=0) }
}

/// A poll in which each `live` node answers, and knows the other live nodes and the `remembered` ones.
pub fn poll(live: &[Node], remembered: &[Node]) -> Poll {
    let answer = |node: &Node| {
        let others = live.iter().chain(remembered).filter(|other| other.id != node.id).cloned().collect();
        Answer { direct: node.address.unwrap(), view: View { myself: node.clone(), others }, info: Default::default() }
    };
    Poll { answers: live.iter().map(answer).collect(), unresponsive: Vec::new() }
}
