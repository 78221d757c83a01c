//! Deleting components, and the whole Cluster.

use std::collections::BTreeMap;

use ashlar_api::{
    Cluster, Component, ComponentSettings, Topology,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{
    deletion::{self, ACCESSORIES},
    index, lookup,
};
use ashlar_workload::instance_set;
use serde_json::json;

use super::{
    ComponentGroups, accounts, backups, full_name,
    layout::{self, TopologyOrder},
    orphans, scope, shard_actions,
};

/// Whether the Cluster was deleted while its RabbitmqCluster still wants it, and so will make a successor.
pub fn will_be_recreated(ctx: &Context, cluster: &Cluster) -> bool {
    let owner = lookup::rabbitmq_cluster_of(cluster).filter(|_| cluster.is_terminating());
    let owner = owner.and_then(|key| ctx.get_any(&key));
    let is_active =
        |owner: &dyn AnyObject| !owner.is_terminating() && owner.label(label::PAUSE_RECONCILIATION) != "true";
    owner.is_some_and(|owner| cluster.is_owned_by(owner) && is_active(owner))
}

/// Lets the Cluster go, and leaves all that it owns.
pub fn orphan(ctx: &mut Context, cluster: &Cluster) {
    deletion::orphan(ctx, cluster, &scope(cluster), &[Kind::Component, Kind::Service, Kind::Secret]);
}

pub fn reconcile(ctx: &mut Context, cluster: &Cluster, groups: &mut ComponentGroups) {
    if cluster.has_finalizer("orphan") {
        return orphan(ctx, cluster);
    }
    for group in groups.values_mut() {
        group.is_wanted = false;
        group.live.retain(|component| component.is_owned_by(cluster));
    }
    // A topology that is lost or broken must not keep a Cluster from being deleted.
    remove_unwanted(ctx, cluster, layout::topology(ctx, cluster).unwrap_or_default(), groups);
    if groups.values().any(|group| !group.live.is_empty()) {
        return;
    }
    let mut rest = deletion::owned(ctx, cluster, &scope(cluster), &[Kind::Service]);
    let are_orphans_gone = sweep(ctx, cluster, &mut rest);
    for object in &rest {
        deletion::discard(ctx, *object);
        ctx.wait(deletion::terminating(*object));
    }
    if accounts::prune(ctx, cluster, groups) && rest.is_empty() && are_orphans_gone && backups::wipe(ctx, cluster) {
        ctx.remove_our_finalizers(cluster);
        ctx.wait(deletion::terminating(cluster));
    }
}

/// Deletes the objects of Components that were deleted by accident and never recreated. Returns whether their workloads
/// are gone. Once a workload is gone, its Secrets, ConfigMaps and the like are added to `rest`.
fn sweep<'a>(ctx: &mut Context<'a>, cluster: &Cluster, rest: &mut Vec<&'a dyn AnyObject>) -> bool {
    let mut orphaned: BTreeMap<String, Vec<&dyn AnyObject>> = BTreeMap::new();
    for kind in [Kind::InstanceSet, Kind::Pod, Kind::PersistentVolumeClaim].into_iter().chain(ACCESSORIES) {
        for object in
            ctx.list_any(kind, &scope(cluster)).into_iter().filter(|object| !object.label(label::COMPONENT).is_empty())
        {
            orphaned.entry(full_name(cluster, object.label(label::COMPONENT))).or_default().push(object);
        }
    }
    orphaned.retain(|name, _| !ctx.exists(&Key::new(Kind::Component, cluster.namespace(), name)));
    let mut are_gone = true;
    for (name, objects) in orphaned {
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
        let retention = claim.and_then(|claim| {
            settings(cluster, claim.label(label::SHARDING)).or(settings(cluster, claim.label(label::COMPONENT)))
        });
        if instance_set::sweep(
            ctx,
            cluster.namespace(),
            &name,
            cluster.uid(),
            retention.is_none_or(|settings| settings.leaves_volumes()),
        ) {
            // Retained volumes keep their account Secrets.
            let is_unowned =
                |object: &&dyn AnyObject| ACCESSORIES.contains(&object.kind()) && object.controller().is_none();
            rest.extend(
                objects
                    .into_iter()
                    .filter(is_unowned)
                    .filter(|object| claim.is_none() || object.label(label::ACCOUNT).is_empty()),
            );
        } else {
            are_gone = false;
        }
    }
    are_gone
}

