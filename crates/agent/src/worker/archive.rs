//! Archiving a database's WAL or binlog (its "log"), piece by piece, for as long as the pod runs.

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
const RETRY_DELAY: Duration = Duration::from_secs(3);
/// How long a mark may take beyond the time that the agent was asked to wait.
const MARK_TIMEOUT: Duration = Duration::from_secs(60);
/// When a namespace is deleted, another kubelet may be this much later in telling the database's pod to stop.
const STOP_SKEW: Duration = Duration::from_secs(8);
/// How long the worker stays for the operator to receive its last report.
const LAST_REPORT_DELAY: Duration = Duration::from_secs(1);
/// A listing gives 1,000 names at a time, so a long archive costs one listing request every ten seconds.
const LISTING_PERIOD_PER_PIECE: Duration = Duration::from_millis(10);
const MIN_LISTING_PERIOD: Duration = Duration::from_secs(30);
/// A gap makes older pieces look useless, so none is removed until the gap has lasted so long.
const GAP_GRACE_PERIOD: Duration = Duration::from_secs(3600);
/// After a piece of this size the next is fetched at once, before the engine can drop it.
const LARGE_PIECE_BYTES: u64 = 4 << 20;

/// Another worker has taken over, because this worker's node was considered lost.
#[derive(Debug)]
struct Replaced;

impl std::fmt::Display for Replaced {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("another worker has taken over the archive")
    }
}

/// What this worker knows of the archive. The index counts only pieces that were stored, so it is valid after any error.
#[derive(Default)]
struct ArchiveState {
    index: Index,
    pieces: Vec<Piece>,
    /// The times of the pieces that this worker has stored, by number.
    own: BTreeMap<u64, Timestamp>,
    /// When the pieces were last listed, and with which `KEEP_FROM`. `None` while the store may differ from the index.
    listed: Option<(Instant, Option<Timestamp>)>,
    /// Since when the store lacks a piece that the index counts.
    missing_since: Option<Instant>,
    is_flushed: bool,
}

impl ArchiveState {
    fn summary(&self) -> Archive {
        Archive { is_flushed: self.is_flushed, ..self.index.with_gaps(&self.pieces).summary() }
    }

    /// Applies a listing, and returns the pieces to remove: those that are too old, and those that no index has counted.
    fn apply_listing(&mut self, mut pieces: Vec<Piece>, kept_from: Option<Timestamp>) -> Vec<Piece> {
        // A crash can leave one piece that the index does not count. If there are more, the index is an old copy, and
        // the pieces are kept.
        if let Some(last) = pieces.last().filter(|last| last.number > self.index.next()) {
            self.index.begin_run(last.time, last.number + 1);
            self.index.cursor = None;
        }
        let next = self.index.next();
        // An earlier worker may have stored a piece of the same number. That piece is removed only if this worker's exists.
        let is_own = |piece: &Piece| {
            self.own.get(&piece.number).is_some_and(|time| time.as_microsecond() == piece.time.as_microsecond())
        };
        let present = BTreeSet::from_iter(pieces.iter().filter(|piece| is_own(piece)).map(|piece| piece.number));
        let is_stray = |piece: &mut Piece| piece.number >= next || (present.contains(&piece.number) && !is_own(piece));
        let mut obsolete = Vec::from_iter(pieces.extract_if(.., is_stray));
        let is_complete = self.index.with_gaps(&pieces).runs == self.index.runs;
        self.missing_since = if is_complete { None } else { self.missing_since.or(Some(Instant::now())) };
        let kept_from = kept_from.filter(|_| self.missing_since.is_none_or(|time| time.elapsed() > GAP_GRACE_PERIOD));
        obsolete.extend(self.index.trim(&mut pieces, kept_from));
        self.own = self.own.split_off(&self.index.runs.first().map_or(0, |run| run.first));
        self.pieces = pieces;
        obsolete
    }
}

impl Worker {
    pub fn archive_period(&self) -> Duration {
        let seconds = self.context.var(env::ARCHIVE_INTERVAL).and_then(|text| text.trim_end_matches('s').parse().ok());
        seconds.map_or(DEFAULT_PERIOD, |seconds: u16| Duration::from_secs(seconds.into())).max(RETRY_DELAY)
    }

