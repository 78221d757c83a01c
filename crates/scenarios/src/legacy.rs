//! The manifests of KubeBlocks 0.8 and 0.9, and the names that other releases' manifests carry.

use ashlar_planner::Kind;
use jiff::SignedDuration;
use serde_json::{Value, json};

use crate::built_in;
use crate::scenario::{Scenario, condition, key, merged, object, parse, text};

const CLUSTER: &str = include_str!("../../../tests/live/legacy/cluster.yaml");
const SECRET: &str = "old-conn-credential";

fn old(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "apps.kubeblocks.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn running(spec: Value) -> Scenario {
    let mut s = built_in::installed();
    s.apply_yaml(built_in::DEFAULT_REPOSITORY);
    s.apply(&merged(parse(CLUSTER).remove(0), json!({"spec": spec})));
    s.expect_running("old");
    s
}

/// Runs an old request for the Cluster `old`, and returns its status.
fn request(s: &mut Scenario, name: &str, kind: &str, spec: Value) -> Value {
    s.world.server.now += SignedDuration::from_mins(1);
    s.apply(&old("OpsRequest", name, merged(json!({"clusterRef": "old", "type": kind}), spec)));
    s.settle();
    s.get(Kind::LegacyOpsRequest, name)["status"].clone()
}

#[track_caller]
fn succeeds(s: &mut Scenario, name: &str, kind: &str, spec: Value) {
    let status = request(s, name, kind, spec);
    assert_eq!(status["phase"], "Succeed", "{status:#}");
}

fn restart() -> Value {
    json!({"restart": [{"componentName": "postgresql"}]})
}

fn message<'a>(s: &'a Scenario, kind: Kind, name: &str, of: &str) -> &'a str {
    text(&condition(s.get(kind, name), of)["message"])
}

#[test]
fn an_old_cluster_gets_its_secret_and_service_and_keeps_its_spec() {
    let mut s = running(json!({}));
    assert_eq!(s.get(Kind::Cluster, "old")["spec"], parse(CLUSTER)[0]["spec"]);
    assert_eq!(s.get(Kind::Cluster, "old")["metadata"]["labels"], parse(CLUSTER)[0]["metadata"]["labels"]);
    assert_eq!(s.password(SECRET), s.password("old-postgresql-account-postgres"));
    assert_eq!(s.get(Kind::Service, "old-postgresql")["spec"]["selector"]["kubeblocks.io/role"], "primary");
    assert_eq!(s.get(Kind::Pod, "old-postgresql-0")["spec"]["tolerations"][0]["key"], "databases");
    assert!(message(&s, Kind::Cluster, "old", "FieldsIgnored").contains("spec.componentSpecs[0].switchPolicy"));

    s.delete(Kind::Secret, SECRET);
    s.expect_running("old");
    assert_eq!(s.password(SECRET), s.password("old-postgresql-account-postgres"));
}

#[test]
fn the_secret_and_service_outlive_a_conversion_by_hand() {
    let mut s = running(json!({}));
    let uids = |s: &Scenario| [s.uids(Kind::Secret), s.uids(Kind::Service), s.uids(Kind::Pod)];
    let before = uids(&s);
    s.apply_yaml(&CLUSTER.replace("clusterDefinitionRef", "clusterDef"));
    s.expect_running("old");
    assert!(s.get(Kind::Cluster, "old")["spec"]["clusterDefinitionRef"].is_null());
    assert_eq!(uids(&s), before);

    s.delete(Kind::Secret, SECRET);
    s.expect_running("old");
    assert!(s.find(Kind::Secret, SECRET).is_none() && s.find(Kind::Service, "old-postgresql").is_none());
}

#[test]
fn halt_keeps_everything_until_the_policy_changes() {
    let mut s = running(json!({}));
    succeeds(&mut s, "again", "Restart", restart());
    let claims = s.uids(Kind::PersistentVolumeClaim);
    s.delete(Kind::Cluster, "old");
    s.expect_wait("old", "DeletionBlocked Cluster old", "DoNotTerminate");
    assert_eq!(s.uids(Kind::PersistentVolumeClaim), claims);
    assert!(message(&s, Kind::Cluster, "old", "Notice").contains("Halt"));

    s.set(Kind::Cluster, "old", "/spec/terminationPolicy", json!("Delete"));
    s.settle();
    s.assert_nothing_left("old");
    assert!(
        [Kind::LegacyOpsRequest, Kind::OpsRequest, Kind::ServiceAccount].iter().all(|kind| s.names(*kind).is_empty())
    );
}

