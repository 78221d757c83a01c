//! A Component's InstanceSet.

use std::collections::BTreeMap;

use ashlar_api::{
    AgentSpec, ClaimTemplate, Component, Durability, InstanceSet, InstanceSetSpec, InstanceTemplate, PodTemplate,
    PodUpdatePolicy, Reason, SetActions, SetClaimTemplate, SetInstanceTemplate, TemplateMetadata, TerminationPolicy,
    Wait,
    keys::{annotation, finalizer, label},
};
use ashlar_kinds::{AnyObject, Labels, labels};
use ashlar_runtime::Context;
use ashlar_shared::{pods, versions};
use k8s_openapi::{api::core::v1::PodSpec, apimachinery::pkg::apis::meta::v1::LabelSelector};
use serde_json::json;

use super::{
    Subject, actions, base_labels, files::Files, host_ports::Ports, parameters, pod, rbac, tls, upgrades, vars::Vars,
};

fn selector(component: &Component) -> Labels {
    let shard =
        [label::SHARDING, label::SHARD_TEMPLATE].map(|name| (name.to_owned(), component.label(name).to_owned()));
    base_labels(component).into_iter().chain(shard.into_iter().filter(|(_, value)| !value.is_empty())).collect()
}

pub fn build(
    ctx: &Context,
    subject: &Subject,
    vars: &Vars,
    files: &Files,
    ports: &Ports,
) -> Result<InstanceSetSpec, Wait> {
    let settings = subject.settings;
    let defined = subject.defined;
    let mut selector = selector(subject.object);
    selector.insert(label::RELEASE_PHASE.into(), "stable".into());
    let mut pod_labels = subject.all_labels();
    pod_labels.extend(selector.clone());
    pod_labels.extend(version_labels(subject.definition.name(), version(subject)));
    let annotations = subject.all_annotations().into_iter().chain(files.annotations.clone()).collect();
    let metadata = TemplateMetadata { labels: pod_labels, annotations, ..Default::default() };
    let pod = pod::build(subject, vars, files, ports, &images(ctx, subject)?);

    let actions = defined.lifecycle_actions.clone().unwrap_or_default();
    let agent = AgentSpec {
        available_probe: actions.available_probe,
        data_dump: actions.data_dump,
        data_load: actions.data_load,
        failover: durability(subject)?,
        member_join: actions.member_join,
        member_leave: actions.member_leave,
        reloads_credentials: subject.definition.flag(annotation::RELOADS_CREDENTIALS),
        role_probe: actions.role_probe,
    };
    // A definition that demands recreation knows that its engine cannot do without.
    let policy =
        |defined, own: Option<_>| if defined == Some(PodUpdatePolicy::ReCreate) { defined } else { own.or(defined) };
    Ok(InstanceSetSpec {
        agent: pod::agent_container_name(subject).map(|_| agent),
        configs: files.configs.clone(),
        credential_vars: vars.credential_names.clone(),
        disable_default_headless_service: defined.disable_default_headless_service,
        flat_instance_ordinal: settings.flat_instance_ordinal,
        instance_update_strategy: settings.instance_update_strategy.clone(),
        instances: settings.instances.iter().map(|it| instance_template(ctx, subject, it)).collect::<Result<_, _>>()?,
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
        resizable: resizable(subject, &pod),
        roles: defined.roles.clone(),
        selector: LabelSelector { match_labels: Some(selector), match_expressions: None },
        template: PodTemplate { metadata: Some(metadata), spec: Some(pod) },
        volume_claim_templates: settings.volume_claim_templates.iter().map(claim_template).collect(),
        ..Default::default()
    })
}

/// None for an engine that chooses its own leader.
fn durability(subject: &Subject) -> Result<Option<Durability>, Wait> {
    if !subject.definition.flag(annotation::FAILOVER) {
        return Ok(None);
    }
    let own = subject.settings.annotations.get(annotation::DURABILITY).map(String::as_str);
    let chosen = own.or(subject.cluster.and_then(|cluster| cluster.annotation(annotation::DURABILITY)));
    let invalid = |text: &str| {
        let wait = subject.invalid(format!("the annotation {} cannot be {text:?}", annotation::DURABILITY));
        wait.with_remedy("Use Preferred, Required or Asynchronous.").at("annotations")
    };
    chosen.map_or(Ok(Durability::default()), |text| text.trim().parse().map_err(|_| invalid(text))).map(Some)
}

