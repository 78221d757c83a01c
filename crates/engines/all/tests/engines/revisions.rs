//! Any engine can get a new revision. Existing Clusters stay as they are, and new Clusters lack nothing.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::keys::label;
use ashlar_engine_kit::Revision;
use ashlar_engines::Engine;
use ashlar_model::World;
use ashlar_planner::Pattern;
use serde_json::{Value, json};

use crate::{
    all_examples, all_objects, apply, assert_all_clusters_run, empty_world, items, name, objects_of, of_kind, stored,
    text,
};

const NEXT: Revision = Revision(99, 0, 0);

fn is_next(name: &str) -> bool {
    name.ends_with(&NEXT.name(""))
}

/// What a later release would install, in which every engine has a revision with another pod.
fn next_release() -> Vec<Value> {
    let revised = |engine: &Engine| Engine { revisions: [engine.revisions, &[NEXT]].concat().leak(), ..*engine };
    let mut objects = objects_of(&Vec::from_iter(ashlar_engines::all().into_iter().map(revised)));
    for object in &mut objects {
        if object["kind"] == "ComponentDefinition" && is_next(name(object)) {
            object["spec"]["runtime"]["containers"][0]["workingDir"] = "/revised".into();
        }
    }
    objects
}

/// Every pattern for ComponentDefinitions in the value.
fn patterns(value: &Value) -> Vec<&str> {
    let own = [&value["compDef"], &value["componentDef"]].into_iter().chain(items(&value["compDefs"]));
    let fields = value.as_object().into_iter().flat_map(|fields| fields.values());
    own.filter_map(Value::as_str).chain(fields.chain(items(value)).flat_map(patterns)).collect()
}

#[test]
fn every_pattern_selects_all_revisions_of_a_definition_or_none() {
    let objects = next_release();
    for engine in ashlar_engines::all() {
        assert!(engine.revisions.is_sorted(), "the revisions of {} are not oldest first", engine.name);
        let names = |revision| {
            Vec::from_iter(
                (engine.pod_definitions)(revision)
                    .components
                    .into_iter()
                    .flat_map(|definition| definition.metadata.name),
            )
        };
        for current in engine.revisions.iter().flat_map(|&revision| names(revision)) {
            assert!(!names(NEXT).contains(&current), "the name {current} lacks its revision");
        }
        let newest = *engine.revisions.last().unwrap();
        for (current, next) in names(newest).iter().zip(names(NEXT)) {
            for object in &objects {
                for pattern in patterns(object).into_iter().filter(|pattern| Pattern::new(pattern).matches(current)) {
                    assert!(Pattern::new(pattern).matches(&next), "{pattern} in {} misses {next}", name(object));
                }
            }
        }
    }
    // In a topology, a definition's exact name selects no other definition.
    let definitions = BTreeSet::from_iter(of_kind(&objects, "ComponentDefinition").into_iter().map(name));
    for object in [of_kind(&objects, "ClusterDefinition"), of_kind(&objects, "ShardingDefinition")].concat() {
        for pattern in patterns(object) {
            assert!(!definitions.contains(pattern), "{} selects only {pattern}", name(object));
        }
    }
}

fn in_namespace<'a>(world: &'a World, kind: &str, namespace: &str) -> Vec<&'a Value> {
    stored(world, kind).into_iter().filter(|object| object["metadata"]["namespace"] == namespace).collect()
}

/// The versions, backup methods and number of parameter sets of each Cluster in a namespace.
fn features(world: &World, namespace: &str) -> BTreeMap<String, Vec<Value>> {
    let mut features = BTreeMap::<String, Vec<Value>>::new();
    for (kind, field) in
        [("Component", "serviceVersion"), ("BackupPolicy", "backupMethods"), ("ComponentParameter", "clusterName")]
    {
        for object in in_namespace(world, kind, namespace) {
            let cluster = text(&object["metadata"]["labels"][label::INSTANCE]);
            let mut value = object["spec"][field].clone();
            // The names of shards are random.
            value.as_array_mut().into_iter().flatten().for_each(|method| method["targets"] = Value::Null);
            features.entry(cluster.into()).or_default().push(json!([kind, value]));
        }
    }
    features
}

