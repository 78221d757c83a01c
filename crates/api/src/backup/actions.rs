//! ActionSet: the commands behind a backup method.

use k8s_openapi::api::core::v1::{EnvFromSource, EnvVar};

use crate::{DefinitionStatus, Required, ops_definition::OpsSchema};

api_enums! {
    #[derive(Default)]
    pub enum BackupType {
        /// Archives WAL or binlog for as long as the Backup is running.
        Continuous,
        /// Holds the changes since a full backup.
        Differential,
        /// Holds all data.
        #[default]
        Full,
        /// Holds the changes since the last full or incremental backup.
        Incremental,
        /// Holds part of the data. It runs like a full backup, but point-in-time recovery cannot start from it.
        Selective,
    }

    #[derive(Default)]
    pub enum OnError {
        /// Record the failure and go on with the next step.
        Continue,
        /// Fail the backup or the restore.
        #[default]
        Fail,
    }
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
        /// The steps that take a backup.
        pub backup: Option<BackupSteps>,
        /// What kind of backup the steps take.
        #[serde(default)]
        pub backup_type: BackupType,
        /// Environment variables for the pods that run the steps.
        pub env: Vec<EnvVar>,
        /// Secrets and ConfigMaps whose keys become environment variables of those pods.
        pub env_from: Vec<EnvFromSource>,
        /// The parameters that Backups and Restores may give.
        pub parameters_schema: Option<OpsSchema>,
        /// The steps that restore a backup.
        pub restore: Option<RestoreSteps>,
    }

    pub struct BackupSteps {
        /// The step that writes the data to the repository. Its failure always fails the backup.
        pub backup_data: Option<DataStep>,
        /// Steps that run in order after `backupData`.
        pub post_backup: Vec<Hook>,
        /// Steps that run in order before `backupData`.
        pub pre_backup: Vec<Hook>,
        /// A program that runs before the files of a deleted Backup are removed.
        pub pre_delete: Option<Program>,
        /// The parameters that a Backup may give. Each becomes an environment variable.
        pub with_parameters: Vec<String>,
    }

    pub struct RestoreSteps {
        /// Whether a continuous or incremental backup needs a full backup to be restored first.
        #[serde(default = "yes")]
        pub base_backup_required: Required<bool>,
        /// Steps that run in order once the restored pods are ready.
        pub post_ready: Vec<Hook>,
        /// The step that fills a replica's volumes before its pod starts.
        pub prepare_data: Option<JobStep>,
        /// The parameters that a restore may give. Each becomes an environment variable.
        pub with_parameters: Vec<String>,
    }

    pub struct Program {
        /// The program and its arguments.
        pub command: Required<Vec<String>>,
        /// The image to run. `$(NAME)` stands for a variable of the step, and `$(ENGINE_IMAGE)` for the database's
        /// image.
        pub image: Required<String>,
    }

    /// A step that runs in a pod of its own.
    pub struct JobStep {
        #[serde(flatten)]
        pub program: Program,
        /// What a failure of a step before or after the data transfer does.
        #[serde(default)]
        pub on_error: OnError,
        /// Run on the database pod's node, with the volumes that the method or the Restore lists mounted.
        #[serde(default)]
        pub run_on_target_pod_node: Required<bool>,
    }

    pub struct DataStep {
        #[serde(flatten)]
        pub job: JobStep,
        /// How often a continuous Backup's status is updated.
        pub sync_progress: Option<SyncProgress>,
    }

    pub struct SyncProgress {
        /// Stored, but Ashlar does not act on it. The status is always updated.
        pub enabled: bool,
        /// How far the archive may advance before the Backup's `timeRange` is updated.
        #[serde(default = "minute")]
        pub interval_seconds: i32,
    }

    /// One step. Set one of the fields.
    pub struct Hook {
        /// Runs a command in the database's pod, through its agent.
        pub exec: Option<ExecStep>,
        /// Runs a pod of its own. Takes precedence over `exec`.
        pub job: Option<JobStep>,
    }

    pub struct ExecStep {
        /// The program and its arguments.
        pub command: Required<Vec<String>>,
        /// The container whose image the command needs. Defaults to the first. The agent must run in the same image.
        pub container: String,
        /// What a failure of this step does.
        #[serde(default)]
        pub on_error: OnError,
        /// The time limit, such as `30s` or `5m`. By default there is none.
        pub timeout: String,
    }
}
