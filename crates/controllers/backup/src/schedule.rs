//! The BackupSchedule controller. It creates a Backup whenever one is due, and keeps one running for each archive.
//!
//! A Backup's name contains the time at which it was due, so none is created twice.

use ashlar_api::{
    Reason, Wait,
    backup::{
        Backup, BackupPhase, BackupPolicy, BackupSchedule, BackupSpec, BackupType, EntryStatus, ScheduleEntry,
        SchedulePhase, ScheduleStatus,
    },
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, labels};
use ashlar_runtime::{Context, Event, digest::digest};
use ashlar_shared::{conditions, overdue, period, truncate::truncate, validate};
use chrono::DateTime;
use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::{
    catalog::{
        health::{INTACT, VERIFIED},
        is_available, of_policy, window,
    },
    definitions,
    step::dated_waits,
    storage::Access,
    time::floor_to_second,
};

const DEFAULT_INTERVAL_SECONDS: i64 = 60;
/// A base backup must start after its archive does, by the clocks of two different pods.
const SKEW_SECONDS: i64 = 3;
const RETRY_SECONDS: i64 = 300;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("the cronExpression {text:?} is not five fields, in UTC: {cause}")]
struct InvalidCron {
    text: String,
    cause: String,
}
struct CronSchedule(Cron);

impl CronSchedule {
    fn parse(text: &str) -> Result<Self, InvalidCron> {
        let parser =
            CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true).build();
        parser.parse(text.trim()).map(Self).map_err(|error| InvalidCron { text: text.into(), cause: error.to_string() })
    }

    fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let found = self.0.find_next_occurrence(&DateTime::from_timestamp(time.as_second(), 0)?, false).ok()?;
        Timestamp::from_second(found.timestamp()).ok()
    }

    fn latest_by(&self, time: Timestamp) -> Option<Timestamp> {
        let found = self.0.find_previous_occurrence(&DateTime::from_timestamp(time.as_second(), 0)?, true).ok()?;
        Timestamp::from_second(found.timestamp()).ok()
    }
}

/// A schedule, its policy, and the policy's Backups.
struct Scheduler<'a> {
    schedule: &'a BackupSchedule,
    policy: &'a BackupPolicy,
    backups: Vec<&'a Backup>,
}

fn enabled(schedule: &BackupSchedule) -> impl Iterator<Item = &ScheduleEntry> {
    schedule.spec.schedules.iter().filter(|entry| entry.enabled == Some(true) && !schedule.is_terminating())
}

fn prefix(schedule: &BackupSchedule, entry: &ScheduleEntry) -> String {
    let base_name = schedule.name().trim_end_matches("-backup-schedule");
    format!("{}-{}-", truncate(base_name, 100), entry.title().to_lowercase().replace('_', "-"))
}

/// An archive has one location and one passphrase, so its name changes with either, which starts a new archive.
fn archive_name(schedule: &BackupSchedule, policy: &BackupPolicy, entry: &ScheduleEntry, repo: &str) -> String {
    let spec = &policy.spec;
    let location = digest(&(policy.uid(), repo, &spec.path_prefix, &spec.encryption_config));
    let record = schedule.status.as_ref().and_then(|status| status.schedules.get(entry.title()));
    // This time is set when an earlier archive in the same location had to be abandoned.
    let location = match record.and_then(|record| record.last_schedule_time.as_ref()) {
        Some(time) => digest(&(location, time)),
        None => location,
    };
    format!("{}{location:.8}", prefix(schedule, entry))
}

/// The archiving interval in seconds. None if no policy or schedule wants this continuous Backup any more.
pub fn archive_interval(ctx: &Context, log: &Backup) -> Option<i64> {
    let policy = ctx.get::<BackupPolicy>(log.namespace(), &log.spec.backup_policy_name);
    let policy = policy.filter(|_| log.annotation(annotation::SUPERSEDED).is_none())?;
    let owner = policy.controller().filter(|owner| owner.kind == "Cluster");
    if owner.is_some_and(|cluster| cluster.uid != log.label(label::BACKUP_CLUSTER_UID)) {
        return None;
    }
    let Some(name) = log.annotation(label::BACKUP_SCHEDULE) else { return Some(DEFAULT_INTERVAL_SECONDS) };
    let schedule = ctx.get::<BackupSchedule>(log.namespace(), name)?;
    let repo = Access::name_for(ctx, policy).unwrap_or(log.label(label::BACKUP_REPO));
    let entry = enabled(schedule).find(|entry| archive_name(schedule, policy, entry, repo) == log.name())?;
    let cron = CronSchedule::parse(&entry.cron_expression).ok();
    let first = cron.as_ref().and_then(|cron| cron.after(Timestamp::UNIX_EPOCH));
    let step = cron.zip(first).and_then(|(cron, first)| Some(cron.after(first)?.as_second() - first.as_second()));
    Some(step.unwrap_or(DEFAULT_INTERVAL_SECONDS))
}

