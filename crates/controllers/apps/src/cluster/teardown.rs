//! Removing members, and the whole Cluster.

use std::collections::BTreeMap;

use ashlar_api::{
    Cluster, Component, ComponentSettings, Topology,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{
    deletion::{self, ACCESSORIES},
    index,
};
use ashlar_workload::instance_set;
use serde_json::json;

use super::{
    Members, accounts, backups, full_name,
    layout::{self, Order},
    orphans, scope, shard_actions,
};

pub fn plan(ctx: &mut Context, cluster: &Cluster, members: &mut Members) {
    if cluster.has_finalizer("orphan") {
        return deletion::orphan(ctx, cluster, &scope(cluster), &[Kind::Component, Kind::Service, Kind::Secret]);
    }
    for member in members.values_mut() {
        member.is_wanted = false;
        member.live.retain(|component| component.is_owned_by(cluster));
    }
    // A topology that is lost or broken must not keep a Cluster from being deleted.
    remove_unwanted(ctx, cluster, layout::topology(ctx, cluster).unwrap_or_default(), members);
    if members.values().any(|member| !member.live.is_empty()) {
        return;
    }
    let mut rest = deletion::owned(ctx, cluster, &scope(cluster), &[Kind::Service]);
    let are_strays_gone = sweep(ctx, cluster, &mut rest);
    for object in &rest {
        deletion::discard(ctx, *object);
        ctx.wait(deletion::terminating(*object));
    }
    if accounts::prune(ctx, cluster, members) && rest.is_empty() && are_strays_gone && backups::wipe(ctx, cluster) {
        ctx.remove_our_finalizers(cluster);
        ctx.wait(deletion::terminating(cluster));
    }
}

/// Deals with what Components left behind when they were deleted by accident, if their successors never came. Returns
/// whether their workloads are gone, and adds the accessories of those to `rest`.
fn sweep<'a>(ctx: &mut Context<'a>, cluster: &Cluster, rest: &mut Vec<&'a dyn AnyObject>) -> bool {
    let mut strays: BTreeMap<String, Vec<&dyn AnyObject>> = BTreeMap::new();
    for kind in [Kind::InstanceSet, Kind::Pod, Kind::PersistentVolumeClaim].into_iter().chain(ACCESSORIES) {
        for object in
            ctx.list_any(kind, &scope(cluster)).into_iter().filter(|it| !it.label(label::COMPONENT).is_empty())
        {
            strays.entry(full_name(cluster, object.label(label::COMPONENT))).or_default().push(object);
        }
    }
    strays.retain(|name, _| !ctx.exists(&Key::new(Kind::Component, cluster.namespace(), name)));
    let mut are_gone = true;
    for (name, objects) in strays {
        let of_kind = |kind| objects.iter().copied().find(|object| object.kind() == kind);
        if let Some(set) = of_kind(Kind::InstanceSet) {
            if set.annotation(annotation::CLUSTER_UID) == Some(cluster.uid()) {
                deletion::retire(ctx, set);
                ctx.wait(deletion::terminating(set));
                are_gone = false;
            }
            continue;
        }
        let claim = of_kind(Kind::PersistentVolumeClaim);
        let member = claim.and_then(|it| {
            settings(cluster, it.label(label::SHARDING)).or(settings(cluster, it.label(label::COMPONENT)))
        });
        if instance_set::sweep(
            ctx,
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
pub fn drop_leftovers(ctx: &mut Context, cluster: &Cluster, members: &Members) {
    if !ctx.is_settled() || members.values().any(|member| member.is_wanted && member.is_applied != Some(true)) {
        return;
    }
    let mut loose: BTreeMap<&str, Vec<&dyn AnyObject>> = BTreeMap::new();
    for object in ACCESSORIES.into_iter().flat_map(|kind| ctx.list_any(kind, &orphans(cluster))) {
        if object.annotation(annotation::ORPHAN_OF) == Some(cluster.uid()) && object.controller().is_none() {
            loose.entry(object.label(label::COMPONENT)).or_default().push(object);
        }
    }
    for (member, objects) in loose {
        let own = index::component(cluster.namespace(), &full_name(cluster, member));
        let (accounts, rest): (Vec<_>, Vec<_>) =
            objects.into_iter().partition(|it| !it.label(label::ACCOUNT).is_empty());
        let users = [Kind::Component, Kind::InstanceSet, Kind::Pod, Kind::PersistentVolumeClaim];
        if !rest.is_empty() && users.into_iter().all(|kind| ctx.names(kind, &own).next().is_none()) {
            let first = if accounts.is_empty() { rest } else { accounts };
            first.into_iter().for_each(|it| deletion::discard(ctx, it));
        }
    }
}

pub fn remove_unwanted(ctx: &mut Context, cluster: &Cluster, topology: Option<&Topology>, members: &mut Members) {
    let names: Vec<String> = members.iter().filter(|(_, it)| !it.is_wanted).map(|(name, _)| name.clone()).collect();
    for name in names {
        let obstacle = Order::Terminate.obstacle(cluster, topology, &name, members);
        let Some(member) = members.get_mut(&name) else { continue };
        member.live.retain(|component| component.is_owned_by(cluster));
        if member.live.is_empty() {
            continue;
        }
        ctx.waiter = full_name(cluster, &name);
        let prepared = obstacle.map_or_else(|| shard_actions::pre_terminate(ctx, cluster, member), Err);
        if ctx.attempt(prepared).is_some() {
            member.live.iter().for_each(|component| retire(ctx, cluster, &name, component));
        }
    }
    ctx.waiter.clear();
}

/// A change of what becomes of the volumes counts, even if it came together with the deletion.
pub fn retire(ctx: &mut Context, cluster: &Cluster, member: &str, component: &Component) {
    let retention = settings(cluster, member).unwrap_or(&component.spec.settings).retention();
    let policy = cluster.spec.termination_policy;
    if component.spec.settings.retention() == retention && component.spec.termination_policy == Some(policy) {
        deletion::retire(ctx, component);
    } else {
        let spec = json!({"persistentVolumeClaimRetentionPolicy": retention, "terminationPolicy": policy});
        ctx.patch(component, json!({"spec": spec}), None);
    }
    ctx.wait(deletion::terminating(component));
}

/// What the spec says of a member, however invalid the rest of it is.
pub fn settings<'a>(cluster: &'a Cluster, member: &str) -> Option<&'a ComponentSettings> {
    let component = cluster.spec.component_specs.iter().find(|it| it.name == member);
    let sharding = || cluster.spec.shardings.iter().find(|it| it.name == member)?.template.as_ref();
    component.or_else(sharding).map(|spec| &spec.settings)
}
