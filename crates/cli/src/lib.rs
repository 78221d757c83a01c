//! The `ashlar` command.

mod apply;
mod brake;
mod check;
mod install;
mod manifest;
mod plan;
mod s3;
mod screen;
mod target;
mod up;
mod why;

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use ashlar_sandbox::Sandbox;
use clap::{Parser, Subcommand};

use screen::Screen;

/// Databases and message brokers on Kubernetes, from KubeBlocks manifests.
#[derive(Parser)]
#[command(name = "ashlar", version, after_help = "The sandbox keeps its state in ASHLAR_HOME, if that is set.")]
enum Command {
    /// Start the local sandbox with the operator in it, apply manifests, and wait until they are ready
    Up(up::Options),
    /// Stop the sandbox and keep its data
    Down {
        /// Delete its data too, leaving only the download cache and what its S3 server holds
        #[arg(long)]
        wipe: bool,
    },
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
    /// Remove the operator from it, and leave databases and CRDs as they are
    Uninstall(install::Destination),
    /// Write the Helm chart that installs the same
    Chart { folder: PathBuf },
    /// Write the image of the operator and the agent to an archive; needs no Docker
    Image {
        archive: PathBuf,
        #[arg(long, default_value = concat!("ashlar:", env!("CARGO_PKG_VERSION")))]
        name: String,
    },
    /// List the images of the built-in engines, for a cluster that cannot reach Docker Hub
    Images {
        /// The chart's values, which choose engines and mirrors
        #[arg(short = 'f', long, value_name = "FILE")]
        values: Option<PathBuf>,
    },
    /// Print the CustomResourceDefinitions as YAML
    Crds,
    /// Work with the sandbox
    #[command(subcommand)]
    Sandbox(SandboxCommand),
}

#[derive(Subcommand)]
enum SandboxCommand {
    /// Print the path of the sandbox's kubeconfig
    Kubeconfig,
    /// Import the images in an OCI or `docker save` archive
    Load { archive: PathBuf },
    /// Write an image that the sandbox can build to an archive, for use in another cluster
    Save { image: String, archive: PathBuf },
    /// Start an S3 server, and make it the default BackupRepo
    S3,
    /// Run kubectl against the sandbox
    #[command(disable_help_flag = true)]
    Kubectl {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
    /// Run Helm against the sandbox
    #[command(disable_help_flag = true)]
    Helm {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
}

/// Runs the command that the process was started with.
pub fn main() -> ExitCode {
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
        Command::Plan(options) => plan::run(options).await?,
        Command::Pause(options) => brake::set(options, true).await?,
        Command::Resume(options) => brake::set(options, false).await?,
        Command::Up(options) => up::run(options).await?,
        Command::Down { wipe } => {
            let screen = Screen::new();
            Sandbox::from_env()?.down(wipe, &|progress| screen.progress(progress)).await?;
            format!("The sandbox is stopped, and its data is {}.\n", if wipe { "deleted" } else { "kept" })
        }
        Command::Install(options) => install::install(options).await?,
        Command::Uninstall(destination) => install::uninstall(destination).await?,
        Command::Chart { folder } => {
            install::chart::write(&folder)?;
            format!("Wrote the chart to {}\n", folder.display())
        }
        Command::Image { archive, name } => install::images::write_archive(&name, &archive)?,
        Command::Images { values } => install::images::list(values.as_deref())?,
        Command::Crds => install::as_yaml(&install::crds()?)?,
        Command::Sandbox(command) => run_in_sandbox(&Sandbox::from_env()?, command).await?,
    };
    Ok(Answer { text, is_good: true })
}

async fn run_in_sandbox(sandbox: &Sandbox, command: SandboxCommand) -> Result<String> {
    match command {
        SandboxCommand::Kubeconfig => Ok(format!("{}\n", sandbox.kubeconfig()?.display())),
        SandboxCommand::Load { archive } => {
            Ok(sandbox.load(&archive).await?.iter().map(|image| format!("Loaded {image}\n")).collect())
        }
        SandboxCommand::Save { image, archive } => {
            let screen = Screen::new();
            sandbox.save(&image, &archive, &|progress| screen.progress(progress)).await?;
            screen.end_step();
            Ok(format!("Saved {image} to {}\n", archive.display()))
        }
        SandboxCommand::S3 => s3::run(sandbox).await,
        SandboxCommand::Kubectl { args } => become_client(sandbox, &sandbox.kubectl()?, &args),
        SandboxCommand::Helm { args } => {
            let screen = Screen::new();
            let helm = sandbox.helm(&|progress| screen.progress(progress)).await?;
            screen.end_step();
            become_client(sandbox, &helm, &args)
        }
    }
}

/// Returns only if the program cannot be started.
fn become_client(sandbox: &Sandbox, program: &Path, args: &[OsString]) -> Result<String> {
    let kubeconfig = sandbox.kubeconfig()?;
    let error = std::process::Command::new(program)
        .args(args)
        .env("KUBECACHEDIR", kubeconfig.with_file_name("kubectl-cache"))
        .env("KUBECONFIG", kubeconfig)
        .exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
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
