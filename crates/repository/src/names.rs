//! From the paths that callers use to the names of objects, and back.

use anyhow::{Context, Result, ensure};
use object_store::path::Path;

use crate::{Repository, multipart::NOTE};

pub const SEALED: &str = ".sealed";
const PIECE: &str = ".ashlar-piece-";

pub fn segments(path: &str) -> Result<Vec<String>> {
    let mut segments = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop().with_context(|| format!("the path {path:?} leads out of its folder"))?),
            _ => segments.push(segment.to_owned()),
        }
    }
    Ok(segments)
}

pub fn with_suffix(object: &Path, suffix: &str) -> Result<Path> {
    Ok(Path::parse(format!("{object}{suffix}"))?)
}

/// The first piece has the file's own name.
pub fn piece(first: &Path, number: usize) -> Result<Path> {
    if number == 0 { Ok(first.clone()) } else { with_suffix(first, &format!("{PIECE}{number}")) }
}

/// Whether it is that of a further piece, or of an upload's note.
pub fn is_reserved(name: &str) -> bool {
    name.ends_with(NOTE) || name.rsplit_once(PIECE).is_some_and(|(_, number)| number.parse::<usize>().is_ok())
}

/// Whether the path can only mean a folder.
pub fn is_folder(path: &str) -> bool {
    matches!(path.rsplit('/').next(), Some("" | "." | ".."))
}

impl Repository {
    pub(crate) fn locate(&self, path: &str) -> Result<Path> {
        let whole = [self.folder.clone(), segments(path)?].concat().join("/");
        Path::parse(whole).with_context(|| format!("cannot use the path {path:?}"))
    }

    /// The first piece of a file.
    pub(crate) fn object(&self, path: &str) -> Result<Path> {
        ensure!(!is_folder(path), "{path:?} is a folder, and a file is needed");
        ensure!(!is_reserved(path), "a name cannot end in {NOTE}, or in {PIECE} and a number");
        with_suffix(&self.locate(path)?, self.suffix())
    }

    pub(crate) fn suffix(&self) -> &'static str {
        if self.passphrase.is_some() { SEALED } else { "" }
    }

    /// The path of an object within the repository's folder.
    pub(crate) fn relative(&self, object: &Path) -> String {
        object.as_ref().split('/').skip(self.folder.len()).collect::<Vec<_>>().join("/")
    }
}
