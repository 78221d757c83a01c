//! Removes a backup's files when the backup has failed or is deleted on purpose.

use ashlar_api::{
    Reason, Wait,
    backup::{Backup, BackupAction, BackupStatus},
    keys::finalizer,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{deletion, truncate::truncate};

use super::{BackupContext, protection, retention, steps::DESCRIBE, verification};
use crate::{
    catalog::{action_set, is_continuous, paths},
    definitions,
    step::{Step, Stop},
    storage::Access,
    worker::{self, WorkerSpec, agent_task},
};

const REMOVE: &str = "remove";
/// The step that is recorded once the deletion is known to be meant for this Backup.
const CONFIRM: &str = "confirm-deletion";
/// The step that is recorded once the files are to stay, whatever the deletionPolicy says.
const LEAVE: &str = "leave-files";
/// How long the deletion of a namespace may take to reach the Cluster.
const CLUSTER_DELETION_SECONDS: i64 = 30;
/// How long a terminating namespace waits for a removal that reports no error.
const REMOVAL_SECONDS: i64 = 600;
const NAMESPACE_POLL_SECONDS: i64 = 60;
const PRE_DELETE: &str = "pre-delete";
/// How long the pod of a failed script is kept, so that its log can be read.
const FAILED_POD_SECONDS: i64 = 3600;

fn may_have_data(status: &BackupStatus) -> bool {
    !status.path.is_empty() || status.is_snapshot()
}

/// Whether a terminating Backup has yet to decide if its files are deleted with it.
pub fn is_file_deletion_undecided(backup: &Backup) -> bool {
    let is_open = |status: &BackupStatus| {
        may_have_data(status) && !status.actions.iter().any(|action| [CONFIRM, LEAVE, REMOVE].contains(&&*action.name))
    };
    backup.has_finalizer(finalizer::BACKUP) && backup.status.as_ref().is_some_and(is_open)
}

impl<'a> BackupContext<'_, 'a> {
    pub(super) fn remove(&mut self) -> Step {
        let backup = self.backup;
        if let Some(cluster) = verification::temporary_cluster(self.ctx, backup) {
            self.ctx.delete(cluster, None);
        }
        if is_file_deletion_undecided(backup) {
            let step = if self.is_deleted_on_purpose()? { CONFIRM } else { LEAVE };
            self.record(step);
            return Err(self.recording_wait());
        }
        if self.has_done(LEAVE) {
            self.record_left_files()?;
        } else if backup.spec.deletion_policy == "Delete" && may_have_data(&self.status) && !self.has_done(REMOVE) {
            let obstacle = self.delete_files().err().unwrap_or(self.recording_wait()).into_wait();
            return Err(self.give_up_or_wait(obstacle));
        }
        self.workers().delete_except(self.ctx, |_| false)?;
        self.ctx.remove_our_finalizers(backup);
        Err(deletion::terminating(backup).into())
    }

    fn has_been_deleted_for(&mut self, seconds: i64) -> bool {
        self.backup.metadata.deletion_timestamp.as_ref().is_some_and(|time| self.ctx.has_elapsed(time.0, seconds))
    }

    /// Whether a user, expiry or WipeOut deleted the Backup. Also true for an incomplete backup, which is not worth keeping.
    fn is_deleted_on_purpose(&mut self) -> Step<bool> {
        let backup = self.backup;
        let is_retained = self.backup.spec.deletion_policy != "Delete";
        let has_data = is_continuous(backup) || self.has_done(DESCRIBE) || self.status.completion_timestamp.is_some();
        let has_succeeded = has_data && self.status.failure_reason.is_empty();
        let wiping = self.cluster().filter(|cluster| !is_retained && protection::is_wiped_with(backup, cluster));
        if !has_succeeded || wiping.is_some_and(AnyObject::is_terminating) {
            return Ok(true);
        }
        // Setting Retain must end every wait, so it does not depend on a clear answer from the API server.
        if !protection::has_owner(backup) && !self.is_namespace_or_crd_terminating(is_retained)? {
            return Ok(true);
        }
        match wiping.filter(|_| !self.has_been_deleted_for(CLUSTER_DELETION_SECONDS)) {
            Some(cluster) => Err(cluster.key().wait(Reason::Reconciling, "its deletion may follow").into()),
            None => Ok(false),
        }
    }

    fn delete_files(&mut self) -> Step {
        let is_cleaner = |name: &str| {
            [REMOVE, PRE_DELETE].iter().any(|verb| name.rsplit_once('-').is_some_and(|(rest, _)| rest.ends_with(verb)))
        };
        self.workers().delete_except(self.ctx, |worker| is_cleaner(worker.name()))?;
        let dependent = retention::dependent(self.ctx, self.backup).filter(|_| self.status.failure_reason.is_empty());
        if let Some(dependent) = dependent {
            return Err(retention::still_needed(self.backup, &dependent).with_remedy("Delete that first.").into());
        }
        let removed = self.run_pre_delete().and_then(|()| self.remove_files());
        let refusal = self.ctx.waits().into_iter().find(|wait| wait.reason == Reason::WriteRefused);
        refusal.map_or(removed, |refusal| Err(refusal.into()))
    }

    /// A namespace that is being deleted must not wait for files that cannot be removed.
    fn give_up_or_wait(&mut self, obstacle: Wait) -> Stop {
        let is_failure = obstacle.reason.info().depth <= Reason::ActionFailed.info().depth;
        if !self.has_done(REMOVE) && (is_failure || self.has_been_deleted_for(REMOVAL_SECONDS)) {
            // No watched object changes when the namespace starts terminating, so this asks for another reconcile.
            self.ctx.has_elapsed(self.ctx.now(), NAMESPACE_POLL_SECONDS);
            if matches!(self.is_namespace_or_crd_terminating(true), Ok(true)) {
                self.record(LEAVE);
                return self.recording_wait();
            }
        }
        if matches!(
            obstacle.reason,
            Reason::Transferring | Reason::Reconciling | Reason::PodStarting | Reason::Terminating
        ) {
            return obstacle.into();
        }
        let remedy = format!("{} Or set its deletionPolicy to Retain, which leaves the files.", obstacle.remedy);
        obstacle.with_remedy(remedy.trim()).into()
    }

    fn recording_wait(&self) -> Stop {
        self.backup.key().wait(Reason::Reconciling, "what becomes of its files is being recorded").into()
    }

    /// Removes the workers and files of a failed backup.
    pub(super) fn clean_up_failure(&mut self) -> Step {
        let workers = self.workers();
        let is_due = may_have_data(&self.status) && !self.has_done(REMOVE);
        let is_script = action_set(self.ctx, self.backup).is_ok_and(|set| !definitions::is_built_in(set));
        let mut failed = workers.pods(self.ctx);
        failed.retain(|pod| {
            is_script && worker::has_failed(pod) && !self.ctx.has_elapsed(worker::ended_at(pod), FAILED_POD_SECONDS)
        });
        let cleaner = format!("{}-{REMOVE}-", truncate(self.backup.name(), 40).replace('.', "-"));
        let stays = |object: &dyn AnyObject| {
            (is_due && object.name().starts_with(&cleaner)) || failed.iter().any(|pod| pod.uid() == object.uid())
        };
        workers.delete_except(self.ctx, stays)?;
        let unfinished = |wait: Wait| Wait {
            message: format!("{} (while removing the files of a backup that has failed)", wait.message),
            ..wait
        };
        if is_due { self.remove_files().map_err(|stop| unfinished(stop.into_wait()).into()) } else { Ok(()) }
    }

    fn record(&mut self, step: &str) {
        self.status.actions.push(BackupAction { name: step.into(), phase: "Completed".into(), ..Default::default() });
    }

    fn run_pre_delete(&mut self) -> Step {
        let Ok(set) = action_set(self.ctx, self.backup) else { return Ok(()) };
        let program = set.spec.backup.as_ref().and_then(|steps| steps.pre_delete.as_ref());
        let Some((program, status)) = program.filter(|_| !self.has_done(PRE_DELETE)).zip(self.backup.status.as_ref())
        else {
            return Ok(());
        };
        let backup = self.backup;
        let workers = self.workers();
        let build = |ctx: &mut Context<'a>, name: &str| {
            let encryption = status.encryption_config.as_ref().map(|encryption| (backup.namespace(), encryption));
            let mut worker = WorkerSpec { program: program.clone(), encryption, ..Default::default() };
            worker.set(paths::env(backup, status, "").into_iter().chain(set.spec.env.clone()));
            worker.set(status.backup_method.iter().flat_map(|method| method.env.clone()));
            if status.is_snapshot() {
                return worker.build_for_snapshot(ctx, backup, name);
            }
            worker.build(ctx, &Access::ready(ctx, &status.backup_repo_name)?, workers.namespace, name)
        };
        workers.run_until_success(self.ctx, (PRE_DELETE, ()), build)?;
        self.record(PRE_DELETE);
        Ok(())
    }

    /// Runs the removal in the operator's namespace if possible, because no pod starts in a terminating namespace.
    fn remove_files(&mut self) -> Step {
        let backup = self.backup;
        let status = self.status.clone();
        if status.is_snapshot() {
            self.delete_snapshots()?;
            self.record(REMOVE);
            return Ok(());
        }
        check_folder(backup.name(), &status).map_err(|error| backup.key().invalid(error.to_string()))?;
        let access = Access::of(self.ctx, self.ctx.require("", &status.backup_repo_name)?)?;
        let claim = Key::new(Kind::PersistentVolumeClaim, backup.namespace(), &status.persistent_volume_claim_name);
        let workers = match access.claim {
            None => self.workers().in_namespace(&self.ctx.settings().namespace, access.repo),
            Some(_) if self.ctx.exists(&claim) => self.workers(),
            Some(_) => {
                return Err(claim
                    .wait(Reason::MissingObject, "it is gone, and its volume may still hold the files")
                    .into());
            }
        };
        let build = |ctx: &mut Context<'a>, name: &str| {
            agent_task(REMOVE, paths::env(backup, &status, "")).build(ctx, &access, workers.namespace, name)
        };
        let fingerprint = access.fingerprint(self.ctx);
        workers.run_until_success(self.ctx, (REMOVE, fingerprint), build)?;
        self.record(REMOVE);
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
enum InvalidFolder {
    #[error(transparent)]
    Path(#[from] definitions::InvalidPath),
    #[error("its path, {0}, is not a folder of its name")]
    OtherName(String),
}

/// Removal deletes the whole folder, so the folder must belong to this backup alone.
fn check_folder(name: &str, status: &BackupStatus) -> Result<(), InvalidFolder> {
    definitions::check_path(&status.path)?;
    match status.path.rsplit_once('/') {
        Some((parent, last)) if last == name && !parent.is_empty() => Ok(()),
        _ => Err(InvalidFolder::OtherName(status.path.clone())),
    }
}