pub fn reconcile<'a>(ctx: &mut Context<'a>, schedule: &'a BackupSchedule) {
    let old = schedule.status.clone().unwrap_or_default();
    let mut status = ScheduleStatus { observed_generation: schedule.metadata.generation, ..Default::default() };
    let titles = Vec::from_iter(schedule.spec.schedules.iter().map(|entry| entry.title().to_owned()));
    let policy = validate::distinct("schedules", &titles).map_err(|fault| schedule.key().invalid(fault));
    let policy =
        policy.and_then(|()| ctx.require::<BackupPolicy>(schedule.namespace(), &schedule.spec.backup_policy_name));
    let policy = ctx.pause.clone().map_or(policy, Err);
    match ctx.attempt(policy).filter(|_| enabled(schedule).next().is_some()) {
        None => {
            status.schedules = enabled(schedule)
                .filter_map(|entry| Some((entry.title().into(), old.schedules.get(entry.title())?.clone())))
                .collect()
        }
        Some(policy) => {
            let scheduler = Scheduler { schedule, policy, backups: of_policy(ctx, policy.namespace(), policy.name()) };
            for entry in enabled(schedule) {
                let mut record = old.schedules.get(entry.title()).cloned().unwrap_or_default();
                let fault = scheduler.advance(ctx, entry, &mut record).err();
                record.failure_reason = fault.as_ref().map(ToString::to_string).unwrap_or_default();
                record.phase = Some(if fault.as_ref().is_some_and(is_failure) {
                    SchedulePhase::Failed
                } else {
                    SchedulePhase::Available
                });
                if let Some(wait) = fault {
                    ctx.wait(wait);
                }
                status.schedules.insert(entry.title().into(), record);
            }
        }
    }
    status.waits = dated_waits(ctx, &old.waits);
    status.message = status.waits.first().map(ToString::to_string).unwrap_or_default();
    let fault = status.waits.first().filter(|wait| is_failure(wait));
    status.failure_reason = fault.map(ToString::to_string).unwrap_or_default();
    status.phase = Some(if fault.is_some() { SchedulePhase::Failed } else { SchedulePhase::Available });
    let events = overdue::warnings(&old.waits, &status.waits).collect();
    ctx.report(schedule, schedule.status.as_ref(), &status, events);
}

fn is_failure(wait: &Wait) -> bool {
    wait.reason.info().depth <= Reason::ActionFailed.info().depth
}

