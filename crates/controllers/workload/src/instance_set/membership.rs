//! Replicas joining and leaving the engine. Each step is recorded in the status before the next is taken.

use ashlar_api::{
    Action, Membership, Reason, Retention, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Kind, labels};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{deletion, pods};

use super::{Replica, Set, claims, failover, last_copy, update};

/// Takes the next step for each replica. Returns whether none is left to remove, so that pods may be updated.
pub fn advance(ctx: &mut Context, set: &mut Set) -> bool {
    // One of the first replicas may serve for a moment before that is on record.
    let serves = |replica: &Replica| {
        replica.membership == Some(Membership::Bootstrapping) && replica.pod.is_some_and(pods::is_ready)
    };
    let is_bootstrapped =
        set.replicas.iter().any(|replica| replica.membership == Some(Membership::Member) || serves(replica));
    // The engine is asked for one change at a time, and gets its new members before it loses old ones.
    let joiner = set.wanted().find(|replica| replica.recorded() == Some(Membership::Joining));
    let next_joiner = set
        .wanted()
        .find(|replica| joiner.is_none() && replica.recorded() == Some(Membership::Pending) && can_join(set, replica));
    let is_growing = set
        .wanted()
        .any(|replica| matches!(replica.recorded(), None | Some(Membership::Pending | Membership::Joining)));
    let surplus = set.replicas.iter().filter(|replica| !replica.wanted && replica.recorded() != Some(Membership::Left));
    let leaver =
        surplus.max_by_key(|replica| (replica.recorded() == Some(Membership::Leaving), replica.instance.ordinal));

    let next = |ctx: &mut Context, replica: &Replica| -> Result<Option<Membership>, Wait> {
        use Membership::*;
        let is_chosen = |chosen: Option<&Replica>| chosen.is_some_and(|chosen| chosen.name() == replica.name());
        let is_ready = replica.pod.is_some_and(pods::is_ready);
        Ok(Some(match (replica.recorded(), replica.wanted) {
            (Some(Left), _) => return remove(ctx, set, replica).map(|()| None),
            (None, _) if replica.membership.is_some() => return Ok(replica.membership),
            (None, false) => return Ok(None),
            (None, true) if is_bootstrapped => Pending,
            (None, true) => Bootstrapping,
            (Some(Bootstrapping), _) if is_ready => Member,
            (Some(Bootstrapping | Pending), false) => failover::allow_removal(ctx, set, replica).map(|()| Left)?,
            (Some(Pending), true) if is_chosen(next_joiner) => Joining,
            (Some(Joining), true) if is_chosen(joiner) => join(ctx, set, replica).map(|()| Member)?,
            (Some(Leaving), true) => Joining,
            (Some(Member | Joining), false) if is_chosen(leaver) && !is_growing => {
                prepare_to_leave(ctx, set, replica).map(|()| Leaving)?
            }
            (Some(Leaving), false) if is_chosen(leaver) => leave(ctx, set, replica).map(|()| Left)?,
            (Some(unchanged), _) => unchanged,
        }))
    };
    let steps: Vec<_> = set.replicas.iter().map(|replica| next(ctx, replica)).collect();
    for (replica, step) in set.replicas.iter_mut().zip(steps) {
        replica.membership = ctx.attempt(step).unwrap_or(replica.membership);
    }

    let unsettled =
        set.replicas.iter().filter(|replica| !replica.wanted || replica.membership != Some(Membership::Member));
    for replica in unsettled.filter(|replica| replica.membership.is_some()) {
        let message = if replica.wanted { "it has not joined yet" } else { "it is to be removed" };
        ctx.wait(set.key(Kind::Pod, replica.name()).wait(Reason::Reconciling, message));
    }
    set.replicas.iter().all(|replica| replica.wanted)
}

/// Some engines' pods become ready only by joining, so a running agent is enough.
fn can_join(set: &Set, replica: &Replica) -> bool {
    let has_action = set.object.spec.agent.as_ref().is_some_and(|agent| agent.member_join.is_some());
    let is_sidecar = |pod: &&_| pods::running_agent(pod).is_some_and(|status| status.name == super::SIDECAR);
    replica.pod.is_some_and(pods::is_ready)
        || (has_action && replica.pod.filter(is_sidecar).is_some() && !replica.health.is_broken)
}

fn join(ctx: &mut Context, set: &Set, replica: &Replica) -> Result<(), Wait> {
    let action = set.object.spec.agent.as_ref().and_then(|agent| agent.member_join.as_ref());
    run_member_action(ctx, set, replica, "memberJoin", action, "KB_JOIN_MEMBER_POD")
}

fn prepare_to_leave(ctx: &mut Context, set: &Set, replica: &Replica) -> Result<(), Wait> {
    last_copy::allow_removal(ctx, set, replica)?;
    if set.wanted().next().is_none()
        || replica.health.is_broken
        || set.template(replica).is_none() && replica.pod.is_none()
    {
        return Ok(());
    }
    let has_actions = update::switchover_action(set.object).is_some() || leave_action(set).is_some();
    if has_actions && !skips_actions(replica) && !replica.pod.is_some_and(pods::is_ready) {
        let key = set.key(Kind::Pod, replica.name());
        return Err(key.wait(Reason::PodStarting, "it is to be removed, once it is ready to hand over"));
    }
    update::hand_over(ctx, set, replica)
}

fn leave_action<'a>(set: &Set<'a>) -> Option<&'a Action> {
    set.object.spec.agent.as_ref()?.member_leave.as_ref()
}

fn leave(ctx: &mut Context, set: &Set, replica: &Replica) -> Result<(), Wait> {
    failover::allow_removal(ctx, set, replica)?;
    // When all members go, there is nothing to leave.
    let action = leave_action(set).filter(|_| set.wanted().next().is_some());
    run_member_action(ctx, set, replica, "memberLeave", action, "KB_LEAVE_MEMBER_POD")
}

/// Whether the user has annotated the pod to go ahead without its actions.
pub fn skips_actions(replica: &Replica) -> bool {
    replica.pod.is_some_and(|pod| pod.flag(annotation::SKIP_ACTIONS))
}

fn run_member_action(
    ctx: &mut Context,
    set: &Set,
    replica: &Replica,
    name: &str,
    action: Option<&Action>,
    prefix: &str,
) -> Result<(), Wait> {
    let Some(action) = action.filter(|_| !skips_actions(replica)) else { return Ok(()) };
    let fqdn = set.fqdn(ctx, replica.name());
    let parameters = labels([(&format!("{prefix}_NAME"), replica.name()), (&format!("{prefix}_FQDN"), &fqdn)]);
    set.request(name, action, replica, parameters).run(ctx).map(drop)
}

/// Succeeds once the pod is gone, and its claims too unless they are retained.
fn remove(ctx: &mut Context, set: &Set, replica: &Replica) -> Result<(), Wait> {
    if let Some(pod) = replica.pod {
        ctx.delete(pod, Some(Event::normal("ScaledIn", format!("deleted pod {}", pod.name()))));
        return Err(super::health::lingering(ctx, pod));
    }
    let policy = set.object.spec.persistent_volume_claim_retention_policy.as_ref();
    if policy.is_some_and(|policy| policy.when_scaled == Some(Retention::Retain)) {
        return Ok(());
    }
    let mut claims = claims::of_set(ctx, set.object);
    claims.retain(|claim| claim.label(label::POD) == replica.name());
    for claim in &claims {
        ctx.delete(*claim, Some(Event::normal("ScaledIn", format!("deleted claim {}", claim.name()))));
    }
    claims.first().map_or(Ok(()), |claim| Err(deletion::terminating(*claim)))
}
