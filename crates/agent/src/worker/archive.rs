//! Storing a database's log, piece by piece, for as long as the pod runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use ashlar_protocol::{
    Waiting,
    backup::{Advance, Archive, Extract, Mark, Span, WorkerReport, env},
};
use jiff::Timestamp;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    Worker,
    index::{INDEX_FILE, Index, Piece, Run},
};
use crate::server;

/// Holds the UID of the pod that may write the archive.
const WRITER_FILE: &str = "ashlar-writer.json";
const DEFAULT_PERIOD: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(3);
/// Beyond the period.
const MARK_TIME: Duration = Duration::from_secs(60);
/// When a namespace is deleted, another kubelet may be this much later in telling the database's pod to stop.
const NOTICE_TIME: Duration = Duration::from_secs(8);
/// For the operator to hear the last report.
const FAREWELL: Duration = Duration::from_secs(1);
/// A listing gives 1,000 names at a time, so a long archive costs one request more in ten seconds.
const LISTING_PERIOD_PER_PIECE: Duration = Duration::from_millis(10);
const MIN_LISTING_PERIOD: Duration = Duration::from_secs(30);
/// A gap makes older pieces look useless, so none is removed until the gap has lasted so long.
const MISSING_PATIENCE: Duration = Duration::from_secs(3600);
/// After a piece of this size the next is fetched at once, before the engine can drop it.
const LARGE_PIECE_BYTES: u64 = 4 << 20;

/// Another worker has taken over, since this one's node was taken for lost.
#[derive(Debug)]
struct Replaced;

impl std::fmt::Display for Replaced {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("another worker has taken over the archive")
    }
}

/// What this worker knows of the archive. The index counts only pieces that were stored, so it outlasts any fault.
#[derive(Default)]
struct Position {
    index: Index,
    pieces: Vec<Piece>,
    /// The times of the pieces that this worker has stored, by number.
    own: BTreeMap<u64, Timestamp>,
    /// When, and for which retention, the pieces were last listed. None while the store may differ from the index.
    listed: Option<(Instant, Option<Timestamp>)>,
    missing_since: Option<Instant>,
    is_flushed: bool,
}

impl Position {
    fn summary(&self) -> Archive {
        Archive { is_flushed: self.is_flushed, ..self.index.held(&self.pieces).summary() }
    }

    /// Takes in a listing, and returns the pieces to remove: those that are too old, and those that no index has counted.
    fn review(&mut self, mut pieces: Vec<Piece>, kept_from: Option<Timestamp>) -> Vec<Piece> {
        // One piece can be stored without its index. With more, the index is an old copy, and they are not ours to judge.
        if let Some(last) = pieces.last().filter(|last| last.number > self.index.next()) {
            self.index.begin_run(last.time, last.number + 1);
            self.index.cursor = None;
        }
        let next = self.index.next();
        // A predecessor may have stored a piece of the same number. It goes only if this worker's is there in its place.
        let is_own =
            |it: &Piece| self.own.get(&it.number).is_some_and(|time| time.as_microsecond() == it.time.as_microsecond());
        let present = BTreeSet::from_iter(pieces.iter().filter(|it| is_own(it)).map(|it| it.number));
        let is_stray = |it: &mut Piece| it.number >= next || (present.contains(&it.number) && !is_own(it));
        let mut doomed = Vec::from_iter(pieces.extract_if(.., is_stray));
        let is_whole = self.index.held(&pieces).runs == self.index.runs;
        self.missing_since = (!is_whole).then(|| self.missing_since.unwrap_or_else(Instant::now));
        let kept_from = kept_from.filter(|_| self.missing_since.is_none_or(|time| time.elapsed() > MISSING_PATIENCE));
        doomed.extend(self.index.trim(&mut pieces, kept_from));
        self.own = self.own.split_off(&self.index.runs.first().map_or(0, |run| run.first));
        self.pieces = pieces;
        doomed
    }
}

impl Worker {
    pub fn archive_period(&self) -> Duration {
        let seconds = self.context.var(env::ARCHIVE_INTERVAL).and_then(|it| it.trim_end_matches('s').parse().ok());
        seconds.map_or(DEFAULT_PERIOD, |seconds: u16| Duration::from_secs(seconds.into())).max(RETRY)
    }

