//! What the teardowns of all kinds share.

use ashlar_api::{
    Cluster, TerminationPolicy,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::{Context, Event, Scope};
use serde_json::json;

pub use ashlar_runtime::terminating;

/// The kinds that a Cluster or Component owns besides its workload.
pub const ACCESSORIES: [Kind; 6] =
    [Kind::Service, Kind::ConfigMap, Kind::Secret, Kind::ServiceAccount, Kind::RoleBinding, Kind::ComponentParameter];

/// Whether a Cluster still wants its components. It does while its termination policy blocks its deletion.
pub fn lives_on(cluster: &Cluster) -> bool {
    !cluster.is_terminating() || cluster.spec.termination_policy == TerminationPolicy::DoNotTerminate
}

/// Whether a Component or InstanceSet that is being deleted must leave what it owns behind: because the user asked
/// for that, or because its Cluster still wants it and will make a successor.
pub fn leaves_orphans(ctx: &Context, object: &dyn AnyObject) -> bool {
    let cluster = ctx.get::<Cluster>(object.namespace(), object.label(label::INSTANCE));
    let cluster = cluster.filter(|cluster| object.annotation(annotation::CLUSTER_UID) == Some(cluster.uid()));
    object.has_finalizer("orphan")
        || (object.annotation(annotation::RETIRED).is_none() && cluster.is_some_and(lives_on))
}

/// Disowns what `owner` has, and then removes its finalizers, so that the garbage collector finds nothing to delete.
pub fn orphan(ctx: &mut Context, owner: &dyn AnyObject, scope: &Scope, kinds: &[Kind]) {
    let owned = owned(ctx, owner, scope, kinds);
    for object in &owned {
        let others = object.metadata().owner_references.iter().flatten().filter(|owner| owner.controller != Some(true));
        let mut metadata = json!({"ownerReferences": Vec::from_iter(others)});
        // The annotation tells the object from a user's copy with the same labels.
        if owner.kind() == Kind::Component && ACCESSORIES.contains(&object.kind()) {
            metadata["annotations"] = json!({annotation::ORPHAN_OF: owner.annotation(annotation::CLUSTER_UID)});
        }
        ctx.patch_if_unchanged(*object, json!({"metadata": metadata}));
    }
    if owned.is_empty() {
        ctx.remove_our_finalizers(owner);
    }
}

/// The objects of these kinds in the scope whose controller is `owner`.
pub fn owned<'a>(ctx: &Context<'a>, owner: &dyn AnyObject, scope: &Scope, kinds: &[Kind]) -> Vec<&'a dyn AnyObject> {
    kinds.iter().flat_map(|kind| ctx.list_any(*kind, scope)).filter(|object| object.is_owned_by(owner)).collect()
}

/// Deletes a Component or InstanceSet. It is annotated first, so that the deletion is not taken for an accident.
pub fn retire(ctx: &mut Context, object: &dyn AnyObject) {
    if object.is_terminating() || ctx.annotate(object, annotation::RETIRED, "true", None) {
        ctx.delete(object, Some(Event::normal("Deleted", format!("deleted {}", object.key()))));
    }
}

/// Deletes an object that has no controller of its own to remove our finalizer.
pub fn discard(ctx: &mut Context, object: &dyn AnyObject) {
    ctx.remove_our_finalizers(object);
    ctx.delete(object, None);
}
