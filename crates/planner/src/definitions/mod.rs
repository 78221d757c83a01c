//! Definitions are checked once, here, and Clusters use only those that passed.

mod component;
mod day_two;
pub mod sidecar;

use std::collections::BTreeSet;

use ashlar_api::{
    ClusterDefinition, ClusterDefinitionStatus, ComponentVersion, ComponentVersionStatus, DefinitionPhase,
    DefinitionStatus, Reason, ServiceDescriptor, ShardingDefinition, Topology, Wait, keys::finalizer,
};

pub use component::component_definition;
pub use day_two::{ops_definition, parameters_definition, renderer};

use crate::{AnyObject, Key, Kind, Scope, pass::Pass, versions};

/// Whether a definition may be used, given its status.
pub fn usable(definition: &dyn AnyObject, status: Option<&DefinitionStatus>) -> Result<(), Wait> {
    match status.filter(|status| status.observed_generation == definition.metadata().generation) {
        None => Err(definition.key().wait(Reason::Reconciling, "it is being checked")),
        Some(status) if status.phase == Some(DefinitionPhase::Available) => Ok(()),
        Some(status) => {
            Err(definition.key().wait(Reason::DefinitionUnavailable, &status.message).with_remedy("Correct it."))
        }
    }
}

fn first_user<'a>(pass: &Pass<'a>, definition: &dyn AnyObject, user: Kind) -> Option<&'a Key> {
    pass.names(user, &Scope::Definition(definition.kind(), definition.name().into())).next()
}

/// Keeps a definition for as long as something uses it. Returns what its deletion waits for.
fn protect(pass: &mut Pass, definition: &dyn AnyObject, finalizer: &str, user: Kind) -> String {
    if !definition.is_terminating() {
        pass.hold(definition, finalizer);
    } else if let Some(user) = first_user(pass, definition, user) {
        return format!("it is deleted once nothing uses it; {user} does");
    } else {
        pass.release(definition);
    }
    String::new()
}

pub fn status(definition: &dyn AnyObject, verdict: Result<(), String>, remark: String) -> DefinitionStatus {
    DefinitionStatus {
        phase: Some(if verdict.is_ok() { DefinitionPhase::Available } else { DefinitionPhase::Unavailable }),
        message: verdict.err().unwrap_or(remark),
        observed_generation: definition.metadata().generation,
    }
}

fn require(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}

pub fn distinct<'a>(what: &str, names: impl IntoIterator<Item = &'a String>) -> Result<(), String> {
    let mut seen = BTreeSet::new();
    names.into_iter().try_for_each(|name| require(seen.insert(name), || format!("two {what} are named {name:?}")))
}

pub fn cluster_definition(pass: &mut Pass, definition: &ClusterDefinition) {
    let remark = protect(pass, definition, finalizer::CLUSTER_DEFINITION, Kind::Cluster);
    let topologies = &definition.spec.topologies;
    let defaults = topologies.iter().filter(|topology| topology.default).count();
    let verdict = distinct("topologies", topologies.iter().map(|topology| &topology.name))
        .and(require(defaults <= 1, || "only one topology can be the default".into()))
        .and(topologies.iter().try_for_each(|it| check_topology(it).map_err(|fault| format!("{}: {fault}", it.name))));
    let names: BTreeSet<&str> = topologies.iter().map(|topology| topology.name.as_str()).collect();
    let new = ClusterDefinitionStatus {
        common: status(definition, verdict, remark),
        topologies: Vec::from_iter(names).join(","),
    };
    pass.report(definition, definition.status.as_ref(), &new, Vec::new());
}

fn check_topology(topology: &Topology) -> Result<(), String> {
    let members = topology.components.iter().map(|it| &it.name).chain(topology.shardings.iter().map(|it| &it.name));
    distinct("members", members.clone())?;
    let members: BTreeSet<&str> = members.map(String::as_str).collect();
    let orders = topology.orders.iter().flat_map(|orders| [&orders.provision, &orders.update, &orders.terminate]);
    for order in orders.filter(|order| !order.is_empty()) {
        let listed: Vec<&str> = order.iter().flat_map(|stage| stage.split(',')).map(str::trim).collect();
        let is_whole = listed.len() == members.len() && BTreeSet::from_iter(listed) == members;
        require(is_whole, || format!("the order {order:?} must name each of {members:?} once"))?;
    }
    Ok(())
}

pub fn component_version(pass: &mut Pass, versions: &ComponentVersion) {
    let releases = &versions.spec.releases;
    let mut named = versions.spec.compatibility_rules.iter().flat_map(|rule| &rule.releases);
    let verdict = distinct("releases", releases.iter().map(|release| &release.name)).and(named.try_for_each(|name| {
        require(releases.iter().any(|it| it.name == *name), || format!("a rule names the unknown release {name}"))
    }));
    let mut offered: Vec<&str> = releases.iter().map(|release| release.service_version.as_str()).collect();
    offered.sort_by(|left, right| versions::compare_versions(right, left));
    offered.dedup();
    let new = ComponentVersionStatus {
        common: status(versions, verdict, String::new()),
        service_versions: offered.join(","),
    };
    pass.report(versions, versions.status.as_ref(), &new, Vec::new());
}

pub fn sharding_definition(pass: &mut Pass, definition: &ShardingDefinition) {
    let remark = protect(pass, definition, finalizer::SHARDING_DEFINITION, Kind::Component);
    let spec = &definition.spec;
    let is_sound = spec.shards_limit.as_ref().is_none_or(|limit| limit.min_shards <= limit.max_shards);
    let verdict = distinct("accounts", spec.system_accounts.iter().map(|account| &account.name))
        .and(require(is_sound, || "minShards is above maxShards".into()))
        .and(require(!spec.template.comp_def.is_empty(), || "template.compDef is empty".into()));
    pass.report(definition, definition.status.as_ref(), &status(definition, verdict, remark), Vec::new());
}

pub fn service_descriptor(pass: &mut Pass, descriptor: &ServiceDescriptor) {
    let spec = &descriptor.spec;
    let is_described = !spec.service_kind.is_empty() && !spec.service_version.is_empty();
    let verdict = require(is_described, || "serviceKind and serviceVersion must not be empty".into());
    pass.report(descriptor, descriptor.status.as_ref(), &status(descriptor, verdict, String::new()), Vec::new());
}
