//! Particular cases, each run once and without random faults.

use std::collections::BTreeMap;

use anyhow::Result;
use ashlar_api::keys::{annotation, label};
use ashlar_model::{JournalEntry, World};
use ashlar_planner::{Key, Kind, Registries, Verb};
use serde_json::{Value, json};

use crate::desired::{Desired, Shape};

pub fn running(shape: Shape) -> Result<World> {
    let mut world = crate::new_world(Desired::plain(shape))?;
    world.settle()?;
    crate::outcome::check_health(&world)?;
    world.journal.clear();
    Ok(world)
}

pub fn key(kind: Kind, name: &str) -> Key {
    Key::new(kind, "default", name)
}

pub fn change(world: &mut World, edit: impl FnOnce(&mut Value)) -> Result<()> {
    world.server.edit(&key(Kind::Cluster, "db"), |cluster| edit(&mut cluster["spec"]));
    world.settle()
}

fn names(world: &World, kind: Kind, prefix: &str) -> Vec<String> {
    world.server.keys(kind).into_iter().map(|key| key.name).filter(|name| name.starts_with(prefix)).collect()
}

/// The actions that have run, each with what it was about.
fn actions(world: &World, kinds: &[&str]) -> Vec<String> {
    let action = |entry: &JournalEntry| match entry {
        JournalEntry::Called { action, parameters, .. } if kinds.contains(&action.as_str()) => {
            Some(format!("{action} {}", parameters.iter().find(|(name, _)| name.ends_with("_NAME"))?.1))
        }
        _ => None,
    };
    world.journal.iter().filter_map(action).collect()
}

pub fn restarts(world: &World) -> Vec<&str> {
    let restart = |entry| match entry {
        &JournalEntry::Wrote { ref key, verb: Verb::Delete | Verb::Update, .. } if key.kind == Kind::Pod => {
            Some(key.name.as_str())
        }
        _ => None,
    };
    world.journal.iter().filter_map(restart).collect()
}

#[test]
fn an_operator_that_injects_something_else_and_knows_newer_versions_restarts_nothing() -> Result<()> {
    let mut world = running(Shape::Single)?;
    change(&mut world, |spec| spec["componentSpecs"][0]["serviceVersion"] = "".into())?;
    world.agent_image = "another".into();
    world.restart_operator();
    let mut newer = crate::DEFINITIONS[1].clone();
    newer["metadata"]["name"] = "store-2".into();
    newer["spec"]["serviceVersion"] = "3.0.0".into();
    world.apply(&newer)?;
    world.settle()?;
    assert_eq!(restarts(&world), [""; 0]);

    change(&mut world, |spec| spec["componentSpecs"][0]["annotations"] = json!({annotation::RESTART: "now"}))?;
    assert_eq!(restarts(&world), ["db-store-2", "db-store-1", "db-store-0"]);
    let pod = &world.server.get(&key(Kind::Pod, "db-store-0")).unwrap()["spec"];
    assert_eq!([&pod["initContainers"][0]["image"], &pod["containers"][0]["image"]], ["another", "store:1"]);
    Ok(())
}

#[test]
fn mirrors_and_pull_secrets_restart_nothing_and_reach_new_pods_and_new_images() -> Result<()> {
    let mut world = running(Shape::Single)?;
    let mirrors = vec!["docker.io=mirror.example".parse().unwrap()];
    world.registries = Registries { mirrors, pull_secrets: vec!["key".into()] };
    world.restart_operator();
    world.settle()?;
    assert_eq!(restarts(&world), [""; 0]);

    world.server.delete(&key(Kind::Pod, "db-store-1"));
    world.settle()?;
    let spec = |world: &World, pod| world.server.get(&key(Kind::Pod, pod)).unwrap()["spec"].clone();
    let pod = spec(&world, "db-store-1");
    assert_eq!(pod["imagePullSecrets"], json!([{"name": "key"}]));
    let images = [&pod["initContainers"][0]["image"], &pod["containers"][0]["image"]];
    assert_eq!(images, ["ashlar", "mirror.example/library/store:1"]);

    change(&mut world, |spec| spec["componentSpecs"][0]["serviceVersion"] = "2.0.0".into())?;
    assert_eq!(spec(&world, "db-store-0")["containers"][0]["image"], "mirror.example/library/store:2");
    crate::outcome::check_health(&world)
}

