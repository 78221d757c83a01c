//! Vars from `serviceRefs`, which point to another Cluster or to a ServiceDescriptor.

use ashlar_api::{
    Cluster, ClusterSelector, Component, DescriptorValue, KeyVar, Need, Reason, ServiceDescriptor,
    ServiceRefDeclaration, ServiceRefVar, ServiceSelector, Wait, names,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{
    accounts::{self, PASSWORD, USERNAME},
    validate, versions,
};
use k8s_openapi::api::core::v1::{Secret, Service};

use super::{
    Resolution, ResolvedComponent, Unresolved, Value, needed,
    sources::{self, Endpoints, find_port, missing_value, text},
};

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "camelCase")]
enum Field {
    Endpoint,
    Host,
    Port,
    #[strum(to_string = "podFQDNs")]
    PodFqdns,
    Username,
    Password,
}

pub fn read(ctx: &Context, resolved: &ResolvedComponent, var: &ServiceRefVar) -> Resolution {
    let fields = [
        (Field::Endpoint, var.endpoint),
        (Field::Host, var.host),
        (Field::Port, var.port),
        (Field::PodFqdns, var.pod_fqdns),
        (Field::Username, var.username),
        (Field::Password, var.password),
    ];
    let (field, need): (Field, Need) =
        fields.into_iter().find_map(|(field, need)| Some((field, need?))).ok_or(Unresolved::Tolerated)?;
    let name = &var.referent.name;
    let declaration = resolved.defined.service_ref_declarations.iter().find(|declaration| declaration.name == *name);
    let reference = resolved.settings.service_refs.iter().find(|reference| reference.name == *name);
    let (Some(declaration), Some(reference)) = (declaration, reference) else {
        let wait = resolved
            .invalid(format!("it has no serviceRef {name}"))
            .with_remedy("Add it to the component's serviceRefs.");
        return Err(if declaration.is_some_and(|declaration| !declaration.optional) {
            Unresolved::Blocked(wait)
        } else {
            Unresolved::Object(wait)
        });
    };
    let namespace = if reference.namespace.is_empty() { resolved.namespace() } else { &reference.namespace };
    let value = if let Some(selector) = &reference.cluster_service_selector {
        from_cluster(ctx, resolved, namespace, selector, field)
    } else if !reference.service_descriptor.is_empty() {
        from_descriptor(ctx, resolved, declaration, ctx.require(namespace, &reference.service_descriptor)?, field)
    } else {
        Err(resolved.invalid(format!("serviceRef {name} needs a clusterServiceSelector or a serviceDescriptor")).into())
    };
    // Even an optional var waits for an object that the user has named.
    let value = value.map_err(|unresolved| {
        if let Unresolved::Object(wait) = unresolved { Unresolved::Blocked(wait) } else { unresolved }
    })?;
    needed(Some(need), value, || resolved.invalid(format!("serviceRef {name} gives no {field}")))
}

fn from_cluster(
    ctx: &Context,
    resolved: &ResolvedComponent,
    namespace: &str,
    selector: &ClusterSelector,
    field: Field,
) -> Result<Option<Value>, Unresolved> {
    let cluster = ctx.require::<Cluster>(namespace, &selector.cluster)?;
    let component = |short: &str| ctx.require::<Component>(namespace, &names::join(cluster.name(), short));
    let is_local = namespace == resolved.namespace();
    match field {
        Field::Username | Field::Password => {
            let Some(credential) = &selector.credential else { return Ok(None) };
            let key = if field == Field::Username { USERNAME } else { PASSWORD };
            let secret = if cluster.spec.shardings.iter().any(|sharding| sharding.name == credential.component) {
                names::shared_account_secret(cluster.name(), &credential.component, &credential.name)
            } else {
                sources::account(ctx, component(&credential.component)?, &credential.name, key)?;
                names::account_secret(&names::join(cluster.name(), &credential.component), &credential.name)
            };
            Ok(Some(credential_from(ctx, resolved, namespace, &secret, key)?))
        }
        Field::PodFqdns => {
            let Some(pods) = &selector.pod_fqdns else { return Ok(None) };
            let role = Some(pods.role.as_str()).filter(|role| !role.is_empty());
            let component = component(&pods.component)?;
            let names = sources::pod_names(ctx, component, role, true)?;
            Ok(Some(names.ok_or_else(|| sources::missing_role(component, &pods.role))?))
        }
        Field::Endpoint | Field::Host | Field::Port => {
            let Some(wanted) = &selector.service else { return Ok(None) };
            let endpoints = match wanted.component.as_str() {
                "" => Endpoints { services: vec![cluster_service(ctx, cluster, wanted)?], is_per_pod: false },
                short => Endpoints::of(ctx, component(short)?, &wanted.service)?,
            };
            let domain = &ctx.settings().cluster_domain;
            let host = |service: &Service| {
                if is_local { service.name().into() } else { format!("{}.{namespace}.svc.{domain}", service.name()) }
            };
            let port = |service: &Service| {
                let port = find_port(service, &wanted.port).map(|port| port.port.to_string());
                port.ok_or_else(|| {
                    missing_value(service, &format!("port {:?}", wanted.port)).with_remedy("Correct the serviceRef.")
                })
            };
            let part = |service: &&Service| match field {
                Field::Host => Ok(host(service)),
                Field::Port if !endpoints.is_per_pod => port(service),
                _ => Ok(format!("{}:{}", host(service), port(service)?)),
            };
            Ok(Some(text(endpoints.services.iter().map(part).collect::<Result<Vec<String>, Wait>>()?.join(","))))
        }
    }
}

