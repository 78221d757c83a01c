//! Ashlar's own image.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ashlar_sandbox::Sandbox;

const SANDBOX_REPOSITORY: &str = "local/ashlar";

/// The operator and the agent that were built with this program, each as its path in the image and its file.
fn programs() -> Result<Vec<(PathBuf, PathBuf)>> {
    let own_path = env::current_exe().context("cannot find this program's folder")?;
    let locate = |name| {
        let file = own_path.with_file_name(name);
        ensure!(
            file.is_file(),
            "{} is missing; `cargo build` and `cargo install` put it beside ashlar",
            file.display()
        );
        Ok((Path::new("/").join(name), file))
    };
    ["ashlar-operator", "ashlar-agent"].into_iter().map(locate).collect()
}

/// Builds the image in the sandbox, and returns its name.
pub async fn build_in_sandbox(sandbox: &Sandbox) -> Result<String> {
    let programs = programs()?;
    let files: Vec<_> = programs.iter().filter_map(|(place, file)| Some((place.to_str()?, file.as_path()))).collect();
    sandbox.image_from_files(SANDBOX_REPOSITORY, &files).await.context("cannot build the operator's image")
}

pub fn write_archive(name: &str, archive: &Path) -> Result<String> {
    ashlar_sandbox::archive_programs(name, &programs()?, archive)?;
    Ok(format!("Saved {name} to {}\n", archive.display()))
}
