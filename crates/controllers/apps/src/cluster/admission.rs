//! What a Cluster does not pass on to its Components, because it is a mistake or the data cannot take it.
//!
//! A Component that is held back keeps its last spec, so it is still repaired and fails over. A mistake that it has
//! already is no reason to hold it back, or upgrading the operator could freeze a Cluster.

use ashlar_api::{
    Cluster, Component, ComponentDefinition, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{annotations, lookup::name_of};

use super::{Member, Members, components, layout::Layout, size};
use crate::{
    component::{self, mistakes},
    restore::is_restored,
};

/// Those in the Cluster's own metadata. `definitions` are the names of its members'.
pub fn own_mistakes(ctx: &Context, cluster: &Cluster, definitions: impl Iterator<Item = String>) -> Vec<Wait> {
    let mut found: Vec<Wait> =
        annotations::mistakes(cluster).iter().map(|it| it.wait(&cluster.key(), "metadata.")).collect();
    if cluster.annotation(annotation::DURABILITY).is_some() {
        let definitions: Vec<_> = definitions.map(|name| ctx.get::<ComponentDefinition>("", &name)).collect();
        let is_idle = |it: &Option<&ComponentDefinition>| it.is_some_and(|it| !it.flag(annotation::FAILOVER));
        if !definitions.is_empty() && definitions.iter().all(is_idle) {
            found.push(mistakes::idle_durability(cluster).at("metadata.annotations"));
        }
    }
    found
}

/// Nothing is made for a new Cluster that has too many pods, or a mistake in its own metadata.
pub fn check(ctx: &Context, cluster: &Cluster, layout: &Layout, members: &Members) -> Result<(), Wait> {
    if !members.values().all(Member::is_new) {
        return Ok(());
    }
    if let Some(excess) = size::excess(ctx, cluster) {
        return Err(excess.wait.at("spec"));
    }
    if is_restored(cluster) {
        return Ok(());
    }
    let definition = |wish| components::foresee(ctx, cluster, wish, None).unwrap_or_default().definition;
    own_mistakes(ctx, cluster, layout.wishes.iter().map(definition)).into_iter().next().map_or(Ok(()), Err)
}

/// What speaks against writing this Component of the member.
pub fn objections(ctx: &Context, cluster: &Cluster, member: &Member, desired: &Component) -> Vec<Wait> {
    let own = member.live.iter().copied().find(|live| live.name() == desired.name());
    if own.is_some_and(|live| live.spec == desired.spec) {
        return Vec::new();
    }
    let mut found = mistakes::of(ctx, desired);
    // A new shard may be like the others.
    for live in own.map_or(member.live.clone(), |own| vec![own]) {
        if !found.is_empty() {
            let held = mistakes::of(ctx, live);
            found.retain(|new| held.iter().all(|old| old.message != new.message));
        }
    }
    if member.live.is_empty() && !member.is_new() {
        // It was deleted by accident, and comes back to its pods.
        found.clear();
    } else if member.is_new() && is_restored(cluster) {
        let definition = ctx.get::<ComponentDefinition>("", &desired.spec.comp_def);
        let lacks_claim = definition.is_some_and(|it| !mistakes::unclaimed(it, &desired.spec.settings).is_empty());
        found.retain(|it| lacks_claim && it.field.starts_with("volumeClaimTemplates"));
    }
    if let Err(wait) = component::check_data(ctx, desired) {
        found = vec![wait];
    }
    let object = cluster.key().object_name();
    let name = name_of(desired);
    found
        .into_iter()
        .map(|it| Wait { object: object.clone(), message: format!("in {name}, {}", it.message), ..it })
        .collect()
}

/// Returns whether all of the member's Components may be written. If not, none may, and the status says why.
pub fn admit(ctx: &mut Context, cluster: &Cluster, member: &mut Member, desired: &[Component]) -> bool {
    let found = match &member.too_large {
        Some(wait) => Some(vec![wait.clone()]),
        None => desired.iter().map(|it| objections(ctx, cluster, member, it)).find(|found| !found.is_empty()),
    };
    let Some(found) = found else { return true };
    found.into_iter().for_each(|wait| ctx.wait(wait));
    // Backups and restores go by the definition and the version in the status.
    if let Some(running) = member.live.first().map(|live| components::choice_of(live)) {
        components::record_choice(member, &running);
    }
    false
}

/// The Component as it is, but for stopping and what becomes of its volumes. None if there is none yet.
pub fn held_back(member: &Member, mut desired: Component) -> Option<Component> {
    let live = member.live.iter().find(|live| live.name() == desired.name())?;
    let wanted = std::mem::replace(&mut desired.spec, live.spec.clone());
    desired.spec.termination_policy = wanted.termination_policy;
    desired.spec.settings.stop = wanted.settings.stop;
    desired.spec.settings.persistent_volume_claim_retention_policy =
        wanted.settings.persistent_volume_claim_retention_policy;
    let definition =
        [label::APP_COMPONENT, label::COMPONENT_DEFINITION].map(|it| (it.into(), live.spec.comp_def.clone()));
    desired.metadata.labels.get_or_insert_default().extend(definition);
    Some(desired)
}
