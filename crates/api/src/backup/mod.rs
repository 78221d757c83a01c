//! The `dataprotection.kubeblocks.io` kinds: backups, their repositories, policies and schedules, and restores.

mod actions;
mod policy;
mod repository;
mod restore;
mod snapshot;

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::ObjectReference,
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};

pub use self::{actions::*, policy::*, repository::*, restore::*, snapshot::*};
use crate::{Required, Wait, operations::NamedValue, parameters::ComponentParameterSpec};

pub const GROUP: &str = "dataprotection.kubeblocks.io";

api_enums! {
    #[derive(Default)]
    pub enum BackupPhase {
        /// The backup is complete, or archiving has ended.
        Completed,
        /// The Backup is being deleted.
        Deleting,
        /// The backup has failed, and its files are removed.
        Failed,
        /// Treated like `Running`. Ashlar never sets it.
        InProgress,
        /// The backup has not started.
        #[default]
        New,
        /// The backup is being taken, or WAL or binlog is being archived.
        Running,
    }
}

fn delete() -> String {
    "Delete".into()
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "Backup", namespaced)]
    #[kube(status = "BackupStatus", category = "kubeblocks")]
    #[kube(doc = "One backup, or a continuous archive of WAL or binlog.")]
    #[kube(printcolumn = r#"{"name": "METHOD", "type": "string", "jsonPath": ".spec.backupMethod"}"#)]
    #[kube(printcolumn = r#"{"name": "REPO", "type": "string", "jsonPath": ".status.backupRepoName"}"#)]
    #[kube(printcolumn = r#"{"name": "TOTAL-SIZE", "type": "string", "jsonPath": ".status.totalSize"}"#)]
    #[kube(printcolumn = r#"{"name": "UNTIL", "type": "string", "jsonPath": ".status.timeRange.end"}"#)]
    pub struct BackupSpec {
        /// The name of one of the BackupPolicy's methods.
        pub backup_method: Required<String>,
        /// The BackupPolicy, in the same namespace, that says what to back up and where to.
        pub backup_policy_name: Required<String>,
        /// What deleting this Backup does to its files: `Delete` removes them, and `Retain` leaves them.
        #[serde(default = "delete")]
        pub deletion_policy: Required<String>,
        /// Parameters for the method's ActionSet, which must list them in `withParameters`.
        pub parameters: Vec<NamedValue>,
        /// For an incremental or differential backup, the Backup to build on. Defaults to the latest that fits.
        pub parent_backup_name: String,
        /// How long to keep the backup, such as `12h`, `7d` or `1y6mo`. By default it never expires. An expired backup
        /// stays while another needs it.
        pub retention_period: String,
    }

    pub struct BackupStatus {
        /// The steps that have finished.
        pub actions: Vec<BackupAction>,
        /// A copy of the method as it was when the backup started.
        pub backup_method: Option<BackupMethod>,
        /// The BackupRepo that holds the files.
        pub backup_repo_name: String,
        /// For an incremental or differential backup, the full Backup at the start of its chain.
        pub base_backup_name: String,
        /// The Cluster's settings, oldest first. A continuous Backup gains an entry with each change.
        pub cluster_history: Vec<ClusterRecord>,
        /// When the backup completed or failed.
        pub completion_timestamp: Option<Time>,
        /// `Ready`. Where they apply, also `Verified`, `Intact`, `Flushed` and `Notice`.
        pub conditions: Vec<Condition>,
        /// The times for which a restore has found the archived WAL or binlog damaged.
        pub damaged_ranges: Vec<TimeRange>,
        /// What last kept the Backup from being deleted.
        pub deletion_failure_reason: String,
        /// How long the backup took, in seconds, such as `42s`.
        pub duration: String,
        /// The passphrase with which the files are encrypted, if they are.
        pub encryption_config: Option<Encryption>,
        /// When the retention period ends.
        pub expiration: Option<Time>,
        /// Values that the backup's steps reported, which the restore's steps can read.
        pub extras: Vec<BTreeMap<String, String>>,
        /// Why the backup failed.
        pub failure_reason: String,
        /// The version of the format in which the backup is described in the repository.
        pub format_version: String,
        /// The times within `timeRange` that the archived WAL or binlog lacks.
        pub gaps: Vec<TimeRange>,
        /// Ashlar never sets this field.
        pub kopia_repo_path: String,
        /// The first entry of `waits` as a sentence, or else `failureReason`.
        pub message: String,
        /// For an incremental or differential backup, the Backup that it builds on.
        pub parent_backup_name: String,
        /// The backup's directory in the repository.
        pub path: String,
        /// The PVC that holds the files, if the repository is a volume.
        pub persistent_volume_claim_name: String,
        /// How far the backup has come.
        pub phase: Option<BackupPhase>,
        /// How much of the database has been read, while a built-in engine's backup runs.
        pub progress: Option<TransferProgress>,
        /// For a continuous Backup, the times to which point-in-time recovery is possible.
        pub recovery_windows: Vec<TimeRange>,
        /// When the backup started.
        pub start_timestamp: Option<Time>,
        /// What was backed up, if there is one target.
        pub target: Option<SelectedTarget>,
        /// What was backed up, if there are several targets, such as shards.
        pub targets: Vec<SelectedTarget>,
        /// The time that the data covers.
        pub time_range: Option<TimeRange>,
        /// The size of the files, in bytes.
        pub total_size: String,
        /// The VolumeSnapshots that hold the data, if the method takes snapshots.
        pub volume_snapshots: Vec<SnapshotStatus>,
        /// What the operator is waiting for, with the root cause first.
        pub waits: Vec<Wait>,
        /// The BackupPolicy's `retentionPolicy` when the backup started. It applies once that policy is gone.
        pub retention_policy: Option<BackupRetention>,
    }

    /// A Cluster's settings at one time. A restore gives them to the new Cluster.
    pub struct ClusterRecord {
        /// The Cluster as JSON, if it differs from the Backup's annotation `kubeblocks.io/cluster-snapshot`.
        pub cluster: String,
        /// The files of the user's own templates, by `NAMESPACE/NAME` of their ConfigMap.
        pub config_maps: BTreeMap<String, BTreeMap<String, String>>,
        /// The spec of the ComponentParameter that was in force, by the name of the component or sharding.
        #[schemars(schema_with = "crate::schema::any_object")]
        pub parameters: BTreeMap<String, ComponentParameterSpec>,
        /// When these settings were recorded.
        pub since: Option<Time>,
        /// Whether the Cluster was itself made by a restore, and so did not start empty.
        pub was_restored: bool,
    }

    /// One finished step of a backup.
    pub struct BackupAction {
        /// `Job` for a step that ran in a pod of its own.
        pub action_type: String,
        /// Ashlar never sets this field.
        pub available_replicas: Option<i32>,
        /// When the step ended.
        pub completion_timestamp: Option<Time>,
        /// Why the step failed, if the backup went on regardless.
        pub failure_reason: String,
        /// The step's name.
        pub name: String,
        /// Ashlar never sets this field.
        pub object_ref: Option<ObjectReference>,
        /// `Completed` or `Failed`.
        pub phase: String,
        /// When the step started.
        pub start_timestamp: Option<Time>,
        /// The database pod that the step worked on.
        pub target_pod_name: String,
        /// The time that the step's data covers.
        pub time_range: Option<TimeRange>,
        /// The size that the step reported.
        pub total_size: String,
        /// The VolumeSnapshots that the step took.
        pub volume_snapshots: Vec<SnapshotStatus>,
    }

    /// A target, with the pods that were chosen for it.
    pub struct SelectedTarget {
        #[serde(flatten)]
        pub target: BackupTarget,
        /// The pods that were chosen when the backup started.
        pub selected_target_pods: Vec<String>,
    }

    pub struct TimeRange {
        /// The end of the range.
        pub end: Option<Time>,
        /// The start of the range.
        pub start: Option<Time>,
        /// The offset, such as `+08:00`, in which a restore's steps are given times. Defaults to UTC.
        pub time_zone: String,
    }

    pub struct SnapshotStatus {
        /// The name of the VolumeSnapshotContent.
        pub content_name: String,
        /// The name of the VolumeSnapshot.
        pub name: String,
        /// The least size of a volume that is restored from it.
        pub size: String,
        /// The target that was backed up, if there are several.
        pub target_name: String,
        /// The name of the pod's volume.
        pub volume_name: String,
    }

    /// How far a transfer of data has come.
    pub struct TransferProgress {
        /// The bytes so far.
        pub bytes: i64,
        /// The recent rate.
        pub bytes_per_second: i64,
        /// The time that the rest takes at the recent rate. Absent if the total is unknown or nothing moves.
        pub seconds_left: Option<i64>,
        /// An estimate of all bytes, if there is one.
        pub total_bytes: Option<i64>,
    }
}

impl Backup {
    pub fn phase(&self) -> BackupPhase {
        self.status.as_ref().and_then(|status| status.phase).unwrap_or_default()
    }
}

impl BackupStatus {
    /// Whether the data is in VolumeSnapshots, and not in a BackupRepo.
    pub fn is_snapshot(&self) -> bool {
        self.backup_method.as_ref().is_some_and(|method| method.basics.snapshot_volumes)
    }

    /// The one `target`, or the several `targets`.
    pub fn all_targets(&self) -> impl Iterator<Item = &SelectedTarget> {
        self.target.iter().chain(&self.targets)
    }
}
