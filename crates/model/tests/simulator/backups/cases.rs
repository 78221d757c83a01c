//! Particular cases, each run once and without random faults.

use anyhow::{Context, Result};
use ashlar_api::keys::{annotation, label};
use ashlar_model::{World, is_terminating, task, variable};
use ashlar_planner::{Key, Kind};
use ashlar_protocol::backup::{DESCRIPTION_FILE, Damage, FoundBackup, Span, TOO_FAR_BEHIND, env};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    API, POLICY, SCHEDULE, backup, cluster, condition, is_log, new_world, pass_hours, repo, secrets_made, with_log,
};
use crate::cases::{change, key};

fn running(desired: Value) -> Result<World> {
    let mut world = new_world()?;
    world.apply(&cluster(desired))?;
    world.settle()?;
    Ok(world)
}

fn get(world: &World, kind: Kind, name: &str) -> Value {
    world.server.get(&key(kind, name)).cloned().unwrap_or_default()
}

fn take(world: &mut World, name: &str) -> Result<()> {
    world.server.now += SignedDuration::from_secs(10);
    world.apply(&backup(name))?;
    world.settle()
}

fn stored(world: &World) -> Vec<&str> {
    let mut names = Vec::from_iter(world.workers.folders.iter().filter_map(|it| it.rsplit('/').next()));
    names.sort_unstable();
    names
}

fn log(world: &World) -> Value {
    world.server.list(Kind::Backup).map(|(_, it)| it.clone()).find(is_log).unwrap_or_default()
}

fn windows(world: &World) -> usize {
    log(world)["status"]["recoveryWindows"].as_array().map_or(0, Vec::len)
}

fn workers(world: &World, wanted: &str) -> Vec<Key> {
    world.server.list(Kind::Pod).filter(|(_, pod)| task(pod) == wanted).map(|(key, _)| key.clone()).collect()
}

fn remove_cluster(world: &mut World) -> Result<()> {
    world.server.delete(&key(Kind::Cluster, "db"));
    world.settle()
}

/// A Restore that has just ended, as its controller leaves it.
fn restored(world: &mut World, backup: &str, damage: Option<Damage>) -> Result<()> {
    world.server.now += SignedDuration::from_secs(10);
    let name = format!("restore-{}", world.server.version());
    let now = world.server.timestamp();
    let phase = if damage.is_some() { "Failed" } else { "Completed" };
    let message = damage.map(|it| format!("Pod worker: cannot read it; {it}. Remove the cause."));
    let status = json!({"phase": phase, "startTimestamp": now, "completionTimestamp": now, "message": message.unwrap_or_default()});
    let spec = json!({"backup": {"name": backup, "namespace": "default"}});
    world.apply(
        &json!({"apiVersion": API, "kind": "Restore", "metadata": {"name": name}, "spec": spec, "status": status}),
    )?;
    world.settle()?;
    world.server.delete(&key(Kind::Restore, &name));
    world.settle()
}

#[test]
fn a_namespace_goes_and_leaves_the_files_on_record_unless_its_cluster_is_wiped_out() -> Result<()> {
    for (policy, expected) in [("Delete", vec!["kept"]), ("WipeOut", vec![])] {
        let mut world = running(Value::Null)?;
        change(&mut world, |spec| spec["terminationPolicy"] = policy.into())?;
        take(&mut world, "kept")?;
        assert_eq!(get(&world, Kind::Backup, "kept")["metadata"]["annotations"]["helm.sh/resource-policy"], "keep");
        take(&mut world, "unwanted")?;
        world.server.delete(&key(Kind::Backup, "unwanted"));
        world.settle()?;
        world.server.delete_namespace("default");
        world.settle()?;
        assert_eq!(world.server.all().filter(|(key, _)| key.namespace == "default").count(), 0);
        assert_eq!(stored(&world), expected);
        let record = condition(world.server.get(&repo()).context("no BackupRepo")?, "LeftBehind");
        assert_eq!(record["message"].to_string().contains("ashlar.dev/import=/default"), policy == "Delete");
    }
    Ok(())
}

