//! Creates the pods that are missing.

use std::collections::BTreeMap;

use ashlar_api::{
    Membership, PodManagementPolicy, Reason, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Kind, Labels, labels};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{pods, registries::create_pod};
use k8s_openapi::api::core::v1::{PersistentVolumeClaimVolumeSource, Pod, PodSpec, Volume};

use super::{
    Replica, Set, agents, claims, eviction, inputs, reload, restoration,
    template::{Template, claim_name},
};
use crate::instance_set::placement::target_node;

/// A reconcile creates at most this many objects, or as many as the set has pods. So it finds out early if all are
/// refused.
const FIRST_BATCH: usize = 8;
/// While this many creations for one template are refused, its other pods are not tried.
const MAX_REFUSALS: usize = 3;

pub fn create_missing(ctx: &mut Context, set: &Set) {
    let spec = &set.object.spec;
    let is_ordered = spec.pod_management_policy != Some(PodManagementPolicy::Parallel);
    let width = set.scaled(spec.parallel_pod_management_concurrency.as_ref()).unwrap_or(usize::MAX).max(1);
    let mut starting: Vec<&Replica> = Vec::new();
    let most_writes = ctx.plan.writes.len() + FIRST_BATCH.max(set.pods.len());
    let mut refusals = BTreeMap::<&str, usize>::new();
    for replica in &set.replicas {
        let is_new = matches!(replica.recorded(), Some(Membership::Bootstrapping | Membership::Pending));
        // A replica that has joined comes back whatever the others do: they may be waiting for it. One that is to leave
        // comes back too, since it may hold the only copy of something.
        let has_joined = matches!(replica.recorded(), Some(Membership::Member | Membership::Joining));
        let is_due = if replica.wanted { is_new || has_joined } else { has_joined && set.wanted().next().is_some() };
        if let Some(template) = set.template(replica).filter(|_| is_due && replica.pod.is_none()) {
            match starting.last().filter(|_| is_new && (is_ordered || starting.len() >= width)) {
                Some(last) => {
                    let message = format!("it is created after {} is ready", last.name());
                    ctx.wait(set.key(Kind::Pod, replica.name()).wait(Reason::Predecessor, message));
                }
                None => {
                    let refused = refusals.entry(&replica.instance.template).or_default();
                    if *refused < MAX_REFUSALS && ctx.plan.writes.len() < most_writes {
                        let before = ctx.refusals;
                        create(ctx, set, replica, template);
                        *refused += ctx.refusals - before;
                    }
                }
            }
        }
        let is_up = replica.pod.is_some_and(pods::is_ready);
        if replica.wanted && !is_up && (is_ordered || is_new) && starting.len() < width {
            starting.push(replica);
        }
    }
}

fn create(ctx: &mut Context, set: &Set, replica: &Replica, template: &Template) {
    let is_provided = claims::provide(ctx, set, replica);
    let pod = build(ctx, set, replica, template);
    let Some(pod) = ctx.attempt(pod).filter(|_| is_provided) else { return };
    let filled = restoration::await_data(ctx, set, replica);
    if ctx.attempt(filled).is_some() {
        // The first pods of a set are not worth an Event each.
        let has_event = replica.recorded() != Some(Membership::Bootstrapping);
        create_pod(ctx, pod, has_event.then(|| Event::normal("Created", format!("created pod {}", replica.name()))));
    }
}

pub fn pod_labels(replica: &Replica, template: &Template) -> Labels {
    let name = replica.name();
    let template_name = replica.instance.template.as_str();
    let mut all = template.labels.clone();
    all.extend(labels([
        (label::POD, name),
        (label::INSTANCE_TEMPLATE, template_name),
        (label::SET_TEMPLATE, template_name),
    ]));
    all
}

fn build(ctx: &Context, set: &Set, replica: &Replica, template: &Template) -> Result<Pod, Wait> {
    // No watch would report that a pod without our label has gone, so only the API server's refusal tells of one.
    let other = ctx.get::<Pod>(set.object.namespace(), replica.name());
    if let Some(other) = other.filter(|pod| pod.label(label::MANAGED_BY) == label::MANAGER) {
        ctx.check_ownership(other, Some(&set.object.as_owner()))?;
    }
    let mut spec = template.spec.clone();
    spec.hostname = Some(replica.name().into());
    spec.subdomain = Some(set.subdomain());
    for claim in &template.claims {
        let claim_name_in_namespace = claims::name(set, claim, replica.name());
        let source = PersistentVolumeClaimVolumeSource { claim_name: claim_name_in_namespace, read_only: None };
        let volumes = spec.volumes.get_or_insert_default();
        volumes.retain(|volume| volume.name != claim_name(claim));
        volumes.push(Volume {
            name: claim_name(claim).into(),
            persistent_volume_claim: Some(source),
            ..Default::default()
        });
    }
    // This lets the status quote the last lines of a container that crashes.
    for container in pods::containers_mut(&mut spec) {
        container.termination_message_policy.get_or_insert("FallbackToLogsOnError".into());
    }
    eviction::spread(set, &mut spec);
    if let Some(node) = target_node(ctx, set.object, replica.name()) {
        pods::pin(&mut spec, node);
    }
    agents::inject(ctx, set, replica, &mut spec)?;
    if let Some(wait) = missing_input(ctx, set, &spec) {
        return Err(wait);
    }
    set.credentials.as_ref().map_err(Wait::clone)?;

    let mut metadata = set.object.child(replica.name(), pod_labels(replica, template));
    metadata.labels.get_or_insert_default().insert(label::REVISION.into(), replica.inputs.revision());
    metadata.annotations.insert(template.annotations.clone()).insert(annotation::INPUTS.into(), replica.inputs.text());
    let record = reload::first_record(set.object).map(|record| (annotation::RELOADS.into(), record));
    metadata.annotations.get_or_insert_default().extend(record);
    Ok(Pod { metadata, spec: Some(spec), status: None })
}

/// The first object that the pod needs and that does not exist. The kubelet would name it only in an event.
pub fn missing_input(ctx: &Context, set: &Set, spec: &PodSpec) -> Option<Wait> {
    let mut needs: Vec<(Kind, &String, Option<bool>)> = Vec::new();
    needs.extend(spec.service_account_name.iter().map(|name| (Kind::ServiceAccount, name, None)));
    for volume in spec.volumes.iter().flatten() {
        needs.extend(volume.config_map.iter().map(|source| (Kind::ConfigMap, &source.name, source.optional)));
        needs.extend(
            volume
                .secret
                .iter()
                .filter_map(|source| Some((Kind::Secret, source.secret_name.as_ref()?, source.optional))),
        );
    }
    for container in pods::containers(spec) {
        for source in container.env_from.iter().flatten() {
            needs.extend(
                source.config_map_ref.iter().map(|reference| (Kind::ConfigMap, &reference.name, reference.optional)),
            );
            needs.extend(source.secret_ref.iter().map(|reference| (Kind::Secret, &reference.name, reference.optional)));
        }
        for source in container.env.iter().flatten().filter_map(|variable| variable.value_from.as_ref()) {
            needs.extend(
                source.config_map_key_ref.iter().map(|selector| (Kind::ConfigMap, &selector.name, selector.optional)),
            );
            needs
                .extend(source.secret_key_ref.iter().map(|selector| (Kind::Secret, &selector.name, selector.optional)));
        }
    }
    let required = needs.into_iter().filter(|(.., optional)| *optional != Some(true));
    required
        .map(|(kind, name, _)| set.key(kind, name))
        .find(|key| !ctx.exists(key))
        .map(|key| inputs::absence(set.object, &key))
}
