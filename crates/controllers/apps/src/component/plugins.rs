//! A component's `plugins`: their names for the agent, and their ports for the Service.

use ashlar_api::{Component, ComponentDefinitionSpec, ComponentService, Wait};
use ashlar_protocol::pod::env;

use super::ResolvedComponent;

const SERVICE: &str = "default";
const MAX_NAME: usize = 100;

pub fn check(resolved: &ResolvedComponent) -> Result<(), Wait> {
    let is_name = |name: &str| {
        (1..=MAX_NAME).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    resolved.settings.plugins.iter().find(|name| !is_name(name)).map_or(Ok(()), |name| {
        let wait = resolved.invalid(format!("{name:?} is not the name of a plugin")).at("plugins");
        Err(wait.with_remedy("Give each plugin an entry of its own, such as rabbitmq_mqtt."))
    })
}

/// It is there even when it is empty, because an agent falls back to the value that its container started with.
pub fn variable(resolved: &ResolvedComponent) -> Option<(String, String)> {
    (!resolved.defined.plugins.is_empty()).then(|| (env::PLUGINS.into(), resolved.settings.plugins.join(",")))
}

pub fn add_ports(component: &Component, defined: &ComponentDefinitionSpec, service: &mut ComponentService) {
    let has_tls = component.spec.tls_config.as_ref().is_some_and(|tls| tls.enable);
    let Some(ports) = service.spec.as_mut().filter(|_| service.name == SERVICE).and_then(|spec| spec.ports.as_mut())
    else {
        return;
    };
    for plugin in defined.ports_of(&component.spec.settings.plugins) {
        for port in plugin.port.iter().chain(plugin.tls_port.iter().filter(|_| has_tls)) {
            if ports.iter().all(|known| known.port != port.port) {
                ports.push(port.clone());
            }
        }
    }
}
