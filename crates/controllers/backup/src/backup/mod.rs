//! Backups and restores. The planners move no data: each step is a pod, a worker, that runs a command of an ActionSet.
//!
//! ```text
//! New ─▶ Running ─▶ Completed ─▶ Deleting
//!           └─────▶ Failed (its files are removed)
//! ```

mod beginning;
mod continuous;
mod damage;
pub mod definitions;
mod ending;
mod history;
mod intent;
mod left;
pub mod moment;
mod part;
mod passwords;
mod period;
mod proof;
mod removal;
mod reports;
pub mod repository;
pub mod restore;
mod retention;
pub mod schedule;
pub mod snapshot;
mod taking;
mod targets;
mod volumes;
mod window;
mod worker;

use ashlar_api::{
    Reason, Wait,
    backup::{ActionSet, Backup, BackupPhase, BackupStatus, BackupType},
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Context, Event};
use ashlar_shared::{conditions::Conditions, index, overdue, truncate::truncate};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use self::worker::Crew;
use crate::scopes;

pub use self::{ending::open_log, intent::is_wiped_with, removal::is_undecided};

/// Why a step has not ended well.
#[derive(Clone)]
pub enum Stop {
    Wait(Wait),
    /// Waiting would not help.
    Fail(Wait),
}

impl From<Wait> for Stop {
    fn from(wait: Wait) -> Self {
        Self::Wait(wait)
    }
}

impl Stop {
    pub fn into_wait(self) -> Wait {
        let (Self::Wait(wait) | Self::Fail(wait)) = self;
        wait
    }
}

type Step<T = ()> = Result<T, Stop>;

/// A Backup, with what its status is to say.
struct Subject<'s, 'a> {
    ctx: &'s mut Context<'a>,
    backup: &'a Backup,
    status: BackupStatus,
}

pub fn plan<'a>(ctx: &mut Context<'a>, backup: &'a Backup) {
    let mut subject = Subject { ctx, backup, status: backup.status.clone().unwrap_or_default() };
    let outcome = subject.record_cluster().and_then(|()| subject.advance());
    subject.report(outcome);
}

impl<'a> Subject<'_, 'a> {
    fn advance(&mut self) -> Step {
        if let Some(pause) = self.ctx.pause.clone() {
            let is_at_rest = matches!(self.backup.phase(), BackupPhase::Completed | BackupPhase::Failed);
            return if is_at_rest && !self.backup.is_terminating() { Ok(()) } else { Err(pause.into()) };
        }
        if self.backup.is_terminating() {
            self.status.phase = Some(BackupPhase::Deleting);
            return self.remove().map_err(|stop| stop.into_wait().into());
        }
        if !intent::protect(self.ctx, self.backup) {
            return Ok(());
        }
        self.crew().free_claims(self.ctx);
        self.note_damage();
        match self.backup.phase() {
            BackupPhase::New if self.backup.annotation(annotation::ORIGIN).is_some() => {
                Err(self.backup.key().wait(Reason::Reconciling, "it is being imported").into())
            }
            BackupPhase::New => self.begin(),
            BackupPhase::Failed => {
                let tidied = self.tidy_failure();
                self.expire().and(tidied).map_err(|stop| stop.into_wait().into())
            }
            _ if is_log(self.backup) && self.backup.annotation(annotation::ORIGIN).is_none() => self.keep_archiving(),
            BackupPhase::Completed | BackupPhase::Deleting => {
                let results = [self.recover_passwords(), self.prove(), self.expire(), self.show_windows()];
                let mut results = results.into_iter().chain([self.describe_verdict()]);
                results.try_for_each(|result| result.map_err(|stop| stop.into_wait().into()))
            }
            BackupPhase::Running | BackupPhase::InProgress => self.take(),
        }
    }

    fn crew(&self) -> Crew<'a> {
        Crew::of(self.backup)
    }

    fn end(&mut self, phase: BackupPhase, time: Timestamp) {
        self.status.phase = Some(phase);
        self.status.completion_timestamp = whole(time);
        self.status.duration = duration(&self.status.start_timestamp, time);
        let life = period::parse(&self.backup.spec.retention_period).ok().flatten();
        self.status.expiration = life.and_then(|life| whole(time.checked_add(life).ok()?));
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
        let old = std::mem::take(&mut status.waits);
        status.waits = dated_waits(ctx, &old);
        status.message = status.waits.first().map_or(status.failure_reason.clone(), ToString::to_string);
        if phase == BackupPhase::Deleting {
            let obstacle = status.waits.first().filter(|wait| wait.reason != Reason::Transferring);
            let obstacle = obstacle.filter(|wait| wait.reason != Reason::Reconciling).map(ToString::to_string);
            status.deletion_failure_reason = obstacle.unwrap_or(status.deletion_failure_reason);
        }
        let mut conditions = Conditions::new(ctx, backup, &status.conditions);
        let is_archiving = is_log(backup) && phase == BackupPhase::Running && status.waits.is_empty();
        let is_usable = phase == BackupPhase::Completed && damage::complaint(backup, &status).is_none();
        conditions.set("Ready", is_usable || is_archiving, phase, &status.message);
        [proof::VERIFIED, damage::INTACT, ending::FLUSHED].into_iter().for_each(|name| conditions.keep(name));
        status.conditions = conditions.list;
        let change = match phase {
            _ if phase == backup.phase() => None,
            BackupPhase::Failed => Some(Event::warning(phase, &status.failure_reason)),
            _ => Some(Event::normal(phase, format!("the phase is {phase}"))),
        };
        let events = change.into_iter().chain(overdue::warnings(&old, &status.waits)).collect();
        ctx.report(backup, backup.status.as_ref(), &status, events);
    }
}