#[test]
fn a_follower_that_claims_to_lead_for_a_moment_gives_the_label_back() -> Result<()> {
    let mut world = running(Shape::Single)?;
    let leaders = |world: &World| -> Vec<String> {
        let labelled =
            world.server.list(Kind::Pod).filter(|(_, pod)| pod["metadata"]["labels"][label::ROLE] == "leader");
        labelled.map(|(key, _)| key.name.clone()).collect()
    };
    world.engines.false_leader = Some(key(Kind::Pod, "db-store-2"));
    world.settle()?;
    assert_eq!(leaders(&world), ["db-store-2"]);
    world.engines.false_leader = None;
    world.settle()?;
    assert_eq!(leaders(&world), ["db-store-0"]);
    crate::outcome::check_health(&world)
}

#[test]
fn an_offline_instance_leaves_and_another_takes_its_place() -> Result<()> {
    let mut world = running(Shape::Single)?;
    change(&mut world, |spec| spec["componentSpecs"][0]["offlineInstances"] = json!(["db-store-0"]))?;
    assert_eq!(actions(&world, &["memberJoin", "memberLeave"]), ["memberJoin db-store-3", "memberLeave db-store-0"]);
    assert_eq!(
        names(&world, Kind::PersistentVolumeClaim, ""),
        ["data-db-store-1", "data-db-store-2", "data-db-store-3"]
    );
    crate::outcome::check_health(&world)
}

#[test]
fn an_offline_shard_is_removed_after_its_successor_is_added() -> Result<()> {
    let mut world = running(Shape::Sharded)?;
    let before = names(&world, Kind::Component, "db-");
    change(&mut world, |spec| spec["shardings"][0]["offline"] = json!([before[0]]))?;
    let after = names(&world, Kind::Component, "db-");
    let new: Vec<_> = after.iter().filter(|name| !before.contains(name)).collect();
    assert!(after.len() == 3 && new.len() == 1 && !after.contains(&before[0]), "{after:?}");
    assert_eq!(
        actions(&world, &["shardAdd", "shardRemove"]),
        [format!("shardAdd {}", new[0]), format!("shardRemove {}", before[0])]
    );
    crate::outcome::check_health(&world)
}

#[test]
fn a_shard_template_takes_over_the_shards_that_it_names() -> Result<()> {
    let mut world = running(Shape::Sharded)?;
    let shards = names(&world, Kind::Component, "db-");
    let template = json!({"name": "hot", "shards": 1, "shardIDs": [shards[1].rsplit('-').next()], "replicas": 4});
    change(&mut world, |spec| spec["shardings"][0]["shardTemplates"] = json!([template]))?;
    let mut pods = BTreeMap::new();
    for (_, pod) in world.server.list(Kind::Pod).filter(|(key, _)| key.name.starts_with("db-")) {
        let labels = &pod["metadata"]["labels"];
        *pods.entry((labels[label::SET].as_str().unwrap(), labels[label::SHARD_TEMPLATE].as_str())).or_insert(0) += 1;
    }
    assert_eq!(pods, [((&*shards[0], None), 3), ((&*shards[1], Some("hot")), 4), ((&*shards[2], None), 3)].into());
    assert_eq!((restarts(&world), actions(&world, &["shardAdd", "shardRemove"])), (vec![], vec![]));
    crate::outcome::check_health(&world)
}

#[test]
fn retention_that_comes_with_the_deletion_still_counts() -> Result<()> {
    let mut world = running(Shape::Single)?;
    let cluster = key(Kind::Cluster, "db");
    world.server.edit(&cluster, |it| {
        it["spec"]["componentSpecs"][0]["persistentVolumeClaimRetentionPolicy"] = json!({"whenDeleted": "Retain"})
    });
    world.server.delete(&cluster);
    world.settle()?;
    let left: Vec<_> = world.server.all().filter(|(key, _)| key.name.contains("db")).collect();
    assert!(left.iter().all(|(_, it)| it["metadata"]["ownerReferences"].as_array().is_none_or(Vec::is_empty)));
    let left: Vec<&str> = left.iter().map(|(key, _)| key.name.as_str()).collect();
    assert_eq!(left, ["data-db-store-0", "data-db-store-1", "data-db-store-2", "db-store-account-admin"]);
    Ok(())
}

