//! The sources of vars. Within a source, the first field that is set is the one that is read.

use ashlar_api::{
    ClusterVar, Component, ComponentVar, CredentialVar, HostNetworkVar, InstanceSet, KeyVar, NamedNeed, Need, Reason,
    ResourceVar, ServiceVar, VarSource, Wait,
    keys::{annotation, label},
    names,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{
    accounts::{self, PASSWORD, USERNAME},
    ordinals, quantity,
    service::LOAD_BALANCER,
};
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};

use super::{Resolution, ResolvedComponent, Unresolved, Value, needed, references, siblings};
use crate::component::{host_ports, services};

pub fn read(
    ctx: &Context,
    resolved: &ResolvedComponent,
    name: &str,
    source: &VarSource,
) -> Result<Vec<(String, Value)>, Wait> {
    let one = |found: Resolution, is_optional| {
        Ok(siblings::tolerate(found, is_optional)?.map(|value| (name.into(), value)).into_iter().collect())
    };
    let each =
        |referent, read_one: &dyn Fn(&Component) -> Resolution| siblings::read(ctx, resolved, name, referent, read_one);
    if let Some(var) = &source.config_map_key_ref {
        one(config_map_key(ctx, resolved.namespace(), var), var.optional)
    } else if let Some(var) = &source.secret_key_ref {
        one(secret_key(ctx, resolved.namespace(), var), var.optional)
    } else if let Some(var) = &source.host_network_var_ref {
        each(&var.referent, &|component| host_port(ctx, component, var))
    } else if let Some(var) = &source.service_var_ref {
        each(&var.referent, &|component| service(ctx, component, var))
    } else if let Some(var) = &source.credential_var_ref {
        each(&var.referent, &|component| credential(ctx, component, var))
    } else if let Some(var) = &source.tls_var_ref {
        each(&var.referent, &|component| {
            let is_on = component.spec.tls_config.as_ref().is_some_and(|tls| tls.enable);
            needed(var.enabled, is_on.then(|| text("true")), || missing_value(component, "TLS"))
        })
    } else if let Some(var) = &source.service_ref_var_ref {
        one(references::read(ctx, resolved, var), var.referent.optional).map_err(|wait: Wait| wait.at("serviceRefs"))
    } else if let Some(var) = &source.resource_var_ref {
        each(&var.referent, &|component| resource(component, var))
    } else if let Some(var) = &source.component_var_ref {
        each(&var.referent, &|component| component_value(ctx, resolved, component, var))
    } else if let Some(var) = &source.cluster_var_ref {
        one(cluster_value(resolved.object, var), false)
    } else {
        Ok(Vec::new())
    }
}

pub fn text(value: impl ToString) -> Value {
    Value::Text(value.to_string())
}

/// The wait for a value that the object does not have.
pub fn missing_value(object: &dyn AnyObject, what: &str) -> Wait {
    object.key().wait(Reason::MissingValue, format!("it has no {what}"))
}

pub fn missing_role(component: &Component, role: &str) -> Wait {
    component.key().wait(Reason::RoleUnknown, format!("it has no pod with the role {role}"))
}

pub fn config_map_key(ctx: &Context, namespace: &str, var: &KeyVar) -> Resolution {
    let map = ctx.require::<ConfigMap>(namespace, &var.name).map_err(Unresolved::Object)?;
    let value = map.data.as_ref().and_then(|data| data.get(&var.key));
    value.map(text).ok_or_else(|| Unresolved::Object(accounts::missing_key(map, &var.key)))
}

fn secret_key(ctx: &Context, namespace: &str, var: &KeyVar) -> Resolution {
    let secret = ctx.require::<Secret>(namespace, &var.name).map_err(Unresolved::Object)?;
    accounts::require_text(secret, &var.key).map_err(Unresolved::Object)?;
    Ok(Value::Secret(var.name.clone(), var.key.clone()))
}

fn host_port(ctx: &Context, component: &Component, var: &HostNetworkVar) -> Resolution {
    let defined = siblings::defined(ctx, component)?;
    if !host_ports::is_enabled(component, defined) {
        return Err(Unresolved::Object(missing_value(component, "host network")));
    }
    let (container, port) = var
        .container
        .as_ref()
        .and_then(|container| Some((&container.name, container.port.as_ref()?)))
        .ok_or(Unresolved::Tolerated)?;
    let mut listed = defined.host_network.iter().flat_map(|network| &network.container_ports);
    let is_listed = listed.any(|listed| listed.container == *container && listed.ports.contains(&port.name));
    let number = is_listed.then(|| host_ports::get(ctx, component, container, &port.name)).transpose()?;
    needed(port.option, number.map(text), || missing_value(component, &format!("host port {}", port.name)))
}

fn credential(ctx: &Context, component: &Component, var: &CredentialVar) -> Resolution {
    let key =
        if var.username.is_some() { USERNAME } else { var.password.map(|_| PASSWORD).ok_or(Unresolved::Tolerated)? };
    account(ctx, component, &var.referent.name, key)
}

