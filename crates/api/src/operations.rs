//! OpsRequest: one change to a Cluster, which is queued, applied, and then tracked until it has taken effect.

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
        /// Take a backup, as `backup` says.
        Backup,
        /// Run the actions of an OpsDefinition, as `custom` says.
        Custom,
        /// Add or remove Services, as `expose` says.
        Expose,
        /// Change the number of replicas or shards, as `horizontalScaling` says.
        HorizontalScaling,
        /// Replace a replica's data, as `rebuildFrom` says.
        RebuildInstance,
        /// Change engine parameters, as `reconfigures` says.
        Reconfiguring,
        /// Recreate the pods of the components in `restart`.
        #[default]
        Restart,
        /// Create a new Cluster from a Backup, as `restore` says.
        Restore,
        /// Start the stopped components in `start`.
        Start,
        /// Delete the pods of the components in `stop`, and keep their PVCs.
        Stop,
        /// Move the primary role to another pod, as `switchover` says.
        Switchover,
        /// Change the engine version or the definition, as `upgrade` says.
        Upgrade,
        /// Change CPU and memory, as `verticalScaling` says.
        VerticalScaling,
        /// Grow volumes, as `volumeExpansion` says.
        VolumeExpansion,
    }

    pub enum OpsPhase {
        /// The request timed out, or a later change overrode it. What it changed stays.
        Aborted,
        /// The request was cancelled before it started, or its scaling has been undone.
        Cancelled,
        /// The request's scaling is being undone.
        Cancelling,
        /// The request has passed its checks, and is writing its change.
        Creating,
        /// The request was refused, or its change did not take effect.
        Failed,
        /// The request waits in the queue, or for the Cluster's phase.
        Pending,
        /// The change is taking effect.
        Running,
        /// The change has taken effect.
        Succeed,
    }

    #[derive(Default)]
    pub enum Progress {
        /// It has failed.
        Failed,
        /// It has not started.
        #[default]
        Pending,
        /// It is under way.
        Processing,
        /// It is done.
        Succeed,
    }

    #[derive(Default)]
    pub enum ExposeSwitch {
        /// Remove the Services.
        Disable,
        /// Create the Services, or replace those of the same names.
        #[default]
        Enable,
    }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "operations.kubeblocks.io", version = "v1alpha1", kind = "OpsRequest", namespaced, shortname = "ops")]
    #[kube(status = "OpsStatus", category = "kubeblocks", category = "all")]
    #[kube(doc = "One change to a Cluster. Only cancel, force, enqueueOnForce and the time limits can be edited later.")]
    #[kube(printcolumn = r#"{"name": "TYPE", "type": "string", "jsonPath": ".spec.type"}"#)]
    #[kube(printcolumn = r#"{"name": "CLUSTER", "type": "string", "jsonPath": ".spec.clusterName"}"#)]
    #[kube(printcolumn = r#"{"name": "PROGRESS", "type": "string", "jsonPath": ".status.progress"}"#)]
    pub struct OpsSpec {
        /// For the type `Backup`: which backup to take.
        pub backup: Option<BackupOps>,
        /// Cancel the request if it has not started. A scaling of replicas or resources that has started is undone.
        pub cancel: bool,
        /// The Cluster to change, in the same namespace. For the type `Restore`, the Cluster to create.
        pub cluster_name: String,
        /// For the type `Custom`: the OpsDefinition to run, and on which components.
        pub custom: Option<CustomOps>,
        /// With `force`, still wait for earlier requests.
        #[serde(default)]
        pub enqueue_on_force: Required<bool>,
        /// For the type `Expose`: the Services to add or remove.
        pub expose: Vec<Expose>,
        /// Wait neither for earlier requests nor for the Cluster's phase. Also lets a rebuild replace a healthy pod.
        pub force: bool,
        /// For the type `HorizontalScaling`: the new numbers of replicas or shards.
        pub horizontal_scaling: Vec<HorizontalScaling>,
        /// How long to wait for the Cluster to exist and to be in a phase that allows the request, before it fails.
        #[serde(default)]
        pub pre_condition_deadline_seconds: i32,
        /// For the type `RebuildInstance`: the replicas to rebuild.
        pub rebuild_from: Vec<Rebuild>,
        /// For the type `Reconfiguring`: the parameters to change.
        pub reconfigures: Vec<Reconfigure>,
        /// For the type `Restart`: the components to restart.
        pub restart: Vec<ComponentName>,
        /// For the type `Restore`: the Backup to restore.
        pub restore: Option<RestoreOps>,
        /// For the type `Start`: the components to start. Defaults to all.
        pub start: Vec<ComponentName>,
        /// For the type `Stop`: the components to stop. Defaults to all.
        pub stop: Vec<ComponentName>,
        /// For the type `Switchover`: the primaries to replace.
        pub switchover: Vec<Switchover>,
        /// Abort the request this long after it started. Its change stays. By default there is no limit.
        pub timeout_seconds: Option<i32>,
        /// Delete the request this long after it succeeded. By default it is kept.
        pub ttl_seconds_after_succeed: Option<i32>,
        /// Delete the request this long after it failed, or was aborted or cancelled. By default it is kept.
        pub ttl_seconds_after_unsuccessful_completion: Option<i32>,
        /// What to do. It decides which other field is read.
        pub r#type: OpsType,
        /// For the type `Upgrade`: the new versions.
        pub upgrade: Option<Upgrade>,
        /// For the type `VerticalScaling`: the new CPU and memory.
        pub vertical_scaling: Vec<VerticalScaling>,
        /// For the type `VolumeExpansion`: the new volume sizes.
        pub volume_expansion: Vec<VolumeExpansion>,
    }

    pub struct ComponentName {
        /// The name of the component or sharding in the Cluster.
        pub component_name: Required<String>,
    }

    /// A container's resources. In a request they replace the present ones as a whole.
    pub struct Amounts {
        /// The pod's resource claims that the engine's container uses.
        pub claims: Vec<ResourceClaim>,
        /// The limits of the engine's container.
        pub limits: BTreeMap<String, Quantity>,
        /// The requests of the engine's container.
        pub requests: BTreeMap<String, Quantity>,
    }

    /// New resources for a component. They replace its `resources` as a whole.
    pub struct VerticalScaling {
        /// The name of the component or sharding in the Cluster.
        pub component_name: Required<String>,
        /// New resources for instance templates.
        pub instances: Vec<TemplateAmounts>,
        #[serde(flatten)]
        pub resources: Amounts,
    }

    pub struct TemplateAmounts {
        /// The instance template's name.
        pub name: Required<String>,
        #[serde(flatten)]
        pub resources: Amounts,
    }

    pub struct HorizontalScaling {
        /// The name of the component or sharding in the Cluster.
        pub component_name: Required<String>,
        /// The new number of replicas, in place of `scaleIn` and `scaleOut`. For a sharding, the number in each shard.
        pub replicas: Option<i32>,
        /// The replicas to remove.
        pub scale_in: Option<ScaleIn>,
        /// The replicas to add.
        pub scale_out: Option<ScaleOut>,
        /// For a sharding, the new number of shards. It cannot be combined with a change of replicas.
        pub shards: Option<i32>,
    }

    pub struct ScaleIn {
        /// How many replicas to remove from each instance template.
        pub instances: Vec<TemplateChange>,
        /// The names of the pods to remove. They are added to `offlineInstances`.
        pub online_instances_to_offline: Vec<String>,
        /// How many replicas to remove in total. Defaults to as many as the other fields name.
        pub replica_changes: Option<i32>,
    }

    pub struct ScaleOut {
        /// Fill the new replicas from a Backup, instead of copying all data from a running one.
        pub from_backup: Option<FromBackup>,
        /// How many replicas to add to each instance template.
        pub instances: Vec<TemplateChange>,
        /// Instance templates to add.
        pub new_instances: Vec<InstanceTemplate>,
        /// The names of pods to take out of `offlineInstances`.
        pub offline_instances_to_online: Vec<String>,
        /// How many replicas to add in total. Defaults to as many as the other fields name.
        pub replica_changes: Option<i32>,
    }

    pub struct TemplateChange {
        /// The instance template's name.
        pub name: Required<String>,
        /// How many replicas to add or remove.
        pub replica_changes: i32,
    }

    pub struct VolumeExpansion {
        /// The name of the component or sharding in the Cluster.
        pub component_name: Required<String>,
        /// The volumes to grow. Their StorageClass must allow expansion.
        pub volume_claim_templates: Required<Vec<VolumeSize>>,
    }

    pub struct VolumeSize {
        /// The volume claim template's name.
        pub name: Required<String>,
        /// The new size. A volume cannot shrink.
        pub storage: Quantity,
    }

    pub struct Upgrade {
        /// The components to upgrade.
        pub components: Vec<ComponentUpgrade>,
    }

    pub struct ComponentUpgrade {
        /// The new `componentDef`. By default it stays.
        pub component_definition_name: Option<String>,
        /// The name of the component or sharding in the Cluster.
        pub component_name: Required<String>,
        /// The new engine version. An empty string means the newest. By default it stays.
        pub service_version: Option<String>,
    }

    pub struct Switchover {
        /// The pod that is to become the primary. By default the engine chooses.
        pub candidate_name: String,
        /// The component or sharding that has the pod. By default all are searched.
        pub component_name: String,
        /// The full name of the Component that has the pod, in place of `componentName`.
        pub component_object_name: String,
        /// The pod that is the primary now. Defaults to the component's primary when the request starts.
        pub instance_name: String,
    }

    pub struct Expose {
        /// The component or sharding whose pods the Services select. Defaults to the whole Cluster.
        pub component_name: String,
        /// The Services, which become entries of the Cluster's `services`.
        pub services: Required<Vec<ExposedService>>,
        /// Whether to add the Services or remove them.
        pub switch: ExposeSwitch,
    }

    pub struct ExposedService {
        /// The Service is named `CLUSTER-COMPONENT-NAME`.
        pub name: Required<String>,
        /// The Service's annotations.
        pub annotations: BTreeMap<String, String>,
        /// The Service's `externalTrafficPolicy`. For a load balancer it defaults to `Local`.
        pub external_traffic_policy: Option<String>,
        /// The Service's `internalTrafficPolicy`.
        pub internal_traffic_policy: Option<String>,
        /// The Service's `ipFamilies`.
        pub ip_families: Option<Vec<String>>,
        /// The Service's `ipFamilyPolicy`.
        pub ip_family_policy: Option<String>,
        /// Select only pods with these labels.
        pub pod_selector: Option<BTreeMap<String, String>>,
        /// The Service's ports. Defaults to the ports of the definition's Services.
        pub ports: Vec<ServicePort>,
        /// Select only pods with this role. An engine with roles needs this or `podSelector`.
        pub role_selector: String,
        /// `ClusterIP` (the default), `NodePort` or `LoadBalancer`.
        pub service_type: Option<String>,
    }
}

