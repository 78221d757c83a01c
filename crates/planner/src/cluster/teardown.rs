//! Removing members, and the whole Cluster.

use std::collections::BTreeMap;

use ashlar_api::{
    Cluster, Component, ComponentSettings, Topology,
    keys::{annotation, label},
};
use serde_json::json;

use super::{Members, accounts, backups, full_name, layout, layout::Order, orphans, scope, shard_actions};
use crate::{
    AnyObject, Key, Kind, Scope,
    deletion::{self, ACCESSORIES},
    instance_set,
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
    let are_strays_gone = sweep(pass, cluster, &mut rest);
    for object in &rest {
        deletion::discard(pass, *object);
        pass.wait(deletion::terminating(*object));
    }
    if accounts::prune(pass, cluster, members) && rest.is_empty() && are_strays_gone && backups::wipe(pass, cluster) {
        pass.release(cluster);
        pass.wait(deletion::terminating(cluster));
    }
}

/// Deals with what Components left behind when they were deleted by accident, if their successors never came. Returns
/// whether their workloads are gone, and adds the accessories of those to `rest`.
fn sweep<'a>(pass: &mut Pass<'a>, cluster: &Cluster, rest: &mut Vec<&'a dyn AnyObject>) -> bool {
    let mut strays: BTreeMap<String, Vec<&dyn AnyObject>> = BTreeMap::new();
    for kind in [Kind::InstanceSet, Kind::Pod, Kind::PersistentVolumeClaim].into_iter().chain(ACCESSORIES) {
        for object in
            pass.list_any(kind, &scope(cluster)).into_iter().filter(|it| !it.label(label::COMPONENT).is_empty())
        {
            strays.entry(full_name(cluster, object.label(label::COMPONENT))).or_default().push(object);
        }
    }
    strays.retain(|name, _| !pass.exists(&Key::new(Kind::Component, cluster.namespace(), name)));
    let mut are_gone = true;
    for (name, objects) in strays {
        let of_kind = |kind| objects.iter().copied().find(|object| object.kind() == kind);
        if let Some(set) = of_kind(Kind::InstanceSet) {
            if set.annotation(annotation::CLUSTER_UID) == Some(cluster.uid()) {
                deletion::retire(pass, set);
                pass.wait(deletion::terminating(set));
                are_gone = false;
            }
            continue;
        }
        let claim = of_kind(Kind::PersistentVolumeClaim);
        let member = claim.and_then(|it| {
            settings(cluster, it.label(label::SHARDING)).or(settings(cluster, it.label(label::COMPONENT)))
        });
        if instance_set::sweep(
            pass,
            cluster.namespace(),
            &name,
            cluster.uid(),
            member.is_none_or(|it| it.leaves_volumes()),
        ) {
            // Volumes that stay keep their accounts.
            let is_loose = |it: &&dyn AnyObject| ACCESSORIES.contains(&it.kind()) && it.controller().is_none();
            rest.extend(
                objects
                    .into_iter()
                    .filter(is_loose)
                    .filter(|it| claim.is_none() || it.label(label::ACCOUNT).is_empty()),
            );
        } else {
            are_gone = false;
        }
    }
    are_gone
}

/// A Component that was deleted by accident, before it had a workload, leaves its accessories to a successor. They go
/// if none is wanted any more. An account that is alone was retained on purpose.
pub fn drop_leftovers(pass: &mut Pass, cluster: &Cluster, members: &Members) {
    if !pass.is_settled() || members.values().any(|member| member.is_wanted && member.is_applied != Some(true)) {
        return;
    }
    let mut loose: BTreeMap<&str, Vec<&dyn AnyObject>> = BTreeMap::new();
    for object in ACCESSORIES.into_iter().flat_map(|kind| pass.list_any(kind, &orphans(cluster))) {
        if object.annotation(annotation::ORPHAN_OF) == Some(cluster.uid()) && object.controller().is_none() {
            loose.entry(object.label(label::COMPONENT)).or_default().push(object);
        }
    }
    for (member, objects) in loose {
        let own = Scope::Component(cluster.namespace().into(), full_name(cluster, member));
        let (accounts, rest): (Vec<_>, Vec<_>) =
            objects.into_iter().partition(|it| !it.label(label::ACCOUNT).is_empty());
        let users = [Kind::Component, Kind::InstanceSet, Kind::Pod, Kind::PersistentVolumeClaim];
        if !rest.is_empty() && users.into_iter().all(|kind| pass.names(kind, &own).next().is_none()) {
            let first = if accounts.is_empty() { rest } else { accounts };
            first.into_iter().for_each(|it| deletion::discard(pass, it));
        }
    }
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
