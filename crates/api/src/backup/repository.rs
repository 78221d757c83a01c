//! StorageProvider and BackupRepo: a kind of store, and one store.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::SecretReference,
    apimachinery::pkg::{
        apis::meta::v1::{Condition, Time},
        util::intstr::IntOrString,
    },
};

use crate::{Required, Wait, ops_definition::OpsSchema};

api_enums! {
    #[derive(Default)]
    pub enum AccessMethod { #[default] Mount, Tool }

    #[derive(Default)]
    pub enum ReclaimPolicy { Delete, #[default] Retain }

    pub enum ProviderPhase { NotReady, Ready }

    pub enum RepoPhase { Deleting, Failed, PreChecking, Ready }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "StorageProvider")]
    #[kube(status = "ProviderStatus", category = "kubeblocks", doc = "A kind of store for backups.")]
    pub struct StorageProviderSpec {
        pub csi_driver_name: String,
        pub csi_driver_secret_template: String,
        /// A Go template over .Parameters, for a store that is reached over the network.
        pub datasafed_config_template: String,
        pub parameters_schema: Option<ProviderSchema>,
        /// A Go template over .Parameters, for a store that is a volume.
        pub persistent_volume_claim_template: String,
        pub storage_class_template: String,
    }

    pub struct ProviderSchema {
        pub credential_fields: Vec<String>,
        #[serde(flatten)]
        pub schema: OpsSchema,
    }

    pub struct ProviderStatus {
        pub conditions: Vec<Condition>,
        pub message: String,
        pub phase: Option<ProviderPhase>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "BackupRepo")]
    #[kube(status = "RepoStatus", category = "kubeblocks", doc = "A place for backups.")]
    #[kube(printcolumn = r#"{"name": "PROVIDER", "type": "string", "jsonPath": ".spec.storageProviderRef"}"#)]
    #[kube(printcolumn = r#"{"name": "DEFAULT", "type": "boolean", "jsonPath": ".status.isDefault"}"#)]
    pub struct BackupRepoSpec {
        #[serde(default)]
        pub access_method: AccessMethod,
        /// The provider's parameters.
        pub config: BTreeMap<String, String>,
        /// A Secret with further parameters.
        pub credential: Option<SecretReference>,
        /// Namespaces, or *, whose workers get the store's own keys, which open every namespace's backups.
        pub direct_access_namespaces: Option<Vec<String>>,
        pub path_prefix: String,
        /// What becomes of its volume claims when it is deleted.
        pub pv_reclaim_policy: ReclaimPolicy,
        pub storage_provider_ref: Required<String>,
        pub volume_capacity: Option<IntOrString>,
    }

    pub struct LeftBehind {
        pub namespace: Required<String>,
        /// When its last Backup went.
        pub time: Option<Time>,
    }

    pub struct RepoStatus {
        #[serde(rename = "backupPVCName")]
        pub backup_pvc_name: String,
        /// A keyed digest of the settings that were last tried.
        pub checked: String,
        pub conditions: Vec<Condition>,
        #[serde(rename = "generatedCSIDriverSecret")]
        pub generated_csi_driver_secret: Option<SecretReference>,
        pub generated_storage_class_name: String,
        /// The value of the annotation ashlar.dev/import for which the store was last searched.
        pub imported: String,
        pub is_default: bool,
        /// The namespaces whose Backups have gone and left their files. An import brings them back.
        pub left_behind: Vec<LeftBehind>,
        /// They had the store's keys before an upgrade, and keep them until directAccessNamespaces is set.
        pub legacy_access_namespaces: Vec<String>,
        pub message: String,
        pub observed_generation: Option<i64>,
        /// Each pathPrefix that it has had. A namespace owns the folder of its name under each.
        pub path_prefixes: Vec<String>,
        pub phase: Option<RepoPhase>,
        pub tool_config_secret_name: String,
        pub waits: Vec<Wait>,
    }
}
