//! OpsRequests and Rollouts.

use ashlar_planner::Kind;
use insta::assert_snapshot;
use serde_json::{Value, json};

use crate::scenario::{Scenario, items, merged, object, text};
use crate::store;

/// Creates a request for the Cluster `db`.
fn request(s: &mut Scenario, name: &str, kind: &str, spec: Value) {
    let spec = merged(json!({"clusterName": "db", "type": kind}), spec);
    s.apply(&object(Kind::OpsRequest, name, json!({"spec": spec})));
}

/// The request has ended in `phase`, with `words` in its message. Returns its status.
#[track_caller]
fn assert_ended<'a>(s: &'a Scenario, name: &str, phase: &str, words: &str) -> &'a Value {
    let status = &s.get(Kind::OpsRequest, name)["status"];
    assert!(status["completionTimestamp"].is_string(), "{status:#}");
    assert!(status["phase"] == phase && text(&status["message"]).contains(words), "{status:#}");
    status
}

/// Runs a request as a step of the transcript.
#[track_caller]
fn succeeds(s: &mut Scenario, name: &str, kind: &str, spec: Value) {
    request(s, name, kind, spec);
    s.step(&format!("{kind}: {name}"));
    assert_ended(s, name, "Succeed", "");
}

#[track_caller]
fn fails(s: &mut Scenario, kind: &str, spec: Value, words: &str) {
    let name = format!("failing-{}", s.names(Kind::OpsRequest).len());
    request(s, &name, kind, spec);
    s.settle();
    assert_ended(s, &name, "Failed", words);
}

/// A spec whose list `field` has one entry, for the component `store`.
fn for_store(field: &str, entry: Value) -> Value {
    json!({field: [merged(json!({"componentName": "store"}), entry)]})
}

fn restart() -> Value {
    for_store("restart", json!({}))
}

fn scaling(change: Value) -> Value {
    for_store("horizontalScaling", change)
}

fn expansion(storage: &str) -> Value {
    for_store("volumeExpansion", json!({"volumeClaimTemplates": [{"name": "data", "storage": storage}]}))
}

fn setting(key: &str, value: &str) -> Value {
    for_store("reconfigures", json!({"parameters": [{"key": key, "value": value}]}))
}

fn rebuild(pod: &str, in_place: bool, force: bool) -> Value {
    merged(
        for_store("rebuildFrom", json!({"inPlace": in_place, "instances": [{"name": pod}]})),
        json!({"force": force}),
    )
}

#[test]
fn a_request_that_cannot_work_fails_at_once_and_changes_nothing() {
    let mut s = store::running(2);
    let generation = s.get(Kind::Cluster, "db")["metadata"]["generation"].clone();
    for (kind, spec, words) in [
        ("Upgrade", json!({"upgrade": for_store("components", json!({"serviceVersion": "1.0"}))}), "1.0.0"),
        ("Restart", json!({"restart": [{"componentName": "stor"}]}), "store"),
        ("Restart", json!({}), "spec.restart"),
        ("Restart", json!({"clusterName": "none"}), "does not exist"),
        ("HorizontalScaling", scaling(json!({"scaleIn": {"replicaChanges": 2}})), "1 to"),
        ("HorizontalScaling", scaling(json!({"scaleIn": {"onlineInstancesToOffline": ["db-store-7"]}})), "db-store-0"),
        ("VerticalScaling", for_store("verticalScaling", json!({"limits": {"memory": "1GB"}})), "quantity"),
        ("VolumeExpansion", expansion("1Mi"), "cannot shrink"),
        ("Switchover", for_store("switchover", json!({"instanceName": "db-store-1"})), "db-store-0"),
        ("Expose", for_store("expose", json!({"switch": "Enable", "services": [{"name": "a"}]})), "roleSelector"),
        ("Backup", json!({}), "BackupPolicies"),
        ("Reconfiguring", setting("a", "1"), "no parameters"),
        ("RebuildInstance", rebuild("db-store-0", true, true), "only copy"),
    ] {
        fails(&mut s, kind, spec, words);
    }
    assert_eq!(s.get(Kind::Cluster, "db")["metadata"]["generation"], generation);
}

