//! The brake: while it is on, a pass reports what it sees, keeps a primary serving, and does nothing else.

use ashlar_api::{
    Reason, Wait,
    keys::{annotation, label},
    names,
};

use crate::{Key, Kind, pass::Pass};

/// The brake that is on for this object, if any.
pub fn find(pass: &Pass, key: &Key) -> Option<Wait> {
    let is_on = |holder: &Key| pass.get_any(holder).is_some_and(|it| it.flag(annotation::PAUSED));
    let everything = Key::new(Kind::ConfigMap, &pass.settings().namespace, names::PAUSE);
    if is_on(&everything) {
        return Some(
            everything.wait(Reason::Paused, "all Clusters are paused").with_remedy("Run `ashlar resume --all`."),
        );
    }
    if key.kind.is_topology() {
        let wait = || {
            key.wait(Reason::Paused, "it is paused")
                .with_remedy(format!("Remove its annotation {}.", annotation::PAUSED))
        };
        return is_on(key).then(wait);
    }
    let name = if key.kind == Kind::Cluster { &key.name } else { pass.get_any(key)?.label(label::INSTANCE) };
    of_cluster(pass, &Key::new(Kind::Cluster, &key.namespace, name))
}

pub fn of_cluster(pass: &Pass, cluster: &Key) -> Option<Wait> {
    let remedy = || format!("Run `ashlar resume {} -n {}`.", cluster.name, cluster.namespace);
    pass.is_paused(cluster).then(|| cluster.wait(Reason::Paused, "it is paused").with_remedy(remedy()))
}
