//! A sharding's Components.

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
    Member, accounts, admission,
    components::{self, Turn},
    current_phase, is_at_rest, is_retired,
    layout::Wish,
    shard_actions,
    shards::{self, MAX_SHARDS, Shard, State},
    teardown,
};

/// Returns whether the sharding has the shards that it should, each as it should be.
pub fn provide<'a>(
    ctx: &mut Context<'a>,
    cluster: &Cluster,
    wish: &Wish,
    spec: &ClusterSharding,
    turn: &Turn,
    member: &mut Member<'a>,
) -> Result<bool, Wait> {
    let definition =
        definition(ctx, &spec.sharding_def, &member.status.sharding_def).map_err(|wait| wait.at("shardingDef"))?;
    member.status.sharding_def = definition.map(|it| it.name().to_owned()).unwrap_or_default();
    check_count(cluster, spec, definition)?;
    member.status.bootstrapped |= member.live.iter().any(|live| current_phase(live) == Some(Phase::Running));
    let mut shards = shards::assign(ctx, cluster, spec, member)?;

    let mut common = wish.component.clone();
    let pinned = shards.iter().filter(|it| it.template.is_empty()).find_map(|it| it.live).map(components::choice_of);
    let pinned = pinned.or(components::recorded_choice(member));
    let choice =
        components::choose(ctx, cluster, &wish.name, &with_pattern(common.clone(), definition), pinned.as_ref())?;
    components::record_choice(member, &choice);
    if let Some(definition) = definition {
        let engine = ctx.require::<ComponentDefinition>("", &choice.definition)?;
        common.settings.system_accounts =
            accounts::share(ctx, cluster, wish, definition, engine, member.orders.first());
        accounts::share_certificate(ctx, cluster, wish, definition);
    }

    let mut desired = Vec::new();
    for shard in &shards {
        let sibling = || shards.iter().filter(|it| it.template == shard.template).find_map(|it| it.live);
        let pinned = shard.live.or_else(sibling).map_or(choice.clone(), components::choice_of);
        let mut component = build(ctx, cluster, spec, &common, shard, &pinned, definition)?;
        component.spec.sidecars.clone_from(&member.sidecars);
        desired.push(component);
    }
    let is_admitted = admission::admit(ctx, cluster, member, &desired);
    // Shards come and go as an update does, and never while the sharding is told to stop.
    let is_free = is_admitted && turn.update.is_none() && !common.settings.is_stopped();
    let mut is_applied = shard_actions::advance(ctx, cluster, &mut shards, is_free) && is_admitted;
    is_applied &= shard_actions::post_provision(ctx, definition, &shards, &mut member.status);

    let is_serial = definition.is_some_and(|it| it.spec.update_strategy == Some(UpdateStrategy::Serial));
    let mut busy = member.live.iter().find(|live| is_serial && !is_at_rest(live)).map(|live| live.name().to_owned());
    for (shard, component) in shards.iter().zip(desired) {
        if let Some(live) = shard.live.filter(|_| !shard.is_wanted && shard.state == State::Due) {
            teardown::retire(ctx, cluster, &wish.name, live);
            continue;
        }
        let component = if is_admitted { Some(component) } else { admission::held_back(member, component) };
        let Some(mut component) = component else { continue };
        member.pass_order(&mut component);
        let state = (shard.state != State::Active).then(|| (annotation::SHARD_STATE.into(), shard.state.to_string()));
        component.metadata.annotations.get_or_insert_default().extend(state);
        let is_changed = shard.live.is_some_and(|live| is_at_rest(live) && live.spec != component.spec);
        let queued = busy.as_ref().filter(|_| is_changed);
        let queued =
            queued.map(|other| component.key().wait(Reason::Predecessor, format!("it is updated once {other} is")));
        busy = busy.or((is_serial && is_changed).then(|| component.name().to_owned()));
        let turn = Turn { creation: turn.creation.clone(), update: turn.update.clone().or(queued) };
        is_applied &= components::apply(ctx, component, &turn, member);
    }
    for live in member.live.iter().filter(|live| is_retired(live)) {
        deletion::retire(ctx, *live);
        ctx.wait(deletion::terminating(*live));
        is_applied = false;
    }
    member.status.bootstrapped |= shards.iter().all(|shard| shard.live.is_some());
    Ok(is_applied)
}

/// Checks the number of shards, and returns what each would be made from.
pub fn rehearse(
    ctx: &Context,
    cluster: &Cluster,
    wish: &Wish,
    spec: &ClusterSharding,
    member: Option<&Member>,
) -> Result<ClusterComponent, Wait> {
    let definition = definition(ctx, &spec.sharding_def, member.map_or("", |it| &it.status.sharding_def))?;
    check_count(cluster, spec, definition)?;
    shards::counts(spec).map_err(|fault| cluster.key().invalid(format!("sharding {}: {fault}", spec.name)))?;
    Ok(with_pattern(wish.component.clone(), definition))
}