#[test]
fn requests_queue_behind_a_stuck_one_until_it_is_cancelled() {
    let mut s = store::running(2);
    let pods = s.uids(Kind::Pod);
    s.patch(Kind::Cluster, "db", json!({"metadata": {"labels": {"kustomize.toolkit.fluxcd.io/name": "apps"}}}));
    s.refuse("memberJoin");
    request(&mut s, "a-grow", "HorizontalScaling", scaling(json!({"scaleOut": {"replicaChanges": 1}})));
    request(&mut s, "b-restart", "Restart", restart());
    request(&mut s, "c-stop", "Stop", json!({}));
    s.step("Three requests arrive, and memberJoin fails");

    // These two types of request have queues of their own.
    let service = json!({"name": "out", "serviceType": "LoadBalancer", "roleSelector": "primary"});
    succeeds(&mut s, "expose", "Expose", for_store("expose", json!({"switch": "Enable", "services": [service]})));
    succeeds(&mut s, "expand", "VolumeExpansion", expansion("2Gi"));
    assert_eq!(s.get(Kind::PersistentVolumeClaim, "data-db-store-0")["status"]["capacity"]["storage"], "2Gi");

    for name in ["c-stop", "a-grow"] {
        s.patch(Kind::OpsRequest, name, json!({"spec": {"cancel": true}}));
        s.step(&format!("The user cancels {name}"));
        let status = assert_ended(&s, name, "Cancelled", "");
        assert_eq!(status["conditions"].to_string().contains("Flux"), name == "a-grow");
    }
    assert_eq!(assert_ended(&s, "b-restart", "Succeed", "")["progress"], "2/2");
    let restarted = s.uids(Kind::Pod);
    assert!(restarted.len() == 2 && restarted.iter().all(|uid| !pods.contains(uid)));
    assert_snapshot!(s.transcript);
}

#[test]
fn a_cluster_is_switched_over_scaled_in_stopped_and_started() {
    let mut s = store::running(2);
    succeeds(&mut s, "switch", "Switchover", for_store("switchover", json!({"instanceName": "db-store-0"})));
    assert_eq!(s.get(Kind::Pod, "db-store-1")["metadata"]["labels"]["kubeblocks.io/role"], "primary");
    let offline = scaling(json!({"scaleIn": {"onlineInstancesToOffline": ["db-store-0"]}}));
    succeeds(&mut s, "offline", "HorizontalScaling", offline);
    assert_eq!(s.names(Kind::Pod), ["db-store-1"]);

    succeeds(&mut s, "stop", "Stop", json!({}));
    s.patch(Kind::OpsRequest, "stop", json!({"spec": {"ttlSecondsAfterSucceed": 1}}));
    fails(&mut s, "Restart", restart(), "Stopped");
    assert!(s.find(Kind::OpsRequest, "stop").is_none());
    succeeds(&mut s, "start", "Start", json!({}));
    assert_snapshot!(s.transcript);
}

#[test]
fn a_volume_grows_only_if_its_class_allows_that() {
    let mut s = store::installed();
    s.apply(&object(Kind::StorageClass, "fixed", json!({"provisioner": "example.test/disks"})));
    let mut component = store::component(1, json!({}));
    component["volumeClaimTemplates"][0]["spec"]["storageClassName"] = "fixed".into();
    s.apply(&store::cluster("db", &[component]));
    s.expect_running("db");

    fails(&mut s, "VolumeExpansion", expansion("2Gi"), "does not allow expansion");
    s.patch(Kind::StorageClass, "fixed", json!({"allowVolumeExpansion": true}));
    succeeds(&mut s, "grow", "VolumeExpansion", expansion("2Gi"));
    assert_eq!(s.get(Kind::PersistentVolumeClaim, "data-db-store-0")["status"]["capacity"]["storage"], "2Gi");
}

#[test]
fn a_rebuilt_pod_gets_a_new_volume() {
    let mut s = store::running(2);
    let claim = s.uid(Kind::PersistentVolumeClaim, "data-db-store-1");
    fails(&mut s, "RebuildInstance", rebuild("db-store-1", true, false), "serving");
    succeeds(&mut s, "in-place", "RebuildInstance", rebuild("db-store-1", true, true));
    assert_ne!(s.uid(Kind::PersistentVolumeClaim, "data-db-store-1"), claim);
    succeeds(&mut s, "beside", "RebuildInstance", rebuild("db-store-1", false, true));
    assert_eq!(s.names(Kind::Pod), ["db-store-0", "db-store-2"]);
    assert_snapshot!(s.transcript);
}

/// The Cluster `db` with two replicas, whose parameter `pages` was set when it was created.
fn running_with_parameters() -> Scenario {
    let mut s = store::installed_with_parameters();
    let initial = json!({"store": {"assignments": {"pages": "8kB"}}}).to_string();
    let metadata = json!({"annotations": {"config.kubeblocks.io/init-parameters": initial}});
    s.apply(&merged(store::cluster("db", &[store::component(2, json!({}))]), json!({"metadata": metadata})));
    s.expect_running("db");
    s
}

/// The settings in the config file, on one line.
fn settings(s: &Scenario) -> String {
    let file = text(&s.get(Kind::ConfigMap, "db-store-tuned")["data"]["store.ini"]);
    Vec::from_iter(file.split_whitespace().skip(1)).join(" ")
}

