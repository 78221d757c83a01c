//! What the store keeps of each kind.

use ashlar_kinds::AnyObject;

use super::Scope;

/// What the store keeps of a kind's objects, and which of their changes queue a reader.
#[derive(Clone, Copy)]
pub struct Cache {
    pub watched: Watched,
    /// The scopes in which an object is listed.
    pub indexes: fn(&dyn AnyObject) -> Vec<Scope>,
    /// Bytes that change when the spec does, for readers that a new status must not queue. None if the kind has no such
    /// readers.
    pub spec: fn(&dyn AnyObject) -> Option<Vec<u8>>,
    /// No controller reads more than `spec`, so no other change queues a reader.
    pub ignores_status: bool,
    /// Cuts an object's JSON down to what controllers read.
    pub trim: Option<fn(&str) -> String>,
    /// Brings an object that an earlier release stored into the current form, before any controller reads it.
    pub migrate: fn(&mut dyn AnyObject),
    /// Objects hold secrets, so no part of one may stay in memory after it is gone.
    pub is_sensitive: bool,
    /// Whether an object that has left its watch may only have lost our label. It is then fetched when it is read.
    pub may_have_lost_label: fn(&dyn AnyObject) -> bool,
}

impl Cache {
    /// A cache that keeps whole objects, and queues their readers for every change.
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
    /// Ours, and the names of the others. One of those is fetched when a controller reads it.
    OursAndNamesOfOthers,
    /// For kinds whose other objects change all the time, such as pods.
    OnlyOurs,
}
