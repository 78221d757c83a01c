//! Which hash slots move where when a shard is added or removed.
//!
//! The plan depends only on who owns which slot, and planning again midway gives the rest of the same plan. So
//! nothing needs to be stored, and a slot whose migration was interrupted is the next to move, to the same shard.

use super::view::{Node, SLOTS};

/// Slots to move between two primaries. `from` and `to` are indexes into the list of primaries.
#[derive(Debug, PartialEq)]
pub struct Transfer {
    pub from: usize,
    pub to: usize,
    pub slots: Vec<u16>,
}

/// Gives `primaries[new]` an even share of the slots, taken from the primaries that have more.
pub fn fill(primaries: &[&Node], new: usize) -> Vec<Transfer> {
    let holders = primaries.iter().enumerate().filter(|(index, node)| *index == new || node.serves_slots()).count();
    let share = usize::from(SLOTS) / holders.max(1);
    let mut lacking = share.saturating_sub(primaries.get(new).map_or(share, |node| node.slot_count()));
    let mut transfers = Vec::new();
    for (from, node) in primaries.iter().enumerate().filter(|(from, _)| *from != new) {
        let count = node.slot_count().saturating_sub(share).min(lacking);
        lacking -= count;
        transfers.push(Transfer { from, to: new, slots: node.slot_numbers().rev().take(count).collect() });
    }
    transfers.retain(|transfer| !transfer.slots.is_empty());
    transfers
}

/// Spreads the slots of `primaries[leaving]` over the others. An empty shard gets none: it may be about to be deleted.
pub fn drain(primaries: &[&Node], leaving: usize) -> Vec<Transfer> {
    let staying: Vec<_> =
        primaries.iter().enumerate().filter(|(to, node)| *to != leaving && node.serves_slots()).collect();
    let share = usize::from(SLOTS).div_ceil(staying.len().max(1));
    let mut slots = primaries.get(leaving).into_iter().flat_map(|node| node.slot_numbers());
    let mut transfers = Vec::new();
    for (to, node) in staying {
        let slots = slots.by_ref().take(share.saturating_sub(node.slot_count())).collect();
        transfers.push(Transfer { from: leaving, to, slots });
    }
    transfers.retain(|transfer| !transfer.slots.is_empty());
    transfers
}

/// The slots that are marked `MIGRATING` or `IMPORTING`. One mark is enough, since a failover loses that side's.
///
/// `shard_of` maps a node ID to its shard.
pub fn unfinished<'a>(primaries: &[&Node], shard_of: impl Fn(&str) -> Option<&'a str>) -> Vec<Transfer> {
    let mut moves = std::collections::BTreeMap::<(usize, usize), std::collections::BTreeSet<u16>>::new();
    for (index, node) in primaries.iter().enumerate() {
        for (slot, receiver) in &node.migrating {
            if let Some(to) = primaries.iter().position(|other| Some(other.shard()) == shard_of(receiver)) {
                moves.entry((index, to)).or_default().insert(*slot);
            }
        }
        for &slot in &node.importing {
            if let Some(from) = primaries.iter().position(|other| other.owns(slot)) {
                moves.entry((from, index)).or_default().insert(slot);
            }
        }
    }
    let moves = moves.into_iter().filter(|((from, to), _)| from != to);
    moves.map(|((from, to), slots)| Transfer { from, to, slots: slots.into_iter().collect() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::cluster::fixture::primary;

    type Planner = fn(&[&Node], usize) -> Vec<Transfer>;

    fn moves(nodes: &[Node], planner: Planner, subject: usize) -> Vec<(usize, usize, u16)> {
        let transfers = planner(&nodes.iter().collect::<Vec<_>>(), subject);
        transfers
            .iter()
            .flat_map(|transfer| transfer.slots.iter().map(|slot| (transfer.from, transfer.to, *slot)))
            .collect()
    }

    /// Carries out a plan in pieces, and checks that each new plan is the rest of the first.
    fn carry_out(nodes: &mut [Node], planner: Planner, subject: usize) {
        let plan = moves(nodes, planner, subject);
        for (piece, done) in plan.chunks(700).zip((0..).step_by(700)) {
            assert_eq!(moves(nodes, planner, subject), plan[done..]);
            let mut owners = vec![0; usize::from(SLOTS)];
            for (index, node) in nodes.iter().enumerate() {
                for slot in node.slot_numbers() {
                    owners[usize::from(slot)] = index;
                }
            }
            for &(_, to, slot) in piece {
                owners[usize::from(slot)] = to;
            }
            for (index, node) in nodes.iter_mut().enumerate() {
                node.slots =
                    (0..SLOTS).filter(|slot| owners[usize::from(*slot)] == index).map(|slot| slot..=slot).collect();
            }
        }
        assert_eq!(moves(nodes, planner, subject), []);
    }

    #[test]
    fn growing_and_shrinking_resume_anywhere_and_end_even() {
        let mut nodes = vec![primary("a", "a-0", 0..=5461), primary("b", "b-0", 5462..=10922)];
        nodes.push(primary("c", "c-0", 10923..=16383));
        nodes.resize(5, Node::default());
        let counts = |nodes: &[Node]| nodes.iter().map(Node::slot_count).collect::<Vec<_>>();
        carry_out(&mut nodes, fill, 3);
        assert_eq!(counts(&nodes), [4096, 4096, 4096, 4096, 0]);
        carry_out(&mut nodes, fill, 4);
        assert_eq!(counts(&nodes), [3276, 3276, 3276, 3280, 3276]);
        carry_out(&mut nodes, drain, 0);
        carry_out(&mut nodes, drain, 2);
        assert_eq!(counts(&nodes), [0, 5462, 0, 5462, 5460]);
    }

    #[test]
    fn migrating_or_importing_on_one_side_is_enough_to_finish_a_move() {
        let source = Node { migrating: vec![(7, "failed".into())], ..primary("a", "a-0", 0..=99) };
        let target = Node { importing: vec![8], ..primary("b", "b-1", 100..=16383) };
        let found = unfinished(&[&source, &target], |id| (id == "failed").then_some("b"));
        assert_eq!(found, [Transfer { from: 0, to: 1, slots: vec![7, 8] }]);
    }
}
