//! Starting and stopping the sandbox, from the user's process.

use std::fs::{self, File, TryLockError};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use sha2::{Digest, Sha256};
use tokio::time::sleep;

use crate::cgroup::Cgroup;
use crate::home::{self, Boot, State};
use crate::machine::{CONTAINER_GRACE, Machine};
use crate::packages::{BuildContext, programs};
use crate::pki::{self, ADMINISTRATORS, Authority};
use crate::process::{self, PidLock};
use crate::progress::{OnProgress, Progress};
use crate::{MAX_NODES, Sandbox, host, images, readiness};

const DEFAULT_NODES: u8 = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Much longer than a normal start, to allow for very busy hosts.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a running sandbox has to become ready before `up` restarts it.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);
const STATE_SPACE_MIB: u64 = 1024;

pub async fn up(sandbox: &Sandbox, nodes: Option<u8>, progress: OnProgress<'_>) -> Result<u8> {
    ensure!(nodes.is_none_or(|nodes| nodes <= MAX_NODES), "the sandbox has at most {MAX_NODES} nodes");
    host::require_root()?;
    home::create_private(sandbox.home())?;
    let _lock = lock_home(sandbox, progress).await?;
    let state = &sandbox.state;
    prepare_folder(state)?;
    let previous = state.boot()?;
    let nodes = nodes.or(previous.as_ref().map(|boot| boot.nodes)).unwrap_or(DEFAULT_NODES);

    if let Some(boot) = previous.as_ref().filter(|_| sandbox.is_running()) {
        let reason = if boot.nodes == nodes {
            match await_ready(state, boot, RECOVERY_TIMEOUT, &|_| {}).await {
                Ok(()) => return Ok(nodes),
                Err(error) => format!("it is not well: {error:#}"),
            }
        } else {
            format!("its number of nodes goes from {} to {nodes}", boot.nodes)
        };
        progress(Progress::Notice(format!("Restarting the sandbox, because {reason}.")));
    }
    if previous.as_ref().is_some_and(|boot| boot.nodes > nodes) {
        let notice = "Volumes on the nodes that leave are kept, and their pods wait until those nodes return.";
        progress(Progress::Notice(notice.into()));
    }

    host::require_overlay_support(state.folder())?;
    host::require_space(state.folder(), STATE_SPACE_MIB, "ASHLAR_HOME")?;
    let identity = Sha256::digest(state.folder().canonicalize()?.as_os_str().as_encoded_bytes());
    let cgroup = Cgroup::locate(&format!("ashlar-{}", hex::encode(&identity[..6])))?;
    let programs = BuildContext::run(&sandbox.cache, progress, |ctx| {
        let programs = programs::install(ctx)?;
        images::build(ctx, &images::PAUSE_IMAGE.parse()?)?;
        Ok(programs)
    })
    .await?;

    stop(state, progress).await?;
    // A sandbox whose folder was deleted has left no record, but it used this cgroup and stops by itself.
    remove_when_empty(&cgroup).await?;
    let api_listener = listen(previous.map(|boot| boot.port))?;
    let id = fs::read_to_string("/proc/sys/kernel/random/uuid")?.trim().to_owned();
    let boot =
        Boot { id, nodes, port: api_listener.local_addr()?.port(), cache: sandbox.cache.clone(), programs, cgroup };
    if let Err(error) = start(state, &boot, api_listener, progress).await {
        // An error from the cleanup must not hide why the start failed.
        let _ = stop(state, &|_| {}).await;
        return Err(error.context(format!("the sandbox did not start (its logs are in {})", state.folder().display())));
    }
    Ok(nodes)
}

pub async fn down(sandbox: &Sandbox, wipe: bool, progress: OnProgress<'_>) -> Result<()> {
    host::require_root()?;
    let state = &sandbox.state;
    if !state.folder().exists() {
        return Ok(());
    }
    require_ours(state)?;
    let _lock = lock_home(sandbox, progress).await?;
    stop(state, progress).await?;
    if wipe {
        progress(Progress::Step("Removing the sandbox's data".into()));
        // The lock file marks the folder as ours. It is removed last, so that an interrupted wipe can be repeated.
        for entry in fs::read_dir(state.folder())?.flatten().filter(|entry| entry.path() != state.pid_lock()) {
            if entry.file_type()?.is_dir() { home::remove_tree(&entry.path())? } else { fs::remove_file(entry.path())? }
        }
        home::remove_tree(state.folder())?;
        // Fails when the user keeps other files there.
        let _ = fs::remove_dir(sandbox.home());
    }
    Ok(())
}

/// Waits for the lock that allows one `up` or `down` at a time. Closing the returned file releases it.
async fn lock_home(sandbox: &Sandbox, progress: OnProgress<'_>) -> Result<File> {
    let folder = File::open(sandbox.home()).with_context(|| format!("cannot open {}", sandbox.home().display()))?;
    let mut announced = false;
    loop {
        match folder.try_lock() {
            Ok(()) => return Ok(folder),
            Err(TryLockError::Error(error)) => return Err(error).context("cannot lock the sandbox's folder"),
            Err(TryLockError::WouldBlock) if announced => sleep(POLL_INTERVAL).await,
            Err(TryLockError::WouldBlock) => {
                progress(Progress::Step("Waiting for another ashlar command to finish with the sandbox".into()));
                announced = true;
            }
        }
    }
}

