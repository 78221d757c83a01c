//! The index of a WAL or binlog archive, and the names of its pieces.

use anyhow::{Context as _, Result, ensure};
use ashlar_protocol::backup::{Archive, CLOCK_MARGIN_SECONDS, FORMAT_VERSION, Span};
use ashlar_repository::{Depth, Repository};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const INDEX_FILE: &str = "ashlar-log.json";
pub const PIECES_FOLDER: &str = "log";
pub const MARGIN: SignedDuration = SignedDuration::from_secs(CLOCK_MARGIN_SECONDS);

/// The contents of an archive. The index is written after the piece that it counts, so it never lists an unstored piece.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Index {
    pub version: u32,
    pub runs: Vec<Run>,
    pub cursor: Option<Value>,
    pub bytes: u64,
}

/// A stretch of log without a gap, in the pieces `first..next`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    #[serde(flatten)]
    pub span: Span,
    pub first: u64,
    pub next: u64,
}

/// One file of the archive. Together with the pieces before it, it has every commit that was acknowledged by `time`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Piece {
    pub number: u64,
    pub time: Timestamp,
    pub bytes: u64,
}

impl Piece {
    pub fn path(&self, folder: &str) -> String {
        format!("{folder}/{PIECES_FOLDER}/{:012}-{}.zst", self.number, self.time.as_microsecond())
    }

    /// Parses a path. Without its passphrase, an encrypted piece is listed under its stored name.
    pub fn parse(path: &str, bytes: u64) -> Option<Self> {
        let name = path.rsplit('/').next()?.trim_end_matches(".sealed");
        let (number, time) = name.strip_suffix(".zst")?.split_once('-')?;
        let time = Timestamp::from_microsecond(time.parse().ok()?).ok()?;
        Some(Self { number: number.parse().ok().filter(|number| *number < u64::MAX)?, time, bytes })
    }

    /// Lists the pieces in order. Empty files are left out.
    pub async fn list(repository: &Repository, folder: &str) -> Result<Vec<Self>> {
        let entries = repository.list(&format!("{folder}/{PIECES_FOLDER}/"), Depth::Children).await?;
        Ok(entries
            .iter()
            .filter(|entry| entry.bytes > 0)
            .filter_map(|entry| Self::parse(&entry.path, entry.bytes))
            .collect())
    }
}

/// The error of a recovery that needs a piece which the index counts and the store lacks.
#[derive(Debug)]
pub struct MissingPiece {
    number: u64,
    /// The time from the previous piece to the next.
    pub span: Span,
}

impl std::fmt::Display for MissingPiece {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the archive is damaged: piece {} of the log is missing", self.number)
    }
}

impl Run {
    fn has(&self, piece: &Piece) -> bool {
        (self.first..self.next).contains(&piece.number)
    }

    /// The parts of this run that the pieces cover.
    fn split(&self, pieces: &[Piece]) -> Vec<Self> {
        let mut parts = Vec::new();
        let start = self.span.start;
        let mut part = Self { span: Span { start, end: start }, first: self.first, next: self.first };
        for piece in pieces.iter().filter(|piece| self.has(piece)) {
            if piece.number > part.next {
                parts.push(part);
                part.first = piece.number;
                part.span.start = piece.time;
            }
            part.next = piece.number + 1;
            part.span.end = piece.time;
        }
        if part.next != self.next {
            parts.push(part);
            part.first = self.next;
            part.next = self.next;
            part.span.start = self.span.end;
        }
        part.span.end = self.span.end;
        parts.retain(|part| part.first < part.next);
        parts.push(part);
        parts
    }
}

impl Default for Index {
    fn default() -> Self {
        Self { version: FORMAT_VERSION, runs: Vec::new(), cursor: None, bytes: 0 }
    }
}

impl Index {
    /// Fails for an index in a newer format.
    pub fn checked(self) -> Result<Self> {
        ensure!(self.version == FORMAT_VERSION, "the archive's format, {}, is from a newer Ashlar", self.version);
        Ok(self)
    }

    /// The number of the next piece.
    pub fn next(&self) -> u64 {
        self.runs.last().map_or(0, |run| run.next)
    }

    pub fn begin_run(&mut self, time: Timestamp, first: u64) {
        self.runs.push(Run { span: Span { start: time, end: time }, first, next: first });
    }

    pub fn summary(&self) -> Archive {
        let spans = self.runs.iter().map(|run| run.span).collect();
        Archive { spans, size: self.bytes.to_string(), is_flushed: false }
    }

    /// The index with a gap for each piece that is missing. This is never stored, because the piece may come back.
    pub fn with_gaps(&self, pieces: &[Piece]) -> Self {
        Self { runs: self.runs.iter().flat_map(|run| run.split(pieces)).collect(), ..self.clone() }
    }

    /// Drops the log that is not needed by any backup which began at `time` or later. The dropped pieces are taken out
    /// of `pieces` and returned.
    pub fn trim(&mut self, pieces: &mut Vec<Piece>, time: Option<Timestamp>) -> Vec<Piece> {
        let limit = time.map_or(Timestamp::MIN, |time| time.saturating_sub(MARGIN).unwrap_or(Timestamp::MIN));
        let old = Vec::from_iter(pieces.extract_if(.., |piece| piece.time < limit));
        for run in &mut self.runs {
            if let Some(last) = old.iter().rfind(|piece| run.has(piece)) {
                run.first = last.number + 1;
                run.span.start = last.time;
            }
        }
        // An idle database has a run without any piece, which is still a recovery window.
        let last = self.runs.pop();
        self.runs.retain(|run| run.span.end >= limit && (run.first < run.next || run.span.start < run.span.end));
        self.runs.extend(last);
        self.bytes = pieces.iter().map(|piece| piece.bytes).sum();
        old
    }

