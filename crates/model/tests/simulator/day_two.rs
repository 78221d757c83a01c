//! Cases about certificates, fleets, upgrades and unusual requests, each run once.

use std::collections::BTreeMap;

use anyhow::Result;
use ashlar_api::keys::{annotation, label};
use ashlar_model::{JournalEntry, World, is_ready};
use ashlar_planner::{Key, Kind};
use jiff::SignedDuration;
use serde_json::{Value, json};

use crate::cases::{change, key, restarts, running};
use crate::desired::{Desired, Shape};

type Settings = BTreeMap<String, String>;

/// Each engine's settings, by pod UID: its file when the pod was created, with every later reconfigure call applied.
pub fn engine_settings(world: &World) -> BTreeMap<String, Settings> {
    let mut files = BTreeMap::new();
    let mut engines = BTreeMap::new();
    let mut uids = BTreeMap::<_, Vec<_>>::new();
    for change in &world.server.log {
        let metadata = &change.object["metadata"];
        let name = &change.key.name;
        if let Some(text) = change.object["data"]["conf"].as_str() {
            let lines = text.lines().filter_map(|line| line.split_once(' '));
            files.insert(name.clone(), Settings::from_iter(lines.map(|(key, value)| (key.into(), value.into()))));
        } else if let Some(set) = metadata["labels"][label::SET].as_str().filter(|_| change.key.kind == Kind::Pod) {
            let uid = metadata["uid"].as_str().unwrap();
            engines.entry(uid.to_owned()).or_insert_with(|| {
                uids.entry(name).or_default().push(uid);
                files.get(&format!("{set}-conf")).cloned().unwrap_or_default()
            });
        }
    }
    let mut lives = BTreeMap::new();
    for entry in &world.journal {
        match entry {
            JournalEntry::Wrote { key, is_new: true, .. } if key.kind == Kind::Pod => {
                *lives.entry(&key.name).or_insert(0) += 1
            }
            JournalEntry::Called { action, pod, parameters } if action == "reconfigure" => {
                let [key, value] = ["NAME", "VALUE"].map(|it| parameters[&format!("ASHLAR_PARAMETER_{it}")].clone());
                engines.get_mut(uids[&pod.name][lives[&pod.name] - 1]).unwrap().insert(key, value);
            }
            _ => {}
        }
    }
    engines
}

fn get<'a>(world: &'a World, kind: Kind, name: &str) -> &'a Value {
    world.server.get(&key(kind, name)).unwrap()
}

fn request(world: &mut World, name: &str, annotations: Value, mut spec: Value) -> Result<()> {
    spec["clusterName"] = "db".into();
    let metadata = json!({"name": name, "annotations": annotations});
    world.apply(&json!({"apiVersion": "operations.kubeblocks.io/v1alpha1", "kind": "OpsRequest", "metadata": metadata, "spec": spec}))?;
    Ok(())
}

fn define(world: &mut World, edit: impl FnOnce(&mut Value)) -> Result<()> {
    world.server.edit(&Key::new(Kind::ComponentDefinition, "", "store-1"), edit);
    world.settle()
}

#[test]
fn a_certificate_is_renewed_in_time_and_restarts_only_an_engine_that_cannot_reload() -> Result<()> {
    for (reloads, restarted) in [("true", 0), ("false", 3)] {
        let mut world = running(Shape::Single)?;
        define(&mut world, |it| it["metadata"]["annotations"] = json!({annotation::RELOADS_CERTIFICATES: reloads}))?;
        change(&mut world, |spec| spec["componentSpecs"][0]["tls"] = true.into())?;
        world.journal.clear();
        let files = |world: &World| get(world, Kind::Secret, "db-store-tls-certs")["data"].clone();
        let first = files(&world);
        world.server.delete(&key(Kind::Secret, "db-tls-ca"));
        world.server.now += SignedDuration::from_hours(240 * 24);
        world.settle()?;
        assert_eq!(files(&world), first);

        let service = json!({"name": "more", "serviceName": "more", "spec": {"ports": [{"port": 1}]}});
        change(&mut world, |spec| spec["services"] = json!([service]))?;
        let named = files(&world);
        assert!(named["tls.crt"] != first["tls.crt"] && restarts(&world).is_empty());

        world.server.now += SignedDuration::from_hours(4 * 24);
        world.settle()?;
        assert!(files(&world)["tls.crt"] != named["tls.crt"] && files(&world)["ca.crt"] == first["ca.crt"]);
        assert_eq!(restarts(&world).len(), restarted);
        world.server.delete(&key(Kind::Cluster, "db"));
        world.settle()?;
        assert_eq!(world.server.all().find(|(key, _)| key.name.starts_with("db")), None);
    }
    Ok(())
}

