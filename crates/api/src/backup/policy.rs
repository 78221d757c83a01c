//! BackupPolicyTemplate, BackupPolicy and BackupSchedule: what is backed up, how, and when.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{EnvVar, ResourceRequirements, VolumeMount},
    apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement, Time},
};

use crate::{
    DefinitionStatus, Required, Wait,
    operations::{KeySelector, NamedValue},
    ops_definition::PodChoice,
};

api_enums! {
    #[serde(rename_all = "camelCase")]
    pub enum BackupRetention { None, RetainLatestBackup }

    #[derive(Default)]
    pub enum Cipher {
        #[serde(rename = "AES-128-CFB")]
        Aes128,
        #[serde(rename = "AES-192-CFB")]
        Aes192,
        #[default]
        #[serde(rename = "AES-256-CFB")]
        Aes256,
    }

    pub enum SchedulePhase { Available, Failed }
}

fn two() -> i32 {
    2
}

fn week() -> String {
    "7d".into()
}

fn password() -> String {
    "password".into()
}

fn username() -> String {
    "username".into()
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "BackupPolicyTemplate")]
    #[kube(status = "TemplateStatus", shortname = "bpt", category = "kubeblocks")]
    #[kube(doc = "The backup methods of an engine.")]
    pub struct BackupPolicyTemplateSpec {
        #[serde(default = "two")]
        pub backoff_limit: i32,
        pub backup_methods: Required<Vec<MethodTemplate>>,
        /// Names of ComponentDefinitions, prefixes of them, or regular expressions.
        pub comp_defs: Vec<String>,
        pub retention_policy: Option<BackupRetention>,
        pub schedules: Vec<ScheduleEntry>,
        pub service_kind: String,
        pub target: Option<TargetTemplate>,
    }

    pub struct TemplateStatus {
        #[serde(flatten)]
        pub common: DefinitionStatus,
        pub matched_comp_defs: Vec<String>,
    }

    /// What a method has both in a template and in a policy.
    pub struct MethodBasics {
        pub name: Required<String>,
        pub action_set_name: String,
        /// The full method on whose backups this incremental one builds.
        pub compatible_method: String,
        pub runtime_settings: Option<RuntimeSettings>,
        #[serde(default)]
        pub snapshot_volumes: Required<bool>,
        pub target_volumes: Option<TargetVolumes>,
    }

    pub struct MethodTemplate {
        #[serde(flatten)]
        pub basics: MethodBasics,
        pub env: Vec<MappedVar>,
        pub target: Option<TargetTemplate>,
    }

    pub struct MappedVar {
        pub name: Required<String>,
        pub value: String,
        pub value_from: Option<MappedSource>,
    }

    pub struct MappedSource {
        pub version_mapping: Vec<VersionMapping>,
    }

    pub struct VersionMapping {
        pub mapped_value: Required<String>,
        pub service_versions: Required<Vec<String>>,
    }

    pub struct TargetTemplate {
        pub account: String,
        pub container_port: Option<TargetPort>,
        pub fallback_role: String,
        pub role: Required<String>,
        pub strategy: Option<PodChoice>,
        pub use_parent_selected_pods: bool,
    }

    pub struct TargetPort {
        pub container_name: String,
        pub port_name: String,
    }

    pub struct RuntimeSettings {
        pub resources: Option<ResourceRequirements>,
    }

    pub struct TargetVolumes {
        pub volume_mounts: Vec<VolumeMount>,
        pub volumes: Vec<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "BackupPolicy", namespaced)]
    #[kube(status = "DefinitionStatus", shortname = "bp", category = "kubeblocks")]
    #[kube(doc = "How one member of a Cluster is backed up.")]
    #[kube(printcolumn = r#"{"name": "BACKUP-REPO", "type": "string", "jsonPath": ".spec.backupRepoName"}"#)]
    pub struct BackupPolicySpec {
        /// Further attempts after the first has failed.
        #[serde(default = "two")]
        pub backoff_limit: i32,
        pub backup_methods: Required<Vec<BackupMethod>>,
        pub backup_repo_name: String,
        pub encryption_config: Option<Encryption>,
        pub path_prefix: String,
        pub retention_policy: Option<BackupRetention>,
        pub target: Option<BackupTarget>,
        pub targets: Vec<BackupTarget>,
        #[serde(default)]
        pub use_kopia: Required<bool>,
    }

    pub struct BackupMethod {
        #[serde(flatten)]
        pub basics: MethodBasics,
        pub env: Vec<EnvVar>,
        pub target: Option<BackupTarget>,
        pub targets: Vec<BackupTarget>,
    }

    pub struct Encryption {
        /// Whichever is named, files are sealed with AES-256-GCM.
        #[serde(default)]
        pub algorithm: Cipher,
        pub pass_phrase_secret_key_ref: KeySelector,
    }

    pub struct BackupTarget {
        pub connection_credential: Option<ConnectionCredential>,
        pub container_port: Option<TargetPort>,
        pub name: String,
        pub pod_selector: Option<TargetSelector>,
        pub resources: Option<TargetResources>,
        pub service_account_name: String,
    }

    pub struct TargetSelector {
        /// For when the selector finds no pod that is ready.
        pub fallback_label_selector: Option<LabelSelector>,
        pub match_expressions: Vec<LabelSelectorRequirement>,
        pub match_labels: BTreeMap<String, String>,
        pub strategy: Option<PodChoice>,
        pub use_parent_selected_pods: bool,
    }

    pub struct ConnectionCredential {
        pub host_key: String,
        #[serde(default = "password")]
        pub password_key: Required<String>,
        pub port_key: String,
        pub secret_name: Required<String>,
        #[serde(default = "username")]
        pub username_key: Required<String>,
    }

    pub struct TargetResources {
        pub excluded: Vec<String>,
        pub included: Vec<String>,
        pub selector: Option<LabelSelector>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "BackupSchedule", namespaced)]
    #[kube(status = "ScheduleStatus", shortname = "bs", category = "kubeblocks", doc = "When backups are made.")]
    pub struct BackupScheduleSpec {
        pub backup_policy_name: Required<String>,
        pub schedules: Required<Vec<ScheduleEntry>>,
        /// A backup that is later than this is left out.
        pub starting_deadline_minutes: Option<i64>,
    }

    pub struct ScheduleEntry {
        pub backup_method: Required<String>,
        /// Five fields, in UTC.
        pub cron_expression: Required<String>,
        pub enabled: Option<bool>,
        pub name: String,
        pub parameters: Vec<NamedValue>,
        #[serde(default = "week")]
        pub retention_period: Required<String>,
        /// Prove each backup by restoring it into a scratch Cluster.
        pub verify: bool,
    }

    pub struct ScheduleStatus {
        pub failure_reason: String,
        pub message: String,
        pub observed_generation: Option<i64>,
        pub phase: Option<SchedulePhase>,
        pub schedules: BTreeMap<String, EntryStatus>,
        pub waits: Vec<Wait>,
    }

    pub struct EntryStatus {
        pub enabled_since: Option<Time>,
        pub failure_reason: String,
        pub last_schedule_time: Option<Time>,
        pub last_successful_time: Option<Time>,
        pub phase: Option<SchedulePhase>,
    }
}

impl ScheduleEntry {
    pub fn title(&self) -> &str {
        if self.name.is_empty() { &self.backup_method } else { &self.name }
    }
}

impl TargetSelector {
    pub fn labels(&self) -> LabelSelector {
        LabelSelector {
            match_labels: Some(self.match_labels.clone()),
            match_expressions: Some(self.match_expressions.clone()),
        }
    }
}
