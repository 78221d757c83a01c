//! The order of reconciles in a [fast](crate::World::fast) world: one Cluster at a time, and within it from the pods up.
//!
//! A real operator may take due objects in this order too. It saves the reconciles that only pass on a state that is
//! about to change, and it keeps a Cluster's objects parsed while they are in use.

use std::{
    collections::{BTreeSet, HashMap, VecDeque, hash_map::Entry},
    sync::Arc,
};

use ashlar_api::keys::label;
use ashlar_planner::{Key, Kind, Store};

/// The objects that are due, by their Cluster. An object that has no Cluster stands alone.
#[derive(Default)]
pub struct ClusterQueue {
    /// A Cluster that becomes due again goes to the end. So an object that all Clusters read and write, such as the
    /// record of host ports, costs each of them one more reconcile, and not one for every later Cluster.
    order: VecDeque<Key>,
    due: HashMap<Key, BTreeSet<(u8, Arc<Key>)>>,
}

impl ClusterQueue {
    pub fn push(&mut self, key: Arc<Key>, store: &Store) {
        let cluster = match store.object(&key).map_or("", |object| object.label(label::INSTANCE)) {
            name if name.is_empty() || key.kind == Kind::Cluster => Key::clone(&key),
            name => Key::new(Kind::Cluster, &key.namespace, name),
        };
        let due = match self.due.entry(cluster) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                self.order.push_back(entry.key().clone());
                entry.insert(BTreeSet::new())
            }
        };
        due.insert((level(key.kind), key));
    }

    /// A Cluster stays in front until a call finds it with nothing due, so the effects of its last reconcile come next.
    pub fn pop(&mut self) -> Option<Arc<Key>> {
        loop {
            let cluster = self.order.front()?;
            if let Some((_, key)) = self.due.get_mut(cluster).and_then(BTreeSet::pop_first) {
                return Some(key);
            }
            self.due.remove(cluster);
            self.order.pop_front();
        }
    }
}

/// An object goes after those whose status it reads.
fn level(kind: Kind) -> u8 {
    match kind {
        Kind::InstanceSet => 0,
        Kind::Component => 1,
        Kind::Cluster => 2,
        _ => 3,
    }
}
