//! Plans the `CLUSTER` commands that one node must run to take its place in the cluster.
//!
//! Each node changes only itself, and all nodes reach the same conclusions from the same poll, so none coordinates.
//! The same steps form a new cluster, reconnect one whose pods all have new addresses, and replace a lost shard.

use std::net::SocketAddr;

use super::{
    poll::Poll,
    view::{Node, SLOTS, View},
};

#[derive(Debug, PartialEq)]
pub enum Step {
    /// `CLUSTER MEET` with a node's address and bus port. It also corrects the address of a known node.
    Meet(SocketAddr, u16),
    /// `CLUSTER REPLICATE` with the ID of the shard's primary.
    Replicate(String),
    /// `CLUSTER FAILOVER`, to replace a primary that is gone.
    Promote,
    /// `CLUSTER ADDSLOTS`, for hash slots that no node serves.
    Claim(Vec<u16>),
    /// `CLUSTER FORGET` with the ID of a node that is gone.
    Forget(String),
}

/// The steps for the node whose `CLUSTER NODES` is `view`.
pub fn plan(view: &View, poll: &Poll) -> Vec<Step> {
    let mut steps = meet_steps(view, poll);
    // Only a node that knows all the others can choose a config epoch that is higher than all of theirs.
    let knows_all_nodes = steps.is_empty();
    steps.extend(role_change(view, poll, knows_all_nodes));
    let is_primary =
        poll.shard_primary(view.myself.shard()).is_some_and(|shard_primary| shard_primary.node().id == view.myself.id);
    if knows_all_nodes && is_primary {
        let slots = unserved_share(view.myself.shard(), poll);
        if !slots.is_empty() {
            steps.push(Step::Claim(slots));
        }
    }
    steps.extend(view.others.iter().filter(|node| can_forget(node, poll)).map(|node| Step::Forget(node.id.clone())));
    steps
}

fn meet_steps(view: &View, poll: &Poll) -> Vec<Step> {
    let known = |node: &Node| {
        view.node(&node.id).is_some_and(|seen| (seen.address, seen.bus_port) == (node.address, node.bus_port))
    };
    poll.nodes().filter(|node| !known(node)).filter_map(|node| Some(Step::Meet(node.address?, node.bus_port))).collect()
}

fn role_change(view: &View, poll: &Poll, knows_all_nodes: bool) -> Option<Step> {
    let me = &view.myself;
    if me.serves_slots() || me.has_open_slots() {
        return None;
    }
    let shard_primary = poll.shard_primary(me.shard()).map(|shard_primary| shard_primary.node());
    if let Some(id) = &me.replica_of {
        let primary = poll.by_id(id).map(|answer| answer.node());
        let gone = view.node(id).is_none_or(|node| poll.is_gone(node)) && primary.is_none();
        if gone && shard_primary.is_none() {
            let best = poll.best_replica(id).is_some_and(|best| best.node().id == me.id);
            return (knows_all_nodes && best && poll.all_pods_answered(me.shard())).then_some(Step::Promote);
        }
        // Redis itself reassigns the replicas of a failed primary, but not those of a primary without slots.
        let misplaced = primary.is_some_and(|primary| primary.replica_of.is_some() || primary.shard() != me.shard());
        if !gone && !misplaced {
            return primary
                .filter(|primary| dials_stale_address(view, poll, primary))
                .map(|_| Step::Replicate(id.clone()));
        }
    }
    let shard_primary = shard_primary.filter(|shard_primary| shard_primary.id != me.id)?;
    view.node(&shard_primary.id)
        .is_some_and(|seen| seen.replica_of.is_none())
        .then(|| Step::Replicate(shard_primary.id.clone()))
}

/// A replica that learns its primary's new address by gossip records it, but keeps connecting to the old one.
fn dials_stale_address(view: &View, poll: &Poll, primary: &Node) -> bool {
    let heard = view.node(&primary.id).is_some_and(|seen| seen.address == primary.address);
    let called = poll.by_id(&view.myself.id).filter(|own| !own.info.linked).and_then(|own| own.info.replica_of);
    heard && called.is_some_and(|called| Some(called) != primary.address)
}

/// The hash slots that this shard should claim, of those that no node serves or can take over in a failover.
/// It gets the slots that it had before, and an even share of those with no known former owner.
fn unserved_share(shard: &str, poll: &Poll) -> Vec<u16> {
    let failover_due = poll.nodes().any(|node| node.replica_of.as_ref().is_some_and(|id| poll.by_id(id).is_none()));
    if !poll.unresponsive.is_empty() || failover_due {
        return Vec::new();
    }
    let shards: Vec<_> = poll.shards().into_iter().collect();
    let even = |slot: usize| shards.get(slot * shards.len() / usize::from(SLOTS)).copied();
    let mut owners: Vec<_> = (0..usize::from(SLOTS)).map(even).collect();
    let (gone, live): (Vec<&Node>, Vec<&Node>) =
        poll.answers.iter().flat_map(|answer| answer.view.nodes()).partition(|node| poll.is_gone(node));
    let former = gone.into_iter().filter(|node| shards.contains(&node.shard())).map(|node| (node, Some(node.shard())));
    for (node, owner) in former.chain(live.into_iter().map(|node| (node, None))) {
        for range in &node.slots {
            owners.get_mut(usize::from(*range.start())..=usize::from(*range.end())).unwrap_or_default().fill(owner);
        }
    }
    (0..SLOTS).zip(owners).filter(|(_, owner)| *owner == Some(shard)).map(|(slot, _)| slot).collect()
}

