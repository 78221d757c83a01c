//! Resolves `rabbitmqClusterReference` to an address and a login.

use ashlar_api::{
    Cluster, Reason, Wait,
    keys::{annotation, label},
    names,
    topology::{RabbitmqCluster, server},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{accounts::text, deletion, index};
use k8s_openapi::api::core::v1::{Secret, Service};
use percent_encoding::percent_decode_str;
use url::Url;

use super::{Resource, Step, vault_login};
use crate::{
    broker::{Broker, Connection},
    spec::{has_tls, vault_user_path},
};

const FIELD: &str = "spec.rabbitmqClusterReference";
const PLAIN_PORT: &str = "management";
const TLS_PORT: &str = "management-tls";
const AUTHORITIES: &str = "ca.crt";
/// The account that a Cluster's broker is managed with.
const ADMINISTRATOR: &str = "root";

/// The object that the reference names, and the connection to its broker. [`complete`] adds a login that is in Vault.
pub fn resolve(ctx: &Context, resource: Resource) -> Result<(Key, Connection), Wait> {
    let reference = resource.reference;
    let own = resource.object.namespace();
    let namespace = if reference.namespace.is_empty() { own } else { &reference.namespace };
    let key = match &reference.connection_secret {
        Some(secret) => Key::new(Kind::Secret, namespace, &secret.name),
        None => {
            let theirs = Key::new(Kind::RabbitmqCluster, namespace, &reference.name);
            if ctx.exists(&theirs) { theirs } else { Key { kind: Kind::Cluster, ..theirs } }
        }
    };
    let connection = connect(ctx, &key, own).map_err(|wait| wait.at(FIELD))?;
    Ok((key, connection))
}

/// The broker for what [`resolve`] has returned.
pub fn complete(ctx: &mut Context, key: &Key, connection: Connection) -> Step<Broker> {
    let cluster = (key.kind == Kind::RabbitmqCluster).then(|| ctx.get(&key.namespace, &key.name)).flatten();
    let Some(path) = cluster.and_then(|cluster: &RabbitmqCluster| vault_user_path(&cluster.spec)) else {
        return Ok(Broker::new(connection));
    };
    let login = vault_login::read(ctx, key, path, FIELD)?;
    Ok(Broker::new(Connection { username: login.username, password: login.password, ..connection }))
}

fn connect(ctx: &Context, key: &Key, reader: &str) -> Result<Connection, Wait> {
    let target = ctx.get_any(key);
    let allowed = target.and_then(|target| target.annotation(annotation::TOPOLOGY_NAMESPACES)).unwrap_or_default();
    if key.namespace != reader && !allowed.split(',').map(str::trim).any(|name| name == reader || name == "*") {
        // The message is the same whether or not the object exists, so that it reveals nothing about another namespace.
        let shown = if key.kind == Kind::Secret { key.clone() } else { Key { kind: Kind::Cluster, ..key.clone() } };
        return Err(shown
            .wait(Reason::NotAllowed, format!("it does not exist, or does not allow namespace {reader} to use it"))
            .with_remedy(format!("Annotate it with {}={reader}.", annotation::TOPOLOGY_NAMESPACES)));
    }
    let namespace = &key.namespace;
    let name = &key.name;
    let connection = match key.kind {
        Kind::Secret => from_secret(ctx.require(namespace, name)?),
        Kind::RabbitmqCluster => from_rabbitmq_cluster(ctx, ctx.require(namespace, name)?),
        _ if !ctx.exists(key) => {
            Err(Wait { message: "neither it nor a RabbitmqCluster of that name exists".into(), ..key.missing() })
        }
        _ => from_cluster(ctx, ctx.require(namespace, name)?),
    }?;
    let server_name = target.and_then(|target| target.annotation(annotation::TLS_SERVER_NAME)).unwrap_or_default();
    Ok(Connection { server_name: server_name.trim().into(), ..connection })
}

/// The text of a Secret's key, which may be empty.
pub fn secret_value<'a>(secret: &'a Secret, name: &str) -> Result<&'a str, Wait> {
    text(secret, name).ok_or_else(|| {
        secret.key().wait(Reason::MissingKey, format!("it has no key {name}")).with_remedy("Add the key.")
    })
}

