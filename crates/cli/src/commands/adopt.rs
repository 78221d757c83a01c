//! `ashlar adopt`.

use anyhow::{Result, ensure};
use ashlar_client::connection::object_name;
use ashlar_client::screen::Screen;
use ashlar_installer::adopt::{self, rabbitmq};

use super::install::InstallFlags;
use crate::output::{Answer, Format};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Source {
    /// KubeBlocks, with its Clusters
    #[default]
    Kubeblocks,
    /// RabbitMQ's cluster operator, with its RabbitmqClusters
    Rabbitmq,
}

#[derive(clap::Args)]
pub struct Options {
    /// The operator to take over from
    #[arg(long, value_enum, value_name = "OPERATOR", default_value_t)]
    from: Source,
    /// Give the RabbitmqClusters back to RabbitMQ's cluster operator; needs --from rabbitmq
    #[arg(long, conflicts_with_all = ["image", "values"])]
    undo: bool,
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

pub async fn run(Options { from, undo, dry_run, only, output, flags }: Options) -> Result<Answer> {
    ensure!(
        !undo || from == Source::Rabbitmq,
        "--undo needs --from rabbitmq; docs/migrating.md has the way back to KubeBlocks"
    );
    ensure!(
        only.is_empty() || from == Source::Kubeblocks,
        "--only is for KubeBlocks; all RabbitmqClusters share one CRD, and move together"
    );
    let mut settings = flags.settings()?;
    let (client, context) = flags.destination.connect().await?;
    let screen = Screen::new();
    screen.step(&format!("Looking at the cluster of the context {context}"));
    if from == Source::Rabbitmq {
        let report = if undo {
            rabbitmq::give_back(&client, &settings, dry_run, &screen).await?
        } else {
            rabbitmq::take_over(&client, &settings, dry_run, &screen).await?
        };
        screen.end_step();
        return Ok(Answer::new(output.render(&report, || report.describe())?, report.obstacles.is_empty()));
    }
    if dry_run {
        // A dry run starts no operator, so any image name will do.
        settings.image.get_or_insert("ashlar".into());
    }
    let assessment = adopt::run(&client, &settings, &only, dry_run, &screen).await?;
    screen.end_step();
    Ok(Answer::new(output.render(&assessment, || assessment.describe())?, assessment.obstacles.is_empty()))
}
