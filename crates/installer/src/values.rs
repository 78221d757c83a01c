//! The choices of an installation. The chart's `values.yaml` gives their defaults and says what each means.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, ensure};
use ashlar_client::engines::Engine;
use ashlar_manifests as manifest;
use ashlar_planner::{Mirror, Registries};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The text of the chart's `values.yaml`, with the names of all built-in engines filled in.
pub fn defaults() -> String {
    let engines = Vec::from_iter(Engine::all().iter().map(Engine::to_string)).join(", ");
    include_str!("../../../charts/ashlar/values.yaml").replace("\nengines:\n", &format!("\nengines: [{engines}]\n"))
}

/// The values that a user has set, over the defaults.
pub type Overrides = Map<String, Value>;

/// A field with a default here may be set to null, which Helm takes as removing it.
#[derive(Clone, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Values {
    pub image: String,
    #[serde(default)]
    image_pull_secrets: Vec<String>,
    #[serde(default)]
    registry_mirrors: BTreeMap<String, String>,
    #[serde(default)]
    pub watch_namespaces: Vec<String>,
    #[serde(default)]
    pub adopted_namespaces: Vec<String>,
    pub cluster_domain: String,
    #[schemars(length(min = 1))]
    pub controllers: Vec<Controller>,
    #[serde(default)]
    vault: Vault,
    pub engines: Vec<Engine>,
    #[serde(default)]
    pub add_on_roles: Option<bool>,
    pub replicas: u8,
    #[serde(default)]
    pod_monitor: PodMonitor,
    // The API server checks the next three.
    #[serde(default)]
    resources: Map<String, Value>,
    #[serde(default)]
    node_selector: Map<String, Value>,
    #[serde(default)]
    tolerations: Vec<Value>,
    /// Helm gives this to a chart that is part of another.
    #[serde(default)]
    global: Map<String, Value>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct PodMonitor {
    enabled: bool,
    labels: BTreeMap<String, String>,
}

#[derive(Clone, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Vault {
    address: String,
    role: String,
    auth_path: String,
    audience: String,
    namespace: String,
    ca_secret_name: String,
    allowed_namespaces: Vec<String>,
}

impl Vault {
    fn validate(&self) -> Result<()> {
        let is_url = ["http://", "https://"].iter().any(|scheme| self.address.starts_with(scheme));
        ensure!(is_url || self.address.is_empty(), "vault.address must begin with https:// or http://");
        for name in self.allowed_namespaces.iter().filter(|name| *name != "*") {
            ashlar_client::connection::object_name(name)
                .map_err(|error| anyhow!("vault.allowedNamespaces has {name:?}, but {error}"))?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Controller {
    Clusters,
    Topology,
}

impl Values {
    /// Merges as Helm does: mappings key by key, and lists as a whole.
    pub fn new(overrides: &Overrides) -> Result<Self> {
        let mut merged = Value::Object(manifest::parse_mapping("values.yaml", &defaults())?);
        json_patch::merge(&mut merged, &overrides.clone().into());
        let values: Self = serde_path_to_error::deserialize(merged).context("the values cannot be used")?;
        ensure!(!values.controllers.is_empty(), "the values turn on no controller");
        for name in &values.watch_namespaces {
            ashlar_client::connection::object_name(name)
                .map_err(|error| anyhow!("watchNamespaces has {name:?}, but {error}"))?;
        }
        values.registries()?;
        values.vault.validate()?;
        Ok(values)
    }

    pub fn runs(&self, controller: Controller) -> bool {
        self.controllers.contains(&controller)
    }

    pub fn registries(&self) -> Result<Registries> {
        let mirrors = self.registry_mirrors.iter().map(|(source, mirror)| format!("{source}={mirror}").parse());
        let mirrors: Result<Vec<Mirror>, _> = mirrors.collect();
        let mirrors = mirrors.map_err(|error| anyhow!("in registryMirrors, {error}"))?;
        Ok(Registries { mirrors, pull_secrets: self.image_pull_secrets.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Values> {
        Values::new(&manifest::parse_mapping("mine.yaml", text)?)
    }

    #[test]
    fn mappings_merge_lists_replace_and_null_removes() -> Result<()> {
        let values = read("engines: [redis]\nresources: {requests: {cpu: 1, memory: null}}\nwatchNamespaces:\n")?;
        assert_eq!(Value::from(values.resources), serde_json::json!({"requests": {"cpu": 1}}));
        assert!(values.engines == [Engine::named("redis").unwrap()] && values.watch_namespaces.is_empty());
        assert_eq!(read("# nothing yet\n")?.engines, Engine::all());
        Ok(())
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, words) in [
            ("watchNamespace: [a]", "unknown field `watchNamespace`"),
            ("watchNamespaces: a,b", "watchNamespaces: invalid type"),
            ("watchNamespaces: ['a,b']", "watchNamespaces has \"a,b\""),
            ("engines: [postgres]", "`postgresql`"),
            ("controllers: []", "no controller"),
            ("replicas: two", "replicas: invalid type"),
            ("registryMirrors: {docker.io: 'https://m.example'}", "is not a registry"),
            ("vault: {address: 'vault:8200'}", "vault.address must begin with https://"),
            ("vault: {allowedNamespaces: ['team-*']}", "vault.allowedNamespaces has \"team-*\""),
            ("- image", "mine.yaml:1: expected one mapping"),
            ("image: a\n---\nimage: b", "mine.yaml:3: expected one mapping"),
        ] {
            let error = format!("{:#}", read(text).err().expect(text));
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
