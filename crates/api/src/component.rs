//! Component: one component or shard of a Cluster, with its definition and version resolved.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::ServiceSpec, apimachinery::pkg::apis::meta::v1::Condition};

use crate::{ComponentSettings, Issuer, NamedAction, Phase, ReplicationStatus, Required, TerminationPolicy, Wait};

api_structs! {
    /// A component's settings, copied from its Cluster, with the definition and the version resolved.
    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "Component", namespaced, status = "ComponentStatus")]
    #[kube(shortname = "cmp", category = "kubeblocks")]
    #[kube(doc = "One component or shard of a Cluster. The operator writes it, so edit the Cluster instead.")]
    #[kube(printcolumn = r#"{"name": "DEFINITION", "type": "string", "jsonPath": ".spec.compDef"}"#)]
    #[kube(printcolumn = r#"{"name": "SERVICE-VERSION", "type": "string", "jsonPath": ".spec.serviceVersion"}"#)]
    pub struct ComponentSpec {
        /// The exact name of the ComponentDefinition.
        pub comp_def: Required<String>,
        #[serde(flatten)]
        pub settings: ComponentSettings,
        /// The ShardingDefinition's actions that run in this Component's pods.
        pub custom_actions: Vec<NamedAction>,
        /// The RuntimeClass of the pods.
        pub runtime_class_name: String,
        /// Changes to the definition's Services. Only `name`, `annotations`, `podService` and `spec.type` are read
        /// here.
        pub services: Vec<ComponentService>,
        /// The sidecars that other components of the Cluster add to the pods.
        pub sidecars: Vec<Sidecar>,
        /// The Cluster's `terminationPolicy`. With `DoNotTerminate` the PVCs get no owner, so that no cascading
        /// deletion reaches them.
        pub termination_policy: Option<TerminationPolicy>,
        /// Whether the pods serve TLS, and with which certificate.
        pub tls_config: Option<TlsConfig>,
    }

    /// A Service in front of a Component's pods.
    pub struct ComponentService {
        /// The name by which Clusters and vars refer to the Service.
        pub name: Required<String>,
        /// The Service's annotations.
        pub annotations: BTreeMap<String, String>,
        /// Create the Service only if the Cluster lists it in the component's `services`.
        pub disable_auto_provision: bool,
        /// Create one Service for each pod, with the pod's ordinal at the end of its name. `roleSelector` is then
        /// ignored.
        pub pod_service: Option<bool>,
        /// Select only pods with this role.
        pub role_selector: String,
        /// The Service is named `COMPONENT-SERVICENAME`, or just `COMPONENT` if this is empty.
        pub service_name: String,
        /// The Service's spec, to whose selector the operator adds its labels.
        pub spec: Option<ServiceSpec>,
    }

    pub struct Sidecar {
        /// The SidecarDefinition's `spec.name`.
        pub name: Required<String>,
        /// The ComponentDefinition that brings the sidecar into the Cluster.
        pub owner: Required<String>,
        /// The name of the SidecarDefinition.
        pub sidecar_def: Required<String>,
    }

    pub struct TlsConfig {
        /// Mount a certificate in the pods.
        pub enable: bool,
        /// Where the certificate comes from. By default the operator issues and renews it.
        pub issuer: Option<Issuer>,
    }

    pub struct ComponentStatus {
        /// `Ready`, `Available`, `Healthy`, `Progressing` and `ProvisioningStarted`. Where they apply, also
        /// `Reconciling`, `Stalled`, `FieldsIgnored`, `Misconfigured` and `Notice`.
        pub conditions: Vec<Condition>,
        /// The error of each failed pod, by `KIND/NAME`.
        pub message: BTreeMap<String, String>,
        /// The `metadata.generation` that this status describes.
        pub observed_generation: Option<i64>,
        /// A summary of the Component's state.
        pub phase: Option<Phase>,
        /// The primary and its standbys, for an engine whose failover the operator manages.
        pub replication: Option<ReplicationStatus>,
        /// Why the Component is not ready, with the root cause first.
        pub waits: Vec<Wait>,
    }
}
