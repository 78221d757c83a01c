//! What must hold once the faults have stopped.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use ashlar_api::{keys::label, names};
use ashlar_model::{World, is_ready};
use ashlar_planner::{Key, Kind};
use serde_json::{Value, json};

/// Every object, without what may differ from one run to the next.
pub type Facts = BTreeMap<String, String>;

pub fn facts(world: &World) -> Facts {
    let shards: Vec<&str> = world
        .server
        .list(Kind::Component)
        .filter_map(|(key, _)| key.name.strip_prefix("db-").filter(|it| it.starts_with("shard-")))
        .collect();
    let neutral = |text: String| {
        shards.iter().enumerate().fold(text, |text, (index, shard)| text.replace(shard, &format!("shard-{index}")))
    };
    let fact = |(key, object): (&Key, &Value)| {
        let metadata = &object["metadata"];
        let status = &object["status"];
        let mut labels = metadata["labels"].clone();
        labels.as_object_mut().map(|labels| [label::ROLE, label::REVISION].map(|name| labels.remove(name)));
        let content = match key.kind {
            Kind::Secret => json!(object["data"].as_object().map(|data| Vec::from_iter(data.keys()))),
            // A config's digest covers the names of shards.
            Kind::InstanceSet => json!([
                object["spec"]["replicas"],
                object["spec"]["template"]["spec"],
                object["spec"]["template"]["metadata"]["labels"],
                status["readyReplicas"],
                status["updatedReplicas"]
            ]),
            _ => json!([object["spec"], object["data"], object["subjects"], object["rules"]]),
        };
        let owner = &metadata["ownerReferences"][0]["name"];
        let rest = json!([
            labels,
            owner,
            metadata["finalizers"],
            metadata["deletionTimestamp"],
            status["phase"],
            status["waits"]
        ]);
        (neutral(key.to_string()), neutral(format!("{rest} {content}")))
    };
    world.server.all().filter(|(key, _)| key.name != names::CONCURRENT_UPDATES).map(fact).collect()
}

pub fn compare(got: &Facts, wanted: &Facts) -> Result<()> {
    match got.keys().chain(wanted.keys()).find(|name| got.get(*name) != wanted.get(*name)) {
        None => Ok(()),
        Some(name) => bail!("{name} is\n  {:?}\nand in an undisturbed run\n  {:?}", got.get(name), wanted.get(name)),
    }
}

/// Comparing runs would not show a fault that an undisturbed run has too.
pub fn check_health(world: &World) -> Result<()> {
    check_health_of_pods(world)?;
    let mut passwords =
        world.server.list(Kind::Secret).filter_map(|(key, secret)| Some((key, secret["data"].get("password")?)));
    let first = passwords.next();
    ensure!(passwords.all(|(_, password)| first.is_some_and(|first| first.1 == password)), "the passwords differ");
    Ok(())
}

pub fn check_health_of_pods(world: &World) -> Result<()> {
    for (key, cluster) in world.server.list(Kind::Cluster) {
        let status = &cluster["status"];
        ensure!(
            status["phase"] == "Running" && status["waits"].is_null(),
            "{key} is {}: {}",
            status["phase"],
            status["waits"]
        );
    }
    for (key, pod) in world.server.list(Kind::Pod).filter(|(_, pod)| pod["status"]["phase"] != "Succeeded") {
        let is_labelled = pod["metadata"]["labels"][label::ROLE] == "leader";
        ensure!(
            is_ready(pod) && is_labelled == world.engines.leads(key, pod),
            "{key} is not ready, or has the wrong role"
        );
    }
    Ok(())
}

/// A new operator, which remembers nothing, finds nothing to write. So no change went unnoticed.
pub fn check_fixed_point(world: &mut World) -> Result<()> {
    world.restart_operator();
    loop {
        world.poll_agents();
        if !world.operator.plan(&world.server) {
            return Ok(());
        }
        if let Some(write) = world.operator.next_write(0) {
            bail!("a new operator would {} {}: {}", write.verb, write.key, write.body);
        }
    }
}
