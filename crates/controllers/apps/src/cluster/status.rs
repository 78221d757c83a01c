//! A Cluster's status: its own waits, then its Components'.

use ashlar_api::{Cluster, ClusterStatus, Component, Phase, Reason, keys::label, legacy::Effect};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event, Family};
use ashlar_shared::{
    conditions::{self, AVAILABLE, Conditions, FIELDS_IGNORED, MISCONFIGURED, NOTICE},
    deletion, overdue,
    restore_request::RESTORED,
    watch_failure,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::{
    ComponentGroup, ComponentGroups, admission, current_phase, restore_requests, schedules, substitutes, waits,
};
use crate::restore::Progress;

pub fn report<'a>(ctx: &mut Context<'a>, cluster: &'a Cluster, mut groups: ComponentGroups, restored: Progress) {
    groups.retain(|_, group| group.is_wanted || !group.live.is_empty());
    let live: Vec<&Component> = groups.values().flat_map(|group| group.live.iter().copied()).collect();
    for component in &live {
        ctx.waiter = component.name().into();
        match component.status.as_ref().filter(|_| current_phase(component).is_some()) {
            Some(status) => status.waits.iter().for_each(|wait| ctx.wait(wait.clone())),
            None => ctx.wait(component.key().wait(Reason::Reconciling, "its new spec is being applied")),
        }
    }
    ctx.waiter.clear();
    for wait in ctx.pause.clone().into_iter().chain(watch_failure::any(ctx, Family::Clusters)) {
        ctx.wait(wait);
    }
    if !ctx.is_settled() {
        return;
    }
    let old = cluster.status.clone().unwrap_or_default();
    let generation = cluster.metadata.generation;
    let waits = waits::gather(ctx, cluster, &groups);
    let backups = schedules::check(ctx, cluster, &groups);
    let substitutes = substitutes::notices(ctx, cluster, &groups);
    let remarks =
        |effect| cluster.legacy_remarks().iter().filter(move |remark| remark.effect == effect).map(ToString::to_string);
    let mut new = ClusterStatus { observed_generation: generation, waits, ..Default::default() };
    let mut phases = Vec::new();
    for (name, mut group) in groups {
        phases.push(update_status(&mut group, generation));
        if group.is_sharding {
            new.shardings.insert(name, group.status);
        } else {
            new.components.insert(name, group.status.common);
        }
    }
    let phase = match (combine(&phases), old.phase) {
        (Phase::Running, _) if restored == Progress::Running => Phase::Creating,
        (Phase::Updating, None | Some(Phase::Creating)) => Phase::Creating,
        (Phase::Creating, Some(earlier)) if earlier != Phase::Creating && !live.is_empty() => Phase::Updating,
        (phase, _) => phase,
    };
    let phase = if deletion::lives_on(cluster) { phase } else { Phase::Deleting };

    let mut conditions = Conditions::new(ctx, cluster, &old.conditions);
    conditions.set_readiness(phase, &new.waits, "ClusterReady");
    conditions.unless(
        "ApplyResources",
        "ApplyResourcesSucceed",
        new.waits.iter().find(|wait| wait.reason == Reason::WriteRefused),
    );
    let unavailable = live.iter().filter(|component| !conditions::holds(conditions_of(component), AVAILABLE));
    let unavailable: Vec<&str> = unavailable.map(|component| component.label(label::COMPONENT)).take(16).collect();
    if unavailable.is_empty() && !live.is_empty() && !phases.contains(&Phase::Creating) {
        conditions.set(AVAILABLE, true, AVAILABLE, "");
    } else {
        conditions.set(AVAILABLE, false, "Unavailable", unavailable.join(", "));
    }
    restore_requests::set_condition(&mut conditions, &restored, new.waits.first());
    // A problem with backups has its own condition, and leaves the database ready.
    if let Some(result) = backups {
        conditions.unless("Backup", "Scheduled", result.err().as_ref());
    }
    conditions.set_list(FIELDS_IGNORED, component_items(&live, FIELDS_IGNORED).chain(remarks(Effect::Ignored)));
    let own = admission::own_mistakes(ctx, cluster, live.iter().map(|component| component.spec.comp_def.clone()));
    conditions.set_list(MISCONFIGURED, own.iter().map(conditions::item).chain(component_items(&live, MISCONFIGURED)));
    conditions.set_list(NOTICE, component_items(&live, NOTICE).chain(remarks(Effect::Substituted)).chain(substitutes));

    new.conditions = conditions.list;
    new.phase = Some(phase);
    publish(ctx, cluster, new);
}

