//! Builds and writes the Components of a sharding.

use ashlar_api::{
    Cluster, ClusterComponent, ClusterSharding, Component, ComponentDefinition, Phase, Reason, ShardTemplate,
    ShardingDefinition, UpdateStrategy, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Kind, labels};
use ashlar_runtime::Context;
use ashlar_shared::{deletion, validate, versions};
use k8s_openapi::{api::core::v1::PodAffinityTerm, apimachinery::pkg::apis::meta::v1::LabelSelector};

use super::{
    ComponentGroup, accounts, admission,
    components::{self, OrderWaits},
    current_phase, is_retired, is_steady,
    layout::DesiredComponent,
    shard_actions,
    shards::{self, MAX_SHARDS, Shard, State},
    teardown,
};

/// Returns whether the sharding has its desired shards, each with its desired spec.
pub fn ensure<'a>(
    ctx: &mut Context<'a>,
    cluster: &Cluster,
    desired: &DesiredComponent,
    spec: &ClusterSharding,
    order_waits: &OrderWaits,
    group: &mut ComponentGroup<'a>,
) -> Result<bool, Wait> {
    let definition =
        definition(ctx, &spec.sharding_def, &group.status.sharding_def).map_err(|wait| wait.at("shardingDef"))?;
    group.status.sharding_def = definition.map(|definition| definition.name().to_owned()).unwrap_or_default();
    check_count(cluster, spec, definition)?;
    group.status.bootstrapped |= group.live.iter().any(|live| current_phase(live) == Some(Phase::Running));
    let mut shards = shards::assign(ctx, cluster, spec, group)?;

    let mut common = desired.component.clone();
    let pinned =
        shards.iter().filter(|shard| shard.template.is_empty()).find_map(|shard| shard.live).map(components::choice_of);
    let pinned = pinned.or(components::recorded_choice(group));
    let choice =
        components::choose(ctx, cluster, &desired.name, &with_pattern(common.clone(), definition), pinned.as_ref())?;
    components::record_choice(group, &choice);
    if let Some(definition) = definition {
        let engine = ctx.require::<ComponentDefinition>("", &choice.definition)?;
        common.settings.system_accounts =
            accounts::share(ctx, cluster, desired, definition, engine, group.restore_requests.first());
        accounts::share_certificate(ctx, cluster, desired, definition);
    }

    let mut built = Vec::new();
    for shard in &shards {
        let sibling = || shards.iter().filter(|other| other.template == shard.template).find_map(|other| other.live);
        let pinned = shard.live.or_else(sibling).map_or(choice.clone(), components::choice_of);
        let mut component = build(ctx, cluster, spec, &common, shard, &pinned, definition)?;
        component.spec.sidecars.clone_from(&group.sidecars);
        built.push(component);
    }
    let is_admitted = admission::admit(ctx, cluster, group, &built);
    // Adding and removing shards follows the order of updates, and never happens while the sharding is stopped.
    let may_start = is_admitted && order_waits.update.is_none() && !common.settings.is_stopped();
    let mut is_applied = shard_actions::advance(ctx, cluster, &mut shards, may_start) && is_admitted;
    is_applied &= shard_actions::post_provision(ctx, definition, &shards, &mut group.status);

    let is_serial =
        definition.is_some_and(|definition| definition.spec.update_strategy == Some(UpdateStrategy::Serial));
    let mut busy = group.live.iter().find(|live| is_serial && !is_steady(live)).map(|live| live.name().to_owned());
    for (shard, component) in shards.iter().zip(built) {
        if let Some(live) = shard.live.filter(|_| !shard.is_wanted && shard.state == State::Due) {
            teardown::retire(ctx, cluster, &desired.name, live);
            continue;
        }
        let component = if is_admitted { Some(component) } else { admission::with_live_spec(group, component) };
        let Some(mut component) = component else { continue };
        group.assign_restore_request(&mut component);
        if shard.state != State::Active {
            let annotations = component.metadata.annotations.get_or_insert_default();
            annotations.insert(annotation::SHARD_STATE.into(), shard.state.to_string());
        }
        let is_changed = shard.live.is_some_and(|live| is_steady(live) && live.spec != component.spec);
        let queued = busy.as_ref().filter(|_| is_changed);
        let queued =
            queued.map(|other| component.key().wait(Reason::Predecessor, format!("it is updated once {other} is")));
        if busy.is_none() && is_serial && is_changed {
            busy = Some(component.name().to_owned());
        }
        let order_waits =
            OrderWaits { creation: order_waits.creation.clone(), update: order_waits.update.clone().or(queued) };
        is_applied &= components::apply(ctx, component, &order_waits, group);
    }
    for live in group.live.iter().filter(|live| is_retired(live)) {
        deletion::retire(ctx, *live);
        ctx.wait(deletion::terminating(*live));
        is_applied = false;
    }
    group.status.bootstrapped |= shards.iter().all(|shard| shard.live.is_some());
    Ok(is_applied)
}

