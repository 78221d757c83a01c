//! Look-ups of a Cluster's components and shardings.

use ashlar_api::{
    Cluster, ClusterComponent, ClusterComponentStatus, Component, ComponentDefinition, Reason, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Scope};

use crate::index;

pub fn all(cluster: &Cluster) -> impl Iterator<Item = &str> {
    let components = cluster.spec.component_specs.iter().map(|it| it.name.as_str());
    components.chain(cluster.spec.shardings.iter().map(|it| it.name.as_str()))
}

fn unknown(cluster: &Cluster, name: &str) -> Wait {
    let known: Vec<&str> = all(cluster).collect();
    cluster
        .key()
        .invalid(format!("it has no member named {name:?}; it has {}", known.join(", ")))
        .with_remedy("Name one of them.")
}

/// For a sharding, its template.
pub fn spec<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a ClusterComponent, Wait> {
    let sharding = || cluster.spec.shardings.iter().find(|it| it.name == name)?.template.as_ref();
    cluster
        .spec
        .component_specs
        .iter()
        .find(|it| it.name == name)
        .or_else(sharding)
        .ok_or_else(|| unknown(cluster, name))
}

pub fn spec_mut<'a>(cluster: &'a mut Cluster, name: &str) -> Result<&'a mut ClusterComponent, Wait> {
    let fault = unknown(cluster, name);
    let spec = &mut cluster.spec;
    let sharding = spec.shardings.iter_mut().find(|it| it.name == name).and_then(|it| it.template.as_mut());
    spec.component_specs.iter_mut().find(|it| it.name == name).or(sharding).ok_or(fault)
}

pub fn status<'a>(cluster: &'a Cluster, name: &str) -> Option<&'a ClusterComponentStatus> {
    let status = cluster.status.as_ref()?;
    status.components.get(name).or(status.shardings.get(name).map(|it| &it.common))
}

pub fn is_for_deleted_claim(wait: &Wait) -> bool {
    wait.reason == Reason::Terminating && wait.object.kind == "PersistentVolumeClaim"
}

/// Whether a pod that runs may take its data with it, so that a backup or another replica is called for.
pub fn keeps_last_copy(cluster: &Cluster) -> bool {
    cluster
        .status
        .iter()
        .flat_map(|it| &it.waits)
        .any(|wait| wait.reason == Reason::LastCopy || is_for_deleted_claim(wait))
}

pub fn definition<'a>(ctx: &Context<'a>, cluster: &Cluster, name: &str) -> Option<&'a ComponentDefinition> {
    ctx.get("", &status(cluster, name)?.comp_def)
}

pub fn name_of(object: &dyn AnyObject) -> &str {
    Some(object.label(label::SHARDING)).filter(|name| !name.is_empty()).unwrap_or(object.label(label::COMPONENT))
}

pub fn scope(cluster: &Cluster) -> Scope {
    index::cluster(cluster.namespace(), cluster.name())
}

/// A component's one, or a sharding's shards.
pub fn components<'a>(ctx: &Context<'a>, cluster: &Cluster, name: &str) -> Vec<&'a Component> {
    let mut components = ctx.list::<Component>(&scope(cluster));
    components.retain(|component| name_of(*component) == name && component.is_owned_by(cluster));
    components
}

/// Only its design may be read.
pub fn cluster_of<'a>(ctx: &Context<'a>, component: &Component) -> Option<&'a Cluster> {
    let cluster = ctx.get_spec::<Cluster>(component.namespace(), component.label(label::INSTANCE));
    cluster.filter(|cluster| component.annotation(annotation::CLUSTER_UID) == Some(cluster.uid()))
}
