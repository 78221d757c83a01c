//! The InstanceSet controller: scaling, updates and roles.

use ashlar_planner::Kind;
use insta::assert_snapshot;
use serde_json::json;

use crate::scenario::object;
use crate::store;

#[test]
fn replicas_join_and_leave_and_a_failed_leave_keeps_its_pod() {
    let mut s = store::running(1);
    let first = s.uids(Kind::Pod);

    s.change("db", "replicas", json!(3));
    s.step("The user scales to 3");
    assert_eq!(s.calls("memberJoin", "KB_JOIN_MEMBER_POD_NAME"), ["db-store-1", "db-store-2"]);

    s.elect("db-store-2");
    s.settle();
    s.refuse("memberLeave");
    s.change("db", "replicas", json!(1));
    s.step("db-store-2 is the primary, the user scales to 1, and memberLeave fails");
    let wait = s.get(Kind::Cluster, "db")["status"]["waits"][0].to_string();
    assert!(["memberLeave", "db-store-2", "the engine refuses"].iter().all(|words| wait.contains(words)), "{wait}");
    assert_eq!(s.names(Kind::Pod).len(), 3);

    s.allow("memberLeave");
    s.step("memberLeave works again");
    assert_eq!(s.calls("memberLeave", "KB_LEAVE_MEMBER_POD_NAME"), ["db-store-2", "db-store-1"]);
    assert_eq!(s.uids(Kind::Pod), first);
    assert_eq!(s.names(Kind::PersistentVolumeClaim), ["data-db-store-0"]);
    assert_snapshot!(s.transcript);
}

#[test]
fn a_replica_that_never_joined_does_not_leave() {
    let mut s = store::running(1);
    let first = s.uids(Kind::Pod);
    s.add_default_storage_class();
    s.apply(&object(Kind::Node, "small", json!({"status": {"allocatable": {"memory": "1Mi"}}})));
    s.refuse("memberLeave");
    s.change("db", "replicas", json!(2));
    s.expect_wait("db", "Unschedulable Pod db-store-1", "memory");
    s.change("db", "replicas", json!(1));
    s.expect_running("db");
    assert_eq!(s.uids(Kind::Pod), first);
}

#[test]
fn a_rolling_update_takes_secondaries_first_and_moves_the_primary() {
    let mut s = store::running(3);
    let claims = s.uids(Kind::PersistentVolumeClaim);
    s.elect("db-store-1");
    s.settle();

    s.change("db", "resources/limits/memory", json!("96Mi"));
    s.step("db-store-1 is the primary, and the user raises the memory limit");
    assert_snapshot!(s.transcript);
    assert_eq!(s.calls("switchover", "KB_SWITCHOVER_CURRENT_NAME"), ["db-store-2", "db-store-0", "db-store-1"]);
    assert_eq!(s.uids(Kind::PersistentVolumeClaim), claims);
    assert!(s.get(Kind::ConfigMap, "db-store-config")["data"].to_string().contains("cache 50331648"));
}

#[test]
fn the_role_labels_follow_an_election() {
    let mut s = store::running(2);
    for (primary, secondary) in [("db-store-1", "db-store-0"), ("db-store-0", "db-store-1")] {
        s.elect(primary);
        s.expect_running("db");
        let roles = [primary, secondary].map(|pod| &s.get(Kind::Pod, pod)["metadata"]["labels"]["kubeblocks.io/role"]);
        assert_eq!(roles, ["primary", "secondary"]);
    }
}

#[test]
fn a_quota_is_named_until_it_is_removed() {
    let mut s = store::installed();
    s.world.server.full_namespaces.insert("default".into());
    s.apply(&store::cluster("db", &[store::component(1, json!({"volumeClaimTemplates": null}))]));
    s.expect_wait("db", "WriteRefused Pod db-store-0", "exceeded quota");
    s.world.server.full_namespaces.clear();
    s.expect_running("db");
}
