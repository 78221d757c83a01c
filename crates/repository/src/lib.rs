//! Files in a backup repository: streamed in bounded memory, and visible only once they are complete.
//!
//! ```text
//! source ─▶ zstd ─▶ encryption ─▶ parts ─▶ S3, GCS, Azure or a folder
//! ```
//!
//! `docs/repositories.md` has the formats.

mod connect;
pub mod datasafed;
mod download;
mod encryption;
mod error;
mod gateway;
pub mod increments;
mod listing;
mod location;
mod multipart;
mod names;
mod object_lock;
mod outage;
mod read_ahead;
mod upload;

#[cfg(test)]
mod tests;

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use object_store::{ObjectStore, multipart::MultipartStore};

use self::outage::Outage;
pub use self::{
    encryption::Passphrase,
    error::{Damaged, describe},
    gateway::Gateway,
    listing::{Depth, Entry},
    location::{Location, Settings},
};

/// A folder of a store. Every path is relative to this folder.
#[derive(Clone)]
pub struct Repository {
    store: Arc<dyn ObjectStore>,
    /// The store's multipart API, if the store is a bucket.
    parts: Option<Arc<dyn MultipartStore>>,
    /// The store's path, if the store is a local folder.
    mount: Option<PathBuf>,
    folder: Vec<String>,
    passphrase: Option<Passphrase>,
    layout: Layout,
    outage: Outage,
    progress: Arc<AtomicU64>,
    downloaded: Arc<AtomicU64>,
}

/// How a file is split. S3 takes at most 10,000 parts for an object, and larger parts would need more memory, so a
/// larger file is stored as several objects, called pieces.
#[derive(Clone, Copy)]
struct Layout {
    part_bytes: usize,
    parts_per_piece: usize,
}

impl Layout {
    /// Part of the stored format: a piece of exactly this size tells a reader that another follows.
    const STORED: Self = Self { part_bytes: 16 << 20, parts_per_piece: 10_000 };

    fn piece_bytes(self) -> u64 {
        self.part_bytes as u64 * self.parts_per_piece as u64
    }
}

impl Repository {
    /// Opens a folder without making a request. With a passphrase, files are encrypted and plain files are hidden.
    pub fn open(location: &Location, folder: &str, passphrase: Option<Passphrase>) -> Result<Self> {
        let ((store, parts), prefix) = connect::connect(location)?;
        let mount = if let Location::Folder(path) = location { Some(path.clone()) } else { None };
        let folder = [names::segments(prefix)?, names::segments(folder)?].concat();
        Ok(Self {
            store,
            parts,
            mount,
            folder,
            passphrase,
            layout: Layout::STORED,
            outage: Outage::default(),
            progress: Arc::default(),
            downloaded: Arc::default(),
        })
    }

    /// Returns the same folder, whose transfers wait this long for a store that fails.
    pub fn outlasting(self, outage: Duration) -> Self {
        Self { outage: Outage(outage), ..self }
    }

    /// The stored bytes that this repository and its clones have read.
    pub fn downloaded(&self) -> u64 {
        self.downloaded.load(Relaxed)
    }

    /// Returns the same folder without the passphrase.
    pub fn plain(&self) -> Self {
        Self { passphrase: None, ..self.clone() }
    }

    /// A counter that grows whenever this repository, or a clone of it, transfers or deletes something.
    pub fn progress(&self) -> u64 {
        self.progress.load(Relaxed)
    }

    pub fn note_progress(&self, amount: usize) {
        self.progress.fetch_add(amount as u64, Relaxed);
    }

    pub fn encrypts(&self) -> bool {
        self.passphrase.is_some()
    }
}

/// The cores that this process may use, by its container's limit. More than eight would only cost memory.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(8)
}
