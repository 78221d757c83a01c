//! Telling running engines of new settings, one pod at a time and the leader last.
//!
//! Each pod records what its engine has been told. A step is on record before it is taken, and is then taken to its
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
/// No file can have this name.
const HASH: &str = "/";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    /// By config: its parameters, or for one without any, the digests of its files.
    told: BTreeMap<String, Labels>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pending: Option<Step>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refusal: Option<Refusal>,
}

/// One parameter, or all files.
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
        None => config.files.clone().into_iter().chain([(HASH.into(), config.config_hash.clone())]).collect(),
    }
}

impl Record {
    /// Files that a pod has no record of count as known, so that a new action does not run for nothing.
    fn of(set: &InstanceSet, pod: &Pod) -> Self {
        let mut record = if is_newly_adopted(pod) { Self::first(set) } else { Self::written(pod) };
        record.told.retain(|name, told| {
            configs(set).any(|it| it.name == *name && it.dynamic.is_none() == told.contains_key(HASH))
        });
        record.pending.take_if(|step| configs(set).all(|config| config.name != step.config));
        for config in configs(set).filter(|config| config.dynamic.is_none()) {
            record.told.entry(config.name.clone()).or_insert_with(|| wanted(config));
        }
        record
    }

    fn first(set: &InstanceSet) -> Self {
        let told = configs(set).map(|config| (config.name.clone(), wanted(config)));
        Self { told: told.filter(|(_, told)| !told.is_empty()).collect(), ..Default::default() }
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
            let told = self.told.get(&config.name).cloned().unwrap_or_default();
            let mut wanted = wanted(config);
            let step = |values| Need::Reload(Step { config: config.name.clone(), values });
            let Some(dynamic) = &config.dynamic else {
                if told != wanted {
                    return step(wanted);
                }
                continue;
            };
            for key in told.keys().filter(|key| !dynamic.values.contains_key(*key)) {
                match dynamic.defaults.get(key) {
                    Some(default) => _ = wanted.insert(key.clone(), default.clone()),
                    None => need = Need::Restart,
                }
            }
            if let Some(change) = wanted.into_iter().find(|(key, value)| told.get(key) != Some(value)) {
                return step([change].into());
            }
        }
        need
    }
}

/// What a pod that is made now reads from its files.
pub fn first_record(set: &InstanceSet) -> Option<String> {
    Record::first(set).text()
}

/// Its engine has the settings that are in force, since only a Cluster at rest is adopted.
pub fn is_newly_adopted(pod: &Pod) -> bool {
    pod.annotation(annotation::INPUTS).is_none()
}

pub fn need(set: &InstanceSet, pod: &Pod) -> Need {
    // A pod that mounts another ConfigMap will never see the files, and is out of date anyway.
    let source = |spec: Option<&'_ PodSpec>, volume: &str| {
        spec?.volumes.iter().flatten().find(|it| it.name == volume)?.config_map.as_ref().map(|it| it.name.clone())
    };
    let is_elsewhere = |it: &InstanceConfig| {
        source(pod.spec.as_ref(), &it.volume_name) != source(set.spec.template.spec.as_ref(), &it.volume_name)
    };
    if configs(set).next().is_none() || configs(set).any(is_elsewhere) {
        return Need::Nothing;
    }
    let record = Record::of(set, pod);
    let is_unable = |step: &Step| {
        let action = configs(set).find(|config| config.name == step.config).and_then(|it| it.reconfigure.as_ref());
        pods::agent_port(pod).is_none() && !action.is_some_and(|action| kbagent::has_command(pod, action))
    };
    match record.pending.clone().map_or_else(|| record.need(set), Need::Reload) {
        Need::Reload(step) if is_unable(&step) => Need::Restart,
        need => need,
    }
}