/// Deletes the objects of a Component that was deleted by accident before it had a workload, if the Component is no
/// longer wanted. An account Secret with no other object beside it was retained on purpose, and stays.
pub fn delete_leftovers(ctx: &mut Context, cluster: &Cluster, groups: &ComponentGroups) {
    if !ctx.is_settled() || groups.values().any(|group| group.is_wanted && group.is_applied != Some(true)) {
        return;
    }
    let mut unowned: BTreeMap<&str, Vec<&dyn AnyObject>> = BTreeMap::new();
    for object in ACCESSORIES.into_iter().flat_map(|kind| ctx.list_any(kind, &orphans(cluster))) {
        if object.annotation(annotation::ORPHAN_OF) == Some(cluster.uid()) && object.controller().is_none() {
            unowned.entry(object.label(label::COMPONENT)).or_default().push(object);
        }
    }
    for (name, objects) in unowned {
        let own = index::component(cluster.namespace(), &full_name(cluster, name));
        let (accounts, rest): (Vec<_>, Vec<_>) =
            objects.into_iter().partition(|object| !object.label(label::ACCOUNT).is_empty());
        let users = [Kind::Component, Kind::InstanceSet, Kind::Pod, Kind::PersistentVolumeClaim];
        if !rest.is_empty() && users.into_iter().all(|kind| ctx.names(kind, &own).next().is_none()) {
            let first = if accounts.is_empty() { rest } else { accounts };
            for object in first {
                deletion::discard(ctx, object);
            }
        }
    }
}

/// Deletes the Components of unwanted groups, in the topology's order.
pub fn remove_unwanted(
    ctx: &mut Context,
    cluster: &Cluster,
    topology: Option<&Topology>,
    groups: &mut ComponentGroups,
) {
    let names: Vec<String> =
        groups.iter().filter(|(_, group)| !group.is_wanted).map(|(name, _)| name.clone()).collect();
    for name in names {
        let blocker = TopologyOrder::Terminate.blocker(cluster, topology, &name, groups);
        let Some(group) = groups.get_mut(&name) else { continue };
        group.live.retain(|component| component.is_owned_by(cluster));
        if group.live.is_empty() {
            continue;
        }
        ctx.waiter = full_name(cluster, &name);
        let prepared = blocker.map_or_else(|| shard_actions::pre_terminate(ctx, cluster, group), Err);
        if ctx.attempt(prepared).is_some() {
            for component in &group.live {
                retire(ctx, cluster, &name, component);
            }
        }
    }
    ctx.waiter.clear();
}

/// Deletes a Component. It first gets the Cluster's current retention and termination policies, in case those changed
/// together with the deletion.
pub fn retire(ctx: &mut Context, cluster: &Cluster, name: &str, component: &Component) {
    let retention = settings(cluster, name).unwrap_or(&component.spec.settings).retention();
    let policy = cluster.spec.termination_policy;
    if component.spec.settings.retention() == retention && component.spec.termination_policy == Some(policy) {
        deletion::retire(ctx, component);
    } else {
        let spec = json!({"persistentVolumeClaimRetentionPolicy": retention, "terminationPolicy": policy});
        ctx.patch(component, json!({"spec": spec}), None);
    }
    ctx.wait(deletion::terminating(component));
}

/// The settings of a component or sharding, even if the rest of the spec is invalid.
pub fn settings<'a>(cluster: &'a Cluster, name: &str) -> Option<&'a ComponentSettings> {
    let component = cluster.spec.component_specs.iter().find(|component| component.name == name);
    let sharding = || cluster.spec.shardings.iter().find(|sharding| sharding.name == name)?.template.as_ref();
    component.or_else(sharding).map(|spec| &spec.settings)
}
