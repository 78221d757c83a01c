//! Role labels. A pod loses its role when its probe fails or a successor claims the role, and never because it is
//! silent.

use ashlar_api::{
    InstanceSet, Role,
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::Set;

struct Claim<'a> {
    role: &'a Role,
    version: Option<u64>,
    /// Greater for the better claim to an exclusive role: reported over silent, then newer, then the label's holder.
    strength: (bool, u64, bool),
}

fn claim<'a>(ctx: &Context, roles: &'a [Role], pod: &Pod) -> Option<Claim<'a>> {
    let known = |name: &str| roles.iter().find(|role| role.name.eq_ignore_ascii_case(name));
    let agent = ctx.agent(pod.uid());
    let Some((agent, result)) = agent.and_then(|agent| Some((agent, agent.report.as_ref()?.role.as_ref()?))) else {
        let version = pod.annotation(annotation::ROLE_VERSION).and_then(|version| version.parse().ok());
        return Some(Claim { role: known(pod.label(label::ROLE))?, version, strength: (false, 0, true) });
    };
    let (role, version) = match result.stdout.split_whitespace().collect::<Vec<_>>()[..] {
        [role] if result.succeeded => (known(role)?, None),
        [role, version] if result.succeeded => (known(role)?, Some(version.parse().ok()?)),
        _ => return None,
    };
    Some(Claim { role, version, strength: (true, agent.claim, pod.label(label::ROLE) == role.name) })
}

/// Sets each replica's role from its agent's report, and labels its pod. At most one pod gets an exclusive role.
pub fn label(ctx: &mut Context, set: &mut Set) {
    let roles = &set.object.spec.roles;
    if roles.is_empty() {
        return;
    }
    let mut claims: Vec<_> = set.replicas.iter().map(|replica| claim(ctx, roles, replica.pod?)).collect();
    for role in roles.iter().filter(|role| role.is_exclusive) {
        let claimants = claims.iter_mut().filter(|claim| claim.as_ref().is_some_and(|claim| claim.role == role));
        let mut claimants: Vec<_> = claimants.collect();
        claimants.sort_by_key(|claim| claim.as_ref().map(|claim| (claim.version, claim.strength)));
        claimants.pop();
        for loser in claimants {
            *loser = None;
        }
    }

    let mut changes = Vec::new();
    for (replica, claim) in set.replicas.iter_mut().zip(claims) {
        let version = claim.as_ref().and_then(|claim| claim.version).map(|version| version.to_string());
        replica.role = claim.as_ref().map(|claim| claim.role.name.clone()).unwrap_or_default();
        let is_stale = |pod: &&Pod| {
            pod.label(label::ROLE) != replica.role || pod.annotation(annotation::ROLE_VERSION) != version.as_deref()
        };
        if let Some(pod) = replica.pod.filter(is_stale) {
            changes.push((claim.map(|claim| claim.role), version, pod));
        }
    }
    // The old holder loses an exclusive label before the new one gets it.
    changes.sort_by_key(|(role, ..)| role.is_some_and(|role| role.is_exclusive));
    // Services find the primary by these labels, so they follow a failover during a pause too.
    let pause = ctx.pause.take();
    for (role, version, pod) in changes {
        let name = role.map(|role| &role.name);
        let taken = role.filter(|role| role.is_exclusive && role.name != pod.label(label::ROLE));
        let event = taken.map(|role| Event::normal("RoleChanged", format!("{} is {}", pod.name(), role.name)));
        let metadata = json!({"labels": {label::ROLE: name}, "annotations": {annotation::ROLE_VERSION: version}});
        ctx.patch(pod, json!({"metadata": metadata}), event);
    }
    ctx.pause = pause;
}

/// The role's `updatePriority`. Pods with a lower one are updated first.
pub fn priority(set: &InstanceSet, role: &str) -> i32 {
    set.spec.roles.iter().find(|known| known.name == role).and_then(|role| role.update_priority).unwrap_or(0)
}

/// Whether a role is one that a switchover hands on.
pub fn is_leading(set: &InstanceSet, role: &str) -> bool {
    let roles = &set.spec.roles;
    let own = priority(set, role);
    let is_top = roles.iter().all(|other| other.name == role || priority(set, &other.name) < own);
    roles.len() > 1 && roles.iter().any(|known| known.name == role && (known.is_exclusive || is_top))
}