/// The definition that was chosen stays for as long as the pattern selects it.
fn definition<'a>(ctx: &Context<'a>, pattern: &str, pinned: &str) -> Result<Option<&'a ShardingDefinition>, Wait> {
    let found: Option<&ShardingDefinition> = match pattern {
        "" => None,
        _ if !pinned.is_empty() && versions::still_selects(ctx, Kind::ShardingDefinition, pattern, pinned) => {
            Some(ctx.require("", pinned)?)
        }
        _ => versions::candidates(ctx, pattern)?.pop(),
    };
    found.map(|it| validate::usable(it, it.status.as_ref()).map(|()| it)).transpose()
}

fn check_count(cluster: &Cluster, spec: &ClusterSharding, definition: Option<&ShardingDefinition>) -> Result<(), Wait> {
    let limit = definition.and_then(|it| it.spec.shards_limit.as_ref());
    let (min, max) = limit.map_or((1, MAX_SHARDS), |limit| (limit.min_shards.max(1), limit.max_shards.min(MAX_SHARDS)));
    let message = format!("sharding {} has {} shards, and may have {min} to {max}", spec.name, spec.shards);
    (min..=max).contains(&spec.shards).then_some(()).ok_or_else(|| cluster.key().invalid(message).at("shards"))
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
    let mut wish = with_pattern(template.map_or(common.clone(), |template| vary(common.clone(), template)), definition);
    spread(&mut wish, cluster, &spec.name, &shard.name);

    let choice = components::choose(ctx, cluster, &shard.name, &wish, Some(pinned))?;
    let mut component = components::build(cluster, &shard.name, &wish, choice);
    component.spec.custom_actions = definition.map(shard_actions::custom).unwrap_or_default();
    // A shard whose template was removed leaves as it is.
    if let Some(live) = shard.live.filter(|_| template.is_none() && !shard.template.is_empty()) {
        component.spec = live.spec.clone();
        component.spec.settings.stop = common.settings.stop;
    }
    let own = labels([
        (label::SHARDING, &spec.name),
        (label::SHARD_TEMPLATE, &shard.template),
        (label::SHARDING_DEFINITION, definition.map_or("", |it| it.name())),
    ]);
    component.metadata.labels.get_or_insert_default().extend(own.into_iter().filter(|(_, value)| !value.is_empty()));
    Ok(component)
}

fn vary(mut wish: ClusterComponent, template: &ShardTemplate) -> ClusterComponent {
    fn replace<T: Clone + Default + PartialEq>(field: &mut T, given: &T) {
        if *given != T::default() {
            field.clone_from(given);
        }
    }
    let settings = &mut wish.settings;
    replace(&mut wish.component_def, &template.comp_def);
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
    wish
}

/// Users cannot know a shard's name in advance, so an empty component name in an affinity term stands for it.
fn spread(wish: &mut ClusterComponent, cluster: &Cluster, sharding: &str, shard: &str) {
    let mut policy =
        wish.settings.scheduling_policy.clone().or(cluster.spec.scheduling_policy.clone()).unwrap_or_default();
    let mut terms: Vec<&mut PodAffinityTerm> = Vec::new();
    if let Some(affinity) = &mut policy.affinity {
        let together = affinity.pod_affinity.iter_mut().map(|it| {
            (
                &mut it.required_during_scheduling_ignored_during_execution,
                &mut it.preferred_during_scheduling_ignored_during_execution,
            )
        });
        let apart = affinity.pod_anti_affinity.iter_mut().map(|it| {
            (
                &mut it.required_during_scheduling_ignored_during_execution,
                &mut it.preferred_during_scheduling_ignored_during_execution,
            )
        });
        for (required, preferred) in together.chain(apart) {
            terms.extend(
                required.iter_mut().flatten().chain(preferred.iter_mut().flatten().map(|it| &mut it.pod_affinity_term)),
            );
        }
    }
    let values = terms
        .into_iter()
        .filter_map(|term| term.label_selector.as_mut()?.match_labels.as_mut()?.get_mut(label::COMPONENT));
    let filled = values.filter(|value| value.is_empty()).map(|value| value.push_str(shard)).count();

    let mut listed = cluster.annotation(annotation::SHARD_ANTI_AFFINITY).unwrap_or_default().split(',');
    if filled == 0 {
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
    wish.settings.scheduling_policy = Some(policy);
}
