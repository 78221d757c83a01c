//! Cluster: from a topology and a user's members to Components, in their order.

mod accounts;
mod admission;
mod backups;
mod components;
mod cycles;
mod layout;
mod post_ready;
mod removal;
mod restoration;
mod schedules;
mod services;
mod shard_actions;
mod sharding;
mod shards;
mod sidecars;
mod size;
mod status;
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

use self::layout::{Layout, Order, Wish};
use crate::restore::{self, Progress};

pub use self::{layout::is_service_name, size::pod_count, status::report_standstill};

/// A component or a sharding, as it is.
#[derive(Default)]
struct Member<'a> {
    is_sharding: bool,
    is_wanted: bool,
    live: Vec<&'a Component>,
    /// What the status is to say. A component uses only `member`.
    status: ShardingStatus,
    /// Whether its Components have the spec that they should. None if that spec cannot be worked out.
    is_applied: Option<bool>,
    /// While it is being restored, one for each target of the backup.
    orders: Vec<RestoreRequest>,
    /// The targets that this pass has given to its Components.
    given: Vec<String>,
    sidecars: Vec<Sidecar>,
    /// Set if it would grow, and the Cluster would then have too many pods.
    too_large: Option<Wait>,
}

type Members<'a> = BTreeMap<String, Member<'a>>;

pub fn plan<'a>(ctx: &mut Context<'a>, cluster: &'a Cluster) {
    let mut members = observe(ctx, cluster);
    let mut restored = restore::progress(cluster);
    if !deletion::lives_on(cluster) {
        teardown::plan(ctx, cluster, &mut members);
    } else if keep(ctx, cluster) {
        let layout = Layout::of(ctx, cluster).and_then(|it| removal::check(ctx, cluster, &it, &members).map(|()| it));
        let layout = layout.and_then(|it| admission::check(ctx, cluster, &it, &members).map(|()| it));
        let layout = layout.and_then(|it| Ok((restoration::assign(ctx, cluster, &it, &mut members)?, it)));
        if let Some((progress, layout)) = ctx.attempt(layout) {
            provide(ctx, cluster, &layout, &mut members);
            let is_done = progress == Progress::Going && post_ready::finish(ctx, cluster, &members);
            restored = if is_done { Progress::Done } else { progress };
        } else if !restoration::is_under_way(cluster, &members) && restored == Progress::Going {
            restored = Progress::TooLate;
        }
    }
    status::report(ctx, cluster, members, restored);
}

/// What would be refused in these members, if the Cluster had this spec. It changes nothing.
pub fn rehearse(ctx: &Context, cluster: &Cluster, names: &[&str]) -> Result<(), Wait> {
    let members = observe(ctx, cluster);
    if let Some(excess) = size::excess(ctx, cluster)
        && names.iter().any(|name| excess.growing.contains(*name))
    {
        return Err(excess.wait);
    }
    for wish in Layout::of(ctx, cluster)?.wishes.iter().filter(|wish| names.contains(&wish.name.as_str())) {
        let live = members.get(&wish.name).and_then(|member| member.live.first());
        let pinned = live.map(|live| components::choice_of(live));
        let spec = match &wish.sharding {
            Some(spec) => sharding::rehearse(ctx, cluster, wish, spec, members.get(&wish.name))?,
            None => wish.component.clone(),
        };
        let choice = components::choose(ctx, cluster, &wish.name, &spec, pinned.as_ref())?;
        let name = live.map_or(wish.name.as_str(), |live| live.label(label::COMPONENT));
        let mut desired = components::build(cluster, name, &spec, choice);
        crate::component::rehearse(ctx, &desired)?;
        if let Some(member) = members.get(&wish.name) {
            desired.spec.sidecars = live.map(|live| live.spec.sidecars.clone()).unwrap_or_default();
            admission::objections(ctx, cluster, member, &desired).into_iter().next().map_or(Ok(()), Err)?;
        }
    }
    Ok(())
}

fn observe<'a>(ctx: &Context<'a>, cluster: &Cluster) -> Members<'a> {
    let mut members = Members::new();
    for component in ctx.list::<Component>(&scope(cluster)) {
        if component.controller().is_none() || component.is_owned_by(cluster) {
            let sharding = Some(component.label(label::SHARDING)).filter(|name| !name.is_empty());
            let member = members.entry(sharding.unwrap_or(component.label(label::COMPONENT)).into()).or_default();
            member.is_sharding = sharding.is_some();
            member.live.push(component);
        }
    }
    if let Some(old) = &cluster.status {
        for (name, status) in &old.components {
            members.entry(name.clone()).or_default().status.common = status.clone();
        }
        for (name, status) in &old.shardings {
            let member = members.entry(name.clone()).or_default();
            member.status = status.clone();
            member.is_sharding = true;
        }
    }
    members.values_mut().for_each(|member| member.is_wanted = true);
    members
}

