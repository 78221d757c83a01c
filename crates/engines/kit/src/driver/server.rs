//! The engine's process: starting it, stopping it, and keeping the last errors of its log.

use std::{collections::VecDeque, fs, path::PathBuf, process::Stdio, sync::Arc, time::Duration};

use anyhow::Result;
use ashlar_agent::{Process, Signal};
use nix::{sys::signal::kill, unistd::Pid};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{ChildStderr, Command},
    time::{Instant, sleep, timeout},
};

use super::Shared;

/// How often a driver checks for a local change that it is waiting for.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The cause of a failure may be followed by many consequences, so more errors are kept than shown.
const KEPT_ERRORS: usize = 32;
const SHOWN_ERRORS: usize = 3;
/// A stop may take this many times its timeout while the engine is using the disk.
const STOP_EXTENSION: u32 = 30;
const STOP_CHECK_PERIOD: Duration = Duration::from_millis(500);
const MAX_LINE_BYTES: u64 = 8 << 10;

/// Returns the part of a log line that reports an error of the engine, if the line has one.
pub type ErrorFilter = fn(&str) -> Option<&str>;

/// An engine's main process and its children.
pub struct Server {
    program: &'static str,
    data: PathBuf,
    filter: ErrorFilter,
    process: Shared<Option<Arc<Process>>>,
    errors: Arc<Shared<VecDeque<String>>>,
    has_answered: Shared<bool>,
    /// How many times in a row the process has ended before it answered.
    pub failed_starts: Shared<u32>,
}

impl Server {
    /// The engine's processes are those named `program` whose working directory is `data`.
    pub fn new(program: &'static str, data: PathBuf, filter: ErrorFilter) -> Self {
        let (process, errors, has_answered, failed_starts) = Default::default();
        Self { program, data, filter, process, errors, has_answered, failed_starts }
    }

    fn running(&self) -> Option<Arc<Process>> {
        self.process.get().filter(|process| process.status().is_none())
    }

    pub fn is_running(&self) -> bool {
        self.running().is_some()
    }

    /// Whether the process that runs now has passed [`Self::wait_until_ready`].
    pub fn has_answered(&self) -> bool {
        self.is_running() && self.has_answered.get()
    }

    pub fn spawn(&self, command: &mut Command) -> Result<()> {
        let mut process = Process::spawn(command.stdin(Stdio::null()).stderr(Stdio::piped()))?;
        self.forget_errors();
        tokio::spawn(forward_log(process.stderr.take(), self.filter, self.errors.clone()));
        self.has_answered.set(false);
        self.process.set(Some(Arc::new(process)));
        Ok(())
    }

    /// Repeats `attempt` until it returns true. There is no timeout, because a crash recovery can take any time.
    pub async fn wait_until_ready<F: Future<Output = Result<bool>>>(&self, attempt: impl Fn() -> F) -> Result<()> {
        let mut pause = POLL_INTERVAL;
        while !attempt().await? {
            if !self.is_running() {
                self.failed_starts.with(|count| *count += 1);
                anyhow::bail!("{} does not start: {}", self.program, self.exit_cause().await);
            }
            sleep(pause).await;
            pause = (pause + pause / 8).min(25 * POLL_INTERVAL);
        }
        self.failed_starts.set(0);
        self.has_answered.set(true);
        Ok(())
    }

    /// Fails with the cause if the process has ended.
    pub async fn ensure_running(&self) -> Result<()> {
        if !self.is_running() {
            anyhow::bail!("{} has ended: {}", self.program, self.exit_cause().await);
        }
        Ok(())
    }

    async fn exit_cause(&self) -> String {
        // The last lines of the log may still be in the pipe.
        sleep(POLL_INTERVAL).await;
        let status = self.process.get().and_then(|process| process.status()).map(|status| status.to_string());
        Some(self.recent_errors()).filter(|words| !words.is_empty()).or(status).unwrap_or_default()
    }

    /// Call this when the engine is healthy, so that old errors are not taken for the cause of the next failure.
    pub fn forget_errors(&self) {
        self.errors.set(VecDeque::new());
    }

    /// The last few errors of the log, joined for a message.
    pub fn recent_errors(&self) -> String {
        let kept = Vec::from(self.errors.get());
        kept[kept.len().saturating_sub(SHOWN_ERRORS)..].join("; ")
    }

