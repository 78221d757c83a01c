//! The definition that runs a RabbitmqCluster. Its pods have the names, labels, volumes and variables that RabbitMQ's
//! cluster operator gives them, because users' overrides and the data of adopted brokers depend on those.

use ashlar_api::{
    ClusterVar, ComponentDefinition, ComponentDefinitionSpec, DataVolume, FileTemplate, TemplateVariable,
    keys::{annotation, label},
    topology::server::{self, ADVANCED_FILE, DEFAULTS_FILE, ENV_FILE, INET_FILE, SETTINGS_FILE},
};
use ashlar_engine_kit::{
    Revision,
    definitions::{
        REQUIRED, component_definition, config, config_template, container_port, driver_container, env, env_from_field,
        mount, password_var, var,
    },
};
use k8s_openapi::api::core::v1::{ConfigMap, Container, PodSpec, VolumeMount};

use super::{common, cookie_account, pod_around, variables};
use crate::{
    NAME,
    driver::{LOGIN_FOLDER, Layout},
    versions::{DEFINITION_VERSION, UPGRADE_PATHS, image},
};

const TEMPLATE: &str = "rmq-server-config-template";
const FILES: [(&str, &str); 5] = [DEFAULTS_FILE, SETTINGS_FILE, ADVANCED_FILE, ENV_FILE, INET_FILE];
const NODES_SERVICE: &str = "$(CLUSTER_NAME)-nodes";

pub fn template(revision: Revision) -> ConfigMap {
    let texts = FILES.map(|(file, variable)| (file, format!("{{{{ .{variable} }}}}")));
    config_template(&revision.name(TEMPLATE), &Vec::from_iter(texts.iter().map(|(file, text)| (*file, text.as_str()))))
}

pub fn definition(revision: Revision) -> ComponentDefinition {
    let traits = [(annotation::RELOADS_CREDENTIALS, "true"), (annotation::UPGRADE_PATHS, UPGRADE_PATHS)];
    let variable = |(_, name): (&str, &str)| TemplateVariable {
        name: name.into(),
        default_value: Some(String::new()),
        ..Default::default()
    };
    let files = FileTemplate {
        variables: FILES.map(variable).into(),
        ..config(server::CONFIG, &revision.name(TEMPLATE), server::CONFIG_VOLUME)
    };
    let spec = ComponentDefinitionSpec {
        description: "The nodes of a RabbitmqCluster.".into(),
        labels: [label::APP_COMPONENT, label::PART_OF].map(|name| (name.into(), NAME.into())).into(),
        disable_default_headless_service: true,
        volumes: vec![DataVolume { name: server::DATA_VOLUME.into(), ..Default::default() }],
        configs: vec![files],
        system_accounts: vec![cookie_account()],
        vars: vec![
            var("CLUSTER_NAME", ClusterVar { cluster_name: REQUIRED, ..Default::default() }),
            password_var("ERLANG_COOKIE", server::COOKIE_ACCOUNT),
        ],
        runtime: runtime(),
        ..common()
    };
    component_definition(&revision.name(server::DEFINITION), &traits, spec)
}

fn runtime() -> PodSpec {
    let pod = [
        env_from_field("MY_POD_NAME", "metadata.name"),
        env_from_field("MY_POD_NAMESPACE", "metadata.namespace"),
        env("K8S_SERVICE_NAME", NODES_SERVICE),
    ];
    let node = "rabbit@$(MY_POD_NAME).$(K8S_SERVICE_NAME).$(MY_POD_NAMESPACE)";
    // The ports of all plugins are named, so that enabling one restarts nothing.
    let listeners = [server::AMQP, server::MANAGEMENT, server::PROMETHEUS].into_iter().chain(server::PLUGINS);
    let ports = listeners.map(|listener| (listener.plain.name, listener.plain.number)).chain([("epmd", 4369)]);
    let settings = |order: u8, (file, _): (&str, &str)| VolumeMount {
        sub_path: Some(file.into()),
        ..mount(server::CONFIG_VOLUME, &format!("{}/{order}-{file}", server::SETTINGS_FOLDER))
    };
    let container = Container {
        name: server::CONTAINER.into(),
        env: Some([&pod[..], &variables(node, Layout::RabbitmqCluster)].concat()),
        ports: Some(ports.map(|(name, number)| container_port(name, number)).collect()),
        volume_mounts: Some(vec![
            mount("rabbitmq-erlang-cookie", "/var/lib/rabbitmq/"),
            mount(server::DATA_VOLUME, server::DATA_FOLDER),
            mount("rabbitmq-plugins", "/operator"),
            mount(server::LOGIN_VOLUME, LOGIN_FOLDER),
            settings(10, DEFAULTS_FILE),
            settings(90, SETTINGS_FILE),
        ]),
        ..driver_container(server::DEFINITION, &image(DEFINITION_VERSION))
    };
    let mut pod = PodSpec { subdomain: Some(NODES_SERVICE.into()), ..pod_around(container) };
    // With another group, the kubelet would change the owner of every file of an adopted broker.
    pod.security_context.get_or_insert_default().fs_group = Some(0);
    pod
}