#[test]
fn an_import_names_a_namespace_that_is_gone_and_does_not_wait_for_it() -> Result<()> {
    let mut world = running(Value::Null)?;
    world.apply(&backup("kept"))?;
    let text = secrets_made(&mut world)?.into_iter().find_map(|(_, mut it)| it.remove(DESCRIPTION_FILE));
    let description = serde_json::from_str(&text.context("no description")?)?;
    let folder = world.workers.folders.first().context("no folder")?.clone();
    world.workers.found = vec![FoundBackup { folder, description, archive: None }];
    world.server.delete_namespace("default");
    world.settle()?;
    world.server.absent_namespaces.insert("default".into());
    for (desired, verdict) in [("all", "False"), ("/default", "True")] {
        world.server.edit(&repo(), |it| it["metadata"]["annotations"][annotation::IMPORT] = desired.into());
        world.settle()?;
        let repo = world.server.get(&repo()).context("no BackupRepo")?;
        assert_eq!(condition(repo, "Imported")["status"], verdict, "{repo}");
        assert!(workers(&world, "scan").is_empty());
        world.server.absent_namespaces.clear();
        world.server.now += SignedDuration::from_mins(1);
    }
    assert_eq!(get(&world, Kind::Backup, "kept")["status"]["phase"], "Completed");
    Ok(())
}

#[test]
fn a_namespace_does_not_wait_for_a_store_that_refuses_to_remove() -> Result<()> {
    let mut world = running(Value::Null)?;
    take(&mut world, "unwanted")?;
    world.server.edit(&repo(), |it| it["spec"]["credential"] = json!({"name": "absent"}));
    world.server.delete(&key(Kind::Backup, "unwanted"));
    world.settle()?;
    assert_eq!(get(&world, Kind::Backup, "unwanted")["status"]["waits"][0]["reason"], "MissingObject");
    world.server.delete_namespace("default");
    pass_hours(&mut world, 1)?;
    assert!(world.server.keys(Kind::Backup).is_empty());
    assert_eq!(world.server.get(&repo()).context("no BackupRepo")?["status"]["leftBehind"][0]["namespace"], "default");
    Ok(())
}

#[test]
fn the_volume_of_a_repository_outlives_its_claim_and_waits_for_the_next() -> Result<()> {
    let mut world = running(Value::Null)?;
    let spec = json!({"persistentVolumeClaimTemplate": "spec: {}"});
    world
        .apply(&json!({"apiVersion": API, "kind": "StorageProvider", "metadata": {"name": "bucket"}, "spec": spec}))?;
    world.settle()?;
    take(&mut world, "kept")?;
    let name = get(&world, Kind::Backup, "kept")["status"]["persistentVolumeClaimName"].take();
    let claim = key(Kind::PersistentVolumeClaim, name.as_str().context("no claim")?);
    let spec = json!({"persistentVolumeReclaimPolicy": "Delete", "claimRef": {"namespace": "default", "name": name, "uid": "old"}});
    let volume = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": spec});
    let volume = world.apply(&volume)?.context("no key")?;
    world.server.edit(&claim, |it| it["spec"]["volumeName"] = "disk".into());
    world.settle()?;
    world.server.delete_namespace("default");
    world.settle()?;
    world.server.edit(&volume, |it| it["status"] = json!({"phase": "Released"}));
    world.settle()?;
    let expected =
        json!({"persistentVolumeReclaimPolicy": "Retain", "claimRef": {"namespace": "default", "name": name}});
    assert_eq!(world.server.get(&volume).context("no volume")?["spec"], expected);
    assert!(world.server.get(&claim).is_none());
    world.apply(&cluster(Value::Null))?;
    take(&mut world, "next")?;
    assert_eq!(world.server.get(&claim).context("no claim")?["spec"]["volumeName"], "disk");
    Ok(())
}

