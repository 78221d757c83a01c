//! InstanceSet: the pods and PVCs of one Component.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{ObjectReference, PersistentVolumeClaimSpec, PersistentVolumeClaimStatus, PodSpec},
    apimachinery::pkg::{
        apis::meta::v1::{Condition, LabelSelector},
        util::intstr::IntOrString,
    },
};

use crate::{
    Action, ClientAccess, Durability, FailoverRecord, InstanceUpdateStrategy, InstanceVariation, Ordinals,
    PodManagementPolicy, PodUpdatePolicy, Probe, ReplicationStatus, Required, RetentionPolicy, Role, UpdateStrategy,
    Wait, parameters::ComponentParameterSpec,
};

api_enums! {
    pub enum Presence {
        /// The pod does not exist.
        Absent,
        /// The pod exists.
        Present,
        /// The pod is being deleted.
        Terminating,
    }

    pub enum DesiredState {
        /// The replica should run.
        Active,
        /// The replica is listed in `offlineInstances`, and is being removed.
        Offline,
        /// The replica is being removed by a scale-in.
        Released,
    }

    /// How far a replica has joined or left its engine's cluster.
    pub enum Membership {
        /// One of the first replicas, which bootstrap the engine. It has not been ready yet.
        #[serde(rename = "Founding")]
        #[strum(serialize = "Founding")]
        Bootstrapping,
        /// Added later, and waiting for its turn to join.
        Pending,
        /// The `memberJoin` action is running for it.
        Joining,
        /// It has joined.
        Member,
        /// The `memberLeave` action is running for it.
        Leaving,
        /// It has left, and its pod is being deleted.
        Left,
    }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "workloads.kubeblocks.io", version = "v1", kind = "InstanceSet", namespaced)]
    #[kube(status = "InstanceSetStatus", shortname = "its", category = "kubeblocks")]
    #[kube(doc = "The pods and PVCs of one Component. The operator writes it, so edit the Cluster instead.")]
    #[kube(printcolumn = r#"{"name": "DESIRED", "type": "string", "jsonPath": ".spec.replicas"}"#)]
    #[kube(printcolumn = r#"{"name": "UP-TO-DATE", "type": "string", "jsonPath": ".status.updatedReplicas"}"#)]
    #[kube(printcolumn = r#"{"name": "READY", "type": "string", "jsonPath": ".status.readyReplicas"}"#)]
    #[kube(printcolumn = r#"{"name": "AVAILABLE", "type": "string", "jsonPath": ".status.availableReplicas"}"#)]
    pub struct InstanceSetSpec {
        /// What the pods' agents run. Absent if the pods have no agent.
        pub agent: Option<AgentSpec>,
        /// The configuration files, and what a change to each requires.
        pub configs: Vec<InstanceConfig>,
        /// The environment variables that hold credentials. When one changes, pods are recreated unless
        /// `agent.reloadsCredentials` is set.
        pub credential_vars: Vec<String>,
        /// The older name of `ordinals`, which takes precedence.
        pub default_template_ordinals: Option<Ordinals>,
        /// Do not create the Service `NAME-headless`.
        pub disable_default_headless_service: bool,
        /// Stored, but Ashlar does not act on it.
        #[serde(rename = "enableInstanceAPI")]
        pub enable_instance_api: bool,
        /// Name all pods `NAME-ORDINAL` from one sequence, whatever their instance template.
        pub flat_instance_ordinal: bool,
        /// Stored, but Ashlar does not act on it.
        pub instance_assistant_objects: Vec<ObjectReference>,
        /// Whether pods are updated automatically, and how many at a time.
        pub instance_update_strategy: Option<InstanceUpdateStrategy>,
        /// Groups of pods that differ from `template`.
        pub instances: Vec<SetInstanceTemplate>,
        /// The actions that the operator runs while it changes pods.
        pub lifecycle_actions: Option<SetActions>,
        /// Whether pods that have roles are updated one at a time. Defaults to `Serial`.
        pub member_update_strategy: Option<UpdateStrategy>,
        /// The older place of the switchover action. `lifecycleActions` takes precedence.
        pub membership_reconfiguration: Option<MembershipReconfiguration>,
        /// How long a pod must have been ready before it counts as available. Defaults to 0.
        pub min_ready_seconds: Option<i32>,
        /// The names of pods that must not exist.
        pub offline_instances: Vec<String>,
        /// The ordinals that pods without an instance template may have. By default they count from 0.
        pub ordinals: Option<Ordinals>,
        /// How many new pods may start at once, as a number or a percentage of the replicas. Unlimited by default.
        pub parallel_pod_management_concurrency: Option<IntOrString>,
        /// Do not update pods. Missing pods are still created.
        pub paused: bool,
        /// Whether PVCs are kept after a scale-in and after deletion.
        pub persistent_volume_claim_retention_policy: Option<RetentionPolicy>,
        /// Whether new pods are created one by one. Defaults to `OrderedReady`.
        pub pod_management_policy: Option<PodManagementPolicy>,
        /// How a change reaches the pods.
        pub pod_update_policy: Option<PodUpdatePolicy>,
        /// How a change of images reaches the pods. Defaults to `podUpdatePolicy`.
        pub pod_upgrade_policy: Option<PodUpdatePolicy>,
        /// The total number of pods, including those of `instances`.
        #[serde(default = "crate::one")]
        pub replicas: i32,
        /// The resources that may grow without a restart, such as `limits.cpu`.
        pub resizable: Vec<String>,
        /// The roles that pods can have.
        pub roles: Vec<Role>,
        /// Its `matchLabels` become the selector of the headless Service.
        pub selector: LabelSelector,
        /// Delete all pods and keep their PVCs.
        pub stop: Option<bool>,
        /// The template from which pods are made.
        pub template: PodTemplate,
        /// Stored, but Ashlar does not act on it.
        pub template_vars: BTreeMap<String, String>,
        /// The PVCs that each pod gets.
        pub volume_claim_templates: Vec<SetClaimTemplate>,
        /// A copy of the last parameters that every pod took, in case their ComponentParameter is deleted.
        pub last_good_parameters: Option<ComponentParameterSpec>,
        /// The last engine version that all pods ran. Upgrades and rollbacks are judged from this version.
        pub last_good_version: String,
        /// The port on which the agent serves the engine's metrics. Without one it serves none.
        pub metrics_port: Option<i32>,
        /// The PVCs get no owner, so that no cascading deletion reaches them. It follows the policy `DoNotTerminate`.
        pub protect_claims: bool,
        /// The pods use their ServiceAccount's token, so they are recreated when that account is replaced.
        pub uses_service_account_token: bool,
    }

    /// What the pods' agents run. A change restarts no pod.
    pub struct AgentSpec {
        /// Who may connect.
        pub access: Option<ClientAccess>,
        /// The probe behind the Component's `Available` condition.
        pub available_probe: Option<Probe>,
        /// Writes a replica's data to standard output, for `dataLoad`.
        pub data_dump: Option<Action>,
        /// Reads the output of `dataDump` in a replica that is added.
        pub data_load: Option<Action>,
        /// If set, the operator chooses the primary, and this is what commits wait for.
        pub failover: Option<Durability>,
        /// Adds a new replica to the engine's cluster.
        pub member_join: Option<Action>,
        /// Takes a replica out of the engine's cluster.
        pub member_leave: Option<Action>,
        /// For a pooler, the name of the InstanceSet whose primary it passes its clients to.
        pub pooler_of: String,
        /// The engine takes a new password without a restart.
        pub reloads_credentials: bool,
        /// Prints the pod's role.
        pub role_probe: Option<Probe>,
    }

    /// One set of configuration files.
    pub struct InstanceConfig {
        /// The config's name.
        pub name: Required<String>,
        /// A digest of the content that the engine reads only when it starts.
        pub config_hash: String,
        /// If set, `reconfigure` runs for each parameter that changes. Otherwise it runs when a file changes.
        pub dynamic: Option<DynamicValues>,
        /// The SHA-256 of each file. `reconfigure` waits until the pod sees these files.
        pub files: BTreeMap<String, String>,
        /// Stored, but Ashlar does not act on it.
        pub generation: Option<i64>,
        /// Environment variables for `reconfigure`.
        pub parameters: BTreeMap<String, String>,
        /// Tells a running engine about a change.
        pub reconfigure: Option<Action>,
        /// Stored, but Ashlar does not act on it.
        pub reconfigure_action_name: String,
        /// Lists of arguments. `reconfigure` runs once with each list, unless `dynamic` is set.
        pub reconfigure_args: Vec<Vec<String>>,
        /// Recreate the pods when `configHash` changes.
        pub restart: bool,
        /// The pod volume that holds the files.
        pub volume_name: String,
    }

    /// The parameters that can change without a restart.
    pub struct DynamicValues {
        /// The value that a parameter returns to when it is no longer set. Without one, the pod is recreated.
        pub defaults: BTreeMap<String, String>,
        /// The values that the user has set.
        pub values: BTreeMap<String, String>,
    }

    /// A group of an InstanceSet's pods that differ from the rest.
    pub struct SetInstanceTemplate {
        #[serde(flatten)]
        pub variation: InstanceVariation,
        /// The images of these pods, by container name.
        pub images: BTreeMap<String, String>,
        /// PVCs that are added, or that replace the InstanceSet's of the same name.
        pub volume_claim_templates: Vec<SetClaimTemplate>,
    }

    pub struct SetActions {
        /// Stored, but Ashlar does not act on it. Each entry of `configs` has its own action.
        pub reconfigure: Option<Action>,
        /// Moves a pod's role to another pod.
        pub switchover: Option<Action>,
        /// Stored, but Ashlar does not act on it.
        pub template_vars: BTreeMap<String, String>,
    }

    pub struct MembershipReconfiguration {
        /// Moves a pod's role to another pod.
        pub switchover: Option<Action>,
    }

    pub struct TemplateMetadata {
        /// The annotations of the objects that are made.
        pub annotations: BTreeMap<String, String>,
        /// Stored, but Ashlar does not act on it.
        pub finalizers: Vec<String>,
        /// The labels of the objects that are made.
        pub labels: BTreeMap<String, String>,
        /// For a PVC, its name or the start of its name. Not used for pods.
        pub name: String,
        /// Stored, but Ashlar does not act on it.
        pub namespace: String,
    }

    pub struct PodTemplate {
        /// The pods' labels and annotations.
        pub metadata: Option<TemplateMetadata>,
        /// The pods' spec, before the operator adds the agent and the PVCs.
        pub spec: Option<PodSpec>,
    }

    pub struct SetClaimTemplate {
        /// Stored, but Ashlar does not act on it.
        pub api_version: String,
        /// Stored, but Ashlar does not act on it.
        pub kind: String,
        /// The name is that of the pod volume. Each PVC is named `NAME-POD`.
        pub metadata: Option<TemplateMetadata>,
        /// The spec of each PVC.
        pub spec: Option<PersistentVolumeClaimSpec>,
        /// Stored, but Ashlar does not act on it.
        pub status: Option<PersistentVolumeClaimStatus>,
    }

    pub struct InstanceSetStatus {
        /// With `flatInstanceOrdinal`, the ordinals that each instance template has.
        pub assigned_ordinals: BTreeMap<String, Ordinals>,
        /// The number of available pods.
        pub available_replicas: Option<i32>,
        /// `InstanceReady` and `InstanceAvailable`. Where they apply, also `InstanceFailure`,
        /// `InstanceUpdateRestricted` and `Notice`.
        pub conditions: Vec<Condition>,
        /// The number of pods that exist.
        pub current_replicas: Option<i32>,
        /// The last `updateRevision` that all pods reached.
        pub current_revision: String,
        /// Ashlar never sets this field.
        pub current_revisions: BTreeMap<String, String>,
        /// Ashlar never sets this field.
        pub deferred_updated_revisions: BTreeMap<String, String>,
        /// The operator's record of which replica is the primary and which can replace it.
        pub failover: Option<FailoverRecord>,
        /// Ashlar never sets this field.
        pub init_replicas: Option<i32>,
        /// The state of each replica.
        pub instance_status: Vec<InstanceStatus>,
        /// The role of each ready pod that has one.
        pub members_status: Vec<RoleStatus>,
        /// The `metadata.generation` that this status describes.
        pub observed_generation: Option<i64>,
        /// Ashlar never sets this field.
        pub ready_init_replicas: Option<i32>,
        /// The number of ready pods.
        pub ready_replicas: Option<i32>,
        /// The number of pods that exist.
        pub replicas: i32,
        /// The primary and its standbys, for an engine whose failover the operator manages.
        pub replication: Option<ReplicationStatus>,
        /// The numbers of pods for each instance template.
        pub templates_status: Vec<TemplateStatus>,
        /// The revision that the first pod should have.
        pub update_revision: String,
        /// Ashlar never sets this field.
        pub update_revisions: BTreeMap<String, String>,
        /// The number of pods that are up to date.
        pub updated_replicas: Option<i32>,
        /// Why the pods are not as the spec asks, with the root cause first.
        pub waits: Vec<Wait>,
    }

    /// The state of one replica.
    pub struct InstanceStatus {
        /// The pod's name.
        pub pod_name: String,
        /// The pod is ready, has a role if it needs one, and its engine reports no problem.
        pub available: bool,
        /// Ashlar never sets this field.
        pub configs: Vec<AppliedConfig>,
        /// A digest of what the pod was made from.
        pub current_revision: String,
        /// Whether the pod exists.
        pub current_state: Option<Presence>,
        /// Whether the pod should exist.
        pub desired_state: Option<DesiredState>,
        /// The pod keeps crashing or cannot start.
        pub failed: bool,
        /// How far the replica has joined or left its engine's cluster.
        pub membership: Option<Membership>,
        /// Whether the pod is ready.
        pub ready: bool,
        /// The pod's role.
        pub role: String,
        /// The pod's instance template, if it has one.
        pub template_name: String,
        /// The pod has the current spec and settings.
        pub up_to_date: bool,
        /// A digest of what the pod would be made from now.
        pub update_revision: String,
        /// Ashlar never sets this field.
        pub volume_expansion: bool,
    }

    pub struct AppliedConfig {
        /// The config's name.
        pub name: Required<String>,
        /// Ashlar never sets this field.
        pub config_hash: String,
        /// Ashlar never sets this field.
        pub generation: Option<i64>,
    }

    pub struct RoleStatus {
        /// The pod's name.
        pub pod_name: String,
        /// The pod's role.
        pub role: Option<Role>,
    }

    pub struct TemplateStatus {
        /// The instance template's name.
        pub name: Required<String>,
        /// The number of its pods that are available.
        pub available_replicas: Option<i32>,
        /// The number of its pods that exist.
        pub current_replicas: Option<i32>,
        /// The number of its pods that are ready.
        pub ready_replicas: Option<i32>,
        /// The number of its pods that exist.
        pub replicas: Option<i32>,
        /// The number of its pods that are up to date.
        pub updated_replicas: Option<i32>,
    }
}
