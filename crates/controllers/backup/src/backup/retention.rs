//! Deletes an expired Backup, unless something still needs it.

use ashlar_api::{
    Reason, Wait,
    backup::{Backup, BackupPhase, BackupPolicy, BackupRetention},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event};
use ashlar_shared::period;

use super::{BackupContext, continuous::retention_cutoff};
use crate::{
    catalog::{action_set, health::Confidence, is_available, is_continuous, running_restore, siblings, window},
    definitions::method_name,
    step::Step,
};

impl BackupContext<'_, '_> {
    pub(super) fn expire(&mut self) -> Step {
        // The retention period may have been edited since the backup ended.
        if let Some(phase) = self.status.phase
            && let Some(time) = self.status.completion_timestamp.clone()
        {
            period::parse(&self.backup.spec.retention_period)
                .map_err(|error| self.backup.key().invalid(error.to_string()))?;
            self.end(phase, time.0);
        }
        if !self.status.expiration.as_ref().is_some_and(|time| self.ctx.has_elapsed(time.0, 0)) {
            return Ok(());
        }
        let need = || dependent(self.ctx, self.backup).or(self.needed_by_window()).or(self.needed_as_latest());
        match need().filter(|_| self.backup.phase() == BackupPhase::Completed) {
            Some(need) => Err(still_needed(self.backup, &format!("it has expired, but {need}")).into()),
            None => {
                self.ctx.delete(self.backup, Some(Event::normal("Expired", "its retention period is over")));
                Ok(())
            }
        }
    }

    /// Why an archive's recovery window needs this backup, if one does.
    fn needed_by_window(&self) -> Option<String> {
        let needs = |log: &&Backup| {
            // The backup is kept if the archive cannot be evaluated.
            let (Some(status), Ok(set)) = (&log.status, action_set(self.ctx, log)) else { return true };
            let cutoff = retention_cutoff(self.ctx, &log.spec.retention_period);
            let log_ranges = window::LogRange::all(self.ctx, log, status, set);
            let newest = window::newest(&log_ranges);
            let live = log_ranges
                .iter()
                .enumerate()
                .filter(|(index, range)| Some(*index) == newest || Some(range.span.end) >= cutoff);
            live.flat_map(|(_, range)| range.needed(cutoff)).any(|(_, base)| base.uid() == self.backup.uid())
        };
        let logs = siblings(self.ctx, self.backup)
            .into_iter()
            .filter(|sibling| is_continuous(sibling) && !sibling.is_terminating());
        logs.filter(|log| log.phase() != BackupPhase::Failed)
            .find(needs)
            .map(|log| format!("the recovery window of {} needs it", log.name()))
    }

    /// Why the backup is kept as the latest, if it is. Only a later backup of the same Cluster replaces it, and not
    /// one of a new Cluster with the same name.
    fn needed_as_latest(&self) -> Option<String> {
        let backup = self.backup;
        let policy = self.ctx.get::<BackupPolicy>(backup.namespace(), &backup.spec.backup_policy_name);
        let recorded = || backup.status.as_ref()?.retention_policy;
        if policy.map_or_else(recorded, |policy| policy.spec.retention_policy) == Some(BackupRetention::None) {
            return None;
        }
        let mut others =
            siblings(self.ctx, backup).into_iter().filter(|sibling| is_available(sibling) && !is_continuous(sibling));
        if is_continuous(backup) {
            let need = "its recovery window has the latest data of its Cluster".to_owned();
            let Ok(set) = action_set(self.ctx, backup) else { return Some(need) };
            let log_ranges = window::LogRange::all(self.ctx, backup, &self.status, set);
            let last = log_ranges.iter().rfind(|range| range.window().is_some())?;
            let confidence = last.bases.iter().map(|(_, base)| Confidence::of(base)).max().unwrap_or(Confidence::Good);
            let is_later = |other: &Backup| window::span_of(other).is_some_and(|span| span.start >= last.span.end);
            return (!others.any(|other| is_later(other) && Confidence::of(other) >= confidence)).then_some(need);
        }
        let end = |backup: &Backup| window::span_of(backup).map(|span| (span.end, backup.name().to_owned()));
        let replaces = |other: &Backup| {
            // An increment would otherwise keep its whole chain after its schedule was turned off.
            let method = backup.status.iter().flat_map(|status| &status.backup_method).next();
            let full_method = method.map_or("", |method| &method.basics.compatible_method);
            [method_name(backup), full_method].contains(&method_name(other))
                && end(other) > end(backup)
                && Confidence::of(other) >= Confidence::of(backup)
        };
        (!others.any(replaces)).then(|| "it is the latest of its method, or the latest good one".into())
    }
}

/// Names the Backup or Restore that needs this backup's files, if there is one.
pub fn dependent(ctx: &Context, backup: &Backup) -> Option<String> {
    let is_child = |other: &&Backup| {
        other.phase() != BackupPhase::Failed
            && other.status.as_ref().is_some_and(|status| status.parent_backup_name == backup.name())
    };
    let siblings = siblings(ctx, backup);
    let child = siblings.iter().copied().find(is_child).map(|child| format!("Backup {} builds on it", child.name()));
    let mut sources = siblings.into_iter().filter(|sibling| is_continuous(sibling)).chain([backup]);
    child.or_else(|| {
        sources
            .find_map(|source| running_restore(ctx, source))
            .map(|restore| format!("{} may be reading it", restore.key()))
    })
}

pub fn still_needed(backup: &Backup, message: &str) -> Wait {
    backup.key().wait(Reason::StillNeeded, message)
}
