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

use super::{ResolvedComponent, files::Files, host_ports::Ports, pod_spec, rbac, rendering::Template, tls, vars::Vars};

const MIN_MEMORY_VOLUME: u64 = 64 << 20;

/// Every action that runs in the Component's pods, by its name in lower case.
fn actions<'a>(resolved: &ResolvedComponent<'a>) -> impl Iterator<Item = (String, &'a Action)> + use<'a> {
    let own = resolved.defined.lifecycle_actions.iter().flat_map(|actions| actions.all());
    let own = own.map(|(name, action)| (name.to_lowercase(), action));
    let custom = resolved.object.spec.custom_actions.iter().map(|custom| (custom.name.to_lowercase(), &custom.action));
    // Only externally managed configs count. The action of any other config uses the agent's sidecar if there is one,
    // because adding the sidecar for it would restart pods that run without.
    let managed = Template::all(resolved).filter(|template| template.is_external() && !template.is_mounted_directly());
    let reloads =
        managed.filter_map(|template| Some(("reconfigure".to_owned(), template.defined.reconfigure.as_ref()?)));
    own.chain(custom).chain(reloads)
}

/// The container that runs the agent: one of the definition's, or else a sidecar if there are actions to run.
pub fn agent_container_name<'a>(resolved: &ResolvedComponent<'a>) -> Option<&'a str> {
    let embedding = pods::agent_container(&resolved.defined.runtime).map(|container| container.name.as_str());
    embedding.or(actions(resolved).next().map(|_| SIDECAR))
}

/// Builds the pod spec. `images` is keyed by the name of a container or an action.
pub fn build(
    resolved: &ResolvedComponent,
    vars: &Vars,
    files: &Files,
    ports: &Ports,
    images: &BTreeMap<String, String>,
) -> PodSpec {
    let settings = resolved.settings;
    let mut spec = resolved.defined.runtime.clone();
    if let Some(exporter) = resolved.defined.exporter.as_ref().filter(|_| settings.disable_exporter == Some(true)) {
        spec.containers.retain(|container| container.name != exporter.container_name);
    }
    for container in pods::containers_mut(&mut spec) {
        container.image = images.get(&container.name).cloned().or(container.image.take());
    }
    spec.containers.extend(resolved.sidecars.iter().flat_map(|sidecar| sidecar.spec.containers.clone()));
    if let Some(first) = spec.containers.first_mut() {
        let given =
            settings.resources.clone().filter(|resources| resources.limits.is_some() || resources.requests.is_some());
        first.resources = given.or(first.resources.take());
    }
    spec.containers.extend(sidecar(resolved, &spec, images));
    add_agent_ports(&mut spec);

    let source = ConfigMapEnvSource { name: names::env_config_map(resolved.name()), optional: Some(false) };
    for container in pods::containers_mut(&mut spec) {
        let own = container.env.replace(vars.inline.clone()).unwrap_or_default();
        pods::merge_env(container, own.into_iter().chain(settings.env.clone()));
        let from = EnvFromSource { config_map_ref: Some(source.clone()), ..Default::default() };
        container.env_from.get_or_insert_default().push(from);
    }
    let certificate = tls::mount(resolved, &mut spec);
    if resolved.defined.disable_default_headless_service {
        spec.subdomain.clone_from(&vars.subdomain);
    }
    // The user's own containers come after the vars, so that they get none of the engine's passwords.
    if let Some(given) = &settings.pod_spec {
        pod_spec::merge(&mut spec, given.clone());
    }
    add_volumes(&mut spec, settings.volumes.iter().chain(&files.volumes).chain(&certificate));
    configure_network(&mut spec, resolved, ports);
    if let Some(policy) = &settings.scheduling_policy {
        schedule(&mut spec, policy);
    }
    spec.service_account_name = Some(rbac::account_name(resolved));
    spec.runtime_class_name = given(&resolved.object.spec.runtime_class_name).or(spec.runtime_class_name);
    spec
}

