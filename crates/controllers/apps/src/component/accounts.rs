//! A Component's accounts. An account's Secret holds the engine's current password, and a `secretRef` holds the desired
//! one. A new password is set in the engine first, and stored in the Secret afterwards.

use ashlar_api::{
    Reason, SystemAccount, Wait,
    keys::{annotation, label},
    names,
};
use ashlar_kinds::{AnyObject, labels};
use ashlar_runtime::Context;
use ashlar_shared::{
    accounts::{self, Account, PASSWORD},
    deletion,
    precondition::Precondition,
    restore_request::RestoreRequest,
};
use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::{ResolvedComponent, actions};

fn all<'a>(resolved: &ResolvedComponent<'a>) -> Vec<Account<'a>> {
    let account = |definition: &'a SystemAccount| Account {
        definition,
        settings: resolved.settings.system_accounts.iter().find(|account| account.name == definition.name),
        owner: resolved.object,
        secret: names::account_secret(resolved.name(), &definition.name),
        labels: resolved.all_labels(),
        annotations: resolved.all_annotations(),
        is_retained: resolved.settings.leaves_volumes(),
        restore_request: RestoreRequest::on(resolved.object),
    };
    let mut accounts: Vec<Account> = resolved.defined.system_accounts.iter().map(account).collect();
    accounts.sort_by_key(|account| &account.definition.name);
    accounts
}

fn is_disabled(account: &Account) -> bool {
    account.settings.is_some_and(|settings| settings.disabled)
}

pub fn ensure(ctx: &mut Context, resolved: &ResolvedComponent) {
    for account in all(resolved).iter().filter(|account| !is_disabled(account)) {
        let kept = account.keep(ctx);
        ctx.attempt(kept.map_err(|wait| wait.at("systemAccounts")));
    }
}

/// Runs the statements that are due, one at a time.
pub fn provision(ctx: &mut Context, resolved: &ResolvedComponent) {
    let record = resolved.set.and_then(|set| set.status.as_ref()?.failover.as_ref());
    let bootstrap_epoch =
        record.filter(|record| record.bootstrap_epoch > 0).map(|record| record.bootstrap_epoch.to_string());
    let mut is_busy = false;
    for account in all(resolved) {
        let secret = ctx.get::<Secret>(resolved.namespace(), &account.secret);
        let Some(secret) = secret.filter(|secret| secret.label(label::ACCOUNT) == account.definition.name) else {
            continue;
        };
        let run = |ctx: &mut Context, statement: &str, password: &str| {
            let may_run = !is_busy;
            is_busy = true;
            run_statement(ctx, resolved, &account, statement, password, may_run)
        };
        let result = if is_disabled(&account) {
            drop_account(ctx, &account, secret, run)
        } else {
            sync_account(ctx, &account, secret, bootstrap_epoch.as_deref(), run)
        };
        ctx.attempt(result);
    }
}

fn is_provisioned(account: &Account, secret: &Secret) -> bool {
    account.definition.init_account || secret.annotation(annotation::ACCOUNT_PROVISIONED) == Some("true")
}

/// Creates the account in the engine, or updates its password.
fn sync_account(
    ctx: &mut Context,
    account: &Account,
    secret: &Secret,
    bootstrap_epoch: Option<&str>,
    mut run: impl FnMut(&mut Context, &str, &str) -> Result<(), Wait>,
) -> Result<(), Wait> {
    let statements = account.definition.statement.clone().unwrap_or_default();
    let current = accounts::require_text(secret, PASSWORD)?;
    // A database that was bootstrapped again has lost its accounts.
    let is_lost = bootstrap_epoch.is_some() && secret.annotation(annotation::PROVISIONED_IN) != bootstrap_epoch;
    if !is_provisioned(account, secret) || (is_lost && !account.definition.init_account) {
        run(ctx, &statements.create, current)?;
        let applied = accounts::revision(secret, current);
        let annotations = json!({annotation::ACCOUNT_PROVISIONED: "true", annotation::APPLIED_PASSWORD: applied, annotation::PROVISIONED_IN: bootstrap_epoch});
        ctx.patch(secret, json!({"metadata": {"annotations": annotations}}), None);
        return Ok(());
    }
    let wanted = account.given(ctx)?.unwrap_or(current);
    let applied =
        secret.annotation(annotation::APPLIED_PASSWORD).map_or(accounts::revision(secret, current), String::from);
    if applied != accounts::revision(secret, wanted) && !statements.update.is_empty() {
        run(ctx, &statements.update, wanted)?;
    } else if applied != accounts::revision(secret, wanted) && !account.definition.init_account {
        let message = format!(
            "account {} has a new password, and its definition has no update statement",
            account.definition.name
        );
        return Err(secret.key().wait(Reason::Unsupported, message).with_remedy("Put the old password back."));
    }
    // Without a statement, the engine reads the password from the Secret: by reloading, or when its pods are recreated.
    if wanted != current || !statements.update.is_empty() {
        accounts::store_password(ctx, secret, wanted, annotation::APPLIED_PASSWORD);
    }
    Ok(())
}

/// Drops a disabled account from the engine, and deletes its Secret.
fn drop_account(
    ctx: &mut Context,
    account: &Account,
    secret: &Secret,
    mut run: impl FnMut(&mut Context, &str, &str) -> Result<(), Wait>,
) -> Result<(), Wait> {
    if is_provisioned(account, secret) {
        let statement = account
            .definition
            .statement
            .as_ref()
            .map(|statements| &statements.delete)
            .filter(|statement| !statement.is_empty());
        let message =
            format!("account {} is disabled, and its definition has no delete statement", account.definition.name);
        run(ctx, statement.ok_or_else(|| account.owner.key().invalid(message))?, "")?;
    }
    deletion::discard(ctx, secret);
    Ok(())
}

fn run_statement(
    ctx: &mut Context,
    resolved: &ResolvedComponent,
    account: &Account,
    statement: &str,
    password: &str,
    may_run: bool,
) -> Result<(), Wait> {
    let name = &account.definition.name;
    let action = resolved.defined.lifecycle_actions.as_ref().and_then(|actions| actions.account_provision.as_ref());
    let action = action.ok_or_else(|| resolved.invalid(format!("account {name} needs the accountProvision action")))?;
    if !may_run || !Precondition::RuntimeReady.holds(ctx, resolved.object) {
        return Err(resolved.object.key().wait(Reason::Reconciling, format!("account {name} waits for its turn")));
    }
    let parameters =
        labels([("KB_ACCOUNT_NAME", name), ("KB_ACCOUNT_PASSWORD", password), ("KB_ACCOUNT_STATEMENT", statement)]);
    let result = actions::run(ctx, resolved.object, "accountProvision", action, parameters);
    result.map_err(|wait| Wait { message: format!("account {name}: {}", wait.message), ..wait })
}
