//! `ashlar create`.

use anyhow::{Context, Result, bail, ensure};
use ashlar_api::database::{ClusterReference, Database, DatabaseSpec, LoginSettings};
use ashlar_api::{
    ClaimTemplate, ClientFeature, Cluster, ClusterComponent, ClusterSharding, ClusterSpec, ComponentDefinitionSpec,
    ComponentSettings, TerminationPolicy,
};
use ashlar_client::api_error::explain;
use ashlar_client::connection::object_name;
use ashlar_client::request::Amounts;
use ashlar_client::screen::Screen;
use ashlar_planner::Kind;
use k8s_openapi::api::core::v1::{PersistentVolumeClaimSpec, ResourceRequirements, VolumeResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::json;

use super::amounts::AmountFlags;
use super::catalog::{Catalog, Part};
use super::follow::{Goal, Tracker, WaitFlags};
use crate::output::Format;
use crate::target::NamespaceFlags;

#[derive(clap::Args)]
pub struct Options {
    /// Such as postgresql, mysql, redis, valkey or rabbitmq; `ashlar engines` lists them
    engine: String,
    #[arg(value_parser = new_name)]
    name: String,
    /// [default: the engine's]
    #[arg(long)]
    topology: Option<String>,
    /// A version, or a series such as 16 [default: the newest]
    #[arg(long)]
    version: Option<String>,
    /// Pods, in each shard [default: 1 if standalone, 2 with a primary, 3 with a quorum]
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..))]
    replicas: Option<i32>,
    /// For a topology with shards [default: the fewest that it can have]
    #[arg(long, value_parser = clap::value_parser!(i32).range(1..))]
    shards: Option<i32>,
    #[command(flatten)]
    amounts: AmountFlags,
    /// [default: the cluster's]
    #[arg(long, value_name = "NAME")]
    storage_class: Option<String>,
    /// Also create this Database, with its owner and the Secret NAME-credentials; can be repeated
    #[arg(long = "database", value_name = "NAME", value_parser = object_name)]
    databases: Vec<String>,
    /// Add two replicas of PgBouncer, which the Databases' Secrets then lead to
    #[arg(long)]
    pooler: bool,
    /// Refuse its deletion until its terminationPolicy is changed
    #[arg(long)]
    protect: bool,
    /// Print the manifest, and create nothing
    #[arg(long)]
    dry_run: bool,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    wait: WaitFlags,
    #[command(flatten)]
    scope: NamespaceFlags,
}

/// Validates the name of a new Cluster. Its Services' names begin with it, so it must be a DNS label.
pub fn new_name(text: &str) -> Result<String> {
    let is_valid = text.starts_with(|c: char| c.is_ascii_lowercase())
        && !text.ends_with('-')
        && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    ensure!(is_valid, "give a name of small letters, digits and inner dashes that starts with a letter");
    Ok(text.into())
}

pub async fn run(options: Options) -> Result<String> {
    if options.dry_run {
        let cluster = options.manifest(&Catalog::read_or_built_in(&options.scope.target).await?)?;
        return printed(&cluster, &options.databases(), options.output);
    }
    let connection = options.scope.connect().await?;
    let screen = Screen::new();
    let name = &options.name;
    let cluster = options.manifest(&Catalog::read(&connection.client).await?)?;
    let databases = options.databases();
    for name in &options.databases {
        let existing = connection.api::<Database>().get_opt(name).await.map_err(explain)?;
        ensure!(existing.is_none(), "{} exists already; nothing was created", connection.key(Kind::Database, name));
    }
    connection.api().create(&Default::default(), &cluster).await.map_err(explain).context(connection.title(name))?;
    for (database, name) in databases.iter().zip(&options.databases) {
        let created = connection.api().create(&Default::default(), database).await.map_err(explain);
        created
            .with_context(|| format!("the Cluster was created, but not {}", connection.key(Kind::Database, name)))?;
    }
    screen.step(&format!("Creating {}", connection.title(name)));
    let tracker = Tracker { connection: &connection, cluster: name, wait: &options.wait, screen: &screen };
    tracker.follow(&connection.key(Kind::Cluster, name), Goal::Done).await?;
    for name in &options.databases {
        let key = connection.key(Kind::Database, name);
        screen.step(&format!("Creating {key}"));
        tracker.follow(&key, Goal::Done).await?;
    }
    tracker.outcome(options.output).await
}

