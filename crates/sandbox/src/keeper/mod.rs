//! The keeper: the sandbox's first process, and the only one with a foot in the host's network.
//!
//! It keeps the machines running and does what a cloud would: volumes, load balancers, an image registry and S3.
//! Its main thread lives in the sandbox's network. One other thread stays in the host's, to download packages.

mod balancers;
mod changes;
pub mod object_store;
mod prepare;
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
use crate::network::{API_PORT, HUB, REGISTRY_PORT};
use crate::pki::{self, ADMINISTRATORS, Authority};
use crate::process::{self, Presence};

/// How soon a failed step is tried again.
const RETRY: Duration = Duration::from_secs(2);

/// Standard input is the socket on the host's loopback that leads to the API server.
pub fn run(state: &State) -> Result<()> {
    let presence = Presence::announce(&state.presence())?;
    tracing_subscriber::fmt().with_ansi(false).with_env_filter("error,ashlar_sandbox=info,kube_client=off").init();
    let boot = state.boot()?.context("the sandbox has no record of this boot")?;
    let entrance = TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    umask(Mode::from_bits_truncate(0o022));
    let cgroup = boot.cgroup.child(process::KEEPER_ROLE);
    cgroup.create()?;
    cgroup.join()?;
    mount_own_proc()?;

    let registry = Registry::new(state, &boot.cache);
    let (hand_over, listener) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let serve = || runtime()?.block_on(registry.serve(listener.recv()?));
        if let Err(error) = serve() {
            tracing::error!("the image registry stopped: {error:#}");
            std::process::exit(1);
        }
    });
    unshare(CloneFlags::CLONE_NEWNET).context("cannot create a network namespace")?;
    hand_over.send(TcpListener::bind((Ipv4Addr::UNSPECIFIED, REGISTRY_PORT))?)?;
    runtime()?.block_on(keep(state, &boot, &presence, entrance))
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_current_thread().enable_all().build()?)
}

fn mount_own_proc() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).context("cannot create a mount namespace")?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SLAVE, None::<&str>)?;
    mount(Some("proc"), "/proc", Some("proc"), MsFlags::empty(), None::<&str>).context("cannot mount /proc")
}

async fn keep(state: &State, boot: &Boot, presence: &Presence, entrance: TcpListener) -> Result<()> {
    let mut termination = signal(SignalKind::terminate())?;
    let kubeconfig = state.transient().join("keeper.conf");
    let authority = Authority::load_or_create(&state.authority())?;
    home::write(&kubeconfig, authority.kubeconfig((HUB, API_PORT), "ashlar-sandbox", ADMINISTRATORS)?)?;
    let client = pki::client(&kubeconfig).await?;

    let (phase, observer) = watch::channel(Phase::Preparing);
    let services = async {
        prepare::cluster(&client, state, boot).await?;
        phase.send_replace(Phase::Running);
        tokio::join!(
            volumes::provide(&client, state),
            balancers::provide(&client, state),
            object_store::provide(state)
        );
        Ok(())
    };
    let stopped = async {
        tokio::select! {
            _ = termination.recv() => {}
            () = abandoned(presence) => tracing::error!("the sandbox's folder is gone"),
        }
        phase.send_replace(Phase::Stopping);
    };
    let nodes = join_all(Machine::nodes(boot.nodes).map(|node| keep_machine(node, state, observer.clone())));
    // Pods may need the API while they stop, so the control machine simply dies with this process.
    let (_lasting, always) = watch::channel(Phase::Running);
    tokio::select! {
        outcome = try_join(services, forward(entrance)) => outcome.map(drop),
        () = keep_machine(Machine::Control, state, always) => Ok(()),
        _ = async { tokio::join!(stopped, nodes) } => Ok(()),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Preparing,
    Running,
    Stopping,
}

/// Without its folder nobody could find the sandbox to stop it.
async fn abandoned(presence: &Presence) {
    while !presence.is_lost() {
        sleep(RETRY).await;
    }
}

async fn keep_machine(machine: Machine, state: &State, mut phase: watch::Receiver<Phase>) {
    while phase.wait_for(|phase| *phase != Phase::Preparing).await.is_ok_and(|phase| *phase == Phase::Running) {
        if let Err(error) = run_machine(machine, state, &mut phase).await {
            tracing::error!("{error:#}");
            let _ = home::write(&machine.failure(state), format!("{error:#}"));
        }
        if *phase.borrow() == Phase::Running {
            sleep(RETRY).await;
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
            let complaint = output??.stderr;
            // A machine that was killed has nothing to say, and a restart is all it needs.
            anyhow::ensure!(complaint.is_empty(), "{}", String::from_utf8_lossy(&complaint).trim());
        }
        () = async { drop(phase.wait_for(|phase| *phase == Phase::Stopping).await) } => {
            kill(pid, Signal::SIGTERM)?;
            ended.await??;
        }
    }
    Ok(())
}

/// Passes connections from the host's loopback to the API server, which admits only the sandbox's certificates.
async fn forward(entrance: TcpListener) -> Result<()> {
    entrance.set_nonblocking(true)?;
    let entrance = tokio::net::TcpListener::from_std(entrance)?;
    loop {
        let Ok((mut outside, _)) = entrance.accept().await else {
            sleep(RETRY).await;
            continue;
        };
        tokio::spawn(async move {
            let mut inside = TcpStream::connect((HUB, API_PORT)).await?;
            inside.set_nodelay(true)?;
            outside.set_nodelay(true)?;
            tokio::io::copy_bidirectional_with_sizes(&mut outside, &mut inside, 1 << 16, 1 << 16).await
        });
    }
}
