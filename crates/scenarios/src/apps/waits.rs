//! Why a Cluster waits. Each test provokes a cause, checks that the Cluster names it, removes it, and checks that the
//! Cluster then becomes ready by itself.

use ashlar_planner::{Key, Kind};
use serde_json::{Value, json};

use crate::scenario::{Scenario, merged, object};
use crate::store;

/// Applies the definition `plain`, with `changes` merged into its spec.
fn define(s: &mut Scenario, changes: Value) {
    let container =
        json!({"name": "main", "image": "main:1", "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    let spec = json!({
        "serviceVersion": "1.0.0",
        "systemAccounts": [{"name": "admin", "initAccount": true}],
        "runtime": {"containers": [container]},
    });
    s.apply(&object(Kind::ComponentDefinition, "plain", json!({"spec": merged(spec, changes)})));
}

fn allow_changes_to_definition(s: &mut Scenario) {
    let annotations = json!({"apps.kubeblocks.io/skip-immutable-check": "true"});
    s.patch(Kind::ComponentDefinition, "plain", json!({"metadata": {"annotations": annotations}}));
}

/// Applies a Cluster with one component, `m`, into which `changes` is merged.
fn create(s: &mut Scenario, name: &str, changes: Value) {
    s.apply(&store::cluster(name, &[merged(json!({"name": "m", "componentDef": "plain", "replicas": 1}), changes)]));
}

/// The Cluster `db`, whose pod is `db-m-0`.
fn start(definition: Value, component: Value) -> Scenario {
    let mut s = Scenario::new();
    define(&mut s, definition);
    create(&mut s, "db", component);
    s
}

fn borrowing(secret: &str) -> Value {
    json!({"systemAccounts": [{"name": "admin", "secretRef": {"name": secret}}]})
}

#[test]
fn a_missing_definition() {
    let mut s = Scenario::new();
    create(&mut s, "db", json!({}));
    s.expect_wait("db", "MissingObject ComponentDefinition plain", "no definition");
    define(&mut s, json!({}));
    s.expect_running("db");
}

#[test]
fn an_unknown_version() {
    let mut s = start(json!({}), json!({"serviceVersion": "1.0"}));
    let wait = s.expect_wait("db", "InvalidSpec ComponentDefinition plain", "1.0.0");
    assert_eq!(wait["field"], "spec.componentSpecs[0].serviceVersion");
    s.change("db", "serviceVersion", json!("1.0.0"));
    s.expect_running("db");
}

#[test]
fn too_few_replicas() {
    let mut s = start(json!({}), json!({"replicas": 0}));
    s.expect_wait("db", "InvalidSpec Component db-m", "1 to");
    s.change("db", "replicas", json!(1));
    s.expect_running("db");
}

#[test]
fn tls_for_an_engine_without_it() {
    let mut s = start(json!({}), json!({"tls": true}));
    s.expect_wait("db", "InvalidSpec Component db-m", "TLS");
    s.change("db", "tls", json!(false));
    s.expect_running("db");
}

#[test]
fn a_var_that_cannot_be_rendered() {
    let var = |expression| json!({"vars": [{"name": "A", "expression": expression}]});
    let mut s = start(var("{{ .ABSENT }}"), json!({}));
    s.expect_wait("db", "TemplateFailed ComponentDefinition plain", "ABSENT");
    define(&mut s, var("{{ 1 }}"));
    allow_changes_to_definition(&mut s);
    s.expect_running("db");
}

#[test]
fn a_definition_that_changes_while_in_use_is_named_and_its_cluster_is_still_repaired() {
    let mut s = start(json!({}), json!({}));
    s.expect_running("db");
    define(&mut s, json!({"serviceKind": "other"}));
    s.expect_wait("db", "DefinitionUnavailable ComponentDefinition plain", "serviceKind");

    let owned = [(Kind::ConfigMap, "db-m-env"), (Kind::Pod, "db-m-0")];
    let before = owned.map(|(kind, name)| s.uid(kind, name));
    for (kind, name) in owned {
        s.delete(kind, name);
    }
    s.settle();
    assert!(owned.iter().all(|(kind, name)| !before.contains(&s.uid(*kind, name))));

    define(&mut s, json!({}));
    s.expect_running("db");
}

#[test]
fn an_update_that_the_strategy_leaves_to_the_user() {
    let mut s = start(json!({}), json!({"instanceUpdateStrategy": {"type": "OnDelete"}}));
    s.expect_running("db");
    s.change("db", "env", json!([{"name": "A", "value": "b"}]));
    s.expect_wait("db", "UpdateHeld Pod db-m-0", "strategy");
    s.delete(Kind::Pod, "db-m-0");
    s.expect_running("db");
}

#[test]
fn a_secret_that_is_missing_or_malformed() {
    let mut s = start(json!({}), borrowing("mine"));
    s.expect_wait("db", "MissingObject Secret mine", "does not exist");
    s.apply(&object(Kind::Secret, "mine", json!({"stringData": {"pasword": "x"}})));
    s.expect_wait("db", "MissingKey Secret mine", "password");
    s.patch(Kind::Secret, "mine", json!({"stringData": {"password": "typed with echo\n"}}));
    s.expect_wait("db", "InvalidSpec Secret mine", "line break");
    s.patch(Kind::Secret, "mine", json!({"stringData": {"password": "x"}}));
    s.expect_running("db");
}

