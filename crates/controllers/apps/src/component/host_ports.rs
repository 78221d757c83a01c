//! Ports on the host's network. One ConfigMap records all allocations, and changes only by compare-and-swap.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use ashlar_api::{
    Component, ComponentDefinitionSpec, Reason, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Key, Kind, Labels, labels};
use ashlar_protocol::pod::{AGENT_PORT_NAME, HEALTH_PORT_NAME};
use ashlar_runtime::Context;
use ashlar_shared::pods;
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde_json::json;

use super::{ResolvedComponent, pod};

const RECORD: &str = "kubeblocks-host-ports";
const RANGE: RangeInclusive<u16> = 55000..=59999;

/// Port numbers, keyed by the names of the container and the port.
pub type Ports = BTreeMap<(String, String), u16>;

/// Whether the Component's pods use the host's network.
pub fn is_enabled(component: &Component, defined: &ComponentDefinitionSpec) -> bool {
    let mut annotated = component.annotation(annotation::HOST_NETWORK).unwrap_or_default().split(',').map(str::trim);
    let names = [component.label(label::COMPONENT), component.label(label::SHARDING)];
    defined.host_network.is_some()
        && (component.spec.settings.network.as_ref().is_some_and(|network| network.host_network)
            || defined.runtime.host_network == Some(true)
            || annotated.any(|name| !name.is_empty() && names.contains(&name)))
}

fn prefix(component: &Component) -> String {
    format!("{}.{}.", component.namespace(), component.name())
}

fn entry(component: &Component, container: &str, port: &str) -> String {
    format!("{}{container}.{port}", prefix(component))
}

fn record<'a>(ctx: &Context<'a>) -> Option<&'a ConfigMap> {
    ctx.get(&ctx.settings().namespace, RECORD)
}

/// The port number that the user chose, or else the allocated one.
pub fn get(ctx: &Context, component: &Component, container: &str, port: &str) -> Result<u16, Wait> {
    let mut chosen = component.spec.settings.network.iter().flat_map(|network| &network.host_ports);
    let chosen = chosen.find(|chosen| chosen.name == port).and_then(|chosen| chosen.port.try_into().ok());
    let recorded = || record(ctx)?.data.as_ref()?.get(&entry(component, container, port))?.parse().ok();
    chosen.or_else(recorded).ok_or_else(|| component.key().wait(Reason::Reconciling, "its host ports are being chosen"))
}

/// Returns the Component's host ports, and allocates those that it lacks.
pub fn allocate(ctx: &mut Context, resolved: &ResolvedComponent) -> Result<Ports, Wait> {
    if !is_enabled(resolved.object, resolved.defined) {
        return Ok(Ports::new());
    }
    let listed = resolved.defined.host_network.iter().flat_map(|network| &network.container_ports);
    let mut needs: Vec<(&str, &str)> =
        listed.flat_map(|entry| entry.ports.iter().map(|port| (&*entry.container, &**port))).collect();
    if let Some(agent) = pod::agent_container_name(resolved) {
        needs.extend([(agent, AGENT_PORT_NAME), (agent, HEALTH_PORT_NAME)]);
    }
    let missing = needs.iter().filter(|(container, port)| get(ctx, resolved.object, container, port).is_err());
    let missing: Vec<(&str, &str)> = missing.copied().collect();
    if !missing.is_empty() {
        extend_record(ctx, resolved, &missing)?;
    }
    let number = |(container, port): (&str, &str)| {
        Ok(((container.into(), port.into()), get(ctx, resolved.object, container, port)?))
    };
    needs.into_iter().map(number).collect()
}

fn extend_record(ctx: &mut Context, resolved: &ResolvedComponent, needs: &[(&str, &str)]) -> Result<(), Wait> {
    let live = record(ctx);
    let namespace = &ctx.settings().namespace;
    let mut taken: BTreeSet<u16> = live
        .iter()
        .flat_map(|record| record.data.iter().flatten())
        .filter_map(|(_, number)| number.parse().ok())
        .collect();
    let running = resolved.set.and_then(|set| set.spec.template.spec.as_ref());
    let mut added = Labels::new();
    for (container, port) in needs {
        // If the record was deleted, pods keep the ports that they have.
        let current = running
            .and_then(|spec| pods::port(spec.containers.iter().find(|candidate| candidate.name == *container)?, port));
        let number = current
            .into_iter()
            .filter(|current| RANGE.contains(current))
            .chain(RANGE)
            .find(|number| taken.insert(*number));
        let number = number.ok_or_else(|| {
            let wait =
                Key::new(Kind::ConfigMap, namespace, RECORD).wait(Reason::Unschedulable, "every host port is taken");
            wait.with_remedy("Delete a Cluster that uses the host's network, or choose ports in network.hostPorts.")
        })?;
        added.insert(entry(resolved.object, container, port), number.to_string());
    }
    match live {
        Some(live) => ctx.patch_if_unchanged(live, json!({"data": added})),
        None => {
            let labels = Some(labels([(label::MANAGED_BY, label::MANAGER)]));
            let metadata = ObjectMeta {
                name: Some(RECORD.into()),
                namespace: Some(namespace.clone()),
                labels,
                ..Default::default()
            };
            ctx.create(&ConfigMap { metadata, data: Some(added), ..Default::default() }, None);
        }
    }
    Ok(())
}

/// Frees the Component's ports.
pub fn release(ctx: &mut Context, component: &Component) {
    let Some(live) = record(ctx) else { return };
    let entries = live.data.iter().flatten().filter(|(entry, _)| entry.starts_with(&prefix(component)));
    let removals: BTreeMap<&String, ()> = entries.map(|(entry, _)| (entry, ())).collect();
    if !removals.is_empty() {
        ctx.patch_if_unchanged(live, json!({"data": removals}));
    }
}
