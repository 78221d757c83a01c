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
