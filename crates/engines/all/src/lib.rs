//! The list of built-in engines. `build.rs` makes it from the dependencies in `Cargo.toml`.

mod backup;
mod storage;

use std::sync::LazyLock;

use ashlar_agent::DriverEntry;

/// The definitions and templates of every built-in engine, each a YAML stream of several documents.
pub fn manifests() -> Vec<&'static str> {
    static BACKUPS: LazyLock<Vec<String>> = LazyLock::new(|| [backup::all(), storage::manifests()].concat());
    let engines = include!(concat!(env!("OUT_DIR"), "/engines.rs"));
    engines.concat().into_iter().chain(BACKUPS.iter().map(String::as_str)).collect()
}

/// The drivers of all engines. Only the agent calls this, so the linker leaves them out of the other programs.
#[inline]
pub fn drivers() -> Vec<DriverEntry> {
    include!(concat!(env!("OUT_DIR"), "/drivers.rs")).concat()
}
