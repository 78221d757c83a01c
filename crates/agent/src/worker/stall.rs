//! Reporting that a step of a backup or a restore makes no progress.

use std::{convert::Infallible, fs, sync::atomic::Ordering::Relaxed, time::Duration};

use ashlar_protocol::Waiting;
use tokio::time::{Instant, sleep};

use super::Worker;

/// How long a step may make no progress. This leaves time for the report to reach the status within a minute.
pub const TIMEOUT: Duration = Duration::from_secs(45);
const POLL_INTERVAL: Duration = Duration::from_secs(3);
/// Local I/O up to this size is not progress: an idle engine still logs, and answers its driver's queries.
const IDLE_BYTES: u64 = 512 << 10;

#[derive(Clone, Copy, Default)]
struct Activity {
    /// The bytes moved to and from the store and the database.
    moved: u64,
    /// The bytes that the other processes of the pod have read and written.
    local: u64,
}

impl Activity {
    /// Any change counts, because `local` falls when a process exits.
    fn is_progress_since(self, earlier: Self) -> bool {
        self.moved != earlier.moved || self.local.abs_diff(earlier.local) > IDLE_BYTES
    }
}

/// The bytes read and written, from the text of `/proc/PID/io`.
fn bytes_of(text: &str) -> u64 {
    let counts = text.lines().filter_map(|line| line.strip_prefix("rchar: ").or(line.strip_prefix("wchar: ")));
    counts.filter_map(|count| count.parse::<u64>().ok()).sum()
}

fn local_bytes() -> u64 {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let others = processes
        .filter(|entry| entry.file_name().to_string_lossy().parse::<u32>().is_ok_and(|id| id != std::process::id()));
    others.filter_map(|entry| fs::read_to_string(entry.path().join("io")).ok()).map(|text| bytes_of(&text)).sum()
}

impl Worker {
    pub async fn report_stalls(&self, timeout: Duration) -> Infallible {
        let mut last = Activity::default();
        let mut since = Instant::now();
        let mut reported = None;
        loop {
            sleep(POLL_INTERVAL).await;
            let now = Activity { moved: self.repository.progress(), local: local_bytes() };
            if now.is_progress_since(last) {
                last = now;
                since = Instant::now();
                let shown = self.context.watch_report().borrow().waiting.clone();
                if reported.take().is_some_and(|reported| Some(reported) == shown) {
                    self.context.set_waiting(None);
                }
            } else if reported.is_none() && since.elapsed() > timeout {
                self.context.set_waiting(Some(self.stall(timeout, now.local > 0)));
                reported = self.context.watch_report().borrow().waiting.clone();
            }
        }
    }

    fn stall(&self, timeout: Duration, has_programs: bool) -> Waiting {
        let pod = self.context.pod();
        let logs = |name: &str| format!("See `kubectl logs -n {} {name}`.", pod.namespace);
        let source = self.context.var("DP_TARGET_POD_NAME").filter(|_| self.awaits_database.load(Relaxed));
        let (cause, remedy) = match source {
            Some(source) => (format!("pod {source} has sent nothing"), logs(&source)),
            None if has_programs => ("its programs have read and written next to nothing".into(), logs(&pod.name)),
            None => ("the store has taken and given nothing".into(), "Check the store, and the way to it.".into()),
        };
        Waiting { message: format!("it makes no progress: {cause} for {} s", timeout.as_secs()), remedy }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_io_of_an_idle_engine_is_no_progress() {
        let at = |moved, text| Activity { moved, local: bytes_of(text) };
        let earlier = at(5, "rchar: 9000000\nwchar: 1000\nsyscr: 10\n");
        assert!(!at(5, "rchar: 9004000\nwchar: 21000\nsyscr: 9000000\n").is_progress_since(earlier));
        assert!(at(6, "rchar: 9000000\nwchar: 1000\n").is_progress_since(earlier));
        assert!(at(5, "rchar: 9000000\nwchar: 2001000\n").is_progress_since(earlier));
        assert!(at(5, "").is_progress_since(earlier));
    }
}
