//! The engines behind the agents: each InstanceSet has a leader, and elects another when the leader is no longer ready.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::keys::label;
use ashlar_planner::{Key, Kind};
use ashlar_protocol::{Call, Outcome, ProbeResult, REVISION, Report, failover::DesiredRole, pod::env};
use serde_json::Value;

use crate::{Server, is_ready, items, replicas::Replicas, text};

/// The engines of all pods. Tests set the public fields to inject faults.
#[derive(Default)]
pub struct Engines {
    /// The leader of each InstanceSet.
    leaders: BTreeMap<Key, Key>,
    replicas: Replicas,
    /// A pod that wrongly reports that it is the leader.
    pub false_leader: Option<Key>,
    /// A parameter's value that every engine refuses.
    pub refused_value: Option<String>,
    /// The actions that fail, by name, each with its error output.
    pub failing_actions: BTreeMap<String, String>,
    /// The UIDs of the pods that have the first release's agent.
    pub old_agents: BTreeSet<String>,
}

fn set_of(key: &Key, pod: &Value) -> Key {
    Key::new(Kind::InstanceSet, &key.namespace, text(&pod["metadata"]["labels"][label::SET]))
}

fn ready_pods<'a>(server: &'a Server, set: &Key) -> Vec<(&'a Key, &'a Value)> {
    let prefix = Key { kind: Kind::Pod, ..set.clone() };
    server
        .list_from(&prefix)
        .filter(|(_, pod)| is_ready(pod) && pod["metadata"]["labels"][label::SET] == set.name)
        .collect()
}

impl Engines {
    /// What the pod's agent reports. The leader has the role that is updated last, and the others have the role before it.
    pub(crate) fn report(
        &mut self,
        server: &Server,
        key: &Key,
        pod: &Value,
        desired_role: Option<&DesiredRole>,
    ) -> Report {
        let set = set_of(key, pod);
        let revision = if self.old_agents.contains(text(&pod["metadata"]["uid"])) { 0 } else { REVISION };
        let result = |stdout: &str| ProbeResult { succeeded: true, stdout: stdout.into(), stderr: String::new() };
        if let Some(object) = server.get(&set).filter(|set| set["spec"]["agent"]["failover"].is_string()) {
            let (status, role) = self.replicas.status(key, object, desired_role);
            let role = desired_role.map(|_| result(&role));
            return Report { role, replica_status: Some(Box::new(status)), revision, ..Default::default() };
        }
        let mut roles: Vec<&Value> =
            server.get(&set).into_iter().flat_map(|set| items(&set["spec"]["roles"])).collect();
        roles.sort_by_key(|role| -role["updatePriority"].as_i64().unwrap_or(0));
        let role = roles.first().filter(|_| is_ready(pod)).map(|leader_role| {
            if !self.leaders.get(&set).and_then(|leader| server.get(leader)).is_some_and(is_ready) {
                let pods = ready_pods(server, &set);
                let labelled =
                    pods.iter().find(|(_, pod)| pod["metadata"]["labels"][label::ROLE] == leader_role["name"]);
                self.leaders.insert(set.clone(), labelled.or(pods.first()).map_or(key, |(key, _)| key).clone());
            }
            let own = if [self.leaders.get(&set), self.false_leader.as_ref()].contains(&Some(key)) {
                leader_role
            } else {
                roles.get(1).unwrap_or(leader_role)
            };
            result(text(&own["name"]))
        });
        Report { role: role.or(Some(result(""))), available: Some(result("")), revision, ..Default::default() }
    }

    /// The outcome of a call that is among [`Self::failing_actions`], or sets [`Self::refused_value`].
    pub(crate) fn refusal(&self, call: &Call) -> Option<Outcome> {
        if let Some(output) = self.failing_actions.get(&call.name) {
            return Some(Outcome::Failed(output.clone()));
        }
        let value =
            call.parameters.get(env::PARAMETER_VALUE).filter(|value| self.refused_value.as_ref() == Some(value))?;
        Some(Outcome::Failed(format!("the engine refuses {value}")))
    }

    /// Runs an action. Only a switchover has an effect.
    pub(crate) fn run(&mut self, server: &Server, key: &Key, call: &Call) {
        let (Some(pod), Some(leaving)) = (server.get(key), call.parameters.get("KB_SWITCHOVER_CURRENT_NAME")) else {
            return;
        };
        let set = set_of(key, pod);
        let candidate = call.parameters.get("KB_SWITCHOVER_CANDIDATE_NAME");
        if let Some(object) = server.get(&set).filter(|set| set["status"]["failover"]["primary"]["pod"] == *leaving) {
            self.replicas.request_switchover(key, object, candidate.map_or("", String::as_str));
        }
        let others = ready_pods(server, &set).into_iter().map(|(key, _)| key).filter(|key| key.name != *leaving);
        let successor = others.min_by_key(|key| Some(&key.name) != candidate);
        if let Some(successor) = successor
            && let Some(leader) = self.leaders.get_mut(&set).filter(|leader| leader.name == *leaving)
        {
            leader.clone_from(successor);
        }
    }

    /// Makes a pod the leader of its set, as an election would.
    pub fn elect(&mut self, key: &Key, pod: &Value) {
        self.leaders.insert(set_of(key, pod), key.clone());
    }

    /// Whether the pod really is the leader of its InstanceSet.
    pub fn leads(&self, key: &Key, pod: &Value) -> bool {
        self.leaders.get(&set_of(key, pod)) == Some(key)
    }
}
