//! Ashlar's own image, and the list of those that its engines need.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ashlar_model::OPERATOR_NAMESPACE;
use ashlar_sandbox::Sandbox;
use serde_json::Value;

use super::{chart, values::Values};
use crate::manifest;

const SANDBOX_REPOSITORY: &str = "local/ashlar";

/// The operator and the agent that were built with this program, each with its place in the image.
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

/// Returns its name.
pub async fn build_in_sandbox(sandbox: &Sandbox) -> Result<String> {
    let programs = programs()?;
    let files: Vec<_> = programs.iter().filter_map(|(place, file)| Some((place.to_str()?, file.as_path()))).collect();
    sandbox.image_from_files(SANDBOX_REPOSITORY, &files).await.context("cannot build the operator's image")
}

pub fn write_archive(name: &str, archive: &Path) -> Result<String> {
    ashlar_sandbox::archive_programs(name, &programs()?, archive)?;
    Ok(format!("Saved {name} to {}\n", archive.display()))
}

/// One line for each image of the engines that are on, followed by its name in the mirror if it has one.
pub fn list(values: Option<&Path>) -> Result<String> {
    let values = Values::new(&values.map(manifest::read_mapping).transpose()?.unwrap_or_default())?;
    let (registries, mut images) = (values.registries()?, BTreeSet::new());
    let manifests = chart::render(&values, OPERATOR_NAMESPACE)?;
    manifests.iter().filter(|it| it.kind.kind != "Deployment").for_each(|it| collect(&it.body, &mut images));
    let line = |image: &str| match registries.locate(image) {
        copy if copy == image => format!("{image}\n"),
        copy => format!("{image} {copy}\n"),
    };
    // A variable stands for Ashlar's own image or for the engine's.
    Ok(images.into_iter().filter(|image| !image.is_empty() && !image.contains("$(")).map(line).collect())
}

fn collect<'a>(value: &'a Value, images: &mut BTreeSet<&'a str>) {
    images.extend(value["image"].as_str());
    images.extend(value["images"].as_object().into_iter().flat_map(|it| it.values()).filter_map(Value::as_str));
    let fields = value.as_object().into_iter().flat_map(|it| it.values());
    fields.chain(value.as_array().into_iter().flatten()).for_each(|inner| collect(inner, images));
}

#[cfg(test)]
mod tests {
    use ashlar_planner::Kind;

    use super::*;

    #[test]
    fn the_list_has_every_image_that_the_examples_run() -> Result<()> {
        let (list, mut used) = (list(None)?, BTreeSet::new());
        let examples = ["redis.yaml", "postgresql.yaml", "mysql.yaml", "rabbitmq.yaml"];
        let files = examples.map(|name| Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples").join(name));
        let (world, _) = crate::check::rehearse(&manifest::read(&files)?, "cluster.local")?;
        world.server.list(Kind::Pod).for_each(|(_, pod)| collect(&pod["spec"], &mut used));
        assert!(used.remove(world.agent_image.as_str()) && used.len() >= examples.len(), "{used:?}");
        assert!(used.iter().all(|image| list.lines().any(|line| line == *image)), "{used:?}\n{list}");
        Ok(())
    }
}
