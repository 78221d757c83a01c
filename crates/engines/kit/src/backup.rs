//! The backup methods of a driver, as a BackupPolicyTemplate and its ActionSets.

use ashlar_agent::OperationName;
use ashlar_api::{
    backup::{
        ActionSet, ActionSetSpec, BackupPolicyTemplate, BackupPolicyTemplateSpec, BackupRetention, BackupSteps,
        BackupType, DataStep, ExecStep, Hook, JobStep, MethodBasics, MethodTemplate, Program, RestoreSteps,
        ScheduleEntry, SyncProgress, TargetTemplate, TargetVolumes,
    },
    keys::annotation,
};
use ashlar_protocol::pod::{AGENT_PATH, IMAGE_AGENT_PATH};
use serde_json::Value;

use crate::definitions::{DATA_VOLUME, PRIMARY, SECONDARY, annotations, env, strings};

const DAILY: &str = "0 18 * * *";
const HOURLY: &str = "30 * * * *";
const EVERY_MINUTE: &str = "* * * * *";
const VOLUME_SNAPSHOT: &str = "volume-snapshot";

/// How the data of one driver is backed up. The driver's `extract` sends the data, and its restorer reads it back.
pub struct BackupMethods {
    /// The driver's name.
    pub driver: &'static str,
    /// A regular expression for the ComponentDefinitions of every revision. Only those with a driver are matched.
    pub definitions: &'static str,
    /// The volume that a backup is restored into.
    pub volume: &'static str,
    /// Whether the engine has a primary. A backup is then taken from a replica, if one is ready.
    pub has_primary: bool,
    /// The name of the method for full backups.
    pub full: &'static str,
    /// The name of the method that stores what has changed since a full backup or an earlier increment.
    pub incremental: Option<&'static str>,
    /// The name of the method for logical dumps, beside a full method that copies files.
    pub dump: Option<&'static str>,
    /// The name of the method that archives the primary's WAL or binlog, for point-in-time recovery.
    pub continuous: Option<&'static str>,
    pub snapshots: Snapshots,
    /// None if a backup lacks part of the data, so that it must not replace a Cluster's volumes. Otherwise the
    /// beginnings of the names of the definitions whose components hold only what they know of that data.
    pub in_place_with: Option<&'static [&'static str]>,
    /// Whether the restorer can copy one database into a running Cluster.
    pub copies_databases: bool,
    /// A command that reads all of the data to verify a backup, for an engine that does not do so at its start.
    pub verify: &'static [&'static str],
}

/// What it takes for a snapshot of the primary's volume to hold every acknowledged write.
#[derive(Clone, Copy, PartialEq)]
pub enum Snapshots {
    /// No one volume has the data.
    Unsupported,
    /// Nothing, since a write is on disk before it is acknowledged.
    AtAnyTime,
    AfterFlush,
}

#[derive(Clone, Copy)]
enum Method {
    Full,
    Incremental,
    Dump,
    Continuous,
    Snapshot,
}

impl BackupMethods {
    /// An engine without a primary that has only full backups.
    pub const fn new(driver: &'static str, definitions: &'static str, full: &'static str) -> Self {
        Self {
            driver,
            definitions,
            volume: DATA_VOLUME,
            has_primary: false,
            full,
            incremental: None,
            dump: None,
            continuous: None,
            snapshots: Snapshots::Unsupported,
            in_place_with: None,
            copies_databases: false,
            verify: &[],
        }
    }

    /// The full method comes first, which makes it the default.
    fn methods(&self) -> impl Iterator<Item = (&'static str, Method)> {
        let all = [
            (Some(self.full), Method::Full),
            (self.continuous, Method::Continuous),
            (self.incremental, Method::Incremental),
            (self.dump, Method::Dump),
            ((self.snapshots != Snapshots::Unsupported).then_some(VOLUME_SNAPSHOT), Method::Snapshot),
        ];
        all.into_iter().filter_map(|(name, method)| Some((name?, method)))
    }

