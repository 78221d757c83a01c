//! Chooses the Backup with a Cluster's newest data. Imported Backups are new objects, so the choice goes by the time of
//! the data, and never by the object's age.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use ashlar_api::backup::{Backup, BackupPhase};
use ashlar_api::keys::{annotation, label};
use ashlar_client::status::history::{Window, is_continuous, windows};
use ashlar_client::text::age;
use ashlar_planner::{AnyObject, LATEST, RecordedCluster};
use jiff::{SignedDuration, Timestamp};

/// Status rounds the end of an archive down and that of a full backup up, to whole seconds.
const ROUNDING: SignedDuration = SignedDuration::from_secs(1);

#[derive(Clone, Copy)]
pub struct Choice<'a> {
    pub backup: &'a Backup,
    /// The time of the data to restore. `None` if the Backup has no data yet.
    pub time: Option<Timestamp>,
    /// Whether the Backup is a WAL or binlog archive that is restored to its end.
    pub is_latest: bool,
}

fn has_condition(backup: &Backup, name: &str, status: &str) -> bool {
    backup
        .status
        .iter()
        .flat_map(|status| &status.conditions)
        .any(|condition| condition.type_ == name && condition.status == status)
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

fn is_full(backup: &Backup) -> bool {
    !is_continuous(backup) && backup.phase() == BackupPhase::Completed && !backup.is_terminating()
}

/// The component or sharding whose data the Backup holds.
fn component(backup: &Backup) -> &str {
    backup.label(if backup.label(label::SHARDING).is_empty() { label::COMPONENT } else { label::SHARDING })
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

    /// Whether the archive is still being written, so that it has everything that was committed until now.
    fn is_current(&self) -> bool {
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
    fn bases(&self, all: &'a [Backup]) -> Vec<&'a Backup> {
        let database = |backup: &'a Backup| (&backup.spec.backup_policy_name, backup.label(label::BACKUP_CLUSTER_UID));
        let fits = |backup: &&'a Backup| {
            is_full(backup) && database(backup) == database(self.backup) && end(backup) <= self.time
        };
        let mut bases = Vec::from_iter(all.iter().filter(fits));
        bases.sort_by_key(|base| end(base));
        bases
    }

    pub fn recovery_point(&self, all: &'a [Backup]) -> RecordedCluster<'a> {
        match self.time.filter(|_| is_continuous(self.backup)) {
            Some(time) => RecordedCluster::at_time(self.backup, self.bases(all).pop(), time, self.is_latest),
            None => RecordedCluster::of(self.backup),
        }
    }

    /// A restore fills one component. This describes the Cluster's other components that have backups, if there are
    /// any.
    pub fn omitted_components(&self, all: &'a [Backup]) -> Option<String> {
        let spec = self.recovery_point(all).cluster().ok()?.spec;
        let names = spec
            .component_specs
            .iter()
            .map(|spec| &*spec.name)
            .chain(spec.shardings.iter().map(|sharding| &*sharding.name));
        let backed_up = BTreeSet::from_iter(all.iter().filter(|backup| is_full(backup)).map(component));
        let own = component(self.backup);
        let others = Vec::from_iter(names.filter(|name| *name != own && backed_up.contains(name))).join(", ");
        (!others.is_empty()).then(|| format!("{} restores only {own}, and leaves {others} empty", self.backup.name()))
    }

    /// Warnings about newer data that the restore will lack.
    pub fn caveats(&self, all: &[Backup]) -> Vec<String> {
        let newer = all.iter().filter(|backup| is_bad(backup) && end(backup) > self.time);
        let skipped =
            |backup: &Backup| format!("{} is newer, but is damaged or failed its verification", backup.name());
        let mut caveats = Vec::from_iter(newer.map(skipped));
        if self.is_latest && has_condition(self.backup, "Flushed", "False") {
            caveats.push("the archive may lack the Cluster's last commits".into());
        }
        if self.is_cut_off() {
            caveats.push("the archive has newer data, but a gap or damage comes before it".into());
        }
        caveats
    }

    /// Says how old the restored data will be.
    pub fn describe(&self) -> String {
        let source = if is_continuous(self.backup) { "the archive" } else { "the backup" };
        let name = self.backup.name();
        match self.time {
            Some(time) if self.is_current() => {
                format!("the data is at most {} old: {source} {name} has it to {time}, and is running", age(self.time))
            }
            Some(time) => format!("the data is {} old: it is that of {time}, from {source} {name}", age(self.time)),
            None => format!("{source} {name} has no data to restore yet"),
        }
    }
}

/// The archive for a point-in-time recovery. If none covers the time, the newest is chosen: the operator waits for a
/// time that has only just passed, and otherwise reports the recovery windows.
pub fn at<'a>(all: &'a [Backup], time: Timestamp) -> Option<Choice<'a>> {
    let covers =
        |archive: &Backup| windows(archive).iter().any(|Window { start, end }| (*start..=*end).contains(&time));
    let archives = all.iter().filter(|backup| is_continuous(backup) && !backup.is_terminating());
    archives.max_by_key(|archive| (covers(archive), end(archive))).map(|archive| Choice::of(archive, Some(time)))
}

/// The usable Backup with the newest data. `title` names the Cluster in messages.
pub fn newest<'a>(all: &'a [Backup], title: &str) -> Result<Choice<'a>> {
    if let Some(backup) = all.iter().find(|backup| is_being_imported(backup)) {
        bail!("{} is still being imported, and may have the newest data; try again, or give --backup", backup.name());
    }
    let is_usable = |choice: &Choice<'a>| match choice.backup {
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
    let mut choices = Vec::from_iter(all.iter().map(|backup| Choice::of(backup, None)).filter(is_usable));
    choices.sort_by_key(Choice::rank);
    let by_cluster =
        BTreeMap::from_iter(choices.iter().map(|choice| (choice.backup.label(label::BACKUP_CLUSTER_UID), choice)));
    let was_restored =
        |choice: &Choice| RecordedCluster::of(choice.backup).record.is_some_and(|record| record.was_restored);
    match (choices.last(), all.iter().filter(|backup| is_bad(backup)).max_by_key(|backup| end(backup))) {
        // A Cluster that was recreated under the same name starts empty, and yet its first backup is the newest.
        (Some(newest), _) if by_cluster.len() > 1 && !was_restored(newest) => {
            let mut each = Vec::from_iter(by_cluster.into_values());
            each.sort_by_key(|choice| std::cmp::Reverse(choice.rank()));
            let line = |choice: &&Choice| format!("\n  --backup {}  ({} old)", choice.backup.name(), age(choice.time));
            let lines = String::from_iter(each.iter().map(line));
            bail!(
                "{title} has been deleted and created again, so its newest backup may lack the earlier data; \
                 in place of --from, name the newest data of one of them:{lines}"
            )
        }
        (Some(newest), _) => Ok(*newest),
        (None, Some(bad)) => bail!(
            "{title} has only backups that are damaged or failed their verification; to try one anyway, give --backup {}",
            bad.name()
        ),
        (None, None) => bail!("{title} has no completed backup"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn time(minute: u32) -> String {
        format!("2026-03-01T12:{minute:02}:00Z")
    }

    fn condition(name: &str, status: &str) -> Value {
        json!([{"type": name, "status": status, "reason": "", "message": "", "lastTransitionTime": time(0)}])
    }

    /// A full backup. The older its data, the newer the object, as can happen after an import.
    fn full(name: &str, minute: u32, changes: Value) -> Backup {
        let mut backup = json!({
            "metadata": {
                "name": name,
                "creationTimestamp": time(59 - minute),
                "labels": {label::BACKUP_CLUSTER_UID: "first", label::BACKUP_TYPE: "Full"},
            },
            "spec": {"backupMethod": "m", "backupPolicyName": "p"},
            "status": {"phase": "Completed", "timeRange": {"start": time(0), "end": time(minute)}},
        });
        json_patch::merge(&mut backup, &changes);
        serde_json::from_value(backup).unwrap()
    }

    fn archive(minute: u32, mut status: Value) -> Backup {
        status["recoveryWindows"] = json!([{"start": time(1), "end": time(minute)}]);
        full("log", minute, json!({"metadata": {"labels": {label::BACKUP_TYPE: "Continuous"}}, "status": status}))
    }

    fn chosen(all: &[Backup]) -> String {
        newest(all, "shop").map_or_else(|error| error.to_string(), |choice| choice.backup.name().into())
    }

    #[test]
    fn the_newest_data_wins_whether_it_is_in_a_full_backup_or_in_the_archive() {
        let old = full("old", 1, json!({}));
        let new = full("new", 5, json!({}));
        let failed = full("failed", 9, json!({"status": {"phase": "Failed"}}));
        assert_eq!(chosen(&[new.clone(), old.clone(), failed]), "new");
        for (minute, expected) in [(4, "new"), (5, "log"), (6, "log")] {
            assert_eq!(chosen(&[old.clone(), archive(minute, json!({})), new.clone()]), expected);
        }
        // The status of a running archive lags behind its data.
        let running = |ready| archive(4, json!({"phase": "Running", "conditions": condition("Ready", ready)}));
        assert_eq!(chosen(&[old.clone(), running("True"), new.clone()]), "log");
        assert_eq!(chosen(&[old, running("False"), new]), "new");
        assert_eq!(chosen(&[]), "shop has no completed backup");
    }

    #[test]
    fn an_archive_with_a_bad_piece_is_restored_to_the_end_of_its_window() {
        let whole = archive(5, json!({}));
        assert_eq!(Choice::of(&whole, None).latest().as_deref(), Some(LATEST));
        let broken = archive(5, json!({"timeRange": {"end": time(9)}}));
        let choice = Choice::of(&broken, None);
        assert_eq!((choice.latest(), choice.caveats(&[]).len()), (Some(time(5)), 1));
        assert_eq!(Choice::of(&full("full", 5, json!({})), None).latest(), None);
    }

    #[test]
    fn nothing_is_chosen_while_an_import_is_under_way() {
        let with = |status: Value| {
            let metadata = json!({"annotations": {annotation::ORIGIN: "uid"}});
            chosen(&[full("old", 1, json!({})), full("new", 5, json!({"metadata": metadata, "status": status}))])
        };
        for status in [Value::Null, json!({"phase": "New", "conditions": condition("Ready", "False")}), json!({})] {
            assert!(with(status).contains("still being imported"));
        }
        assert_eq!(with(json!({"conditions": condition("Ready", "True")})), "new");
    }

    #[test]
    fn another_component_that_has_backups_is_not_left_empty_in_silence() {
        let components = ["cache", "db", "proxy"].map(|name| json!({"name": name, "replicas": 1}));
        let cluster = json!({"metadata": {}, "spec": {"terminationPolicy": "Delete", "componentSpecs": components}});
        let of = |name: &str| {
            let annotations = json!({annotation::CLUSTER_SNAPSHOT: cluster.to_string()});
            full(name, 1, json!({"metadata": {"labels": {label::COMPONENT: name}, "annotations": annotations}}))
        };
        let omitted_components = |all: &[Backup]| Choice::of(&all[0], None).omitted_components(all);
        assert_eq!(omitted_components(&[of("cache"), of("removed")]), None);
        assert_eq!(
            omitted_components(&[of("cache"), of("db")]).as_deref(),
            Some("cache restores only cache, and leaves db empty")
        );
    }

    #[test]
    fn a_backup_that_failed_its_verification_is_passed_over_with_a_log_that_has_no_other() {
        let bad = full("bad", 5, json!({"status": {"conditions": condition("Verified", "False")}}));
        assert_eq!(chosen(&[full("good", 1, json!({})), bad.clone()]), "good");
        assert!(chosen(&[bad, archive(9, json!({}))]).ends_with("give --backup bad"));
    }

    #[test]
    fn a_cluster_that_was_created_again_is_taken_unasked_only_if_it_was_restored() {
        let successor = |was_restored: bool| {
            let status = json!({"clusterHistory": [{"wasRestored": was_restored}]});
            full("next", 9, json!({"metadata": {"labels": {label::BACKUP_CLUSTER_UID: "second"}}, "status": status}))
        };
        let earlier = [full("old", 1, json!({})), archive(5, json!({}))];
        let refusal = chosen(&[&earlier[..], &[successor(false)]].concat());
        assert!(refusal.contains("--backup next") && refusal.contains("--backup log"), "{refusal}");
        assert_eq!(chosen(&[&earlier[..], &[successor(true)]].concat()), "next");
    }
}
