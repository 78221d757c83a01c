//! A definition's variables, and where their values come from.

use crate::Required;

api_enums! {
    /// Naming a field asks for it; the value says whether it may be missing.
    pub enum Need { Optional, Required }

    #[derive(Default)]
    #[serde(rename_all = "lowercase")]
    pub enum MultipleStrategy { Combined, #[default] Individual }
}

api_structs! {
    pub struct Var {
        pub name: Required<String>,
        /// A Go template over the other vars, whose result replaces the value.
        pub expression: Option<String>,
        pub value: String,
        pub value_from: Option<VarSource>,
    }

    pub struct VarSource {
        pub cluster_var_ref: Option<ClusterVar>,
        pub component_var_ref: Option<ComponentVar>,
        pub config_map_key_ref: Option<KeyVar>,
        pub credential_var_ref: Option<CredentialVar>,
        pub host_network_var_ref: Option<HostNetworkVar>,
        pub resource_var_ref: Option<ResourceVar>,
        pub secret_key_ref: Option<KeyVar>,
        pub service_ref_var_ref: Option<ServiceRefVar>,
        pub service_var_ref: Option<ServiceVar>,
        pub tls_var_ref: Option<TlsVar>,
    }

    /// Which Components of the Cluster a var reads.
    pub struct Referent {
        /// A pattern for their definition; the reader itself unless given.
        pub comp_def: String,
        pub multiple_cluster_object_option: Option<MultipleOption>,
        pub name: String,
        /// Leave the var out when there is no such object.
        pub optional: bool,
    }

    pub struct MultipleOption {
        pub combined_option: Option<CombinedOption>,
        pub require_all_component_objects: bool,
        pub strategy: MultipleStrategy,
    }

    pub struct CombinedOption {
        pub flatten_format: Option<FlattenFormat>,
        pub new_var_suffix: String,
        pub value_format: String,
    }

    pub struct FlattenFormat {
        pub delimiter: Option<String>,
        pub key_value_delimiter: Option<String>,
    }

    pub struct NamedNeed {
        pub name: String,
        pub option: Option<Need>,
    }

    pub struct RoleNeed {
        pub option: Option<Need>,
        pub role: String,
    }

    pub struct KeyVar {
        pub name: String,
        pub key: Required<String>,
        pub optional: bool,
    }

    pub struct ClusterVar {
        pub cluster_name: Option<Need>,
        #[serde(rename = "clusterUID")]
        pub cluster_uid: Option<Need>,
        pub namespace: Option<Need>,
    }

    pub struct ComponentVar {
        #[serde(flatten)]
        pub referent: Referent,
        pub component_name: Option<Need>,
        #[serde(rename = "podFQDNs")]
        pub pod_fqdns: Option<Need>,
        #[serde(rename = "podFQDNsForRole")]
        pub pod_fqdns_for_role: Option<RoleNeed>,
        pub pod_names: Option<Need>,
        pub pod_names_for_role: Option<RoleNeed>,
        pub replicas: Option<Need>,
        pub service_version: Option<Need>,
        pub short_name: Option<Need>,
    }

    pub struct CredentialVar {
        #[serde(flatten)]
        pub referent: Referent,
        pub password: Option<Need>,
        pub username: Option<Need>,
    }

    pub struct HostNetworkVar {
        #[serde(flatten)]
        pub referent: Referent,
        pub container: Option<ContainerPortVar>,
    }

    pub struct ContainerPortVar {
        pub name: Required<String>,
        pub port: Option<NamedNeed>,
    }

    pub struct ResourceVar {
        #[serde(flatten)]
        pub referent: Referent,
        pub cpu: Option<Need>,
        pub cpu_limit: Option<Need>,
        pub memory: Option<Need>,
        pub memory_limit: Option<Need>,
        pub storage: Option<NamedNeed>,
    }

    pub struct ServiceRefVar {
        #[serde(flatten)]
        pub referent: Referent,
        pub endpoint: Option<Need>,
        pub host: Option<Need>,
        pub password: Option<Need>,
        #[serde(rename = "podFQDNs")]
        pub pod_fqdns: Option<Need>,
        pub port: Option<Need>,
        pub username: Option<Need>,
    }

    pub struct ServiceVar {
        #[serde(flatten)]
        pub referent: Referent,
        pub host: Option<Need>,
        pub load_balancer: Option<Need>,
        pub port: Option<NamedNeed>,
        pub service_type: Option<Need>,
    }

    pub struct TlsVar {
        #[serde(flatten)]
        pub referent: Referent,
        pub enabled: Option<Need>,
    }
}
