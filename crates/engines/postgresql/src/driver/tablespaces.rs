//! Keeps tablespaces from being created: a replica has no folder for a new one and stops, and no backup can hold one.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};

use super::{Postgres, settings::RUN_FOLDER};

/// The folders whose content is lost with the pod.
const SCRATCH: [&str; 4] = ["/tmp", "/dev/shm", "/run", RUN_FOLDER];

impl Postgres {
    fn tablespace_links(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.data.join("pg_tblspc")).into_iter().flatten().flatten();
        entries.map(|entry| entry.path()).collect()
    }

    /// Makes `pg_tblspc` read-only, since `CREATE TABLESPACE` makes a link there before it writes any WAL. The folder
    /// stays writable while it has a link, for `DROP TABLESPACE`.
    pub fn refuse_tablespaces(&self, refuses: bool) -> Result<()> {
        let folder = self.data.join("pg_tblspc");
        let mode = if refuses && self.tablespace_links().is_empty() { 0o500 } else { 0o700 };
        if fs::metadata(&folder).is_ok_and(|metadata| metadata.permissions().mode() & 0o777 != mode) {
            fs::set_permissions(folder, fs::Permissions::from_mode(mode))
                .context("cannot set the mode of pg_tblspc")?;
        }
        Ok(())
    }

    /// The server starts without the folder, and fails only when a table in it is read.
    pub fn lacks_a_tablespace(&self) -> bool {
        self.tablespace_links().iter().any(|link| !link.exists())
    }

    pub fn ensure_tablespaces_are_persistent(&self) -> Result<()> {
        for target in self.tablespace_links().iter().filter_map(|link| fs::read_link(link).ok()) {
            ensure!(
                !SCRATCH.iter().any(|folder| target.starts_with(Path::new(folder))),
                "the tablespace in {} is on no volume, and would go with the pod. Move its tables with ALTER TABLE ALL IN \
                 TABLESPACE, and drop it",
                target.display()
            );
        }
        Ok(())
    }
}
