//! The commands that need Linux: those of the sandbox, and `ashlar image`.

mod image;
mod s3;
mod summary;
mod up;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ashlar_client::screen::Screen;
use ashlar_sandbox::{Progress, Sandbox};
use clap::Subcommand;

#[derive(Subcommand)]
pub enum Command {
    /// Start the local sandbox with the operator in it, apply manifests, and wait until they are ready
    Up(up::Options),
    /// Stop the sandbox and keep its data
    Down {
        /// Delete its data too, leaving only the download cache and what its S3 server holds
        #[arg(long)]
        wipe: bool,
    },
    /// Write the image of the operator and the agent to an archive; needs no Docker
    Image {
        archive: PathBuf,
        #[arg(long, default_value = concat!("ashlar:", env!("CARGO_PKG_VERSION")))]
        name: String,
    },
    /// Work with the sandbox
    #[command(subcommand)]
    Sandbox(SandboxCommand),
}

#[derive(Subcommand)]
pub enum SandboxCommand {
    /// Print the path of the sandbox's kubeconfig
    Kubeconfig,
    /// Import the images in an OCI or `docker save` archive
    Load { archive: PathBuf },
    /// Write an image that the sandbox can build to an archive, for use in another cluster
    Save { image: String, archive: PathBuf },
    /// Start an S3 server, and make it the default BackupRepo
    S3,
    /// Install Kubernetes' snapshot CRDs, and imitate a storage driver that takes volume snapshots
    Snapshots,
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

pub async fn run(command: Command) -> Result<String> {
    Ok(match command {
        Command::Up(options) => up::run(options).await?,
        Command::Down { wipe } => {
            let screen = Screen::new();
            Sandbox::from_env()?.down(wipe, &|progress| show_progress(&screen, progress)).await?;
            format!("The sandbox is stopped, and its data is {}.\n", if wipe { "deleted" } else { "kept" })
        }
        Command::Image { archive, name } => image::write_archive(&name, &archive)?,
        Command::Sandbox(command) => run_in_sandbox(&Sandbox::from_env()?, command).await?,
    })
}

async fn run_in_sandbox(sandbox: &Sandbox, command: SandboxCommand) -> Result<String> {
    match command {
        SandboxCommand::Kubeconfig => Ok(format!("{}\n", sandbox.kubeconfig()?.display())),
        SandboxCommand::Load { archive } => {
            Ok(sandbox.load(&archive).await?.iter().map(|image| format!("Loaded {image}\n")).collect())
        }
        SandboxCommand::Save { image, archive } => {
            let screen = Screen::new();
            sandbox.save(&image, &archive, &|progress| show_progress(&screen, progress)).await?;
            screen.end_step();
            Ok(format!("Saved {image} to {}\n", archive.display()))
        }
        SandboxCommand::S3 => s3::run(sandbox).await,
        SandboxCommand::Snapshots => {
            let screen = Screen::new();
            sandbox.enable_snapshots(&|progress| show_progress(&screen, progress)).await?;
            Ok("The method volume-snapshot works now. The sandbox imitates the driver: it pauses the pod and copies its folder.\n".into())
        }
        SandboxCommand::Kubectl { args } => exec_client(sandbox, &sandbox.kubectl()?, &args),
        SandboxCommand::Helm { args } => {
            let screen = Screen::new();
            let helm = sandbox.helm(&|progress| show_progress(&screen, progress)).await?;
            screen.end_step();
            exec_client(sandbox, &helm, &args)
        }
    }
}

/// Replaces this process with kubectl or Helm. Returns only if the program cannot be started.
fn exec_client(sandbox: &Sandbox, program: &Path, args: &[OsString]) -> Result<String> {
    let kubeconfig = sandbox.kubeconfig()?;
    let error = std::process::Command::new(program)
        .args(args)
        .env("KUBECACHEDIR", kubeconfig.with_file_name("kubectl-cache"))
        .env("KUBECONFIG", kubeconfig)
        .exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}

fn show_progress(screen: &Screen, progress: Progress) {
    match progress {
        Progress::Step(step) => screen.step(&step),
        Progress::Notice(notice) => screen.notice(&notice),
    }
}
