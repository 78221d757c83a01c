//! What comes before a change: a pause, requests in the queue, and work that is under way.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use ashlar_api::keys::{self, annotation, label};
use ashlar_api::operations::{OpsPhase, OpsRequest};
use ashlar_api::{Reason, Wait, names};
use ashlar_manifests::Manifest;
use ashlar_model::{OPERATOR_NAMESPACE, World};
use ashlar_planner::{AnyObject, Key, Kind, queues_behind};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

/// A pod that has not become ready in this time is not expected to, unless a request is waiting for it.
const START_TIME: SignedDuration = SignedDuration::from_mins(5);

/// Lets all that happen in the model, since it is not the change's doing. Returns what the change really waits for.
pub fn finish(world: &mut World, manifests: &[Manifest]) -> Result<Vec<Wait>> {
    let keys = Vec::from_iter(manifests.iter().filter_map(|it| Some((ashlar_model::key_of(&it.body)?, &it.body))));
    let clusters = BTreeSet::from_iter(keys.iter().filter_map(|(key, body)| {
        let name = if key.kind == Kind::Cluster { key.name.as_str() } else { body["spec"]["clusterName"].as_str()? };
        Some(Key::new(Kind::Cluster, &key.namespace, name))
    }));
    let requests = keys.iter().filter(|(key, _)| key.kind == Kind::OpsRequest);
    let requests = Vec::from_iter(requests.filter_map(|(_, body)| OpsRequest::deserialize(*body).ok()));
    let mut waits = resume(world, &clusters);

    let open = unfinished(world, &clusters);
    for earlier in open.iter().filter(|it| keys.iter().all(|(key, _)| *key != it.key())) {
        let own = Vec::from_iter(requests.iter().filter(|it| it.spec.cluster_name == earlier.spec.cluster_name));
        if own.iter().any(|request| queues_behind(request, earlier)) {
            let message = format!("this {} comes first", earlier.spec.r#type);
            waits.push(Wait {
                reason: Reason::Predecessor,
                object: earlier.key().object_name(),
                message,
                ..Default::default()
            });
        } else if earlier.phase() == OpsPhase::Pending {
            // The change goes ahead of it.
            world.server.delete(&earlier.key());
        }
    }
    let is_starting = |(key, pod): &(&Key, &serde_json::Value)| {
        let (metadata, labels) = (&pod["metadata"], &pod["metadata"]["labels"]);
        let is_young = Timestamp::deserialize(&metadata["creationTimestamp"])
            .is_ok_and(|created| world.server.now.duration_since(created) < START_TIME);
        let is_awaited =
            open.iter().any(|it| it.namespace() == key.namespace && labels[label::INSTANCE] == it.spec.cluster_name);
        labels[label::SET].is_string() && (is_young || is_awaited)
    };
    let starting = Vec::from_iter(world.server.list(Kind::Pod).filter(is_starting).map(|(key, _)| key.clone()));
    starting.iter().for_each(|key| ashlar_model::assume_starting(&mut world.server, key));
    settle(world)?;

    // The model cannot play every request to its end. A backup, for one, runs in a real pod.
    for request in unfinished(world, &clusters) {
        world.server.delete(&request.key());
    }
    settle(world)?;
    Ok(waits)
}

pub fn settle(world: &mut World) -> Result<()> {
    let fault = "no plan can be made, because the operator's work does not end in the model; ask again later";
    world.settle().map_err(|_| anyhow!(fault))
}

fn resume(world: &mut World, clusters: &BTreeSet<Key>) -> Vec<Wait> {
    let everything = Key::new(Kind::ConfigMap, OPERATOR_NAMESPACE, names::PAUSE);
    let mut waits = Vec::new();
    for key in clusters.iter().chain([&everything]) {
        let mark = world.server.get(key).and_then(|it| it["metadata"]["annotations"][annotation::PAUSED].as_str());
        if mark.and_then(keys::flag) == Some(true) {
            world.server.edit(key, |it| it["metadata"]["annotations"][annotation::PAUSED] = "false".into());
            let (message, which) = match key.kind {
                Kind::Cluster => ("it is paused", format!("{} -n {}", key.name, key.namespace)),
                _ => ("all Clusters are paused", "--all".to_owned()),
            };
            let wait = Wait {
                reason: Reason::Paused,
                object: key.object_name(),
                message: message.into(),
                ..Default::default()
            };
            waits.push(wait.with_remedy(format!("Run `ashlar resume {which}`.")));
        }
    }
    waits
}

/// The oldest first.
fn unfinished(world: &World, clusters: &BTreeSet<Key>) -> Vec<OpsRequest> {
    let all = world.server.list(Kind::OpsRequest).filter_map(|(_, object)| OpsRequest::deserialize(object).ok());
    let is_concerned =
        |it: &OpsRequest| clusters.contains(&Key::new(Kind::Cluster, it.namespace(), &it.spec.cluster_name));
    let mut open = Vec::from_iter(all.filter(|it| !it.phase().is_final() && is_concerned(it)));
    open.sort_by_key(|it| it.metadata.creation_timestamp.clone());
    open
}
