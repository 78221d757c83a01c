//! ComponentDefinition: how one engine runs.

use std::collections::BTreeMap;

use k8s_openapi::api::{
    core::v1::{PodSpec, ServicePort},
    rbac::v1::PolicyRule,
};

use crate::{
    Action, ClientSupport, ComponentService, DefinitionStatus, LifecycleActions, PasswordConfig, PodUpdatePolicy,
    Required, UpdateStrategy, Var,
};

api_enums! {
    pub enum PodManagementPolicy {
        /// Create a new pod only after the ones before it are ready.
        OrderedReady,
        /// Create new pods at once, up to `parallelPodManagementConcurrency`.
        Parallel,
    }

    #[serde(rename_all = "lowercase")]
    pub enum ScrapeScheme {
        /// Without TLS.
        Http,
        /// With TLS.
        Https,
    }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "apps.kubeblocks.io", version = "v1", kind = "ComponentDefinition")]
    #[kube(status = "ComponentDefinitionStatus", shortname = "cmpd", category = "kubeblocks")]
    #[kube(doc = "How one engine runs: its pods, files, accounts, Services and lifecycle actions.")]
    #[kube(printcolumn = r#"{"name": "SERVICE", "type": "string", "jsonPath": ".spec.serviceKind"}"#)]
    #[kube(printcolumn = r#"{"name": "SERVICE-VERSION", "type": "string", "jsonPath": ".spec.serviceVersion"}"#)]
    pub struct ComponentDefinitionSpec {
        /// What newer revisions of the agent protect against. A Cluster whose pods run an older agent says in a notice
        /// what they lack.
        pub agent_revisions: Vec<AgentRevision>,
        /// Annotations for the pods, Services and other objects of each Component.
        pub annotations: BTreeMap<String, String>,
        /// When a Component's `Available` condition is true. By default `availableProbe` must succeed in every replica
        /// or, without that probe, the phase must be `Running`.
        pub available: Option<Availability>,
        /// What the engine offers to Databases and DatabaseUsers, and how their Secrets describe it.
        pub clients: Option<ClientSupport>,
        /// Templates of configuration files. A Cluster can override them.
        pub configs: Vec<FileTemplate>,
        /// Free text for readers.
        pub description: String,
        /// Do not create the headless Service that gives each pod a DNS name. The pods then keep the `subdomain` of
        /// `runtime`, in which `$(VAR)` is expanded.
        pub disable_default_headless_service: bool,
        /// The container that exports metrics, which a Cluster can remove with `disableExporter`.
        pub exporter: Option<Exporter>,
        /// Lets Clusters run this engine on the host's network.
        pub host_network: Option<HostNetwork>,
        /// The name of the pod's user, for an engine that must find it in `/etc/passwd`. That file is replaced in a
        /// Cluster's own image and in an image for extensions, which may have other user IDs.
        pub image_user: String,
        /// Labels for the pods, Services and other objects of each Component.
        pub labels: BTreeMap<String, String>,
        /// The actions and probes through which the operator manages the engine.
        pub lifecycle_actions: Option<LifecycleActions>,
        /// The engine's log files. Stored, but Ashlar does not act on it.
        pub log_configs: Vec<LogConfig>,
        /// How long a pod must have been ready before it counts as available. Defaults to 0.
        pub min_ready_seconds: Option<i32>,
        /// The plugins that listen on ports. Only with this list does a Cluster's `plugins` have an effect: the agent
        /// gets its names in the variable `ASHLAR_PLUGINS`.
        pub plugins: Vec<PluginPorts>,
        /// Whether new pods are created one by one. Defaults to `OrderedReady`.
        pub pod_management_policy: Option<PodManagementPolicy>,
        /// How a change reaches the pods. A Cluster can override any value but `ReCreate`.
        pub pod_update_policy: Option<PodUpdatePolicy>,
        /// How a change of images reaches the pods. Defaults to `podUpdatePolicy`. A Cluster can override any value but
        /// `ReCreate`.
        pub pod_upgrade_policy: Option<PodUpdatePolicy>,
        /// What the pods may do in their namespace. The rules become the ClusterRole `kb-DEFINITION`.
        pub policy_rules: Vec<PolicyRule>,
        /// Makes this a pooler for the Cluster's component whose definition matches this prefix or regular expression.
        /// The operator tells its driver where the primary is, and has it hold its clients during a switchover.
        pub pooler_of: String,
        /// Who maintains the definition. Free text for readers.
        pub provider: String,
        /// How many replicas a Component may have. Defaults to between 1 and 1024.
        pub replicas_limit: Option<ReplicasLimit>,
        /// The roles that `roleProbe` can report, such as primary and secondary.
        pub roles: Vec<Role>,
        /// The spec from which pods are made. The first container is the engine's. Images may come from a
        /// ComponentVersion instead.
        pub runtime: PodSpec,
        /// Templates of scripts, rendered and mounted like `configs`.
        pub scripts: Vec<FileTemplate>,
        /// The engine's name, such as `postgresql`. Data cannot move or be restored to a definition of another kind.
        pub service_kind: String,
        /// The other services that the engine needs, which a Cluster supplies in `serviceRefs`.
        pub service_ref_declarations: Vec<ServiceRefDeclaration>,
        /// The engine version that the images in `runtime` have.
        pub service_version: String,
        /// The Services that each Component gets.
        pub services: Vec<ComponentService>,
        /// The accounts whose passwords the operator keeps, each in the Secret `COMPONENT-account-NAME`.
        pub system_accounts: Vec<SystemAccount>,
        /// Where the pods get their certificate. Without this field the engine does not support TLS.
        pub tls: Option<TlsLayout>,
        /// Whether pods that have roles are updated one at a time. Defaults to `Serial`.
        pub update_strategy: Option<UpdateStrategy>,
        /// Values that become environment variables of all containers. Templates can read those that are not secret.
        pub vars: Vec<Var>,
        /// The volumes that hold data, for which a Cluster should have volume claim templates.
        pub volumes: Vec<DataVolume>,
    }

    pub struct ComponentDefinitionStatus {
        #[serde(flatten)]
        pub common: DefinitionStatus,
        /// A digest of each field that may not change while a Component uses the definition.
        pub accepted: BTreeMap<String, String>,
    }

    /// The ports that a plugin adds to the Service named `default`.
    pub struct PluginPorts {
        /// The plugin, and any others that enable it.
        pub names: Vec<String>,
        /// The port without TLS.
        pub port: Option<ServicePort>,
        /// The port with TLS, which the Service gets if the component has `tls`.
        pub tls_port: Option<ServicePort>,
    }

    pub struct AgentRevision {
        /// The first revision of the agent that has these protections.
        pub revision: Required<i32>,
        /// The protections, as a phrase that can follow the word "lacks".
        pub protections: String,
    }

    /// When a Component's `Available` condition is true.
    pub struct Availability {
        /// The phases in which the Component is available, separated by commas.
        pub with_phases: String,
        /// Decide from the results of `availableProbe`. The other two fields are then ignored.
        pub with_probe: Option<ProbeAvailability>,
        /// A ready pod must have this role.
        pub with_role: String,
    }

    pub struct ProbeAvailability {
        /// What the replicas' latest results must satisfy. By default all must succeed.
        pub condition: Option<ProbeCondition>,
        /// Free text for readers.
        pub description: String,
        /// Stored, but Ashlar does not act on it. The latest result counts while its agent is connected.
        pub time_window_seconds: Option<i32>,
    }

    /// A test of all replicas' probe results. Every field that is set must hold.
    pub struct ProbeCondition {
        #[serde(flatten)]
        pub own: Quantified,
        /// Each of these must hold.
        pub and: Vec<Quantified>,
        /// This must not hold.
        pub not: Option<Quantified>,
        /// At least one of these must hold.
        pub or: Vec<Quantified>,
    }

    /// How many of the replicas must pass a test. Every field that is set must hold.
    pub struct Quantified {
        /// Every replica must pass this test.
        pub all: Option<ReplicaTest>,
        /// At least one replica must pass this test.
        pub any: Option<ReplicaTest>,
        /// More than half of the replicas must pass this test.
        pub majority: Option<ReplicaTest>,
        /// No replica may pass this test.
        pub none: Option<ReplicaTest>,
    }

    /// A test of one replica's probe result. Every field that is set must hold.
    pub struct ReplicaTest {
        #[serde(flatten)]
        pub own: ResultTest,
        /// Each of these must hold.
        pub and: Vec<ResultTest>,
        /// This must not hold.
        pub not: Option<ResultTest>,
        /// At least one of these must hold.
        pub or: Vec<ResultTest>,
        /// Count replicas without a result as not passing, instead of leaving them out.
        pub strict: bool,
    }

    pub struct ResultTest {
        /// A test of the probe's standard error.
        pub stderr: Option<TextTest>,
        /// A test of the probe's standard output.
        pub stdout: Option<TextTest>,
        /// Whether the probe must have succeeded or failed.
        pub succeed: Option<bool>,
    }

    pub struct TextTest {
        /// The output must contain this text.
        pub contains: Option<String>,
        /// The trimmed output must equal this text.
        pub equal_to: Option<String>,
    }

    /// A ConfigMap of Go templates that is rendered for each Component and mounted in its pods.
    pub struct FileTemplate {
        /// The template's name. The rendered files go into the ConfigMap `COMPONENT-NAME`.
        pub name: Required<String>,
        /// The files' permission bits. Defaults to 0444.
        pub default_mode: Option<i32>,
        /// The config's files must come from a ParametersDefinition or from the Cluster's `configs[].configMap`. Its
        /// templates also see `.cluster`, `.component` and `.podSpec`.
        pub external_managed: Option<bool>,
        /// The namespace of the ConfigMap `template`. Defaults to `default`.
        pub namespace: String,
        /// Tells a running engine that this config has changed. Defaults to `lifecycleActions.reconfigure`.
        pub reconfigure: Option<Action>,
        /// Recreate the pods when this config's files change.
        pub restart_on_file_change: Option<bool>,
        /// The name of the ConfigMap that holds the templates, one for each file.
        pub template: String,
        /// Variables for the templates, which a Cluster can set in `configs[].variables`.
        pub variables: Vec<TemplateVariable>,
        /// The pod volume in which the files appear. Without one they are not mounted.
        pub volume_name: String,
    }

    pub struct TemplateVariable {
        /// The variable's name.
        pub name: Required<String>,
        /// The value if the Cluster gives none.
        pub default_value: Option<String>,
        /// Free text for readers.
        pub description: String,
    }

    pub struct Exporter {
        /// The exporter's container in `runtime`.
        pub container_name: String,
        /// Stored, but Ashlar does not act on it.
        pub scrape_path: String,
        /// Stored, but Ashlar does not act on it.
        pub scrape_port: String,
        /// Stored, but Ashlar does not act on it.
        pub scrape_scheme: Option<ScrapeScheme>,
    }

    pub struct HostNetwork {
        /// The ports that get a number of their own on the host's network, from 55000 to 59999.
        pub container_ports: Vec<HostNetworkPorts>,
    }

    pub struct HostNetworkPorts {
        /// The container's name.
        pub container: Required<String>,
        /// The names of the container's ports.
        pub ports: Required<Vec<String>>,
    }

    pub struct LogConfig {
        /// The log's name.
        pub name: Required<String>,
        /// Where the log's files are.
        pub file_path_pattern: Required<String>,
    }

    pub struct ReplicasLimit {
        /// The fewest replicas allowed.
        pub min_replicas: i32,
        /// The most replicas allowed.
        pub max_replicas: i32,
    }

    /// A role that a replica can have.
    pub struct Role {
        /// The name that `roleProbe` prints, and the value of the label `kubeblocks.io/role`.
        pub name: Required<String>,
        /// At most one pod carries this role's label.
        pub is_exclusive: bool,
        /// Whether the role votes. Only `ashlar create` reads this, to default to three replicas.
        pub participates_in_quorum: bool,
        /// Pods whose role has a higher number are updated later. Defaults to 0. The single highest role counts as the
        /// primary.
        pub update_priority: Option<i32>,
    }

    pub struct ServiceRefDeclaration {
        /// The name that the Cluster's `serviceRefs` and the definition's vars use.
        pub name: Required<String>,
        /// A Cluster may leave this reference out.
        pub optional: bool,
        /// The services that are accepted. A ServiceDescriptor must match one of them.
        pub service_ref_declaration_specs: Required<Vec<AcceptedService>>,
    }

    pub struct AcceptedService {
        /// The `serviceKind` that the ServiceDescriptor must have, in any case.
        pub service_kind: Required<String>,
        /// A regular expression that its `serviceVersion` must match.
        pub service_version: Required<String>,
    }

    pub struct SystemAccount {
        /// The account's user name.
        pub name: Required<String>,
        /// The engine creates this account itself when it first starts, so it needs no `create` statement and cannot be
        /// disabled.
        pub init_account: bool,
        /// How the password is generated, unless the Cluster says otherwise.
        pub password_config: Option<PasswordConfig>,
        /// The older name of `passwordConfig`, which takes precedence.
        pub password_generation_policy: Option<PasswordConfig>,
        /// The statements that manage the account.
        pub statement: Option<AccountStatements>,
    }

    /// Statements that `accountProvision` gets unchanged, in `KB_ACCOUNT_STATEMENT`.
    pub struct AccountStatements {
        /// Creates the account.
        pub create: String,
        /// Deletes the account when the Cluster disables it.
        pub delete: String,
        /// Gives the account a new password.
        pub update: String,
    }

    pub struct TlsLayout {
        /// The file name of the CA certificate. Defaults to `ca.crt`.
        pub ca_file: String,
        /// The file name of the certificate. Defaults to `tls.crt`.
        pub cert_file: String,
        /// The files' permission bits. Defaults to 0600.
        pub default_mode: Option<i32>,
        /// The file name of the private key. Defaults to `tls.key`.
        pub key_file: String,
        /// The directory in which every container finds the files. Init containers do not get them.
        pub mount_path: Required<String>,
        /// The name of the pod volume that is added for the files.
        pub volume_name: Required<String>,
    }

    pub struct DataVolume {
        /// The volume's name in the containers' mounts.
        pub name: Required<String>,
        /// Stored, but Ashlar does not act on it.
        pub high_watermark: Option<i32>,
        /// Stored, but Ashlar does not act on it.
        pub need_snapshot: bool,
    }
}

impl FileTemplate {
    /// The namespace of the ConfigMap that holds the templates.
    pub fn template_namespace(&self) -> &str {
        if self.namespace.is_empty() { "default" } else { &self.namespace }
    }
}

impl ComponentDefinitionSpec {
    /// The ports of the plugins that are enabled.
    pub fn ports_of<'a>(&'a self, enabled: &'a [String]) -> impl Iterator<Item = &'a PluginPorts> {
        self.plugins.iter().filter(|plugin| plugin.names.iter().any(|name| enabled.contains(name)))
    }
}
