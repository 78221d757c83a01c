//! The local side of the `push` and `pull` commands: files, standard streams and signals.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::Path,
};

use anyhow::{Context, Result, bail};
use tokio::signal::unix::{SignalKind, signal};

use crate::Repository;

/// The compression levels. Upstream has other algorithms too, which no add-on uses.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Compression {
    ZstdFastest = 1,
    Zstd = 3,
    #[value(name = "zstd-better-compression")]
    ZstdBetter = 7,
    #[value(name = "zstd-best-compression")]
    ZstdBest = 9,
}

/// Returns a future that completes on SIGTERM or SIGINT.
fn interruption() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Opens a standard stream without the standard library's buffer, which would search the data for line ends.
fn raw(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

pub async fn push(repository: &Repository, local: &Path, path: &str, compression: Option<Compression>) -> Result<()> {
    let source = if local == "-" { raw(io::stdin()) } else { File::open(local) };
    let source = source.with_context(|| format!("cannot open {}", local.display()))?;
    repository.push(path, source, compression.map(|level| level as i32), interruption()?).await.map(drop)
}

pub async fn pull(repository: &Repository, path: &str, local: &Path, compression: Option<Compression>) -> Result<()> {
    let pull = |sink| repository.pull(path, compression.is_some(), sink);
    let cannot_write = || format!("cannot write {}", local.display());
    if local == "-" {
        return pull(raw(io::stdout())?).await;
    }
    let old = fs::symlink_metadata(local).ok();
    // A pipe, a device or a link is written to directly.
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return pull(File::create(local).with_context(cannot_write)?).await;
    }
    // A regular file is replaced only after the whole download has succeeded.
    let folder = std::path::absolute(local)?.parent().with_context(cannot_write)?.to_owned();
    fs::create_dir_all(&folder).with_context(cannot_write)?;
    let stop = interruption()?;
    let mode = old.map_or(Permissions::from_mode(0o644), |old| old.permissions());
    let partial = tempfile::Builder::new().permissions(mode).tempfile_in(folder).with_context(cannot_write)?;
    tokio::select! {
        pulled = pull(partial.reopen()?) => pulled?,
        () = stop => bail!("cannot read {path}: it was interrupted"),
    }
    partial.persist(local).map(drop).with_context(cannot_write)
}