fn printed(cluster: &Cluster, databases: &[Database], output: Format) -> Result<String> {
    let items = Vec::from_iter([json!(cluster)].into_iter().chain(databases.iter().map(|database| json!(database))));
    match output {
        Format::Json if databases.is_empty() => Format::Json.render(cluster, String::new),
        Format::Json => Format::Json.render(&json!({"apiVersion": "v1", "kind": "List", "items": items}), String::new),
        _ => {
            let documents = databases.iter().map(|database| Format::Yaml.render(database, String::new));
            let documents = [Format::Yaml.render(cluster, String::new)].into_iter().chain(documents);
            Ok(documents.collect::<Result<Vec<_>>>()?.join("---\n"))
        }
    }
}

fn quantity(text: &str) -> Quantity {
    Quantity(text.into())
}

impl Options {
    fn databases(&self) -> Vec<Database> {
        let database = |name: &String| {
            let cluster_ref = ClusterReference { name: self.name.clone(), ..Default::default() };
            let login = LoginSettings { cluster_ref, pooled: self.pooler, ..Default::default() };
            let mut database = Database::new(name, DatabaseSpec { login, ..Default::default() });
            database.metadata.namespace = self.scope.namespace.clone();
            database
        };
        self.databases.iter().map(database).collect()
    }

    fn manifest(&self, catalog: &Catalog) -> Result<Cluster> {
        let termination_policy =
            if self.protect { TerminationPolicy::DoNotTerminate } else { TerminationPolicy::Delete };
        let mut spec = ClusterSpec { termination_policy, ..Default::default() };
        let name = self.engine.to_lowercase();
        let parts = match catalog.engine(&name) {
            Some(engine) => {
                let all = catalog.topologies(engine);
                let chosen =
                    all.iter().find(|topology| self.topology.as_ref().is_none_or(|name| *name == topology.name));
                let names = Vec::from_iter(all.iter().map(|topology| topology.name.as_str())).join(", ");
                let chosen = chosen.with_context(|| format!("{name} has no such topology; it has: {names}"))?;
                spec.cluster_def = name.clone();
                spec.topology = chosen.name.clone();
                let pooler =
                    self.pooler.then(|| catalog.pooler(chosen).with_context(|| format!("{name} has no pooler")));
                catalog.parts(chosen).into_iter().chain(pooler.transpose()?).collect()
            }
            None => {
                let is_meant = |own: &str| own == name || own.starts_with(&format!("{name}-"));
                ensure!(
                    catalog.definitions(&name).iter().any(|definition| definition
                        .metadata
                        .name
                        .as_deref()
                        .is_some_and(is_meant)),
                    catalog.unknown(&name)
                );
                ensure!(self.topology.is_none(), "{name} has no topologies");
                ensure!(!self.pooler, "{name} has no pooler");
                vec![Part { name: name.split(['-', '.']).next().unwrap_or_default(), pattern: &name, sharding: None }]
            }
        };
        let main = parts.first().with_context(|| format!("the topology {} has no components", spec.topology))?;
        if self.shards.is_some() && main.sharding.is_none() {
            bail!("the topology {} has no shards; `ashlar engines` lists the others", spec.topology);
        }
        let version = self.version.as_ref().map(|typed| catalog.version(main.pattern, typed)).transpose()?;
        for part in &parts {
            let definition = catalog
                .definitions(part.pattern)
                .first()
                .map(|definition| &definition.spec)
                .context("a definition is missing")?;
            if let Some(need) =
                definition.service_ref_declarations.iter().find(|declaration| !declaration.optional && !self.dry_run)
            {
                bail!("{name} needs the serviceRef {}; add it to the manifest that --dry-run prints", need.name);
            }
            let has_databases =
                definition.clients.as_ref().is_some_and(|clients| clients.has(ClientFeature::Databases));
            ensure!(self.databases.is_empty() || part.name != main.name || has_databases, "{name} has no Databases");
            let mut settings = self.settings(definition, part.name == main.name, spec.topology == "standalone");
            settings.service_version =
                version.clone().filter(|version| catalog.has_version(part.pattern, version)).unwrap_or_default();
            let component_def = if spec.cluster_def.is_empty() { part.pattern.into() } else { String::new() };
            let component = ClusterComponent { name: part.name.into(), component_def, settings, ..Default::default() };
            match part.sharding {
                None => spec.component_specs.push(component),
                Some(sharding) => {
                    let fewest = sharding.spec.shards_limit.as_ref().map_or(2, |limit| limit.min_shards.max(1));
                    let name = part.name.into();
                    let shards = self.shards.unwrap_or(fewest);
                    spec.shardings.push(ClusterSharding {
                        name,
                        shards,
                        template: Some(component),
                        ..Default::default()
                    });
                }
            }
        }
        let mut cluster = Cluster::new(&self.name, spec);
        cluster.metadata.namespace = self.scope.namespace.clone();
        Ok(cluster)
    }