impl<'a> Scheduler<'a> {
    fn advance(&self, ctx: &mut Context<'a>, entry: &ScheduleEntry, record: &mut EntryStatus) -> Result<(), Wait> {
        let invalid = |fault: String| self.schedule.key().invalid(fault).at("spec.schedules");
        let kind = definitions::method_action_set(ctx, definitions::find_method(self.policy, &entry.backup_method)?)?
            .spec
            .backup_type;
        period::parse(&entry.retention_period).map_err(|error| invalid(error.to_string()))?;
        let cron = CronSchedule::parse(&entry.cron_expression).map_err(|error| invalid(error.to_string()))?;
        record.enabled_since = record.enabled_since.take().or(floor_to_second(ctx.now()));
        if kind == BackupType::Continuous {
            return self.ensure_archive(ctx, entry, record);
        }
        let next = cron.after(ctx.now()).ok_or_else(|| invalid(format!("{:?} never comes", entry.cron_expression)))?;
        // Asks for a reconcile when the next backup is due.
        ctx.has_elapsed(next, 0);

        let prefix = prefix(self.schedule, entry);
        let is_own = |backup: &&Backup| {
            backup.name().strip_prefix(&prefix).is_some_and(|rest| rest.len() == 14) && !backup.is_terminating()
        };
        let own = Vec::from_iter(self.backups.iter().copied().filter(is_own));
        let done = own
            .iter()
            .filter(|backup| is_available(backup))
            .filter_map(|backup| backup.status.as_ref()?.completion_timestamp.clone());
        record.last_successful_time = done.chain(record.last_successful_time.take()).max();
        let running = own.iter().find(|backup| !matches!(backup.phase(), BackupPhase::Completed | BackupPhase::Failed));

        let last =
            record.last_schedule_time.as_ref().or(record.enabled_since.as_ref()).map_or(ctx.now(), |time| time.0);
        let due = cron.latest_by(ctx.now()).filter(|due| *due > last);
        let deadline = self.schedule.spec.starting_deadline_minutes.filter(|minutes| *minutes > 0);
        let is_late = due.zip(deadline).is_some_and(|(due, minutes)| ctx.has_elapsed(due, minutes.saturating_mul(60)));
        let exists = |time| self.backups.iter().any(|backup| backup.name() == self.name(entry, time));
        if let Some(due) = due.filter(|due| exists(*due)) {
            record.last_schedule_time = floor_to_second(due);
        }
        let base_due = self.lacks_base_since().filter(|_| kind == BackupType::Full);
        let base_due =
            base_due.map(|since| next_attempt(since, &own)).filter(|time| ctx.has_elapsed(*time, SKEW_SECONDS));
        // A backup that has failed is tried again before the next one is due, unless the user has set a deadline.
        let has_failed = deadline.is_none() && own.last().is_some_and(|backup| backup.phase() == BackupPhase::Failed);
        let retry = has_failed.then(|| next_attempt(last - SignedDuration::from_secs(1), &own));
        let extra = base_due.or(retry.filter(|time| ctx.has_elapsed(*time, 0)));
        let start = due.filter(|due| !exists(*due) && !is_late).or(extra.filter(|time| !exists(*time)));
        if let Some(time) = start
            && running.is_none()
        {
            self.create_backup(ctx, entry, &self.name(entry, time));
        }
        if let Some(due) = due.filter(|due| is_late && !exists(*due)) {
            return Err(self.schedule.key().wait(
                Reason::BackupFailed,
                format!("the backup of {due} was left out, since it could not begin in time"),
            ));
        }
        running
            .and_then(|backup| blocking_wait(backup))
            .or(own
                .iter()
                .rfind(|backup| running.is_none_or(|running| running.uid() != backup.uid()))
                .and_then(|backup| failure(backup)))
            .map_or(Ok(()), Err)
    }

    fn name(&self, entry: &ScheduleEntry, time: Timestamp) -> String {
        format!("{}{}", prefix(self.schedule, entry), time.strftime("%Y%m%d%H%M%S"))
    }

    /// The time since which an archive has had no base backup.
    fn lacks_base_since(&self) -> Option<Timestamp> {
        let mut statuses = self.backups.iter().flat_map(|backup| &backup.status);
        let log = statuses.find(|status| status.waits.iter().any(|wait| wait.reason == Reason::NoBaseBackup))?;
        let gap = window::last_gap(log).map(|gap| gap.end);
        gap.or(log.time_range.as_ref().and_then(window::span).map(|span| span.start))
    }

    fn ensure_archive(
        &self,
        ctx: &mut Context<'a>,
        entry: &ScheduleEntry,
        record: &mut EntryStatus,
    ) -> Result<(), Wait> {
        let name = archive_name(self.schedule, self.policy, entry, Access::name_for(ctx, self.policy)?);
        let Some(log) = self.backups.iter().find(|backup| backup.name() == name) else {
            self.create_backup(ctx, entry, &name);
            return Ok(());
        };
        if needs_new_name(log) {
            record.last_schedule_time = floor_to_second(ctx.now());
            return failure(log).map_or(Ok(()), Err);
        }
        if log.spec.retention_period != entry.retention_period {
            ctx.patch(*log, json!({"spec": {"retentionPeriod": entry.retention_period}}), None);
        }
        // A failed archive holds no data and the cause may be gone, so it is deleted and created again.
        let ended = log.status.as_ref().and_then(|status| status.completion_timestamp.as_ref());
        if log.phase() == BackupPhase::Failed
            && ended.is_some_and(|time| ctx.has_elapsed(time.0, DEFAULT_INTERVAL_SECONDS))
        {
            ctx.delete(*log, None);
        }
        let no_base = log
            .status
            .iter()
            .flat_map(|status| &status.waits)
            .find(|wait| wait.reason == Reason::NoBaseBackup)
            .cloned();
        failure(log).or(blocking_wait(log)).or(no_base).map_or(Ok(()), Err)
    }

