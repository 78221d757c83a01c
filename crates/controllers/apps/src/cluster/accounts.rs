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

use super::{ComponentGroup, ComponentGroups, layout::DesiredComponent, scope, teardown};

/// Writes the shared Secrets. Returns the account overrides that point each shard to them.
pub fn share(
    ctx: &mut Context,
    cluster: &Cluster,
    desired: &DesiredComponent,
    sharding: &ShardingDefinition,
    definition: &ComponentDefinition,
    request: Option<&RestoreRequest>,
) -> Vec<AccountOverride> {
    let given = &desired.component.settings.system_accounts;
    let mut result = given.clone();
    let is_shared =
        |name: &str| sharding.spec.system_accounts.iter().any(|account| account.shared && account.name == name);
    for definition in definition.spec.system_accounts.iter().filter(|account| is_shared(&account.name)) {
        let account = Account {
            definition,
            settings: given.iter().find(|account| account.name == definition.name),
            owner: cluster,
            secret: names::shared_account_secret(cluster.name(), &desired.name, &definition.name),
            labels: labels([
                (label::MANAGED_BY, label::MANAGER),
                (label::INSTANCE, cluster.name()),
                (label::SHARDING, &desired.name),
            ]),
            annotations: Labels::new(),
            is_retained: desired.component.settings.leaves_volumes(),
            restore_request: request.cloned(),
        };
        if !account.settings.is_some_and(|settings| settings.disabled) {
            let kept = ensure_secret(ctx, &account);
            ctx.attempt(kept.map_err(|wait| wait.at("systemAccounts")));
            let secret_ref = Some(PasswordSecret { name: account.secret, ..Default::default() });
            result.retain(|account| account.name != definition.name);
            result.push(AccountOverride { name: definition.name.clone(), secret_ref, ..Default::default() });
        }
    }
    result
}

/// Writes the sharding's certificate, for clients that cannot know the shards' names. Each shard also has its own.
pub fn share_certificate(
    ctx: &mut Context,
    cluster: &Cluster,
    desired: &DesiredComponent,
    sharding: &ShardingDefinition,
) {
    let name = names::shared_tls_secret(cluster.name(), &desired.name);
    let is_shared = sharding.spec.tls.as_ref().is_some_and(|tls| tls.shared);
    if is_shared && desired.component.tls && tls::is_ours(desired.component.issuer.as_ref()) {
        let own = labels([
            (label::MANAGED_BY, label::MANAGER),
            (label::INSTANCE, cluster.name()),
            (label::SHARDING, &desired.name),
        ]);
        let names = tls::service_names(ctx, cluster, &desired.name, Vec::new());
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

fn ensure_secret(ctx: &mut Context, account: &Account) -> Result<(), Wait> {
    let secret = account.keep(ctx)?;
    let password = account.given(ctx)?.unwrap_or(accounts::require_text(secret, PASSWORD)?);
    accounts::store_password(ctx, secret, password, annotation::SECRET_REVISION);
    Ok(())
}

/// Deletes the Secrets of components that are gone. Returns whether none is left to delete.
pub fn prune(ctx: &mut Context, cluster: &Cluster, groups: &ComponentGroups) -> bool {
    let mut secrets = deletion::owned(ctx, cluster, &scope(cluster), &[Kind::Secret]);
    let is_gone = |group: &ComponentGroup| !group.is_wanted && group.live.is_empty();
    let is_asked_for = cluster.spec.connection_credential.is_some();
    secrets.retain(|secret| {
        if tls::is_authority(*secret) {
            groups.values().all(is_gone)
        } else if secret.name() == names::connection_secret(cluster.name()) {
            // One that KubeBlocks made stays for as long as its Cluster, since applications may read it.
            let component = accounts::connection_component(ctx, cluster).filter(|_| !is_asked_for);
            component.is_some_and(|name| groups.get(&name).is_none_or(is_gone)) || !deletion::lives_on(cluster)
        } else {
            groups.get(secret.label(label::SHARDING)).is_none_or(is_gone)
        }
    });
    for secret in &secrets {
        let sharding = secret.label(label::SHARDING);
        accounts::dispose(
            ctx,
            *secret,
            teardown::settings(cluster, sharding).is_some_and(|settings| settings.leaves_volumes()),
        );
        ctx.wait(deletion::terminating(*secret));
    }
    secrets.is_empty()
}
