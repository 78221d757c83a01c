//! Chains of increments, restores in place, and the manifest that restores whatever its BackupRepo has.

use ashlar_model::task;
use ashlar_planner::Kind;
use jiff::SignedDuration;
use serde_json::{Value, json};

use crate::built_in;
use crate::scenario::{Scenario, condition, key, merged, object, parse, text};

const CLAIM: &str = "data-pg-postgresql-0";

fn manifest(spec: Value) -> Value {
    let mut cluster = parse(include_str!("../../../examples/postgresql.yaml")).remove(0);
    cluster["spec"]["componentSpecs"][0]["replicas"] = 1.into();
    merged(cluster, json!({"spec": spec}))
}

fn running(spec: Value) -> Scenario {
    let mut s = built_in::installed();
    s.apply_yaml(built_in::DEFAULT_REPOSITORY);
    s.apply(&manifest(spec));
    s.expect_running("pg");
    s
}

fn back_up(s: &mut Scenario, name: &str, method: &str) -> Value {
    s.world.server.now += SignedDuration::from_mins(1);
    s.apply(&object(
        Kind::Backup,
        name,
        json!({"spec": {"backupPolicyName": "pg-postgresql-backup-policy", "backupMethod": method}}),
    ));
    s.settle();
    s.get(Kind::Backup, name)["status"].clone()
}

#[test]
fn a_chain_stays_whole_until_its_last_increment_goes() {
    let mut s = running(json!({}));
    assert!(back_up(&mut s, "alone", "pg-basebackup-inc")["parentBackupName"].is_null());
    s.delete(Kind::Backup, "alone");
    back_up(&mut s, "full", "pg-basebackup");
    back_up(&mut s, "first", "pg-basebackup-inc");
    let second = back_up(&mut s, "second", "pg-basebackup-inc");
    assert_eq!([&second["parentBackupName"], &second["baseBackupName"]], ["first", "full"]);

    s.delete(Kind::Backup, "first");
    for name in ["full", "second"] {
        s.patch(Kind::Backup, name, json!({"spec": {"retentionPeriod": "1s"}}));
    }
    s.settle();
    assert_eq!(s.world.workers.folders.len(), 3);
    back_up(&mut s, "next", "pg-basebackup");
    assert_eq!((s.names(Kind::Backup), s.world.workers.folders.len()), (vec!["next"], 1));
}

#[test]
fn an_increment_does_not_build_on_a_backup_with_another_passphrase() {
    let mut s = running(json!({}));
    back_up(&mut s, "full", "pg-basebackup");
    s.apply(&object(Kind::Secret, "key", json!({"data": {"passphrase": "c2VzYW1l"}})));
    s.patch(Kind::Cluster, "pg", json!({"metadata": {"annotations": {"ashlar.dev/backup-passphrase": "key"}}}));
    s.settle();
    let status = back_up(&mut s, "increment", "pg-basebackup-inc");
    assert!(status["phase"] == "Completed" && status["parentBackupName"].is_null(), "{status}");
}

#[test]
fn a_snapshot_without_a_class_fails_and_says_so() {
    let status = back_up(&mut running(json!({})), "snapshot", "volume-snapshot");
    assert!(text(&status["failureReason"]).contains("no VolumeSnapshotClass"), "{status}");
}

#[test]
fn the_manifest_for_gitops_starts_empty_only_without_a_backup() {
    let repo = &parse(built_in::DEFAULT_REPOSITORY).pop().unwrap()["metadata"]["name"];
    let spec = json!({"restore": {"source": {"apiGroup": "dataprotection.kubeblocks.io", "kind": "BackupRepo", "name": repo}}});
    let mut s = running(spec.clone());
    let reason = |s: &Scenario| condition(s.get(Kind::Cluster, "pg"), "Restore")["reason"].clone();
    let recreate = |s: &mut Scenario| {
        s.delete(Kind::Cluster, "pg");
        s.settle();
        s.apply(&manifest(spec.clone()));
    };
    assert_eq!(reason(&s), "NoBackup");

    back_up(&mut s, "today", "pg-basebackup");
    recreate(&mut s);
    s.expect_running("pg");
    assert!(
        reason(&s) == "Restored" && s.get(Kind::PersistentVolumeClaim, CLAIM).to_string().contains("default/today")
    );

    s.change("pg", "persistentVolumeClaimRetentionPolicy", json!({"whenDeleted": "Retain"}));
    s.settle();
    let claim = s.uid(Kind::PersistentVolumeClaim, CLAIM);
    recreate(&mut s);
    s.expect_running("pg");
    assert_eq!((reason(&s), s.uid(Kind::PersistentVolumeClaim, CLAIM)), ("NotNew".into(), claim));

    let damaged = json!({"type": "Intact", "status": "False", "reason": "Damaged", "message": "", "lastTransitionTime": s.world.server.timestamp()});
    s.world.server.edit(&key(Kind::Backup, "today"), |backup| backup["status"]["conditions"] = json!([damaged]));
    recreate(&mut s);
    s.expect_wait("pg", "BackupFailed Backup today", "there is no good backup");
    assert!(s.names(Kind::Component).is_empty());
}

