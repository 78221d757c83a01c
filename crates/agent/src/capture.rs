//! Running a program to its end and keeping a bounded part of what it prints.

use std::{
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::Context as _;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
};

use crate::Process;

/// Small enough that even with every byte escaped, two streams fit in one message.
pub(crate) const MAX_KEPT_BYTES: usize = 128 << 10;

/// A background child may hold the pipes open for ever, so after the exit they are read only for this long.
const DRAIN_TIME: Duration = Duration::from_millis(100);

/// A program's exit status and output. The last 128 KiB of each stream are kept.
#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The standard output, or an error with the exit status and what the program printed.
    pub fn checked(self) -> anyhow::Result<String> {
        let printed = if self.stderr.trim().is_empty() { &self.stdout } else { &self.stderr };
        anyhow::ensure!(
            self.status.success(),
            "{}",
            format!("{}: {printed}", self.status).trim_end().trim_end_matches(':')
        );
        Ok(self.stdout)
    }
}

/// Runs a program. When it exits, times out or is cancelled, every process that it started is killed.
pub async fn output(command: &mut Command, timeout: Duration) -> anyhow::Result<Output> {
    let mut process =
        Process::spawn_helper(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    let finished = tokio::time::timeout(timeout, Capture::default().finish(&mut process)).await;
    finished.ok().with_context(|| format!("timed out after {} s", timeout.as_secs()))
}

/// Runs `producer` with its output as the input of `consumer`. Returns what each has printed besides.
pub async fn pipe(producer: &mut Command, consumer: &mut Command) -> anyhow::Result<[Output; 2]> {
    let mut first = Process::spawn_helper(producer.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    let between = first.stdout.take().context("the program has no output")?.into_owned_fd()?;
    let mut second = Process::spawn_helper(consumer.stdin(between).stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    // The command holds the pipe open, so the producer would not notice that the consumer has ended.
    consumer.stdin(Stdio::null());
    let finish = async |process: &mut Process| Capture::default().finish(process).await;
    Ok(tokio::join!(finish(&mut first), finish(&mut second)).into())
}

/// A program's output so far. It lives outside the future that fills it, so that a timeout can still report it.
#[derive(Default)]
pub(crate) struct Capture {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

impl Capture {
    /// Reads whichever of the two pipes the process still has, until it exits.
    pub async fn finish(&mut self, process: &mut Process) -> Output {
        let mut stdout = process.stdout.take();
        let mut stderr = process.stderr.take();
        let reading =
            async { tokio::join!(read_tail(&mut stdout, &mut self.stdout), read_tail(&mut stderr, &mut self.stderr)) };
        let drained = async {
            process.wait().await;
            tokio::time::sleep(DRAIN_TIME).await;
        };
        tokio::select! {
            biased;
            _ = reading => {}
            () = drained => {}
        }
        discard(stdout);
        discard(stderr);
        Output { status: process.wait().await, stdout: self.stdout(), stderr: self.stderr() }
    }

    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        text(&self.stderr)
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

async fn read_tail(pipe: &mut Option<impl AsyncRead + Unpin>, kept: &mut Vec<u8>) {
    let Some(reader) = pipe else { return };
    while reader.read_buf(kept).await.is_ok_and(|length| length > 0) {
        kept.drain(..kept.len().saturating_sub(MAX_KEPT_BYTES));
    }
    *pipe = None;
}

/// Keeps reading a pipe in the background. Closing the pipe instead would end a background child with SIGPIPE.
fn discard(pipe: Option<impl AsyncRead + Unpin + Send + 'static>) {
    if let Some(mut pipe) = pipe {
        tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
    }
}
