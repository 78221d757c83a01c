//! Rollouts, from version 1.0.0 of the store to 2.0.0.

use anyhow::Result;
use ashlar_api::keys::label;
use ashlar_model::{World, is_ready};
use ashlar_planner::Kind;
use serde_json::{Value, json};

use crate::cases::{change, key, restarts, running};
use crate::desired::Shape;
use crate::outcome::check_health;

/// Returns the status. At no time are fewer pods ready than `least`.
fn roll(world: &mut World, list: &str, name: &str, changes: Value, least: usize) -> Result<Value> {
    let mut member = json!({"name": name, "serviceVersion": "2.0.0"});
    json_patch::merge(&mut member, &changes);
    let spec = json!({"clusterName": "db", list: [member]});
    world.apply(&json!({"apiVersion": "apps.kubeblocks.io/v1alpha1", "kind": "Rollout", "metadata": {"name": "two"}, "spec": spec}))?;
    world.settle_with(|world, _| {
        let ready = world.server.list(Kind::Pod).filter(|(_, pod)| is_ready(pod)).count();
        anyhow::ensure!(ready >= least, "only {ready} pods are ready");
        Ok(())
    })?;
    Ok(world.server.get(&key(Kind::Rollout, "two")).unwrap()["status"].clone())
}

fn of_store(world: &mut World, changes: Value, least: usize) -> Result<Value> {
    roll(world, "components", "store", changes, least)
}

fn images(world: &World) -> Vec<String> {
    let image = |pod: &Value| pod["spec"]["containers"][0]["image"].as_str().unwrap().to_owned();
    world
        .server
        .list(Kind::Pod)
        .filter(|(key, _)| key.name.starts_with("db-"))
        .map(|(key, pod)| format!("{} {}", key.name, image(pod)))
        .collect()
}

#[test]
fn in_place_keeps_the_pods_names() -> Result<()> {
    let mut world = running(Shape::Single)?;
    assert_eq!(of_store(&mut world, json!({"strategy": {"inplace": {}}}), 2)?["state"], "Succeed");
    assert_eq!(images(&world), ["db-store-0 store:2", "db-store-1 store:2", "db-store-2 store:2"]);
    assert!(world.server.get(&key(Kind::Cluster, "db")).unwrap()["metadata"]["labels"][label::ROLLOUT].is_null());
    check_health(&world)
}

#[test]
fn replace_adds_a_pod_before_it_removes_one_and_later_upgrades_reach_the_new_pods() -> Result<()> {
    let mut world = running(Shape::Single)?;
    let paused = of_store(&mut world, json!({"strategy": {"replace": {"perInstanceIntervalSeconds": -1}}}), 3)?;
    assert!(paused["message"].as_str().unwrap().contains("is negative"), "{paused}");
    assert_eq!(images(&world), ["db-store-0 store:1", "db-store-1 store:1", "db-store-3 store:2"]);
    let done = of_store(&mut world, json!({"strategy": {"replace": {}}}), 3)?;
    assert_eq!((&done["state"], &done["components"][0]["rolledOutReplicas"]), (&json!("Succeed"), &json!(3)), "{done}");
    assert_eq!(images(&world), ["db-store-3 store:2", "db-store-4 store:2", "db-store-5 store:2"]);
    assert_eq!(restarts(&world), ["db-store-2", "db-store-1", "db-store-0"]);
    check_health(&world)?;
    change(&mut world, |spec| spec["componentSpecs"][0]["serviceVersion"] = "1.0.0".into())?;
    assert_eq!(images(&world), ["db-store-3 store:1", "db-store-4 store:1", "db-store-5 store:1"]);
    Ok(())
}

#[test]
fn a_canary_gets_no_traffic_until_it_is_promoted() -> Result<()> {
    let mut world = running(Shape::Single)?;
    let phase = |world: &World| {
        world.server.get(&key(Kind::Pod, "db-store-3")).unwrap()["metadata"]["labels"][label::RELEASE_PHASE].clone()
    };
    let held = of_store(&mut world, json!({"strategy": {"create": {"canary": true}}}), 3)?;
    assert!(held["message"].as_str().unwrap().contains("await promotion"), "{held}");
    assert_eq!(phase(&world), "canary");
    let done = of_store(&mut world, json!({"strategy": {"create": {"canary": true, "promotion": {"auto": true}}}}), 3)?;
    assert_eq!((&done["state"], phase(&world)), (&json!("Succeed"), json!("stable")), "{done}");
    assert_eq!(images(&world), ["db-store-0 store:1", "db-store-1 store:1", "db-store-3 store:2"]);
    Ok(())
}

#[test]
fn every_shard_is_replaced() -> Result<()> {
    let mut world = running(Shape::Sharded)?;
    let pods = images(&world).len();
    let name = world.server.get(&key(Kind::Cluster, "db")).unwrap()["spec"]["shardings"][0]["name"].clone();
    let done = roll(&mut world, "shardings", name.as_str().unwrap(), json!({"strategy": {"replace": {}}}), pods)?;
    assert_eq!(done["state"], "Succeed", "{done}");
    assert_eq!(images(&world).iter().map(|line| line.ends_with("store:2")).collect::<Vec<_>>(), vec![true; pods]);
    check_health(&world)
}

#[test]
fn what_cannot_be_finished_is_refused_before_a_pod_changes() -> Result<()> {
    for (changes, words) in [
        (json!({"strategy": {}}), "needs one of"),
        (json!({"strategy": {"replace": {}}, "serviceVersion": "9.9.9"}), "9.9.9"),
        (json!({"strategy": {"create": {}}, "replicas": 4}), "from 1 to 3"),
        (json!({"strategy": {"create": {"promotion": {"condition": {}}}}}), "promotion.condition"),
        (json!({"strategy": {"inplace": {}}, "name": "absent"}), "absent"),
    ] {
        let mut world = running(Shape::Single)?;
        let before = images(&world);
        let status = of_store(&mut world, changes, 3)?;
        assert!(status["state"] == "Error" && status["message"].as_str().unwrap().contains(words), "{status}");
        assert_eq!(images(&world), before);
    }
    Ok(())
}
