//! Which Cluster a request is for. It ends with that one, and never acts on a later one of the same name.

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

/// A request has no owner while its Cluster is paused, and neither has a stored Backup request. Then the times tell.
pub fn check(request: &OpsRequest, cluster: &Cluster) -> Step {
    let born = time(&cluster.metadata.creation_timestamp);
    let status = request.status.as_ref();
    let is_for_earlier = owner(request, cluster).map_or_else(
        || {
            let waits = status.iter().flat_map(|it| &it.waits).filter(|wait| wait.object.kind == "Cluster");
            let sightings = waits.filter(|wait| wait.reason != Reason::MissingObject).map(|wait| &wait.since);
            born.duration_since(created(request)).as_secs() > arrival_seconds(request)
                || sightings.chain(status.map(|it| &it.start_timestamp)).flatten().any(|since| since.0 < born)
        },
        |owner| owner.uid != cluster.uid(),
    );
    if !is_for_earlier {
        return Ok(());
    }
    let wait = cluster.key().wait(Reason::Overtaken, "it was created after the request, which was not meant for it");
    Err(Halt::End(OpsPhase::Aborted, wait.with_remedy("Ask again if this is still wanted.")))
}

/// Users select requests by these labels, and the requests go with their Cluster.
pub fn attach(ctx: &mut Context, request: &OpsRequest, cluster: &Cluster) -> Step {
    let held = owner(request, cluster);
    let kind = request.spec.r#type.to_string();
    if held.is_some() && request.label(label::OPS_TYPE) == kind {
        return Ok(());
    }
    let own = OwnerReference { controller: None, block_owner_deletion: None, ..cluster.as_owner() };
    let owners = request.metadata.owner_references.iter().flatten().cloned().chain(held.is_none().then_some(own));
    let labels = json!({label::INSTANCE: cluster.name(), label::OPS_TYPE: kind});
    ctx.patch_if_unchanged(request, json!({"metadata": {"labels": labels, "ownerReferences": Vec::from_iter(owners)}}));
    Err(Halt::Acting)
}