#[test]
fn a_secret_that_the_user_made_is_never_written() {
    let mut s = built_in::installed();
    s.apply(&object(Kind::Secret, SECRET, json!({"stringData": {"password": "chosen"}})));
    s.apply_yaml(CLUSTER);
    s.expect_wait("old", "NameTaken Secret old-conn-credential", "password");
    s.change("old", "systemAccounts", json!([{"name": "postgres", "secretRef": {"name": SECRET}}]));
    s.expect_running("old");
    assert_eq!([s.password(SECRET), s.password("old-postgresql-account-postgres")], ["chosen", "chosen"]);
}

#[test]
fn old_requests_change_only_their_own_fields() {
    let mut s = running(json!({"clusterVersionRef": "postgresql-18.1.0"}));
    let mut expected = s.get(Kind::Cluster, "old")["spec"].clone();
    succeeds(
        &mut s,
        "grow",
        "HorizontalScaling",
        json!({"horizontalScaling": [{"componentName": "postgresql", "replicas": 3}]}),
    );
    succeeds(&mut s, "newer", "Upgrade", json!({"upgrade": {"clusterVersionRef": "postgresql-18.4.0"}}));
    expected["componentSpecs"][0]["replicas"] = 3.into();
    expected["componentSpecs"][0]["serviceVersion"] = "18.4.0".into();
    assert_eq!(s.get(Kind::Cluster, "old")["spec"], expected);

    let role = |s: &Scenario, pod: &str| s.get(Kind::Pod, pod)["metadata"]["labels"]["kubeblocks.io/role"].clone();
    let candidate = s.names(Kind::Pod).into_iter().rfind(|pod| role(&s, pod) == "secondary").unwrap().to_owned();
    let to = |pod: &str| json!({"switchover": [{"componentName": "postgresql", "instanceName": pod}]});
    succeeds(&mut s, "named", "Switchover", to(&candidate));
    assert_eq!(role(&s, &candidate), "primary");
    succeeds(&mut s, "any", "Switchover", to("*"));
    assert_eq!(role(&s, &candidate), "secondary");
}

#[test]
fn shards_in_the_old_list_are_scaled_there() {
    let mut s = built_in::installed();
    let shards =
        json!([{"name": "shard", "shards": 3, "template": {"componentDef": "redis-cluster-7", "replicas": 1}}]);
    s.apply(&old("Cluster", "old", json!({"terminationPolicy": "Delete", "shardingSpecs": shards})));
    s.expect_running("old");
    succeeds(
        &mut s,
        "grow",
        "HorizontalScaling",
        json!({"horizontalScaling": [{"componentName": "shard", "shards": 4}]}),
    );
    let spec = &s.get(Kind::Cluster, "old")["spec"];
    assert!(spec["shardingSpecs"][0]["shards"] == 4 && spec["shardings"].is_null(), "{spec}");
    assert_eq!(s.names(Kind::Component).len(), 4);
}

#[test]
fn an_old_request_runs_once_and_goes_with_its_successor() {
    let mut s = running(json!({}));
    succeeds(&mut s, "again", "Restart", restart());
    let pods = s.uids(Kind::Pod);
    succeeds(&mut s, "again", "Restart", restart());
    s.delete(Kind::OpsRequest, "again");
    s.settle();
    assert!(s.names(Kind::LegacyOpsRequest).is_empty() && s.names(Kind::OpsRequest).is_empty());
    assert_eq!(s.uids(Kind::Pod), pods);

    succeeds(&mut s, "again", "Restart", restart());
    let pods = s.uids(Kind::Pod);
    s.delete(Kind::LegacyOpsRequest, "again");
    succeeds(&mut s, "again", "Restart", restart());
    assert_ne!(s.uids(Kind::Pod), pods);
    s.delete(Kind::LegacyOpsRequest, "again");
    s.settle();
    assert!(s.find(Kind::OpsRequest, "again").is_none());
}

#[test]
fn a_converted_request_that_gitops_applies_outlives_the_old_one() {
    let mut s = running(json!({}));
    succeeds(&mut s, "again", "Restart", restart());
    let pods = s.uids(Kind::Pod);
    s.patch(Kind::OpsRequest, "again", json!({"metadata": {"labels": {"kustomize.toolkit.fluxcd.io/name": "db"}}}));
    s.delete(Kind::LegacyOpsRequest, "again");
    s.settle();
    assert_eq!(s.get(Kind::OpsRequest, "again")["status"]["phase"], "Succeed");
    assert_eq!(request(&mut s, "again", "Restart", restart())["phase"], "Failed");
    assert_eq!(s.uids(Kind::Pod), pods);
}

