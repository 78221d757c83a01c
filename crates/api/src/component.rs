//! Component: one member or shard of a Cluster, with its definition and version settled.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::ServiceSpec, apimachinery::pkg::apis::meta::v1::Condition};

use crate::{ComponentSettings, Issuer, NamedAction, Phase, ReplicationStatus, Required, TerminationPolicy, Wait};

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "Component", namespaced, status = "ComponentStatus")]
    #[kube(shortname = "cmp", category = "kubeblocks", doc = "One member or shard of a Cluster.")]
    #[kube(printcolumn = r#"{"name": "DEFINITION", "type": "string", "jsonPath": ".spec.compDef"}"#)]
    #[kube(printcolumn = r#"{"name": "SERVICE-VERSION", "type": "string", "jsonPath": ".spec.serviceVersion"}"#)]
    pub struct ComponentSpec {
        pub comp_def: Required<String>,
        #[serde(flatten)]
        pub settings: ComponentSettings,
        /// Actions that the sharding runs in this Component's pods.
        pub custom_actions: Vec<NamedAction>,
        pub runtime_class_name: String,
        pub services: Vec<ComponentService>,
        pub sidecars: Vec<Sidecar>,
        pub termination_policy: Option<TerminationPolicy>,
        pub tls_config: Option<TlsConfig>,
    }

    pub struct ComponentService {
        pub name: Required<String>,
        pub annotations: BTreeMap<String, String>,
        /// Make the Service only when a Cluster names it.
        pub disable_auto_provision: bool,
        /// One Service for each pod.
        pub pod_service: Option<bool>,
        pub role_selector: String,
        /// Follows the Component's name in the Service's.
        pub service_name: String,
        pub spec: Option<ServiceSpec>,
    }

    pub struct Sidecar {
        pub name: Required<String>,
        pub owner: Required<String>,
        pub sidecar_def: Required<String>,
    }

    pub struct TlsConfig {
        pub enable: bool,
        pub issuer: Option<Issuer>,
    }

    pub struct ComponentStatus {
        pub conditions: Vec<Condition>,
        pub message: BTreeMap<String, String>,
        pub observed_generation: Option<i64>,
        pub phase: Option<Phase>,
        pub replication: Option<ReplicationStatus>,
        /// Why the Component is not ready, deepest cause first.
        pub waits: Vec<Wait>,
    }
}
