//! On which line each value of a document was written.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

/// A digest of the keys and indices that lead to a value. The paths themselves would take far more room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Trail(u64);

impl Trail {
    pub fn then(self, step: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.0, step).hash(&mut hasher);
        Self(hasher.finish())
    }
}

pub type Lines = HashMap<Trail, usize>;

/// Where an object is.
#[derive(Clone, Debug, Default)]
pub struct Place {
    pub file: Arc<str>,
    pub(super) line: usize,
    pub(super) lines: Arc<Lines>,
    pub(super) trail: Trail,
}

impl Place {
    /// For a value that is absent or comes from an alias, the line of the nearest thing around it.
    pub fn line_of(&self, path: &[String]) -> usize {
        path.iter().fold(self.clone(), |place, step| place.then(step)).line
    }

    pub(super) fn then(&self, step: &str) -> Self {
        let trail = self.trail.then(step);
        Self { line: self.lines.get(&trail).copied().unwrap_or(self.line), trail, ..self.clone() }
    }
}
