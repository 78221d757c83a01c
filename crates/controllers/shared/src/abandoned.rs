//! Objects that have one of our finalizers and no controller of their own to remove it.

use ashlar_api::{
    Cluster,
    keys::{annotation, finalizer, label},
    names,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;

use crate::{deletion::lives_on, index};

/// Whether one of our finalizers may be holding an object for nobody.
pub fn may_be_abandoned(object: &dyn AnyObject) -> bool {
    let is_held = finalizer::ALL.iter().any(|name| object.has_finalizer(name));
    is_held && (object.is_terminating() || object.controller().is_none())
}

/// Lets go of an object unless it is an account or an authority that something still uses. Otherwise what was orphaned, or kept with
/// its volumes, could never be deleted, and nor could its namespace.
pub fn release_if_abandoned(ctx: &mut Context, key: &Key) {
    let Some(object) = ctx.get_any(key).filter(|object| may_be_abandoned(*object)) else { return };
    let namespace = object.namespace();
    let cluster = object.label(label::INSTANCE);
    let is_used = match object.label(label::COMPONENT) {
        _ if crate::tls::is_authority(object) => ctx.get::<Cluster>(namespace, cluster).is_some_and(lives_on),
        _ if object.kind() != Kind::Secret || object.label(label::ACCOUNT).is_empty() => false,
        "" => ctx.get::<Cluster>(namespace, cluster).is_some_and(|cluster| {
            let sharding = object.label(label::SHARDING);
            object.is_owned_by(cluster)
                || (lives_on(cluster) && cluster.spec.shardings.iter().any(|it| it.name == sharding))
        }),
        member => {
            let scope = index::component(namespace, &names::join(cluster, member));
            let exists = |kind| ctx.names(kind, &scope).next().is_some();
            // Its Component was deleted by accident, and the successor will save it.
            let is_awaited = || {
                let mut wanting =
                    ctx.get::<Cluster>(namespace, cluster).into_iter().filter(|cluster| lives_on(cluster));
                wanting.any(|cluster| {
                    let is_left_behind =
                        |claim: &&dyn AnyObject| claim.annotation(annotation::ORPHAN_OF) == Some(cluster.uid());
                    cluster.spec.component_specs.iter().any(|it| it.name == member)
                        || (!cluster.spec.shardings.is_empty()
                            && ctx.list_any(Kind::PersistentVolumeClaim, &scope).iter().any(is_left_behind))
                })
            };
            exists(Kind::Component) || exists(Kind::InstanceSet) || is_awaited()
        }
    };
    if !is_used {
        ctx.remove_our_finalizers(object);
    }
}
