//! The times to which a database can be restored: those in an archived log that have a full backup before them.

use ashlar_api::{
    backup::{ActionSet, Backup, BackupStatus, BackupType, TimeRange},
    keys::label,
};
use ashlar_protocol::backup::{Archive, Span};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{definitions::is_built_in, is_whole, proof::is_refuted, siblings, whole, whole_after};
use crate::{AnyObject, pass::Pass};

const MAX_SPANS: usize = 32;

pub fn span(range: &TimeRange) -> Option<Span> {
    Some(Span { start: range.start.as_ref()?.0, end: range.end.as_ref()?.0 })
}

pub fn range(span: Span) -> TimeRange {
    TimeRange { start: Some(Time(span.start)), end: Some(Time(span.end)), ..Default::default() }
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
    pub fn all(pass: &Pass<'a>, log: &Backup, status: &BackupStatus, set: &ActionSet) -> Vec<Self> {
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
            Vec::from_iter(siblings(pass, log).into_iter().filter(is_base).filter_map(|it| Some((span_of(it)?, it))));
        bases.sort_by_key(|(span, _)| span.end);
        let needs_base = set.spec.restore.as_ref().is_none_or(|steps| steps.base_backup_required);
        let stretch = |gap: Span| {
            let span = Span { start: std::mem::replace(&mut start, gap.end), end: gap.start };
            // An add-on's range begins at its first record, which may be after a backup that fits has begun.
            let fits = |base: &Span| span.start <= if is_built_in(set) { base.start } else { base.end };
            let is_last = span.end == end;
            let bases = bases.iter().filter(|(base, _)| fits(base) && (is_last || base.end <= span.end));
            let mut bases = Vec::from_iter(bases.copied());
            // A proof may fail for want of room, so such a backup is better than none.
            if !bases.iter().all(|(_, base)| is_refuted(base)) {
                bases.retain(|(_, base)| !is_refuted(base));
            }
            Self { span, bases, needs_base }
        };
        status.gaps.iter().filter_map(span).chain([Span { start: end, end }]).map(stretch).collect()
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

pub fn describe(stretches: &[Stretch]) -> String {
    let windows = stretches.iter().filter_map(Stretch::window).map(|it| format!("from {} to {}", it.start, it.end));
    match Vec::from_iter(windows).join(" and ") {
        text if text.is_empty() => {
            "there is no recovery window yet, which takes a full backup and the log after it".into()
        }
        text => format!("the recovery window is {text}"),
    }
}
