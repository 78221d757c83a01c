//! What the definitions of servers, Sentinels and shards have in common.

use ashlar_api::{
    ClientFeature, ClientSupport, ClusterVar, ComponentDefinition, ComponentDefinitionSpec, ComponentService,
    ContainerPortVar, HostNetwork, HostNetworkPorts, HostNetworkVar, LifecycleActions, NamedNeed, PodManagementPolicy,
    PodUpdatePolicy, Referent, ServiceVar, UpdateStrategy, Var, keys::annotation,
};
use ashlar_engine_kit::{
    OperationName, Revision,
    definitions::{
        DATA_VOLUME, OPTIONAL, REQUIRED, component_definition, container_port, data_volume, driver_action,
        driver_container, env_from_resource, init_account, memory_parameter, mount, named, password_var,
        restricted_user, role_probe, service, service_port, spread_over_nodes, tls_files, upgrade_paths, username_var,
        var,
    },
};
use k8s_openapi::api::core::v1::{Container, PodSpec, ServicePort, ServiceSpec, VolumeMount};

use super::base_name;
use crate::versions::{Product, Series};

pub const PORT: i32 = 6379;
pub const ACCOUNT: &str = "default";
pub const CONFIG_VOLUME: &str = "config";
/// The user of the official images.
const USER: i64 = 999;

/// A pod with one container, whose name is also the driver's. Besides the data volume, it has `own_mount`.
pub fn spec(
    product: &Product,
    series: &Series,
    container: &str,
    ports: &[(&str, i32)],
    own_mount: VolumeMount,
) -> ComponentDefinitionSpec {
    let host_ports = HostNetworkPorts {
        container: container.into(),
        ports: ports.iter().map(|&(name, _)| name.to_owned()).collect(),
    };
    let container = Container {
        env: Some(vec![env_from_resource("REDIS_MEMORY_LIMIT", "limits.memory", None)]),
        ports: Some(ports.iter().map(|&(name, number)| container_port(name, number)).collect()),
        volume_mounts: Some(vec![mount(DATA_VOLUME, "/data"), own_mount]),
        ..driver_container(container, &product.image(series.newest()))
    };
    ComponentDefinitionSpec {
        provider: "ashlar".into(),
        service_version: series.newest().into(),
        pod_management_policy: Some(PodManagementPolicy::Parallel),
        update_strategy: Some(UpdateStrategy::Serial),
        pod_update_policy: Some(PodUpdatePolicy::PreferInPlace),
        pod_upgrade_policy: Some(PodUpdatePolicy::ReCreate),
        tls: Some(tls_files("ca.crt", "tls.crt", "tls.key")),
        volumes: vec![data_volume()],
        system_accounts: vec![init_account(ACCOUNT)],
        host_network: Some(HostNetwork { container_ports: vec![host_ports] }),
        runtime: PodSpec {
            termination_grace_period_seconds: Some(60),
            security_context: Some(restricted_user(USER)),
            affinity: Some(spread_over_nodes()),
            containers: vec![container],
            ..Default::default()
        },
        ..Default::default()
    }
}

/// Whether the pods hold data, or are Sentinels.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Data,
    Sentinel,
}

/// Names the definition after its container, and tells the operator what the engine can do.
pub fn definition(
    product: &Product,
    series: &Series,
    revision: Revision,
    purpose: Purpose,
    spec: ComponentDefinitionSpec,
) -> ComponentDefinition {
    // A minor version may write files and commands that the one before cannot read. A Sentinel has no data.
    let minors = if purpose == Purpose::Data { product.minor_versions() } else { Vec::new() };
    let paths = minors.iter().enumerate().map(|(index, minor)| (*minor, &minors[index + 1..]));
    // Sentinel has no command that loads a certificate.
    let reloads_certificates = purpose == Purpose::Data;
    let traits = [
        (annotation::IGNORED_ENV, "REDIS_ARGS, REDIS_PASSWORD, VALKEY_EXTRA_FLAGS, VALKEY_PASSWORD"),
        (annotation::MEMORY_PARAMETERS, &memory_parameter("maxmemory", 1)),
        (annotation::METRICS_PORT, "9121"),
        (annotation::RELOADS_CREDENTIALS, "true"),
        (annotation::RELOADS_CERTIFICATES, &reloads_certificates.to_string()),
        (annotation::TLS_NEEDS_STOP, "true"),
        (annotation::UPGRADE_PATHS, &upgrade_paths(paths)),
    ];
    let container = spec.runtime.containers.first().map_or("", |container| &container.name);
    let name = (product.definition_name)(revision, &base_name(container, series));
    component_definition(&name, &traits, spec)
}

