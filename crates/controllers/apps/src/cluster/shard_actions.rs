//! A ShardingDefinition's actions. A shard's state is on record before an action for it starts.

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
    Member, full_name, is_retired,
    shards::{Shard, State},
};
use crate::component;

/// The actions as a shard's Component carries them, so that its pods get an agent that can run them.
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

/// A built-in engine's data must move between its shards whether or not the sharding names the definition that says how.
fn implied_actions<'a>(ctx: &Context<'a>, shard: &Component) -> Option<&'a ShardingActions> {
    let engine = ctx.get::<ComponentDefinition>("", &shard.spec.comp_def)?;
    if !shard.label(label::SHARDING_DEFINITION).is_empty() || !pods::has_driver(&engine.spec.runtime) {
        return None;
    }
    let mut definitions = ctx.list::<ShardingDefinition>(&index::cluster_wide());
    definitions.retain(|it| Pattern::new(&it.spec.template.comp_def).matches(engine.name()));
    definitions.into_iter().filter_map(|it| it.spec.lifecycle_actions.as_ref()).find(|it| it.shard_remove.is_some())
}

/// Moves shards towards their next state, with one action at a time. A shard that is not wanted and `Due` holds no
/// data, and may go. Returns whether none is coming or going.
pub fn advance(ctx: &mut Context, cluster: &Cluster, shards: &mut [Shard], is_free: bool) -> bool {
    let live: Vec<&Component> = shards.iter().filter_map(|shard| shard.live).collect();
    let mut moving: Vec<&mut Shard> =
        shards.iter_mut().filter(|it| !it.is_wanted || it.state != State::Active).collect();
    // What has begun is finished first, and new shards are in before old ones give up their data.
    moving.sort_by_key(|shard| (!matches!(shard.state, State::Adding | State::Leaving), !shard.is_wanted));
    let is_done = moving.is_empty();
    let mut has_turn = is_free;
    for shard in moving.into_iter().filter(|shard| shard.is_wanted || shard.state != State::Due) {
        let key = Key::new(Kind::Component, cluster.namespace(), &full_name(cluster, &shard.name));
        let (name, variable, running, done) = match shard.is_wanted {
            true => ("shardAdd", "KB_ADD_SHARD_NAME", State::Adding, State::Active),
            false => ("shardRemove", "KB_REMOVE_SHARD_NAME", State::Leaving, State::Due),
        };
        let is_turn = std::mem::take(&mut has_turn);
        let Some(own) = shard.live else { continue };
        let action = actions_of(ctx, own)
            .or_else(|| implied_actions(ctx, own))
            .and_then(|it| if shard.is_wanted { &it.shard_add } else { &it.shard_remove }.as_ref());
        match action.filter(|_| !own.flag(annotation::SKIP_ACTIONS)) {
            None => shard.state = done,
            Some(_) if !is_turn => {
                ctx.wait(key.wait(Reason::Predecessor, format!("{name} waits for its turn, and for the pods to run")))
            }
            Some(_) if shard.state != running => shard.state = running,
            Some(action) => match run(ctx, name, action, labels([(variable, own.name())]), Some(own), &live) {
                Ok(()) => shard.state = done,
                Err(wait) if wait.reason == Reason::ActionFailed && !shard.is_wanted => {
                    let escape = format!(
                        "To drop the shard and its data, annotate {key} with {}=true.",
                        annotation::SKIP_ACTIONS
                    );
                    ctx.wait(Wait { remedy: format!("{} {escape}", wait.remedy), ..wait });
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
    subject: Option<&Component>,
    shards: &[&Component],
) -> Result<(), Wait> {
    shards.iter().try_for_each(|shard| Precondition::check(ctx, shard, name, &action.action))?;
    let targets = match action.target_shard_selector {
        Some(TargetShards::All) => shards.to_vec(),
        _ => Vec::from_iter(subject.or(shards.first().copied())),
    };
    let run_in = |shard| component::run_action(ctx, shard, name, &action.action, parameters.clone());
    targets.into_iter().map(run_in).collect::<Vec<_>>().into_iter().collect()
}

/// Returns whether the action is behind us.
pub fn post_provision(
    ctx: &mut Context,
    definition: Option<&ShardingDefinition>,
    shards: &[Shard],
    status: &mut ShardingStatus,
) -> bool {
    let action = definition.and_then(|it| it.spec.lifecycle_actions.as_ref()?.post_provision.as_ref());
    let Some(action) = action.filter(|_| !has_succeeded(&status.post_provision)) else { return true };
    let live: Option<Vec<&Component>> = shards.iter().map(|shard| shard.live).collect();
    let Some(live) = live else { return false };
    let result = run(ctx, "postProvision", action, Labels::new(), None, &live);
    record(ctx, &mut status.post_provision, &result);
    ctx.attempt(result).is_some()
}

/// Succeeds once the member's Components may be deleted.
pub fn pre_terminate(ctx: &mut Context, cluster: &Cluster, member: &mut Member) -> Result<(), Wait> {
    let Some(actions) = member.live.first().and_then(|shard| actions_of(ctx, shard)) else { return Ok(()) };
    let is_over = has_succeeded(&member.status.pre_terminate) || member.live.iter().any(|shard| is_retired(shard));
    let Some(action) = actions.pre_terminate.as_ref().filter(|_| !is_over) else { return Ok(()) };
    let runs = |shard: &&Component| {
        pods::of_set(ctx, shard.namespace(), shard.name()).iter().any(|pod| pods::running_agent(pod).is_some())
    };
    if cluster.flag(annotation::SKIP_PRE_TERMINATE)
        || (actions.post_provision.is_some() && !has_succeeded(&member.status.post_provision))
        || !member.live.iter().any(runs)
    {
        member.status.pre_terminate = Some(ActionStatus { phase: Some(ActionPhase::Skipped), ..Default::default() });
        return Ok(());
    }
    let result = run(ctx, "preTerminate", action, Labels::new(), None, &member.live);
    record(ctx, &mut member.status.pre_terminate, &result);
    result.map_err(|wait| {
        let escape =
            format!("To delete regardless, annotate {} with {}=true.", cluster.key(), annotation::SKIP_PRE_TERMINATE);
        Wait { remedy: format!("{} {escape}", wait.remedy).trim().into(), ..wait }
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
    (status.phase, status.message) = match result {
        Ok(()) => (Some(ActionPhase::Succeeded), String::new()),
        Err(wait) if wait.reason == Reason::ActionFailed => (Some(ActionPhase::Failed), wait.message.clone()),
        Err(_) => (Some(ActionPhase::Pending), String::new()),
    };
}
