//! Which SidecarDefinitions each member gets. It follows from the spec, so a host has its sidecar from its first pod on,
//! even if the owner is created later.

use std::collections::BTreeMap;

use ashlar_api::{Cluster, DefinitionPhase, Sidecar, SidecarDefinition};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::{index, validate, versions};

use super::{Members, components, layout::Layout};
use crate::definitions::sidecar::{is_owner, selects};

pub fn assign(ctx: &mut Context, cluster: &Cluster, layout: &Layout, members: &mut Members) {
    let mut all = ctx.list::<SidecarDefinition>(&index::cluster_wide());
    if all.is_empty() {
        return;
    }
    all.sort_by(|left, right| versions::compare_names(left.name(), right.name()));
    // A mistake in one member's spec must not take a sidecar from the pods of another.
    let definition_of = |wish: &super::Wish| {
        let member = members.get(&wish.name);
        let running = || Some(member?.live.first()?.spec.comp_def.clone());
        components::foresee(ctx, cluster, wish, member).ok().map(|choice| choice.definition).or_else(running)
    };
    let engines = Vec::from_iter(layout.wishes.iter().filter_map(|wish| Some((&wish.name, definition_of(wish)?))));
    let owner_of = |it: &SidecarDefinition| engines.iter().map(|(_, name)| name).find(|name| is_owner(&it.spec, name));
    let offers = Vec::from_iter(all.into_iter().filter_map(|it| Some((it, owner_of(it)?))));

    for (name, engine) in &engines {
        let Some(member) = members.get_mut(*name) else { continue };
        let is_held = |it: &SidecarDefinition| {
            member.live.iter().flat_map(|live| &live.spec.sidecars).any(|held| held.sidecar_def == it.name())
        };
        let mut fitting = Vec::from_iter(offers.iter().filter(|(it, _)| selects(&it.spec, engine)));
        fitting.retain(|(it, _)| is_held(it) || !is_faulty(it));
        fitting.sort_by_key(|(it, _)| is_held(it));
        let chosen = BTreeMap::from_iter(fitting.into_iter().map(|offer| (&offer.0.spec.name, offer)));
        let sidecar = |(it, owner): &(&SidecarDefinition, &String)| Sidecar {
            name: it.spec.name.clone(),
            owner: owner.to_string(),
            sidecar_def: it.name().into(),
        };
        member.sidecars = chosen.into_values().map(sidecar).collect();
    }
    for (it, owner) in &offers {
        let is_placed = members.values().flat_map(|member| &member.sidecars).any(|held| held.name == it.spec.name);
        if !is_placed && engines.len() == layout.wishes.len() {
            let status = it.status.as_ref().map(|status| &status.common);
            let lack = format!("{owner} brings this sidecar, and the Cluster has no member that it selects");
            let fault = validate::usable(*it, status).err();
            ctx.wait(fault.unwrap_or_else(|| it.key().invalid(lack).with_remedy("Add such a member.")));
        }
    }
}

fn is_faulty(definition: &SidecarDefinition) -> bool {
    definition.status.as_ref().is_some_and(|status| status.common.phase == Some(DefinitionPhase::Unavailable))
}
