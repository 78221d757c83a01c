//! The pods' ServiceAccount, and its binding to the definition's role.

use ashlar_api::{Reason, Wait, names};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::{ALLOW_ESCALATION, Context, ESCALATION_REFUSED};
use k8s_openapi::api::{
    core::v1::ServiceAccount,
    rbac::v1::{self, RoleBinding, RoleRef},
};

use super::ResolvedComponent;

fn is_user_provided(resolved: &ResolvedComponent) -> bool {
    !resolved.settings.service_account_name.is_empty()
}

pub fn account_name(resolved: &ResolvedComponent) -> String {
    if is_user_provided(resolved) {
        resolved.settings.service_account_name.clone()
    } else {
        names::service_account(resolved.name())
    }
}

/// Whether the pods mount a ServiceAccount token that may have permissions.
pub fn uses_token(resolved: &ResolvedComponent) -> bool {
    resolved.defined.runtime.automount_service_account_token != Some(false)
        && (is_user_provided(resolved) || !resolved.defined.policy_rules.is_empty())
}

/// The wait for a ClusterRole that does not exist.
fn missing_role(resolved: &ResolvedComponent, role: &str) -> Wait {
    let key = Key::new(Kind::ClusterRole, "", role);
    let remark = resolved.definition.status.as_ref().map_or("", |status| &status.common.message);
    if remark.contains(ESCALATION_REFUSED) {
        key.wait(Reason::Forbidden, "the definition's policyRules ask for rights that the operator may not grant")
            .with_remedy(ALLOW_ESCALATION)
    } else {
        key.wait(Reason::Reconciling, "it is being created")
    }
}

pub fn ensure(ctx: &mut Context, resolved: &ResolvedComponent) {
    let namespace = resolved.namespace();
    let name = account_name(resolved);
    let key = Key::new(Kind::ServiceAccount, namespace, &name);
    if !is_user_provided(resolved) {
        ctx.apply(ServiceAccount { metadata: resolved.child(&name), ..Default::default() });
    } else if !ctx.exists(&key) {
        ctx.wait(
            key.missing()
                .with_remedy("Create it, or leave serviceAccountName out and one is made.")
                .at("serviceAccountName"),
        );
    }

    let role = names::cluster_role(resolved.definition.name());
    // Several Components may share the user's account, so each has a binding of its own name.
    let binding = names::service_account(resolved.name());
    let is_wanted = !resolved.defined.policy_rules.is_empty();
    match ctx.get::<RoleBinding>(namespace, &binding).filter(|live| live.is_owned_by(resolved.object)) {
        // The role of a binding cannot be changed.
        Some(live) if is_wanted && (&*live.role_ref.kind, &live.role_ref.name) != ("ClusterRole", &role) => {
            ctx.delete(live, None)
        }
        // The API server would say only that the role is not found.
        None if is_wanted && !ctx.exists(&Key::new(Kind::ClusterRole, "", &role)) => {
            ctx.wait(missing_role(resolved, &role))
        }
        _ if is_wanted => ctx.apply(RoleBinding {
            metadata: resolved.child(&binding),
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
