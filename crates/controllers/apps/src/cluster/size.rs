//! The limit on a Cluster's pods, which bounds the work that one small manifest can ask for.
//!
//! Only growth is refused, so a Cluster that runs above the limit is still repaired and changed, and can shrink.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::{Cluster, ClusterSpec, Component, Wait, keys::label};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{lookup::name_of, ordinals::MAX_REPLICAS};

use super::{is_retired, orphans, scope, shards::MAX_SHARDS};

const MAX_PODS: u64 = 2048;

/// A spec that would take a Cluster past the limit, or further past it.
pub struct Excess {
    pub wait: Wait,
    /// The components and shardings that would get more pods than they have.
    pub growing: BTreeSet<String>,
}

/// How many pods the spec asks for, over all components and shards. Instance templates divide a component's replicas.
pub fn pod_count(spec: &ClusterSpec) -> u64 {
    total(desired(spec, i32::MAX, i32::MAX).into_values())
}

pub fn excess(ctx: &Context, cluster: &Cluster) -> Option<Excess> {
    // A number that is above its own limit gets the more exact message of that limit, if it alone is at fault.
    let desired = desired(&cluster.spec, MAX_SHARDS, MAX_REPLICAS);
    let desired_total = total(desired.values().copied());
    if desired_total <= MAX_PODS {
        return None;
    }
    let existing = existing(ctx, cluster);
    if desired_total <= total(existing.values().copied()) {
        return None;
    }
    let message = format!("it asks for {} pods, and a Cluster may have at most {MAX_PODS}", pod_count(&cluster.spec));
    let remedy = "Ask for fewer replicas or shards, or divide them among several Clusters.";
    let growing = desired.into_iter().filter(|(name, pods)| *pods > existing.get(name).copied().unwrap_or(0));
    Some(Excess {
        wait: cluster.key().invalid(message).with_remedy(remedy),
        growing: growing.map(|(name, _)| name.to_owned()).collect(),
    })
}

fn total(counts: impl Iterator<Item = u64>) -> u64 {
    counts.fold(0, u64::saturating_add)
}

fn bounded(number: i32, max: i32) -> u64 {
    u64::try_from(number.min(max)).unwrap_or(0)
}

/// The pods of each component and sharding in the spec.
fn desired(spec: &ClusterSpec, max_shards: i32, max_replicas: i32) -> BTreeMap<&str, u64> {
    let mut pods = BTreeMap::new();
    for component in &spec.component_specs {
        pods.insert(component.name.as_str(), bounded(component.settings.replicas, max_replicas));
    }
    for sharding in &spec.shardings {
        let default_replicas = sharding.template.as_ref().map_or(0, |template| template.settings.replicas);
        let mut shards_left = bounded(sharding.shards, max_shards);
        let mut count = 0;
        for template in &sharding.shard_templates {
            let shards = bounded(template.shards.unwrap_or(0), max_shards).min(shards_left);
            shards_left -= shards;
            count += shards * bounded(template.replicas.unwrap_or(default_replicas), max_replicas);
        }
        pods.insert(sharding.name.as_str(), count + shards_left * bounded(default_replicas, max_replicas));
    }
    pods
}

/// The pods that each component and sharding has been granted. A Component that was deleted by accident counts with
/// the pods and PVCs that it left, so that it can be created again.
fn existing<'a>(ctx: &Context<'a>, cluster: &Cluster) -> BTreeMap<&'a str, u64> {
    let mut pods = BTreeMap::new();
    let mut live = BTreeSet::new();
    for component in ctx.list_specs::<Component>(scope(cluster)) {
        live.insert(component.label(label::COMPONENT));
        if !is_retired(component) && (component.controller().is_none() || component.is_owned_by(cluster)) {
            *pods.entry(name_of(component)).or_default() += bounded(component.spec.settings.replicas, MAX_REPLICAS);
        }
    }
    let mut left = ctx.list_any(Kind::Pod, &scope(cluster));
    left.extend(ctx.list_any(Kind::PersistentVolumeClaim, &orphans(cluster)));
    let mut counted = BTreeSet::new();
    for object in left {
        let pod = object.label(label::POD);
        if !pod.is_empty() && !live.contains(object.label(label::COMPONENT)) && counted.insert(pod) {
            *pods.entry(name_of(object)).or_default() += 1;
        }
    }
    pods
}
