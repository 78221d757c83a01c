//! A Component's accounts. An account's Secret holds the password that the engine has; a `secretRef` holds the one
//! that it should have. The engine is told first, and the Secret follows.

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

use super::{Subject, actions};

fn all<'a>(subject: &Subject<'a>) -> Vec<Account<'a>> {
    let account = |definition: &'a SystemAccount| Account {
        definition,
        settings: subject.settings.system_accounts.iter().find(|account| account.name == definition.name),
        owner: subject.object,
        secret: names::account_secret(subject.name(), &definition.name),
        labels: subject.all_labels(),
        annotations: subject.all_annotations(),
        is_retained: subject.settings.leaves_volumes(),
        restore_request: RestoreRequest::on(subject.object),
    };
    let mut accounts: Vec<Account> = subject.defined.system_accounts.iter().map(account).collect();
    accounts.sort_by_key(|account| &account.definition.name);
    accounts
}

fn is_disabled(account: &Account) -> bool {
    account.settings.is_some_and(|settings| settings.disabled)
}

pub fn provide(ctx: &mut Context, subject: &Subject) {
    for account in all(subject).iter().filter(|account| !is_disabled(account)) {
        let kept = account.keep(ctx);
        ctx.attempt(kept.map_err(|wait| wait.at("systemAccounts")));
    }
}

/// Runs the statements that are due, one at a time.
pub fn provision(ctx: &mut Context, subject: &Subject) {
    let record = subject.set.and_then(|set| set.status.as_ref()?.failover.as_ref());
    let founding = record.filter(|record| record.bootstrap_epoch > 0).map(|record| record.bootstrap_epoch.to_string());
    let mut is_busy = false;
    for account in all(subject) {
        let secret = ctx.get::<Secret>(subject.namespace(), &account.secret);
        let Some(secret) = secret.filter(|secret| secret.label(label::ACCOUNT) == account.definition.name) else {
            continue;
        };
        let run = |ctx: &mut Context, statement: &str, password: &str| {
            let is_turn = !std::mem::replace(&mut is_busy, true);
            run_statement(ctx, subject, &account, statement, password, is_turn)
        };
        let result = if is_disabled(&account) {
            withdraw(ctx, &account, secret, run)
        } else {
            follow(ctx, &account, secret, founding.as_deref(), run)
        };
        ctx.attempt(result);
    }
}

fn is_provisioned(account: &Account, secret: &Secret) -> bool {
    account.definition.init_account || secret.annotation(annotation::ACCOUNT_PROVISIONED) == Some("true")
}

fn follow(
    ctx: &mut Context,
    account: &Account,
    secret: &Secret,
    founding: Option<&str>,
    mut run: impl FnMut(&mut Context, &str, &str) -> Result<(), Wait>,
) -> Result<(), Wait> {
    let statements = account.definition.statement.clone().unwrap_or_default();
    let held = accounts::require_text(secret, PASSWORD)?;
    // A database that has started empty again lacks the accounts that it had.
    let is_lost = founding.is_some() && secret.annotation(annotation::PROVISIONED_IN) != founding;
    if !is_provisioned(account, secret) || (is_lost && !account.definition.init_account) {
        run(ctx, &statements.create, held)?;
        let applied = accounts::revision(secret, held);
        let annotations = json!({annotation::ACCOUNT_PROVISIONED: "true", annotation::APPLIED_PASSWORD: applied, annotation::PROVISIONED_IN: founding});
        ctx.patch(secret, json!({"metadata": {"annotations": annotations}}), None);
        return Ok(());
    }
    let wanted = account.given(ctx)?.unwrap_or(held);
    let applied =
        secret.annotation(annotation::APPLIED_PASSWORD).map_or(accounts::revision(secret, held), String::from);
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
    if wanted != held || !statements.update.is_empty() {
        accounts::store_password(ctx, secret, wanted, annotation::APPLIED_PASSWORD);
    }
    Ok(())
}

fn withdraw(
    ctx: &mut Context,
    account: &Account,
    secret: &Secret,
    mut run: impl FnMut(&mut Context, &str, &str) -> Result<(), Wait>,
) -> Result<(), Wait> {
    if is_provisioned(account, secret) {
        let statement = account.definition.statement.as_ref().map(|it| &it.delete).filter(|it| !it.is_empty());
        let message =
            format!("account {} is disabled, and its definition has no delete statement", account.definition.name);
        run(ctx, statement.ok_or_else(|| account.owner.key().invalid(message))?, "")?;
    }
    deletion::discard(ctx, secret);
    Ok(())
}

fn run_statement(
    ctx: &mut Context,
    subject: &Subject,
    account: &Account,
    statement: &str,
    password: &str,
    is_turn: bool,
) -> Result<(), Wait> {
    let name = &account.definition.name;
    let action = subject.defined.lifecycle_actions.as_ref().and_then(|actions| actions.account_provision.as_ref());
    let action = action.ok_or_else(|| subject.invalid(format!("account {name} needs the accountProvision action")))?;
    if !is_turn || !Precondition::RuntimeReady.holds(ctx, subject.object) {
        return Err(subject.object.key().wait(Reason::Reconciling, format!("account {name} waits for its turn")));
    }
    let parameters =
        labels([("KB_ACCOUNT_NAME", name), ("KB_ACCOUNT_PASSWORD", password), ("KB_ACCOUNT_STATEMENT", statement)]);
    let result = actions::run(ctx, subject.object, "accountProvision", action, parameters);
    result.map_err(|wait| Wait { message: format!("account {name}: {}", wait.message), ..wait })
}
