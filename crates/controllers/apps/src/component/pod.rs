//! The pod spec of a Component.

use std::collections::BTreeMap;

use ashlar_api::{Action, names};
use ashlar_protocol::pod::{AGENT_PATH, AGENT_PORT, AGENT_PORT_NAME, HEALTH_PORT, HEALTH_PORT_NAME};
use ashlar_shared::{
    pods, quantity,
    scheduling::{given, schedule},
};
use ashlar_workload::instance_set::SIDECAR;
use k8s_openapi::{
    api::core::v1::{ConfigMapEnvSource, Container, ContainerPort, EnvFromSource, HostAlias, PodSpec, Volume},
    apimachinery::pkg::{api::resource::Quantity, util::intstr::IntOrString},
};

use super::{Subject, files::Files, host_ports::Ports, rbac, rendering::Template, tls, vars::Vars};

const MIN_MEMORY_VOLUME: u64 = 64 << 20;

/// Every action that runs in the Component's pods, by its name in lower case.
fn actions<'a>(subject: &Subject<'a>) -> impl Iterator<Item = (String, &'a Action)> + use<'a> {
    let own = subject.defined.lifecycle_actions.iter().flat_map(|actions| actions.all());
    let own = own.map(|(name, action)| (name.to_lowercase(), action));
    let custom = subject.object.spec.custom_actions.iter().map(|custom| (custom.name.to_lowercase(), &custom.action));
    // Those of other configs use a sidecar that is there. To add one for them would restart pods that run without.
    let managed = Template::all(subject).filter(|it| it.is_external() && !it.is_given());
    let reloads = managed.filter_map(|it| Some(("reconfigure".to_owned(), it.defined.reconfigure.as_ref()?)));
    own.chain(custom).chain(reloads)
}

pub fn agent_container_name<'a>(subject: &Subject<'a>) -> Option<&'a str> {
    let embedding = pods::agent_container(&subject.defined.runtime).map(|container| container.name.as_str());
    embedding.or(actions(subject).next().map(|_| SIDECAR))
}

/// `images` is by the name of a container or an action.
pub fn build(
    subject: &Subject,
    vars: &Vars,
    files: &Files,
    ports: &Ports,
    images: &BTreeMap<String, String>,
) -> PodSpec {
    let settings = subject.settings;
    let mut spec = subject.defined.runtime.clone();
    if let Some(exporter) = subject.defined.exporter.as_ref().filter(|_| settings.disable_exporter == Some(true)) {
        spec.containers.retain(|container| container.name != exporter.container_name);
    }
    for container in pods::containers_mut(&mut spec) {
        container.image = images.get(&container.name).cloned().or(container.image.take());
    }
    spec.containers.extend(subject.sidecars.iter().flat_map(|it| it.spec.containers.clone()));
    if let Some(first) = spec.containers.first_mut() {
        let given = settings.resources.clone().filter(|it| it.limits.is_some() || it.requests.is_some());
        first.resources = given.or(first.resources.take());
    }
    spec.containers.extend(sidecar(subject, &spec, images));
    add_agent_ports(&mut spec);

    let source = ConfigMapEnvSource { name: names::env_config_map(subject.name()), optional: Some(false) };
    for container in pods::containers_mut(&mut spec) {
        let own = container.env.replace(vars.inline.clone()).unwrap_or_default();
        pods::merge_env(container, own.into_iter().chain(settings.env.clone()));
        let from = EnvFromSource { config_map_ref: Some(source.clone()), ..Default::default() };
        container.env_from.get_or_insert_default().push(from);
    }
    let certificate = tls::mount(subject, &mut spec);
    add_volumes(&mut spec, settings.volumes.iter().chain(&files.volumes).chain(&certificate));
    connect(&mut spec, subject, ports);
    settings.scheduling_policy.iter().for_each(|policy| schedule(&mut spec, policy));
    spec.service_account_name = Some(rbac::account_name(subject));
    spec.runtime_class_name = given(&subject.object.spec.runtime_class_name).or(spec.runtime_class_name);
    spec
}

