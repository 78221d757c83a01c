//! The definitions of an engine: one for each series of versions, put together from YAML with `${name}` blanks.

use serde_json::{Map, Value, json};

use ashlar_engine_kit::fill;

pub struct Catalog {
    pub engine: &'static str,
    /// That of the engine's usual exporter.
    pub metrics_port: &'static str,
    /// Goes on from the end of `common.yaml`, in the container.
    pub definition: &'static str,
    pub series: &'static [Series],
    /// Versions that the later ones of their series cannot go back to, each with that series.
    pub no_downgrade_to: &'static [(&'static str, &'static str)],
    /// What only the image's entrypoint reads, joined by commas.
    pub ignored_env: &'static str,
    /// The parameters that must fit into a pod's memory, each with its unit in bytes, as JSON.
    pub memory_parameters: &'static str,
    pub accounts: &'static [Account],
    pub parameters: &'static str,
    /// The template, the file and its format.
    pub parameter_place: fn() -> Value,
}

pub struct Series {
    pub name: &'static str,
    /// Each version with its image's tag, oldest first.
    pub releases: &'static [(&'static str, &'static str)],
}

pub struct Account {
    pub name: &'static str,
    /// None for one that the driver creates by itself.
    pub create: Option<[&'static str; 2]>,
    /// Empty for one whose password the driver follows by itself.
    pub update: &'static str,
    pub delete: &'static str,
}

impl Catalog {
    pub fn manifests(&self, image: &str) -> Vec<String> {
        let engine = self.engine;
        let mut all = Vec::new();
        let accounts = Value::from_iter(self.accounts.iter().map(Account::definition)).to_string();
        let one_way = self.no_downgrade_to.iter().map(|(version, series)| ((*version).to_owned(), json!([series])));
        let paths = self.series.iter().map(|series| (series.name.to_owned(), json!([]))).chain(one_way);
        let paths = Value::from(Map::from_iter(paths)).to_string();
        for Series { name, releases } in self.series {
            let definition = format!("{engine}-{name}-1.0.0");
            let (version, tag) = releases.last().copied().unwrap_or_default();
            let blanks = [
                ("definition", &*definition),
                ("engine", engine),
                ("metrics", self.metrics_port),
                ("version", version),
                ("image", &format!("{image}:{tag}")),
                ("accounts", &accounts),
                ("paths", &paths),
                ("ignored", self.ignored_env),
                ("memory", self.memory_parameters),
            ];
            all.push(fill(&[include_str!("common.yaml"), self.definition].concat(), &blanks));
            let mut place = (self.parameter_place)();
            place["componentDef"] = definition.as_str().into();
            all.push(ashlar_engine_kit::parameters::definition(
                &definition,
                self.parameters,
                &format!("{engine}-{name}"),
                place,
            ));
        }
        let rule = |series: &Series| {
            let versions = Vec::from_iter(series.releases.iter().map(|(version, _)| version));
            json!({"compDefs": [format!("{engine}-{}-1.0.0", series.name)], "releases": versions})
        };
        let release = |(version, tag): &(&str, &str)| json!({"name": version, "serviceVersion": version, "images": {engine: format!("{image}:{tag}")}});
        let releases = Vec::from_iter(self.series.iter().flat_map(|series| series.releases).map(release));
        let versions = json!({
            "apiVersion": "apps.kubeblocks.io/v1",
            "kind": "ComponentVersion",
            "metadata": {"name": engine},
            "spec": {"compatibilityRules": Vec::from_iter(self.series.iter().map(rule)), "releases": releases},
        });
        all.push(format!("{versions:#}\n"));
        all
    }
}

impl Account {
    fn definition(&self) -> Value {
        let create = self.create.map(|parts| parts.concat()).unwrap_or_default();
        json!({
            "name": self.name,
            "initAccount": self.create.is_none(),
            "passwordConfig": {"length": 24, "numDigits": 6},
            "statement": {"create": create, "update": self.update, "delete": self.delete},
        })
    }
}
