//! Files on the data volume, written and removed so that a crash at any point leaves them whole or gone.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
};

use anyhow::{Context as _, Result};

/// Replaces the file in one step, and returns once the new content is on disk.
pub fn write_durably(path: &Path, content: &[u8]) -> std::io::Result<()> {
    let partial = path.with_extension("partial");
    let mut file = File::create(&partial)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(partial, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// Returns once everything on the folder's file system is on disk.
pub async fn sync_volume(folder: &Path) -> Result<()> {
    let folder = File::open(folder)?;
    #[cfg(target_os = "linux")]
    let sync = || nix::unistd::syncfs(folder);
    #[cfg(not(target_os = "linux"))]
    let sync = move || folder.sync_all();
    tokio::task::spawn_blocking(sync).await?.context("cannot write to the data volume")
}

/// Removes a file, if it exists.
pub fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Removes a folder, if it exists. The folder is renamed first: the removal goes on after this future is dropped,
/// and must not touch a new folder at the same path.
pub async fn remove_folder(folder: &Path) -> Result<()> {
    let trash = folder.with_extension("discarded");
    empty_trash(&trash).await?;
    if folder.exists() {
        fs::rename(folder, &trash)?;
    }
    empty_trash(&trash).await
}

async fn empty_trash(trash: &Path) -> Result<()> {
    if trash.exists() {
        tokio::fs::remove_dir_all(trash).await.with_context(|| format!("cannot remove {}", trash.display()))?;
    }
    Ok(())
}

/// The size of the folder's file system and its free space, in bytes.
pub fn disk_space(folder: &Path) -> Option<(u64, u64)> {
    let figures = nix::sys::statvfs::statvfs(folder).ok()?;
    // The counts have 32 bits on macOS.
    let bytes = |blocks| u64::try_from(u128::from(blocks) * u128::from(figures.fragment_size())).ok();
    Some((bytes(figures.blocks())?, bytes(figures.blocks_available())?))
}
