//! Parameter, KubeBlocks 1.0's request for new settings. Each generation is written once and tracked until it ends.

use ashlar_api::{
    Cluster, Reason, Wait,
    parameters::{ComponentReconfiguring, Parameter, ParameterPhase, ParameterStatus},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{lookup, pause, validate::distinct};

use super::{Assignment, AssignmentStatus};

fn phase(request: &Parameter) -> ParameterPhase {
    let status = request.status.as_ref().filter(|status| status.observed_generation == request.metadata.generation);
    status.and_then(|status| status.phase).unwrap_or(ParameterPhase::Pending)
}

fn has_ended(request: &Parameter) -> bool {
    phase(request) == ParameterPhase::Finished || phase(request).is_failure()
}

pub fn reconcile<'a>(ctx: &mut Context<'a>, request: &'a Parameter) {
    if has_ended(request) {
        return;
    }
    let cluster = Key::new(Kind::Cluster, request.namespace(), &request.spec.cluster_name);
    ctx.pause = ctx.pause.take().or(pause::of_cluster(ctx, &cluster));
    let outcome = match ctx.pause.clone() {
        Some(pause) => Err(pause),
        None => advance(ctx, request, &cluster),
    };
    let (phase, message) = outcome.unwrap_or_else(|wait| {
        ctx.wait(wait);
        let failure = request.status.as_ref().filter(|_| phase(request) == ParameterPhase::FailedAndRetry);
        let first = || ctx.waits().first().map(ToString::to_string).unwrap_or_default();
        (phase(request), failure.map_or_else(first, |status| status.message.clone()))
    });
    let component_status = |name: &String| ComponentReconfiguring {
        component_name: name.clone(),
        phase: Some(phase),
        ..Default::default()
    };
    let new = ParameterStatus {
        component_reconfiguring_status: request
            .spec
            .component_parameters
            .iter()
            .map(|entry| component_status(&entry.component_name))
            .collect(),
        message,
        observed_generation: request.metadata.generation,
        phase: Some(phase),
    };
    ctx.report(request, request.status.as_ref(), &new, Vec::new());
}

fn advance<'a>(ctx: &mut Context<'a>, request: &'a Parameter, key: &Key) -> Result<(ParameterPhase, String), Wait> {
    use ParameterPhase::*;
    let cluster = ctx.require::<Cluster>(&key.namespace, &key.name)?;
    if let Err(fault) =
        distinct("components", request.spec.component_parameters.iter().map(|entry| &entry.component_name))
    {
        return Ok((MergeFailed, fault.to_string()));
    }
    let mut assignments = Vec::new();
    for own in &request.spec.component_parameters {
        if let Err(fault) = lookup::spec(cluster, &own.component_name) {
            return Ok((MergeFailed, fault.to_string()));
        }
        let components = lookup::components(ctx, cluster, &own.component_name);
        if components.is_empty() {
            return Err(
                key.wait(Reason::Predecessor, format!("its component {} does not exist yet", own.component_name))
            );
        }
        let values = own.parameters.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect();
        assignments.push(Assignment { components, values, templates: own.user_config_templates.clone() });
    }
    match phase(request) {
        Pending => {
            wait_for_earlier(ctx, request, cluster)?;
            if let Err(fault) = assignments.iter().try_for_each(|assignment| assignment.check(ctx)) {
                return Ok((MergeFailed, fault.to_string()));
            }
            assignments.iter().try_for_each(|assignment| assignment.write(ctx)).map(|()| (Running, String::new()))
        }
        FailedAndRetry => {
            let message = request.status.as_ref().map(|status| status.message.clone()).unwrap_or_default();
            let is_done = assignments.iter().all(|assignment| assignment.revert(ctx));
            Ok((if is_done { FailedAndPause } else { FailedAndRetry }, message))
        }
        _ => match Assignment::combined_status(ctx, &assignments) {
            AssignmentStatus::Finished => Ok((Finished, String::new())),
            AssignmentStatus::Rejected(cause) => Ok((FailedAndRetry, cause)),
            AssignmentStatus::Overridden => {
                Ok((FailedAndPause, "a later request or edit has overridden the change".into()))
            }
            AssignmentStatus::InProgress(own) => {
                Err(cluster.status.as_ref().and_then(|status| status.waits.first().cloned()).unwrap_or(own))
            }
        },
    }
}

/// Lets one Parameter of a Cluster write at a time, because two could overwrite each other's values for ever. A
/// `Running` Parameter has finished writing, so it blocks no other.
fn wait_for_earlier(ctx: &Context, request: &Parameter, cluster: &Cluster) -> Result<(), Wait> {
    let rank = |parameter: &Parameter| {
        (
            phase(parameter) == ParameterPhase::Pending,
            parameter.metadata.creation_timestamp.clone(),
            parameter.name().to_owned(),
        )
    };
    let others = ctx.list::<Parameter>(&lookup::scope(cluster));
    let first = others
        .into_iter()
        .find(|other| !has_ended(other) && phase(other) != ParameterPhase::Running && rank(other) < rank(request));
    first.map_or(Ok(()), |first| Err(first.key().wait(Reason::Predecessor, "it comes first")))
}