    pub(crate) fn policy_template(&self) -> BackupPolicyTemplate {
        let schedule = |(name, method)| match method {
            Method::Full => Some(disabled_schedule(name, DAILY)),
            Method::Incremental => Some(disabled_schedule(name, HOURLY)),
            Method::Continuous => Some(disabled_schedule(name, EVERY_MINUTE)),
            Method::Dump | Method::Snapshot => None,
        };
        let (role, fallback_role) = if self.has_primary { (SECONDARY, PRIMARY) } else { ("", "") };
        let spec = BackupPolicyTemplateSpec {
            comp_defs: vec![self.definitions.into()],
            target: Some(TargetTemplate {
                role: role.into(),
                fallback_role: fallback_role.into(),
                ..Default::default()
            }),
            backup_methods: self.methods().map(|(name, method)| self.method_template(name, method)).collect(),
            schedules: self.methods().filter_map(schedule).collect(),
            retention_policy: Some(BackupRetention::RetainLatestBackup),
            backoff_limit: 2,
            ..Default::default()
        };
        BackupPolicyTemplate::new(&format!("ashlar-{}", self.driver), spec)
    }

    pub(crate) fn action_sets(&self) -> Vec<ActionSet> {
        self.methods().map(|(name, method)| self.action_set(name, method)).collect()
    }

    fn method_template(&self, name: &str, method: Method) -> MethodTemplate {
        let basics = MethodBasics {
            name: name.into(),
            action_set_name: self.action_set_name(name),
            compatible_method: if matches!(method, Method::Incremental) { self.full.into() } else { String::new() },
            snapshot_volumes: matches!(method, Method::Snapshot),
            target_volumes: Some(TargetVolumes { volumes: vec![self.volume.into()], ..Default::default() }),
            ..Default::default()
        };
        let target = matches!(method, Method::Continuous | Method::Snapshot)
            .then(|| TargetTemplate { role: PRIMARY.into(), ..Default::default() });
        MethodTemplate { basics, target, ..Default::default() }
    }

    fn action_set_name(&self, method: &str) -> String {
        format!("ashlar-{}-{method}", self.driver)
    }

    fn action_set(&self, name: &str, method: Method) -> ActionSet {
        let (backup_type, backup) = match method {
            Method::Full => (BackupType::Full, worker_steps(&["take"], None)),
            Method::Incremental => (BackupType::Incremental, worker_steps(&["take"], None)),
            // A dump does not give back every value exactly, so the log must not be applied to one.
            Method::Dump => (BackupType::Selective, worker_steps(&["take", "--dump"], None)),
            Method::Continuous => {
                let progress = SyncProgress { enabled: true, interval_seconds: 30 };
                (BackupType::Continuous, worker_steps(&["archive"], Some(progress)))
            }
            Method::Snapshot => (BackupType::Full, self.snapshot_steps()),
        };
        let is_continuous = backup_type == BackupType::Continuous;
        let restore = RestoreSteps {
            prepare_data: Some(job("$(ENGINE_IMAGE)", &[AGENT_PATH, "worker", "restore", self.driver])),
            // The worker of an incremental backup reads its whole chain.
            base_backup_required: backup_type != BackupType::Incremental,
            ..Default::default()
        };
        let spec = ActionSetSpec {
            backup_type,
            env: Vec::from_iter(is_continuous.then(|| env("DP_ARCHIVE_INTERVAL", "10s"))),
            backup: Some(backup),
            restore: Some(restore),
            ..Default::default()
        };
        let json = |words: &[&str]| Value::from(words).to_string();
        let optional = [
            (annotation::SKIPS_BASE, is_continuous.then(|| "true".into())),
            (annotation::VERIFY_COMMAND, (!is_continuous && !self.verify.is_empty()).then(|| json(self.verify))),
            (annotation::RESTORES_IN_PLACE, self.in_place_with.map(json)),
            (annotation::RESTORES_DATABASE, self.copies_databases.then(|| "true".into())),
        ];
        let mut marks = annotations([(annotation::RESTORES_ONE, "true")]);
        marks.extend(optional.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
        let mut set = ActionSet::new(&self.action_set_name(name), spec);
        set.metadata.annotations = Some(marks);
        set
    }

    fn snapshot_steps(&self) -> BackupSteps {
        let command = strings(&[AGENT_PATH, "driver", &OperationName::Flush.to_string()]);
        let flush = Hook { exec: Some(ExecStep { command, ..Default::default() }), job: None };
        let pre_backup = Vec::from_iter((self.snapshots == Snapshots::AfterFlush).then_some(flush));
        BackupSteps { pre_backup, ..Default::default() }
    }
}

fn worker_steps(task: &[&str], sync_progress: Option<SyncProgress>) -> BackupSteps {
    let job = job("$(ASHLAR_IMAGE)", &[&[IMAGE_AGENT_PATH, "worker"], task].concat());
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
