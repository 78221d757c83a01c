//! Continuous Backups, which archive the WAL or binlog.
//!
//! Each target pod has one worker. The worker is replaced whenever the target's role moves to another pod.

use ashlar_api::{
    Reason,
    backup::{ActionSet, BackupPhase, BackupStatus},
    keys::label,
};
use ashlar_kinds::{AnyObject, Labels};
use ashlar_protocol::{
    backup::{ARCHIVE_GRACE_SECONDS, Archive, Span, WorkerReport, env},
    pod::agent_identity,
};
use ashlar_runtime::Context;
use ashlar_shared::{deletion, period, pods::literal};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;

use super::{BackupContext, passwords, pod_backup::PodBackup, steps::DESCRIBE};
use crate::{
    catalog::{
        action_set, is_continuous, running_restore,
        window::{self, LogRange},
    },
    definitions::is_built_in,
    schedule,
    step::{Step, Stop},
    storage::Access,
    worker::targets,
};

const DEFAULT_INTERVAL_SECONDS: i64 = 60;
const SPARE_NAMES: u8 = 7;

impl<'a> BackupContext<'_, 'a> {
    pub(super) fn keep_archiving(&mut self) -> Step {
        let has_database =
            self.cluster().is_some_and(|cluster| deletion::lives_on(cluster) || !self.database_pods().is_empty());
        let outcome = match schedule::archive_interval(self.ctx, self.backup).filter(|_| has_database) {
            Some(interval) => self.archive(interval),
            None if self.awaits_last_commits() => self.collect_reports(),
            None => self.stop_archiving(),
        };
        self.show_unflushed();
        // The archived data stays usable after an error, so a Backup that has some waits and never fails.
        let has_log = self.status.time_range.is_some();
        self.show_windows().and(outcome).map_err(|stop| if has_log { stop.into_wait().into() } else { stop })
    }

    /// Completes an archive that is no longer wanted, and later lets it expire.
    fn stop_archiving(&mut self) -> Step {
        if self.backup.phase() != BackupPhase::Completed {
            self.close()?;
            self.end(BackupPhase::Completed, self.ctx.now());
            return Ok(());
        }
        let lost = self.abandon_lost_workers();
        self.workers().delete_except(self.ctx, |worker| lost.contains(&worker.name()))?;
        self.expire()
    }

    fn archive(&mut self, interval: i64) -> Step {
        self.status.phase = Some(BackupPhase::Running);
        self.status.completion_timestamp = None;
        self.status.expiration = None;
        self.status.duration.clear();
        let set = action_set(self.ctx, self.backup)?;
        let workers = self.workers();
        passwords::save(self.ctx, self.backup, set)?;
        let access = Access::of(self.ctx, self.ctx.require("", &self.status.backup_repo_name)?)?;
        // The description is written again when the BackupRepo names another bucket or the Cluster's settings change.
        let location = format!("{DESCRIBE}-{:.8}", access.fingerprint(self.ctx));
        let description = format!("{location}-{:.8}", ashlar_runtime::digest::digest(&self.status.cluster_history));
        let is_described_there = self.status.actions.iter().any(|action| action.name.starts_with(&location));
        let describer = (!self.has_done(&description)).then(|| workers.name(DESCRIBE, &(&description, 0)));
        let mut results = Vec::new();
        if describer.is_some() {
            results.push(self.describe_archive(&description));
        }
        // Only the first description in a location blocks archiving. A change of the Cluster's settings does not.
        if !is_described_there {
            return targets::combine(self.ctx, results);
        }
        let step = set.spec.backup.as_ref().and_then(|steps| steps.backup_data.as_ref());
        let step = step.ok_or_else(|| set.key().invalid("it has no backupData"))?;
        let vars = Labels::from_iter(self.keep_from(set).map(|time| (env::KEEP_FROM.into(), time.to_string())));

        let lost = self.abandon_lost_workers();
        let mut desired = Vec::new();
        for pod_backup in PodBackup::all(self.backup, set) {
            let pod = match self.source_pod(&pod_backup) {
                Ok(pod) => pod,
                Err(stop) => return self.handle_missing_source().and(Err(stop)),
            };
            let extra_env = vec![literal(env::ARCHIVE_INTERVAL, format!("{interval}s"))];
            let mut worker = pod_backup.worker_spec(self.ctx, pod, &step.job, extra_env);
            let identity = agent_identity(pod.namespace(), pod.label(label::SET));
            worker.identity = Some(identity.clone());
            worker.is_continuous = true;
            worker.spec.termination_grace_period_seconds = is_built_in(set).then_some(ARCHIVE_GRACE_SECONDS);
            let spec = (pod.uid(), &worker.spec, &worker.program, access.fingerprint(self.ctx));
            let name = self.worker_name(&spec, &lost);
            desired.push((name, identity, worker));
        }
        // Two workers must never write to one archive.
        let kept_names = Vec::from_iter(desired.iter().map(|(name, ..)| name).chain(&describer));
        workers.delete_except(self.ctx, |pod| {
            lost.contains(&pod.name()) || kept_names.iter().any(|name| *name == pod.name())
        })?;
        let mut archives = Vec::new();
        let count = desired.len();
        for (name, identity, worker) in desired {
            let build = |ctx: &mut Context<'a>, name: &str| worker.build(ctx, &access, workers.namespace, name);
            let report =
                workers.keep_running(self.ctx, &name, (&identity, vars.clone()), build).map_err(Stop::into_wait);
            let key = ashlar_kinds::Key::new(ashlar_kinds::Kind::Pod, workers.namespace, &name);
            results.push(report.map_err(Stop::Wait).and_then(|report| {
                if let Some(WorkerReport::Archive(archive)) = report.worker_report.as_deref() {
                    archives.push(archive);
                }
                match &report.waiting {
                    Some(waiting) => {
                        Err(key.wait(Reason::ActionFailed, &waiting.message).with_remedy(&waiting.remedy).into())
                    }
                    None if report.worker_report.is_none() => {
                        Err(key.wait(Reason::ActionRunning, "it has archived nothing yet").into())
                    }
                    None => Ok(()),
                }
            }));
        }
        let archive = common_range(&archives).filter(|_| archives.len() == count);
        let is_flushed = archive.as_ref().is_some_and(|archive| archive.is_flushed);
        self.set_flushed(is_flushed.then_some(true));
        if let Some(archive) = archive {
            let seconds =
                step.sync_progress.as_ref().map_or(DEFAULT_INTERVAL_SECONDS, |sync| sync.interval_seconds.into());
            // Once the end of the archive stops moving, no later update would bring the status up to date.
            let has_stopped = is_flushed || results.iter().any(Result::is_err);
            let last = LogRange::intact(self.ctx, self.backup, &self.status, set).pop();
            let opens_window = last.is_some_and(|last| !last.bases.is_empty() && last.window().is_none());
            self.update_time_range(&archive, if has_stopped || opens_window { 0 } else { seconds });
        }
        targets::combine(self.ctx, results)
    }

    /// Writes the archive's description. Always waits, because the finished step has yet to be recorded in status.
    fn describe_archive(&mut self, step: &str) -> Step {
        self.describe(BackupStatus { actions: Vec::new(), ..self.status.clone() }, step)?;
        self.status.actions.retain(|action| action.name == step);
        Err(self.backup.key().wait(Reason::Reconciling, "its description is being recorded").into())
    }

    /// The pod to archive from. A stopping primary waits for a worker, so it is chosen if no worker exists.
    fn source_pod(&self, pod_backup: &PodBackup<'a>) -> Step<&'a Pod> {
        pod_backup.find_pod(self.ctx).or_else(|stop| {
            let is_alone = is_built_in(pod_backup.set) && self.workers().pods(self.ctx).is_empty();
            pod_backup.stopping_pod(self.ctx).filter(|_| is_alone).ok_or(stop)
        })
    }

    /// Keeps the workers while any database pod could still send them data, and closes the archive otherwise.
    fn handle_missing_source(&mut self) -> Step {
        if self.database_pods().is_empty() { self.close() } else { self.collect_reports() }
    }

    /// Names a worker. A worker on a lost node holds its name until the node is back or gone, so its successor takes
    /// a spare name and keeps it.
    fn worker_name(&self, spec: &impl Serialize, lost: &[&str]) -> String {
        let workers = self.workers();
        let spares = (1..=SPARE_NAMES).map(|spare| workers.name("archive", &(spec, spare)));
        let mut names = Vec::from_iter([workers.name("archive", spec)].into_iter().chain(spares));
        names.retain(|name| !lost.contains(&name.as_str()));
        let pods = workers.pods(self.ctx);
        let is_working = |name: &&String| pods.iter().any(|pod| pod.name() == *name && !pod.is_terminating());
        names.iter().find(is_working).or(names.first()).cloned().unwrap_or(workers.name("archive", spec))
    }

    /// Records the archive's range. The end moves all the time, so a move of less than `seconds` is not written.
    fn update_time_range(&mut self, archive: &Archive, seconds: i64) {
        let mut new = self.status.clone();
        window::record(&mut new, archive);
        let [before, after] = [&self.status, &new].map(|status| status.time_range.as_ref().and_then(window::span));
        let is_minor = before.zip(after).is_some_and(|(before, after)| {
            before.start == after.start && (0..seconds).contains(&(after.end.as_second() - before.end.as_second()))
        });
        if !is_minor || new.gaps != self.status.gaps {
            self.status = new;
        }
    }

    /// The time before which no retained backup needs the archive. None while nothing may be pruned.
    fn keep_from(&mut self, set: &ActionSet) -> Option<Timestamp> {
        let cutoff = retention_cutoff(self.ctx, &self.backup.spec.retention_period)?;
        let mut log_ranges = LogRange::all(self.ctx, self.backup, &self.status, set);
        // The newest window stays however old it is.
        let newest = window::newest(&log_ranges).unwrap_or(0);
        log_ranges.drain(..log_ranges.iter().position(|range| range.span.end >= cutoff).unwrap_or(newest).min(newest));
        let bases = log_ranges.iter().flat_map(|range| range.needed(Some(cutoff))).map(|(span, _)| span.start);
        let restores = running_restore(self.ctx, self.backup);
        let hour = Timestamp::from_second(cutoff.as_second() / 3600 * 3600).ok()?;
        restores.is_none().then(|| bases.min().map_or(hour, |start| start.min(hour)))
    }

    /// Writes the recovery windows to status, and warns if the archive lacks a base backup.
    pub(super) fn show_windows(&mut self) -> Step {
        if !is_continuous(self.backup) {
            return Ok(());
        }
        let log_ranges = LogRange::intact(self.ctx, self.backup, &self.status, action_set(self.ctx, self.backup)?);
        self.status.recovery_windows = log_ranges.iter().filter_map(LogRange::window).map(window::range).collect();
        let is_running = self.status.phase == Some(BackupPhase::Running);
        if log_ranges.last().is_some_and(|last| is_running && last.needs_base && last.bases.is_empty()) {
            let message = match window::last_gap(&self.status) {
                Some(gap) => {
                    format!("its log has a gap from {} to {}, and no full backup after it", gap.start, gap.end)
                }
                None => "no good full backup has been made since the archive began".into(),
            };
            let remedy = "A schedule for full backups makes one at once. Without one, run `ashlar backup`.";
            self.ctx.wait(self.backup.key().wait(Reason::NoBaseBackup, message).with_remedy(remedy));
        }
        Ok(())
    }
}

/// The oldest time that an archive with this retention period must cover. None if the archive is kept for ever.
pub fn retention_cutoff(ctx: &Context, retention: &str) -> Option<Timestamp> {
    ctx.now().checked_sub(period::parse(retention).ok()??).ok()
}

/// The time range that the archives of all shards cover.
pub fn common_range(archives: &[&Archive]) -> Option<Archive> {
    if archives.len() < 2 {
        return archives.first().map(|only| Archive::clone(only));
    }
    let lasts = archives.iter().map(|archive| archive.spans.last()).collect::<Option<Vec<_>>>()?;
    let span =
        Span { start: lasts.iter().map(|last| last.start).max()?, end: lasts.iter().map(|last| last.end).min()? };
    let size = archives.iter().filter_map(|archive| archive.size.parse().ok()).fold(0, u64::saturating_add);
    Some(Archive {
        spans: Vec::from_iter((span.start <= span.end).then_some(span)),
        size: size.to_string(),
        is_flushed: false,
    })
}