/// A node that is gone is not forgotten while a replica may take over from it, or while its entry is the only record
/// of which shard owned its slots.
fn can_forget(node: &Node, poll: &Poll) -> bool {
    poll.is_gone(node)
        && poll.all_pods_answered(node.shard())
        && !poll.nodes().any(|live| live.is_replica_of(&node.id))
        && node.slot_numbers().all(|slot| poll.nodes().any(|live| live.owns(slot)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::cluster::fixture::{host, poll, primary, replica};

    fn steps(poll: &Poll, id: &str) -> Vec<Step> {
        plan(&poll.by_id(id).unwrap().view, poll)
    }

    fn empty(id: &str, pod: &str) -> Node {
        Node { slots: Vec::new(), ..primary(id, pod, 0..=0) }
    }

    #[test]
    fn a_new_cluster_gets_the_same_slots_whoever_claims_first() {
        let nodes = [empty("a0", "a-0"), empty("a1", "a-1"), empty("b0", "b-0"), empty("c0", "c-0")];
        let fresh = poll(&nodes, &[]);
        assert_eq!(steps(&fresh, "a0"), [Step::Claim((0..=5461).collect())]);
        assert_eq!(steps(&fresh, "a1"), [Step::Replicate("a0".into())]);
        let partly = poll(&[primary("a0", "a-0", 0..=5461), empty("b0", "b-0"), empty("c0", "c-0")], &[]);
        for poll in [fresh, partly] {
            assert_eq!(steps(&poll, "b0"), [Step::Claim((5462..=10922).collect())]);
            assert_eq!(steps(&poll, "c0"), [Step::Claim((10923..=16383).collect())]);
        }
    }

    #[test]
    fn nothing_is_claimed_while_a_pod_does_not_answer() {
        let mut poll = poll(&[empty("a0", "a-0"), empty("b0", "b-0")], &[]);
        poll.unresponsive.push(host("c-0"));
        assert_eq!(steps(&poll, "a0"), []);
    }

    #[test]
    fn the_replica_takes_over_from_a_primary_that_returns_empty() {
        let nodes = [empty("new", "a-0"), replica("a1", "a-1", "old"), primary("b0", "b-0", 100..=16383)];
        let poll = poll(&nodes, &[primary("old", "a-0", 0..=99)]);
        assert_eq!(steps(&poll, "a1"), [Step::Promote]);
        assert_eq!(steps(&poll, "new"), []);
        assert_eq!(steps(&poll, "b0"), []);
    }

    #[test]
    fn a_replica_with_old_keys_takes_over_before_one_that_has_none() {
        let nodes = [replica("a1", "a-1", "old"), replica("a2", "a-2", "old"), empty("new", "a-0")];
        let mut poll = poll(&nodes, &[primary("old", "a-0", 0..=16383)]);
        poll.answers[1].info.keys = 5;
        assert_eq!((steps(&poll, "a1"), steps(&poll, "a2")), (vec![], vec![Step::Promote]));
    }

    #[test]
    fn a_shard_that_lost_every_pod_gets_its_own_slots_back() {
        let lost = [primary("old", "b-1", 0..=99)];
        let nodes = [primary("a0", "a-0", 100..=16383), empty("b0", "b-0"), empty("b1", "b-1")];
        let before = poll(&nodes, &lost);
        assert_eq!(steps(&before, "b0"), [Step::Claim((0..=99).collect())]);
        assert_eq!(steps(&before, "a0"), []);
        let after = poll(&[nodes[0].clone(), primary("b0", "b-0", 0..=99), nodes[2].clone()], &lost);
        assert_eq!(steps(&after, "a0"), [Step::Forget("old".into())]);
    }

    #[test]
    fn a_primary_that_is_being_scaled_in_is_left_alone() {
        let nodes = [replica("a0", "a-0", "a1"), primary("b0", "b-0", 100..=16383)];
        let poll = poll(&nodes, &[primary("a1", "a-1", 0..=99)]);
        assert_eq!((steps(&poll, "a0"), steps(&poll, "b0")), (vec![], vec![]));
    }

    #[test]
    fn a_node_on_a_new_address_is_met_again() {
        let mut poll = poll(&[primary("a0", "a-0", 0..=99), primary("b0", "b-0", 100..=16383)], &[]);
        let moved = "10.9.9.9:6379".parse().unwrap();
        poll.answers[1].view.myself.address = Some(moved);
        assert_eq!(steps(&poll, "a0"), [Step::Meet(moved, 16379)]);
    }

    #[test]
    fn a_replica_that_dials_a_stale_address_is_pointed_at_its_primary_again() {
        let mut poll = poll(&[primary("a0", "a-0", 0..=16383), replica("a1", "a-1", "a0")], &[]);
        poll.answers[1].info.replica_of = poll.answers[0].node().address;
        assert_eq!(steps(&poll, "a1"), [], "a synchronisation would start over");
        poll.answers[1].info.replica_of = "10.9.9.9:6379".parse().ok();
        assert_eq!(steps(&poll, "a1"), [Step::Replicate("a0".into())]);
    }
}