#[test]
fn a_new_revision_restarts_no_pod_and_gives_new_clusters_the_same_backups_and_versions() {
    let mut world = empty_world();
    apply(&mut world, &all_objects());
    apply(&mut world, &all_examples());
    world.settle().unwrap();
    let pods = |world: &World| {
        let identity = |pod: &Value| json!([pod["metadata"]["uid"], pod["spec"]]);
        Vec::from_iter(in_namespace(world, "Pod", "default").into_iter().map(identity))
    };
    let old_pods = pods(&world);
    let old_features = features(&world, "default");
    assert!(!old_pods.is_empty() && !stored(&world, "BackupPolicy").is_empty());

    let release = next_release();
    for object in all_objects() {
        let makes_pods = ["ComponentDefinition", "ConfigMap"].contains(&text(&object["kind"]));
        let is_kept = |new: &Value| if makes_pods { *new == object } else { name(new) == name(&object) };
        assert!(release.iter().any(is_kept), "an upgrade would change or remove {}", name(&object));
    }
    apply(&mut world, &release);
    world.restart_operator();
    world.settle().unwrap();
    let mut later = all_examples();
    for object in &mut later {
        object["metadata"]["namespace"] = "later".into();
    }
    apply(&mut world, &later);
    world.settle().unwrap();

    assert_all_clusters_run(&world);
    assert!(pods(&world) == old_pods, "a pod was replaced or changed");
    assert_eq!(features(&world, "default"), old_features);
    assert_eq!(features(&world, "later"), old_features);
    for component in stored(&world, "Component") {
        let is_later = component["metadata"]["namespace"] == "later";
        assert_eq!(is_next(text(&component["spec"]["compDef"])), is_later, "{}", name(component));
    }
    for pod in in_namespace(&world, "Pod", "later") {
        assert_eq!(pod["spec"]["containers"][0]["workingDir"], "/revised", "{}", name(pod));
    }
}

#[test]
fn a_users_copy_of_a_definition_keeps_its_image_and_is_no_topologys_choice() {
    let mut objects = all_objects();
    for (original, copy_name) in [("postgresql-16-1.0.0", "postgresql-16-1.0.1"), ("valkey-9", "valkey-9-custom")] {
        let definitions = of_kind(&objects, "ComponentDefinition");
        let mut copy = definitions.into_iter().find(|definition| name(definition) == original).unwrap().clone();
        copy["metadata"]["name"] = copy_name.into();
        copy["spec"]["runtime"]["containers"][0]["image"] = "example.test/own:1".into();
        objects.push(copy);
    }
    let cluster = |name: &str, mut spec: Value| {
        spec["terminationPolicy"] = "Delete".into();
        json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": "Cluster", "metadata": {"name": name}, "spec": spec})
    };
    let mut world = empty_world();
    apply(&mut world, &objects);
    apply(
        &mut world,
        &[
            cluster(
                "own",
                json!({"componentSpecs": [{"name": "db", "componentDef": "postgresql-16-1.0.1", "replicas": 1}]}),
            ),
            cluster(
                "stock",
                json!({"clusterDef": "valkey", "topology": "replication", "componentSpecs": [{"name": "valkey", "replicas": 2}, {"name": "valkey-sentinel", "replicas": 3}]}),
            ),
        ],
    );
    world.settle().unwrap();
    let find = |kind, wanted| stored(&world, kind).into_iter().find(|object| name(object) == wanted).unwrap();
    assert_eq!(find("Pod", "own-db-0")["spec"]["containers"][0]["image"], "example.test/own:1");
    assert_eq!(find("Component", "stock-valkey")["spec"]["compDef"], "valkey-9");
}
