//! Timelines and LSNs, and whether a replica's WAL is a prefix of the primary's.

use std::{fs, path::Path};

use anyhow::{Context as _, Result};
use ashlar_engine_kit::driver::write_durably;
use ashlar_engine_replication::driver::Rejoin;
use ashlar_protocol::failover::Position;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct History {
    /// The system identifier, which all replicas of one database share.
    pub system: String,
    pub timeline: u32,
    /// The timeline's history file, which begins with that of its parent.
    pub text: String,
    /// An LSN: the end of a primary's WAL, or where a replica would resume streaming.
    pub offset: u64,
    /// The LSN at which the oldest segment in `pg_wal` begins.
    pub oldest: u64,
    /// Whether a checkpoint was made on this timeline. `pg_rewind` reads the timeline from the last checkpoint.
    pub has_checkpoint: bool,
}

impl History {
    pub fn plan_rejoin(&self, primary: &Self) -> Rejoin {
        if self.system != primary.system {
            return Rejoin::Foreign;
        }
        if is_manually_promoted(&self.text) {
            return Rejoin::Clone("it was promoted by hand");
        }
        let end = if self.timeline == primary.timeline { Some(primary.offset) } else { primary.end_of(self.timeline) };
        match end.filter(|_| primary.text.starts_with(&self.text)) {
            None => Rejoin::Clone("it is on a timeline that was abandoned"),
            Some(end) if end.min(self.offset) < primary.oldest => {
                Rejoin::Clone("the primary no longer has the log that it lacks")
            }
            Some(end) if self.offset <= end => Rejoin::Replicate,
            // The primary has written more WAL since it answered.
            Some(_) if self.timeline == primary.timeline => Rejoin::Later,
            Some(_) if primary.has_checkpoint => Rejoin::Rewind,
            Some(_) => Rejoin::Later,
        }
    }

    /// The LSN at which this history leaves an earlier timeline.
    pub fn end_of(&self, timeline: u32) -> Option<u64> {
        let mut rows = self.text.lines().map(|line| Vec::from_iter(line.split('\t')));
        let row = rows.find(|row| row[0].parse() == Ok(timeline))?;
        offset(row.get(1)?)
    }

    /// The parent timeline, and the LSN at which this one forked from it.
    pub fn fork(&self) -> Option<(u32, u64)> {
        let parent = self.text.lines().rev().find_map(|line| line.split_once('\t')?.0.parse().ok())?;
        Some((parent, self.end_of(parent)?))
    }

    /// The position for an election. A timeline that a user began does not count, or it would win every election.
    pub fn position(&self) -> Position {
        let (timeline, offset) =
            self.fork().filter(|_| is_manually_promoted(&self.text)).unwrap_or((self.timeline, self.offset));
        Position::Log { timeline, offset }
    }
}

/// Whether the last timeline lacks the epoch comment that an earlier one has, and so was not begun by an agent.
pub fn is_manually_promoted(text: &str) -> bool {
    text.contains("# epoch") && text.lines().next_back().is_some_and(|last| !last.starts_with('#'))
}

/// Parses an LSN such as `1/A0`.
pub fn offset(lsn: &str) -> Option<u64> {
    let (high, low) = lsn.split_once('/')?;
    Some(u64::from_str_radix(high, 16).ok()? << 32 | u64::from_str_radix(low, 16).ok()?)
}

pub fn segment_name(timeline: u32, offset: u64, size: u64) -> String {
    format!("{timeline:08X}{:08X}{:08X}", offset >> 32, (offset & 0xFFFF_FFFF) / size)
}

