//! Recovery windows: the times in an archived WAL or binlog that have a base backup before them.

use ashlar_api::{
    backup::{ActionSet, Backup, BackupStatus, BackupType, TimeRange},
    keys::label,
};
use ashlar_kinds::AnyObject;
use ashlar_protocol::backup::{Archive, Span};
use ashlar_runtime::Context;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{health::Confidence, is_available, siblings};
use crate::{
    definitions::is_built_in,
    time::{ceil_to_second, floor_to_second},
};

const MAX_SPANS: usize = 32;

pub fn span(range: &TimeRange) -> Option<Span> {
    Some(Span { start: range.start.as_ref()?.0, end: range.end.as_ref()?.0 })
}

pub fn range(span: Span) -> TimeRange {
    TimeRange { start: Some(Time(span.start)), end: Some(Time(span.end)), ..Default::default() }
}

/// The latest range that an archive lacks or in which it is damaged.
pub fn last_gap(status: &BackupStatus) -> Option<Span> {
    status.gaps.iter().chain(&status.damaged_ranges).filter_map(span).max_by_key(|gap| gap.end)
}

/// The time range in which a full backup was taken.
pub fn span_of(backup: &Backup) -> Option<Span> {
    let status = backup.status.as_ref()?;
    let own = || Some(Span { start: status.start_timestamp.as_ref()?.0, end: status.completion_timestamp.as_ref()?.0 });
    status.time_range.as_ref().and_then(span).or_else(own)
}

/// Writes the archive's range and gaps to status. Rounds inwards, so that status promises no time that is missing.
pub fn record(status: &mut BackupStatus, archive: &Archive) {
    let rounded = |span: &Span| {
        let start = ceil_to_second(span.start)?.0;
        Some(Span { start, end: floor_to_second(span.end)?.0.max(start) })
    };
    let spans =
        Vec::from_iter(archive.spans.iter().skip(archive.spans.len().saturating_sub(MAX_SPANS)).filter_map(rounded));
    status.time_range =
        spans.first().zip(spans.last()).map(|(first, last)| range(Span { start: first.start, end: last.end }));
    status.gaps = spans.windows(2).map(|pair| range(Span { start: pair[0].end, end: pair[1].start })).collect();
    status.total_size.clone_from(&archive.size);
}

/// A range of an archive without a gap, and the base backups that it can be replayed on, oldest first.
pub struct LogRange<'a> {
    pub span: Span,
    pub bases: Vec<(Span, &'a Backup)>,
    pub needs_base: bool,
}

impl<'a> LogRange<'a> {
    pub fn all(ctx: &Context<'a>, log: &Backup, status: &BackupStatus, set: &ActionSet) -> Vec<Self> {
        let Some(Span { mut start, end }) = status.time_range.as_ref().and_then(span) else { return Vec::new() };
        // A base must have the archive's repository and passphrase, because one worker may read both.
        let is_base = |backup: &&Backup| {
            [BackupType::Full, BackupType::Incremental]
                .iter()
                .any(|kind| backup.label(label::BACKUP_TYPE) == kind.to_string())
                && is_available(backup)
                && backup.status.as_ref().is_some_and(|own| {
                    // Only a built-in engine's worker replays a log on the files of a snapshot.
                    own.is_snapshot() && is_built_in(set)
                        || (&own.backup_repo_name, &own.encryption_config)
                            == (&status.backup_repo_name, &status.encryption_config)
                })
        };
        let mut bases = Vec::from_iter(
            siblings(ctx, log).into_iter().filter(is_base).filter_map(|backup| Some((span_of(backup)?, backup))),
        );
        bases.sort_by_key(|(span, _)| span.end);
        let needs_base = set.spec.restore.as_ref().is_none_or(|steps| steps.base_backup_required);
        let log_range = |gap: Span| {
            let span = Span { start: std::mem::replace(&mut start, gap.end), end: gap.start };
            // An add-on's range begins at its first record, which may be after a backup that fits has begun.
            let fits = |base: &Span| span.start <= if is_built_in(set) { base.start } else { base.end };
            let is_last = span.end == end;
            let bases = bases.iter().filter(|(base, _)| fits(base) && (is_last || base.end <= span.end));
            let mut bases = Vec::from_iter(bases.copied());
            // An unverified base is better than none, and a damaged file may have been put back.
            let best = bases.iter().map(|(_, base)| Confidence::of(base).min(Confidence::Unverified)).max();
            bases.retain(|(_, base)| Some(Confidence::of(base)) >= best);
            Self { span, bases, needs_base }
        };
        status.gaps.iter().filter_map(span).chain([Span { start: end, end }]).map(log_range).collect()
    }

