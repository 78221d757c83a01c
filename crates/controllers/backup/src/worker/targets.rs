//! Selects the pods that a step targets, and gives its worker their environment and volumes.

use ashlar_api::{
    Action, ExecAction, Reason, Wait,
    backup::{
        BackupMethod, BackupPolicy, BackupTarget, ConnectionCredential, ExecStep, OnError, TargetPort, TargetSelector,
    },
    keys::label,
    names,
    ops_definition::PodChoice,
};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_runtime::Context;
use ashlar_shared::{
    action::Request,
    index, period,
    pods::{self, literal},
};
use k8s_openapi::{
    api::core::v1::{EnvVar, EnvVarSource, Pod, SecretKeySelector, VolumeMount},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::core::{Selector, SelectorExt};

use super::WorkerSpec;
use crate::step::{Step, Stop};

/// The method's targets, or else the policy's.
pub fn of_method<'a>(policy: &'a BackupPolicy, method: &'a BackupMethod) -> &'a [BackupTarget] {
    let choices = [method.target.as_slice(), &method.targets, &policy.spec.targets, policy.spec.target.as_slice()];
    choices.into_iter().find(|targets| !targets.is_empty()).unwrap_or_default()
}

/// The matching pods, which are all ready and at least one. An invalid selector is reported on `parent`.
pub fn select<'a>(ctx: &Context<'a>, parent: &Key, selector: &TargetSelector) -> Step<Vec<&'a Pod>> {
    let invalid = |fault: String| Stop::Fail(parent.invalid(format!("its podSelector {fault}")));
    let cluster = selector.match_labels.get(label::INSTANCE);
    let cluster = cluster.ok_or_else(|| invalid(format!("must name a Cluster, by the label {}", label::INSTANCE)))?;
    let cluster_pods = ctx.list::<Pod>(&index::cluster(&parent.namespace, cluster));
    let matching = |labels: LabelSelector| {
        let selector = Selector::try_from(labels).map_err(|error| invalid(format!("is not valid: {error}")))?;
        let has = |pod: &&Pod| pod.metadata.labels.as_ref().is_some_and(|own| selector.matches(own));
        Ok::<_, Stop>((Vec::from_iter(cluster_pods.iter().copied().filter(has)), selector.to_string()))
    };
    let (mut found, text) = matching(selector.labels())?;
    if let Some(fallback) =
        selector.fallback_label_selector.clone().filter(|_| !found.iter().any(|pod| pods::is_ready(pod)))
    {
        found = matching(fallback)?.0;
    }
    if selector.strategy != Some(PodChoice::All) {
        found = Vec::from_iter(found.into_iter().find(|pod| pods::is_ready(pod)));
    }
    match found.iter().find(|pod| !pods::is_ready(pod)) {
        Some(pod) => Err(pod.key().wait(Reason::PodNotReady, "it is needed, and is not ready").into()),
        None if found.is_empty() => {
            let wait = Key::new(Kind::Cluster, &parent.namespace, cluster);
            Err(wait.wait(Reason::RoleUnknown, format!("it has no ready pod with the labels {text}")).into())
        }
        None => Ok(found),
    }
}

