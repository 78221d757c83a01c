//! A BackupRepo's record of the namespaces whose Backups have gone and left their files.

use ashlar_api::{
    Reason,
    backup::{Backup, BackupRepo, LeftBehind, RepoStatus},
    keys::annotation,
};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{conditions, index};

use super::{Step, Subject, is_whole, volumes, whole};

pub const LEFT_BEHIND: &str = "LeftBehind";
const MAX_NAMESPACES: usize = 200;
/// The BackupRepo may be going too, and a namespace must not wait for it.
const PATIENCE_SECONDS: i64 = 60;

impl Subject<'_, '_> {
    /// Succeeds once the BackupRepo says that the files are there.
    pub(super) fn record_left_files(&mut self) -> Step {
        let backup = self.backup;
        let namespace = self.backup.namespace();
        let Some(repo) = self.ctx.get::<BackupRepo>("", &self.status.backup_repo_name) else { return Ok(()) };
        let old = repo.status.as_ref().map(|it| &it.left_behind);
        let deleted = &backup.metadata.deletion_timestamp;
        let mut new = old.cloned().unwrap_or_default();
        if new.iter().any(|it| it.namespace == namespace && it.time >= *deleted) {
            return Ok(());
        }
        let since = self.ctx.first_seen("unrecorded files".into());
        if self.ctx.has_elapsed(since, PATIENCE_SECONDS) {
            return Ok(());
        }
        new.retain(|it| it.namespace != namespace);
        new.push(LeftBehind { namespace: namespace.into(), time: whole(self.ctx.now()).max(deleted.clone()) });
        new.drain(..new.len().saturating_sub(MAX_NAMESPACES));
        self.ctx.report_field(repo, "leftBehind", old, &new, None);
        Err(repo.key().wait(Reason::Reconciling, "the files that stay in it are being recorded").into())
    }
}

/// Forgets the namespaces that have been imported since, and returns a line for each of the others.
pub fn review(ctx: &Context, repo: &BackupRepo, status: &mut RepoStatus) -> Vec<String> {
    status.left_behind.retain(|left| {
        let keys = ctx.names(Kind::Backup, &index::users_of(Kind::BackupRepo, repo.name()));
        let own = keys.filter(|key| key.namespace == left.namespace);
        !own.filter_map(|key| ctx.get::<Backup>(&key.namespace, &key.name)).any(|it| {
            it.annotation(annotation::ORIGIN).is_some() && is_whole(it) && it.metadata.creation_timestamp >= left.time
        })
    });
    let line = |LeftBehind { namespace, .. }: &LeftBehind| {
        // Only a new value starts a search.
        let slash = if status.imported == format!("/{namespace}") { "/" } else { "" };
        format!(
            "It holds backups of the namespace {namespace} that have no Backup. With that namespace in place, \
             `kubectl annotate --overwrite backuprepo {} {}=/{namespace}{slash}` brings them back.",
            repo.name(),
            annotation::IMPORT
        )
    };
    status.left_behind.iter().rev().map(line).chain(volumes::unclaimed(ctx, repo)).collect()
}

/// A warning for each line that the condition did not have.
pub fn warnings(old: &RepoStatus, new: &RepoStatus) -> Vec<Event> {
    let [old, new] = [old, new].map(|status| conditions::listed(&status.conditions, LEFT_BEHIND));
    new.into_iter().filter(|line| !old.contains(line)).map(|line| Event::warning(LEFT_BEHIND, line)).collect()
}

/// For a BackupRepo that goes, and takes its record along.
pub fn last_warning(repo: &BackupRepo) -> Option<Event> {
    let namespaces = Vec::from_iter(repo.status.iter().flat_map(|it| &it.left_behind).map(|it| &*it.namespace));
    let message = format!("its store still holds backups of the namespaces {}", namespaces.join(", "));
    (!namespaces.is_empty()).then(|| Event::warning(LEFT_BEHIND, message))
}
