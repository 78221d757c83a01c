//! How much of a history a member has.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Position {
    /// A place in one log. A later branch has all that was acknowledged on an earlier one.
    Log {
        #[serde(rename = "branch")]
        timeline: u32,
        offset: u64,
    },
    /// For each server, the first and last of each run of its transactions. Runs are in order, and do not touch.
    Transactions(BTreeMap<String, Vec<(u64, u64)>>),
}

impl Position {
    /// Puts runs together that come in any order, and may overlap.
    pub fn from_ranges(runs: impl IntoIterator<Item = (String, u64, u64)>) -> Self {
        let mut sorted: Vec<_> = runs.into_iter().collect();
        sorted.sort();
        let mut all: BTreeMap<String, Vec<(u64, u64)>> = BTreeMap::new();
        for (server, first, last) in sorted {
            let runs = all.entry(server).or_default();
            match runs.last_mut().filter(|(_, end)| first <= end.saturating_add(1)) {
                Some((_, end)) => *end = last.max(*end),
                None => runs.push((first, last)),
            }
        }
        Self::Transactions(all)
    }

    pub fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Log { timeline: branch, offset }, Self::Log { timeline: other_branch, offset: other_offset }) => {
                (branch, offset) >= (other_branch, other_offset)
            }
            (Self::Transactions(own), Self::Transactions(other)) => other.iter().all(|(server, runs)| {
                let own = own.get(server).map_or(&[][..], Vec::as_slice);
                runs.iter().all(|(first, last)| own.iter().any(|(start, end)| start <= first && last <= end))
            }),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(runs: &[(&str, u64, u64)]) -> Position {
        Position::from_ranges(runs.iter().map(|&(server, first, last)| (server.to_owned(), first, last)))
    }

    #[test]
    fn a_set_of_transactions_contains_another_only_if_it_has_each_of_them() {
        let whole = runs(&[("a", 6, 9), ("b", 1, 2), ("a", 1, 5), ("a", 2, 3), ("a", 11, 11)]);
        assert!(whole.contains(&runs(&[("a", 4, 8), ("a", 11, 11)])) && whole.contains(&runs(&[])));
        assert!(!whole.contains(&runs(&[("a", 9, 11)])) && !whole.contains(&runs(&[("c", 1, 1)])));
    }

    #[test]
    fn a_later_branch_outranks_a_longer_one() {
        let later = Position::Log { timeline: 3, offset: 10 };
        let longer = Position::Log { timeline: 2, offset: 99 };
        assert!(later.contains(&longer) && later.contains(&later) && !longer.contains(&later));
    }
}
