//! When a Backup expires, and what keeps it all the same.

use ashlar_api::{
    Reason, Wait,
    backup::{Backup, BackupPhase, BackupPolicy, BackupRetention},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event};

use super::{
    Step, Subject, action_set, continuous::horizon, damage, is_log, is_whole, proof, restore, siblings, window,
};

impl Subject<'_, '_> {
    pub(super) fn expire(&mut self) -> Step {
        // The period may have been edited since.
        if let Some((phase, time)) = self.status.phase.zip(self.status.completion_timestamp.clone()) {
            super::period::parse(&self.backup.spec.retention_period)
                .map_err(|fault| self.backup.key().invalid(fault))?;
            self.end(phase, time.0);
        }
        if !self.status.expiration.as_ref().is_some_and(|time| self.ctx.has_elapsed(time.0, 0)) {
            return Ok(());
        }
        let need = || dependent(self.ctx, self.backup).or(self.window_need()).or(self.is_last());
        match need().filter(|_| self.backup.phase() == BackupPhase::Completed) {
            Some(need) => Err(kept(self.backup, &format!("it has expired, but {need}")).into()),
            None => {
                self.ctx.delete(self.backup, Some(Event::normal("Expired", "its retention period is over")));
                Ok(())
            }
        }
    }

    fn window_need(&self) -> Option<String> {
        let needs = |log: &&Backup| {
            // In doubt it stays.
            let (Some(status), Ok(set)) = (&log.status, action_set(self.ctx, log)) else { return true };
            let horizon = horizon(self.ctx, &log.spec.retention_period);
            let stretches = window::Stretch::all(self.ctx, log, status, set);
            let newest = window::newest(&stretches);
            let live = stretches
                .iter()
                .enumerate()
                .filter(|(place, it)| Some(*place) == newest || Some(it.span.end) >= horizon);
            live.flat_map(|(_, it)| it.needed(horizon)).any(|(_, base)| base.uid() == self.backup.uid())
        };
        let logs = siblings(self.ctx, self.backup).into_iter().filter(|it| is_log(it) && !it.is_terminating());
        logs.filter(|log| log.phase() != BackupPhase::Failed)
            .find(needs)
            .map(|log| format!("the recovery window of {} needs it", log.name()))
    }

    /// Only a later backup of the same Cluster replaces one, so a new Cluster of the same name replaces none.
    fn is_last(&self) -> Option<String> {
        let backup = self.backup;
        let policy = self.ctx.get::<BackupPolicy>(backup.namespace(), &backup.spec.backup_policy_name);
        let recorded = || backup.status.as_ref()?.retention_policy;
        if policy.map_or_else(recorded, |policy| policy.spec.retention_policy) == Some(BackupRetention::None) {
            return None;
        }
        let mut others = siblings(self.ctx, backup).into_iter().filter(|it| is_whole(it) && !is_log(it));
        if is_log(backup) {
            let need = "its recovery window has the latest data of its Cluster".to_owned();
            let Ok(set) = action_set(self.ctx, backup) else { return Some(need) };
            let stretches = window::Stretch::all(self.ctx, backup, &self.status, set);
            let last = stretches.iter().rfind(|it| it.window().is_some())?;
            let trust = last.bases.iter().map(|(_, base)| Trust::of(base)).max().unwrap_or(Trust::Good);
            let is_later = |it: &Backup| window::span_of(it).is_some_and(|span| span.start >= last.span.end);
            return (!others.any(|it| is_later(it) && Trust::of(it) >= trust)).then_some(need);
        }
        let end = |backup: &Backup| window::span_of(backup).map(|span| (span.end, backup.name().to_owned()));
        let replaces = |it: &Backup| {
            it.spec.backup_method == backup.spec.backup_method
                && end(it) > end(backup)
                && Trust::of(it) >= Trust::of(backup)
        };
        (!others.any(replaces)).then(|| "it is the latest of its method, or the latest good one".into())
    }
}

/// How likely a completed backup is to restore. None gives way to one that is less so.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    Damaged,
    /// Its verification has failed, which may be for want of room.
    Refuted,
    /// Its verification has not ended.
    Unproven,
    Good,
}

impl Trust {
    pub fn of(backup: &Backup) -> Self {
        if damage::is_damaged(backup) {
            Self::Damaged
        } else if proof::is_refuted(backup) {
            Self::Refuted
        } else if proof::is_in_doubt(backup) {
            Self::Unproven
        } else {
            Self::Good
        }
    }
}

/// What would be of no use, or would fail, without the backup's files.
pub fn dependent(ctx: &Context, backup: &Backup) -> Option<String> {
    let builds_on_it = |it: &&Backup| {
        it.phase() != BackupPhase::Failed
            && it.status.as_ref().is_some_and(|status| status.parent_backup_name == backup.name())
    };
    let siblings = siblings(ctx, backup);
    let child =
        siblings.iter().copied().find(builds_on_it).map(|child| format!("Backup {} builds on it", child.name()));
    let mut sources = siblings.into_iter().filter(|it| is_log(it)).chain([backup]);
    child.or_else(|| {
        sources.find_map(|it| restore::reading(ctx, it)).map(|restore| format!("{} may be reading it", restore.key()))
    })
}

pub fn kept(backup: &Backup, message: &str) -> Wait {
    backup.key().wait(Reason::StillNeeded, message)
}