/// A reference to a key of an account's Secret. The Secret need not exist yet, because pods wait for it.
pub fn account(ctx: &Context, component: &Component, name: &str, key: &str) -> Resolution {
    let is_defined = siblings::defined(ctx, component)?.system_accounts.iter().any(|account| account.name == name);
    let is_disabled =
        component.spec.settings.system_accounts.iter().any(|account| account.name == name && account.disabled);
    if !is_defined || is_disabled {
        return Err(Unresolved::Object(missing_value(component, &format!("account {name}"))));
    }
    Ok(Value::Secret(names::account_secret(component.name(), name), key.into()))
}

/// The objects of one declared Service: one, or one for each pod.
pub struct Endpoints<'a> {
    pub services: Vec<&'a Service>,
    pub is_per_pod: bool,
}

impl<'a> Endpoints<'a> {
    /// `name` is the Service's `name` or `serviceName` in the definition.
    pub fn of(ctx: &Context<'a>, component: &Component, name: &str) -> Result<Self, Unresolved> {
        let declared = services::declared(component, siblings::defined(ctx, component)?);
        let found = declared
            .iter()
            .find(|service| service.name == name)
            .or(declared.iter().find(|service| service.service_name == name));
        let names = match found {
            Some(service) => {
                let pods = ordinals::of_component(ctx, component)?.into_iter().map(|instance| instance.name);
                services::names(component, service, pods).into_iter().map(|(name, _)| name).collect()
            }
            None if name == "headless" => vec![names::headless_service(component.name())],
            None => return Err(Unresolved::Object(missing_value(component, &format!("Service {name:?}")))),
        };
        let live = |name: &String| {
            let key = Key::new(Kind::Service, component.namespace(), name);
            ctx.get(&key.namespace, name).ok_or_else(|| key.wait(Reason::Reconciling, "it is being created"))
        };
        let mut services = names.iter().map(live).collect::<Result<Vec<&Service>, _>>()?;
        services.sort_by_key(|service| service.name());
        Ok(Self { services, is_per_pod: found.is_some_and(|service| service.pod_service == Some(true)) })
    }

    /// Joins the value of each Service, or returns None if any lacks it. Per-pod values are prefixed with the Service's
    /// name.
    pub fn values(&self, value: impl Fn(&Service) -> Option<String>) -> Option<Value> {
        let labelled = |service: &&Service| {
            Some(if self.is_per_pod { format!("{}:{}", service.name(), value(service)?) } else { value(service)? })
        };
        Some(text(self.services.iter().map(labelled).collect::<Option<Vec<_>>>()?.join(",")))
    }

    fn absence(&self, component: &Component, what: &str) -> Wait {
        missing_value(self.services.first().map_or(component, |service| *service as &dyn AnyObject), what)
    }
}

/// Finds a port by name. A Service's only port also matches if it has no name, or if `name` is empty.
pub fn find_port<'a>(service: &'a Service, name: &str) -> Option<&'a k8s_openapi::api::core::v1::ServicePort> {
    let ports = service.spec.as_ref()?.ports.as_deref()?;
    let sole = ports.first().filter(|port| ports.len() == 1 && (name.is_empty() || port.name.is_none()));
    ports.iter().find(|port| port.name.as_deref() == Some(name)).or(sole)
}

fn service(ctx: &Context, component: &Component, var: &ServiceVar) -> Resolution {
    // The headless Service comes with the InstanceSet, which waits for the vars, so it cannot be waited for.
    if var.referent.name == "headless" && var.host.is_some() && var.service_type.is_none() {
        return Ok(text(names::headless_service(component.name())));
    }
    if var.referent.name == "headless"
        && let Some(port) = &var.port
    {
        let containers = &siblings::defined(ctx, component)?.runtime.containers;
        let number = containers.iter().find_map(|container| ashlar_shared::pods::port(container, &port.name));
        return needed(port.option, number.map(text), || missing_value(component, &format!("port {:?}", port.name)));
    }
    let endpoints = Endpoints::of(ctx, component, &var.referent.name)?;
    let kind =
        endpoints.services.first().and_then(|service| service.spec.as_ref()?.type_.as_deref()).unwrap_or("ClusterIP");
    let ingress = |service: &Service| {
        let first = service.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref()?.first()?;
        first.ip.clone().or(first.hostname.clone())
    };
    if var.service_type.is_some() {
        Ok(text(kind))
    } else if var.host.is_some() && (var.load_balancer.is_none() || kind != LOAD_BALANCER) {
        Ok(text(endpoints.services.iter().map(|service| service.name()).collect::<Vec<_>>().join(",")))
    } else if let Some(NamedNeed { name, option }) = var.port.as_ref().filter(|_| var.host.is_none()) {
        let number =
            |service: &Service| find_port(service, name).map(|port| port.node_port.unwrap_or(port.port).to_string());
        needed(*option, endpoints.values(number), || endpoints.absence(component, &format!("port {name:?}")))
    } else {
        let need = var.load_balancer.ok_or(Unresolved::Tolerated)?;
        needed(Some(need), endpoints.values(ingress), || {
            endpoints.absence(component, "address from a load balancer yet")
        })
    }
}

