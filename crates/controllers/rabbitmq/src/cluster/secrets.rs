//! The Secrets of a RabbitmqCluster: its default user, its Erlang cookie and its certificate.

use std::collections::BTreeMap;

use ashlar_api::{
    Reason, Wait, names,
    topology::server::{self, LOGIN_FILE, PASSWORD_SETTING, USER_SETTING},
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::accounts::{self, PASSWORD, USERNAME, text};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use super::{Broker, Ignored};
use crate::spec::vault_user_path;

pub const COOKIE_KEY: &str = ".erlang.cookie";
/// The `field` of the waits for a certificate.
pub const TLS_FIELD: &str = "spec.tls";
const DEFAULT_USER: &str = "default-user";
/// All but the unreserved characters of a URI.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

type Data = BTreeMap<String, String>;

/// The Secret with the default user. None if Vault has that user.
pub fn login_secret(broker: &Broker) -> Option<String> {
    if vault_user_path(broker.spec).is_some() {
        return None;
    }
    Some(external(broker).map_or_else(|| broker.name_of(DEFAULT_USER), Into::into))
}

fn external<'a>(broker: &Broker<'a>) -> Option<&'a str> {
    let name = &broker.spec.secret_backend.as_ref()?.external_secret.as_ref()?.name;
    (!name.is_empty()).then_some(name)
}

/// The Secrets with the certificate and its authority, each with the keys that are mounted.
pub fn of_tls<'b>(broker: &'b Broker) -> impl Iterator<Item = (&'b str, &'static [&'static str])> {
    let tls = &broker.tls;
    let all: [(&str, &[&str]); 2] = [(&tls.secret_name, &["tls.crt", "tls.key"]), (&tls.ca_secret_name, &["ca.crt"])];
    all.into_iter().filter(|(name, _)| !name.is_empty() && !tls.secret_name.is_empty())
}

/// Succeeds once pods would find all that they need in the Secrets.
pub fn ensure(ctx: &mut Context, broker: &Broker, ignored: &mut Ignored) -> Result<(), Wait> {
    let cookie = ensure_cookie(ctx, broker);
    let login = login_secret(broker).map(|name| ensure_login(ctx, broker, &name)).transpose();
    for (name, keys) in of_tls(broker) {
        let secret = ctx.require::<Secret>(broker.namespace(), name).map_err(|wait| wait.at(TLS_FIELD))?;
        for key in keys {
            accounts::require_text(secret, key).map_err(|wait| wait.at(TLS_FIELD))?;
        }
    }
    let login = login?;
    for (setting, value) in [USER_SETTING, PASSWORD_SETTING].into_iter().zip(login.unwrap_or_default()) {
        if server::setting(&broker.config.additional_config, setting).is_some_and(|given| given != value) {
            ignored.push(format!("rabbitmq.additionalConfig: {setting} only fills a new Secret; change the Secret"));
        }
    }
    cookie
}

fn random(ctx: &Context, purpose: &str, length: usize) -> String {
    // A leading dash would read as an option on a command line.
    let text = BASE64_URL_SAFE_NO_PAD.encode(ctx.random(purpose)).replace(['-', '_'], "x");
    text.chars().take(length).collect()
}

fn create(ctx: &mut Context, broker: &Broker, name: &str, data: Data) -> Wait {
    let data = Some(data.into_iter().map(|(key, text)| (key, ByteString(text.into()))).collect());
    ctx.create(&Secret { metadata: broker.child(name), data, ..Default::default() }, None);
    Key::new(Kind::Secret, broker.namespace(), name).wait(Reason::Reconciling, "it is being created")
}

/// A Secret of an earlier RabbitmqCluster of this name is about to be deleted with it.
fn check_owner(ctx: &Context, broker: &Broker, secret: &Secret) -> Result<(), Wait> {
    let is_of_broker = secret.controller().is_some_and(|owner| owner.kind == Kind::RabbitmqCluster.name());
    if is_of_broker { ctx.check_ownership(secret, Some(&broker.object.as_owner())) } else { Ok(()) }
}

/// A cookie that was deleted comes back from the component's account, so that no node is shut out.
fn ensure_cookie(ctx: &mut Context, broker: &Broker) -> Result<(), Wait> {
    let name = broker.name_of(server::COOKIE_ACCOUNT);
    if let Some(live) = ctx.get::<Secret>(broker.namespace(), &name) {
        return check_owner(ctx, broker, live);
    }
    let account = names::account_secret(&broker.name_of(server::COMPONENT), server::COOKIE_ACCOUNT);
    let kept = ctx.get(broker.namespace(), &account).and_then(|account| text(account, PASSWORD));
    let cookie = kept.map_or_else(|| random(ctx, "cookie", 32), Into::into);
    Err(create(ctx, broker, &name, [(COOKIE_KEY.into(), cookie)].into()))
}

/// Returns the user and the password.
fn ensure_login<'a>(ctx: &mut Context<'a>, broker: &Broker, name: &str) -> Result<[&'a str; 2], Wait> {
    if external(broker).is_some() {
        let secret = ctx.require(broker.namespace(), name).map_err(|wait| wait.at("spec.secretBackend"))?;
        return login_in_file(secret);
    }
    let Some(live) = ctx.get::<Secret>(broker.namespace(), name) else {
        let given =
            |setting| server::setting(&broker.config.additional_config, setting).filter(|text| !text.is_empty());
        let user = given(USER_SETTING).map_or_else(|| format!("default_user_{}", random(ctx, "user", 19)), Into::into);
        let password = given(PASSWORD_SETTING).map_or_else(|| random(ctx, "password", 32), Into::into);
        return Err(create(ctx, broker, name, login_data(broker, [&user, &password])));
    };
    check_owner(ctx, broker, live)?;
    // Another controller would undo each edit of its Secret.
    if live.controller().is_some() && !live.is_owned_by(broker.object) {
        return login_in_file(live);
    }
    let login = match text(live, USERNAME).zip(text(live, PASSWORD)) {
        Some((user, password)) => [user, password].map(|text| text.trim_end_matches(['\r', '\n'])),
        None => login_in_file(live)?,
    };
    if login.iter().any(|text| text.is_empty() || text.contains(char::is_control)) {
        let wait = live.key().invalid("its username or password is empty, or holds a control character");
        return Err(wait.with_remedy("Correct the Secret."));
    }
    update(ctx, broker, live, login_data(broker, login));
    Ok(login)
}

