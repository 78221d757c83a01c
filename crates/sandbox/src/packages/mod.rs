//! Downloads packages from conda-forge, Debian, Maven Central and Go's module proxy, and caches what is built from them.

pub mod conda;
pub mod debian;
mod download;
pub mod programs;
pub mod version;

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

pub use download::{Download, Source};

use crate::progress::{OnProgress, Progress};
use crate::{home, host, pki};

/// The free disk space that a build requires. The largest build, the JDK's, needs about half of it.
const BUILD_SPACE_MIB: u64 = 2048;

/// The cache, the runtime and the progress channel of a build. Its methods block, so a build has its own thread.
pub struct BuildContext {
    cache: PathBuf,
    runtime: Runtime,
    progress: UnboundedSender<Progress>,
}

impl BuildContext {
    /// Runs `work` on another thread, and passes on its progress.
    pub async fn run<T: Send + 'static>(
        cache: &Path,
        progress: OnProgress<'_>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        home::create_private(cache)?;
        host::require_exclusive(cache)?;
        let cache = cache.to_owned();
        let (sender, mut reports) = unbounded_channel();
        let worker = tokio::task::spawn_blocking(move || {
            work(&Self { cache, runtime: Builder::new_current_thread().enable_all().build()?, progress: sender })
        });
        while let Some(report) = reports.recv().await {
            progress(report);
        }
        worker.await?
    }

    pub fn cache(&self) -> &Path {
        &self.cache
    }

    pub fn report(&self, progress: Progress) {
        // The build continues even if nobody receives its progress any more.
        let _ = self.progress.send(progress);
    }

    pub fn step(&self, step: impl Into<String>) {
        self.report(Progress::Step(step.into()));
    }

    /// Builds `output`, a file or folder in the cache, unless it exists. Of concurrent processes only one builds it.
    ///
    /// `make` gets an empty scratch folder and returns the path of what it built there. That path is then renamed, so
    /// `output` is never seen incomplete.
    pub fn once(&self, output: &Path, make: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<()> {
        if output.exists() {
            return Ok(());
        }
        let name = output.file_name().context("the output has no name")?;
        let _lock = self.lock_file(&self.cache.join("locks").join(name))?;
        if output.exists() {
            return Ok(());
        }
        let scratch = self.cache.join("scratch").join(name);
        home::remove_tree(&scratch)?;
        host::require_space(&self.cache, BUILD_SPACE_MIB, "ASHLAR_CACHE")?;
        home::create_private(&scratch)?;
        let outcome = make(&scratch).and_then(|made| {
            output.parent().map_or(Ok(()), home::create_private)?;
            // A power failure must not leave an output whose files are empty.
            nix::unistd::syncfs(File::open(&scratch)?)?;
            fs::rename(made, output).with_context(|| format!("cannot create {}", output.display()))
        });
        outcome.and(home::remove_tree(&scratch))
    }

    fn lock_file(&self, lock: &Path) -> Result<File> {
        lock.parent().map_or(Ok(()), home::create_private)?;
        let file = home::open_log(lock)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            self.step("Waiting for another build that makes the same files");
        }
        file.lock().with_context(|| format!("cannot lock {}", lock.display()))?;
        Ok(file)
    }
}

fn http_client() -> Result<reqwest::Client> {
    pki::install_tls_provider();
    let client = reqwest::Client::builder().user_agent(concat!("ashlar/", env!("CARGO_PKG_VERSION")));
    let client = client.connect_timeout(Duration::from_secs(20)).read_timeout(Duration::from_secs(120));
    client.build().context("cannot set up HTTPS. Is the package ca-certificates installed?")
}
