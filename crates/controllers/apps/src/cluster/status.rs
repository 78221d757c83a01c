//! A Cluster's status: its own waits, then its Components'.

use ashlar_api::{Cluster, ClusterStatus, Component, Phase, Reason, keys::label};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event, Family};
use ashlar_shared::{
    conditions::{self, AVAILABLE, Conditions, FIELDS_IGNORED, MISCONFIGURED, NOTICE},
    deletion, overdue,
    restore_request::RESTORED,
    watch_failure,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use super::{Member, Members, admission, current_phase, restoration, schedules, waits};
use crate::restore::Progress;

pub fn report<'a>(ctx: &mut Context<'a>, cluster: &'a Cluster, mut members: Members, restored: Progress) {
    members.retain(|_, member| member.is_wanted || !member.live.is_empty());
    let live: Vec<&Component> = members.values().flat_map(|member| member.live.iter().copied()).collect();
    for component in &live {
        ctx.waiter = component.name().into();
        match component.status.as_ref().filter(|_| current_phase(component).is_some()) {
            Some(status) => status.waits.iter().for_each(|wait| ctx.wait(wait.clone())),
            None => ctx.wait(component.key().wait(Reason::Reconciling, "its new spec is being applied")),
        }
    }
    ctx.waiter.clear();
    ctx.pause.clone().into_iter().chain(watch_failure::any(ctx, Family::Clusters)).for_each(|wait| ctx.wait(wait));
    if !ctx.is_settled() {
        return;
    }
    let old = cluster.status.clone().unwrap_or_default();
    let generation = cluster.metadata.generation;
    let waits = waits::gather(ctx, cluster, &members);
    let backups = schedules::obstacle(ctx, cluster, &members);
    let mut new = ClusterStatus { observed_generation: generation, waits, ..Default::default() };
    let mut phases = Vec::new();
    for (name, mut member) in members {
        phases.push(assess(&mut member, generation));
        if member.is_sharding {
            new.shardings.insert(name, member.status);
        } else {
            new.components.insert(name, member.status.common);
        }
    }
    let phase = match (combine(&phases), old.phase) {
        _ if !deletion::lives_on(cluster) => Phase::Deleting,
        (Phase::Running, _) if restored == Progress::Going => Phase::Creating,
        (Phase::Updating, None | Some(Phase::Creating)) => Phase::Creating,
        (Phase::Creating, Some(earlier)) if earlier != Phase::Creating && !live.is_empty() => Phase::Updating,
        (phase, _) => phase,
    };

    let mut conditions = Conditions::new(ctx, cluster, &old.conditions);
    conditions.set_readiness(phase, &new.waits, "ClusterReady");
    conditions.unless(
        "ApplyResources",
        "ApplyResourcesSucceed",
        new.waits.iter().find(|it| it.reason == Reason::WriteRefused),
    );
    let unavailable = live.iter().filter(|it| !conditions::holds(conditions_of(it), AVAILABLE));
    let unavailable: Vec<&str> = unavailable.map(|it| it.label(label::COMPONENT)).take(16).collect();
    if unavailable.is_empty() && !live.is_empty() && !phases.contains(&Phase::Creating) {
        conditions.set(AVAILABLE, true, AVAILABLE, "");
    } else {
        conditions.set(AVAILABLE, false, "Unavailable", unavailable.join(", "));
    }
    restoration::set_condition(&mut conditions, &restored, new.waits.first());
    // Trouble with backups leaves the database ready.
    backups.into_iter().for_each(|result| conditions.unless("Backup", "Scheduled", result.err().as_ref()));
    conditions.set_list(FIELDS_IGNORED, passed_up(&live, FIELDS_IGNORED));
    let own = admission::own_mistakes(ctx, cluster, live.iter().map(|it| it.spec.comp_def.clone()));
    conditions.set_list(MISCONFIGURED, own.iter().map(conditions::item).chain(passed_up(&live, MISCONFIGURED)));
    conditions.set_list(NOTICE, passed_up(&live, NOTICE));

    new.conditions = conditions.list;
    new.phase = Some(phase);
    publish(ctx, cluster, new);
}

/// Reports the waits of a pass that did not look at the members.
pub fn report_standstill<'a>(ctx: &mut Context<'a>, cluster: &'a Cluster) {
    let old = cluster.status.clone().unwrap_or_default();
    let waits = waits::gather(ctx, cluster, &Members::new());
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
        first.map(|it| format!("{}: {} {}", it.reason, it.object.kind, it.object.name)).unwrap_or_default();
    let phase = new.phase.filter(|_| old.and_then(|old| old.phase) != new.phase);
    let change = phase.map(|phase| Event::normal(phase, format!("the phase is {phase}")));
    let known = old.map(|old| conditions::listed(&old.conditions, MISCONFIGURED)).unwrap_or_default();
    let mistakes = conditions::listed(&new.conditions, MISCONFIGURED).into_iter().filter(|it| !known.contains(it));
    let mistakes = mistakes.map(|it| Event::warning(MISCONFIGURED, it));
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

/// The items of the Components' lists, each under its member's name.
fn passed_up(live: &[&Component], condition: &str) -> impl Iterator<Item = String> {
    live.iter().flat_map(move |component| {
        let member = Some(component.label(label::SHARDING)).filter(|it| !it.is_empty());
        let member = member.unwrap_or(component.label(label::COMPONENT));
        conditions::listed(conditions_of(component), condition).into_iter().map(move |item| format!("{member}: {item}"))
    })
}

/// Brings the member's status up to date. Returns the phase that it adds to the Cluster's.
fn assess(member: &mut Member, generation: Option<i64>) -> Phase {
    let record = &mut member.status.common;
    // What ran before an obstacle appeared is still running.
    let is_applied = member.is_applied.unwrap_or(record.up_to_date && record.observed_generation == generation);
    let is_current = |component: &&Component| current_phase(component).is_some() && !component.is_terminating();
    record.up_to_date = member.is_wanted && is_applied && !member.live.is_empty() && member.live.iter().all(is_current);
    record.observed_generation = generation;
    record.message = member.live.iter().flat_map(|it| &it.status).flat_map(|it| it.message.clone()).take(16).collect();
    let only = member.live.first().filter(|_| !member.is_sharding);
    record.replication = only.and_then(|component| component.status.as_ref()?.replication.clone());

    let phases = member.live.iter().map(|it| it.status.as_ref().and_then(|it| it.phase).unwrap_or(Phase::Creating));
    let is_new = matches!(record.phase, None | Some(Phase::Creating));
    let phase = match combine(&phases.collect::<Vec<_>>()) {
        Phase::Abnormal => Phase::Failed,
        Phase::Deleting if !member.is_wanted => Phase::Deleting,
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
    // A member has a phase from when it is first created.
    record.phase = Some(phase).filter(|_| !member.live.is_empty() || record.phase.is_some());
    if phase == Phase::Deleting { Phase::Updating } else { phase }
}

fn combine(phases: &[Phase]) -> Phase {
    use Phase::*;
    let all = |allowed: &[Phase]| phases.iter().all(|phase| allowed.contains(phase));
    match () {
        () if all(&[Creating]) => Creating,
        () if all(&[Stopped]) => Stopped,
        () if all(&[Running, Stopped]) => Running,
        () if all(&[Deleting]) => Deleting,
        () if all(&[Failed]) => Failed,
        () if phases.contains(&Stopping) => Stopping,
        () if phases.contains(&Failed) => Abnormal,
        () => Updating,
    }
}
