//! Gives running engines new settings, one pod at a time and the leader last.
//!
//! Each pod records the settings that its engine has. A step is on record before it is taken, and is then taken to its
//! end whatever the spec says by then, so the record is never wrong.

use std::{cmp::Reverse, collections::BTreeMap};

use ashlar_api::{Action, InstanceConfig, InstanceSet, Reason, TargetPods, Wait, keys::annotation};
use ashlar_kinds::{AnyObject, Labels, json_of, labels};
use ashlar_protocol::pod::{AGENT_PATH, env};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{
    action::{self, Request},
    kbagent, pods,
};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Replica, Set, roles};

const RETRY_SECONDS: i64 = 15;
/// How long a refusal holds up other updates: enough for the last good files to return.
const HOLD_SECONDS: i64 = 30;
/// The key under which a config's own hash is recorded. No file can have this name.
const HASH_KEY: &str = "/";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    /// What the engine has of each config: its parameters or, if it has none, the digests of its files.
    #[serde(rename = "told")]
    applied: BTreeMap<String, Labels>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pending: Option<Step>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refusal: Option<Refusal>,
}

/// One reload: of one parameter, or of all files of a config.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Step {
    config: String,
    values: Labels,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Refusal {
    step: Step,
    message: String,
    first: Timestamp,
    last: Timestamp,
}

#[derive(Clone, Default, PartialEq)]
pub enum Need {
    #[default]
    Nothing,
    Reload(Step),
    Restart,
}

fn configs(set: &InstanceSet) -> impl Iterator<Item = &InstanceConfig> {
    set.spec.configs.iter().filter(|config| config.reconfigure.is_some())
}

fn wanted(config: &InstanceConfig) -> Labels {
    match &config.dynamic {
        Some(dynamic) => dynamic.values.clone(),
        None => config.files.clone().into_iter().chain([(HASH_KEY.into(), config.config_hash.clone())]).collect(),
    }
}

impl Record {
    /// Files that a pod has no record of count as known, so that a new action does not run for nothing.
    fn of(set: &InstanceSet, pod: &Pod) -> Self {
        let mut record = if is_newly_adopted(pod) { Self::first(set) } else { Self::written(pod) };
        record.applied.retain(|name, applied| {
            configs(set)
                .any(|config| config.name == *name && config.dynamic.is_none() == applied.contains_key(HASH_KEY))
        });
        record.pending.take_if(|step| configs(set).all(|config| config.name != step.config));
        for config in configs(set).filter(|config| config.dynamic.is_none()) {
            record.applied.entry(config.name.clone()).or_insert_with(|| wanted(config));
        }
        record
    }

    fn first(set: &InstanceSet) -> Self {
        let applied = configs(set).map(|config| (config.name.clone(), wanted(config)));
        Self { applied: applied.filter(|(_, applied)| !applied.is_empty()).collect(), ..Default::default() }
    }

