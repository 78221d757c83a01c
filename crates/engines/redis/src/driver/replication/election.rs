//! Choosing a primary when there is none, and the record that each pod keeps on its volume for that.

use std::{cmp::Reverse, io::ErrorKind, net::SocketAddr, path::Path};

use anyhow::Context as _;
use ashlar_engine_kit::driver::write_durably;
use serde::{Deserialize, Serialize};

/// A pod's last term and role. The record is on the data volume, so it is lost when the data is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Record {
    /// Increases with each new primary. A replica adopts its primary's term once it has synced.
    pub term: u64,
    /// The address that the server announced, if it was the primary.
    #[serde(rename = "ledAt")]
    pub primary_address: Option<SocketAddr>,
}

impl Record {
    pub const PATH: &str = "/data/ashlar-replication-v1.json";

    /// The term of a pod whose record is damaged. No real term is as high.
    pub const UNKNOWN_TERM: u64 = 1 << 52;

    /// A missing file is a new pod's record. An unreadable one gets [`Self::UNKNOWN_TERM`].
    pub fn read(path: &Path) -> Self {
        let unknown = Self { term: Self::UNKNOWN_TERM, primary_address: None };
        match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Self::default(),
            read => read.ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or(unknown),
        }
    }

    pub fn known_term(&self) -> Option<u64> {
        Some(self.term).filter(|term| *term != Self::UNKNOWN_TERM)
    }

    /// Whether this pod may have writes that `primary` never had: it is from a later term, or was primary in the same.
    pub fn is_ahead_of(&self, primary: &Self) -> bool {
        self.known_term().is_some_and(|term| (term, self.primary_address.is_some()) > (primary.term, false))
    }

    pub fn write(&self, path: &Path) -> anyhow::Result<()> {
        write_durably(path, &serde_json::to_vec(self)?).with_context(|| format!("cannot write {}", path.display()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    /// The server is not started until its role is decided.
    #[default]
    Undecided,
    Primary,
    Replica,
}

/// What a pod reports to its peers. Agents of different releases exchange it, so the JSON keys must not change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ReplicaStatus {
    pub pod: String,
    pub address: Option<SocketAddr>,
    #[serde(rename = "part")]
    pub role: Role,
    pub record: Record,
    #[serde(rename = "hasLog")]
    pub has_aof: bool,
    pub has_data: bool,
    /// The running server has a key.
    pub has_keys: bool,
    /// The server is a replica that was in sync with its primary a moment ago.
    pub fresh: bool,
    /// The replication offset.
    pub offset: u64,
    /// A switchover to this replica is safe now.
    #[serde(rename = "canSucceed")]
    pub can_be_promoted: bool,
}

impl ReplicaStatus {
    /// Orders pods by how new their data is. A pod with a damaged record may have been the primary of the term
    /// `newest`.
    fn rank(&self, newest: u64) -> impl Ord + use<> {
        let was_primary = self.record.primary_address.is_some() || self.record.known_term().is_none();
        let running = self.role == Role::Replica && self.offset > 0;
        let term = if self.has_data || running { self.record.known_term().unwrap_or(newest) } else { 0 };
        // A fresh replica beats its restarted primary, whose disk may lack the last second of writes, or all of them.
        let recency = (self.fresh, was_primary && self.has_aof, running, was_primary && self.has_data, self.has_data);
        // The shorter name first, so that pod 2 comes before pod 10.
        (term, recency, self.record.known_term().is_none(), self.offset, Reverse((self.pod.len(), self.pod.clone())))
    }
}

/// The pod with the newest data. `all` must include every pod, or acknowledged writes may be lost.
pub fn winner<'a>(all: impl IntoIterator<Item = &'a ReplicaStatus>) -> Option<&'a ReplicaStatus> {
    let all = Vec::from_iter(all);
    let newest = newest_term(all.iter().copied());
    all.into_iter().max_by_key(|status| status.rank(newest))
}

pub fn newest_term<'a>(all: impl IntoIterator<Item = &'a ReplicaStatus>) -> u64 {
    all.into_iter().filter_map(|status| status.record.known_term()).max().unwrap_or(0)
}

/// The pod that is primary. Of several, the one that the Sentinels name wins, or else the one with the highest term.
pub fn primary<'a>(
    all: impl IntoIterator<Item = &'a ReplicaStatus>,
    named_primary: Option<SocketAddr>,
) -> Option<&'a ReplicaStatus> {
    let primaries = all.into_iter().filter(|status| status.role == Role::Primary);
    primaries.max_by_key(|status| {
        (named_primary.is_some() && status.address == named_primary, status.record.term, status.has_keys, &status.pod)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn empty(pod: &str) -> ReplicaStatus {
        ReplicaStatus { pod: pod.into(), ..ReplicaStatus::default() }
    }

    fn restarted(pod: &str, term: u64, was_primary: bool) -> ReplicaStatus {
        let record = Record { term, primary_address: was_primary.then(|| "10.0.0.1:6379".parse().unwrap()) };
        ReplicaStatus { record, has_aof: true, has_data: true, ..empty(pod) }
    }

    fn replica(pod: &str, term: u64, fresh: bool, offset: u64) -> ReplicaStatus {
        ReplicaStatus { role: Role::Replica, fresh, offset, ..restarted(pod, term, false) }
    }

    fn unrecorded(pod: &str) -> ReplicaStatus {
        restarted(pod, Record::UNKNOWN_TERM, false)
    }

    #[test]
    fn a_damaged_record_is_not_that_of_a_new_pod() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("record.json");
        assert_eq!(Record::read(&path).known_term(), Some(0));
        Record { term: 4, primary_address: None }.write(&path).unwrap();
        assert_eq!(Record::read(&path).known_term(), Some(4));
        std::fs::write(&path, "").unwrap();
        assert_eq!(Record::read(&path).known_term(), None);
    }

    #[test]
    fn data_is_ahead_of_a_primary_that_did_not_succeed_it() {
        for (term, was_primary, expected) in [(2, true, false), (3, false, false), (3, true, true), (4, false, true)] {
            let own = restarted("a", term, was_primary).record;
            let primary = restarted("b", 3, true).record;
            assert_eq!(own.is_ahead_of(&primary), expected, "{term} {was_primary}");
        }
    }

    #[test]
    fn of_two_primaries_of_one_term_the_empty_one_steps_down() {
        let primary = |pod, has_keys| ReplicaStatus { role: Role::Primary, has_keys, ..restarted(pod, 1, true) };
        let both = [primary("a", true), primary("b", false)];
        assert_eq!(super::primary(&both, None), both.first());
    }

    #[test]
    fn the_newest_data_wins_in_any_order() {
        let wiped = ReplicaStatus { has_aof: false, has_data: false, ..restarted("a", 4, true) };
        let snapshot_only = ReplicaStatus { has_aof: false, ..restarted("a", 3, true) };
        for (why, loser, best) in [
            ("a new group starts at its first pod", empty("r-10"), empty("r-2")),
            ("an empty primary never wipes a replica", empty("a"), replica("b", 0, false, 7)),
            ("nor one that restarted", empty("a"), restarted("b", 3, false)),
            ("a record without data counts for nothing", wiped, restarted("b", 3, false)),
            ("the last primary resumes", restarted("a", 3, false), restarted("b", 3, true)),
            ("a demoted primary does not", restarted("a", 2, true), restarted("b", 3, false)),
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
