//! A Component's InstanceSet.

use std::collections::BTreeMap;

use ashlar_api::{
    AgentSpec, ClaimTemplate, Component, Durability, InstanceSet, InstanceSetSpec, InstanceTemplate, PodTemplate,
    PodUpdatePolicy, SetActions, SetClaimTemplate, SetInstanceTemplate, TemplateMetadata, TerminationPolicy, Wait,
    keys::{annotation, finalizer, label},
};
use ashlar_kinds::{AnyObject, Labels};
use ashlar_runtime::Context;
use ashlar_shared::{pods, versions};
use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::LabelSelector};
use serde_json::json;

use super::{
    ResolvedComponent, access, actions, base_labels,
    files::Files,
    host_ports::Ports,
    images::{self, version_labels},
    parameters, pod, rbac, tls, upgrades,
    vars::Vars,
};

fn selector(component: &Component) -> Labels {
    let shard =
        [label::SHARDING, label::SHARD_TEMPLATE].map(|name| (name.to_owned(), component.label(name).to_owned()));
    base_labels(component).into_iter().chain(shard.into_iter().filter(|(_, value)| !value.is_empty())).collect()
}

pub fn build(
    ctx: &Context,
    resolved: &ResolvedComponent,
    vars: &Vars,
    files: &Files,
    ports: &Ports,
) -> Result<InstanceSetSpec, Wait> {
    let settings = resolved.settings;
    let defined = resolved.defined;
    let mut selector = selector(resolved.object);
    selector.insert(label::RELEASE_PHASE.into(), "stable".into());
    let mut pod_labels = resolved.all_labels();
    pod_labels.extend(selector.clone());
    pod_labels.extend(version_labels(resolved.definition, version(resolved)));
    let mut annotations = resolved.all_annotations().into_iter().chain(files.annotations.clone()).collect();
    let mut pod = pod::build(resolved, vars, files, ports, &images::current(ctx, resolved)?);
    images::adapt_pod(resolved, &mut annotations, &mut pod);
    let metadata = TemplateMetadata { labels: pod_labels, annotations, ..Default::default() };

    let actions = defined.lifecycle_actions.clone().unwrap_or_default();
    let agent = AgentSpec {
        access: access::effective(resolved),
        available_probe: actions.available_probe,
        data_dump: actions.data_dump,
        data_load: actions.data_load,
        failover: durability(resolved)?,
        member_join: actions.member_join,
        member_leave: actions.member_leave,
        pooler_of: access::pooler_of(ctx, resolved)?,
        reloads_credentials: resolved.definition.flag(annotation::RELOADS_CREDENTIALS),
        role_probe: actions.role_probe,
    };
    // `ReCreate` in the definition overrides the user's policy, because the engine needs it.
    let policy =
        |defined, own: Option<_>| if defined == Some(PodUpdatePolicy::ReCreate) { defined } else { own.or(defined) };
    Ok(InstanceSetSpec {
        agent: pod::agent_container_name(resolved).map(|_| agent),
        configs: files.configs.clone(),
        credential_vars: vars.credential_names.clone(),
        disable_default_headless_service: defined.disable_default_headless_service,
        flat_instance_ordinal: settings.flat_instance_ordinal,
        instance_update_strategy: settings.instance_update_strategy.clone(),
        instances: settings
            .instances
            .iter()
            .map(|template| instance_template(ctx, resolved, template))
            .collect::<Result<_, _>>()?,
        lifecycle_actions: actions
            .switchover
            .map(|action| SetActions { switchover: Some(action), ..Default::default() }),
        member_update_strategy: defined.update_strategy,
        min_ready_seconds: defined.min_ready_seconds,
        offline_instances: settings.offline_instances.clone(),
        ordinals: settings.ordinals.clone(),
        parallel_pod_management_concurrency: settings.parallel_pod_management_concurrency.clone(),
        pod_management_policy: defined.pod_management_policy,
        pod_update_policy: policy(defined.pod_update_policy, settings.pod_update_policy),
        pod_upgrade_policy: policy(defined.pod_upgrade_policy, settings.pod_upgrade_policy),
        replicas: settings.replicas,
        resizable: resizable(resolved, &pod),
        roles: defined.roles.clone(),
        selector: LabelSelector { match_labels: Some(selector), match_expressions: None },
        template: PodTemplate { metadata: Some(metadata), spec: Some(pod) },
        volume_claim_templates: settings.volume_claim_templates.iter().map(claim_template).collect(),
        ..Default::default()
    })
}

