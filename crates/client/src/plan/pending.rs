//! What is pending before a change: a pause, requests in the queue, and work that is under way.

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
const START_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);

/// Finishes the pending work in the model, so that the plan does not show it as an effect of the change. Returns what
/// the change would first wait for in the real cluster.
pub fn finish(world: &mut World, manifests: &[Manifest]) -> Result<Vec<Wait>> {
    let keys = Vec::from_iter(
        manifests.iter().filter_map(|manifest| Some((ashlar_model::key_of(&manifest.body)?, &manifest.body))),
    );
    let clusters = BTreeSet::from_iter(keys.iter().filter_map(|(key, body)| {
        let name = if key.kind == Kind::Cluster { key.name.as_str() } else { crate::stored::cluster_of(body)? };
        Some(Key::new(Kind::Cluster, &key.namespace, name))
    }));
    let requests = keys.iter().filter(|(key, _)| key.kind == Kind::OpsRequest);
    let requests = Vec::from_iter(requests.filter_map(|(_, body)| OpsRequest::deserialize(*body).ok()));
    let mut waits = resume(world, &clusters);

    let open = unfinished(world, &clusters);
    for earlier in open.iter().filter(|request| keys.iter().all(|(key, _)| *key != request.key())) {
        let own =
            Vec::from_iter(requests.iter().filter(|request| request.spec.cluster_name == earlier.spec.cluster_name));
        if own.iter().any(|request| queues_behind(request, earlier)) {
            let message = format!("this {} comes first", earlier.spec.r#type);
            waits.push(Wait {
                reason: Reason::Predecessor,
                object: earlier.key().object_name(),
                message,
                ..Default::default()
            });
        } else if earlier.phase() == OpsPhase::Pending {
            // The change goes ahead of this request.
            world.server.delete(&earlier.key());
        }
    }
    let is_starting = |(key, pod): &(&Key, &serde_json::Value)| {
        let metadata = &pod["metadata"];
        let labels = &metadata["labels"];
        let is_young = Timestamp::deserialize(&metadata["creationTimestamp"])
            .is_ok_and(|created| world.server.now.duration_since(created) < START_TIMEOUT);
        let is_awaited = open.iter().any(|request| {
            request.namespace() == key.namespace && labels[label::INSTANCE] == request.spec.cluster_name
        });
        labels[label::SET].is_string() && (is_young || is_awaited)
    };
    let starting = Vec::from_iter(world.server.list(Kind::Pod).filter(is_starting).map(|(key, _)| key.clone()));
    starting.iter().for_each(|key| ashlar_model::assume_starting(&mut world.server, key));
    settle(world)?;

    // The model cannot play every request to its end. A backup, for example, runs in a real pod.
    for request in unfinished(world, &clusters) {
        world.server.delete(&request.key());
    }
    settle(world)?;
    Ok(waits)
}

/// Like [`World::settle`], with an error that a user can act on.
pub fn settle(world: &mut World) -> Result<()> {
    let fault = "no plan can be made, because the operator's work does not end in the model; ask again later";
    world.settle().map_err(|_| anyhow!(fault))
}

/// Ends the pauses that concern these Clusters. Returns a wait for each.
fn resume(world: &mut World, clusters: &BTreeSet<Key>) -> Vec<Wait> {
    let global_pause = Key::new(Kind::ConfigMap, OPERATOR_NAMESPACE, names::PAUSE);
    let mut waits = Vec::new();
    for key in clusters.iter().chain([&global_pause]) {
        let paused =
            world.server.get(key).and_then(|object| object["metadata"]["annotations"][annotation::PAUSED].as_str());
        if paused.and_then(keys::flag) == Some(true) {
            world.server.edit(key, |object| object["metadata"]["annotations"][annotation::PAUSED] = "false".into());
            let (message, arguments) = match key.kind {
                Kind::Cluster => ("it is paused", format!("{} -n {}", key.name, key.namespace)),
                _ => ("all Clusters are paused", "--all".to_owned()),
            };
            let wait = Wait {
                reason: Reason::Paused,
                object: key.object_name(),
                message: message.into(),
                ..Default::default()
            };
            waits.push(wait.with_remedy(format!("Run `ashlar resume {arguments}`.")));
        }
    }
    waits
}

/// The requests to these Clusters that have not ended, the oldest first.
fn unfinished(world: &World, clusters: &BTreeSet<Key>) -> Vec<OpsRequest> {
    let all = world.server.list(Kind::OpsRequest).filter_map(|(_, object)| OpsRequest::deserialize(object).ok());
    let is_concerned = |request: &OpsRequest| {
        clusters.contains(&Key::new(Kind::Cluster, request.namespace(), &request.spec.cluster_name))
    };
    let mut open = Vec::from_iter(all.filter(|request| !request.phase().is_final() && is_concerned(request)));
    open.sort_by_key(|request| request.metadata.creation_timestamp.clone());
    open
}
