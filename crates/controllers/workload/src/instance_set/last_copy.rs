//! Pods whose data ends with them: the claim was deleted and lives on only while the pod does, or the data is on no
//! claim.
//!
//! The operator deletes such a pod only while another has the same data. A user who deletes it gives the data up.

use ashlar_api::{Membership, Reason, Wait, keys::label};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::pods;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim as Claim, Pod};

use super::{Replica, Set, claims, membership, roles};

/// Why the replica's data would go with its pod.
fn cause<'a>(ctx: &Context, set: &Set, replica: &Replica<'a>) -> Option<(&'a Pod, String)> {
    let has_served = matches!(replica.recorded(), Some(Membership::Member | Membership::Leaving));
    let pod = replica.pod.filter(|pod| has_served && !pod.is_terminating() && !membership::skips_actions(replica))?;
    let spec = pod.spec.as_ref()?;
    let is_used = |volume: &str| {
        pods::containers(spec).any(|container| {
            container.volume_mounts.iter().flatten().any(|mount| mount.name == volume)
                || container.volume_devices.iter().flatten().any(|device| device.name == volume)
        })
    };
    let volumes = spec.volumes.iter().flatten();
    let claims =
        volumes.filter_map(|volume| Some((&volume.name, &volume.persistent_volume_claim.as_ref()?.claim_name)));
    let (used, unused): (Vec<_>, Vec<_>) = claims.partition(|(volume, _)| is_used(volume));
    let is_deleted = |name: &str| ctx.get::<Claim>(pod.namespace(), name).is_some_and(AnyObject::is_terminating);
    // A cache may be meant to live in memory alone. A database whose commits are synchronous is not.
    let is_database = set.object.spec.agent.as_ref().is_some_and(|agent| agent.failover.is_some());
    let cause = match (used.iter().find(|(_, claim)| is_deleted(claim)), unused.first()) {
        (Some((_, claim)), _) => format!("its claim {claim} is being deleted"),
        _ if !used.is_empty() => return None,
        (None, Some((_, claim))) => format!("it does not mount its claim {claim}"),
        (None, None) if is_database => "it has no volume claim".into(),
        (None, None) => return None,
    };
    Some((pod, cause))
}

/// Whether every pod is a copy of the leader. Otherwise each may hold data of its own.
fn is_replicated(set: &Set) -> bool {
    set.object.spec.roles.iter().any(|role| roles::is_leading(set.object, &role.name))
}

fn wait(set: &Set, pod: &Pod, step: &str, cause: &str) -> Wait {
    let message = format!("{step}: {cause}, so its data would go with it");
    pod.key().wait(Reason::LastCopy, message).with_remedy(remedy(set, pod))
}

/// How the data of such a pod gets onto a volume that lasts.
pub fn remedy(set: &Set, pod: &Pod) -> String {
    let delete = format!("`kubectl delete pod -n {} {}`", pod.namespace(), pod.name());
    let rescue = match (is_replicated(set), set.replicas.len()) {
        (true, 2..) => {
            "Make a backup. Then delete one pod at a time, the primary last, and let each become ready: it copies the \
             data to the volume that the spec gives it."
        }
        (true, _) => "Make a backup, or add a replica and let it become ready. Then delete the pod.",
        (false, _) => "Make a backup, or move the data elsewhere. Then delete the pod.",
    };
    format!("{rescue} {delete} gives up what is only there.")
}

/// Succeeds if the pod can be replaced without a loss.
pub fn allow_restart(ctx: &Context, set: &Set, replica: &Replica) -> Result<(), Wait> {
    let Some((pod, cause)) = cause(ctx, set, replica) else { return Ok(()) };
    let has_data = |other: &Replica| {
        other.name() != replica.name()
            && other.recorded() == Some(Membership::Member)
            && other.health.is_available
            && !other.health.is_assumed
    };
    if is_replicated(set) && set.wanted().any(has_data) {
        return Ok(());
    }
    Err(wait(set, pod, "it is not restarted", &cause))
}

/// Succeeds if a pod that has ended can be replaced. What it had outside a claim is gone already.
pub fn allow_replacement(ctx: &Context, set: &Set, replica: &Replica, pod: &Pod) -> Result<(), Wait> {
    let mut claims = claims::of_replica(ctx, set, replica).into_iter().filter_map(|(.., claim)| claim);
    let Some(claim) = claims.find(|claim| claim.is_terminating()) else { return Ok(()) };
    let remedy = format!(
        "To keep the data, set persistentVolumeReclaimPolicy to Retain on the volume of claim {}. Then \
         `kubectl delete pod -n {} {}`, which gives the pod an empty volume.",
        claim.name(),
        pod.namespace(),
        pod.name()
    );
    allow_restart(ctx, set, replica).map_err(|wait| wait.with_remedy(remedy))
}

/// Succeeds unless the replica that is to be removed has the last volume that would outlive its pod.
pub fn allow_removal(ctx: &Context, set: &Set, replica: &Replica) -> Result<(), Wait> {
    if replica.pod.is_none() || membership::skips_actions(replica) || cause(ctx, set, replica).is_some() {
        return Ok(());
    }
    let causes: Option<Vec<_>> = set.wanted().map(|other| cause(ctx, set, other)).collect();
    match causes.iter().flatten().next() {
        Some((pod, cause)) => Err(wait(set, pod, &format!("{} is not removed", replica.name()), cause)),
        None => Ok(()),
    }
}

/// Whether the set is to stop, and that would lose data. If so, a wait is recorded.
pub fn holds_stop(ctx: &mut Context, set: &Set) -> bool {
    if set.object.spec.stop != Some(true) {
        return false;
    }
    let leads = |replica: &Replica| {
        replica.pod.is_some_and(|pod| !pod.is_terminating() && roles::is_leading(set.object, pod.label(label::ROLE)))
    };
    if set.replicas.iter().any(|replica| leads(replica) && cause(ctx, set, replica).is_none()) {
        return false;
    }
    let first = set
        .replicas
        .iter()
        .filter_map(|replica| Some((leads(replica), cause(ctx, set, replica)?)))
        .min_by_key(|(is_leader, _)| *is_leader);
    let Some((_, (pod, cause))) = first else { return false };
    ctx.wait(wait(set, pod, "it is not stopped", &cause));
    true
}
