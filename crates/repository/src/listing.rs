//! What a repository holds, and removing it. A folder exists for as long as a file is in it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use jiff::Timestamp;
use object_store::{Error::NotFound, ObjectMeta, ObjectStoreExt, path::Path};

use crate::{Repository, multipart::NOTE, names};

const DELETIONS_AT_ONCE: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// Within the repository's folder.
    pub path: String,
    /// As stored, and 0 for a folder.
    pub bytes: u64,
    /// For a folder, now.
    pub modified: Timestamp,
    pub is_folder: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Children,
    All,
}

impl Repository {
    /// The file at `path`, or else what is in that folder, in the order of the paths.
    pub async fn list(&self, path: &str, depth: Depth) -> Result<Vec<Entry>> {
        let work = async {
            let pieces = if names::is_folder(path) { Vec::new() } else { self.pieces(&self.object(path)?, 0).await? };
            let folder = self.locate(path)?;
            let (objects, folders) = match depth {
                _ if !pieces.is_empty() => (pieces, BTreeSet::new()),
                Depth::Children => {
                    let found = self.store.list_with_delimiter(Some(&folder)).await?;
                    (found.objects, found.common_prefixes.into_iter().collect())
                }
                Depth::All => {
                    let objects: Vec<ObjectMeta> = self.store.list(Some(&folder)).try_collect().await?;
                    let ancestors = |it: &ObjectMeta| std::iter::successors(it.location.parent(), Path::parent);
                    let is_inside = |it: &Path| it.parts_count() > folder.parts_count();
                    let folders = objects.iter().flat_map(ancestors).filter(is_inside).collect();
                    (objects, folders)
                }
            };
            let mut entries = self.files(&objects)?;
            let modified = Timestamp::now();
            entries.extend(folders.iter().map(|it| Entry {
                path: self.relative(it),
                bytes: 0,
                modified,
                is_folder: true,
            }));
            entries.sort_by(|a, b| a.path.cmp(&b.path));
            anyhow::Ok(entries)
        };
        work.await.with_context(|| format!("cannot list {path}"))
    }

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

    /// Those that follow each other from number `from` on.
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

    /// A file that is not there is no fault. One that was removed in part can be removed again.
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

    /// Everything at or below `path`, encrypted or not.
    pub async fn remove_all(&self, path: &str) -> Result<()> {
        let work = async {
            let folder = self.locate(path)?;
            match self.mount.as_ref().filter(|_| !folder.is_root()).map(|mount| mount.join(folder.as_ref())) {
                // A killed upload leaves a file that no listing shows.
                Some(place) if place.is_dir() => return Ok(tokio::fs::remove_dir_all(place).await?),
                Some(_) => {}
                None => {
                    // All names first, since a store may lose its place in a listing that shrinks.
                    let objects: Vec<ObjectMeta> = self.store.list(Some(&folder)).try_collect().await?;
                    for object in objects.iter().filter_map(|it| it.location.as_ref().strip_suffix(NOTE)) {
                        self.abandon(&Path::parse(object)?).await?;
                    }
                    let objects = futures::stream::iter(objects.iter().map(Ok));
                    objects.try_for_each_concurrent(DELETIONS_AT_ONCE, |object| self.delete(&object.location)).await?;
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
