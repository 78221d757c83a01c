//! Where a sandbox keeps its files.

use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;

const STATE_VERSION: u32 = 1;

/// The folder that holds everything but downloads. `down --wipe` removes it and nothing else.
#[derive(Clone, Debug)]
pub struct State(PathBuf);

impl State {
    pub fn new(folder: PathBuf) -> Self {
        Self(folder)
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.0.join("kubeconfig")
    }

    /// The file that the supervisor keeps locked for as long as it lives.
    pub fn pid_lock(&self) -> PathBuf {
        self.0.join("presence")
    }

    pub fn supervisor_log(&self) -> PathBuf {
        self.0.join("keeper.log")
    }

    pub fn authority(&self) -> PathBuf {
        self.0.join("authority.json")
    }

    pub fn loaded_images(&self) -> PathBuf {
        self.0.join("images")
    }

    /// The folder of files that are valid for the current boot only. Each start empties it.
    pub fn transient(&self) -> PathBuf {
        self.0.join("run")
    }

    /// A marker file, which exists once the API no longer shows pods of the previous boot as ready.
    pub fn prepared(&self) -> PathBuf {
        self.transient().join("prepared")
    }

    pub fn image_reports(&self) -> PathBuf {
        self.transient().join("images.json")
    }

    /// Reads the record of the latest boot. Fails if it has another version of the format.
    pub fn boot(&self) -> Result<Option<Boot>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let path = self.0.join("boot.json");
        // A damaged record counts as missing, since the next start rewrites the whole record.
        let Ok(Some(Versioned { version })) = read_json(&path) else { return Ok(None) };
        ensure!(
            version == STATE_VERSION,
            "another version of Ashlar made the sandbox in {}. Use that version, or run `ashlar down --wipe`",
            self.0.display()
        );
        read_json(&path)
    }

    pub fn write_boot(&self, boot: &Boot) -> Result<()> {
        let mut record = serde_json::to_value(boot)?;
        record["version"] = STATE_VERSION.into();
        write_json(&self.0.join("boot.json"), &record)
    }

    /// Whether Ashlar made this folder, and so may remove it.
    pub fn is_ours(&self) -> bool {
        self.pid_lock().exists() || fs::read_dir(&self.0).is_ok_and(|mut entries| entries.next().is_none())
    }
}

/// One start of the sandbox. It is recorded before anything is created, so that the next start can clean up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Boot {
    /// Nodes report this ID, which distinguishes their current status from that of an earlier boot.
    pub id: String,
    pub nodes: u8,
    /// The API server's port on the host's loopback.
    pub port: u16,
    pub cache: PathBuf,
    /// The tree whose `usr` every machine runs from.
    pub programs: PathBuf,
    pub cgroup: Cgroup,
}

/// Creates a folder, and its missing parents, that only the owner may enter.
pub fn create_private(folder: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.with_context(|| format!("cannot create {}", folder.display()))
}

/// Removes a folder and its contents. A missing folder is not an error.
pub fn remove_tree(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot remove {}", folder.display())),
    }
}

/// Writes a file and the folders above it.
pub fn write(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, content));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Replaces a file so that a reader sees the old content or the new. Only the owner may read it.
pub fn replace(path: &Path, content: &[u8]) -> Result<()> {
    let attempt = || -> Result<()> {
        let folder = path.parent().context("it has no folder")?;
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(content)?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    replace(path, &serde_json::to_vec_pretty(value)?)
}

/// Returns `None` if the file does not exist.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Ok(bytes) => serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", path.display())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

pub fn open_log(path: &Path) -> Result<File> {
    File::options().create(true).append(true).open(path).with_context(|| format!("cannot open {}", path.display()))
}

/// Returns the last line of a log, where a program that has failed usually gives the reason.
pub fn last_line(log: &Path) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    text.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("its log is empty").chars().take(500).collect()
}
