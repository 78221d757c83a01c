//! The engines that a cluster has, and `ashlar engines`.

use std::collections::BTreeSet;
use std::fmt::Debug;

use anyhow::{Context, Result, anyhow};
use ashlar_api::{
    ClusterDefinition, ComponentDefinition, ComponentVersion, ShardingDefinition, Topology, TopologyComponent,
};
use ashlar_client::api_error::explain;
use ashlar_client::screen::{Screen, printable};
use ashlar_manifests::Manifest;
use ashlar_planner::{AnyObject, Object, Pattern, compare_names, compare_versions, image_rules};
use kube::{Api, Client};
use serde::Serialize;
use serde_json::json;

use crate::output::{Format, table};
use crate::target::Target;

#[derive(clap::Args)]
pub struct Options {
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    target: Target,
}

pub struct Catalog {
    clusters: Vec<ClusterDefinition>,
    components: Vec<ComponentDefinition>,
    shardings: Vec<ShardingDefinition>,
    versions: Vec<ComponentVersion>,
}

/// A member of a topology.
pub struct Part<'a> {
    pub name: &'a str,
    pub pattern: &'a str,
    pub sharding: Option<&'a ShardingDefinition>,
}

impl<'a> Part<'a> {
    fn of(component: &'a TopologyComponent) -> Self {
        Self { name: &component.name, pattern: &component.comp_def, sharding: None }
    }
}

#[derive(Serialize)]
struct Engine {
    name: String,
    /// Those that can run here, the default first.
    topologies: Vec<String>,
    /// The newest first.
    versions: Vec<String>,
}

async fn listed<T: Object + Debug>(client: &Client) -> Result<Vec<T>> {
    let found = Api::all(client.clone()).list(&Default::default()).await.map_err(explain);
    Ok(found.with_context(|| format!("cannot list {}; is Ashlar installed?", T::plural(&())))?.items)
}

fn among<T: Object>(manifests: &[Manifest]) -> Result<Vec<T>> {
    let own = manifests.iter().filter(|manifest| manifest.kind.kind == T::KIND.to_string());
    own.map(|manifest| Ok(T::deserialize(&manifest.body)?)).collect()
}

fn matching<'a, T: Object>(all: &'a [T], pattern: &str) -> Vec<&'a T> {
    let matcher = Pattern::new(pattern);
    let exact = all.iter().find(|it| it.name() == pattern);
    let mut found = exact.map_or_else(|| all.iter().filter(|it| matcher.matches(it.name())).collect(), |it| vec![it]);
    found.sort_by(|left, right| compare_names(right.name(), left.name()));
    found
}

impl Catalog {
    pub async fn read(client: &Client) -> Result<Self> {
        let (clusters, components, shardings, versions) =
            tokio::try_join!(listed(client), listed(client), listed(client), listed(client))?;
        Ok(Self { clusters, components, shardings, versions })
    }

    pub fn built_in() -> Result<Self> {
        let all = ashlar_client::engines::definitions()?;
        Ok(Self { clusters: among(&all)?, components: among(&all)?, shardings: among(&all)?, versions: among(&all)? })
    }

    /// For a command that is of use without a cluster too.
    pub async fn read_or_built_in(target: &Target) -> Result<Self> {
        match async { Self::read(&target.connect().await?.client).await }.await {
            Err(_) if !target.names_a_cluster() => {
                Screen::new().notice("no cluster with Ashlar answers, so only the built-in engines are known");
                Self::built_in()
            }
            found => found,
        }
    }

    pub fn engine(&self, name: &str) -> Option<&ClusterDefinition> {
        self.clusters.iter().find(|engine| engine.name() == name)
    }

    /// The preferred one first.
    pub fn definitions(&self, pattern: &str) -> Vec<&ComponentDefinition> {
        matching(&self.components, pattern)
    }

    pub fn parts<'a>(&'a self, topology: &'a Topology) -> Vec<Part<'a>> {
        let shardings = topology.shardings.iter().map(|it| {
            let sharding = matching(&self.shardings, &it.sharding_def).first().copied();
            Part {
                name: &it.name,
                pattern: sharding.map_or(&it.sharding_def, |it| &it.spec.template.comp_def),
                sharding,
            }
        });
        shardings.chain(topology.components.iter().filter(|it| !it.template).map(Part::of)).collect()
    }