/// The text of a Secret's key without the white space that editors and `echo` add. It must not be empty.
pub fn trimmed_value<'a>(secret: &'a Secret, name: &str) -> Result<&'a str, Wait> {
    let empty = || secret.key().wait(Reason::MissingKey, format!("its key {name} is empty")).with_remedy("Fill it in.");
    Some(secret_value(secret, name)?.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}'))
        .filter(|text| !text.is_empty())
        .ok_or_else(empty)
}

/// Error messages never quote the URI, because it may contain a password.
fn parse(source: &dyn AnyObject, uri: &str) -> Result<Connection, Wait> {
    let invalid =
        |message: String| source.key().invalid(message).with_remedy("Give a URI such as https://broker:15671.");
    let uri = if uri.contains("://") { uri.trim().to_owned() } else { format!("http://{}", uri.trim()) };
    let mut url = Url::parse(&uri).map_err(|error| invalid(format!("its URI cannot be read: {error}")))?;
    // What follows a slash or question mark in a password would be taken for a path.
    if !matches!(url.scheme(), "http" | "https") || url.path().contains('@') || url.query().or(url.fragment()).is_some()
    {
        return Err(invalid("its URI is not that of a management API".into()));
    }
    let decode = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let username = decode(url.username());
    let password = decode(url.password().unwrap_or_default());
    // These fail only for a URL without a host, and an HTTP URL has one.
    let _ = url.set_username("");
    let _ = url.set_password(None);
    Ok(Connection { url: url.as_str().trim_end_matches('/').into(), username, password, ..Default::default() })
}

fn with_login(connection: Connection, secret: &Secret) -> Result<Connection, Wait> {
    Ok(Connection {
        username: trimmed_value(secret, "username")?.into(),
        password: secret_value(secret, "password")?.into(),
        ..connection
    })
}

fn from_secret(secret: &Secret) -> Result<Connection, Wait> {
    let authorities = text(secret, AUTHORITIES).unwrap_or_default().into();
    let connection = Connection { authorities, ..parse(secret, trimmed_value(secret, "uri")?)? };
    let has_own_login = !connection.username.is_empty() && text(secret, "username").is_none();
    if has_own_login { Ok(connection) } else { with_login(connection, secret) }
}

fn check_running(cluster: &dyn AnyObject, is_terminating: bool, has_no_replicas: bool) -> Result<(), Wait> {
    if has_no_replicas {
        Err(cluster.key().wait(Reason::BrokerStopped, "it is stopped, or has no replicas").with_remedy("Start it."))
    } else if is_terminating {
        Err(cluster.key().wait(Reason::BrokerStopped, "it is being deleted"))
    } else {
        Ok(())
    }
}

fn port(service: &Service, name: &str) -> Option<i32> {
    let mut ports = service.spec.as_ref()?.ports.iter().flatten();
    ports.find(|port| port.name.as_deref() == Some(name)).map(|port| port.port)
}

fn address(
    ctx: &Context,
    cluster: &dyn AnyObject,
    service: &Service,
    is_tls: bool,
    prefix: &str,
) -> Result<Connection, Wait> {
    if let Some(uri) = cluster.annotation(annotation::CONNECTION_URI) {
        return parse(cluster, uri);
    }
    let (scheme, name) = if is_tls { ("https", TLS_PORT) } else { ("http", PLAIN_PORT) };
    let port = port(service, name)
        .ok_or_else(|| service.key().wait(Reason::MissingValue, format!("it has no port named {name}")))?;
    // RabbitMQ's own operator omits the cluster domain, so its users' certificates have the name without it.
    let domain =
        if cluster.kind() == Kind::Cluster { format!(".{}", ctx.settings().cluster_domain) } else { String::new() };
    parse(cluster, &format!("{scheme}://{}.{}.svc{domain}:{port}{prefix}", service.name(), service.namespace()))
}

