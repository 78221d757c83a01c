//! Image archives, as `docker save`, Podman and `ctr export` write them.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use oci_spec::distribution::Reference;
use oci_spec::image::{ANNOTATION_REF_NAME, Descriptor, ImageIndex, ImageManifest, MediaType};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tar::EntryType;

use super::store::Store;
use super::{layer, parse_name, recipes};
use crate::home::State;
use crate::packages::BuildContext;
use crate::progress::Progress;

const CONTAINERD_NAME: &str = "io.containerd.image.name";
const DOCKER_LIST: &str = "manifest.json";
const OCI_LIST: &str = "index.json";
const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";

/// An entry of Docker's list. Paths are those in the archive.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerImage {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

/// Adds the archive's named images to the sandbox, and returns their full names.
pub fn import(state: &State, archive: &Path) -> Result<Vec<String>> {
    let file = File::open(archive).with_context(|| format!("cannot read {}", archive.display()))?;
    let store = Store::loaded(state);
    let _lock = store.lock()?;
    let names = Files::read(&store, file).and_then(|files| files.images()).and_then(|images| {
        ensure!(!images.is_empty(), "no image in it has a name. Save it by its tag, not by its id");
        images.into_iter().map(|(name, manifest)| store.name(&name, manifest, None).map(|_| name.whole())).collect()
    });
    store.remove_unused_blobs()?;
    names.with_context(|| format!("cannot load {}", archive.display()))
}

/// The files of an archive. Each is stored under its digest, so no path in the archive is ever written to.
struct Files<'a> {
    store: &'a Store,
    by_path: HashMap<PathBuf, Descriptor>,
}

impl<'a> Files<'a> {
    fn read(store: &'a Store, file: File) -> Result<Self> {
        let mut file = BufReader::new(file);
        let is_gzip = file.fill_buf()?.starts_with(GZIP);
        let plain: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
        let mut by_path = HashMap::new();
        let mut links = Vec::new();
        for entry in tar::Archive::new(plain).entries()? {
            // The library's message would quote the file's bytes.
            let entry = entry.ok().context("it is not a tar archive, or it is cut short")?;
            let path = normalize(&entry.path()?);
            let size = entry.size();
            match (entry.header().entry_type(), entry.link_name()?.map(PathBuf::from)) {
                (EntryType::Symlink, Some(target)) => links.push((normalize(&path.join("..").join(target)), path)),
                (EntryType::Link, Some(target)) => links.push((normalize(&target), path)),
                (EntryType::Regular, _) => {
                    let mut content = BufReader::new(entry);
                    let kind = layer_kind(content.fill_buf()?);
                    let blob = store.add_blob(kind, |out| Ok(io::copy(&mut content, out).map(drop)?))?;
                    ensure!(blob.size() == size, "it is cut short");
                    by_path.insert(path, blob);
                }
                _ => {}
            }
        }
        for (target, link) in links {
            if let Some(blob) = by_path.get(&target).cloned() {
                by_path.insert(link, blob);
            }
        }
        Ok(Self { store, by_path })
    }

    fn get(&self, path: &Path) -> Result<Descriptor> {
        self.by_path.get(&normalize(path)).cloned().with_context(|| format!("it lacks the file {}", path.display()))
    }

    fn parse<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parse = |blob: &Descriptor| anyhow::Ok(serde_json::from_value(self.store.document(blob.digest())?)?);
        self.by_path.get(Path::new(name)).map(parse).transpose().with_context(|| format!("its {name} is damaged"))
    }

    fn images(&self) -> Result<Vec<(Reference, Descriptor)>> {
        match self.parse(DOCKER_LIST)? {
            Some(list) => self.docker_images(list),
            None => self.oci_images(self.parse(OCI_LIST)?.context("it is neither an OCI nor a `docker save` archive")?),
        }
    }

    fn docker_images(&self, list: Vec<DockerImage>) -> Result<Vec<(Reference, Descriptor)>> {
        let mut images = Vec::new();
        for image in list {
            let mut config = self.get(&image.config)?;
            config.set_media_type(MediaType::ImageConfig);
            let layers = image.layers.iter().map(|layer| self.get(layer)).collect::<Result<Vec<_>>>()?;
            let manifest = self.store.add_manifest(&config, &layers)?;
            for name in image.repo_tags.iter().flatten() {
                images.push((parse_name(name)?, manifest.clone()));
            }
        }
        Ok(images)
    }

    fn oci_images(&self, index: ImageIndex) -> Result<Vec<(Reference, Descriptor)>> {
        let mut images = Vec::new();
        for manifest in index.manifests() {
            let annotation = |key| manifest.annotations().as_ref()?.get(key);
            // The standard annotation may hold a bare tag, which is not a full image name.
            let standard = annotation(ANNOTATION_REF_NAME).filter(|name| name.contains([':', '/']));
            if let Some(name) = annotation(CONTAINERD_NAME).or(standard) {
                ensure!(self.store.blob(manifest.digest()).exists(), "it lacks the manifest of {name}");
                images.push((parse_name(name)?, manifest.clone()));
            }
        }
        Ok(images)
    }
}

fn layer_kind(start: &[u8]) -> MediaType {
    if start.starts_with(GZIP) {
        MediaType::ImageLayerGzip
    } else if start.starts_with(ZSTD) {
        MediaType::ImageLayerZstd
    } else {
        MediaType::ImageLayer
    }
}

/// Resolves `.` and `..` without touching the file system, and makes the path relative.
fn normalize(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => normalized.push(name),
            Component::ParentDir => _ = normalized.pop(),
            _ => {}
        }
    }
    normalized
}

