//! What the controllers read and write on behalf of each object that a user has applied.
//!
//! An applied object that reads nothing that a second one writes has the same outcome without it. `ashlar check` relies
//! on this to divide a large input among small worlds.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
};

use ashlar_api::names;
use ashlar_planner::{Dependency, Group, Key, Kind, Store, declared_by};

use crate::OPERATOR_NAMESPACE;

/// The hash of something that can be read and written. It is the same in every world.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(u64);

impl Address {
    pub fn of(target: impl Hash) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::default().hash_one(target))
    }
}

/// The accesses on behalf of one applied object, and of all objects that were made for it.
#[derive(Default)]
pub struct Accesses {
    pub reads: HashSet<Address>,
    pub writes: HashSet<Address>,
}

#[derive(Default)]
pub struct Trace {
    /// For each object, the number of the applied object that it is or was made for.
    origins: HashMap<Key, usize>,
    /// By the number that [`Self::follow`] was given.
    pub accesses: HashMap<usize, Accesses>,
    /// What was read on behalf of the objects that are not followed, such as definitions.
    pub other_reads: HashSet<Key>,
}

impl Trace {
    /// Records under `number` the accesses on behalf of this object, which is about to be applied.
    pub fn follow(&mut self, key: &Key, number: usize) {
        self.origins.insert(key.clone(), number);
    }

    fn accesses_of(&mut self, key: &Key) -> Option<&mut Accesses> {
        Some(self.accesses.entry(*self.origins.get(key)?).or_default())
    }

    pub(crate) fn record_reads(&mut self, reader: &Key, reads: &HashSet<Dependency>) {
        if let Some(accesses) = self.accesses_of(reader) {
            accesses.reads.extend(reads.iter().filter_map(read_address));
            return;
        }
        for read in reads {
            if let Dependency::Object(key) = read {
                self.other_reads.insert(key.clone());
            }
        }
    }

    pub(crate) fn record_write(&mut self, writer: &Key, written: &Key, is_new: bool) {
        let Some(&origin) = self.origins.get(writer) else { return };
        let Some(address) = object_address(written) else { return };
        self.accesses.entry(origin).or_default().writes.insert(address);
        if is_new {
            self.origins.insert(written.clone(), origin);
        }
    }

    /// Records where others find an object that has changed: by its name, in its groups, and in a broker.
    pub(crate) fn record_change(&mut self, key: &Key, store: &Store) {
        let Some(accesses) = self.accesses_of(key) else { return };
        // Whoever else writes the object changes what its readers see.
        accesses.reads.extend(object_address(key));
        accesses.writes.extend(object_address(key));
        accesses.writes.extend(store.groups_of(key).iter().filter_map(group_address));
        if key.kind.is_topology() {
            accesses.writes.extend(store.object(key).into_iter().flat_map(declared_by).map(Address::of));
        }
    }
}

fn read_address(read: &Dependency) -> Option<Address> {
    match read {
        Dependency::Object(key) | Dependency::Spec(key) | Dependency::Paused(key) => object_address(key),
        Dependency::Group(group) | Dependency::Names(group) | Dependency::Specs(group) => group_address(group),
        // An erased ID has the hash of the ID itself.
        Dependency::External(_, id) => Some(Address::of(id)),
        // An agent's reader has read its pod too, and the model's watches never fail.
        Dependency::Agent(_) | Dependency::Watches => None,
    }
}

/// Every world has its own cluster-wide objects. The record of concurrent updates only delays an update.
fn object_address(key: &Key) -> Option<Address> {
    let is_update_record =
        key.kind == Kind::ConfigMap && key.namespace == OPERATOR_NAMESPACE && key.name == names::CONCURRENT_UPDATES;
    (key.kind.is_namespaced() && !is_update_record).then(|| Address::of(key))
}

/// Of the lists that span namespaces, only those of topology objects count. The users of a definition are listed only to
/// delay its deletion or an update. Workers are listed by a UID, and their reader has read the object with that UID.
fn group_address(group: &Group) -> Option<Address> {
    (group.kind.is_topology() || !group.scope.spans_namespaces()).then(|| Address::of(group))
}