/// Checks the number of shards, and returns the spec that each shard would be built from.
pub fn dry_run(
    ctx: &Context,
    cluster: &Cluster,
    desired: &DesiredComponent,
    spec: &ClusterSharding,
    group: Option<&ComponentGroup>,
) -> Result<ClusterComponent, Wait> {
    let definition = definition(ctx, &spec.sharding_def, group.map_or("", |group| &group.status.sharding_def))?;
    check_count(cluster, spec, definition)?;
    shards::counts(spec).map_err(|fault| cluster.key().invalid(format!("sharding {}: {fault}", spec.name)))?;
    Ok(with_pattern(desired.component.clone(), definition))
}

/// The ShardingDefinition that the pattern selects. `pinned` is kept for as long as the pattern selects it.
fn definition<'a>(ctx: &Context<'a>, pattern: &str, pinned: &str) -> Result<Option<&'a ShardingDefinition>, Wait> {
    let found: Option<&ShardingDefinition> = match pattern {
        "" => None,
        _ if !pinned.is_empty() && versions::still_selects(ctx, Kind::ShardingDefinition, pattern, pinned) => {
            Some(ctx.require("", pinned)?)
        }
        _ => versions::candidates(ctx, pattern)?.pop(),
    };
    found.map(|definition| validate::usable(definition, definition.status.as_ref()).map(|()| definition)).transpose()
}

fn check_count(cluster: &Cluster, spec: &ClusterSharding, definition: Option<&ShardingDefinition>) -> Result<(), Wait> {
    let limit = definition.and_then(|definition| definition.spec.shards_limit.as_ref());
    let (min, max) = limit.map_or((1, MAX_SHARDS), |limit| (limit.min_shards.max(1), limit.max_shards.min(MAX_SHARDS)));
    if (min..=max).contains(&spec.shards) {
        return Ok(());
    }
    let message = format!("sharding {} has {} shards, and may have {min} to {max}", spec.name, spec.shards);
    Err(cluster.key().invalid(message).at("shards"))
}

fn with_pattern(mut component: ClusterComponent, definition: Option<&ShardingDefinition>) -> ClusterComponent {
    if let Some(definition) = definition.filter(|_| component.component_def.is_empty()) {
        component.component_def.clone_from(&definition.spec.template.comp_def);
    }
    component
}

fn build(
    ctx: &Context,
    cluster: &Cluster,
    spec: &ClusterSharding,
    common: &ClusterComponent,
    shard: &Shard,
    pinned: &versions::Choice,
    common_definition: Option<&ShardingDefinition>,
) -> Result<Component, Wait> {
    let template = spec.shard_templates.iter().find(|template| template.name == shard.template);
    let own_pattern = template.map_or("", |template| &template.sharding_def);
    let own_pin = shard.live.map_or("", |live| live.label(label::SHARDING_DEFINITION));
    let definition = definition(ctx, own_pattern, own_pin)?.or(common_definition);
    let mut shard_spec =
        with_pattern(template.map_or(common.clone(), |template| apply_template(common.clone(), template)), definition);
    set_affinity(&mut shard_spec, cluster, &spec.name, &shard.name);

    let choice = components::choose(ctx, cluster, &shard.name, &shard_spec, Some(pinned))?;
    let mut component = components::build(cluster, &shard.name, &shard_spec, choice);
    component.spec.custom_actions = definition.map(shard_actions::custom).unwrap_or_default();
    // A shard whose template was removed keeps its spec until it is deleted.
    if let Some(live) = shard.live.filter(|_| template.is_none() && !shard.template.is_empty()) {
        component.spec = live.spec.clone();
        component.spec.settings.stop = common.settings.stop;
    }
    let own = labels([
        (label::SHARDING, &spec.name),
        (label::SHARD_TEMPLATE, &shard.template),
        (label::SHARDING_DEFINITION, definition.map_or("", |definition| definition.name())),
    ]);
    component.metadata.labels.get_or_insert_default().extend(own.into_iter().filter(|(_, value)| !value.is_empty()));
    Ok(component)
}