/// It sees the volumes of the container that the actions name, and by default runs its image.
pub fn sidecar(subject: &Subject, spec: &PodSpec, images: &BTreeMap<String, String>) -> Option<Container> {
    agent_container_name(subject).filter(|name| *name == SIDECAR)?;
    let commands = || actions(subject).filter_map(|(_, action)| action.exec.as_ref());
    let named = commands().find_map(|exec| spec.containers.iter().find(|container| container.name == exec.container));
    let model = named.or(spec.containers.first())?;
    let released = [SIDECAR.to_owned()].into_iter().chain(actions(subject).map(|(name, _)| name));
    let released = released.filter_map(|name| images.get(&name).cloned()).next();
    let mut sidecar = Container {
        name: SIDECAR.into(),
        image: released
            .or(commands().find_map(|exec| given(&exec.image)))
            .or(images.get(&model.name).or(model.image.as_ref()).cloned()),
        image_pull_policy: model.image_pull_policy.clone(),
        command: Some(vec![AGENT_PATH.into(), "serve".into()]),
        security_context: model.security_context.clone(),
        volume_mounts: model.volume_mounts.clone(),
        ..Default::default()
    };
    for variable in commands().flat_map(|exec| &exec.env) {
        if sidecar.env.iter().flatten().all(|held| held.name != variable.name) {
            sidecar.env.get_or_insert_default().push(variable.clone());
        }
    }
    Some(sidecar)
}

fn add_agent_ports(spec: &mut PodSpec) {
    let taken: Vec<i32> =
        spec.containers.iter().flat_map(|it| it.ports.iter().flatten()).map(|it| it.container_port).collect();
    let mut free = (i32::from(AGENT_PORT.min(HEALTH_PORT))..).filter(|number| !taken.contains(number));
    if let Some(container) = spec.containers.iter_mut().find(|container| pods::runs_agent(container)) {
        let ports = [AGENT_PORT_NAME, HEALTH_PORT_NAME].into_iter().zip(&mut free);
        let port = |(name, container_port): (&str, i32)| ContainerPort {
            name: Some(name.into()),
            container_port,
            ..Default::default()
        };
        container.ports.get_or_insert_default().extend(ports.map(port));
    }
}

/// A mount that has no volume gets an empty one. A claim template of its name replaces that in each pod.
fn add_volumes<'a>(spec: &mut PodSpec, given: impl Iterator<Item = &'a Volume>) {
    let mut volumes = spec.volumes.take().unwrap_or_default();
    for volume in given {
        volumes.retain(|held| held.name != volume.name);
        volumes.push(volume.clone());
    }
    for mount in pods::containers(spec).flat_map(|container| container.volume_mounts.iter().flatten()) {
        if volumes.iter().all(|volume| volume.name != mount.name) {
            volumes.push(Volume {
                name: mount.name.clone(),
                empty_dir: Some(Default::default()),
                ..Default::default()
            });
        }
    }
    let resources = spec.containers.first().and_then(|first| first.resources.as_ref());
    let memory = resources
        .iter()
        .flat_map(|it| it.limits.iter().chain(&it.requests))
        .filter_map(|it| quantity::whole(it.get("memory")?));
    let size = Quantity(memory.fold(MIN_MEMORY_VOLUME, u64::max).to_string());
    for empty in volumes.iter_mut().filter_map(|volume| volume.empty_dir.as_mut()) {
        if empty.medium.as_deref() == Some("Memory") {
            empty.size_limit.get_or_insert(size.clone());
        }
    }
    spec.volumes = Some(volumes);
}

fn connect(spec: &mut PodSpec, subject: &Subject, allocated: &Ports) {
    let network = subject.settings.network.clone().unwrap_or_default();
    if !allocated.is_empty() {
        spec.host_network = Some(true);
        spec.dns_policy = Some("ClusterFirstWithHostNet".into());
    }
    for container in &mut spec.containers {
        for port in container.ports.iter_mut().flatten() {
            let name = port.name.clone().unwrap_or_default();
            let Some(number) = allocated.get(&(container.name.clone(), name.clone())).map(|number| i32::from(*number))
            else {
                port.host_port =
                    network.host_ports.iter().find(|it| it.name == name).map(|it| it.port).or(port.host_port);
                continue;
            };
            let probes = [&mut container.liveness_probe, &mut container.readiness_probe, &mut container.startup_probe];
            for probe in probes.into_iter().flatten() {
                let targets = probe
                    .http_get
                    .iter_mut()
                    .map(|it| &mut it.port)
                    .chain(probe.tcp_socket.iter_mut().map(|it| &mut it.port));
                targets
                    .filter(|it| **it == IntOrString::Int(port.container_port))
                    .for_each(|it| *it = IntOrString::Int(number));
            }
            port.container_port = number;
        }
    }
    spec.dns_policy = given(&network.dns_policy).or(spec.dns_policy.take());
    spec.dns_config = network.dns_config.or(spec.dns_config.take());
    for alias in network.host_aliases {
        spec.host_aliases.get_or_insert_default().push(HostAlias { hostnames: Some(alias.hostnames), ip: alias.ip });
    }
}