    fn written(pod: &Pod) -> Self {
        pod.annotation(annotation::RELOADS).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    fn text(&self) -> Option<String> {
        (*self != Self::default()).then(|| json_of(self).to_string())
    }

    fn need(&self, set: &InstanceSet) -> Need {
        let mut need = Need::Nothing;
        for config in configs(set) {
            let applied = self.applied.get(&config.name).cloned().unwrap_or_default();
            let mut wanted = wanted(config);
            let step = |values| Need::Reload(Step { config: config.name.clone(), values });
            let Some(dynamic) = &config.dynamic else {
                if applied != wanted {
                    return step(wanted);
                }
                continue;
            };
            for key in applied.keys().filter(|key| !dynamic.values.contains_key(*key)) {
                match dynamic.defaults.get(key) {
                    Some(default) => _ = wanted.insert(key.clone(), default.clone()),
                    None => need = Need::Restart,
                }
            }
            if let Some(change) = wanted.into_iter().find(|(key, value)| applied.get(key) != Some(value)) {
                return step([change].into());
            }
        }
        need
    }
}

/// The record of a pod that is created now, whose engine reads the current files.
pub fn first_record(set: &InstanceSet) -> Option<String> {
    Record::first(set).text()
}

/// Such a pod's engine has the current settings, since only a Cluster at rest is adopted.
pub fn is_newly_adopted(pod: &Pod) -> bool {
    pod.annotation(annotation::INPUTS).is_none()
}

pub fn need(set: &InstanceSet, pod: &Pod) -> Need {
    // A pod that mounts another ConfigMap will never see the files, and is out of date anyway.
    let source = |spec: Option<&'_ PodSpec>, volume: &str| {
        spec?
            .volumes
            .iter()
            .flatten()
            .find(|mounted| mounted.name == volume)?
            .config_map
            .as_ref()
            .map(|source| source.name.clone())
    };
    let is_elsewhere = |config: &InstanceConfig| {
        source(pod.spec.as_ref(), &config.volume_name) != source(set.spec.template.spec.as_ref(), &config.volume_name)
    };
    if configs(set).next().is_none() || configs(set).any(is_elsewhere) {
        return Need::Nothing;
    }
    let record = Record::of(set, pod);
    let is_unable = |step: &Step| {
        let action =
            configs(set).find(|config| config.name == step.config).and_then(|config| config.reconfigure.as_ref());
        pods::agent_port(pod).is_none() && !action.is_some_and(|action| kbagent::has_command(pod, action))
    };
    match record.pending.clone().map_or_else(|| record.need(set), Need::Reload) {
        Need::Reload(step) if is_unable(&step) => Need::Restart,
        need => need,
    }
}

/// Returns whether pods may be recreated. Reloads come first, since a value that is refused then costs no restart.
pub fn advance(ctx: &mut Context, set: &Set) -> bool {
    let mut order: Vec<(&Replica, &Pod)> = set.wanted().filter_map(|replica| Some((replica, replica.pod?))).collect();
    order.retain(|(_, pod)| !pod.is_terminating());
    order.sort_by_key(|(replica, _)| (roles::priority(set.object, &replica.role), Reverse(replica.instance.ordinal)));
    let mut is_free = true;
    for (replica, pod) in order {
        let mut record = Record::of(set.object, pod);
        let step = if let Need::Reload(step) = &replica.reload { Some(step) } else { None };
        record.refusal.take_if(|refusal| Some(&refusal.step) != step);
        let mut event = None;
        // A pod that does not serve has a wait of its own, and is reloaded when it does.
        let has_reported = || ctx.agent(pod.uid()).is_some_and(|agent| agent.report.is_some());
        if let Some(step) =
            step.filter(|_| is_free && pods::is_ready(pod) && (has_reported() || replica.health.is_assumed))
        {
            let result = take_step(ctx, set, replica, pod, step, &mut record);
            event =
                ctx.attempt(result).map(|what| Event::normal("Reloaded", format!("gave pod {} {what}", pod.name())));
            is_free = record.refusal.as_ref().is_some_and(|refusal| ctx.has_elapsed(refusal.first, HOLD_SECONDS));
        }
        if record != Record::written(pod) {
            let metadata = json!({"annotations": {annotation::RELOADS: record.text()}});
            ctx.patch(pod, json!({"metadata": metadata}), event);
        }
    }
    is_free
}

