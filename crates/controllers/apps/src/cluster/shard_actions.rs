//! Runs a ShardingDefinition's actions. A shard's state is recorded before an action for it starts.

use ashlar_api::{
    ActionPhase, ActionStatus, Cluster, Component, ComponentDefinition, NamedAction, Reason, ShardingAction,
    ShardingActions, ShardingDefinition, ShardingStatus, TargetShards, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Key, Kind, Labels, labels};
use ashlar_runtime::Context;
use ashlar_shared::{index, pods, precondition::Precondition, versions::Pattern};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    ComponentGroup, full_name, is_retired,
    shards::{Shard, State},
};
use crate::component;

/// The actions as custom actions of a shard's Component, so that its pods get an agent that can run them.
pub fn custom(definition: &ShardingDefinition) -> Vec<NamedAction> {
    let actions = definition.spec.lifecycle_actions.clone().unwrap_or_default();
    let named = [
        ("shardingPostProvision", actions.post_provision),
        ("shardingPreTerminate", actions.pre_terminate),
        ("shardingShardAdd", actions.shard_add),
        ("shardingShardRemove", actions.shard_remove),
    ];
    named
        .into_iter()
        .filter_map(|(name, action)| Some(NamedAction { name: name.into(), action: action?.action }))
        .collect()
}

fn actions_of<'a>(ctx: &Context<'a>, shard: &Component) -> Option<&'a ShardingActions> {
    ctx.get::<ShardingDefinition>("", shard.label(label::SHARDING_DEFINITION))?.spec.lifecycle_actions.as_ref()
}

/// The actions for a built-in engine's sharding that names no ShardingDefinition. Its data must still move between
/// shards.
fn implied_actions<'a>(ctx: &Context<'a>, shard: &Component) -> Option<&'a ShardingActions> {
    let engine = ctx.get::<ComponentDefinition>("", &shard.spec.comp_def)?;
    if !shard.label(label::SHARDING_DEFINITION).is_empty() || !pods::has_driver(&engine.spec.runtime) {
        return None;
    }
    let mut definitions = ctx.list::<ShardingDefinition>(&index::cluster_wide());
    definitions.retain(|definition| Pattern::new(&definition.spec.template.comp_def).matches(engine.name()));
    definitions
        .into_iter()
        .filter_map(|definition| definition.spec.lifecycle_actions.as_ref())
        .find(|actions| actions.shard_remove.is_some())
}

/// Moves shards to their next state, one action at a time, and only if `may_start`. An unwanted shard that is `Due`
/// holds no data, and may be deleted. Returns whether no shard is being added or removed.
pub fn advance(ctx: &mut Context, cluster: &Cluster, shards: &mut [Shard], may_start: bool) -> bool {
    let live: Vec<&Component> = shards.iter().filter_map(|shard| shard.live).collect();
    let mut moving: Vec<&mut Shard> =
        shards.iter_mut().filter(|shard| !shard.is_wanted || shard.state != State::Active).collect();
    // A started action finishes first, and new shards are added before old ones give up their data.
    moving.sort_by_key(|shard| (!matches!(shard.state, State::Adding | State::Leaving), !shard.is_wanted));
    let is_done = moving.is_empty();
    let mut is_slot_free = may_start;
    for shard in moving.into_iter().filter(|shard| shard.is_wanted || shard.state != State::Due) {
        let key = Key::new(Kind::Component, cluster.namespace(), &full_name(cluster, &shard.name));
        let (name, variable, running, done) = if shard.is_wanted {
            ("shardAdd", "KB_ADD_SHARD_NAME", State::Adding, State::Active)
        } else {
            ("shardRemove", "KB_REMOVE_SHARD_NAME", State::Leaving, State::Due)
        };
        let may_run = std::mem::take(&mut is_slot_free);
        let Some(own) = shard.live else { continue };
        let action = actions_of(ctx, own)
            .or_else(|| implied_actions(ctx, own))
            .and_then(|actions| if shard.is_wanted { &actions.shard_add } else { &actions.shard_remove }.as_ref());
        match action.filter(|_| !own.flag(annotation::SKIP_ACTIONS)) {
            None => shard.state = done,
            Some(_) if !may_run => {
                ctx.wait(key.wait(Reason::Predecessor, format!("{name} waits for its turn, and for the pods to run")))
            }
            Some(_) if shard.state != running => shard.state = running,
            Some(action) => match run(ctx, name, action, labels([(variable, own.name())]), Some(own), &live) {
                Ok(()) => shard.state = done,
                Err(wait) if wait.reason == Reason::ActionFailed && !shard.is_wanted => {
                    let hint = format!(
                        "To drop the shard and its data, annotate {key} with {}=true.",
                        annotation::SKIP_ACTIONS
                    );
                    ctx.wait(Wait { remedy: format!("{} {hint}", wait.remedy), ..wait });
                }
                Err(wait) => ctx.wait(wait),
            },
        }
    }
    is_done
}

