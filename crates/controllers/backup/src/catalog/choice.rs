//! Chooses the Backup with a Cluster's newest data. Imported Backups are new objects, so the choice goes by the time of
//! the data, and never by the object's age.

use std::collections::BTreeMap;

use ashlar_api::{
    backup::{Backup, BackupPhase},
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_protocol::backup::Span;
use ashlar_shared::restore_request::LATEST;
use jiff::{SignedDuration, Timestamp};

use super::{is_available, is_continuous, is_selective, window};
use crate::cluster_spec::recorded::RecordedCluster;

/// Status rounds the end of an archive down and that of a full backup up, to whole seconds.
const ROUNDING: SignedDuration = SignedDuration::from_secs(1);

/// A Backup and the time of its data.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    pub backup: &'a Backup,
    /// The time of the data to restore. `None` if the Backup has no data yet.
    pub time: Option<Timestamp>,
    /// Whether the Backup is a WAL or binlog archive that is restored to its end.
    pub is_latest: bool,
}

/// Why no Backup is chosen.
pub enum NoChoice<'a> {
    Importing(&'a Backup),
    /// The Cluster was deleted and created empty again. These are the choices of each, newest first.
    Recreated(Vec<Choice<'a>>),
    /// This is the newest of the backups, all of which are damaged or have failed their verification.
    OnlyBad(&'a Backup),
    /// This Backup has the newest data, but a restore in place has discarded that.
    Superseded(&'a Backup),
    None,
}

fn has_condition(backup: &Backup, name: &str, status: &str) -> bool {
    let mut conditions = backup.status.iter().flat_map(|status| &status.conditions);
    conditions.any(|condition| condition.type_ == name && condition.status == status)
}

/// Whether a full backup failed its verification, or a restore found it damaged. An archive never counts, because its
/// recovery windows leave out what is damaged.
fn is_bad(backup: &Backup) -> bool {
    !is_continuous(backup) && ["Verified", "Intact"].iter().any(|name| has_condition(backup, name, "False"))
}

fn end(backup: &Backup) -> Option<Timestamp> {
    let status = backup.status.as_ref()?;
    let own = status.time_range.as_ref().and_then(|range| range.end.as_ref());
    Some(own.or(status.completion_timestamp.as_ref())?.0)
}

fn windows(archive: &Backup) -> impl Iterator<Item = Span> {
    archive.status.iter().flat_map(|status| &status.recovery_windows).filter_map(window::span)
}

fn is_full(backup: &Backup) -> bool {
    !is_continuous(backup) && is_available(backup)
}

/// An import first creates all Backups, and then fills in their status one by one. The operator then reconciles each
/// once more, which sets its `Ready` condition.
fn is_being_imported(backup: &Backup) -> bool {
    let was_seen = ["True", "False"].iter().any(|status| has_condition(backup, "Ready", status));
    backup.annotation(annotation::ORIGIN).is_some() && (backup.phase() == BackupPhase::New || !was_seen)
}

impl<'a> Choice<'a> {
    pub fn of(backup: &'a Backup, time: Option<Timestamp>) -> Self {
        match time {
            None if is_continuous(backup) => {
                Self { backup, time: windows(backup).last().map(|window| window.end), is_latest: true }
            }
            _ => Self { backup, time: time.or(end(backup)), is_latest: false },
        }
    }

    /// The archive for a point-in-time recovery. If none covers the time, the newest is chosen: the operator waits for
    /// a time that has only just passed, and otherwise reports the recovery windows.
    pub fn at(all: &[&'a Backup], time: Timestamp) -> Option<Self> {
        let covers = |archive: &Backup| windows(archive).any(|Span { start, end }| (start..=end).contains(&time));
        let archives = all.iter().filter(|backup| is_continuous(backup) && !backup.is_terminating());
        archives.max_by_key(|archive| (covers(archive), end(archive))).map(|archive| Self::of(archive, Some(time)))
    }

    /// The usable Backup with the newest data.
    pub fn newest(all: &[&'a Backup]) -> Result<Self, NoChoice<'a>> {
        if let Some(backup) = all.iter().find(|backup| is_being_imported(backup)) {
            return Err(NoChoice::Importing(backup));
        }
        let is_usable = |choice: &Self| match choice.backup {
            archive if is_continuous(archive) => {
                let bases = choice.bases(all);
                let has_good_base = bases.is_empty() || !bases.into_iter().all(is_bad);
                choice.time.is_some()
                    && archive.phase() != BackupPhase::Failed
                    && !archive.is_terminating()
                    && has_good_base
            }
            full => is_full(full) && !is_bad(full),
        };
        let mut choices = Vec::from_iter(all.iter().map(|backup| Self::of(backup, None)).filter(is_usable));
        if !choices.iter().all(|choice| is_selective(choice.backup)) {
            choices.retain(|choice| !is_selective(choice.backup));
        }
        choices.sort_by_key(Self::rank);
        let by_cluster =
            BTreeMap::from_iter(choices.iter().map(|choice| (choice.backup.label(label::BACKUP_CLUSTER_UID), *choice)));
        let was_restored =
            |choice: &Self| RecordedCluster::of(choice.backup).record.is_some_and(|record| record.was_restored);
        match (choices.last(), all.iter().filter(|backup| is_bad(backup)).max_by_key(|backup| end(backup))) {
            (Some(newest), _) if newest.backup.annotation(annotation::SUPERSEDED).is_some() => {
                Err(NoChoice::Superseded(newest.backup))
            }
            // A Cluster that was recreated under the same name starts empty, and yet its first backup is the newest.
            (Some(newest), _) if by_cluster.len() > 1 && !was_restored(newest) => {
                let mut each = Vec::from_iter(by_cluster.into_values());
                each.sort_by_key(|choice| std::cmp::Reverse(choice.rank()));
                Err(NoChoice::Recreated(each))
            }
            (Some(newest), _) => Ok(*newest),
            (None, Some(bad)) => Err(NoChoice::OnlyBad(bad)),
            (None, None) => Err(NoChoice::None),
        }
    }

    /// Whether the archive is still being written, so that it has everything that was committed until now.
    pub fn is_current(&self) -> bool {
        self.is_latest
            && self.backup.phase() == BackupPhase::Running
            && has_condition(self.backup, "Ready", "True")
            && self.time == end(self.backup)
    }

    /// Whether the archive has data after its last recovery window, beyond a gap or a damaged segment.
    fn is_cut_off(&self) -> bool {
        self.is_latest && self.time.is_some() && self.time < end(self.backup)
    }

    /// The point in time to request if the user gave none. An archive that is cut off is restored to the end of its
    /// last window, because a restore of all of it would fail at the bad segment.
    pub fn latest(&self) -> Option<String> {
        let time = self.time.filter(|_| self.is_cut_off());
        self.is_latest.then(|| time.map_or(LATEST.into(), |time| time.to_string()))
    }

    /// Sorts choices so that the newest data comes last. An archive wins a tie with a full backup.
    fn rank(&self) -> (bool, Option<Timestamp>, bool) {
        let time = self.time.and_then(|time| time.checked_add(ROUNDING * i32::from(self.is_latest)).ok());
        (self.is_current(), time, self.is_latest)
    }

    /// The full backups of the same database, oldest first, up to the time of the data.
    fn bases(&self, all: &[&'a Backup]) -> Vec<&'a Backup> {
        let database = |backup: &'a Backup| (&backup.spec.backup_policy_name, backup.label(label::BACKUP_CLUSTER_UID));
        let fits = |backup: &&'a Backup| {
            is_full(backup)
                && !is_selective(backup)
                && database(backup) == database(self.backup)
                && end(backup) <= self.time
        };
        let mut bases = Vec::from_iter(all.iter().copied().filter(fits));
        bases.sort_by_key(|base| end(base));
        bases
    }

    pub fn recovery_point(&self, all: &[&'a Backup]) -> RecordedCluster<'a> {
        match self.time.filter(|_| is_continuous(self.backup)) {
            Some(time) => RecordedCluster::at_time(self.backup, self.bases(all).pop(), time, self.is_latest),
            None => RecordedCluster::of(self.backup),
        }
    }

    /// Warnings about newer data that the restore will lack.
    pub fn caveats(&self, all: &[&Backup]) -> Vec<String> {
        let skipped = |backup: &&Backup| match backup.name() {
            name if is_bad(backup) => Some(format!("{name} is newer, but is damaged or failed its verification")),
            name if is_selective(backup) && is_full(backup) && !self.is_current() => {
                Some(format!("{name} is newer, but is a dump or a selective backup"))
            }
            _ => None,
        };
        let mut caveats = Vec::from_iter(all.iter().filter(|backup| end(backup) > self.time).filter_map(skipped));
        if self.is_latest && has_condition(self.backup, "Flushed", "False") {
            caveats.push("the archive may lack the Cluster's last commits".into());
        }
        if self.is_cut_off() {
            caveats.push("the archive has newer data, but a gap or damage comes before it".into());
        }
        caveats
    }
}
