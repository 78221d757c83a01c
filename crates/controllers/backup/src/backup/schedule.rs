//! BackupSchedule: makes a Backup whenever one is due, and keeps one going for each log.
//!
//! A Backup's name holds the time that it was due, so none is made twice.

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
use ashlar_shared::{conditions, overdue, truncate::truncate, validate};
use chrono::DateTime;
use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{
    damage::INTACT, dated_waits, definitions, is_whole, of_policy, period, proof::VERIFIED, repository::Access, whole,
    window,
};

const DEFAULT_INTERVAL_SECONDS: i64 = 60;
/// A full backup is of use to a log only if it begins later, by the clocks of two pods.
const SKEW_SECONDS: i64 = 3;
const RETRY_SECONDS: i64 = 300;

struct Calendar(Cron);

impl Calendar {
    fn parse(text: &str) -> Result<Self, String> {
        let parser =
            CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true).build();
        let fault = |error| format!("the cronExpression {text:?} is not five fields, in UTC: {error}");
        parser.parse(text.trim()).map(Self).map_err(fault)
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

/// A schedule with its policy, and the Backups of that.
struct Agenda<'a> {
    schedule: &'a BackupSchedule,
    policy: &'a BackupPolicy,
    backups: Vec<&'a Backup>,
}

fn enabled(schedule: &BackupSchedule) -> impl Iterator<Item = &ScheduleEntry> {
    schedule.spec.schedules.iter().filter(|entry| entry.enabled == Some(true) && !schedule.is_terminating())
}

fn prefix(schedule: &BackupSchedule, entry: &ScheduleEntry) -> String {
    let subject = schedule.name().trim_end_matches("-backup-schedule");
    format!("{}-{}-", truncate(subject, 100), entry.title().to_lowercase().replace('_', "-"))
}

/// A log is in one place under one passphrase, so a change of either begins another.
fn log_name(schedule: &BackupSchedule, policy: &BackupPolicy, entry: &ScheduleEntry, repo: &str) -> String {
    let spec = &policy.spec;
    let place = digest(&(policy.uid(), repo, &spec.path_prefix, &spec.encryption_config));
    let record = schedule.status.as_ref().and_then(|status| status.schedules.get(entry.title()));
    // When the last log of this place had to be given up.
    let place = match record.and_then(|it| it.last_schedule_time.as_ref()) {
        Some(time) => digest(&(place, time)),
        None => place,
    };
    format!("{}{place:.8}", prefix(schedule, entry))
}

/// How many seconds may lie between two pieces of a log, if it is to be archived at all.
pub fn wants_log(ctx: &Context, log: &Backup) -> Option<i64> {
    let policy = ctx.get::<BackupPolicy>(log.namespace(), &log.spec.backup_policy_name)?;
    let owner = policy.controller().filter(|owner| owner.kind == "Cluster");
    if owner.is_some_and(|cluster| cluster.uid != log.label(label::BACKUP_CLUSTER_UID)) {
        return None;
    }
    let Some(name) = log.annotation(label::BACKUP_SCHEDULE) else { return Some(DEFAULT_INTERVAL_SECONDS) };
    let schedule = ctx.get::<BackupSchedule>(log.namespace(), name)?;
    let repo = Access::name_for(ctx, policy).unwrap_or(log.label(label::BACKUP_REPO));
    let entry = enabled(schedule).find(|entry| log_name(schedule, policy, entry, repo) == log.name())?;
    let calendar = Calendar::parse(&entry.cron_expression).ok();
    let first = calendar.as_ref().and_then(|calendar| calendar.after(Timestamp::UNIX_EPOCH));
    let step =
        calendar.zip(first).and_then(|(calendar, first)| Some(calendar.after(first)?.as_second() - first.as_second()));
    Some(step.unwrap_or(DEFAULT_INTERVAL_SECONDS))
}

