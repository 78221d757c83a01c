//! From the paths that callers use to the names of objects, and back.

use anyhow::{Context, Result, ensure};
use object_store::path::Path;

use crate::Repository;

/// The suffix of an encrypted file.
pub const ENCRYPTED: &str = ".sealed";
/// The suffix of the object that holds the ID of an unfinished upload.
pub const UPLOAD_MARKER: &str = ".ashlar-upload";
const PIECE: &str = ".ashlar-piece-";

/// Splits a path and resolves `.` and `..`. Fails if the path leads out of its folder.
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

/// Returns the object of a file's piece. The first piece has the file's own name.
pub fn piece(first: &Path, number: usize) -> Result<Path> {
    if number == 0 { Ok(first.clone()) } else { with_suffix(first, &format!("{PIECE}{number}")) }
}

/// Whether the name is that of a later piece, or of an upload's marker.
pub fn is_reserved(name: &str) -> bool {
    name.ends_with(UPLOAD_MARKER) || name.rsplit_once(PIECE).is_some_and(|(_, number)| number.parse::<usize>().is_ok())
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

    /// Returns the object that holds a file's first piece.
    pub(crate) fn object(&self, path: &str) -> Result<Path> {
        ensure!(!is_folder(path), "{path:?} is a folder, and a file is needed");
        ensure!(!is_reserved(path), "a name cannot end in {UPLOAD_MARKER}, or in {PIECE} and a number");
        with_suffix(&self.locate(path)?, self.suffix())
    }

    pub(crate) fn suffix(&self) -> &'static str {
        if self.passphrase.is_some() { ENCRYPTED } else { "" }
    }

    /// The path of an object within the repository's folder.
    pub(crate) fn relative(&self, object: &Path) -> String {
        object.as_ref().split('/').skip(self.folder.len()).collect::<Vec<_>>().join("/")
    }
}
