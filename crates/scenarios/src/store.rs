//! The user-written engine that the live tests run too. Its ComponentDefinition is `default-store`.

use ashlar_planner::Kind;
use serde_json::{Value, json};

use crate::scenario::{Scenario, merged, object, parse};

const DEFINITION: &str = include_str!("../../../tests/live/store/definition.yaml");
const DAY_TWO: &str = include_str!("../../../tests/live/store/day-two.yaml");

fn manifests(yaml: &str) -> Vec<Value> {
    parse(&yaml.replace("__NS__", "default"))
}

/// A world with the engine's definition.
pub fn installed() -> Scenario {
    let mut s = Scenario::new();
    for manifest in manifests(DEFINITION) {
        s.apply(&manifest);
    }
    s
}

/// Like [`installed`], with a config file `store.ini` that has parameters, and the OpsDefinition `default-note`.
pub fn installed_with_parameters() -> Scenario {
    let mut s = installed();
    for manifest in manifests(DAY_TWO) {
        s.apply(&manifest);
    }
    let config = json!({
        "name": "tuned", "template": "store-tuned", "namespace": "default", "volumeName": "config",
        "externalManaged": true, "reconfigure": {"exec": {"command": ["reload"]}},
    });
    s.set(Kind::ComponentDefinition, "default-store", "/spec/configs", json!([config]));
    s
}

/// The component `store`, with `changes` merged into it.
pub fn component(replicas: u32, changes: Value) -> Value {
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let component = json!({
        "name": "store",
        "componentDef": "default-store",
        "replicas": replicas,
        "resources": {"limits": {"memory": "64Mi"}},
        "volumeClaimTemplates": [{"name": "data", "spec": claim}],
    });
    merged(component, changes)
}

pub fn cluster(name: &str, components: &[Value]) -> Value {
    object(Kind::Cluster, name, json!({"spec": {"terminationPolicy": "Delete", "componentSpecs": components}}))
}

/// A world in which the Cluster `db` runs. Its pods are `db-store-N`, and the first is the primary.
pub fn running(replicas: u32) -> Scenario {
    let mut s = installed();
    s.apply(&cluster("db", &[component(replicas, json!({}))]));
    s.expect_running("db");
    s
}
