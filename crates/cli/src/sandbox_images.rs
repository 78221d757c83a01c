//! Reports the sandbox's image builds to the commands that wait for pods.

use std::collections::BTreeSet;

use ashlar_client::screen::Screen;
use ashlar_client::wait::{Blocker, ImageBuilder, Unready};
use ashlar_sandbox::{ImageReport, ImageState, Sandbox};

pub struct SandboxImages(pub Sandbox);

impl ImageBuilder for SandboxImages {
    fn blockers(&self, images: &BTreeSet<String>, screen: &Screen) -> Vec<Blocker> {
        let judge = |ImageReport { image, state }| {
            let cause = match state {
                ImageState::Building { step } => Unready::pending(step),
                ImageState::Failed { reason } => Unready::failed(reason),
                ImageState::Ready { notice } => {
                    screen.notice(&notice?);
                    return None;
                }
            };
            Some(Blocker { subject: format!("Image {image}"), cause })
        };
        self.0.image_reports(images.iter().map(String::as_str)).into_iter().filter_map(judge).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_sandbox_has_a_recipe_for_each_image_of_the_built_in_engines() {
        let images = ashlar_installer::images::list(None).unwrap();
        assert!(images.lines().count() >= ashlar_engines::all().len(), "{images}");
        for image in images.lines() {
            assert!(ashlar_sandbox::has_recipe(image), "add a recipe for {image} to crates/sandbox/src/images/recipes");
        }
    }
}