    /// Archives until the pod is told to stop, and then stores one more piece. If the database's pod is stopping too,
    /// the worker stays until it has the last piece.
    pub async fn archive(&self) -> Result<()> {
        let _tasks = server::listen(&self.context, None).await?;
        let period = self.archive_period();
        let mut state = None;
        let mut wait = Duration::ZERO;
        let mut is_source_stopping = false;
        loop {
            let began = Instant::now();
            let is_stopping = self.context.is_stopping();
            let max_wait = if is_stopping { STOP_SKEW } else { wait };
            let was_flushed = state.as_ref().is_some_and(|state: &ArchiveState| state.is_flushed);
            let pause = match self.archive_once(&mut state, max_wait).await {
                Ok(None) => continue,
                Ok(Some((mark, bytes))) => {
                    self.context.set_waiting(None);
                    is_source_stopping = mark.is_stopping && !(was_flushed && mark.is_last);
                    wait = if bytes < LARGE_PIECE_BYTES { period } else { Duration::ZERO };
                    if !mark.has_waited {
                        wait
                    } else if was_flushed && mark.is_last {
                        RETRY_DELAY
                    } else {
                        Duration::ZERO
                    }
                }
                Err(error) if error.is::<Replaced>() => return Err(error),
                Err(error) => {
                    wait = Duration::ZERO;
                    is_source_stopping &= !was_flushed;
                    let message = format!("the log is not being archived: {}", ashlar_repository::describe(&error));
                    let remedy = "Remove the cause. It is tried again.".into();
                    self.context.set_waiting((!was_flushed).then_some(Waiting { message, remedy }));
                    began.elapsed() + RETRY_DELAY
                }
            };
            self.repository.note_progress(1);
            if is_stopping && !is_source_stopping {
                sleep(LAST_REPORT_DELAY).await;
                return Ok(());
            }
            tokio::select! {
                () = sleep_until(began + pause) => {}
                () = self.context.stopping(), if !is_stopping => {}
            }
        }
    }

    /// Returns the mark and the size of its piece, or None if the pod was told to stop during the wait for the mark.
    async fn archive_once(&self, state: &mut Option<ArchiveState>, wait: Duration) -> Result<Option<(Mark, u64)>> {
        let state = match state {
            Some(state) => state,
            None => state.insert(self.take_over().await?),
        };
        self.prune(state).await?;
        let is_stopping = self.context.is_stopping();
        let request = Extract::Mark { since: state.index.cursor.clone(), wait_seconds: wait.as_secs() };
        let mark: Mark = tokio::select! {
            mark = timeout(wait + MARK_TIMEOUT, self.extract(request, None)) => mark.context("the database does not answer")??,
            () = self.context.stopping(), if !is_stopping => return Ok(None),
        };
        let listed = state.listed.take();
        let index = &mut state.index;
        let mut bytes = 0;
        let next = index.next();
        match (mark.advance, index.runs.last_mut(), index.cursor.clone()) {
            (Advance::None, Some(run), Some(_)) => run.span.end = run.span.end.max(mark.time),
            (Advance::Contiguous, Some(run), Some(from)) => {
                state.is_flushed = false;
                // A new primary's clock may be behind.
                let piece = Piece { number: next, time: run.span.end.max(mark.time), bytes };
                let log = Extract::Log { from, to: mark.cursor.clone() };
                let (cursor, size) = self.store(log, &piece.path(&self.context.require(env::BASE_PATH)?)).await?;
                index.cursor = Some(cursor);
                bytes = size;
                run.next = next + 1;
                run.span.end = piece.time;
                index.bytes += bytes;
                state.pieces.push(Piece { bytes, ..piece });
                state.own.insert(piece.number, piece.time);
            }
            _ => {
                index.begin_run(mark.time, next);
                index.cursor = Some(mark.cursor.clone());
            }
        }
        let run = index.runs.last_mut().filter(|run| mark.is_last && run.span.start < mark.time);
        let is_flushed = run.is_some();
        // The status shows whole seconds, so the end is rounded up to include the last commit.
        if let Some(Run { span: Span { end, .. }, .. }) = run {
            *end = Timestamp::from_second(mark.time.as_second() + 1)?.max(*end);
        }
        self.write_index(index).await?;
        state.listed = listed;
        state.is_flushed = is_flushed;
        self.report(WorkerReport::Archive(state.summary()));
        Ok(Some((mark, bytes)))
    }

