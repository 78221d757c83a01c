//! The parts of a ComponentDefinition around its pod: actions, roles, accounts, Services and files.

use ashlar_api::{
    Action, ComponentDefinition, ComponentDefinitionSpec, ComponentService, DataVolume, ExecAction, FileTemplate,
    PasswordConfig, Probe, Role, SystemAccount, TlsLayout,
};
use ashlar_protocol::pod::AGENT_PATH;
use k8s_openapi::{
    api::core::v1::{ConfigMap, ServicePort, ServiceSpec},
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use serde_json::Value;

use super::{annotations, strings};
use crate::{OperationName, driver::TLS_FOLDER};

/// The volume that backups are restored into.
pub const DATA_VOLUME: &str = "data";
pub const PRIMARY: &str = "primary";
pub const SECONDARY: &str = "secondary";
/// The installer replaces this with the operator's namespace.
const TEMPLATE_NAMESPACE: &str = "ashlar-system";

/// `traits` are the annotations of [`ashlar_api::keys::annotation`] that tell the operator what the engine can do.
pub fn component_definition(name: &str, traits: &[(&str, &str)], spec: ComponentDefinitionSpec) -> ComponentDefinition {
    let mut definition = ComponentDefinition::new(name, spec);
    definition.metadata.annotations = Some(annotations(traits.iter().copied()));
    definition
}

/// The value of `ashlar.dev/upgrade-paths`: each series, with the others that it can be upgraded to.
pub fn upgrade_paths<'a>(paths: impl IntoIterator<Item = (&'a str, &'a [&'a str])>) -> String {
    let entries =
        paths.into_iter().map(|(series, targets)| format!("{}:{}", Value::from(series), Value::from(targets)));
    format!("{{{}}}", Vec::from_iter(entries).join(","))
}

/// The value of `ashlar.dev/memory-parameters`: a parameter that must fit into the pod's memory, and its unit.
pub fn memory_parameter(name: &str, unit_bytes: u32) -> String {
    format!("{{{}: {unit_bytes}}}", Value::from(name))
}

/// The command that hands an action to the driver.
pub fn driver_command(operation: OperationName) -> ExecAction {
    ExecAction { command: strings(&[AGENT_PATH, "driver", &operation.to_string()]), ..Default::default() }
}

/// An action that the driver carries out.
pub fn driver_action(operation: OperationName) -> Action {
    Action { exec: Some(driver_command(operation)), ..Default::default() }
}

/// Asks the driver for its role. The driver reports a new role at once, so the period is only a fallback.
pub fn role_probe() -> Probe {
    Probe { action: driver_action(OperationName::Role), period_seconds: Some(30), ..Default::default() }
}

/// One primary, which is updated last, and its replicas.
pub fn primary_and_secondary() -> Vec<Role> {
    vec![
        Role { name: PRIMARY.into(), update_priority: Some(2), is_exclusive: true, ..Default::default() },
        Role { name: SECONDARY.into(), update_priority: Some(1), ..Default::default() },
    ]
}

/// An account with a generated password, which the driver creates when it bootstraps the engine.
pub fn init_account(name: &str) -> SystemAccount {
    let password = PasswordConfig { length: Some(24), num_digits: Some(6), ..Default::default() };
    SystemAccount { name: name.into(), init_account: true, password_config: Some(password), ..Default::default() }
}

pub fn data_volume() -> DataVolume {
    DataVolume { name: DATA_VOLUME.into(), need_snapshot: true, ..Default::default() }
}

/// Mounts the certificate where [`crate::driver::Certificates`] looks for it.
pub fn tls_files(ca_file: &str, cert_file: &str, key_file: &str) -> TlsLayout {
    TlsLayout {
        volume_name: "tls".into(),
        mount_path: TLS_FOLDER.into(),
        ca_file: ca_file.into(),
        cert_file: cert_file.into(),
        key_file: key_file.into(),
        default_mode: None,
    }
}

/// The Service `CLUSTER-COMPONENT-NAME`.
pub fn service(name: &str, ports: Vec<ServicePort>) -> ComponentService {
    ComponentService { name: name.into(), service_name: name.into(), ..default_service(ports) }
}

/// The Service `CLUSTER-COMPONENT`.
pub fn default_service(ports: Vec<ServicePort>) -> ComponentService {
    let spec = ServiceSpec { ports: Some(ports), ..Default::default() };
    ComponentService { name: "default".into(), spec: Some(spec), ..Default::default() }
}

/// A port that leads to the container's port of the same name.
pub fn service_port(name: &str, port: i32) -> ServicePort {
    ServicePort {
        name: Some(name.into()),
        port,
        target_port: Some(IntOrString::String(name.into())),
        ..Default::default()
    }
}

/// The templates of configuration files, each with its file name.
pub fn config_template(name: &str, files: &[(&str, &str)]) -> ConfigMap {
    let metadata =
        ObjectMeta { name: Some(name.into()), namespace: Some(TEMPLATE_NAMESPACE.into()), ..Default::default() };
    let data = files.iter().map(|&(file, text)| (file.to_owned(), text.to_owned())).collect();
    ConfigMap { metadata, data: Some(data), ..Default::default() }
}

/// Renders a [`config_template`] into a volume. The pods restart when the files change.
pub fn config(name: &str, template: &str, volume: &str) -> FileTemplate {
    FileTemplate {
        name: name.into(),
        template: template.into(),
        namespace: TEMPLATE_NAMESPACE.into(),
        volume_name: volume.into(),
        restart_on_file_change: Some(true),
        ..Default::default()
    }
}

/// A [`config`] whose dynamic parameters the driver applies without a restart.
pub fn reloadable_config(name: &str, template: &str, volume: &str) -> FileTemplate {
    FileTemplate { reconfigure: Some(driver_action(OperationName::Reconfigure)), ..config(name, template, volume) }
}
