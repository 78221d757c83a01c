//! The controllers avoid needless reconciles and writes, and hide no wait by that.

use anyhow::{Context, Result};
use ashlar_model::World;
use ashlar_planner::Kind;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::{
    cases::key,
    desired::{Desired, Shape},
};

const PLAIN: &str = "
apiVersion: apps.kubeblocks.io/v1
kind: ComponentDefinition
metadata: {name: plain}
spec: {serviceVersion: 1.0.0, runtime: {containers: [{name: a, image: a}]}}
---
apiVersion: apps.kubeblocks.io/v1
kind: Cluster
metadata: {name: db}
spec: {terminationPolicy: Delete, componentSpecs: [{name: a, componentDef: plain, replicas: 1}]}";

/// Lets the operator do all that it can now, while no pod moves. Returns its number of reconciles.
fn work(world: &mut World) -> usize {
    let mut reconciles = 0;
    loop {
        Kind::ALL.iter().for_each(|kind| world.operator.deliver(*kind, usize::MAX, false, &world.server));
        if world.operator.plan(&world.server) {
            reconciles += 1;
        } else if !world.write(0, false) {
            return reconciles;
        }
    }
}

#[test]
fn pods_that_do_not_start_go_unreported_for_a_moment_and_less_than_five_seconds() -> Result<()> {
    let mut world = World::new(Timestamp::from_second(1_800_000_000)?, "cluster.local")?;
    serde_saphyr::from_multiple::<Value>(PLAIN)?.iter().try_for_each(|manifest| world.apply(manifest).map(drop))?;
    let start = world.server.now;
    let mut reasons = Vec::new();
    while world.server.now < start + SignedDuration::from_secs(5) {
        work(&mut world);
        let cluster = world.server.get(&key(Kind::Cluster, "db")).context("no Cluster")?;
        reasons.push(cluster["status"]["waits"][0]["reason"].clone());
        world.server.now = world.operator.next_alarm().context("no alarm")?;
    }
    assert_eq!(reasons.first(), Some(&json!("Reconciling")));
    assert_eq!(reasons.last(), Some(&json!("PodStarting")));
    Ok(())
}

#[test]
fn one_pods_change_takes_as_many_reconciles_among_many_shards_as_among_few() -> Result<()> {
    let reconciles = |shards| {
        let mut desired = Desired::plain(Shape::Sharded);
        desired.shards = shards;
        desired.replicas = 1;
        let mut world = crate::new_world(desired)?;
        world.settle()?;
        let pod = world.server.keys(Kind::Pod).into_iter().find(|pod| pod.name.contains("shard")).context("no pod")?;
        world.server.edit(&pod, |pod| pod["status"]["conditions"] = json!([]));
        let reconciles = work(&mut world);
        assert_eq!(world.server.get(&key(Kind::Cluster, "db")).context("no Cluster")?["status"]["phase"], "Updating");
        anyhow::Ok(reconciles)
    };
    assert_eq!(reconciles(2)?, reconciles(8)?);
    Ok(())
}

#[test]
fn a_set_whose_pods_are_all_refused_tries_few_of_them_and_ever_less_often() -> Result<()> {
    let mut world = World::new(Timestamp::from_second(1_800_000_000)?, "cluster.local")?;
    world.server.full_namespaces.insert("default".into());
    let manifests =
        PLAIN.replace("replicas: 1", "replicas: 200").replace("runtime:", "podManagementPolicy: Parallel, runtime:");
    serde_saphyr::from_multiple::<Value>(&manifests)?.iter().try_for_each(|it| world.apply(it).map(drop))?;
    let start = world.server.now;
    let mut attempts = Vec::new();
    while world.server.now < start + SignedDuration::from_mins(5) {
        Kind::ALL.iter().for_each(|kind| world.operator.deliver(*kind, usize::MAX, false, &world.server));
        if world.operator.next_write(0).is_some_and(|write| write.key.kind == Kind::Pod) {
            attempts.push(world.server.now.duration_since(start).as_secs());
        }
        if !world.write(0, false) && !world.operator.plan(&world.server) {
            world.server.now = world.operator.next_alarm().context("no alarm")?;
        }
    }
    let within = |seconds: std::ops::Range<i64>| attempts.iter().filter(|time| seconds.contains(time)).count();
    assert!(within(0..60) <= 32 && within(240..300) == 6, "{attempts:?}");
    let cluster = world.server.get(&key(Kind::Cluster, "db")).context("no Cluster")?;
    assert_eq!(cluster["status"]["waits"][0]["reason"], "WriteRefused");

    world.server.full_namespaces.clear();
    world.settle()?;
    assert_eq!(world.server.keys(Kind::Pod).len(), 200);
    Ok(())
}
