//! The sandbox's requirements of the host, which are checked before anything is downloaded.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::statfs::{NFS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, statfs};
use nix::unistd::Uid;

const MIB: u64 = 1 << 20;

pub fn require_root() -> Result<()> {
    ensure!(Uid::effective().is_root(), "the sandbox needs root, to create namespaces and cgroups. Run this with sudo");
    Ok(())
}

/// The host's CPU architecture, as Debian and image manifests spell it.
pub fn architecture() -> Result<&'static str> {
    match std::env::consts::ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => bail!("the sandbox runs on x86_64 and aarch64, not on {other}"),
    }
}

/// Checks the free disk space. `setting` names the environment variable that moves the folder to another disk.
pub fn require_space(folder: &Path, needed_mib: u64, setting: &str) -> Result<()> {
    let disk = statfs(folder).with_context(|| format!("cannot inspect {}", folder.display()))?;
    let free_mib = disk.blocks_available().saturating_mul(disk.block_size().try_into()?) / MIB;
    ensure!(
        free_mib >= needed_mib,
        "not enough disk space: {} has {free_mib} MiB free and needs {needed_mib} MiB. \
         Free some, or set {setting} to a folder on another disk",
        folder.display()
    );
    Ok(())
}

/// Refuses a file system on which the kernel cannot mount the overlays that containers need.
pub fn require_overlay_support(folder: &Path) -> Result<()> {
    let kind = statfs(folder).with_context(|| format!("cannot inspect {}", folder.display()))?.filesystem_type();
    ensure!(
        ![OVERLAYFS_SUPER_MAGIC, NFS_SUPER_MAGIC].contains(&kind),
        "{} is on overlayfs or NFS, which cannot hold containers. Set ASHLAR_HOME to a folder on a local disk",
        folder.display()
    );
    Ok(())
}

/// Refuses a folder in which another user could swap the programs that root is about to run.
pub fn require_exclusive(folder: &Path) -> Result<()> {
    let found = fs::metadata(folder).with_context(|| format!("cannot inspect {}", folder.display()))?;
    ensure!(
        found.uid() == Uid::effective().as_raw() && found.mode() & 0o022 == 0,
        "other users can write to {}. Choose a folder that belongs to root alone",
        folder.display()
    );
    Ok(())
}

/// Closes a folder to other users.
pub fn make_private(folder: &Path) -> Result<()> {
    require_exclusive(folder)?;
    Ok(fs::set_permissions(folder, Permissions::from_mode(0o700))?)
}
