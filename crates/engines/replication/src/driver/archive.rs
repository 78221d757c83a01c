//! Serves the worker that archives the WAL or binlog, and lets it catch up before a switchover or a stop.
//!
//! The worker asks for a mark (the current end of the log), stores the log up to it, and asks again with the cursor
//! that it has stored. The second request confirms that the first mark is in the archive. A request is held until the
//! worker's period is over or the driver needs a mark, so a flush takes one round trip and not a whole period.

use std::{collections::VecDeque, time::Duration};

use anyhow::{Result, ensure};
use ashlar_agent::Sink;
use ashlar_engine_kit::driver::waiting;
use ashlar_protocol::backup::{Advance, Mark};
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{Engine, ReplicationDriver, ReportedRole};

/// Leaves the engine half of the pod's grace period to stop in.
const STOP_TIME: Duration = Duration::from_secs(30);
/// Short, because clients wait meanwhile and the next primary has the same log.
const STEP_DOWN_TIME: Duration = Duration::from_secs(2);
const CATCH_UP_TIME: Duration = Duration::from_secs(25);
/// A worker that has not asked for so long is gone, or cannot reach its store.
const ABSENT_AFTER: Duration = Duration::from_secs(15);
const MAX_OPEN_MARKS: usize = 8;

/// How far the archive has come. Each wait for the archive begins a new round.
#[derive(Default)]
pub struct Progress(watch::Sender<Rounds>);

#[derive(Default)]
struct Rounds {
    current: u64,
    /// The latest round in which a mark was taken.
    marked: u64,
    /// The latest round with a mark that is in the archive.
    stored: u64,
    open: VecDeque<OpenMark>,
    /// While this is set, the log is served even if the pod has lost its role.
    is_flushing: bool,
    writes_ended: bool,
    last_request_at: Option<Instant>,
}

/// A mark that the worker has been given, and may yet confirm.
struct OpenMark {
    round: u64,
    mark: Mark,
    /// The cursor by which the worker confirms the mark. None until the log up to the mark has been sent.
    stored_cursor: Option<Value>,
}

impl Progress {
    /// Records that the worker has stored the log up to `since`. Returns the mark that this confirms, if no commit can
    /// follow that mark.
    fn record_request(&self, since: Option<&Value>) -> Option<Mark> {
        let mut last = None;
        self.0.send_modify(|rounds| {
            rounds.last_request_at = Some(Instant::now());
            if let Some(open) = rounds.open.iter().rfind(|open| since.is_some() && open.stored_cursor.as_ref() == since)
            {
                rounds.stored = rounds.stored.max(open.round);
                last = Some(open.mark.clone()).filter(|mark| mark.is_last && rounds.writes_ended);
            }
        });
        last
    }

    fn record_mark(&self, round: u64, mark: &Mark, since: Option<Value>) {
        let stored_cursor = match mark.advance {
            Advance::None => since,
            Advance::Contiguous => None,
            Advance::Gap => Some(mark.cursor.clone()),
        };
        self.0.send_modify(|rounds| {
            rounds.marked = rounds.marked.max(round);
            rounds.open.push_back(OpenMark { round, mark: mark.clone(), stored_cursor });
            rounds.open.drain(..rounds.open.len().saturating_sub(MAX_OPEN_MARKS));
        });
    }

    fn record_log_sent(&self, to: &Value, stored_cursor: &Value) {
        self.0.send_modify(|rounds| {
            for open in rounds.open.iter_mut().filter(|open| open.stored_cursor.is_none() && open.mark.cursor == *to) {
                open.stored_cursor = Some(stored_cursor.clone());
            }
        });
    }

    /// Resolves once the archive has all that was committed before the call.
    async fn catch_up(&self) {
        self.0.send_modify(|rounds| rounds.current += 1);
        let round = self.0.borrow().current;
        let _ = self.0.subscribe().wait_for(|rounds| rounds.stored >= round).await.map(drop);
    }

    fn has_worker(&self) -> bool {
        self.0.borrow().last_request_at.is_some_and(|time| time.elapsed() < ABSENT_AFTER)
    }
}

/// Resets the flags of a flush, which a new desired role can cancel at any point.
struct FlushGuard<'a>(&'a Progress);

impl Drop for FlushGuard<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|rounds| {
            rounds.is_flushing = false;
            rounds.writes_ended = false;
        });
    }
}

impl<E: Engine> ReplicationDriver<E> {
    fn serves_log(&self) -> bool {
        self.archive.0.borrow().is_flushing || matches!(self.status.borrow().reported_role(), ReportedRole::Primary(_))
    }

    fn is_archived(&self) -> bool {
        self.archive.has_worker() || self.context.configuration().is_some_and(|configuration| configuration.archived)
    }

