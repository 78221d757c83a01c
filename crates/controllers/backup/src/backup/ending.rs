//! The end of an archive: its worker outlasts the database's pods, and its last report is on record before it goes.

use ashlar_api::{
    Cluster, Reason, Wait,
    backup::{Backup, BackupPhase, BackupPolicy, BackupSchedule},
    keys::label,
};
use ashlar_kinds::AnyObject;
use ashlar_protocol::backup::WorkerReport;
use ashlar_runtime::Context;
use ashlar_shared::{
    conditions::{self, Conditions},
    deletion, index,
    pods::lost_node,
};
use k8s_openapi::api::core::v1::Pod;

use super::{Step, Subject, action_set, continuous::common, definitions, is_log, part::Part, reports, window};

pub const FLUSHED: &str = "Flushed";
/// For a worker that runs and has not reported, as after a restart of the operator.
const REPORT_SECONDS: i64 = 15;
/// A deletion in the foreground takes the policy and the schedule first, and the Cluster's watch may be behind.
const ORPHAN_SECONDS: i64 = 10;
const CLUSTER_PATIENCE_SECONDS: i64 = 60;

/// What a Cluster that has lost its pods waits for, so that its windows are final once it is gone.
pub fn open_log(ctx: &mut Context, cluster: &Cluster) -> Option<Wait> {
    let backups = ctx.list::<Backup>(&index::cluster(cluster.namespace(), cluster.name()));
    let is_open = |it: &&Backup| is_log(it) && it.phase() == BackupPhase::Running;
    let log = backups.into_iter().filter(is_open).find(|it| it.label(label::BACKUP_CLUSTER_UID) == cluster.uid())?;
    let since = ctx.first_seen("an open log".into());
    let wait = log.key().wait(Reason::Predecessor, "the end of its recovery window is being recorded");
    (!ctx.has_elapsed(since, CLUSTER_PATIENCE_SECONDS)).then_some(wait)
}