/// Builds an image and writes an archive that is valid in both the OCI and the Docker format.
pub fn export(ctx: &BuildContext, name: &Reference, archive: &Path) -> Result<()> {
    let image = recipes::build(ctx, name)?;
    if let Some(notice) = image.notice {
        ctx.report(Progress::Notice(notice));
    }
    save(&Store::built(ctx.cache()), name, image.manifest, archive)
}

pub(super) fn save(store: &Store, name: &Reference, manifest: Descriptor, archive: &Path) -> Result<()> {
    let written = File::create(archive)
        .map_err(Into::into)
        .and_then(|file| write_archive(store, name, manifest, BufWriter::new(file)));
    written.with_context(|| format!("cannot write {}", archive.display()))
}

fn write_archive(store: &Store, name: &Reference, mut manifest: Descriptor, out: impl Write) -> Result<()> {
    let blob_path = |blob: &Descriptor| Path::new("blobs/sha256").join(blob.digest().digest());
    let mut archive = tar::Builder::new(out);
    for part in store.parts(manifest.clone()) {
        let mut header = layer::header(EntryType::Regular, 0o644, part.size());
        archive.append_data(&mut header, blob_path(&part), File::open(store.blob(part.digest()))?)?;
    }
    let parts: ImageManifest = serde_json::from_value(store.document(manifest.digest())?)?;
    let layers = parts.layers().iter().map(blob_path).collect();
    let docker = DockerImage { config: blob_path(parts.config()), repo_tags: Some(vec![name.whole()]), layers };
    manifest.set_annotations(Some([CONTAINERD_NAME, ANNOTATION_REF_NAME].map(|key| (key.into(), name.whole())).into()));
    for (file, document) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        (OCI_LIST, json!({"schemaVersion": 2, "manifests": [manifest]})),
        (DOCKER_LIST, json!([docker])),
    ] {
        let text = document.to_string();
        archive.append_data(
            &mut layer::header(EntryType::Regular, 0o644, text.len().try_into()?),
            file,
            text.as_bytes(),
        )?;
    }
    Ok(archive.into_inner()?.flush()?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::super::store::Contents;
    use super::*;

    fn tar_of(files: &[(&str, &str)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (path, content) in files {
            let appended = match content.strip_prefix("-> ") {
                Some(target) => archive.append_link(&mut layer::header(EntryType::Symlink, 0o777, 0), path, target),
                None => {
                    let mut header = layer::header(EntryType::Regular, 0o644, content.len() as u64);
                    archive.append_data(&mut header, path, content.as_bytes())
                }
            };
            appended.unwrap();
        }
        archive.into_inner().unwrap()
    }

    /// Imports an archive. Returns the result, and the number of blobs left in the store.
    fn load(archive: &[u8]) -> (Result<Vec<String>>, usize) {
        let folder = tempfile::tempdir().unwrap();
        let state = State::new(folder.path().into());
        let file = folder.path().join("archive");
        fs::write(&file, archive).unwrap();
        let outcome = import(&state, &file);
        (outcome, fs::read_dir(state.loaded_images().join("blobs")).map_or(0, Iterator::count))
    }

    #[test]
    fn a_docker_archive_may_be_compressed_and_link_one_layer_to_another() {
        let list = r#"[{"Config": "c.json", "RepoTags": ["app:1"], "Layers": ["a/layer.tar", "b/layer.tar"]}]"#;
        let files = [("b/layer.tar", "-> ../a/layer.tar"), ("a/layer.tar", "x"), ("c.json", "{}"), (DOCKER_LIST, list)];
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        packed.write_all(&tar_of(&files)).unwrap();
        let (names, blobs) = load(&packed.finish().unwrap());
        assert_eq!((names.unwrap(), blobs), (vec!["docker.io/library/app:1".into()], 3));
    }

    #[test]
    fn a_written_archive_loads_by_either_of_its_lists() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let store = Store::built(folder.path());
        let mut archive = Vec::new();
        let layers = vec![store.add_blob(MediaType::ImageLayer, |out| Ok(out.write_all(b"x")?))?];
        let manifest = store.add_image(Contents { layers, ..Contents::default() })?;
        write_archive(&store, &parse_name("example.org/app:2")?, manifest, &mut archive)?;
        let docker_list = archive.windows(14).position(|bytes| bytes == b"manifest.json\0").context("no list")?;
        for archive in [&archive, &archive[..docker_list]] {
            let (names, blobs) = load(archive);
            assert_eq!((names?, blobs), (vec!["example.org/app:2".into()], 3));
        }
        Ok(())
    }

    #[test]
    fn a_bad_archive_is_explained_and_leaves_nothing() {
        let list = |tags| format!(r#"[{{"Config": "c", "RepoTags": {tags}, "Layers": []}}]"#);
        for (archive, words) in [
            ("text ".repeat(200).into_bytes(), "not a tar archive"),
            (tar_of(&[("notes", "x")]), "neither an OCI"),
            (tar_of(&[("notes", &"x".repeat(900))])[..1000].to_vec(), "cut short"),
            (tar_of(&[(DOCKER_LIST, "{")]), "manifest.json is damaged"),
            (tar_of(&[(DOCKER_LIST, &list(r#"["a:1"]"#))]), "lacks the file c"),
            (tar_of(&[("c", "{}"), (DOCKER_LIST, &list("null"))]), "no image in it has a name"),
        ] {
            let (outcome, blobs) = load(&archive);
            let message = format!("{:#}", outcome.unwrap_err());
            assert!(message.contains(words) && blobs == 0, "{message}; {blobs} blobs");
        }
    }
}
