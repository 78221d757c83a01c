//! Lists and removes files. A folder exists for as long as a file is in it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use jiff::Timestamp;
use object_store::{Error::NotFound, ObjectMeta, ObjectStoreExt, path::Path};

use crate::{
    Repository,
    names::{self, UPLOAD_MARKER},
};

const CONCURRENT_DELETIONS: usize = 8;

/// A file or a folder in a listing.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// The path relative to the repository's folder.
    pub path: String,
    /// The size as stored, or 0 for a folder.
    pub bytes: u64,
    /// For a folder, this is the time of the listing.
    pub modified: Timestamp,
    pub is_folder: bool,
}

/// How far below a folder a listing goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Children,
    All,
}

impl Repository {
    /// Lists the file at `path`, or else the contents of that folder, sorted by path.
    pub async fn list(&self, path: &str, depth: Depth) -> Result<Vec<Entry>> {
        let work = async {
            let pieces = if names::is_folder(path) { Vec::new() } else { self.pieces(&self.object(path)?, 0).await? };
            let folder = self.locate(path)?;
            let (objects, folders) =
                if pieces.is_empty() { self.list_folder(&folder, depth).await? } else { (pieces, BTreeSet::new()) };
            let mut entries = self.files(&objects)?;
            let modified = Timestamp::now();
            entries.extend(folders.iter().map(|folder| Entry {
                path: self.relative(folder),
                bytes: 0,
                modified,
                is_folder: true,
            }));
            entries.sort_by(|a, b| a.path.cmp(&b.path));
            anyhow::Ok(entries)
        };
        work.await.with_context(|| format!("cannot list {path}"))
    }

    /// Returns the objects and the folders below `folder`.
    async fn list_folder(&self, folder: &Path, depth: Depth) -> Result<(Vec<ObjectMeta>, BTreeSet<Path>)> {
        match depth {
            Depth::Children => {
                let found = self.store.list_with_delimiter(Some(folder)).await?;
                Ok((found.objects, found.common_prefixes.into_iter().collect()))
            }
            Depth::All => {
                let objects: Vec<ObjectMeta> = self.store.list(Some(folder)).try_collect().await?;
                let ancestors = |object: &ObjectMeta| std::iter::successors(object.location.parent(), Path::parent);
                let is_inside = |path: &Path| path.parts_count() > folder.parts_count();
                let folders = objects.iter().flat_map(ancestors).filter(is_inside).collect();
                Ok((objects, folders))
            }
        }
    }

    /// Makes one entry for each file, with the sizes of its pieces added up.
    fn files(&self, objects: &[ObjectMeta]) -> Result<Vec<Entry>> {
        let sizes: BTreeMap<&Path, u64> = objects.iter().map(|object| (&object.location, object.size)).collect();
        let mut files = Vec::new();
        for first in objects.iter().filter(|object| !names::is_reserved(object.location.as_ref())) {
            let Some(path) = self.relative(&first.location).strip_suffix(self.suffix()).map(String::from) else {
                continue;
            };
            let mut bytes = first.size;
            let mut last = first.size;
            let mut number = 0;
            while last == self.layout.piece_bytes() {
                number += 1;
                last = sizes.get(&names::piece(&first.location, number)?).copied().unwrap_or(0);
                bytes += last;
            }
            let modified = Timestamp::from_second(first.last_modified.timestamp())?;
            files.push(Entry { path, bytes, modified, is_folder: false });
        }
        Ok(files)
    }

    /// Returns a file's consecutive pieces, starting at number `from`.
    async fn pieces(&self, first: &Path, from: usize) -> Result<Vec<ObjectMeta>> {
        let mut pieces = Vec::new();
        while let Some(piece) = self.find(&names::piece(first, from + pieces.len())?).await? {
            pieces.push(piece);
        }
        Ok(pieces)
    }

    pub async fn has(&self, path: &str) -> Result<bool> {
        Ok(self.find(&self.object(path)?).await.with_context(|| format!("cannot look for {path}"))?.is_some())
    }

    pub(crate) async fn find(&self, object: &Path) -> Result<Option<ObjectMeta>> {
        match self.store.head(object).await {
            Err(NotFound { .. }) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    pub(crate) async fn delete(&self, object: &Path) -> object_store::Result<()> {
        match self.store.delete(object).await {
            Err(NotFound { .. }) => {}
            deleted => deleted?,
        }
        self.note_progress(1);
        Ok(())
    }

    /// Removes a file. A missing file is not an error, and an interrupted removal can be repeated.
    pub async fn remove(&self, path: &str) -> Result<()> {
        let work = async {
            let first = self.object(path)?;
            self.delete(&first).await?;
            for piece in self.pieces(&first, 1).await?.iter().rev() {
                self.delete(&piece.location).await?;
            }
            anyhow::Ok(())
        };
        work.await.with_context(|| format!("cannot remove {path}"))
    }

    /// Removes everything at or below `path`, encrypted or not.
    pub async fn remove_all(&self, path: &str) -> Result<()> {
        let work = async {
            let folder = self.locate(path)?;
            match self.mount.as_ref().filter(|_| !folder.is_root()).map(|mount| mount.join(folder.as_ref())) {
                // A killed upload leaves a file that no listing shows.
                Some(local) if local.is_dir() => return Ok(tokio::fs::remove_dir_all(local).await?),
                Some(_) => {}
                None => {
                    // The listing is completed first, since a store may skip entries of a listing that shrinks.
                    let objects: Vec<ObjectMeta> = self.store.list(Some(&folder)).try_collect().await?;
                    for object in
                        objects.iter().filter_map(|object| object.location.as_ref().strip_suffix(UPLOAD_MARKER))
                    {
                        self.abort_unfinished_upload(&Path::parse(object)?).await?;
                    }
                    let objects = futures::stream::iter(objects.iter().map(Ok));
                    objects
                        .try_for_each_concurrent(CONCURRENT_DELETIONS, |object| self.delete(&object.location))
                        .await?;
                }
            }
            if !names::is_folder(path) && self.find(&self.object(path)?).await?.is_some() {
                self.remove(path).await?;
            }
            anyhow::Ok(())
        };
        work.await.with_context(|| format!("cannot remove {path}"))
    }
}