/// `service` leads to the primary, and is empty for a shard.
pub fn clients(service: &str) -> ClientSupport {
    ClientSupport {
        binding_type: "redis".into(),
        features: vec![ClientFeature::Acl],
        scheme: "redis".into(),
        tls_scheme: "rediss".into(),
        reserved_names: r"^ashlar[-_]|\s".into(),
        service: service.into(),
        ..Default::default()
    }
}

/// The actions of pods that are a primary or a replica.
pub fn role_actions() -> LifecycleActions {
    LifecycleActions {
        role_probe: Some(role_probe()),
        switchover: Some(driver_action(OperationName::Switchover)),
        ..Default::default()
    }
}

/// A NodePort and a LoadBalancer Service for each pod, for clients outside Kubernetes. A Cluster has to ask for them.
pub struct Advertised<'a>(pub &'a str);

impl Advertised<'_> {
    /// The name of the NodePort Service, and of the client port in both Services.
    pub fn node_port(&self) -> String {
        format!("{}-advertised", self.0)
    }

    pub fn load_balancer(&self) -> String {
        format!("{}-lb-advertised", self.0)
    }

    pub fn services(&self, ports: &[ServicePort]) -> Vec<ComponentService> {
        let per_pod = |name: &str, service_type: &str| ComponentService {
            pod_service: Some(true),
            disable_auto_provision: true,
            spec: Some(ServiceSpec {
                type_: Some(service_type.into()),
                publish_not_ready_addresses: Some(true),
                ports: Some(ports.to_vec()),
                ..Default::default()
            }),
            ..service(name, Vec::new())
        };
        vec![per_pod(&self.node_port(), "NodePort"), per_pod(&self.load_balancer(), "LoadBalancer")]
    }
}

/// A Service's port that leads to a container port of another name.
pub fn renamed_port(name: &str, target: &str, number: i32) -> ServicePort {
    ServicePort { name: Some(name.into()), ..service_port(target, number) }
}

/// The vars that every definition ends with: its account, and the addresses that it may advertise.
pub fn vars(container: &str, advertised: &Advertised) -> Vec<Var> {
    let mut vars = vec![
        var("CLUSTER_UID", ClusterVar { cluster_uid: REQUIRED, ..Default::default() }),
        username_var("REDIS_DEFAULT_USER", ACCOUNT),
        password_var("REDIS_DEFAULT_PASSWORD", ACCOUNT),
        var("REDIS_HOST_NETWORK_PORT", host_port(optional_own(""), container, container)),
    ];
    for (prefix, name) in [("ADVERTISED", advertised.node_port()), ("LB_ADVERTISED", advertised.load_balancer())] {
        let service = || ServiceVar { referent: optional_own(&name), ..Default::default() };
        vars.extend([
            var(&format!("{prefix}_TYPE"), ServiceVar { service_type: OPTIONAL, ..service() }),
            var(&format!("{prefix}_HOSTS"), ServiceVar { load_balancer: OPTIONAL, ..service() }),
            var(&format!("{prefix}_PORTS"), advertised_port(&name, &advertised.node_port())),
        ]);
    }
    vars
}

/// An object of the Component itself that may not exist.
pub fn optional_own(name: &str) -> Referent {
    Referent { optional: true, ..named(name) }
}

/// The port that a container has on the host's network, if the Cluster uses that.
pub fn host_port(referent: Referent, container: &str, port: &str) -> HostNetworkVar {
    let port = NamedNeed { name: port.into(), option: OPTIONAL };
    HostNetworkVar { referent, container: Some(ContainerPortVar { name: container.into(), port: Some(port) }) }
}

pub fn advertised_port(service: &str, port: &str) -> ServiceVar {
    let port = NamedNeed { name: port.into(), option: OPTIONAL };
    ServiceVar { referent: optional_own(service), port: Some(port), ..Default::default() }
}
