//! `ashlar up`: starts the sandbox, installs the operator, and applies the user's manifests.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_client::apply::Applier;
use ashlar_client::screen::Screen;
use ashlar_client::text::count;
use ashlar_client::wait::Waiter;
use ashlar_manifests as manifest;
use ashlar_sandbox::Sandbox;

use super::{image, show_progress, summary};
use crate::sandbox_images::SandboxImages;

/// How long the operator may take to start. `--timeout` applies only to the user's manifests.
pub const OPERATOR_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Options {
    /// A manifest, a folder of manifests, or - for standard input; may be repeated
    #[arg(short, long = "file", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// How many nodes to run; 0 is the control plane alone [default: as many as last time, or 3]
    #[arg(long, value_name = "N")]
    nodes: Option<u8>,
    /// Install nothing, so as to try `ashlar install` or Helm
    #[arg(long, conflicts_with = "files")]
    bare: bool,
    /// How long to wait for the applied objects to become ready
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    timeout: u32,
}

pub async fn run(options: Options) -> Result<String> {
    let manifests = manifest::read(&options.files)?;
    let sandbox = Sandbox::from_env()?;
    let screen = Screen::new();
    let nodes = sandbox.up(options.nodes, &|progress| show_progress(&screen, progress)).await?;
    let client = sandbox.client().await?;
    let mut applier = Applier::new(client.clone());
    let images = SandboxImages(sandbox.clone());
    let waiter = Waiter { client: &client, image_builder: Some(&images), screen: &screen };
    let has_nodes = nodes > 0;

    if !options.bare {
        screen.step("Installing the CRDs and the built-in engines");
        let image = if has_nodes { Some(image::build_in_sandbox(&sandbox).await?) } else { None };
        let installation = ashlar_installer::for_sandbox(&client, image, &manifests, &screen).await?;
        let installed = applier.apply(&installation).await?;
        if let Some(operator) = installed.into_iter().find(|object| object.kind.kind == "Deployment") {
            screen.step("Starting the operator");
            waiter.wait(&[operator], OPERATOR_TIMEOUT).await.context("the operator did not start")?;
        }
    }

    let mut text = String::new();
    if !manifests.is_empty() {
        screen.step(&format!("Applying {}", count(manifests.len(), "object")));
        let applied = applier.check_and_apply(&manifests).await?;
        if has_nodes {
            screen.step("Waiting until everything is ready");
            waiter.wait(&applied, Duration::from_secs(options.timeout.into())).await?;
            text = summary::describe(&client, &applied).await?;
        } else {
            screen.notice("with no nodes there is no operator, so the objects are stored and nothing runs");
        }
    }
    screen.end_step();
    Ok(text + &summary::describe_sandbox(nodes))
}
