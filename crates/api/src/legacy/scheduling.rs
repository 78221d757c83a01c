//! From the old `affinity` and `tolerations` to a scheduling policy.

use k8s_openapi::{
    api::core::v1::{
        Affinity, NodeAffinity, NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, PodAffinityTerm,
        PodAntiAffinity, Toleration, TopologySpreadConstraint, WeightedPodAffinityTerm,
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};

use super::{AntiAffinity, LegacyAffinity};
use crate::{SchedulingPolicy, keys::label};

/// A database's pods prefer to spread over these without being asked.
const DEFAULT_KEYS: [&str; 2] = ["kubernetes.io/hostname", "topology.kubernetes.io/zone"];

/// The pods that are kept apart: those of a component, or of each shard of a sharding.
pub struct Peers<'a> {
    pub cluster: &'a str,
    pub name: &'a str,
    pub is_sharding: bool,
}

/// None if the old fields ask for nothing beyond the defaults.
pub fn policy(
    peers: &Peers,
    affinity: Option<&LegacyAffinity>,
    tolerations: &[Toleration],
) -> Option<SchedulingPolicy> {
    let old = affinity.cloned().unwrap_or_default();
    let is_required = old.pod_anti_affinity == Some(AntiAffinity::Required);
    let keys = old.topology_keys.iter().filter(|key| is_required || !DEFAULT_KEYS.contains(&key.as_str()));
    let terms = Vec::from_iter(keys.map(|key| peers.term(key)));
    let spread = |term: &PodAffinityTerm| TopologySpreadConstraint {
        label_selector: term.label_selector.clone(),
        match_label_keys: term.match_label_keys.clone(),
        max_skew: 1,
        topology_key: term.topology_key.clone(),
        when_unsatisfiable: if is_required { "DoNotSchedule" } else { "ScheduleAnyway" }.into(),
        ..Default::default()
    };
    let topology_spread_constraints = terms.iter().map(spread).collect();
    let affinity = Affinity {
        node_affinity: node_affinity(&old),
        pod_anti_affinity: (!terms.is_empty()).then(|| anti_affinity(terms, is_required)),
        ..Default::default()
    };
    let policy = SchedulingPolicy {
        affinity: Some(affinity).filter(|affinity| *affinity != Affinity::default()),
        tolerations: tolerations.into(),
        topology_spread_constraints,
        ..Default::default()
    };
    Some(policy).filter(|policy| *policy != SchedulingPolicy::default())
}

impl Peers<'_> {
    fn term(&self, topology_key: &str) -> PodAffinityTerm {
        let group = if self.is_sharding { label::SHARDING } else { label::COMPONENT };
        let labels =
            [(label::INSTANCE, self.cluster), (group, self.name)].map(|(key, value)| (key.into(), value.into()));
        PodAffinityTerm {
            label_selector: Some(LabelSelector { match_labels: Some(labels.into()), match_expressions: None }),
            // The shards' names are not known yet, so each pod supplies its own.
            match_label_keys: self.is_sharding.then(|| vec![label::COMPONENT.into()]),
            topology_key: topology_key.into(),
            ..Default::default()
        }
    }
}

fn anti_affinity(terms: Vec<PodAffinityTerm>, is_required: bool) -> PodAntiAffinity {
    if is_required {
        return PodAntiAffinity {
            required_during_scheduling_ignored_during_execution: Some(terms),
            ..Default::default()
        };
    }
    let weighted =
        terms.into_iter().map(|pod_affinity_term| WeightedPodAffinityTerm { pod_affinity_term, weight: 100 });
    PodAntiAffinity {
        preferred_during_scheduling_ignored_during_execution: Some(weighted.collect()),
        ..Default::default()
    }
}

fn node_affinity(old: &LegacyAffinity) -> Option<NodeAffinity> {
    let requirement = |(key, values): (&String, &String)| NodeSelectorRequirement {
        key: key.clone(),
        operator: "In".into(),
        values: Some(values.split(',').map(|value| value.trim().into()).collect()),
    };
    let match_expressions = Some(old.node_labels.iter().map(requirement).collect());
    let node_selector_terms = vec![NodeSelectorTerm { match_expressions, match_fields: None }];
    (!old.node_labels.is_empty()).then(|| NodeAffinity {
        required_during_scheduling_ignored_during_execution: Some(NodeSelector { node_selector_terms }),
        ..Default::default()
    })
}
