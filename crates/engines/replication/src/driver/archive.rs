//! Serving the worker that archives the log, and waiting for it before the log goes out of its reach.
//!
//! The worker asks for a mark, stores the log up to it, and asks again with the cursor that it has stored. That second
//! request is the proof that the first is in the archive. A request is held until the worker's period is over or a mark
//! is needed here, so a flush takes one round and no period.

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

use super::{Engine, Member, ReportedRole};

/// Leaves the engine half of the pod's grace period to stop in.
const STOP_TIME: Duration = Duration::from_secs(30);
/// Clients wait meanwhile, and the successor has the same log.
const STEP_DOWN_TIME: Duration = Duration::from_secs(2);
const CATCH_UP_TIME: Duration = Duration::from_secs(25);
/// A worker that has not asked for so long is gone, or cannot reach its store.
const ABSENT_AFTER: Duration = Duration::from_secs(15);
const MAX_OPEN_MARKS: usize = 8;

/// How far the archive has come. Each wait for it begins a round.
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
    /// The log is served although the pod may have no role any more.
    is_flushing: bool,
    have_writes_ended: bool,
    heard_at: Option<Instant>,
}

struct OpenMark {
    round: u64,
    mark: Mark,
    /// What the worker comes back with. Unknown until the log up to the mark has been sent.
    receipt: Option<Value>,
}

impl Progress {
    /// Returns the mark that a request with this cursor proves to be stored, if it was the last.
    fn hear(&self, since: Option<&Value>) -> Option<Mark> {
        let mut last = None;
        self.0.send_modify(|rounds| {
            rounds.heard_at = Some(Instant::now());
            if let Some(open) = rounds.open.iter().rfind(|open| since.is_some() && open.receipt.as_ref() == since) {
                rounds.stored = rounds.stored.max(open.round);
                last = Some(open.mark.clone()).filter(|mark| mark.is_last && rounds.have_writes_ended);
            }
        });
        last
    }

    fn note_mark(&self, round: u64, mark: &Mark, since: Option<Value>) {
        let receipt = match mark.advance {
            Advance::None => since,
            Advance::Contiguous => None,
            Advance::Gap => Some(mark.cursor.clone()),
        };
        self.0.send_modify(|rounds| {
            rounds.marked = rounds.marked.max(round);
            rounds.open.push_back(OpenMark { round, mark: mark.clone(), receipt });
            rounds.open.drain(..rounds.open.len().saturating_sub(MAX_OPEN_MARKS));
        });
    }

    fn note_log(&self, to: &Value, receipt: &Value) {
        self.0.send_modify(|rounds| {
            let sent = rounds.open.iter_mut().filter(|open| open.receipt.is_none() && open.mark.cursor == *to);
            sent.for_each(|open| open.receipt = Some(receipt.clone()));
        });
    }

    /// Resolves once the archive has all that was committed before the call.
    async fn catch_up(&self) {
        self.0.send_modify(|rounds| rounds.current += 1);
        let round = self.0.borrow().current;
        let _ = self.0.subscribe().wait_for(|rounds| rounds.stored >= round).await.map(drop);
    }

    fn has_worker(&self) -> bool {
        self.0.borrow().heard_at.is_some_and(|time| time.elapsed() < ABSENT_AFTER)
    }
}

/// New orders can drop a flush at any point.
struct Flush<'a>(&'a Progress);

impl Drop for Flush<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|rounds| (rounds.is_flushing, rounds.have_writes_ended) = (false, false));
    }
}

impl<E: Engine> Member<E> {
    fn is_source(&self) -> bool {
        self.archive.0.borrow().is_flushing || matches!(self.condition.borrow().shown_role(), ReportedRole::Primary(_))
    }

    fn is_archived(&self) -> bool {
        self.archive.has_worker() || self.context.configuration().is_some_and(|it| it.archived)
    }

