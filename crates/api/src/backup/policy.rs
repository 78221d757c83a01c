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
    pub enum BackupRetention {
        /// The latest backup expires like any other.
        None,
        /// The latest good backup of each method stays after it has expired.
        RetainLatestBackup,
    }

    #[derive(Default)]
    pub enum Cipher {
        /// Accepted for compatibility.
        #[serde(rename = "AES-128-CFB")]
        Aes128,
        /// Accepted for compatibility.
        #[serde(rename = "AES-192-CFB")]
        Aes192,
        /// Accepted for compatibility.
        #[default]
        #[serde(rename = "AES-256-CFB")]
        Aes256,
    }

    pub enum SchedulePhase {
        /// Backups can be taken.
        Available,
        /// A backup has failed or cannot be taken, and `failureReason` says why.
        Failed,
    }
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
    #[kube(doc = "An engine's backup methods, from which each component gets its BackupPolicy and BackupSchedule.")]
    pub struct BackupPolicyTemplateSpec {
        /// The `backoffLimit` that new BackupPolicies start with.
        #[serde(default = "two")]
        pub backoff_limit: i32,
        /// The ways in which the engine can be backed up.
        pub backup_methods: Required<Vec<MethodTemplate>>,
        /// The ComponentDefinitions whose components get a BackupPolicy from this template, each as a name, a prefix of
        /// a name, or a regular expression.
        pub comp_defs: Vec<String>,
        /// The `retentionPolicy` that new BackupPolicies start with.
        pub retention_policy: Option<BackupRetention>,
        /// The entries that each BackupSchedule starts with.
        pub schedules: Vec<ScheduleEntry>,
        /// Stored, but Ashlar does not act on it.
        pub service_kind: String,
        /// Which pod is backed up, for methods without a target of their own.
        pub target: Option<TargetTemplate>,
    }

    pub struct TemplateStatus {
        #[serde(flatten)]
        pub common: DefinitionStatus,
        /// The ComponentDefinitions that the template applies to.
        pub matched_comp_defs: Vec<String>,
    }

    /// The fields that a method has both in a template and in a policy.
    pub struct MethodBasics {
        /// The name by which Backups and schedules select the method.
        pub name: Required<String>,
        /// The ActionSet that has the method's steps. A method without one cannot be used.
        pub action_set_name: String,
        /// For an incremental or differential method, the full method on whose backups it builds.
        pub compatible_method: String,
        /// Settings for the pods that run the steps.
        pub runtime_settings: Option<RuntimeSettings>,
        /// Take a VolumeSnapshot of each of `targetVolumes.volumes`, in place of the ActionSet's `backupData` step.
        #[serde(default)]
        pub snapshot_volumes: Required<bool>,
        /// The database's volumes that the method reads and restores.
        pub target_volumes: Option<TargetVolumes>,
    }

    /// One way to back an engine up. Each component's BackupPolicy gets a method that is made from it.
    pub struct MethodTemplate {
        #[serde(flatten)]
        pub basics: MethodBasics,
        /// Environment variables for the steps. A value may depend on the engine's version.
        pub env: Vec<MappedVar>,
        /// Which pod is backed up. `account` and `containerPort` default to those of the template's target.
        pub target: Option<TargetTemplate>,
    }

    pub struct MappedVar {
        /// The variable's name.
        pub name: Required<String>,
        /// The value if no entry of `valueFrom` matches.
        pub value: String,
        /// Values for particular engine versions.
        pub value_from: Option<MappedSource>,
    }

    pub struct MappedSource {
        /// The values by version. An exact version wins over a prefix or a regular expression.
        pub version_mapping: Vec<VersionMapping>,
    }

    pub struct VersionMapping {
        /// The variable's value for these versions.
        pub mapped_value: Required<String>,
        /// The versions, each exact, a prefix or a regular expression.
        pub service_versions: Required<Vec<String>>,
    }

    pub struct TargetTemplate {
        /// The account with which the steps log in.
        pub account: String,
        /// The port to which the steps connect. Defaults to the first container's first port.
        pub container_port: Option<TargetPort>,
        /// The role to back up when no pod with `role` is ready.
        pub fallback_role: String,
        /// The role of the pod to back up. Ignored while the component has one replica.
        pub role: Required<String>,
        /// Whether one matching pod is backed up, or all. Defaults to `Any`.
        pub strategy: Option<PodChoice>,
        /// An incremental backup reads the same pods as its parent did.
        pub use_parent_selected_pods: bool,
    }

    pub struct TargetPort {
        /// The container that has the port. By default all are searched.
        pub container_name: String,
        /// The port's name.
        pub port_name: String,
    }

    pub struct RuntimeSettings {
        /// The CPU and memory of the pods that run the steps.
        pub resources: Option<ResourceRequirements>,
    }

    pub struct TargetVolumes {
        /// Where the steps mount the database's volumes. A restore fills these volumes.
        pub volume_mounts: Vec<VolumeMount>,
        /// The names of other volumes that a restore fills.
        pub volumes: Vec<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "BackupPolicy", namespaced)]
    #[kube(status = "DefinitionStatus", shortname = "bp", category = "kubeblocks")]
    #[kube(doc = "How one component or sharding of a Cluster is backed up, and where to.")]
    #[kube(printcolumn = r#"{"name": "BACKUP-REPO", "type": "string", "jsonPath": ".spec.backupRepoName"}"#)]
    pub struct BackupPolicySpec {
        /// How many more attempts follow a failed step, at most 20.
        #[serde(default = "two")]
        pub backoff_limit: i32,
        /// The ways in which the component can be backed up.
        pub backup_methods: Required<Vec<BackupMethod>>,
        /// The BackupRepo to write to. Defaults to the default BackupRepo.
        pub backup_repo_name: String,
        /// Encrypts the backups with a passphrase.
        pub encryption_config: Option<Encryption>,
        /// The directory for the backups, inside the namespace's directory in the repository.
        pub path_prefix: String,
        /// Whether the latest backup outlives its retention period. Defaults to `retainLatestBackup`.
        pub retention_policy: Option<BackupRetention>,
        /// What is backed up, unless the method or `targets` says otherwise.
        pub target: Option<BackupTarget>,
        /// Several things that are backed up together, such as the shards of a sharding.
        pub targets: Vec<BackupTarget>,
        /// Not supported. A policy that sets it is unavailable.
        #[serde(default)]
        pub use_kopia: Required<bool>,
    }

    /// One way to back a component up.
    pub struct BackupMethod {
        #[serde(flatten)]
        pub basics: MethodBasics,
        /// Environment variables for the steps. They override the ActionSet's.
        pub env: Vec<EnvVar>,
        /// What this method backs up, in place of the policy's targets.
        pub target: Option<BackupTarget>,
        /// Several things that this method backs up together, unless it has a `target`.
        pub targets: Vec<BackupTarget>,
    }

    pub struct Encryption {
        /// Has no effect. Files are always encrypted with AES-256-GCM.
        #[serde(default)]
        pub algorithm: Cipher,
        /// The key of a Secret in the same namespace that holds the passphrase.
        pub pass_phrase_secret_key_ref: KeySelector,
    }

    /// The pods that a backup reads, and how it connects to them.
    pub struct BackupTarget {
        /// The Secret with which an add-on's steps log in.
        pub connection_credential: Option<ConnectionCredential>,
        /// The port that steps get as `DP_DB_PORT`. Defaults to the first container's first port.
        pub container_port: Option<TargetPort>,
        /// The target's name. With several targets, it names each one's subdirectory.
        pub name: String,
        /// Selects the pods.
        pub pod_selector: Option<TargetSelector>,
        /// Stored, but Ashlar does not act on it.
        pub resources: Option<TargetResources>,
        /// The ServiceAccount of the pods that run the steps.
        pub service_account_name: String,
    }

    pub struct TargetSelector {
        /// The selector to use when no matching pod is ready.
        pub fallback_label_selector: Option<LabelSelector>,
        /// Further requirements on the pods' labels.
        pub match_expressions: Vec<LabelSelectorRequirement>,
        /// The labels that the pods must have. They must name a Cluster with `app.kubernetes.io/instance`.
        pub match_labels: BTreeMap<String, String>,
        /// Whether one matching pod is used, or all. Defaults to `Any`.
        pub strategy: Option<PodChoice>,
        /// An incremental backup reads the same pods as its parent did.
        pub use_parent_selected_pods: bool,
    }

    pub struct ConnectionCredential {
        /// The key that becomes `DP_DB_HOST`. By default that is the pod's DNS name.
        pub host_key: String,
        /// The key that becomes `DP_DB_PASSWORD`.
        #[serde(default = "password")]
        pub password_key: Required<String>,
        /// The key that becomes `DP_DB_PORT`. By default that is the container's port.
        pub port_key: String,
        /// The name of a Secret in the same namespace.
        pub secret_name: Required<String>,
        /// The key that becomes `DP_DB_USER`.
        #[serde(default = "username")]
        pub username_key: Required<String>,
    }

    pub struct TargetResources {
        /// Stored, but Ashlar does not act on it.
        pub excluded: Vec<String>,
        /// Stored, but Ashlar does not act on it.
        pub included: Vec<String>,
        /// Stored, but Ashlar does not act on it.
        pub selector: Option<LabelSelector>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "BackupSchedule", namespaced)]
    #[kube(status = "ScheduleStatus", shortname = "bs", category = "kubeblocks", doc = "When backups are taken.")]
    pub struct BackupScheduleSpec {
        /// The BackupPolicy, in the same namespace, whose methods the entries use.
        pub backup_policy_name: Required<String>,
        /// The backups to take, and when.
        pub schedules: Required<Vec<ScheduleEntry>>,
        /// A backup is skipped if it cannot start within this many minutes. By default there is no deadline.
        pub starting_deadline_minutes: Option<i64>,
        /// What the operator last merged into `schedules` from the Cluster. It merges again only when the Cluster
        /// changes, so your own edits of the entries last.
        pub merged: Option<MergedBackup>,
    }

    /// A Cluster's backup settings, as they were merged into its BackupSchedule.
    pub struct MergedBackup {
        /// The Cluster's `spec.backup`.
        pub backup: Option<crate::ClusterBackup>,
        /// Whether the Cluster had the annotation `ashlar.dev/verify`.
        pub verify: bool,
    }

    /// One recurring backup. A new backup does not start while the entry's previous one is running.
    pub struct ScheduleEntry {
        /// The name of one of the BackupPolicy's methods.
        pub backup_method: Required<String>,
        /// When backups start: five cron fields, in UTC. For a continuous method its period becomes
        /// `DP_ARCHIVE_INTERVAL`, unless the ActionSet sets that variable, as the built-in ones do.
        pub cron_expression: Required<String>,
        /// Whether the entry is active. Defaults to false.
        pub enabled: Option<bool>,
        /// The entry's name, which is part of its Backups' names. Defaults to `backupMethod`.
        pub name: String,
        /// Parameters for each Backup.
        pub parameters: Vec<NamedValue>,
        /// How long each backup is kept, such as `12h`, `7d` or `1y6mo`.
        #[serde(default = "week")]
        pub retention_period: Required<String>,
        /// Verify each backup by restoring it into a temporary Cluster.
        pub verify: bool,
    }

    pub struct ScheduleStatus {
        /// Why the phase is `Failed`.
        pub failure_reason: String,
        /// The first entry of `waits`, as a sentence.
        pub message: String,
        /// The `metadata.generation` that this status describes.
        pub observed_generation: Option<i64>,
        /// Whether the backups are being taken.
        pub phase: Option<SchedulePhase>,
        /// The state of each enabled entry, by name.
        pub schedules: BTreeMap<String, EntryStatus>,
        /// What the operator is waiting for, with the root cause first.
        pub waits: Vec<Wait>,
    }

    pub struct EntryStatus {
        /// When the operator first saw the entry enabled. No backup is due for an earlier time.
        pub enabled_since: Option<Time>,
        /// What is wrong with the entry or its latest Backup, or what it waits for.
        pub failure_reason: String,
        /// The time for which a Backup was last created.
        pub last_schedule_time: Option<Time>,
        /// When a backup of this entry last completed.
        pub last_successful_time: Option<Time>,
        /// Whether the entry's backups are being taken.
        pub phase: Option<SchedulePhase>,
    }
}

impl ScheduleEntry {
    /// The entry's name, which defaults to its method's.
    pub fn title(&self) -> &str {
        if self.name.is_empty() { &self.backup_method } else { &self.name }
    }
}

impl TargetSelector {
    /// `matchLabels` and `matchExpressions` as a Kubernetes selector, without the fallback.
    pub fn labels(&self) -> LabelSelector {
        LabelSelector {
            match_labels: Some(self.match_labels.clone()),
            match_expressions: Some(self.match_expressions.clone()),
        }
    }
}
