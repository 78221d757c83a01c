//! Builds and writes the Component of a component or a shard.

use ashlar_api::{
    Cluster, ClusterComponent, Component, ComponentDefinition, ComponentService, ComponentSpec, ServiceOverride,
    TlsConfig, Wait,
    keys::{annotation, finalizer, label},
};
use ashlar_kinds::{AnyObject, labels};
use ashlar_runtime::Context;
use ashlar_shared::{
    deletion,
    versions::{self, Choice},
};
use k8s_openapi::api::core::v1::ServiceSpec;

use super::{ComponentGroup, admission, extensions, full_name, is_retired, layout::DesiredComponent};

/// The waits that the topology's orders put before creating and before updating a Component.
pub struct OrderWaits {
    pub creation: Option<Wait>,
    pub update: Option<Wait>,
}

/// Writes the Component of a component that is not a sharding. Returns whether it has its desired spec.
pub fn ensure(
    ctx: &mut Context,
    cluster: &Cluster,
    desired: &DesiredComponent,
    order_waits: &OrderWaits,
    group: &mut ComponentGroup,
) -> Result<bool, Wait> {
    let pinned = group.live.first().map(|live| choice_of(live)).or(recorded_choice(group));
    let choice = choose(ctx, cluster, &desired.name, &desired.component, pinned.as_ref())?;
    record_choice(group, &choice);
    let mut built = build(cluster, &desired.name, &desired.component, choice);
    complete(ctx, cluster, Some(group), &mut built);
    extensions::record(group);
    group.assign_restore_request(&mut built);
    built.spec.sidecars.clone_from(&group.sidecars);
    if admission::admit(ctx, cluster, group, std::slice::from_ref(&built)) {
        return Ok(apply(ctx, built, order_waits, group));
    }
    if let Some(held) = admission::with_live_spec(group, built) {
        apply(ctx, held, order_waits, group);
    }
    Ok(false)
}

/// The definition and version that a Component has.
pub fn choice_of(component: &Component) -> Choice {
    Choice { definition: component.spec.comp_def.clone(), version: component.spec.settings.service_version.clone() }
}

/// The definition and version in the Cluster's status, which outlive a Component that is deleted by accident.
pub fn recorded_choice(group: &ComponentGroup) -> Option<Choice> {
    let record = Some(group.record()).filter(|record| record.phase.is_some() && !record.comp_def.is_empty())?;
    Some(Choice { definition: record.comp_def.clone(), version: record.service_version.clone() })
}

/// The definition and version that a component has, or would get if it were created now.
pub fn predict_choice(
    ctx: &Context,
    cluster: &Cluster,
    desired: &DesiredComponent,
    group: Option<&ComponentGroup>,
) -> Result<Choice, Wait> {
    let spec = match &desired.sharding {
        Some(spec) => super::sharding::dry_run(ctx, cluster, desired, spec, group)?,
        None => desired.component.clone(),
    };
    let pinned = group.and_then(|group| group.live.first()).map(|live| choice_of(live));
    choose(ctx, cluster, &desired.name, &spec, pinned.as_ref())
}

pub fn record_choice(group: &mut ComponentGroup, choice: &Choice) {
    group.status.common.comp_def.clone_from(&choice.definition);
    group.status.common.service_version.clone_from(&choice.version);
}

/// Resolves the spec's definition and version. `pinned` is kept for as long as the spec selects it.
pub fn choose(
    ctx: &Context,
    cluster: &Cluster,
    name: &str,
    spec: &ClusterComponent,
    pinned: Option<&Choice>,
) -> Result<Choice, Wait> {
    if spec.component_def.is_empty() {
        let wait = cluster.key().invalid(format!("{name} has no definition"));
        return Err(wait.with_remedy("Set its componentDef, or the Cluster's clusterDef."));
    }
    if !spec.settings.image.is_empty() && spec.settings.service_version.is_empty() && pinned.is_none() {
        let wait = cluster.key().invalid(format!("{name} has an image, but no serviceVersion"));
        return Err(wait.with_remedy("Set serviceVersion to the version in the image.").at("image"));
    }
    let choice = versions::choose(ctx, &spec.component_def, &spec.settings.service_version, pinned);
    choice.map_err(|wait| Wait { message: format!("{} (for {name})", wait.message), ..wait })
}

