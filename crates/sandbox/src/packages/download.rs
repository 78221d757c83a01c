//! Downloads that are retried, checked and cached.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::StatusCode;
use sha2::{Digest, Sha256};

use super::{BuildContext, http_client};
use crate::home;

const ATTEMPTS: u32 = 3;
const CONCURRENT_DOWNLOADS: usize = 6;

/// Where packages come from. An environment variable points each at a mirror.
#[derive(Clone, Copy)]
pub enum Source {
    CondaForge,
    Debian,
    GoProxy,
    MavenCentral,
}

impl Source {
    fn variable_and_default(self) -> (&'static str, &'static str) {
        match self {
            Self::CondaForge => ("ASHLAR_CONDA_FORGE", "https://conda.anaconda.org/conda-forge"),
            Self::Debian => ("ASHLAR_DEBIAN", "https://deb.debian.org/debian"),
            Self::GoProxy => ("ASHLAR_GO_PROXY", "https://proxy.golang.org"),
            Self::MavenCentral => ("ASHLAR_MAVEN_CENTRAL", "https://repo.maven.apache.org/maven2"),
        }
    }

    pub fn url(self, path: &str) -> String {
        let (variable, default) = self.variable_and_default();
        let base = env::var(variable).ok().filter(|base| !base.is_empty());
        format!("{}/{path}", base.as_deref().unwrap_or(default).trim_end_matches('/'))
    }

    /// Repeats `attempt` a few times, and explains its last failure.
    pub async fn retry<T>(self, what: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        for delay in 1..ATTEMPTS {
            if let Ok(done) = attempt().await {
                return Ok(done);
            }
            tokio::time::sleep(Duration::from_secs(delay.into())).await;
        }
        let (variable, _) = self.variable_and_default();
        let remedy = format!("check the network and try again, or set {variable} to a mirror");
        attempt().await.with_context(|| format!("cannot download {what} ({remedy})"))
    }
}

/// A file whose content is known in advance.
pub struct Download {
    /// The path relative to the source's URL.
    pub path: String,
    pub sha256: String,
}

impl BuildContext {
    /// Fetches a file that changes, such as an index.
    pub fn fetch(&self, source: Source, path: &str) -> Result<Vec<u8>> {
        let client = http_client()?;
        self.runtime.block_on(source.retry(path, async || get(&client, &source.url(path)).await))
    }

    /// Returns false when the source answers 404 or 403 for the file.
    pub fn is_served(&self, source: Source, path: &str) -> Result<bool> {
        let client = http_client()?;
        let ask = async || {
            let response = client.get(source.url(path)).send().await?;
            let is_refused = matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::FORBIDDEN);
            Ok(!is_refused && response.error_for_status().map(|_| true)?)
        };
        self.runtime.block_on(source.retry(path, ask))
    }

    /// Downloads the files that are not cached yet, and returns their paths in the order of `wanted`.
    pub fn download(&self, source: Source, wanted: &[Download]) -> Result<Vec<PathBuf>> {
        let client = http_client()?;
        let download_one = async |Download { path, sha256 }: &Download| {
            ensure!(hex::decode(sha256).is_ok_and(|sum| sum.len() == 32), "{path} has no valid checksum");
            let is_intact = |content: &[u8]| hex::encode(Sha256::digest(content)) == *sha256;
            let file = self.cache.join("downloads").join(sha256);
            if !fs::read(&file).is_ok_and(|content| is_intact(&content)) {
                let attempt = async || {
                    let content = get(&client, &source.url(path)).await?;
                    ensure!(is_intact(&content), "its checksum is wrong");
                    Ok(content)
                };
                home::replace(&file, &source.retry(path, attempt).await?)?;
            }
            Ok(file)
        };
        self.runtime.block_on(stream::iter(wanted).map(download_one).buffered(CONCURRENT_DOWNLOADS).try_collect())
    }
}

async fn get(client: &reqwest::Client, url: &str) -> Result<Vec<u8>> {
    Ok(client.get(url).send().await?.error_for_status()?.bytes().await?.into())
}
