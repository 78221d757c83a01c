//! A machine's first process: starts its daemons, restarts those that end, reaps orphans and bounds the logs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::{home, process};

/// Where a machine sees its part of the sandbox's transient folder.
pub const REPORTS: &str = "/var/sandbox";
pub const FAILURE: &str = "failure";
pub const TICK: Duration = Duration::from_millis(200);

const RESTART_DELAY: Duration = Duration::from_secs(1);
/// A daemon that lasts this long counts as healthy.
const HEALTHY_AFTER: Duration = Duration::from_secs(20);
const FAILURES_TO_REPORT: u32 = 5;
const LOG_LIMIT: u64 = 8 << 20;

static STOP: AtomicBool = AtomicBool::new(false);

/// Shows whether the process has received SIGTERM.
pub struct StopSignal(());

impl StopSignal {
    pub fn listen() -> Result<Self> {
        extern "C" fn on_terminate(_: i32) {
            STOP.store(true, Ordering::Relaxed);
        }
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal(Signal::SIGTERM, SigHandler::Handler(on_terminate)) }?;
        Ok(Self(()))
    }

    fn received(&self) -> bool {
        STOP.load(Ordering::Relaxed)
    }
}

/// A program that is restarted whenever it ends.
pub struct Daemon {
    program: &'static str,
    arguments: Vec<String>,
    /// Delays the start until the daemon's dependencies are up. A failed start would cost a long back-off.
    may_start: fn() -> bool,
    pid: Option<Pid>,
    /// When the daemon last started or ended.
    changed: Option<Instant>,
    failures: u32,
}

impl Daemon {
    /// `arguments` are separated by white space.
    pub fn new(program: &'static str, arguments: &str) -> Self {
        let arguments = arguments.split_whitespace().map(String::from).collect();
        Self { program, arguments, may_start: || true, pid: None, changed: None, failures: 0 }
    }

    /// Makes the daemon wait until `may_start` returns true.
    pub fn after(self, may_start: fn() -> bool) -> Self {
        Self { may_start, ..self }
    }

    fn log(&self) -> PathBuf {
        format!("/var/log/{}.log", self.program).into()
    }

    fn unchanged_for(&self, time: Duration) -> bool {
        self.changed.is_none_or(|changed| changed.elapsed() >= time)
    }

    fn start(&mut self) -> Result<()> {
        let log = home::open_log(&self.log())?;
        let mut command = process::program(self.program, Vec::new());
        command.args(&self.arguments).current_dir(super::CONFIGURATION);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let child = command.spawn().with_context(|| format!("cannot start {}", self.program))?;
        self.pid = Some(Pid::from_raw(child.id().try_into()?));
        self.changed = Some(Instant::now());
        Ok(())
    }

    /// Restarts the daemon if it has ended, and rotates its log.
    fn tick(&mut self, ended: &[Pid]) -> Result<()> {
        if self.pid.is_some() && self.unchanged_for(HEALTHY_AFTER) {
            self.failures = 0;
        }
        if self.pid.take_if(|pid| ended.contains(pid)).is_some() {
            self.changed = Some(Instant::now());
            self.failures += 1;
        }
        if self.pid.is_none() && self.unchanged_for(RESTART_DELAY * self.failures.min(10)) && (self.may_start)() {
            self.start()?;
        }
        let log = self.log();
        if fs::metadata(&log).is_ok_and(|file| file.len() > LOG_LIMIT) {
            // On a full disk the copy fails, and emptying the log is still right.
            let _ = fs::copy(&log, log.with_extension("old.log"));
            fs::File::create(&log)?;
        }
        Ok(())
    }
}

/// Keeps the daemons running until the stop signal, then kills them. Their child processes keep running.
pub fn supervise(mut daemons: Vec<Daemon>, stop: &StopSignal) -> Result<()> {
    let report = Path::new(REPORTS).join(FAILURE);
    // No daemon has this name, so the first iteration removes a report that an earlier start has left.
    let mut reported = Some("an earlier start");
    while !stop.received() {
        let ended = reap();
        daemons.iter_mut().try_for_each(|daemon| daemon.tick(&ended))?;
        let failing = daemons.iter().find(|daemon| daemon.failures >= FAILURES_TO_REPORT);
        if failing.map(|daemon| daemon.program) != reported {
            reported = failing.map(|daemon| daemon.program);
            // The report only explains a failure; being unable to write it must not cause one.
            let _ = match failing {
                Some(daemon) => {
                    fs::write(&report, format!("{} keeps failing: {}", daemon.program, home::last_line(&daemon.log())))
                }
                None => fs::remove_file(&report),
            };
        }
        sleep(TICK);
    }
    for pid in daemons.iter().filter_map(|daemon| daemon.pid) {
        let _ = kill(pid, Signal::SIGKILL);
    }
    Ok(())
}

/// Collects the child processes that have ended, without blocking.
pub fn reap() -> Vec<Pid> {
    std::iter::from_fn(|| waitpid(None, Some(WaitPidFlag::WNOHANG)).ok()?.pid()).collect()
}