pub fn build(cluster: &Cluster, name: &str, entry: &ClusterComponent, choice: Choice) -> Component {
    let mut settings = entry.settings.clone();
    settings.service_version = choice.version;
    settings.scheduling_policy = settings.scheduling_policy.or_else(|| cluster.spec.scheduling_policy.clone());
    let labels = labels([
        (label::MANAGED_BY, label::MANAGER),
        (label::INSTANCE, cluster.name()),
        (label::COMPONENT, name),
        (label::APP_COMPONENT, &choice.definition),
        (label::COMPONENT_DEFINITION, &choice.definition),
    ]);
    let spec = ComponentSpec {
        comp_def: choice.definition,
        settings,
        runtime_class_name: cluster.spec.runtime_class_name.clone(),
        services: entry.services.iter().map(service).collect(),
        termination_policy: Some(cluster.spec.termination_policy),
        tls_config: entry.tls.then(|| TlsConfig { enable: true, issuer: entry.issuer.clone() }),
        ..Default::default()
    };
    let annotations = [
        (annotation::CLUSTER_UID, Some(cluster.uid())),
        (annotation::HOST_NETWORK, cluster.annotation(annotation::HOST_NETWORK)),
    ];
    let mut metadata = cluster.child(&full_name(cluster, name), labels);
    metadata.annotations =
        Some(annotations.into_iter().filter_map(|(key, value)| Some((key.into(), value?.into()))).collect());
    metadata.finalizers = Some(vec![finalizer::COMPONENT.into()]);
    Component { metadata, spec, status: None }
}

/// Adds to a Component what follows from other objects than its own entry in the Cluster.
pub fn complete(ctx: &Context, cluster: &Cluster, group: Option<&ComponentGroup>, component: &mut Component) {
    extensions::complete(ctx, cluster, group, component);
    // A pooler without TLS would let plain text through to a database that has TLS.
    let definition = ctx.get::<ComponentDefinition>("", &component.spec.comp_def);
    if definition.is_some_and(|definition| !definition.spec.pooler_of.is_empty())
        && let Some(secured) = cluster.spec.component_specs.iter().find(|entry| entry.tls)
    {
        component.spec.tls_config.get_or_insert(TlsConfig { enable: true, issuer: secured.issuer.clone() });
    }
}

fn service(overrides: &ServiceOverride) -> ComponentService {
    ComponentService {
        name: overrides.name.clone(),
        annotations: overrides.annotations.clone(),
        pod_service: overrides.pod_service,
        spec: overrides.service_type.map(|kind| ServiceSpec { type_: Some(kind.to_string()), ..Default::default() }),
        ..Default::default()
    }
}

/// Writes the Component unless the topology's order makes it wait. Returns whether it has its desired spec.
pub fn apply(ctx: &mut Context, desired: Component, order_waits: &OrderWaits, group: &ComponentGroup) -> bool {
    let blocker = match group.live.iter().find(|live| live.name() == desired.name()) {
        // A deliberate deletion cannot be undone, so the Component is recreated once it is gone.
        Some(live) if is_retired(live) => {
            deletion::retire(ctx, *live);
            Some(deletion::terminating(*live))
        }
        Some(live) if live.controller().is_some() && !ctx.is_applied(&desired) => order_waits.update.clone(),
        Some(_) => None,
        // A component that has existed before is recreated at once, whatever the order.
        None => order_waits.creation.clone().filter(|_| group.record().phase.is_none()),
    };
    let applied = blocker.map_or_else(|| ctx.ensure(desired).map(drop), Err);
    ctx.attempt(applied).is_some()
}
