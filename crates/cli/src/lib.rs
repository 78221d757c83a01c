//! The `ashlar` command.

mod adopt;
mod apply;
mod brake;
mod check;
mod install;
mod manifest;
mod plan;
#[cfg(target_os = "linux")]
mod sandbox;
mod screen;
mod stored;
mod target;
mod wait;
mod why;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

/// Databases and message brokers on Kubernetes, from KubeBlocks manifests.
#[derive(Parser)]
#[command(name = "ashlar", version, after_help = "The sandbox keeps its state in ASHLAR_HOME, if that is set.")]
enum Command {
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    Local(sandbox::Command),
    /// Say what a Cluster, an OpsRequest, a Backup or a rabbitmq.com object waits for, down to the root cause; exits 0 only if it waits for nothing
    Why(why::Options),
    /// Find what in manifests would be refused or would get stuck; needs no cluster
    Check(check::Options),
    /// Print the objects that manifests would lead to, or what they would do to a running cluster
    Plan(plan::Options),
    /// Stop every change and repair, for one Cluster or all
    Pause(brake::Options),
    /// Undo `pause`
    Resume(brake::Options),
    /// Install or upgrade the operator in the cluster of your current kube context
    Install(install::Options),
    /// Install it there in place of KubeBlocks, and restart no database
    Adopt(adopt::Options),
    /// Remove the operator from it, and leave databases and CRDs as they are
    Uninstall(install::Destination),
    /// Write the Helm chart that installs the same
    Chart { folder: PathBuf },
    /// List the images of the built-in engines, for a cluster that cannot reach Docker Hub
    Images {
        /// The chart's values, which choose engines and mirrors
        #[arg(short = 'f', long, value_name = "FILE")]
        values: Option<PathBuf>,
    },
    /// Print the CustomResourceDefinitions as YAML
    Crds,
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    if let Some(code) = ashlar_sandbox::run_helper() {
        return code;
    }
    let command = Command::parse();
    let runtime = tokio::runtime::Runtime::new().context("cannot start");
    match runtime
        .and_then(|runtime| runtime.block_on(run(command)))
        .and_then(|answer| print(&answer.text).map(|()| answer))
    {
        Ok(Answer { is_good: true, .. }) => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {}", screen::printable(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

struct Answer {
    /// For standard output. Progress goes to standard error.
    text: String,
    is_good: bool,
}

async fn run(command: Command) -> Result<Answer> {
    let text = match command {
        Command::Why(options) => return why::run(options).await,
        Command::Check(options) => return check::run(&options),
        Command::Adopt(options) => return adopt::run(options).await,
        Command::Plan(options) => plan::run(options).await?,
        Command::Pause(options) => brake::set(options, true).await?,
        Command::Resume(options) => brake::set(options, false).await?,
        Command::Install(options) => install::install(options).await?,
        Command::Uninstall(destination) => install::uninstall(destination).await?,
        Command::Chart { folder } => {
            install::chart::write(&folder)?;
            format!("Wrote the chart to {}\n", folder.display())
        }
        Command::Images { values } => install::images::list(values.as_deref())?,
        Command::Crds => install::as_yaml(&install::crds()?)?,
        #[cfg(target_os = "linux")]
        Command::Local(command) => sandbox::run(command).await?,
    };
    Ok(Answer { text, is_good: true })
}

fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        // The reader has seen enough, as `head` does.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the output"),
    }
}

fn json_text(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
