//! The list of built-in engines. `build.rs` makes it from the dependencies in `Cargo.toml`.

pub mod storage;

pub use ashlar_engine_kit::{DriverEntry, Engine, Example, client, conformance};

/// Each folder under `crates/engines` that holds engines, with those engines.
pub const FOLDERS: &[(&str, &[Engine])] = include!(concat!(env!("OUT_DIR"), "/engines.rs"));

include!(concat!(env!("OUT_DIR"), "/for_each_folder.rs"));

/// All engines, sorted by name.
pub fn all() -> Vec<&'static Engine> {
    let mut engines = Vec::from_iter(FOLDERS.iter().flat_map(|(_, engines)| *engines));
    engines.sort_by_key(|engine| engine.name);
    engines
}

/// The example with this file name, of whichever engine has it.
pub fn example(file: &str) -> Option<&'static Example> {
    all().into_iter().flat_map(|engine| engine.examples).find(|example| example.file == file)
}

/// The drivers of all engines. Only the agent calls this, so the linker leaves them out of the other programs.
#[inline]
pub fn drivers() -> Vec<DriverEntry> {
    let lists: &[&[DriverEntry]] = include!(concat!(env!("OUT_DIR"), "/drivers.rs"));
    lists.concat()
}
