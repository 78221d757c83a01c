//! The engines behind the agents: each set of pods has a leader, and elects another when that one goes.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::keys::label;
use ashlar_planner::{Key, Kind};
use ashlar_protocol::{Call, Outcome, ProbeResult, REVISION, Report, failover::DesiredRole, pod::env};
use serde_json::Value;

use crate::{Server, is_ready, items, members::Members, text};

#[derive(Default)]
pub struct Engines {
    /// The leading pod of each InstanceSet.
    leaders: BTreeMap<Key, Key>,
    members: Members,
    /// A pod that says that it leads, and does not.
    pub pretender: Option<Key>,
    /// A parameter's value that no engine takes.
    pub refused_value: Option<String>,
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
    /// What the pod's agent says. The role that is updated last leads, and the next follows.
    pub(crate) fn report(&mut self, server: &Server, key: &Key, pod: &Value, orders: Option<&DesiredRole>) -> Report {
        let set = set_of(key, pod);
        let revision = if self.old_agents.contains(text(&pod["metadata"]["uid"])) { 0 } else { REVISION };
        let result = |stdout: &str| ProbeResult { succeeded: true, stdout: stdout.into(), stderr: String::new() };
        if let Some(object) = server.get(&set).filter(|set| set["spec"]["agent"]["failover"].is_string()) {
            let (standing, role) = self.members.standing(key, object, orders);
            let role = orders.map(|_| result(&role));
            return Report {
                role,
                replica_status: Some(Box::new(standing)),
                reconfigures: true,
                revision,
                ..Default::default()
            };
        }
        let mut roles: Vec<&Value> =
            server.get(&set).into_iter().flat_map(|set| items(&set["spec"]["roles"])).collect();
        roles.sort_by_key(|role| -role["updatePriority"].as_i64().unwrap_or(0));
        let role = roles.first().filter(|_| is_ready(pod)).map(|leading| {
            if !self.leaders.get(&set).and_then(|leader| server.get(leader)).is_some_and(is_ready) {
                let pods = ready_pods(server, &set);
                let labelled = pods.iter().find(|(_, pod)| pod["metadata"]["labels"][label::ROLE] == leading["name"]);
                self.leaders.insert(set.clone(), labelled.or(pods.first()).map_or(key, |(key, _)| key).clone());
            }
            let own = if [self.leaders.get(&set), self.pretender.as_ref()].contains(&Some(key)) {
                leading
            } else {
                roles.get(1).unwrap_or(leading)
            };
            result(text(&own["name"]))
        });
        Report {
            role: role.or(Some(result(""))),
            available: Some(result("")),
            reconfigures: true,
            revision,
            ..Default::default()
        }
    }

    pub(crate) fn refusal(&self, call: &Call) -> Option<Outcome> {
        let value = call.parameters.get(env::PARAMETER_VALUE).filter(|it| self.refused_value.as_ref() == Some(it))?;
        Some(Outcome::Failed(format!("the engine refuses {value}")))
    }

    pub(crate) fn run(&mut self, server: &Server, key: &Key, call: &Call) {
        let (Some(pod), Some(leaving)) = (server.get(key), call.parameters.get("KB_SWITCHOVER_CURRENT_NAME")) else {
            return;
        };
        let set = set_of(key, pod);
        let candidate = call.parameters.get("KB_SWITCHOVER_CANDIDATE_NAME");
        if let Some(object) = server.get(&set).filter(|set| set["status"]["failover"]["primary"]["pod"] == *leaving) {
            self.members.wish(key, object, candidate.map_or("", String::as_str));
        }
        let others = ready_pods(server, &set).into_iter().map(|(key, _)| key).filter(|key| key.name != *leaving);
        let successor = others.min_by_key(|key| Some(&key.name) != candidate);
        if let Some((leader, successor)) =
            self.leaders.get_mut(&set).filter(|leader| leader.name == *leaving).zip(successor)
        {
            leader.clone_from(successor);
        }
    }

    /// Makes a pod the leader of its set, as an election would.
    pub fn elect(&mut self, key: &Key, pod: &Value) {
        self.leaders.insert(set_of(key, pod), key.clone());
    }

    pub fn leads(&self, key: &Key, pod: &Value) -> bool {
        self.leaders.get(&set_of(key, pod)) == Some(key)
    }
}
