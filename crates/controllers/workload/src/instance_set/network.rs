//! The headless Service that gives pods their names.

use ashlar_api::names;
use ashlar_kinds::AnyObject;
use ashlar_protocol::pod::{AGENT_PORT_NAME, HEALTH_PORT_NAME};
use ashlar_runtime::Context;
use ashlar_shared::{pods, service};
use k8s_openapi::api::core::v1::{ServicePort, ServiceSpec};

use super::{Set, own_labels};

/// An annotation of the set with this suffix is copied to the Service, without the suffix.
const ANNOTATION_SUFFIX: &str = ".headless.its";

pub fn headless_service(ctx: &mut Context, set: &Set) {
    let object = set.object;
    if object.spec.disable_default_headless_service {
        return;
    }
    let containers = object.spec.template.spec.iter().flat_map(|spec| &spec.containers);
    let containers = containers.chain(set.pods.iter().find_map(|pod| pods::kbagent_container(pod)));
    let mut ports: Vec<ServicePort> = Vec::new();
    for port in containers.flat_map(|container| container.ports.iter().flatten()) {
        let number = port.container_port;
        let protocol = Some(port.protocol.clone().unwrap_or("TCP".into()));
        let is_ours = matches!(port.name.as_deref(), Some(AGENT_PORT_NAME | HEALTH_PORT_NAME));
        if is_ours || ports.iter().any(|known| known.port == number && known.protocol == protocol) {
            continue;
        }
        let name = port.name.clone().filter(|_| ports.iter().all(|known| known.name != port.name));
        let name = name.or(protocol.as_ref().map(|protocol| format!("{}-{number}", protocol.to_lowercase())));
        ports.push(ServicePort { name, port: number, protocol, ..Default::default() });
    }
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        publish_not_ready_addresses: Some(true),
        ports: Some(ports),
        ..Default::default()
    };
    let annotations = object.metadata.annotations.iter().flatten();
    let annotations =
        annotations.filter_map(|(name, value)| Some((name.strip_suffix(ANNOTATION_SUFFIX)?.into(), value.clone())));
    let metadata = object.child(&names::headless_service(object.name()), own_labels(object));
    let selector = object.spec.selector.match_labels.clone().unwrap_or_default();
    ctx.apply(service::build(metadata, &annotations.collect(), spec, selector));
}
