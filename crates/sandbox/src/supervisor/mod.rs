//! The supervisor: the sandbox's first process, and the only one that can reach the host's network.
//!
//! It keeps the machines running and provides what a cloud would: volumes and their snapshots, load balancers, an
//! image registry and S3.
//! Its main thread runs in the sandbox's network. One other thread stays in the host's network to download packages.

mod balancers;
mod changes;
mod folders;
pub mod object_store;
mod prepare;
pub mod snapshots;
mod volumes;

use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::{join_all, try_join};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio::time::sleep;

use crate::home::{self, Boot, State};
use crate::images::Registry;
use crate::machine::Machine;
use crate::network::{API_PORT, GATEWAY, REGISTRY_PORT};
use crate::pki::{self, ADMINISTRATORS, Authority};
use crate::process::{self, PidLock};

/// How soon a failed step is tried again.
const RETRY_DELAY: Duration = Duration::from_secs(2);

/// Runs the supervisor. Standard input is the listening socket on the host's loopback that leads to the API server.
pub fn run(state: &State) -> Result<()> {
    let lock = PidLock::acquire(&state.pid_lock())?;
    tracing_subscriber::fmt().with_ansi(false).with_env_filter("error,ashlar_sandbox=info,kube_client=off").init();
    let boot = state.boot()?.context("the sandbox has no record of this boot")?;
    let api_listener = TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    umask(Mode::from_bits_truncate(0o022));
    let cgroup = boot.cgroup.child(process::SUPERVISOR_ROLE);
    cgroup.create()?;
    cgroup.join()?;
    mount_own_proc()?;

    let registry = Registry::new(state, &boot.cache);
    let (listener_sender, listener) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let serve = || runtime()?.block_on(registry.serve(listener.recv()?));
        if let Err(error) = serve() {
            tracing::error!("the image registry stopped: {error:#}");
            std::process::exit(1);
        }
    });
    unshare(CloneFlags::CLONE_NEWNET).context("cannot create a network namespace")?;
    listener_sender.send(TcpListener::bind((Ipv4Addr::UNSPECIFIED, REGISTRY_PORT))?)?;
    runtime()?.block_on(supervise(state, &boot, &lock, api_listener))
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

fn mount_own_proc() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).context("cannot create a mount namespace")?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?;
    mount(Some("proc"), "/proc", Some("proc"), MsFlags::empty(), None::<&str>).context("cannot mount /proc")
}

async fn supervise(state: &State, boot: &Boot, lock: &PidLock, api_listener: TcpListener) -> Result<()> {
    let mut termination = signal(SignalKind::terminate())?;
    let kubeconfig = state.transient().join("keeper.conf");
    let authority = Authority::load_or_create(&state.authority())?;
    home::write(&kubeconfig, authority.kubeconfig((GATEWAY, API_PORT), "ashlar-sandbox", ADMINISTRATORS)?)?;
    let client = pki::client(&kubeconfig).await?;

    let (phase, phase_receiver) = watch::channel(Phase::Preparing);
    let services = async {
        prepare::cluster(&client, state, boot).await?;
        phase.send_replace(Phase::Running);
        tokio::join!(
            volumes::run(&client, state),
            snapshots::run(&client, state),
            balancers::run(&client, state),
            object_store::run(state)
        );
        Ok(())
    };
    let stopped = async {
        tokio::select! {
            _ = termination.recv() => {}
            () = wait_until_folder_is_deleted(lock) => tracing::error!("the sandbox's folder is gone"),
        }
        phase.send_replace(Phase::Stopping);
    };
    let nodes = join_all(Machine::nodes(boot.nodes).map(|node| supervise_machine(node, state, phase_receiver.clone())));
    // Pods may need the API while they stop, so the control machine is never told to stop. It dies with this process.
    let (_sender, always_running) = watch::channel(Phase::Running);
    tokio::select! {
        outcome = try_join(services, forward(api_listener)) => outcome.map(drop),
        () = supervise_machine(Machine::Control, state, always_running) => Ok(()),
        _ = async { tokio::join!(stopped, nodes) } => Ok(()),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Preparing,
    Running,
    Stopping,
}

/// Returns once the sandbox's folder is gone. The sandbox must then stop, because no command could find it any more.
async fn wait_until_folder_is_deleted(lock: &PidLock) {
    while !lock.is_deleted() {
        sleep(RETRY_DELAY).await;
    }
}

/// Starts a machine once the sandbox is prepared, and restarts it until the sandbox stops.
async fn supervise_machine(machine: Machine, state: &State, mut phase: watch::Receiver<Phase>) {
    while phase.wait_for(|phase| *phase != Phase::Preparing).await.is_ok_and(|phase| *phase == Phase::Running) {
        if let Err(error) = run_machine(machine, state, &mut phase).await {
            tracing::error!("{error:#}");
            let _ = home::write(&machine.failure(state), format!("{error:#}"));
        }
        if *phase.borrow() == Phase::Running {
            sleep(RETRY_DELAY).await;
        }
    }
}

async fn run_machine(machine: Machine, state: &State, phase: &mut watch::Receiver<Phase>) -> Result<()> {
    tracing::info!("starting {machine}");
    let mut command = process::helper(&machine.to_string(), state);
    command.stdin(Stdio::null()).stderr(Stdio::piped());
    let child = process::spawn_init(command)?;
    let pid = Pid::from_raw(child.id().try_into()?);
    let (report, mut ended) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || report.send(child.wait_with_output()));
    tokio::select! {
        output = &mut ended => {
            let stderr = output??.stderr;
            // A machine that was killed writes no error, and only needs a restart.
            anyhow::ensure!(stderr.is_empty(), "{}", String::from_utf8_lossy(&stderr).trim());
        }
        () = async { drop(phase.wait_for(|phase| *phase == Phase::Stopping).await) } => {
            kill(pid, Signal::SIGTERM)?;
            ended.await??;
        }
    }
    Ok(())
}

/// Forwards connections from the host's loopback to the API server, which accepts only the sandbox's certificates.
async fn forward(api_listener: TcpListener) -> Result<()> {
    api_listener.set_nonblocking(true)?;
    let api_listener = tokio::net::TcpListener::from_std(api_listener)?;
    loop {
        let Ok((mut outside, _)) = api_listener.accept().await else {
            sleep(RETRY_DELAY).await;
            continue;
        };
        tokio::spawn(async move {
            let mut inside = TcpStream::connect((GATEWAY, API_PORT)).await?;
            inside.set_nodelay(true)?;
            outside.set_nodelay(true)?;
            tokio::io::copy_bidirectional_with_sizes(&mut outside, &mut inside, 1 << 16, 1 << 16).await
        });
    }
}
