//! Decides which shards a sharding has, and which of them stay.

use std::collections::{BTreeMap, HashSet};

use ashlar_api::{
    Cluster, ClusterSharding, Component, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::{Context, digest};
use ashlar_shared::{
    index,
    validate::{Invalid, distinct},
};

use super::{ComponentGroup, full_name, is_retired, orphans, scope};
use crate::restore::is_restored;

pub const MAX_SHARDS: i32 = 2048;

/// No vowels and nothing that looks like one, so that no id is a word.
const ID_ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";

/// A shard's state. When there are too many shards, those in an earlier state are kept first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
pub enum State {
    Active,
    /// shardAdd may have moved data here.
    Adding,
    /// shardAdd has not started.
    Due,
    /// shardRemove has to succeed before the shard is deleted.
    Leaving,
}

pub struct Shard<'a> {
    /// The sharding's name and the shard's id.
    pub name: String,
    /// The name of the shard's template. Empty for the default template.
    pub template: String,
    pub live: Option<&'a Component>,
    pub state: State,
    pub is_wanted: bool,
}

/// The shards that exist or should exist, sorted by name. Those that were deleted on purpose are left out.
pub fn assign<'a>(
    ctx: &Context<'a>,
    cluster: &Cluster,
    spec: &ClusterSharding,
    group: &ComponentGroup<'a>,
) -> Result<Vec<Shard<'a>>, Wait> {
    let counts = counts(spec)
        .map_err(|fault| cluster.key().invalid(format!("sharding {}: {fault}", spec.name)).at("shardTemplates"))?;
    let mut shards = existing(ctx, cluster, spec, group);
    if !group.status.bootstrapped && !is_restored(cluster) {
        add_retained(ctx, cluster, spec, &mut shards)?;
    }
    let is_offline =
        |name: &str| spec.offline.iter().any(|offline| *offline == full_name(cluster, name) || offline == name);
    for shard in shards.values_mut().filter(|shard| shard.template.is_empty()) {
        let id = shard.name.rsplit('-').next().unwrap_or_default();
        let listing = spec.shard_templates.iter().find(|template| template.shard_ids.iter().any(|listed| listed == id));
        shard.template = listing.map(|template| template.name.clone()).unwrap_or_default();
    }

    // Every reconcile tries the same ids, so a create request whose response was lost makes no second shard.
    let mut fresh = (0..u32::from(u16::MAX)).map(|attempt| {
        let bytes = digest::bytes(&(cluster.uid(), &spec.name, attempt));
        let id: String =
            bytes[..3].iter().map(|byte| char::from(ID_ALPHABET[usize::from(*byte) % ID_ALPHABET.len()])).collect();
        format!("{}-{id}", spec.name)
    });
    for (template, count) in counts {
        let mut own: Vec<&mut Shard> =
            shards.values_mut().filter(|shard| shard.template == template && !is_offline(&shard.name)).collect();
        own.sort_by_key(|shard| shard.state);
        let lacking = count.saturating_sub(own.len());
        for shard in own.into_iter().take(count) {
            shard.is_wanted = true;
        }
        for _ in 0..lacking {
            // A new shard must not inherit the retained volumes of an old one.
            let is_taken = |name: &str| {
                let scope = index::component(cluster.namespace(), &full_name(cluster, name));
                [Kind::Component, Kind::PersistentVolumeClaim]
                    .into_iter()
                    .any(|kind| ctx.names(kind, &scope).next().is_some())
            };
            let name = fresh.find(|name| !shards.contains_key(name) && !is_offline(name) && !is_taken(name));
            let name = name.ok_or_else(|| cluster.key().invalid(format!("sharding {} has no id left", spec.name)))?;
            let state = if group.status.bootstrapped { State::Due } else { State::Active };
            shards.insert(name.clone(), Shard { name, template: template.into(), live: None, state, is_wanted: true });
        }
    }
    Ok(shards.into_values().collect())
}