fn dated_waits(ctx: &mut Context, old: &[Wait]) -> Vec<Wait> {
    let mut waits = ctx.waits();
    waits.iter_mut().for_each(|wait| overdue::date(ctx, wait, old));
    waits
}

/// The API keeps whole seconds.
fn whole(time: Timestamp) -> Option<Time> {
    Timestamp::from_second(time.as_second()).ok().map(Time)
}

/// For a time before which something must not be taken to have happened.
fn whole_after(time: Timestamp) -> Option<Time> {
    Timestamp::from_second(time.as_second() + i64::from(time.subsec_nanosecond() > 0)).ok().map(Time)
}

fn duration(start: &Option<Time>, end: Timestamp) -> String {
    start.as_ref().map(|start| format!("{}s", (end.as_second() - start.0.as_second()).max(0))).unwrap_or_default()
}

fn is_log(backup: &Backup) -> bool {
    backup.label(label::BACKUP_TYPE) == BackupType::Continuous.to_string()
}

/// Whether a Backup archives the log of an InstanceSet's pods.
pub fn is_archived(ctx: &Context, set: &dyn AnyObject) -> bool {
    let backups = ctx.list::<Backup>(&index::cluster(set.namespace(), set.label(label::INSTANCE)));
    let member = if set.label(label::SHARDING).is_empty() { label::COMPONENT } else { label::SHARDING };
    backups.into_iter().any(|it| {
        is_log(it)
            && it.phase() == BackupPhase::Running
            && it.label(member) == set.label(member)
            && set.annotation(annotation::CLUSTER_UID) == Some(it.label(label::BACKUP_CLUSTER_UID))
    })
}

/// The UID under which its files are described.
fn origin(backup: &Backup) -> &str {
    backup.annotation(annotation::ORIGIN).unwrap_or(backup.uid())
}

fn action_set<'a>(ctx: &Context<'a>, backup: &Backup) -> Result<&'a ActionSet, Wait> {
    let method = backup.status.as_ref().and_then(|status| status.backup_method.as_ref());
    ctx.require("", method.map_or("", |method| &method.basics.action_set_name))
}

/// The Backups of a policy's name, of whichever Cluster.
fn of_policy<'a>(ctx: &Context<'a>, namespace: &str, policy: &str) -> Vec<&'a Backup> {
    ctx.list(&scopes::backup_policy(namespace, policy))
}

/// The other Backups of the same database.
fn siblings<'a>(ctx: &Context<'a>, backup: &Backup) -> Vec<&'a Backup> {
    let mut all = of_policy(ctx, backup.namespace(), &backup.spec.backup_policy_name);
    all.retain(|it| {
        it.uid() != backup.uid() && it.label(label::BACKUP_CLUSTER_UID) == backup.label(label::BACKUP_CLUSTER_UID)
    });
    all
}

fn is_whole(backup: &Backup) -> bool {
    backup.phase() == BackupPhase::Completed && !backup.is_terminating()
}
