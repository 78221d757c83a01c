//! The accounts and the certificate that all shards of a sharding share.

use ashlar_api::{
    AccountOverride, Cluster, ComponentDefinition, PasswordSecret, ShardingDefinition, Wait,
    keys::{annotation, label},
    names,
};
use ashlar_kinds::{AnyObject, Key, Kind, Labels, labels};
use ashlar_runtime::Context;
use ashlar_shared::{
    accounts::{self, Account, PASSWORD},
    deletion,
    restore_request::RestoreRequest,
    tls,
};

use super::{Member, Members, layout::Wish, scope, teardown};

/// Keeps the shared Secrets. Returns the accounts as each shard is to have them.
pub fn share(
    ctx: &mut Context,
    cluster: &Cluster,
    wish: &Wish,
    sharding: &ShardingDefinition,
    definition: &ComponentDefinition,
    order: Option<&RestoreRequest>,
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
            restore_request: order.cloned(),
        };
        if !account.settings.is_some_and(|settings| settings.disabled) {
            let kept = keep(ctx, &account);
            ctx.attempt(kept.map_err(|wait| wait.at("systemAccounts")));
            let secret_ref = Some(PasswordSecret { name: account.secret, ..Default::default() });
            result.retain(|account| account.name != definition.name);
            result.push(AccountOverride { name: definition.name.clone(), secret_ref, ..Default::default() });
        }
    }
    result
}

/// Each shard has a certificate of its own. This one is for clients, who cannot know the shards' names.
pub fn share_certificate(ctx: &mut Context, cluster: &Cluster, wish: &Wish, sharding: &ShardingDefinition) {
    let name = names::shared_tls_secret(cluster.name(), &wish.name);
    let is_shared = sharding.spec.tls.as_ref().is_some_and(|tls| tls.shared);
    if is_shared && wish.component.tls && tls::is_ours(wish.component.issuer.as_ref()) {
        let own = labels([
            (label::MANAGED_BY, label::MANAGER),
            (label::INSTANCE, cluster.name()),
            (label::SHARDING, &wish.name),
        ]);
        let names = tls::service_names(ctx, cluster, &wish.name, Vec::new());
        let bundle = tls::issued(ctx, cluster, &name, tls::USUAL_KEYS, names);
        if let Some(bundle) = ctx.attempt(bundle) {
            ctx.apply(bundle.secret(cluster.child(&name, own), tls::USUAL_KEYS));
        }
    } else if let Some(stale) = ctx.get_any(&Key::new(Kind::Secret, cluster.namespace(), &name))
        && stale.is_owned_by(cluster)
        && stale.annotation(annotation::RENEW_AT).is_some()
    {
        ctx.delete(stale, None);
    }
}

fn keep(ctx: &mut Context, account: &Account) -> Result<(), Wait> {
    let secret = account.keep(ctx)?;
    let password = account.given(ctx)?.unwrap_or(accounts::require_text(secret, PASSWORD)?);
    accounts::store_password(ctx, secret, password, annotation::SECRET_REVISION);
    Ok(())
}

/// Removes the Secrets of members that are gone. Returns whether none is left to remove.
pub fn prune(ctx: &mut Context, cluster: &Cluster, members: &Members) -> bool {
    let mut secrets = deletion::owned(ctx, cluster, &scope(cluster), &[Kind::Secret]);
    let is_gone = |member: &Member| !member.is_wanted && member.live.is_empty();
    secrets.retain(|it| match tls::is_authority(*it) {
        true => members.values().all(is_gone),
        false => members.get(it.label(label::SHARDING)).is_none_or(is_gone),
    });
    for secret in &secrets {
        let sharding = secret.label(label::SHARDING);
        accounts::dispose(ctx, *secret, teardown::settings(cluster, sharding).is_some_and(|it| it.leaves_volumes()));
        ctx.wait(deletion::terminating(*secret));
    }
    secrets.is_empty()
}
