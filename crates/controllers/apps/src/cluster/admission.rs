//! Keeps a Cluster from passing on a spec that has a mistake, or that does not fit the existing data.
//!
//! The Component then keeps its last spec, so it is still repaired and fails over. A mistake that the Component already
//! has blocks nothing, because otherwise an upgrade of the operator could freeze a Cluster.

use ashlar_api::{
    Cluster, Component, ComponentDefinition, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{annotations, lookup::name_of};

use super::{ComponentGroup, ComponentGroups, components, layout::Layout, size};
use crate::{
    component::{self, mistakes},
    restore::is_restored,
};

/// The mistakes in the Cluster's own metadata. `definitions` are the names of its ComponentDefinitions.
pub fn own_mistakes(ctx: &Context, cluster: &Cluster, definitions: impl Iterator<Item = String>) -> Vec<Wait> {
    let mut found: Vec<Wait> =
        annotations::mistakes(cluster).iter().map(|mistake| mistake.wait(&cluster.key(), "metadata.")).collect();
    if cluster.annotation(annotation::DURABILITY).is_some() {
        let definitions: Vec<_> = definitions.map(|name| ctx.get::<ComponentDefinition>("", &name)).collect();
        let ignores_durability = |found: &Option<&ComponentDefinition>| {
            found.is_some_and(|definition| !definition.flag(annotation::FAILOVER))
        };
        if !definitions.is_empty() && definitions.iter().all(ignores_durability) {
            found.push(mistakes::ignored_durability(cluster).at("metadata.annotations"));
        }
    }
    found
}

/// Nothing is made for a new Cluster that has too many pods, or a mistake in its own metadata.
pub fn check(ctx: &Context, cluster: &Cluster, layout: &Layout, groups: &ComponentGroups) -> Result<(), Wait> {
    if !groups.values().all(ComponentGroup::is_new) {
        return Ok(());
    }
    if let Some(excess) = size::excess(ctx, cluster) {
        return Err(excess.wait.at("spec"));
    }
    if is_restored(cluster) {
        return Ok(());
    }
    let definition = |desired| components::predict_choice(ctx, cluster, desired, None).unwrap_or_default().definition;
    own_mistakes(ctx, cluster, layout.components.iter().map(definition)).into_iter().next().map_or(Ok(()), Err)
}

/// The reasons not to write this Component.
pub fn rejections(ctx: &Context, cluster: &Cluster, group: &ComponentGroup, desired: &Component) -> Vec<Wait> {
    let own = group.live.iter().copied().find(|live| live.name() == desired.name());
    if own.is_some_and(|live| live.spec == desired.spec) {
        return Vec::new();
    }
    let mut found = mistakes::of(ctx, desired);
    // A new shard may repeat the mistakes of the existing shards.
    for live in own.map_or(group.live.clone(), |own| vec![own]) {
        if !found.is_empty() {
            let existing = mistakes::of(ctx, live);
            found.retain(|new| existing.iter().all(|old| old.message != new.message));
        }
    }
    if group.live.is_empty() && !group.is_new() {
        // The Component was deleted by accident, and must be recreated for its pods.
        found.clear();
    } else if group.is_new() && is_restored(cluster) {
        let definition = ctx.get::<ComponentDefinition>("", &desired.spec.comp_def);
        let lacks_claim = definition
            .is_some_and(|definition| !mistakes::ephemeral_volumes(definition, &desired.spec.settings).is_empty());
        found.retain(|mistake| lacks_claim && mistake.field.starts_with("volumeClaimTemplates"));
    }
    if let Err(wait) = component::check_data(ctx, desired) {
        found = vec![wait];
    }
    let object = cluster.key().object_name();
    let name = name_of(desired);
    found
        .into_iter()
        .map(|wait| Wait { object: object.clone(), message: format!("in {name}, {}", wait.message), ..wait })
        .collect()
}

/// Returns whether all of the group's Components may be written. If not, none may, and the status says why.
pub fn admit(ctx: &mut Context, cluster: &Cluster, group: &mut ComponentGroup, desired: &[Component]) -> bool {
    let found = match &group.too_large {
        Some(wait) => Some(vec![wait.clone()]),
        None => {
            desired.iter().map(|component| rejections(ctx, cluster, group, component)).find(|found| !found.is_empty())
        }
    };
    let Some(found) = found else { return true };
    found.into_iter().for_each(|wait| ctx.wait(wait));
    // Backups and restores go by the definition and the version in the status.
    if let Some(running) = group.live.first().map(|live| components::choice_of(live)) {
        components::record_choice(group, &running);
    }
    false
}

/// The Component with its live spec, except for `stop` and the policies for its volumes. None if it does not exist yet.
pub fn with_live_spec(group: &ComponentGroup, mut desired: Component) -> Option<Component> {
    let live = group.live.iter().find(|live| live.name() == desired.name())?;
    let wanted = std::mem::replace(&mut desired.spec, live.spec.clone());
    desired.spec.termination_policy = wanted.termination_policy;
    desired.spec.settings.stop = wanted.settings.stop;
    desired.spec.settings.persistent_volume_claim_retention_policy =
        wanted.settings.persistent_volume_claim_retention_policy;
    let definition =
        [label::APP_COMPONENT, label::COMPONENT_DEFINITION].map(|key| (key.into(), live.spec.comp_def.clone()));
    desired.metadata.labels.get_or_insert_default().extend(definition);
    Some(desired)
}
