//! Records the damage that restores have found in a backup's files.
//!
//! The finding is stored in the Backup, because users delete a failed Restore to try again.

use ashlar_api::backup::{Backup, BackupPhase, BackupStatus, Restore, RestorePhase};
use ashlar_kinds::AnyObject;
use ashlar_protocol::backup::Damage;
use ashlar_runtime::Context;
use ashlar_shared::conditions::{self, Conditions};
use jiff::Timestamp;

use super::BackupContext;
use crate::{
    catalog::{
        action_set, chain_folders,
        health::{INTACT, damage_wait},
        is_continuous, siblings, window,
    },
    scopes,
    time::{ceil_to_second, floor_to_second},
};

const MAX_RANGES: usize = 16;

/// A Restore that has ended.
struct Outcome<'a> {
    restore: &'a Restore,
    start: Timestamp,
    end: Timestamp,
    /// None if the Restore succeeded.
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

    /// Whether this Restore adds to what the `Intact` condition already says.
    fn is_newer_than_condition(&self, status: &BackupStatus) -> bool {
        match (conditions::find(&status.conditions, INTACT), &self.damage) {
            (None, damage) => damage.is_some(),
            (Some(condition), Some(_)) => self.end > condition.last_transition_time.0,
            (Some(condition), None) => condition.status == "False" && self.start >= condition.last_transition_time.0,
        }
    }

    fn record(&self, ctx: &Context, backup: &Backup, status: &mut BackupStatus, fault: Option<String>) {
        let mut condition = Conditions::new(ctx, backup, &[]);
        let reason = if fault.is_some() { "Damaged" } else { "Restored" };
        condition.set(INTACT, fault.is_none(), reason, fault.unwrap_or_default());
        // The condition gets the Restore's end time, so that each Restore counts once.
        for entry in &mut condition.list {
            entry.last_transition_time.0 = self.end;
        }
        status.conditions.retain(|condition| condition.type_ != INTACT);
        status.conditions.extend(condition.list);
    }

    /// Updates a full backup's status. `was_read` says whether the restore started from this backup.
    fn apply_to_full(&self, ctx: &Context, backup: &Backup, status: &mut BackupStatus, was_read: bool) {
        if !self.is_newer_than_condition(status) || status.path.is_empty() {
            return;
        }
        // An increment is no better than the backups that it builds on.
        let folders = chain_folders(ctx, backup.namespace(), status);
        let is_own = |path: &str| {
            folders.iter().any(|folder| path.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/')))
        };
        match &self.damage {
            Some(damage @ Damage::File(path)) if is_own(path) => {
                self.record(ctx, backup, status, Some(format!("a restore has found it damaged: {damage}")))
            }
            None if was_read => self.record(ctx, backup, status, None),
            _ => {}
        }
    }

    /// Updates an archive's status. `read` is the range of the archive that the restore replayed.
    fn apply_to_archive(
        &self,
        ctx: &Context,
        log: &Backup,
        status: &mut BackupStatus,
        read: Option<(Timestamp, Timestamp)>,
    ) {
        if !self.is_newer_than_condition(status) {
            return;
        }
        let before = status.damaged_ranges.clone();
        match &self.damage {
            // A running worker notices a missing file itself, and also notices when the file is back.
            Some(Damage::MissingLog(_)) if log.phase() == BackupPhase::Running => {}
            Some(Damage::Log(span) | Damage::MissingLog(span)) => {
                let mut range = window::range(*span);
                range.start = floor_to_second(span.start);
                range.end = ceil_to_second(span.end);
                status.damaged_ranges.retain(|other| *other != range);
                status.damaged_ranges.push(range);
                status.damaged_ranges.drain(..status.damaged_ranges.len().saturating_sub(MAX_RANGES));
            }
            Some(Damage::File(_)) => {}
            None => status.damaged_ranges.retain(|range| {
                let (Some(span), Some((from, to))) = (window::span(range), read) else { return true };
                !(from < span.end && span.start < to)
            }),
        }
        if status.damaged_ranges != before {
            let fault = "a restore has found a part of the log damaged; see status.damagedRanges";
            self.record(ctx, log, status, (!status.damaged_ranges.is_empty()).then(|| fault.into()));
        }
    }
}

impl BackupContext<'_, '_> {
    pub(super) fn record_damage(&mut self) {
        let backup = self.backup;
        let restores = self.ctx.list::<Restore>(&scopes::restores_of(backup.namespace(), backup.name()));
        let mut outcomes = Vec::from_iter(restores.into_iter().filter_map(Outcome::of));
        outcomes.sort_by_key(|outcome| outcome.end);
        if is_continuous(backup) {
            self.record_archive_damage(&outcomes);
        } else if !outcomes.is_empty() {
            for outcome in &outcomes {
                outcome.apply_to_full(self.ctx, backup, &mut self.status, true);
            }
            let chain = chain_folders(self.ctx, backup.namespace(), &self.status);
            self.update_siblings(&outcomes, |_, other| other.status.iter().any(|status| chain.contains(&status.path)));
        }
        if let Some(wait) = damage_wait(backup, &self.status) {
            self.ctx.wait(wait);
        }
    }

    /// Also updates the archive's base backups: a point-in-time restore reads one, though the Restore does not name it.
    fn record_archive_damage(&mut self, outcomes: &[Outcome]) {
        let log = self.backup;
        let start = self.status.time_range.as_ref().and_then(window::span).map(|span| span.start);
        let had_damage = !self.status.damaged_ranges.is_empty();
        self.status.damaged_ranges.retain(|range| window::span(range).map(|span| span.end) >= start);
        if had_damage && self.status.damaged_ranges.is_empty() {
            self.status.conditions.retain(|condition| condition.type_ != INTACT);
        }
        let Some(set) = action_set(self.ctx, log).ok().filter(|_| !outcomes.is_empty()) else { return };
        let log_ranges = window::LogRange::all(self.ctx, log, &self.status, set);
        let time = |outcome: &Outcome| outcome.restore.spec.restore_time.trim().parse().unwrap_or(outcome.start);
        let base = |outcome: &Outcome| log_ranges.iter().rev().find_map(|range| range.base_for(time(outcome)));
        for outcome in outcomes {
            let is_expired = |span: &ashlar_protocol::backup::Span| Some(span.end) < start;
            if !matches!(&outcome.damage, Some(Damage::Log(span) | Damage::MissingLog(span)) if is_expired(span)) {
                let read = base(outcome).map(|(span, _)| (span.start, time(outcome)));
                outcome.apply_to_archive(self.ctx, log, &mut self.status, read);
            }
        }
        self.update_siblings(outcomes, |outcome, full| base(outcome).is_some_and(|(_, base)| base.uid() == full.uid()));
    }

    /// Applies the outcomes to the other full and incremental backups, which these restores may have read.
    fn update_siblings(&mut self, outcomes: &[Outcome], was_read: impl Fn(&Outcome, &Backup) -> bool) {
        for full in siblings(self.ctx, self.backup).into_iter().filter(|sibling| !is_continuous(sibling)) {
            let Some(mut status) = full.status.clone() else { continue };
            for outcome in outcomes {
                outcome.apply_to_full(self.ctx, full, &mut status, was_read(outcome, full));
            }
            self.ctx.report_now(full, full.status.as_ref(), &status, Vec::new());
        }
    }
}
