//! What the teardowns of all kinds share.

use ashlar_api::{
    Cluster, Reason, TerminationPolicy, Wait,
    keys::{annotation, finalizer, label},
    names,
};
use serde_json::json;

use crate::{AnyObject, Event, Key, Kind, Scope, pass::Pass};

/// The kinds that a Cluster or Component owns besides its workload.
pub const ACCESSORIES: [Kind; 6] =
    [Kind::Service, Kind::ConfigMap, Kind::Secret, Kind::ServiceAccount, Kind::RoleBinding, Kind::ComponentParameter];

pub fn terminating(object: &dyn AnyObject) -> Wait {
    let finalizers = object.metadata().finalizers.iter().flatten().map(String::as_str);
    let others =
        finalizers.filter(|name| !finalizer::ALL.contains(name) && !["orphan", "foregroundDeletion"].contains(name));
    let (built_in, foreign): (Vec<&str>, Vec<&str>) = others.partition(|name| name.contains("kubernetes.io/"));
    let held_by = |names: &[&str]| format!("it is being deleted, and held by {}", names.join(", "));
    match (built_in.is_empty(), foreign.is_empty() || !object.is_terminating()) {
        (_, false) => object
            .key()
            .wait(Reason::ForeignFinalizer, held_by(&foreign))
            .with_remedy("Check the controller that set it. If that is gone, remove the finalizer."),
        (false, true) => object.key().wait(Reason::Terminating, held_by(&built_in)),
        (true, true) => object.key().wait(Reason::Terminating, "it is being deleted"),
    }
}

/// Whether a Cluster still wants its members.
pub fn lives_on(cluster: &Cluster) -> bool {
    !cluster.is_terminating() || cluster.spec.termination_policy == TerminationPolicy::DoNotTerminate
}

/// Whether a Component or InstanceSet that is being deleted must leave what it owns behind: because the user asked
/// for that, or because its Cluster still wants it and will make a successor.
pub fn leaves_orphans(pass: &Pass, object: &dyn AnyObject) -> bool {
    let cluster = pass.get::<Cluster>(object.namespace(), object.label(label::INSTANCE));
    let cluster = cluster.filter(|cluster| object.annotation(annotation::CLUSTER_UID) == Some(cluster.uid()));
    object.has_finalizer("orphan")
        || (object.annotation(annotation::RETIRED).is_none() && cluster.is_some_and(lives_on))
}

/// Lets `owner` go once it owns nothing, so that the garbage collector finds nothing to take.
pub fn orphan(pass: &mut Pass, owner: &dyn AnyObject, scope: &Scope, kinds: &[Kind]) {
    let owned = owned(pass, owner, scope, kinds);
    for object in &owned {
        let others = object.metadata().owner_references.iter().flatten().filter(|it| it.controller != Some(true));
        let mut metadata = json!({"ownerReferences": Vec::from_iter(others)});
        // Tells it from a user's copy with the same labels.
        if owner.kind() == Kind::Component && ACCESSORIES.contains(&object.kind()) {
            metadata["annotations"] = json!({annotation::ORPHAN_OF: owner.annotation(annotation::CLUSTER_UID)});
        }
        pass.swap(*object, json!({"metadata": metadata}));
    }
    if owned.is_empty() {
        pass.release(owner);
    }
}

pub fn owned<'a>(pass: &Pass<'a>, owner: &dyn AnyObject, scope: &Scope, kinds: &[Kind]) -> Vec<&'a dyn AnyObject> {
    kinds.iter().flat_map(|kind| pass.list_any(*kind, scope)).filter(|object| object.is_owned_by(owner)).collect()
}

/// Deletes a Component or InstanceSet on purpose, and records that first.
pub fn retire(pass: &mut Pass, object: &dyn AnyObject) {
    if object.is_terminating() || pass.annotate(object, annotation::RETIRED, "true", None) {
        pass.delete(object, Some(Event::normal("Deleted", format!("deleted {}", object.key()))));
    }
}

/// Whether one of our finalizers may be holding an object for nobody.
pub fn may_be_abandoned(object: &dyn AnyObject) -> bool {
    let is_held = finalizer::ALL.iter().any(|name| object.has_finalizer(name));
    is_held && (object.is_terminating() || object.controller().is_none())
}

/// Lets go of an object unless it is an account or an authority that something still uses. Otherwise what was orphaned, or kept with
/// its volumes, could never be deleted, and nor could its namespace.
pub fn release_if_abandoned(pass: &mut Pass, key: &Key) {
    let Some(object) = pass.get_any(key).filter(|object| may_be_abandoned(*object)) else { return };
    let namespace = object.namespace();
    let cluster = object.label(label::INSTANCE);
    let is_used = match object.label(label::COMPONENT) {
        _ if crate::tls::is_authority(object) => pass.get::<Cluster>(namespace, cluster).is_some_and(lives_on),
        _ if object.kind() != Kind::Secret || object.label(label::ACCOUNT).is_empty() => false,
        "" => pass.get::<Cluster>(namespace, cluster).is_some_and(|cluster| {
            let sharding = object.label(label::SHARDING);
            object.is_owned_by(cluster)
                || (lives_on(cluster) && cluster.spec.shardings.iter().any(|it| it.name == sharding))
        }),
        member => {
            let scope = Scope::Component(namespace.into(), names::join(cluster, member));
            let exists = |kind| pass.names(kind, &scope).next().is_some();
            // Its Component was deleted by accident, and the successor will save it.
            let is_awaited = || {
                let mut wanting =
                    pass.get::<Cluster>(namespace, cluster).into_iter().filter(|cluster| lives_on(cluster));
                wanting.any(|cluster| {
                    let is_left_behind =
                        |claim: &&dyn AnyObject| claim.annotation(annotation::ORPHAN_OF) == Some(cluster.uid());
                    cluster.spec.component_specs.iter().any(|it| it.name == member)
                        || (!cluster.spec.shardings.is_empty()
                            && pass.list_any(Kind::PersistentVolumeClaim, &scope).iter().any(is_left_behind))
                })
            };
            exists(Kind::Component) || exists(Kind::InstanceSet) || is_awaited()
        }
    };
    if !is_used {
        pass.release(object);
    }
}

/// Deletes an object that has no planner of its own to remove our finalizer.
pub fn discard(pass: &mut Pass, object: &dyn AnyObject) {
    pass.release(object);
    pass.delete(object, None);
}
