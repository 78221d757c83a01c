//! Who should be primary when no server is, and what each member keeps on disk to settle that.

use std::{cmp::Reverse, io::ErrorKind, net::SocketAddr, path::Path};

use anyhow::Context as _;
use ashlar_engine_kit::driver::write_durably;
use serde::{Deserialize, Serialize};

/// What a member last was. It lives beside the data, so it is lost when the data is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Record {
    /// Grows with each new primary. A replica takes its primary's once it has the data.
    pub term: u64,
    /// The address that it announced, if it was the primary.
    pub led_at: Option<SocketAddr>,
}

impl Record {
    pub const PATH: &str = "/data/ashlar-replication-v1.json";

    /// The term of a member whose file is damaged. No real one is as high, so an older agent waits for it too.
    pub const UNKNOWN_TERM: u64 = 1 << 52;

    pub fn read(path: &Path) -> Self {
        let unknown = Self { term: Self::UNKNOWN_TERM, led_at: None };
        match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Self::default(),
            read => read.ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or(unknown),
        }
    }

    pub fn known_term(&self) -> Option<u64> {
        Some(self.term).filter(|term| *term != Self::UNKNOWN_TERM)
    }

    /// Whether this member's data is from a time that `primary` knows nothing of.
    pub fn is_ahead_of(&self, primary: &Self) -> bool {
        self.known_term().is_some_and(|term| (term, self.led_at.is_some()) > (primary.term, false))
    }

    pub fn write(&self, path: &Path) -> anyhow::Result<()> {
        write_durably(path, &serde_json::to_vec(self)?).with_context(|| format!("cannot write {}", path.display()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Part {
    /// The server is held back until its part is known.
    #[default]
    Undecided,
    Primary,
    Replica,
}

/// A member's answer to its peers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Standing {
    pub pod: String,
    pub address: Option<SocketAddr>,
    pub part: Part,
    pub record: Record,
    pub has_log: bool,
    pub has_data: bool,
    /// The running server has a key.
    pub has_keys: bool,
    /// A replica that was in step with its primary a moment ago.
    pub fresh: bool,
    pub offset: u64,
    pub can_succeed: bool,
}

impl Standing {
    /// A member that has lost its record may have been the last primary, of the term `newest`.
    fn rank(&self, newest: u64) -> impl Ord + use<> {
        let led = self.record.led_at.is_some() || self.record.known_term().is_none();
        let running = self.part == Part::Replica && self.offset > 0;
        let term = if self.has_data || running { self.record.known_term().unwrap_or(newest) } else { 0 };
        // A fresh replica beats its restarted primary, whose disk may lack the last second, or everything.
        let recency = (self.fresh, led && self.has_log, running, led && self.has_data, self.has_data);
        // The shorter name first, so that pod 2 comes before pod 10.
        (term, recency, self.record.known_term().is_none(), self.offset, Reverse((self.pod.len(), self.pod.clone())))
    }
}

/// The member with the newest data. Every member must be among `all`, or the newest may be missed.
pub fn winner<'a>(all: impl IntoIterator<Item = &'a Standing>) -> Option<&'a Standing> {
    let all = Vec::from_iter(all);
    let newest = newest_term(all.iter().copied());
    all.into_iter().max_by_key(|standing| standing.rank(newest))
}

pub fn newest_term<'a>(all: impl IntoIterator<Item = &'a Standing>) -> u64 {
    all.into_iter().filter_map(|standing| standing.record.known_term()).max().unwrap_or(0)
}

/// The member that is primary. Of several, the one that the Sentinels name, or else the newest.
pub fn primary<'a>(all: impl IntoIterator<Item = &'a Standing>, named: Option<SocketAddr>) -> Option<&'a Standing> {
    let primaries = all.into_iter().filter(|standing| standing.part == Part::Primary);
    primaries.max_by_key(|it| (named.is_some() && it.address == named, it.record.term, it.has_keys, &it.pod))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn empty(pod: &str) -> Standing {
        Standing { pod: pod.into(), ..Standing::default() }
    }

    fn restarted(pod: &str, term: u64, led: bool) -> Standing {
        let record = Record { term, led_at: led.then(|| "10.0.0.1:6379".parse().unwrap()) };
        Standing { record, has_log: true, has_data: true, ..empty(pod) }
    }

    fn replica(pod: &str, term: u64, fresh: bool, offset: u64) -> Standing {
        Standing { part: Part::Replica, fresh, offset, ..restarted(pod, term, false) }
    }

    fn unrecorded(pod: &str) -> Standing {
        restarted(pod, Record::UNKNOWN_TERM, false)
    }

    #[test]
    fn a_damaged_record_is_not_that_of_a_new_member() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("record.json");
        assert_eq!(Record::read(&path).known_term(), Some(0));
        Record { term: 4, led_at: None }.write(&path).unwrap();
        assert_eq!(Record::read(&path).known_term(), Some(4));
        std::fs::write(&path, "").unwrap();
        assert_eq!(Record::read(&path).known_term(), None);
    }

    #[test]
    fn data_is_ahead_of_a_primary_that_did_not_succeed_it() {
        for (term, led, expected) in [(2, true, false), (3, false, false), (3, true, true), (4, false, true)] {
            let own = restarted("a", term, led).record;
            let primary = restarted("b", 3, true).record;
            assert_eq!(own.is_ahead_of(&primary), expected, "{term} {led}");
        }
    }

    #[test]
    fn of_two_primaries_of_one_term_the_empty_one_yields() {
        let primary = |pod, has_keys| Standing { part: Part::Primary, has_keys, ..restarted(pod, 1, true) };
        let both = [primary("a", true), primary("b", false)];
        assert_eq!(super::primary(&both, None), both.first());
    }

    #[test]
    fn the_newest_data_wins_in_any_order() {
        let wiped = Standing { has_log: false, has_data: false, ..restarted("a", 4, true) };
        let snapshot_only = Standing { has_log: false, ..restarted("a", 3, true) };
        for (why, loser, best) in [
            ("a new group starts at its first pod", empty("r-10"), empty("r-2")),
            ("an empty primary never wipes a replica", empty("a"), replica("b", 0, false, 7)),
            ("nor one that restarted", empty("a"), restarted("b", 3, false)),
            ("a record without data counts for nothing", wiped, restarted("b", 3, false)),
            ("the last primary resumes", restarted("a", 3, false), restarted("b", 3, true)),
            ("a deposed primary does not", restarted("a", 2, true), restarted("b", 3, false)),
            ("a fresh replica beats a disk", restarted("a", 3, true), replica("b", 3, true, 7)),
            ("a log beats a stale replica", replica("a", 3, false, 7), restarted("b", 3, true)),
            ("an old snapshot does not", snapshot_only, replica("b", 3, false, 7)),
            ("a lost record may have been the last primary's", restarted("a", 3, true), unrecorded("b")),
            ("but is no better than that", unrecorded("a"), replica("b", 3, true, 7)),
            ("the further replica wins", replica("a", 3, true, 7), replica("b", 3, true, 8)),
        ] {
            assert_eq!(winner([&loser, &best]), Some(&best), "{why}");
            assert_eq!(winner([&best, &loser]), Some(&best), "{why}");
        }
    }
}
