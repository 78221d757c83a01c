//! Takes a login from the path in Vault that a manifest names.

use ashlar_api::{ObjectName, Reason, Wait, keys::annotation};
use ashlar_kinds::Key;
use ashlar_runtime::{
    Context,
    external::{Failure, Server},
};

use super::{Halt, Step};
use crate::vault::{Vault, VaultPath};

pub struct Login {
    pub username: String,
    pub password: String,
}

/// Halts until a poll has read the secret. `owner` is the object that names the path, and `field` is where a wait points.
///
/// Whoever writes `owner` also chooses the server that gets the login, so the secret must allow the owner's namespace.
pub fn read(ctx: &mut Context, owner: &Key, path: &str, field: &str) -> Step<Login> {
    let path = VaultPath::of_secret(path).map_err(|fault| {
        let wait = owner.invalid(format!("its path in Vault {fault}"));
        wait.with_remedy("Give a path of the form MOUNT/data/NAME, such as secret/data/rabbitmq.").at(field)
    })?;
    let object = ObjectName { kind: "Vault secret".into(), name: path.to_string(), ..Default::default() };
    let wait = |reason, message: &str, remedy: &str| {
        let wait = Wait { reason, object: object.clone(), message: message.into(), ..Default::default() };
        Halt::Wait(wait.with_remedy(remedy).at(field))
    };
    let secret = match ctx.observe(&Server::<Vault>::new(path), &()).ok_or(Halt::Reading)? {
        Ok(Some(secret)) => secret,
        Ok(None) => {
            return Err(wait(Reason::MissingObject, "it does not exist", "Write it to Vault, or correct the path."));
        }
        Err(Failure::Unreachable(cause)) => {
            let remedy = "Start or unseal Vault. If it refuses the login, bind the role to the operator's \
                          ServiceAccount. The address, the role and the CA are the installation's values under vault.";
            return Err(wait(Reason::VaultUnreachable, cause, remedy));
        }
        Err(Failure::Refused(cause) | Failure::Guarded(cause) | Failure::NotTaken(cause)) => {
            let remedy = "Correct the path, or give the operator's role in Vault a policy that may read it.";
            return Err(wait(Reason::VaultRefused, cause, remedy));
        }
    };
    let namespace = &owner.namespace;
    if !secret.allowed_namespaces.iter().any(|allowed| allowed == namespace || allowed == "*") {
        let remedy = format!(
            "If the users of {namespace} may know this login, list {namespace} in the secret's custom metadata {}. \
             Without that key, the installation's vault.allowedNamespaces decides.",
            annotation::ALLOWED_NAMESPACES
        );
        return Err(wait(Reason::NotAllowed, &format!("it does not allow namespace {namespace} to use it"), &remedy));
    }
    let remedy = "Add the key with vault kv patch. vault kv put drops the keys that it is not given.";
    let missing = |key| wait(Reason::MissingKey, &format!("it has no text under the key {key}"), remedy);
    let username = secret.username.as_deref().map(str::trim).filter(|name| !name.is_empty());
    Ok(Login {
        username: username.ok_or_else(|| missing("username"))?.into(),
        password: secret.password.clone().ok_or_else(|| missing("password"))?,
    })
}

/// Whether the wait is for Vault itself. It then says nothing about whether the secret or the broker is gone.
pub fn is_outage(wait: &Wait) -> bool {
    matches!(wait.reason, Reason::VaultUnreachable | Reason::VaultRefused)
}
