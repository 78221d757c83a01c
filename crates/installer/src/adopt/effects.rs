//! What the operator has done to adopted objects in the model, as far as a user must know of it.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::keys::label;
use ashlar_model::{JournalEntry, World};
use ashlar_planner::{Key, Kind, Verb};
use kube::api::DynamicObject;
use serde::Deserialize;

use super::inventory::label;

#[derive(PartialEq)]
pub enum Effect {
    /// It prevents the adoption.
    Harm(String),
    /// It is only reported.
    Change(String),
}

/// The effects on the objects for which `is_adopted` holds, each once. `before` has the objects of the real cluster.
pub fn of(
    world: &World,
    before: &BTreeMap<Key, DynamicObject>,
    is_adopted: impl Fn(&Key, &DynamicObject) -> bool,
) -> Vec<Effect> {
    let mut all = Vec::new();
    for entry in &world.journal {
        let (JournalEntry::Wrote { key, .. } | JournalEntry::Called { pod: key, .. }) = entry else { continue };
        let now = world.server.get(key).and_then(|object| DynamicObject::deserialize(object).ok());
        let (old, new) = (before.get(key), now.as_ref());
        if !old.or(new).is_some_and(|object| is_adopted(key, object)) {
            continue;
        }
        let named = match effect(entry, old, new) {
            Some(Effect::Harm(line)) => Effect::Harm(format!("{key}: {line}")),
            Some(Effect::Change(line)) => Effect::Change(format!("{key}: {line}")),
            None => continue,
        };
        if !all.contains(&named) {
            all.push(named);
        }
    }
    all
}

fn effect(entry: &JournalEntry, old: Option<&DynamicObject>, new: Option<&DynamicObject>) -> Option<Effect> {
    let (key, verb, remark) = match entry {
        JournalEntry::Wrote { key, verb, remark, .. } => (key, verb, remark),
        JournalEntry::Called { action, .. } => return Some(Effect::Change(format!("the action {action} runs in it"))),
        _ => return None,
    };
    let is_replica = old.or(new).is_some_and(|object| !label(object, label::SET).is_empty());
    let changed_entries = || old.zip(new).map(|(old, new)| changed_entries(old, new)).unwrap_or_default();
    let because = remark.split_once(", because ").map(|(_, cause)| format!(", because {cause}")).unwrap_or_default();
    Some(match (key.kind, verb) {
        (Kind::Pod, Verb::Delete | Verb::Update | Verb::Resize) if is_replica => {
            Effect::Harm(format!("it would be restarted{because}"))
        }
        (Kind::Pod, _) if is_replica && old.is_none() => Effect::Harm("it would be created".into()),
        (Kind::PersistentVolumeClaim | Kind::Service | Kind::Secret | Kind::Component, Verb::Delete)
            if old.is_some() =>
        {
            Effect::Harm("it would be deleted".into())
        }
        (Kind::PersistentVolumeClaim, _) if old.is_none() => Effect::Harm("it would be created".into()),
        (Kind::Secret, _) if !changed_entries().into_iter().all(is_address) => {
            Effect::Harm(format!("these entries would change: {}", changed_entries().join(", ")))
        }
        (Kind::Service, _) if old.zip(new).is_some_and(|(old, new)| !ports(old).is_subset(&ports(new))) => {
            Effect::Harm("it would lose a port".into())
        }
        (Kind::ConfigMap | Kind::Secret, _) if !changed_entries().is_empty() => {
            Effect::Change(format!("these entries are written differently: {}", changed_entries().join(", ")))
        }
        _ => return None,
    })
}

/// Whether the entry of a Secret only says where to connect, and follows from the spec and the other entries.
fn is_address(entry: &str) -> bool {
    ["connection_string", "host", "port"].contains(&entry) || entry.ends_with("-port")
}

fn changed_entries<'a>(old: &'a DynamicObject, new: &DynamicObject) -> Vec<&'a str> {
    let entries = old.data["data"].as_object().into_iter().flatten();
    entries.filter(|(name, text)| new.data["data"][*name] != **text).map(|(name, _)| name.as_str()).collect()
}

/// The Service's ports, without those of KubeBlocks' agent, which is reached at the pod's own address.
fn ports(service: &DynamicObject) -> BTreeSet<u64> {
    let ports = service.data["spec"]["ports"].as_array().into_iter().flatten();
    let is_agents = |name: &str| service.data["spec"]["clusterIP"] == "None" && ["http", "streaming"].contains(&name);
    ports
        .filter(|port| !port["name"].as_str().is_some_and(is_agents))
        .filter_map(|port| port["port"].as_u64())
        .collect()
}
