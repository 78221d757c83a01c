//! One attempt at a custom action: a pod of its own, or a command that a replica's agent runs.

use ashlar_api::{
    Action, ExecAction, Reason, Wait,
    keys::label,
    names,
    operations::{ActionTask, Progress},
    ops_definition::{OpsAction, OpsExec, OpsWorkload},
};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_runtime::{Context, Event, digest::digest};
use ashlar_shared::{action::Request, pod_failure::pod_failure, pods, registries::create_pod};
use k8s_openapi::api::core::v1::Pod;

use super::{CustomJob, env};

/// The cause of an attempt's failure. None if the attempt succeeded.
type Failure = Option<String>;

/// Succeeds once the task has ended. If its last attempt failed, `cause` is set to the reason.
pub fn advance(
    ctx: &mut Context,
    job: &CustomJob,
    action: &OpsAction,
    task: &mut ActionTask,
    cause: &mut String,
) -> Result<(), Wait> {
    if task.status != Progress::Processing.to_string() {
        return Ok(());
    }
    let retries = task.retries.unwrap_or(0);
    let id = digest(&(job.request.uid(), &job.requested.component_name, &action.name, &task.target_pod_name, retries));
    let name = format!("{}-{}", format!("{:.50}", job.request.name()).trim_end_matches(['-', '.']), &id[..10]);
    let object_key = format!("Pod/{}", if action.workload.is_some() { &name } else { &task.target_pod_name });
    let recorded =
        || Err(job.request.key().wait(Reason::Reconciling, format!("action {} is being recorded", action.name)));
    if task.object_key != object_key {
        task.object_key = object_key;
        return recorded();
    }
    let (failure, limit) = match (&action.workload, &action.exec) {
        (Some(workload), _) => (run_pod(ctx, job, action, workload, task, &name)?, workload.backoff_limit),
        (None, Some(exec)) => (run_command(ctx, job, action, exec, task, &id)?, exec.backoff_limit),
        (None, None) => (Some("it has nothing to run".into()), None),
    };
    match failure {
        None => task.status = Progress::Succeed.to_string(),
        Some(_) if retries < limit.unwrap_or(0) => {
            task.retries = Some(retries + 1);
            task.started = false;
            return recorded();
        }
        Some(fault) => {
            task.status = Progress::Failed.to_string();
            *cause = fault;
        }
    }
    Ok(())
}

fn run_pod(
    ctx: &mut Context,
    job: &CustomJob,
    action: &OpsAction,
    workload: &OpsWorkload,
    task: &mut ActionTask,
    name: &str,
) -> Result<Failure, Wait> {
    let Some(pod) = ctx.get::<Pod>(job.request.namespace(), name) else {
        if task.started {
            return Ok(Some(format!("pod {name} was deleted before its end was seen")));
        }
        let pod = build(ctx, job, action, workload, task, name)?;
        let key = pod.key();
        create_pod(ctx, pod, Some(Event::normal("Created", format!("created pod {name} for action {}", action.name))));
        let refusal = ctx.waits().into_iter().find(|wait| wait.object.name == name);
        return Err(refusal.unwrap_or_else(|| key.wait(Reason::Reconciling, "it is being created")));
    };
    task.started = true;
    match pod.status.as_ref().and_then(|status| status.phase.as_deref()) {
        Some("Succeeded") => Ok(None),
        // The pod's output is not copied into status, because scripts may print passwords.
        Some("Failed") => {
            let mut ends = pods::statuses(pod).filter_map(|status| status.state.as_ref()?.terminated.as_ref());
            let code = ends.find(|end| end.exit_code != 0).map(|end| format!(" with code {}", end.exit_code));
            Ok(Some(format!(
                "pod {name} has ended{}; see `kubectl logs -n {} {name}`",
                code.unwrap_or_default(),
                pod.namespace()
            )))
        }
        _ => Err(pod_failure(pod)
            .unwrap_or_else(|| pod.key().wait(Reason::ActionRunning, format!("it runs action {}", action.name)))),
    }
}

