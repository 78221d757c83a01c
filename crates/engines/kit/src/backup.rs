//! The backup methods of a driver, as a BackupPolicyTemplate and its ActionSets.

use ashlar_api::{
    backup::{
        ActionSet, ActionSetSpec, BackupPolicyTemplate, BackupPolicyTemplateSpec, BackupRetention, BackupSteps,
        BackupType, DataStep, JobStep, MethodBasics, MethodTemplate, Program, RestoreSteps, ScheduleEntry,
        SyncProgress, TargetTemplate, TargetVolumes,
    },
    keys::annotation,
};
use ashlar_protocol::pod::{AGENT_PATH, IMAGE_AGENT_PATH};
use serde_json::Value;

use crate::definitions::{DATA_VOLUME, PRIMARY, annotations, env, strings};

const DAILY: &str = "0 18 * * *";
const EVERY_MINUTE: &str = "* * * * *";

/// How the data of one driver is backed up. The driver's `extract` sends the data, and its restorer reads it back.
#[derive(Default)]
pub struct BackupMethods {
    /// The driver's name.
    pub driver: &'static str,
    /// A regular expression for the ComponentDefinitions of every revision. Only those with a driver are matched.
    pub definitions: &'static str,
    /// The role of the pod that a full backup is taken from. Empty for any pod.
    pub role: &'static str,
    /// The role to use when no pod has `role`.
    pub fallback_role: &'static str,
    /// The name of the method for full backups.
    pub full: &'static str,
    /// The name of the method that archives the primary's WAL or binlog, for point-in-time recovery.
    pub continuous: Option<&'static str>,
    /// A command that reads all of the data to verify a backup, for an engine that does not do so at its start.
    pub verify: &'static [&'static str],
}

impl BackupMethods {
    pub(crate) fn policy_template(&self) -> BackupPolicyTemplate {
        let mut backup_methods = vec![self.method(self.full)];
        let mut schedules = vec![disabled_schedule(self.full, DAILY)];
        if let Some(name) = self.continuous {
            let target = TargetTemplate { role: PRIMARY.into(), ..Default::default() };
            backup_methods.push(MethodTemplate { target: Some(target), ..self.method(name) });
            schedules.push(disabled_schedule(name, EVERY_MINUTE));
        }
        let target =
            TargetTemplate { role: self.role.into(), fallback_role: self.fallback_role.into(), ..Default::default() };
        let spec = BackupPolicyTemplateSpec {
            comp_defs: vec![self.definitions.into()],
            target: Some(target),
            backup_methods,
            schedules,
            retention_policy: Some(BackupRetention::RetainLatestBackup),
            backoff_limit: 2,
            ..Default::default()
        };
        BackupPolicyTemplate::new(&format!("ashlar-{}", self.driver), spec)
    }

    pub(crate) fn action_sets(&self) -> Vec<ActionSet> {
        let continuous = self.continuous.map(|name| self.continuous_action_set(name));
        [self.full_action_set()].into_iter().chain(continuous).collect()
    }

    fn method(&self, name: &str) -> MethodTemplate {
        let basics = MethodBasics {
            name: name.into(),
            action_set_name: self.action_set_name(name),
            target_volumes: Some(TargetVolumes { volumes: vec![DATA_VOLUME.into()], ..Default::default() }),
            ..Default::default()
        };
        MethodTemplate { basics, ..Default::default() }
    }

    fn action_set_name(&self, method: &str) -> String {
        format!("ashlar-{}-{method}", self.driver)
    }

    fn full_action_set(&self) -> ActionSet {
        let spec = ActionSetSpec {
            backup_type: BackupType::Full,
            backup: Some(backup_steps("take", None)),
            restore: Some(self.restore_steps()),
            ..Default::default()
        };
        let mut set = ActionSet::new(&self.action_set_name(self.full), spec);
        let mut marks = annotations([(annotation::RESTORES_ONE, "true")]);
        if !self.verify.is_empty() {
            marks.insert(annotation::VERIFY_COMMAND.into(), Value::from(self.verify).to_string());
        }
        set.metadata.annotations = Some(marks);
        set
    }

    fn continuous_action_set(&self, method: &str) -> ActionSet {
        let spec = ActionSetSpec {
            backup_type: BackupType::Continuous,
            env: vec![env("DP_ARCHIVE_INTERVAL", "10s")],
            backup: Some(backup_steps("archive", Some(SyncProgress { enabled: true, interval_seconds: 30 }))),
            restore: Some(self.restore_steps()),
            ..Default::default()
        };
        let mut set = ActionSet::new(&self.action_set_name(method), spec);
        set.metadata.annotations =
            Some(annotations([(annotation::RESTORES_ONE, "true"), (annotation::SKIPS_BASE, "true")]));
        set
    }

    fn restore_steps(&self) -> RestoreSteps {
        let restore = job("$(ENGINE_IMAGE)", &[AGENT_PATH, "worker", "restore", self.driver]);
        RestoreSteps { prepare_data: Some(restore), base_backup_required: true, ..Default::default() }
    }
}

fn backup_steps(task: &str, sync_progress: Option<SyncProgress>) -> BackupSteps {
    let job = job("$(ASHLAR_IMAGE)", &[IMAGE_AGENT_PATH, "worker", task]);
    BackupSteps { backup_data: Some(DataStep { job, sync_progress }), ..Default::default() }
}

fn job(image: &str, command: &[&str]) -> JobStep {
    JobStep { program: Program { image: image.into(), command: strings(command) }, ..Default::default() }
}

fn disabled_schedule(method: &str, cron_expression: &str) -> ScheduleEntry {
    ScheduleEntry {
        backup_method: method.into(),
        cron_expression: cron_expression.into(),
        enabled: Some(false),
        retention_period: "7d".into(),
        ..Default::default()
    }
}