/// Overrides the sharding's spec with the fields that a shard template sets.
fn apply_template(mut shard_spec: ClusterComponent, template: &ShardTemplate) -> ClusterComponent {
    fn replace<T: Clone + Default + PartialEq>(field: &mut T, given: &T) {
        if *given != T::default() {
            field.clone_from(given);
        }
    }
    let settings = &mut shard_spec.settings;
    replace(&mut shard_spec.component_def, &template.comp_def);
    replace(&mut settings.annotations, &template.annotations);
    replace(&mut settings.env, &template.env);
    replace(&mut settings.instances, &template.instances);
    replace(&mut settings.labels, &template.labels);
    replace(&mut settings.ordinals, &template.ordinals);
    replace(&mut settings.resources, &template.resources);
    replace(&mut settings.scheduling_policy, &template.scheduling_policy);
    replace(&mut settings.service_version, &template.service_version);
    replace(&mut settings.volume_claim_templates, &template.volume_claim_templates);
    settings.flat_instance_ordinal = template.flat_instance_ordinal.unwrap_or(settings.flat_instance_ordinal);
    settings.replicas = template.replicas.unwrap_or(settings.replicas);
    shard_spec
}

/// Sets a shard's pod affinity. Users cannot know a shard's name in advance, so an empty component name in a term
/// stands for it.
fn set_affinity(shard_spec: &mut ClusterComponent, cluster: &Cluster, sharding: &str, shard: &str) {
    let mut policy =
        shard_spec.settings.scheduling_policy.clone().or(cluster.spec.scheduling_policy.clone()).unwrap_or_default();
    let mut terms: Vec<&mut PodAffinityTerm> = Vec::new();
    if let Some(affinity) = &mut policy.affinity {
        let together = affinity.pod_affinity.iter_mut().map(|affinity| {
            (
                &mut affinity.required_during_scheduling_ignored_during_execution,
                &mut affinity.preferred_during_scheduling_ignored_during_execution,
            )
        });
        let apart = affinity.pod_anti_affinity.iter_mut().map(|affinity| {
            (
                &mut affinity.required_during_scheduling_ignored_during_execution,
                &mut affinity.preferred_during_scheduling_ignored_during_execution,
            )
        });
        for (required, preferred) in together.chain(apart) {
            terms.extend(
                required
                    .iter_mut()
                    .flatten()
                    .chain(preferred.iter_mut().flatten().map(|weighted| &mut weighted.pod_affinity_term)),
            );
        }
    }
    let values = terms
        .into_iter()
        .filter_map(|term| term.label_selector.as_mut()?.match_labels.as_mut()?.get_mut(label::COMPONENT));
    let mut has_placeholder = false;
    for value in values.filter(|value| value.is_empty()) {
        value.push_str(shard);
        has_placeholder = true;
    }

    let mut listed = cluster.annotation(annotation::SHARD_ANTI_AFFINITY).unwrap_or_default().split(',');
    if !has_placeholder {
        if !listed.any(|name| name.trim() == sharding) {
            return;
        }
        let match_labels = Some(labels([(label::INSTANCE, cluster.name()), (label::COMPONENT, shard)]));
        let apart = policy.affinity.get_or_insert_default().pod_anti_affinity.get_or_insert_default();
        apart.required_during_scheduling_ignored_during_execution.get_or_insert_default().push(PodAffinityTerm {
            label_selector: Some(LabelSelector { match_labels, match_expressions: None }),
            topology_key: "kubernetes.io/hostname".into(),
            ..Default::default()
        });
    }
    shard_spec.settings.scheduling_policy = Some(policy);
}
