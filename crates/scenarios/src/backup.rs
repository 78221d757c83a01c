//! How long Backups are kept.

use ashlar_planner::Kind;
use insta::assert_snapshot;
use jiff::SignedDuration;
use serde_json::json;

use crate::built_in;
use crate::scenario::{Scenario, object};

const POLICY: &str = "cache-redis-backup-policy";

/// The Redis `cache`, whose BackupPolicy retains the latest Backup.
fn running() -> Scenario {
    let mut s = built_in::installed();
    s.apply_yaml(built_in::DEFAULT_REPOSITORY);
    s.apply_yaml(include_str!("../../../examples/redis.yaml"));
    s.expect_running("cache");
    s.patch(Kind::BackupPolicy, POLICY, json!({"spec": {"retentionPolicy": "retainLatestBackup"}}));
    s
}

#[track_caller]
fn back_up(s: &mut Scenario, name: &str) {
    s.world.server.now += SignedDuration::from_mins(1);
    s.apply(&object(Kind::Backup, name, json!({"spec": {"backupPolicyName": POLICY, "backupMethod": "datafile"}})));
    s.settle();
    let status = &s.get(Kind::Backup, name)["status"];
    assert_eq!(status["phase"], "Completed", "{status:#}");
}

fn expire(s: &mut Scenario, name: &str) {
    s.patch(Kind::Backup, name, json!({"spec": {"retentionPeriod": "1s"}}));
}

#[test]
fn the_latest_backup_outlives_its_period_and_its_cluster() {
    let mut s = running();
    back_up(&mut s, "older");
    back_up(&mut s, "newer");
    s.delete(Kind::Cluster, "cache");
    s.settle();
    assert!(s.find(Kind::BackupPolicy, POLICY).is_none());

    expire(&mut s, "newer");
    expire(&mut s, "older");
    s.step("The Cluster is gone, and both Backups expire");
    assert_eq!(s.names(Kind::Backup), ["newer"]);
    assert!(s.get(Kind::Backup, "newer")["status"]["waits"].to_string().contains("latest"));

    s.delete(Kind::Backup, "newer");
    s.step("The user deletes the last Backup");
    assert!(s.names(Kind::Backup).is_empty() && s.world.workers.folders.is_empty());
    assert_snapshot!(s.transcript);
}

#[test]
fn an_expired_backup_goes_once_it_has_a_successor_and_wipe_out_takes_the_rest() {
    let mut s = running();
    back_up(&mut s, "first");
    expire(&mut s, "first");
    s.settle();
    assert_eq!(s.names(Kind::Backup), ["first"]);
    back_up(&mut s, "second");
    assert_eq!(s.names(Kind::Backup), ["second"]);
    assert_eq!(s.world.workers.folders.len(), 1);

    s.set(Kind::Cluster, "cache", "/spec/terminationPolicy", json!("WipeOut"));
    s.delete(Kind::Cluster, "cache");
    s.settle();
    assert!(s.names(Kind::Backup).is_empty() && s.world.workers.folders.is_empty());
}
