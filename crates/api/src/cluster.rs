//! Cluster: what a user asks for.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{EnvVar, ResourceRequirements, ServiceSpec},
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};

use crate::{
    ClaimTemplate, ComponentSettings, InstanceTemplate, Issuer, Ordinals, Phase, Required, SchedulingPolicy,
    TerminationPolicy, Wait,
};

api_enums! {
    pub enum ServiceType { ClusterIP, LoadBalancer, NodePort }
    pub enum ActionPhase { Failed, Pending, Running, Skipped, Succeeded }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "Cluster", namespaced, status = "ClusterStatus")]
    #[kube(category = "kubeblocks", category = "all", doc = "A database or message broker.")]
    #[kube(printcolumn = r#"{"name": "CLUSTER-DEFINITION", "type": "string", "jsonPath": ".spec.clusterDef"}"#)]
    #[kube(printcolumn = r#"{"name": "TERMINATION-POLICY", "type": "string", "jsonPath": ".spec.terminationPolicy"}"#)]
    pub struct ClusterSpec {
        pub backup: Option<ClusterBackup>,
        /// The ClusterDefinition. Without one, each member names its own definition.
        pub cluster_def: String,
        pub component_specs: Vec<ClusterComponent>,
        pub restore: Option<ClusterRestore>,
        pub runtime_class_name: String,
        /// For members that have none of their own.
        pub scheduling_policy: Option<SchedulingPolicy>,
        pub services: Vec<ClusterService>,
        pub shardings: Vec<ClusterSharding>,
        pub termination_policy: TerminationPolicy,
        /// One of the ClusterDefinition's topologies; its default unless given.
        pub topology: String,
    }

    pub struct ClusterBackup {
        pub continuous_method: String,
        pub cron_expression: String,
        pub enabled: bool,
        pub incremental_backup_enabled: bool,
        pub incremental_cron_expression: String,
        pub method: Required<String>,
        /// Archive the log, for point-in-time recovery. It also schedules the full backups, as enabled does.
        pub pitr_enabled: bool,
        pub repo_name: String,
        pub retention_period: String,
        pub starting_deadline_minutes: Option<i64>,
    }

    pub struct ClusterRestore {
        pub parameters: BTreeMap<String, String>,
        pub pitr: String,
        pub source: RestoreSource,
    }

    pub struct RestoreSource {
        pub api_group: Required<String>,
        pub kind: Required<String>,
        pub name: Required<String>,
        pub namespace: String,
    }

    pub struct ClusterComponent {
        pub name: String,
        /// A ComponentDefinition's name, a prefix of it, or a regular expression.
        pub component_def: String,
        #[serde(flatten)]
        pub settings: ComponentSettings,
        pub issuer: Option<Issuer>,
        pub services: Vec<ServiceOverride>,
        pub tls: bool,
    }

    /// Changes, or switches on, one of the definition's Services.
    pub struct ServiceOverride {
        pub name: Required<String>,
        pub annotations: BTreeMap<String, String>,
        /// One Service for each pod.
        pub pod_service: Option<bool>,
        pub service_type: Option<ServiceType>,
    }

    pub struct ClusterService {
        pub name: Required<String>,
        pub annotations: BTreeMap<String, String>,
        /// A component or a sharding.
        pub component_selector: String,
        pub role_selector: String,
        /// Follows the Cluster's name in the Service's.
        pub service_name: String,
        pub spec: Option<ServiceSpec>,
    }

    pub struct ClusterSharding {
        pub name: Required<String>,
        /// Shards to remove, by their Components' names.
        pub offline: Vec<String>,
        pub shard_templates: Vec<ShardTemplate>,
        pub sharding_def: String,
        pub shards: i32,
        pub template: Option<ClusterComponent>,
    }

    /// What some shards do differently. A field that is set replaces the template's as a whole.
    pub struct ShardTemplate {
        pub name: Required<String>,
        pub annotations: BTreeMap<String, String>,
        pub comp_def: String,
        pub env: Vec<EnvVar>,
        pub flat_instance_ordinal: Option<bool>,
        pub instances: Vec<InstanceTemplate>,
        pub labels: BTreeMap<String, String>,
        pub ordinals: Option<Ordinals>,
        pub replicas: Option<i32>,
        pub resources: Option<ResourceRequirements>,
        pub scheduling_policy: Option<SchedulingPolicy>,
        pub service_version: String,
        /// Existing shards that this template takes over.
        #[serde(rename = "shardIDs")]
        pub shard_ids: Vec<String>,
        pub sharding_def: String,
        pub shards: Option<i32>,
        pub volume_claim_templates: Vec<ClaimTemplate>,
    }

    pub struct ClusterStatus {
        pub components: BTreeMap<String, ClusterComponentStatus>,
        pub conditions: Vec<Condition>,
        pub message: String,
        pub observed_generation: Option<i64>,
        pub phase: Option<Phase>,
        pub shardings: BTreeMap<String, ShardingStatus>,
        /// The reason and the object of the first wait.
        pub waiting_for: String,
        /// Why the Cluster is not ready, deepest cause first.
        pub waits: Vec<Wait>,
    }

    pub struct ClusterComponentStatus {
        /// The ComponentDefinition that was chosen.
        pub comp_def: String,
        pub message: BTreeMap<String, String>,
        pub observed_generation: Option<i64>,
        pub phase: Option<Phase>,
        pub replication: Option<crate::ReplicationStatus>,
        /// The version that was chosen.
        pub service_version: String,
        pub up_to_date: bool,
    }

    pub struct ShardingStatus {
        #[serde(flatten)]
        pub common: ClusterComponentStatus,
        /// The first shards have all been created; later ones need shardAdd.
        #[serde(rename = "founded")]
        pub bootstrapped: bool,
        pub post_provision: Option<ActionStatus>,
        pub pre_terminate: Option<ActionStatus>,
        pub sharding_def: String,
    }

    pub struct ActionStatus {
        pub completion_time: Option<Time>,
        pub message: String,
        pub phase: Option<ActionPhase>,
        pub start_time: Option<Time>,
    }
}