#[test]
fn the_window_of_a_deleted_cluster_is_final_and_outlives_its_period_and_a_successor() -> Result<()> {
    let mut world = running(with_log())?;
    world.server.now += SignedDuration::from_secs(20);
    let deleted = world.server.timestamp();
    let db = key(Kind::Cluster, "db");
    let pod = key(Kind::Pod, "db-main-0");
    world.server.edit(&pod, |pod| pod["metadata"]["finalizers"] = json!(["example.com/flushing"]));
    // In a foreground deletion, the garbage collector begins with these objects.
    for key in [key(Kind::BackupPolicy, POLICY), key(Kind::BackupSchedule, SCHEDULE), db.clone()] {
        world.server.delete(&key);
    }
    world.settle()?;
    assert_eq!(workers(&world, "archive").len(), 1);
    world.server.edit(&pod, |pod| pod["metadata"]["finalizers"] = json!([]));
    world.settle_with(|world, _| {
        let log = log(world);
        let is_gone = world.server.get(&db).is_none();
        let is_final = log["status"]["recoveryWindows"][0]["end"].as_str() >= deleted.as_str();
        anyhow::ensure!(!is_gone || (is_final && condition(&log, "Flushed")["status"] == "True"), "{log}");
        Ok(())
    })?;
    let before = world.workers.folders.clone();
    assert_eq!(before.len(), 2);
    world.apply(&cluster(with_log()))?;
    (0..4).try_for_each(|_| pass_hours(&mut world, 24))?;
    assert!(world.workers.folders.is_superset(&before) && world.workers.folders.len() <= 6, "{:?}", stored(&world));
    let mut logs = world.server.list(Kind::Backup).filter(|(_, it)| is_log(it));
    assert!(logs.all(|(_, it)| it["status"]["recoveryWindows"][0].is_object()));
    Ok(())
}

#[test]
fn a_log_that_leaves_its_files_or_is_imported_gets_a_successor_in_another_folder() -> Result<()> {
    for is_imported in [false, true] {
        let mut world = running(with_log())?;
        let first = log(&world);
        let name = key(Kind::Backup, first["metadata"]["name"].as_str().context("no log")?);
        if is_imported {
            world.server.edit(&name, |it| {
                it["metadata"]["annotations"][annotation::ORIGIN] = "earlier".into();
                it["status"]["phase"] = "Completed".into();
            });
        } else {
            world.server.edit(&name, |it| {
                it["spec"]["deletionPolicy"] = "Retain".into();
                it["metadata"]["finalizers"] = json!([first["metadata"]["finalizers"][0], "example.com/slow"]);
            });
            world.server.delete(&name);
        }
        world.settle()?;
        let logs = world.server.list(Kind::Backup).filter(|(_, it)| is_log(it) && it["status"]["phase"] == "Running");
        let paths = Vec::from_iter(logs.map(|(_, it)| &it["status"]["path"]));
        assert!(paths.len() == 1 && *paths[0] != first["status"]["path"], "{paths:?}");
        assert!(world.workers.folders.iter().any(|it| first["status"]["path"] == it.as_str()));
    }
    Ok(())
}

#[test]
fn a_database_that_goes_without_a_flush_says_so() -> Result<()> {
    let mut world = running(with_log())?;
    world.workers.archives = false;
    remove_cluster(&mut world)?;
    assert_eq!(condition(&log(&world), "Flushed")["status"], "False");
    assert!(log(&world)["status"]["message"].to_string().contains("may be missing"));
    Ok(())
}