/// Gives an add-on's worker the environment of the pod's first container, and the database's address and login.
pub fn connect(
    ctx: &Context,
    worker: &mut WorkerSpec,
    pod: &Pod,
    login: Option<&ConnectionCredential>,
    port: Option<&TargetPort>,
) {
    let containers = pod.spec.as_ref().map_or(&[][..], |spec| &spec.containers);
    if let Some(first) = containers.first() {
        let mut env = first.env.clone().unwrap_or_default();
        // Resource references name a container that the worker's pod does not have.
        for reference in env.iter_mut().filter_map(|variable| variable.value_from.as_mut()?.resource_field_ref.as_mut())
        {
            reference.container_name = None;
        }
        worker.set(env);
        worker.container().env_from.clone_from(&first.env_from);
    }
    let named = port.and_then(|port| {
        let mut wanted = containers
            .iter()
            .filter(|container| port.container_name.is_empty() || container.name == port.container_name);
        wanted.find_map(|container| pods::port(container, &port.port_name)).map(i32::from)
    });
    let number = named.or(containers.first().and_then(|first| Some(first.ports.as_ref()?.first()?.container_port)));
    let subdomain = pod.spec.as_ref().and_then(|spec| spec.subdomain.clone());
    let subdomain = subdomain.unwrap_or_else(|| names::headless_service(pod.label(label::SET)));
    let host = names::host_fqdn(pod.name(), &subdomain, pod.namespace(), &ctx.settings().cluster_domain);
    worker.set(
        [literal("DP_DB_HOST", host)].into_iter().chain(number.map(|number| literal("DP_DB_PORT", number.to_string()))),
    );
    if let Some(login) = login {
        let keys = [
            ("DP_DB_USER", &login.username_key),
            ("DP_DB_PASSWORD", &login.password_key),
            ("DP_DB_HOST", &login.host_key),
            ("DP_DB_PORT", &login.port_key),
        ];
        worker.set(keys.into_iter().filter(|(_, key)| !key.is_empty()).map(|(name, key)| {
            let secret_key_ref =
                Some(SecretKeySelector { key: key.clone(), name: login.secret_name.clone(), optional: None });
            EnvVar {
                name: name.into(),
                value: None,
                value_from: Some(EnvVarSource { secret_key_ref, ..Default::default() }),
            }
        }));
    }
}

/// Mounts the pod's volumes in the worker, and pins the worker to the pod's node.
pub fn share_volumes(worker: &mut WorkerSpec, pod: &Pod, mounts: &[VolumeMount]) {
    for volume in pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten()) {
        let own = Vec::from_iter(mounts.iter().filter(|mount| mount.name == volume.name).cloned());
        if !own.is_empty() {
            worker.attach(volume.clone(), own);
        }
    }
    if let Some(node) = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()) {
        pods::pin(&mut worker.spec, node);
    }
}

/// Runs a command in the pod through its agent. `id` distinguishes it from the same command of another step.
pub fn execute(ctx: &mut Context, pod: &Pod, step: &ExecStep, id: &str) -> Step {
    let containers = pod.spec.as_ref().map_or(&[][..], |spec| &spec.containers);
    let wanted = containers.iter().find(|container| step.container.is_empty() || container.name == step.container);
    if containers
        .iter()
        .find(|container| pods::runs_agent(container))
        .zip(wanted)
        .is_none_or(|(agent, wanted)| agent.image != wanted.image)
    {
        let message = "commands run in the agent, and it has none with that container's image";
        return Err(Stop::Fail(pod.key().wait(Reason::Unsupported, message)));
    }
    let limit = period::parse(&step.timeout).ok().flatten().and_then(|limit| limit.as_secs().try_into().ok());
    let exec = Some(ExecAction { command: step.command.clone(), ..Default::default() });
    let action = &Action { exec, timeout_seconds: limit.or(Some(-1)), ..Default::default() };
    let set = Key::new(Kind::InstanceSet, pod.namespace(), pod.label(label::SET));
    let parameters = labels([("ASHLAR_ATTEMPT", id)]);
    match (Request { name: "exec", action, parameters, set, pods: &[pod], subject: None }).run(ctx) {
        Err(wait) if wait.reason == Reason::ActionFailed => Err(Stop::Fail(wait.with_remedy(""))),
        result => Ok(result.map(drop)?),
    }
}

/// Turns a failure into `Ok(Some(..))` if the step's onError is Continue.
pub fn tolerate(result: Step, on_error: OnError) -> Step<Option<Wait>> {
    match result {
        Err(Stop::Fail(fault)) if on_error == OnError::Continue => Ok(Some(fault)),
        result => result.map(|()| None),
    }
}

/// Returns the first failure, or else the first wait. The others are added to the reconcile's waits.
pub fn combine(ctx: &mut Context, results: Vec<Step>) -> Step {
    let mut stops = Vec::from_iter(results.into_iter().filter_map(Result::err));
    stops.sort_by_key(|stop| matches!(stop, Stop::Wait(_)));
    for stop in stops.iter().skip(1) {
        ctx.wait(stop.clone().into_wait());
    }
    stops.into_iter().next().map_or(Ok(()), Err)
}
