//! The Rollout controller. It edits its Cluster's spec one step at a time, each time that the component is Running again.
//!
//! Progress is read from that spec, so no step is taken twice. The status holds only what the spec no longer shows: the
//! component as it was, the times, and which pods were taken offline.

mod component;
mod templates;

use ashlar_api::{
    Cluster, Reason, Rollout, RolloutComponent, RolloutProgress, RolloutState, RolloutStatus, Wait, keys::label,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event};
use ashlar_shared::{
    conditions::{Conditions, NOTICE},
    deletion, overdue, pause, validate,
};
use serde_json::json;

use self::component::{ComponentRollout, Next};
use crate::gitops;

pub fn reconcile<'a>(ctx: &mut Context<'a>, rollout: &'a Rollout) {
    let cluster = ctx.require::<Cluster>(rollout.namespace(), &rollout.spec.cluster_name);
    if rollout.state() == RolloutState::Succeed || rollout.is_terminating() {
        if let Some(cluster) = cluster.ok().filter(|cluster| cluster.label(label::ROLLOUT) == rollout.name()) {
            ctx.patch_if_unchanged(cluster, json!({"metadata": {"labels": {label::ROLLOUT: null}}}));
        }
        return;
    }
    let mut status = rollout.status.clone().unwrap_or_default();
    let gitops_tool = cluster.as_ref().ok().and_then(|cluster| gitops::tool(*cluster));
    let outcome = cluster.and_then(|cluster| advance(ctx, rollout, cluster, &mut status));
    let is_done = ctx.attempt(outcome) == Some(true);
    report(ctx, rollout, status, is_done, gitops_tool);
}

/// Returns whether all components are done.
fn advance<'a>(
    ctx: &mut Context<'a>,
    rollout: &Rollout,
    cluster: &'a Cluster,
    status: &mut RolloutStatus,
) -> Result<bool, Wait> {
    if let Some(wait) = pause::of_cluster(ctx, &cluster.key()).or(ctx.pause.clone()) {
        return Err(wait);
    }
    if !deletion::lives_on(cluster) {
        return Err(deletion::terminating(cluster));
    }
    let spec = &rollout.spec;
    let entries = || spec.components.iter().chain(&spec.shardings);
    validate::distinct("components", entries().map(|entry| &entry.name))
        .map_err(|error| rollout.key().invalid(error))?;
    let components =
        entries().map(|entry| ComponentRollout::new(rollout, cluster, entry)).collect::<Result<Vec<_>, _>>()?;
    if components.is_empty() {
        return Err(rollout.key().invalid("it names no component"));
    }
    components.iter().try_for_each(|component| component.check(ctx))?;
    lock_cluster(ctx, rollout, cluster)?;

    let mut edited = cluster.clone();
    let mut edits = Vec::new();
    let mut is_done = true;
    for component in &components {
        let records = if component.is_sharding() { &mut status.shardings } else { &mut status.components };
        let next = step(ctx, component, records, &mut edited);
        let next = ctx.attempt(next);
        is_done &= next == Some(Next::Done);
        if let Some(Next::Edit(edit)) = next {
            edits.push(edit);
        }
    }
    // A step is taken only after the status that it relies on has been written.
    let is_recorded = rollout
        .status
        .as_ref()
        .is_some_and(|old| (&old.components, &old.shardings) == (&status.components, &status.shardings));
    if !edits.is_empty() && is_recorded {
        let names = Vec::from_iter(entries().map(|entry: &RolloutComponent| entry.name.as_str()));
        ashlar_apps::dry_run(ctx, &edited, &names)?;
        let [stored, changed] = cluster.with_edit_as_stored(&edited);
        ctx.edit(&stored, &changed, Event::normal("Rolling", edits.join("; ")));
    }
    Ok(is_done)
}

fn step(
    ctx: &mut Context,
    component: &ComponentRollout,
    records: &mut Vec<RolloutProgress>,
    edited: &mut Cluster,
) -> Result<Next, Wait> {
    component.await_running(ctx)?;
    match records.iter_mut().find(|record| record.name == component.name()) {
        Some(record) => component.next(ctx, record, edited),
        None => {
            records.push(component.first_record());
            Ok(Next::Record)
        }
    }
}

/// Labels the Cluster, so that only one Rollout changes it at a time. The label counts only while the Rollout that it
/// names is under way, so deleting that Rollout frees the Cluster.
fn lock_cluster(ctx: &mut Context, rollout: &Rollout, cluster: &Cluster) -> Result<(), Wait> {
    let holder = ctx.get::<Rollout>(rollout.namespace(), cluster.label(label::ROLLOUT));
    match holder.filter(|holder| holder.state() != RolloutState::Succeed && holder.spec.cluster_name == cluster.name())
    {
        Some(holder) if holder.name() == rollout.name() => Ok(()),
        Some(holder) => Err(holder.key().wait(Reason::Predecessor, "it is rolling out the same Cluster")),
        None => {
            ctx.patch_if_unchanged(cluster, json!({"metadata": {"labels": {label::ROLLOUT: rollout.name()}}}));
            Err(cluster.key().wait(Reason::Reconciling, "it is being labelled"))
        }
    }
}

/// The state `Error` is not final: the Rollout continues once the cause is removed.
fn report(ctx: &mut Context, rollout: &Rollout, mut status: RolloutStatus, is_done: bool, gitops_tool: Option<&str>) {
    let old = std::mem::replace(&mut status.waits, ctx.waits());
    for wait in &mut status.waits {
        overdue::date(ctx, wait, &old);
    }
    let state = match status.waits.first() {
        None if is_done => RolloutState::Succeed,
        Some(wait) if wait.reason.is_refusal() => RolloutState::Error,
        _ if status.components.is_empty() && status.shardings.is_empty() => RolloutState::Pending,
        _ => RolloutState::Rolling,
    };
    status.message = status.waits.first().map(ToString::to_string).unwrap_or_default();
    let mut conditions = Conditions::new(ctx, rollout, &status.conditions);
    conditions.set("Ready", state == RolloutState::Succeed, state, &status.message);
    conditions.set_list(NOTICE, gitops_tool.map(gitops::notice));
    status.conditions = conditions.list;
    status.observed_generation = rollout.metadata.generation;
    let change =
        (status.state.replace(state) != Some(state)).then(|| Event::normal(state, format!("the state is {state}")));
    let events = change.into_iter().chain(overdue::warnings(&old, &status.waits)).collect();
    ctx.report(rollout, rollout.status.as_ref(), &status, events);
}
