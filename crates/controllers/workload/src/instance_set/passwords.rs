//! The passwords that a driver keeps in its engine, whatever clients do to the accounts.

use std::collections::BTreeMap;

use ashlar_api::{
    InstanceSet,
    keys::{annotation, label},
    names,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{
    accounts::{self, PASSWORD},
    index,
};
use k8s_openapi::api::core::v1::Secret;

/// The passwords that the engine has been given, by account. Empty unless the operator decides the engine's failovers.
pub fn of_accounts(ctx: &Context, set: &InstanceSet) -> BTreeMap<String, String> {
    if set.spec.agent.as_ref().is_none_or(|agent| agent.failover.is_none()) {
        return BTreeMap::new();
    }
    let entry = |secret: &Secret| {
        let account = secret.label(label::ACCOUNT);
        let is_applied = [annotation::APPLIED_PASSWORD, annotation::ACCOUNT_PROVISIONED]
            .iter()
            .any(|name| secret.annotation(name).is_some());
        let password = accounts::text(secret, PASSWORD)?;
        (is_applied && secret.name() == names::account_secret(set.name(), account))
            .then(|| (account.into(), password.into()))
    };
    ctx.list::<Secret>(&index::component(set.namespace(), set.name())).into_iter().filter_map(entry).collect()
}
