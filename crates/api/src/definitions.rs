//! ClusterDefinition, ComponentVersion, ShardingDefinition, SidecarDefinition and ServiceDescriptor: the smaller kinds
//! that Clusters refer to.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, EnvVarSource};

use crate::{DefinitionStatus, FileTemplate, Required, ShardingAction, UpdateStrategy, Var};

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "ClusterDefinition")]
    #[kube(status = "ClusterDefinitionStatus", shortname = "cd", category = "kubeblocks")]
    #[kube(doc = "The topologies that a Cluster of one engine can have.")]
    #[kube(printcolumn = r#"{"name": "Topologies", "type": "string", "jsonPath": ".status.topologies"}"#)]
    pub struct ClusterDefinitionSpec {
        /// The layouts from which a Cluster chooses with `topology`.
        pub topologies: Vec<Topology>,
    }

    pub struct ClusterDefinitionStatus {
        #[serde(flatten)]
        pub common: DefinitionStatus,
        /// The topologies' names, separated by commas.
        pub topologies: String,
    }

    /// One layout of components, such as standalone or replication.
    pub struct Topology {
        /// The topology's name.
        pub name: Required<String>,
        /// The components that a Cluster of this topology has.
        pub components: Vec<TopologyComponent>,
        /// Use this topology for Clusters that name none. At most one can be the default.
        pub default: bool,
        /// The order in which components are created, updated and deleted. By default, all at once.
        pub orders: Option<TopologyOrders>,
        /// The shardings that a Cluster of this topology has.
        pub shardings: Vec<TopologySharding>,
    }

    pub struct TopologyComponent {
        /// The component's name in the Cluster.
        pub name: Required<String>,
        /// The default ComponentDefinition: a name, a prefix of a name, or a regular expression.
        pub comp_def: Required<String>,
        /// The entry stands for any number of components whose names start with `name`.
        pub template: bool,
    }

    pub struct TopologySharding {
        /// The sharding's name in the Cluster.
        pub name: Required<String>,
        /// The default ShardingDefinition: a name, a prefix of a name, or a regular expression.
        pub sharding_def: Required<String>,
    }

    /// Lists of stages. A stage is names separated by commas, and a list must name each component and sharding once.
    pub struct TopologyOrders {
        /// The stages of creation, each as names separated by commas. A stage is created once the one before it runs.
        pub provision: Vec<String>,
        /// The stages of deletion. A stage is deleted once the one before it is gone.
        pub terminate: Vec<String>,
        /// The stages of an update. A stage is updated once the one before it has finished.
        pub update: Vec<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "ComponentVersion")]
    #[kube(status = "ComponentVersionStatus", shortname = "cmpv", category = "kubeblocks")]
    #[kube(doc = "An engine's versions and their images.")]
    #[kube(printcolumn = r#"{"name": "Versions", "type": "string", "jsonPath": ".status.serviceVersions"}"#)]
    pub struct ComponentVersionSpec {
        /// Which ComponentDefinitions can run which releases.
        pub compatibility_rules: Required<Vec<CompatibilityRule>>,
        /// Images for the versions that no release has, and for Clusters that need extensions. The first rule that fits
        /// applies.
        pub image_rules: Vec<ImageRule>,
        /// The engine versions, with their images.
        pub releases: Required<Vec<Release>>,
    }

    pub struct ComponentVersionStatus {
        #[serde(flatten)]
        pub common: DefinitionStatus,
        /// The versions on offer, newest first, separated by commas.
        pub service_versions: String,
    }

    pub struct CompatibilityRule {
        /// The ComponentDefinitions, each as a name, a prefix of a name, or a regular expression.
        pub comp_defs: Required<Vec<String>>,
        /// The names of the releases that they can run.
        pub releases: Required<Vec<String>>,
    }

    /// Derives the image of the engine's container from a version.
    pub struct ImageRule {
        /// The ComponentDefinitions, each as a name, a prefix of a name, or a regular expression.
        pub comp_defs: Required<Vec<String>>,
        /// The extensions that the image has beyond those of the releases' images.
        pub extensions: Vec<String>,
        /// The image. `${1}` stands for the first group of `versions`.
        pub image: Required<String>,
        /// The oldest version for which there is such an image.
        pub min_version: String,
        /// A regular expression for the versions.
        pub versions: Required<String>,
    }

    pub struct Release {
        /// The release's name. Where several releases have one version, the images of the last by name win.
        pub name: Required<String>,
        /// Release notes. Free text for readers.
        pub changes: String,
        /// The images, by the name of a container or of an action.
        pub images: Required<BTreeMap<String, String>>,
        /// The version by which a Cluster selects this release.
        pub service_version: Required<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "ShardingDefinition")]
    #[kube(status = "DefinitionStatus", shortname = "sdd", category = "kubeblocks")]
    #[kube(doc = "How the shards of one engine work together.")]
    #[kube(printcolumn = r#"{"name": "TEMPLATE", "type": "string", "jsonPath": ".spec.template.compDef"}"#)]
    pub struct ShardingDefinitionSpec {
        /// The actions for the sharding as a whole.
        pub lifecycle_actions: Option<ShardingActions>,
        /// Stored, but Ashlar does not act on it. Shards are always created together.
        pub provision_strategy: Option<UpdateStrategy>,
        /// How many shards a sharding may have. Defaults to between 1 and 2048.
        pub shards_limit: Option<ShardsLimit>,
        /// Which of the ComponentDefinition's accounts all shards share.
        pub system_accounts: Vec<ShardingAccount>,
        /// The engine that each shard runs.
        pub template: ShardDefinition,
        /// TLS settings for the sharding as a whole.
        pub tls: Option<ShardingTls>,
        /// With `Serial`, one shard is updated at a time. Otherwise all are updated at once.
        pub update_strategy: Option<UpdateStrategy>,
    }

    pub struct ShardingActions {
        /// Runs once, after the first shards are created.
        pub post_provision: Option<ShardingAction>,
        /// Runs before the sharding is deleted.
        pub pre_terminate: Option<ShardingAction>,
        /// Runs for each shard that is added later, one at a time. It gets `KB_ADD_SHARD_NAME`.
        pub shard_add: Option<ShardingAction>,
        /// Must succeed before a shard is deleted, and should move its data away. It gets `KB_REMOVE_SHARD_NAME`.
        pub shard_remove: Option<ShardingAction>,
    }

    pub struct ShardsLimit {
        /// The fewest shards allowed.
        pub min_shards: i32,
        /// The most shards allowed.
        pub max_shards: i32,
    }

    pub struct ShardingAccount {
        /// The account's name in the ComponentDefinition.
        pub name: Required<String>,
        /// All shards have one password, which is in the Secret `CLUSTER-SHARDING-NAME`.
        pub shared: bool,
    }

    pub struct ShardDefinition {
        /// The default ComponentDefinition: a name, a prefix of a name, or a regular expression.
        pub comp_def: Required<String>,
    }

    pub struct ShardingTls {
        /// Also issue a certificate for clients, in the Secret `CLUSTER-SHARDING-tls`. Each shard keeps its own.
        pub shared: bool,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "SidecarDefinition")]
    #[kube(status = "SidecarDefinitionStatus", shortname = "sdcd", category = "kubeblocks")]
    #[kube(doc = "Containers that one component of a Cluster adds to the pods of others.")]
    #[kube(printcolumn = r#"{"name": "Owner", "type": "string", "jsonPath": ".status.owners"}"#)]
    #[kube(printcolumn = r#"{"name": "Selector", "type": "string", "jsonPath": ".status.selectors"}"#)]
    pub struct SidecarDefinitionSpec {
        /// The sidecar's name. A component gets only one of the SidecarDefinitions that have the same name here.
        pub name: Required<String>,
        /// Templates of configuration files for the sidecar.
        pub configs: Vec<FileTemplate>,
        /// The containers to add. Each needs an image.
        pub containers: Required<Vec<Container>>,
        /// The ComponentDefinition, by exact name or regular expression, whose presence in a Cluster brings the
        /// sidecar.
        pub owner: Required<String>,
        /// Templates of scripts for the sidecar.
        pub scripts: Vec<FileTemplate>,
        /// The ComponentDefinitions, by exact name or regular expression, whose pods get the sidecar.
        pub selectors: Required<Vec<String>>,
        /// Vars to add to those of the pods' own definition.
        pub vars: Vec<Var>,
    }

    pub struct SidecarDefinitionStatus {
        #[serde(flatten)]
        pub common: DefinitionStatus,
        /// The ComponentDefinitions that match `owner`, separated by commas.
        pub owners: String,
        /// The ComponentDefinitions that match `selectors`, separated by commas.
        pub selectors: String,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "ServiceDescriptor", namespaced)]
    #[kube(status = "DefinitionStatus", shortname = "sd", category = "kubeblocks")]
    #[kube(doc = "A service that runs elsewhere, to which a Cluster's serviceRefs can refer.")]
    #[kube(printcolumn = r#"{"name": "SERVICE_KIND", "type": "string", "jsonPath": ".spec.serviceKind"}"#)]
    #[kube(printcolumn = r#"{"name": "SERVICE_VERSION", "type": "string", "jsonPath": ".spec.serviceVersion"}"#)]
    pub struct ServiceDescriptorSpec {
        /// The credentials for the service.
        pub auth: Option<DescriptorAuth>,
        /// The service's full address, for `serviceRefVarRef.endpoint`.
        pub endpoint: Option<DescriptorValue>,
        /// The service's host, for `serviceRefVarRef.host`.
        pub host: Option<DescriptorValue>,
        /// The DNS names of the service's pods, for `serviceRefVarRef.podFQDNs`.
        #[serde(rename = "podFQDNs")]
        pub pod_fqdns: Option<DescriptorValue>,
        /// The service's port, for `serviceRefVarRef.port`.
        pub port: Option<DescriptorValue>,
        /// The kind of service, such as `postgresql`. The definition that uses it must accept this kind.
        pub service_kind: Required<String>,
        /// The service's version. The definition that uses it must accept this version.
        pub service_version: Required<String>,
    }

    pub struct DescriptorAuth {
        /// The password. Pods get it from a Secret even if it is written here.
        pub password: Option<DescriptorValue>,
        /// The user name.
        pub username: Option<DescriptorValue>,
    }

    pub struct DescriptorValue {
        /// The value itself.
        pub value: String,
        /// Reads the value from the ServiceDescriptor's namespace. Only `secretKeyRef` and `configMapKeyRef` are
        /// supported.
        pub value_from: Option<EnvVarSource>,
    }
}
