//! Rollout: edits its Cluster's spec, one step each time the member has come to rest.
//!
//! How far it has come is read from that spec, so a step is never taken twice. The status holds only what the spec has
//! forgotten: the member as it was, the times, and which pods were taken offline.

mod member;
mod templates;

use ashlar_api::{
    Cluster, Reason, Rollout, RolloutComponent, RolloutProgress, RolloutState, RolloutStatus, Wait, keys::label,
};
use ashlar_apps::cluster;
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event};
use ashlar_shared::{
    conditions::{Conditions, NOTICE},
    deletion, overdue, pause, validate,
};
use serde_json::json;

use self::member::{Course, Next};
use crate::operations;

pub fn plan<'a>(ctx: &mut Context<'a>, rollout: &'a Rollout) {
    let cluster = ctx.require::<Cluster>(rollout.namespace(), &rollout.spec.cluster_name);
    if rollout.state() == RolloutState::Succeed || rollout.is_terminating() {
        if let Some(cluster) = cluster.ok().filter(|cluster| cluster.label(label::ROLLOUT) == rollout.name()) {
            ctx.patch_if_unchanged(cluster, json!({"metadata": {"labels": {label::ROLLOUT: null}}}));
        }
        return;
    }
    let mut status = rollout.status.clone().unwrap_or_default();
    let keeper = cluster.as_ref().ok().and_then(|cluster| operations::keeper(*cluster));
    let outcome = cluster.and_then(|cluster| advance(ctx, rollout, cluster, &mut status));
    let is_done = ctx.attempt(outcome) == Some(true);
    report(ctx, rollout, status, is_done, keeper);
}

/// Returns whether all members are done.
fn advance<'a>(
    ctx: &mut Context<'a>,
    rollout: &Rollout,
    cluster: &'a Cluster,
    status: &mut RolloutStatus,
) -> Result<bool, Wait> {
    pause::of_cluster(ctx, &cluster.key()).or(ctx.pause.clone()).map_or(Ok(()), Err)?;
    if !deletion::lives_on(cluster) {
        return Err(deletion::terminating(cluster));
    }
    let spec = &rollout.spec;
    let wishes = || spec.components.iter().chain(&spec.shardings);
    validate::distinct("members", wishes().map(|wish| &wish.name)).map_err(|it| rollout.key().invalid(it))?;
    let course = |wish| Course::new(rollout, cluster, wish);
    let courses = wishes().map(course).collect::<Result<Vec<_>, _>>()?;
    if courses.is_empty() {
        return Err(rollout.key().invalid("it names no member"));
    }
    courses.iter().try_for_each(|course| course.check(ctx))?;
    take_turn(ctx, rollout, cluster)?;

    let mut edited = cluster.clone();
    let mut deeds = Vec::new();
    let mut is_done = true;
    for course in &courses {
        let records = if course.is_sharding() { &mut status.shardings } else { &mut status.components };
        let next = step(ctx, course, records, &mut edited);
        let next = ctx.attempt(next);
        is_done &= next == Some(Next::Done);
        if let Some(Next::Edit(deed)) = next {
            deeds.push(deed);
        }
    }
    // What a step relies on is on record before it is taken.
    let is_on_record = rollout
        .status
        .as_ref()
        .is_some_and(|old| (&old.components, &old.shardings) == (&status.components, &status.shardings));
    if !deeds.is_empty() && is_on_record {
        let names = Vec::from_iter(wishes().map(|wish: &RolloutComponent| wish.name.as_str()));
        cluster::rehearse(ctx, &edited, &names)?;
        ctx.edit(cluster, &edited, Event::normal("Rolling", deeds.join("; ")));
    }
    Ok(is_done)
}

fn step(
    ctx: &mut Context,
    course: &Course,
    records: &mut Vec<RolloutProgress>,
    edited: &mut Cluster,
) -> Result<Next, Wait> {
    course.await_rest(ctx)?;
    match records.iter_mut().find(|record| record.name == course.name()) {
        Some(record) => course.next(ctx, record, edited),
        None => {
            records.push(course.first_record());
            Ok(Next::Record)
        }
    }
}

/// The label counts only while the Rollout that it names is under way, so deleting that frees the Cluster.
fn take_turn(ctx: &mut Context, rollout: &Rollout, cluster: &Cluster) -> Result<(), Wait> {
    let holder = ctx.get::<Rollout>(rollout.namespace(), cluster.label(label::ROLLOUT));
    match holder.filter(|it| it.state() != RolloutState::Succeed && it.spec.cluster_name == cluster.name()) {
        Some(holder) if holder.name() == rollout.name() => Ok(()),
        Some(holder) => Err(holder.key().wait(Reason::Predecessor, "it is rolling out the same Cluster")),
        None => {
            ctx.patch_if_unchanged(cluster, json!({"metadata": {"labels": {label::ROLLOUT: rollout.name()}}}));
            Err(cluster.key().wait(Reason::Reconciling, "it is being labelled"))
        }
    }
}

/// `Error` is no end: the Rollout goes on once the cause is removed.
fn report(ctx: &mut Context, rollout: &Rollout, mut status: RolloutStatus, is_done: bool, keeper: Option<&str>) {
    let old = std::mem::replace(&mut status.waits, ctx.waits());
    status.waits.iter_mut().for_each(|wait| overdue::date(ctx, wait, &old));
    let state = match status.waits.first() {
        None if is_done => RolloutState::Succeed,
        Some(wait) if wait.reason.is_refusal() => RolloutState::Error,
        _ if status.components.is_empty() && status.shardings.is_empty() => RolloutState::Pending,
        _ => RolloutState::Rolling,
    };
    status.message = status.waits.first().map(ToString::to_string).unwrap_or_default();
    let mut conditions = Conditions::new(ctx, rollout, &status.conditions);
    conditions.set("Ready", state == RolloutState::Succeed, state, &status.message);
    conditions.set_list(NOTICE, keeper.map(operations::keeper_notice));
    status.conditions = conditions.list;
    status.observed_generation = rollout.metadata.generation;
    let change =
        (status.state.replace(state) != Some(state)).then(|| Event::normal(state, format!("the state is {state}")));
    let events = change.into_iter().chain(overdue::warnings(&old, &status.waits)).collect();
    ctx.report(rollout, rollout.status.as_ref(), &status, events);
}
