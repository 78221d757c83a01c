//! ComponentDefinition: how one engine runs.

use std::collections::BTreeMap;

use k8s_openapi::api::{core::v1::PodSpec, rbac::v1::PolicyRule};

use crate::{
    Action, ComponentService, DefinitionStatus, LifecycleActions, PasswordConfig, PodUpdatePolicy, Required,
    UpdateStrategy, Var,
};

api_enums! {
    pub enum PodManagementPolicy { OrderedReady, Parallel }

    #[serde(rename_all = "lowercase")]
    pub enum ScrapeScheme { Http, Https }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "ComponentDefinition")]
    #[kube(status = "ComponentDefinitionStatus", shortname = "cmpd", category = "kubeblocks")]
    #[kube(doc = "How one engine runs.")]
    #[kube(printcolumn = r#"{"name": "SERVICE", "type": "string", "jsonPath": ".spec.serviceKind"}"#)]
    #[kube(printcolumn = r#"{"name": "SERVICE-VERSION", "type": "string", "jsonPath": ".spec.serviceVersion"}"#)]
    pub struct ComponentDefinitionSpec {
        /// What newer agents protect against. A Cluster with an older agent says what it lacks.
        pub agent_revisions: Vec<AgentRevision>,
        pub annotations: BTreeMap<String, String>,
        pub available: Option<Availability>,
        pub configs: Vec<FileTemplate>,
        pub description: String,
        pub disable_default_headless_service: bool,
        pub exporter: Option<Exporter>,
        pub host_network: Option<HostNetwork>,
        pub labels: BTreeMap<String, String>,
        pub lifecycle_actions: Option<LifecycleActions>,
        pub log_configs: Vec<LogConfig>,
        pub min_ready_seconds: Option<i32>,
        pub pod_management_policy: Option<PodManagementPolicy>,
        pub pod_update_policy: Option<PodUpdatePolicy>,
        pub pod_upgrade_policy: Option<PodUpdatePolicy>,
        /// What the pods may do in their namespace.
        pub policy_rules: Vec<PolicyRule>,
        pub provider: String,
        pub replicas_limit: Option<ReplicasLimit>,
        pub roles: Vec<Role>,
        pub runtime: PodSpec,
        pub scripts: Vec<FileTemplate>,
        pub service_kind: String,
        pub service_ref_declarations: Vec<ServiceRefDeclaration>,
        pub service_version: String,
        pub services: Vec<ComponentService>,
        pub system_accounts: Vec<SystemAccount>,
        pub tls: Option<TlsLayout>,
        pub update_strategy: Option<UpdateStrategy>,
        pub vars: Vec<Var>,
        pub volumes: Vec<DataVolume>,
    }

    pub struct ComponentDefinitionStatus {
        #[serde(flatten)]
        pub common: DefinitionStatus,
        /// A digest of each field that may not change while a Component uses the definition.
        pub accepted: BTreeMap<String, String>,
    }

    pub struct AgentRevision {
        /// The first revision of the agent that has these protections.
        pub revision: Required<i32>,
        /// What they are, as a list that can follow the word "lacks".
        pub protections: String,
    }

    /// When a Component's Available condition is true.
    pub struct Availability {
        pub with_phases: String,
        pub with_probe: Option<ProbeAvailability>,
        pub with_role: String,
    }

    pub struct ProbeAvailability {
        pub condition: Option<ProbeCondition>,
        pub description: String,
        pub time_window_seconds: Option<i32>,
    }

    pub struct ProbeCondition {
        #[serde(flatten)]
        pub own: Quantified,
        pub and: Vec<Quantified>,
        pub not: Option<Quantified>,
        pub or: Vec<Quantified>,
    }

    /// How many of the replicas must pass a test.
    pub struct Quantified {
        pub all: Option<ReplicaTest>,
        pub any: Option<ReplicaTest>,
        pub majority: Option<ReplicaTest>,
        pub none: Option<ReplicaTest>,
    }

    pub struct ReplicaTest {
        #[serde(flatten)]
        pub own: ResultTest,
        pub and: Vec<ResultTest>,
        pub not: Option<ResultTest>,
        pub or: Vec<ResultTest>,
        /// Count replicas that have not reported.
        pub strict: bool,
    }

    pub struct ResultTest {
        pub stderr: Option<TextTest>,
        pub stdout: Option<TextTest>,
        pub succeed: Option<bool>,
    }

    pub struct TextTest {
        pub contains: Option<String>,
        pub equal_to: Option<String>,
    }

    /// A ConfigMap of Go templates, rendered for each Component and mounted.
    pub struct FileTemplate {
        pub name: Required<String>,
        pub default_mode: Option<i32>,
        pub external_managed: Option<bool>,
        pub namespace: String,
        pub reconfigure: Option<Action>,
        pub restart_on_file_change: Option<bool>,
        pub template: String,
        pub variables: Vec<TemplateVariable>,
        pub volume_name: String,
    }

    pub struct TemplateVariable {
        pub name: Required<String>,
        pub default_value: Option<String>,
        pub description: String,
    }

    pub struct Exporter {
        pub container_name: String,
        pub scrape_path: String,
        pub scrape_port: String,
        pub scrape_scheme: Option<ScrapeScheme>,
    }

    /// The ports that get numbers of their own on the host's network.
    pub struct HostNetwork {
        pub container_ports: Vec<HostNetworkPorts>,
    }

    pub struct HostNetworkPorts {
        pub container: Required<String>,
        pub ports: Required<Vec<String>>,
    }

    pub struct LogConfig {
        pub name: Required<String>,
        pub file_path_pattern: Required<String>,
    }

    pub struct ReplicasLimit {
        pub min_replicas: i32,
        pub max_replicas: i32,
    }

    pub struct Role {
        pub name: Required<String>,
        /// At most one pod carries this role's label.
        pub is_exclusive: bool,
        pub participates_in_quorum: bool,
        /// Higher is updated later.
        pub update_priority: Option<i32>,
    }

    pub struct ServiceRefDeclaration {
        pub name: Required<String>,
        pub optional: bool,
        pub service_ref_declaration_specs: Required<Vec<AcceptedService>>,
    }

    pub struct AcceptedService {
        pub service_kind: Required<String>,
        /// A regular expression.
        pub service_version: Required<String>,
    }

    pub struct SystemAccount {
        pub name: Required<String>,
        /// The engine creates this account by itself when it first starts.
        pub init_account: bool,
        pub password_config: Option<PasswordConfig>,
        /// The older name of passwordConfig.
        pub password_generation_policy: Option<PasswordConfig>,
        pub statement: Option<AccountStatements>,
    }

    /// Handed to accountProvision as they are.
    pub struct AccountStatements {
        pub create: String,
        pub delete: String,
        pub update: String,
    }

    pub struct TlsLayout {
        pub ca_file: String,
        pub cert_file: String,
        pub default_mode: Option<i32>,
        pub key_file: String,
        pub mount_path: Required<String>,
        pub volume_name: Required<String>,
    }

    pub struct DataVolume {
        pub name: Required<String>,
        pub high_watermark: Option<i32>,
        pub need_snapshot: bool,
    }
}

impl FileTemplate {
    /// Where its ConfigMap is.
    pub fn template_namespace(&self) -> &str {
        if self.namespace.is_empty() { "default" } else { &self.namespace }
    }
}
