//! Removing a backup's files: when it has failed, and when it is deleted.

use ashlar_api::{
    Reason, Wait,
    backup::{BackupAction, BackupStatus},
};

use super::{
    Step, Stop, Subject, action_set, definitions, part, proof,
    repository::Access,
    retention, stem,
    worker::{self, Blueprint, chore},
};
use crate::{AnyObject, Key, Kind, deletion, pass::Pass};

const REMOVE: &str = "remove";
const PRE_DELETE: &str = "pre-delete";
/// How long the pod of a script that has failed stays, for its log.
const POST_MORTEM_SECONDS: i64 = 3600;

impl<'a> Subject<'_, 'a> {
    pub(super) fn remove(&mut self) -> Step {
        let backup = self.backup;
        if let Some(scratch) = proof::scratch(self.pass, backup) {
            self.pass.delete(scratch, None);
        }
        if backup.spec.deletion_policy == "Delete" && !self.status.path.is_empty() && !self.has_done(REMOVE) {
            let is_cleaner = |name: &str| {
                [REMOVE, PRE_DELETE]
                    .iter()
                    .any(|verb| name.rsplit_once('-').is_some_and(|(rest, _)| rest.ends_with(verb)))
            };
            self.crew().dismiss(self.pass, |worker| is_cleaner(worker.name()))?;
            let remedy = "Or set its deletionPolicy to Retain, which leaves the files.";
            let with_way_out = |stop: Stop| match stop.into_wait() {
                wait if matches!(wait.reason, Reason::Transferring | Reason::Reconciling | Reason::PodStarting) => wait,
                wait => Wait { remedy: format!("{} {remedy}", wait.remedy).trim().into(), ..wait },
            };
            if let Some(need) =
                retention::dependent(self.pass, backup).filter(|_| self.status.failure_reason.is_empty())
            {
                return Err(
                    with_way_out(retention::kept(backup, &need).with_remedy("Delete that first.").into()).into()
                );
            }
            let removed = self.run_pre_delete().and_then(|()| self.remove_files());
            let refusals = self.pass.waits().into_iter().filter(|wait| wait.reason == Reason::WriteRefused);
            return Err(
                with_way_out(refusals.map(Stop::Wait).next().or(removed.err()).unwrap_or(self.recording())).into()
            );
        }
        self.crew().dismiss(self.pass, |_| false)?;
        self.pass.release(backup);
        Err(deletion::terminating(backup).into())
    }

    fn recording(&self) -> Stop {
        self.backup.key().wait(Reason::Reconciling, "the removal of its files is being recorded").into()
    }

    pub(super) fn tidy_failure(&mut self) -> Step {
        let (crew, is_due) = (self.crew(), !self.status.path.is_empty() && !self.has_done(REMOVE));
        let is_script = action_set(self.pass, self.backup).is_ok_and(|set| !definitions::is_built_in(set));
        let mut failed = crew.pods(self.pass);
        failed.retain(|pod| {
            is_script && worker::has_failed(pod) && !self.pass.has_elapsed(worker::ended_at(pod), POST_MORTEM_SECONDS)
        });
        let cleaner = format!("{}-{REMOVE}-", stem(self.backup.name(), 40).replace('.', "-"));
        let stays = |it: &dyn AnyObject| {
            (is_due && it.name().starts_with(&cleaner)) || failed.iter().any(|pod| pod.uid() == it.uid())
        };
        crew.dismiss(self.pass, stays)?;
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
        let Ok(set) = action_set(self.pass, self.backup) else { return Ok(()) };
        let program = set.spec.backup.as_ref().and_then(|steps| steps.pre_delete.as_ref());
        let Some((program, status)) = program.filter(|_| !self.has_done(PRE_DELETE)).zip(self.backup.status.as_ref())
        else {
            return Ok(());
        };
        let (backup, crew) = (self.backup, self.crew());
        let build = |pass: &mut Pass<'a>, name: &str| {
            let encryption = status.encryption_config.as_ref().map(|it| (backup.namespace(), it));
            let mut worker = Blueprint { program: program.clone(), encryption, ..Default::default() };
            worker.set(part::paths(backup, status, "").into_iter().chain(set.spec.env.clone()));
            worker.set(status.backup_method.iter().flat_map(|method| method.env.clone()));
            worker.build(pass, &Access::ready(pass, &status.backup_repo_name)?, crew.namespace, name)
        };
        crew.insist(self.pass, (PRE_DELETE, ()), build)?;
        self.record(PRE_DELETE);
        Ok(())
    }

    /// In the operator's namespace where that can be, since no pod starts in one that is being deleted.
    fn remove_files(&mut self) -> Step {
        let (backup, status) = (self.backup, self.status.clone());
        check_folder(backup.name(), &status).map_err(|fault| backup.key().invalid(fault))?;
        let access = Access::of(self.pass, self.pass.require("", &status.backup_repo_name)?)?;
        let claim = Key::new(Kind::PersistentVolumeClaim, backup.namespace(), &status.persistent_volume_claim_name);
        let crew = match access.claim {
            None => self.crew().in_namespace(&self.pass.settings().namespace, access.repo),
            Some(_) if self.pass.exists(&claim) => self.crew(),
            Some(_) => {
                return Err(claim
                    .wait(Reason::MissingObject, "it is gone, and its volume may still hold the files")
                    .into());
            }
        };
        let build = |pass: &mut Pass<'a>, name: &str| {
            chore(REMOVE, part::paths(backup, &status, "")).build(pass, &access, crew.namespace, name)
        };
        let edition = access.edition(self.pass);
        crew.insist(self.pass, (REMOVE, edition), build)?;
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