    /// The flags apply to the main component, which is the first. The others, such as Sentinel, get small defaults.
    fn settings(&self, definition: &ComponentDefinitionSpec, is_main: bool, is_standalone: bool) -> ComponentSettings {
        let is_pooler = !definition.pooler_of.is_empty();
        let has_quorum = (definition.roles.is_empty() && !is_pooler)
            || definition.roles.iter().any(|role| role.participates_in_quorum);
        let default_replicas = if is_standalone {
            1
        } else if has_quorum {
            3
        } else {
            2
        };
        let default_replicas = definition
            .replicas_limit
            .as_ref()
            .map_or(default_replicas, |limit| default_replicas.min(limit.max_replicas).max(limit.min_replicas));
        let given = if is_main { self.amounts.amounts() } else { Amounts::default() };
        let size = given.storage.clone().unwrap_or(quantity(if is_main { "10Gi" } else { "1Gi" }));
        let claim = PersistentVolumeClaimSpec {
            access_modes: Some(vec!["ReadWriteOnce".into()]),
            resources: Some(VolumeResourceRequirements {
                requests: Some([("storage".into(), size)].into()),
                limits: None,
            }),
            storage_class_name: self.storage_class.clone(),
            ..Default::default()
        };
        let claims = definition.volumes.iter().map(|volume| ClaimTemplate {
            name: volume.name.clone(),
            spec: Some(claim.clone()),
            ..Default::default()
        });
        let least =
            ResourceRequirements { requests: Some([("cpu".into(), quantity("100m"))].into()), ..Default::default() };
        ComponentSettings {
            replicas: self.replicas.filter(|_| is_main).unwrap_or(default_replicas),
            resources: is_main
                .then(|| Amounts { memory: given.memory.clone().or(Some(quantity("1Gi"))), ..given }.applied_to(least)),
            volume_claim_templates: claims.collect(),
            ..Default::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use ashlar_client::check;
    use ashlar_manifests as manifest;
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        options: Options,
    }

    fn manifest(catalog: &Catalog, line: &str) -> Result<String> {
        let options = Line::try_parse_from(["create"].into_iter().chain(line.split(' ')))?.options;
        printed(&options.manifest(catalog)?, &options.databases(), Format::Text)
    }

    #[test]
    fn the_manifest_of_each_engine_leads_to_its_pods() -> Result<()> {
        let catalog = Catalog::built_in()?;
        for (line, count, image) in [
            ("PostgreSQL a --version 16 --replicas 3 --memory 2Gi", 3, "postgres:16."),
            ("postgresql a --version 17.7 --database shop", 2, "postgres:17.7-"),
            ("postgresql a --database shop --database blog --pooler", 4, ".io/"),
            ("mysql a --version v8.0 --database shop", 2, "mysql:8.0."),
            ("rabbitmq a", 3, "rabbitmq:4."),
            ("redis a", 1, "redis:8."),
            ("redis a --topology cluster --shards 4", 8, "redis:8."),
            ("valkey a --topology replication-8 --version 8", 5, "valkey:8."),
        ] {
            let text = manifest(&catalog, line)?;
            let (world, findings) = check::dry_run(&manifest::parse(line, &text)?, check::DEFAULT_DOMAIN)?;
            let images = Vec::from_iter(
                world.server.list(Kind::Pod).map(|(_, pod)| pod["spec"]["containers"][0]["image"].to_string()),
            );
            assert!(
                findings.is_empty() && images.len() == count && images.iter().all(|used| used.contains(image)),
                "{line}: {findings:?} {images:?}"
            );
        }
        Ok(())
    }

    #[test]
    fn a_mistake_is_named() -> Result<()> {
        let catalog = Catalog::built_in()?;
        for (line, words) in [
            ("postgres a", "did you mean postgresql?"),
            ("oracle a", "postgresql, "),
            ("redis My_Cache", "small letters"),
            ("redis a --database shop", "has no Databases"),
            ("mysql a --pooler", "has no pooler"),
            ("redis a --shards 3", "has no shards"),
            ("mysql a --topology mgr", "it has: semisync"),
            ("postgresql a --version 1", "there is no version 1;"),
            ("redis a --memory 512m", "with its unit"),
            ("redis a --storage 10GB", "with its unit"),
            ("camellia-redis-proxy a", "needs the serviceRef redis"),
        ] {
            let error = manifest(&catalog, line).expect_err(line).to_string();
            assert!(error.contains(words), "{line}: {error}");
        }
        Ok(())
    }
}