/// Finds a Cluster's Service by its `name`, or else by its `serviceName`.
fn cluster_service<'a>(ctx: &Context<'a>, cluster: &Cluster, wanted: &ServiceSelector) -> Result<&'a Service, Wait> {
    let services = || cluster.spec.services.iter();
    let found = services()
        .find(|service| service.name == wanted.service)
        .or(services().find(|service| service.service_name == wanted.service));
    let Some(found) = found else {
        let known: Vec<&str> = services().map(|service| service.name.as_str()).collect();
        let wait = cluster
            .key()
            .wait(Reason::MissingObject, format!("it has no service {:?}; it has {known:?}", wanted.service));
        return Err(wait.with_remedy("Add the service to that Cluster, or correct the serviceRef."));
    };
    let key = Key::new(Kind::Service, cluster.namespace(), &names::join(cluster.name(), &found.service_name));
    ctx.get(&key.namespace, &key.name).ok_or_else(|| key.wait(Reason::MissingObject, "its Cluster has not made it yet"))
}

/// Reads a credential. Pods cannot refer to another namespace's Secret, so a value from there is copied.
fn credential_from(
    ctx: &Context,
    resolved: &ResolvedComponent,
    namespace: &str,
    secret: &str,
    key: &str,
) -> Result<Value, Wait> {
    let source: &Secret = accounts::borrow(ctx, resolved.namespace(), namespace, secret)?;
    let value = accounts::require_text(source, key)?;
    Ok(if namespace == resolved.namespace() {
        Value::Secret(secret.into(), key.into())
    } else {
        Value::Private(value.into())
    })
}

fn from_descriptor(
    ctx: &Context,
    resolved: &ResolvedComponent,
    declaration: &ServiceRefDeclaration,
    descriptor: &ServiceDescriptor,
    field: Field,
) -> Result<Option<Value>, Unresolved> {
    validate::usable(descriptor, descriptor.status.as_ref())?;
    let spec = &descriptor.spec;
    let namespace = descriptor.namespace();
    let is_accepted = declaration.service_ref_declaration_specs.iter().any(|accepted| {
        canonical_kind(&accepted.service_kind) == canonical_kind(&spec.service_kind)
            && versions::compile(&accepted.service_version).is_ok_and(|version| version.is_match(&spec.service_version))
    });
    if !is_accepted {
        let message =
            format!("serviceRef {} does not accept {} {}", declaration.name, spec.service_kind, spec.service_version);
        return Err(descriptor.key().invalid(message).into());
    }
    let auth = spec.auth.as_ref();
    let given: Option<&DescriptorValue> = match field {
        Field::Endpoint => spec.endpoint.as_ref(),
        Field::Host => spec.host.as_ref(),
        Field::Port => spec.port.as_ref(),
        Field::PodFqdns => spec.pod_fqdns.as_ref(),
        Field::Username => auth.and_then(|auth| auth.username.as_ref()),
        Field::Password => auth.and_then(|auth| auth.password.as_ref()),
    };
    let Some(given) = given else { return Ok(None) };
    let source = given.value_from.clone().unwrap_or_default();
    let is_credential = matches!(field, Field::Username | Field::Password);
    let is_readable = namespace == resolved.namespace() || accounts::allows(descriptor, resolved.namespace());
    let value = match (source.secret_key_ref, source.config_map_key_ref) {
        (Some(secret), _) => credential_from(ctx, resolved, namespace, &secret.name, &secret.key)?,
        _ if !is_readable && (is_credential || given.value_from.is_some()) => {
            return Err(accounts::not_allowed(&descriptor.key(), resolved.namespace()).into());
        }
        (_, Some(map)) => {
            sources::config_map_key(ctx, namespace, &KeyVar { name: map.name, key: map.key, optional: false })?
        }
        _ => text(&given.value),
    };
    Ok(Some(match value {
        Value::Text(text) if is_credential => Value::Private(text),
        other => other,
    }))
}

fn canonical_kind(kind: &str) -> String {
    match kind.to_lowercase().as_str() {
        "pg" | "pgsql" | "postgres" => "postgresql",
        "mongo" => "mongodb",
        "zk" => "zookeeper",
        "es" => "elasticsearch",
        "ch" => "clickhouse",
        other => other,
    }
    .to_owned()
}
