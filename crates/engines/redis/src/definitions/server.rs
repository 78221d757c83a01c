//! A primary with its replicas.

use ashlar_api::{
    AgentRevision, ComponentDefinition, ComponentDefinitionSpec, ComponentService, ComponentVar, CredentialVar,
    Referent, TlsVar, Var,
};
use ashlar_engine_kit::{
    Revision,
    definitions::{
        OPTIONAL, PRIMARY, REQUIRED, config_template, mount, primary_and_secondary, reloadable_config, service,
        service_port, var,
    },
};
use k8s_openapi::api::core::v1::ConfigMap;

use super::{
    common::{self, ACCOUNT, Advertised, CONFIG_VOLUME, PORT, Purpose, host_port, renamed_port, role_actions},
    sentinel,
};
use crate::versions::{Product, Series};

pub fn config_name(product: &Product) -> String {
    format!("{}-replication-config", product.name)
}

fn template_name(product: &Product, revision: Revision) -> String {
    revision.name(&format!("{}-config-template", product.name))
}

/// The driver's `maxmemory` comes before this file, and its ports, addresses and accounts override it.
pub fn template(product: &Product, revision: Revision) -> ConfigMap {
    let file = format!("{}.conf", product.name);
    config_template(&template_name(product, revision), &[(&file, include_str!("../../templates/server.conf"))])
}

pub fn definition(product: &Product, series: &Series, revision: Revision) -> ComponentDefinition {
    let name = product.name;
    let advertised = Advertised(name);
    let primary = ComponentService { role_selector: PRIMARY.into(), ..service(name, vec![service_port(name, PORT)]) };
    let spec = ComponentDefinitionSpec {
        description: "One primary and any number of replicas, watched by Sentinels if the Cluster has some.".into(),
        agent_revisions: vec![AgentRevision {
            revision: 1,
            protections: "ACL users that are kept, the repair of passwords and overridden settings, the checks that \
                keep a replica without data from leading, the repair of damaged files, and the check that the data \
                fits a smaller limit"
                .into(),
        }],
        service_kind: "redis".into(),
        configs: vec![reloadable_config(&config_name(product), &template_name(product, revision), CONFIG_VOLUME)],
        services: [vec![primary], advertised.services(&[renamed_port(&advertised.node_port(), name, PORT)])].concat(),
        vars: [vars(product), common::vars(name, &advertised)].concat(),
        clients: Some(common::clients(name)),
        roles: primary_and_secondary(),
        lifecycle_actions: Some(role_actions()),
        ..common::spec(product, series, name, &[(name, PORT)], mount(CONFIG_VOLUME, "/etc/conf"))
    };
    common::definition(product, series, revision, Purpose::Data, spec)
}

fn vars(product: &Product) -> Vec<Var> {
    let sentinel = sentinel::name(product);
    let sentinels = || Referent { comp_def: format!("{sentinel}-"), optional: true, ..Default::default() };
    let account = Referent { name: ACCOUNT.into(), ..sentinels() };
    vec![
        var("REDIS_COMPONENT_NAME", ComponentVar { component_name: REQUIRED, ..Default::default() }),
        var("REDIS_POD_FQDN_LIST", ComponentVar { pod_fqdns: REQUIRED, ..Default::default() }),
        var(
            "SENTINEL_POD_FQDN_LIST",
            ComponentVar { referent: sentinels(), pod_fqdns: OPTIONAL, ..Default::default() },
        ),
        var("SENTINEL_TLS_ENABLED", TlsVar { referent: sentinels(), enabled: OPTIONAL }),
        var("SENTINEL_PASSWORD", CredentialVar { referent: account, password: OPTIONAL, ..Default::default() }),
        var("SENTINEL_HOST_NETWORK_PORT", host_port(sentinels(), &sentinel, &sentinel)),
    ]
}
