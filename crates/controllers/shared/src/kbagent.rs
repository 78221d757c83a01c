//! KubeBlocks' agent, which an adopted pod has until it is next made. It runs only the actions that it was started with.

use ashlar_api::{Action, Reason, Wait};
use ashlar_kinds::AnyObject;
use ashlar_protocol::{Call, Handler};
use k8s_openapi::api::core::v1::{Container, Pod};
use serde::Deserialize;

use crate::pods;

pub const CONTAINER: &str = "kbagent";
const ACTIONS_VARIABLE: &str = "KB_AGENT_ACTION";

#[derive(Deserialize)]
struct Offer {
    name: String,
    exec: Option<Command>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Command {
    command: Vec<String>,
    args: Vec<String>,
}

pub fn container(pod: &Pod) -> Option<&Container> {
    let spec = pod.spec.as_ref().filter(|spec| pods::agent_container(spec).is_none())?;
    spec.containers.iter().find(|container| container.name == CONTAINER)
}

pub fn port(pod: &Pod) -> Option<u16> {
    pods::port(container(pod)?, "http")
}

fn offers(pod: &Pod) -> Vec<Offer> {
    let mut variables = container(pod).into_iter().flat_map(|container| container.env.iter().flatten());
    let text = variables.rfind(|variable| variable.name == ACTIONS_VARIABLE).and_then(|it| it.value.as_deref());
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

impl Offer {
    /// What `words` has after this action's command.
    fn arguments<'a>(&self, words: &'a [String]) -> Option<&'a [String]> {
        let exec = self.exec.as_ref().filter(|exec| !exec.command.is_empty())?;
        words.strip_prefix(&exec.command[..])?.strip_prefix(&exec.args[..])
    }
}

pub fn has_command(pod: &Pod, action: &Action) -> bool {
    let words = action.exec.as_ref().map(|exec| [&exec.command[..], &exec.args].concat()).unwrap_or_default();
    offers(pod).iter().any(|offer| offer.arguments(&words) == Some(&[]))
}

/// For an adopted pod, the call comes to have the name that its agent knows, and a command of further arguments alone.
///
/// Actions of shards and configs have other names there, so the command decides. After an upgrade of the definition
/// none matches, and the pod runs the action of that name that it came with.
pub fn adapt(pod: &Pod, mut call: Call) -> Result<Call, Wait> {
    if container(pod).is_none() {
        return Ok(call);
    }
    let words = if let Handler::Exec(words) = &call.action.handler { &words[..] } else { &[] };
    let offers = offers(pod);
    let fitting = offers.iter().filter_map(|offer| Some((offer, offer.arguments(words)?)));
    let (offer, arguments) = fitting
        .min_by_key(|(offer, arguments)| (arguments.len(), offer.name != call.name))
        .or_else(|| Some((offers.iter().find(|offer| offer.name == call.name)?, &[])))
        .ok_or_else(|| inability(pod, &call.name))?;
    call.name = offer.name.clone();
    call.action.handler = Handler::Exec(arguments.into());
    Ok(call)
}

pub fn inability(pod: &Pod, action: &str) -> Wait {
    let wait =
        pod.key().wait(Reason::Unsupported, format!("it still has KubeBlocks' agent, which cannot run {action}"));
    wait.with_remedy("Restart it when it suits you.")
}

pub fn notice(pods: &[&Pod]) -> Option<String> {
    let adopted = Vec::from_iter(pods.iter().filter(|pod| container(pod).is_some()).map(|pod| pod.name()).take(16));
    (!adopted.is_empty()).then(|| format!("KubeBlocks' agent runs in {} until the next restart", adopted.join(", ")))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{EnvVar, PodSpec};
    use serde_json::json;

    use super::*;

    fn adapted(name: &str, command: &str) -> Result<String, Reason> {
        let offers = json!([
            {"name": "postProvision", "exec": {"command": ["sh", "own"]}},
            {"name": "udf-shardingPostProvision", "exec": {"command": ["sh"], "args": ["shards"]}},
            {"name": "udf-reconfigure-cmpd-conf", "exec": {"command": ["set"]}},
            {"name": "switchover", "http": {"port": "80"}},
        ]);
        let variable = EnvVar { name: ACTIONS_VARIABLE.into(), value: Some(offers.to_string()), value_from: None };
        let agent = Container { name: CONTAINER.into(), env: Some(vec![variable]), ..Default::default() };
        let pod = Pod { spec: Some(PodSpec { containers: vec![agent], ..Default::default() }), ..Default::default() };
        let action = json!({"handler": {"exec": Vec::from_iter(command.split(' '))}});
        let call = serde_json::from_value(json!({"id": "1", "name": name, "action": action})).unwrap();
        let call = adapt(&pod, call).map_err(|wait| wait.reason)?;
        let Handler::Exec(arguments) = call.action.handler else { panic!() };
        Ok([vec![call.name], arguments].concat().join(" "))
    }

    #[test]
    fn a_call_finds_its_action_by_command_and_else_by_name() {
        assert_eq!(adapted("postProvision", "sh own").unwrap(), "postProvision");
        assert_eq!(adapted("postProvision", "sh shards").unwrap(), "udf-shardingPostProvision");
        assert_eq!(adapted("reconfigure", "set speed 2").unwrap(), "udf-reconfigure-cmpd-conf speed 2");
        assert_eq!(adapted("switchover", "newer").unwrap(), "switchover");
        assert_eq!(adapted("chore", "sh other"), Err(Reason::Unsupported));
    }
}
