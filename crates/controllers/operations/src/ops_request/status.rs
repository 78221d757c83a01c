//! Writes an OpsRequest's status, which is also the record from which the next reconcile resumes.

use ashlar_api::{
    names,
    operations::{OpsPhase, OpsRequest, OpsStatus, OpsType, Progress},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{
    conditions::{Conditions, NOTICE},
    overdue,
};

use super::{Halt, Step, database, in_place, now, progress::needs_intervention};
use crate::gitops;

/// The object whose spec the request edits.
fn target<'a>(ctx: &Context<'a>, request: &OpsRequest) -> Option<&'a dyn AnyObject> {
    let spec = &request.spec;
    let cluster = &request.spec.cluster_name;
    let (kind, name) = match spec.r#type {
        OpsType::Switchover | OpsType::Custom | OpsType::Backup | OpsType::Restore => return None,
        OpsType::RebuildInstance if spec.rebuild_from.iter().all(|rebuild| rebuild.in_place) => return None,
        OpsType::Reconfiguring => {
            (Kind::ComponentParameter, names::join(cluster, &spec.reconfigures.first()?.component_name))
        }
        _ => (Kind::Cluster, cluster.clone()),
    };
    ctx.get_any(&Key::new(kind, request.namespace(), &name))
}

pub fn report(ctx: &mut Context, request: &OpsRequest, mut status: OpsStatus, outcome: Step<OpsPhase>) {
    let old = std::mem::take(&mut status.waits);
    let mut fault = None;
    let phase = match outcome {
        Ok(phase) => phase,
        Err(Halt::End(phase, wait)) => {
            fault = Some(wait);
            phase
        }
        Err(Halt::Wait(wait)) => {
            ctx.waiter.clone_from(&wait.component);
            ctx.wait(wait);
            request.phase()
        }
        Err(Halt::Acting) if ctx.waits().is_empty() => return,
        Err(Halt::Acting) => request.phase(),
    };
    if phase.is_final() {
        status.completion_timestamp = now(ctx);
        ctx.plan.calls.clear();
    } else {
        status.waits = ctx.waits();
        // The timeout for a broken pod starts when the pod breaks, so only a wait of the same sort passes on its start.
        for wait in &mut status.waits {
            let similar = old.iter().filter(|old| needs_intervention(old.reason) == needs_intervention(wait.reason));
            overdue::date(ctx, wait, &Vec::from_iter(similar.cloned()));
        }
    }
    let details = || status.components.values().flat_map(|progress| &progress.progress_details);
    status.progress = match details().count() {
        0 => "-/-".into(),
        all => format!("{}/{all}", details().filter(|detail| detail.status == Progress::Succeed).count()),
    };
    let cause = fault.as_ref().or(status.waits.first());
    status.message = cause.map(ToString::to_string).unwrap_or_default();

    let mut conditions = Conditions::new(ctx, request, &status.conditions);
    let has_started = status.start_timestamp.is_some();
    if has_started || phase == OpsPhase::Failed {
        conditions.unless("Validated", "ValidateOpsRequestPassed", fault.as_ref().filter(|_| !has_started));
    }
    let reason = cause.map_or(phase.to_string(), |wait| wait.reason.to_string());
    if phase.is_final() {
        conditions.set(&phase.to_string(), true, reason, &status.message);
    } else {
        conditions.set("Reconciling", true, reason, &status.message);
    }
    let overwritten = target(ctx, request).and_then(gitops::tool).filter(|_| has_started).map(gitops::notice);
    let is_too_late =
        request.spec.cancel && has_started && status.cancel_timestamp.is_none() && phase != OpsPhase::Creating;
    let too_late =
        is_too_late.then(|| "it has begun, and only a scaling of resources or replicas can be taken back".into());
    let kept =
        status.in_place.as_ref().filter(|_| phase.is_final()).and_then(|record| in_place::notice(request, record));
    conditions
        .set_list(NOTICE, overwritten.into_iter().chain(too_late).chain(kept).chain(database::notice(ctx, request)));
    status.conditions = conditions.list;

    let change = if status.phase.replace(phase) == Some(phase) {
        None
    } else if fault.is_some() {
        Some(Event::warning(phase, &status.message))
    } else {
        Some(Event::normal(phase, format!("the phase is {phase}")))
    };
    let events = change.into_iter().chain(overdue::warnings(&old, &status.waits)).collect();
    ctx.report(request, request.status.as_ref(), &status, events);
}
