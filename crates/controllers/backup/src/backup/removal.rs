//! Removing a backup's files: when it has failed, and when it is deleted on purpose.

use ashlar_api::{
    Reason, Wait,
    backup::{Backup, BackupAction, BackupStatus},
    keys::finalizer,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_runtime::Context;
use ashlar_shared::{deletion, truncate::truncate};

use super::{
    Step, Stop, Subject, action_set, definitions, intent, is_log, part, proof,
    repository::Access,
    retention,
    taking::DESCRIBE,
    worker::{self, Blueprint, chore},
};

const REMOVE: &str = "remove";
/// On record once the deletion is known to be meant for this Backup.
const CONFIRM: &str = "confirm-deletion";
/// On record once the files are to stay, whatever the deletionPolicy says.
const LEAVE: &str = "leave-files";
/// How long the deletion of a namespace may take to reach the Cluster.
const CLUSTER_SECONDS: i64 = 30;
/// How long a namespace waits for a removal that shows no fault.
const REMOVAL_SECONDS: i64 = 600;
const QUESTION_SECONDS: i64 = 60;
const PRE_DELETE: &str = "pre-delete";
/// How long the pod of a script that has failed stays, for its log.
const POST_MORTEM_SECONDS: i64 = 3600;

/// Whether a Backup that is being deleted has yet to find out if its files go with it.
pub fn is_undecided(backup: &Backup) -> bool {
    let is_open = |status: &BackupStatus| {
        !status.path.is_empty() && !status.actions.iter().any(|it| [CONFIRM, LEAVE, REMOVE].contains(&&*it.name))
    };
    backup.has_finalizer(finalizer::BACKUP) && backup.status.as_ref().is_some_and(is_open)
}

impl<'a> Subject<'_, 'a> {
    pub(super) fn remove(&mut self) -> Step {
        let backup = self.backup;
        if let Some(scratch) = proof::scratch(self.ctx, backup) {
            self.ctx.delete(scratch, None);
        }
        if is_undecided(backup) {
            let step = if self.is_deleted_on_purpose()? { CONFIRM } else { LEAVE };
            self.record(step);
            return Err(self.recording());
        }
        if self.has_done(LEAVE) {
            self.record_left_files()?;
        } else if backup.spec.deletion_policy == "Delete" && !self.status.path.is_empty() && !self.has_done(REMOVE) {
            let obstacle = self.erase().err().unwrap_or(self.recording()).into_wait();
            return Err(self.give_up_or_wait(obstacle));
        }
        self.crew().dismiss(self.ctx, |_| false)?;
        self.ctx.remove_our_finalizers(backup);
        Err(deletion::terminating(backup).into())
    }

    fn has_been_deleted_for(&mut self, seconds: i64) -> bool {
        self.backup.metadata.deletion_timestamp.as_ref().is_some_and(|time| self.ctx.has_elapsed(time.0, seconds))
    }

    /// By a user, by its expiry or by WipeOut. A backup that never was whole is not worth keeping either way.
    fn is_deleted_on_purpose(&mut self) -> Step<bool> {
        let backup = self.backup;
        let is_retained = self.backup.spec.deletion_policy != "Delete";
        let has_data = is_log(backup) || self.has_done(DESCRIBE) || self.status.completion_timestamp.is_some();
        let is_whole = has_data && self.status.failure_reason.is_empty();
        let wiping = self.cluster().filter(|cluster| !is_retained && intent::is_wiped_with(backup, cluster));
        if !is_whole || wiping.is_some_and(AnyObject::is_terminating) {
            return Ok(true);
        }
        // Retain is the way out of every wait, so it depends on no answer.
        if !intent::has_owner(backup) && !self.is_swept_away(is_retained)? {
            return Ok(true);
        }
        match wiping.filter(|_| !self.has_been_deleted_for(CLUSTER_SECONDS)) {
            Some(cluster) => Err(cluster.key().wait(Reason::Reconciling, "its deletion may follow").into()),
            None => Ok(false),
        }
    }

    fn erase(&mut self) -> Step {
        let is_cleaner = |name: &str| {
            [REMOVE, PRE_DELETE].iter().any(|verb| name.rsplit_once('-').is_some_and(|(rest, _)| rest.ends_with(verb)))
        };
        self.crew().dismiss(self.ctx, |worker| is_cleaner(worker.name()))?;
        let need = retention::dependent(self.ctx, self.backup).filter(|_| self.status.failure_reason.is_empty());
        if let Some(need) = need {
            return Err(retention::kept(self.backup, &need).with_remedy("Delete that first.").into());
        }
        let removed = self.run_pre_delete().and_then(|()| self.remove_files());
        let refusal = self.ctx.waits().into_iter().find(|wait| wait.reason == Reason::WriteRefused);
        refusal.map_or(removed, |refusal| Err(refusal.into()))
    }

    /// A namespace that is being deleted must not wait for files that cannot be removed.
    fn give_up_or_wait(&mut self, obstacle: Wait) -> Stop {
        let is_fault = obstacle.reason.info().depth <= Reason::ActionFailed.info().depth;
        if !self.has_done(REMOVE) && (is_fault || self.has_been_deleted_for(REMOVAL_SECONDS)) {
            // Nothing that is watched changes when the namespace begins to go.
            self.ctx.has_elapsed(self.ctx.now(), QUESTION_SECONDS);
            if matches!(self.is_swept_away(true), Ok(true)) {
                self.record(LEAVE);
                return self.recording();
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

    fn recording(&self) -> Stop {
        self.backup.key().wait(Reason::Reconciling, "what becomes of its files is being recorded").into()
    }

    pub(super) fn tidy_failure(&mut self) -> Step {
        let crew = self.crew();
        let is_due = !self.status.path.is_empty() && !self.has_done(REMOVE);
        let is_script = action_set(self.ctx, self.backup).is_ok_and(|set| !definitions::is_built_in(set));
        let mut failed = crew.pods(self.ctx);
        failed.retain(|pod| {
            is_script && worker::has_failed(pod) && !self.ctx.has_elapsed(worker::ended_at(pod), POST_MORTEM_SECONDS)
        });
        let cleaner = format!("{}-{REMOVE}-", truncate(self.backup.name(), 40).replace('.', "-"));
        let stays = |it: &dyn AnyObject| {
            (is_due && it.name().starts_with(&cleaner)) || failed.iter().any(|pod| pod.uid() == it.uid())
        };
        crew.dismiss(self.ctx, stays)?;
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
        let crew = self.crew();
        let build = |ctx: &mut Context<'a>, name: &str| {
            let encryption = status.encryption_config.as_ref().map(|it| (backup.namespace(), it));
            let mut worker = Blueprint { program: program.clone(), encryption, ..Default::default() };
            worker.set(part::paths(backup, status, "").into_iter().chain(set.spec.env.clone()));
            worker.set(status.backup_method.iter().flat_map(|method| method.env.clone()));
            worker.build(ctx, &Access::ready(ctx, &status.backup_repo_name)?, crew.namespace, name)
        };
        crew.insist(self.ctx, (PRE_DELETE, ()), build)?;
        self.record(PRE_DELETE);
        Ok(())
    }

    /// In the operator's namespace where that can be, since no pod starts in one that is being deleted.
    fn remove_files(&mut self) -> Step {
        let backup = self.backup;
        let status = self.status.clone();
        check_folder(backup.name(), &status).map_err(|fault| backup.key().invalid(fault))?;
        let access = Access::of(self.ctx, self.ctx.require("", &status.backup_repo_name)?)?;
        let claim = Key::new(Kind::PersistentVolumeClaim, backup.namespace(), &status.persistent_volume_claim_name);
        let crew = match access.claim {
            None => self.crew().in_namespace(&self.ctx.settings().namespace, access.repo),
            Some(_) if self.ctx.exists(&claim) => self.crew(),
            Some(_) => {
                return Err(claim
                    .wait(Reason::MissingObject, "it is gone, and its volume may still hold the files")
                    .into());
            }
        };
        let build = |ctx: &mut Context<'a>, name: &str| {
            chore(REMOVE, part::paths(backup, &status, "")).build(ctx, &access, crew.namespace, name)
        };
        let edition = access.edition(self.ctx);
        crew.insist(self.ctx, (REMOVE, edition), build)?;
        self.record(REMOVE);
        Ok(())
    }
}

/// All that is in the folder goes, so it must be no more than this backup's.
fn check_folder(name: &str, status: &BackupStatus) -> Result<(), String> {
    definitions::check_path(&status.path)?;
    match status.path.rsplit_once('/') {
        Some((parent, last)) if last == name && !parent.is_empty() => Ok(()),
        _ => Err(format!("its path, {}, is not a folder of its name", status.path)),
    }
}