/// The pod has none of the Cluster's labels, so no Service or disruption budget counts it as a replica.
fn build(
    ctx: &Context,
    job: &CustomJob,
    action: &OpsAction,
    workload: &OpsWorkload,
    task: &ActionTask,
    name: &str,
) -> Result<Pod, Wait> {
    let mut spec = workload.pod_spec.clone();
    let settings = &job.first.spec.settings;
    let extractor = job.extractor(action);
    let target = extractor.map(|_| ctx.require::<Pod>(job.request.namespace(), &task.target_pod_name)).transpose()?;
    let variables = env::all(ctx, job, action, target)?;
    let mut mappings = job.info.iter().flat_map(|info| &info.image_mappings);
    let images = mappings
        .find(|mapping| mapping.service_versions.contains(&settings.service_version))
        .map(|mapping| &mapping.images);
    let mounts = extractor.map_or(&[][..], |extractor| &extractor.volume_mounts);
    for container in pods::containers_mut(&mut spec) {
        let own = container.env.replace(variables.clone());
        pods::merge_env(container, own.unwrap_or_default());
        container.image = images.and_then(|images| images.get(&container.name)).cloned().or(container.image.take());
        container.volume_mounts.get_or_insert_default().extend_from_slice(mounts);
    }
    if let Some(source) = target.and_then(|pod| pod.spec.as_ref()).filter(|_| !mounts.is_empty()) {
        let shared =
            source.volumes.iter().flatten().filter(|volume| mounts.iter().any(|mount| mount.name == volume.name));
        spec.volumes.get_or_insert_default().extend(shared.cloned());
        if let Some(node) = &source.node_name {
            pods::pin(&mut spec, node);
        }
    }
    let accounts = [&job.custom.service_account_name, &settings.service_account_name];
    let account = accounts.into_iter().find(|name| !name.is_empty()).cloned();
    spec.service_account_name =
        account.or(spec.service_account_name).or(Some(names::service_account(job.first.name())));
    spec.tolerations =
        spec.tolerations.or(settings.scheduling_policy.as_ref().map(|policy| policy.tolerations.clone()));
    spec.restart_policy = Some("Never".into());
    let request = format!("{:.63}", job.request.name());
    let own = labels([(label::MANAGED_BY, label::MANAGER), (label::OPS_NAME, request.trim_end_matches(['-', '.']))]);
    Ok(Pod { metadata: job.request.child(name, own), spec: Some(spec), status: None })
}

fn run_command(
    ctx: &mut Context,
    job: &CustomJob,
    action: &OpsAction,
    exec: &OpsExec,
    task: &ActionTask,
    id: &str,
) -> Result<Failure, Wait> {
    let pod = ctx.require::<Pod>(job.request.namespace(), &task.target_pod_name)?;
    let containers = pod.spec.as_ref().map_or(&[][..], |spec| &spec.containers);
    let wanted =
        containers.iter().find(|container| exec.container_name.is_empty() || container.name == exec.container_name);
    let agent = containers.iter().find(|container| pods::runs_agent(container));
    if agent.zip(wanted).is_none_or(|(agent, wanted)| agent.image != wanted.image) {
        return Ok(Some(format!(
            "commands run in the agent, and pod {} has none with that container's image",
            pod.name()
        )));
    }
    let mut parameters = env::resolved(ctx, job, env::all(ctx, job, action, Some(pod))?)?;
    parameters.insert("ASHLAR_ATTEMPT".into(), id.into());
    let command = exec.command.iter().map(|word| env::expand(word, job)).collect();
    let exec = Some(ExecAction { command, ..Default::default() });
    let name = &action.name;
    let action = &Action { exec, timeout_seconds: Some(-1), ..Default::default() };
    let set = Key::new(Kind::InstanceSet, pod.namespace(), pod.label(label::SET));
    match (Request { name, action, parameters, set, pods: &[pod], subject: None }).run(ctx) {
        Ok(_) => Ok(None),
        Err(wait) if wait.reason == Reason::ActionFailed => {
            Ok(Some(format!("in pod {}, {}", pod.name(), wait.message)))
        }
        Err(wait) => Err(wait),
    }
}
