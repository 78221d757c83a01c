//! An OpsRequest's status, which is also its record of how far it has come.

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

use super::{Halt, Step, now, progress::is_hopeless};

/// The labels and annotations by which these tools know their objects.
const KEEPERS: [(&str, &str); 4] = [
    ("argocd.argoproj.io/instance", "Argo CD"),
    ("argocd.argoproj.io/tracking-id", "Argo CD"),
    ("helm.toolkit.fluxcd.io/name", "Flux"),
    ("kustomize.toolkit.fluxcd.io/name", "Flux"),
];

/// The GitOps tool that applies the object, if any.
pub fn keeper(object: &dyn AnyObject) -> Option<&'static str> {
    KEEPERS
        .iter()
        .find(|(mark, _)| !object.label(mark).is_empty() || object.annotation(mark).is_some())
        .map(|(_, tool)| *tool)
}

pub fn keeper_notice(tool: &str) -> String {
    format!("{tool} applies this Cluster, and may undo the change; make it in the repository too")
}

/// The object whose spec the request edits.
fn target<'a>(ctx: &Context<'a>, request: &OpsRequest) -> Option<&'a dyn AnyObject> {
    let spec = &request.spec;
    let cluster = &request.spec.cluster_name;
    let (kind, name) = match spec.r#type {
        OpsType::Switchover | OpsType::Custom | OpsType::Backup | OpsType::Restore => return None,
        OpsType::RebuildInstance if spec.rebuild_from.iter().all(|it| it.in_place) => return None,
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
        // The patience with a pod's trouble begins with that trouble.
        for wait in &mut status.waits {
            let kindred = old.iter().filter(|old| is_hopeless(old.reason) == is_hopeless(wait.reason));
            overdue::date(ctx, wait, &Vec::from_iter(kindred.cloned()));
        }
    }
    let details = || status.components.values().flat_map(|member| &member.progress_details);
    status.progress = match details().count() {
        0 => "-/-".into(),
        all => format!("{}/{all}", details().filter(|detail| detail.status == Progress::Succeed).count()),
    };
    let cause = fault.as_ref().or(status.waits.first());
    status.message = cause.map(ToString::to_string).unwrap_or_default();

    let mut conditions = Conditions::new(ctx, request, &status.conditions);
    let has_begun = status.start_timestamp.is_some();
    if has_begun || phase == OpsPhase::Failed {
        conditions.unless("Validated", "ValidateOpsRequestPassed", fault.as_ref().filter(|_| !has_begun));
    }
    let reason = cause.map_or(phase.to_string(), |wait| wait.reason.to_string());
    match phase {
        _ if phase.is_final() => conditions.set(&phase.to_string(), true, reason, &status.message),
        _ => conditions.set("Reconciling", true, reason, &status.message),
    }
    let overwritten = target(ctx, request).and_then(keeper).filter(|_| has_begun).map(keeper_notice);
    let is_too_late =
        request.spec.cancel && has_begun && status.cancel_timestamp.is_none() && phase != OpsPhase::Creating;
    let too_late =
        is_too_late.then(|| "it has begun, and only a scaling of resources or replicas can be taken back".into());
    conditions.set_list(NOTICE, overwritten.into_iter().chain(too_late));
    status.conditions = conditions.list;

    let change = match fault {
        _ if status.phase.replace(phase) == Some(phase) => None,
        Some(_) => Some(Event::warning(phase, &status.message)),
        None => Some(Event::normal(phase, format!("the phase is {phase}"))),
    };
    let events = change.into_iter().chain(overdue::warnings(&old, &status.waits)).collect();
    ctx.report(request, request.status.as_ref(), &status, events);
}
