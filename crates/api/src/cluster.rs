//! Cluster: the desired state of one database or message broker, and the only kind that most users write.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{EnvVar, ResourceRequirements, ServiceSpec},
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};

use crate::{
    ClaimTemplate, ComponentSettings, InstanceTemplate, Issuer, Ordinals, Phase, Required, SchedulingPolicy,
    TerminationPolicy, Wait,
    legacy::{LegacyClusterFields, LegacyComponentFields, StoredSpec},
};

api_enums! {
    pub enum ServiceType {
        /// Reachable inside the Kubernetes cluster only.
        ClusterIP,
        /// Reachable through an external load balancer.
        LoadBalancer,
        /// Reachable on a port of every node.
        NodePort,
    }

    pub enum ActionPhase {
        /// The last attempt failed. The action is repeated.
        Failed,
        /// The action is waiting or running.
        Pending,
        /// Not used by Ashlar.
        Running,
        /// The action was not run and is no longer needed.
        Skipped,
        /// The action has succeeded.
        Succeeded,
    }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "Cluster", namespaced, status = "ClusterStatus")]
    #[kube(category = "kubeblocks", category = "all", doc = "A database or message broker, made of components.")]
    #[kube(printcolumn = r#"{"name": "CLUSTER-DEFINITION", "type": "string", "jsonPath": ".spec.clusterDef"}"#)]
    #[kube(printcolumn = r#"{"name": "TERMINATION-POLICY", "type": "string", "jsonPath": ".spec.terminationPolicy"}"#)]
    pub struct ClusterSpec {
        /// Schedules backups, by editing the BackupSchedule of each component that has the method.
        pub backup: Option<ClusterBackup>,
        /// The name of a ClusterDefinition. Without one, each component must name its own definition.
        pub cluster_def: String,
        /// The components, such as a database, its sentinels or a proxy. A Cluster has at most 128 components and
        /// shardings. Removing an entry deletes that component.
        pub component_specs: Vec<ClusterComponent>,
        /// Keep the Secret `CLUSTER-conn-credential`, and a Service `CLUSTER-NAME` for each component, as KubeBlocks did
        /// before 1.0. If the field is removed, they stay until you delete the Secret.
        pub connection_credential: Option<CredentialSource>,
        /// The other namespaces whose Databases and DatabaseUsers may use this Cluster, or `*` for all.
        pub database_namespaces: Vec<String>,
        /// Fills a new Cluster from a Backup. It has no effect on a Cluster that already exists.
        pub restore: Option<ClusterRestore>,
        /// The RuntimeClass of all pods.
        pub runtime_class_name: String,
        /// Where pods may run, for components that have no `schedulingPolicy` of their own.
        pub scheduling_policy: Option<SchedulingPolicy>,
        /// Services to create in addition to those of the components' definitions.
        pub services: Vec<ClusterService>,
        /// Groups of identical components, each of which holds one shard of the data.
        pub shardings: Vec<ClusterSharding>,
        /// What deleting the Cluster does.
        pub termination_policy: TerminationPolicy,
        /// The name of one of the ClusterDefinition's topologies. Defaults to its default topology.
        pub topology: String,
        #[serde(flatten)]
        pub legacy: LegacyClusterFields,
        #[serde(skip)]
        pub stored: StoredSpec,
    }

    pub struct CredentialSource {
        /// The component whose first account and Service the Secret has, under the keys `username`, `password`, `host`,
        /// `port` and `endpoint`.
        pub component_name: Required<String>,
    }

    pub struct ClusterBackup {
        /// The method that archives WAL or binlog. Defaults to the engine's first continuous method.
        pub continuous_method: String,
        /// How many CPU cores a full or incremental backup of a built-in engine may use to compress, encrypt and
        /// upload. Defaults to 1.
        #[schemars(range(min = 1, max = 64))]
        pub cores: Option<i32>,
        /// When full backups start: five cron fields, in UTC. If unset, the BackupSchedule keeps its own.
        pub cron_expression: String,
        /// Take full backups on a schedule.
        pub enabled: bool,
        /// Take incremental backups on a schedule, with the method that builds on `method`. This also schedules
        /// full backups, as `enabled` does.
        pub incremental_backup_enabled: bool,
        /// When incremental backups start: five cron fields, in UTC.
        pub incremental_cron_expression: String,
        /// The method for full backups, from the engine's BackupPolicyTemplate.
        pub method: Required<String>,
        /// Archive WAL or binlog for point-in-time recovery. This also schedules full backups, as `enabled` does.
        pub pitr_enabled: bool,
        /// The BackupRepo to write to. Defaults to the default BackupRepo.
        pub repo_name: String,
        /// How long backups are kept, such as `12h`, `7d` or `1y6mo`. If unset, the BackupSchedule keeps its own.
        pub retention_period: String,
        /// A scheduled backup is skipped if it cannot start within this many minutes. By default there is no deadline.
        pub starting_deadline_minutes: Option<i64>,
    }

    pub struct ClusterRestore {
        /// Parameters for the restore steps of the backup's ActionSet. Keys under `dataprotection.kubeblocks.io/` are
        /// options instead: `restore-env`, `source-target-name` and `source-target-pod-name`.
        pub parameters: BTreeMap<String, String>,
        /// For a continuous Backup, the time to recover to: an RFC 3339 time, or `latest`.
        pub pitr: String,
        /// The Backup to restore, or the BackupRepo in which to look for one.
        pub source: RestoreSource,
    }

    pub struct RestoreSource {
        /// Must be `dataprotection.kubeblocks.io`.
        pub api_group: Required<String>,
        /// `Backup`, or `BackupRepo` for the newest data that a Cluster of this name and namespace has left there. With
        /// `BackupRepo`, the Cluster starts empty if it has no backup at all.
        pub kind: Required<String>,
        /// The name of the Backup or BackupRepo.
        pub name: Required<String>,
        /// The Backup's namespace. Defaults to the Cluster's. A Backup elsewhere must allow this namespace with the
        /// annotation `ashlar.dev/allowed-namespaces`.
        pub namespace: String,
    }

    /// One component of a Cluster, or the template of a sharding's shards.
    pub struct ClusterComponent {
        /// The component's name, which cannot be changed. Its Component is named `CLUSTER-NAME`. Not used in a
        /// sharding's template.
        pub name: String,
        /// The ComponentDefinition: a name, a prefix of a name, or a regular expression. Defaults to the one that the
        /// topology or the ShardingDefinition names.
        pub component_def: String,
        #[serde(flatten)]
        pub settings: ComponentSettings,
        /// Where the TLS certificate comes from. By default the operator issues and renews it.
        pub issuer: Option<Issuer>,
        /// Changes to the Services that the definition declares.
        pub services: Vec<ServiceOverride>,
        /// Serve TLS. The definition must support it.
        pub tls: bool,
        #[serde(flatten)]
        pub legacy: LegacyComponentFields,
    }

    /// Changes one of the definition's Services. Listing a Service also creates it if it is off by default.
    pub struct ServiceOverride {
        /// The Service's `name` in the definition.
        pub name: Required<String>,
        /// Annotations to add to the Service.
        pub annotations: BTreeMap<String, String>,
        /// Create one Service for each pod. Defaults to the definition's setting.
        pub pod_service: Option<bool>,
        /// The Service's type. Defaults to the definition's.
        pub service_type: Option<ServiceType>,
    }

    /// A Service that belongs to the Cluster itself.
    pub struct ClusterService {
        /// The name by which `serviceRefs` and Expose requests refer to this entry.
        pub name: Required<String>,
        /// The Service's annotations.
        pub annotations: BTreeMap<String, String>,
        /// The component or sharding whose pods the Service selects. Defaults to all of the Cluster's pods.
        pub component_selector: String,
        /// Labels to add to the Service.
        pub labels: BTreeMap<String, String>,
        /// Select only pods with this role. Needs `componentSelector`.
        pub role_selector: String,
        /// The Service is named `CLUSTER-SERVICENAME`, or just `CLUSTER` if this is empty.
        pub service_name: String,
        /// From `v1alpha1`. Use `componentSelector`.
        pub sharding_selector: Option<String>,
        /// The Service's spec, to whose selector the operator adds its labels. It needs ports unless it is headless or
        /// an ExternalName.
        pub spec: Option<ServiceSpec>,
    }

    /// A group of identical Components, one for each shard.
    pub struct ClusterSharding {
        /// The sharding's name. Each shard's Component is named `CLUSTER-NAME-ID`, with a generated ID.
        pub name: Required<String>,
        /// The shards to remove, by the names of their Components. New shards replace them unless `shards` is lowered
        /// too.
        pub offline: Vec<String>,
        /// Groups of shards that differ from `template`.
        pub shard_templates: Vec<ShardTemplate>,
        /// The ShardingDefinition: a name, a prefix of a name, or a regular expression. Defaults to the topology's.
        pub sharding_def: String,
        /// The total number of shards, from 1 to 2048, including those of `shardTemplates`.
        pub shards: i32,
        /// The settings of every shard.
        pub template: Option<ClusterComponent>,
    }

    /// Settings for some of the shards. A field that is set replaces the same field of the sharding's template as a
    /// whole.
    pub struct ShardTemplate {
        /// The template's name, which is unique in the sharding.
        pub name: Required<String>,
        /// Replaces the `annotations` of these shards.
        pub annotations: BTreeMap<String, String>,
        /// Replaces the `componentDef` of these shards.
        pub comp_def: String,
        /// Replaces the `env` of these shards.
        pub env: Vec<EnvVar>,
        /// Replaces the `flatInstanceOrdinal` of these shards.
        pub flat_instance_ordinal: Option<bool>,
        /// Replaces the `instances` of these shards.
        pub instances: Vec<InstanceTemplate>,
        /// Replaces the `labels` of these shards.
        pub labels: BTreeMap<String, String>,
        /// Replaces the `ordinals` of these shards.
        pub ordinals: Option<Ordinals>,
        /// Replaces the `replicas` of these shards.
        pub replicas: Option<i32>,
        /// Replaces the `resources` of these shards.
        pub resources: Option<ResourceRequirements>,
        /// Replaces the `schedulingPolicy` of these shards.
        pub scheduling_policy: Option<SchedulingPolicy>,
        /// Replaces the `serviceVersion` of these shards.
        pub service_version: String,
        /// The IDs of existing shards without a shard template that this one takes over.
        #[serde(rename = "shardIDs")]
        pub shard_ids: Vec<String>,
        /// Replaces the sharding's `shardingDef` for these shards.
        pub sharding_def: String,
        /// How many of the sharding's shards use this template. Defaults to 0.
        pub shards: Option<i32>,
        /// Replaces the `volumeClaimTemplates` of these shards.
        pub volume_claim_templates: Vec<ClaimTemplate>,
    }

    pub struct ClusterStatus {
        /// The state of each component, by name.
        pub components: BTreeMap<String, ClusterComponentStatus>,
        /// `Ready`, `Available`, `ProvisioningStarted` and `ApplyResources`. Where they apply, also `Reconciling`,
        /// `Stalled`, `Backup`, `Restore`, `FieldsIgnored`, `Misconfigured` and `Notice`.
        pub conditions: Vec<Condition>,
        /// The first entry of `waits`, as a sentence.
        pub message: String,
        /// The `metadata.generation` that this status describes.
        pub observed_generation: Option<i64>,
        /// A summary of the components' phases.
        pub phase: Option<Phase>,
        /// The state of each sharding, by name.
        pub shardings: BTreeMap<String, ShardingStatus>,
        /// The reason and the object of the first entry of `waits`.
        pub waiting_for: String,
        /// Why the Cluster is not ready, with the root cause first.
        pub waits: Vec<Wait>,
    }

    /// What a Cluster reports about one component or sharding.
    pub struct ClusterComponentStatus {
        /// The name of the ComponentDefinition that was chosen.
        pub comp_def: String,
        /// The extensions that the image was chosen for. They stay when the last Database that names them is deleted.
        pub extensions: Vec<String>,
        /// The error of each failed pod, by `KIND/NAME`.
        pub message: BTreeMap<String, String>,
        /// The Cluster's `metadata.generation` that this entry describes.
        pub observed_generation: Option<i64>,
        /// The Component's phase, or a summary of the shards' phases. Absent until it is first created.
        pub phase: Option<Phase>,
        /// The primary and its standbys, for an engine whose failover the operator manages. Not set for a sharding.
        pub replication: Option<crate::ReplicationStatus>,
        /// The engine version that was chosen.
        pub service_version: String,
        /// Whether the Components have the Cluster's current spec and have acted on it.
        pub up_to_date: bool,
    }

    pub struct ShardingStatus {
        #[serde(flatten)]
        pub common: ClusterComponentStatus,
        /// Whether the first shards have been created. Shards that come later need the `shardAdd` action.
        #[serde(rename = "founded")]
        pub bootstrapped: bool,
        /// The state of the sharding's `postProvision` action.
        pub post_provision: Option<ActionStatus>,
        /// The state of the sharding's `preTerminate` action.
        pub pre_terminate: Option<ActionStatus>,
        /// The name of the ShardingDefinition that was chosen.
        pub sharding_def: String,
    }

    pub struct ActionStatus {
        /// When the action succeeded.
        pub completion_time: Option<Time>,
        /// The error of the last failed attempt.
        pub message: String,
        /// How far the action has come.
        pub phase: Option<ActionPhase>,
        /// When the operator first tried to run the action.
        pub start_time: Option<Time>,
    }
}

impl Cluster {
    /// Whether the Databases and DatabaseUsers of this namespace may use the Cluster.
    pub fn allows_databases_of(&self, namespace: &str) -> bool {
        self.metadata.namespace.as_deref() == Some(namespace)
            || self.spec.database_namespaces.iter().any(|allowed| allowed == namespace || allowed == "*")
    }
}
