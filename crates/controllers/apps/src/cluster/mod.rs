//! The Cluster controller: from a topology, componentSpecs and shardings to Components, in the topology's order.

mod accounts;
mod admission;
mod backups;
mod components;
mod connection;
mod cycles;
mod extensions;
mod layout;
mod post_ready;
mod removal;
mod restore_requests;
mod schedules;
mod service_accounts;
mod services;
mod shard_actions;
mod sharding;
mod shards;
mod sidecars;
mod size;
mod status;
mod substitutes;
mod teardown;
mod waits;

use std::collections::BTreeMap;

use ashlar_api::{
    Cluster, ClusterComponentStatus, Component, Phase, Reason, ShardingStatus, Sidecar, Wait,
    keys::{annotation, finalizer, label},
    names,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Scope};
use ashlar_shared::{deletion, index, restore_request::RestoreRequest};
use serde_json::json;

use self::layout::{DesiredComponent, Layout, TopologyOrder};
use crate::restore::{self, Progress};

pub use self::{layout::is_service_name, size::pod_count, status::report_standstill};

/// The Components behind one name in a Cluster's spec: one for a component, or one for each shard of a sharding.
#[derive(Default)]
struct ComponentGroup<'a> {
    is_sharding: bool,
    /// False if the group is being removed.
    is_wanted: bool,
    /// The Components that exist.
    live: Vec<&'a Component>,
    /// The status to report. A component uses only `common`.
    status: ShardingStatus,
    /// Whether the Components have their desired spec. None if that spec cannot be worked out.
    is_applied: Option<bool>,
    /// During a restore, one request for each target of the backup.
    restore_requests: Vec<RestoreRequest>,
    /// A restore in place is changing the group's volumes.
    is_held_stopped: bool,
    /// The backup's targets that this reconcile has assigned to Components.
    assigned_targets: Vec<String>,
    sidecars: Vec<Sidecar>,
    /// Set if the group would grow, and the Cluster would then have too many pods.
    too_large: Option<Wait>,
}

/// A Cluster's components and shardings, by name.
type ComponentGroups<'a> = BTreeMap<String, ComponentGroup<'a>>;

pub fn reconcile<'a>(ctx: &mut Context<'a>, cluster: &'a Cluster) {
    if teardown::will_be_recreated(ctx, cluster) {
        return teardown::orphan(ctx, cluster);
    }
    let mut groups = observe(ctx, cluster);
    let mut restored = restore::progress(cluster);
    if !deletion::lives_on(cluster) {
        teardown::reconcile(ctx, cluster, &mut groups);
    } else if prepare(ctx, cluster) {
        let layout = Layout::of(ctx, cluster).and_then(|layout| {
            removal::check(ctx, cluster, &layout, &groups)?;
            admission::check(ctx, cluster, &layout, &groups)?;
            let progress = restore_requests::assign(ctx, cluster, &layout, &mut groups)?;
            Ok((progress, layout))
        });
        if let Some((progress, layout)) = ctx.attempt(layout) {
            ensure(ctx, cluster, &layout, &mut groups);
            let is_done = progress == Progress::Running && post_ready::finish(ctx, cluster, &groups);
            restored = if is_done { Progress::Done } else { progress };
        } else if !restore_requests::is_in_progress(cluster, &groups) && restored == Progress::Running {
            restored = Progress::TooLate;
        }
    }
    status::report(ctx, cluster, groups, restored);
}

/// Validates the named components and shardings as if the Cluster had this spec. Writes nothing.
pub fn dry_run(ctx: &Context, cluster: &Cluster, names: &[&str]) -> Result<(), Wait> {
    let groups = observe(ctx, cluster);
    if let Some(excess) = size::excess(ctx, cluster)
        && names.iter().any(|name| excess.growing.contains(*name))
    {
        return Err(excess.wait);
    }
    for desired in Layout::of(ctx, cluster)?.components.iter().filter(|desired| names.contains(&desired.name.as_str()))
    {
        let live = groups.get(&desired.name).and_then(|group| group.live.first());
        let pinned = live.map(|live| components::choice_of(live));
        let spec = match &desired.sharding {
            Some(spec) => sharding::dry_run(ctx, cluster, desired, spec, groups.get(&desired.name))?,
            None => desired.component.clone(),
        };
        let choice = components::choose(ctx, cluster, &desired.name, &spec, pinned.as_ref())?;
        let name = live.map_or(desired.name.as_str(), |live| live.label(label::COMPONENT));
        let mut built = components::build(cluster, name, &spec, choice);
        components::complete(ctx, cluster, groups.get(&desired.name), &mut built);
        crate::component::dry_run(ctx, &built)?;
        if let Some(group) = groups.get(&desired.name) {
            built.spec.sidecars = live.map(|live| live.spec.sidecars.clone()).unwrap_or_default();
            if let Some(wait) = admission::rejections(ctx, cluster, group, &built).into_iter().next() {
                return Err(wait);
            }
        }
    }
    Ok(())
}

