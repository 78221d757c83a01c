//! The steps of a backup: for each pod its hooks and its data, and then the description that makes it whole.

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

use super::{
    Step, Stop, Subject, action_set,
    part::{Part, paths},
    passwords, reports,
    repository::Access,
    targets, volumes, whole, whole_after, window,
    worker::{Finished, chore, has_failed},
};

const COMPLETED: &str = "Completed";
pub const DESCRIBE: &str = "describe";

impl<'a> Subject<'_, 'a> {
    pub(super) fn take(&mut self) -> Step {
        let set = action_set(self.ctx, self.backup)?;
        if self.has_done(DESCRIBE) {
            // Completed means that nothing more is to come, not even a pod's end.
            self.crew().dismiss(self.ctx, |_| false)?;
            volumes::retain(self.ctx, self.backup.namespace(), &self.status.persistent_volume_claim_name)?;
            self.complete();
            return Ok(());
        }
        let results = Part::all(self.backup, set).iter().map(|part| self.take_part(part)).collect();
        targets::combine(self.ctx, results)?;
        self.check_shards()?;
        passwords::save(self.ctx, self.backup, set)?;
        let mut whole = Subject { ctx: self.ctx, backup: self.backup, status: self.status.clone() };
        whole.complete();
        let described = whole.status;
        self.describe(described, DESCRIBE)?;
        Err(self.backup.key().wait(Reason::Reconciling, "its last step is being recorded").into())
    }

    pub(super) fn has_done(&self, step: &str) -> bool {
        self.status.actions.iter().any(|action| action.name == step)
    }

    fn retries(&self) -> i32 {
        let policy = self.ctx.get::<BackupPolicy>(self.backup.namespace(), &self.backup.spec.backup_policy_name);
        policy.map_or(0, |policy| policy.spec.backoff_limit)
    }

    fn take_part(&mut self, part: &Part<'a>) -> Step {
        let steps = part.set.spec.backup.clone().unwrap_or_default();
        let data = Hook { exec: None, job: steps.backup_data.map(|step| step.job) };
        let hooks = |verb, all: Vec<Hook>| all.into_iter().enumerate().map(move |(index, hook)| (verb, index, hook));
        let all = hooks("prepare", steps.pre_backup)
            .chain(hooks("backup", vec![data]))
            .chain(hooks("finish", steps.post_backup));
        for (verb, index, hook) in all {
            let name = format!("{verb}-{index}-{}", part.folder()).trim_end_matches('-').to_owned();
            if !self.has_done(&name) {
                self.run_hook(part, verb, &name, &hook)?;
                // A command in a pod leaves no trace, so it is on record before the next step begins.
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

    fn run_hook(&mut self, part: &Part<'a>, verb: &str, name: &str, hook: &Hook) -> Step {
        let crew = self.crew();
        let retries = self.retries();
        let mut action = BackupAction {
            name: name.into(),
            target_pod_name: part.pod.into(),
            phase: COMPLETED.into(),
            ..Default::default()
        };
        let fault = if let Some(step) = &hook.job {
            let build = |ctx: &mut Context<'a>, name: &str| {
                let access = Access::ready(ctx, &part.status.backup_repo_name)?;
                let mut failures = crew.pods(ctx);
                failures.retain(|it| {
                    has_failed(it)
                        && reports::variable(it, "DP_TARGET_RELATIVE_PATH").unwrap_or_default() == part.folder()
                });
                let pod = part.find_pod_after(ctx, &failures, failures.len() as i64 >= retries.into())?;
                part.blueprint(ctx, pod, step, Vec::new()).build(ctx, &access, crew.namespace, name)
            };
            let result =
                crew.run(self.ctx, (verb, name), retries, build).map(|finished| self.note(&mut action, &finished));
            // Without its data it is no backup, whatever the ActionSet says.
            targets::tolerate(result, if verb == "backup" { Default::default() } else { step.on_error })?
        } else if let Some(step) = &hook.exec {
            let pod = part.find_pod(self.ctx)?;
            let result = targets::execute(self.ctx, pod, step, &format!("{}/{name}", self.backup.uid()));
            action.completion_timestamp = whole(self.ctx.now());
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

    /// Takes in what a worker has said of its backup, as far as that makes sense.
    fn note(&mut self, action: &mut BackupAction, finished: &Finished) {
        let info: Value = serde_json::from_str(finished.message).unwrap_or_default();
        let time = |name: &str| info["timeRange"][name].as_str()?.parse::<Timestamp>().ok();
        let text = |value: &Value| value.as_str().map(String::from).or(value.as_number().map(ToString::to_string));
        let time_zone = text(&info["timeRange"]["timeZone"]).unwrap_or_default();
        let start = time("start").and_then(whole);
        let end = time("end").and_then(whole_after);
        action.time_range =
            end.is_some().then_some(TimeRange { start: start.or(whole(finished.start)), end, time_zone });
        action.total_size = text(&info["totalSize"]).unwrap_or_default();
        action.start_timestamp = whole(finished.start);
        action.completion_timestamp = whole(finished.end);
        let mut variables =
            finished.pod.spec.iter().flat_map(|it| &it.containers).flat_map(|it| it.env.iter().flatten());
        let source = variables.find(|it| it.name == "DP_TARGET_POD_NAME").and_then(|it| it.value.clone());
        action.action_type = "Job".into();
        action.target_pod_name = source.unwrap_or_default();
        let pairs = |extra: &Value| {
            Some(
                extra
                    .as_object()?
                    .iter()
                    .filter_map(|(name, it)| Some((name.clone(), text(it)?)))
                    .collect::<BTreeMap<_, _>>(),
            )
        };
        self.status.extras.extend(info["extras"].as_array().into_iter().flatten().filter_map(pairs));
    }

    fn check_shards(&self) -> Step {
        let cluster = self.ctx.get::<Cluster>(self.backup.namespace(), self.backup.label(label::INSTANCE));
        let Some(cluster) = cluster.filter(|_| !self.backup.label(label::SHARDING).is_empty()) else { return Ok(()) };
        let shards = lookup::components(self.ctx, cluster, self.backup.label(label::SHARDING));
        let is_same =
            |target: &SelectedTarget| shards.iter().any(|it| it.label(label::COMPONENT) == target.target.name);
        let were_all_shards = self.status.targets.iter().any(is_same);
        let is_unchanged = shards.len() == self.status.targets.len() && self.status.targets.iter().all(is_same);
        match self.await_shards(cluster).is_ok() && (is_unchanged || !were_all_shards) {
            true => Ok(()),
            false => Err(Stop::Fail(cluster.key().wait(Reason::Overtaken, "its shards changed during the backup"))),
        }
    }

    /// It follows from the steps alone, so the description and the status say the same.
    fn complete(&mut self) {
        let steps = || self.status.actions.iter().filter(|action| action.name != DESCRIBE);
        let spans = || steps().filter_map(|action| window::span(action.time_range.as_ref()?));
        let span = spans().map(|it| it.start).min().zip(spans().map(|it| it.end).max());
        let time_zone = steps().flat_map(|it| &it.time_range).map(|it| it.time_zone.clone()).next().unwrap_or_default();
        let bytes = |action: &BackupAction| quantity::whole(&Quantity(action.total_size.clone()));
        let total = steps().filter_map(bytes).reduce(u64::saturating_add);
        let end = steps().filter_map(|action| action.completion_timestamp.as_ref()).map(|time| time.0).max();
        self.status.time_range = span.map(|(start, end)| TimeRange { time_zone, ..window::range(Span { start, end }) });
        self.status.total_size = total.map(|total| total.to_string()).unwrap_or_default();
        self.end(BackupPhase::Completed, end.unwrap_or(self.ctx.now()));
    }

    pub(super) fn describe(&mut self, status: BackupStatus, step: &str) -> Step {
        let backup = self.backup;
        let crew = self.crew();
        let retries = self.retries();
        let build = |ctx: &mut Context<'a>, name: &str| {
            let access = Access::ready(ctx, &status.backup_repo_name)?;
            let ObjectMeta { name: own, namespace, labels, annotations, .. } = backup.metadata.clone();
            let metadata = ObjectMeta { name: own, namespace, labels, annotations, ..Default::default() };
            let mut worker = chore(DESCRIBE, paths(backup, &status, ""));
            let encryption = backup.status.as_ref().and_then(|status| status.encryption_config.as_ref());
            let accounts = backed_up::saved(ctx, backup).filter(|_| encryption.is_some());
            worker.files.extend(accounts.map(|accounts| (ACCOUNTS_FILE.into(), json_of(&accounts).to_string())));
            worker.encryption = encryption.map(|it| (backup.namespace(), it));
            let conditions = super::proof::objections(&status.conditions);
            let status = Some(BackupStatus { waits: Vec::new(), conditions, message: String::new(), ..status });
            let uid = backup.uid().into();
            let backup = Backup { metadata, spec: backup.spec.clone(), status }.to_json();
            let description = Description { version: FORMAT_VERSION, uid, backup };
            worker.files.insert(DESCRIPTION_FILE.into(), json_of(&description).to_string());
            worker.build(ctx, &access, crew.namespace, name)
        };
        let finished = match super::is_log(backup) {
            true => crew.insist(self.ctx, (DESCRIBE, step), build)?,
            false => crew.run(self.ctx, (DESCRIBE, step), retries, build)?,
        };
        let start_timestamp = whole(finished.start);
        let completion_timestamp = whole(finished.end);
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