fn login_in_file(secret: &Secret) -> Result<[&str; 2], Wait> {
    let file = accounts::require_text(secret, LOGIN_FILE)?;
    let found = server::setting(file, USER_SETTING).zip(server::setting(file, PASSWORD_SETTING));
    found.map(Into::into).ok_or_else(|| {
        let message = format!("its key {LOGIN_FILE} does not set {USER_SETTING} and {PASSWORD_SETTING}");
        secret.key().wait(Reason::MissingKey, message).with_remedy("Add a line `name = value` for each.")
    })
}

fn port_key(listener: &server::Listener) -> String {
    format!("{}-port", listener.plain.name)
}

fn login_data(broker: &Broker, [user, password]: [&str; 2]) -> Data {
    let port = |listener: server::Listener| if broker.has_tls() { listener.tls } else { listener.plain };
    let amqp = port(server::AMQP);
    let host = format!("{}.{}.svc", broker.name(), broker.namespace());
    let escaped = [user, password].map(|text| utf8_percent_encode(text, ESCAPED).to_string()).join(":");
    let fixed = [
        (USERNAME, user.into()),
        (PASSWORD, password.into()),
        (LOGIN_FILE, server::line(USER_SETTING, user) + &server::line(PASSWORD_SETTING, password)),
        ("connection_string", format!("{}://{escaped}@{host}:{}/", amqp.name, amqp.number)),
        ("host", host),
        ("port", amqp.number.to_string()),
        ("provider", "rabbitmq".into()),
        ("type", "rabbitmq".into()),
    ];
    let ports = broker.plugin_listeners().map(|listener| (port_key(&listener), port(listener).number.to_string()));
    fixed.into_iter().map(|(key, text)| (key.to_owned(), text)).chain(ports).collect()
}

/// Writes only if the Secret is unchanged, so that a password that the user has just set is never put back.
fn update(ctx: &mut Context, broker: &Broker, live: &Secret, wanted: Data) {
    let unused = server::PLUGINS.iter().chain([&server::WEB_AMQP]).map(|listener| (port_key(listener), None));
    let mut data = BTreeMap::from_iter(unused.chain(wanted.into_iter().map(|(key, text)| (key, Some(text)))));
    data.retain(|key, wanted| text(live, key) != wanted.as_deref());
    let metadata = if live.is_owned_by(broker.object) { broker.child(live.name()) } else { Default::default() };
    let mut labels = metadata.labels.unwrap_or_default();
    labels.retain(|key, value| live.label(key) != value);
    let mut annotations = metadata.annotations.unwrap_or_default();
    annotations.retain(|key, value| live.annotation(key) != Some(value));
    if !(data.is_empty() && labels.is_empty() && annotations.is_empty()) {
        let data =
            BTreeMap::from_iter(data.into_iter().map(|(key, text)| (key, text.map(|text| ByteString(text.into())))));
        ctx.patch_if_unchanged(live, json!({"metadata": {"labels": labels, "annotations": annotations}, "data": data}));
    }
}