api_structs! {
    pub struct Reconfigure {
        /// The name of the component or sharding in the Cluster.
        pub component_name: Required<String>,
        /// The parameters to change. If the engine refuses one, the last good settings return.
        pub parameters: Vec<Assignment>,
    }

    pub struct Assignment {
        /// The parameter's name.
        pub key: Required<String>,
        /// The new value. Without one, the parameter is removed from its file.
        pub value: Option<String>,
    }

    pub struct Rebuild {
        /// Fill the new volumes from this Backup, instead of copying all data from a running replica.
        pub backup_name: String,
        /// The name of the component or sharding in the Cluster.
        pub component_name: Required<String>,
        /// Delete each pod with its PVCs, and recreate it under the same name. Otherwise a new replica joins before the
        /// old one is removed. Shards need this.
        #[serde(default)]
        pub in_place: Required<bool>,
        /// The replicas to rebuild. One that may hold the only copy of some data is refused.
        pub instances: Required<Vec<RebuiltInstance>>,
        /// Environment variables for the restore's steps.
        pub restore_env: Vec<EnvVar>,
        /// Which of the Backup's targets to restore, if it has several. Defaults to the shard's name.
        pub source_backup_target_name: String,
    }

    pub struct RebuiltInstance {
        /// The pod's name.
        pub name: Required<String>,
        /// The node on which the new pod must run.
        pub target_node_name: String,
    }

    pub struct CustomOps {
        /// The components to run the actions on.
        pub components: Required<Vec<CustomComponent>>,
        /// How many of `components` are worked on at once, as a number or a percentage. Defaults to all.
        pub max_concurrent_components: Option<IntOrString>,
        /// The name of the OpsDefinition.
        pub ops_definition_name: Required<String>,
        /// The ServiceAccount of the actions' pods. Defaults to the component's.
        pub service_account_name: String,
    }

    pub struct CustomComponent {
        /// The name of the component or sharding in the Cluster.
        pub component_name: Required<String>,
        /// The parameters, which the OpsDefinition must declare. Each becomes an environment variable.
        pub parameters: Vec<CustomParameter>,
    }

    pub struct CustomParameter {
        /// The parameter's name.
        pub name: Required<String>,
        /// The value itself.
        pub value: String,
        /// Where to read the value. Takes precedence over `value`.
        pub value_from: Option<ParameterSource>,
    }

    pub struct ParameterSource {
        /// A key of a ConfigMap in the same namespace.
        pub config_map_key_ref: Option<KeySelector>,
        /// A key of a Secret in the same namespace.
        pub secret_key_ref: Option<KeySelector>,
    }

    pub struct KeySelector {
        /// The key to read.
        pub key: Required<String>,
        /// The name of the Secret or ConfigMap.
        pub name: String,
        /// Leave a parameter out if the object or the key does not exist. A passphrase is never optional.
        pub optional: bool,
    }
}

