//! The definitions, under the names that KubeBlocks' add-on uses. The folder `rendered` has them as YAML.

mod rabbitmq_cluster;

use ashlar_api::{
    Action, AgentRevision, ClusterVar, ComponentDefinition, ComponentDefinitionSpec, DataVolume, ExecAction,
    LetterCase, LifecycleActions, PasswordConfig, PluginPorts, PodManagementPolicy, PodUpdatePolicy, ServiceVar,
    SystemAccount, TargetPods, TlsVar, Var,
    keys::annotation,
    parameters::{FileFormat, ParametersDefinitionSpec},
    topology::server,
};
use ashlar_engine_kit::{
    OperationName, PodDefinitions, Revision, SharedDefinitions,
    definitions::{
        DATA_VOLUME, OPTIONAL, REQUIRED, Releases, cluster_definition, component_definition, component_version, config,
        config_template, container_port, default_service, driver_action, driver_command, driver_container, env,
        env_from_field, env_from_resource, mount, named, password_var, patch_releases, readiness_probe, restricted_pod,
        service_port, strings, tls_files, topology, username_var, var,
    },
    every_revision,
    parameters::{file_format, parameters_definition},
};
use k8s_openapi::api::core::v1::{Container, EnvVar, PodSpec, Probe, ServicePort, Volume};

use crate::{
    NAME, backup,
    driver::Layout,
    versions::{DEFINITION_VERSION, SERIES, UPGRADE_PATHS, VERSIONS, image},
};

/// The user of the official image.
const USER: i64 = 999;
const ROOT: &str = "root";
/// This account is no user. Its password is the secret by which the nodes know each other.
const COOKIE: &str = server::COOKIE_ACCOUNT;
const CONFIG: &str = "config";
const CONFIG_VOLUME: &str = "rabbitmq-config";
const CONFIG_FILE: &str = "rabbitmq.conf";
const CLIENT_PORTS: [(&str, i32); 5] =
    [("amqp", 5672), ("amqps", 5671), ("management", 15672), ("management-tls", 15671), ("web-stomp", 15674)];

pub fn for_pods(revision: Revision) -> PodDefinitions {
    let template = revision.name_unless_first("rabbitmq-config-template");
    let files = [
        (CONFIG_FILE, include_str!("../../templates/rabbitmq.conf")),
        ("enabled_plugins", include_str!("../../templates/enabled_plugins")),
    ];
    PodDefinitions {
        components: vec![definition(revision, &template), rabbitmq_cluster::definition(revision)],
        templates: vec![config_template(&template, &files), rabbitmq_cluster::template(revision)],
    }
}

pub fn shared(revisions: &[Revision]) -> SharedDefinitions {
    let images = VERSIONS.iter().map(|&version| (version, image(version))).collect();
    let definitions = [NAME, server::DEFINITION].map(|base| every_revision(revisions, base)).join("|");
    // By major number, so that a user's copy such as `rabbitmq-1-custom` has parameters too.
    let prefixes = Vec::from_iter(revisions.iter().map(|Revision(major, ..)| format!("{NAME}-{major}")));
    let file = ParametersDefinitionSpec {
        component_def: prefixes.join("|"),
        template_name: CONFIG.into(),
        file_name: CONFIG_FILE.into(),
        file_format_config: Some(file_format(FileFormat::Properties)),
        ..Default::default()
    };
    let rules = vec![patch_releases(SERIES, image("${1}"))];
    let table = include_str!("../../parameters.tsv");
    SharedDefinitions {
        clusters: vec![cluster_definition(NAME, vec![topology("clustermode", &[(NAME, "rabbitmq-")])])],
        versions: vec![component_version(NAME, [Releases { definitions, images, rules }])],
        parameters: vec![parameters_definition(&Revision::FIRST.name(NAME), table, NAME, file)],
        backups: vec![backup::METHODS, backup::SERVER_METHODS],
        ..Default::default()
    }
}

fn definition(revision: Revision, template: &str) -> ComponentDefinition {
    let traits = [
        (annotation::RELOADS_CREDENTIALS, "true"),
        (annotation::RELOADS_CERTIFICATES, "true"),
        (annotation::TLS_NEEDS_STOP, "true"),
        (annotation::UPGRADE_PATHS, UPGRADE_PATHS),
    ];
    let agent_revision = |revision, protections: &str| AgentRevision { revision, protections: protections.into() };
    let spec = ComponentDefinitionSpec {
        description: "A RabbitMQ cluster whose quorum queues follow its members.".into(),
        agent_revisions: vec![
            agent_revision(
                1,
                "plugins that are kept, the check for empty classic queues on a leaving node, the repair of damaged \
                 files, and the repair of the root user",
            ),
            agent_revision(3, "the component's list of plugins"),
        ],
        tls: Some(tls_files("ca.crt", "tls.crt", "tls.key")),
        services: vec![default_service(CLIENT_PORTS.map(|(name, port)| service_port(name, port)).into())],
        volumes: vec![DataVolume { name: DATA_VOLUME.into(), ..Default::default() }],
        configs: vec![config(CONFIG, template, CONFIG_VOLUME)],
        system_accounts: vec![account(ROOT, 16), cookie_account()],
        vars: vars(),
        runtime: runtime(),
        ..common()
    };
    component_definition(&revision.name(NAME), &traits, spec)
}

