//! The replicas of an engine whose failovers the operator decides. Each takes its desired role at once.

use std::collections::BTreeMap;

use ashlar_planner::Key;
use ashlar_protocol::failover::{DesiredRole, Link, Position, PrimaryStatus, ReplicaStatus, Role, State};
use serde_json::Value;

use crate::items;

#[derive(Default)]
pub struct Replicas {
    /// For each primary that was asked to switch over: the epoch of the request, and the candidate.
    switchovers: BTreeMap<Key, (i64, String)>,
}

impl Replicas {
    pub fn request_switchover(&mut self, pod: &Key, set: &Value, candidate: &str) {
        let epoch = set["status"]["failover"]["epoch"].as_i64().unwrap_or_default();
        self.switchovers.insert(pod.clone(), (epoch, candidate.into()));
    }

    /// Returns the pod's status and the output of its role probe. A pod reports the data ID that is on record for it, so
    /// that a pod copied from a real cluster keeps its place.
    pub fn status(&self, pod: &Key, set: &Value, desired: Option<&DesiredRole>) -> (ReplicaStatus, String) {
        let failover = &set["status"]["failover"];
        let record =
            items(&failover["standbys"]).chain([&failover["primary"]]).find(|record| record["pod"] == pod.name);
        let data_id = record.and_then(|record| record["copy"].as_str()).unwrap_or(&pod.name).into();
        let status = ReplicaStatus { data_id, has_data: failover["primary"].is_object(), ..Default::default() };
        let Some(DesiredRole { term, role, challenge, .. }) = desired else { return (status, String::new()) };
        let has_data = status.has_data || *role != Role::Detached { bootstrap: false };
        let switchover = self.switchovers.get(pod).filter(|(epoch, _)| *epoch == term.epoch);
        let switchover_to = switchover.map(|(_, candidate)| candidate.clone());
        let (state, output) = match role {
            Role::Detached { .. } => {
                (State::Detached(has_data.then_some(Position::Log { timeline: 1, offset: 0 })), String::new())
            }
            Role::SwitchOver { .. } => (State::Demoted, String::new()),
            Role::Primary { .. } => (
                State::Primary(PrimaryStatus { is_confirmed: true, switchover_to, ..Default::default() }),
                format!("primary {}", term.epoch),
            ),
            Role::Replica { .. } => (State::Replicating { link: Link::InSync, lag_seconds: 0 }, "secondary".into()),
        };
        (ReplicaStatus { term: *term, answered_challenge: challenge.clone(), has_data, state, ..status }, output)
    }
}