    /// The pieces that lead from a backup which began at `start` to the point in time `until`.
    pub fn route(&self, pieces: &[Piece], start: Timestamp, until: Timestamp) -> Result<Vec<Piece>> {
        let covers = |run: &Run| run.span.start <= start && until <= run.span.end;
        let whole = self.runs.iter().copied().find(covers);
        let whole =
            whole.with_context(|| format!("the archive does not have all of the log from {start} to {until}"))?;
        let run = whole.split(pieces).into_iter().find(covers).unwrap_or(whole);
        let own = || pieces.iter().filter(|piece| run.has(piece));
        let first = own().rfind(|piece| piece.time + MARGIN < start).map_or(run.first, |piece| piece.number + 1);
        let next = own().find(|piece| piece.time > until).map_or(run.next, |piece| piece.number + 1);
        let route: Vec<Piece> = own().filter(|piece| (first..next).contains(&piece.number)).copied().collect();
        if let Some([one, _]) = route.windows(2).find(|pair| pair[0].number == pair[1].number) {
            anyhow::bail!("the archive has two pieces of the number {}, and its worker removes one", one.number);
        }
        let numbers = route.iter().map(|piece| Some(piece.number)).chain(std::iter::repeat(None));
        let Some((number, _)) = (first..next).zip(numbers).find(|(wanted, found)| *found != Some(*wanted)) else {
            return Ok(route);
        };
        let start = own().rfind(|piece| piece.number < number).map_or(run.span.start, |piece| piece.time);
        let end = own().find(|piece| piece.number > number).map_or(run.span.end, |piece| piece.time);
        Err(anyhow::Error::msg(MissingPiece { number, span: Span { start, end } }))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// Piece n ends at second 100 (n + 1).
    pub fn pieces(numbers: &[u64]) -> Vec<Piece> {
        numbers.iter().map(|&number| Piece { number, time: at(100 * (number as i64 + 1)), bytes: 1 }).collect()
    }

    pub fn index() -> Index {
        Index { runs: vec![Run { span: Span { start: at(0), end: at(550) }, first: 0, next: 5 }], ..Default::default() }
    }

    #[test]
    fn a_route_has_every_piece_between_a_backup_and_a_time_or_names_the_one_that_is_missing() {
        let route = |stored: &[u64], start, until| {
            let route = index().route(&pieces(stored), at(start), at(until)).map_err(|error| error.to_string())?;
            Ok::<_, String>(Vec::from_iter(route.iter().map(|piece| piece.number)))
        };
        assert_eq!(route(&[0, 1, 2, 3, 4], 170, 300), Ok(vec![1, 2, 3]));
        assert_eq!(route(&[0, 1, 2, 3, 4, 5], 110, 540), Ok(vec![0, 1, 2, 3, 4]));
        assert_eq!(route(&[1, 2, 3], 290, 310), Ok(vec![2, 3]));
        assert_eq!(route(&[0, 1, 3, 4], 170, 200), Ok(vec![1]));
        assert_eq!(route(&[0, 1, 3, 4], 400, 550), Ok(vec![3, 4]));
        assert!(route(&[0, 1, 3, 4], 170, 300).unwrap_err().contains("piece 2"));
        assert!(route(&[0, 1, 2, 3], 170, 540).unwrap_err().contains("piece 4"));
        assert!(route(&[0, 1, 2, 3, 4], 170, 551).unwrap_err().contains("does not have all"));
    }

    #[test]
    fn trimming_keeps_what_a_backup_needs_and_shows_a_lost_piece_as_a_gap() {
        let trimmed = |stored: &[u64], time: Option<i64>| {
            let mut index = index();
            let mut pieces = pieces(stored);
            index.trim(&mut pieces, time.map(at));
            let run = |run: &Run| (run.span.start.as_second(), run.span.end.as_second(), run.first, run.next);
            Vec::from_iter(index.with_gaps(&pieces).runs.iter().map(run))
        };
        assert_eq!(trimmed(&[0, 1, 2, 3, 4], None), [(0, 550, 0, 5)]);
        assert_eq!(trimmed(&[0, 1, 2, 3, 4], Some(310)), [(200, 550, 2, 5)]);
        assert_eq!(trimmed(&[0, 1, 2, 3, 4], Some(9000)), [(500, 550, 5, 5)]);
        assert_eq!(trimmed(&[0, 1, 3, 4], None), [(0, 200, 0, 2), (400, 550, 3, 5)]);
        assert_eq!(trimmed(&[0, 1, 2], None), [(0, 300, 0, 3), (550, 550, 5, 5)]);
    }

    #[test]
    fn a_quiet_run_before_a_gap_stays_until_it_is_too_old() {
        let run = |start, end| Run { span: Span { start: at(start), end: at(end) }, first: 0, next: 0 };
        let mut index = Index { runs: vec![run(0, 100), run(900, 950)], ..Default::default() };
        index.trim(&mut Vec::new(), Some(at(50)));
        assert_eq!(index.runs, [run(0, 100), run(900, 950)]);
        index.trim(&mut Vec::new(), Some(at(800)));
        assert_eq!(index.runs, [run(900, 950)]);
    }

    #[test]
    fn the_first_format_opens() {
        let text = r#"{"version":1,"runs":[{"start":"1970-01-01T00:00:00Z","end":"1970-01-01T00:09:10Z","first":0,"next":5}],"cursor":null,"bytes":0}"#;
        assert_eq!(serde_json::from_str::<Index>(text).unwrap().checked().unwrap(), index());
    }
}