api_structs! {
    pub struct NamedValue {
        /// The parameter's name.
        pub name: Required<String>,
        /// The parameter's value.
        pub value: Required<String>,
    }

    pub struct BackupOps {
        /// The method. Defaults to the Cluster's `spec.backup.method`, or else the policy's first full method.
        pub backup_method: String,
        /// The Backup's name. Defaults to `backup-NAMESPACE-CLUSTER-TIME`.
        pub backup_name: String,
        /// The BackupPolicy. Needed unless the Cluster has exactly one default policy.
        pub backup_policy_name: String,
        /// What deleting the Backup does to its files: `Delete` removes them, and `Retain` leaves them.
        #[serde(default = "delete")]
        pub deletion_policy: Required<String>,
        /// Parameters for the method's ActionSet.
        pub parameters: Vec<NamedValue>,
        /// For an incremental or differential backup, the Backup to build on. Defaults to the latest that fits.
        pub parent_backup_name: String,
        /// How long to keep the backup, such as `12h`, `7d` or `1y6mo`. By default it never expires.
        pub retention_period: String,
    }

    pub struct RestoreOps {
        /// The Backup to restore. The new Cluster gets the spec and parameters that the Backup has recorded.
        pub backup_name: Required<String>,
        /// The Backup's namespace. Defaults to the request's. A Backup elsewhere needs the annotation
        /// `ashlar.dev/allowed-namespaces`.
        pub backup_namespace: String,
        /// Copy one database into the Cluster, which exists and keeps running.
        pub database: Option<DatabaseChoice>,
        /// Stored, but Ashlar does not act on it. The `postReady` steps always wait until all components run.
        pub defer_post_ready_until_cluster_running: bool,
        /// Environment variables for the restore's steps.
        pub env: Vec<EnvVar>,
        /// Replace the data of the Cluster, which exists and keeps its spec. Its old volumes are kept under other
        /// names, and are put back if the restore fails or the request is cancelled or deleted.
        pub in_place: bool,
        /// Parameters for the backup's ActionSet.
        pub parameters: Vec<NamedValue>,
        /// The number of replicas of the restored component. Defaults to the original's.
        pub replicas: Option<i32>,
        /// For a continuous Backup, the time to recover to: an RFC 3339 time, or `latest`.
        pub restore_point_in_time: String,
        /// Stored, but Ashlar does not act on it.
        #[serde(default = "parallel")]
        pub volume_restore_policy: Required<String>,
        /// Turn the original's scheduled backups and archiving off in the new Cluster.
        pub without_schedule: bool,
    }

    pub struct DatabaseChoice {
        /// The database's name in the Backup.
        pub name: Required<String>,
        /// The name that the database gets. A database of that name must be empty. Defaults to `name`.
        pub target_name: String,
    }

    pub struct FromBackup {
        /// The Backup's name. For a built-in engine it must be a backup of the same component.
        pub name: Required<String>,
        /// The Backup's namespace. Defaults to the request's.
        pub namespace: String,
        /// Environment variables for the restore's steps.
        pub restore_env: Vec<EnvVar>,
        /// For a continuous Backup, the time to recover to: an RFC 3339 time, or `latest`.
        pub restore_point_in_time: String,
    }
}