    /// Like [`Self::all`], but without the ranges and bases that a restore found damaged. A restore may still try those.
    pub fn intact(ctx: &Context<'a>, log: &Backup, status: &BackupStatus, set: &ActionSet) -> Vec<Self> {
        let Some(total) = status.time_range.as_ref().and_then(span) else { return Vec::new() };
        let clipped =
            |gap: Span| Span { start: gap.start.max(total.start).min(total.end), end: gap.end.min(total.end) };
        let mut gaps = Vec::from_iter(status.gaps.iter().chain(&status.damaged_ranges).filter_map(span).map(clipped));
        gaps.sort_by_key(|gap| gap.start);
        gaps.dedup_by(|later, earlier| {
            let overlaps = later.start < earlier.end;
            earlier.end = if overlaps { earlier.end.max(later.end) } else { earlier.end };
            overlaps
        });
        let status = BackupStatus { gaps: gaps.into_iter().map(range).collect(), ..status.clone() };
        let mut all = Self::all(ctx, log, &status, set);
        for log_range in &mut all {
            log_range.bases.retain(|(_, base)| Confidence::of(base) > Confidence::Damaged);
        }
        all
    }

    /// The times in this range that can be restored.
    pub fn window(&self) -> Option<Span> {
        let start = if self.needs_base { self.bases.first()?.0.end } else { self.span.start };
        Some(Span { start, end: self.span.end }).filter(|window| window.start <= window.end)
    }

    /// The newest base backup that ended by `time`.
    pub fn base_for(&self, time: Timestamp) -> Option<(Span, &'a Backup)> {
        self.bases.iter().rfind(|(span, _)| span.end <= time).copied()
    }

    /// The base backups that are needed to restore any time from `cutoff` on, now or after the cutoff has advanced.
    pub fn needed(&self, cutoff: Option<Timestamp>) -> &[(Span, &'a Backup)] {
        if !self.needs_base {
            return &[];
        }
        match cutoff {
            None => &self.bases[..self.bases.len().min(1)],
            Some(cutoff) => &self.bases[self.bases.iter().rposition(|(span, _)| span.end <= cutoff).unwrap_or(0)..],
        }
    }
}

/// The index of the range that is kept however old it is: the newest of those with the most reliable base.
pub fn newest(log_ranges: &[LogRange]) -> Option<usize> {
    let confidence =
        |range: &LogRange| range.bases.iter().map(|(_, base)| Confidence::of(base).min(Confidence::Unverified)).max();
    log_ranges
        .iter()
        .enumerate()
        .filter_map(|(index, range)| Some((confidence(range)?, index)))
        .max()
        .map(|(_, index)| index)
}

/// The recovery windows as text for a message.
pub fn describe(log_ranges: &[LogRange]) -> String {
    let windows =
        log_ranges.iter().filter_map(LogRange::window).map(|span| format!("from {} to {}", span.start, span.end));
    match Vec::from_iter(windows).join(" and ") {
        text if text.is_empty() => {
            "there is no recovery window yet, which takes a full backup and the log after it".into()
        }
        text => format!("the recovery window is {text}"),
    }
}
