//! The pooler's definitions. It serves PostgreSQL's definitions of every revision.

use ashlar_api::{
    ComponentDefinition, ComponentDefinitionSpec, ComponentVersion, ImageRule, PodManagementPolicy, PodUpdatePolicy,
    Referent, ServiceVar, TopologyComponent,
    keys::annotation,
    parameters::{FileFormat, FormatConfig, IniConfig, ParametersDefinition, ParametersDefinitionSpec},
};
use ashlar_engine_kit::{
    Revision,
    definitions::{
        REQUIRED, Releases, component_definition, component_version, config_template, container_port, default_service,
        driver_container, mount, reloadable_config, restricted_pod, service_port, spread_over_nodes, tls_files, var,
    },
    every_revision,
    parameters::parameters_definition,
};
use k8s_openapi::api::core::v1::{ConfigMap, Container, PodSpec};

use super::{CONFIG_FILE, CONFIG_FOLDER, NAME, PORT, PORT_NAME, PRIMARY_SERVICE, RUN_FOLDER};

/// CloudNativePG builds this image from the PostgreSQL project's Debian package.
const REPOSITORY: &str = "ghcr.io/cloudnative-pg/pgbouncer";
const VERSION: &str = "1.25.2";
/// The driver needs the command `KILL_CLIENT`.
const OLDEST_VERSION: &str = "1.24.0";
/// The user of the image.
const USER: i64 = 998;
const CONFIG: &str = "pgbouncer-configuration";
const CONFIG_VOLUME: &str = "pgbouncer-config";
const DATABASE: &str = "postgresql-";

/// The entry in a topology. A Cluster has a pooler only if it lists a component whose name starts with `pooler`.
pub fn in_topology() -> TopologyComponent {
    TopologyComponent { name: "pooler".into(), comp_def: format!("{NAME}-"), template: true }
}

pub fn for_pods(revision: Revision) -> (ComponentDefinition, ConfigMap) {
    let template = revision.name("pgbouncer-config-template");
    let container = Container {
        ports: Some(vec![container_port(PORT_NAME, PORT.into())]),
        volume_mounts: Some(vec![mount(CONFIG_VOLUME, CONFIG_FOLDER), mount("scratch", RUN_FOLDER)]),
        ..driver_container(NAME, &format!("{REPOSITORY}:{VERSION}"))
    };
    let primary = Referent { comp_def: DATABASE.into(), name: crate::NAME.into(), ..Default::default() };
    let spec = ComponentDefinitionSpec {
        provider: "ashlar".into(),
        description: "A connection pooler that holds its clients while the primary changes.".into(),
        service_kind: NAME.into(),
        service_version: VERSION.into(),
        pooler_of: DATABASE.into(),
        pod_management_policy: Some(PodManagementPolicy::Parallel),
        pod_update_policy: Some(PodUpdatePolicy::PreferInPlace),
        pod_upgrade_policy: Some(PodUpdatePolicy::ReCreate),
        tls: Some(tls_files("ca.pem", "cert.pem", "key.pem")),
        configs: vec![reloadable_config(CONFIG, &template, CONFIG_VOLUME)],
        services: vec![default_service(vec![service_port(PORT_NAME, PORT.into())])],
        vars: vec![var(PRIMARY_SERVICE, ServiceVar { referent: primary, host: REQUIRED, ..Default::default() })],
        runtime: PodSpec { affinity: Some(spread_over_nodes()), ..restricted_pod(USER, container) },
        ..Default::default()
    };
    let traits = [(annotation::METRICS_PORT, "9127"), (annotation::RELOADS_CERTIFICATES, "true")];
    let files = [(CONFIG_FILE, include_str!("../../templates/pgbouncer.ini"))];
    (component_definition(&revision.name(NAME), &traits, spec), config_template(&template, &files))
}

pub fn versions(revisions: &[Revision]) -> ComponentVersion {
    let rule = ImageRule {
        versions: r"^(1\.\d+\.\d+)$".into(),
        min_version: OLDEST_VERSION.into(),
        image: format!("{REPOSITORY}:${{1}}"),
        ..Default::default()
    };
    let images = vec![(VERSION, format!("{REPOSITORY}:{VERSION}"))];
    component_version(NAME, [Releases { definitions: every_revision(revisions, NAME), images, rules: vec![rule] }])
}

pub fn parameters(revisions: &[Revision]) -> ParametersDefinition {
    let section = IniConfig { section_name: NAME.into() };
    let file = ParametersDefinitionSpec {
        component_def: every_revision(revisions, NAME),
        template_name: CONFIG.into(),
        file_name: CONFIG_FILE.into(),
        file_format_config: Some(FormatConfig { format: FileFormat::Ini, ini_config: Some(section) }),
        ..Default::default()
    };
    parameters_definition(&Revision::FIRST.name(NAME), include_str!("parameters.tsv"), NAME, file)
}