/// Reports the waits of a reconcile that did not look at the Components.
pub fn report_standstill<'a>(ctx: &mut Context<'a>, cluster: &'a Cluster) {
    let old = cluster.status.clone().unwrap_or_default();
    let waits = waits::gather(ctx, cluster, &ComponentGroups::new());
    let mut conditions = Conditions::new(ctx, cluster, &old.conditions);
    conditions.set_readiness(old.phase.unwrap_or(Phase::Creating), &waits, "ClusterReady");
    conditions.keep(RESTORED);
    publish(ctx, cluster, ClusterStatus { conditions: conditions.list, waits, ..old });
}

fn publish(ctx: &mut Context, cluster: &Cluster, mut new: ClusterStatus) {
    let old = cluster.status.as_ref();
    let first = new.waits.first();
    new.message = first.map(ToString::to_string).unwrap_or_default();
    new.waiting_for =
        first.map(|wait| format!("{}: {} {}", wait.reason, wait.object.kind, wait.object.name)).unwrap_or_default();
    let phase = new.phase.filter(|_| old.and_then(|old| old.phase) != new.phase);
    let change = phase.map(|phase| Event::normal(phase, format!("the phase is {phase}")));
    let known = old.map(|old| conditions::listed(&old.conditions, MISCONFIGURED)).unwrap_or_default();
    let mistakes =
        conditions::listed(&new.conditions, MISCONFIGURED).into_iter().filter(|mistake| !known.contains(mistake));
    let mistakes = mistakes.map(|mistake| Event::warning(MISCONFIGURED, mistake));
    let events = change
        .into_iter()
        .chain(mistakes)
        .chain(overdue::warnings(old.map_or(&[], |old| &old.waits), &new.waits))
        .collect();
    ctx.report(cluster, old, &new, events);
}

fn conditions_of(component: &Component) -> &[Condition] {
    component.status.as_ref().map_or(&[], |status| &status.conditions)
}

/// The items that the Components list in a condition, each prefixed with the name of its component or sharding.
fn component_items(live: &[&Component], condition: &str) -> impl Iterator<Item = String> {
    live.iter().flat_map(move |component| {
        let name = Some(component.label(label::SHARDING)).filter(|sharding| !sharding.is_empty());
        let name = name.unwrap_or(component.label(label::COMPONENT));
        conditions::listed(conditions_of(component), condition).into_iter().map(move |item| format!("{name}: {item}"))
    })
}

/// Updates the group's status. Returns the phase that the group contributes to the Cluster's.
fn update_status(group: &mut ComponentGroup, generation: Option<i64>) -> Phase {
    let record = &mut group.status.common;
    // If the desired spec cannot be worked out, a group that was up to date in this generation stays so.
    let is_applied = group.is_applied.unwrap_or(record.up_to_date && record.observed_generation == generation);
    let is_current = |component: &&Component| current_phase(component).is_some() && !component.is_terminating();
    record.up_to_date = group.is_wanted && is_applied && !group.live.is_empty() && group.live.iter().all(is_current);
    record.observed_generation = generation;
    record.message = group
        .live
        .iter()
        .flat_map(|component| &component.status)
        .flat_map(|status| status.message.clone())
        .take(16)
        .collect();
    let only = group.live.first().filter(|_| !group.is_sharding);
    record.replication = only.and_then(|component| component.status.as_ref()?.replication.clone());

    let phases = group
        .live
        .iter()
        .map(|component| component.status.as_ref().and_then(|status| status.phase).unwrap_or(Phase::Creating));
    let is_new = matches!(record.phase, None | Some(Phase::Creating));
    let phase = match combine(&phases.collect::<Vec<_>>()) {
        Phase::Abnormal => Phase::Failed,
        Phase::Deleting if !group.is_wanted => Phase::Deleting,
        Phase::Running | Phase::Stopped if !record.up_to_date && is_new => Phase::Creating,
        Phase::Running | Phase::Stopped if !record.up_to_date => Phase::Updating,
        Phase::Creating | Phase::Updating | Phase::Deleting => {
            if is_new {
                Phase::Creating
            } else {
                Phase::Updating
            }
        }
        phase => phase,
    };
    // A group has no phase until its first Component is created.
    record.phase = Some(phase).filter(|_| !group.live.is_empty() || record.phase.is_some());
    if phase == Phase::Deleting { Phase::Updating } else { phase }
}

fn combine(phases: &[Phase]) -> Phase {
    use Phase::*;
    let all = |allowed: &[Phase]| phases.iter().all(|phase| allowed.contains(phase));
    if all(&[Creating]) {
        Creating
    } else if all(&[Stopped]) {
        Stopped
    } else if all(&[Running, Stopped]) {
        Running
    } else if all(&[Deleting]) {
        Deleting
    } else if all(&[Failed]) {
        Failed
    } else if phases.contains(&Stopping) {
        Stopping
    } else if phases.contains(&Failed) {
        Abnormal
    } else {
        Updating
    }
}