#[test]
fn parameters_are_checked_against_their_schema() {
    let mut s = running_with_parameters();
    for (key, value, words) in [
        ("sped", "2", "speed"),
        ("speed", "101", "100"),
        ("mode", "a\nspeed=99", "one line"),
        ("pages", "16kB", "immutable"),
    ] {
        fails(&mut s, "Reconfiguring", setting(key, value), words);
        assert_eq!(settings(&s), "speed=1 cache=64 pages=8kB");
    }
}

#[test]
fn parameters_are_reloaded_or_rolled_and_taken_back_when_the_engine_refuses() {
    let mut s = running_with_parameters();
    let first = s.uids(Kind::Pod);
    succeeds(&mut s, "dynamic", "Reconfiguring", setting("speed", "7"));

    s.world.engines.refused_value = Some("13".into());
    fails(&mut s, "Reconfiguring", setting("speed", "13"), "the engine refuses 13");
    assert_eq!(settings(&s), "speed=7 cache=64 pages=8kB");
    assert_eq!(s.uids(Kind::Pod), first);

    s.world.crashes =
        |server, _| server.list(Kind::ConfigMap).any(|(_, map)| text(&map["data"]["store.ini"]).contains("mode=bad"));
    request(&mut s, "crashing", "Reconfiguring", setting("mode", "bad"));
    s.step("A static parameter makes the engine crash");
    assert_ended(&s, "crashing", "Failed", "it cannot start");
    assert_eq!(s.uids(Kind::Pod)[0], first[0], "the primary was touched");

    let components = json!([{"componentName": "store", "parameters": {"mode": "good"}}]);
    s.apply(&object(Kind::Parameter, "old", json!({"spec": {"clusterName": "db", "componentParameters": components}})));
    s.change("db", "resources/limits/memory", json!("80Mi"));
    s.step("A Parameter sets a static parameter, and the user raises the memory limit");
    assert_eq!(s.get(Kind::Parameter, "old")["status"]["phase"], "Finished");
    assert_eq!(settings(&s), "speed=7 cache=80 mode=good pages=8kB");
    assert_snapshot!(s.transcript);
}

#[test]
fn a_custom_operation_checks_its_parameters_and_runs_its_actions_in_order() {
    let mut s = running_with_parameters();
    let custom = |parameters: Value| {
        let components = for_store("components", json!({"parameters": parameters}));
        json!({"custom": merged(components, json!({"opsDefinitionName": "default-note"}))})
    };
    let note = |text: &str| custom(json!([{"name": "text", "value": text}]));
    fails(&mut s, "Custom", custom(json!([])), "text is required");
    fails(&mut s, "Custom", note("never"), "not that text");
    succeeds(&mut s, "note", "Custom", note("hello"));
    assert_eq!(s.get(Kind::OpsRequest, "note")["status"]["progress"], "2/2");
    assert_snapshot!(s.transcript);
}

#[test]
fn a_rollout_replaces_pods_that_have_a_sidecar() {
    let mut s = store::installed();
    s.apply_yaml(
        "
apiVersion: apps.kubeblocks.io/v1
kind: SidecarDefinition
metadata: {name: watcher}
spec: {name: watcher, owner: monitor, selectors: [default-store], containers: [{name: watcher, image: 'watcher:1'}]}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata: {name: monitor}
spec: {serviceVersion: 1.0.0, runtime: {containers: [{name: monitor, image: 'monitor:1'}]}}
---
apiVersion: apps.kubeblocks.io/v1
kind: ComponentVersion
metadata: {name: store}
spec:
  compatibilityRules: [{compDefs: [default-store], releases: [old, new]}]
  releases:
    - {name: old, serviceVersion: 1.0.0, images: {store: 'store:1'}}
    - {name: new, serviceVersion: 2.0.0, images: {store: 'store:2'}}
",
    );
    let monitor = json!({"name": "monitor", "componentDef": "monitor", "replicas": 1});
    s.apply(&store::cluster("db", &[store::component(1, json!({"serviceVersion": "1.0.0"})), monitor]));
    s.expect_running("db");

    let components = json!([{"name": "store", "serviceVersion": "2.0.0", "strategy": {"replace": {}}}]);
    s.apply(&object(Kind::Rollout, "two", json!({"spec": {"clusterName": "db", "components": components}})));
    s.step("The user rolls out version 2");
    assert_snapshot!(s.transcript);
    let containers = items(&s.get(Kind::Pod, "db-store-1")["spec"]["containers"]);
    let images = Vec::from_iter(containers.map(|container| text(&container["image"])));
    assert!(images[0] == "store:2" && images.contains(&"watcher:1"), "{images:?}");
}
