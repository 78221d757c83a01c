//! The members of an engine whose failovers the operator decides. They carry out each order at once.

use std::collections::BTreeMap;

use ashlar_planner::Key;
use ashlar_protocol::failover::{DesiredRole, Link, Position, PrimaryStatus, ReplicaStatus, Role, State};
use serde_json::Value;

use crate::items;

#[derive(Default)]
pub struct Members {
    /// For each pod that was asked to hand over: the epoch, and to whom.
    wishes: BTreeMap<Key, (i64, String)>,
}

impl Members {
    pub fn wish(&mut self, pod: &Key, set: &Value, candidate: &str) {
        let epoch = set["status"]["failover"]["epoch"].as_i64().unwrap_or_default();
        self.wishes.insert(pod.clone(), (epoch, candidate.into()));
    }

    /// With the output of its role probe. A pod has whatever copy is on record, so that one of a real cluster does too.
    pub fn standing(&self, pod: &Key, set: &Value, orders: Option<&DesiredRole>) -> (ReplicaStatus, String) {
        let record = &set["status"]["failover"];
        let seat = items(&record["standbys"]).chain([&record["primary"]]).find(|seat| seat["pod"] == pod.name);
        let copy = seat.and_then(|seat| seat["copy"].as_str()).unwrap_or(&pod.name).into();
        let standing = ReplicaStatus { data_id: copy, has_data: record["primary"].is_object(), ..Default::default() };
        let Some(DesiredRole { term, role: part, challenge, .. }) = orders else { return (standing, String::new()) };
        let has_data = standing.has_data || *part != Role::Detached { bootstrap: false };
        let hands_to = self.wishes.get(pod).filter(|(epoch, _)| *epoch == term.epoch).map(|(_, pod)| pod.clone());
        let (state, role) = match part {
            Role::Detached { .. } => {
                (State::Detached(has_data.then_some(Position::Log { timeline: 1, offset: 0 })), String::new())
            }
            Role::SwitchOver { .. } => (State::Demoted, String::new()),
            Role::Primary { .. } => (
                State::Primary(PrimaryStatus { is_confirmed: true, switchover_to: hands_to, ..Default::default() }),
                format!("primary {}", term.epoch),
            ),
            Role::Replica { .. } => (State::Replicating { link: Link::InSync, lag_seconds: 0 }, "secondary".into()),
        };
        (ReplicaStatus { term: *term, answered_challenge: challenge.clone(), has_data, state, ..standing }, role)
    }
}