#[test]
fn a_backup_that_fails_verification_or_is_damaged_replaces_no_good_one() -> Result<()> {
    let mut world = running(Value::Null)?;
    world.workers.failure = |pod| (task(pod) == "restore").then(|| "it does not start".into());
    for name in ["a-oldest", "b-good", "c-damaged"] {
        take(&mut world, name)?;
    }
    let path = get(&world, Kind::Backup, "c-damaged")["status"]["path"].take();
    restored(&mut world, "c-damaged", Some(Damage::File(format!("{}/data.zst", path.as_str().context("no path")?))))?;
    let mut doubted = backup("d-refuted");
    doubted["metadata"]["annotations"] = json!({annotation::VERIFY: "true"});
    world.apply(&doubted)?;
    world.settle()?;
    assert_eq!(condition(&get(&world, Kind::Backup, "c-damaged"), "Ready")["status"], "False");
    assert_eq!(condition(&get(&world, Kind::Backup, "d-refuted"), "Verified")["status"], "False");
    pass_hours(&mut world, 2)?;
    assert_eq!(stored(&world), ["b-good", "d-refuted"]);
    Ok(())
}

#[test]
fn a_window_leaves_out_what_a_restore_has_found_damaged_until_one_succeeds() -> Result<()> {
    let mut world = running(with_log())?;
    let (start, name): (Timestamp, _) = (world.server.now, log(&world)["metadata"]["name"].take());
    let name = name.as_str().context("no log")?;
    let minutes = |count| start + SignedDuration::from_mins(count);
    change(&mut world, |spec| spec["backup"] = Value::Null)?;
    change(&mut world, |spec| spec["backup"] = with_log())?;
    pass_hours(&mut world, 1)?;
    change(&mut world, |spec| spec["backup"] = Value::Null)?;
    let whole = log(&world)["status"]["recoveryWindows"].take();

    restored(&mut world, name, Some(Damage::MissingLog(Span { start: minutes(20), end: minutes(21) })))?;
    assert_eq!(log(&world)["status"]["recoveryWindows"][0]["end"], format!("{:.0}", minutes(20)));
    restored(&mut world, name, None)?;
    assert_eq!(log(&world)["status"]["recoveryWindows"], whole);

    let base = world.workers.folders.iter().find(|it| it.contains("-full-")).context("no base")?.clone();
    restored(&mut world, name, Some(Damage::File(format!("{base}/data.zst"))))?;
    assert_eq!(windows(&world), 0);
    // The schedule makes another.
    change(&mut world, |spec| spec["backup"] = with_log())?;
    (0..2).try_for_each(|_| pass_hours(&mut world, 1))?;
    assert_eq!(windows(&world), 1);
    Ok(())
}

#[test]
fn a_step_that_makes_no_progress_says_so() -> Result<()> {
    let mut world = running(Value::Null)?;
    world.workers.stalls = |pod| task(pod) == "take";
    take(&mut world, "slow")?;
    let backup = get(&world, Kind::Backup, "slow");
    assert_eq!(backup["status"]["waits"][0]["reason"], "Stalled", "{backup}");
    Ok(())
}

#[test]
fn the_worker_of_an_archive_on_a_lost_node_is_replaced() -> Result<()> {
    let mut world = running(with_log())?;
    let lost = workers(&world, "archive").pop().context("no worker")?;
    world.server.edit(&lost, |pod| {
        // No kubelet is there to remove the pod.
        pod["spec"]["nodeName"] = "far".into();
        pod["metadata"]["finalizers"] = json!(["example.com/kubelet"]);
    });
    let status = json!({"conditions": [{"type": "Ready", "status": "Unknown"}]});
    world.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "far"}, "status": status}))?;
    pass_hours(&mut world, 1)?;
    let mut both = workers(&world, "archive");
    assert!(both.len() == 2 && world.server.get(&lost).is_some_and(is_terminating));
    assert_eq!(condition(&log(&world), "Ready")["status"], "True");
    world.server.edit(&lost, |pod| pod["metadata"]["finalizers"] = json!([]));
    world.settle()?;
    both.retain(|key| *key != lost);
    assert_eq!(workers(&world, "archive"), both);
    Ok(())
}

