//! Lists the engines that `Cargo.toml` depends on, so that one line there registers an engine.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=Cargo.toml");
    let manifest = fs::read_to_string("Cargo.toml")?;
    let folders =
        manifest.lines().filter_map(|line| line.strip_prefix("ashlar-engine-")?.split([' ', '.', '=']).next());
    let mut engines = String::new();
    let mut drivers = String::new();
    let mut calls = String::new();
    for folder in folders.filter(|folder| *folder != "kit") {
        let identifier = folder.replace('-', "_");
        let library = format!("ashlar_engine_{identifier}");
        calls += &format!("$callback!({identifier}, {folder:?});");
        engines += &format!("({folder:?}, {library}::ENGINES),");
        drivers += &format!("{library}::DRIVERS,");
    }
    let output = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(output.join("engines.rs"), format!("&[{engines}]"))?;
    fs::write(output.join("drivers.rs"), format!("&[{drivers}]"))?;
    let for_each_folder = format!(
        "/// Calls `callback!(identifier, \"folder\")` for each of [`FOLDERS`], for example to make a test of each.
        #[macro_export]
        macro_rules! for_each_folder {{ ($callback:ident) => {{ {calls} }}; }}"
    );
    fs::write(output.join("for_each_folder.rs"), for_each_folder)?;
    Ok(())
}
