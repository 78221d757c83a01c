//! No stop, restart, scale-in or new name deletes a pod that holds the last copy of its data.

use anyhow::Result;
use ashlar_api::keys::annotation;
use ashlar_model::World;
use ashlar_planner::Kind;
use serde_json::{Value, json};

use crate::{
    cases::{change, key, restarts, running},
    desired::Shape,
    outcome::check_health,
};

fn with_deleted_claims(replicas: usize, ordinals: &[usize]) -> Result<World> {
    let mut world = running(Shape::Single)?;
    set(&mut world, "replicas", replicas.into())?;
    for ordinal in ordinals {
        world.server.delete(&key(Kind::PersistentVolumeClaim, &format!("data-db-store-{ordinal}")));
    }
    world.settle()?;
    world.journal.clear();
    Ok(world)
}

fn set(world: &mut World, field: &str, value: Value) -> Result<()> {
    change(world, |spec| spec["componentSpecs"][0][field] = value)
}

fn status(world: &World) -> &Value {
    &world.server.get(&key(Kind::Cluster, "db")).unwrap()["status"]
}

#[track_caller]
fn assert_held(world: &World, phase: &str) {
    assert_eq!(restarts(world), [""; 0]);
    assert_eq!([&status(world)["phase"], &status(world)["waits"][0]["reason"]], [phase, "LastCopy"]);
}

#[test]
fn a_stop_waits_until_the_leaders_data_is_on_a_claim_that_stays() -> Result<()> {
    let mut world = with_deleted_claims(2, &[0, 1])?;
    set(&mut world, "stop", true.into())?;
    assert_held(&world, "Stopping");
    world.server.delete(&key(Kind::Pod, "db-store-1"));
    world.settle()?;
    assert_held(&world, "Stopping");
    assert_eq!(world.server.keys(Kind::Pod).len(), 2);
    world.server.delete(&key(Kind::Pod, "db-store-0"));
    world.settle()?;
    assert_eq!(status(&world)["phase"], "Stopped");
    Ok(())
}

#[test]
fn a_stop_goes_ahead_when_only_a_followers_claim_is_deleted() -> Result<()> {
    let mut world = with_deleted_claims(2, &[1])?;
    set(&mut world, "stop", true.into())?;
    assert_eq!(status(&world)["phase"], "Stopped");
    Ok(())
}

#[test]
fn a_lone_pod_with_a_deleted_claim_is_restarted_only_once_a_replica_has_its_data() -> Result<()> {
    let mut world = with_deleted_claims(1, &[0])?;
    set(&mut world, "annotations", json!({annotation::RESTART: "now"}))?;
    assert_held(&world, "Updating");
    set(&mut world, "replicas", 2.into())?;
    assert_eq!(restarts(&world), ["db-store-0"]);
    check_health(&world)
}

#[test]
fn a_pod_that_has_ended_is_replaced_unless_its_deleted_claim_holds_the_last_copy() -> Result<()> {
    for (replicas, is_kept) in [(1, true), (2, false)] {
        let mut world = with_deleted_claims(replicas, &[replicas - 1])?;
        let pod = key(Kind::Pod, &format!("db-store-{}", replicas - 1));
        world.server.edit(&pod, |pod| pod["status"] = json!({"phase": "Failed", "reason": "Evicted"}));
        world.server.now += jiff::SignedDuration::from_secs(60);
        world.settle()?;
        assert_eq!(restarts(&world).is_empty(), is_kept);
        assert_eq!(status(&world)["waits"][0]["reason"] == "LastCopy", is_kept, "{:#}", status(&world));
    }
    Ok(())
}

#[test]
fn a_scale_in_keeps_the_only_claim_that_is_not_deleted() -> Result<()> {
    let mut world = with_deleted_claims(2, &[0])?;
    set(&mut world, "replicas", 1.into())?;
    assert_held(&world, "Updating");
    Ok(())
}

#[test]
fn a_component_is_removed_only_by_an_edit_that_adds_none_and_never_under_do_not_terminate() -> Result<()> {
    let mut world = running(Shape::Single)?;
    let has_data = |world: &World| world.server.get(&key(Kind::PersistentVolumeClaim, "data-db-store-0")).is_some();
    let store = world.server.get(&key(Kind::Cluster, "db")).unwrap()["spec"]["componentSpecs"][0].clone();
    let mut other = store.clone();
    other["name"] = "other".into();
    for (policy, components, reason) in [
        ("Delete", json!([other]), json!("InvalidSpec")),
        ("DoNotTerminate", json!([store, other]), json!(null)),
        ("Delete", json!([{"name": "other", "replicas": 5}]), json!("InvalidSpec")),
        ("DoNotTerminate", json!([other]), json!("DeletionBlocked")),
    ] {
        change(&mut world, |spec| *spec = json!({"terminationPolicy": policy, "componentSpecs": components}))?;
        assert_eq!(status(&world)["waits"][0]["reason"], reason);
        assert!(has_data(&world) && restarts(&world).is_empty());
    }
    change(&mut world, |spec| spec["terminationPolicy"] = "Delete".into())?;
    assert!(!has_data(&world));
    Ok(())
}

#[test]
fn a_copied_manifest_gets_no_claim_of_a_protected_cluster() -> Result<()> {
    let mut world = running(Shape::Single)?;
    let mut spec = world.server.get(&key(Kind::Cluster, "db")).unwrap()["spec"].clone();
    change(&mut world, |spec| spec["terminationPolicy"] = "DoNotTerminate".into())?;
    spec["componentSpecs"][0]["volumeClaimTemplates"][0]["persistentVolumeClaimName"] = "data-db-store".into();
    world.apply(
        &json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": "Cluster", "metadata": {"name": "copy"}, "spec": spec}),
    )?;
    world.settle()?;
    let copy = key(Kind::Cluster, "copy");
    assert_eq!(world.server.get(&copy).unwrap()["status"]["waits"][0]["reason"], "NameTaken");
    assert_eq!(world.server.keys(Kind::Pod).len(), 3);
    world.server.delete(&copy);
    world.settle()?;
    check_health(&world)
}