pub fn plan<'a>(ctx: &mut Context<'a>, schedule: &'a BackupSchedule) {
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
                .filter_map(|it| Some((it.title().into(), old.schedules.get(it.title())?.clone())))
                .collect()
        }
        Some(policy) => {
            let agenda = Agenda { schedule, policy, backups: of_policy(ctx, policy.namespace(), policy.name()) };
            for entry in enabled(schedule) {
                let mut record = old.schedules.get(entry.title()).cloned().unwrap_or_default();
                let fault = agenda.advance(ctx, entry, &mut record).err();
                record.failure_reason = fault.as_ref().map(ToString::to_string).unwrap_or_default();
                record.phase = Some(if fault.as_ref().is_some_and(is_fault) {
                    SchedulePhase::Failed
                } else {
                    SchedulePhase::Available
                });
                fault.into_iter().for_each(|wait| ctx.wait(wait));
                status.schedules.insert(entry.title().into(), record);
            }
        }
    }
    status.waits = dated_waits(ctx, &old.waits);
    status.message = status.waits.first().map(ToString::to_string).unwrap_or_default();
    let fault = status.waits.first().filter(|wait| is_fault(wait));
    status.failure_reason = fault.map(ToString::to_string).unwrap_or_default();
    status.phase = Some(if fault.is_some() { SchedulePhase::Failed } else { SchedulePhase::Available });
    let events = overdue::warnings(&old.waits, &status.waits).collect();
    ctx.report(schedule, schedule.status.as_ref(), &status, events);
}

fn is_fault(wait: &Wait) -> bool {
    wait.reason.info().depth <= Reason::ActionFailed.info().depth
}

impl<'a> Agenda<'a> {
    fn advance(&self, ctx: &mut Context<'a>, entry: &ScheduleEntry, record: &mut EntryStatus) -> Result<(), Wait> {
        let invalid = |fault: String| self.schedule.key().invalid(fault).at("spec.schedules");
        let kind =
            definitions::actions_of(ctx, definitions::method(self.policy, &entry.backup_method)?)?.spec.backup_type;
        period::parse(&entry.retention_period).map_err(invalid)?;
        let calendar = Calendar::parse(&entry.cron_expression).map_err(invalid)?;
        record.enabled_since = record.enabled_since.take().or(whole(ctx.now()));
        if kind == BackupType::Continuous {
            return self.keep_log(ctx, entry, record);
        }
        let next =
            calendar.after(ctx.now()).ok_or_else(|| invalid(format!("{:?} never comes", entry.cron_expression)))?;
        ctx.has_elapsed(next, 0);

        let prefix = prefix(self.schedule, entry);
        let is_own =
            |it: &&Backup| it.name().strip_prefix(&prefix).is_some_and(|rest| rest.len() == 14) && !it.is_terminating();
        let own = Vec::from_iter(self.backups.iter().copied().filter(is_own));
        let done =
            own.iter().filter(|it| is_whole(it)).filter_map(|it| it.status.as_ref()?.completion_timestamp.clone());
        record.last_successful_time = done.chain(record.last_successful_time.take()).max();
        let busy = own.iter().find(|it| !matches!(it.phase(), BackupPhase::Completed | BackupPhase::Failed));

        let last =
            record.last_schedule_time.as_ref().or(record.enabled_since.as_ref()).map_or(ctx.now(), |time| time.0);
        let due = calendar.latest_by(ctx.now()).filter(|due| *due > last);
        let deadline = self.schedule.spec.starting_deadline_minutes.filter(|minutes| *minutes > 0);
        let is_late = due.zip(deadline).is_some_and(|(due, minutes)| ctx.has_elapsed(due, minutes.saturating_mul(60)));
        let is_made = |time| self.backups.iter().any(|it| it.name() == self.name(entry, time));
        if let Some(due) = due.filter(|due| is_made(*due)) {
            record.last_schedule_time = whole(due);
        }
        let lacking = self.uncovered_since().filter(|_| kind == BackupType::Full);
        let lacking = lacking.map(|since| next_attempt(since, &own)).filter(|it| ctx.has_elapsed(*it, SKEW_SECONDS));
        match due.filter(|due| !is_made(*due) && !is_late).or(lacking.filter(|time| !is_made(*time))) {
            Some(time) if busy.is_none() => self.make(ctx, entry, &self.name(entry, time)),
            _ => {}
        }
        if let Some(due) = due.filter(|due| is_late && !is_made(*due)) {
            return Err(self.schedule.key().wait(
                Reason::BackupFailed,
                format!("the backup of {due} was left out, since it could not begin in time"),
            ));
        }
        busy.and_then(|it| first_fault(it))
            .or(own.iter().rfind(|it| busy.is_none_or(|busy| busy.uid() != it.uid())).and_then(|it| failure(it)))
            .map_or(Ok(()), Err)
    }

    fn name(&self, entry: &ScheduleEntry, time: Timestamp) -> String {
        format!("{}{}", prefix(self.schedule, entry), time.strftime("%Y%m%d%H%M%S"))
    }