    pub async fn give_mark(&self, since: Option<Value>, wait: Duration) -> Result<Mark> {
        ensure!(self.is_source(), "it is not the primary");
        if let Some(last) = self.archive.hear(since.as_ref()) {
            return Ok(Mark { advance: Advance::None, cursor: since.unwrap_or_default(), ..last });
        }
        let mut rounds = self.archive.0.subscribe();
        let _ = timeout(wait, async { rounds.wait_for(|it| it.current > it.marked).await.map(drop) }).await;
        ensure!(self.is_source(), "it is not the primary");
        let (round, is_last) = {
            let rounds = self.archive.0.borrow();
            (rounds.current, rounds.have_writes_ended)
        };
        let (time, cursor, advance) = self.engine.mark(since.clone().map(serde_json::from_value).transpose()?).await?;
        let is_stopping = self.context.is_stopping();
        let mark = Mark { time, cursor: json!(cursor), advance, has_waited: true, is_stopping, is_last };
        self.archive.note_mark(round, &mark, since);
        Ok(mark)
    }

    pub async fn give_log(&self, from: Value, to: Value, sink: &mut Sink<'_>) -> Result<Value> {
        ensure!(self.is_source(), "it is not the primary");
        let start = serde_json::from_value(from)?;
        let end = serde_json::from_value(to.clone())?;
        let receipt = json!(self.engine.send_log(start, end, sink).await?);
        self.archive.note_log(&to, &receipt);
        Ok(receipt)
    }

    /// A replica that was copied a moment ago lacks the log from before that, so the archive takes it from here.
    pub async fn await_archive(&self) {
        if self.is_archived() && timeout(CATCH_UP_TIME, self.archive.catch_up()).await.is_err() {
            tracing::warn!("the archive has not caught up within {CATCH_UP_TIME:?}; the switchover goes ahead");
        }
    }

    /// The successor may be stopping too, as when a namespace is deleted.
    pub async fn flush_before_step_down(&self) {
        if self.archive.has_worker() && self.engine.server().has_answered() {
            self.flush(STEP_DOWN_TIME).await;
        }
    }

    pub async fn flush_before_stop(&self) {
        if self.context.is_stopping() && self.is_source() && self.is_archived() {
            let remedy = "If this lasts, see the Backup that archives the log.";
            self.context.set_waiting(Some(waiting("it is stopping, once its last commits are archived", remedy)));
            self.flush(STOP_TIME).await;
        }
    }

    async fn flush(&self, patience: Duration) {
        let _flush = Flush(&self.archive);
        self.archive.0.send_modify(|rounds| rounds.is_flushing = true);
        let flushing = async {
            let ended = self.engine.end_writes().await;
            self.archive.0.send_modify(|rounds| rounds.have_writes_ended = ended.is_ok());
            // Most of the log is better than none of it.
            if self.engine.server().is_running() {
                self.archive.catch_up().await;
            }
            ended
        };
        match timeout(patience, flushing).await {
            Ok(Ok(())) => tracing::info!("writes have ended, and the archive has the log"),
            Ok(Err(error)) => tracing::warn!("the archive may lack the last commits: cannot end writes: {error:#}"),
            Err(_) => tracing::warn!("the archive has not taken the last commits within {patience:?}"),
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
        progress.note_mark(0, &mark(1, Advance::Gap), None);
        let mut wait = Box::pin(progress.catch_up());
        let mut is_over = || (&mut wait).now_or_never().is_some();
        assert!(!is_over());
        progress.hear(Some(&json!(1)));
        assert!(!is_over(), "that mark is from before");

        progress.note_mark(1, &mark(2, Advance::Contiguous), Some(json!(1)));
        progress.note_log(&json!(2), &json!(20));
        progress.hear(Some(&json!(1)));
        assert!(!is_over(), "the worker could not store the piece");
        progress.hear(Some(&json!(20)));
        assert!(is_over());
    }

    #[test]
    fn a_quiet_database_is_flushed_by_one_more_request() {
        let progress = Progress::default();
        let mut wait = Box::pin(progress.catch_up());
        assert!((&mut wait).now_or_never().is_none());
        progress.note_mark(1, &mark(7, Advance::None), Some(json!(5)));
        progress.hear(Some(&json!(5)));
        assert!(wait.now_or_never().is_some());
    }
}
