//! The accounts and the certificate that all shards of a sharding share.

use ashlar_api::{
    AccountOverride, Cluster, ComponentDefinition, PasswordSecret, ShardingDefinition, Wait,
    keys::{annotation, label},
    names,
};

use super::{Member, Members, layout::Wish, scope, teardown};
use crate::{
    AnyObject, Key, Kind,
    accounts::{self, Account, PASSWORD},
    backup::restore::Order,
    deletion,
    kind::{Labels, labels},
    pass::Pass,
    tls,
};

/// Keeps the shared Secrets. Returns the accounts as each shard is to have them.
pub fn share(
    pass: &mut Pass,
    cluster: &Cluster,
    wish: &Wish,
    sharding: &ShardingDefinition,
    definition: &ComponentDefinition,
    order: Option<&Order>,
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
            order: order.cloned(),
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

/// Each shard has a certificate of its own. This one is for clients, who cannot know the shards' names.
pub fn share_certificate(pass: &mut Pass, cluster: &Cluster, wish: &Wish, sharding: &ShardingDefinition) {
    let name = names::shared_tls_secret(cluster.name(), &wish.name);
    let is_shared = sharding.spec.tls.as_ref().is_some_and(|tls| tls.shared);
    if is_shared && wish.component.tls && tls::is_ours(wish.component.issuer.as_ref()) {
        let own = labels([
            (label::MANAGED_BY, label::MANAGER),
            (label::INSTANCE, cluster.name()),
            (label::SHARDING, &wish.name),
        ]);
        let names = tls::service_names(pass, cluster, &wish.name, Vec::new());
        let bundle = tls::issued(pass, cluster, &name, tls::USUAL_KEYS, names);
        if let Some(bundle) = pass.attempt(bundle) {
            pass.keep(bundle.secret(cluster.child(&name, own), tls::USUAL_KEYS));
        }
    } else if let Some(stale) = pass.get_any(&Key::new(Kind::Secret, cluster.namespace(), &name))
        && stale.is_owned_by(cluster)
        && stale.annotation(annotation::RENEW_AT).is_some()
    {
        pass.delete(stale, None);
    }
}

fn keep(pass: &mut Pass, account: &Account) -> Result<(), Wait> {
    let secret = account.keep(pass)?;
    let password = account.given(pass)?.unwrap_or(accounts::require_text(secret, PASSWORD)?);
    accounts::store_password(pass, secret, password, annotation::SECRET_REVISION);
    Ok(())
}

/// Removes the Secrets of members that are gone. Returns whether none is left to remove.
pub fn prune(pass: &mut Pass, cluster: &Cluster, members: &Members) -> bool {
    let mut secrets = deletion::owned(pass, cluster, &scope(cluster), &[Kind::Secret]);
    let is_gone = |member: &Member| !member.is_wanted && member.live.is_empty();
    secrets.retain(|it| match tls::is_authority(*it) {
        true => members.values().all(is_gone),
        false => members.get(it.label(label::SHARDING)).is_none_or(is_gone),
    });
    for secret in &secrets {
        let sharding = secret.label(label::SHARDING);
        accounts::dispose(pass, *secret, teardown::settings(cluster, sharding).is_some_and(|it| it.leaves_volumes()));
        pass.wait(deletion::terminating(*secret));
    }
    secrets.is_empty()
}