    /// Since when a log has been archived that no full backup lies under.
    fn uncovered_since(&self) -> Option<Timestamp> {
        let mut statuses = self.backups.iter().flat_map(|it| &it.status);
        let log = statuses.find(|status| status.waits.iter().any(|wait| wait.reason == Reason::NoBaseBackup))?;
        let gap = window::last_gap(log).map(|gap| gap.end);
        gap.or(log.time_range.as_ref().and_then(window::span).map(|span| span.start))
    }

    fn keep_log(&self, ctx: &mut Context<'a>, entry: &ScheduleEntry, record: &mut EntryStatus) -> Result<(), Wait> {
        let name = log_name(self.schedule, self.policy, entry, Access::name_for(ctx, self.policy)?);
        let Some(log) = self.backups.iter().find(|it| it.name() == name) else {
            self.make(ctx, entry, &name);
            return Ok(());
        };
        if is_name_spent(log) {
            record.last_schedule_time = whole(ctx.now());
            return failure(log).map_or(Ok(()), Err);
        }
        if log.spec.retention_period != entry.retention_period {
            ctx.patch(*log, json!({"spec": {"retentionPeriod": entry.retention_period}}), None);
        }
        // It has archived nothing, and the cause may be gone.
        let ended = log.status.as_ref().and_then(|status| status.completion_timestamp.as_ref());
        if log.phase() == BackupPhase::Failed
            && ended.is_some_and(|time| ctx.has_elapsed(time.0, DEFAULT_INTERVAL_SECONDS))
        {
            ctx.delete(*log, None);
        }
        let uncovered =
            log.status.iter().flat_map(|it| &it.waits).find(|wait| wait.reason == Reason::NoBaseBackup).cloned();
        failure(log).or(first_fault(log)).or(uncovered).map_or(Ok(()), Err)
    }

    fn make(&self, ctx: &mut Context, entry: &ScheduleEntry, name: &str) {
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
        // A label has no room for every name.
        let mut annotations = labels([(label::BACKUP_SCHEDULE, schedule)]);
        annotations.extend(entry.verify.then(|| (annotation::VERIFY.into(), "true".into())));
        backup.metadata.annotations = Some(annotations);
        ctx.create(&backup, Some(Event::normal("Created", format!("created Backup {name}"))));
    }
}

/// Whether the next log needs another name. This one is imported, leaves its files, or may have failed on such files.
fn is_name_spent(log: &Backup) -> bool {
    let has_failed = log.status.as_ref().is_some_and(|status| !status.failure_reason.is_empty());
    log.annotation(annotation::ORIGIN).is_some()
        || (log.is_terminating() && (has_failed || log.spec.deletion_policy != "Delete"))
}

/// When to make the full backup that a log has lacked since then. Each one that was of no use doubles the pause.
fn next_attempt(since: Timestamp, own: &[&Backup]) -> Timestamp {
    let statuses = own.iter().flat_map(|it| &it.status);
    let attempts = statuses.filter(|it| it.start_timestamp.as_ref().is_none_or(|start| start.0 > since));
    let ends = Vec::from_iter(attempts.filter_map(|it| Some(it.completion_timestamp.as_ref()?.0)));
    let pause = SignedDuration::from_secs(RETRY_SECONDS << ends.len().saturating_sub(1).min(16));
    ends.into_iter().max().map_or(since, |end| end.saturating_add(pause).unwrap_or(Timestamp::MAX))
}

fn first_fault(backup: &Backup) -> Option<Wait> {
    backup.status.as_ref()?.waits.iter().find(|wait| is_fault(wait) || wait.overdue).cloned()
}

fn failure(backup: &Backup) -> Option<Wait> {
    let status = backup.status.as_ref()?;
    let refuted = |name| conditions::find(&status.conditions, name).filter(|it| it.status == "False");
    let unproven = refuted(INTACT).or(refuted(VERIFIED));
    let cause = Some(&status.failure_reason).filter(|cause| !cause.is_empty()).or(unproven.map(|it| &it.message))?;
    Some(backup.key().wait(Reason::BackupFailed, cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_calendar_reads_as_kubernetes_reads_it() {
        let after = |text| {
            Calendar::parse(text).map(|it| it.after("2026-01-01T00:00:00Z".parse().unwrap()).map(|it| it.to_string()))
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