/// An engine that has read an amount at its start would not notice a new one. Some read it from the kernel, so only
/// a policy that is spelt out counts.
fn resizable(subject: &Subject, pod: &PodSpec) -> Vec<String> {
    let policies = [subject.defined.pod_update_policy, subject.settings.pod_update_policy];
    if policies == [None, None] || policies.contains(&Some(PodUpdatePolicy::ReCreate)) {
        return Vec::new();
    }
    let varied = subject.settings.instances.iter().flat_map(|it| &it.variation.env);
    let env = pods::containers(pod).flat_map(|it| it.env.iter().flatten()).chain(varied);
    let files = pod.volumes.iter().flatten().flat_map(|it| &it.downward_api).flat_map(|it| it.items.iter().flatten());
    let fields = env.filter_map(|it| it.value_from.as_ref()?.resource_field_ref.as_ref());
    let mut read: Vec<&str> =
        fields.chain(files.flat_map(|it| &it.resource_field_ref)).map(|it| &*it.resource).collect();
    let amounts = ["limits.cpu", "limits.memory", "requests.cpu", "requests.memory"];
    for var in subject.vars().filter_map(|var| var.value_from.as_ref()?.resource_var_ref.as_ref()) {
        let needs = [var.cpu_limit, var.memory_limit, var.cpu, var.memory];
        read.extend(amounts.into_iter().zip(needs).filter_map(|(amount, need)| need.map(|_| amount)));
    }
    amounts.into_iter().filter(|amount| !read.contains(amount)).map(Into::into).collect()
}

pub fn version<'a>(subject: &Subject<'a>) -> &'a str {
    [&subject.settings.service_version, &subject.defined.service_version]
        .into_iter()
        .find(|it| !it.is_empty())
        .map_or("", |it| it)
}

fn version_labels(definition: &str, version: &str) -> Labels {
    // A label cannot hold the `+` that leads a version's build number.
    labels([(label::APP_COMPONENT, definition), (label::SERVICE_VERSION, &version.replace('+', "_"))])
}

/// While definition and version stay, so do the images, unless they cannot be pulled.
fn images(ctx: &Context, subject: &Subject) -> Result<BTreeMap<String, String>, Wait> {
    let wanted = version_labels(subject.definition.name(), version(subject));
    let kept = subject.set.filter(|set| {
        let labels = set.spec.template.metadata.as_ref().map(|metadata| &metadata.labels);
        labels.is_some_and(|labels| wanted.iter().all(|(name, value)| labels.get(name) == Some(value)))
            && set.status.iter().flat_map(|status| &status.waits).all(|wait| wait.reason != Reason::ImagePullFailed)
    });
    let running = kept.iter().flat_map(|set| &set.spec.template.spec).flat_map(pods::containers);
    let running: BTreeMap<_, _> = running.filter_map(|it| Some((it.name.clone(), it.image.clone()?))).collect();
    // KubeBlocks' template does not say which image our agent is to run in.
    if pods::containers(&subject.defined.runtime).all(|container| running.contains_key(&container.name))
        && !running.contains_key(pods::KBAGENT_CONTAINER)
    {
        return Ok(running);
    }
    Ok(versions::images(ctx, subject.definition, version(subject))?.into_iter().chain(running).collect())
}

