//! Removing members, and the whole Cluster.

use ashlar_api::{
    Cluster, Component, ComponentSettings, Topology,
    keys::{annotation, label},
};
use serde_json::json;

use super::{Members, accounts, full_name, layout, layout::Order, scope, shard_actions};
use crate::{
    AnyObject, Key, Kind,
    deletion::{self, ACCESSORIES},
    pass::Pass,
};

pub fn plan(pass: &mut Pass, cluster: &Cluster, members: &mut Members) {
    if cluster.has_finalizer("orphan") {
        return deletion::orphan(pass, cluster, &scope(cluster), &[Kind::Component, Kind::Service, Kind::Secret]);
    }
    for member in members.values_mut() {
        member.is_wanted = false;
        member.live.retain(|component| component.is_owned_by(cluster));
    }
    // A topology that is lost or broken must not keep a Cluster from being deleted.
    remove_unwanted(pass, cluster, layout::topology(pass, cluster).unwrap_or_default(), members);
    if members.values().any(|member| !member.live.is_empty()) {
        return;
    }
    let mut rest = deletion::owned(pass, cluster, &scope(cluster), &[Kind::Service]);
    rest.extend(strays(pass, cluster));
    for object in &rest {
        match object.kind() {
            Kind::InstanceSet => deletion::retire(pass, *object),
            _ => deletion::discard(pass, *object),
        }
        pass.wait(deletion::terminating(*object));
    }
    if accounts::prune(pass, cluster, members) && rest.is_empty() {
        pass.release(cluster);
        pass.wait(deletion::terminating(cluster));
    }
}

/// What a Component left behind when it was deleted by accident, if its successor never came. Accounts and volumes
/// that have no owner were kept on purpose.
fn strays<'a>(pass: &Pass<'a>, cluster: &Cluster) -> Vec<&'a dyn AnyObject> {
    let kinds = [Kind::InstanceSet, Kind::Pod].into_iter().chain(ACCESSORIES);
    let is_stray = |object: &&dyn AnyObject| {
        let member = object.label(label::COMPONENT);
        let component = Key::new(Kind::Component, cluster.namespace(), &full_name(cluster, member));
        let is_own = object.annotation(annotation::CLUSTER_UID).is_none_or(|uid| uid == cluster.uid());
        let is_loose = object.controller().is_none() && object.label(label::ACCOUNT).is_empty();
        is_own && is_loose && !member.is_empty() && !pass.exists(&component)
    };
    kinds.flat_map(|kind| pass.list_any(kind, &scope(cluster))).filter(is_stray).collect()
}

pub fn remove_unwanted(pass: &mut Pass, cluster: &Cluster, topology: Option<&Topology>, members: &mut Members) {
    let names: Vec<String> = members.iter().filter(|(_, it)| !it.is_wanted).map(|(name, _)| name.clone()).collect();
    for name in names {
        let obstacle = Order::Terminate.obstacle(cluster, topology, &name, members);
        let Some(member) = members.get_mut(&name) else { continue };
        member.live.retain(|component| component.is_owned_by(cluster));
        if member.live.is_empty() {
            continue;
        }
        pass.waiter = full_name(cluster, &name);
        let prepared = obstacle.map_or_else(|| shard_actions::pre_terminate(pass, cluster, member), Err);
        if pass.attempt(prepared).is_some() {
            member.live.iter().for_each(|component| retire(pass, cluster, &name, component));
        }
    }
    pass.waiter.clear();
}

/// A change of what becomes of the volumes counts, even if it came together with the deletion.
pub fn retire(pass: &mut Pass, cluster: &Cluster, member: &str, component: &Component) {
    let retention = settings(cluster, member).unwrap_or(&component.spec.settings).retention();
    let policy = cluster.spec.termination_policy;
    if component.spec.settings.retention() == retention && component.spec.termination_policy == Some(policy) {
        deletion::retire(pass, component);
    } else {
        let spec = json!({"persistentVolumeClaimRetentionPolicy": retention, "terminationPolicy": policy});
        pass.patch(component, json!({"spec": spec}), None);
    }
    pass.wait(deletion::terminating(component));
}

/// What the spec says of a member, however invalid the rest of it is.
pub fn settings<'a>(cluster: &'a Cluster, member: &str) -> Option<&'a ComponentSettings> {
    let component = cluster.spec.component_specs.iter().find(|it| it.name == member);
    let sharding = || cluster.spec.shardings.iter().find(|it| it.name == member)?.template.as_ref();
    component.or_else(sharding).map(|spec| &spec.settings)
}