fn run(
    ctx: &mut Context,
    name: &str,
    action: &ShardingAction,
    parameters: Labels,
    changing: Option<&Component>,
    shards: &[&Component],
) -> Result<(), Wait> {
    shards.iter().try_for_each(|shard| Precondition::check(ctx, shard, name, &action.action))?;
    let targets = match action.target_shard_selector {
        Some(TargetShards::All) => shards.to_vec(),
        _ => Vec::from_iter(changing.or(shards.first().copied())),
    };
    // The action starts in every target, even while it has not finished in an earlier one.
    let mut result = Ok(());
    for shard in targets {
        result = result.and(component::run_action(ctx, shard, name, &action.action, parameters.clone()));
    }
    result
}

/// Runs the sharding's postProvision once all shards exist. Returns whether it has succeeded, or is not defined.
pub fn post_provision(
    ctx: &mut Context,
    definition: Option<&ShardingDefinition>,
    shards: &[Shard],
    status: &mut ShardingStatus,
) -> bool {
    let action = definition.and_then(|definition| definition.spec.lifecycle_actions.as_ref()?.post_provision.as_ref());
    let Some(action) = action.filter(|_| !has_succeeded(&status.post_provision)) else { return true };
    let live: Option<Vec<&Component>> = shards.iter().map(|shard| shard.live).collect();
    let Some(live) = live else { return false };
    let result = run(ctx, "postProvision", action, Labels::new(), None, &live);
    record(ctx, &mut status.post_provision, &result);
    ctx.attempt(result).is_some()
}

/// Runs the sharding's preTerminate. Succeeds once its Components may be deleted.
pub fn pre_terminate(ctx: &mut Context, cluster: &Cluster, group: &mut ComponentGroup) -> Result<(), Wait> {
    let Some(actions) = group.live.first().and_then(|shard| actions_of(ctx, shard)) else { return Ok(()) };
    let is_over = has_succeeded(&group.status.pre_terminate) || group.live.iter().any(|shard| is_retired(shard));
    let Some(action) = actions.pre_terminate.as_ref().filter(|_| !is_over) else { return Ok(()) };
    let runs = |shard: &&Component| {
        pods::of_set(ctx, shard.namespace(), shard.name()).iter().any(|pod| pods::running_agent(pod).is_some())
    };
    if cluster.flag(annotation::SKIP_PRE_TERMINATE)
        || (actions.post_provision.is_some() && !has_succeeded(&group.status.post_provision))
        || !group.live.iter().any(runs)
    {
        group.status.pre_terminate = Some(ActionStatus { phase: Some(ActionPhase::Skipped), ..Default::default() });
        return Ok(());
    }
    let result = run(ctx, "preTerminate", action, Labels::new(), None, &group.live);
    record(ctx, &mut group.status.pre_terminate, &result);
    result.map_err(|wait| {
        let hint =
            format!("To delete regardless, annotate {} with {}=true.", cluster.key(), annotation::SKIP_PRE_TERMINATE);
        Wait { remedy: format!("{} {hint}", wait.remedy).trim().into(), ..wait }
    })
}

fn has_succeeded(status: &Option<ActionStatus>) -> bool {
    status.as_ref().is_some_and(|status| status.phase == Some(ActionPhase::Succeeded))
}

fn record(ctx: &Context, status: &mut Option<ActionStatus>, result: &Result<(), Wait>) {
    let now = Time(Timestamp::from_second(ctx.now().as_second()).unwrap_or_default());
    let status = status.get_or_insert_default();
    status.start_time.get_or_insert(now.clone());
    status.completion_time = result.is_ok().then_some(now);
    let (phase, message) = match result {
        Ok(()) => (ActionPhase::Succeeded, String::new()),
        Err(wait) if wait.reason == Reason::ActionFailed => (ActionPhase::Failed, wait.message.clone()),
        Err(_) => (ActionPhase::Pending, String::new()),
    };
    status.phase = Some(phase);
    status.message = message;
}