fn instance_template(
    ctx: &Context,
    subject: &Subject,
    template: &InstanceTemplate,
) -> Result<SetInstanceTemplate, Wait> {
    let mut variation = template.variation.clone();
    if template.canary {
        variation.labels.insert(label::RELEASE_PHASE.into(), "canary".into());
    }
    let mut images = BTreeMap::new();
    if !template.comp_def.is_empty() || !template.service_version.is_empty() {
        let own = versions::Choice { definition: subject.definition.name().into(), version: version(subject).into() };
        let pattern = if template.comp_def.is_empty() { &own.definition } else { &template.comp_def };
        let choice = versions::choose(ctx, pattern, &template.service_version, Some(&own))?;
        images = versions::images(ctx, ctx.require("", &choice.definition)?, &choice.version)?;
        // The agent's own container runs one of these too.
        let sidecar = pod::sidecar(subject, &subject.defined.runtime, &images);
        images.extend(sidecar.and_then(|sidecar| Some((sidecar.name, sidecar.image?))));
        variation.labels.extend(version_labels(&choice.definition, &choice.version));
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

/// Returns whether the InstanceSet is all that the Component asks for.
pub fn apply(ctx: &mut Context, component: &Component, built: Option<(&Subject, InstanceSetSpec)>) -> bool {
    let Some((subject, spec)) = built else {
        let set = ctx.get::<InstanceSet>(component.namespace(), component.name());
        set.into_iter()
            .filter(|set| set.is_owned_by(component))
            .for_each(|set| _ = pass_on_essentials(ctx, component, set));
        return false;
    };
    let mut set = InstanceSet::new("", spec);
    set.spec.stop = Some(subject.settings.is_stopped());
    set.spec.persistent_volume_claim_retention_policy = Some(subject.settings.retention());
    set.metadata = subject.child(subject.name());
    set.metadata.labels = Some(subject.all_labels().into_iter().chain(selector(component)).collect());
    set.metadata.finalizers = Some(vec![finalizer::INSTANCE_SET.into()]);
    if subject.settings.disable_exporter != Some(true) {
        set.spec.metrics_port =
            subject.definition.annotation(annotation::METRICS_PORT).and_then(|port| port.parse().ok());
    }
    set.spec.protect_claims = is_protected(component);
    set.spec.uses_service_account_token = rbac::uses_token(subject);
    set.spec.last_good_version = upgrades::proven(ctx, subject).unwrap_or_default().into();
    set.spec.last_good_parameters = parameters::copy(ctx, subject);
    let marks = [
        (annotation::CLUSTER_UID, component.annotation(annotation::CLUSTER_UID)),
        (annotation::POST_PROVISION_DONE, actions::provisioned(component, subject.set)),
        (annotation::RESTORE_REQUEST, component.annotation(annotation::RESTORE_REQUEST)),
        (annotation::SHARD_STATE, component.annotation(annotation::SHARD_STATE)),
        (label::APP_COMPONENT, Some(subject.definition.name())),
        (label::SERVICE_VERSION, Some(version(subject))),
    ];
    let marks = marks.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
    set.metadata.annotations.get_or_insert_default().extend(marks);
    let applied = ctx.ensure(set);
    ctx.attempt(applied).is_some_and(|set| pass_on_essentials(ctx, component, set))
}

fn is_protected(component: &Component) -> bool {
    component.spec.termination_policy == Some(TerminationPolicy::DoNotTerminate)
}

/// Stopping, and what becomes of the volumes, reach the set whatever else is wrong. Returns whether they have.
pub fn pass_on_essentials(ctx: &mut Context, component: &Component, set: &InstanceSet) -> bool {
    // Pods that started as they were would have to be stopped again before TLS could change.
    let is_too_early = set.spec.stop == Some(true) && tls::is_mounted(set) != tls::is_wanted(component);
    let stop = component.spec.settings.is_stopped() || is_too_early;
    let retention = component.spec.settings.retention();
    let is_so = set.spec.stop == Some(stop)
        && set.spec.persistent_volume_claim_retention_policy.as_ref() == Some(&retention)
        && set.spec.protect_claims == is_protected(component);
    if !is_so {
        let protects = is_protected(component).then_some(true);
        let spec = json!({"stop": stop, "persistentVolumeClaimRetentionPolicy": retention, "protectClaims": protects});
        let mut patch = json!({"spec": spec});
        // The annotation of release 0.1.0 counts for as long as it is there.
        if protects.is_none() && set.annotation(annotation::PROTECTED).is_some() {
            patch["metadata"] = json!({"annotations": {annotation::PROTECTED: null}});
        }
        ctx.patch(set, patch, None);
    }
    is_so
}