fn resource(component: &Component, var: &ResourceVar) -> Resolution {
    let settings = &component.spec.settings;
    let resources = settings.resources.clone().unwrap_or_default();
    let fields = [
        (var.cpu, &resources.requests, "cpu"),
        (var.cpu_limit, &resources.limits, "cpu"),
        (var.memory, &resources.requests, "memory"),
        (var.memory_limit, &resources.limits, "memory"),
    ];
    let amount = match (fields.into_iter().find(|(need, ..)| need.is_some()), &var.storage) {
        (Some((_, amounts, name)), _) => amounts.as_ref().and_then(|amounts| amounts.get(name)),
        (None, Some(NamedNeed { name, option })) => {
            let Some(claim) = settings.volume_claim_templates.iter().find(|claim| claim.name == *name) else {
                return needed(*option, None, || missing_value(component, &format!("volumeClaimTemplate {name}")));
            };
            claim.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.requests.as_ref()?.get("storage"))
        }
        (None, None) => return Err(Unresolved::Tolerated),
    };
    let number = amount.map_or(Ok(0), |amount| {
        quantity::whole(amount).ok_or_else(|| component.key().invalid(format!("{:?} is no quantity", amount.0)))
    })?;
    Ok(text(number))
}

/// The names of the desired pods, or of those that have one of `roles` now. None if no pod has such a role.
pub fn pod_names(
    ctx: &Context,
    component: &Component,
    roles: Option<&str>,
    is_qualified: bool,
) -> Result<Option<Value>, Wait> {
    let names: Vec<String> = match roles {
        None => ordinals::of_component(ctx, component)?.into_iter().map(|instance| instance.name).collect(),
        Some(roles) => {
            let set = ctx.get::<InstanceSet>(component.namespace(), component.name());
            let pods = set.iter().flat_map(|set| &set.status).flat_map(|status| &status.instance_status);
            let has_role = |role: &str| {
                !role.is_empty() && roles.split(',').any(|wanted| wanted.trim().eq_ignore_ascii_case(role))
            };
            pods.filter(|pod| has_role(&pod.role)).map(|pod| pod.pod_name.clone()).collect()
        }
    };
    let qualify =
        |pod: &String| names::pod_fqdn(pod, component.name(), component.namespace(), &ctx.settings().cluster_domain);
    let names = if is_qualified { names.iter().map(qualify).collect() } else { names };
    Ok((roles.is_none() || !names.is_empty()).then(|| text(names.join(","))))
}

fn component_value(
    ctx: &Context,
    resolved: &ResolvedComponent,
    component: &Component,
    var: &ComponentVar,
) -> Resolution {
    let settings = &component.spec.settings;
    let pods = |need, role: Option<&str>, is_qualified| {
        // A Component must not wait for its own pods' roles, because the pods need their vars to start.
        let is_awaited = need != Some(Need::Optional) && component.name() != resolved.name();
        let names = pod_names(ctx, component, role, is_qualified)?.or((!is_awaited).then(|| text("")));
        needed(need, names, || missing_role(component, role.unwrap_or_default()))
    };
    match var {
        ComponentVar { component_name: Some(_), .. } => Ok(text(component.name())),
        ComponentVar { short_name: Some(_), .. } => Ok(text(component.label(label::COMPONENT))),
        ComponentVar { replicas: Some(_), .. } => Ok(text(settings.replicas)),
        ComponentVar { pod_names: need @ Some(_), .. } => pods(*need, None, false),
        ComponentVar { pod_fqdns: need @ Some(_), .. } => pods(*need, None, true),
        ComponentVar { pod_names_for_role: Some(selector), .. } => pods(selector.option, Some(&selector.role), false),
        ComponentVar { pod_fqdns_for_role: Some(selector), .. } => pods(selector.option, Some(&selector.role), true),
        ComponentVar { service_version: Some(_), .. } => Ok(text(&settings.service_version)),
        _ => Err(Unresolved::Tolerated),
    }
}

fn cluster_value(component: &Component, var: &ClusterVar) -> Resolution {
    let values: [(Option<Need>, &str); 3] = [
        (var.namespace, component.namespace()),
        (var.cluster_name, component.label(label::INSTANCE)),
        (var.cluster_uid, component.annotation(annotation::CLUSTER_UID).unwrap_or_default()),
    ];
    values.into_iter().find_map(|(need, value)| need.map(|_| text(value))).ok_or(Unresolved::Tolerated)
}
