//! The definitions, under the names that KubeBlocks' add-on uses. The folder `rendered` has them as YAML.

use ashlar_api::{
    AcceptedService, ComponentDefinitionSpec, PodManagementPolicy, PodUpdatePolicy, ServiceRefDeclaration,
    ServiceRefVar, Var, keys::annotation,
};
use ashlar_engine_kit::{
    PodDefinitions, Revision, SharedDefinitions,
    definitions::{
        OPTIONAL, Releases, cluster_definition, component_definition, component_version, container_port,
        driver_container, init_account, mount, named, password_var, restricted_pod, restricted_user, service,
        service_port, spread_over_nodes, topology, var,
    },
    every_revision,
};
use k8s_openapi::api::core::v1::{Container, PodSecurityContext, PodSpec};

use crate::PROXY;

const VERSION: &str = "1.4.0";
const USER: i64 = 1000;
const PORT_NAME: &str = "redis-proxy";
const PORT: i32 = 6380;
/// Clients log in to the proxy with this account. The proxy uses it for Redis too, unless the serviceRef has a login.
const ACCOUNT: &str = "redis-default";
/// The name of the serviceRef.
const BACKEND: &str = "redis";

pub fn for_pods(revision: Revision) -> PodDefinitions {
    let spec = ComponentDefinitionSpec {
        provider: "Ashlar".into(),
        description: "A proxy that makes any Redis look like a single server.".into(),
        service_kind: PROXY.into(),
        service_version: VERSION.into(),
        pod_management_policy: Some(PodManagementPolicy::Parallel),
        pod_upgrade_policy: Some(PodUpdatePolicy::ReCreate),
        services: vec![service("proxy", vec![service_port(PORT_NAME, PORT)])],
        system_accounts: vec![init_account(ACCOUNT)],
        service_ref_declarations: vec![backend()],
        vars: vars(),
        runtime: runtime(),
        ..Default::default()
    };
    let definition = component_definition(&revision.name(PROXY), &[(annotation::METRICS_PORT, "9121")], spec);
    PodDefinitions { components: vec![definition], templates: Vec::new() }
}

pub fn shared(revisions: &[Revision]) -> SharedDefinitions {
    let releases =
        Releases { definitions: every_revision(revisions, PROXY), images: vec![(VERSION, image())], rules: Vec::new() };
    SharedDefinitions {
        clusters: vec![cluster_definition(PROXY, vec![topology("cluster", &[("camellia-proxy", PROXY)])])],
        versions: vec![component_version(PROXY, [releases])],
        ..Default::default()
    }
}

fn image() -> String {
    format!("ashlar.local/{PROXY}:{VERSION}")
}

fn backend() -> ServiceRefDeclaration {
    let kinds = ["redis", "redis-cluster", "redis-sentinel", "valkey"];
    let accepted = kinds.map(|kind| AcceptedService { service_kind: kind.into(), service_version: ".*".into() });
    ServiceRefDeclaration { name: BACKEND.into(), service_ref_declaration_specs: accepted.into(), optional: false }
}

fn vars() -> Vec<Var> {
    let backend = || ServiceRefVar { referent: named(BACKEND), ..Default::default() };
    vec![
        password_var("REDIS_DEFAULT_PASSWORD", ACCOUNT),
        var("BACKEND_ENDPOINT", ServiceRefVar { endpoint: OPTIONAL, ..backend() }),
        var("BACKEND_HOST", ServiceRefVar { host: OPTIONAL, ..backend() }),
        var("BACKEND_PORT", ServiceRefVar { port: OPTIONAL, ..backend() }),
        var("BACKEND_USER", ServiceRefVar { username: OPTIONAL, ..backend() }),
        var("BACKEND_PASSWORD", ServiceRefVar { password: OPTIONAL, ..backend() }),
    ]
}

fn runtime() -> PodSpec {
    let container = Container {
        ports: Some(vec![container_port(PORT_NAME, PORT)]),
        volume_mounts: Some(vec![mount("scratch", "/tmp")]),
        ..driver_container(PROXY, &image())
    };
    PodSpec {
        // The proxy has no data volume for this policy to apply to.
        security_context: Some(PodSecurityContext { fs_group_change_policy: None, ..restricted_user(USER) }),
        affinity: Some(spread_over_nodes()),
        ..restricted_pod(USER, container)
    }
}
