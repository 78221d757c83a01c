//! Ties a request to its Cluster, so that it never acts on a later Cluster of the same name.

use ashlar_api::{
    Cluster, Reason,
    keys::label,
    operations::{OpsPhase, OpsRequest},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde_json::json;

use super::{Halt, Step, arrival_seconds, created, time};

fn owner<'a>(request: &'a OpsRequest, cluster: &Cluster) -> Option<&'a OwnerReference> {
    let mut owners = request.metadata.owner_references.iter().flatten();
    owners.find(|owner| owner.kind == "Cluster" && owner.name == cluster.name())
}

/// Aborts a request that was meant for an earlier Cluster of this name.
///
/// A request has no owner while its Cluster is paused, and a stored Backup request may have none. Timestamps decide then.
pub fn check(request: &OpsRequest, cluster: &Cluster) -> Step {
    let cluster_created = time(&cluster.metadata.creation_timestamp);
    let status = request.status.as_ref();
    let is_for_earlier = owner(request, cluster).map_or_else(
        || {
            let waits = status.iter().flat_map(|status| &status.waits).filter(|wait| wait.object.kind == "Cluster");
            let seen_at = waits.filter(|wait| wait.reason != Reason::MissingObject).map(|wait| &wait.since);
            cluster_created.duration_since(created(request)).as_secs() > arrival_seconds(request)
                || seen_at
                    .chain(status.map(|status| &status.start_timestamp))
                    .flatten()
                    .any(|since| since.0 < cluster_created)
        },
        |owner| owner.uid != cluster.uid(),
    );
    if !is_for_earlier {
        return Ok(());
    }
    let wait = cluster.key().wait(Reason::Overtaken, "it was created after the request, which was not meant for it");
    Err(Halt::End(OpsPhase::Aborted, wait.with_remedy("Ask again if this is still wanted.")))
}

/// Adds the labels by which users select requests, and the owner reference that deletes them with their Cluster.
pub fn attach(ctx: &mut Context, request: &OpsRequest, cluster: &Cluster) -> Step {
    let existing = owner(request, cluster);
    let kind = request.spec.r#type.to_string();
    if existing.is_some() && request.label(label::OPS_TYPE) == kind {
        return Ok(());
    }
    let own = OwnerReference { controller: None, block_owner_deletion: None, ..cluster.as_owner() };
    let owners = request.metadata.owner_references.iter().flatten().cloned().chain(existing.is_none().then_some(own));
    let labels = json!({label::INSTANCE: cluster.name(), label::OPS_TYPE: kind});
    ctx.patch_if_unchanged(request, json!({"metadata": {"labels": labels, "ownerReferences": Vec::from_iter(owners)}}));
    Err(Halt::Acting)
}
