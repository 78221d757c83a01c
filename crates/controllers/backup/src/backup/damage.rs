//! What restores have found out about a backup's files. The Backup keeps it, since a Restore is deleted to try again.

use ashlar_api::{
    Reason, Wait,
    backup::{Backup, BackupPhase, BackupStatus, Restore, RestorePhase},
};
use ashlar_kinds::AnyObject;
use ashlar_protocol::backup::Damage;
use ashlar_runtime::Context;
use ashlar_shared::conditions::{self, Conditions};
use jiff::Timestamp;

use super::{Subject, action_set, is_log, siblings, whole, whole_after, window};
use crate::scopes;

pub const INTACT: &str = "Intact";
const MAX_RANGES: usize = 16;

pub fn is_damaged(backup: &Backup) -> bool {
    backup.status.as_ref().and_then(|status| complaint(backup, status)).is_some()
}

pub fn complaint(backup: &Backup, status: &BackupStatus) -> Option<Wait> {
    let verdict = conditions::find(&status.conditions, INTACT).filter(|it| it.status == "False")?;
    let remedy = "Make another backup. If the file is put back, a restore that succeeds clears this.";
    Some(backup.key().wait(Reason::BackupFailed, &verdict.message).with_remedy(remedy))
}

/// A Restore that has ended.
struct Outcome<'a> {
    restore: &'a Restore,
    start: Timestamp,
    end: Timestamp,
    /// None for one that has succeeded.
    damage: Option<Damage>,
}

impl<'a> Outcome<'a> {
    fn of(restore: &'a Restore) -> Option<Self> {
        let status = restore.status.as_ref()?;
        let damage = match restore.phase() {
            RestorePhase::Completed => None,
            RestorePhase::Failed => Some(Damage::find_in(&status.message)?),
            _ => return None,
        };
        Some(Self {
            restore,
            start: status.start_timestamp.as_ref()?.0,
            end: status.completion_timestamp.as_ref()?.0,
            damage,
        })
    }

    /// Whether it knows more than the verdict that is on record.
    fn is_news(&self, status: &BackupStatus) -> bool {
        match (conditions::find(&status.conditions, INTACT), &self.damage) {
            (None, damage) => damage.is_some(),
            (Some(verdict), Some(_)) => self.end > verdict.last_transition_time.0,
            (Some(verdict), None) => verdict.status == "False" && self.start >= verdict.last_transition_time.0,
        }
    }

    fn record(&self, ctx: &Context, backup: &Backup, status: &mut BackupStatus, fault: Option<String>) {
        let mut verdict = Conditions::new(ctx, backup, &[]);
        let reason = if fault.is_some() { "Damaged" } else { "Restored" };
        verdict.set(INTACT, fault.is_none(), reason, fault.unwrap_or_default());
        // It dates the finding, so that each Restore counts once.
        verdict.list.iter_mut().for_each(|it| it.last_transition_time.0 = self.end);
        status.conditions.retain(|it| it.type_ != INTACT);
        status.conditions.extend(verdict.list);
    }

    /// `was_read` says whether a restore that has succeeded began with this backup.
    fn judge_full(&self, ctx: &Context, backup: &Backup, status: &mut BackupStatus, was_read: bool) {
        let is_own = |path: &str| path.strip_prefix(&status.path).is_some_and(|rest| rest.starts_with('/'));
        match &self.damage {
            _ if !self.is_news(status) || status.path.is_empty() => {}
            Some(damage @ Damage::File(path)) if is_own(path) => {
                self.record(ctx, backup, status, Some(format!("a restore has found it damaged: {damage}")))
            }
            None if was_read => self.record(ctx, backup, status, None),
            _ => {}
        }
    }

    /// `read` is from when to when a restore that has succeeded has read the log.
    fn judge_log(&self, ctx: &Context, log: &Backup, status: &mut BackupStatus, read: Option<(Timestamp, Timestamp)>) {
        let before = status.damaged_ranges.clone();
        match &self.damage {
            _ if !self.is_news(status) => {}
            // A worker finds that by itself, and also sees the piece come back.
            Some(Damage::MissingLog(_)) if log.phase() == BackupPhase::Running => {}
            Some(Damage::Log(span) | Damage::MissingLog(span)) => {
                let mut range = window::range(*span);
                range.start = whole(span.start);
                range.end = whole_after(span.end);
                status.damaged_ranges.retain(|it| *it != range);
                status.damaged_ranges.push(range);
                status.damaged_ranges.drain(..status.damaged_ranges.len().saturating_sub(MAX_RANGES));
            }
            Some(Damage::File(_)) => {}
            None => status.damaged_ranges.retain(|range| {
                !window::span(range).zip(read).is_some_and(|(it, (from, to))| from < it.end && it.start < to)
            }),
        }
        if status.damaged_ranges != before {
            let fault = "a restore has found a part of the log damaged; see status.damagedRanges";
            self.record(ctx, log, status, (!status.damaged_ranges.is_empty()).then(|| fault.into()));
        }
    }
}

impl Subject<'_, '_> {
    pub(super) fn note_damage(&mut self) {
        let backup = self.backup;
        let restores = self.ctx.list::<Restore>(&scopes::restores_of(backup.namespace(), backup.name()));
        let mut outcomes = Vec::from_iter(restores.into_iter().filter_map(Outcome::of));
        outcomes.sort_by_key(|outcome| outcome.end);
        if is_log(backup) {
            self.note_damage_to_log(&outcomes);
        } else {
            outcomes.iter().for_each(|outcome| outcome.judge_full(self.ctx, backup, &mut self.status, true));
        }
        complaint(backup, &self.status).into_iter().for_each(|wait| self.ctx.wait(wait));
    }

    /// A restore of a log also reads a full backup, which no Restore names.
    fn note_damage_to_log(&mut self, outcomes: &[Outcome]) {
        let log = self.backup;
        let start = self.status.time_range.as_ref().and_then(window::span).map(|it| it.start);
        let had_damage = !self.status.damaged_ranges.is_empty();
        self.status.damaged_ranges.retain(|range| window::span(range).map(|it| it.end) >= start);
        if had_damage && self.status.damaged_ranges.is_empty() {
            self.status.conditions.retain(|it| it.type_ != INTACT);
        }
        let Some(set) = action_set(self.ctx, log).ok().filter(|_| !outcomes.is_empty()) else { return };
        let stretches = window::Stretch::all(self.ctx, log, &self.status, set);
        let time = |outcome: &Outcome| outcome.restore.spec.restore_time.trim().parse().unwrap_or(outcome.start);
        let base = |outcome: &Outcome| stretches.iter().rev().find_map(|it| it.base_for(time(outcome)));
        for outcome in outcomes {
            let is_expired = |span: &ashlar_protocol::backup::Span| Some(span.end) < start;
            if !matches!(&outcome.damage, Some(Damage::Log(span) | Damage::MissingLog(span)) if is_expired(span)) {
                let read = base(outcome).map(|(span, _)| (span.start, time(outcome)));
                outcome.judge_log(self.ctx, log, &mut self.status, read);
            }
        }
        for full in siblings(self.ctx, log).into_iter().filter(|it| !is_log(it)) {
            let Some(mut status) = full.status.clone() else { continue };
            for outcome in outcomes {
                let was_read = base(outcome).is_some_and(|(_, base)| base.uid() == full.uid());
                outcome.judge_full(self.ctx, full, &mut status, was_read);
            }
            self.ctx.report_now(full, full.status.as_ref(), &status, Vec::new());
        }
    }
}
