//! Reads the passwords that were saved beside a Backup.

use ashlar_api::{Reason, Wait, backup::Backup, names::backup_accounts};
use ashlar_kinds::{AnyObject, Key, Kind, Labels};
use ashlar_runtime::Context;
use k8s_openapi::api::core::v1::Secret;

use super::text;
use crate::restore_request::RestoreRequest;

/// The passwords that were saved with a Backup, under the keys `TARGET.ACCOUNT`.
pub fn saved(ctx: &Context, backup: &Backup) -> Option<Labels> {
    let secret = ctx
        .get::<Secret>(backup.namespace(), &backup_accounts(backup.name()))
        .filter(|secret| secret.is_owned_by(backup))?;
    let keys = secret.data.iter().flat_map(|data| data.keys());
    Some(keys.filter_map(|key| Some((key.clone(), text(secret, key)?.into()))).collect())
}

/// The password that an account has in the data that is being restored. None if the backup knew no such account.
pub fn inherited_password(ctx: &Context, request: &RestoreRequest, account: &str) -> Result<Option<String>, Wait> {
    let backup = ctx.require::<Backup>(&request.namespace, &request.name)?;
    let missing = || {
        let key = Key::new(Kind::Secret, backup.namespace(), &backup_accounts(backup.name()));
        let wait = key.wait(Reason::MissingObject, "it is to hold the passwords of the backup, and does not exist");
        wait.with_remedy(format!("Give account {account} its old password, with a secretRef."))
    };
    Ok(saved(ctx, backup).ok_or_else(missing)?.remove(&format!("{}.{account}", request.target)))
}
