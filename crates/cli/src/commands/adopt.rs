//! `ashlar adopt`.

use anyhow::Result;
use ashlar_client::connection::object_name;
use ashlar_client::screen::Screen;
use ashlar_installer::adopt;

use super::install::InstallFlags;
use crate::output::{Answer, Format};

#[derive(clap::Args)]
pub struct Options {
    /// Say what would carry over and what would not, and change nothing; exits 0 only if nothing is in the way
    #[arg(long)]
    dry_run: bool,
    /// Take over only this namespace, and leave KubeBlocks running for the others; may be repeated
    #[arg(long, value_name = "NAMESPACE", value_parser = object_name)]
    only: Vec<String>,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    flags: InstallFlags,
}

pub async fn run(Options { dry_run, only, output, flags }: Options) -> Result<Answer> {
    let mut settings = flags.settings()?;
    if dry_run {
        // A dry run starts no operator, so any image name will do.
        settings.image.get_or_insert("ashlar".into());
    }
    let (client, context) = flags.destination.connect().await?;
    let screen = Screen::new();
    screen.step(&format!("Looking at the cluster of the context {context}"));
    let assessment = adopt::run(&client, &settings, &only, dry_run, &screen).await?;
    screen.end_step();
    Ok(Answer::new(output.render(&assessment, || assessment.describe())?, assessment.obstacles.is_empty()))
}
