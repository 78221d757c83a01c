//! The ServiceAccounts that manifests name and expect KubeBlocks to create, as it did before 1.0.

use std::collections::BTreeSet;

use ashlar_api::{Cluster, keys::label, names};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_runtime::Context;
use k8s_openapi::api::core::v1::ServiceAccount;

use super::layout::Layout;

/// Creates the missing ones whose names begin like the operator's own. Any other name is the user's to create.
pub fn ensure(ctx: &mut Context, cluster: &Cluster, layout: &Layout) {
    let prefix = names::service_account("");
    let named = layout.components.iter().map(|desired| &desired.component.settings.service_account_name);
    for name in BTreeSet::from_iter(named.filter(|name| name.starts_with(&prefix))) {
        if !ctx.exists(&Key::new(Kind::ServiceAccount, cluster.namespace(), name)) {
            let mut metadata = cluster.child(name, labels([(label::MANAGED_BY, label::MANAGER)]));
            // It is deleted with the Cluster, but a Component whose own account has this name may still take it.
            metadata.owner_references.iter_mut().flatten().for_each(|owner| owner.controller = None);
            ctx.create(&ServiceAccount { metadata, ..Default::default() }, None);
        }
    }
}
