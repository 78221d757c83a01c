//! The Backup controller. It moves no data itself: each step is a worker pod that runs a command of an ActionSet.
//!
//! ```text
//! New ─▶ Running ─▶ Completed ─▶ Deleting
//!           └─────▶ Failed (its files are removed)
//! ```

mod continuous;
mod continuous_end;
mod damage;
mod history;
mod left_behind;
mod passwords;
mod pod_backup;
mod protection;
mod removal;
mod retention;
mod snapshots;
mod start;
mod steps;
mod verification;

use ashlar_api::{
    Reason,
    backup::{Backup, BackupPhase, BackupStatus},
    keys::annotation,
    legacy::successors,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event};
use ashlar_shared::{
    conditions::{Conditions, NOTICE},
    overdue, period,
};
use jiff::Timestamp;

use crate::{
    catalog::{
        health::{INTACT, VERIFIED, damage_wait},
        is_continuous,
    },
    step::{Step, Stop, dated_waits},
    time::{duration, floor_to_second},
    worker::{Workers, reports},
};

pub use self::{continuous_end::unfinished_archive, protection::is_wiped_with, removal::is_file_deletion_undecided};

/// One reconcile of a Backup, with the status that it will write.
struct BackupContext<'s, 'a> {
    ctx: &'s mut Context<'a>,
    backup: &'a Backup,
    status: BackupStatus,
}

pub fn reconcile<'a>(ctx: &mut Context<'a>, backup: &'a Backup) {
    let mut context = BackupContext { ctx, backup, status: backup.status.clone().unwrap_or_default() };
    let outcome = context.record_cluster().and_then(|()| context.advance());
    context.report(outcome);
}

impl<'a> BackupContext<'_, 'a> {
    fn advance(&mut self) -> Step {
        if let Some(pause) = self.ctx.pause.clone() {
            let has_ended = matches!(self.backup.phase(), BackupPhase::Completed | BackupPhase::Failed);
            return if has_ended && !self.backup.is_terminating() { Ok(()) } else { Err(pause.into()) };
        }
        if self.backup.is_terminating() {
            self.status.phase = Some(BackupPhase::Deleting);
            return self.remove().map_err(|stop| stop.into_wait().into());
        }
        if !protection::protect(self.ctx, self.backup) {
            return Ok(());
        }
        self.workers().free_claims(self.ctx);
        self.check_snapshots_exist();
        self.record_damage();
        match self.backup.phase() {
            BackupPhase::New if self.backup.annotation(annotation::ORIGIN).is_some() => {
                Err(self.backup.key().wait(Reason::Reconciling, "it is being imported").into())
            }
            BackupPhase::New => self.start(),
            BackupPhase::Failed => {
                let cleaned = self.clean_up_failure();
                self.expire().and(cleaned).map_err(|stop| stop.into_wait().into())
            }
            _ if is_continuous(self.backup) && self.backup.annotation(annotation::ORIGIN).is_none() => {
                self.keep_archiving()
            }
            BackupPhase::Completed | BackupPhase::Deleting => {
                let results = [self.recover_passwords(), self.verify(), self.expire(), self.show_windows()];
                let mut results = results.into_iter().chain([self.describe_health()]);
                results.try_for_each(|result| result.map_err(|stop| stop.into_wait().into()))
            }
            BackupPhase::Running | BackupPhase::InProgress => self.run_steps(),
        }
    }

    fn workers(&self) -> Workers<'a> {
        Workers::of(self.backup)
    }

    fn end(&mut self, phase: BackupPhase, time: Timestamp) {
        self.status.phase = Some(phase);
        self.status.completion_timestamp = floor_to_second(time);
        self.status.duration = duration(&self.status.start_timestamp, time);
        let retention = period::parse(&self.backup.spec.retention_period).ok().flatten();
        self.status.expiration = retention.and_then(|retention| floor_to_second(time.checked_add(retention).ok()?));
    }

    fn report(mut self, outcome: Step) {
        match outcome {
            Ok(()) => {}
            Err(Stop::Wait(wait)) => self.ctx.wait(wait),
            Err(Stop::Fail(fault)) => {
                self.status.failure_reason = fault.to_string();
                self.end(BackupPhase::Failed, self.ctx.now());
            }
        }
        let Self { ctx, backup, mut status } = self;
        let phase = *status.phase.get_or_insert_default();
        status.progress =
            reports::progress(ctx, &Workers::of(backup).pods(ctx)).filter(|_| phase == BackupPhase::Running);
        let old = std::mem::take(&mut status.waits);
        status.waits = dated_waits(ctx, &old);
        status.message = status.waits.first().map_or(status.failure_reason.clone(), ToString::to_string);
        if phase == BackupPhase::Deleting {
            let obstacle = status.waits.first().filter(|wait| wait.reason != Reason::Transferring);
            let obstacle = obstacle.filter(|wait| wait.reason != Reason::Reconciling).map(ToString::to_string);
            status.deletion_failure_reason = obstacle.unwrap_or(status.deletion_failure_reason);
        }
        let mut conditions = Conditions::new(ctx, backup, &status.conditions);
        let is_archiving = is_continuous(backup) && phase == BackupPhase::Running && status.waits.is_empty();
        let is_usable = phase == BackupPhase::Completed && damage_wait(backup, &status).is_none();
        conditions.set("Ready", is_usable || is_archiving, phase, &status.message);
        for name in [VERIFIED, INTACT, continuous_end::FLUSHED] {
            conditions.keep(name);
        }
        let (asked, used) =
            (&backup.spec.backup_method, status.backup_method.as_ref().map(|method| &*method.basics.name));
        let substitute = successors::backup_method(asked).filter(|successor| used == Some(*successor));
        let substitute = substitute.map(|method| format!("{asked} runs as {method}, whose files only Ashlar restores"));
        conditions
            .set_list(NOTICE, status.extras.iter().filter_map(|extra| extra.get("notice").cloned()).chain(substitute));
        status.conditions = conditions.list;
        let change = if phase == backup.phase() {
            None
        } else if phase == BackupPhase::Failed {
            Some(Event::warning(phase, &status.failure_reason))
        } else {
            Some(Event::normal(phase, format!("the phase is {phase}")))
        };
        let events = change.into_iter().chain(overdue::warnings(&old, &status.waits)).collect();
        ctx.report(backup, backup.status.as_ref(), &status, events);
    }
}
