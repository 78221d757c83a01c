//! Assigns SidecarDefinitions to components. The assignment depends only on the spec, so a component has its sidecar
//! from its first pod on, even if the sidecar's owner is created later.

use std::collections::BTreeMap;

use ashlar_api::{Cluster, DefinitionPhase, Sidecar, SidecarDefinition};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{index, validate, versions};

use super::{ComponentGroups, components, layout::Layout};
use crate::definitions::sidecar::{is_owner, selects};

pub fn assign(ctx: &mut Context, cluster: &Cluster, layout: &Layout, groups: &mut ComponentGroups) {
    let mut all = ctx.list::<SidecarDefinition>(&index::cluster_wide());
    if all.is_empty() {
        return;
    }
    all.sort_by(|left, right| versions::compare_names(left.name(), right.name()));
    // A mistake in one component's spec must not remove a sidecar from the pods of another.
    let definition_of = |desired: &super::DesiredComponent| {
        let group = groups.get(&desired.name);
        let running = || Some(group?.live.first()?.spec.comp_def.clone());
        components::predict_choice(ctx, cluster, desired, group).ok().map(|choice| choice.definition).or_else(running)
    };
    let engines =
        Vec::from_iter(layout.components.iter().filter_map(|desired| Some((&desired.name, definition_of(desired)?))));
    let owner_of = |definition: &SidecarDefinition| {
        engines.iter().map(|(_, name)| name).find(|name| is_owner(&definition.spec, name))
    };
    let offers = Vec::from_iter(all.into_iter().filter_map(|definition| Some((definition, owner_of(definition)?))));

    for (name, engine) in &engines {
        let Some(group) = groups.get_mut(*name) else { continue };
        let is_in_use = |definition: &SidecarDefinition| {
            group
                .live
                .iter()
                .flat_map(|live| &live.spec.sidecars)
                .any(|sidecar| sidecar.sidecar_def == definition.name())
        };
        let mut fitting = Vec::from_iter(offers.iter().filter(|(definition, _)| selects(&definition.spec, engine)));
        fitting.retain(|(definition, _)| is_in_use(definition) || !is_faulty(definition));
        fitting.sort_by_key(|(definition, _)| is_in_use(definition));
        let chosen = BTreeMap::from_iter(fitting.into_iter().map(|offer| (&offer.0.spec.name, offer)));
        let sidecar = |(definition, owner): &(&SidecarDefinition, &String)| Sidecar {
            name: definition.spec.name.clone(),
            owner: owner.to_string(),
            sidecar_def: definition.name().into(),
        };
        group.sidecars = chosen.into_values().map(sidecar).collect();
    }
    for (definition, owner) in &offers {
        let is_placed =
            groups.values().flat_map(|group| &group.sidecars).any(|sidecar| sidecar.name == definition.spec.name);
        if !is_placed && engines.len() == layout.components.len() {
            let status = definition.status.as_ref().map(|status| &status.common);
            let message = format!("{owner} brings this sidecar, and the Cluster has no component that it selects");
            let fault = validate::usable(*definition, status).err();
            ctx.wait(fault.unwrap_or_else(|| definition.key().invalid(message).with_remedy("Add such a component.")));
        }
    }
}

fn is_faulty(definition: &SidecarDefinition) -> bool {
    definition.status.as_ref().is_some_and(|status| status.common.phase == Some(DefinitionPhase::Unavailable))
}
