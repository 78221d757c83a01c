//! Container images without a registry: built from packages when a node asks, or loaded from an archive.
//!
//! Built images are kept in the shared cache, and loaded images in the sandbox. A loaded image takes precedence.

mod archive;
mod layer;
mod recipes;
mod registry;
mod store;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use oci_spec::distribution::Reference;
use serde::{Deserialize, Serialize};

pub use archive::{export, import};
pub use recipes::{PAUSE_IMAGE, build, has_recipe};
pub use registry::Registry;
use store::{Contents, Store};

use crate::home::{self, State};

/// How many builds of a program are kept. Nodes keep what they have pulled, so only a pod that moves needs an old one.
const KEPT_BUILDS: usize = 5;

/// The state of an image that a pod has requested.
#[derive(Clone, Debug)]
pub struct ImageReport {
    /// The full name, such as `docker.io/library/redis:8.4.0`.
    pub image: String,
    pub state: ImageState,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ImageState {
    Building {
        step: String,
    },
    /// `notice` tells the user when the image holds another version than its tag says.
    Ready {
        notice: Option<String>,
    },
    Failed {
        reason: String,
    },
}

/// The builds of this boot, by the image's full name.
type Builds = BTreeMap<String, ImageState>;

/// Completes a name as the kubelet does: `redis` is `docker.io/library/redis:latest`.
pub fn parse_name(name: &str) -> Result<Reference> {
    name.parse().with_context(|| format!("{name:?} is not the name of an image"))
}

/// Returns the state of an image, or `None` if the sandbox neither has it nor has tried to build it.
pub fn report(state: &State, cache: &Path, image: &str) -> Option<ImageReport> {
    let name = parse_name(image).ok()?;
    let stored = [Store::loaded(state), Store::built(cache)].into_iter().find_map(|store| store.find(&name));
    let state = match stored {
        Some(image) => ImageState::Ready { notice: image.notice },
        None => home::read_json::<Builds>(&state.image_reports()).ok()??.remove(&name.whole())?,
    };
    Some(ImageReport { image: name.whole(), state })
}

/// Makes an image that holds only the given programs, and returns its name. The tag is a hash of their content.
pub fn of_programs(state: &State, repository: &str, programs: &[(PathBuf, PathBuf)]) -> Result<String> {
    // Each file is opened once, so that a concurrent rebuild cannot put other content under the tag.
    let files =
        programs.iter().map(|(destination, file)| Ok((destination, open(file)?))).collect::<Result<Vec<_>>>()?;
    let mut summary = String::new();
    for (destination, file) in &files {
        summary += &format!("{} {}\n", destination.display(), store::checksum(file)?);
    }
    let name = format!("{repository}:{:.12}", store::checksum(summary.as_bytes())?);
    let store = Store::loaded(state);
    let reference = parse_name(&name)?;
    let _lock = store.lock()?;
    if store.find(&reference).is_none() {
        let layers = files
            .iter()
            .map(|(destination, file)| layer::of_program(&store, destination, file))
            .collect::<Result<_>>()?;
        let manifest = store.add_image(Contents { layers, ..Contents::default() })?;
        store.name(&reference, manifest, None)?;
        store.keep_newest(&reference, KEPT_BUILDS)?;
    }
    Ok(name)
}

/// Writes an image that holds only the given programs to an archive. No sandbox is needed.
///
/// Each entry of `programs` is a path in the image and a file on the host.
pub fn archive_programs(name: &str, programs: &[(PathBuf, PathBuf)], archive: &Path) -> Result<()> {
    let name = parse_name(name)?;
    let scratch = tempfile::tempdir().context("cannot make a temporary folder")?;
    let store = Store::built(scratch.path());
    let layers = programs.iter().map(|(destination, file)| layer::of_program(&store, destination, &open(file)?));
    let manifest = store.add_image(Contents { layers: layers.collect::<Result<_>>()?, ..Contents::default() })?;
    archive::save(&store, &name, manifest, archive)
}

fn open(file: &Path) -> Result<File> {
    File::open(file).with_context(|| format!("cannot read {}", file.display()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn an_image_of_programs_is_named_by_content_and_old_builds_are_dropped() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let state = State::new(folder.path().into());
        let file = folder.path().join("program");
        let build = |content: usize| {
            fs::write(&file, content.to_string())?;
            of_programs(&state, "local/test", &[("/program".into(), file.clone())])
        };
        let names = (0..=KEPT_BUILDS).map(build).collect::<Result<Vec<_>>>()?;
        assert_eq!(build(KEPT_BUILDS)?, names[KEPT_BUILDS]);
        let kept = names.iter().filter(|name| report(&state, folder.path(), name).is_some());
        assert_eq!(kept.count(), KEPT_BUILDS);
        assert_eq!(fs::read_dir(state.loaded_images().join("blobs"))?.count(), 3 * KEPT_BUILDS);
        Ok(())
    }
}