/// Holds on to the Cluster. Returns whether it is safe to make things for it.
fn keep(ctx: &mut Context, cluster: &Cluster) -> bool {
    if cluster.is_terminating() {
        let wait = cluster.key().wait(Reason::DeletionBlocked, "it was deleted, but its policy is DoNotTerminate");
        ctx.wait(wait.with_remedy("It keeps running until terminationPolicy is Delete or WipeOut."));
        // With this finalizer, the garbage collector would delete the Components as fast as they come back.
        ctx.remove_finalizers(cluster, &["foregroundDeletion"]);
    }
    if !ctx.add_finalizer(cluster, finalizer::CLUSTER) {
        return false;
    }
    let definition = Some(&cluster.spec.cluster_def).filter(|name| !name.is_empty());
    if ctx.is_settled() && cluster.label(label::CLUSTER_DEFINITION) != cluster.spec.cluster_def {
        ctx.patch(cluster, json!({"metadata": {"labels": {label::CLUSTER_DEFINITION: definition}}}), None);
    }
    true
}

fn provide<'a>(ctx: &mut Context<'a>, cluster: &'a Cluster, layout: &Layout<'a>, members: &mut Members<'a>) {
    for (name, member) in members.iter_mut() {
        member.is_wanted = layout.wishes.iter().any(|wish| wish.name == *name);
    }
    teardown::remove_unwanted(ctx, cluster, layout.topology, members);
    for wish in &layout.wishes {
        members.entry(wish.name.clone()).or_default().is_wanted = true;
    }
    if let Some(excess) = size::excess(ctx, cluster) {
        for (_, member) in members.iter_mut().filter(|(name, _)| excess.growing.contains(*name)) {
            member.too_large = Some(excess.wait.clone());
        }
    }
    sidecars::assign(ctx, cluster, layout, members);
    // A member's turn depends on whether those before it have their new spec, so they go first.
    let mut wishes: Vec<&Wish> = layout.wishes.iter().collect();
    wishes.sort_by_key(|wish| Order::Update.stage(layout.topology, &wish.name));
    for wish in wishes {
        let turn = components::Turn {
            creation: Order::Provision.obstacle(cluster, layout.topology, &wish.name, members),
            update: Order::Update.obstacle(cluster, layout.topology, &wish.name, members),
        };
        let Some(member) = members.get_mut(&wish.name) else { continue };
        ctx.waiter = full_name(cluster, &wish.name);
        let result = if !member.live.is_empty() && member.is_sharding != wish.sharding.is_some() {
            let message = format!("{} cannot change between a component and a sharding", wish.name);
            Err(cluster.key().invalid(message).with_remedy("Give the new member another name."))
        } else if let Some(spec) = &wish.sharding {
            member.is_sharding = true;
            sharding::provide(ctx, cluster, wish, spec, &turn, member)
        } else {
            member.is_sharding = false;
            components::provide(ctx, cluster, wish, &turn, member)
        };
        member.is_applied = ctx.attempt(result);
    }
    ctx.waiter.clear();
    services::provide(ctx, cluster, members);
    backups::provide(ctx, cluster, members);
    accounts::prune(ctx, cluster, members);
    teardown::drop_leftovers(ctx, cluster, members);
}

impl Member<'_> {
    /// Whether it runs, or has stopped, as its Components ask.
    fn is_at_rest(&self) -> bool {
        !self.live.is_empty() && self.live.iter().all(|component| is_at_rest(component))
    }

    fn record(&self) -> &ClusterComponentStatus {
        &self.status.common
    }
}

/// The phase of a Component that has taken in its latest spec.
fn current_phase(component: &Component) -> Option<Phase> {
    component.status.as_ref().filter(|status| status.observed_generation == component.metadata.generation)?.phase
}

fn is_at_rest(component: &Component) -> bool {
    matches!(current_phase(component), Some(Phase::Running | Phase::Stopped)) && !component.is_terminating()
}

fn is_retired(component: &Component) -> bool {
    component.annotation(annotation::RETIRED).is_some()
}

fn scope(cluster: &Cluster) -> Scope {
    index::cluster(cluster.namespace(), cluster.name())
}

fn orphans(cluster: &Cluster) -> Scope {
    index::orphans(cluster.namespace(), cluster.name())
}

fn full_name(cluster: &Cluster, member: &str) -> String {
    names::join(cluster.name(), member)
}