fn prepare_folder(state: &State) -> Result<()> {
    home::create_private(state.folder())?;
    require_ours(state)?;
    host::make_private(state.folder())?;
    home::open_log(&state.pid_lock()).map(drop)
}

fn require_ours(state: &State) -> Result<()> {
    ensure!(
        state.is_ours(),
        "{} holds files that are not a sandbox's. Set ASHLAR_HOME to another folder",
        state.folder().display()
    );
    Ok(())
}

/// Listens on the previous boot's port if that is free, so that copies of the kubeconfig keep working.
fn listen(previous_port: Option<u16>) -> Result<TcpListener> {
    let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    bind(previous_port.unwrap_or(0)).or_else(|_| bind(0)).context("cannot listen on the loopback address")
}

async fn start(state: &State, boot: &Boot, api_listener: TcpListener, progress: OnProgress<'_>) -> Result<()> {
    progress(Progress::Step("Starting Kubernetes".into()));
    state.write_boot(boot)?;
    home::remove_tree(&state.transient())?;
    home::create_private(&state.transient())?;
    let authority = Authority::load_or_create(&state.authority())?;
    let kubeconfig = authority.kubeconfig((Ipv4Addr::LOCALHOST, boot.port), "ashlar-admin", ADMINISTRATORS)?;
    home::replace(&state.kubeconfig(), kubeconfig.as_bytes())?;
    boot.cgroup.create()?;

    fs::write(state.supervisor_log(), "")?;
    let log = home::open_log(&state.supervisor_log())?;
    let mut command = process::helper(process::SUPERVISOR_ROLE, state);
    command.stdin(OwnedFd::from(api_listener)).stdout(log.try_clone()?).stderr(log);
    let mut supervisor = process::spawn_init(command)?;
    while PidLock::holder(&state.pid_lock()).is_none() && supervisor.try_wait()?.is_none() {
        sleep(POLL_INTERVAL / 10).await;
    }
    // This thread reaps the supervisor if it ends before this process does.
    std::thread::spawn(move || supervisor.wait());
    await_ready(state, boot, START_TIMEOUT, progress).await
}

async fn await_ready(state: &State, boot: &Boot, timeout: Duration, progress: OnProgress<'_>) -> Result<()> {
    let client = pki::client(&state.kubeconfig()).await?;
    let deadline = Instant::now() + timeout;
    let wait_or_fail = async |pending: anyhow::Error| {
        check_processes(state, boot)?;
        if Instant::now() >= deadline {
            return Err(pending.context(format!("still waiting after {} s", timeout.as_secs())));
        }
        sleep(POLL_INTERVAL).await;
        Ok(())
    };
    while let Err(pending) = readiness::control_plane(&client, state).await {
        wait_or_fail(pending).await?;
    }
    if boot.nodes > 0 {
        progress(Progress::Step(format!("Starting {} node{}", boot.nodes, if boot.nodes == 1 { "" } else { "s" })));
    }
    while let Err(pending) = readiness::nodes(&client, state, boot).await {
        wait_or_fail(pending).await?;
    }
    check_processes(state, boot)
}

/// Fails if the supervisor has ended or a machine has reported a failure, since waiting longer would not help.
fn check_processes(state: &State, boot: &Boot) -> Result<()> {
    if PidLock::holder(&state.pid_lock()).is_none() {
        bail!("its first process ended: {}", home::last_line(&state.supervisor_log()));
    }
    for machine in [Machine::Control].into_iter().chain(Machine::nodes(boot.nodes)) {
        if let Ok(reason) = fs::read_to_string(machine.failure(state)) {
            bail!("{machine}: {reason}");
        }
    }
    Ok(())
}

/// Ends the sandbox's processes, in whatever state they are, and removes its cgroups. Mounts and links go with
/// their namespaces.
async fn stop(state: &State, progress: OnProgress<'_>) -> Result<()> {
    if let Some(supervisor) = PidLock::holder(&state.pid_lock()) {
        progress(Progress::Step("Stopping the sandbox".into()));
        for (signal, timeout) in
            [(Signal::SIGTERM, CONTAINER_GRACE + POLL_INTERVAL * 25), (Signal::SIGKILL, EXIT_TIMEOUT)]
        {
            let deadline = Instant::now() + timeout;
            if process::is_alive(supervisor) {
                // The signal fails if the process has ended since the check, which is fine.
                let _ = kill(supervisor, signal).and_then(|()| kill(supervisor, Signal::SIGCONT));
            }
            while process::is_alive(supervisor) && Instant::now() < deadline {
                sleep(POLL_INTERVAL / 4).await;
            }
        }
        ensure!(
            !process::is_alive(supervisor),
            "the sandbox's first process ({supervisor}) does not end. Is a disk stuck?"
        );
    }
    // An unreadable boot record must not prevent a wipe.
    let Ok(Some(boot)) = state.boot() else { return Ok(()) };
    remove_when_empty(&boot.cgroup).await
}

async fn remove_when_empty(cgroup: &Cgroup) -> Result<()> {
    let deadline = Instant::now() + EXIT_TIMEOUT;
    loop {
        match cgroup.remove() {
            Err(_) if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
            outcome => return outcome,
        }
    }
}