impl<'a> Subject<'_, 'a> {
    pub(super) fn cluster(&self) -> Option<&'a Cluster> {
        let cluster = self.ctx.get::<Cluster>(self.backup.namespace(), self.backup.label(label::INSTANCE));
        cluster.filter(|it| it.uid() == self.backup.label(label::BACKUP_CLUSTER_UID))
    }

    pub(super) fn database_pods(&self) -> Vec<&'a Pod> {
        let backup = self.backup;
        let Some(cluster) = self.cluster() else { return Vec::new() };
        let member = if backup.label(label::SHARDING).is_empty() { label::COMPONENT } else { label::SHARDING };
        let mut pods = self.ctx.list::<Pod>(&index::cluster(cluster.namespace(), cluster.name()));
        pods.retain(|pod| pod.label(member) == backup.label(member) && !pod.label(label::SET).is_empty());
        pods
    }

    /// Whether a log that nothing asks for any more may still get the last commits of a database that is going.
    pub(super) fn awaits_last_commits(&mut self) -> bool {
        let backup = self.backup;
        let namespace = self.backup.namespace();
        if backup.phase() != BackupPhase::Running {
            return false;
        }
        let pods = self.database_pods();
        let is_going =
            self.cluster().is_some_and(|it| !deletion::lives_on(it)) || pods.iter().all(|it| it.is_terminating());
        let schedule =
            backup.annotation(label::BACKUP_SCHEDULE).map(|it| self.ctx.get::<BackupSchedule>(namespace, it));
        let is_orphan = self.ctx.get::<BackupPolicy>(namespace, &backup.spec.backup_policy_name).is_none()
            || schedule.is_some_and(|schedule| schedule.is_none_or(AnyObject::is_terminating));
        let mut is_early = || {
            let since = self.ctx.first_seen("no policy".into());
            !self.ctx.has_elapsed(since, ORPHAN_SECONDS)
        };
        !pods.is_empty() && (is_going || (is_orphan && is_early()))
    }

    /// A built-in worker on a lost node is not waited for, since its successor shuts it out of the store.
    pub(super) fn abandon_lost_workers(&mut self) -> Vec<&'a str> {
        let is_built_in = action_set(self.ctx, self.backup).is_ok_and(definitions::is_built_in);
        let mut lost = self.crew().pods(self.ctx);
        lost.retain(|pod| is_built_in && lost_node(self.ctx, pod).is_some());
        lost.iter().for_each(|pod| self.ctx.delete(*pod, None));
        lost.into_iter().map(AnyObject::name).collect()
    }

    /// Takes in what the workers say, and replaces none. Succeeds once that is on record.
    pub(super) fn hear_workers(&mut self) -> Step {
        let mut archives = Vec::new();
        let mut silent = None;
        let workers = self.crew().pods(self.ctx);
        for worker in Vec::from_iter(workers.into_iter().filter(|it| lost_node(self.ctx, it).is_none())) {
            match reports::listen(self.ctx, worker) {
                Some(Some(report)) => {
                    if let Some(WorkerReport::Archive(archive)) = report.worker_report.as_deref() {
                        archives.push(archive);
                    }
                }
                Some(None) if !worker.is_terminating() => silent = Some(worker),
                _ => {}
            }
        }
        let parts = action_set(self.ctx, self.backup).map(|set| Part::all(self.backup, set).len());
        if let Some(archive) = common(&archives).filter(|_| parts.is_ok_and(|count| count == archives.len())) {
            window::record(&mut self.status, &archive);
            if archive.is_flushed {
                self.set_flushed(Some(true));
            }
        }
        if let Some(worker) = silent {
            let since = self.ctx.first_seen(format!("silent {}", worker.uid()));
            if !self.ctx.has_elapsed(since, REPORT_SECONDS) {
                return Err(worker.key().wait(Reason::Reconciling, "its last report is awaited").into());
            }
        }
        let is_flushed = |all: &[_]| conditions::holds(all, FLUSHED);
        match &self.backup.status {
            Some(old)
                if old.time_range == self.status.time_range
                    && is_flushed(&old.conditions) == is_flushed(&self.status.conditions) =>
            {
                Ok(())
            }
            _ => Err(self.backup.key().wait(Reason::Reconciling, "the end of its log is being recorded").into()),
        }
    }

    /// Succeeds once the workers have been heard and are gone.
    pub(super) fn close(&mut self) -> Step {
        let lost = self.abandon_lost_workers();
        self.hear_workers()?;
        self.crew().dismiss(self.ctx, |worker| lost.contains(&worker.name()))?;
        let is_built_in = action_set(self.ctx, self.backup).is_ok_and(definitions::is_built_in);
        if is_built_in && self.status.time_range.is_some() && self.database_pods().is_empty() {
            self.set_flushed(Some(conditions::holds(&self.status.conditions, FLUSHED)));
        }
        Ok(())
    }

    /// None while the database takes writes.
    pub(super) fn set_flushed(&mut self, verdict: Option<bool>) {
        let mut new =
            Conditions::new(self.ctx, self.backup, self.backup.status.as_ref().map_or(&[][..], |it| &it.conditions));
        match verdict {
            Some(true) => new.set(FLUSHED, true, FLUSHED, ""),
            Some(false) => {
                let end = self.status.time_range.as_ref().and_then(window::span).map(|it| it.end).unwrap_or_default();
                let message = format!("the database has stopped, and what it committed after {end} may be missing");
                new.set(FLUSHED, false, "NotFlushed", message)
            }
            None => {}
        }
        self.status.conditions.retain(|it| it.type_ != FLUSHED);
        self.status.conditions.extend(new.list);
    }

    pub(super) fn show_unflushed(&mut self) {
        if let Some(verdict) = conditions::find(&self.status.conditions, FLUSHED).filter(|it| it.status == "False") {
            let remedy = "If the Cluster still exists, the rest is archived when it starts again.";
            self.ctx.wait(self.backup.key().wait(Reason::BackupFailed, &verdict.message).with_remedy(remedy));
        }
    }
}
