//! Which line an object stands in, so that a bulk of new ones or a restart delays none that is in service.

use ashlar_api::{Cluster, Component, InstanceSet, Phase, Wait, keys::label};

use crate::{AnyObject, Key, Kind, Store, schedule::Rank, topology::Resource};

/// For an object that has changed. `is_known` says whether it has been planned before.
pub fn of(store: &Store, key: &Key, is_known: bool) -> Rank {
    let Some(object) = store.object(key) else { return Rank::Prompt };
    if let Some(resource) = Resource::of(object) {
        return if resource.is_current() { Rank::Routine } else { Rank::New };
    }
    let by_status = |status: Option<(Option<i64>, &Vec<Wait>)>| match status {
        None => Rank::New,
        Some((observed, waits)) if observed == object.metadata().generation && waits.is_empty() => Rank::Routine,
        Some(_) => Rank::Prompt,
    };
    match key.kind {
        _ if is_known || object.is_terminating() => Rank::Prompt,
        Kind::Cluster => by_status(
            store.get::<Cluster>(key).and_then(|it| it.status.as_ref()).map(|it| (it.observed_generation, &it.waits)),
        ),
        Kind::Component => by_status(
            store.get::<Component>(key).and_then(|it| it.status.as_ref()).map(|it| (it.observed_generation, &it.waits)),
        ),
        // One without a status belongs to a Component that is being built.
        Kind::InstanceSet => match store.get::<InstanceSet>(key).and_then(|it| it.status.as_ref()) {
            Some(status) => by_status(Some((status.observed_generation, &status.waits))),
            None => Rank::Prompt,
        },
        _ => Rank::Prompt,
    }
}

/// Whether it is a Component of a new Cluster, and has nothing to show yet.
pub fn is_unbuilt(store: &Store, key: &Key) -> bool {
    let component = store.get::<Component>(key).filter(|it| it.status.is_none() && !it.is_terminating());
    let cluster = component.map(|it| Key::new(Kind::Cluster, it.namespace(), it.label(label::INSTANCE)));
    cluster.and_then(|key| store.get::<Cluster>(&key)?.status.as_ref()?.phase) == Some(Phase::Creating)
}
