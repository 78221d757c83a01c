//! The `ashlar-agent` program.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, process::ExitStatusExt},
    path::Path,
    process::{ExitCode, ExitStatus},
};

use anyhow::Context as _;
use ashlar_protocol::pod::{self, LoadTask};
use clap::Parser;
use futures::{StreamExt, stream};
use nix::sys::signal::Signal;
use tokio::{runtime::Builder, signal::unix::signal};

use crate::{Context, DriverEntry, log, process, server, transfer, worker};

/// The kubelet shows this file in the pod's status.
const TERMINATION_LOG: &str = "/dev/termination-log";

const DATASAFED: &str = "datasafed";

/// Init containers run again when a node restarts, and a second load would overwrite newer data.
const LOADED_MARKER: &str = "/ashlar/bin/loaded";

/// Runs probes and actions inside a pod for the Ashlar operator.
#[derive(Parser)]
#[command(name = "ashlar-agent", version)]
enum Command {
    /// Copy this program to /ashlar/bin
    Install,
    /// Run probes and actions beside an engine
    Serve,
    /// Start a built-in engine and supervise it
    Run { engine: String },
    /// Check that this container's image can run a built-in engine's data
    CheckImage { engine: String },
    /// Pipe another replica's dataDump into this pod's dataLoad
    Load,
    /// Do one step of a backup or a restore
    #[command(subcommand)]
    Worker(worker::Task),
}

/// The whole program. Started under the name `datasafed`, it is that command instead.
pub fn main(drivers: &[DriverEntry]) -> ExitCode {
    use_built_in_resolver();
    if std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with(DATASAFED)) {
        return ashlar_repository::datasafed::main();
    }
    let command = Command::parse();
    let text = |value: std::ffi::OsString| value.to_string_lossy().into_owned();
    let context = Context::new(std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect());
    log::start(&context);

    // A backup signs, encrypts and sends several parts at once. Whatever starts programs needs a single thread.
    let cores =
        if matches!(command, Command::Worker(worker::Task::Take { .. })) { ashlar_repository::cores() } else { 1 };
    let mut builder = if cores > 1 { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    let result = builder.worker_threads(cores).enable_all().build().map_err(Into::into);
    let result = result.and_then(|runtime| {
        let result = runtime.block_on(execute(command, &context, drivers));
        // A look-up that hangs in the resolver must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    match result {
        Ok(status) => ExitCode::from(status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(1) as u8),
        Err(error) => {
            let message = context.sanitize(&format!("{error:#}"));
            tracing::error!("{message}");
            let _ = write_termination_message(&context, &message);
            ExitCode::FAILURE
        }
    }
}

fn write_termination_message(context: &Context, message: &str) -> std::io::Result<()> {
    let mut log = fs::File::options().write(true).truncate(true).open(context.path(TERMINATION_LOG))?;
    std::io::Write::write_all(&mut log, message.as_bytes())
}

async fn execute(command: Command, context: &Context, drivers: &[DriverEntry]) -> anyhow::Result<ExitStatus> {
    tokio::spawn(handle_signals(context.clone())?);
    tokio::spawn(process::reap_orphans()?);
    match command {
        Command::Install => install(context).with_context(|| format!("cannot install {}", pod::AGENT_PATH))?,
        Command::Load => tokio::select! {
            loaded = load(context) => loaded?,
            () = context.stopping() => anyhow::bail!("stopped before the data was loaded"),
        },
        Command::Worker(task) => write_termination_message(context, &worker::run(task, context, drivers).await?)?,
        Command::Serve => {
            let _tasks = server::listen(context, None).await?;
            context.set_ready(true);
            context.stopping().await;
        }
        Command::CheckImage { engine } => {
            if let Some(check) = find_driver(drivers, &engine)?.check_image {
                check(serde_json::from_str(&context.require(pod::env::IMAGE_CHECK)?)?).await?;
            }
        }
        Command::Run { engine } => {
            let driver = (find_driver(drivers, &engine)?.new)(context.clone())?;
            let _tasks = server::listen(context, Some(driver.clone())).await?;
            return driver.run().await;
        }
    }
    Ok(ExitStatus::default())
}

fn find_driver<'a>(drivers: &'a [DriverEntry], engine: &str) -> anyhow::Result<&'a DriverEntry> {
    drivers.iter().find(|entry| entry.name == engine).with_context(|| {
        let known: Vec<_> = drivers.iter().map(|entry| entry.name).collect();
        format!("there is no driver named {engine}; there are: {}", known.join(", "))
    })
}

fn handle_signals(context: Context) -> std::io::Result<impl Future<Output = ()>> {
    let listen = |kind: Signal| {
        let mut listener = signal((kind as i32).into())?;
        Ok(stream::poll_fn(move |task| listener.poll_recv(task)).map(move |()| kind))
    };
    let kinds = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2];
    let mut signals = stream::select_all(kinds.into_iter().map(listen).collect::<std::io::Result<Vec<_>>>()?);
    Ok(async move {
        while let Some(received) = signals.next().await {
            match received {
                Signal::SIGTERM | Signal::SIGINT => context.stop(),
                other => process::signal_engines(other),
            }
        }
    })
}

/// Copies this program into the pod. The file is replaced by renaming, because the old copy may be running.
fn install(context: &Context) -> std::io::Result<()> {
    let target = context.path(pod::AGENT_PATH);
    let partial = target.with_extension("partial");
    fs::copy(std::env::current_exe()?, &partial)?;
    fs::set_permissions(&partial, fs::Permissions::from_mode(0o755))?;
    fs::rename(partial, &target)?;
    let alias = target.with_file_name(DATASAFED);
    let _ = fs::remove_file(&alias);
    std::os::unix::fs::symlink("ashlar-agent", alias)
}

async fn load(context: &Context) -> anyhow::Result<()> {
    let marker = context.path(LOADED_MARKER);
    let task = context.var(pod::env::LOAD_TASK).filter(|task| !task.is_empty() && !marker.exists());
    let Some(task) = task else { return Ok(()) };
    let task: LoadTask =
        serde_json::from_str(&task).with_context(|| format!("{} is not valid", pod::env::LOAD_TASK))?;
    transfer::load(context, &task).await?;
    fs::write(marker, "").with_context(|| format!("cannot write {LOADED_MARKER}"))
}

/// An image's `nsswitch.conf` may name modules built for its own C library, which would crash a static program.
fn use_built_in_resolver() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both strings end in NUL and are static, and no other thread exists yet.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