/// The durability of commits under Ashlar's failover. None for an engine that elects its own leader.
fn durability(resolved: &ResolvedComponent) -> Result<Option<Durability>, Wait> {
    if !resolved.definition.flag(annotation::FAILOVER) {
        return Ok(None);
    }
    let own = resolved.settings.annotations.get(annotation::DURABILITY).map(String::as_str);
    let chosen = own.or(resolved.cluster.and_then(|cluster| cluster.annotation(annotation::DURABILITY)));
    let invalid = |text: &str| {
        let wait = resolved.invalid(format!("the annotation {} cannot be {text:?}", annotation::DURABILITY));
        wait.with_remedy("Use Preferred, Required or Asynchronous.").at("annotations")
    };
    chosen.map_or(Ok(Durability::default()), |text| text.trim().parse().map_err(|_| invalid(text))).map(Some)
}

/// The resources that may be resized in place. One that the pod reads at startup is left out, because the engine would
/// not notice a new value. Some engines read them from the kernel, so resizing also needs an explicit update policy.
fn resizable(resolved: &ResolvedComponent, pod: &PodSpec) -> Vec<String> {
    let policies = [resolved.defined.pod_update_policy, resolved.settings.pod_update_policy];
    if policies == [None, None] || policies.contains(&Some(PodUpdatePolicy::ReCreate)) {
        return Vec::new();
    }
    let per_template = resolved.settings.instances.iter().flat_map(|template| &template.variation.env);
    let env = pods::containers(pod).flat_map(|container| container.env.iter().flatten()).chain(per_template);
    let files = pod
        .volumes
        .iter()
        .flatten()
        .flat_map(|volume| &volume.downward_api)
        .flat_map(|source| source.items.iter().flatten());
    let fields = env.filter_map(|variable| variable.value_from.as_ref()?.resource_field_ref.as_ref());
    let mut read: Vec<&str> =
        fields.chain(files.flat_map(|file| &file.resource_field_ref)).map(|field| &*field.resource).collect();
    let amounts = ["limits.cpu", "limits.memory", "requests.cpu", "requests.memory"];
    for var in resolved.vars().filter_map(|var| var.value_from.as_ref()?.resource_var_ref.as_ref()) {
        let needs = [var.cpu_limit, var.memory_limit, var.cpu, var.memory];
        read.extend(amounts.into_iter().zip(needs).filter_map(|(amount, need)| need.map(|_| amount)));
    }
    amounts.into_iter().filter(|amount| !read.contains(amount)).map(Into::into).collect()
}

/// The service version: the user's, or else the definition's.
pub fn version<'a>(resolved: &ResolvedComponent<'a>) -> &'a str {
    let requested = &resolved.settings.service_version;
    if requested.is_empty() { &resolved.defined.service_version } else { requested }
}

fn instance_template(
    ctx: &Context,
    resolved: &ResolvedComponent,
    template: &InstanceTemplate,
) -> Result<SetInstanceTemplate, Wait> {
    let mut variation = template.variation.clone();
    if template.canary {
        variation.labels.insert(label::RELEASE_PHASE.into(), "canary".into());
    }
    let mut images = BTreeMap::new();
    if !template.comp_def.is_empty() || !template.service_version.is_empty() {
        let own = versions::Choice { definition: resolved.definition.name().into(), version: version(resolved).into() };
        let pattern = if template.comp_def.is_empty() { &own.definition } else { &template.comp_def };
        let choice = versions::choose(ctx, pattern, &template.service_version, Some(&own))?;
        let definition = ctx.require("", &choice.definition)?;
        images = images::of_version(ctx, resolved, definition, &choice.version)?;
        // The agent's sidecar runs one of these images too.
        let sidecar = pod::sidecar(resolved, &resolved.defined.runtime, &images);
        if let Some(sidecar) = sidecar
            && let Some(image) = sidecar.image
        {
            images.insert(sidecar.name, image);
        }
        variation.labels.extend(version_labels(definition, &choice.version));
    }
    let volume_claim_templates = template.volume_claim_templates.iter().map(claim_template).collect();
    Ok(SetInstanceTemplate { variation, images, volume_claim_templates })
}