/// What the definitions of a Cluster's broker and of a RabbitmqCluster's have in common.
fn common() -> ComponentDefinitionSpec {
    // The pods do not name these ports, because a new port would restart them.
    let port = |port: server::Port| ServicePort { target_port: None, ..service_port(port.name, port.number) };
    let ports = |listener: server::Listener| PluginPorts {
        names: strings(listener.plugins),
        port: Some(port(listener.plain)),
        tls_port: Some(port(listener.tls)),
    };
    ComponentDefinitionSpec {
        provider: "Ashlar".into(),
        service_kind: NAME.into(),
        service_version: DEFINITION_VERSION.into(),
        // After a full stop each node waits for the others, so all pods must start at once.
        pod_management_policy: Some(PodManagementPolicy::Parallel),
        // A new image must not restart a node in place before the others have agreed.
        pod_upgrade_policy: Some(PodUpdatePolicy::ReCreate),
        pod_update_policy: Some(PodUpdatePolicy::PreferInPlace),
        plugins: server::PLUGINS.map(ports).into(),
        lifecycle_actions: Some(actions()),
        ..Default::default()
    }
}

fn cookie_account() -> SystemAccount {
    account(COOKIE, 32)
}

fn account(name: &str, password_length: i32) -> SystemAccount {
    let password = PasswordConfig {
        length: Some(password_length),
        num_digits: Some(8),
        num_symbols: Some(0),
        letter_case: Some(LetterCase::MixedCases),
        ..Default::default()
    };
    SystemAccount {
        name: name.into(),
        init_account: true,
        password_generation_policy: Some(password),
        ..Default::default()
    }
}

fn vars() -> Vec<Var> {
    let tls_flags =
        r#"{{ if index . "TLS_ENABLED" }}-proto_dist inet_tls -ssl_dist_optfile /tmp/rabbitmq/peers.config{{ end }}"#;
    vec![
        var("CLUSTER_NAME", ClusterVar { cluster_name: REQUIRED, ..Default::default() }),
        username_var("RABBITMQ_DEFAULT_USER", ROOT),
        password_var("RABBITMQ_DEFAULT_PASS", ROOT),
        password_var("ERLANG_COOKIE", COOKIE),
        var("HEADLESS_SERVICE", ServiceVar { referent: named("headless"), host: REQUIRED, ..Default::default() }),
        var("TLS_ENABLED", TlsVar { enabled: OPTIONAL, ..Default::default() }),
        // Every Erlang program in the pod reads this, so `rabbitmqctl` speaks TLS to the node too.
        Var { name: "ERL_AFLAGS".into(), expression: Some(tls_flags.into()), ..Default::default() },
    ]
}

fn actions() -> LifecycleActions {
    let leave = ExecAction { target_pod_selector: Some(TargetPods::Any), ..driver_command(OperationName::Leave) };
    LifecycleActions {
        post_provision: Some(driver_action(OperationName::Bootstrap)),
        switchover: Some(Action { timeout_seconds: Some(120), ..driver_action(OperationName::PermitStop) }),
        member_join: Some(driver_action(OperationName::Join)),
        member_leave: Some(Action { exec: Some(leave), timeout_seconds: Some(300), ..Default::default() }),
        ..Default::default()
    }
}

fn runtime() -> PodSpec {
    let ports =
        [("epmd", 4369)].into_iter().chain(CLIENT_PORTS).chain([("communication", 25672), ("prometheus", 15692)]);
    let pod = [env_from_field("POD_NAME", "metadata.name"), env_from_field("POD_NAMESPACE", "metadata.namespace")];
    let node = "rabbit@$(POD_NAME).$(HEADLESS_SERVICE).$(POD_NAMESPACE)";
    let container = Container {
        env: Some([&pod[..], &variables(node, Layout::Cluster)].concat()),
        ports: Some(ports.map(|(name, number)| container_port(name, number)).collect()),
        volume_mounts: Some(vec![mount(DATA_VOLUME, "/var/lib/rabbitmq"), mount(CONFIG_VOLUME, "/etc/rabbitmq")]),
        ..driver_container(NAME, &image(DEFINITION_VERSION))
    };
    pod_around(container)
}

fn variables(node: &str, layout: Layout) -> Vec<EnvVar> {
    // It would hide the flags of a RabbitmqCluster's `envConfig`, which may hold those for TLS between nodes.
    let tool_flags = (layout == Layout::Cluster)
        .then(|| env("RABBITMQ_CTL_ERL_ARGS", "+S 1:1 +Q 1024 +sbwt none +sbwtdcpu none +sbwtdio none"));
    let common = [
        env_from_resource("MEMORY_LIMIT", "limits.memory", Some("1")),
        env_from_resource("CPU_LIMIT", "limits.cpu", Some("1")),
        // The rest is set here and not by the driver, so that `kubectl exec ... rabbitmqctl` works.
        env("RABBITMQ_NODENAME", node),
        env("RABBITMQ_USE_LONGNAME", "true"),
        env("RABBITMQ_MNESIA_BASE", "/var/lib/rabbitmq/mnesia"),
        env("RABBITMQ_ENABLED_PLUGINS_FILE", layout.plugin_list()),
    ];
    common.into_iter().chain(tool_flags).chain([env("HOME", layout.home())]).collect()
}

fn pod_around(mut container: Container) -> PodSpec {
    container.readiness_probe =
        Some(Probe { timeout_seconds: Some(5), failure_threshold: Some(2), ..readiness_probe() });
    container.volume_mounts.get_or_insert_default().push(mount("scratch", "/tmp"));
    let scratch = Volume { name: "scratch".into(), empty_dir: Some(Default::default()), ..Default::default() };
    PodSpec {
        termination_grace_period_seconds: Some(60),
        volumes: Some(vec![scratch]),
        ..restricted_pod(USER, container)
    }
}
