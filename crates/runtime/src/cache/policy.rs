//! What the store keeps of each kind.

use ashlar_kinds::AnyObject;

use super::Scope;

/// What the store keeps of a kind's objects, and whom their changes wake.
#[derive(Clone, Copy)]
pub struct Cache {
    pub watched: Watched,
    /// The lists that an object appears in.
    pub indexes: fn(&dyn AnyObject) -> Vec<Scope>,
    /// Bytes that change when the spec does, for readers whom a new status must not wake. None if there are no such.
    pub spec: fn(&dyn AnyObject) -> Option<Vec<u8>>,
    /// No controller reads more than `spec`, so no other change wakes anyone.
    pub ignores_status: bool,
    /// Cuts an object's JSON down to what controllers read.
    pub trim: Option<fn(&str) -> String>,
    /// Brings an object that an earlier release stored into the current form, before any controller reads it.
    pub migrate: fn(&mut dyn AnyObject),
    /// No part of an object may outlive it in memory.
    pub is_sensitive: bool,
    /// Whether an object that has left its watch may only have lost our label. It is then fetched when it is read.
    pub may_have_lost_label: fn(&dyn AnyObject) -> bool,
}

impl Cache {
    pub fn new(watched: Watched, indexes: fn(&dyn AnyObject) -> Vec<Scope>) -> Self {
        Self {
            watched,
            indexes,
            spec: |_| None,
            ignores_status: false,
            trim: None,
            migrate: |_| {},
            is_sensitive: false,
            may_have_lost_label: |_| false,
        }
    }
}

/// Which objects of a kind are watched. "Ours" have the label `app.kubernetes.io/managed-by`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Watched {
    All,
    /// Of other objects only the names are held, and one is fetched when a controller reads it.
    OursAndNamesOfOthers,
    /// For kinds whose other objects change all the time.
    OnlyOurs,
}
