//! The examples run, and the pods of a released definition never change.
//!
//! A pod records digests of its inputs, and the operator replaces it when they differ. Each engine's `pod-inputs.tsv`
//! pins those digests for every ComponentDefinition, with and without TLS.

use std::{collections::BTreeMap, fs};

use ashlar_api::keys::{annotation, label};
use ashlar_planner::Pattern;
use serde_json::{Value, json};

use crate::{
    UPDATE, all_examples, all_objects, apply, assert_all_clusters_run, empty_world, is_updating, items, name,
    objects_of, of_kind, path_of, stored, text,
};

const HEADER: &str = "# Cluster\tspec\tfiles\n";

#[test]
fn every_example_reaches_running() {
    let mut world = empty_world();
    apply(&mut world, &all_objects());
    apply(&mut world, &all_examples());
    world.settle().unwrap();
    assert!(stored(&world, "Cluster").len() >= ashlar_engines::all().len());
    assert_all_clusters_run(&world);
}

#[test]
fn the_inputs_of_pods_never_change() {
    for (folder, engines) in ashlar_engines::FOLDERS {
        let path = path_of(folder).join("pod-inputs.tsv");
        let planned = pod_inputs(&objects_of(*engines));
        let written = fs::read_to_string(&path).unwrap_or_default();
        let pinned = Vec::from_iter(written.lines().skip(1).filter_map(|line| line.split_once('\t')));
        for (cluster, digests) in &pinned {
            assert_eq!(
                planned.get(*cluster).map(String::as_str),
                Some(*digests),
                "an upgrade would restart or strand the pods of {cluster}. Put the change into a new revision, or, if \
                 the definition was never released, delete its line from {}",
                path.display()
            );
        }
        if is_updating() {
            let lines = String::from_iter(planned.iter().map(|(cluster, digests)| format!("{cluster}\t{digests}\n")));
            fs::write(&path, format!("{HEADER}{lines}")).unwrap();
        } else {
            assert_eq!(pinned.len(), planned.len(), "{} lacks a definition: run `{UPDATE}`", path.display());
        }
    }
}

/// Runs the [`clusters_of`] each definition. Returns each Cluster's name with the digests of its first pod.
pub fn pod_inputs(objects: &[Value]) -> BTreeMap<String, String> {
    let mut world = empty_world();
    apply(&mut world, objects);
    for definition in of_kind(objects, "ComponentDefinition") {
        for object in clusters_of(definition, objects) {
            let key = world.apply(&object).unwrap().unwrap();
            // Shards are named after their Cluster's UID, which must not depend on what else is installed.
            world.server.edit(&key, |stored| stored["metadata"]["uid"] = format!("uid-{}", name(&object)).into());
        }
    }
    world.settle().unwrap();
    assert_all_clusters_run(&world);
    let mut digests = BTreeMap::new();
    for pod in stored(&world, "Pod") {
        let inputs: Value = text(&pod["metadata"]["annotations"][annotation::INPUTS]).parse().unwrap();
        let cluster = text(&pod["metadata"]["labels"][label::INSTANCE]).to_owned();
        digests.entry(cluster).or_insert(format!("{}\t{}", text(&inputs["spec"]), text(&inputs["files"])));
    }
    digests
}

/// A Cluster that runs the definition, another with TLS if it has that, and the ServiceDescriptors that they need.
pub fn clusters_of(definition: &Value, objects: &[Value]) -> Vec<Value> {
    let spec = &definition["spec"];
    let base = name(definition).replace('.', "-");
    let claim =
        |volume: &Value| json!({"name": volume["name"], "spec": {"resources": {"requests": {"storage": "1Gi"}}}});
    let mut manifests = Vec::new();
    let mut references = Vec::new();
    for declared in items(&spec["serviceRefDeclarations"]) {
        let descriptor = format!("{base}-{}", text(&declared["name"]));
        let kind = &declared["serviceRefDeclarationSpecs"][0]["serviceKind"];
        let service = json!({"serviceKind": kind, "serviceVersion": "1.0.0", "host": {"value": "elsewhere"}});
        manifests.push(manifest("ServiceDescriptor", &descriptor, service));
        references.push(json!({"name": declared["name"], "serviceDescriptor": descriptor}));
    }
    let mut component = json!({
        "name": "c",
        "componentDef": name(definition),
        "replicas": 1,
        "resources": {"limits": {"cpu": "1", "memory": "1Gi"}},
        "volumeClaimTemplates": Vec::from_iter(items(&spec["volumes"]).iter().map(claim)),
        "serviceRefs": references,
    });
    let selects_it =
        |sharding: &&Value| Pattern::new(text(&sharding["spec"]["template"]["compDef"])).matches(name(definition));
    let sharding = of_kind(objects, "ShardingDefinition").into_iter().find(selects_it);
    // A pooler's pod comes first by name, so it is the one that is pinned.
    let database = spec["poolerOf"].as_str().map(|pattern| {
        json!({"name": "d", "componentDef": pattern, "replicas": 1, "volumeClaimTemplates": [claim(&json!({"name": "data"}))]})
    });
    let cluster = |cluster_name: &str, component: &Value| {
        let mut spec = json!({"terminationPolicy": "Delete"});
        if let Some(sharding) = sharding {
            let shards = sharding["spec"]["shardsLimit"]["minShards"].as_u64().unwrap_or(1);
            spec["shardings"] =
                json!([{"name": "s", "shardingDef": name(sharding), "shards": shards, "template": component}]);
        } else {
            spec["componentSpecs"] = json!(Vec::from_iter([component].into_iter().chain(&database)));
        }
        manifest("Cluster", cluster_name, spec)
    };
    manifests.push(cluster(&base, &component));
    if spec["tls"].is_object() {
        component["tls"] = true.into();
        component["issuer"] = json!({"name": "KubeBlocks"});
        manifests.push(cluster(&format!("{base}-tls"), &component));
    }
    manifests
}

fn manifest(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}
