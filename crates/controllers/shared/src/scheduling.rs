//! Applies a scheduling policy to a pod.

use ashlar_api::SchedulingPolicy;
use k8s_openapi::api::core::v1::PodSpec;

/// What the policy sets replaces what the definition has; the rest stays.
pub fn schedule(spec: &mut PodSpec, policy: &SchedulingPolicy) {
    if let Some(given) = policy.affinity.clone() {
        let affinity = spec.affinity.get_or_insert_default();
        affinity.node_affinity = given.node_affinity.or(affinity.node_affinity.take());
        affinity.pod_affinity = given.pod_affinity.or(affinity.pod_affinity.take());
        affinity.pod_anti_affinity = given.pod_anti_affinity.or(affinity.pod_anti_affinity.take());
    }
    spec.node_name = given(&policy.node_name).or(spec.node_name.take());
    spec.scheduler_name = given(&policy.scheduler_name).or(spec.scheduler_name.take());
    if !policy.node_selector.is_empty() {
        spec.node_selector = Some(policy.node_selector.clone());
    }
    if !policy.tolerations.is_empty() {
        spec.tolerations = Some(policy.tolerations.clone());
    }
    if !policy.topology_spread_constraints.is_empty() {
        spec.topology_spread_constraints = Some(policy.topology_spread_constraints.clone());
    }
}

/// None for an empty string, which means "not set".
pub fn given(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}
