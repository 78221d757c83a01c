//! The commands, one module for each or for a few that belong together.

mod adopt;
mod amounts;
mod catalog;
mod change;
mod check;
mod confirm;
mod connect;
mod console;
mod convert;
mod create;
mod delete;
mod follow;
mod install;
mod logs;
mod pause;
mod plan;
mod report;
mod restore;
#[cfg(target_os = "linux")]
mod sandbox;
mod status;
mod why;

use std::path::PathBuf;

use anyhow::Result;
use ashlar_installer::{chart, images, objects};
use clap::{CommandFactory, Parser};

use crate::output::Answer;

/// Databases and message brokers on Kubernetes, from KubeBlocks manifests.
#[derive(Parser)]
#[command(name = "ashlar", version, after_help = "Begin with `ashlar up`, and then `ashlar create postgresql pg`.")]
pub enum Command {
    /// Create a Cluster, and wait until it runs
    Create(create::Options),
    /// List Clusters, with what each waits for
    #[command(visible_alias = "ls")]
    List(status::List),
    /// Show a Cluster's shards, pods, roles, lag, operations, backups and waits
    Status(status::Inspect),
    /// Open the engine's own client on the primary, run a command there, or forward its port
    Connect(connect::Options),
    /// Print the logs of a Cluster's pods
    Logs(logs::Options),
    #[command(flatten)]
    Change(change::Command),
    /// Make a new Cluster from a backup
    Restore(restore::Options),
    /// Delete a Cluster and its data
    Delete(delete::Options),
    /// List the engines, with their topologies and versions
    Engines(catalog::Options),
    /// Write an archive of a Cluster's objects, events and logs, without its secrets
    Report(report::Options),
    /// Serve the web console on this machine, with your own Kubernetes rights
    Console(console::Options),
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    Local(sandbox::Command),
    /// Say what a Cluster, a Database, an OpsRequest, a Backup or a rabbitmq.com object waits for, down to the root cause; exits 0 only if it waits for nothing
    Why(why::Options),
    /// Find what in manifests would be refused or would get stuck; needs no cluster
    Check(check::Options),
    /// Rewrite the Clusters and OpsRequests of KubeBlocks 0.8 and 0.9 in today's API; needs no cluster
    Convert(convert::Options),
    /// Print the objects that manifests would lead to, or what they would do to a running cluster
    Plan(plan::Options),
    /// Stop every change and repair but failover, for one Cluster or all
    Pause(pause::Options),
    /// Undo `pause`
    Resume(pause::Options),
    /// Install or upgrade the operator in the cluster of your current kube context
    Install(install::Options),
    /// Install it there in place of KubeBlocks or RabbitMQ's cluster operator, and restart no pod
    Adopt(adopt::Options),
    /// Remove the operator from it, and leave databases and CRDs as they are
    Uninstall(install::Destination),
    /// Write the Helm chart that installs the same
    Chart {
        folder: PathBuf,
        #[command(flatten)]
        crds: install::CrdFlags,
    },
    /// List the images of the built-in engines, for a cluster that cannot reach Docker Hub
    Images {
        /// The chart's values, which choose engines and mirrors
        #[arg(short = 'f', long, value_name = "FILE")]
        values: Option<PathBuf>,
    },
    /// Print the CustomResourceDefinitions as YAML
    Crds(install::CrdFlags),
    /// Print the script that completes commands in your shell
    Completion { shell: clap_complete::Shell },
}

pub async fn run(command: Command) -> Result<Answer> {
    let text = match command {
        Command::Connect(options) => return connect::run(options).await,
        Command::Create(options) => create::run(options).await?,
        Command::List(options) => status::list(options).await?,
        Command::Status(options) => status::status(options).await?,
        Command::Logs(options) => logs::run(options).await?,
        Command::Change(command) => return change::run(command).await,
        Command::Restore(options) => restore::run(options).await?,
        Command::Delete(options) => delete::run(options).await?,
        Command::Engines(options) => catalog::list(options).await?,
        Command::Report(options) => report::run(options).await?,
        Command::Console(options) => console::run(options).await?,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "ashlar", &mut script);
            String::from_utf8(script)?
        }
        Command::Why(options) => return why::run(options).await,
        Command::Check(options) => return check::run(&options),
        Command::Convert(options) => return convert::run(&options),
        Command::Adopt(options) => return adopt::run(options).await,
        Command::Plan(options) => return plan::run(options).await,
        Command::Pause(options) => pause::set(options, true).await?,
        Command::Resume(options) => pause::set(options, false).await?,
        Command::Install(options) => install::install(options).await?,
        Command::Uninstall(destination) => install::uninstall(destination).await?,
        Command::Chart { folder, crds } => {
            chart::write(&folder, crds.broker_crd())?;
            format!("Wrote the chart to {}\n", folder.display())
        }
        Command::Images { values } => images::list(values.as_deref())?,
        Command::Crds(crds) => objects::as_yaml(&objects::crds(crds.broker_crd())?)?,
        #[cfg(target_os = "linux")]
        Command::Local(command) => sandbox::run(command).await?,
    };
    Ok(Answer::new(text, true))
}