/// Gives each bound PVC a PersistentVolume, and binds each PVC that its volume names.
fn bind_volumes(s: &mut Scenario) {
    for key in s.world.server.keys(Kind::PersistentVolumeClaim) {
        let claim = s.world.server.get(&key).unwrap().clone();
        let uid = &claim["metadata"]["uid"];
        match claim["spec"]["volumeName"].as_str() {
            None if claim["status"]["phase"] == "Bound" => {
                let name = format!("pvc-{}", text(uid));
                let spec = json!({"claimRef": {"name": key.name, "uid": uid}, "capacity": claim["status"]["capacity"]});
                s.apply(&object(Kind::PersistentVolume, &name, json!({"spec": spec})));
                s.world.server.edit(&key, |claim| claim["spec"]["volumeName"] = name.into());
            }
            Some(name) if s.get(Kind::PersistentVolume, name)["spec"]["claimRef"]["name"] == key.name => {
                s.world.server.edit(&key, |claim| claim["status"]["phase"] = "Bound".into());
            }
            _ => {}
        }
    }
    s.settle();
}

fn volume_of(s: &Scenario, claim: &str) -> Value {
    s.get(Kind::PersistentVolumeClaim, claim)["spec"]["volumeName"].clone()
}

/// Returns the Cluster's volume. The request then waits for the PVC that keeps that volume to be bound.
fn begin_in_place(s: &mut Scenario) -> Value {
    back_up(s, "today", "pg-basebackup");
    bind_volumes(s);
    let old = volume_of(s, CLAIM);
    request_in_place(s, "back");
    assert_eq!(s.get(Kind::OpsRequest, "back")["status"]["inPlace"]["step"], "MovingVolumes");
    old
}

fn request_in_place(s: &mut Scenario, name: &str) {
    let spec = json!({"clusterName": "pg", "type": "Restore", "restore": {"backupName": "today", "inPlace": true}});
    s.apply(&object(Kind::OpsRequest, name, json!({"spec": spec})));
    s.settle();
}

#[test]
fn a_restore_in_place_keeps_the_old_volume() {
    let mut s = running(json!({}));
    let old = begin_in_place(&mut s);
    s.world.restart_operator();
    bind_volumes(&mut s);
    let status = s.get(Kind::OpsRequest, "back")["status"].clone();
    assert_eq!(status["phase"], "Succeed", "{status:#}");
    s.expect_running("pg");
    assert!(s.get(Kind::PersistentVolumeClaim, CLAIM).to_string().contains("default/today"));

    let superseded =
        |name: &&str| s.get(Kind::Backup, name)["metadata"]["annotations"]["ashlar.dev/superseded"].is_string();
    let (earlier, later): (Vec<_>, Vec<_>) = s.names(Kind::Backup).into_iter().partition(superseded);
    assert!(
        earlier == ["today"] && s.get(Kind::Backup, later[0])["status"]["clusterHistory"][0]["wasRestored"] == true
    );

    s.set(Kind::Cluster, "pg", "/spec/terminationPolicy", json!("WipeOut"));
    s.delete(Kind::Cluster, "pg");
    s.settle();
    assert_eq!(volume_of(&s, text(&status["inPlace"]["oldVolumes"][0]["keptClaimName"])), old);
}

#[test]
fn a_restore_in_place_that_is_deleted_or_fails_gives_the_old_volume_back() {
    for moment in ["moving", "filling", "failing"] {
        let mut s = running(json!({}));
        s.world.workers.stalls = if moment == "filling" { |pod| task(pod) == "restore" } else { |_| false };
        s.world.workers.failure = |pod| (task(pod) == "restore").then(|| "it is no good".into());
        let old = begin_in_place(&mut s);
        if moment != "moving" {
            bind_volumes(&mut s);
        }
        if moment != "failing" {
            s.delete(Kind::OpsRequest, "back");
        }
        s.settle();
        bind_volumes(&mut s);
        s.expect_running("pg");
        assert_eq!((volume_of(&s, CLAIM), s.names(Kind::PersistentVolumeClaim)), (old, vec![CLAIM]), "{moment}");
        let phase = s.find(Kind::OpsRequest, "back").map(|request| text(&request["status"]["phase"]));
        assert_eq!(phase, (moment == "failing").then_some("Failed"));
    }
}

#[test]
fn a_cluster_whose_old_volume_was_deleted_stays_stopped_until_it_is_restored_again() {
    let mut s = running(json!({}));
    s.world.workers.stalls = |pod| task(pod) == "restore";
    let old = begin_in_place(&mut s);
    bind_volumes(&mut s);
    s.delete(Kind::PersistentVolume, text(&old));
    s.patch(Kind::OpsRequest, "back", json!({"spec": {"cancel": true}}));
    s.expect_wait("pg", "RestoreFailed OpsRequest back", "stays stopped");
    assert!(s.find(Kind::Pod, "pg-postgresql-0").is_none());

    s.world.workers.stalls = |_| false;
    request_in_place(&mut s, "again");
    s.expect_running("pg");
    assert!(s.get(Kind::PersistentVolumeClaim, CLAIM).to_string().contains("default/today"));
}

#[test]
fn stopping_the_cluster_cancels_a_restore_in_place() {
    let mut s = running(json!({}));
    let old = begin_in_place(&mut s);
    s.change("pg", "stop", true.into());
    s.settle();
    bind_volumes(&mut s);
    assert_eq!((&s.get(Kind::OpsRequest, "back")["status"]["phase"], volume_of(&s, CLAIM)), (&json!("Cancelled"), old));
}