api_enums! {
    #[derive(Default)]
    pub enum InPlaceStep {
        /// The pods are being stopped.
        #[default]
        Stopping,
        /// The volumes are being bound to the PVCs that keep them.
        MovingVolumes,
        /// The InstanceSets are being replaced, so that nothing of the old data is on record.
        ReplacingSets,
        /// The new volumes are being filled, or the old ones are back, and the pods are being started.
        Starting,
    }
}

api_structs! {
    pub struct OpsStatus {
        /// When the operator began to undo the scaling.
        pub cancel_timestamp: Option<Time>,
        /// The Cluster's `metadata.generation` once it had the change.
        pub cluster_generation: Option<i64>,
        /// When the request ended.
        pub completion_timestamp: Option<Time>,
        /// The progress of each component or sharding, by name.
        pub components: BTreeMap<String, ComponentProgress>,
        /// `Validated`, and `Reconciling` until the request ends. Then a condition named after the final phase. Also
        /// `Notice` where it applies.
        pub conditions: Vec<Condition>,
        /// Ashlar never sets this field.
        pub extras: Vec<BTreeMap<String, String>>,
        /// How far a restore in place has come, and where the volumes are.
        pub in_place: Option<InPlaceStatus>,
        /// The components as they were before the request.
        pub last_configuration: Option<LastConfiguration>,
        /// What the request waits for, or why it ended without success.
        pub message: String,
        /// How far the request has come.
        pub phase: Option<OpsPhase>,
        /// How many pods, PVCs, Services or actions are done, such as `2/3`.
        pub progress: String,
        /// When the request left the queue and started.
        pub start_timestamp: Option<Time>,
        /// What the operator is waiting for, with the root cause first.
        pub waits: Vec<Wait>,
    }

    pub struct InPlaceStatus {
        /// The components and shardings that get new volumes. The first is the one that is restored.
        pub components: Vec<String>,
        /// Why the old volumes are put back.
        pub failure: Option<Wait>,
        /// The volumes that the restore had filled when it was undone. They may have taken writes.
        pub new_volumes: Vec<KeptVolume>,
        /// The volumes that the Cluster had before.
        pub old_volumes: Vec<KeptVolume>,
        /// The UIDs of the InstanceSets that are being replaced.
        pub replaced_sets: Vec<String>,
        /// What the request is doing.
        #[serde(default)]
        pub step: InPlaceStep,
    }

    pub struct KeptVolume {
        /// The annotations of the Cluster's PVC, without those of Kubernetes.
        pub annotations: BTreeMap<String, String>,
        /// The name of the Cluster's PVC.
        pub claim_name: String,
        /// The name of the PVC that keeps the volume.
        pub kept_claim_name: String,
        /// The labels of the Cluster's PVC.
        pub labels: BTreeMap<String, String>,
        /// The name of the PersistentVolume.
        pub volume_name: String,
    }

    pub struct ComponentProgress {
        /// Ashlar never sets this field.
        pub last_failed_time: Option<Time>,
        /// Why the engine refused the new parameters.
        pub message: String,
        /// The component's phase.
        pub phase: Option<Phase>,
        /// Ashlar never sets this field.
        pub pre_check: Option<PreCheck>,
        /// The progress of each object or custom action.
        pub progress_details: Vec<ProgressDetail>,
        /// Ashlar never sets this field.
        pub reason: String,
    }

    pub struct PreCheck {
        /// Ashlar never sets this field.
        pub message: String,
        /// Ashlar never sets this field.
        pub pass: Required<bool>,
    }

    pub struct ProgressDetail {
        /// For a custom request, the action's name.
        pub action_name: String,
        /// For a custom request, the action's run for each selected pod.
        pub action_tasks: Vec<ActionTask>,
        /// When the work ended.
        pub end_time: Option<Time>,
        /// For a switchover, the role that is to move.
        pub group: String,
        /// For a custom request, why the action failed.
        pub message: String,
        /// The object, such as `Pod/NAME` or `PVC/NAME`.
        pub object_key: String,
        /// For a rebuild in place, the UIDs of the pod and the PVCs to delete.
        pub replaced: Vec<String>,
        /// When the work started.
        pub start_time: Option<Time>,
        /// How far the work has come.
        pub status: Progress,
        /// For a rebuild, the node on which the new pod must run.
        pub target_node: String,
    }

    pub struct ActionTask {
        /// The namespace of the pod in `objectKey`.
        pub namespace: Required<String>,
        /// The pod in which the action runs, as `Pod/NAME`.
        pub object_key: Required<String>,
        /// Whether the action's pod has been seen. If it is missing after that, the attempt has failed.
        pub started: bool,
        /// How many attempts have been repeated.
        pub retries: Option<i32>,
        /// `Processing`, `Succeed` or `Failed`.
        pub status: Required<String>,
        /// The database pod that the action concerns.
        pub target_pod_name: String,
    }

    pub struct LastConfiguration {
        /// The earlier settings, by the name of the component or sharding.
        pub components: BTreeMap<String, LastComponent>,
    }

    /// A component as it was before the request. Scaling counts from these values, and a cancellation returns to them.
    pub struct LastComponent {
        /// The earlier `componentDef`.
        pub component_definition_name: String,
        /// The earlier instance templates.
        pub instances: Vec<InstanceTemplate>,
        /// The earlier `offlineInstances`.
        pub offline_instances: Vec<String>,
        /// The earlier number of replicas.
        pub replicas: Option<i32>,
        #[serde(flatten)]
        pub resources: Amounts,
        /// The earlier `serviceVersion`.
        pub service_version: String,
        /// For a sharding, the earlier number of shards.
        pub shards: Option<i32>,
    }
}

impl OpsPhase {
    /// Whether the request has ended, so that its phase never changes again.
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
