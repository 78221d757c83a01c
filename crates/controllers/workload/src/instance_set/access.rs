//! Who may connect: what the agents are told, and whether they have applied it.

use ashlar_api::{InstanceSet, LoginMethod, Reason};
use ashlar_kinds::AnyObject;
use ashlar_protocol::{
    ACCESS_REVISION,
    access::{Access, Method, Rule},
};
use ashlar_runtime::Context;
use ashlar_shared::pods;

use super::{Set, pooler};

/// The set's access, or for a pooler that of its database.
pub fn of(ctx: &Context, set: &InstanceSet) -> Option<Access> {
    let access = pooler::database(ctx, set).unwrap_or(set).spec.agent.as_ref()?.access.clone()?;
    let rule = |rule: ashlar_api::AccessRule| Rule {
        databases: rule.databases,
        users: rule.users,
        addresses: rule.addresses,
        method: match rule.method {
            None | Some(LoginMethod::Password) => Method::Password,
            Some(LoginMethod::Certificate) => Method::Certificate,
            Some(LoginMethod::Reject) => Method::Reject,
        },
    };
    Some(Access { requires_tls: access.require_tls == Some(true), rules: access.rules.into_iter().map(rule).collect() })
}

/// Records a wait for each pod that serves clients without the set's access, or that cannot serve the set's poolers.
pub fn await_agents(ctx: &mut Context, set: &Set) {
    let access = of(ctx, set.object);
    let has_poolers = !pooler::poolers(ctx, set.object).is_empty();
    for pod in set.pods.iter().filter(|pod| pods::is_ready(pod) && pods::agent_port(pod).is_some()) {
        let Some(report) = ctx.agent(pod.uid()).and_then(|agent| agent.report.as_ref()) else { continue };
        if report.revision < ACCESS_REVISION && (access.is_some() || has_poolers) {
            let subject = if access.is_some() { "apply access" } else { "serve a pooler" };
            let remedy = format!("Restart it: `kubectl delete pod -n {} {}`.", pod.namespace(), pod.name());
            ctx.wait(
                pod.key().wait(Reason::Unsupported, format!("its agent is too old to {subject}")).with_remedy(remedy),
            );
        } else if report.access.as_deref() != access.as_ref() {
            ctx.wait(pod.key().wait(Reason::Updating, "it has not applied its new access yet"));
        }
    }
}
