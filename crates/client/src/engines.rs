//! The built-in definitions, sorted by the engine that they belong to.

use std::{borrow::Cow, fmt, sync::LazyLock};

use anyhow::Result;
use ashlar_api::keys::{annotation, label};
use ashlar_manifests::{self as manifest, Manifest};
use kube::api::GroupVersionKind;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;

/// KubeBlocks acts on no definition that lacks this annotation, so every add-on has it.
pub const ADD_ON_MARK: &str = "kubeblocks.io/crd-api-version";
/// The part that belongs to no engine: the StorageProviders.
pub const STORAGE: &str = "storage";

static NAMES: LazyLock<Vec<&str>> = LazyLock::new(|| ashlar_engines::all().iter().map(|engine| engine.name).collect());

/// The name of a built-in engine. No other name can be read into it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Engine(&'static str);

impl Engine {
    pub fn all() -> Vec<Self> {
        NAMES.iter().copied().map(Self).collect()
    }

    pub fn named(name: &str) -> Option<Self> {
        NAMES.iter().copied().find(|known| *known == name).map(Self)
    }

    /// The engine that one of the [`definitions`] belongs to.
    pub fn of(manifest: &Manifest) -> Option<Self> {
        Self::named(manifest.body["metadata"]["labels"][label::PART].as_str()?)
    }
}

impl fmt::Display for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0)
    }
}

impl<'de> Deserialize<'de> for Engine {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Self::named(&name).ok_or_else(|| de::Error::unknown_variant(&name, &NAMES))
    }
}

impl JsonSchema for Engine {
    fn schema_name() -> Cow<'static, str> {
        "Engine".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "enum": *NAMES})
    }
}

/// The objects of all engines and the StorageProviders, for an operator in its default namespace.
pub fn definitions() -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    let labelled = |part: &str, mut object: Value| {
        object["metadata"]["labels"][label::PART] = part.into();
        // A definition keeps its name through changes that restart no pod, such as a newer default version.
        object["metadata"]["annotations"][annotation::SKIP_IMMUTABLE_CHECK] = "true".into();
        manifest::from_value("built-in engine", object)
    };
    for engine in ashlar_engines::all() {
        for object in engine.objects()? {
            manifests.push(labelled(engine.name, object)?);
        }
    }
    for provider in ashlar_engines::storage::providers() {
        manifests.push(labelled(STORAGE, serde_json::to_value(provider)?)?);
    }
    Ok(manifests)
}

/// The engine that has a definition of this kind and name. Templates do not count: their namespace is the operator's.
pub fn namesake(definitions: &[Manifest], kind: &GroupVersionKind, name: &str) -> Option<Engine> {
    definitions.iter().find(|own| own.namespace.is_none() && own.kind == *kind && own.name == name).and_then(Engine::of)
}

/// Takes out each engine of which an add-on in `given` has a name. Returns those, each with one such object.
pub fn leave_out_namesakes<'a>(definitions: &mut Vec<Manifest>, given: &'a [Manifest]) -> Vec<(Engine, &'a Manifest)> {
    let mut left_out = Vec::new();
    for add_on in given.iter().filter(|it| it.body["metadata"]["annotations"][ADD_ON_MARK].is_string()) {
        if let Some(engine) = namesake(definitions, &add_on.kind, &add_on.name) {
            definitions.retain(|own| Engine::of(own) != Some(engine));
            left_out.push((engine, add_on));
        }
    }
    left_out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_storage_providers_belong_to_no_engine() {
        for manifest in definitions().unwrap() {
            assert_eq!(Engine::of(&manifest).is_none(), manifest.kind.kind == "StorageProvider", "{manifest}");
        }
    }
}
