//! A Component's status: its own waits, then its InstanceSet's.

use ashlar_api::{Component, ComponentDefinition, ComponentStatus, InstanceSet, Phase, Reason};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{
    conditions::{self, AVAILABLE, Conditions, FIELDS_IGNORED, MISCONFIGURED, NOTICE},
    deletion,
};

use super::{availability, checks, mistakes};

/// Writes the status. `is_applied` says whether the InstanceSet has everything that the Component asks for.
pub fn report(ctx: &mut Context, component: &Component, is_applied: bool) {
    let old = component.status.clone().unwrap_or_default();
    let set = ctx.get::<InstanceSet>(component.namespace(), component.name()).filter(|set| set.is_owned_by(component));
    let workload =
        set.and_then(|set| set.status.as_ref().filter(|status| status.observed_generation == set.metadata.generation));
    match (set, workload) {
        (_, Some(workload)) => workload.waits.iter().for_each(|wait| ctx.wait(wait.clone())),
        (Some(set), None) => ctx.wait(set.key().wait(Reason::Reconciling, "its new spec is being applied")),
        (None, None) => ctx.wait(component.key().wait(Reason::Reconciling, "it has no InstanceSet yet")),
    }
    if let Some(set) = set.filter(|set| set.is_terminating()) {
        ctx.wait(deletion::terminating(set));
    }
    let waits = ctx.waits();

    // A Component that was running stays `Running` when its unchanged spec can no longer be applied.
    let was_running = old.phase == Some(Phase::Running) && old.observed_generation == component.metadata.generation;
    let is_healthy = workload.is_some_and(|workload| workload.waits.is_empty());
    let phase = if component.is_terminating() {
        Phase::Deleting
    } else if component.spec.settings.is_stopped() {
        if set.is_none() || workload.is_some_and(|workload| workload.replicas == 0) {
            Phase::Stopped
        } else {
            Phase::Stopping
        }
    } else if is_healthy && (is_applied || was_running) {
        Phase::Running
    } else if waits.iter().any(|wait| wait.reason.is_failure()) {
        Phase::Failed
    } else {
        match old.phase {
            None | Some(Phase::Creating) => Phase::Creating,
            Some(Phase::Stopped | Phase::Stopping | Phase::Starting) => Phase::Starting,
            Some(_) => Phase::Updating,
        }
    };

    let mut conditions = Conditions::new(ctx, component, &old.conditions);
    conditions.set_readiness(phase, &waits, "ComponentReady");
    match workload.map(|workload| workload.waits.first()) {
        Some(wait) => conditions.unless("Healthy", "Healthy", wait),
        None => {
            conditions.set("Healthy", false, if set.is_none() { "WorkloadNotExist" } else { "WorkloadNotReady" }, "")
        }
    }
    let is_progressing = !matches!(phase, Phase::Running | Phase::Stopped | Phase::Failed);
    conditions.set("Progressing", is_progressing, if is_progressing { "WorkloadNotUpdated" } else { "Completed" }, "");
    let definition = ctx.get::<ComponentDefinition>("", &component.spec.comp_def);
    if let Some(definition) = definition {
        let unavailability = availability::unavailability(ctx, component, &definition.spec, workload, phase);
        let (reason, message) = unavailability.unwrap_or((AVAILABLE, String::new()));
        conditions.set(AVAILABLE, reason == AVAILABLE, reason, message);
        conditions.set_list(FIELDS_IGNORED, checks::ignored_fields(component, &definition.spec));
    }
    let set_status = set.and_then(|set| set.status.as_ref());
    let notices = set_status.iter().flat_map(|status| conditions::listed(&status.conditions, NOTICE));
    let deleted = definition.filter(|definition| definition.is_terminating()).map(|definition| {
        format!(
            "{} was deleted, and goes with its last Cluster. Install it again after that, or its backups cannot be \
             restored. `ashlar install` and `ashlar up` install the built-in ones.",
            definition.key()
        )
    });
    let ephemeral = definition.and_then(|definition| mistakes::notice(component, definition));
    conditions.set_list(NOTICE, notices.chain(ephemeral).chain(deleted));
    conditions.set_list(MISCONFIGURED, mistakes::of(ctx, component).iter().map(conditions::item));

    let failures = waits.iter().filter(|wait| wait.reason.is_failure());
    let new = ComponentStatus {
        conditions: conditions.list,
        message: failures
            .map(|wait| (format!("{}/{}", wait.object.kind, wait.object.name), wait.message.clone()))
            .collect(),
        observed_generation: component.metadata.generation,
        phase: Some(phase),
        replication: set_status.and_then(|status| status.replication.clone()),
        waits,
    };
    if phase == Phase::Creating && new.waits.iter().all(|wait| wait.reason == Reason::Reconciling) {
        ctx.report_in_time(component, component.status.as_ref(), &new);
    } else {
        ctx.report(component, component.status.as_ref(), &new, Vec::new());
    }
}
