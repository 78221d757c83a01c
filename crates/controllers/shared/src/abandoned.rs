//! Objects that have one of our finalizers and no controller of their own to remove it.

use ashlar_api::{
    Cluster,
    keys::{annotation, finalizer, label},
    names,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;

use crate::{deletion::lives_on, index};

/// Whether the object has one of our finalizers, which no owner may be left to remove.
pub fn may_be_abandoned(object: &dyn AnyObject) -> bool {
    let has_our_finalizer = finalizer::ALL.iter().any(|name| object.has_finalizer(name));
    has_our_finalizer && (object.is_terminating() || object.controller().is_none())
}

/// Removes our finalizers, unless the object is an account or a certificate authority that is still in use.
///
/// Otherwise an object that was orphaned, or kept with its volumes, could never be deleted, and nor could its
/// namespace.
pub fn remove_finalizers_if_abandoned(ctx: &mut Context, key: &Key) {
    let Some(object) = ctx.get_any(key).filter(|object| may_be_abandoned(*object)) else { return };
    if !is_in_use(ctx, object) {
        ctx.remove_our_finalizers(object);
    }
}

fn is_in_use(ctx: &Context, object: &dyn AnyObject) -> bool {
    let namespace = object.namespace();
    let cluster_name = object.label(label::INSTANCE);
    let cluster = || ctx.get::<Cluster>(namespace, cluster_name);
    if crate::tls::is_authority(object) {
        return cluster().is_some_and(lives_on);
    }
    if object.kind() != Kind::Secret || object.label(label::ACCOUNT).is_empty() {
        return false;
    }
    let component = object.label(label::COMPONENT);
    if component.is_empty() {
        // The account is shared by the shards of a sharding.
        return cluster().is_some_and(|cluster| {
            let name = object.label(label::SHARDING);
            object.is_owned_by(cluster)
                || (lives_on(cluster) && cluster.spec.shardings.iter().any(|sharding| sharding.name == name))
        });
    }
    let scope = index::component(namespace, &names::join(cluster_name, component));
    let exists = |kind| ctx.names(kind, &scope).next().is_some();
    // The account's Component was deleted by accident, and its successor will need the password.
    let is_needed_by = |cluster: &Cluster| {
        let is_left_behind = |claim: &&dyn AnyObject| claim.annotation(annotation::ORPHAN_OF) == Some(cluster.uid());
        cluster.spec.component_specs.iter().any(|spec| spec.name == component)
            || (!cluster.spec.shardings.is_empty()
                && ctx.list_any(Kind::PersistentVolumeClaim, &scope).iter().any(is_left_behind))
    };
    exists(Kind::Component)
        || exists(Kind::InstanceSet)
        || cluster().is_some_and(|cluster| lives_on(cluster) && is_needed_by(cluster))
}
