//! The engine's process, and its last complaints.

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

pub const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The cause of a failure may be followed by many consequences.
const KEPT_COMPLAINTS: usize = 32;
const SHOWN_COMPLAINTS: usize = 3;
/// How many times its patience a stop may take while the disk is at work.
const STOP_EXTENSION: u32 = 30;
const STOP_CHECK_PERIOD: Duration = Duration::from_millis(500);
const MAX_LINE_BYTES: u64 = 8 << 10;

/// The part of a line of the log that tells of a fault in the engine, if any.
pub type ErrorFilter = fn(&str) -> Option<&str>;

pub struct Server {
    program: &'static str,
    data: PathBuf,
    sift: ErrorFilter,
    process: Shared<Option<Arc<Process>>>,
    complaints: Arc<Shared<VecDeque<String>>>,
    has_answered: Shared<bool>,
    /// How often in a row it has ended before it answered.
    pub failed_starts: Shared<u32>,
}

impl Server {
    pub fn new(program: &'static str, data: PathBuf, sift: ErrorFilter) -> Self {
        let (process, complaints, has_answered, failed_starts) = Default::default();
        Self { program, data, sift, process, complaints, has_answered, failed_starts }
    }

    fn running(&self) -> Option<Arc<Process>> {
        self.process.get().filter(|process| process.status().is_none())
    }

    pub fn is_running(&self) -> bool {
        self.running().is_some()
    }

    /// Whether the process that runs now has ever done so.
    pub fn has_answered(&self) -> bool {
        self.is_running() && self.has_answered.get()
    }

    pub fn spawn(&self, command: &mut Command) -> Result<()> {
        let mut process = Process::spawn(command.stdin(Stdio::null()).stderr(Stdio::piped()))?;
        self.forget_errors();
        tokio::spawn(relay(process.stderr.take(), self.sift, self.complaints.clone()));
        self.has_answered.set(false);
        self.process.set(Some(Arc::new(process)));
        Ok(())
    }

    /// Repeats `attempt` for as long as recovery takes.
    pub async fn wait_until_ready<F: Future<Output = Result<bool>>>(&self, attempt: impl Fn() -> F) -> Result<()> {
        let mut pause = POLL_INTERVAL;
        while !attempt().await? {
            if !self.is_running() {
                self.failed_starts.with(|count| *count += 1);
                anyhow::bail!("{} does not start: {}", self.program, self.last_words().await);
            }
            sleep(pause).await;
            pause = (pause + pause / 8).min(25 * POLL_INTERVAL);
        }
        self.failed_starts.set(0);
        self.has_answered.set(true);
        Ok(())
    }

    pub async fn ensure_running(&self) -> Result<()> {
        if !self.is_running() {
            anyhow::bail!("{} has ended: {}", self.program, self.last_words().await);
        }
        Ok(())
    }

    async fn last_words(&self) -> String {
        // They may still be in the pipe.
        sleep(POLL_INTERVAL).await;
        let status = self.process.get().and_then(|process| process.status()).map(|status| status.to_string());
        Some(self.recent_errors()).filter(|words| !words.is_empty()).or(status).unwrap_or_default()
    }

    /// For when all is well, so that they are not taken for the cause of the next trouble.
    pub fn forget_errors(&self) {
        self.complaints.set(VecDeque::new());
    }

    pub fn recent_errors(&self) -> String {
        let kept = Vec::from(self.complaints.get());
        kept[kept.len().saturating_sub(SHOWN_COMPLAINTS)..].join("; ")
    }

    pub fn has_logged(&self, is_meant: fn(&str) -> bool) -> bool {
        self.complaints.with(|kept| kept.iter().any(|complaint| is_meant(complaint)))
    }

    pub fn signal(&self, signal: Signal) {
        self.running().inspect(|process| process.signal(signal));
    }

    /// Never resolves while there is no process to end.
    pub async fn ended(&self) {
        match self.running() {
            Some(process) => drop(process.wait().await),
            None => std::future::pending().await,
        }
    }

    /// `patience` counts from its last use of the disk: a checkpoint that is cut short costs a recovery, or a whole copy.
    pub async fn stop(&self, signal: Signal, patience: Duration) {
        if let Some(process) = self.running() {
            process.signal(signal);
            let started = Instant::now();
            let mut last_use = Instant::now();
            let mut seen = None;
            while timeout(STOP_CHECK_PERIOD, process.wait()).await.is_err()
                && last_use.elapsed() < patience
                && started.elapsed() < patience.saturating_mul(STOP_EXTENSION)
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

    /// Returns once nothing is left of it. PostgreSQL's children have sessions of their own, and outlive their parent.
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

/// The bytes that a process has read from disk and written to it. None while it waits for the disk, as in `fsync`.
fn disk_traffic(process: Pid) -> Option<u64> {
    let read = |name: &str| fs::read_to_string(format!("/proc/{process}/{name}")).unwrap_or_default();
    let figures = read("io");
    let counts =
        figures.lines().filter_map(|line| line.strip_prefix("read_bytes: ").or(line.strip_prefix("write_bytes: ")));
    (!read("status").contains("State:\tD")).then(|| counts.filter_map(|count| count.parse::<u64>().ok()).sum())
}

/// Passes the log on to the pod's. What is kept of it has no times, since it goes into status.
async fn relay(log: Option<ChildStderr>, sift: ErrorFilter, complaints: Arc<Shared<VecDeque<String>>>) {
    let Some(mut log) = log.map(BufReader::new) else { return };
    let mut line = Vec::new();
    let mut out = tokio::io::stderr();
    while (&mut log).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.is_ok_and(|length| length > 0) {
        let text = String::from_utf8_lossy(&line);
        if let Some(complaint) = sift(&text).map(|words| words.trim().to_owned()) {
            complaints.with(|kept| {
                kept.retain(|old| *old != complaint);
                kept.push_back(complaint);
                kept.drain(..kept.len().saturating_sub(KEPT_COMPLAINTS));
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
