//! Ends a continuous Backup. Its worker outlives the database's pods, and is deleted only after its last report is
//! recorded in status.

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

use super::{BackupContext, continuous::common_range, pod_backup::PodBackup};
use crate::{
    catalog::{action_set, is_continuous, window},
    definitions,
    step::Step,
    worker::reports,
};

/// The condition that says whether the archive has the last commits of a database that has stopped.
pub const FLUSHED: &str = "Flushed";
/// How long to wait for a running worker that has not reported, as after a restart of the operator.
const REPORT_SECONDS: i64 = 15;
/// How long to wait after the policy or schedule is gone. Foreground deletion of a Cluster removes them first, and the
/// watch of Clusters may lag.
const ORPHAN_SECONDS: i64 = 10;
const CLUSTER_TIMEOUT_SECONDS: i64 = 60;

/// Makes a deleted Cluster whose pods are gone wait for its archive to end, so that its recovery windows are final.
pub fn unfinished_archive(ctx: &mut Context, cluster: &Cluster) -> Option<Wait> {
    let backups = ctx.list::<Backup>(&index::cluster(cluster.namespace(), cluster.name()));
    let is_open = |backup: &&Backup| is_continuous(backup) && backup.phase() == BackupPhase::Running;
    let log =
        backups.into_iter().filter(is_open).find(|backup| backup.label(label::BACKUP_CLUSTER_UID) == cluster.uid())?;
    let since = ctx.first_seen("an open log".into());
    let wait = log.key().wait(Reason::Predecessor, "the end of its recovery window is being recorded");
    (!ctx.has_elapsed(since, CLUSTER_TIMEOUT_SECONDS)).then_some(wait)
}

impl<'a> BackupContext<'_, 'a> {
    /// The backed-up Cluster, unless it is gone or was replaced by another of the same name.
    pub(super) fn cluster(&self) -> Option<&'a Cluster> {
        let cluster = self.ctx.get::<Cluster>(self.backup.namespace(), self.backup.label(label::INSTANCE));
        cluster.filter(|cluster| cluster.uid() == self.backup.label(label::BACKUP_CLUSTER_UID))
    }

    pub(super) fn database_pods(&self) -> Vec<&'a Pod> {
        let backup = self.backup;
        let Some(cluster) = self.cluster() else { return Vec::new() };
        let component_label = if backup.label(label::SHARDING).is_empty() { label::COMPONENT } else { label::SHARDING };
        let mut pods = self.ctx.list::<Pod>(&index::cluster(cluster.namespace(), cluster.name()));
        pods.retain(|pod| {
            pod.label(component_label) == backup.label(component_label) && !pod.label(label::SET).is_empty()
        });
        pods
    }

    /// Whether an archive that is no longer wanted may still receive the last commits of a stopping database.
    pub(super) fn awaits_last_commits(&mut self) -> bool {
        let backup = self.backup;
        let namespace = self.backup.namespace();
        if backup.phase() != BackupPhase::Running {
            return false;
        }
        let pods = self.database_pods();
        let is_stopping = self.cluster().is_some_and(|cluster| !deletion::lives_on(cluster))
            || pods.iter().all(|pod| pod.is_terminating());
        let schedule =
            backup.annotation(label::BACKUP_SCHEDULE).map(|name| self.ctx.get::<BackupSchedule>(namespace, name));
        let is_orphan = self.ctx.get::<BackupPolicy>(namespace, &backup.spec.backup_policy_name).is_none()
            || schedule.is_some_and(|schedule| schedule.is_none_or(AnyObject::is_terminating));
        let mut is_early = || {
            let since = self.ctx.first_seen("no policy".into());
            !self.ctx.has_elapsed(since, ORPHAN_SECONDS)
        };
        !pods.is_empty() && (is_stopping || (is_orphan && is_early()))
    }

    /// Deletes the built-in workers on lost nodes and returns their names. Nothing waits for them to go, because a
    /// successor fences them from the store.
    pub(super) fn abandon_lost_workers(&mut self) -> Vec<&'a str> {
        let is_built_in = action_set(self.ctx, self.backup).is_ok_and(definitions::is_built_in);
        let mut lost = self.workers().pods(self.ctx);
        lost.retain(|pod| is_built_in && lost_node(self.ctx, pod).is_some());
        for pod in &lost {
            self.ctx.delete(*pod, None);
        }
        lost.into_iter().map(AnyObject::name).collect()
    }

    /// Reads the workers' reports without replacing any worker. Succeeds once the status has what they reported.
    pub(super) fn collect_reports(&mut self) -> Step {
        let mut archives = Vec::new();
        let mut silent = None;
        let pods = self.workers().pods(self.ctx);
        for worker in Vec::from_iter(pods.into_iter().filter(|pod| lost_node(self.ctx, pod).is_none())) {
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
        let pod_count = action_set(self.ctx, self.backup).map(|set| PodBackup::all(self.backup, set).len());
        if let Some(archive) = common_range(&archives).filter(|_| pod_count.is_ok_and(|count| count == archives.len()))
        {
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

    /// Succeeds once the workers' last reports are recorded and the workers are gone.
    pub(super) fn close(&mut self) -> Step {
        let lost = self.abandon_lost_workers();
        self.collect_reports()?;
        self.workers().delete_except(self.ctx, |worker| lost.contains(&worker.name()))?;
        let is_built_in = action_set(self.ctx, self.backup).is_ok_and(definitions::is_built_in);
        if is_built_in && self.status.time_range.is_some() && self.database_pods().is_empty() {
            self.set_flushed(Some(conditions::holds(&self.status.conditions, FLUSHED)));
        }
        Ok(())
    }

    /// Sets the `Flushed` condition. None removes it, which is the state while the database takes writes.
    pub(super) fn set_flushed(&mut self, flushed: Option<bool>) {
        let mut new = Conditions::new(
            self.ctx,
            self.backup,
            self.backup.status.as_ref().map_or(&[][..], |status| &status.conditions),
        );
        match flushed {
            Some(true) => new.set(FLUSHED, true, FLUSHED, ""),
            Some(false) => {
                let end =
                    self.status.time_range.as_ref().and_then(window::span).map(|span| span.end).unwrap_or_default();
                let message = format!("the database has stopped, and what it committed after {end} may be missing");
                new.set(FLUSHED, false, "NotFlushed", message)
            }
            None => {}
        }
        self.status.conditions.retain(|condition| condition.type_ != FLUSHED);
        self.status.conditions.extend(new.list);
    }

    pub(super) fn show_unflushed(&mut self) {
        if let Some(flushed) =
            conditions::find(&self.status.conditions, FLUSHED).filter(|condition| condition.status == "False")
        {
            let remedy = "If the Cluster still exists, the rest is archived when it starts again.";
            self.ctx.wait(self.backup.key().wait(Reason::BackupFailed, &flushed.message).with_remedy(remedy));
        }
    }
}
