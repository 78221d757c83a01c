//! Measures workers from the host.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

/// The peak memory, in MiB, of the workers that run this task.
fn peak_mebibytes(task: &str) -> Option<u64> {
    let processes = std::fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path());
    let read = |path: std::path::PathBuf| std::fs::read_to_string(path).unwrap_or_default();
    let workers = processes.filter(|it| read(it.join("cmdline")).contains(&format!("ashlar-agent\0worker\0{task}\0")));
    let peak = |status: String| status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok();
    workers.filter_map(|it| peak(read(it.join("status")))).max().map(|kibibytes| kibibytes >> 10)
}

/// Returns how long a worker ran this task during `work`, and its peak memory in MiB.
pub async fn watch_worker<T>(task: &str, work: impl Future<Output = Result<T>>) -> Result<(Duration, u64)> {
    let mut seen = Vec::new();
    let watching = async {
        loop {
            seen.extend(peak_mebibytes(task).map(|peak| (Instant::now(), peak)));
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        result = work => result?,
        never = watching => never,
    };
    let ((first, _), (last, _)) = seen.first().zip(seen.last()).context("no worker was seen")?;
    Ok((*last - *first, seen.iter().map(|(_, peak)| *peak).max().unwrap_or_default()))
}
