//! The small kinds that Clusters refer to.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, EnvVarSource};

use crate::{DefinitionStatus, FileTemplate, Required, ShardingAction, UpdateStrategy, Var};

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "ClusterDefinition")]
    #[kube(status = "ClusterDefinitionStatus", shortname = "cd", category = "kubeblocks")]
    #[kube(doc = "The shapes that a Cluster of one engine can take.")]
    #[kube(printcolumn = r#"{"name": "Topologies", "type": "string", "jsonPath": ".status.topologies"}"#)]
    pub struct ClusterDefinitionSpec {
        pub topologies: Vec<Topology>,
    }

    pub struct ClusterDefinitionStatus {
        #[serde(flatten)]
        pub common: DefinitionStatus,
        pub topologies: String,
    }

    pub struct Topology {
        pub name: Required<String>,
        pub components: Vec<TopologyComponent>,
        pub default: bool,
        pub orders: Option<Orders>,
        pub shardings: Vec<TopologySharding>,
    }

    pub struct TopologyComponent {
        pub name: Required<String>,
        pub comp_def: Required<String>,
        /// Stands for any number of components whose names start with this one's.
        pub template: bool,
    }

    pub struct TopologySharding {
        pub name: Required<String>,
        pub sharding_def: Required<String>,
    }

    /// Stages, each a list of members joined by commas.
    pub struct Orders {
        pub provision: Vec<String>,
        pub terminate: Vec<String>,
        pub update: Vec<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "ComponentVersion")]
    #[kube(status = "ComponentVersionStatus", shortname = "cmpv", category = "kubeblocks")]
    #[kube(doc = "An engine's versions and their images.")]
    #[kube(printcolumn = r#"{"name": "Versions", "type": "string", "jsonPath": ".status.serviceVersions"}"#)]
    pub struct ComponentVersionSpec {
        pub compatibility_rules: Required<Vec<CompatibilityRule>>,
        pub releases: Required<Vec<Release>>,
    }

    pub struct ComponentVersionStatus {
        #[serde(flatten)]
        pub common: DefinitionStatus,
        pub service_versions: String,
    }

    pub struct CompatibilityRule {
        pub comp_defs: Required<Vec<String>>,
        pub releases: Required<Vec<String>>,
    }

    pub struct Release {
        pub name: Required<String>,
        pub changes: String,
        /// By the name of a container or an action.
        pub images: Required<BTreeMap<String, String>>,
        pub service_version: Required<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "ShardingDefinition")]
    #[kube(status = "DefinitionStatus", shortname = "sdd", category = "kubeblocks")]
    #[kube(doc = "How the shards of one engine work together.")]
    #[kube(printcolumn = r#"{"name": "TEMPLATE", "type": "string", "jsonPath": ".spec.template.compDef"}"#)]
    pub struct ShardingDefinitionSpec {
        pub lifecycle_actions: Option<ShardingActions>,
        pub provision_strategy: Option<UpdateStrategy>,
        pub shards_limit: Option<ShardsLimit>,
        pub system_accounts: Vec<ShardingAccount>,
        pub template: ShardDefinition,
        pub tls: Option<ShardingTls>,
        pub update_strategy: Option<UpdateStrategy>,
    }

    pub struct ShardingActions {
        pub post_provision: Option<ShardingAction>,
        pub pre_terminate: Option<ShardingAction>,
        pub shard_add: Option<ShardingAction>,
        pub shard_remove: Option<ShardingAction>,
    }

    pub struct ShardsLimit {
        pub min_shards: i32,
        pub max_shards: i32,
    }

    pub struct ShardingAccount {
        pub name: Required<String>,
        /// One password for all shards.
        pub shared: bool,
    }

    pub struct ShardDefinition {
        pub comp_def: Required<String>,
    }

    pub struct ShardingTls {
        pub shared: bool,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "SidecarDefinition")]
    #[kube(status = "SidecarDefinitionStatus", shortname = "sdcd", category = "kubeblocks")]
    #[kube(doc = "Containers that one member of a Cluster adds to the pods of others.")]
    #[kube(printcolumn = r#"{"name": "Owner", "type": "string", "jsonPath": ".status.owners"}"#)]
    #[kube(printcolumn = r#"{"name": "Selector", "type": "string", "jsonPath": ".status.selectors"}"#)]
    pub struct SidecarDefinitionSpec {
        /// Of several definitions with this name, a member gets one.
        pub name: Required<String>,
        pub configs: Vec<FileTemplate>,
        pub containers: Required<Vec<Container>>,
        /// The ComponentDefinition that brings the sidecar: a name, or a regular expression.
        pub owner: Required<String>,
        pub scripts: Vec<FileTemplate>,
        /// The ComponentDefinitions whose pods get it, likewise.
        pub selectors: Required<Vec<String>>,
        pub vars: Vec<Var>,
    }

    pub struct SidecarDefinitionStatus {
        #[serde(flatten)]
        pub common: DefinitionStatus,
        pub owners: String,
        pub selectors: String,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "ServiceDescriptor", namespaced)]
    #[kube(status = "DefinitionStatus", shortname = "sd", category = "kubeblocks")]
    #[kube(doc = "A service that runs elsewhere, for serviceRefs to name.")]
    #[kube(printcolumn = r#"{"name": "SERVICE_KIND", "type": "string", "jsonPath": ".spec.serviceKind"}"#)]
    #[kube(printcolumn = r#"{"name": "SERVICE_VERSION", "type": "string", "jsonPath": ".spec.serviceVersion"}"#)]
    pub struct ServiceDescriptorSpec {
        pub auth: Option<DescriptorAuth>,
        pub endpoint: Option<DescriptorValue>,
        pub host: Option<DescriptorValue>,
        #[serde(rename = "podFQDNs")]
        pub pod_fqdns: Option<DescriptorValue>,
        pub port: Option<DescriptorValue>,
        pub service_kind: Required<String>,
        pub service_version: Required<String>,
    }

    pub struct DescriptorAuth {
        pub password: Option<DescriptorValue>,
        pub username: Option<DescriptorValue>,
    }

    pub struct DescriptorValue {
        pub value: String,
        pub value_from: Option<EnvVarSource>,
    }
}
