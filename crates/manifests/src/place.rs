//! On which line each value of a document was written.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

/// A digest of the keys and indices that lead to a value. Storing the paths themselves would take far more memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct PathDigest(u64);

impl PathDigest {
    pub fn then(self, step: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.0, step).hash(&mut hasher);
        Self(hasher.finish())
    }
}

pub type Lines = HashMap<PathDigest, usize>;

/// The file and the lines in which an object was written.
#[derive(Clone, Debug, Default)]
pub struct Place {
    pub file: Arc<str>,
    pub(super) line: usize,
    pub(super) lines: Arc<Lines>,
    pub(super) digest: PathDigest,
}

impl Place {
    /// The line of the value at `path`. For a value that is absent or comes from an alias, it is the line of the
    /// nearest enclosing value.
    pub fn line_of(&self, path: &[String]) -> usize {
        path.iter().fold(self.clone(), |place, step| place.then(step)).line
    }

    pub(super) fn then(&self, step: &str) -> Self {
        let digest = self.digest.then(step);
        Self { line: self.lines.get(&digest).copied().unwrap_or(self.line), digest, ..self.clone() }
    }
}
