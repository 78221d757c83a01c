//! A definition's variables, and where their values come from.

use crate::Required;

api_enums! {
    /// Setting a field of this type selects that value for the var.
    pub enum Need {
        /// The pods start even if the value does not exist.
        Optional,
        /// The pods wait until the value exists.
        Required,
    }

    #[derive(Default)]
    #[serde(rename_all = "lowercase")]
    pub enum MultipleStrategy {
        /// One var lists each Component's name and value.
        Combined,
        /// Each Component gets a var of its own, named `VAR_COMPONENT`.
        #[default]
        Individual,
    }
}

api_structs! {
    /// An environment variable of all containers, which templates can read too unless it is secret.
    pub struct Var {
        /// The variable's name.
        pub name: Required<String>,
        /// A Go template over the vars that are not secret. Its result replaces the value.
        pub expression: Option<String>,
        /// The value itself. `$(NAME)` stands for another var.
        pub value: String,
        /// Where to read the value. Takes precedence over `value`.
        pub value_from: Option<VarSource>,
    }

    /// Where a var's value comes from. Set one source, and select one value in it.
    pub struct VarSource {
        /// A fact about the Cluster.
        pub cluster_var_ref: Option<ClusterVar>,
        /// A fact about a Component, such as the names of its pods.
        pub component_var_ref: Option<ComponentVar>,
        /// A key of a ConfigMap in the Cluster's namespace.
        pub config_map_key_ref: Option<KeyVar>,
        /// The user name or password of an account. The value is secret.
        pub credential_var_ref: Option<CredentialVar>,
        /// The number that a port has on the host's network.
        pub host_network_var_ref: Option<HostNetworkVar>,
        /// A Component's CPU, memory or storage.
        pub resource_var_ref: Option<ResourceVar>,
        /// A key of a Secret in the Cluster's namespace. The value is secret.
        pub secret_key_ref: Option<KeyVar>,
        /// A fact about a service in the component's `serviceRefs`.
        pub service_ref_var_ref: Option<ServiceRefVar>,
        /// A fact about a Component's Service.
        pub service_var_ref: Option<ServiceVar>,
        /// Whether a Component serves TLS.
        pub tls_var_ref: Option<TlsVar>,
    }

    /// Which Components of the Cluster a var reads, and which object of theirs.
    pub struct Referent {
        /// Read the Cluster's Components that have this ComponentDefinition, instead of the var's own. Not used by
        /// `serviceRefVarRef`.
        pub comp_def: String,
        /// What to do when `compDef` matches several Components. Without it, that is an error unless the var's own
        /// Component matches.
        pub multiple_cluster_object_option: Option<MultipleOption>,
        /// The name of the Service, account or service reference to read, for the sources that need one.
        pub name: String,
        /// Leave the var out if the Component or the named object does not exist.
        pub optional: bool,
    }

    pub struct MultipleOption {
        /// The format for the strategy `combined`.
        pub combined_option: Option<CombinedOption>,
        /// Wait until all of the matching Components exist.
        pub require_all_component_objects: bool,
        /// Whether the values go into one var or several.
        pub strategy: MultipleStrategy,
    }

    pub struct CombinedOption {
        /// The separators in the combined value.
        pub flatten_format: Option<FlattenFormat>,
        /// Put the combined value into `VAR_SUFFIX`, and leave `VAR` empty.
        pub new_var_suffix: String,
        /// Stored, but Ashlar does not act on it.
        pub value_format: String,
    }

    pub struct FlattenFormat {
        /// The text between two Components. Defaults to `,`.
        pub delimiter: Option<String>,
        /// The text between a Component's name and its value. Defaults to `:`.
        pub key_value_delimiter: Option<String>,
    }

    pub struct NamedNeed {
        /// The name of the port or of the volume claim template.
        pub name: String,
        /// Whether the pods wait for the value. Defaults to `Required`.
        pub option: Option<Need>,
    }

    pub struct RoleNeed {
        /// Whether the pods wait until another Component has a pod with the role. Defaults to `Required`.
        pub option: Option<Need>,
        /// The role, or several separated by commas.
        pub role: String,
    }

    pub struct KeyVar {
        /// The name of the ConfigMap or Secret.
        pub name: String,
        /// The key to read.
        pub key: Required<String>,
        /// Leave the var out if the object or the key does not exist.
        pub optional: bool,
    }

    pub struct ClusterVar {
        /// The Cluster's name.
        pub cluster_name: Option<Need>,
        /// The Cluster's UID.
        #[serde(rename = "clusterUID")]
        pub cluster_uid: Option<Need>,
        /// The Cluster's namespace.
        pub namespace: Option<Need>,
    }

    /// Select one value. `name` is not used.
    pub struct ComponentVar {
        #[serde(flatten)]
        pub referent: Referent,
        /// The Component's full name, `CLUSTER-COMPONENT`.
        pub component_name: Option<Need>,
        /// The DNS names of all desired pods, separated by commas.
        #[serde(rename = "podFQDNs")]
        pub pod_fqdns: Option<Need>,
        /// The DNS names of the pods that have a role, separated by commas.
        #[serde(rename = "podFQDNsForRole")]
        pub pod_fqdns_for_role: Option<RoleNeed>,
        /// The names of all desired pods, separated by commas.
        pub pod_names: Option<Need>,
        /// The names of the pods that have a role, separated by commas.
        pub pod_names_for_role: Option<RoleNeed>,
        /// The desired number of replicas.
        pub replicas: Option<Need>,
        /// The engine version.
        pub service_version: Option<Need>,
        /// The component's name without the Cluster's.
        pub short_name: Option<Need>,
    }

    /// Select one value. `name` is the account's name in the definition.
    pub struct CredentialVar {
        #[serde(flatten)]
        pub referent: Referent,
        /// The account's password.
        pub password: Option<Need>,
        /// The account's user name.
        pub username: Option<Need>,
    }

    /// `name` is not used.
    pub struct HostNetworkVar {
        #[serde(flatten)]
        pub referent: Referent,
        /// The container and the port to look up.
        pub container: Option<ContainerPortVar>,
    }

    pub struct ContainerPortVar {
        /// The container's name.
        pub name: Required<String>,
        /// The port, which the definition's `hostNetwork` must list.
        pub port: Option<NamedNeed>,
    }

    /// Select one value. `name` is not used.
    pub struct ResourceVar {
        #[serde(flatten)]
        pub referent: Referent,
        /// The CPU request, rounded up to whole cores, or 0 if there is none.
        pub cpu: Option<Need>,
        /// The CPU limit, rounded up to whole cores, or 0 if there is none.
        pub cpu_limit: Option<Need>,
        /// The memory request in bytes, or 0 if there is none.
        pub memory: Option<Need>,
        /// The memory limit in bytes, or 0 if there is none.
        pub memory_limit: Option<Need>,
        /// The size of a volume claim template, in bytes.
        pub storage: Option<NamedNeed>,
    }

    /// Select one value. `name` is the name of an entry of `serviceRefDeclarations`.
    pub struct ServiceRefVar {
        #[serde(flatten)]
        pub referent: Referent,
        /// The service's address. For a Cluster, `HOST:PORT`.
        pub endpoint: Option<Need>,
        /// The service's host.
        pub host: Option<Need>,
        /// The password for the service. The value is secret.
        pub password: Option<Need>,
        /// The DNS names of the service's pods, separated by commas.
        #[serde(rename = "podFQDNs")]
        pub pod_fqdns: Option<Need>,
        /// The service's port.
        pub port: Option<Need>,
        /// The user name for the service. The value is secret.
        pub username: Option<Need>,
    }

    /// Select one value. `name` is the Service's `name` or `serviceName` in the definition, or `headless`.
    pub struct ServiceVar {
        #[serde(flatten)]
        pub referent: Referent,
        /// The Service's name. With one Service for each pod, all names, separated by commas.
        pub host: Option<Need>,
        /// The load balancer's address. Together with `host`, it is used only if the Service has that type.
        pub load_balancer: Option<Need>,
        /// A port's node port if it has one, and otherwise its number.
        pub port: Option<NamedNeed>,
        /// The Service's type.
        pub service_type: Option<Need>,
    }

    /// `name` is not used.
    pub struct TlsVar {
        #[serde(flatten)]
        pub referent: Referent,
        /// `true` if the Component serves TLS. Otherwise the value does not exist.
        pub enabled: Option<Need>,
    }
}