#[test]
fn a_secret_of_another_revision() {
    let secret = |revision| {
        let metadata = json!({"annotations": {"apps.kubeblocks.io/secret-revision": revision}});
        object(Kind::Secret, "mine", json!({"metadata": metadata, "stringData": {"password": "x"}}))
    };
    let mut s = start(json!({}), borrowing("mine"));
    s.apply(&secret("one"));
    // An account that names no revision takes any.
    s.expect_running("db");

    let mut component = borrowing("mine");
    component["systemAccounts"][0]["secretRefRevision"] = "two".into();
    create(&mut s, "strict", component);
    s.expect_wait("strict", "RevisionMismatch Secret mine", "is one, but account admin asks for two");
    s.apply(&secret("two"));
    s.expect_running("strict");
}

#[test]
fn a_secret_in_another_namespace() {
    let mut component = borrowing("far");
    component["systemAccounts"][0]["secretRef"]["namespace"] = "other".into();
    let mut s = start(json!({}), component);
    s.apply(&object(
        Kind::Secret,
        "far",
        json!({"metadata": {"namespace": "other"}, "stringData": {"password": "far"}}),
    ));
    s.expect_wait("db", "NotAllowed Secret far", "does not allow");
    s.world.server.edit(&Key::new(Kind::Secret, "other", "far"), |secret| {
        secret["metadata"]["annotations"] = json!({"ashlar.dev/allowed-namespaces": "a, default"});
    });
    s.expect_running("db");
    assert_eq!(s.password("db-m-account-admin"), "far");
}

#[test]
fn a_missing_service_account() {
    let mut s = start(json!({}), json!({"serviceAccountName": "robot"}));
    s.expect_wait("db", "MissingObject ServiceAccount robot", "does not exist");
    s.apply(&object(Kind::ServiceAccount, "robot", json!({})));
    s.expect_running("db");
}

#[test]
fn a_missing_config_map_that_a_pod_mounts() {
    let container =
        json!({"name": "main", "image": "main:1", "volumeMounts": [{"name": "extra", "mountPath": "/extra"}]});
    let volumes = json!({"volumes": [{"name": "extra", "configMap": {"name": "extra"}}]});
    let mut s = start(json!({"runtime": {"containers": [container]}}), volumes);
    s.expect_wait("db", "MissingObject ConfigMap extra", "does not exist");
    s.apply(&object(Kind::ConfigMap, "extra", json!({})));
    s.expect_running("db");
}

#[test]
fn two_clusters_that_borrow_each_others_password() {
    let mut s = start(json!({}), borrowing("back-m-account-admin"));
    s.expect_wait("db", "MissingObject Secret back-m-account-admin", "does not exist");
    create(&mut s, "back", borrowing("db-m-account-admin"));
    s.expect_wait("db", "ReferenceCycle Secret back-m-account-admin", "back-m");
    s.change("back", "systemAccounts", json!([]));
    s.expect_running("db");
    assert_eq!(s.password("db-m-account-admin"), s.password("back-m-account-admin"));
}

#[test]
fn a_load_balancer_without_an_address() {
    let mut s = start(
        json!({
            "services": [{"name": "out", "spec": {"type": "LoadBalancer", "ports": [{"port": 1}]}}],
            "vars": [{"name": "OUT", "valueFrom": {"serviceVarRef": {"name": "out", "loadBalancer": "Required"}}}],
        }),
        json!({}),
    );
    // The model gives every new load balancer an address.
    s.expect_running("db");
    s.set(Kind::Service, "db-m", "/status", json!({"loadBalancer": {}}));
    s.expect_wait("db", "MissingValue Service db-m", "load balancer");
    s.set(Kind::Service, "db-m", "/status/loadBalancer/ingress", json!([{"hostname": "example.test"}]));
    s.expect_running("db");
    assert_eq!(s.get(Kind::ConfigMap, "db-m-env")["data"]["OUT"], "example.test");
}

#[test]
fn a_name_that_is_taken() {
    let mut s = start(json!({}), json!({}));
    s.apply(&object(Kind::Service, "db-m-headless", json!({"spec": {"ports": [{"port": 1}]}})));
    s.expect_wait("db", "NameTaken Service db-m-headless", "exists");
    s.delete(Kind::Service, "db-m-headless");
    s.expect_running("db");
}

#[test]
fn other_peoples_finalizers() {
    let mut s = start(json!({}), json!({}));
    s.expect_running("db");
    s.patch(Kind::Pod, "db-m-0", json!({"metadata": {"finalizers": ["example.test/keep"]}}));
    s.delete(Kind::Pod, "db-m-0");
    s.expect_wait("db", "ForeignFinalizer Pod db-m-0", "example.test/keep");
    s.patch(Kind::Pod, "db-m-0", json!({"metadata": {"finalizers": null}}));
    s.expect_running("db");

    s.set(Kind::Cluster, "db", "/metadata/finalizers/-", json!("example.test/keep"));
    s.delete(Kind::Cluster, "db");
    s.expect_wait("db", "ForeignFinalizer Cluster db", "example.test/keep");
    s.patch(Kind::Cluster, "db", json!({"metadata": {"finalizers": null}}));
    s.settle();
    s.assert_nothing_left("db");
}
