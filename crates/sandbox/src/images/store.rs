//! Images on disk: blobs by digest, and a small record for each name.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::distribution::Reference;
use oci_spec::image::{Config, Descriptor, Digest, MediaType, Sha256Digest};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;

use crate::home::{self, State};
use crate::host;

/// Increase this number when a recipe changes, so that the images are rebuilt.
const RECIPE_REVISION: u32 = 1;
const BUFFER: usize = 1 << 20;
/// Registries refuse manifests above this size, and so does this store.
const DOCUMENT_LIMIT: u64 = 4 << 20;

/// A folder of images.
#[derive(Clone)]
pub struct Store(PathBuf);

/// The record that maps a name to a manifest.
#[derive(Clone, Serialize, Deserialize)]
pub struct Image {
    name: Reference,
    pub manifest: Descriptor,
    /// A message for the user when the image holds another version than its tag says.
    pub notice: Option<String>,
}

/// The parts of a new image. Its layers are not compressed, since they only cross a local link.
#[derive(Default)]
pub struct Contents {
    pub layers: Vec<Descriptor>,
    pub config: Config,
}

impl Store {
    /// The store of images that were loaded into one sandbox.
    pub fn loaded(state: &State) -> Self {
        Self(state.loaded_images())
    }

    /// The store of built images, which all sandboxes share.
    pub fn built(cache: &Path) -> Self {
        Self(cache.join(format!("images-{RECIPE_REVISION}")))
    }

    /// Locks the store. Hold the lock until new blobs have a name, or [`Self::remove_unused_blobs`] could delete them.
    pub fn lock(&self) -> Result<File> {
        home::create_private(&self.0)?;
        let folder = File::open(&self.0)?;
        folder.lock()?;
        Ok(folder)
    }

    pub fn blob(&self, digest: &Digest) -> PathBuf {
        self.0.join("blobs").join(digest.digest())
    }

    /// The file that holds the descriptor of a layer which several images share.
    pub fn layer_record(&self, key: &str) -> PathBuf {
        self.0.join("layers").join(key)
    }

    fn record(&self, name: &Reference) -> PathBuf {
        self.0.join("names").join(hex::encode(Sha256::digest(name.whole())))
    }

    /// Looks up an image. A damaged record counts as missing, so that the image is rebuilt.
    pub fn find(&self, name: &Reference) -> Option<Image> {
        home::read_json(&self.record(name)).ok()?
    }

    /// Records that `name` refers to `manifest`.
    pub fn name(&self, name: &Reference, manifest: Descriptor, notice: Option<String>) -> Result<Image> {
        let image = Image { name: name.clone(), manifest, notice };
        home::write_json(&self.record(name), &image)?;
        Ok(image)
    }

    pub fn add_blob(&self, kind: MediaType, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Descriptor> {
        let folder = self.0.join("blobs");
        home::create_private(&folder)?;
        let file = NamedTempFile::new_in(&folder)?;
        let mut writer = BufWriter::with_capacity(BUFFER, Hashing { hash: Sha256::new(), inner: file.as_file() });
        write(&mut writer)?;
        let hash = writer.into_inner().map_err(io::IntoInnerError::into_error)?.hash;
        let digest: Sha256Digest = hex::encode(hash.finalize()).parse()?;
        let descriptor = Descriptor::new(kind, file.as_file().metadata()?.len(), digest);
        file.persist(self.blob(descriptor.digest()))?;
        Ok(descriptor)
    }

    fn add_document(&self, kind: MediaType, document: &Value) -> Result<Descriptor> {
        self.add_blob(kind, |out| Ok(serde_json::to_writer(out, document)?))
    }

    pub fn document(&self, digest: &Digest) -> Result<Value> {
        let mut text = String::new();
        File::open(self.blob(digest))?.take(DOCUMENT_LIMIT).read_to_string(&mut text)?;
        Ok(serde_json::from_str(&text)?)
    }

    /// Stores an image's configuration and manifest, and returns the manifest's descriptor.
    pub fn add_image(&self, Contents { layers, config }: Contents) -> Result<Descriptor> {
        let digests: Vec<_> = layers.iter().map(Descriptor::digest).collect();
        let config = json!({
            "architecture": host::architecture()?,
            "os": "linux",
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": digests},
        });
        self.add_manifest(&self.add_document(MediaType::ImageConfig, &config)?, &layers)
    }

    pub fn add_manifest(&self, config: &Descriptor, layers: &[Descriptor]) -> Result<Descriptor> {
        let kind = MediaType::ImageManifest;
        let manifest = json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": layers});
        self.add_document(kind, &manifest)
    }

    /// Removes all but the newest `count` images in the repository of `name`.
    pub fn keep_newest(&self, name: &Reference, count: usize) -> Result<()> {
        let mut records = Vec::new();
        for image in self.images().filter(|image| image.name.registry() == name.registry()) {
            if image.name.repository() == name.repository() && image.name != *name {
                let record = self.record(&image.name);
                records.push((fs::metadata(&record)?.modified()?, record));
            }
        }
        records.sort();
        records.iter().rev().skip(count.saturating_sub(1)).try_for_each(|(_, record)| fs::remove_file(record))?;
        self.remove_unused_blobs()
    }

    /// Removes the blobs that no named image refers to.
    pub fn remove_unused_blobs(&self) -> Result<()> {
        let used = self.images().flat_map(|image| self.parts(image.manifest));
        let used: HashSet<_> = used.map(|part| self.blob(part.digest())).collect();
        let blobs = fs::read_dir(self.0.join("blobs")).into_iter().flatten().flatten().map(|entry| entry.path());
        blobs.filter(|blob| !used.contains(blob)).try_for_each(fs::remove_file).context("cannot remove unused layers")
    }

    /// Returns a manifest or an index, and every blob that it refers to.
    pub fn parts(&self, top: Descriptor) -> Vec<Descriptor> {
        let mut parts = Vec::new();
        let mut pending = vec![top];
        let mut seen = HashSet::new();
        while let Some(next) = pending.pop() {
            if seen.insert(next.digest().clone()) {
                let document = self.document(next.digest()).unwrap_or_default();
                let list = |key: &str| Vec::<Descriptor>::deserialize(&document[key]).unwrap_or_default();
                pending.extend(list("manifests"));
                parts.push(next);
                parts.extend(Descriptor::deserialize(&document["config"]).into_iter().chain(list("layers")));
            }
        }
        parts
    }

    fn images(&self) -> impl Iterator<Item = Image> {
        let records = fs::read_dir(self.0.join("names")).into_iter().flatten().flatten();
        records.filter_map(|record| home::read_json(&record.path()).ok()?)
    }
}

pub fn checksum(content: impl Read) -> Result<String> {
    let mut hash = Sha256::new();
    io::copy(&mut io::BufReader::with_capacity(BUFFER, content), &mut hash)?;
    Ok(hex::encode(hash.finalize()))
}

struct Hashing<W> {
    hash: Sha256,
    inner: W,
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.hash.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
