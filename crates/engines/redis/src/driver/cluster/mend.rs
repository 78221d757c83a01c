//! What one node must do to take its place in the cluster.
//!
//! Each node changes only itself, and all reach the same conclusions from the same survey, so nobody coordinates.
//! A new cluster, one whose pods all moved and one that lost a shard are the same case: meet, follow, claim, forget.

use std::net::SocketAddr;

use super::{
    survey::Survey,
    view::{Node, SLOTS, View},
};

#[derive(Debug, PartialEq)]
pub enum Step {
    /// Introduces a node, or corrects its address. The number is its bus port.
    Meet(SocketAddr, u16),
    Follow(String),
    /// Replaces a primary that is gone.
    Promote,
    Claim(Vec<u16>),
    Forget(String),
}

pub fn plan(view: &View, survey: &Survey) -> Vec<Step> {
    let mut steps = introductions(view, survey);
    // Only a node that has heard from everyone knows an epoch that beats all others.
    let acquainted = steps.is_empty();
    steps.extend(change_of_part(view, survey, acquainted));
    let leads = survey.leader(view.myself.shard()).is_some_and(|leader| leader.node().id == view.myself.id);
    if acquainted && leads {
        let slots = unserved_share(view.myself.shard(), survey);
        steps.extend((!slots.is_empty()).then_some(Step::Claim(slots)));
    }
    steps.extend(
        view.others.iter().filter(|node| is_dispensable(node, survey)).map(|node| Step::Forget(node.id.clone())),
    );
    steps
}

fn introductions(view: &View, survey: &Survey) -> Vec<Step> {
    let known = |node: &Node| {
        view.node(&node.id).is_some_and(|seen| (seen.address, seen.bus_port) == (node.address, node.bus_port))
    };
    survey
        .nodes()
        .filter(|node| !known(node))
        .filter_map(|node| Some(Step::Meet(node.address?, node.bus_port)))
        .collect()
}

fn change_of_part(view: &View, survey: &Survey, acquainted: bool) -> Option<Step> {
    let me = &view.myself;
    if me.serves() || me.has_open_slots() {
        return None;
    }
    let leader = survey.leader(me.shard()).map(|leader| leader.node());
    if let Some(id) = &me.follows {
        let primary = survey.by_id(id).map(|answer| answer.node());
        let gone = view.node(id).is_none_or(|node| survey.is_gone(node)) && primary.is_none();
        if gone && leader.is_none() {
            let best = survey.best_replica(id).is_some_and(|best| best.node().id == me.id);
            return (acquainted && best && survey.is_whole(me.shard())).then_some(Step::Promote);
        }
        // Redis moves the replicas of a failed primary by itself, but not those of an empty one.
        let misplaced = primary.is_some_and(|primary| primary.follows.is_some() || primary.shard() != me.shard());
        if !gone && !misplaced {
            return primary
                .filter(|primary| calls_former_address(view, survey, primary))
                .map(|_| Step::Follow(id.clone()));
        }
    }
    let leader = leader.filter(|leader| leader.id != me.id)?;
    view.node(&leader.id).is_some_and(|seen| seen.follows.is_none()).then(|| Step::Follow(leader.id.clone()))
}

/// A replica that hears of its primary's new address from a third node notes it, but goes on calling the old one.
fn calls_former_address(view: &View, survey: &Survey, primary: &Node) -> bool {
    let heard = view.node(&primary.id).is_some_and(|seen| seen.address == primary.address);
    let called = survey.by_id(&view.myself.id).filter(|own| !own.info.linked).and_then(|own| own.info.follows);
    heard && called.is_some_and(|called| Some(called) != primary.address)
}

/// The slots that nobody serves or could take over, and that fall to this shard: those that it had, and an even
/// share of those that no shard is remembered to have had.
fn unserved_share(shard: &str, survey: &Survey) -> Vec<u16> {
    let failover_due = survey.nodes().any(|node| node.follows.as_ref().is_some_and(|id| survey.by_id(id).is_none()));
    if !survey.silent.is_empty() || failover_due {
        return Vec::new();
    }
    let shards: Vec<_> = survey.shards().into_iter().collect();
    let even = |slot: usize| shards.get(slot * shards.len() / usize::from(SLOTS)).copied();
    let mut heirs: Vec<_> = (0..usize::from(SLOTS)).map(even).collect();
    let (gone, living): (Vec<&Node>, Vec<&Node>) =
        survey.answers.iter().flat_map(|answer| answer.view.nodes()).partition(|node| survey.is_gone(node));
    let former = gone.into_iter().filter(|node| shards.contains(&node.shard())).map(|node| (node, Some(node.shard())));
    for (node, heir) in former.chain(living.into_iter().map(|node| (node, None))) {
        for range in &node.slots {
            heirs.get_mut(usize::from(*range.start())..=usize::from(*range.end())).unwrap_or_default().fill(heir);
        }
    }
    (0..SLOTS).zip(heirs).filter(|(_, heir)| *heir == Some(shard)).map(|(slot, _)| slot).collect()
}

