//! Who should be primary when no server is, and what each member keeps on disk to settle that.

use std::{cmp::Reverse, io::Write, net::SocketAddr, path::Path};

use anyhow::Context as _;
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

    pub fn read(path: &Path) -> Self {
        std::fs::read(path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }

    pub fn write(&self, path: &Path) -> anyhow::Result<()> {
        let draft = path.with_extension("new");
        let write = || {
            let mut file = std::fs::File::create(&draft)?;
            file.write_all(&serde_json::to_vec(self)?)?;
            file.sync_all()?;
            std::fs::rename(&draft, path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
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
    /// A replica that was in step with its primary a moment ago.
    pub fresh: bool,
    pub offset: u64,
    pub can_succeed: bool,
}

impl Standing {
    fn rank(&self) -> impl Ord {
        let led = self.record.led_at.is_some();
        let running = self.part == Part::Replica && self.offset > 0;
        let term = if self.has_data || running { self.record.term } else { 0 };
        // A fresh replica beats its restarted primary, whose disk may lack the last second, or everything.
        let recency = (self.fresh, led && self.has_log, running, led && self.has_data, self.has_data);
        // The shorter name first, so that pod 2 comes before pod 10.
        (term, recency, self.offset, Reverse((self.pod.len(), self.pod.clone())))
    }
}

/// The member with the newest data. Every member must be among `all`, or the newest may be missed.
pub fn winner<'a>(all: impl IntoIterator<Item = &'a Standing>) -> Option<&'a Standing> {
    all.into_iter().max_by_key(|standing| standing.rank())
}

/// The member that is primary. Of several, the one that the Sentinels name, or else the newest.
pub fn primary<'a>(all: impl IntoIterator<Item = &'a Standing>, named: Option<SocketAddr>) -> Option<&'a Standing> {
    let primaries = all.into_iter().filter(|standing| standing.part == Part::Primary);
    primaries.max_by_key(|standing| (named.is_some() && standing.address == named, standing.record.term, &standing.pod))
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
            ("the further replica wins", replica("a", 3, true, 7), replica("b", 3, true, 8)),
        ] {
            assert_eq!(winner([&loser, &best]), Some(&best), "{why}");
            assert_eq!(winner([&best, &loser]), Some(&best), "{why}");
        }
    }
}
