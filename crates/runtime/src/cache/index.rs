//! The indexes by which controllers list objects.

use ashlar_kinds::Kind;

/// The objects of one kind that are in one scope.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    pub kind: Kind,
    pub scope: Scope,
}

/// One entry of an index. A kind's [`crate::Cache::indexes`] say which scopes each object is in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Scope {
    index: &'static str,
    namespace: Box<str>,
    value: Box<str>,
}

impl Scope {
    /// `namespace` is empty for an index that spans namespaces.
    pub fn new(index: &'static str, namespace: &str, value: &str) -> Self {
        Self { index, namespace: namespace.into(), value: value.into() }
    }

    pub fn spans_namespaces(&self) -> bool {
        self.namespace.is_empty()
    }
}
