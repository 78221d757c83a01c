//! The Secret that tells an application how to connect. Its keys follow the Service Binding specification.

use std::collections::BTreeMap;

use ashlar_api::{
    Reason, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, json_of, labels};
use ashlar_protocol::declaration::Declaration;
use ashlar_runtime::Context;
use ashlar_shared::{accounts, tls};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::{
    Resource,
    password::Password,
    target::{Address, Target},
};

/// All but the unreserved characters of a URI.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The object's Secret, if it exists. One without an owner counts only if it was made for a login, as after a restore
/// of the namespace.
pub fn live<'a>(ctx: &Context<'a>, resource: Resource) -> Result<Option<&'a Secret>, Wait> {
    let key = resource.secret_key();
    let Some(secret) = ctx.get::<Secret>(&key.namespace, &key.name) else { return Ok(None) };
    let mut result = ctx.check_ownership(secret, Some(&resource.object.as_owner()));
    if secret.controller().is_none() && secret.annotation(annotation::PASSWORD_STATUS).is_none() {
        result = Err(key.wait(Reason::NameTaken, "it exists already, and was not made for this object"));
    }
    result.map(|()| Some(secret)).map_err(|wait| match wait.reason {
        Reason::NameTaken => wait.with_remedy("Set spec.secretName to another name.").at("spec.secretName"),
        _ => wait,
    })
}

pub fn build(
    ctx: &mut Context,
    resource: Resource,
    target: Target,
    declaration: &Declaration,
    password: &Password,
) -> Result<Secret, Wait> {
    let key = resource.secret_key();
    let clients = target.clients;
    let username = declaration.login.current_name();
    let database = database_name(ctx, resource, declaration);
    let database = database.as_ref();
    let uris =
        Uris { target, username: &username, password: &password.text, database: database.map_or("", |name| name) };
    let pooler =
        target.pooler_address(ctx).filter(|_| !declaration.login.needs_certificate && !resource.has_connection_limit());
    let address = pooler.clone().filter(|_| resource.settings.pooled).unwrap_or_else(|| target.address(ctx));
    let read_only = target.read_only_address(ctx);

    let mut data = BTreeMap::from([
        ("type", clients.binding_type.clone()),
        ("provider", "ashlar".into()),
        ("username", username.clone()),
        ("password", password.text.clone()),
        ("host", address.0.clone()),
        ("port", address.1.to_string()),
        ("uri", uris.uri(&address)),
        ("ro-host", read_only.0.clone()),
        ("ro-uri", uris.uri(&read_only)),
    ]);
    if let Some(database) = database {
        data.extend([("database", database.clone()), ("dbname", database.clone())]);
    }
    if !clients.jdbc_scheme.is_empty() {
        data.insert("jdbc-uri", uris.jdbc_uri(&address));
    }
    if let Some(pooler) = pooler {
        data.extend([
            ("pooler-uri", uris.uri(&pooler)),
            ("pooler-port", pooler.1.to_string()),
            ("pooler-host", pooler.0),
        ]);
    }

    let mut secret = Secret {
        metadata: resource.object.child(&key.name, labels([(label::MANAGED_BY, label::MANAGER)])),
        ..Default::default()
    };
    let issuer = target.component.spec.tls_config.as_ref().and_then(|tls| tls.issuer.as_ref());
    if declaration.login.needs_certificate && tls::is_ours(issuer) {
        secret = tls::issued_to_user(ctx, target.cluster, &key, &username)?.secret(secret.metadata, tls::USUAL_KEYS);
    } else if target.has_tls() {
        data.insert("ca.crt", authorities(ctx, target)?);
    }
    secret
        .data
        .get_or_insert_default()
        .extend(data.into_iter().map(|(key, text)| (key.into(), ByteString(text.into()))));
    let annotations = secret.metadata.annotations.get_or_insert_default();
    annotations.insert(annotation::PASSWORD_STATUS.into(), json_of(&password.status).to_string());
    secret.type_ = Some(format!("servicebinding.io/{}", clients.binding_type));
    Ok(secret)
}

/// A user whose first Database is missing keeps the name that its Secret has. Its application must not go on in
/// another.
fn database_name(ctx: &Context, resource: Resource, declaration: &Declaration) -> Option<String> {
    let Some(user) = resource.user else { return Some(declaration.database.as_ref()?.name.clone()) };
    let first = &user.spec.access.first()?.database;
    match declaration.access.iter().find(|access| access.holder.name == *first) {
        Some(access) => Some(access.database.clone()),
        None => accounts::text(live(ctx, resource).ok()??, "dbname").map(Into::into),
    }
}

/// The CA certificates of the database, and of its pooler if that has others.
fn authorities(ctx: &Context, target: Target) -> Result<String, Wait> {
    let of = |component: &dyn AnyObject| tls::authorities(ctx, component.namespace(), component.name());
    let missing = || target.cluster.key().wait(Reason::MissingValue, "it has no certificate yet");
    let own = of(target.component).ok_or_else(missing)?;
    Ok(match target.pooler().and_then(|pooler| of(pooler)).filter(|other| *other != own) {
        Some(other) => format!("{}\n{other}", own.trim_end()),
        None => own.into(),
    })
}

struct Uris<'a> {
    target: Target<'a>,
    username: &'a str,
    password: &'a str,
    database: &'a str,
}

impl Uris<'_> {
    fn escaped(&self) -> [String; 3] {
        [self.username, self.password, self.database].map(|text| utf8_percent_encode(text, ESCAPED).to_string())
    }

    fn uri(&self, (host, port): &Address) -> String {
        let [username, password, database] = self.escaped();
        let clients = self.target.clients;
        let has_tls = self.target.has_tls();
        let scheme = if has_tls && !clients.tls_scheme.is_empty() { &clients.tls_scheme } else { &clients.scheme };
        let path = if database.is_empty() { database } else { format!("/{database}") };
        let query = if has_tls && !clients.tls_parameter.is_empty() {
            format!("?{}", clients.tls_parameter)
        } else {
            String::new()
        };
        format!("{scheme}://{username}:{password}@{host}:{port}{path}{query}")
    }

    fn jdbc_uri(&self, (host, port): &Address) -> String {
        let [username, password, database] = self.escaped();
        let clients = self.target.clients;
        let tls = if self.target.has_tls() { format!("&{}", clients.jdbc_tls_parameter) } else { String::new() };
        format!("jdbc:{}://{host}:{port}/{database}?user={username}&password={password}{tls}", clients.jdbc_scheme)
    }
}
