//! Reading and editing pods, for all controllers that have them.

use ashlar_api::{Reason, Wait};
use ashlar_kinds::AnyObject;
use ashlar_protocol::pod::{AGENT_PATH, AGENT_PORT_NAME};
use ashlar_runtime::Context;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    Container, ContainerStatus, EnvVar, EnvVarSource, Node, NodeSelectorRequirement, ObjectFieldSelector, Pod,
    PodCondition, PodSpec,
};

use crate::{index, ordinals::ordinal_of};

/// The name of the container in which KubeBlocks' agent runs.
pub const KBAGENT_CONTAINER: &str = "kbagent";

/// The pods of an InstanceSet, in the order of their ordinals.
pub fn of_set<'a>(ctx: &Context<'a>, namespace: &str, set: &str) -> Vec<&'a Pod> {
    let mut pods = ctx.list::<Pod>(&index::instance_set(namespace, set));
    pods.sort_by_key(|pod| ordinal_of(pod.name()));
    pods
}

/// All containers, with the init containers first.
pub fn containers(spec: &PodSpec) -> impl Iterator<Item = &Container> {
    spec.init_containers.iter().flatten().chain(&spec.containers)
}

pub fn containers_mut(spec: &mut PodSpec) -> impl Iterator<Item = &mut Container> {
    spec.init_containers.iter_mut().flatten().chain(&mut spec.containers)
}

/// The names of the volumes that the container mounts, or takes as devices.
pub fn used_volumes(container: &Container) -> impl Iterator<Item = &str> {
    let devices = container.volume_devices.iter().flatten().map(|device| device.name.as_str());
    container.volume_mounts.iter().flatten().map(|mount| mount.name.as_str()).chain(devices)
}

pub fn statuses(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status
        .iter()
        .flat_map(|status| status.init_container_statuses.iter().chain(&status.container_statuses))
        .flatten()
}

/// The reasons for which a container waits when its image cannot be pulled.
pub const PULL_FAILURES: [&str; 4] = ["ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"];

pub fn lacks_image(pod: &Pod) -> bool {
    let mut reasons = statuses(pod).filter_map(|status| status.state.as_ref()?.waiting.as_ref()?.reason.as_deref());
    reasons.any(|reason| PULL_FAILURES.contains(&reason))
}

pub fn condition<'a>(pod: &'a Pod, name: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == name)
}

