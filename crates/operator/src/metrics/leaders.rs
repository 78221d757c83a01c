//! Counts how often the leading role has moved to another pod.

use std::collections::HashMap;

use ashlar_api::{InstanceSet, keys::label};
use ashlar_planner::{AnyObject, Key, Plan, is_leading};
use jiff::{SignedDuration, Timestamp};
use prometheus_client::metrics::{counter::Counter, family::Family};

use super::facts::Labels;

/// A role that moves this soon after the operator asked for a switchover counts as one.
const SWITCHOVER_WINDOW: SignedDuration = SignedDuration::from_secs(30);

#[derive(Clone, Default)]
pub struct Moves {
    pub failovers: Family<Labels, Counter>,
    pub switchovers: Family<Labels, Counter>,
}

#[derive(Default)]
pub struct Leaders {
    pub moves: Moves,
    /// The last leading pod and the metric labels of each InstanceSet.
    last: HashMap<Key, (String, Labels)>,
    /// When a switchover was last requested, by namespace and pod.
    asked: HashMap<(String, String), Timestamp>,
}

impl Leaders {
    pub fn new(moves: Moves) -> Self {
        Self { moves, ..Self::default() }
    }

    pub fn note_switchovers(&mut self, reconciled: &Key, plan: &Plan, now: Timestamp) {
        for pod in plan.calls.iter().filter_map(|(_, call)| call.parameters.get("KB_SWITCHOVER_CURRENT_NAME")) {
            self.asked.retain(|_, time| now.duration_since(*time) < SWITCHOVER_WINDOW);
            self.asked.insert((reconciled.namespace.clone(), pod.clone()), now);
        }
    }

    pub fn update(&mut self, key: &Key, set: Option<&InstanceSet>, now: Timestamp) {
        let Moves { failovers, switchovers } = &self.moves;
        let Some(set) = set else {
            if let Some((_, labels)) = self.last.remove(key) {
                failovers.remove(&labels);
                switchovers.remove(&labels);
            }
            return;
        };
        let mut leaders = set
            .status
            .iter()
            .flat_map(|status| &status.instance_status)
            .filter(|instance| is_leading(set, &instance.role));
        let (Some(leader), None) = (leaders.next(), leaders.next()) else { return };
        let (last, labels) = self.last.entry(key.clone()).or_insert_with(|| {
            let labels = [("cluster", label::INSTANCE), ("component", label::COMPONENT)];
            let labels = labels.map(|(name, source)| (name, set.label(source).to_owned()));
            let labels = Labels::from_iter([("namespace", key.namespace.clone())].into_iter().chain(labels));
            // A counter that began at 1 would hide the first move from `increase`.
            for family in [failovers, switchovers] {
                drop(family.get_or_create(&labels));
            }
            (leader.pod_name.clone(), labels)
        });
        if *last != leader.pod_name {
            let asked = self.asked.remove(&(key.namespace.clone(), std::mem::replace(last, leader.pod_name.clone())));
            let was_asked = asked.is_some_and(|time| now.duration_since(time) < SWITCHOVER_WINDOW);
            let family = if was_asked { switchovers } else { failovers };
            family.get_or_create(labels).inc();
        }
    }
}
