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
///
/// It lists the revisions that are installed. A wider pattern would also select a user's copy of a definition, such as
/// `postgresql-16-1.0.1`, and replace the copy's own image with ours.
pub fn every_revision(revisions: &[Revision], base: &str) -> String {
    Vec::from_iter(revisions.iter().map(|revision| revision.name(base))).join("|")
}
