//! Which password a login has, and when it gets the next.
//!
//! A generated password is derived from the operator's key, the object's UID and the number of changes. So a new one
//! needs no place of its own until the engine has it, and a deleted Secret comes back with the password that it had.

use ashlar_api::{ClientFeature, Wait, database::PasswordStatus, keys::annotation};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{
    accounts::{self, PASSWORD},
    period,
};
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::Time};

use crate::{Resource, target::Target};

const DEFAULT_GRACE_SECONDS: i64 = 24 * 3600;
const MIN_INTERVAL_SECONDS: i64 = 60;

pub struct Password {
    pub text: String,
    pub status: PasswordStatus,
    /// The password before this one is still valid.
    pub keeps_previous: bool,
}

/// The password that the engine is to have. The Secret gets it afterwards.
pub fn desired(
    ctx: &mut Context,
    resource: Resource,
    target: Target,
    secret: Option<&Secret>,
) -> Result<Password, Wait> {
    let rotation = resource.settings.rotation.as_ref();
    let revision = rotation.and_then(|rotation| rotation.revision);
    let seconds = |field: &str, text: &str| {
        let invalid = |fault: period::InvalidPeriod| {
            resource.object.key().invalid(fault.to_string()).at(format!("spec.rotation.{field}"))
        };
        period::parse(text).map(|period| period.map(|period| period.as_secs())).map_err(invalid)
    };
    let interval = seconds("interval", rotation.map_or("", |rotation| &rotation.interval))?;
    if interval.is_some_and(|interval| interval < MIN_INTERVAL_SECONDS) {
        return Err(resource.object.key().invalid("its interval is shorter than 1m").at("spec.rotation.interval"));
    }
    let grace = match rotation.map(|rotation| rotation.grace_period.trim()) {
        None => 0,
        Some("") => DEFAULT_GRACE_SECONDS,
        Some(text) => seconds("gracePeriod", text)?.unwrap_or(0),
    };

    let now = Some(Time(Timestamp::from_second(ctx.now().as_second()).unwrap_or_default()));
    let recorded = secret.and_then(|secret| serde_json::from_str(secret.annotation(annotation::PASSWORD_STATUS)?).ok());
    let recorded: Option<PasswordStatus> = recorded.or_else(|| resource.status?.password.clone());
    let old = recorded.unwrap_or(PasswordStatus { changed_at: now.clone(), revision, ..Default::default() });
    let changed_at = old.changed_at.as_ref().map_or(Timestamp::MIN, |time| time.0);
    let derive = |ctx: &Context, changes: i64| {
        accounts::derive_password(ctx.settings().authority.derive_key(&("password", resource.object.uid(), changes)))
    };
    let held = secret.and_then(|secret| Some((secret, accounts::text(secret, PASSWORD)?)));
    let next = old.changes.saturating_add(1);
    let (text, is_new) = match given(ctx, resource)? {
        Some(given) => (given.to_owned(), held.is_some_and(|(_, held)| held != given)),
        None if (revision.is_some() && revision != old.revision)
            || interval.is_some_and(|interval| ctx.has_elapsed(changed_at, interval)) =>
        {
            (derive(ctx, next), true)
        }
        // Users may put a password of their own into the Secret.
        None => match held {
            Some((secret, held)) => (accounts::check_password(secret, resource.login, held)?.to_owned(), false),
            None => (derive(ctx, old.changes), false),
        },
    };
    if !is_new {
        let keeps_previous = old.changes > 0 && !ctx.has_elapsed(changed_at, grace);
        return Ok(Password { text, status: old, keeps_previous });
    }
    let alternates = rotation.is_some() && target.has(ClientFeature::AlternateLogins);
    let status = PasswordStatus {
        alternate: old.alternate != alternates,
        changed_at: now,
        changes: next,
        revision: revision.or(old.revision),
    };
    // With no grace period at all, clients would still fail until the Secret has the new password.
    Ok(Password { text, status, keeps_previous: rotation.is_some() })
}

fn given<'a>(ctx: &Context<'a>, resource: Resource) -> Result<Option<&'a str>, Wait> {
    let Some(reference) = &resource.settings.password_secret_ref else { return Ok(None) };
    let read = || {
        let secret = ctx.require::<Secret>(resource.object.namespace(), &reference.name)?;
        let password =
            accounts::require_text(secret, if reference.key.is_empty() { PASSWORD } else { &reference.key })?;
        accounts::check_password(secret, resource.login, password)
    };
    read().map(Some).map_err(|wait: Wait| wait.at("spec.passwordSecretRef"))
}