    /// Whether any of the kept errors matches.
    pub fn has_logged(&self, matches: fn(&str) -> bool) -> bool {
        self.errors.with(|kept| kept.iter().any(|error| matches(error)))
    }

    pub fn signal(&self, signal: Signal) {
        self.running().inspect(|process| process.signal(signal));
    }

    /// Resolves when the process ends, and never if none is running.
    pub async fn ended(&self) {
        match self.running() {
            Some(process) => drop(process.wait().await),
            None => std::future::pending().await,
        }
    }

    /// Sends the signal, and kills the engine if it does not end. `idle_timeout` counts from the engine's last use of
    /// the disk, because an interrupted checkpoint costs a crash recovery or a new clone.
    pub async fn stop(&self, signal: Signal, idle_timeout: Duration) {
        if let Some(process) = self.running() {
            process.signal(signal);
            let started = Instant::now();
            let mut last_use = Instant::now();
            let mut seen = None;
            while timeout(STOP_CHECK_PERIOD, process.wait()).await.is_err()
                && last_use.elapsed() < idle_timeout
                && started.elapsed() < idle_timeout.saturating_mul(STOP_EXTENSION)
            {
                let traffic: Option<u64> = self.processes().map(disk_traffic).sum();
                if std::mem::replace(&mut seen, traffic) != traffic || traffic.is_none() {
                    last_use = Instant::now();
                }
            }
        }
        self.kill().await;
    }

    fn processes(&self) -> impl Iterator<Item = Pid> {
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten().filter(|entry| {
            fs::read_link(entry.path().join("cwd")).is_ok_and(|folder| folder == self.data)
                && fs::read_to_string(entry.path().join("comm")).is_ok_and(|name| name.trim() == self.program)
        });
        processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw)
    }

    /// Returns once no process of the engine is left. PostgreSQL's children have sessions of their own, and outlive
    /// their parent.
    pub async fn kill(&self) {
        loop {
            self.signal(Signal::SIGKILL);
            if self.processes().filter(|id| kill(*id, Signal::SIGKILL).is_ok()).count() == 0 && !self.is_running() {
                return;
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// The bytes that a process has read from disk and written to it. `None` while it waits for the disk, as in `fsync`.
fn disk_traffic(process: Pid) -> Option<u64> {
    let read = |name: &str| fs::read_to_string(format!("/proc/{process}/{name}")).unwrap_or_default();
    let figures = read("io");
    let counts =
        figures.lines().filter_map(|line| line.strip_prefix("read_bytes: ").or(line.strip_prefix("write_bytes: ")));
    (!read("status").contains("State:\tD")).then(|| counts.filter_map(|count| count.parse::<u64>().ok()).sum())
}

/// Copies the engine's log to the pod's, and keeps its errors. They go into status, so `filter` must drop timestamps.
async fn forward_log(log: Option<ChildStderr>, filter: ErrorFilter, errors: Arc<Shared<VecDeque<String>>>) {
    let Some(mut log) = log.map(BufReader::new) else { return };
    let mut line = Vec::new();
    let mut out = tokio::io::stderr();
    while (&mut log).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.is_ok_and(|length| length > 0) {
        let text = String::from_utf8_lossy(&line);
        if let Some(error) = filter(&text).map(|words| words.trim().to_owned()) {
            errors.with(|kept| {
                kept.retain(|old| *old != error);
                kept.push_back(error);
                kept.drain(..kept.len().saturating_sub(KEPT_ERRORS));
            });
        }
        let _ = out.write_all(&line).await;
        line.clear();
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    /// Whether a script that ignores the signal gets to its end.
    async fn finishes(step: &str) -> bool {
        // The temporary folder may be in memory, which counts as no disk.
        let folder = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let server = Server::new("sh", folder.path().canonicalize().unwrap(), |_| None);
        let script = format!("for i in $(seq 40); do {step}; sleep 0.1; done; : >done");
        server.spawn(Command::new("sh").args(["-c", &script]).current_dir(folder.path())).unwrap();
        server.stop(Signal::SIGCONT, Duration::from_secs(2)).await;
        folder.path().join("done").exists()
    }

    #[tokio::test]
    async fn a_stop_waits_for_as_long_as_the_disk_is_written() {
        assert_eq!(tokio::join!(finishes("echo data >file$i"), finishes("sleep 1")), (true, false));
    }
}