/// Groups the Cluster's existing Components, and adds what its status records of each group.
fn observe<'a>(ctx: &Context<'a>, cluster: &Cluster) -> ComponentGroups<'a> {
    let mut groups = ComponentGroups::new();
    for component in ctx.list::<Component>(&scope(cluster)) {
        if component.controller().is_none() || component.is_owned_by(cluster) {
            let sharding = Some(component.label(label::SHARDING)).filter(|name| !name.is_empty());
            let group = groups.entry(sharding.unwrap_or(component.label(label::COMPONENT)).into()).or_default();
            group.is_sharding = sharding.is_some();
            group.live.push(component);
        }
    }
    if let Some(old) = &cluster.status {
        for (name, status) in &old.components {
            groups.entry(name.clone()).or_default().status.common = status.clone();
        }
        for (name, status) in &old.shardings {
            let group = groups.entry(name.clone()).or_default();
            group.status = status.clone();
            group.is_sharding = true;
        }
    }
    for group in groups.values_mut() {
        group.is_wanted = true;
    }
    groups
}

/// Adds the Cluster's finalizer and label. Returns whether it is safe to create objects for the Cluster.
fn prepare(ctx: &mut Context, cluster: &Cluster) -> bool {
    if cluster.is_terminating() {
        let wait = cluster.key().wait(Reason::DeletionBlocked, "it was deleted, but its policy is DoNotTerminate");
        ctx.wait(wait.with_remedy("It keeps running until terminationPolicy is Delete or WipeOut."));
        // With this finalizer, the garbage collector would delete the Components as fast as they are recreated.
        ctx.remove_finalizers(cluster, &["foregroundDeletion"]);
    }
    if !ctx.add_finalizer(cluster, finalizer::CLUSTER) {
        return false;
    }
    let definition = Some(&cluster.spec.cluster_def).filter(|name| !name.is_empty());
    // Manifests from before 1.0 set the label themselves, and GitOps would keep putting it back.
    let is_users = definition.is_none() && cluster.spec.connection_credential.is_some();
    if ctx.is_settled() && !is_users && cluster.label(label::CLUSTER_DEFINITION) != cluster.spec.cluster_def {
        ctx.patch(cluster, json!({"metadata": {"labels": {label::CLUSTER_DEFINITION: definition}}}), None);
    }
    true
}

fn ensure<'a>(ctx: &mut Context<'a>, cluster: &'a Cluster, layout: &Layout<'a>, groups: &mut ComponentGroups<'a>) {
    for (name, group) in groups.iter_mut() {
        group.is_wanted = layout.components.iter().any(|desired| desired.name == *name);
    }
    teardown::remove_unwanted(ctx, cluster, layout.topology, groups);
    for desired in &layout.components {
        groups.entry(desired.name.clone()).or_default().is_wanted = true;
    }
    if let Some(excess) = size::excess(ctx, cluster) {
        for (_, group) in groups.iter_mut().filter(|(name, _)| excess.growing.contains(*name)) {
            group.too_large = Some(excess.wait.clone());
        }
    }
    sidecars::assign(ctx, cluster, layout, groups);
    service_accounts::ensure(ctx, cluster, layout);
    // Whether a component may be updated depends on the earlier stages, so those are reconciled first.
    let mut in_order: Vec<&DesiredComponent> = layout.components.iter().collect();
    in_order.sort_by_key(|desired| TopologyOrder::Update.stage(layout.topology, &desired.name));
    for desired in in_order {
        let order_waits = components::OrderWaits {
            creation: TopologyOrder::Provision.blocker(cluster, layout.topology, &desired.name, groups),
            update: TopologyOrder::Update.blocker(cluster, layout.topology, &desired.name, groups),
        };
        let Some(group) = groups.get_mut(&desired.name) else { continue };
        ctx.waiter = full_name(cluster, &desired.name);
        let result = if !group.live.is_empty() && group.is_sharding != desired.sharding.is_some() {
            let message = format!("{} cannot change between a component and a sharding", desired.name);
            Err(cluster.key().invalid(message).with_remedy("Give the new component or sharding another name."))
        } else if let Some(spec) = &desired.sharding {
            group.is_sharding = true;
            sharding::ensure(ctx, cluster, desired, spec, &order_waits, group)
        } else {
            group.is_sharding = false;
            components::ensure(ctx, cluster, desired, &order_waits, group)
        };
        group.is_applied = ctx.attempt(result);
    }
    ctx.waiter.clear();
    services::ensure(ctx, cluster, groups);
    connection::ensure_secret(ctx, cluster, groups);
    backups::ensure(ctx, cluster, groups);
    accounts::prune(ctx, cluster, groups);
    teardown::delete_leftovers(ctx, cluster, groups);
}

impl ComponentGroup<'_> {
    /// Whether every Component is running or stopped, as its spec asks.
    fn is_steady(&self) -> bool {
        !self.live.is_empty() && self.live.iter().all(|component| is_steady(component))
    }

    fn record(&self) -> &ClusterComponentStatus {
        &self.status.common
    }
}

/// The Component's phase, if its status describes its current generation.
fn current_phase(component: &Component) -> Option<Phase> {
    component.status.as_ref().filter(|status| status.observed_generation == component.metadata.generation)?.phase
}

fn is_steady(component: &Component) -> bool {
    matches!(current_phase(component), Some(Phase::Running | Phase::Stopped)) && !component.is_terminating()
}

/// Whether the Cluster has deleted the Component on purpose.
fn is_retired(component: &Component) -> bool {
    component.annotation(annotation::RETIRED).is_some()
}

fn scope(cluster: &Cluster) -> Scope {
    index::cluster(cluster.namespace(), cluster.name())
}

fn orphans(cluster: &Cluster) -> Scope {
    index::orphans(cluster.namespace(), cluster.name())
}

/// The object name of the Component for a component or shard.
fn full_name(cluster: &Cluster, name: &str) -> String {
    names::join(cluster.name(), name)
}
