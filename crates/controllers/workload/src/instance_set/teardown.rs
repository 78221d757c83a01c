//! Stopping and deleting a set.

use ashlar_api::{
    InstanceSet,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::{Context, Event, Scope};
use ashlar_shared::{deletion, index};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim as Claim, Pod};
use serde_json::json;

use super::{Set, claims, health, scope, status};

const ACCESSORIES: [Kind; 3] = [Kind::Service, Kind::Secret, Kind::PodDisruptionBudget];

pub fn stop(ctx: &mut Context, set: &Set) {
    for pod in &set.pods {
        ctx.delete(*pod, Some(Event::normal("Stopped", format!("deleted pod {}", pod.name()))));
    }
}

pub fn reconcile(ctx: &mut Context, set: &InstanceSet) {
    let scope = scope(set);
    if deletion::leaves_orphans(ctx, set) {
        if record_on_claims(ctx, set) {
            deletion::orphan(ctx, set, &scope, &[&[Kind::PersistentVolumeClaim, Kind::Pod], &ACCESSORIES[..]].concat());
        }
    } else {
        let claims = claims::of_set(ctx, set);
        let are_kept = claims::outlive_set(set);
        let are_free = claims.iter().filter(|claim| are_kept && !ctx.set_owner(**claim, None)).count() == 0;
        if clear(ctx, &scope, Some(set), if are_kept { &[] } else { &claims }) && are_free {
            ctx.remove_our_finalizers(set);
        }
    }
    status::report_waits(ctx, set);
}

/// Copies each replica's membership to its PVCs for the set's successor. Returns whether that is stored.
///
/// The status is deleted with the set, and a stopped replica has no pod that could tell.
fn record_on_claims(ctx: &mut Context, set: &InstanceSet) -> bool {
    let records = set.status.as_ref().map_or(&[][..], |status| &status.instance_status);
    let Some(cluster) = set.annotation(annotation::CLUSTER_UID) else { return true };
    for claim in claims::of_set(ctx, set) {
        let former = claims::former_membership(set, claim);
        let recorded = records
            .iter()
            .find(|record| record.pod_name == claim.label(label::POD))
            .and_then(|record| record.membership);
        let membership = if records.is_empty() { former } else { recorded };
        let state = set.annotation(annotation::SHARD_STATE);
        let stored = (claim.annotation(annotation::ORPHAN_OF), former, claim.annotation(annotation::SHARD_STATE));
        if stored != (Some(cluster), membership, state) {
            let annotations = json!({annotation::ORPHAN_OF: cluster, annotation::MEMBERSHIP: membership, annotation::SHARD_STATE: state});
            ctx.patch(claim, json!({"metadata": {"annotations": annotations}}), None);
        }
    }
    ctx.is_settled()
}

/// Removes what a set left behind when it was deleted by accident, if no successor will come. Returns whether all is
/// gone.
pub fn sweep(ctx: &mut Context, namespace: &str, set: &str, cluster_uid: &str, volumes_stay: bool) -> bool {
    let scope = index::instance_set(namespace, set);
    let mut claims = ctx.list::<Claim>(&scope);
    claims.retain(|claim| {
        !volumes_stay && claim.controller().is_none() && claim.annotation(annotation::ORPHAN_OF) == Some(cluster_uid)
    });
    clear(ctx, &scope, None, &claims)
}

/// Deletes pods and `claims`, and then the rest. Returns whether all is gone.
fn clear(ctx: &mut Context, scope: &Scope, set: Option<&InstanceSet>, claims: &[&Claim]) -> bool {
    let is_own =
        |object: &dyn AnyObject| object.controller().is_none() || set.is_some_and(|set| object.is_owned_by(set));
    let mut pods = ctx.list::<Pod>(scope);
    pods.retain(|pod| is_own(*pod));
    for pod in &pods {
        ctx.delete(*pod, None);
        let wait = health::lingering(ctx, pod);
        ctx.wait(wait);
    }
    for claim in claims {
        ctx.delete(*claim, None);
        ctx.wait(deletion::terminating(*claim));
    }
    if !pods.is_empty() || !claims.is_empty() {
        return false;
    }
    let rest: Vec<_> = ACCESSORIES.into_iter().flat_map(|kind| ctx.list_any(kind, scope)).collect();
    for object in rest.into_iter().filter(|object| is_own(*object)) {
        ctx.delete(object, None);
    }
    ctx.is_settled()
}