fn fleet(size: usize) -> Result<World> {
    let mut world = running(Shape::Single)?;
    let mut cluster = Desired::plain(Shape::Single).manifests().remove(0);
    for number in 1..size {
        cluster["metadata"]["name"] = format!("db{number}").into();
        world.apply(&cluster)?;
    }
    world.settle().map(|()| world)
}

fn set_template(world: &mut World, text: &str) {
    world.server.edit(&key(Kind::ConfigMap, "template"), |it| it["data"]["conf"] = text.into());
}

fn troubled_sets(world: &World) -> Vec<&str> {
    let pods = world.server.list(Kind::Pod).filter(|(_, pod)| !is_ready(pod));
    let mut sets: Vec<&str> = pods.map(|(_, pod)| pod["metadata"]["labels"][label::SET].as_str().unwrap()).collect();
    sets.dedup();
    sets
}

fn has_bad_file(server: &ashlar_model::Server, pod: &Value) -> bool {
    let file = format!("{}-conf", pod["metadata"]["labels"][label::SET].as_str().unwrap());
    server.get(&key(Kind::ConfigMap, &file)).is_some_and(|it| it["data"].to_string().contains("666"))
}

#[test]
fn a_change_to_many_clusters_rolls_five_at_a_time_and_halts_when_they_break() -> Result<()> {
    let mut world = fleet(12)?;
    let mut most = 0;
    set_template(&mut world, "memory 2\n");
    world.settle_with(|world, _| {
        most = most.max(troubled_sets(world).len());
        Ok(())
    })?;
    assert_eq!((most, restarts(&world).len()), (5, 36));

    world.crashes = has_bad_file;
    set_template(&mut world, "memory 666\n");
    world.settle()?;
    let broken = troubled_sets(&world).len();
    let halted =
        world.server.list(Kind::Cluster).filter(|(_, it)| it["status"]["message"].to_string().contains("have halted"));
    assert_eq!((broken, halted.count()), (5, 7));
    assert_eq!(world.server.list(Kind::Pod).filter(|(_, pod)| !is_ready(pod)).count(), 5, "more than first pods broke");

    set_template(&mut world, "memory 2\n");
    world.settle()?;
    crate::outcome::check_health_of_pods(&world)
}

#[test]
fn an_update_that_the_policy_forbids_comes_to_rest_in_a_fleet_too() -> Result<()> {
    let mut world = fleet(3)?;
    let strict = json!({"podUpdatePolicy": "StrictInPlace", "annotations": {annotation::RESTART: "now"}});
    change(&mut world, |spec| json_patch::merge(&mut spec["componentSpecs"][0], &strict))?;
    assert_eq!(get(&world, Kind::Cluster, "db")["status"]["waits"][0]["reason"], "UpdateHeld");
    Ok(())
}

