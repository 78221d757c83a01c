//! Pod templates as the user's inputs determine them, before anything of ours is injected.

use std::collections::BTreeMap;

use ashlar_api::{InstanceSet, SetClaimTemplate, SetInstanceTemplate};
use ashlar_kinds::Labels;
use ashlar_shared::{pods, scheduling::schedule};
use k8s_openapi::api::core::v1::{PodSpec, ResourceRequirements};

/// The container that runs actions for an engine that does not embed the agent.
pub const SIDECAR: &str = "ashlar-agent";

#[derive(Clone)]
pub struct Template {
    pub labels: Labels,
    pub annotations: Labels,
    pub spec: PodSpec,
    pub claims: Vec<SetClaimTemplate>,
}

/// The set's templates by name. The default template's name is empty.
pub fn all(set: &InstanceSet) -> BTreeMap<&str, Template> {
    let metadata = set.spec.template.metadata.clone().unwrap_or_default();
    let mut labels = metadata.labels;
    labels.extend(super::own_labels(set));
    let default = Template {
        labels,
        annotations: metadata.annotations,
        spec: set.spec.template.spec.clone().unwrap_or_default(),
        claims: set.spec.volume_claim_templates.clone(),
    };
    let named =
        set.spec.instances.iter().map(|instance| (instance.variation.name.as_str(), vary(default.clone(), instance)));
    named.chain([("", default.clone())]).collect()
}

pub fn claim_name(claim: &SetClaimTemplate) -> &str {
    claim.metadata.as_ref().map_or("", |metadata| &metadata.name)
}

fn vary(mut template: Template, instance: &SetInstanceTemplate) -> Template {
    let variation = &instance.variation;
    template.labels.extend(variation.labels.clone());
    template.annotations.extend(variation.annotations.clone());
    if let Some(first) = template.spec.containers.first_mut() {
        pods::merge_env(first, variation.env.clone());
        if let Some(ResourceRequirements { limits, requests, .. }) = variation.resources.clone() {
            let resources = first.resources.get_or_insert_default();
            if let Some(limits) = limits {
                resources.limits.get_or_insert_default().extend(limits);
            }
            if let Some(requests) = requests {
                resources.requests.get_or_insert_default().extend(requests);
            }
        }
    }
    for container in pods::containers_mut(&mut template.spec) {
        container.image = instance.images.get(&container.name).cloned().or(container.image.take());
    }
    if let Some(policy) = &variation.scheduling_policy {
        let spec = &mut template.spec;
        spec.affinity = None;
        spec.node_name = None;
        spec.node_selector = None;
        spec.scheduler_name = None;
        spec.tolerations = None;
        spec.topology_spread_constraints = None;
        schedule(spec, policy);
    }
    let own = &instance.volume_claim_templates;
    template.claims.retain(|claim| own.iter().all(|other| claim_name(other) != claim_name(claim)));
    template.claims.extend(own.iter().cloned());
    template
}
