//! KubeBlocks' agent, which an adopted pod has until it is recreated. It runs only the actions that it was started
//! with.

use ashlar_api::{Action, Reason, Wait};
use ashlar_kinds::AnyObject;
use ashlar_protocol::{Call, Handler};
use k8s_openapi::api::core::v1::Pod;
use serde::Deserialize;

use crate::pods;

const ACTIONS_VARIABLE: &str = "KB_AGENT_ACTION";

/// An action that the agent was started with.
#[derive(Deserialize)]
struct KnownAction {
    name: String,
    exec: Option<Command>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Command {
    command: Vec<String>,
    args: Vec<String>,
}

fn known_actions(pod: &Pod) -> Vec<KnownAction> {
    let mut variables = pods::kbagent_container(pod).into_iter().flat_map(|container| container.env.iter().flatten());
    let text =
        variables.rfind(|variable| variable.name == ACTIONS_VARIABLE).and_then(|variable| variable.value.as_deref());
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

impl KnownAction {
    /// What `words` has after this action's command.
    fn arguments<'a>(&self, words: &'a [String]) -> Option<&'a [String]> {
        let exec = self.exec.as_ref().filter(|exec| !exec.command.is_empty())?;
        words.strip_prefix(&exec.command[..])?.strip_prefix(&exec.args[..])
    }
}

/// Whether the pod's agent was started with exactly this action's command.
pub fn has_command(pod: &Pod, action: &Action) -> bool {
    let words = action.exec.as_ref().map(|exec| [&exec.command[..], &exec.args].concat()).unwrap_or_default();
    known_actions(pod).iter().any(|known| known.arguments(&words) == Some(&[]))
}

/// Rewrites a call for an adopted pod: it gets the name that the agent knows, and only the further arguments as its
/// command.
///
/// KubeBlocks names the actions of shards and configs differently, so the command decides. After an upgrade of the
/// definition no command matches, and the pod runs the action of the same name that it was started with.
pub fn adapt(pod: &Pod, mut call: Call) -> Result<Call, Wait> {
    if pods::kbagent_container(pod).is_none() {
        return Ok(call);
    }
    let words = if let Handler::Exec(words) = &call.action.handler { &words[..] } else { &[] };
    let known_actions = known_actions(pod);
    let fitting = known_actions.iter().filter_map(|known| Some((known, known.arguments(words)?)));
    let (known, arguments) = fitting
        .min_by_key(|(known, arguments)| (arguments.len(), known.name != call.name))
        .or_else(|| Some((known_actions.iter().find(|known| known.name == call.name)?, &[])))
        .ok_or_else(|| inability(pod, &call.name))?;
    call.name = known.name.clone();
    call.action.handler = Handler::Exec(arguments.into());
    Ok(call)
}

/// The wait for an action that the pod's agent cannot run.
pub fn inability(pod: &Pod, action: &str) -> Wait {
    let wait =
        pod.key().wait(Reason::Unsupported, format!("it still has KubeBlocks' agent, which cannot run {action}"));
    wait.with_remedy("Restart it when it suits you.")
}

/// Names the pods that still have KubeBlocks' agent, if there are any.
pub fn notice(pods: &[&Pod]) -> Option<String> {
    let adopted =
        Vec::from_iter(pods.iter().filter(|pod| pods::kbagent_container(pod).is_some()).map(|pod| pod.name()).take(16));
    (!adopted.is_empty()).then(|| format!("KubeBlocks' agent runs in {} until the next restart", adopted.join(", ")))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::{Container, EnvVar, PodSpec};
    use serde_json::json;

    use super::*;

    fn adapted(name: &str, command: &str) -> Result<String, Reason> {
        let known_actions = json!([
            {"name": "postProvision", "exec": {"command": ["sh", "own"]}},
            {"name": "udf-shardingPostProvision", "exec": {"command": ["sh"], "args": ["shards"]}},
            {"name": "udf-reconfigure-cmpd-conf", "exec": {"command": ["set"]}},
            {"name": "switchover", "http": {"port": "80"}},
        ]);
        let variable =
            EnvVar { name: ACTIONS_VARIABLE.into(), value: Some(known_actions.to_string()), value_from: None };
        let agent = Container { name: pods::KBAGENT_CONTAINER.into(), env: Some(vec![variable]), ..Default::default() };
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