fn claim_template(template: &ClaimTemplate) -> SetClaimTemplate {
    let mut annotations = template.annotations.clone();
    if !template.persistent_volume_claim_name.is_empty() {
        annotations.insert(annotation::CLAIM_PREFIX.into(), template.persistent_volume_claim_name.clone());
    }
    let mut spec = template.spec.clone().unwrap_or_default();
    // To Kubernetes an empty name means no class at all; in these manifests it means the default one.
    spec.storage_class_name.take_if(|name| name.is_empty());
    spec.access_modes.get_or_insert(vec!["ReadWriteOnce".into()]);
    let metadata = TemplateMetadata {
        name: template.name.clone(),
        labels: template.labels.clone(),
        annotations,
        ..Default::default()
    };
    SetClaimTemplate { metadata: Some(metadata), spec: Some(spec), ..Default::default() }
}

/// Writes the InstanceSet. Returns whether it has everything that the Component asks for.
pub fn apply(ctx: &mut Context, component: &Component, built: Option<(&ResolvedComponent, InstanceSetSpec)>) -> bool {
    let Some((resolved, spec)) = built else {
        let set = ctx.get::<InstanceSet>(component.namespace(), component.name());
        if let Some(set) = set.filter(|set| set.is_owned_by(component)) {
            sync_stop_and_retention(ctx, component, set);
        }
        return false;
    };
    let mut set = InstanceSet::new("", spec);
    set.spec.stop = Some(resolved.settings.is_stopped());
    set.spec.persistent_volume_claim_retention_policy = Some(resolved.settings.retention());
    set.metadata = resolved.child(resolved.name());
    set.metadata.labels = Some(resolved.all_labels().into_iter().chain(selector(component)).collect());
    set.metadata.finalizers = Some(vec![finalizer::INSTANCE_SET.into()]);
    if resolved.settings.disable_exporter != Some(true) {
        set.spec.metrics_port =
            resolved.definition.annotation(annotation::METRICS_PORT).and_then(|port| port.parse().ok());
    }
    set.spec.protect_claims = is_protected(component);
    set.spec.uses_service_account_token = rbac::uses_token(resolved);
    set.spec.last_good_version = upgrades::last_good_version(ctx, resolved).unwrap_or_default().into();
    set.spec.last_good_parameters = parameters::last_good_copy(ctx, resolved);
    let annotations = [
        (annotation::CLUSTER_UID, component.annotation(annotation::CLUSTER_UID)),
        (annotation::POST_PROVISION_DONE, actions::provisioned(component, resolved.set)),
        (annotation::RESTORE_REQUEST, component.annotation(annotation::RESTORE_REQUEST)),
        (annotation::SHARD_STATE, component.annotation(annotation::SHARD_STATE)),
        (label::APP_COMPONENT, Some(resolved.definition.name())),
        (label::SERVICE_VERSION, Some(version(resolved))),
    ];
    let annotations = annotations.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
    set.metadata.annotations.get_or_insert_default().extend(annotations);
    let applied = ctx.ensure(set);
    if let Some(set) = ctx.attempt(applied) {
        return sync_stop_and_retention(ctx, component, set);
    }
    // With nothing being written, the API server has refused the apply. That must not keep the volumes unprotected.
    if let Some(set) = resolved.set.filter(|set| ctx.is_settled() && set.is_owned_by(component)) {
        sync_stop_and_retention(ctx, component, set);
    }
    false
}

fn is_protected(component: &Component) -> bool {
    matches!(component.spec.termination_policy, Some(TerminationPolicy::DoNotTerminate | TerminationPolicy::Halt))
}

/// Copies `stop` and the volumes' retention and protection to the InstanceSet, even if the rest of the spec is invalid.
/// Returns whether the InstanceSet has them.
pub fn sync_stop_and_retention(ctx: &mut Context, component: &Component, set: &InstanceSet) -> bool {
    // A stopped set stays stopped until it has the TLS change. Otherwise its pods would need another stop to get it.
    let awaits_tls_change = set.spec.stop == Some(true) && tls::is_mounted(set) != tls::is_wanted(component);
    let stop = component.spec.settings.is_stopped() || awaits_tls_change;
    let retention = component.spec.settings.retention();
    let is_current = set.spec.stop == Some(stop)
        && set.spec.persistent_volume_claim_retention_policy.as_ref() == Some(&retention)
        && set.spec.protect_claims == is_protected(component);
    if !is_current {
        let protects = is_protected(component).then_some(true);
        let spec = json!({"stop": stop, "persistentVolumeClaimRetentionPolicy": retention, "protectClaims": protects});
        // A CRD that Helm has not upgraded drops the field from a merge patch in silence, and keeps the annotation.
        let annotations = json!({annotation::PROTECTED: protects.map(|_| "true")});
        ctx.patch(set, json!({"metadata": {"annotations": annotations}, "spec": spec}), None);
    }
    is_current
}