#[test]
fn a_scale_in_that_is_made_and_undone_during_a_pause_deletes_nothing() -> Result<()> {
    let mut world = running(Shape::Single)?;
    let pause = |world: &mut World, value: Value| {
        world
            .server
            .edit(&key(Kind::Cluster, "db"), |it| it["metadata"]["annotations"] = json!({annotation::PAUSED: value}))
    };
    pause(&mut world, "true".into());
    change(&mut world, |spec| spec["componentSpecs"][0]["replicas"] = 1.into())?;
    change(&mut world, |spec| spec["componentSpecs"][0]["replicas"] = 3.into())?;
    pause(&mut world, "false".into());
    world.settle()?;
    assert!(world.journal.is_empty(), "{:?}", world.journal);
    crate::outcome::check_health(&world)
}

#[test]
fn an_object_that_cannot_be_read_says_so_and_stops_no_other() -> Result<()> {
    let mut world = crate::new_world(Desired::plain(Shape::Single))?;
    let spec = json!({"terminationPolicy": "Delete", "componentSpecs": [{"name": "a", "replicas": 1u64 << 40}]});
    world.apply(
        &json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": "Cluster", "metadata": {"name": "odd"}, "spec": spec}),
    )?;
    world.settle()?;
    let status = |name| &world.server.get(&key(Kind::Cluster, name)).unwrap()["status"];
    assert_eq!([&status("db")["phase"], &status("odd")["waits"][0]["reason"]], ["Running", "InvalidSpec"]);
    Ok(())
}

#[test]
fn a_pod_that_loses_labels_gets_them_back_and_keeps_its_role() -> Result<()> {
    let pod = key(Kind::Pod, "db-store-0");
    for (lost, is_operator_away) in [(None, false), (None, true), (Some(label::SET), false)] {
        let mut world = running(Shape::Single)?;
        let before = world.server.get(&pod).unwrap()["metadata"].clone();
        world.server.edit(&pod, |pod| {
            let labels = pod["metadata"]["labels"].as_object_mut().unwrap();
            labels.retain(|name, _| name == label::REVISION || lost.is_some_and(|lost| name != lost));
        });
        if is_operator_away {
            world.restart_operator();
        }
        world.settle()?;
        let after = &world.server.get(&pod).unwrap()["metadata"];
        assert_eq!([&after["uid"], &after["labels"]], [&before["uid"], &before["labels"]]);
        crate::outcome::check_health(&world)?;
    }
    Ok(())
}

#[test]
fn a_cluster_says_what_its_older_agents_lack_until_they_are_restarted() -> Result<()> {
    let mut world = running(Shape::Single)?;
    let notice = |world: &World| {
        let conditions = world.server.get(&key(Kind::Cluster, "db")).unwrap()["status"]["conditions"].as_array();
        conditions.unwrap().iter().find(|it| it["type"] == "Notice").map(|it| it["message"].clone())
    };
    let pod = key(Kind::Pod, "db-store-1");
    world.engines.old_agents.insert(world.server.get(&pod).unwrap()["metadata"]["uid"].as_str().unwrap().into());
    let mut definition = crate::DEFINITIONS[1].clone();
    definition["spec"]["agentRevisions"] = json!([{"revision": 1, "protections": "a seat belt"}]);
    world.apply(&definition)?;
    world.settle()?;
    let expected = "store: Until the next restart, the older agent in db-store-1 lacks a seat belt";
    assert_eq!(notice(&world), Some(expected.into()));
    assert_eq!(restarts(&world), [""; 0]);
    world.server.delete(&pod);
    world.settle()?;
    assert_eq!(notice(&world), None);
    crate::outcome::check_health(&world)
}

#[test]
fn a_cluster_says_that_its_definition_has_been_deleted() -> Result<()> {
    let mut world = running(Shape::Single)?;
    world.server.delete(&Key::new(Kind::ComponentDefinition, "", "store-1"));
    world.settle()?;
    let conditions = world.server.get(&key(Kind::Cluster, "db")).unwrap()["status"]["conditions"].to_string();
    assert!(conditions.contains("store-1 was deleted"), "{conditions}");
    crate::outcome::check_health(&world)
}