    fn create_backup(&self, ctx: &mut Context, entry: &ScheduleEntry, name: &str) {
        let spec = BackupSpec {
            backup_method: entry.backup_method.clone(),
            backup_policy_name: self.policy.name().into(),
            deletion_policy: "Delete".into(),
            parameters: entry.parameters.clone(),
            parent_backup_name: String::new(),
            retention_period: entry.retention_period.clone(),
        };
        let mut backup = Backup::new(name, spec);
        let schedule = self.schedule.name();
        backup.metadata.namespace.clone_from(&self.schedule.metadata.namespace);
        backup.metadata.labels =
            Some(labels([(label::AUTOMATIC_BACKUP, "true"), (label::BACKUP_SCHEDULE, truncate(schedule, 63))]));
        // The annotation has the full name, which may be too long for a label.
        let mut annotations = labels([(label::BACKUP_SCHEDULE, schedule)]);
        if entry.verify {
            annotations.insert(annotation::VERIFY.into(), "true".into());
        }
        backup.metadata.annotations = Some(annotations);
        ctx.create(&backup, Some(Event::normal("Created", format!("created Backup {name}"))));
    }
}

/// Whether the next archive needs another name, because this one is imported, is of data that has been replaced, leaves
/// its files behind, or may have failed on files that were left behind.
fn needs_new_name(log: &Backup) -> bool {
    let has_failed = log.status.as_ref().is_some_and(|status| !status.failure_reason.is_empty());
    [annotation::ORIGIN, annotation::SUPERSEDED].iter().any(|key| log.annotation(key).is_some())
        || (log.is_terminating() && (has_failed || log.spec.deletion_policy != "Delete"))
}

/// When to take a backup that has been lacking since `since`. Each useless attempt doubles the delay.
fn next_attempt(since: Timestamp, own: &[&Backup]) -> Timestamp {
    let statuses = own.iter().flat_map(|backup| &backup.status);
    let attempts = statuses.filter(|status| status.start_timestamp.as_ref().is_none_or(|start| start.0 > since));
    let ends = Vec::from_iter(attempts.filter_map(|status| Some(status.completion_timestamp.as_ref()?.0)));
    let delay = SignedDuration::from_secs(RETRY_SECONDS << ends.len().saturating_sub(1).min(16));
    ends.into_iter().max().map_or(since, |end| end.saturating_add(delay).unwrap_or(Timestamp::MAX))
}

fn blocking_wait(backup: &Backup) -> Option<Wait> {
    backup.status.as_ref()?.waits.iter().find(|wait| is_failure(wait) || wait.overdue).cloned()
}

fn failure(backup: &Backup) -> Option<Wait> {
    let status = backup.status.as_ref()?;
    let failed = |name| conditions::find(&status.conditions, name).filter(|condition| condition.status == "False");
    let failed_check = failed(INTACT).or(failed(VERIFIED));
    let cause = Some(&status.failure_reason)
        .filter(|cause| !cause.is_empty())
        .or(failed_check.map(|condition| &condition.message))?;
    Some(backup.key().wait(Reason::BackupFailed, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cron_expressions_are_read_as_kubernetes_reads_them() {
        let after = |text| {
            CronSchedule::parse(text)
                .map(|cron| cron.after("2026-01-01T00:00:00Z".parse().unwrap()).map(|time| time.to_string()))
        };
        for (text, expected) in [
            ("0 18 * * *", "2026-01-01T18:00:00Z"),
            (" 0  18 * * *\n", "2026-01-01T18:00:00Z"),
            ("*/5 * * * *", "2026-01-01T00:05:00Z"),
            ("0/5 * * * *", "2026-01-01T00:05:00Z"),
            ("0 0 15 * 0", "2026-01-04T00:00:00Z"),
            ("0 0 * * sun", "2026-01-04T00:00:00Z"),
            ("@daily", "2026-01-02T00:00:00Z"),
        ] {
            assert_eq!(after(text), Ok(Some(expected.into())), "{text}");
        }
        assert!(
            ["", "0 0 18 * * *", "61 * * * *", "CRON_TZ=UTC 0 0 * * *"].into_iter().all(|text| after(text).is_err())
        );
    }
}