fn from_rabbitmq_cluster(ctx: &Context, cluster: &RabbitmqCluster) -> Result<Connection, Wait> {
    let spec = &cluster.spec;
    let namespace = cluster.namespace();
    check_running(cluster, cluster.is_terminating(), spec.node_count() == 0)?;
    let status = cluster.status.as_ref();
    let service =
        status.and_then(|status| Some(status.default_user.as_ref()?.service_reference.as_ref()?.name.as_str()));
    let named = match vault_user_path(spec) {
        Some(_) => Some((service.unwrap_or(cluster.name()), None)),
        None => service.zip(status.and_then(|status| status.binding.as_ref()).map(|secret| Some(&secret.name))),
    };
    let (service, secret) = named.ok_or_else(|| {
        cluster
            .key()
            .wait(Reason::MissingValue, "its status names no Service and Secret yet")
            .with_remedy("See why the RabbitmqCluster is not ready.")
    })?;

    let tls = spec.tls.clone().unwrap_or_default();
    let is_tls = has_tls(spec) && (tls.is_required || !ctx.settings().prefers_plain_http);
    let settings = spec.rabbitmq.as_ref().map_or("", |rabbitmq| &rabbitmq.additional_config);
    let prefix = server::setting(settings, "management.path_prefix").unwrap_or_default();
    let connection = address(ctx, cluster, ctx.require(namespace, service)?, is_tls, prefix)?;

    let secret_names = [&tls.ca_secret_name, &tls.secret_name].into_iter().filter(|name| !name.is_empty());
    let authorities: Vec<&str> = secret_names.filter_map(|name| text(ctx.get(namespace, name)?, AUTHORITIES)).collect();
    let connection = Connection { authorities: authorities.join("\n"), ..connection };
    match secret {
        Some(secret) => with_login(connection, ctx.require(namespace, secret)?),
        None => Ok(connection),
    }
}

/// Whatever its definition, the broker is the Component behind a Service port named `management`.
fn from_cluster(ctx: &Context, cluster: &Cluster) -> Result<Connection, Wait> {
    let scope = index::cluster(cluster.namespace(), cluster.name());
    let services = ctx.list::<Service>(&scope).into_iter();
    let is_headless = |service: &&Service| service.name().ends_with("-headless");
    let service = services
        .filter(|service| port(service, PLAIN_PORT).is_some() && !service.label(label::COMPONENT).is_empty())
        .min_by_key(is_headless);
    let component = service.map_or("", |service| service.label(label::COMPONENT));
    let spec = cluster.spec.component_specs.iter().find(|spec| spec.name == component);
    let is_empty = spec.is_some_and(|spec| spec.settings.stop == Some(true) || spec.settings.replicas == 0);
    check_running(cluster, !deletion::lives_on(cluster), is_empty)?;
    let missing =
        || cluster.key().wait(Reason::MissingValue, format!("it has no Service with a port named {PLAIN_PORT}"));
    let service = service.ok_or_else(missing)?;
    let certificate = names::tls_secret(&names::join(cluster.name(), component));
    let is_tls =
        spec.is_some_and(|spec| spec.tls) && port(service, TLS_PORT).is_some() && !ctx.settings().prefers_plain_http;
    let authorities = is_tls.then(|| text(ctx.get(cluster.namespace(), &certificate)?, AUTHORITIES)).flatten();
    let connection = address(ctx, cluster, service, authorities.is_some(), "")?;
    let connection = Connection { authorities: authorities.unwrap_or_default().into(), ..connection };
    let secret = names::account_secret(&names::join(cluster.name(), component), ADMINISTRATOR);
    with_login(connection, ctx.require(cluster.namespace(), &secret)?)
}