/// The agent's sidecar, if one is needed. It mounts the volumes of the container that the actions name, and by default
/// runs that container's image.
pub fn sidecar(resolved: &ResolvedComponent, spec: &PodSpec, images: &BTreeMap<String, String>) -> Option<Container> {
    agent_container_name(resolved).filter(|name| *name == SIDECAR)?;
    let commands = || actions(resolved).filter_map(|(_, action)| action.exec.as_ref());
    let named = commands().find_map(|exec| spec.containers.iter().find(|container| container.name == exec.container));
    let base = named.or(spec.containers.first())?;
    let released = [SIDECAR.to_owned()].into_iter().chain(actions(resolved).map(|(name, _)| name));
    let released = released.filter_map(|name| images.get(&name).cloned()).next();
    let mut sidecar = Container {
        name: SIDECAR.into(),
        image: released
            .or(commands().find_map(|exec| given(&exec.image)))
            .or(images.get(&base.name).or(base.image.as_ref()).cloned()),
        image_pull_policy: base.image_pull_policy.clone(),
        command: Some(vec![AGENT_PATH.into(), "serve".into()]),
        security_context: base.security_context.clone(),
        volume_mounts: base.volume_mounts.clone(),
        ..Default::default()
    };
    for variable in commands().flat_map(|exec| &exec.env) {
        if sidecar.env.iter().flatten().all(|existing| existing.name != variable.name) {
            sidecar.env.get_or_insert_default().push(variable.clone());
        }
    }
    Some(sidecar)
}

fn add_agent_ports(spec: &mut PodSpec) {
    let taken: Vec<i32> = spec
        .containers
        .iter()
        .flat_map(|container| container.ports.iter().flatten())
        .map(|port| port.container_port)
        .collect();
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

/// Adds the volumes, and an emptyDir for each mount without one. A volume claim template of the same name replaces
/// that emptyDir in each pod.
fn add_volumes<'a>(spec: &mut PodSpec, given: impl Iterator<Item = &'a Volume>) {
    let mut volumes = spec.volumes.take().unwrap_or_default();
    for volume in given {
        volumes.retain(|existing| existing.name != volume.name);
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
        .flat_map(|resources| resources.limits.iter().chain(&resources.requests))
        .filter_map(|amounts| quantity::whole(amounts.get("memory")?));
    let size = Quantity(memory.fold(MIN_MEMORY_VOLUME, u64::max).to_string());
    for empty in volumes.iter_mut().filter_map(|volume| volume.empty_dir.as_mut()) {
        if empty.medium.as_deref() == Some("Memory") {
            empty.size_limit.get_or_insert(size.clone());
        }
    }
    spec.volumes = Some(volumes);
}

/// Applies the allocated host ports and the user's network settings.
fn configure_network(spec: &mut PodSpec, resolved: &ResolvedComponent, allocated: &Ports) {
    let network = resolved.settings.network.clone().unwrap_or_default();
    if !allocated.is_empty() {
        spec.host_network = Some(true);
        spec.dns_policy = Some("ClusterFirstWithHostNet".into());
    }
    for container in &mut spec.containers {
        for port in container.ports.iter_mut().flatten() {
            let name = port.name.clone().unwrap_or_default();
            let Some(number) = allocated.get(&(container.name.clone(), name.clone())).map(|number| i32::from(*number))
            else {
                port.host_port = network
                    .host_ports
                    .iter()
                    .find(|chosen| chosen.name == name)
                    .map(|chosen| chosen.port)
                    .or(port.host_port);
                continue;
            };
            let probes = [&mut container.liveness_probe, &mut container.readiness_probe, &mut container.startup_probe];
            for probe in probes.into_iter().flatten() {
                let targets = probe
                    .http_get
                    .iter_mut()
                    .map(|http| &mut http.port)
                    .chain(probe.tcp_socket.iter_mut().map(|tcp| &mut tcp.port));
                for target in targets {
                    if *target == IntOrString::Int(port.container_port) {
                        *target = IntOrString::Int(number);
                    }
                }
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
