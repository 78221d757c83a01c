//! How a Cluster is created, repaired, stopped and deleted.

use ashlar_planner::Kind;
use insta::assert_snapshot;
use serde_json::json;

use crate::scenario::{merged, object, text};
use crate::store;

#[test]
fn a_new_cluster_gets_its_vars_templates_and_accounts() {
    let mut s = store::installed();
    s.apply(&store::cluster("db", &[store::component(2, json!({}))]));
    s.step("The user creates a Cluster");
    assert_snapshot!(s.transcript);

    let config = &s.get(Kind::ConfigMap, "db-store-config")["data"]["store.conf"];
    assert_eq!(config, "peers db-store-0 db-store-1\ncache 33554432\n");
    assert_eq!(s.get(Kind::ConfigMap, "db-store-env")["data"]["LAST_POD"], "db-store-1");
    let admin = s.password("db-store-account-admin");
    let reader = s.password("db-store-account-reader");
    assert!(admin.len() >= 16 && reader.len() == 20);
    assert_eq!(s.calls("accountProvision", "KB_ACCOUNT_PASSWORD"), [&reader]);
    for change in s.world.server.log.iter().filter(|change| change.key.kind != Kind::Secret) {
        let json = change.object.to_string();
        assert!(!json.contains(&admin) && !json.contains(&reader), "{} shows a password", change.key);
    }
}

#[test]
fn everything_that_a_cluster_owns_comes_back_as_it_was() {
    let mut s = store::running(1);
    let password = s.password("db-store-account-admin");
    let pods = s.uids(Kind::Pod);
    let claims = s.uids(Kind::PersistentVolumeClaim);

    for (kind, name, content) in [
        (Kind::Service, "db-store-write", "/spec/selector"),
        (Kind::Service, "db-store-headless", "/spec/ports"),
        (Kind::ConfigMap, "db-store-env", "/data"),
        (Kind::ConfigMap, "db-store-config", "/data"),
        (Kind::Secret, "db-store-account-admin", "/data"),
        (Kind::Secret, "db-store-account-reader", "/data"),
        (Kind::RoleBinding, "kb-db-store", "/roleRef"),
        (Kind::ClusterRole, "kb-default-store", "/rules"),
    ] {
        let old = s.get(kind, name).clone();
        s.delete(kind, name);
        s.expect_running("db");
        assert_ne!(s.uid(kind, name), text(&old["metadata"]["uid"]));
        assert!(old.pointer(content).is_some() && old.pointer(content) == s.get(kind, name).pointer(content), "{name}");
    }
    s.set(Kind::Service, "db-store-write", "/spec/selector/kubeblocks.io~1role", json!("nobody"));
    s.expect_running("db");
    assert_eq!(s.get(Kind::Service, "db-store-write")["spec"]["selector"]["kubeblocks.io/role"], "primary");
    assert_eq!(s.uids(Kind::Pod), pods, "a repair has restarted the pod");

    for (kind, name) in [(Kind::Pod, "db-store-0"), (Kind::InstanceSet, "db-store"), (Kind::Component, "db-store")] {
        s.delete(kind, name);
        s.step(&format!("Someone deletes the {}", kind.name()));
        assert_eq!(s.get(Kind::Pod, "db-store-0")["metadata"]["labels"]["kubeblocks.io/role"], "primary");
        assert_eq!(s.uids(Kind::PersistentVolumeClaim), claims);
        assert_eq!(s.password("db-store-account-admin"), password);
    }
    assert_snapshot!(s.transcript);
}

#[test]
fn a_stop_keeps_the_data_and_a_stopped_cluster_can_be_deleted() {
    let mut s = store::running(1);
    let claims = s.uids(Kind::PersistentVolumeClaim);

    s.change("db", "stop", json!(true));
    s.step("The user stops the Cluster");
    assert!(s.names(Kind::Pod).is_empty() && s.find(Kind::Service, "db-store-write").is_some());

    s.change("db", "stop", json!(false));
    s.step("The user starts it");
    assert_eq!(s.uids(Kind::PersistentVolumeClaim), claims);

    s.change("db", "stop", json!(true));
    s.settle();
    s.delete(Kind::Cluster, "db");
    s.step("The user stops and deletes it, so that preTerminate has nowhere to run");
    s.assert_nothing_left("db");
    assert_snapshot!(s.transcript);
}

