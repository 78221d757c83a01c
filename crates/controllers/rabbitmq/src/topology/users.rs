//! The names and passwords of Users, and the User that a permission refers to.

use ashlar_api::{
    Reason, Wait,
    keys::label,
    names,
    topology::{LocalName, User, UserSpec},
};
use ashlar_kinds::{AnyObject, labels};
use ashlar_shared::accounts::text;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use k8s_openapi::{
    ByteString,
    api::core::v1::Secret,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use serde_json::json;

use super::{
    Halt, Session, Step,
    reference::{secret_value, trimmed_value},
};
use crate::broker::{Credential, SHA512};

const RANDOM_BYTES: usize = 24;

/// Does not block the owner's deletion, because that needs a permission which OpenShift does not grant.
fn as_owner(object: &dyn AnyObject) -> OwnerReference {
    OwnerReference { block_owner_deletion: Some(false), ..object.as_owner() }
}

pub fn credentials(session: &mut Session, spec: &UserSpec) -> Step<(String, Credential)> {
    let at_field = |wait: Wait| wait.at("spec.importCredentialsSecret");
    let secret = match &spec.import_credentials_secret {
        None => generated(session, None)?,
        Some(LocalName { name }) => {
            let imported: &Secret = session.ctx.require(session.resource.object.namespace(), name).map_err(at_field)?;
            let username = trimmed_value(imported, "username").map_err(at_field)?;
            let has_password = text(imported, "passwordHash").or(text(imported, "password")).is_some();
            if has_password { imported } else { generated(session, Some(username))? }
        }
    };
    let credential = match text(secret, "passwordHash") {
        Some(hash) => Credential::Hash { algorithm: SHA512.into(), hash: hash.split_whitespace().collect() },
        None => Credential::Password(secret_value(secret, "password")?.into()),
    };
    let username = trimmed_value(secret, "username")?;
    session
        .resource
        .check_name("username", username)
        .map_err(|wait| secret.key().invalid(wait.message).with_remedy("Correct it."))?;
    session.status.credentials = Some(LocalName { name: secret.name().into() });
    Ok((username.into(), credential))
}

/// The User's generated Secret. Its contents are never overwritten, except by an imported username.
fn generated<'a>(session: &mut Session<'_, 'a>, imported: Option<&str>) -> Step<&'a Secret> {
    let ctx = &mut *session.ctx;
    let user = session.resource.object;
    let status = &*session.status;
    let name = names::user_secret(user.name());
    let random = |purpose| BASE64_URL_SAFE.encode(&ctx.random(purpose)[..RANDOM_BYTES]);
    // If the Secret is lost, the user gets a new password but keeps its name, and so its manually granted permissions.
    let was_generated =
        status.credentials.as_ref().is_some_and(|credentials| credentials.name == name) && !status.username.is_empty();
    let username =
        imported.or(was_generated.then_some(&status.username)).map_or_else(|| random("username"), Into::into);
    let data = [("username", username), ("password", random("password"))];

    let Some(secret) = ctx.get::<Secret>(user.namespace(), &name) else {
        let own = labels([(label::TOPOLOGY_SECRET, "true"), (label::MANAGED_BY, label::MANAGER)]);
        let metadata = ObjectMeta { owner_references: Some(vec![as_owner(user)]), ..user.child(&name, own) };
        let data = data.map(|(key, value)| (key.to_owned(), ByteString(value.into())));
        ctx.create(
            &Secret { metadata, data: Some(data.into()), type_: Some("Opaque".into()), ..Default::default() },
            None,
        );
        return Err(Halt::Acting);
    };
    if secret.controller().is_some_and(|owner| owner.kind == "User" && owner.uid != user.uid()) {
        return Err(secret
            .key()
            .wait(Reason::Terminating, "it belongs to an earlier User of the same name, and goes with it")
            .into());
    }
    let is_due = |(key, value): &&(&str, String)| match *key {
        "username" => trimmed_value(secret, key).map_or(true, |current| imported.is_some() && current != value),
        _ => text(secret, key).or(text(secret, "passwordHash")).is_none(),
    };
    let due: serde_json::Map<_, _> = data
        .iter()
        .filter(is_due)
        .map(|(key, value)| (key.to_string(), BASE64_STANDARD.encode(value).into()))
        .collect();
    if due.is_empty() {
        return Ok(secret);
    }
    ctx.patch_if_unchanged(secret, json!({"data": due}));
    Err(Halt::Acting)
}

/// The username that a permission is for. A referenced User becomes the permission's owner, so both are deleted together.
pub fn grantee(session: &mut Session) -> Step<String> {
    let ctx = &mut *session.ctx;
    let object = session.resource.object;
    let (name, reference) = session.resource.grantee().unwrap_or_default();
    let user: Option<&User> = reference
        .map(|reference| ctx.require(object.namespace(), &reference.name))
        .transpose()
        .map_err(|wait| wait.at("spec.userReference"))?;
    let owner = object.controller();
    let is_ours_to_set = session.resource.grantee().is_some() && owner.is_none_or(|owner| owner.kind == "User");
    if is_ours_to_set && owner.map(|owner| owner.uid.as_str()) != user.map(AnyObject::uid) {
        let others = object.metadata().owner_references.iter().flatten().filter(|owner| owner.controller != Some(true));
        let owners: Vec<_> = others.cloned().chain(user.map(|user| as_owner(user))).collect();
        ctx.patch_if_unchanged(object, json!({"metadata": {"ownerReferences": owners}}));
        return Err(Halt::Acting);
    }
    let Some(user) = user else { return Ok(name.into()) };
    match &user.status {
        Some(status) if !status.username.is_empty() => Ok(status.username.clone()),
        status => {
            let cause = status.as_ref().and_then(|status| status.waits.first()).cloned();
            Err(cause
                .unwrap_or_else(|| user.key().wait(Reason::Predecessor, "it has no username yet"))
                .at("spec.userReference")
                .into())
        }
    }
}