    /// The pooler that a Cluster of this topology may add.
    pub fn pooler<'a>(&self, topology: &'a Topology) -> Option<Part<'a>> {
        let is_pooler = |part: &Part| self.definitions(part.pattern).iter().any(|it| !it.spec.pooler_of.is_empty());
        topology.components.iter().filter(|it| it.template).map(Part::of).find(is_pooler)
    }

    /// Those whose definitions are all there, the default first.
    pub fn topologies<'a>(&self, engine: &'a ClusterDefinition) -> Vec<&'a Topology> {
        let can_run = |it: &&Topology| self.parts(it).iter().all(|part| !self.definitions(part.pattern).is_empty());
        let mut all = Vec::from_iter(engine.spec.topologies.iter().filter(can_run));
        all.sort_by_key(|topology| !topology.default);
        all
    }

    /// The newest first.
    pub fn versions(&self, pattern: &str) -> Vec<String> {
        let definitions = self.definitions(pattern);
        let mut all = BTreeSet::from_iter(definitions.iter().map(|it| &it.spec.service_version));
        for ComponentVersion { spec, .. } in &self.versions {
            let fits = |pattern: &String| definitions.iter().any(|it| Pattern::new(pattern).matches(it.name()));
            for rule in spec.compatibility_rules.iter().filter(|rule| rule.comp_defs.iter().any(fits)) {
                all.extend(
                    spec.releases.iter().filter(|it| rule.releases.contains(&it.name)).map(|it| &it.service_version),
                );
            }
        }
        let mut all = Vec::from_iter(all.into_iter().filter(|it| !it.is_empty()).cloned());
        all.sort_by(|left, right| compare_versions(right, left));
        all
    }

    /// `16` stands for the newest of that series.
    pub fn version(&self, pattern: &str, typed: &str) -> Result<String> {
        let all = self.versions(pattern);
        let series = format!("{}.", typed.trim_start_matches('v'));
        let found =
            all.iter().find(|it| *it == typed || format!("{}.", it.trim_start_matches('v')).starts_with(&series));
        let typed = typed.trim_start_matches('v');
        let found = found.cloned().or_else(|| self.has_version(pattern, typed).then(|| typed.into()));
        found.with_context(|| format!("there is no version {typed}; there are: {}", all.join(", ")))
    }

    /// Whether a release or an image rule has this version.
    pub fn has_version(&self, pattern: &str, version: &str) -> bool {
        let definitions = self.definitions(pattern);
        let fits = |pattern: &String| definitions.iter().any(|it| Pattern::new(pattern).matches(it.name()));
        let mut rules = self.versions.iter().flat_map(|it| &it.spec.image_rules);
        rules.any(|rule| rule.comp_defs.iter().any(fits) && image_rules::apply(rule, version, &[]).is_some())
            || self.versions(pattern).iter().any(|it| it == version)
    }

    pub fn unknown(&self, typed: &str) -> anyhow::Error {
        let names = Vec::from_iter(self.engines().into_iter().map(|engine| engine.name));
        match names.iter().find(|name| name.starts_with(typed) || strsim::damerau_levenshtein(name, typed) <= 2) {
            Some(name) => anyhow!("there is no engine {typed}; did you mean {name}?"),
            None => anyhow!("there is no engine {typed}; there are: {}", names.join(", ")),
        }
    }

    /// A definition that no topology uses is an engine of its own.
    fn engines(&self) -> Vec<Engine> {
        let parts = self
            .clusters
            .iter()
            .flat_map(|it| &it.spec.topologies)
            .flat_map(|it| self.parts(it).into_iter().chain(self.pooler(it)));
        let used = BTreeSet::from_iter(parts.flat_map(|part| self.definitions(part.pattern)).map(|it| it.name()));
        let lone = self.components.iter().filter(|it| !used.contains(it.name()));
        let lone = lone.map(|it| Engine {
            name: it.name().into(),
            topologies: Vec::new(),
            versions: self.versions(it.name()),
        });
        let engine = |engine: &ClusterDefinition| {
            let topologies = self.topologies(engine);
            let main = topologies.first().and_then(|it| self.parts(it).into_iter().next());
            Engine {
                name: engine.name().into(),
                topologies: topologies.iter().map(|it| it.name.clone()).collect(),
                versions: main.map(|part| self.versions(part.pattern)).unwrap_or_default(),
            }
        };
        let mut all = Vec::from_iter(self.clusters.iter().map(engine).chain(lone));
        all.sort_by(|left, right| compare_names(&left.name, &right.name));
        all
    }
}

pub async fn list(options: Options) -> Result<String> {
    let engines = Catalog::read_or_built_in(&options.target).await?.engines();
    let row = |it: &Engine| {
        [it.name.clone(), it.topologies.join(", "), it.versions.join(", ")].map(|it| printable(&it)).into()
    };
    options.output.render(&json!({"items": engines}), || {
        table(&["ENGINE", "TOPOLOGIES", "VERSIONS"], engines.iter().map(row).collect())
    })
}
