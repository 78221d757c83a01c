//! Revisions of an engine's definitions.
//!
//! A change to a released ComponentDefinition or template would restart the pods of every Cluster that uses it. Such a
//! change goes into a new revision: existing Clusters keep theirs, and new Clusters get the newest.

use std::fmt;

/// The end of a definition's name, as in `postgresql-18-1.0.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision(pub u16, pub u16, pub u16);

impl Revision {
    pub const FIRST: Self = Self(1, 0, 0);

    /// The name of an object in this revision.
    pub fn name(self, base: &str) -> String {
        format!("{base}-{self}")
    }

    /// The same, for an object whose first revision was released under the base name alone.
    pub fn name_unless_first(self, base: &str) -> String {
        if self == Self::FIRST { base.to_owned() } else { self.name(base) }
    }
}

impl fmt::Display for Revision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// A pattern for the names that [`Revision::name`] makes of this base.
pub fn every_revision(base: &str) -> String {
    format!(r"^{}-[0-9]+\.[0-9]+\.[0-9]+", base.replace('.', r"\."))
}
