//! The extensions that a component's image must have.

use std::collections::BTreeSet;

use ashlar_api::{Cluster, Component, Reason, database::Database};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{index, lookup, versions::image_rules::ImageRules};

use super::ComponentGroup;

/// Adds to the Component's own `extensions` those that it has had before, and those that its Databases ask for.
///
/// Tables may need an extension long after its Database is gone, so the list only grows. A Database never makes the
/// Component invalid: if no image has its extension, the Database says so.
pub fn complete(ctx: &Context, cluster: &Cluster, group: Option<&ComponentGroup>, component: &mut Component) {
    let Some(definition) = ctx.get("", &component.spec.comp_def) else { return };
    let rules = ImageRules::of(ctx, definition);
    let name = lookup::name_of(component).to_owned();
    let settings = &mut component.spec.settings;
    let earlier = group.into_iter().flat_map(|group| {
        // An image that cannot be pulled has never run, and the user must be able to take the request back.
        let live = group.live.iter().filter(|_| !is_image_unusable(group));
        live.flat_map(|live| &live.spec.settings.extensions).chain(&group.record().extensions)
    });
    let mut all = BTreeSet::from_iter(settings.extensions.iter().cloned());
    all.extend(earlier.filter(|name| rules.extensions().contains(name.as_str())).cloned());

    let asks = |database: &Database| {
        [name.as_str(), ""].contains(&database.spec.login.cluster_ref.component.as_str())
            && !database.is_terminating()
            && cluster.allows_databases_of(database.namespace())
            // With one replica, a new image means an outage, which only the Cluster's own namespace may cause.
            && (settings.replicas > 1 || database.namespace() == cluster.namespace())
    };
    for extension in rules.extensions() {
        let with_it = Vec::from_iter(all.iter().cloned().chain([extension.to_owned()]));
        let scope = index::extension(cluster.namespace(), cluster.name(), extension);
        if !all.contains(extension)
            && settings.image.is_empty()
            && ctx.list_specs(scope).into_iter().any(asks)
            && rules.image(&settings.service_version, &with_it).is_some()
        {
            all.insert(extension.into());
        }
    }
    settings.extensions = all.into_iter().collect();
}

/// Whether the image for the extensions has failed its check, so that no replica has it.
fn is_image_unusable(group: &ComponentGroup) -> bool {
    let mut waits = group.live.iter().flat_map(|live| &live.status).flat_map(|status| &status.waits);
    waits.any(|wait| wait.field == crate::component::IMAGE_FIELD && wait.reason != Reason::PodStarting)
}

/// Records the extensions once the pods have them. A restore and a recreated Component go by this record.
pub fn record(group: &mut ComponentGroup) {
    let is_checked = |live: &&&Component| {
        let status = live.status.as_ref().filter(|status| status.observed_generation == live.metadata.generation);
        status.is_some_and(|status| status.waits.iter().all(|wait| wait.field != crate::component::IMAGE_FIELD))
    };
    if let Some(live) = group.live.iter().find(is_checked) {
        group.status.common.extensions.clone_from(&live.spec.settings.extensions);
    }
}
