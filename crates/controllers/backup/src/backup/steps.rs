//! Runs the steps of a backup: each pod's hooks and data, and then the description that completes the backup.

use std::collections::BTreeMap;

use ashlar_api::{
    Cluster, Reason,
    backup::{Backup, BackupAction, BackupPhase, BackupPolicy, BackupStatus, Hook, SelectedTarget, TimeRange},
    keys::label,
};
use ashlar_kinds::{AnyObject, json_of};
use ashlar_protocol::backup::{ACCOUNTS_FILE, DESCRIPTION_FILE, Description, FORMAT_VERSION, Span};
use ashlar_runtime::Context;
use ashlar_shared::{accounts::backed_up, lookup, quantity};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::ObjectMeta};
use serde_json::Value;

use super::{BackupContext, passwords, pod_backup::PodBackup};
use crate::{
    catalog::{action_set, health::failed_conditions, is_continuous, paths, window},
    step::{Step, Stop},
    storage::{Access, volumes},
    time::{ceil_to_second, floor_to_second},
    worker::{Finished, agent_task, has_failed, reports, targets},
};

pub const COMPLETED: &str = "Completed";
pub const DESCRIBE: &str = "describe";

impl<'a> BackupContext<'_, 'a> {
    pub(super) fn run_steps(&mut self) -> Step {
        let set = action_set(self.ctx, self.backup)?;
        if self.has_done(DESCRIBE) {
            // A Completed backup has nothing left to do, so the workers must be gone first.
            self.workers().delete_except(self.ctx, |_| false)?;
            volumes::retain(self.ctx, self.backup.namespace(), &self.status.persistent_volume_claim_name)?;
            self.complete();
            return Ok(());
        }
        let results =
            PodBackup::all(self.backup, set).iter().map(|pod_backup| self.run_pod_steps(pod_backup)).collect();
        targets::combine(self.ctx, results)?;
        self.check_shards()?;
        passwords::save(self.ctx, self.backup, set)?;
        if self.status.is_snapshot() {
            self.await_snapshots()?;
            self.workers().delete_except(self.ctx, |_| false)?;
            self.complete();
            return Ok(());
        }
        let mut completed = BackupContext { ctx: self.ctx, backup: self.backup, status: self.status.clone() };
        completed.complete();
        let described = completed.status;
        self.describe(described, DESCRIBE)?;
        Err(self.backup.key().wait(Reason::Reconciling, "its last step is being recorded").into())
    }

    /// Whether the status records the end of this step.
    pub(super) fn has_done(&self, step: &str) -> bool {
        self.status.actions.iter().any(|action| action.name == step)
    }

    fn retries(&self) -> i32 {
        let policy = self.ctx.get::<BackupPolicy>(self.backup.namespace(), &self.backup.spec.backup_policy_name);
        policy.map_or(0, |policy| policy.spec.backoff_limit)
    }

    fn run_pod_steps(&mut self, pod_backup: &PodBackup<'a>) -> Step {
        let steps = pod_backup.set.spec.backup.clone().unwrap_or_default();
        let data = Hook { exec: None, job: steps.backup_data.map(|step| step.job) };
        let hooks = |verb, all: Vec<Hook>| all.into_iter().enumerate().map(move |(index, hook)| (verb, index, hook));
        let all = hooks("prepare", steps.pre_backup)
            .chain(hooks("backup", vec![data]))
            .chain(hooks("finish", steps.post_backup));
        for (verb, index, hook) in all {
            let name = format!("{verb}-{index}-{}", pod_backup.folder()).trim_end_matches('-').to_owned();
            if !self.has_done(&name) {
                if verb == "backup" && self.status.is_snapshot() {
                    self.take_snapshots(pod_backup, &name)?;
                } else {
                    self.run_hook(pod_backup, verb, &name, &hook)?;
                }
                // A command in a pod leaves no trace, so its end is recorded before the next step starts.
                if hook.job.is_none() {
                    return Err(self
                        .backup
                        .key()
                        .wait(Reason::Reconciling, format!("{name} is being recorded"))
                        .into());
                }
            }
        }
        Ok(())
    }

    fn run_hook(&mut self, pod_backup: &PodBackup<'a>, verb: &str, name: &str, hook: &Hook) -> Step {
        let workers = self.workers();
        let retries = self.retries();
        let mut action = BackupAction {
            name: name.into(),
            target_pod_name: pod_backup.pod.into(),
            phase: COMPLETED.into(),
            ..Default::default()
        };
        let fault = if let Some(step) = &hook.job {
            let build = |ctx: &mut Context<'a>, name: &str| {
                if pod_backup.status.is_snapshot() {
                    let worker = pod_backup.worker_spec(ctx, pod_backup.find_pod(ctx)?, step, Vec::new());
                    return worker.build_for_snapshot(ctx, pod_backup.backup, name);
                }
                let access = Access::ready(ctx, &pod_backup.status.backup_repo_name)?;
                let mut failures = workers.pods(ctx);
                failures.retain(|worker| {
                    has_failed(worker)
                        && reports::variable(worker, "DP_TARGET_RELATIVE_PATH").unwrap_or_default()
                            == pod_backup.folder()
                });
                let pod = pod_backup.find_pod_after(ctx, &failures, failures.len() as i64 >= retries.into())?;
                let mut worker = pod_backup.worker_spec(ctx, pod, step, Vec::new());
                pod_backup.equip_for_transfer(ctx, &mut worker, &access);
                worker.build(ctx, &access, workers.namespace, name)
            };
            let result = workers
                .run(self.ctx, (verb, name), retries, build)
                .map(|finished| self.record_result(&mut action, &finished));
            // A failure of the data step always fails the backup, whatever the ActionSet's onError says.
            targets::tolerate(result, if verb == "backup" { Default::default() } else { step.on_error })?
        } else if let Some(step) = &hook.exec {
            let pod = pod_backup.find_pod(self.ctx)?;
            let result = targets::execute(self.ctx, pod, step, &format!("{}/{name}", self.backup.uid()));
            action.completion_timestamp = floor_to_second(self.ctx.now());
            targets::tolerate(result, step.on_error)?
        } else {
            None
        };
        if let Some(fault) = fault {
            action.phase = "Failed".into();
            action.failure_reason = fault.to_string();
        }
        self.status.actions.push(action);
        Ok(())
    }

    /// Copies the time range, size and extras from a worker's termination message. Unreadable values are ignored.
    fn record_result(&mut self, action: &mut BackupAction, finished: &Finished) {
        let info: Value = serde_json::from_str(finished.message).unwrap_or_default();
        let time = |name: &str| info["timeRange"][name].as_str()?.parse::<Timestamp>().ok();
        let text = |value: &Value| value.as_str().map(String::from).or(value.as_number().map(ToString::to_string));
        let time_zone = text(&info["timeRange"]["timeZone"]).unwrap_or_default();
        let start = time("start").and_then(floor_to_second);
        let end = time("end").and_then(ceil_to_second);
        action.time_range =
            end.is_some().then_some(TimeRange { start: start.or(floor_to_second(finished.start)), end, time_zone });
        action.total_size = text(&info["totalSize"]).unwrap_or_default();
        action.start_timestamp = floor_to_second(finished.start);
        action.completion_timestamp = floor_to_second(finished.end);
        let mut variables = finished
            .pod
            .spec
            .iter()
            .flat_map(|spec| &spec.containers)
            .flat_map(|container| container.env.iter().flatten());
        let source = variables
            .find(|variable| variable.name == "DP_TARGET_POD_NAME")
            .and_then(|variable| variable.value.clone());
        action.action_type = "Job".into();
        action.target_pod_name = source.unwrap_or_default();
        let pairs = |extra: &Value| {
            Some(
                extra
                    .as_object()?
                    .iter()
                    .filter_map(|(name, value)| Some((name.clone(), text(value)?)))
                    .collect::<BTreeMap<_, _>>(),
            )
        };
        self.status.extras.extend(info["extras"].as_array().into_iter().flatten().filter_map(pairs));
    }

    /// Fails the backup if shards were added or removed while it ran.
    fn check_shards(&self) -> Step {
        let cluster = self.ctx.get::<Cluster>(self.backup.namespace(), self.backup.label(label::INSTANCE));
        let Some(cluster) = cluster.filter(|_| !self.backup.label(label::SHARDING).is_empty()) else { return Ok(()) };
        let shards = lookup::components(self.ctx, cluster, self.backup.label(label::SHARDING));
        let is_same =
            |target: &SelectedTarget| shards.iter().any(|shard| shard.label(label::COMPONENT) == target.target.name);
        let were_all_shards = self.status.targets.iter().any(is_same);
        let is_unchanged = shards.len() == self.status.targets.len() && self.status.targets.iter().all(is_same);
        if self.require_stable_shards(cluster).is_ok() && (is_unchanged || !were_all_shards) {
            Ok(())
        } else {
            Err(Stop::Fail(cluster.key().wait(Reason::Overtaken, "its shards changed during the backup")))
        }
    }

    /// Computes the final status from the recorded steps alone, so that the description and the status agree.
    fn complete(&mut self) {
        let steps = || self.status.actions.iter().filter(|action| action.name != DESCRIBE);
        let spans = || steps().filter_map(|action| window::span(action.time_range.as_ref()?));
        let span = spans().map(|span| span.start).min().zip(spans().map(|span| span.end).max());
        let time_zone = steps()
            .flat_map(|action| &action.time_range)
            .map(|range| range.time_zone.clone())
            .next()
            .unwrap_or_default();
        let bytes = |action: &BackupAction| quantity::whole(&Quantity(action.total_size.clone()));
        let total = steps().filter_map(bytes).reduce(u64::saturating_add);
        let end = steps().filter_map(|action| action.completion_timestamp.as_ref()).map(|time| time.0).max();
        self.status.time_range = span.map(|(start, end)| TimeRange { time_zone, ..window::range(Span { start, end }) });
        self.status.total_size = total.map(|total| total.to_string()).unwrap_or_default();
        self.end(BackupPhase::Completed, end.unwrap_or(self.ctx.now()));
    }

    /// Writes the Backup with this status into the repository, where an import finds it, and records that as `step`.
    pub(super) fn describe(&mut self, status: BackupStatus, step: &str) -> Step {
        let backup = self.backup;
        let workers = self.workers();
        let retries = self.retries();
        let build = |ctx: &mut Context<'a>, name: &str| {
            let access = Access::ready(ctx, &status.backup_repo_name)?;
            let ObjectMeta { name: own, namespace, labels, annotations, .. } = backup.metadata.clone();
            let metadata = ObjectMeta { name: own, namespace, labels, annotations, ..Default::default() };
            let mut worker = agent_task(DESCRIBE, paths::env(backup, &status, ""));
            let encryption = backup.status.as_ref().and_then(|status| status.encryption_config.as_ref());
            let accounts = backed_up::saved(ctx, backup).filter(|_| encryption.is_some());
            worker.files.extend(accounts.map(|accounts| (ACCOUNTS_FILE.into(), json_of(&accounts).to_string())));
            worker.encryption = encryption.map(|encryption| (backup.namespace(), encryption));
            let conditions = failed_conditions(&status.conditions);
            let status =
                Some(BackupStatus { progress: None, waits: Vec::new(), conditions, message: String::new(), ..status });
            let uid = backup.uid().into();
            let backup = Backup { metadata, spec: backup.spec.clone(), status }.to_json();
            let description = Description { version: FORMAT_VERSION, uid, backup };
            worker.files.insert(DESCRIPTION_FILE.into(), json_of(&description).to_string());
            worker.build(ctx, &access, workers.namespace, name)
        };
        let finished = if is_continuous(backup) {
            workers.run_until_success(self.ctx, (DESCRIBE, step), build)?
        } else {
            workers.run(self.ctx, (DESCRIBE, step), retries, build)?
        };
        let start_timestamp = floor_to_second(finished.start);
        let completion_timestamp = floor_to_second(finished.end);
        let name = step.into();
        let phase = COMPLETED.into();
        let action_type = "Job".into();
        self.status.actions.push(BackupAction {
            name,
            phase,
            action_type,
            start_timestamp,
            completion_timestamp,
            ..Default::default()
        });
        Ok(())
    }
}
