//! The built-in definitions, sorted by the engine that they belong to.

use anyhow::Result;
use ashlar_api::keys::label;
use ashlar_manifests::{self as manifest, Manifest};
use kube::api::GroupVersionKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Built-in definitions keep their names from one release to the next, while their contents change.
const SKIP_IMMUTABLE_CHECK: &str = "apps.kubeblocks.io/skip-immutable-check";
/// KubeBlocks acts on no definition that lacks this annotation, so every add-on has it.
pub const ADD_ON_MARK: &str = "kubeblocks.io/crd-api-version";
/// The part that belongs to no engine: the StorageProviders.
pub const STORAGE: &str = "storage";

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Engine {
    Camellia,
    Mysql,
    Postgresql,
    Rabbitmq,
    Redis,
    Valkey,
}

impl Engine {
    pub const ALL: [Self; 6] =
        [Self::Camellia, Self::Mysql, Self::Postgresql, Self::Rabbitmq, Self::Redis, Self::Valkey];

    /// The engine of a built-in object, whose name begins with it.
    pub fn of(manifest: &Manifest) -> Option<Self> {
        let name = manifest.name.trim_start_matches("ashlar-");
        Self::ALL.into_iter().find(|engine| name.starts_with(&engine.to_string()))
    }
}

/// Those of all engines, for an operator in its default namespace.
pub fn definitions() -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for text in ashlar_engines::manifests() {
        for mut manifest in manifest::parse("built-in engine", text)? {
            let part = Engine::of(&manifest).map_or(STORAGE.into(), |engine| engine.to_string());
            manifest.body["metadata"]["labels"][label::PART] = part.into();
            manifest.body["metadata"]["annotations"][SKIP_IMMUTABLE_CHECK] = "true".into();
            manifests.push(manifest);
        }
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
