//! The files of a layer while it is built. Paths are given as the container will see them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::home;
use crate::packages::programs;

pub struct Tree {
    root: PathBuf,
    /// A folder for tools that the build needs and that stay out of the layer.
    pub tools: PathBuf,
}

impl Tree {
    pub fn new(scratch: &Path) -> Result<Self> {
        let tree = Self { root: scratch.join("root"), tools: scratch.join("tools") };
        fs::create_dir_all(&tree.root)?;
        Ok(tree)
    }

    /// Returns where a path of the container is on the host.
    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    pub fn conda_folder(&self) -> PathBuf {
        programs::conda_folder(&self.root)
    }

    /// Writes a new file in place of any old one, because an installed file may be a hard link into the package cache.
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) -> Result<()> {
        home::replace(&self.path(path), content.as_ref())
    }

    pub fn link(&self, path: &str, target: &str) -> Result<()> {
        let link = self.path(path);
        link.parent().map_or(Ok(()), fs::create_dir_all)?;
        symlink(target, link).with_context(|| format!("cannot link {path} to {target}"))
    }

    pub fn folder(&self, path: &str, owner: u32) -> Result<()> {
        fs::create_dir_all(self.path(path))?;
        Ok(chown(self.path(path), Some(owner), Some(owner))?)
    }

    /// Creates a folder in which every user may create files.
    pub fn open_folder(&self, path: &str, owner: u32) -> Result<()> {
        self.folder(path, owner)?;
        Ok(fs::set_permissions(self.path(path), Permissions::from_mode(0o1777))?)
    }

    /// Writes the user database: root, nobody, and the given (name, id, home).
    pub fn users(&self, others: &[(&str, u32, &str)]) -> Result<()> {
        let users = [&[("root", 0, "/root"), ("nobody", 65534, "/nonexistent")], others].concat();
        let entries = users.iter().map(|(name, id, home)| format!("{name}:x:{id}:{id}::{home}:/bin/sh\n"));
        self.write("/etc/passwd", entries.collect::<String>())?;
        self.write("/etc/group", users.iter().map(|(name, id, _)| format!("{name}:x:{id}:\n")).collect::<String>())
    }
}