    /// Makes this worker the archive's writer. An earlier worker may still run on a partitioned node, so every worker
    /// checks [`WRITER_FILE`] before each write of the index.
    async fn take_over(&self) -> Result<ArchiveState> {
        self.check_folder_owner().await?;
        self.write_json(&self.file(WRITER_FILE)?, &self.context.pod().uid).await?;
        let folder = self.context.require(env::BASE_PATH)?;
        let path = self.file(INDEX_FILE)?;
        let stored = self.read_json::<Index>(&path).await?;
        let pieces = Piece::list(&self.repository, &folder).await?;
        ensure!(stored.is_some() || pieces.is_empty(), "{path} is missing; put it back, or delete this Backup");
        // Check the passphrase, because pieces under two passphrases could never be restored together. Several pieces
        // are tried, since one may be damaged.
        let mut readable = Ok(());
        for piece in pieces.iter().rev().take(3) {
            readable = self.repository.read(&piece.path(&folder), false, |_| Ok(())).await;
            if readable.is_ok() {
                break;
            }
        }
        readable?;
        Ok(ArchiveState { index: stored.unwrap_or_default().checked()?, ..Default::default() })
    }

    async fn write_index(&self, index: &Index) -> Result<()> {
        let writer: Option<String> = self.read_json(&self.file(WRITER_FILE)?).await?;
        if writer.is_some_and(|uid| uid != self.context.pod().uid) {
            return Err(anyhow::Error::msg(Replaced));
        }
        self.write_json(&self.file(INDEX_FILE)?, index).await
    }

    /// Compares the index with the stored pieces when that is due, and removes expired ones. This also stores an index
    /// that an error has left unwritten.
    async fn prune(&self, state: &mut ArchiveState) -> Result<()> {
        let kept_from = self.context.var(env::KEEP_FROM).and_then(|time| time.parse().ok());
        let period = (LISTING_PERIOD_PER_PIECE * state.pieces.len() as u32).max(MIN_LISTING_PERIOD);
        let is_current = |(time, then): (Instant, Option<Timestamp>)| time.elapsed() < period && then == kept_from;
        // After the flush there is no listing, because the database waits for the next request before it stops.
        if state.listed.is_some_and(|listed| state.is_flushed || is_current(listed)) {
            return Ok(());
        }
        let folder = self.context.require(env::BASE_PATH)?;
        let obsolete = state.apply_listing(Piece::list(&self.repository, &folder).await?, kept_from);
        self.write_index(&state.index).await?;
        if !state.index.runs.is_empty() {
            self.report(WorkerReport::Archive(state.summary()));
        }
        for piece in obsolete {
            self.repository.remove(&piece.path(&folder)).await?;
        }
        state.listed = Some((Instant::now(), kept_from));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::index::tests::{at, index, pieces},
        *,
    };

    fn spans(state: &ArchiveState) -> Vec<(i64, i64)> {
        state.summary().spans.iter().map(|span| (span.start.as_second(), span.end.as_second())).collect()
    }

    #[test]
    fn a_missing_piece_shows_as_a_gap_and_counts_again_when_it_is_back() {
        let mut state = ArchiveState { index: index(), ..Default::default() };
        // With a gap, the operator asks to keep only what comes after it.
        assert_eq!(state.apply_listing(pieces(&[0, 1, 3, 4]), Some(at(500))), []);
        assert_eq!(spans(&state), [(0, 200), (400, 550)]);
        assert_eq!(state.apply_listing(pieces(&[]), None), []);
        assert_eq!(state.apply_listing(pieces(&[0, 1, 2, 3, 4]), None), []);
        assert_eq!(spans(&state), [(0, 550)]);
        assert_eq!(state.apply_listing(pieces(&[0, 1, 2, 3, 4]), Some(at(310))), pieces(&[0, 1]));
    }

    #[test]
    fn only_a_piece_that_no_index_has_counted_is_removed_early() {
        // A name has only microseconds, and a clock has more.
        let own = [(3, at(400) + Duration::from_nanos(7)), (4, at(500) + Duration::from_nanos(7))].into();
        let mut state = ArchiveState { index: index(), own, ..Default::default() };
        let stray = Piece { number: 4, time: at(499), bytes: 1 };
        let listing = [pieces(&[0, 1, 2, 3]), vec![stray], pieces(&[4, 5])].concat();
        assert_eq!(state.apply_listing(listing, None), [vec![stray], pieces(&[5])].concat());
        assert_eq!(spans(&state), [(0, 550)]);

        // The index has been put back from an older copy.
        assert_eq!(state.apply_listing(pieces(&[0, 1, 2, 3, 4, 5, 6]), None), []);
        assert_eq!(state.apply_listing(pieces(&[0, 1, 2, 3, 4, 5, 6]), None), []);
        assert_eq!((spans(&state), state.index.next()), (vec![(0, 550), (700, 700)], 7));
    }
}