#[test]
fn the_worker_of_an_archive_is_replaced_with_its_repository() -> Result<()> {
    let mut world = running(with_log())?;
    let old = world.server.get(&repo()).context("no BackupRepo")?.clone();
    let before = workers(&world, "archive");
    world.server.delete(&repo());
    world.server.edit(&repo(), |it| it["metadata"]["finalizers"] = json!([]));
    world.settle()?;
    let metadata = json!({"name": "main", "annotations": old["metadata"]["annotations"]});
    world.apply(&json!({"apiVersion": API, "kind": "BackupRepo", "metadata": metadata, "spec": old["spec"]}))?;
    world.settle()?;
    let after = workers(&world, "archive");
    assert!(after.len() == 1 && after != before, "{after:?}");
    Ok(())
}

#[test]
fn a_backup_goes_to_the_fallback_when_its_replica_is_behind() -> Result<()> {
    let mut world = running(Value::Null)?;
    change(&mut world, |spec| spec["componentSpecs"][0]["replicas"] = 2.into())?;
    let pod = |name: &str| json!({"matchLabels": {label::INSTANCE: "db", label::POD: name}});
    world.server.edit(&key(Kind::BackupPolicy, POLICY), |policy| {
        policy["metadata"]["annotations"][annotation::UNSYNCED] = "true".into();
        policy["spec"]["target"]["podSelector"] = pod("db-main-1");
        policy["spec"]["target"]["podSelector"]["fallbackLabelSelector"] = pod("db-main-0");
    });
    world.workers.failure = |pod| {
        (variable(pod, "DP_TARGET_POD_NAME") == "db-main-1" && !variable(pod, env::FOLDER).is_empty())
            .then(|| TOO_FAR_BEHIND.into())
    };
    take(&mut world, "tonight")?;
    let status = get(&world, Kind::Backup, "tonight")["status"].take();
    assert_eq!([&status["phase"], &status["actions"][0]["targetPodName"]], ["Completed", "db-main-0"]);
    Ok(())
}

#[test]
fn a_log_brings_its_full_backups_and_an_edit_of_the_cluster_keeps_the_schedules_own() -> Result<()> {
    let mut world = running(json!({"method": "full", "pitrEnabled": true}))?;
    assert_eq!(windows(&world), 1);
    world.server.edit(&key(Kind::BackupSchedule, SCHEDULE), |it| {
        it["spec"]["schedules"][0]["verify"] = true.into();
        it["spec"]["startingDeadlineMinutes"] = 9.into();
    });
    change(&mut world, |spec| spec["backup"]["cronExpression"] = "0 3 * * *".into())?;
    let spec = get(&world, Kind::BackupSchedule, SCHEDULE)["spec"].take();
    let full = &spec["schedules"][0];
    assert_eq!(
        json!([full["cronExpression"], full["verify"], spec["startingDeadlineMinutes"]]),
        json!(["0 3 * * *", true, 9])
    );
    Ok(())
}

#[test]
fn built_in_methods_are_for_every_revision_with_a_driver_and_no_other() -> Result<()> {
    let mut world = new_world()?;
    let mut definition = world.server.list(Kind::ComponentDefinition).next().context("none")?.1["spec"].clone();
    for (name, command) in
        [("ledger-2", definition["runtime"]["containers"][0]["command"].clone()), ("ledger-3", json!(["sh"]))]
    {
        definition["runtime"]["containers"][0]["command"] = command;
        let metadata = json!({"name": name});
        world.apply(&json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": "ComponentDefinition", "metadata": metadata, "spec": definition}))?;
    }
    world.settle()?;
    let (_, template) = world.server.list(Kind::BackupPolicyTemplate).next().context("none")?;
    assert_eq!(template["status"]["matchedCompDefs"], json!(["ledger-1", "ledger-2"]));
    Ok(())
}
