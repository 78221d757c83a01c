//! Look-ups of a Cluster's components and shardings.

use ashlar_api::{
    Cluster, ClusterComponent, ClusterComponentStatus, Component, ComponentDefinition, Reason, Wait,
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Scope};

use crate::index;

/// The names of the components, and then those of the shardings.
pub fn all(cluster: &Cluster) -> impl Iterator<Item = &str> {
    let components = cluster.spec.component_specs.iter().map(|spec| spec.name.as_str());
    components.chain(cluster.spec.shardings.iter().map(|sharding| sharding.name.as_str()))
}

fn unknown(cluster: &Cluster, name: &str) -> Wait {
    let known: Vec<&str> = all(cluster).collect();
    cluster
        .key()
        .invalid(format!("it has no component named {name:?}; it has {}", known.join(", ")))
        .with_remedy("Name one of them.")
}

/// The spec of a component, or the template of a sharding.
pub fn spec<'a>(cluster: &'a Cluster, name: &str) -> Result<&'a ClusterComponent, Wait> {
    let sharding = || cluster.spec.shardings.iter().find(|sharding| sharding.name == name)?.template.as_ref();
    cluster
        .spec
        .component_specs
        .iter()
        .find(|spec| spec.name == name)
        .or_else(sharding)
        .ok_or_else(|| unknown(cluster, name))
}

pub fn spec_mut<'a>(cluster: &'a mut Cluster, name: &str) -> Result<&'a mut ClusterComponent, Wait> {
    let fault = unknown(cluster, name);
    let spec = &mut cluster.spec;
    let sharding = spec
        .shardings
        .iter_mut()
        .find(|sharding| sharding.name == name)
        .and_then(|sharding| sharding.template.as_mut());
    spec.component_specs.iter_mut().find(|spec| spec.name == name).or(sharding).ok_or(fault)
}

pub fn status<'a>(cluster: &'a Cluster, name: &str) -> Option<&'a ClusterComponentStatus> {
    let status = cluster.status.as_ref()?;
    status.components.get(name).or(status.shardings.get(name).map(|sharding| &sharding.common))
}

/// Whether the wait is for a PVC that is being deleted.
pub fn is_for_deleted_claim(wait: &Wait) -> bool {
    wait.reason == Reason::Terminating && wait.object.kind == "PersistentVolumeClaim"
}

/// Whether deleting a running pod may lose data, so that a backup or another replica is needed first.
pub fn keeps_last_copy(cluster: &Cluster) -> bool {
    cluster
        .status
        .iter()
        .flat_map(|status| &status.waits)
        .any(|wait| wait.reason == Reason::LastCopy || is_for_deleted_claim(wait))
}

/// The definition that the Cluster's status records for a component or sharding.
pub fn definition<'a>(ctx: &Context<'a>, cluster: &Cluster, name: &str) -> Option<&'a ComponentDefinition> {
    ctx.get("", &status(cluster, name)?.comp_def)
}

/// The name of the sharding that an object belongs to, or else of its component.
pub fn name_of(object: &dyn AnyObject) -> &str {
    Some(object.label(label::SHARDING)).filter(|name| !name.is_empty()).unwrap_or(object.label(label::COMPONENT))
}

pub fn scope(cluster: &Cluster) -> Scope {
    index::cluster(cluster.namespace(), cluster.name())
}

/// The one Component of a component, or the shards of a sharding.
pub fn components<'a>(ctx: &Context<'a>, cluster: &Cluster, name: &str) -> Vec<&'a Component> {
    let mut components = ctx.list::<Component>(&scope(cluster));
    components.retain(|component| name_of(*component) == name && component.is_owned_by(cluster));
    components
}

/// The Cluster that made the Component. Only its spec may be read, because a new status does not queue the caller.
pub fn cluster_of<'a>(ctx: &Context<'a>, component: &Component) -> Option<&'a Cluster> {
    let cluster = ctx.get_spec::<Cluster>(component.namespace(), component.label(label::INSTANCE));
    cluster.filter(|cluster| component.annotation(annotation::CLUSTER_UID) == Some(cluster.uid()))
}

/// The RabbitmqCluster that writes the Cluster's spec, if any.
pub fn rabbitmq_cluster_of(cluster: &Cluster) -> Option<ashlar_kinds::Key> {
    let kind = ashlar_kinds::Kind::RabbitmqCluster;
    let owner = cluster.controller().filter(|owner| owner.kind == kind.name())?;
    Some(ashlar_kinds::Key::new(kind, cluster.namespace(), &owner.name))
}
