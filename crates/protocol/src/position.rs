//! How much of the primary's history a replica has.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Position {
    /// A position in the WAL. A later timeline has every commit that was acknowledged on an earlier one.
    Log {
        #[serde(rename = "branch")]
        timeline: u32,
        offset: u64,
    },
    /// A GTID set: for each server, the first and last number of each range of its transactions. The ranges are sorted,
    /// and neither overlap nor touch.
    Transactions(BTreeMap<String, Vec<(u64, u64)>>),
}

impl Position {
    /// Merges ranges of transactions, which may come in any order and may overlap.
    pub fn from_ranges(ranges: impl IntoIterator<Item = (String, u64, u64)>) -> Self {
        let mut sorted: Vec<_> = ranges.into_iter().collect();
        sorted.sort();
        let mut all: BTreeMap<String, Vec<(u64, u64)>> = BTreeMap::new();
        for (server, first, last) in sorted {
            let ranges = all.entry(server).or_default();
            match ranges.last_mut().filter(|(_, end)| first <= end.saturating_add(1)) {
                Some((_, end)) => *end = last.max(*end),
                None => ranges.push((first, last)),
            }
        }
        Self::Transactions(all)
    }

    /// Whether a replica at this position has every acknowledged commit that a replica at `other` has.
    pub fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Log { timeline, offset }, Self::Log { timeline: other_timeline, offset: other_offset }) => {
                (timeline, offset) >= (other_timeline, other_offset)
            }
            (Self::Transactions(own), Self::Transactions(other)) => other.iter().all(|(server, ranges)| {
                let own = own.get(server).map_or(&[][..], Vec::as_slice);
                ranges.iter().all(|(first, last)| own.iter().any(|(start, end)| start <= first && last <= end))
            }),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranges(ranges: &[(&str, u64, u64)]) -> Position {
        Position::from_ranges(ranges.iter().map(|&(server, first, last)| (server.to_owned(), first, last)))
    }

    #[test]
    fn a_set_of_transactions_contains_another_only_if_it_has_each_of_them() {
        let whole = ranges(&[("a", 6, 9), ("b", 1, 2), ("a", 1, 5), ("a", 2, 3), ("a", 11, 11)]);
        assert!(whole.contains(&ranges(&[("a", 4, 8), ("a", 11, 11)])) && whole.contains(&ranges(&[])));
        assert!(!whole.contains(&ranges(&[("a", 9, 11)])) && !whole.contains(&ranges(&[("c", 1, 1)])));
    }

    #[test]
    fn a_later_timeline_contains_a_longer_one() {
        let later = Position::Log { timeline: 3, offset: 10 };
        let longer = Position::Log { timeline: 2, offset: 99 };
        assert!(later.contains(&longer) && later.contains(&later) && !longer.contains(&later));
    }
}
