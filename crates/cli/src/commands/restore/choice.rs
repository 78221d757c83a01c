//! Explains the choice of the Backup with a Cluster's newest data.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use ashlar_api::backup::{Backup, BackupPhase};
use ashlar_api::keys::label;
use ashlar_client::status::history::is_continuous;
use ashlar_client::text::age;
use ashlar_planner::{AnyObject, Choice, NoChoice};

/// The component or sharding whose data the Backup holds.
fn component(backup: &Backup) -> &str {
    backup.label(if backup.label(label::SHARDING).is_empty() { label::COMPONENT } else { label::SHARDING })
}

/// A restore fills one component. This describes the Cluster's other components that have backups, if there are any.
pub fn omitted_components<'a>(choice: &Choice<'a>, all: &[&'a Backup]) -> Option<String> {
    let spec = choice.recovery_point(all).cluster().ok()?.spec;
    let names = spec
        .component_specs
        .iter()
        .map(|spec| &*spec.name)
        .chain(spec.shardings.iter().map(|sharding| &*sharding.name));
    let is_full = |backup: &&&Backup| {
        !is_continuous(backup) && backup.phase() == BackupPhase::Completed && !backup.is_terminating()
    };
    let backed_up = BTreeSet::from_iter(all.iter().filter(is_full).map(|backup| component(backup)));
    let own = component(choice.backup);
    let others = Vec::from_iter(names.filter(|name| *name != own && backed_up.contains(name))).join(", ");
    (!others.is_empty()).then(|| format!("{} restores only {own}, and leaves {others} empty", choice.backup.name()))
}

/// Says how old the restored data will be.
pub fn describe(choice: &Choice) -> String {
    let source = if is_continuous(choice.backup) { "the archive" } else { "the backup" };
    let name = choice.backup.name();
    match choice.time {
        Some(time) if choice.is_current() => {
            format!("the data is at most {} old: {source} {name} has it to {time}, and is running", age(choice.time))
        }
        Some(time) => format!("the data is {} old: it is that of {time}, from {source} {name}", age(choice.time)),
        None => format!("{source} {name} has no data to restore yet"),
    }
}

/// The usable Backup with the newest data. `title` names the Cluster in messages.
pub fn newest<'a>(all: &[&'a Backup], title: &str) -> Result<Choice<'a>> {
    Choice::newest(all).map_err(|cause| match cause {
        NoChoice::Importing(backup) => {
            anyhow!("{} is still being imported, and may have the newest data; try again, or give --backup", backup.name())
        }
        NoChoice::Recreated(each) => {
            let line = |choice: &Choice| format!("\n  --backup {}  ({} old)", choice.backup.name(), age(choice.time));
            let lines = String::from_iter(each.iter().map(line));
            anyhow!(
                "{title} has been deleted and created again, so its newest backup may lack the earlier data; \
                 in place of --from, name the newest data of one of them:{lines}"
            )
        }
        NoChoice::OnlyBad(bad) => anyhow!(
            "{title} has only backups that are damaged or failed their verification; to try one anyway, give --backup {}",
            bad.name()
        ),
        NoChoice::Superseded(backup) => anyhow!(
            "{title} was restored in place after its newest backup, {}; wait for the next backup, or give --backup",
            backup.name()
        ),
        NoChoice::None => anyhow!("{title} has no completed backup"),
    })
}

#[cfg(test)]
mod tests {
    use ashlar_api::keys::annotation;
    use ashlar_planner::LATEST;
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
        newest(&Vec::from_iter(all), "shop")
            .map_or_else(|error| error.to_string(), |choice| choice.backup.name().into())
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
    fn a_dump_is_chosen_only_if_there_is_nothing_else() {
        let dump = full("dump", 9, json!({"metadata": {"labels": {label::BACKUP_TYPE: "Selective"}}}));
        assert_eq!(chosen(&[full("files", 1, json!({})), dump.clone()]), "files");
        assert_eq!(chosen(&[dump]), "dump");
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
        let omitted = |all: &[Backup]| omitted_components(&Choice::of(&all[0], None), &Vec::from_iter(all));
        assert_eq!(omitted(&[of("cache"), of("removed")]), None);
        assert_eq!(
            omitted(&[of("cache"), of("db")]).as_deref(),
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
