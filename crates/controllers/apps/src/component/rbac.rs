//! The pods' ServiceAccount, and its binding to the definition's role.

use ashlar_api::{Reason, Wait, names};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::{ALLOW_ESCALATION, Context, ESCALATION_REFUSED};
use k8s_openapi::api::{
    core::v1::ServiceAccount,
    rbac::v1::{self, RoleBinding, RoleRef},
};

use super::Subject;

fn is_users_own(subject: &Subject) -> bool {
    !subject.settings.service_account_name.is_empty()
}

pub fn account_name(subject: &Subject) -> String {
    if is_users_own(subject) {
        subject.settings.service_account_name.clone()
    } else {
        names::service_account(subject.name())
    }
}

/// Whether the pods have a token that opens anything.
pub fn uses_token(subject: &Subject) -> bool {
    subject.defined.runtime.automount_service_account_token != Some(false)
        && (is_users_own(subject) || !subject.defined.policy_rules.is_empty())
}

fn lack(subject: &Subject, role: &str) -> Wait {
    let key = Key::new(Kind::ClusterRole, "", role);
    let remark = subject.definition.status.as_ref().map_or("", |status| &status.common.message);
    match remark.contains(ESCALATION_REFUSED) {
        true => key
            .wait(Reason::Forbidden, "the definition's policyRules ask for rights that the operator may not grant")
            .with_remedy(ALLOW_ESCALATION),
        false => key.wait(Reason::Reconciling, "it is being created"),
    }
}

pub fn provide(ctx: &mut Context, subject: &Subject) {
    let namespace = subject.namespace();
    let name = account_name(subject);
    let key = Key::new(Kind::ServiceAccount, namespace, &name);
    if !is_users_own(subject) {
        ctx.apply(ServiceAccount { metadata: subject.child(&name), ..Default::default() });
    } else if !ctx.exists(&key) {
        ctx.wait(
            key.missing()
                .with_remedy("Create it, or leave serviceAccountName out and one is made.")
                .at("serviceAccountName"),
        );
    }

    let role = names::cluster_role(subject.definition.name());
    // Several Components may share the user's account, so each has a binding of its own name.
    let binding = names::service_account(subject.name());
    let is_wanted = !subject.defined.policy_rules.is_empty();
    match ctx.get::<RoleBinding>(namespace, &binding).filter(|live| live.is_owned_by(subject.object)) {
        // The role of a binding cannot be changed.
        Some(live) if is_wanted && (&*live.role_ref.kind, &live.role_ref.name) != ("ClusterRole", &role) => {
            ctx.delete(live, None)
        }
        // The API server would say only that the role is not found.
        None if is_wanted && !ctx.exists(&Key::new(Kind::ClusterRole, "", &role)) => ctx.wait(lack(subject, &role)),
        _ if is_wanted => ctx.apply(RoleBinding {
            metadata: subject.child(&binding),
            role_ref: RoleRef { api_group: "rbac.authorization.k8s.io".into(), kind: "ClusterRole".into(), name: role },
            subjects: Some(vec![v1::Subject {
                kind: "ServiceAccount".into(),
                name,
                namespace: Some(namespace.into()),
                api_group: None,
            }]),
        }),
        Some(live) if !ctx.repair_only => ctx.delete(live, None),
        _ => {}
    }
}
