//! A Backup that archives a log: a worker for each pod, replaced whenever another pod has the role.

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
use ashlar_shared::{deletion, pods::literal};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;

use super::{
    Step, Stop, Subject, action_set,
    definitions::is_built_in,
    is_log,
    part::Part,
    passwords, period,
    repository::Access,
    schedule,
    taking::DESCRIBE,
    targets,
    window::{self, Stretch},
};

const DEFAULT_INTERVAL_SECONDS: i64 = 60;
const SPARE_NAMES: u8 = 7;

impl<'a> Subject<'_, 'a> {
    pub(super) fn keep_archiving(&mut self) -> Step {
        let has_database = self.cluster().is_some_and(|it| deletion::lives_on(it) || !self.database_pods().is_empty());
        let outcome = match schedule::wants_log(self.ctx, self.backup).filter(|_| has_database) {
            Some(interval) => self.archive(interval),
            None if self.awaits_last_commits() => self.hear_workers(),
            None => self.rest(),
        };
        self.show_unflushed();
        // What is archived stays of use, whatever becomes of the rest.
        let has_log = self.status.time_range.is_some();
        self.show_windows().and(outcome).map_err(|stop| if has_log { stop.into_wait().into() } else { stop })
    }

    fn rest(&mut self) -> Step {
        if self.backup.phase() != BackupPhase::Completed {
            self.close()?;
            self.end(BackupPhase::Completed, self.ctx.now());
            return Ok(());
        }
        let lost = self.abandon_lost_workers();
        self.crew().dismiss(self.ctx, |worker| lost.contains(&worker.name()))?;
        self.expire()
    }

    fn archive(&mut self, interval: i64) -> Step {
        self.status.phase = Some(BackupPhase::Running);
        self.status.completion_timestamp = None;
        self.status.expiration = None;
        self.status.duration.clear();
        let set = action_set(self.ctx, self.backup)?;
        let crew = self.crew();
        passwords::save(self.ctx, self.backup, set)?;
        let access = Access::of(self.ctx, self.ctx.require("", &self.status.backup_repo_name)?)?;
        // The BackupRepo may have come to name another bucket, and the Cluster to have other settings.
        let place = format!("{DESCRIBE}-{:.8}", access.edition(self.ctx));
        let description = format!("{place}-{:.8}", ashlar_runtime::digest::digest(&self.status.cluster_history));
        let is_described_there = self.status.actions.iter().any(|action| action.name.starts_with(&place));
        let describer = (!self.has_done(&description)).then(|| crew.name(DESCRIBE, &(&description, 0)));
        let mut results = Vec::from_iter(describer.is_some().then(|| self.describe_log(&description)));
        // New settings do not hold up the archive.
        if !is_described_there {
            return targets::combine(self.ctx, results);
        }
        let step = set.spec.backup.as_ref().and_then(|steps| steps.backup_data.as_ref());
        let step = step.ok_or_else(|| set.key().invalid("it has no backupData"))?;
        let vars = Labels::from_iter(self.keep_from(set).map(|time| (env::KEEP_FROM.into(), time.to_string())));

        let lost = self.abandon_lost_workers();
        let mut posts = Vec::new();
        for part in Part::all(self.backup, set) {
            let pod = match self.source_of(&part) {
                Ok(pod) => pod,
                Err(stop) => return self.do_without_source().and(Err(stop)),
            };
            let further = vec![literal(env::ARCHIVE_INTERVAL, format!("{interval}s"))];
            let mut worker = part.blueprint(self.ctx, pod, &step.job, further);
            let identity = agent_identity(pod.namespace(), pod.label(label::SET));
            worker.identity = Some(identity.clone());
            worker.is_continuous = true;
            worker.spec.termination_grace_period_seconds = is_built_in(set).then_some(ARCHIVE_GRACE_SECONDS);
            let design = (pod.uid(), &worker.spec, &worker.program, access.edition(self.ctx));
            let name = self.worker_name(&design, &lost);
            posts.push((name, identity, worker));
        }
        // Two workers must never write to one archive.
        let stays = Vec::from_iter(posts.iter().map(|(name, ..)| name).chain(&describer));
        crew.dismiss(self.ctx, |it| lost.contains(&it.name()) || stays.iter().any(|name| *name == it.name()))?;
        let mut archives = Vec::new();
        let count = posts.len();
        for (name, identity, worker) in posts {
            let build = |ctx: &mut Context<'a>, name: &str| worker.build(ctx, &access, crew.namespace, name);
            let report = crew.post(self.ctx, &name, (&identity, vars.clone()), build).map_err(Stop::into_wait);
            let key = ashlar_kinds::Key::new(ashlar_kinds::Kind::Pod, crew.namespace, &name);
            results.push(report.map_err(Stop::Wait).and_then(|report| {
                if let Some(WorkerReport::Archive(archive)) = report.worker_report.as_deref() {
                    archives.push(archive);
                }
                match &report.waiting {
                    Some(it) => Err(key.wait(Reason::ActionFailed, &it.message).with_remedy(&it.remedy).into()),
                    None if report.worker_report.is_none() => {
                        Err(key.wait(Reason::ActionRunning, "it has archived nothing yet").into())
                    }
                    None => Ok(()),
                }
            }));
        }
        let archive = common(&archives).filter(|_| archives.len() == count);
        let is_flushed = archive.as_ref().is_some_and(|it| it.is_flushed);
        self.set_flushed(is_flushed.then_some(true));
        if let Some(archive) = archive {
            let seconds = step.sync_progress.as_ref().map_or(DEFAULT_INTERVAL_SECONDS, |it| it.interval_seconds.into());
            // An end that has stopped moving would never be brought up to date.
            let has_stopped = is_flushed || results.iter().any(Result::is_err);
            let last = Stretch::intact(self.ctx, self.backup, &self.status, set).pop();
            let opens_window = last.is_some_and(|it| !it.bases.is_empty() && it.window().is_none());
            self.follow(&archive, if has_stopped || opens_window { 0 } else { seconds });
        }
        targets::combine(self.ctx, results)
    }

    /// Never succeeds, since the step that has ended is yet to be recorded.
    fn describe_log(&mut self, step: &str) -> Step {
        self.describe(BackupStatus { actions: Vec::new(), ..self.status.clone() }, step)?;
        self.status.actions.retain(|action| action.name == step);
        Err(self.backup.key().wait(Reason::Reconciling, "its description is being recorded").into())
    }

    /// A primary that is stopping waits for a worker, so it gets one if there is none.
    fn source_of(&self, part: &Part<'a>) -> Step<&'a Pod> {
        part.find_pod(self.ctx).or_else(|stop| {
            let is_alone = is_built_in(part.set) && self.crew().pods(self.ctx).is_empty();
            part.stopping_pod(self.ctx).filter(|_| is_alone).ok_or(stop)
        })
    }

    /// The workers stay for as long as a pod might still give them something.
    fn do_without_source(&mut self) -> Step {
        if self.database_pods().is_empty() { self.close() } else { self.hear_workers() }
    }

    /// A worker on a lost node keeps its name until that is back or gone, and its successor keeps its own after that.
    fn worker_name(&self, design: &impl Serialize, lost: &[&str]) -> String {
        let crew = self.crew();
        let spares = (1..=SPARE_NAMES).map(|spare| crew.name("archive", &(design, spare)));
        let mut names = Vec::from_iter([crew.name("archive", design)].into_iter().chain(spares));
        names.retain(|name| !lost.contains(&name.as_str()));
        let workers = crew.pods(self.ctx);
        let is_working = |name: &&String| workers.iter().any(|it| it.name() == *name && !it.is_terminating());
        names.iter().find(is_working).or(names.first()).cloned().unwrap_or(crew.name("archive", design))
    }

    /// The end moves all the time, and each change of status is a write.
    fn follow(&mut self, archive: &Archive, seconds: i64) {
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

    /// Before this, the log is of no use to any backup that has to stay.
    fn keep_from(&mut self, set: &ActionSet) -> Option<Timestamp> {
        let horizon = horizon(self.ctx, &self.backup.spec.retention_period)?;
        let mut stretches = Stretch::all(self.ctx, self.backup, &self.status, set);
        // The newest window stays however old it is.
        let newest = window::newest(&stretches).unwrap_or(0);
        stretches.drain(..stretches.iter().position(|it| it.span.end >= horizon).unwrap_or(newest).min(newest));
        let bases = stretches.iter().flat_map(|it| it.needed(Some(horizon))).map(|(span, _)| span.start);
        let restores = super::restore::reading(self.ctx, self.backup);
        let hour = Timestamp::from_second(horizon.as_second() / 3600 * 3600).ok()?;
        restores.is_none().then(|| bases.min().map_or(hour, |start| start.min(hour)))
    }

    pub(super) fn show_windows(&mut self) -> Step {
        if !is_log(self.backup) {
            return Ok(());
        }
        let stretches = Stretch::intact(self.ctx, self.backup, &self.status, action_set(self.ctx, self.backup)?);
        self.status.recovery_windows = stretches.iter().filter_map(Stretch::window).map(window::range).collect();
        let is_running = self.status.phase == Some(BackupPhase::Running);
        if stretches.last().is_some_and(|last| is_running && last.needs_base && last.bases.is_empty()) {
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

/// The oldest time that a log of this retention is to cover. None if it keeps all.
pub fn horizon(ctx: &Context, retention: &str) -> Option<Timestamp> {
    ctx.now().checked_sub(period::parse(retention).ok()??).ok()
}

/// What all shards have.
pub fn common(archives: &[&Archive]) -> Option<Archive> {
    let [_, _, ..] = archives else { return archives.first().map(|only| Archive::clone(only)) };
    let lasts = archives.iter().map(|it| it.spans.last()).collect::<Option<Vec<_>>>()?;
    let span = Span { start: lasts.iter().map(|it| it.start).max()?, end: lasts.iter().map(|it| it.end).min()? };
    let size = archives.iter().filter_map(|it| it.size.parse().ok()).fold(0, u64::saturating_add);
    Some(Archive {
        spans: Vec::from_iter((span.start <= span.end).then_some(span)),
        size: size.to_string(),
        is_flushed: false,
    })
}
