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
    pub enum AccessMethod {
        /// Mount a PVC, one for each namespace.
        #[default]
        Mount,
        /// Connect to the store over the network.
        Tool,
    }

    #[derive(Default)]
    pub enum ReclaimPolicy {
        /// Delete the PVCs.
        Delete,
        /// Keep the PVCs.
        #[default]
        Retain,
    }

    pub enum ProviderPhase {
        /// A template is invalid, and `message` says why.
        NotReady,
        /// The templates are valid.
        Ready,
    }

    pub enum RepoPhase {
        /// The BackupRepo is deleted once no Backup is in it.
        Deleting,
        /// The settings are invalid, or the store failed its check.
        Failed,
        /// The operator is checking that it can write to the store and read from it.
        PreChecking,
        /// The store has passed its check.
        Ready,
    }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "StorageProvider")]
    #[kube(status = "ProviderStatus", category = "kubeblocks", doc = "A kind of store for backups, such as S3.")]
    pub struct StorageProviderSpec {
        /// Stored, but Ashlar does not act on it.
        pub csi_driver_name: String,
        /// Stored, but Ashlar does not act on it.
        pub csi_driver_secret_template: String,
        /// For a store on the network: a Go template over `.Parameters` that gives the connection settings.
        pub datasafed_config_template: String,
        /// The parameters that a BackupRepo gives, with their defaults and which are required.
        pub parameters_schema: Option<ProviderSchema>,
        /// For a store that is a volume: a Go template over `.Parameters` that gives a PVC.
        pub persistent_volume_claim_template: String,
        /// Not supported. If it is set, only `datasafedConfigTemplate` can be used.
        pub storage_class_template: String,
    }

    pub struct ProviderSchema {
        /// Stored, but Ashlar does not act on it. Any parameter can come from the BackupRepo's Secret.
        pub credential_fields: Vec<String>,
        #[serde(flatten)]
        pub schema: OpsSchema,
    }

    pub struct ProviderStatus {
        /// Ashlar never sets this field.
        pub conditions: Vec<Condition>,
        /// Why the provider is not ready.
        pub message: String,
        /// Whether the templates are valid.
        pub phase: Option<ProviderPhase>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "dataprotection.kubeblocks.io", version = "v1alpha1", kind = "BackupRepo")]
    #[kube(status = "RepoStatus", category = "kubeblocks", doc = "A store for backups, such as one bucket.")]
    #[kube(printcolumn = r#"{"name": "PROVIDER", "type": "string", "jsonPath": ".spec.storageProviderRef"}"#)]
    #[kube(printcolumn = r#"{"name": "DEFAULT", "type": "boolean", "jsonPath": ".status.isDefault"}"#)]
    pub struct BackupRepoSpec {
        /// How the store is reached, if its provider supports both ways.
        #[serde(default)]
        pub access_method: AccessMethod,
        /// The provider's parameters, such as the bucket. Every provider also takes `caCert` and `serviceAccountName`.
        pub config: BTreeMap<String, String>,
        /// A Secret with more parameters, such as access keys, which override `config`. Its namespace defaults to the
        /// operator's.
        pub credential: Option<SecretReference>,
        /// The namespaces, or `*`, whose backup pods get the store's own keys, which open every namespace's backups.
        /// The others go through a gateway.
        pub direct_access_namespaces: Option<Vec<String>>,
        /// The directory in the store under which each namespace gets a directory of its own.
        pub path_prefix: String,
        /// What happens to the repository's PVCs when the BackupRepo is deleted.
        pub pv_reclaim_policy: ReclaimPolicy,
        /// The name of the StorageProvider.
        pub storage_provider_ref: Required<String>,
        /// For a store that is a volume, the size of each PVC. Defaults to `100Gi`.
        pub volume_capacity: Option<IntOrString>,
    }

    pub struct LeftBehind {
        /// The namespace that the backups belong to.
        pub namespace: Required<String>,
        /// When its last Backup was deleted.
        pub time: Option<Time>,
    }

    pub struct RepoStatus {
        /// For a store that is a volume, the name of the PVC in each namespace.
        #[serde(rename = "backupPVCName")]
        pub backup_pvc_name: String,
        /// A keyed digest of the settings that were last checked.
        pub checked: String,
        /// `Ready`. Where they apply, also `Imported`, `LeftBehind`, `FieldsIgnored` and `Notice`.
        pub conditions: Vec<Condition>,
        /// Ashlar never sets this field.
        #[serde(rename = "generatedCSIDriverSecret")]
        pub generated_csi_driver_secret: Option<SecretReference>,
        /// Ashlar never sets this field.
        pub generated_storage_class_name: String,
        /// The value of the annotation `ashlar.dev/import` for which the store was last searched.
        pub imported: String,
        /// Whether the BackupRepo is annotated as the default one.
        pub is_default: bool,
        /// The namespaces whose files remain in the store without Backups. An import brings the Backups back.
        pub left_behind: Vec<LeftBehind>,
        /// The namespaces that had the store's keys before there was a gateway. They keep them until
        /// `directAccessNamespaces` is set.
        pub legacy_access_namespaces: Vec<String>,
        /// The first entry of `waits`, as a sentence.
        pub message: String,
        /// The `metadata.generation` that this status describes.
        pub observed_generation: Option<i64>,
        /// Every `pathPrefix` that the BackupRepo has had. A namespace owns the directory of its name under each.
        pub path_prefixes: Vec<String>,
        /// Whether the store can be used.
        pub phase: Option<RepoPhase>,
        /// Ashlar never sets this field.
        pub tool_config_secret_name: String,
        /// What the operator is waiting for, with the root cause first.
        pub waits: Vec<Wait>,
    }
}