#[test]
fn a_definition_of_parameters_that_comes_later_restarts_nothing() -> Result<()> {
    let mut world = crate::new_world(Desired::plain(Shape::Single))?;
    world.server.delete(&Key::new(Kind::ParametersDefinition, "", "store"));
    let initial = json!({annotation::INIT_PARAMETERS: r#"{"store": {"assignments": {"size": "5"}}}"#});
    world.settle()?;
    world.server.edit(&key(Kind::Cluster, "db"), |it| it["metadata"]["annotations"] = initial);
    world.apply(crate::DEFINITIONS.iter().find(|it| it["kind"] == "ParametersDefinition").unwrap())?;
    world.settle()?;
    assert_eq!(get(&world, Kind::ComponentParameter, "db-store")["status"]["phase"], "Finished");
    assert_eq!(restarts(&world), [""; 0]);
    Ok(())
}

#[test]
fn an_edited_component_parameter_that_breaks_a_pod_is_taken_back_and_outlives_its_component() -> Result<()> {
    let mut world = running(Shape::Single)?;
    world.crashes = has_bad_file;
    let assign = |world: &mut World, size: &str| {
        let object = key(Kind::ComponentParameter, "db-store");
        world.server.edit(&object, |it| it["spec"]["desired"] = json!({"assignments": {"size": size}}));
        world.settle().map(|()| get(world, Kind::ComponentParameter, "db-store")["status"]["phase"].clone())
    };
    assert_eq!(assign(&mut world, "5\n")?, "Finished");
    assert_eq!(assign(&mut world, "five")?, "MergeFailed");
    world.journal.clear();
    assert_eq!(assign(&mut world, "666")?, "FailedAndPause");
    let status = &get(&world, Kind::Cluster, "db")["status"];
    assert!(status["phase"] == "Running" && status["waits"][0]["reason"] == "ParameterRejected", "{status}");
    assert!(restarts(&world).len() == 2 && restarts(&world)[0] == restarts(&world)[1], "{:?}", restarts(&world));

    world.server.delete(&key(Kind::Component, "db-store"));
    world.settle()?;
    assert!(get(&world, Kind::ConfigMap, "db-store-conf")["data"]["conf"].as_str().unwrap().ends_with("size 5\n"));
    world.server.delete(&key(Kind::ComponentParameter, "db-store"));
    world.settle()?;
    assert_eq!(get(&world, Kind::ComponentParameter, "db-store")["spec"]["desired"]["assignments"]["size"], "5\n");
    assert_eq!(restarts(&world).len(), 2);
    Ok(())
}

#[test]
fn only_the_listed_upgrades_are_made_and_one_that_fails_can_be_taken_back() -> Result<()> {
    let mut world = running(Shape::Single)?;
    let version = |world: &mut World, version: &str| {
        change(world, |spec| spec["componentSpecs"][0]["serviceVersion"] = version.into())?;
        anyhow::Ok(get(world, Kind::Cluster, "db")["status"]["message"].as_str().unwrap_or_default().to_owned())
    };
    define(&mut world, |it| {
        it["metadata"]["annotations"] = json!({annotation::UPGRADE_PATHS: r#"{"1": ["2"], "2": []}"#})
    })?;
    world.crashes = |_, pod| pod["spec"]["containers"][0]["image"] == "store:2";
    assert!(version(&mut world, "2.0.0")?.contains("it cannot start"));
    assert_eq!(version(&mut world, "1.0.0")?, "");
    world.crashes = |_, _| false;
    assert_eq!(version(&mut world, "2.0.0")?, "");
    world.journal.clear();
    assert!(
        version(&mut world, "1.0.0")?.contains("cannot go from version 2.0.0 to 1.0.0") && restarts(&world).is_empty()
    );
    Ok(())
}

#[test]
fn only_what_nothing_has_read_grows_in_place() -> Result<()> {
    for (cpu, memory, restarted) in [("2", "1Gi", 0), ("1000m", "1Gi", 0), ("500m", "1Gi", 3), ("2", "2Gi", 3)] {
        let mut world = running(Shape::Single)?;
        change(&mut world, |spec| {
            spec["componentSpecs"][0]["resources"]["limits"] = json!({"cpu": cpu, "memory": memory})
        })?;
        assert_eq!(restarts(&world).len(), restarted, "{cpu} and {memory}");
        let held = &get(&world, Kind::Pod, "db-store-0")["spec"]["containers"][0]["resources"]["limits"]["cpu"];
        assert_eq!(held, if cpu == "1000m" { "1" } else { cpu });
        crate::outcome::check_health(&world)?;
    }
    Ok(())
}

#[test]
fn a_request_that_runs_out_of_time_cancels_those_that_depend_on_it() -> Result<()> {
    let mut world = running(Shape::Single)?;
    change(&mut world, |spec| spec["componentSpecs"][0]["instanceUpdateStrategy"] = json!({"type": "OnDelete"}))?;
    let after = |name: &str| json!({annotation::AFTER_OPS: name});
    let restart = json!({"type": "Restart", "restart": [{"componentName": "store"}], "timeoutSeconds": 60});
    let chore =
        json!({"type": "Custom", "custom": {"opsDefinitionName": "chore", "components": [{"componentName": "store"}]}});
    request(&mut world, "slow", json!({}), restart)?;
    for (name, first) in [("a-dependent", "slow"), ("b-patient", "free"), ("free", ""), ("lost", "none")] {
        request(&mut world, name, after(first), chore.clone())?;
    }
    world.settle()?;
    let phases = world.server.list(Kind::OpsRequest).map(|(_, it)| it["status"]["phase"].as_str().unwrap());
    assert_eq!(Vec::from_iter(phases), ["Cancelled", "Succeed", "Succeed", "Failed", "Aborted"]);
    Ok(())
}

#[test]
fn a_plain_config_is_reloaded_when_its_file_changes() -> Result<()> {
    let mut world = crate::new_world(Desired::plain(Shape::Single))?;
    world.server.delete(&Key::new(Kind::ParametersDefinition, "", "store"));
    change(&mut world, |spec| spec["componentSpecs"][0]["configs"] = json!([{"name": "conf", "restart": false}]))?;
    world.journal.clear();
    set_template(&mut world, "other");
    world.settle()?;
    let told = world.journal.iter().filter_map(|entry| match entry {
        JournalEntry::Called { pod, parameters, .. } => {
            Some((pod.name.as_str(), &parameters["KB_CONFIG_FILES_UPDATED"][..9]))
        }
        _ => None,
    });
    assert_eq!(Vec::from_iter(told), ["db-store-2", "db-store-1", "db-store-0"].map(|pod| (pod, "conf:d929")));
    assert!(restarts(&world).is_empty());
    Ok(())
}
