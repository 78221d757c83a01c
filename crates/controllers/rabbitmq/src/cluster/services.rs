//! The Service for clients, and the headless one that gives the nodes their names.

use ashlar_api::{ClusterService, topology::server};
use k8s_openapi::{
    DeepMerge,
    api::core::v1::{ServicePort, ServiceSpec},
    apimachinery::pkg::util::intstr::IntOrString,
};

use super::{Broker, Ignored};

pub fn build(broker: &Broker, ignored: &mut Ignored) -> Vec<ClusterService> {
    let given = broker.spec.service.clone().unwrap_or_default();
    let service = |name: &str, suffix: &str, spec: ServiceSpec| ClusterService {
        name: name.into(),
        service_name: suffix.into(),
        annotations: broker.annotations(),
        labels: broker.labels(),
        component_selector: server::COMPONENT.into(),
        spec: Some(ServiceSpec { ip_family_policy: given.ip_family_policy.clone().or(spec.ip_family_policy), ..spec }),
        ..Default::default()
    };
    let headless = ServiceSpec {
        cluster_ip: Some("None".into()),
        ports: Some(vec![port("epmd", 4369), port("cluster-rpc", 25672)]),
        publish_not_ready_addresses: Some(true),
        ..Default::default()
    };
    let spec = ServiceSpec {
        type_: given.r#type.map(|kind| kind.to_string()),
        ports: Some(client_ports(broker)),
        ..Default::default()
    };
    let mut clients = service("clients", "", spec);
    clients.annotations.extend(given.annotations.clone());
    clients.labels = given.labels.clone().into_iter().chain(clients.labels).collect();
    apply_override(broker, &mut clients, ignored);
    vec![clients, service(server::NODES_SERVICE, server::NODES_SERVICE, headless)]
}

fn port(name: &str, number: i32) -> ServicePort {
    ServicePort {
        name: Some(name.into()),
        port: number,
        target_port: Some(IntOrString::Int(number)),
        ..Default::default()
    }
}

fn client_ports(broker: &Broker) -> Vec<ServicePort> {
    let ports = |listener: server::Listener| {
        // A monitor that knows both ports would count every figure twice.
        let is_metrics = listener.plain.name == server::PROMETHEUS.plain.name;
        let has_plain = !broker.has_tls() || !(broker.tls.is_required || is_metrics);
        has_plain.then_some(listener.plain).into_iter().chain(broker.has_tls().then_some(listener.tls))
    };
    let named =
        |own: server::Port| ServicePort { app_protocol: Some(own.protocol.into()), ..port(own.name, own.number) };
    broker.listeners().flat_map(ports).map(named).collect()
}

fn apply_override(broker: &Broker, service: &mut ClusterService, ignored: &mut Ignored) {
    let patch = broker.spec.r#override.as_ref().and_then(|all| all.service.clone()).unwrap_or_default();
    let metadata = patch.metadata.unwrap_or_default();
    service.annotations.extend(metadata.annotations);
    service.labels.extend(metadata.labels);
    let spec = service.spec.get_or_insert_default();
    let mut given = patch.spec.unwrap_or_default();
    if given.selector.take().is_some() {
        ignored.push("override.service.spec.selector: the Service selects all of the broker's pods".into());
    }
    // A port that takes the name of ours moves it to another number.
    let is_renumbered =
        |own: &ServicePort| given.ports.iter().flatten().any(|other| other.name == own.name && other.port != own.port);
    spec.ports.iter_mut().for_each(|ports| ports.retain(|own| !is_renumbered(own)));
    spec.merge_from(given);
    // A Cluster's Service would get `Local`, and a takeover must not change how traffic flows.
    if spec.type_.as_deref() == Some(ashlar_shared::service::LOAD_BALANCER) {
        spec.external_traffic_policy.get_or_insert("Cluster".into());
    }
}
