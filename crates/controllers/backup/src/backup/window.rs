//! The times to which a database can be restored: those in an archived log that have a full backup before them.

use ashlar_api::{
    backup::{ActionSet, Backup, BackupStatus, BackupType, TimeRange},
    keys::label,
};
use ashlar_kinds::AnyObject;
use ashlar_protocol::backup::{Archive, Span};
use ashlar_runtime::Context;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{definitions::is_built_in, is_whole, retention::Trust, siblings, whole, whole_after};

const MAX_SPANS: usize = 32;

pub fn span(range: &TimeRange) -> Option<Span> {
    Some(Span { start: range.start.as_ref()?.0, end: range.end.as_ref()?.0 })
}

pub fn range(span: Span) -> TimeRange {
    TimeRange { start: Some(Time(span.start)), end: Some(Time(span.end)), ..Default::default() }
}

/// The latest time that a log lacks, or in which it is damaged.
pub fn last_gap(status: &BackupStatus) -> Option<Span> {
    status.gaps.iter().chain(&status.damaged_ranges).filter_map(span).max_by_key(|gap| gap.end)
}

/// From when to when a full backup was made.
pub fn span_of(backup: &Backup) -> Option<Span> {
    let status = backup.status.as_ref()?;
    let own = || Some(Span { start: status.start_timestamp.as_ref()?.0, end: status.completion_timestamp.as_ref()?.0 });
    status.time_range.as_ref().and_then(span).or_else(own)
}

/// Rounds inwards, so that status promises no moment that the archive lacks.
pub fn record(status: &mut BackupStatus, archive: &Archive) {
    let rounded = |it: &Span| {
        let start = whole_after(it.start)?.0;
        Some(Span { start, end: whole(it.end)?.0.max(start) })
    };
    let spans =
        Vec::from_iter(archive.spans.iter().skip(archive.spans.len().saturating_sub(MAX_SPANS)).filter_map(rounded));
    status.time_range =
        spans.first().zip(spans.last()).map(|(first, last)| range(Span { start: first.start, end: last.end }));
    status.gaps = spans.windows(2).map(|pair| range(Span { start: pair[0].end, end: pair[1].start })).collect();
    status.total_size.clone_from(&archive.size);
}

/// One stretch of a log without a gap, and the backups that it can go on from, oldest first.
pub struct Stretch<'a> {
    pub span: Span,
    pub bases: Vec<(Span, &'a Backup)>,
    pub needs_base: bool,
}

impl<'a> Stretch<'a> {
    pub fn all(ctx: &Context<'a>, log: &Backup, status: &BackupStatus, set: &ActionSet) -> Vec<Self> {
        let Some(Span { mut start, end }) = status.time_range.as_ref().and_then(span) else { return Vec::new() };
        // One worker may read both.
        let is_base = |it: &&Backup| {
            [BackupType::Full, BackupType::Incremental]
                .iter()
                .any(|kind| it.label(label::BACKUP_TYPE) == kind.to_string())
                && is_whole(it)
                && it.status.as_ref().is_some_and(|own| {
                    (&own.backup_repo_name, &own.encryption_config)
                        == (&status.backup_repo_name, &status.encryption_config)
                })
        };
        let mut bases =
            Vec::from_iter(siblings(ctx, log).into_iter().filter(is_base).filter_map(|it| Some((span_of(it)?, it))));
        bases.sort_by_key(|(span, _)| span.end);
        let needs_base = set.spec.restore.as_ref().is_none_or(|steps| steps.base_backup_required);
        let stretch = |gap: Span| {
            let span = Span { start: std::mem::replace(&mut start, gap.end), end: gap.start };
            // An add-on's range begins at its first record, which may be after a backup that fits has begun.
            let fits = |base: &Span| span.start <= if is_built_in(set) { base.start } else { base.end };
            let is_last = span.end == end;
            let bases = bases.iter().filter(|(base, _)| fits(base) && (is_last || base.end <= span.end));
            let mut bases = Vec::from_iter(bases.copied());
            // A backup in doubt is better than none, and a damaged file may have been put back.
            let best = bases.iter().map(|(_, base)| Trust::of(base).min(Trust::Unproven)).max();
            bases.retain(|(_, base)| Some(Trust::of(base)) >= best);
            Self { span, bases, needs_base }
        };
        status.gaps.iter().filter_map(span).chain([Span { start: end, end }]).map(stretch).collect()
    }

    /// The same without what a restore has found damaged. Another restore may still try that.
    pub fn intact(ctx: &Context<'a>, log: &Backup, status: &BackupStatus, set: &ActionSet) -> Vec<Self> {
        let Some(whole) = status.time_range.as_ref().and_then(span) else { return Vec::new() };
        let clipped = |it: Span| Span { start: it.start.max(whole.start).min(whole.end), end: it.end.min(whole.end) };
        let mut gaps = Vec::from_iter(status.gaps.iter().chain(&status.damaged_ranges).filter_map(span).map(clipped));
        gaps.sort_by_key(|gap| gap.start);
        gaps.dedup_by(|later, earlier| {
            let overlaps = later.start < earlier.end;
            earlier.end = if overlaps { earlier.end.max(later.end) } else { earlier.end };
            overlaps
        });
        let status = BackupStatus { gaps: gaps.into_iter().map(range).collect(), ..status.clone() };
        let mut all = Self::all(ctx, log, &status, set);
        all.iter_mut().for_each(|it| it.bases.retain(|(_, base)| Trust::of(base) > Trust::Damaged));
        all
    }

    pub fn window(&self) -> Option<Span> {
        let start = if self.needs_base { self.bases.first()?.0.end } else { self.span.start };
        Some(Span { start, end: self.span.end }).filter(|window| window.start <= window.end)
    }

    pub fn base_for(&self, time: Timestamp) -> Option<(Span, &'a Backup)> {
        self.bases.iter().rfind(|(span, _)| span.end <= time).copied()
    }

    /// The backups without which the times from `horizon` on could not be restored, now or once it has moved on.
    pub fn needed(&self, horizon: Option<Timestamp>) -> &[(Span, &'a Backup)] {
        match horizon {
            _ if !self.needs_base => &[],
            None => &self.bases[..self.bases.len().min(1)],
            Some(horizon) => &self.bases[self.bases.iter().rposition(|(span, _)| span.end <= horizon).unwrap_or(0)..],
        }
    }
}

/// The place of the stretch that stays however old it is.
pub fn newest(stretches: &[Stretch]) -> Option<usize> {
    let trust = |it: &Stretch| it.bases.iter().map(|(_, base)| Trust::of(base).min(Trust::Unproven)).max();
    stretches.iter().enumerate().filter_map(|(place, it)| Some((trust(it)?, place))).max().map(|(_, place)| place)
}

pub fn describe(stretches: &[Stretch]) -> String {
    let windows = stretches.iter().filter_map(Stretch::window).map(|it| format!("from {} to {}", it.start, it.end));
    match Vec::from_iter(windows).join(" and ") {
        text if text.is_empty() => {
            "there is no recovery window yet, which takes a full backup and the log after it".into()
        }
        text => format!("the recovery window is {text}"),
    }
}
