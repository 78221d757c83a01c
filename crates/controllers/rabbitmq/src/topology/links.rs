//! The parameters of federations, shovels and schema replication.

use ashlar_api::{
    Wait,
    topology::{FederationSpec, LocalName, SchemaReplicationSpec, ShovelSpec},
};
use ashlar_kinds::json_of;
use heck::ToKebabCase;
use k8s_openapi::api::core::v1::Secret;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Session, Step,
    reference::{secret_value, trimmed_value},
    vault_login::{self, Login},
};

fn secret<'a>(session: &Session<'_, 'a>, name: &LocalName) -> Result<&'a Secret, Wait> {
    session.ctx.require(session.resource.object.namespace(), &name.name)
}

fn list(text: &str) -> Value {
    text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect()
}

/// The settings with the broker's kebab-case names. Zeros and empty tables mean "not set", and are left out.
fn parameter(settings: &impl Serialize) -> Value {
    let settings = json_of(settings);
    let given = settings.as_object().into_iter().flatten().filter(|(_, value)| **value != 0 && **value != json!({}));
    given.map(|(name, value)| (name.to_kebab_case(), value.clone())).collect()
}

pub fn federation(session: &Session, spec: &FederationSpec) -> Result<Value, Wait> {
    let mut value = parameter(&spec.settings);
    value["uri"] = list(trimmed_value(secret(session, &spec.uri_secret)?, "uri")?);
    Ok(value)
}

pub fn shovel(session: &Session, spec: &ShovelSpec) -> Result<Value, Wait> {
    let mut value = parameter(&spec.settings);
    let secret = secret(session, &spec.uri_secret)?;
    value["src-uri"] = list(trimmed_value(secret, "srcUri")?);
    value["dest-uri"] = list(trimmed_value(secret, "destUri")?);
    for (name, text) in
        [("delete-after", &spec.settings.delete_after), ("src-delete-after", &spec.settings.src_delete_after)]
    {
        if let Ok(count) = text.trim().parse::<i64>() {
            value[name] = count.into();
        }
    }
    Ok(value)
}

/// Whether the shovel deletes itself when it has finished.
pub fn deletes_itself(spec: &ShovelSpec) -> bool {
    [&spec.settings.delete_after, &spec.settings.src_delete_after]
        .iter()
        .any(|setting| !matches!(setting.as_str(), "" | "never"))
}

pub fn schema_replication(session: &mut Session, spec: &SchemaReplicationSpec) -> Step<Value> {
    let vault = spec.secret_backend.as_ref().and_then(|backend| backend.vault.as_ref());
    let (login, endpoints) = match vault {
        Some(_) if spec.endpoints.is_empty() => {
            return Err(session.resource.invalid("endpoints", "secretBackend.vault needs endpoints").into());
        }
        Some(vault) => {
            let owner = session.resource.object.key();
            let field = "spec.secretBackend.vault.secretPath";
            (vault_login::read(session.ctx, &owner, &vault.secret_path, field)?, list(&spec.endpoints))
        }
        None => upstream_from_secret(session, spec).map_err(|wait| wait.at("spec.upstreamSecret"))?,
    };
    Ok(json!({"username": login.username, "password": login.password, "endpoints": endpoints}))
}

/// The login and the endpoints.
fn upstream_from_secret(session: &Session, spec: &SchemaReplicationSpec) -> Result<(Login, Value), Wait> {
    let missing = || session.resource.invalid("upstreamSecret", "it needs upstreamSecret");
    let secret = secret(session, spec.upstream_secret.as_ref().ok_or_else(missing)?)?;
    let endpoints = if spec.endpoints.is_empty() { trimmed_value(secret, "endpoints")? } else { &spec.endpoints };
    let username = trimmed_value(secret, "username")?.into();
    Ok((Login { username, password: secret_value(secret, "password")?.into() }, list(endpoints)))
}
