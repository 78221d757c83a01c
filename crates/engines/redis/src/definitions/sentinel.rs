//! The Sentinels that watch a primary.

use ashlar_api::{ComponentDefinition, ComponentDefinitionSpec};
use ashlar_engine_kit::{
    Revision,
    definitions::{mount, service, service_port},
};

use super::common::{self, Advertised, Purpose, renamed_port};
use crate::versions::{Product, Series};

const PORT: i32 = 26379;

/// The name of the container, of its port and of the driver.
pub fn name(product: &Product) -> String {
    format!("{}-sentinel", product.name)
}

pub fn definition(product: &Product, series: &Series, revision: Revision) -> ComponentDefinition {
    let name = &name(product);
    let advertised = Advertised("sentinel");
    let all_pods = service(name, vec![service_port(name, PORT)]);
    let spec = ComponentDefinitionSpec {
        description: "Sentinels, which promote a replica when the primary fails.".into(),
        service_kind: "redis-sentinel".into(),
        services: [vec![all_pods], advertised.services(&[renamed_port(&advertised.node_port(), name, PORT)])].concat(),
        vars: common::vars(name, &advertised),
        ..common::spec(product, series, name, &[(name, PORT)], mount("scratch", "/run/sentinel"))
    };
    common::definition(product, series, revision, Purpose::Sentinel, spec)
}
