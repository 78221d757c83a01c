//! One node's view of the cluster, from `CLUSTER NODES` or from `nodes.conf`, which has the same lines.

use std::{net::SocketAddr, ops::RangeInclusive};

use anyhow::Context as _;

use crate::driver::{address::component_of, info};

pub const SLOTS: u16 = 16384;

/// One line of `CLUSTER NODES`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub id: String,
    pub address: Option<SocketAddr>,
    pub bus_port: u16,
    /// The FQDN of the node's pod. Empty if the node is known only from gossip.
    pub host: String,
    /// The node ID of the primary, if this node is a replica.
    pub replica_of: Option<String>,
    pub failing: bool,
    pub epoch: u64,
    pub slots: Vec<RangeInclusive<u16>>,
    /// The slots that are migrating away, each with its target's node ID. A node reports only its own.
    pub migrating: Vec<(u16, String)>,
    pub importing: Vec<u16>,
}

impl Node {
    pub fn slot_numbers(&self) -> impl DoubleEndedIterator<Item = u16> {
        self.slots.iter().cloned().flatten()
    }

    pub fn slot_count(&self) -> usize {
        self.slots.iter().map(ExactSizeIterator::len).sum()
    }

    pub fn owns(&self, slot: u16) -> bool {
        self.slots.iter().any(|range| range.contains(&slot))
    }

    pub fn serves_slots(&self) -> bool {
        self.replica_of.is_none() && !self.slots.is_empty()
    }

    pub fn has_open_slots(&self) -> bool {
        !self.migrating.is_empty() || !self.importing.is_empty()
    }

    pub fn is_replica_of(&self, id: &str) -> bool {
        self.replica_of.as_deref() == Some(id)
    }

    /// The full name of the node's Component.
    pub fn shard(&self) -> &str {
        component_of(&self.host).unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub myself: Node,
    pub others: Vec<Node>,
}

impl View {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let mut myself = None;
        let mut others = Vec::new();
        for line in text.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("vars ")) {
            let (node, flags) = parse_line(line).with_context(|| format!("cannot understand the node {line:?}"))?;
            if flags.contains(&"myself") {
                myself = Some(node);
            } else if !flags.contains(&"handshake") {
                others.push(node);
            }
        }
        Ok(Self { myself: myself.context("the list of nodes lacks the node itself")?, others })
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        std::iter::once(&self.myself).chain(&self.others)
    }

    pub fn node(&self, id: &str) -> Option<&Node> {
        self.nodes().find(|node| node.id == id)
    }

    /// The other nodes of this node's shard.
    pub fn siblings(&self) -> impl Iterator<Item = &Node> {
        self.others.iter().filter(|node| node.shard() == self.myself.shard())
    }

    pub fn serves_all_slots(&self) -> bool {
        self.nodes().filter(|node| !node.failing).map(Node::slot_count).sum::<usize>() == usize::from(SLOTS)
    }
}

fn parse_line(line: &str) -> Option<(Node, Vec<&str>)> {
    let words: Vec<_> = line.split_whitespace().collect();
    let [id, endpoint, flags, replica_of, _ping, _pong, epoch, _link, slots @ ..] = words.as_slice() else {
        return None;
    };
    let flags: Vec<_> = flags.split(',').collect();
    let mut endpoint = endpoint.split(',');
    let (address, bus_port) = endpoint.next()?.split_once('@')?;
    let (ip, port) = address.rsplit_once(':')?;
    let mut node = Node {
        id: (*id).to_owned(),
        address: info::address(ip, port),
        bus_port: bus_port.parse().ok()?,
        host: endpoint.next().unwrap_or_default().to_owned(),
        replica_of: flags.contains(&"slave").then(|| (*replica_of).to_owned()),
        failing: flags.iter().any(|flag| matches!(*flag, "fail" | "fail?" | "noaddr")),
        epoch: epoch.parse().ok()?,
        ..Node::default()
    };
    for word in slots {
        let word = word.trim_matches(['[', ']']);
        if let Some((slot, receiver)) = word.split_once("->-") {
            node.migrating.push((slot.parse().ok()?, receiver.to_owned()));
        } else if let Some((slot, _)) = word.split_once("-<-") {
            node.importing.push(slot.parse().ok()?);
        } else {
            let (first, last) = word.split_once('-').unwrap_or((word, word));
            node.slots.push(first.parse().ok()?..=last.parse().ok()?);
        }
    }
    Some((node, flags))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_replies_and_files_alike() {
        let view = View::parse(
            "b fd00::2:6379@16379,p-1.c-s-x-headless.ns,tls-port=0,shard-id=9 slave,fail? a 0 0 3 connected\n\
             a 10.0.0.1:30001@30002,p-0.c-s-x-headless.ns myself,master - 0 0 3 connected 0-9 12 [12->-c] [20-<-c]\n\
             c :0@0 master,noaddr - 0 0 1 disconnected 20\n\
             d 10.0.0.4:6379@16379 handshake - 0 0 0 connected\n\
             vars currentEpoch 3 lastVoteEpoch 0\n",
        )
        .unwrap();
        let me = &view.myself;
        assert_eq!((me.shard(), me.slot_count(), me.bus_port), ("c-s-x", 11, 30002));
        assert_eq!((&me.migrating, &me.importing), (&vec![(12, "c".to_owned())], &vec![20]));
        let [replica, lost] = view.others.as_slice() else { panic!("{:?}", view.others) };
        assert!(replica.is_replica_of("a") && replica.failing && replica.address.is_some_and(|at| at.is_ipv6()));
        assert!(lost.failing && lost.address.is_none());
    }

    #[test]
    fn a_cut_line_is_an_error() {
        assert!(View::parse("a 10.0.0.1:6379@16379 myself,master").is_err());
        assert!(View::parse("").is_err());
    }
}
