//! Backups: where they go, how they are made, and how they come back.

mod actions;
mod policy;
mod repository;
mod restore;

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::ObjectReference,
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};

pub use self::{actions::*, policy::*, repository::*, restore::*};
use crate::{Required, Wait, operations::NamedValue, parameters::ComponentParameterSpec};

pub const GROUP: &str = "dataprotection.kubeblocks.io";

api_enums! {
    #[derive(Default)]
    pub enum BackupPhase { Completed, Deleting, Failed, InProgress, #[default] New, Running }
}

fn delete() -> String {
    "Delete".into()
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "Backup", namespaced)]
    #[kube(status = "BackupStatus", category = "kubeblocks", doc = "One backup, or an archive of a database's log.")]
    #[kube(printcolumn = r#"{"name": "METHOD", "type": "string", "jsonPath": ".spec.backupMethod"}"#)]
    #[kube(printcolumn = r#"{"name": "REPO", "type": "string", "jsonPath": ".status.backupRepoName"}"#)]
    #[kube(printcolumn = r#"{"name": "TOTAL-SIZE", "type": "string", "jsonPath": ".status.totalSize"}"#)]
    #[kube(printcolumn = r#"{"name": "UNTIL", "type": "string", "jsonPath": ".status.timeRange.end"}"#)]
    pub struct BackupSpec {
        pub backup_method: Required<String>,
        pub backup_policy_name: Required<String>,
        /// Delete removes the files with this object, and Retain leaves them.
        #[serde(default = "delete")]
        pub deletion_policy: Required<String>,
        pub parameters: Vec<NamedValue>,
        pub parent_backup_name: String,
        /// Such as 7d, 12h or 1y6mo. Without one it never expires.
        pub retention_period: String,
    }

    pub struct BackupStatus {
        pub actions: Vec<BackupAction>,
        pub backup_method: Option<BackupMethod>,
        pub backup_repo_name: String,
        pub base_backup_name: String,
        /// The Cluster's settings, oldest first. The archive of a log gains an entry with each change.
        pub cluster_history: Vec<ClusterRecord>,
        pub completion_timestamp: Option<Time>,
        pub conditions: Vec<Condition>,
        /// The times in which a restore has found the archive of a log damaged.
        pub damaged_ranges: Vec<TimeRange>,
        pub deletion_failure_reason: String,
        pub duration: String,
        pub encryption_config: Option<Encryption>,
        pub expiration: Option<Time>,
        pub extras: Vec<BTreeMap<String, String>>,
        pub failure_reason: String,
        pub format_version: String,
        /// The times within timeRange that the archive of a log lacks.
        pub gaps: Vec<TimeRange>,
        pub kopia_repo_path: String,
        pub message: String,
        pub parent_backup_name: String,
        pub path: String,
        pub persistent_volume_claim_name: String,
        pub phase: Option<BackupPhase>,
        /// The times to which a database can be restored from this log.
        pub recovery_windows: Vec<TimeRange>,
        pub start_timestamp: Option<Time>,
        pub target: Option<SelectedTarget>,
        pub targets: Vec<SelectedTarget>,
        pub time_range: Option<TimeRange>,
        pub total_size: String,
        pub volume_snapshots: Vec<SnapshotStatus>,
        pub waits: Vec<Wait>,
    }

    pub struct ClusterRecord {
        /// The Cluster as JSON, if that differs from the annotation kubeblocks.io/cluster-snapshot.
        pub cluster: String,
        /// The files of the user's own templates, by NAMESPACE/NAME of their ConfigMap.
        pub config_maps: BTreeMap<String, BTreeMap<String, String>>,
        /// The ComponentParameter that was in force, by the name of the component or sharding.
        #[schemars(schema_with = "crate::crd::any_object")]
        pub parameters: BTreeMap<String, ComponentParameterSpec>,
        pub since: Option<Time>,
        /// The Cluster was itself made by a restore, so it did not start empty.
        pub was_restored: bool,
    }

    pub struct BackupAction {
        pub action_type: String,
        pub available_replicas: Option<i32>,
        pub completion_timestamp: Option<Time>,
        pub failure_reason: String,
        pub name: String,
        pub object_ref: Option<ObjectReference>,
        pub phase: String,
        pub start_timestamp: Option<Time>,
        pub target_pod_name: String,
        pub time_range: Option<TimeRange>,
        pub total_size: String,
        pub volume_snapshots: Vec<SnapshotStatus>,
    }

    pub struct SelectedTarget {
        #[serde(flatten)]
        pub target: BackupTarget,
        pub selected_target_pods: Vec<String>,
    }

    pub struct TimeRange {
        pub end: Option<Time>,
        pub start: Option<Time>,
        pub time_zone: String,
    }

    pub struct SnapshotStatus {
        pub content_name: String,
        pub name: String,
        pub size: String,
        pub target_name: String,
        pub volume_name: String,
    }
}

impl Backup {
    pub fn phase(&self) -> BackupPhase {
        self.status.as_ref().and_then(|status| status.phase).unwrap_or_default()
    }
}

impl BackupStatus {
    pub fn all_targets(&self) -> impl Iterator<Item = &SelectedTarget> {
        self.target.iter().chain(&self.targets)
    }
}
