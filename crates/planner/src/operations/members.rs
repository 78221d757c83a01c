//! The members that a request is about.

use ashlar_api::{
    Cluster, ClusterComponent, ClusterComponentStatus, Component, ComponentDefinition, Reason, Wait,
    keys::label,
    operations::{OpsRequest, OpsType},
};

use crate::{AnyObject, Scope, pass::Pass};

fn all(cluster: &Cluster) -> impl Iterator<Item = &str> {
    let components = cluster.spec.component_specs.iter().map(|it| it.name.as_str());
    components.chain(cluster.spec.shardings.iter().map(|it| it.name.as_str()))
}

/// The field of the spec that the request's type reads.
pub fn field(request: &OpsRequest) -> String {
    match request.spec.r#type {
        OpsType::Reconfiguring => "spec.reconfigures".into(),
        OpsType::RebuildInstance => "spec.rebuildFrom".into(),
        kind => format!("spec.{}", heck::AsLowerCamelCase(kind.to_string())),
    }
}

/// Those on record once it has begun. A switchover names pods instead.
pub fn named<'a>(request: &'a OpsRequest, cluster: &'a Cluster) -> Vec<&'a str> {
    let spec = &request.spec;
    if let Some(last) = request.status.as_ref().and_then(|status| status.last_configuration.as_ref()) {
        return last.components.keys().map(String::as_str).collect();
    }
    let names: Vec<&String> = match spec.r#type {
        OpsType::Start if spec.start.is_empty() => return all(cluster).collect(),
        OpsType::Stop if spec.stop.is_empty() => return all(cluster).collect(),
        OpsType::Start => spec.start.iter().map(|it| &it.component_name).collect(),
        OpsType::Stop => spec.stop.iter().map(|it| &it.component_name).collect(),
        OpsType::Restart => spec.restart.iter().map(|it| &it.component_name).collect(),
        OpsType::VerticalScaling => spec.vertical_scaling.iter().map(|it| &it.component_name).collect(),
        OpsType::HorizontalScaling => spec.horizontal_scaling.iter().map(|it| &it.component_name).collect(),
        OpsType::VolumeExpansion => spec.volume_expansion.iter().map(|it| &it.component_name).collect(),
        OpsType::Upgrade => spec.upgrade.iter().flat_map(|it| &it.components).map(|it| &it.component_name).collect(),
        OpsType::Expose => spec.expose.iter().map(|it| &it.component_name).filter(|name| !name.is_empty()).collect(),
        OpsType::Reconfiguring => spec.reconfigures.iter().map(|it| &it.component_name).collect(),
        OpsType::RebuildInstance => spec.rebuild_from.iter().map(|it| &it.component_name).collect(),
        OpsType::Custom => spec.custom.iter().flat_map(|it| &it.components).map(|it| &it.component_name).collect(),
        _ => Vec::new(),
    };
    names.into_iter().map(String::as_str).collect()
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

pub fn definition<'a>(pass: &Pass<'a>, cluster: &Cluster, name: &str) -> Option<&'a ComponentDefinition> {
    pass.get("", &status(cluster, name)?.comp_def)
}

pub fn name_of(object: &dyn AnyObject) -> &str {
    Some(object.label(label::SHARDING)).filter(|name| !name.is_empty()).unwrap_or(object.label(label::COMPONENT))
}

pub fn scope(cluster: &Cluster) -> Scope {
    Scope::Cluster(cluster.namespace().into(), cluster.name().into())
}

/// A component's one, or a sharding's shards.
pub fn components<'a>(pass: &Pass<'a>, cluster: &Cluster, name: &str) -> Vec<&'a Component> {
    let mut components = pass.list::<Component>(&scope(cluster));
    components.retain(|component| name_of(*component) == name && component.is_owned_by(cluster));
    components
}
