//! The operator's permissions, as they follow from the controllers' registrations.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_kinds::Kind;
use ashlar_runtime::{Access, Family};

use crate::registry;

/// A kind or one of its subresources.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub kind: Kind,
    pub subresource: Option<&'static str>,
}

/// The verbs that a family of controllers needs on each resource.
pub fn permissions(family: Family) -> BTreeMap<Target, BTreeSet<&'static str>> {
    let mut all = BTreeMap::<_, BTreeSet<_>>::new();
    let mut allow =
        |kind, subresource, verbs: &[&'static str]| all.entry(Target { kind, subresource }).or_default().extend(verbs);
    for (registration, resource) in
        registry().custom_resources().filter(|(registration, _)| registration.family == family)
    {
        // A controller keeps finalizers on its objects, and marks those that have a misspelt annotation.
        allow(registration.kind, None, &["get", "list", "watch", "patch"]);
        allow(registration.kind, Some("status"), &["patch"]);
        // An owner reference that blocks its owner's deletion needs this.
        allow(registration.kind, Some("finalizers"), &["update"]);
        for &(kind, access) in resource.uses {
            allow(kind, None, &["get", "list", "watch"]);
            match access {
                Access::Read => {}
                Access::Create => allow(kind, None, &["create"]),
                Access::Patch => allow(kind, None, &["patch"]),
                Access::Delete => allow(kind, None, &["delete"]),
                Access::Manage => allow(kind, None, &["create", "patch", "delete"]),
                Access::Resize => allow(kind, Some("resize"), &["patch"]),
            }
        }
    }
    all
}