/// The timeline and the offset of each segment.
fn segments(data: &Path, size: u64) -> Result<Vec<(u32, u64)>> {
    let parse = |name: &str| {
        let part = |index: usize| u32::from_str_radix(name.get(8 * index..8 * index + 8)?, 16).ok();
        Some((part(0)?, (u64::from(part(1)?) << 32) + u64::from(part(2)?) * size)).filter(|_| name.len() == 24)
    };
    let files = fs::read_dir(data.join("pg_wal")).context("cannot list the log")?;
    Ok(files.filter_map(|file| parse(file.ok()?.file_name().to_str()?)).collect())
}

pub fn newest_timeline(data: &Path) -> Result<u32> {
    segments(data, 0)?.into_iter().map(|(timeline, _)| timeline).max().context("the log is empty")
}

pub fn oldest_offset(data: &Path, segment_size: u64) -> Result<u64> {
    segments(data, segment_size)?.into_iter().map(|(_, offset)| offset).min().context("the log is empty")
}

fn file(data: &Path, timeline: u32) -> std::path::PathBuf {
    data.join(format!("pg_wal/{timeline:08X}.history"))
}

/// The text of a timeline's history file. The first timeline has none.
pub fn read(data: &Path, timeline: u32) -> String {
    fs::read_to_string(file(data, timeline)).unwrap_or_default()
}

/// Adds a comment with the epoch to a timeline's history file. Two replicas that were promoted without hearing of each
/// other take the same timeline number, perhaps at the same LSN, and only this comment tells their timelines apart.
pub fn mark_with_epoch(data: &Path, timeline: u32, epoch: i64) -> Result<()> {
    let text = read(data, timeline);
    if text.lines().next_back().is_some_and(|last| !last.starts_with('#')) {
        write_durably(&file(data, timeline), format!("{text}# epoch {epoch}\n").as_bytes())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: &str = "1\t0/100\tno recovery target specified\n# epoch 2\n";

    #[test]
    fn a_replica_streams_rewinds_or_is_cloned_by_where_its_wal_ends() {
        let text = format!("{SECOND}\n2\t1/A0\tno recovery target specified\n# epoch 3\n");
        let fork = (1 << 32) + 0xA0;
        let primary =
            History { timeline: 3, text, offset: 2 << 32, oldest: 0x200, has_checkpoint: true, ..Default::default() };
        let plan_rejoin = |timeline, text: &str, offset| {
            History { timeline, text: text.into(), offset, ..Default::default() }.plan_rejoin(&primary)
        };
        assert_eq!(
            [plan_rejoin(2, SECOND, fork), plan_rejoin(3, &primary.text, fork + 1)],
            [Rejoin::Replicate, Rejoin::Replicate]
        );
        assert_eq!(plan_rejoin(2, SECOND, fork + 1), Rejoin::Rewind);
        for cloned in [
            plan_rejoin(2, SECOND, 0x1FF),
            plan_rejoin(1, "", fork),
            plan_rejoin(3, &primary.text.replace("epoch 3", "epoch 4"), fork),
            plan_rejoin(4, "", 0x300),
        ] {
            assert!(matches!(cloned, Rejoin::Clone(_)), "{cloned:?}");
        }
        assert_eq!(History { system: "other".into(), ..primary.clone() }.plan_rejoin(&primary), Rejoin::Foreign);
    }

    #[test]
    fn a_replica_that_was_promoted_by_hand_counts_only_up_to_there_and_is_copied() {
        let text = format!("{SECOND}\n2\t0/500\tno recovery target specified\n");
        let promoted = History { timeline: 3, text, offset: 0x900, ..Default::default() };
        assert_eq!(promoted.position(), Position::Log { timeline: 2, offset: 0x500 });
        // Another replica may be promoted at the very same place.
        let primary = History { text: format!("{}# epoch 3\n", promoted.text), offset: 0xA00, ..promoted.clone() };
        assert_eq!(primary.position(), Position::Log { timeline: 3, offset: 0xA00 });
        assert!(matches!(promoted.plan_rejoin(&primary), Rejoin::Clone(_)));
        assert!(!is_manually_promoted("1\t0/100\tby another operator\n"));
    }
}
