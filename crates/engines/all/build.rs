//! Lists the engines that `Cargo.toml` depends on, so that one line there registers an engine.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=Cargo.toml");
    let manifest = fs::read_to_string("Cargo.toml")?;
    let crates: Vec<_> = manifest
        .lines()
        .filter_map(|line| line.strip_prefix("ashlar-engine-")?.split([' ', '.', '=']).next())
        .filter(|name| *name != "kit")
        .map(|name| format!("ashlar_engine_{}", name.replace('-', "_")))
        .collect();
    let folder = PathBuf::from(env::var("OUT_DIR")?);
    for (file, item) in [("engines.rs", "manifests()"), ("drivers.rs", "DRIVERS")] {
        let items: Vec<_> = crates.iter().map(|name| format!("{name}::{item}")).collect();
        fs::write(folder.join(file), format!("[{}]", items.join(", ")))?;
    }
    Ok(())
}
