//! What must hold for every built-in engine. A new engine is tested without an edit here.
//!
//! `UPDATE_EXPECT=1 cargo test -p ashlar-engines` writes the generated files in each engine's folder.

mod lists;
mod pods;
mod rendered;
mod revisions;

use std::path::{Path, PathBuf};

use ashlar_engines::Engine;
use ashlar_model::World;
use serde_json::Value;

const UPDATE: &str = "UPDATE_EXPECT=1 cargo test -p ashlar-engines";

fn is_updating() -> bool {
    std::env::var_os("UPDATE_EXPECT").is_some()
}

fn path_of(folder: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder)
}

fn objects_of<'a>(engines: impl IntoIterator<Item = &'a Engine>) -> Vec<Value> {
    engines.into_iter().flat_map(|engine| engine.objects().unwrap()).collect()
}

fn all_objects() -> Vec<Value> {
    objects_of(ashlar_engines::all())
}

fn all_examples() -> Vec<Value> {
    let examples = ashlar_engines::all().into_iter().flat_map(|engine| engine.examples);
    examples.flat_map(|example| serde_saphyr::from_multiple(example.manifest).expect(example.file)).collect()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn of_kind<'a>(objects: &'a [Value], kind: &str) -> Vec<&'a Value> {
    objects.iter().filter(|object| object["kind"] == kind).collect()
}

fn empty_world() -> World {
    World::new("2026-01-01T00:00:00Z".parse().unwrap(), "cluster.local").unwrap()
}

fn apply(world: &mut World, objects: &[Value]) {
    for object in objects {
        world.apply(object).unwrap_or_else(|error| panic!("{}: {error}", name(object)));
    }
}

/// The objects of one kind that the model has.
fn stored<'a>(world: &'a World, kind: &str) -> Vec<&'a Value> {
    world.server.all().map(|(_, object)| object).filter(|object| object["kind"] == kind).collect()
}

fn assert_all_clusters_run(world: &World) {
    for cluster in stored(world, "Cluster") {
        assert_eq!(cluster["status"]["phase"], "Running", "{}: {}", name(cluster), cluster["status"]["waits"]);
    }
}
