//! Hands a broker over in the model, to find out what Ashlar would do to it.

use std::collections::BTreeMap;

use anyhow::Result;
use ashlar_api::Wait;
use ashlar_api::topology::RabbitmqCluster;
use ashlar_client::check::{self, Severity};
use ashlar_client::engines::{self, Engine};
use ashlar_client::stored;
use ashlar_model::World;
use ashlar_planner::{AnyObject, Key, Kind};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{Client, api::DynamicObject};
use serde::Deserialize;
use serde_json::json;

use super::{broker::Broker, handover};
use crate::adopt::effects::{self, Effect};

/// The objects in a namespace that a broker has or may refer to.
pub type Surroundings = BTreeMap<Key, DynamicObject>;

pub async fn surroundings(client: &Client, namespace: &str) -> Result<Surroundings> {
    let mut objects = Surroundings::new();
    for kind in [Kind::Secret, Kind::ConfigMap, Kind::Service, Kind::ServiceAccount, Kind::PersistentVolumeClaim] {
        objects.extend(stored::list(client, kind, namespace).await?.into_iter().flatten());
    }
    objects.extend(stored::list(client, Kind::StorageClass, "").await?.into_iter().flatten());
    Ok(objects)
}

pub fn run(broker: &Broker, surroundings: &Surroundings, cluster_domain: &str) -> Result<Vec<Effect>> {
    let faults = schema_faults(broker, cluster_domain)?;
    if !faults.is_empty() {
        return Ok(faults);
    }
    let mut objects = surroundings.clone();
    for pod in &broker.pods {
        objects.insert(pod.key(), DynamicObject::deserialize(pod.to_json())?);
    }
    objects.insert(broker.key.clone(), broker.object.clone());

    let mut world = World::new(Timestamp::now(), cluster_domain)?;
    for definition in engines::definitions()?.iter().filter(|own| Engine::of(own) == Engine::named("rabbitmq")) {
        world.apply(&definition.body)?;
    }
    let edited = handover::keys(broker);
    for (key, object) in &objects {
        let mut object = object.clone();
        if edited.contains(key) {
            handover::edit(broker, key, &mut object);
        }
        object.metadata.managed_fields = None;
        let mut object = serde_json::to_value(object)?;
        if *key == broker.key {
            object["status"].take();
            RabbitmqCluster::fill_defaults(&mut object);
        }
        world.server.put(key, object);
    }
    world.settle()?;

    let mut found = effects::of(&world, &objects, |key, _| key.namespace == broker.key.namespace);
    let status = world.server.get(&broker.key).map(|object| object["status"].clone()).unwrap_or_default();
    let waits = Vec::<Wait>::deserialize(&status["waits"]).unwrap_or_default();
    found.extend(waits.first().map(|wait| Effect::Harm(format!("it would wait for {wait}"))));
    for condition in Vec::<Condition>::deserialize(&status["conditions"]).unwrap_or_default() {
        let lines = condition.message.lines().map(String::from);
        match condition.type_.as_str() {
            "Misconfigured" => found.extend(lines.map(Effect::Harm)),
            "FieldsIgnored" | "Notice" => found.extend(lines.map(Effect::Change)),
            _ => {}
        }
    }
    Ok(found)
}

/// What Ashlar's CRD would refuse in the spec, or drop from it.
fn schema_faults(broker: &Broker, cluster_domain: &str) -> Result<Vec<Effect>> {
    let Key { kind, namespace, name } = &broker.key;
    let object = json!({
        "apiVersion": kind.resource().api_version,
        "kind": kind.name(),
        "metadata": {"name": name, "namespace": namespace},
        "spec": broker.object.data["spec"],
    });
    let mut world = World::new(Timestamp::now(), cluster_domain)?;
    let (_, findings) = check::apply(&mut world, &[ashlar_manifests::from_value("", object)?])?;
    let faults = findings.iter().filter(|finding| finding.severity == Severity::Fault);
    Ok(faults.map(|fault| Effect::Harm(fault.without_place())).collect())
}