#[test]
fn deletion_follows_the_termination_policy() {
    let mut s = store::installed();
    for (name, policy) in [("guarded", "DoNotTerminate"), ("wiped", "WipeOut")] {
        let cluster = store::cluster(name, &[store::component(1, json!({}))]);
        s.apply(&merged(cluster, json!({"spec": {"terminationPolicy": policy}})));
        s.expect_running(name);
    }
    s.delete(Kind::Cluster, "guarded");
    s.delete(Kind::Cluster, "wiped");
    s.step("The user deletes both Clusters");
    s.expect_wait("guarded", "DeletionBlocked Cluster guarded", "DoNotTerminate");
    s.assert_nothing_left("wiped");

    s.refuse("preTerminate");
    s.set(Kind::Cluster, "guarded", "/spec/terminationPolicy", json!("Delete"));
    s.step("The user lifts the protection, and preTerminate fails");
    s.expect_wait("guarded", "ActionFailed Pod guarded-store-0", "the engine refuses");

    s.allow("preTerminate");
    s.step("preTerminate works again");
    s.assert_nothing_left("guarded");
    assert_snapshot!(s.transcript);
}

#[test]
fn retained_volumes_keep_their_accounts() {
    let mut s = store::installed();
    let retaining = json!({"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain"}});
    let cluster = store::cluster("db", &[store::component(1, retaining)]);
    s.apply(&cluster);
    s.expect_running("db");
    let password = s.password("db-store-account-admin");
    let claims = s.uids(Kind::PersistentVolumeClaim);

    s.delete(Kind::Cluster, "db");
    s.settle();
    assert!(s.names(Kind::Cluster).is_empty() && s.names(Kind::Pod).is_empty());
    s.apply(&cluster);
    s.expect_running("db");
    assert_eq!(s.uids(Kind::PersistentVolumeClaim), claims);
    assert_eq!(s.password("db-store-account-admin"), password);
}

#[test]
fn components_start_and_end_in_the_order_of_their_topology() {
    let mut s = store::installed();
    s.apply_yaml(
        "
apiVersion: apps.kubeblocks.io/v1
kind: ClusterDefinition
metadata: {name: tiers}
spec:
  topologies:
    - name: tiers
      default: true
      components: [{name: app, compDef: default-store}, {name: base, compDef: default-store}]
      orders: {provision: [base, app], terminate: [app, base]}
",
    );
    let components = ["app", "base"].map(|name| store::component(1, json!({"name": name, "componentDef": null})));
    s.apply(&merged(store::cluster("db", &components), json!({"spec": {"clusterDef": "tiers"}})));
    s.world.crashes = |_, _| true;
    s.step("The user creates a Cluster whose pods cannot start");
    assert_eq!(s.names(Kind::Component), ["db-base"]);

    s.world.crashes = |_, _| false;
    s.step("The pods can start");
    s.delete(Kind::Cluster, "db");
    s.step("The user deletes the Cluster");
    s.assert_nothing_left("db");
    assert_snapshot!(s.transcript);

    let log = &s.world.server.log;
    let app_gone = log.iter().position(|change| change.key.name == "db-app-0" && change.is_gone);
    let base_deleted =
        log.iter().position(|change| change.key.name == "db-base" && ashlar_model::is_terminating(&change.object));
    assert!(app_gone.unwrap() < base_deleted.unwrap());
}

#[test]
fn a_cluster_that_cannot_start_says_why_and_can_be_deleted() {
    let mut s = store::installed();
    s.add_default_storage_class();
    s.apply(&object(Kind::Node, "small", json!({"status": {"allocatable": {"memory": "1Gi"}}})));
    s.world.crashes = |_, _| true;
    for (changes, expected, words) in [
        (json!({}), "CrashLooping Pod db-store-0", "it cannot start"),
        (json!({"resources": {"limits": {"memory": "900Ti"}}}), "Unschedulable Pod db-store-0", "memory"),
        (json!({"serviceVersion": "9.9.9"}), "InvalidSpec ComponentDefinition default-store", "1.0.0"),
    ] {
        // A pod that has never been ready cannot run this.
        s.refuse("preTerminate");
        s.apply(&store::cluster("db", &[store::component(1, changes)]));
        s.expect_wait("db", expected, words);
        s.delete(Kind::Cluster, "db");
        s.step(&format!("The user deletes a Cluster that waits for {expected}"));
        s.assert_nothing_left("db");
    }
    assert_snapshot!(s.transcript);
}
