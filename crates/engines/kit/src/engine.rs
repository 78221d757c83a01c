//! The description of one built-in engine.

use ashlar_api::{
    ClusterDefinition, ComponentDefinition, ComponentVersion, ShardingDefinition, parameters::ParametersDefinition,
};
use k8s_openapi::api::core::v1::ConfigMap;
use serde::Serialize;
use serde_json::Value;

use crate::{Revision, backup::BackupMethods, client::Client, conformance::Conformance};

/// A built-in engine: what an installation turns on or off with one name.
#[derive(Clone, Copy)]
pub struct Engine {
    /// The name in the chart's `engines` value, and the `ashlar.dev/part` label of its objects.
    pub name: &'static str,
    /// Oldest first. All of them are installed, because a Cluster stays on the revision that it was created with.
    pub revisions: &'static [Revision],
    /// Makes the objects of one revision. What it returns for a released revision must lead to the same pods forever.
    pub pod_definitions: fn(Revision) -> PodDefinitions,
    /// Takes `revisions`.
    pub shared_definitions: fn(&[Revision]) -> SharedDefinitions,
    /// How `ashlar connect` talks to the engine. Without a client it opens a shell.
    pub clients: &'static [Client],
    pub examples: &'static [Example],
    pub conformance: Conformance,
}

/// The objects that pods are made from. Each revision has its own, with the revision in their names.
#[derive(Default)]
pub struct PodDefinitions {
    pub components: Vec<ComponentDefinition>,
    /// The templates of the configuration files.
    pub templates: Vec<ConfigMap>,
}

/// The objects that serve all revisions. They select ComponentDefinitions by patterns, such as those of
/// [`crate::every_revision`].
#[derive(Default)]
pub struct SharedDefinitions {
    pub clusters: Vec<ClusterDefinition>,
    pub shardings: Vec<ShardingDefinition>,
    pub versions: Vec<ComponentVersion>,
    pub parameters: Vec<ParametersDefinition>,
    pub backups: Vec<BackupMethods>,
}

/// A manifest in the engine's folder `examples`.
#[derive(Clone, Copy)]
pub struct Example {
    pub file: &'static str,
    pub manifest: &'static str,
}

/// The [`Example`] with this file name, in the crate that calls the macro.
#[macro_export]
macro_rules! example {
    ($file:literal) => {
        $crate::Example {
            file: $file,
            manifest: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/", $file)),
        }
    };
}

impl Engine {
    /// Every object that is installed for the engine.
    pub fn objects(&self) -> serde_json::Result<Vec<Value>> {
        let mut objects = Vec::new();
        for &revision in self.revisions {
            let PodDefinitions { components, templates } = (self.pod_definitions)(revision);
            append(&mut objects, templates)?;
            append(&mut objects, components)?;
        }
        let SharedDefinitions { clusters, shardings, versions, parameters, backups } =
            (self.shared_definitions)(self.revisions);
        append(&mut objects, versions)?;
        append(&mut objects, parameters)?;
        append(&mut objects, shardings)?;
        append(&mut objects, clusters)?;
        append(&mut objects, backups.iter().flat_map(BackupMethods::action_sets))?;
        append(&mut objects, backups.iter().map(BackupMethods::policy_template))?;
        Ok(objects)
    }
}

fn append(objects: &mut Vec<Value>, typed: impl IntoIterator<Item: Serialize>) -> serde_json::Result<()> {
    for object in typed {
        objects.push(serde_json::to_value(object)?);
    }
    Ok(())
}
