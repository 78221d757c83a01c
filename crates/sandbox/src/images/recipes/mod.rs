//! The images that the sandbox can build. Each has the paths and user ids of the image that it stands in for.

mod camellia;
mod gitea;
mod rabbitmq;
mod redis;
mod sql;
mod system;
mod tree;
mod vault;

use anyhow::{Context, Result};
use oci_spec::distribution::Reference;
use oci_spec::image::{Config, Descriptor};

use super::layer;
use super::store::{Contents, Image, Store};
use crate::home;
use crate::packages::BuildContext;
use crate::packages::conda::Conda;
use crate::packages::version::Version;
use tree::Tree;

pub const PAUSE_IMAGE: &str = "ashlar.local/pause:1";
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// An image's parts, and the release that it holds if its tag names one.
struct Made {
    contents: Contents,
    release: Option<Version>,
}

type Recipe = fn(&Builder) -> Result<Made>;

/// By repository. The registry does not matter, so that manifests which name a mirror work too.
const RECIPES: &[(&str, Recipe)] = &[
    ("library/redis", redis::redis),
    ("valkey/valkey", redis::valkey),
    ("library/rabbitmq", rabbitmq::rabbitmq),
    ("library/postgres", sql::postgres),
    ("cloudnative-pg/postgresql", sql::postgres_with_vector),
    ("cloudnative-pg/postgis", sql::postgres_with_postgis),
    ("cloudnative-pg/pgbouncer", sql::pgbouncer),
    ("pgbackrest", sql::pgbackrest),
    ("gitea/gitea", gitea::gitea),
    ("hashicorp/vault", vault::vault),
    ("library/mysql", sql::mysql),
    ("camellia-redis-proxy", camellia::camellia),
    ("library/busybox", system::busybox),
    ("local/busybox", system::busybox),
    ("pause", system::pause),
];

/// Whether the sandbox can build the image with this name.
pub fn has_recipe(image: &str) -> bool {
    super::parse_name(image).is_ok_and(|name| RECIPES.iter().any(|(repository, _)| *repository == name.repository()))
}

/// Returns the image from the cache, after building it if it is not there.
pub fn build(workshop: &BuildContext, name: &Reference) -> Result<Image> {
    let store = Store::built(workshop.cache());
    if let Some(image) = store.find(name) {
        return Ok(image);
    }
    let (_, recipe) = RECIPES.iter().find(|(repository, _)| *repository == name.repository()).context(
        "the sandbox reaches no registry and cannot build this image. Import it with `ashlar sandbox load ARCHIVE`",
    )?;
    let tag = name.tag().context("the sandbox builds images by tag, not by digest")?;
    let builder = Builder { workshop, store, tag };
    let Made { contents, release } = recipe(&builder)?;
    let stand_in = release.filter(|release| !Version::of_tag(tag).includes(release));
    let notice =
        stand_in.map(|release| format!("The sandbox cannot get {name}, so version {release} stands in for it."));
    builder.store.name(name, builder.store.add_image(contents)?, notice)
}

struct Builder<'a> {
    workshop: &'a BuildContext,
    store: Store,
    tag: &'a str,
}

impl Builder<'_> {
    /// The layer called `key`. Only the first image that needs it pays for `fill`.
    fn layer(&self, key: &str, fill: impl FnOnce(&Tree) -> Result<()>) -> Result<Descriptor> {
        let record = self.store.layer_record(key);
        self.workshop.once(&record, |scratch| {
            self.workshop.step(format!("Building the image layer {key}"));
            let tree = Tree::new(scratch)?;
            let made = scratch.join("record");
            fill(&tree)?;
            home::write_json(&made, &layer::of_tree(&self.store, &tree.path("/"))?)?;
            Ok(made)
        })?;
        home::read_json(&record)?.with_context(|| format!("{} has gone", record.display()))
    }

    /// The release of some conda-forge packages that is nearest to the tag, and a layer with it. `arrange` finishes that.
    fn engine_layer(
        &self,
        packages: &[&str],
        unwanted: &[&str],
        arrange: impl FnOnce(&Tree) -> Result<()>,
    ) -> Result<(Version, Descriptor)> {
        self.extended_layer(packages, &[], unwanted, arrange)
    }

    /// The same, with those versions of the packages `extensions` that fit the release.
    fn extended_layer(
        &self,
        packages: &[&str],
        extensions: &[&str],
        unwanted: &[&str],
        arrange: impl FnOnce(&Tree) -> Result<()>,
    ) -> Result<(Version, Descriptor)> {
        let package = packages[0];
        self.workshop.step(format!("Looking for {package} on conda-forge"));
        let conda = Conda::new(self.workshop)?;
        let releases = conda.versions(package)?;
        let release = Version::of_tag(self.tag).nearest(&releases).context(format!("conda-forge has no {package}"))?;
        let layer = self.layer(&format!("{}-{release}", [&[package], extensions].concat().join("-")), |tree| {
            let pinned = Vec::from_iter(packages.iter().map(|package| format!("{package} =={release}")));
            let wanted = Vec::from_iter(pinned.iter().map(String::as_str).chain(extensions.iter().copied()));
            conda.install(&wanted, unwanted, &tree.conda_folder())?;
            arrange(tree)
        })?;
        Ok((release.clone(), layer))
    }
}

/// `environment` is added to a standard PATH, and may replace it.
fn config(command: &[&str], folder: &str, environment: &[&str]) -> Config {
    let mut variables: Vec<_> = environment.iter().map(|variable| variable.to_string()).collect();
    if !variables.iter().any(|variable| variable.starts_with("PATH=")) {
        variables.push(format!("PATH={PATH}"));
    }
    let mut config = Config::default();
    config.set_cmd(Some(command.iter().map(|word| word.to_string()).collect()));
    config.set_working_dir(Some(folder.into())).set_env(Some(variables));
    config
}