/// A terminating pod is never ready.
pub fn is_ready(pod: &Pod) -> bool {
    !pod.is_terminating() && condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

/// When the pod became as ready or unready as it is now.
pub fn readiness_since(pod: &Pod) -> Timestamp {
    let changed = condition(pod, "Ready").and_then(|ready| ready.last_transition_time.as_ref());
    changed.or(pod.metadata.creation_timestamp.as_ref()).map(|time| time.0).unwrap_or_default()
}

/// The wait for the pod's node, if that is not ready.
pub fn lost_node(ctx: &Context, pod: &Pod) -> Option<Wait> {
    let node = ctx.get::<Node>("", pod.spec.as_ref()?.node_name.as_ref()?)?;
    let ready = node.status.as_ref()?.conditions.as_ref()?.first().filter(|ready| ready.status != "True")?;
    let message =
        format!("it holds pod {}, and is not ready: {}", pod.name(), ready.message.as_deref().unwrap_or_default());
    Some(
        node.key()
            .wait(Reason::NodeLost, message)
            .with_remedy("Bring it back. If it is gone for good, delete the Node."),
    )
}

pub fn runs_agent(container: &Container) -> bool {
    container.command.iter().flatten().next().is_some_and(|program| program == AGENT_PATH)
}

/// The image from which the pods of `owner` copy the agent.
pub fn agent_image(ctx: &Context, owner: &dyn AnyObject) -> Result<String, Wait> {
    let image = &ctx.settings().agent_image;
    if image.is_empty() {
        let wait =
            owner.key().wait(Reason::Unsupported, "its pods need the agent, and the operator has no image of it");
        return Err(wait.with_remedy("Start the operator with --agent-image."));
    }
    Ok(image.clone())
}

/// Whether the agent runs the engine itself, as in a built-in definition, and does not just serve scripts.
pub fn has_driver(spec: &PodSpec) -> bool {
    agent_container(spec).and_then(|container| container.command.as_ref()?.get(1)).is_some_and(|word| word == "run")
}

/// Whether a built-in engine's pod was adopted from another operator, and so has no agent until it is recreated.
pub fn lacks_driver(pod: &Pod, template: &PodSpec) -> bool {
    has_driver(template) && action_container(pod).is_none()
}

pub fn agent_container(spec: &PodSpec) -> Option<&Container> {
    spec.containers.iter().find(|container| runs_agent(container))
}

/// The container of KubeBlocks' agent, which only an adopted pod has. None if the pod has our agent.
pub fn kbagent_container(pod: &Pod) -> Option<&Container> {
    let spec = pod.spec.as_ref().filter(|spec| agent_container(spec).is_none())?;
    spec.containers.iter().find(|container| container.name == KBAGENT_CONTAINER)
}

/// The container that runs probes and actions: our agent's, or in an adopted pod KubeBlocks'.
pub fn action_container(pod: &Pod) -> Option<&Container> {
    agent_container(pod.spec.as_ref()?).or_else(|| kbagent_container(pod))
}

/// The port of the agent in the [`action_container`].
pub fn action_port(pod: &Pod) -> Option<u16> {
    agent_port(pod).or_else(|| port(kbagent_container(pod)?, "http"))
}

/// The status of the [`action_container`], while it runs.
pub fn running_agent(pod: &Pod) -> Option<&ContainerStatus> {
    let container = action_container(pod)?;
    statuses(pod).find(|status| {
        status.name == container.name && status.state.as_ref().is_some_and(|state| state.running.is_some())
    })
}

pub fn port(container: &Container, name: &str) -> Option<u16> {
    let named = container.ports.iter().flatten().find(|port| port.name.as_deref() == Some(name))?;
    named.container_port.try_into().ok()
}

pub fn agent_port(pod: &Pod) -> Option<u16> {
    port(agent_container(pod.spec.as_ref()?)?, AGENT_PORT_NAME)
}

/// An environment variable with a fixed value.
pub fn literal(name: &str, value: impl Into<String>) -> EnvVar {
    EnvVar { name: name.into(), value: Some(value.into()), value_from: None }
}

/// An environment variable that the downward API fills from the pod's field at `path`.
pub fn field(name: &str, path: &str) -> EnvVar {
    let field_ref = Some(ObjectFieldSelector { api_version: None, field_path: path.into() });
    EnvVar { name: name.into(), value: None, value_from: Some(EnvVarSource { field_ref, ..Default::default() }) }
}

/// Appends variables. A variable whose name exists replaces it in place, so that later ones can still refer to it.
pub fn merge_env(container: &mut Container, further: impl IntoIterator<Item = EnvVar>) {
    for variable in further {
        let env = container.env.get_or_insert_default();
        match env.iter_mut().find(|held| held.name == variable.name) {
            Some(held) => *held = variable,
            None => env.push(variable),
        }
    }
}

/// Requires this node, in addition to the pod's other rules. The pod still goes through the scheduler, which binds its
/// PVCs.
pub fn pin(spec: &mut PodSpec, node: &str) {
    let affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    let terms =
        &mut affinity.required_during_scheduling_ignored_during_execution.get_or_insert_default().node_selector_terms;
    if terms.is_empty() {
        terms.push(Default::default());
    }
    let name =
        NodeSelectorRequirement { key: "metadata.name".into(), operator: "In".into(), values: Some(vec![node.into()]) };
    for term in terms {
        term.match_fields.get_or_insert_default().push(name.clone());
    }
}
