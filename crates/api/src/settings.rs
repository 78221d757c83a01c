//! The settings that pass from a Cluster through its Components to their InstanceSets.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{
        Affinity, ConfigMapVolumeSource, EnvVar, PersistentVolumeClaimSpec, PodDNSConfig, PodSpec,
        ResourceRequirements, Toleration, TopologySpreadConstraint, Volume,
    },
    apimachinery::pkg::util::intstr::IntOrString,
};

use crate::{Action, ClientAccess, Required};

api_enums! {
    /// What deleting a Cluster does.
    #[derive(Default)]
    pub enum TerminationPolicy {
        /// Delete the pods, and the PVCs unless their retention policy keeps them. Backups stay.
        #[default]
        Delete,
        /// Keep everything running until the policy is changed.
        DoNotTerminate,
        /// From a `v1alpha1` Cluster. It acts as `DoNotTerminate`.
        Halt,
        /// Like `Delete`, and also delete the Cluster's Backups.
        WipeOut,
    }

    pub enum Retention {
        /// Delete the PVCs.
        Delete,
        /// Keep the PVCs.
        Retain,
    }

    /// How a change reaches a pod.
    pub enum PodUpdatePolicy {
        /// Change images, and grow CPU and memory, in place where possible. Otherwise recreate the pod.
        PreferInPlace,
        /// Always recreate the pod.
        ReCreate,
        /// Like `PreferInPlace`, but wait for you to delete a pod that needs recreating.
        StrictInPlace,
    }

    pub enum InstanceUpdateType {
        /// A pod is updated only when you delete it.
        OnDelete,
        /// The operator updates the pods, the primary last.
        RollingUpdate,
    }

    pub enum UpdateStrategy {
        /// Like `Serial` for pods, and like `Parallel` for shards.
        BestEffortParallel,
        /// Several at a time: pods up to `maxUnavailable`, and all shards.
        Parallel,
        /// One at a time.
        Serial,
    }

    pub enum LetterCase {
        /// Lower-case letters only.
        LowerCases,
        /// Both cases.
        MixedCases,
        /// Upper-case letters only.
        UpperCases,
    }
}

