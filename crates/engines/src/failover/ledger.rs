//! What a member remembers on its volume, and how much room is left there.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use ashlar_protocol::failover::{Reign, Term};
use serde::{Deserialize, Serialize};

const FILE: &str = "ashlar.json";
const VERSION: u32 = 1;
/// Two of PostgreSQL's log segments.
const LEAST_FREE_BYTES: u64 = 32 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    version: u32,
    pub copy: String,
    /// False while the files are being created, copied or rewound.
    pub is_whole: bool,
    pub term: Term,
    pub reign: Option<Reign>,
}

pub struct Ledger {
    folder: PathBuf,
    entry: Entry,
}

impl Ledger {
    pub fn open(folder: PathBuf, has_files: bool) -> Result<Self> {
        let path = folder.join(FILE);
        let entry = match fs::read(&path) {
            // Files without a ledger are another operator's.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Entry { version: VERSION, is_whole: has_files, ..Default::default() }
            }
            read => serde_json::from_slice(&read?).with_context(|| format!("{} is damaged", path.display()))?,
        };
        anyhow::ensure!(entry.version == VERSION, "{} is from a newer Ashlar", path.display());
        let mut ledger = Self { folder, entry };
        if ledger.entry.copy.is_empty() || (ledger.entry.is_whole && !has_files) {
            ledger.rename(ledger.entry.is_whole && has_files)?;
        }
        Ok(ledger)
    }

    pub fn entry(&self) -> &Entry {
        &self.entry
    }

    /// From now on the data is another copy, which holds no seat.
    pub fn rename(&mut self, is_whole: bool) -> Result<()> {
        let copy = format!("{:016x}", getrandom::u64().ok().context("the kernel gives no random bytes")?);
        self.update(|entry| (entry.copy, entry.is_whole) = (copy, is_whole))
    }

    /// The change counts only once it is on disk.
    pub fn update(&mut self, change: impl FnOnce(&mut Entry)) -> Result<()> {
        let mut changed = self.entry.clone();
        change(&mut changed);
        if changed != self.entry {
            write_durably(&self.folder.join(FILE), &serde_json::to_vec(&changed)?).with_context(|| {
                match is_full(&self.folder) {
                    true => "the data volume is full",
                    false => "cannot write to the data volume",
                }
            })?;
            self.entry = changed;
        }
        Ok(())
    }
}

pub fn write_durably(path: &Path, content: &[u8]) -> std::io::Result<()> {
    let partial = path.with_extension("partial");
    let mut file = File::create(&partial)?;
    file.write_all(content)?;
    file.sync_all()?;
    fs::rename(partial, path)?;
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// The folder leaves its place at once, so that a removal which goes on after its caller has gone harms no successor.
pub async fn discard(folder: &Path) -> Result<()> {
    let bin = folder.with_extension("discarded");
    for is_moved in [false, true] {
        if is_moved && folder.exists() {
            fs::rename(folder, &bin)?;
        }
        if bin.exists() {
            tokio::fs::remove_dir_all(&bin).await.with_context(|| format!("cannot remove {}", bin.display()))?;
        }
    }
    Ok(())
}

/// The size of the file system, and what is free of it.
pub fn room(folder: &Path) -> Option<(u64, u64)> {
    let figures = nix::sys::statvfs::statvfs(folder).ok()?;
    // The counts have 32 bits on macOS.
    let bytes = |blocks| u64::try_from(u128::from(blocks) * u128::from(figures.fragment_size())).ok();
    bytes(figures.blocks()).zip(bytes(figures.blocks_available()))
}

pub fn is_full(folder: &Path) -> bool {
    room(folder).is_some_and(|(_, free)| free < LEAST_FREE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_keeps_its_name_for_as_long_as_it_has_its_files() {
        let folder = tempfile::tempdir().unwrap();
        let open = |has_files| Ledger::open(folder.path().into(), has_files).unwrap();
        let term = Term { epoch: 2, revision: 7 };
        let mut first = open(true);
        first.update(|entry| entry.term = term).unwrap();
        assert!(first.entry.is_whole && open(true).entry == first.entry);

        let emptied = open(false).entry;
        assert!(!emptied.is_whole && emptied.copy != first.entry.copy && emptied.term == term);
        assert!(!open(true).entry.is_whole, "files that were being copied are no data");
    }

    #[test]
    fn the_first_format_opens() {
        let folder = tempfile::tempdir().unwrap();
        let text = r#"{"version":1,"copy":"a1","isWhole":true,"term":{"epoch":2,"revision":7},"reign":{"epoch":2,"primary":"p"}}"#;
        fs::write(folder.path().join(FILE), text).unwrap();
        let entry = Ledger::open(folder.path().into(), true).unwrap().entry;
        assert_eq!((&*entry.copy, entry.is_whole, entry.reign.unwrap().primary.as_str()), ("a1", true, "p"));
    }
}
