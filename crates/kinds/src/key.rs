//! The name of one object, and the waits that point at it.

use std::fmt;

use ashlar_api::{ObjectName, Reason, Wait};

use crate::Kind;

/// Names an object of any kind. The object need not exist.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub kind: Kind,
    /// Empty for a cluster-wide object.
    pub namespace: String,
    pub name: String,
}

impl Key {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Self {
        Self { kind, namespace: namespace.into(), name: name.into() }
    }

    /// The key as a status shows it.
    pub fn object_name(&self) -> ObjectName {
        ObjectName { kind: self.kind.to_string(), namespace: self.namespace.clone(), name: self.name.clone() }
    }

    /// A wait for this object. `message` follows the object's name, so it calls the object "it".
    pub fn wait(&self, reason: Reason, message: impl Into<String>) -> Wait {
        Wait { reason, object: self.object_name(), message: message.into(), ..Default::default() }
    }

    /// The wait for a mistake in this object's spec.
    pub fn invalid(&self, message: impl Into<String>) -> Wait {
        self.wait(Reason::InvalidSpec, message).with_remedy("Correct the spec.")
    }

    /// The wait for this object to be created.
    pub fn missing(&self) -> Wait {
        self.wait(Reason::MissingObject, "it does not exist").with_remedy("Create it, or correct what refers to it.")
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.object_name().fmt(f)
    }
}