/// How many shards each template has.
pub fn counts(spec: &ClusterSharding) -> Result<Vec<(&str, usize)>, Invalid> {
    distinct("shardTemplates", spec.shard_templates.iter().map(|template| &template.name))?;
    let count =
        |number: i32| usize::try_from(number).map_err(|_| Invalid::new(format!("{number} is no number of shards")));
    let named =
        spec.shard_templates.iter().map(|template| Ok((template.name.as_str(), count(template.shards.unwrap_or(0))?)));
    let mut counts = named.collect::<Result<Vec<_>, Invalid>>()?;
    let taken: usize = counts.iter().map(|(_, count)| count).sum();
    let rest = count(spec.shards)?.checked_sub(taken);
    counts.push((
        "",
        rest.ok_or_else(|| {
            Invalid::new(format!("its shardTemplates have {taken} shards, and it has only {}", spec.shards))
        })?,
    ));
    Ok(counts)
}

/// The existing shards. One whose Component was deleted by accident is found by its InstanceSet, PVCs or pods.
fn existing<'a>(
    ctx: &Context<'a>,
    cluster: &Cluster,
    spec: &ClusterSharding,
    group: &ComponentGroup<'a>,
) -> BTreeMap<String, Shard<'a>> {
    let shard = |object: &dyn AnyObject, live: Option<&'a Component>| {
        let name = object.label(label::COMPONENT).to_owned();
        let state = object.annotation(annotation::SHARD_STATE).and_then(|state| state.parse().ok());
        let template = object.label(label::SHARD_TEMPLATE).into();
        (name.clone(), Shard { name, template, live, state: state.unwrap_or(State::Active), is_wanted: false })
    };
    let kept = group.live.iter().filter(|component| !is_retired(component));
    let mut shards: BTreeMap<_, _> = kept.map(|component| shard(*component, Some(component))).collect();

    let components: HashSet<&str> = group.live.iter().map(|component| component.name()).collect();
    let has_component = |name: &str| components.contains(name);
    let sets = ctx.names(Kind::InstanceSet, &scope(cluster)).filter(|key| !has_component(&key.name));
    let mut leftovers: Vec<&dyn AnyObject> = sets.filter_map(|key| ctx.get_any(key)).collect();
    let is_left_behind = |claim: &&dyn AnyObject| {
        claim.annotation(annotation::ORPHAN_OF) == Some(cluster.uid()) && !claim.is_terminating()
    };
    leftovers.extend(ctx.list_any(Kind::PersistentVolumeClaim, &orphans(cluster)).into_iter().filter(is_left_behind));
    if shards.len() < usize::try_from(spec.shards).unwrap_or_default() {
        leftovers.extend(ctx.list_any(Kind::Pod, &scope(cluster)).into_iter().filter(|pod| !pod.is_terminating()));
    }
    for object in leftovers.into_iter().filter(|object| object.label(label::SHARDING) == spec.name) {
        let (name, shard) = shard(object, None);
        if !has_component(&full_name(cluster, &name)) && object.annotation(annotation::RETIRED).is_none() {
            shards.entry(name).or_insert(shard);
        }
    }
    shards
}

/// Adds the shards whose PVCs an earlier sharding of this name retained. A new sharding reuses all of them, or none.
fn add_retained(
    ctx: &Context,
    cluster: &Cluster,
    spec: &ClusterSharding,
    shards: &mut BTreeMap<String, Shard>,
) -> Result<(), Wait> {
    let mut claims = ctx.list_any(Kind::PersistentVolumeClaim, &scope(cluster));
    claims.retain(|claim| {
        claim.label(label::SHARDING) == spec.name && claim.controller().is_none() && !claim.is_terminating()
    });
    let mut retained: BTreeMap<&str, &str> =
        claims.iter().map(|claim| (claim.label(label::COMPONENT), claim.label(label::SHARD_TEMPLATE))).collect();
    retained.retain(|name, _| !shards.contains_key(*name));
    if usize::try_from(spec.shards) == Ok(shards.len() + retained.len()) {
        for (name, template) in retained {
            let name = name.to_owned();
            let template = template.to_owned();
            shards.insert(name.clone(), Shard { name, template, live: None, state: State::Active, is_wanted: false });
        }
    } else if shards.is_empty() && !retained.is_empty() {
        let name = &spec.name;
        let count = retained.len();
        let message = format!("sharding {name} has {} shards, and there are retained claims of {count}", spec.shards);
        let remedy = format!(
            "To keep the data, start with {count} shards. Otherwise delete the retained claims, or give the Cluster \
             another name."
        );
        return Err(cluster.key().invalid(message).with_remedy(remedy).at("shards"));
    }
    Ok(())
}
