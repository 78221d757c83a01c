//! What the Services of Clusters and Components share.

use ashlar_kinds::Labels;
use k8s_openapi::{
    api::core::v1::{Service, ServiceSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};

pub const LOAD_BALANCER: &str = "LoadBalancer";

/// `selector` is added to the one that the spec has.
pub fn build(metadata: ObjectMeta, annotations: &Labels, mut spec: ServiceSpec, selector: Labels) -> Service {
    spec.selector.get_or_insert_default().extend(selector);
    if spec.type_.get_or_insert("ClusterIP".into()) == LOAD_BALANCER {
        spec.external_traffic_policy.get_or_insert("Local".into());
    }
    for port in spec.ports.iter_mut().flatten() {
        port.protocol.get_or_insert("TCP".into());
    }
    let metadata = ObjectMeta { annotations: Some(annotations.clone()), ..metadata };
    Service { metadata, spec: Some(spec), status: None }
}
