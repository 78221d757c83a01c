//! Restore: a backup's way onto volumes, and into pods that run.

use k8s_openapi::{
    api::core::v1::{EnvVar, PersistentVolumeClaimSpec, ResourceRequirements, VolumeMount},
    apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time},
};

use super::{ConnectionCredential, Program, TargetSelector};
use crate::{Required, SchedulingPolicy, TemplateMetadata, Wait, operations::NamedValue};

api_enums! {
    #[derive(Default)]
    pub enum RestorePhase { AsDataSource, Completed, Failed, #[default] Running }

    pub enum StepPhase { Completed, Failed, Processing }

    #[derive(Default)]
    pub enum ClaimOrder { #[default] Parallel, Serial }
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
    #[kube(status = "RestoreStatus", category = "kubeblocks", doc = "Puts a backup onto volumes, or into pods.")]
    #[kube(printcolumn = r#"{"name": "BACKUP", "type": "string", "jsonPath": ".spec.backup.name"}"#)]
    #[kube(printcolumn = r#"{"name": "RESTORE-TIME", "type": "string", "jsonPath": ".spec.restoreTime"}"#)]
    pub struct RestoreSpec {
        pub backoff_limit: Option<i32>,
        pub backup: BackupRef,
        pub container_resources: Option<ResourceRequirements>,
        pub env: Vec<EnvVar>,
        pub parameters: Vec<NamedValue>,
        pub prepare_data_config: Option<PrepareData>,
        pub ready_config: Option<ReadyConfig>,
        pub resources: Option<RestoredResources>,
        /// For a continuous backup: the moment to restore to.
        pub restore_time: String,
        pub service_account_name: String,
    }

    pub struct BackupRef {
        pub name: Required<String>,
        pub namespace: Required<String>,
        pub source_target_name: String,
    }

    pub struct PrepareData {
        pub data_source_ref: Option<VolumeUse>,
        pub required_policy_for_all_pod_selection: Option<PodPairing>,
        pub scheduling_spec: Option<SchedulingPolicy>,
        #[serde(default)]
        pub volume_claim_restore_policy: ClaimOrder,
        /// Filled by one pod.
        pub volume_claims: Vec<RestoredClaim>,
        /// Each replica's are filled by a pod of its own.
        pub volume_claims_template: Option<RestoredClaims>,
    }

    pub struct VolumeUse {
        pub mount_path: String,
        /// A volume of the backup's method, whose mount path is used.
        pub volume_source: String,
    }

    pub struct RestoredClaim {
        pub metadata: TemplateMetadata,
        #[serde(flatten)]
        pub volume: VolumeUse,
        pub volume_claim_spec: PersistentVolumeClaimSpec,
    }

    pub struct RestoredClaims {
        pub replicas: i32,
        pub starting_index: Option<i32>,
        pub templates: Required<Vec<RestoredClaim>>,
    }

    pub struct PodPairing {
        #[serde(default = "one_to_one")]
        pub data_restore_policy: Required<String>,
        pub source_of_one_to_many: Option<SourcePod>,
    }

    pub struct SourcePod {
        pub target_pod_name: Required<String>,
    }

    pub struct ReadyConfig {
        pub connection_credential: Option<ConnectionCredential>,
        pub exec_action: Option<ReadyExec>,
        pub job_action: Option<ReadyJob>,
        pub readiness_probe: Option<ReadyProbe>,
    }

    pub struct ReadyExec {
        pub target: Option<ExecTarget>,
    }

    pub struct ExecTarget {
        pub pod_selector: LabelSelector,
    }

    pub struct ReadyJob {
        pub required_policy_for_all_pod_selection: Option<PodPairing>,
        pub target: JobTarget,
    }

    pub struct JobTarget {
        pub pod_selector: TargetSelector,
        pub volume_mounts: Vec<VolumeMount>,
    }

    pub struct ReadyProbe {
        pub exec: Program,
        pub initial_delay_seconds: Option<i32>,
        #[serde(default = "five")]
        pub period_seconds: i32,
        #[serde(default = "thirty")]
        pub timeout_seconds: i32,
    }

    pub struct RestoredResources {
        pub included: Vec<RestoredResource>,
    }

    pub struct RestoredResource {
        pub group_resource: Required<String>,
        pub label_selector: Option<LabelSelector>,
    }

    pub struct RestoreStatus {
        pub actions: Option<RestoreActions>,
        pub completion_timestamp: Option<Time>,
        pub conditions: Vec<Condition>,
        pub duration: String,
        pub message: String,
        pub phase: Option<RestorePhase>,
        pub start_timestamp: Option<Time>,
        pub waits: Vec<Wait>,
    }

    pub struct RestoreActions {
        pub post_ready: Vec<RestoreAction>,
        pub prepare_data: Vec<RestoreAction>,
    }

    pub struct RestoreAction {
        pub backup_name: Required<String>,
        pub end_time: Option<Time>,
        pub message: String,
        pub name: Required<String>,
        pub object_key: Required<String>,
        pub start_time: Option<Time>,
        pub status: Option<StepPhase>,
    }
}

impl Restore {
    pub fn phase(&self) -> RestorePhase {
        self.status.as_ref().and_then(|status| status.phase).unwrap_or_default()
    }
}
