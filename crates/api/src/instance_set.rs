//! InstanceSet: the pods and volume claims of one Component.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{ObjectReference, PersistentVolumeClaimSpec, PersistentVolumeClaimStatus, PodSpec},
    apimachinery::pkg::{
        apis::meta::v1::{Condition, LabelSelector},
        util::intstr::IntOrString,
    },
};

use crate::{
    Action, Durability, FailoverRecord, InstanceUpdateStrategy, InstanceVariation, Ordinals, PodManagementPolicy,
    PodUpdatePolicy, Probe, ReplicationStatus, Required, RetentionPolicy, Role, UpdateStrategy, Wait,
};

api_enums! {
    pub enum Presence { Absent, Present, Terminating }
    pub enum DesiredState { Active, Offline, Released }

    /// Where a pod stands with its engine. It starts as Founding or Pending, and is a Member once it has been ready.
    pub enum Membership { Founding, Pending, Joining, Member, Leaving, Left }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "workloads.kubeblocks.io", version = "v1", kind = "InstanceSet", namespaced)]
    #[kube(status = "InstanceSetStatus", shortname = "its", category = "kubeblocks")]
    #[kube(doc = "The pods and volume claims of one Component.")]
    #[kube(printcolumn = r#"{"name": "DESIRED", "type": "string", "jsonPath": ".spec.replicas"}"#)]
    #[kube(printcolumn = r#"{"name": "UP-TO-DATE", "type": "string", "jsonPath": ".status.updatedReplicas"}"#)]
    #[kube(printcolumn = r#"{"name": "READY", "type": "string", "jsonPath": ".status.readyReplicas"}"#)]
    #[kube(printcolumn = r#"{"name": "AVAILABLE", "type": "string", "jsonPath": ".status.availableReplicas"}"#)]
    pub struct InstanceSetSpec {
        pub agent: Option<AgentSpec>,
        pub configs: Vec<InstanceConfig>,
        /// The variables that hold credentials. When one changes, pods are recreated unless their agent reloads it.
        pub credential_vars: Vec<String>,
        pub default_template_ordinals: Option<Ordinals>,
        pub disable_default_headless_service: bool,
        #[serde(rename = "enableInstanceAPI")]
        pub enable_instance_api: bool,
        pub flat_instance_ordinal: bool,
        pub instance_assistant_objects: Vec<ObjectReference>,
        pub instance_update_strategy: Option<InstanceUpdateStrategy>,
        pub instances: Vec<SetInstanceTemplate>,
        pub lifecycle_actions: Option<SetActions>,
        pub member_update_strategy: Option<UpdateStrategy>,
        pub membership_reconfiguration: Option<MembershipReconfiguration>,
        pub min_ready_seconds: Option<i32>,
        pub offline_instances: Vec<String>,
        pub ordinals: Option<Ordinals>,
        pub parallel_pod_management_concurrency: Option<IntOrString>,
        /// Update no pod.
        pub paused: bool,
        pub persistent_volume_claim_retention_policy: Option<RetentionPolicy>,
        pub pod_management_policy: Option<PodManagementPolicy>,
        pub pod_update_policy: Option<PodUpdatePolicy>,
        pub pod_upgrade_policy: Option<PodUpdatePolicy>,
        #[serde(default = "crate::one")]
        pub replicas: i32,
        /// What may grow without a restart, such as limits.cpu.
        pub resizable: Vec<String>,
        pub roles: Vec<Role>,
        pub selector: LabelSelector,
        pub stop: Option<bool>,
        pub template: PodTemplate,
        pub template_vars: BTreeMap<String, String>,
        pub volume_claim_templates: Vec<SetClaimTemplate>,
    }

    /// What the pods' agents are told. Changing it restarts nothing.
    pub struct AgentSpec {
        pub available_probe: Option<Probe>,
        pub data_dump: Option<Action>,
        pub data_load: Option<Action>,
        /// If set, the operator decides who leads.
        pub failover: Option<Durability>,
        pub member_join: Option<Action>,
        pub member_leave: Option<Action>,
        /// The engine takes a new password without a restart.
        pub reloads_credentials: bool,
        pub role_probe: Option<Probe>,
    }

    pub struct InstanceConfig {
        pub name: Required<String>,
        pub config_hash: String,
        /// If set, reconfigure runs for each value that changes. Otherwise it runs when a file does.
        pub dynamic: Option<DynamicValues>,
        /// The SHA-256 of each file, which reconfigure waits to see in the pod.
        pub files: BTreeMap<String, String>,
        pub generation: Option<i64>,
        /// Variables for reconfigure.
        pub parameters: BTreeMap<String, String>,
        pub reconfigure: Option<Action>,
        pub reconfigure_action_name: String,
        pub reconfigure_args: Vec<Vec<String>>,
        /// Recreate pods when configHash changes.
        pub restart: bool,
        pub volume_name: String,
    }

    pub struct DynamicValues {
        /// What a parameter returns to when the user no longer sets it. Without that, the pod is recreated.
        pub defaults: BTreeMap<String, String>,
        pub values: BTreeMap<String, String>,
    }

    pub struct SetInstanceTemplate {
        #[serde(flatten)]
        pub variation: InstanceVariation,
        /// By container name.
        pub images: BTreeMap<String, String>,
        pub volume_claim_templates: Vec<SetClaimTemplate>,
    }

    pub struct SetActions {
        pub reconfigure: Option<Action>,
        pub switchover: Option<Action>,
        pub template_vars: BTreeMap<String, String>,
    }

    pub struct MembershipReconfiguration {
        pub switchover: Option<Action>,
    }

    pub struct TemplateMetadata {
        pub annotations: BTreeMap<String, String>,
        pub finalizers: Vec<String>,
        pub labels: BTreeMap<String, String>,
        pub name: String,
        pub namespace: String,
    }

    pub struct PodTemplate {
        pub metadata: Option<TemplateMetadata>,
        pub spec: Option<PodSpec>,
    }

    pub struct SetClaimTemplate {
        pub api_version: String,
        pub kind: String,
        pub metadata: Option<TemplateMetadata>,
        pub spec: Option<PersistentVolumeClaimSpec>,
        pub status: Option<PersistentVolumeClaimStatus>,
    }

    pub struct InstanceSetStatus {
        pub assigned_ordinals: BTreeMap<String, Ordinals>,
        pub available_replicas: Option<i32>,
        pub conditions: Vec<Condition>,
        pub current_replicas: Option<i32>,
        pub current_revision: String,
        pub current_revisions: BTreeMap<String, String>,
        pub deferred_updated_revisions: BTreeMap<String, String>,
        pub failover: Option<FailoverRecord>,
        pub init_replicas: Option<i32>,
        pub instance_status: Vec<InstanceStatus>,
        pub members_status: Vec<RoleStatus>,
        pub observed_generation: Option<i64>,
        pub ready_init_replicas: Option<i32>,
        pub ready_replicas: Option<i32>,
        pub replicas: i32,
        pub replication: Option<ReplicationStatus>,
        pub templates_status: Vec<TemplateStatus>,
        pub update_revision: String,
        pub update_revisions: BTreeMap<String, String>,
        pub updated_replicas: Option<i32>,
        /// Why the pods are not as the spec asks, deepest cause first.
        pub waits: Vec<Wait>,
    }

    pub struct InstanceStatus {
        pub pod_name: String,
        /// Ready, with a role if there are roles, and with nothing awaited by the engine.
        pub available: bool,
        pub configs: Vec<AppliedConfig>,
        pub current_revision: String,
        pub current_state: Option<Presence>,
        pub desired_state: Option<DesiredState>,
        pub failed: bool,
        pub membership: Option<Membership>,
        pub ready: bool,
        pub role: String,
        pub template_name: String,
        pub up_to_date: bool,
        pub update_revision: String,
        pub volume_expansion: bool,
    }

    pub struct AppliedConfig {
        pub name: Required<String>,
        pub config_hash: String,
        pub generation: Option<i64>,
    }

    pub struct RoleStatus {
        pub pod_name: String,
        pub role: Option<Role>,
    }

    pub struct TemplateStatus {
        pub name: Required<String>,
        pub available_replicas: Option<i32>,
        pub current_replicas: Option<i32>,
        pub ready_replicas: Option<i32>,
        pub replicas: Option<i32>,
        pub updated_replicas: Option<i32>,
    }
}