#[test]
fn a_request_that_its_old_one_has_not_recorded_does_not_start() {
    let mut s = running(json!({}));
    let pods = s.uids(Kind::Pod);
    let spec = merged(json!({"clusterName": "old", "type": "Restart"}), restart());
    s.apply(&old("OpsRequest", "again", spec.clone()));
    s.world.server.edit(&key(Kind::LegacyOpsRequest, "again"), |old| old["status"] = json!({"phase": "Failed"}));
    let annotations = json!({"ashlar.dev/legacy-request": s.uid(Kind::LegacyOpsRequest, "again")});
    s.apply(&object(Kind::OpsRequest, "again", json!({"metadata": {"annotations": annotations}, "spec": spec})));
    s.settle();
    assert_eq!(s.get(Kind::OpsRequest, "again")["status"]["phase"], "Pending");
    assert_eq!(s.uids(Kind::Pod), pods);
}

#[test]
fn an_old_request_is_cancelled_and_never_takes_anothers_name() {
    let mut s = running(json!({}));
    let waiting = merged(restart(), json!({"clusterRef": "later", "ttlSecondsBeforeAbort": 36_000}));
    assert_eq!(request(&mut s, "waiting", "Restart", waiting)["phase"], "Pending");
    s.patch(Kind::LegacyOpsRequest, "waiting", json!({"spec": {"cancel": true}}));
    s.settle();
    assert_eq!(s.get(Kind::OpsRequest, "waiting")["spec"]["cancel"], true);

    s.apply(&object(Kind::OpsRequest, "taken", json!({"spec": {"clusterName": "old", "type": "Start"}})));
    let status = request(&mut s, "taken", "Restart", restart());
    assert!(status["phase"] == "Failed" && text(&status["message"]).contains("another name"), "{status}");
}

#[test]
fn wal_g_runs_as_our_methods_and_a_restore_keeps_the_secret() {
    let backup = json!({"method": "wal-g", "pitrEnabled": true, "continuousMethod": "wal-g-archive"});
    let mut s = running(json!({"backup": backup}));
    assert!(message(&s, Kind::Cluster, "old", "Notice").contains("wal-g-archive runs as archive-wal"));
    assert!(s.world.server.list(Kind::Backup).any(|(_, backup)| backup["spec"]["backupMethod"] == "archive-wal"));

    succeeds(&mut s, "full", "Backup", json!({"backupSpec": {"backupName": "full"}}));
    assert!(message(&s, Kind::Backup, "full", "Notice").contains("wal-g runs as pg-basebackup"));
    succeeds(
        &mut s,
        "more",
        "Backup",
        json!({"backupSpec": {"backupName": "more", "backupMethod": "wal-g-incremental"}}),
    );
    assert_eq!(s.get(Kind::Backup, "more")["status"]["parentBackupName"], "full");

    succeeds(&mut s, "copy", "Restore", json!({"clusterRef": "copy", "restoreSpec": {"backupName": "full"}}));
    assert!(s.get(Kind::Cluster, "copy")["spec"]["clusterDefinitionRef"].is_null());
    assert_eq!(s.password("copy-conn-credential"), s.password("copy-postgresql-account-postgres"));
}

#[test]
fn a_built_in_definition_stands_in_for_one_that_is_not_installed() {
    for (asked, version, words) in
        [("mysql-8.0-1.0.1", "8.0.39", "not installed"), ("apecloud-mysql", "8.0.30", "Raft")]
    {
        let mut s = built_in::installed();
        let component = json!({"name": "mysql", "componentDef": asked, "serviceVersion": version});
        s.apply(&object(
            Kind::Cluster,
            "db",
            json!({"spec": {"terminationPolicy": "Delete", "componentSpecs": [component]}}),
        ));
        s.expect_running("db");
        let chosen = &s.get(Kind::Cluster, "db")["status"]["components"]["mysql"];
        assert!(text(&chosen["compDef"]).starts_with("mysql-8.0-") && chosen["serviceVersion"] == version, "{chosen}");
        assert!(message(&s, Kind::Cluster, "db", "Notice").contains(words));
        s.change("db", "componentDef", json!("mysql-5.7-1.0.1"));
        s.expect_wait("db", "MissingObject ComponentDefinition mysql-5.7-1.0.1", "no definition");
    }
}
