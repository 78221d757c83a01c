//! Which objects depend on what.
//!
//! A large installation has millions of such pairs, so a dependency is held as its hash. A collision costs one needless
//! reconcile.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use ashlar_kinds::Key;

use crate::Dependency;

#[derive(Default)]
pub struct Readers {
    hasher: RandomState,
    /// Ordered by key, so that a simulation can be replayed. None is never stored: it is only the start of a range.
    pairs: BTreeSet<(u64, Option<Arc<Key>>)>,
    /// Each object's dependencies, sorted.
    reads: HashMap<Arc<Key>, Box<[u64]>>,
    /// The dependencies for which the store keeps something as long as they have a reader.
    retained: HashMap<u64, Dependency>,
}

impl Readers {
    pub fn of(&self, dependency: &Dependency) -> impl Iterator<Item = &Arc<Key>> + use<'_> {
        self.of_hash(self.hasher.hash_one(dependency))
    }

    fn of_hash(&self, hash: u64) -> impl Iterator<Item = &Arc<Key>> {
        self.pairs.range((hash, None)..).take_while(move |(other, _)| *other == hash).flat_map(|(_, key)| key)
    }

    /// Replaces what the object depends on. Returns the retained dependencies that have lost their last reader.
    pub fn set(
        &mut self,
        key: &Arc<Key>,
        reads: &HashSet<Dependency>,
        is_retained: impl Fn(&Dependency) -> bool,
    ) -> Vec<Dependency> {
        let hash_of = |read: &Dependency| {
            let hash = self.hasher.hash_one(read);
            if is_retained(read) {
                self.retained.entry(hash).or_insert_with(|| read.clone());
            }
            hash
        };
        let mut new: Box<[u64]> = reads.iter().map(hash_of).collect();
        new.sort_unstable();
        let old = self.reads.remove(key).unwrap_or_default();
        let mut unread = Vec::new();
        self.pairs
            .extend(new.iter().filter(|hash| old.binary_search(hash).is_err()).map(|hash| (*hash, Some(key.clone()))));
        for hash in old.iter().filter(|hash| new.binary_search(hash).is_err()) {
            self.pairs.remove(&(*hash, Some(key.clone())));
            if self.of_hash(*hash).next().is_none() {
                unread.extend(self.retained.remove(hash));
            }
        }
        if !new.is_empty() {
            self.reads.insert(key.clone(), new);
        }
        unread
    }
}