/// A gone node is kept while a replica may take over from it, or its slots show which shard should have them.
fn is_dispensable(node: &Node, survey: &Survey) -> bool {
    survey.is_gone(node)
        && survey.is_whole(node.shard())
        && !survey.nodes().any(|living| living.is_replica_of(&node.id))
        && node.slot_numbers().all(|slot| survey.nodes().any(|living| living.owns(slot)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::cluster::fixture::{host, primary, replica, survey};

    fn steps(survey: &Survey, id: &str) -> Vec<Step> {
        plan(&survey.by_id(id).unwrap().view, survey)
    }

    fn empty(id: &str, pod: &str) -> Node {
        Node { slots: Vec::new(), ..primary(id, pod, 0..=0) }
    }

    #[test]
    fn a_new_cluster_gets_the_same_slots_whoever_claims_first() {
        let nodes = [empty("a0", "a-0"), empty("a1", "a-1"), empty("b0", "b-0"), empty("c0", "c-0")];
        let fresh = survey(&nodes, &[]);
        assert_eq!(steps(&fresh, "a0"), [Step::Claim((0..=5461).collect())]);
        assert_eq!(steps(&fresh, "a1"), [Step::Follow("a0".into())]);
        let partly = survey(&[primary("a0", "a-0", 0..=5461), empty("b0", "b-0"), empty("c0", "c-0")], &[]);
        for survey in [fresh, partly] {
            assert_eq!(steps(&survey, "b0"), [Step::Claim((5462..=10922).collect())]);
            assert_eq!(steps(&survey, "c0"), [Step::Claim((10923..=16383).collect())]);
        }
    }

    #[test]
    fn nothing_is_claimed_while_a_pod_is_silent() {
        let mut survey = survey(&[empty("a0", "a-0"), empty("b0", "b-0")], &[]);
        survey.silent.push(host("c-0"));
        assert_eq!(steps(&survey, "a0"), []);
    }

    #[test]
    fn the_replica_takes_over_from_a_primary_that_returns_empty() {
        let nodes = [empty("new", "a-0"), replica("a1", "a-1", "old"), primary("b0", "b-0", 100..=16383)];
        let survey = survey(&nodes, &[primary("old", "a-0", 0..=99)]);
        assert_eq!(steps(&survey, "a1"), [Step::Promote]);
        assert_eq!(steps(&survey, "new"), []);
        assert_eq!(steps(&survey, "b0"), []);
    }

    #[test]
    fn a_replica_with_old_keys_takes_over_before_one_that_has_none() {
        let nodes = [replica("a1", "a-1", "old"), replica("a2", "a-2", "old"), empty("new", "a-0")];
        let mut survey = survey(&nodes, &[primary("old", "a-0", 0..=16383)]);
        survey.answers[1].info.keys = 5;
        assert_eq!((steps(&survey, "a1"), steps(&survey, "a2")), (vec![], vec![Step::Promote]));
    }

    #[test]
    fn a_shard_that_lost_every_pod_gets_its_own_slots_back() {
        let lost = [primary("old", "b-1", 0..=99)];
        let nodes = [primary("a0", "a-0", 100..=16383), empty("b0", "b-0"), empty("b1", "b-1")];
        let before = survey(&nodes, &lost);
        assert_eq!(steps(&before, "b0"), [Step::Claim((0..=99).collect())]);
        assert_eq!(steps(&before, "a0"), []);
        let after = survey(&[nodes[0].clone(), primary("b0", "b-0", 0..=99), nodes[2].clone()], &lost);
        assert_eq!(steps(&after, "a0"), [Step::Forget("old".into())]);
    }

    #[test]
    fn a_primary_that_is_being_scaled_in_is_left_alone() {
        let nodes = [replica("a0", "a-0", "a1"), primary("b0", "b-0", 100..=16383)];
        let survey = survey(&nodes, &[primary("a1", "a-1", 0..=99)]);
        assert_eq!((steps(&survey, "a0"), steps(&survey, "b0")), (vec![], vec![]));
    }

    #[test]
    fn a_node_on_a_new_address_is_met_again() {
        let mut survey = survey(&[primary("a0", "a-0", 0..=99), primary("b0", "b-0", 100..=16383)], &[]);
        let moved = "10.9.9.9:6379".parse().unwrap();
        survey.answers[1].view.myself.address = Some(moved);
        assert_eq!(steps(&survey, "a0"), [Step::Meet(moved, 16379)]);
    }

    #[test]
    fn a_replica_that_calls_a_former_address_follows_its_primary_again() {
        let mut survey = survey(&[primary("a0", "a-0", 0..=16383), replica("a1", "a-1", "a0")], &[]);
        survey.answers[1].info.follows = survey.answers[0].node().address;
        assert_eq!(steps(&survey, "a1"), [], "a synchronisation would start over");
        survey.answers[1].info.follows = "10.9.9.9:6379".parse().ok();
        assert_eq!(steps(&survey, "a1"), [Step::Follow("a0".into())]);
    }
}