api_structs! {
    /// The fields that a Cluster's component and the Component made from it have in common.
    pub struct ComponentSettings {
        /// Who may connect, in PostgreSQL and MySQL. A pooler follows its database's.
        pub access: Option<ClientAccess>,
        /// Annotations for the pods, Services and account Secrets.
        pub annotations: BTreeMap<String, String>,
        /// Overrides for the definition's configuration templates.
        pub configs: Vec<ConfigOverride>,
        /// Turn metrics off: remove the definition's exporter container, or a built-in engine's metrics port.
        pub disable_exporter: Option<bool>,
        /// Stored, but Ashlar does not act on it.
        #[serde(rename = "enableInstanceAPI")]
        pub enable_instance_api: bool,
        /// Environment variables for all containers. They override the definition's.
        pub env: Vec<EnvVar>,
        /// Choose an image that has these extensions, such as `vector` or `postgis`. A Database's `extensions` do that
        /// too, and also create them.
        pub extensions: Vec<String>,
        /// Name all pods `COMPONENT-ORDINAL` from one sequence, whatever their instance template.
        pub flat_instance_ordinal: bool,
        /// An image of your own for the engine's container. It needs `serviceVersion`. A built-in engine's pods get it
        /// only after a check that it has that series and what the data needs.
        pub image: String,
        /// Whether pods are updated automatically, and how many at a time.
        pub instance_update_strategy: Option<InstanceUpdateStrategy>,
        /// Groups of pods that differ from the rest. Their replicas count towards `replicas`.
        pub instances: Vec<InstanceTemplate>,
        /// Labels for the pods, PVCs, Services and account Secrets.
        pub labels: BTreeMap<String, String>,
        /// DNS and host network settings for the pods.
        pub network: Option<Network>,
        /// The names of pods to remove. Pods with other ordinals replace them unless `replicas` is lowered too.
        pub offline_instances: Vec<String>,
        /// The ordinals that pods without an instance template may have. By default they count from 0.
        pub ordinals: Option<Ordinals>,
        /// How many new pods may start at once, as a number or a percentage of the replicas. Unlimited by default.
        pub parallel_pod_management_concurrency: Option<IntOrString>,
        /// Whether PVCs are kept after a scale-in and after deletion. By default they are deleted.
        pub persistent_volume_claim_retention_policy: Option<RetentionPolicy>,
        /// Plugins to enable, in an engine that has them, such as `rabbitmq_mqtt`. The component's Service gets their
        /// ports. A change restarts no pod.
        #[schemars(length(max = 100))]
        pub plugins: Vec<String>,
        /// A partial pod spec that is merged into the pods. Containers, variables and volumes merge by name, and mounts
        /// by path. It cannot ask for privileges, or replace the command of a built-in engine.
        #[schemars(schema_with = "crate::schema::any_object")]
        pub pod_spec: Option<PodSpec>,
        /// How a change reaches the pods. Defaults to the definition's policy. If neither sets one, only images change
        /// in place.
        pub pod_update_policy: Option<PodUpdatePolicy>,
        /// How a change of images reaches the pods. Defaults to the definition's, and then to `podUpdatePolicy`.
        pub pod_upgrade_policy: Option<PodUpdatePolicy>,
        /// The number of pods, within the definition's `replicasLimit` and at most 1024.
        #[serde(default = "crate::one")]
        pub replicas: i32,
        /// The CPU and memory of the engine's container, which is the definition's first.
        pub resources: Option<ResourceRequirements>,
        /// Where the pods may run. Defaults to the Cluster's policy.
        pub scheduling_policy: Option<SchedulingPolicy>,
        /// An existing ServiceAccount for the pods. By default the operator creates `kb-COMPONENT`.
        pub service_account_name: String,
        /// The other services that the definition's `serviceRefDeclarations` ask for.
        pub service_refs: Vec<ServiceRef>,
        /// The engine's version. Defaults to the newest at creation, which then stays. Changing it upgrades the engine.
        /// A built-in engine takes any patch release of a series that it has.
        pub service_version: String,
        /// Delete the pods and keep their PVCs.
        pub stop: Option<bool>,
        /// Passwords and other overrides for the definition's accounts.
        pub system_accounts: Vec<AccountOverride>,
        /// The PVCs that each pod gets. Without one, a pod's data is lost with the pod.
        pub volume_claim_templates: Vec<ClaimTemplate>,
        /// Other pod volumes. Each replaces the definition's volume of the same name.
        pub volumes: Vec<Volume>,
    }

    pub struct ConfigOverride {
        /// The name of a config in the definition.
        pub name: String,
        /// Replaces the digest of the files that decides on a restart. With `restart`, pods are recreated when this
        /// value changes.
        pub config_hash: String,
        /// A ConfigMap in the Cluster's namespace whose templates replace the definition's. Only its `name` is read.
        pub config_map: Option<ConfigMapVolumeSource>,
        /// Overrides the definition's setting. If true, `configMap` is mounted as it is, without rendering.
        pub external_managed: Option<bool>,
        /// `false` turns the reconfigure action off for this config. An object is taken as the action to run.
        #[schemars(schema_with = "crate::schema::any_value")]
        pub reconfigure: Option<serde_json::Value>,
        /// The action that tells a running engine about a change, in place of the definition's.
        pub reconfigure_action: Option<Action>,
        /// Lists of arguments. The reconfigure action runs once with each list.
        pub reconfigure_args: Vec<Vec<String>>,
        /// Recreate the pods when the files change. Defaults to the definition's `restartOnFileChange`.
        pub restart: Option<bool>,
        /// Values for the templates. The reconfigure action also gets them as environment variables.
        pub variables: BTreeMap<String, String>,
    }

    pub struct InstanceUpdateStrategy {
        /// Limits on a rolling update.
        pub rolling_update: Option<RollingUpdate>,
        /// Who triggers a pod's update. Defaults to `RollingUpdate`.
        pub r#type: Option<InstanceUpdateType>,
    }

    pub struct RollingUpdate {
        /// How many pods may be down at once, as a number or a percentage. Defaults to 1. Pods with roles go one at a
        /// time unless the definition's `updateStrategy` is `Parallel`.
        pub max_unavailable: Option<IntOrString>,
        /// Stop once this many pods are updated, as a number or a percentage. Defaults to all.
        pub replicas: Option<IntOrString>,
    }

    /// The fields that the instance templates of a Cluster and of an InstanceSet have in common.
    pub struct InstanceVariation {
        /// The template's name. Its pods are named `COMPONENT-NAME-ORDINAL`, unless `flatInstanceOrdinal` is set.
        pub name: Required<String>,
        /// Annotations to add to these pods.
        pub annotations: BTreeMap<String, String>,
        /// Environment variables to add to the first container of these pods.
        pub env: Vec<EnvVar>,
        /// Labels to add to these pods.
        pub labels: BTreeMap<String, String>,
        /// The ordinals that these pods may have. By default they count from 0.
        pub ordinals: Option<Ordinals>,
        /// How many of the component's replicas use this template. Defaults to 1.
        pub replicas: Option<i32>,
        /// Requests and limits for the first container. Each one overrides the component's.
        pub resources: Option<ResourceRequirements>,
        /// Where these pods may run. It replaces the component's policy as a whole.
        pub scheduling_policy: Option<SchedulingPolicy>,
    }

    /// A group of a component's pods that differ from the rest.
    pub struct InstanceTemplate {
        #[serde(flatten)]
        pub variation: InstanceVariation,
        /// Keep these pods out of all Services.
        pub canary: bool,
        /// Take these pods' images from another ComponentDefinition. Nothing else of it is used.
        pub comp_def: String,
        /// The engine version of these pods. Defaults to the component's.
        pub service_version: String,
        /// PVCs that are added, or that replace the component's of the same name.
        pub volume_claim_templates: Vec<ClaimTemplate>,
    }

    /// A set of pod ordinals. The lowest free ones are used first.
    pub struct Ordinals {
        /// Single ordinals.
        pub discrete: Vec<i32>,
        /// Ranges of ordinals.
        pub ranges: Vec<OrdinalRange>,
    }

    pub struct OrdinalRange {
        /// The first ordinal of the range.
        pub start: i32,
        /// The last ordinal of the range, which is included.
        pub end: i32,
    }

    /// Where pods may run. Each field that is set replaces the definition's.
    pub struct SchedulingPolicy {
        /// The pods' affinity. A database's pods also prefer to spread over nodes and zones, unless a rule here has
        /// that topology key.
        pub affinity: Option<Affinity>,
        /// Run the pods on this node, bypassing the scheduler.
        pub node_name: String,
        /// Run the pods only on nodes with these labels.
        pub node_selector: BTreeMap<String, String>,
        /// The scheduler that places the pods.
        pub scheduler_name: String,
        /// The taints that the pods tolerate.
        pub tolerations: Vec<Toleration>,
        /// How the pods are spread over nodes or zones.
        pub topology_spread_constraints: Vec<TopologySpreadConstraint>,
    }

    /// A PVC that each pod gets.
    pub struct ClaimTemplate {
        /// The volume's name in the definition, usually `data`. It cannot change once it holds data.
        pub name: Required<String>,
        /// The PVCs' annotations.
        pub annotations: BTreeMap<String, String>,
        /// The PVCs' labels.
        pub labels: BTreeMap<String, String>,
        /// A prefix that replaces `NAME-COMPONENT` in the PVCs' names. It cannot change once they hold data.
        pub persistent_volume_claim_name: String,
        /// The PVCs' spec, which needs a storage request. Raising that expands the volumes. `accessModes` defaults to
        /// `ReadWriteOnce`, and an empty `storageClassName` means the default class.
        pub spec: Option<PersistentVolumeClaimSpec>,
    }

    pub struct RetentionPolicy {
        /// What happens to the PVCs when the component or the Cluster is deleted. Defaults to `Delete`.
        pub when_deleted: Option<Retention>,
        /// What happens to the PVCs of a pod that a scale-in removes. Defaults to `Delete`.
        pub when_scaled: Option<Retention>,
    }

    pub struct Issuer {
        /// `KubeBlocks` for a certificate that the operator issues, or `UserProvided` for your own. Defaults to
        /// `UserProvided` if there is a `secretRef`.
        pub name: String,
        /// The Secret that holds your own certificate. The operator follows changes to it.
        pub secret_ref: Option<IssuerSecret>,
    }

    pub struct IssuerSecret {
        /// The Secret's name.
        pub name: Required<String>,
        /// The Secret's namespace. Defaults to the Cluster's. A Secret elsewhere needs the annotation
        /// `ashlar.dev/allowed-namespaces`.
        pub namespace: String,
        /// The key that holds the CA certificates, in PEM.
        pub ca: Required<String>,
        /// The key that holds the certificate and its intermediates, in PEM.
        pub cert: Required<String>,
        /// The key that holds the private key, in PEM and without a passphrase.
        pub key: Required<String>,
    }

    pub struct Network {
        /// The pods' DNS settings.
        pub dns_config: Option<PodDNSConfig>,
        /// The pods' DNS policy. On the host's network it defaults to `ClusterFirstWithHostNet`.
        pub dns_policy: String,
        /// Entries to add to the pods' `/etc/hosts`.
        pub host_aliases: Vec<HostAlias>,
        /// Run the pods on the host's network. It has no effect unless the definition has `hostNetwork`.
        pub host_network: bool,
        /// Fixed host ports for the containers' named ports.
        pub host_ports: Vec<HostPort>,
    }

    pub struct HostAlias {
        /// The names that resolve to `ip`.
        pub hostnames: Vec<String>,
        /// The IP address.
        pub ip: String,
    }

    pub struct HostPort {
        /// The name of a container port.
        pub name: Required<String>,
        /// The port's number on the host.
        pub port: i32,
    }

    /// Supplies a service that the definition declares in `serviceRefDeclarations`.
    pub struct ServiceRef {
        /// The declaration's name.
        pub name: Required<String>,
        /// The namespace of the Cluster or ServiceDescriptor. Defaults to this Cluster's.
        pub namespace: String,
        /// Stored, but Ashlar does not act on it. Use `clusterServiceSelector`.
        pub cluster: String,
        /// The Cluster that provides the service. Takes precedence over `serviceDescriptor`.
        pub cluster_service_selector: Option<ClusterSelector>,
        /// The name of a ServiceDescriptor, for a service that runs elsewhere.
        pub service_descriptor: String,
    }

    pub struct ClusterSelector {
        /// The Cluster's name.
        pub cluster: Required<String>,
        /// The account whose user name and password to use.
        pub credential: Option<CredentialSelector>,
        /// The pods whose DNS names to use.
        #[serde(rename = "podFQDNs")]
        pub pod_fqdns: Option<PodSelector>,
        /// The Service whose host and port to use.
        pub service: Option<ServiceSelector>,
    }

    pub struct CredentialSelector {
        /// The component that has the account, or a sharding whose shards share it.
        pub component: Required<String>,
        /// The account's name.
        pub name: Required<String>,
    }

    pub struct PodSelector {
        /// The component that has the pods.
        pub component: Required<String>,
        /// Only the pods with this role, or with one of several separated by commas.
        pub role: String,
    }

    pub struct ServiceSelector {
        /// The component that has the Service. If unset, the Service is one of the Cluster's `services`.
        pub component: String,
        /// The port's name. Not needed if the Service has only one port.
        pub port: String,
        /// The Service's `name` or `serviceName`, or `headless` for a component's headless Service.
        pub service: Required<String>,
    }

    pub struct AccountOverride {
        /// The account's name in the definition.
        pub name: Required<String>,
        /// Do not create the account, and delete it if it exists. Not allowed for an `initAccount`.
        pub disabled: bool,
        /// How the password is generated, in place of the definition's settings. It does not change an existing
        /// password.
        pub password_config: Option<PasswordConfig>,
        /// Take the password from this Secret, and follow changes to it. A password has 1 to 64 bytes and no control
        /// characters.
        pub secret_ref: Option<PasswordSecret>,
        /// Wait while the Secret's annotation `apps.kubeblocks.io/secret-revision` has another value than this.
        pub secret_ref_revision: String,
    }

    pub struct PasswordConfig {
        /// The number of characters, at most 64. Defaults to 16.
        pub length: Option<i32>,
        /// The case of the letters. Defaults to `MixedCases`.
        pub letter_case: Option<LetterCase>,
        /// The number of digits. Defaults to 4.
        pub num_digits: Option<i32>,
        /// The number of symbols. Defaults to 0.
        pub num_symbols: Option<i32>,
        /// Derive the password from this text instead of at random. Whoever knows the seed knows the password.
        pub seed: String,
        /// The symbols to choose from. Defaults to `!@#&*`.
        pub symbol_characters: String,
    }

    pub struct PasswordSecret {
        /// The Secret's name.
        pub name: Required<String>,
        /// The Secret's namespace. Defaults to the Cluster's. A Secret elsewhere needs the annotation
        /// `ashlar.dev/allowed-namespaces`.
        pub namespace: String,
        /// The key that holds the password. Defaults to `password`.
        pub password: String,
    }
}

impl ComponentSettings {
    pub fn is_stopped(&self) -> bool {
        self.stop == Some(true)
    }

    /// The PVC retention policy, with its defaults filled in.
    pub fn retention(&self) -> RetentionPolicy {
        let given = self.persistent_volume_claim_retention_policy.clone().unwrap_or_default();
        RetentionPolicy {
            when_deleted: given.when_deleted.or(Some(Retention::Delete)),
            when_scaled: given.when_scaled.or(Some(Retention::Delete)),
        }
    }

    /// Whether any pod gets a PVC, from the component's templates or an instance template's.
    pub fn has_volumes(&self) -> bool {
        let in_templates = self.instances.iter().any(|template| !template.volume_claim_templates.is_empty());
        in_templates || !self.volume_claim_templates.is_empty()
    }

    /// Whether PVCs are retained when the Component is deleted.
    pub fn leaves_volumes(&self) -> bool {
        self.has_volumes() && self.retention().when_deleted == Some(Retention::Retain)
    }
}
