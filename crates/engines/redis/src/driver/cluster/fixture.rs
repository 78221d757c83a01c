//! Clusters for tests. A pod is written as `SHARD-ORDINAL`.

use std::ops::RangeInclusive;

use super::{
    survey::{Answer, Survey},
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
    Node { follows: Some(of.into()), slots: Vec::new(), ..primary(id, pod, 0..=0) }
}

/// Each of `living` answers, and knows all the others and those `remembered`.
pub fn survey(living: &[Node], remembered: &[Node]) -> Survey {
    let answer = |node: &Node| {
        let others = living.iter().chain(remembered).filter(|other| other.id != node.id).cloned().collect();
        Answer { direct: node.address.unwrap(), view: View { myself: node.clone(), others }, info: Default::default() }
    };
    Survey { answers: living.iter().map(answer).collect(), silent: Vec::new() }
}
