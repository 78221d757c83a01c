//! The images that the built-in engines need.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use ashlar_manifests as manifest;
use ashlar_model::OPERATOR_NAMESPACE;
use serde_json::Value;

use crate::{chart, values::Values};

/// One line for each image of the engines that are on, followed by its name in the mirror if it has one.
pub fn list(values: Option<&Path>) -> Result<String> {
    let values = Values::new(&values.map(manifest::read_mapping).transpose()?.unwrap_or_default())?;
    let registries = values.registries()?;
    let mut images = BTreeSet::new();
    let manifests = chart::render(&values, OPERATOR_NAMESPACE)?;
    manifests.iter().filter(|it| it.kind.kind != "Deployment").for_each(|it| collect(&it.body, &mut images));
    let line = |image: &str| match registries.locate(image) {
        copy if copy == image => format!("{image}\n"),
        copy => format!("{image} {copy}\n"),
    };
    // A variable stands for Ashlar's own image or for the engine's, and a rule's group for any version.
    Ok(images.into_iter().filter(|image| !image.is_empty() && !image.contains('$')).map(line).collect())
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
        let list = list(None)?;
        let mut used = BTreeSet::new();
        let examples = Vec::from_iter(ashlar_engines::all().into_iter().flat_map(|engine| engine.examples));
        let mut manifests = Vec::new();
        for example in &examples {
            manifests.extend(manifest::parse(example.file, example.manifest)?);
        }
        let (world, _) = ashlar_client::check::dry_run(&manifests, "cluster.local")?;
        world.server.list(Kind::Pod).for_each(|(_, pod)| collect(&pod["spec"], &mut used));
        assert!(used.remove(world.agent_image.as_str()) && used.len() >= ashlar_engines::all().len(), "{used:?}");
        assert!(used.iter().all(|image| list.lines().any(|line| line == *image)), "{used:?}\n{list}");
        Ok(())
    }
}
