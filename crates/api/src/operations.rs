//! OpsRequest: one change to a Cluster, which takes its turn and is followed until it has taken effect.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{EnvVar, ResourceClaim, ServicePort},
    apimachinery::pkg::{
        api::resource::Quantity,
        apis::meta::v1::{Condition, Time},
        util::intstr::IntOrString,
    },
};

use crate::{InstanceTemplate, Phase, Required, Wait};

api_enums! {
    #[derive(Default)]
    pub enum OpsType {
        Backup, Custom, Expose, HorizontalScaling, RebuildInstance, Reconfiguring, #[default] Restart, Restore, Start, Stop,
        Switchover, Upgrade, VerticalScaling, VolumeExpansion,
    }
    pub enum OpsPhase { Aborted, Cancelled, Cancelling, Creating, Failed, Pending, Running, Succeed }
    #[derive(Default)]
    pub enum Progress { Failed, #[default] Pending, Processing, Succeed }
    #[derive(Default)]
    pub enum ExposeSwitch { Disable, #[default] Enable }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "operations.kubeblocks.io", version = "v1alpha1", kind = "OpsRequest", namespaced, shortname = "ops")]
    #[kube(status = "OpsStatus", category = "kubeblocks", category = "all", doc = "One change to a Cluster.")]
    #[kube(printcolumn = r#"{"name": "TYPE", "type": "string", "jsonPath": ".spec.type"}"#)]
    #[kube(printcolumn = r#"{"name": "CLUSTER", "type": "string", "jsonPath": ".spec.clusterName"}"#)]
    #[kube(printcolumn = r#"{"name": "PROGRESS", "type": "string", "jsonPath": ".status.progress"}"#)]
    pub struct OpsSpec {
        pub backup: Option<BackupOps>,
        /// Calls it off while it is Pending. Scaling can also be taken back later.
        pub cancel: bool,
        pub cluster_name: String,
        pub custom: Option<CustomOps>,
        /// With force, it still takes its turn.
        #[serde(default)]
        pub enqueue_on_force: Required<bool>,
        pub expose: Vec<Expose>,
        /// It waits neither for its turn nor for the Cluster's phase.
        pub force: bool,
        pub horizontal_scaling: Vec<HorizontalScaling>,
        /// How long it waits for the Cluster to be in a phase that allows it.
        #[serde(default)]
        pub pre_condition_deadline_seconds: i32,
        pub rebuild_from: Vec<Rebuild>,
        pub reconfigures: Vec<Reconfigure>,
        pub restart: Vec<ComponentName>,
        pub restore: Option<RestoreOps>,
        /// If empty, all members.
        pub start: Vec<ComponentName>,
        /// If empty, all members.
        pub stop: Vec<ComponentName>,
        pub switchover: Vec<Switchover>,
        /// After this it is Aborted. Its change stays.
        pub timeout_seconds: Option<i32>,
        pub ttl_seconds_after_succeed: Option<i32>,
        pub ttl_seconds_after_unsuccessful_completion: Option<i32>,
        pub r#type: OpsType,
        pub upgrade: Option<Upgrade>,
        pub vertical_scaling: Vec<VerticalScaling>,
        pub volume_expansion: Vec<VolumeExpansion>,
    }

    pub struct ComponentName {
        /// A component or a sharding.
        pub component_name: Required<String>,
    }

    pub struct Amounts {
        pub claims: Vec<ResourceClaim>,
        pub limits: BTreeMap<String, Quantity>,
        pub requests: BTreeMap<String, Quantity>,
    }

    pub struct VerticalScaling {
        pub component_name: Required<String>,
        pub instances: Vec<TemplateAmounts>,
        /// They replace the member's as a whole.
        #[serde(flatten)]
        pub resources: Amounts,
    }

    pub struct TemplateAmounts {
        pub name: Required<String>,
        #[serde(flatten)]
        pub resources: Amounts,
    }

    pub struct HorizontalScaling {
        pub component_name: Required<String>,
        /// The new number of pods, in place of scaleIn and scaleOut. For a sharding, in each shard.
        pub replicas: Option<i32>,
        pub scale_in: Option<ScaleIn>,
        pub scale_out: Option<ScaleOut>,
        /// The new number, for a sharding.
        pub shards: Option<i32>,
    }

    pub struct ScaleIn {
        pub instances: Vec<TemplateChange>,
        pub online_instances_to_offline: Vec<String>,
        /// If unset, as many as the lists name.
        pub replica_changes: Option<i32>,
    }

    pub struct ScaleOut {
        pub from_backup: Option<FromBackup>,
        pub instances: Vec<TemplateChange>,
        pub new_instances: Vec<InstanceTemplate>,
        pub offline_instances_to_online: Vec<String>,
        /// If unset, as many as the lists name.
        pub replica_changes: Option<i32>,
    }

    pub struct TemplateChange {
        pub name: Required<String>,
        pub replica_changes: i32,
    }

    pub struct VolumeExpansion {
        pub component_name: Required<String>,
        pub volume_claim_templates: Required<Vec<VolumeSize>>,
    }

    pub struct VolumeSize {
        pub name: Required<String>,
        pub storage: Quantity,
    }

    pub struct Upgrade {
        pub components: Vec<ComponentUpgrade>,
    }

    pub struct ComponentUpgrade {
        pub component_definition_name: Option<String>,
        pub component_name: Required<String>,
        /// An empty one means the newest.
        pub service_version: Option<String>,
    }

    pub struct Switchover {
        /// The pod that is to take over. If unset, the engine chooses.
        pub candidate_name: String,
        pub component_name: String,
        /// The Component's own name, in place of componentName.
        pub component_object_name: String,
        /// The pod that leads now.
        pub instance_name: Required<String>,
    }

    pub struct Expose {
        pub component_name: String,
        pub services: Required<Vec<ExposedService>>,
        pub switch: ExposeSwitch,
    }

    pub struct ExposedService {
        pub name: Required<String>,
        pub annotations: BTreeMap<String, String>,
        pub external_traffic_policy: Option<String>,
        pub internal_traffic_policy: Option<String>,
        pub ip_families: Option<Vec<String>>,
        pub ip_family_policy: Option<String>,
        pub pod_selector: Option<BTreeMap<String, String>>,
        /// If empty, those of the definition's Services.
        pub ports: Vec<ServicePort>,
        pub role_selector: String,
        pub service_type: Option<String>,
    }
}

api_structs! {
    pub struct Reconfigure {
        pub component_name: Required<String>,
        pub parameters: Vec<Assignment>,
    }

    pub struct Assignment {
        pub key: Required<String>,
        pub value: Option<String>,
    }

    pub struct Rebuild {
        pub backup_name: String,
        pub component_name: Required<String>,
        #[serde(default)]
        pub in_place: Required<bool>,
        pub instances: Required<Vec<RebuiltInstance>>,
        pub restore_env: Vec<EnvVar>,
        pub source_backup_target_name: String,
    }

    pub struct RebuiltInstance {
        pub name: Required<String>,
        pub target_node_name: String,
    }

    pub struct CustomOps {
        pub components: Required<Vec<CustomComponent>>,
        pub max_concurrent_components: Option<IntOrString>,
        pub ops_definition_name: Required<String>,
        pub service_account_name: String,
    }

    pub struct CustomComponent {
        pub component_name: Required<String>,
        pub parameters: Vec<CustomParameter>,
    }

    pub struct CustomParameter {
        pub name: Required<String>,
        pub value: String,
        pub value_from: Option<ParameterSource>,
    }

    pub struct ParameterSource {
        pub config_map_key_ref: Option<KeySelector>,
        pub secret_key_ref: Option<KeySelector>,
    }

    pub struct KeySelector {
        pub key: Required<String>,
        pub name: String,
        pub optional: bool,
    }
}

api_structs! {
    pub struct NamedValue {
        pub name: Required<String>,
        pub value: Required<String>,
    }

    pub struct BackupOps {
        pub backup_method: String,
        pub backup_name: String,
        pub backup_policy_name: String,
        #[serde(default = "delete")]
        pub deletion_policy: Required<String>,
        pub parameters: Vec<NamedValue>,
        pub parent_backup_name: String,
        pub retention_period: String,
    }

    pub struct RestoreOps {
        pub backup_name: Required<String>,
        pub backup_namespace: String,
        pub defer_post_ready_until_cluster_running: bool,
        pub env: Vec<EnvVar>,
        pub parameters: Vec<NamedValue>,
        /// For the component that is restored, in place of the number that the original had.
        pub replicas: Option<i32>,
        /// For the archive of a log: a time with its zone, or latest.
        pub restore_point_in_time: String,
        #[serde(default = "parallel")]
        pub volume_restore_policy: Required<String>,
        /// Leave out the original's spec.backup, so that the copy is not backed up.
        pub without_schedule: bool,
    }

    pub struct FromBackup {
        pub name: Required<String>,
        pub namespace: String,
        pub restore_env: Vec<EnvVar>,
        pub restore_point_in_time: String,
    }
}

api_structs! {
    pub struct OpsStatus {
        pub cancel_timestamp: Option<Time>,
        /// The Cluster's generation once it had the change.
        pub cluster_generation: Option<i64>,
        pub completion_timestamp: Option<Time>,
        pub components: BTreeMap<String, ComponentProgress>,
        pub conditions: Vec<Condition>,
        pub extras: Vec<BTreeMap<String, String>>,
        pub last_configuration: Option<LastConfiguration>,
        /// What it waits for, or why it has ended without success.
        pub message: String,
        pub phase: Option<OpsPhase>,
        /// How many pods, claims or Services are done, of how many.
        pub progress: String,
        pub start_timestamp: Option<Time>,
        pub waits: Vec<Wait>,
    }

    pub struct ComponentProgress {
        pub last_failed_time: Option<Time>,
        pub message: String,
        pub phase: Option<Phase>,
        pub pre_check: Option<PreCheck>,
        pub progress_details: Vec<ProgressDetail>,
        pub reason: String,
    }

    pub struct PreCheck {
        pub message: String,
        pub pass: Required<bool>,
    }

    pub struct ProgressDetail {
        pub action_name: String,
        pub action_tasks: Vec<ActionTask>,
        pub end_time: Option<Time>,
        /// For a switchover, the role that is to move.
        pub group: String,
        pub message: String,
        /// Such as Pod/NAME or PVC/NAME.
        pub object_key: String,
        /// For a rebuild, the UIDs of the pod and the claims that are to go.
        pub replaced: Vec<String>,
        pub start_time: Option<Time>,
        pub status: Progress,
        /// For a rebuild, where the new pod is to run.
        pub target_node: String,
    }

    pub struct ActionTask {
        pub namespace: Required<String>,
        pub object_key: Required<String>,
        /// Its pod has been seen, so one that is missing was lost.
        pub started: bool,
        pub retries: Option<i32>,
        pub status: Required<String>,
        pub target_pod_name: String,
    }

    pub struct LastConfiguration {
        pub components: BTreeMap<String, LastComponent>,
    }

    /// A member as it was before. Scaling counts from this, and a cancellation returns to it.
    pub struct LastComponent {
        pub component_definition_name: String,
        pub instances: Vec<InstanceTemplate>,
        pub offline_instances: Vec<String>,
        pub replicas: Option<i32>,
        #[serde(flatten)]
        pub resources: Amounts,
        pub service_version: String,
        pub shards: Option<i32>,
    }
}

impl OpsPhase {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Aborted | Self::Cancelled | Self::Failed | Self::Succeed)
    }
}

impl OpsRequest {
    pub fn phase(&self) -> OpsPhase {
        self.status.as_ref().and_then(|status| status.phase).unwrap_or(OpsPhase::Pending)
    }
}

fn delete() -> String {
    "Delete".into()
}

fn parallel() -> String {
    "Parallel".into()
}
