//! Saying that a step makes no progress, whichever step it is.

use std::{convert::Infallible, fs, sync::atomic::Ordering::Relaxed, time::Duration};

use ashlar_protocol::Waiting;
use tokio::time::{Instant, sleep};

use super::Worker;

/// Leaves time for the report to reach status within a minute.
pub const PATIENCE: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_secs(3);
/// An engine that is idle still logs, and answers the questions of its driver.
const IDLE_BYTES: u64 = 512 << 10;

#[derive(Clone, Copy, Default)]
struct Activity {
    /// To and from the store and the database.
    moved: u64,
    /// What the other processes of the pod have read and written.
    local: u64,
}

impl Activity {
    /// The second figure falls when a process ends.
    fn is_progress_since(self, earlier: Self) -> bool {
        self.moved != earlier.moved || self.local.abs_diff(earlier.local) > IDLE_BYTES
    }
}

/// From the text of `/proc/PID/io`.
fn bytes_of(text: &str) -> u64 {
    let counts = text.lines().filter_map(|line| line.strip_prefix("rchar: ").or(line.strip_prefix("wchar: ")));
    counts.filter_map(|count| count.parse::<u64>().ok()).sum()
}

fn local_bytes() -> u64 {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let others =
        processes.filter(|it| it.file_name().to_string_lossy().parse::<u32>().is_ok_and(|id| id != std::process::id()));
    others.filter_map(|it| fs::read_to_string(it.path().join("io")).ok()).map(|text| bytes_of(&text)).sum()
}

impl Worker {
    pub async fn report_stalls(&self, patience: Duration) -> Infallible {
        let mut last = Activity::default();
        let mut since = Instant::now();
        let mut said = None;
        loop {
            sleep(POLL).await;
            let now = Activity { moved: self.repository.progress(), local: local_bytes() };
            if now.is_progress_since(last) {
                last = now;
                since = Instant::now();
                let shown = self.context.watch_report().borrow().waiting.clone();
                if said.take().is_some_and(|said| Some(said) == shown) {
                    self.context.set_waiting(None);
                }
            } else if said.is_none() && since.elapsed() > patience {
                self.context.set_waiting(Some(self.stall(patience, now.local > 0)));
                said = self.context.watch_report().borrow().waiting.clone();
            }
        }
    }

    fn stall(&self, patience: Duration, has_programs: bool) -> Waiting {
        let pod = self.context.pod();
        let logs = |name: &str| format!("See `kubectl logs -n {} {name}`.", pod.namespace);
        let source = self.context.var("DP_TARGET_POD_NAME").filter(|_| self.awaits_database.load(Relaxed));
        let (cause, remedy) = match source {
            Some(source) => (format!("pod {source} has sent nothing"), logs(&source)),
            None if has_programs => ("its programs have read and written next to nothing".into(), logs(&pod.name)),
            None => ("the store has taken and given nothing".into(), "Check the store, and the way to it.".into()),
        };
        Waiting { message: format!("it makes no progress: {cause} for {} s", patience.as_secs()), remedy }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_chatter_of_an_idle_engine_is_no_progress() {
        let at = |moved, text| Activity { moved, local: bytes_of(text) };
        let earlier = at(5, "rchar: 9000000\nwchar: 1000\nsyscr: 10\n");
        assert!(!at(5, "rchar: 9004000\nwchar: 21000\nsyscr: 9000000\n").is_progress_since(earlier));
        assert!(at(6, "rchar: 9000000\nwchar: 1000\n").is_progress_since(earlier));
        assert!(at(5, "rchar: 9000000\nwchar: 2001000\n").is_progress_since(earlier));
        assert!(at(5, "").is_progress_since(earlier));
    }
}
