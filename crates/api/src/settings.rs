//! The settings that pass from a Cluster through its Components to their InstanceSets.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{
        Affinity, ConfigMapVolumeSource, EnvVar, PersistentVolumeClaimSpec, PodDNSConfig, ResourceRequirements,
        Toleration, TopologySpreadConstraint, Volume,
    },
    apimachinery::pkg::util::intstr::IntOrString,
};

use crate::{Action, Required};

api_enums! {
    #[derive(Default)]
    pub enum TerminationPolicy { #[default] Delete, DoNotTerminate, WipeOut }
    pub enum Retention { Delete, Retain }
    pub enum PodUpdatePolicy { PreferInPlace, ReCreate, StrictInPlace }
    pub enum InstanceUpdateType { OnDelete, RollingUpdate }
    pub enum UpdateStrategy { BestEffortParallel, Parallel, Serial }
    pub enum LetterCase { LowerCases, MixedCases, UpperCases }
}

api_structs! {
    /// What a Cluster's member and the Component made from it spell the same way.
    pub struct ComponentSettings {
        pub annotations: BTreeMap<String, String>,
        pub configs: Vec<ConfigOverride>,
        pub disable_exporter: Option<bool>,
        #[serde(rename = "enableInstanceAPI")]
        pub enable_instance_api: bool,
        pub env: Vec<EnvVar>,
        /// Number all pods in one sequence, whatever their template.
        pub flat_instance_ordinal: bool,
        pub instance_update_strategy: Option<InstanceUpdateStrategy>,
        pub instances: Vec<InstanceTemplate>,
        pub labels: BTreeMap<String, String>,
        pub network: Option<Network>,
        /// Pods to take out of service, by name.
        pub offline_instances: Vec<String>,
        pub ordinals: Option<Ordinals>,
        pub parallel_pod_management_concurrency: Option<IntOrString>,
        pub persistent_volume_claim_retention_policy: Option<RetentionPolicy>,
        pub pod_update_policy: Option<PodUpdatePolicy>,
        pub pod_upgrade_policy: Option<PodUpdatePolicy>,
        #[serde(default = "crate::one")]
        pub replicas: i32,
        /// For the definition's first container.
        pub resources: Option<ResourceRequirements>,
        pub scheduling_policy: Option<SchedulingPolicy>,
        /// An existing ServiceAccount. Without it, one is made.
        pub service_account_name: String,
        pub service_refs: Vec<ServiceRef>,
        /// The engine's version. Without it, the newest at the time of creation.
        pub service_version: String,
        /// Remove the pods and keep the volumes.
        pub stop: Option<bool>,
        pub system_accounts: Vec<AccountOverride>,
        pub volume_claim_templates: Vec<ClaimTemplate>,
        pub volumes: Vec<Volume>,
    }

    pub struct ConfigOverride {
        pub name: String,
        pub config_hash: String,
        /// A template to use in place of the definition's.
        pub config_map: Option<ConfigMapVolumeSource>,
        pub external_managed: Option<bool>,
        /// A boolean, or an action as in KubeBlocks 1.0 and 1.1.
        #[schemars(schema_with = "crate::crd::any_value")]
        pub reconfigure: Option<serde_json::Value>,
        pub reconfigure_action: Option<Action>,
        pub reconfigure_args: Vec<Vec<String>>,
        pub restart: Option<bool>,
        pub variables: BTreeMap<String, String>,
    }

    pub struct InstanceUpdateStrategy {
        pub rolling_update: Option<RollingUpdate>,
        pub r#type: Option<InstanceUpdateType>,
    }

    pub struct RollingUpdate {
        pub max_unavailable: Option<IntOrString>,
        /// Stop once this many pods are updated.
        pub replicas: Option<IntOrString>,
    }

    /// What a group of pods does differently from the rest.
    pub struct InstanceVariation {
        pub name: Required<String>,
        pub annotations: BTreeMap<String, String>,
        pub env: Vec<EnvVar>,
        pub labels: BTreeMap<String, String>,
        pub ordinals: Option<Ordinals>,
        pub replicas: Option<i32>,
        pub resources: Option<ResourceRequirements>,
        pub scheduling_policy: Option<SchedulingPolicy>,
    }

    pub struct InstanceTemplate {
        #[serde(flatten)]
        pub variation: InstanceVariation,
        /// Keep these pods out of all Services.
        pub canary: bool,
        pub comp_def: String,
        pub service_version: String,
        pub volume_claim_templates: Vec<ClaimTemplate>,
    }

    pub struct Ordinals {
        pub discrete: Vec<i32>,
        pub ranges: Vec<OrdinalRange>,
    }

    /// Both ends are included.
    pub struct OrdinalRange {
        pub start: i32,
        pub end: i32,
    }

    pub struct SchedulingPolicy {
        pub affinity: Option<Affinity>,
        pub node_name: String,
        pub node_selector: BTreeMap<String, String>,
        pub scheduler_name: String,
        pub tolerations: Vec<Toleration>,
        pub topology_spread_constraints: Vec<TopologySpreadConstraint>,
    }

    pub struct ClaimTemplate {
        pub name: Required<String>,
        pub annotations: BTreeMap<String, String>,
        pub labels: BTreeMap<String, String>,
        /// A prefix for the claims' names.
        pub persistent_volume_claim_name: String,
        pub spec: Option<PersistentVolumeClaimSpec>,
    }

    /// What becomes of volumes. Both default to Delete.
    pub struct RetentionPolicy {
        pub when_deleted: Option<Retention>,
        pub when_scaled: Option<Retention>,
    }

    pub struct Issuer {
        pub name: String,
        pub secret_ref: Option<IssuerSecret>,
    }

    pub struct IssuerSecret {
        pub name: Required<String>,
        pub namespace: String,
        pub ca: Required<String>,
        pub cert: Required<String>,
        pub key: Required<String>,
    }

    pub struct Network {
        pub dns_config: Option<PodDNSConfig>,
        pub dns_policy: String,
        pub host_aliases: Vec<HostAlias>,
        pub host_network: bool,
        pub host_ports: Vec<HostPort>,
    }

    pub struct HostAlias {
        pub hostnames: Vec<String>,
        pub ip: String,
    }

    pub struct HostPort {
        pub name: Required<String>,
        pub port: i32,
    }

    /// Satisfies one of the definition's serviceRefDeclarations.
    pub struct ServiceRef {
        pub name: Required<String>,
        pub namespace: String,
        pub cluster: String,
        pub cluster_service_selector: Option<ClusterSelector>,
        pub service_descriptor: String,
    }

    pub struct ClusterSelector {
        pub cluster: Required<String>,
        pub credential: Option<CredentialSelector>,
        #[serde(rename = "podFQDNs")]
        pub pod_fqdns: Option<PodSelector>,
        pub service: Option<ServiceSelector>,
    }

    pub struct CredentialSelector {
        pub component: Required<String>,
        pub name: Required<String>,
    }

    pub struct PodSelector {
        pub component: Required<String>,
        pub role: String,
    }

    pub struct ServiceSelector {
        /// Without it, the Service is one of the Cluster's own.
        pub component: String,
        pub port: String,
        pub service: Required<String>,
    }

    pub struct AccountOverride {
        pub name: Required<String>,
        pub disabled: bool,
        pub password_config: Option<PasswordConfig>,
        /// Take the password from this Secret, and follow it when it changes.
        pub secret_ref: Option<PasswordSecret>,
        /// Wait until the Secret carries this revision.
        pub secret_ref_revision: String,
    }

    pub struct PasswordConfig {
        pub length: Option<i32>,
        pub letter_case: Option<LetterCase>,
        pub num_digits: Option<i32>,
        pub num_symbols: Option<i32>,
        /// The same seed always gives the same password.
        pub seed: String,
        pub symbol_characters: String,
    }

    pub struct PasswordSecret {
        pub name: Required<String>,
        pub namespace: String,
        /// The key that holds the password; `password` unless given.
        pub password: String,
    }
}

impl ComponentSettings {
    pub fn is_stopped(&self) -> bool {
        self.stop == Some(true)
    }

    /// The policy with its defaults filled in.
    pub fn retention(&self) -> RetentionPolicy {
        let given = self.persistent_volume_claim_retention_policy.clone().unwrap_or_default();
        RetentionPolicy {
            when_deleted: given.when_deleted.or(Some(Retention::Delete)),
            when_scaled: given.when_scaled.or(Some(Retention::Delete)),
        }
    }

    pub fn has_volumes(&self) -> bool {
        let in_templates = self.instances.iter().any(|template| !template.volume_claim_templates.is_empty());
        in_templates || !self.volume_claim_templates.is_empty()
    }

    /// Whether volumes stay behind when the Component goes.
    pub fn leaves_volumes(&self) -> bool {
        self.has_volumes() && self.retention().when_deleted == Some(Retention::Retain)
    }
}
