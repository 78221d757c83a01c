//! Checks the operator's writes against the permissions that it is installed with.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use ashlar_planner::{
    Family, Kind, Verb, Write,
    rbac::{self, Target},
    registry,
};

type Permissions = BTreeMap<Target, BTreeSet<&'static str>>;

static PERMISSIONS: LazyLock<[(Family, Permissions); Family::ALL.len()]> =
    LazyLock::new(|| Family::ALL.map(|family| (family, rbac::permissions(family))));

/// Describes the permission that the write needs, if the family of the `writer` kind's controller lacks it.
pub fn violation(writer: Kind, write: &Write, is_new: bool) -> Option<String> {
    let (subresource, verbs): (_, &[&str]) = match write.verb {
        Verb::Create | Verb::DryRun => (None, &["create"]),
        Verb::Apply if is_new => (None, &["patch", "create"]),
        Verb::Apply | Verb::Patch | Verb::Edit | Verb::Update => (None, &["patch"]),
        Verb::Resize => (Some("resize"), &["patch"]),
        Verb::Report => (Some("status"), &["patch"]),
        Verb::Delete => (None, &["delete"]),
    };
    let target = Target { kind: write.key.kind, subresource };
    let family = registry().get(writer).family;
    let allowed =
        PERMISSIONS.iter().find(|(own, _)| *own == family).and_then(|(_, permissions)| permissions.get(&target));
    let lacking = verbs.iter().find(|verb| !allowed.is_some_and(|allowed| allowed.contains(*verb)))?;
    Some(format!("the {} controller may not {lacking} {target:?}", writer.name()))
}
