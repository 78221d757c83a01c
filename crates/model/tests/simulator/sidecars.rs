//! A sidecar that the proxy brings to the store.

use anyhow::Result;
use ashlar_model::World;
use ashlar_planner::Kind;
use serde_json::{Value, json};

use crate::cases::{key, restarts, running};
use crate::desired::Shape;

fn define(world: &mut World, selector: &str) -> Result<()> {
    let spec = json!({
        "name": "watcher",
        "owner": "proxy-1",
        "selectors": [format!("^{selector}-")],
        "containers": [{"name": "watcher", "image": "watcher:1", "volumeMounts": [{"name": "watch", "mountPath": "/w"}]}],
        "configs": [{"name": "watch", "template": "template", "volumeName": "watch"}],
    });
    world.apply(&json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": "SidecarDefinition", "metadata": {"name": "watcher"}, "spec": spec}))?;
    world.settle()
}

fn hosts(world: &World) -> Vec<&str> {
    let has_it = |pod: &Value| pod["spec"]["containers"].as_array().unwrap().iter().any(|it| it["name"] == "watcher");
    world.server.list(Kind::Pod).filter(|(_, pod)| has_it(pod)).map(|(key, _)| key.name.as_str()).collect()
}

#[test]
fn the_selected_pods_get_it_with_its_files() -> Result<()> {
    let mut world = running(Shape::Ordered)?;
    define(&mut world, "store")?;
    assert_eq!(hosts(&world), ["db-store-0", "db-store-1", "db-store-2"]);
    assert!(world.server.get(&key(Kind::ConfigMap, "db-store-watch")).is_some());
    crate::outcome::check_health(&world)
}

#[test]
fn a_cluster_without_the_owner_is_left_alone() -> Result<()> {
    let mut world = running(Shape::Single)?;
    define(&mut world, "store")?;
    assert!(hosts(&world).is_empty() && restarts(&world).is_empty());
    crate::outcome::check_health(&world)
}

#[test]
fn an_owner_without_a_host_says_so() -> Result<()> {
    let mut world = running(Shape::Ordered)?;
    define(&mut world, "absent")?;
    let waits = &world.server.get(&key(Kind::Cluster, "db")).unwrap()["status"]["waits"];
    assert_eq!(waits[0]["object"]["kind"], "SidecarDefinition", "{waits}");
    assert!(restarts(&world).is_empty());
    Ok(())
}