    pub async fn serve_mark(&self, since: Option<Value>, wait: Duration) -> Result<Mark> {
        ensure!(self.serves_log(), "it is not the primary");
        if let Some(last) = self.archive.record_request(since.as_ref()) {
            return Ok(Mark { advance: Advance::None, cursor: since.unwrap_or_default(), ..last });
        }
        let mut rounds = self.archive.0.subscribe();
        let _ = timeout(wait, async { rounds.wait_for(|rounds| rounds.current > rounds.marked).await.map(drop) }).await;
        ensure!(self.serves_log(), "it is not the primary");
        let (round, is_last) = {
            let rounds = self.archive.0.borrow();
            (rounds.current, rounds.writes_ended)
        };
        let (time, cursor, advance) = self.engine.mark(since.clone().map(serde_json::from_value).transpose()?).await?;
        let is_stopping = self.context.is_stopping();
        let mark = Mark { time, cursor: json!(cursor), advance, has_waited: true, is_stopping, is_last };
        self.archive.record_mark(round, &mark, since);
        Ok(mark)
    }

    pub async fn serve_log(&self, from: Value, to: Value, sink: &mut Sink<'_>) -> Result<Value> {
        ensure!(self.serves_log(), "it is not the primary");
        let start = serde_json::from_value(from)?;
        let end = serde_json::from_value(to.clone())?;
        let stored_cursor = json!(self.engine.send_log(start, end, sink).await?);
        self.archive.record_log_sent(&to, &stored_cursor);
        Ok(stored_cursor)
    }

    /// Lets the archive catch up before a switchover, because a replica that was just cloned lacks the earlier log.
    pub async fn await_archive(&self) {
        if self.is_archived() && timeout(CATCH_UP_TIME, self.archive.catch_up()).await.is_err() {
            tracing::warn!("the archive has not caught up within {CATCH_UP_TIME:?}; the switchover goes ahead");
        }
    }

    /// Flushes on this primary, because the next one may be stopping too, as when a namespace is deleted.
    pub async fn flush_before_step_down(&self) {
        if self.archive.has_worker() && self.engine.server().has_answered() {
            self.flush(STEP_DOWN_TIME).await;
        }
    }

    pub async fn flush_before_stop(&self) {
        if self.context.is_stopping() && self.serves_log() && self.is_archived() {
            let remedy = "If this lasts, see the Backup that archives the log.";
            self.context.set_waiting(Some(waiting("it is stopping, once its last commits are archived", remedy)));
            self.flush(STOP_TIME).await;
        }
    }

    /// Ends writes, and waits until the archive has the last commit.
    async fn flush(&self, time_limit: Duration) {
        let _flush = FlushGuard(&self.archive);
        self.archive.0.send_modify(|rounds| rounds.is_flushing = true);
        let flushing = async {
            let ended = self.engine.end_writes().await;
            self.archive.0.send_modify(|rounds| rounds.writes_ended = ended.is_ok());
            // If writes could not be ended, archiving most of the log is still better than none.
            if self.engine.server().is_running() {
                self.archive.catch_up().await;
            }
            ended
        };
        match timeout(time_limit, flushing).await {
            Ok(Ok(())) => tracing::info!("writes have ended, and the archive has the log"),
            Ok(Err(error)) => tracing::warn!("the archive may lack the last commits: cannot end writes: {error:#}"),
            Err(_) => tracing::warn!("the archive has not taken the last commits within {time_limit:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn mark(cursor: u64, advance: Advance) -> Mark {
        let time = jiff::Timestamp::UNIX_EPOCH;
        Mark { time, cursor: json!(cursor), advance, has_waited: true, is_stopping: false, is_last: false }
    }

    #[test]
    fn a_wait_ends_only_when_a_mark_taken_after_its_start_is_stored() {
        let progress = Progress::default();
        progress.record_mark(0, &mark(1, Advance::Gap), None);
        let mut wait = Box::pin(progress.catch_up());
        let mut is_over = || (&mut wait).now_or_never().is_some();
        assert!(!is_over());
        progress.record_request(Some(&json!(1)));
        assert!(!is_over(), "that mark is from before");

        progress.record_mark(1, &mark(2, Advance::Contiguous), Some(json!(1)));
        progress.record_log_sent(&json!(2), &json!(20));
        progress.record_request(Some(&json!(1)));
        assert!(!is_over(), "the worker could not store the piece");
        progress.record_request(Some(&json!(20)));
        assert!(is_over());
    }

    #[test]
    fn a_quiet_database_is_flushed_by_one_more_request() {
        let progress = Progress::default();
        let mut wait = Box::pin(progress.catch_up());
        assert!((&mut wait).now_or_never().is_none());
        progress.record_mark(1, &mark(7, Advance::None), Some(json!(5)));
        progress.record_request(Some(&json!(5)));
        assert!(wait.now_or_never().is_some());
    }
}
