//! Child processes, and the duties of PID 1.
//!
//! Orphans become children of PID 1 and must be reaped, but reaping blindly would steal the exit status of a child
//! that a task awaits. So every child is started and registered here, and the reaper takes only unregistered ones.

use std::{
    collections::BTreeMap,
    io,
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::Context as _;
use nix::{
    sys::{
        signal::{Signal, kill, killpg},
        wait::{Id, WaitPidFlag, waitid, waitpid},
    },
    unistd::{Pid, getsid, setsid},
};
use tokio::{
    process::{ChildStderr, ChildStdin, ChildStdout, Command},
    signal::unix::{SignalKind, signal},
    sync::{Notify, watch},
};

#[derive(Clone, Copy, PartialEq)]
enum Child {
    Engine,
    Helper,
}

static AWAITED: Mutex<BTreeMap<Pid, Child>> = Mutex::new(BTreeMap::new());
static AWAITED_CHILD_ENDED: Notify = Notify::const_new();

fn awaited() -> MutexGuard<'static, BTreeMap<Pid, Child>> {
    AWAITED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A child in a session of its own. Dropping the handle kills it and whatever it started.
///
/// Drivers start programs only through this type or [`crate::output`].
pub struct Process {
    pub stdin: Option<ChildStdin>,
    pub stdout: Option<ChildStdout>,
    pub stderr: Option<ChildStderr>,
    pid: Pid,
    status: watch::Receiver<Option<ExitStatus>>,
    kill_on_drop: bool,
}

impl Process {
    /// Starts an engine. The agent passes SIGHUP, SIGQUIT, SIGUSR1 and SIGUSR2 on to it.
    pub fn spawn(command: &mut Command) -> anyhow::Result<Self> {
        Self::start(command, Child::Engine)
    }

    pub(crate) fn spawn_helper(command: &mut Command) -> anyhow::Result<Self> {
        Self::start(command, Child::Helper)
    }

    fn start(command: &mut Command, kind: Child) -> anyhow::Result<Self> {
        // SAFETY: setsid is async-signal-safe and allocates nothing.
        unsafe { command.pre_exec(|| setsid().map(drop).map_err(io::Error::from)) };
        let mut registry = awaited();
        let program = command.as_std().get_program().to_string_lossy().into_owned();
        let mut child = command.spawn().with_context(|| format!("cannot start {program}"))?;
        let pid = Pid::from_raw(child.id().context("a new child has no id")?.try_into()?);
        registry.insert(pid, kind);
        drop(registry);

        let stdin = child.stdin.take();
        let stdout = child.stdout.take();
        let stderr = child.stderr.take();
        let (sender, status) = watch::channel(None);
        tokio::spawn(async move {
            sender.send_replace(child.wait().await.ok());
            awaited().remove(&pid);
            AWAITED_CHILD_ENDED.notify_one();
        });
        Ok(Self { stdin, stdout, stderr, pid, status, kill_on_drop: true })
    }

    pub fn id(&self) -> i32 {
        self.pid.as_raw()
    }

    /// Waits for the exit. Several callers may wait at once, and this is cancel safe.
    pub async fn wait(&self) -> ExitStatus {
        let mut status = self.status.clone();
        let ended = status.wait_for(Option::is_some).await.ok().and_then(|status| *status);
        ended.unwrap_or(ExitStatus::from_raw(Signal::SIGKILL as i32))
    }

    /// The exit status, if it has ended.
    pub fn status(&self) -> Option<ExitStatus> {
        *self.status.borrow()
    }

    /// Signals the child alone, unless it has ended.
    pub fn signal(&self, signal: Signal) {
        if self.status().is_none() {
            let _ = kill(self.pid, signal);
        }
    }

    /// Sends SIGTERM and waits. After `grace_period`, kills the child and whatever it started.
    pub async fn terminate(&self, grace_period: Duration) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        if tokio::time::timeout(grace_period, self.wait()).await.is_err() {
            self.kill_session();
        }
        self.wait().await
    }

    /// Drops the handle without killing the processes that the child left in the background.
    pub(crate) fn release(mut self) {
        self.kill_on_drop = false;
    }

    /// Kills the child's whole session, because shells with job control and `timeout` make further process groups.
    fn kill_session(&self) {
        let _ = killpg(self.pid, Signal::SIGKILL);
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        let processes = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw);
        for process in processes.filter(|&pid| getsid(Some(pid)) == Ok(self.pid)) {
            let _ = killpg(process, Signal::SIGKILL);
            let _ = kill(process, Signal::SIGKILL);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.kill_on_drop {
            self.kill_session();
        }
    }
}

pub(crate) fn signal_engines(signal: Signal) {
    for (&pid, _) in awaited().iter().filter(|&(_, &kind)| kind == Child::Engine) {
        let _ = kill(pid, signal);
    }
}

/// Reaps orphans for ever, also where the pod shares its process namespace and another program is PID 1.
pub(crate) fn reap_orphans() -> io::Result<impl Future<Output = ()>> {
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_child_subreaper(true)?;
    let mut child_ended = signal(SignalKind::child())?;
    Ok(async move {
        loop {
            reap_until_awaited_child();
            tokio::select! {
                _ = child_ended.recv() => {}
                () = AWAITED_CHILD_ENDED.notified() => {}
            }
        }
    })
}

/// Reaps orphans up to the first awaited child, which hides the zombies behind it. That child's task wakes the reaper
/// again after collecting it.
fn reap_until_awaited_child() {
    let registry = awaited();
    let peek = || waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT).ok()?.pid();
    while let Some(orphan) = peek().filter(|pid| !registry.contains_key(pid)) {
        let _ = waitpid(orphan, Some(WaitPidFlag::WNOHANG));
    }
}