    /// Once its pod is to stop, it takes one more piece. If the database's pod is stopping too, it stays for the last.
    pub async fn archive(&self) -> Result<()> {
        let _tasks = server::listen(&self.context, None).await?;
        let period = self.archive_period();
        let mut position = None;
        let mut wait = Duration::ZERO;
        let mut is_source_stopping = false;
        loop {
            let began = Instant::now();
            let is_leaving = self.context.is_stopping();
            let patience = if is_leaving { NOTICE_TIME } else { wait };
            let was_flushed = position.as_ref().is_some_and(|it: &Position| it.is_flushed);
            let pause = match self.archive_once(&mut position, patience).await {
                Ok(None) => continue,
                Ok(Some((mark, bytes))) => {
                    self.context.set_waiting(None);
                    is_source_stopping = mark.is_stopping && !(was_flushed && mark.is_last);
                    wait = if bytes < LARGE_PIECE_BYTES { period } else { Duration::ZERO };
                    match mark.has_waited {
                        true if was_flushed && mark.is_last => RETRY,
                        true => Duration::ZERO,
                        false => wait,
                    }
                }
                Err(error) if error.is::<Replaced>() => return Err(error),
                Err(error) => {
                    wait = Duration::ZERO;
                    is_source_stopping &= !was_flushed;
                    let message = format!("the log is not being archived: {}", ashlar_repository::describe(&error));
                    let remedy = "Remove the cause. It is tried again.".into();
                    self.context.set_waiting((!was_flushed).then_some(Waiting { message, remedy }));
                    began.elapsed() + RETRY
                }
            };
            self.repository.note_progress(1);
            if is_leaving && !is_source_stopping {
                sleep(FAREWELL).await;
                return Ok(());
            }
            tokio::select! {
                () = sleep_until(began + pause) => {}
                () = self.context.stopping(), if !is_leaving => {}
            }
        }
    }

    /// Returns the mark and the size of its piece, or None if the pod was told to stop during the wait for the mark.
    async fn archive_once(&self, position: &mut Option<Position>, wait: Duration) -> Result<Option<(Mark, u64)>> {
        let position = match position {
            Some(position) => position,
            None => position.insert(self.take_over().await?),
        };
        self.tidy(position).await?;
        let is_leaving = self.context.is_stopping();
        let request = Extract::Mark { since: position.index.cursor.clone(), wait_seconds: wait.as_secs() };
        let mark: Mark = tokio::select! {
            mark = timeout(wait + MARK_TIME, self.extract(request, None)) => mark.context("the database does not answer")??,
            () = self.context.stopping(), if !is_leaving => return Ok(None),
        };
        let listed = position.listed.take();
        let index = &mut position.index;
        let mut bytes = 0;
        let next = index.next();
        match (mark.advance, index.runs.last_mut(), index.cursor.clone()) {
            (Advance::None, Some(run), Some(_)) => run.span.end = run.span.end.max(mark.time),
            (Advance::Contiguous, Some(run), Some(from)) => {
                position.is_flushed = false;
                // A new primary's clock may be behind.
                let piece = Piece { number: next, time: run.span.end.max(mark.time), bytes };
                let log = Extract::Log { from, to: mark.cursor.clone() };
                let cursor = &mut index.cursor;
                let stored = self.store(log, &piece.path(&self.context.require(env::BASE_PATH)?)).await?;
                *cursor = Some(stored.0);
                bytes = stored.1;
                run.next = next + 1;
                run.span.end = piece.time;
                index.bytes += bytes;
                position.pieces.push(Piece { bytes, ..piece });
                position.own.insert(piece.number, piece.time);
            }
            _ => {
                index.begin_run(mark.time, next);
                index.cursor = Some(mark.cursor.clone());
            }
        }
        let run = index.runs.last_mut().filter(|run| mark.is_last && run.span.start < mark.time);
        let is_flushed = run.is_some();
        // Status has whole seconds, and its last must not lie before the last commit.
        if let Some(Run { span: Span { end, .. }, .. }) = run {
            *end = Timestamp::from_second(mark.time.as_second() + 1)?.max(*end);
        }
        self.write_index(index).await?;
        position.listed = listed;
        position.is_flushed = is_flushed;
        self.report(WorkerReport::Archive(position.summary()));
        Ok(Some((mark, bytes)))
    }

