//! The Component that a member or a shard asks for, and when it is written.

use ashlar_api::{
    Cluster, ClusterComponent, Component, ComponentService, ComponentSpec, ServiceOverride, TlsConfig, Wait,
    keys::{annotation, finalizer, label},
};
use ashlar_kinds::{AnyObject, labels};
use ashlar_runtime::Context;
use ashlar_shared::{
    deletion,
    versions::{self, Choice},
};
use k8s_openapi::api::core::v1::ServiceSpec;

use super::{Member, admission, full_name, is_retired, layout::Wish};

/// What the topology's orders have against writing a member now.
pub struct Turn {
    pub creation: Option<Wait>,
    pub update: Option<Wait>,
}

/// Returns whether the member's Component is as it should be.
pub fn provide(
    ctx: &mut Context,
    cluster: &Cluster,
    wish: &Wish,
    turn: &Turn,
    member: &mut Member,
) -> Result<bool, Wait> {
    let pinned = member.live.first().map(|live| choice_of(live)).or(recorded_choice(member));
    let choice = choose(ctx, cluster, &wish.name, &wish.component, pinned.as_ref())?;
    record_choice(member, &choice);
    let mut desired = build(cluster, &wish.name, &wish.component, choice);
    member.pass_order(&mut desired);
    desired.spec.sidecars.clone_from(&member.sidecars);
    if admission::admit(ctx, cluster, member, std::slice::from_ref(&desired)) {
        return Ok(apply(ctx, desired, turn, member));
    }
    if let Some(held) = admission::held_back(member, desired) {
        apply(ctx, held, turn, member);
    }
    Ok(false)
}

pub fn choice_of(component: &Component) -> Choice {
    Choice { definition: component.spec.comp_def.clone(), version: component.spec.settings.service_version.clone() }
}

/// The choice outlives a Component that is deleted by accident.
pub fn recorded_choice(member: &Member) -> Option<Choice> {
    let record = Some(member.record()).filter(|record| record.phase.is_some() && !record.comp_def.is_empty())?;
    Some(Choice { definition: record.comp_def.clone(), version: record.service_version.clone() })
}

/// What a member runs on, or would if it were made now.
pub fn foresee(ctx: &Context, cluster: &Cluster, wish: &Wish, member: Option<&Member>) -> Result<Choice, Wait> {
    let spec = match &wish.sharding {
        Some(spec) => super::sharding::rehearse(ctx, cluster, wish, spec, member)?,
        None => wish.component.clone(),
    };
    let pinned = member.and_then(|member| member.live.first()).map(|live| choice_of(live));
    choose(ctx, cluster, &wish.name, &spec, pinned.as_ref())
}

pub fn record_choice(member: &mut Member, choice: &Choice) {
    member.status.common.comp_def.clone_from(&choice.definition);
    member.status.common.service_version.clone_from(&choice.version);
}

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
    let choice = versions::choose(ctx, &spec.component_def, &spec.settings.service_version, pinned);
    choice.map_err(|wait| Wait { message: format!("{} (for {name})", wait.message), ..wait })
}

pub fn build(cluster: &Cluster, name: &str, wish: &ClusterComponent, choice: Choice) -> Component {
    let mut settings = wish.settings.clone();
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
        services: wish.services.iter().map(service).collect(),
        termination_policy: Some(cluster.spec.termination_policy),
        tls_config: wish.tls.then(|| TlsConfig { enable: true, issuer: wish.issuer.clone() }),
        ..Default::default()
    };
    let marks = [
        (annotation::CLUSTER_UID, Some(cluster.uid())),
        (annotation::HOST_NETWORK, cluster.annotation(annotation::HOST_NETWORK)),
    ];
    let mut metadata = cluster.child(&full_name(cluster, name), labels);
    metadata.annotations =
        Some(marks.into_iter().filter_map(|(key, value)| Some((key.into(), value?.into()))).collect());
    metadata.finalizers = Some(vec![finalizer::COMPONENT.into()]);
    Component { metadata, spec, status: None }
}

fn service(wish: &ServiceOverride) -> ComponentService {
    ComponentService {
        name: wish.name.clone(),
        annotations: wish.annotations.clone(),
        pod_service: wish.pod_service,
        spec: wish.service_type.map(|kind| ServiceSpec { type_: Some(kind.to_string()), ..Default::default() }),
        ..Default::default()
    }
}

/// Writes the Component if it is the member's turn. Returns whether it is as it should be.
pub fn apply(ctx: &mut Context, desired: Component, turn: &Turn, member: &Member) -> bool {
    let obstacle = match member.live.iter().find(|live| live.name() == desired.name()) {
        // One that was let go cannot be called back. Its successor follows when it is gone.
        Some(live) if is_retired(live) => {
            deletion::retire(ctx, *live);
            Some(deletion::terminating(*live))
        }
        Some(live) if live.controller().is_some() && !ctx.is_applied(&desired) => turn.update.clone(),
        Some(_) => None,
        // A member that has had its turn comes back at once.
        None => turn.creation.clone().filter(|_| member.record().phase.is_none()),
    };
    let applied = obstacle.map_or_else(|| ctx.ensure(desired).map(drop), Err);
    ctx.attempt(applied).is_some()
}
