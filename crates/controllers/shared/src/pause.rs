//! Pauses. The reconcile of a paused object reports what it sees, keeps a primary serving, and does nothing else.

use ashlar_api::{
    Reason, Wait,
    keys::{annotation, label},
    names,
};
use ashlar_kinds::{Key, Kind};
use ashlar_runtime::Context;

/// The pause that applies to this object, if any: that of all Clusters, of its own Cluster, or its own.
pub fn find(ctx: &Context, key: &Key) -> Option<Wait> {
    let is_on = |holder: &Key| ctx.get_any(holder).is_some_and(|object| object.flag(annotation::PAUSED));
    let everything = Key::new(Kind::ConfigMap, &ctx.settings().namespace, names::PAUSE);
    if is_on(&everything) {
        return Some(
            everything.wait(Reason::Paused, "all Clusters are paused").with_remedy("Run `ashlar resume --all`."),
        );
    }
    if key.kind.is_topology() || key.kind.is_login() {
        let wait = || {
            key.wait(Reason::Paused, "it is paused")
                .with_remedy(format!("Remove its annotation {}.", annotation::PAUSED))
        };
        return is_on(key).then(wait);
    }
    let is_named_alike = matches!(key.kind, Kind::Cluster | Kind::RabbitmqCluster);
    let name = if is_named_alike { &key.name } else { ctx.get_any(key)?.label(label::INSTANCE) };
    of_cluster(ctx, &Key::new(Kind::Cluster, &key.namespace, name))
}

/// The pause of this one Cluster, if any.
pub fn of_cluster(ctx: &Context, cluster: &Key) -> Option<Wait> {
    let remedy = || format!("Run `ashlar resume {} -n {}`.", cluster.name, cluster.namespace);
    ctx.is_paused(cluster).then(|| cluster.wait(Reason::Paused, "it is paused").with_remedy(remedy()))
}
