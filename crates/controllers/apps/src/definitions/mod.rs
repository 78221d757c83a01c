//! Validation of definitions. Each is checked once, and Clusters use only those that passed.

mod component;
mod operation;
mod parameters;
pub mod sidecar;

use std::collections::BTreeSet;

use ashlar_api::{
    ClusterDefinition, ClusterDefinitionStatus, ComponentVersion, ComponentVersionStatus, ServiceDescriptor,
    ShardingDefinition, Topology, keys::finalizer,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{
    index,
    validate::{Invalid, distinct, require, status},
    versions,
};

pub use component::{component_definition, upgrade_paths};
pub use operation::ops_definition;
pub use parameters::{parameters_definition, renderer};

/// The first object of the kind `user` that uses the definition.
fn first_user<'a>(ctx: &Context<'a>, definition: &dyn AnyObject, user: Kind) -> Option<&'a Key> {
    ctx.names(user, &index::users_of(definition.kind(), definition.name())).next()
}

/// Keeps a finalizer on a definition while anything uses it. Returns a message if that blocks its deletion.
fn protect(ctx: &mut Context, definition: &dyn AnyObject, finalizer: &str, user: Kind) -> String {
    if !definition.is_terminating() {
        ctx.add_finalizer(definition, finalizer);
    } else if let Some(user) = first_user(ctx, definition, user) {
        return format!("it is deleted once nothing uses it; {user} does");
    } else {
        ctx.remove_our_finalizers(definition);
    }
    String::new()
}

pub fn cluster_definition(ctx: &mut Context, definition: &ClusterDefinition) {
    let remark = protect(ctx, definition, finalizer::CLUSTER_DEFINITION, Kind::Cluster);
    let topologies = &definition.spec.topologies;
    let defaults = topologies.iter().filter(|topology| topology.default).count();
    let verdict = distinct("topologies", topologies.iter().map(|topology| &topology.name))
        .and(require(defaults <= 1, || "only one topology can be the default".into()))
        .and(topologies.iter().try_for_each(|topology| {
            check_topology(topology).map_err(|fault| Invalid::new(format!("{}: {fault}", topology.name)))
        }));
    let names: BTreeSet<&str> = topologies.iter().map(|topology| topology.name.as_str()).collect();
    let new = ClusterDefinitionStatus {
        common: status(definition, verdict, remark),
        topologies: Vec::from_iter(names).join(","),
    };
    ctx.report(definition, definition.status.as_ref(), &new, Vec::new());
}

fn check_topology(topology: &Topology) -> Result<(), Invalid> {
    let components = topology.components.iter().map(|component| &component.name);
    let names = components.chain(topology.shardings.iter().map(|sharding| &sharding.name));
    distinct("components", names.clone())?;
    let names: BTreeSet<&str> = names.map(String::as_str).collect();
    let orders = topology.orders.iter().flat_map(|orders| [&orders.provision, &orders.update, &orders.terminate]);
    for order in orders.filter(|order| !order.is_empty()) {
        let listed: Vec<&str> = order.iter().flat_map(|stage| stage.split(',')).map(str::trim).collect();
        let is_complete = listed.len() == names.len() && BTreeSet::from_iter(listed) == names;
        require(is_complete, || format!("the order {order:?} must name each of {names:?} once"))?;
    }
    Ok(())
}

pub fn component_version(ctx: &mut Context, versions: &ComponentVersion) {
    let releases = &versions.spec.releases;
    let mut named = versions.spec.compatibility_rules.iter().flat_map(|rule| &rule.releases);
    let verdict = distinct("releases", releases.iter().map(|release| &release.name)).and(named.try_for_each(|name| {
        require(releases.iter().any(|release| release.name == *name), || {
            format!("a rule names the unknown release {name}")
        })
    }));
    let verdict = verdict.and(versions.spec.image_rules.iter().try_for_each(|rule| {
        let fault = |error| Invalid::new(format!("the versions of the rule for {} are not valid: {error}", rule.image));
        versions::compile(&rule.versions).map(drop).map_err(fault)
    }));
    let mut offered: Vec<&str> = releases.iter().map(|release| release.service_version.as_str()).collect();
    offered.sort_by(|left, right| versions::compare_versions(right, left));
    offered.dedup();
    let new = ComponentVersionStatus {
        common: status(versions, verdict, String::new()),
        service_versions: offered.join(","),
    };
    ctx.report(versions, versions.status.as_ref(), &new, Vec::new());
}

pub fn sharding_definition(ctx: &mut Context, definition: &ShardingDefinition) {
    let remark = protect(ctx, definition, finalizer::SHARDING_DEFINITION, Kind::Component);
    let spec = &definition.spec;
    let is_ordered = spec.shards_limit.as_ref().is_none_or(|limit| limit.min_shards <= limit.max_shards);
    let verdict = distinct("accounts", spec.system_accounts.iter().map(|account| &account.name))
        .and(require(is_ordered, || "minShards is above maxShards".into()))
        .and(require(!spec.template.comp_def.is_empty(), || "template.compDef is empty".into()));
    ctx.report(definition, definition.status.as_ref(), &status(definition, verdict, remark), Vec::new());
}

pub fn service_descriptor(ctx: &mut Context, descriptor: &ServiceDescriptor) {
    let spec = &descriptor.spec;
    let is_described = !spec.service_kind.is_empty() && !spec.service_version.is_empty();
    let verdict = require(is_described, || "serviceKind and serviceVersion must not be empty".into());
    ctx.report(descriptor, descriptor.status.as_ref(), &status(descriptor, verdict, String::new()), Vec::new());
}
