//! The components that an OpsRequest is about.

use ashlar_api::{
    Cluster,
    operations::{OpsRequest, OpsType},
};
use ashlar_shared::lookup::all;

/// The field of the spec that the request's type reads.
pub fn field(request: &OpsRequest) -> String {
    match request.spec.r#type {
        OpsType::Reconfiguring => "spec.reconfigures".into(),
        OpsType::RebuildInstance => "spec.rebuildFrom".into(),
        kind => format!("spec.{}", heck::AsLowerCamelCase(kind.to_string())),
    }
}

/// The components that the request names, or those in its status once it has started. A switchover names only pods.
pub fn named<'a>(request: &'a OpsRequest, cluster: &'a Cluster) -> Vec<&'a str> {
    let spec = &request.spec;
    if let Some(last) = request.status.as_ref().and_then(|status| status.last_configuration.as_ref()) {
        return last.components.keys().map(String::as_str).collect();
    }
    let names: Vec<&String> = match spec.r#type {
        OpsType::Start if spec.start.is_empty() => return all(cluster).collect(),
        OpsType::Stop if spec.stop.is_empty() => return all(cluster).collect(),
        OpsType::Start => spec.start.iter().map(|item| &item.component_name).collect(),
        OpsType::Stop => spec.stop.iter().map(|item| &item.component_name).collect(),
        OpsType::Restart => spec.restart.iter().map(|item| &item.component_name).collect(),
        OpsType::VerticalScaling => spec.vertical_scaling.iter().map(|item| &item.component_name).collect(),
        OpsType::HorizontalScaling => spec.horizontal_scaling.iter().map(|item| &item.component_name).collect(),
        OpsType::VolumeExpansion => spec.volume_expansion.iter().map(|item| &item.component_name).collect(),
        OpsType::Upgrade => {
            spec.upgrade.iter().flat_map(|item| &item.components).map(|item| &item.component_name).collect()
        }
        OpsType::Expose => {
            spec.expose.iter().map(|item| &item.component_name).filter(|name| !name.is_empty()).collect()
        }
        OpsType::Reconfiguring => spec.reconfigures.iter().map(|item| &item.component_name).collect(),
        OpsType::RebuildInstance => spec.rebuild_from.iter().map(|item| &item.component_name).collect(),
        OpsType::Custom => {
            spec.custom.iter().flat_map(|item| &item.components).map(|item| &item.component_name).collect()
        }
        _ => Vec::new(),
    };
    names.into_iter().map(String::as_str).collect()
}
