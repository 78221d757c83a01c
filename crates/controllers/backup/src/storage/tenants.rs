//! Which folders of a store a namespace owns, and which namespaces may have the store's own keys.

use std::collections::BTreeSet;

use ashlar_api::{
    Reason, Wait,
    backup::{Backup, BackupRepo},
};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_protocol::gateway::{is_within, segments};
use ashlar_runtime::Context;
use ashlar_shared::index;

#[derive(Clone)]
pub struct Tenants {
    /// Every `pathPrefix` that the BackupRepo has had, because backups stay where they were written.
    pub prefixes: BTreeSet<String>,
    /// The namespaces that got the store's keys before there was a gateway. Their workers may be unable to reach one.
    pub legacy: BTreeSet<String>,
    /// The namespaces whose workers get the store's keys, or `*` for all.
    pub direct: BTreeSet<String>,
}

fn absolute<'p>(parts: impl Iterator<Item = &'p str>) -> String {
    format!("/{}", Vec::from_iter(parts).join("/"))
}

impl Tenants {
    pub fn of(ctx: &Context, repo: &BackupRepo) -> Self {
        let current = absolute(segments(&repo.spec.path_prefix));
        let mut prefixes = BTreeSet::from_iter(repo.status.iter().flat_map(|status| status.path_prefixes.clone()));
        let mut legacy =
            BTreeSet::from_iter(repo.status.iter().flat_map(|status| status.legacy_access_namespaces.clone()));
        // A status without a prefix was written before the gateway existed.
        if prefixes.is_empty() && repo.status.as_ref().is_some_and(|status| status.phase.is_some()) {
            for backup in ctx.list::<Backup>(&index::users_of(Kind::BackupRepo, repo.name())) {
                let path = backup.status.as_ref().map_or("", |status| &status.path);
                let namespace = backup.namespace();
                if segments(path).any(|segment| segment == namespace) {
                    legacy.insert(namespace.into());
                    if !is_within(path, &format!("{current}/{namespace}")) {
                        prefixes.insert(absolute(segments(path).take_while(|segment| *segment != namespace)));
                    }
                }
            }
        }
        prefixes.insert(current);
        match &repo.spec.direct_access_namespaces {
            Some(named) => Self { prefixes, legacy: BTreeSet::new(), direct: named.iter().cloned().collect() },
            None => Self { prefixes, direct: legacy.clone(), legacy },
        }
    }

    pub fn has_keys(&self, namespace: &str) -> bool {
        self.direct.contains(namespace) || self.direct.contains("*")
    }

    /// The namespace's folder under each prefix. A folder that contains another prefix is left out, because it holds
    /// other namespaces' backups.
    pub fn folders(&self, namespace: &str) -> Vec<String> {
        let all = self.prefixes.iter().map(|prefix| absolute(segments(prefix).chain([namespace])));
        all.filter(|folder| !self.prefixes.iter().any(|prefix| is_within(prefix, folder))).collect()
    }

    /// A path with `$` belongs to no namespace, because the kubelet could expand it to anything.
    pub fn owns(&self, namespace: &str, path: &str) -> bool {
        !path.contains('$') && self.folders(namespace).iter().any(|folder| is_within(path, folder))
    }

    /// Refuses a path that the namespace of `object` does not own.
    pub fn check(&self, object: &dyn AnyObject, path: &str) -> Result<(), Wait> {
        if self.owns(object.namespace(), path) {
            return Ok(());
        }
        let message = format!("the path {path:?} is outside the folder of its namespace in the BackupRepo");
        Err(object.key().wait(Reason::NotAllowed, message).with_remedy(
            "Remove what sets that path. Another namespace's Backup is restored by its name, if it allows that.",
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tenants(prefixes: &[&str]) -> Tenants {
        let prefixes = prefixes.iter().map(ToString::to_string).collect();
        Tenants { prefixes, legacy: BTreeSet::new(), direct: BTreeSet::new() }
    }

    #[test]
    fn a_namespace_owns_its_folder_under_each_prefix_unless_that_holds_the_others() {
        assert_eq!(tenants(&["/"]).folders("a"), ["/a"]);
        assert_eq!(tenants(&["/", "/site"]).folders("a"), ["/a", "/site/a"]);
        assert_eq!(tenants(&["/", "/site"]).folders("site"), ["/site/site"]);
        let site = tenants(&["/site"]);
        assert!(site.owns("a", "/site/a/db/today"));
        for path in ["/site/ab/db", "/site/b/a", "/a/db", "/site/a/../b", "/site/a/$(UP)/b", ""] {
            assert!(!site.owns("a", path), "{path}");
        }
    }
}
