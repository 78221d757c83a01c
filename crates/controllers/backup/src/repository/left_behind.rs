//! Reports the namespaces whose Backups were deleted while their files stayed in the BackupRepo.

use ashlar_api::{
    backup::{Backup, BackupRepo, LeftBehind, RepoStatus},
    keys::annotation,
};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{conditions, index};

use crate::{catalog::is_available, storage::volumes};

pub const LEFT_BEHIND: &str = "LeftBehind";

/// Removes the namespaces that have been imported since, and returns a message for each of the others.
pub fn refresh(ctx: &Context, repo: &BackupRepo, status: &mut RepoStatus) -> Vec<String> {
    status.left_behind.retain(|entry| {
        let keys = ctx.names(Kind::Backup, &index::users_of(Kind::BackupRepo, repo.name()));
        let own = keys.filter(|key| key.namespace == entry.namespace);
        !own.filter_map(|key| ctx.get::<Backup>(&key.namespace, &key.name)).any(|backup| {
            backup.annotation(annotation::ORIGIN).is_some()
                && is_available(backup)
                && backup.metadata.creation_timestamp >= entry.time
        })
    });
    let line = |LeftBehind { namespace, .. }: &LeftBehind| {
        // Only a new value of the annotation starts an import.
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

/// The warning for a BackupRepo that is deleted, since its list of namespaces is lost with it.
pub fn last_warning(repo: &BackupRepo) -> Option<Event> {
    let entries = repo.status.iter().flat_map(|status| &status.left_behind);
    let namespaces = Vec::from_iter(entries.map(|entry| &*entry.namespace));
    let message = format!("its store still holds backups of the namespaces {}", namespaces.join(", "));
    (!namespaces.is_empty()).then(|| Event::warning(LEFT_BEHIND, message))
}