/// Returns whether pods may be recreated. Reloads come first, since a value that is refused then costs no restart.
pub fn advance(ctx: &mut Context, set: &Set) -> bool {
    let mut order: Vec<(&Replica, &Pod)> = set.wanted().filter_map(|it| Some((it, it.pod?))).collect();
    order.retain(|(_, pod)| !pod.is_terminating());
    order.sort_by_key(|(it, _)| (roles::priority(set.object, &it.role), Reverse(it.instance.ordinal)));
    let mut is_free = true;
    for (replica, pod) in order {
        let mut record = Record::of(set.object, pod);
        let step = if let Need::Reload(step) = &replica.reload { Some(step) } else { None };
        record.refusal.take_if(|refusal| Some(&refusal.step) != step);
        let mut event = None;
        // A pod that does not serve has a wait of its own, and is told when it does.
        let is_heard = || ctx.agent(pod.uid()).is_some_and(|agent| agent.report.is_some());
        if let Some(step) = step.filter(|_| is_free && pods::is_ready(pod) && (is_heard() || replica.health.is_assumed))
        {
            let result = take(ctx, set, replica, pod, step, &mut record);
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

/// Succeeds with what the engine has been told.
fn take(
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
    let standing = record.refusal.as_ref().map(refused);
    if record.pending.is_none() {
        if record.refusal.as_ref().is_none_or(|refusal| ctx.has_elapsed(refusal.last, RETRY_SECONDS)) {
            record.pending = Some(step.clone());
        }
        return Err(standing.unwrap_or_else(|| pod.key().wait(Reason::Updating, format!("it is to get {what}"))));
    }
    let told = record.told.get(&config.name).cloned().unwrap_or_default();
    match run(ctx, set, replica, pod, &config, &told, step) {
        Ok(()) => {
            let kept = if config.dynamic.is_some() { told } else { Labels::new() };
            record.told.insert(config.name, kept.into_iter().chain(step.values.clone()).collect());
            record.pending = None;
            record.refusal = None;
            Ok(what)
        }
        Err(wait) if matches!(wait.reason, Reason::ActionFailed | Reason::InvalidSpec) => {
            // A repetition that succeeded now would change the engine behind the record's back.
            ctx.plan.calls.retain(|(id, call)| id.pod_uid != pod.uid() || call.name != "reconfigure");
            let first = record.refusal.as_ref().map_or(ctx.now(), |it| it.first);
            let last = ctx.now();
            record.pending = None;
            Err(refused(record.refusal.insert(Refusal { step: step.clone(), message: wait.message, first, last })))
        }
        Err(wait) => Err(standing.unwrap_or(wait)),
    }
}

fn run(
    ctx: &mut Context,
    set: &Set,
    replica: &Replica,
    pod: &Pod,
    config: &InstanceConfig,
    told: &Labels,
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
        let only_in =
            |one: &Labels, other: &Labels| Vec::from_iter(one.keys().filter(|it| !other.contains_key(*it)).cloned());
        let updated =
            step.values.iter().filter(|(name, sum)| *name != HASH && told.get(*name).is_some_and(|old| old != *sum));
        let updated = updated.map(|(name, sum)| format!("{}:{sum}", path(name).unwrap_or(name.clone())));
        parameters.extend(labels([
            ("KB_CONFIG_FILES_CREATED", &only_in(&step.values, told).join(",")),
            ("KB_CONFIG_FILES_REMOVED", &only_in(told, &step.values).join(",")),
            ("KB_CONFIG_FILES_UPDATED", &Vec::from_iter(updated).join(",")),
        ]));
        rows.extend(rows.is_empty().then(Vec::new));
    }
    let files: Labels = config.files.iter().filter_map(|(name, sum)| Some((path(name)?, sum.clone()))).collect();
    rows.into_iter().try_for_each(|row| {
        let mut action = Action { target_pod_selector: Some(TargetPods::All), ..defined.clone() };
        let program = action.exec.iter_mut().filter(|exec| exec.command.first().is_some_and(|it| it != AGENT_PATH));
        program.for_each(|exec| exec.args.extend(row.clone()));
        let request = Request { pods: &[pod], ..set.request("reconfigure", &action, replica, parameters.clone()) };
        request.run_with(ctx, &files).map(drop)
    })
}

/// Where the agent sees a file. None if that is nowhere, or in a mount that is never refreshed.
fn mounted_path(pod: &Pod, config: &InstanceConfig, file: &str) -> Option<String> {
    let mut mounts = pods::action_container(pod)?.volume_mounts.iter().flatten();
    let mount =
        mounts.find(|it| it.name == config.volume_name && it.sub_path.is_none() && it.sub_path_expr.is_none())?;
    Some(format!("{}/{file}", mount.mount_path.trim_end_matches('/')))
}
