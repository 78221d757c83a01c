//! The brake: while it is on, a pass reports what it sees and does nothing else.

use ashlar_api::{
    Reason, Wait,
    keys::{annotation, label},
    names,
};

use crate::{Key, Kind, pass::Pass};

/// The brake that is on for this object, if any.
pub fn find(pass: &Pass, key: &Key) -> Option<Wait> {
    let is_on = |holder: &Key| pass.get_any(holder).is_some_and(|it| it.annotation(annotation::PAUSED) == Some("true"));
    let everything = Key::new(Kind::ConfigMap, &pass.settings().namespace, names::BRAKE);
    if is_on(&everything) {
        return Some(
            everything.wait(Reason::Paused, "all Clusters are paused").with_remedy("Run `ashlar resume --all`."),
        );
    }
    let name = if key.kind == Kind::Cluster { &key.name } else { pass.get_any(key)?.label(label::INSTANCE) };
    let cluster = Key::new(Kind::Cluster, &key.namespace, name);
    let wait = || {
        cluster
            .wait(Reason::Paused, "it is paused")
            .with_remedy(format!("Run `ashlar resume {name} -n {}`.", key.namespace))
    };
    pass.is_paused(&cluster).then(wait)
}