    /// A predecessor on a node that is cut off may still run. It reads the name before each write of the index.
    async fn take_over(&self) -> Result<Position> {
        self.claim().await?;
        self.write_json(&self.file(WRITER_FILE)?, &self.context.pod().uid).await?;
        let folder = self.context.require(env::BASE_PATH)?;
        let path = self.file(INDEX_FILE)?;
        let stored = self.read_json::<Index>(&path).await?;
        let pieces = Piece::list(&self.repository, &folder).await?;
        ensure!(stored.is_some() || pieces.is_empty(), "{path} is missing; put it back, or delete this Backup");
        // Pieces under two passphrases could never be restored together. A damaged one says nothing about that.
        let mut verdict = Ok(());
        for piece in pieces.iter().rev().take(3) {
            verdict = self.repository.read(&piece.path(&folder), false, |_| Ok(())).await;
            if verdict.is_ok() {
                break;
            }
        }
        verdict?;
        Ok(Position { index: stored.unwrap_or_default().checked()?, ..Default::default() })
    }

    async fn write_index(&self, index: &Index) -> Result<()> {
        let writer: Option<String> = self.read_json(&self.file(WRITER_FILE)?).await?;
        if writer.is_some_and(|uid| uid != self.context.pod().uid) {
            return Err(anyhow::Error::msg(Replaced));
        }
        self.write_json(&self.file(INDEX_FILE)?, index).await
    }

    /// Compares the index with the pieces, when that is due. It also stores an index that a fault has left unwritten.
    async fn tidy(&self, position: &mut Position) -> Result<()> {
        let kept_from = self.context.var(env::KEEP_FROM).and_then(|time| time.parse().ok());
        let period = (LISTING_PERIOD_PER_PIECE * position.pieces.len() as u32).max(MIN_LISTING_PERIOD);
        let is_current = |(time, then): (Instant, Option<Timestamp>)| time.elapsed() < period && then == kept_from;
        // The database waits for the next request before it stops.
        if position.listed.is_some_and(|listed| position.is_flushed || is_current(listed)) {
            return Ok(());
        }
        let folder = self.context.require(env::BASE_PATH)?;
        let doomed = position.review(Piece::list(&self.repository, &folder).await?, kept_from);
        self.write_index(&position.index).await?;
        if !position.index.runs.is_empty() {
            self.report(WorkerReport::Archive(position.summary()));
        }
        for piece in doomed {
            self.repository.remove(&piece.path(&folder)).await?;
        }
        position.listed = Some((Instant::now(), kept_from));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::index::tests::{at, index, pieces},
        *,
    };

    fn spans(position: &Position) -> Vec<(i64, i64)> {
        position.summary().spans.iter().map(|it| (it.start.as_second(), it.end.as_second())).collect()
    }

    #[test]
    fn a_piece_that_is_away_shows_as_a_gap_and_counts_again_when_it_is_back() {
        let mut position = Position { index: index(), ..Default::default() };
        // With a gap, the operator asks to keep only what comes after it.
        assert_eq!(position.review(pieces(&[0, 1, 3, 4]), Some(at(500))), []);
        assert_eq!(spans(&position), [(0, 200), (400, 550)]);
        assert_eq!(position.review(pieces(&[]), None), []);
        assert_eq!(position.review(pieces(&[0, 1, 2, 3, 4]), None), []);
        assert_eq!(spans(&position), [(0, 550)]);
        assert_eq!(position.review(pieces(&[0, 1, 2, 3, 4]), Some(at(310))), pieces(&[0, 1]));
    }

    #[test]
    fn only_a_piece_that_no_index_has_counted_is_removed_early() {
        // A name has only microseconds, and a clock has more.
        let own = [(3, at(400) + Duration::from_nanos(7)), (4, at(500) + Duration::from_nanos(7))].into();
        let mut position = Position { index: index(), own, ..Default::default() };
        let stray = Piece { number: 4, time: at(499), bytes: 1 };
        let listing = [pieces(&[0, 1, 2, 3]), vec![stray], pieces(&[4, 5])].concat();
        assert_eq!(position.review(listing, None), [vec![stray], pieces(&[5])].concat());
        assert_eq!(spans(&position), [(0, 550)]);

        // The index has been put back from an older copy.
        assert_eq!(position.review(pieces(&[0, 1, 2, 3, 4, 5, 6]), None), []);
        assert_eq!(position.review(pieces(&[0, 1, 2, 3, 4, 5, 6]), None), []);
        assert_eq!((spans(&position), position.index.next()), (vec![(0, 550), (700, 700)], 7));
    }
}
