//! Restore: filling PVCs from a Backup, and the steps that follow in running pods.

use k8s_openapi::{
    api::core::v1::{EnvVar, PersistentVolumeClaimSpec, ResourceRequirements, VolumeMount},
    apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time},
};

use super::{ConnectionCredential, Program, TargetSelector, TransferProgress};
use crate::{Required, SchedulingPolicy, TemplateMetadata, Wait, operations::NamedValue};

api_enums! {
    #[derive(Default)]
    pub enum RestorePhase {
        /// Not used by Ashlar.
        AsDataSource,
        /// All steps have finished.
        Completed,
        /// A step has failed. Delete the Restore to try again.
        Failed,
        /// The restore is waiting or under way.
        #[default]
        Running,
    }

    pub enum StepPhase {
        /// The step has succeeded.
        Completed,
        /// The step has failed, and the restore went on regardless.
        Failed,
        /// Not used by Ashlar.
        Processing,
    }

    #[derive(Default)]
    pub enum ClaimOrder {
        /// Fill the PVCs of all replicas at once.
        #[default]
        Parallel,
        /// Fill the PVCs of one replica after another.
        Serial,
    }
}

fn one_to_one() -> String {
    "OneToOne".into()
}

fn five() -> i32 {
    5
}

fn thirty() -> i32 {
    30
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "Restore", namespaced)]
    #[kube(status = "RestoreStatus", category = "kubeblocks")]
    #[kube(doc = "Restores a Backup onto PVCs or into running pods. The operator creates these for a restored Cluster.")]
    #[kube(printcolumn = r#"{"name": "BACKUP", "type": "string", "jsonPath": ".spec.backup.name"}"#)]
    #[kube(printcolumn = r#"{"name": "RESTORE-TIME", "type": "string", "jsonPath": ".spec.restoreTime"}"#)]
    pub struct RestoreSpec {
        /// How many more attempts follow a failed step, at most 20. Defaults to 1.
        pub backoff_limit: Option<i32>,
        /// The Backup to restore.
        pub backup: BackupRef,
        /// The CPU and memory of the pods that run the steps. Defaults to those of the backup's method.
        pub container_resources: Option<ResourceRequirements>,
        /// Copy one database of the Backup into a running Cluster, and fill no PVC.
        pub database: Option<RestoredDatabase>,
        /// Environment variables for the steps. They override the ActionSet's and the method's.
        pub env: Vec<EnvVar>,
        /// Parameters for the backup's ActionSet, which must list them in `withParameters`.
        pub parameters: Vec<NamedValue>,
        /// The PVCs that the ActionSet's `prepareData` step fills.
        pub prepare_data_config: Option<PrepareData>,
        /// The running pods on which the ActionSet's `postReady` steps work.
        pub ready_config: Option<ReadyConfig>,
        /// Not supported. A Restore that sets it fails.
        pub resources: Option<RestoredResources>,
        /// For a continuous Backup, the time to recover to: an RFC 3339 time, or `latest`.
        pub restore_time: String,
        /// Restore nothing, but import a Cluster's backups and report the newest in `status.found`.
        pub search: Option<BackupSearch>,
        /// The ServiceAccount of the pods that run the steps.
        pub service_account_name: String,
    }

    pub struct RestoredDatabase {
        /// The InstanceSet that gets the database.
        pub instance_set_name: Required<String>,
        /// The database's name in the Backup.
        pub name: Required<String>,
        /// The name that the database gets. A database of that name must be empty.
        pub target_name: Required<String>,
    }

    pub struct BackupSearch {
        /// The name of the Cluster, in the Restore's namespace, that was backed up.
        pub cluster_name: Required<String>,
        /// The BackupRepo to search.
        pub repo_name: Required<String>,
    }

    pub struct FoundSource {
        /// The Backup with the newest data.
        pub backup_name: String,
        /// The component or sharding that was backed up.
        pub component_name: String,
        /// For a continuous Backup, the time to recover to.
        pub restore_time: String,
    }

    pub struct BackupRef {
        /// The Backup's name.
        pub name: Required<String>,
        /// The Backup's namespace. A Backup in another namespace needs the annotation `ashlar.dev/allowed-namespaces`.
        pub namespace: Required<String>,
        /// Which of the Backup's targets to restore, if it has several.
        pub source_target_name: String,
    }

    pub struct PrepareData {
        /// Not supported. A Restore that sets it fails.
        pub data_source_ref: Option<VolumeUse>,
        /// Which pod's files to restore, if each pod was backed up separately.
        pub required_policy_for_all_pod_selection: Option<PodPairing>,
        /// Where the pods that fill the PVCs may run.
        pub scheduling_spec: Option<SchedulingPolicy>,
        /// Whether the PVCs of several replicas are filled at once.
        #[serde(default)]
        pub volume_claim_restore_policy: ClaimOrder,
        /// PVCs that one pod fills together. Those that do not exist are created.
        pub volume_claims: Vec<RestoredClaim>,
        /// PVCs for several replicas. A separate pod fills each replica's.
        pub volume_claims_template: Option<RestoredClaims>,
    }

    pub struct VolumeUse {
        /// Where the step mounts the PVC. Defaults to where the backup's method mounts `volumeSource`.
        pub mount_path: String,
        /// The name of the volume in the method's `targetVolumes` that the PVC stands for.
        pub volume_source: String,
    }

    pub struct RestoredClaim {
        /// The PVC's name, labels and annotations.
        pub metadata: TemplateMetadata,
        #[serde(flatten)]
        pub volume: VolumeUse,
        /// The spec with which the PVC is created if it does not exist.
        pub volume_claim_spec: PersistentVolumeClaimSpec,
    }

    pub struct RestoredClaims {
        /// The number of replicas, at most 1024.
        pub replicas: i32,
        /// The first replica's ordinal. Defaults to 0.
        pub starting_index: Option<i32>,
        /// The PVCs of each replica, named `NAME-ORDINAL`.
        pub templates: Required<Vec<RestoredClaim>>,
    }

    pub struct PodPairing {
        /// Stored, but Ashlar does not act on it. Only `sourceOfOneToMany` decides.
        #[serde(default = "one_to_one")]
        pub data_restore_policy: Required<String>,
        /// Give every replica the files of one pod. By default, replicas and backed-up pods are paired in order.
        pub source_of_one_to_many: Option<SourcePod>,
    }

    pub struct SourcePod {
        /// The name of the pod that was backed up.
        pub target_pod_name: Required<String>,
    }

    pub struct ReadyConfig {
        /// The Secret with which the `job` steps log in.
        pub connection_credential: Option<ConnectionCredential>,
        /// The pods for the `exec` steps.
        pub exec_action: Option<ReadyExec>,
        /// The pods for the `job` steps.
        pub job_action: Option<ReadyJob>,
        /// A program that must succeed before the steps run. It needs `jobAction`.
        pub readiness_probe: Option<ReadyProbe>,
    }

    pub struct ReadyExec {
        /// The pods in which the commands run.
        pub target: Option<ExecTarget>,
    }

    pub struct ExecTarget {
        /// Selects the pods, all of which run each command. It must name a Cluster with `app.kubernetes.io/instance`.
        pub pod_selector: LabelSelector,
    }

    pub struct ReadyJob {
        /// Which pod's files to restore, if each pod was backed up separately.
        pub required_policy_for_all_pod_selection: Option<PodPairing>,
        /// The pods to which the steps connect.
        pub target: JobTarget,
    }

    pub struct JobTarget {
        /// Selects the pods.
        pub pod_selector: TargetSelector,
        /// The pod's volumes to mount in steps that set `runOnTargetPodNode`.
        pub volume_mounts: Vec<VolumeMount>,
    }

    pub struct ReadyProbe {
        /// The program, which runs in a pod of its own and is retried up to 20 times.
        pub exec: Program,
        /// Stored, but Ashlar does not act on it.
        pub initial_delay_seconds: Option<i32>,
        /// Stored, but Ashlar does not act on it.
        #[serde(default = "five")]
        pub period_seconds: i32,
        /// Stored, but Ashlar does not act on it.
        #[serde(default = "thirty")]
        pub timeout_seconds: i32,
    }

    pub struct RestoredResources {
        /// Not supported.
        pub included: Vec<RestoredResource>,
    }

    pub struct RestoredResource {
        /// Not supported.
        pub group_resource: Required<String>,
        /// Not supported.
        pub label_selector: Option<LabelSelector>,
    }

    pub struct RestoreStatus {
        /// The steps that have finished.
        pub actions: Option<RestoreActions>,
        /// When the restore completed or failed.
        pub completion_timestamp: Option<Time>,
        /// `Ready`, which is true once the restore has completed.
        pub conditions: Vec<Condition>,
        /// How long the restore took, in seconds, such as `42s`.
        pub duration: String,
        /// What `spec.search` has found, for each component. Empty in a completed Restore if there is no backup.
        pub found: Vec<FoundSource>,
        /// The first entry of `waits`, as a sentence.
        pub message: String,
        /// How far the restore has come.
        pub phase: Option<RestorePhase>,
        /// How much of the stored backup has been read, while a built-in engine is restored.
        pub progress: Option<TransferProgress>,
        /// When the restore started.
        pub start_timestamp: Option<Time>,
        /// What the operator is waiting for, or why the restore failed.
        pub waits: Vec<Wait>,
    }

    pub struct RestoreActions {
        /// The finished steps that worked on running pods.
        pub post_ready: Vec<RestoreAction>,
        /// The finished steps that filled PVCs.
        pub prepare_data: Vec<RestoreAction>,
    }

    pub struct RestoreAction {
        /// The Backup that the step restored. It may be one that the requested Backup builds on.
        pub backup_name: Required<String>,
        /// When the step ended.
        pub end_time: Option<Time>,
        /// Why the step failed, or what the copy of a database lacks.
        pub message: String,
        /// The step's name.
        pub name: Required<String>,
        /// The pod that ran the step, as `Pod/NAME`.
        pub object_key: Required<String>,
        /// Ashlar never sets this field.
        pub start_time: Option<Time>,
        /// How the step ended.
        pub status: Option<StepPhase>,
    }
}

impl Restore {
    pub fn phase(&self) -> RestorePhase {
        self.status.as_ref().and_then(|status| status.phase).unwrap_or_default()
    }
}
