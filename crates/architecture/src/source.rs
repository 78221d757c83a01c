//! Reads the workspace's manifests and source files.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// The folder `crates`. Cargo runs a test in its package's folder.
pub fn root() -> PathBuf {
    env::current_dir().unwrap().parent().unwrap().into()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// The folder of each crate, relative to [`root`].
pub fn crates() -> Vec<String> {
    let root = root();
    let manifests = files(&root).into_iter().filter(|path| path.ends_with("Cargo.toml"));
    manifests.map(|path| path.parent().unwrap().strip_prefix(&root).unwrap().display().to_string()).collect()
}

pub fn manifest(folder: &str) -> String {
    fs::read_to_string(root().join(folder).join("Cargo.toml")).unwrap()
}

/// Each Rust file of a crate, by its path below `src`, without comments and tests.
pub fn code(folder: &str) -> Vec<(String, String)> {
    let src = root().join(folder).join("src");
    let read = |path: PathBuf| {
        let name = path.strip_prefix(&src).unwrap().to_str()?.strip_suffix(".rs")?.to_owned();
        let text = fs::read_to_string(&path).unwrap();
        let before_tests = text.split("#[cfg(test)]\nmod tests {").next()?;
        let lines = Vec::from_iter(before_tests.lines().filter(|line| !line.trim_start().starts_with("//")));
        (!name.ends_with("tests")).then(|| (name, lines.join("\n")))
    };
    files(&src).into_iter().filter_map(read).collect()
}
