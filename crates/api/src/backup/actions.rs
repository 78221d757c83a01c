//! ActionSet: the commands behind a backup method.

use k8s_openapi::api::core::v1::{EnvFromSource, EnvVar};

use crate::{DefinitionStatus, Required, ops_definition::OpsSchema};

api_enums! {
    #[derive(Default)]
    pub enum BackupType { Continuous, Differential, #[default] Full, Incremental, Selective }

    #[derive(Default)]
    pub enum OnError { Continue, #[default] Fail }
}

fn yes() -> bool {
    true
}

fn minute() -> i32 {
    60
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "ActionSet")]
    #[kube(status = "DefinitionStatus", shortname = "as", category = "kubeblocks")]
    #[kube(doc = "The commands that make and restore one kind of backup.")]
    #[kube(printcolumn = r#"{"name": "BACKUP-TYPE", "type": "string", "jsonPath": ".spec.backupType"}"#)]
    pub struct ActionSetSpec {
        pub backup: Option<BackupSteps>,
        #[serde(default)]
        pub backup_type: BackupType,
        pub env: Vec<EnvVar>,
        pub env_from: Vec<EnvFromSource>,
        pub parameters_schema: Option<OpsSchema>,
        pub restore: Option<RestoreSteps>,
    }

    pub struct BackupSteps {
        pub backup_data: Option<DataStep>,
        pub post_backup: Vec<Hook>,
        pub pre_backup: Vec<Hook>,
        pub pre_delete: Option<Program>,
        pub with_parameters: Vec<String>,
    }

    pub struct RestoreSteps {
        /// Whether a log or an increment needs a full backup under it.
        #[serde(default = "yes")]
        pub base_backup_required: Required<bool>,
        pub post_ready: Vec<Hook>,
        pub prepare_data: Option<JobStep>,
        pub with_parameters: Vec<String>,
    }

    pub struct Program {
        pub command: Required<Vec<String>>,
        /// It may name variables, as `$(IMAGE)`.
        pub image: Required<String>,
    }

    pub struct JobStep {
        #[serde(flatten)]
        pub program: Program,
        #[serde(default)]
        pub on_error: OnError,
        #[serde(default)]
        pub run_on_target_pod_node: Required<bool>,
    }

    pub struct DataStep {
        #[serde(flatten)]
        pub job: JobStep,
        pub sync_progress: Option<SyncProgress>,
    }

    pub struct SyncProgress {
        pub enabled: bool,
        /// How often the status of a continuous backup is brought up to date.
        #[serde(default = "minute")]
        pub interval_seconds: i32,
    }

    pub struct Hook {
        pub exec: Option<ExecStep>,
        pub job: Option<JobStep>,
    }

    pub struct ExecStep {
        pub command: Required<Vec<String>>,
        pub container: String,
        #[serde(default)]
        pub on_error: OnError,
        pub timeout: String,
    }
}
