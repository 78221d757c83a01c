//! Storing a database's log, piece by piece, for as long as the pod runs.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use ashlar_protocol::{
    Waiting,
    backup::{Advance, Extract, Findings, Mark, Span, env},
};
use ashlar_repository::datasafed;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::{
    Worker,
    index::{INDEX_FILE, Index, Piece, Run},
};
use crate::server;

const DEFAULT_PERIOD: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(3);
const TIDY_PERIOD: Duration = Duration::from_secs(3600);
/// After a piece of this size the next is fetched at once, before the engine can drop it.
const LARGE_PIECE_BYTES: u64 = 4 << 20;

/// The index as it is stored, and when and for what it was last compared with the pieces.
struct Position {
    index: Index,
    tidied: Instant,
    kept_from: Option<Timestamp>,
}

impl Worker {
    pub async fn archive(&self) -> Result<Infallible> {
        let _tasks = server::listen(&self.context, None).await?;
        let seconds = self.context.var(env::ARCHIVE_INTERVAL).and_then(|it| it.trim_end_matches('s').parse().ok());
        let (period, mut position) = (seconds.map_or(DEFAULT_PERIOD, Duration::from_secs).max(RETRY), None);
        loop {
            // After a fault it is not known what the store has taken, so the index is read again.
            let (pause, problem) = match self.archive_once(position.take()).await {
                Ok((next, bytes)) => {
                    self.report(Findings::Archive(next.index.summary()));
                    position = Some(next);
                    (if bytes < LARGE_PIECE_BYTES { period } else { Duration::ZERO }, None)
                }
                Err(error) => {
                    let message = format!("the log is not being archived: {}", datasafed::describe(&error));
                    (RETRY, Some(Waiting { message, remedy: "Remove the cause. It is tried again.".into() }))
                }
            };
            self.context.set_waiting(problem);
            sleep(pause).await;
        }
    }

    async fn archive_once(&self, position: Option<Position>) -> Result<(Position, u64)> {
        let kept_from = self.context.var(env::KEEP_FROM).and_then(|time| time.parse().ok());
        let mut position = match position {
            Some(it) if it.tidied.elapsed() < TIDY_PERIOD && it.kept_from == kept_from => it,
            _ => Position { index: self.tidy(kept_from).await?, tidied: Instant::now(), kept_from },
        };
        let (index, mut bytes) = (&mut position.index, 0);
        let mark: Mark = self.extract(Extract::Mark { since: index.cursor.clone() }, None).await?;
        let next = index.next();
        match (mark.advance, index.runs.last_mut(), index.cursor.clone()) {
            (Advance::None, Some(run), _) => run.span.end = run.span.end.max(mark.time),
            (Advance::Whole, Some(run), Some(from)) => {
                // A new primary's clock may be behind.
                let time = run.span.end.max(mark.time);
                let path = Piece { number: next, time, bytes }.path(&self.context.require(env::BASE_PATH)?);
                let cursor;
                (cursor, bytes) = self.store(Extract::Log { from, to: mark.cursor }, &path).await?;
                (run.next, run.span.end, index.cursor) = (next + 1, time, Some(cursor));
                index.bytes += bytes;
            }
            _ => {
                index.runs.push(Run { span: Span { start: mark.time, end: mark.time }, first: next, next });
                index.cursor = Some(mark.cursor);
            }
        }
        self.write_json(&self.file(INDEX_FILE)?, index).await?;
        Ok((position, bytes))
    }

    /// Reads the index, and removes the pieces that are too old or that it never came to count.
    async fn tidy(&self, kept_from: Option<Timestamp>) -> Result<Index> {
        self.claim().await?;
        let (folder, path) = (self.context.require(env::BASE_PATH)?, self.file(INDEX_FILE)?);
        let (stored, pieces) = (self.read_json::<Index>(&path).await?, Piece::list(&self.repository, &folder).await?);
        anyhow::ensure!(stored.is_some() || pieces.is_empty(), "{path} has been removed; delete this Backup");
        let mut index = stored.unwrap_or_default().checked()?;
        // Pieces under two passphrases could never be restored together.
        if let Some(last) = pieces.last() {
            self.repository.read(&last.path(&folder), false, |_| Ok(())).await?;
        }
        index.trim(&pieces, kept_from);
        self.write_json(&path, &index).await?;
        for piece in pieces.iter().filter(|piece| !index.counts(piece)) {
            self.repository.remove(&piece.path(&folder)).await?;
        }
        Ok(index)
    }
}