/// Once the step is complete, returns a description of what the engine was given.
fn take_step(
    ctx: &mut Context,
    set: &Set,
    replica: &Replica,
    pod: &Pod,
    step: &Step,
    record: &mut Record,
) -> Result<String, Wait> {
    let config = configs(set.object).find(|config| config.name == step.config).cloned().unwrap_or_default();
    let name = step.values.keys().next().filter(|_| config.dynamic.is_some());
    let what = name.map_or_else(|| format!("the new files of {}", config.name), |name| format!("a new {name}"));
    let refused = |refusal: &Refusal| {
        let wait = pod.key().wait(Reason::ParameterRejected, format!("it does not take {what}: {}", refusal.message));
        wait.with_remedy("Correct the setting. The action is repeated.")
    };
    let earlier_refusal = record.refusal.as_ref().map(refused);
    if record.pending.is_none() {
        if record.refusal.as_ref().is_none_or(|refusal| ctx.has_elapsed(refusal.last, RETRY_SECONDS)) {
            record.pending = Some(step.clone());
        }
        return Err(earlier_refusal.unwrap_or_else(|| pod.key().wait(Reason::Updating, format!("it is to get {what}"))));
    }
    let applied = record.applied.get(&config.name).cloned().unwrap_or_default();
    match run(ctx, set, replica, pod, &config, &applied, step) {
        Ok(()) => {
            let kept = if config.dynamic.is_some() { applied } else { Labels::new() };
            record.applied.insert(config.name, kept.into_iter().chain(step.values.clone()).collect());
            record.pending = None;
            record.refusal = None;
            Ok(what)
        }
        Err(wait) if matches!(wait.reason, Reason::ActionFailed | Reason::InvalidSpec) => {
            // A repetition that succeeded now would change the engine behind the record's back.
            ctx.plan.calls.retain(|(id, call)| id.pod_uid != pod.uid() || call.name != "reconfigure");
            let first = record.refusal.as_ref().map_or(ctx.now(), |refusal| refusal.first);
            let last = ctx.now();
            record.pending = None;
            Err(refused(record.refusal.insert(Refusal { step: step.clone(), message: wait.message, first, last })))
        }
        Err(wait) => Err(earlier_refusal.unwrap_or(wait)),
    }
}

fn run(
    ctx: &mut Context,
    set: &Set,
    replica: &Replica,
    pod: &Pod,
    config: &InstanceConfig,
    applied: &Labels,
    step: &Step,
) -> Result<(), Wait> {
    let defined = config.reconfigure.clone().unwrap_or_default();
    if matches!(action::selector(&defined), (Some(TargetPods::Role), role) if role != replica.role) {
        return Ok(());
    }
    let path = |name: &str| mounted_path(pod, config, name);
    let mut parameters = config.parameters.clone();
    let mut rows = config.reconfigure_args.clone();
    if let Some((name, value)) = step.values.first_key_value().filter(|_| config.dynamic.is_some()) {
        parameters.extend(labels([(env::PARAMETER_NAME, name), (env::PARAMETER_VALUE, value)]));
        rows = vec![vec![name.clone(), value.clone()]];
    } else {
        let only_in = |one: &Labels, other: &Labels| {
            Vec::from_iter(one.keys().filter(|name| !other.contains_key(*name)).cloned())
        };
        let updated = step
            .values
            .iter()
            .filter(|(name, sum)| *name != HASH_KEY && applied.get(*name).is_some_and(|old| old != *sum));
        let updated = updated.map(|(name, sum)| format!("{}:{sum}", path(name).unwrap_or(name.clone())));
        parameters.extend(labels([
            ("KB_CONFIG_FILES_CREATED", &only_in(&step.values, applied).join(",")),
            ("KB_CONFIG_FILES_REMOVED", &only_in(applied, &step.values).join(",")),
            ("KB_CONFIG_FILES_UPDATED", &Vec::from_iter(updated).join(",")),
        ]));
        if rows.is_empty() {
            rows.push(Vec::new());
        }
    }
    let files: Labels = config.files.iter().filter_map(|(name, sum)| Some((path(name)?, sum.clone()))).collect();
    rows.into_iter().try_for_each(|row| {
        let mut action = Action { target_pod_selector: Some(TargetPods::All), ..defined.clone() };
        let program =
            action.exec.iter_mut().filter(|exec| exec.command.first().is_some_and(|program| program != AGENT_PATH));
        program.for_each(|exec| exec.args.extend(row.clone()));
        let request = Request { pods: &[pod], ..set.request("reconfigure", &action, replica, parameters.clone()) };
        request.run_with(ctx, &files).map(drop)
    })
}

/// Where the agent sees a file. None if that is nowhere, or in a mount that is never refreshed.
fn mounted_path(pod: &Pod, config: &InstanceConfig, file: &str) -> Option<String> {
    let mut mounts = pods::action_container(pod)?.volume_mounts.iter().flatten();
    let mount = mounts
        .find(|mount| mount.name == config.volume_name && mount.sub_path.is_none() && mount.sub_path_expr.is_none())?;
    Some(format!("{}/{file}", mount.mount_path.trim_end_matches('/')))
}
