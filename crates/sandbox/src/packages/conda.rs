//! Solves and installs conda-forge packages.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rattler::install::Installer;
use rattler::package_cache::PackageCache;
use rattler_conda_types::{Channel, GenericVirtualPackage, MatchSpec, ParseStrictness, RepoDataRecord, Subdir};
use rattler_repodata_gateway::{Gateway, RepoData};
use rattler_solve::{SolverImpl, SolverTask, resolvo};

use super::version::Version;
use super::{BuildContext, Source, http_client};
use crate::home;

/// Where installed packages expect to find themselves, in a machine or an image.
pub const PREFIX: &str = "/usr/local";
/// The virtual packages. They describe an older system than our Debian, since kubectl and the JDK run on the host too.
const SYSTEM: [(&str, &str); 3] = [("__unix", "0"), ("__linux", "5.10"), ("__glibc", "2.28")];
/// Folders that are removed after an installation.
const UNUSED_FOLDERS: [&str; 7] =
    ["conda-meta", "include", "man", "share/doc", "share/info", "share/locale", "share/man"];

pub struct Conda<'a> {
    ctx: &'a BuildContext,
    client: reqwest::Client,
    gateway: Gateway,
}

impl<'a> Conda<'a> {
    pub fn new(ctx: &'a BuildContext) -> Result<Self> {
        let client = http_client()?;
        let gateway = Gateway::builder().with_client(client.clone()).with_cache_dir(ctx.cache.join("conda-index"));
        Ok(Self { ctx, client, gateway: gateway.finish() })
    }

    /// The releases of a package. Pre-releases are left out.
    pub fn versions(&self, package: &str) -> Result<Vec<Version>> {
        let found = self.query(&parse(&[package])?, false)?;
        let records = found.iter().flat_map(RepoData::iter);
        Ok(records.filter_map(|record| record.package_record.version.to_string().parse().ok()).collect())
    }

    /// Installs `wanted` and what it depends on into `folder`, to be run from [`PREFIX`]. Packages named in
    /// `unwanted` are left out, whatever depends on them.
    pub fn install(&self, wanted: &[&str], unwanted: &[&str], folder: &Path) -> Result<()> {
        let mut records = self.solve(wanted).with_context(|| format!("cannot get {}", wanted.join(", ")))?;
        records.retain(|record| !unwanted.contains(&record.package_record.name.as_normalized()));
        let attempt = async || {
            home::remove_tree(folder)?;
            fs::create_dir_all(folder)?;
            let installer = Installer::new()
                .with_download_client(self.client.clone())
                .with_package_cache(PackageCache::new(self.ctx.cache.join("conda")))
                .with_alternative_target_prefix(PREFIX)
                .with_execute_link_scripts(false);
            Ok(installer.install(folder, records.clone()).await?)
        };
        self.ctx.runtime.block_on(Source::CondaForge.retry(&wanted.join(", "), attempt))?;
        UNUSED_FOLDERS.iter().try_for_each(|unused| home::remove_tree(&folder.join(unused)))
    }

    fn solve(&self, wanted: &[&str]) -> Result<Vec<RepoDataRecord>> {
        let specs = parse(wanted)?;
        let available = self.query(&specs, true)?;
        let feature = |(name, version): (&str, &str)| -> Result<_> {
            Ok(GenericVirtualPackage { name: name.parse()?, version: version.parse()?, build_string: "0".parse()? })
        };
        let virtual_packages = SYSTEM.into_iter().map(feature).collect::<Result<_>>()?;
        Ok(resolvo::Solver.solve(SolverTask { specs, virtual_packages, ..SolverTask::from_iter(&available) })?.records)
    }

    fn query(&self, specs: &[MatchSpec], with_dependencies: bool) -> Result<Vec<RepoData>> {
        let url: reqwest::Url = Source::CondaForge.url("").parse().context("conda-forge's mirror is not a URL")?;
        let platforms = [Subdir::current().context("conda-forge has nothing for this platform")?, Subdir::NoArch];
        let attempt = async || {
            let query = self.gateway.query([Channel::from_url(url.clone())], platforms, specs.to_vec());
            Ok(query.recursive(with_dependencies).await?.to_vec())
        };
        self.ctx.runtime.block_on(Source::CondaForge.retry("conda-forge's index", attempt))
    }
}

fn parse(specs: &[&str]) -> Result<Vec<MatchSpec>> {
    specs.iter().map(|spec| Ok(MatchSpec::from_str(spec, ParseStrictness::Lenient)?)).collect()
}
