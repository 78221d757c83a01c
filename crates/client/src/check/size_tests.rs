//! The limit on a Cluster's pods.

use ashlar_planner::Kind;
use serde_json::{Value, json};

use super::*;

const DEFINITION: &str = "{apiVersion: apps.kubeblocks.io/v1, kind: ComponentDefinition, metadata: {name: plain}, \
    spec: {serviceVersion: 1.0.0, runtime: {containers: [{name: a, image: a}]}}}";

fn key(kind: Kind, name: &str) -> Key {
    Key::new(kind, "default", name)
}

/// The Cluster `db`. Its components `a` and `b` are stopped, so that the model runs only the pods of `c`.
fn cluster([a, b, c]: [u32; 3]) -> Value {
    let component = |name: &str, replicas: u32| json!({"name": name, "componentDef": "plain", "replicas": replicas, "stop": name != "c"});
    let spec = json!({"terminationPolicy": "Delete", "componentSpecs": [component("a", a), component("b", b), component("c", c)]});
    json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": "Cluster", "metadata": {"name": "db"}, "spec": spec})
}

fn simulate(documents: &[Value]) -> Result<(World, Vec<Finding>)> {
    let text: String = documents.iter().map(|document| format!("\n---\n{document}")).collect();
    dry_run(&manifest::parse("file", &format!("{DEFINITION}{text}"))?, DEFAULT_DOMAIN)
}

/// Returns the object's status once the world has settled.
fn apply(world: &mut World, object: &Value) -> Result<Value> {
    let key = world.apply(object)?.unwrap();
    world.settle()?;
    Ok(world.server.get(&key).unwrap()["status"].clone())
}

#[test]
fn nothing_is_created_for_a_new_cluster_with_too_many_pods() -> Result<()> {
    let sharded = |shards: u32, replicas: u32, templates: Value| {
        let template = json!({"name": "s", "componentDef": "plain", "replicas": replicas});
        let mut cluster = cluster([0, 0, 1]);
        cluster["spec"]["shardings"] =
            json!([{"name": "s", "shards": shards, "template": template, "shardTemplates": templates}]);
        cluster
    };
    for (cluster, pods) in [
        (cluster([1024, 1024, 1]), 2049_u64),
        (sharded(64, 1024, json!([])), 65_537),
        (sharded(3, 1, json!([{"name": "large", "shards": 2, "replicas": 1024}])), 2050),
        (sharded(2_000_000_000, 2_000_000_000, json!([])), 4_000_000_000_000_000_001),
    ] {
        let (world, findings) = simulate(&[cluster])?;
        let words = format!("it asks for {pods} pods, and a Cluster may have at most 2048. Ask for fewer");
        assert!(matches!(&findings[..], [only] if only.message.starts_with(&words)), "{findings:#?}");
        assert_eq!(world.server.keys(Kind::Component), []);
    }
    Ok(())
}

#[test]
fn no_request_or_rollout_takes_a_cluster_past_the_limit() -> Result<()> {
    let (mut world, findings) = simulate(&[cluster([1024, 1023, 1])])?;
    assert_eq!(findings, []);
    let scaling = json!([{"componentName": "c", "replicas": 2}]);
    let request =
        json!({"clusterName": "db", "type": "HorizontalScaling", "horizontalScaling": scaling, "force": true});
    let rollout =
        json!({"clusterName": "db", "components": [{"name": "c", "compDef": "plain", "strategy": {"replace": {}}}]});
    for (kind, spec) in [(Kind::OpsRequest, request), (Kind::Rollout, rollout)] {
        let api_version = kind.resource().api_version;
        let object =
            json!({"apiVersion": api_version, "kind": kind.to_string(), "metadata": {"name": "a"}, "spec": spec});
        let status = apply(&mut world, &object)?;
        assert!(status["message"].to_string().contains("it asks for 2049 pods"), "{status:#}");
        assert_eq!(world.server.keys(Kind::Pod), [key(Kind::Pod, "db-c-0")]);
    }
    Ok(())
}

#[test]
fn a_cluster_above_the_limit_is_repaired_shrinks_and_is_deleted_but_does_not_grow() -> Result<()> {
    let (mut world, _) = simulate(&[cluster([1024, 1021, 3])])?;
    // An operator without the limit has let it grow.
    world.server.edit(&key(Kind::Component, "db-b"), |component| component["spec"]["replicas"] = 1024.into());
    assert_eq!(apply(&mut world, &cluster([1024, 1024, 3]))?["waits"], Value::Null);

    world.server.delete(&key(Kind::Component, "db-c"));
    assert_eq!(apply(&mut world, &cluster([1024, 1024, 3]))?["waits"], Value::Null);
    assert_eq!(world.server.keys(Kind::Component).len(), 3);

    world.server.delete(&key(Kind::Pod, "db-c-0"));
    let status = apply(&mut world, &cluster([1024, 1024, 4]))?;
    assert!(status["message"].to_string().contains("it asks for 2052 pods"), "{status:#}");
    assert_eq!(world.server.keys(Kind::Pod).len(), 3);

    assert_eq!(apply(&mut world, &cluster([1024, 1024, 2]))?["waits"], Value::Null);
    assert_eq!(world.server.keys(Kind::Pod).len(), 2);

    world.server.delete(&key(Kind::Cluster, "db"));
    world.settle()?;
    assert!([Kind::Cluster, Kind::Pod].iter().all(|kind| world.server.keys(*kind).is_empty()));
    Ok(())
}
