//! Accounts that all shards of a sharding share.

use ashlar_api::{
    AccountOverride, Cluster, ComponentDefinition, PasswordSecret, ShardingDefinition, Wait,
    keys::{annotation, label},
    names,
};

use super::{Members, layout::Wish, scope, teardown};
use crate::{
    AnyObject, Kind,
    accounts::{self, Account, PASSWORD},
    deletion,
    kind::{Labels, labels},
    pass::Pass,
};

/// Keeps the shared Secrets. Returns the accounts as each shard is to have them.
pub fn share(
    pass: &mut Pass,
    cluster: &Cluster,
    wish: &Wish,
    sharding: &ShardingDefinition,
    definition: &ComponentDefinition,
) -> Vec<AccountOverride> {
    let given = &wish.component.settings.system_accounts;
    let mut result = given.clone();
    let is_shared = |name: &str| sharding.spec.system_accounts.iter().any(|it| it.shared && it.name == name);
    for definition in definition.spec.system_accounts.iter().filter(|account| is_shared(&account.name)) {
        let account = Account {
            definition,
            settings: given.iter().find(|account| account.name == definition.name),
            owner: cluster,
            secret: names::shared_account_secret(cluster.name(), &wish.name, &definition.name),
            labels: labels([
                (label::MANAGED_BY, label::MANAGER),
                (label::INSTANCE, cluster.name()),
                (label::SHARDING, &wish.name),
            ]),
            annotations: Labels::new(),
            is_retained: wish.component.settings.leaves_volumes(),
        };
        if !account.settings.is_some_and(|settings| settings.disabled) {
            let kept = keep(pass, &account);
            pass.attempt(kept.map_err(|wait| wait.at("systemAccounts")));
            let secret_ref = Some(PasswordSecret { name: account.secret, ..Default::default() });
            result.retain(|account| account.name != definition.name);
            result.push(AccountOverride { name: definition.name.clone(), secret_ref, ..Default::default() });
        }
    }
    result
}

fn keep(pass: &mut Pass, account: &Account) -> Result<(), Wait> {
    let secret = account.keep(pass)?;
    let password = account.given(pass)?.unwrap_or(accounts::require_text(secret, PASSWORD)?);
    accounts::store_password(pass, secret, password, annotation::SECRET_REVISION);
    Ok(())
}

/// Removes the Secrets of shardings that are gone. Returns whether none is left to remove.
pub fn prune(pass: &mut Pass, cluster: &Cluster, members: &Members) -> bool {
    let mut secrets = deletion::owned(pass, cluster, &scope(cluster), &[Kind::Secret]);
    secrets.retain(|it| members.get(it.label(label::SHARDING)).is_none_or(|it| !it.is_wanted && it.live.is_empty()));
    for secret in &secrets {
        let sharding = secret.label(label::SHARDING);
        accounts::dispose(pass, *secret, teardown::settings(cluster, sharding).is_some_and(|it| it.leaves_volumes()));
        pass.wait(deletion::terminating(*secret));
    }
    secrets.is_empty()
}
