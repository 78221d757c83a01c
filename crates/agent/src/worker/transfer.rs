//! Reports how many bytes a backup or a restore has moved.

use std::{convert::Infallible, time::Duration};

use ashlar_protocol::backup::{Transfer, WorkerReport};
use tokio::time::{Instant, sleep};

use super::Worker;

/// Each report costs a status write. A long transfer is reported less often.
const MIN_PERIOD: Duration = Duration::from_secs(2);
const MAX_PERIOD: Duration = Duration::from_secs(30);
const PERIODS_PER_ELAPSED: u32 = 10;

impl Worker {
    /// A transfer that stands still is reported once, with a rate of zero.
    pub async fn report_transfer(&self, total: Option<u64>, moved: impl Fn() -> u64) -> Infallible {
        let began = Instant::now();
        let mut last = moved();
        loop {
            let period = (began.elapsed() / PERIODS_PER_ELAPSED).clamp(MIN_PERIOD, MAX_PERIOD);
            sleep(period).await;
            let bytes = moved();
            let bytes_per_second = ((bytes - std::mem::replace(&mut last, bytes)) as f64 / period.as_secs_f64()) as u64;
            let total_bytes = total.map(|total| total.max(bytes));
            self.report(WorkerReport::Transfer(Transfer { bytes, total_bytes, bytes_per_second }));
        }
    }
}
