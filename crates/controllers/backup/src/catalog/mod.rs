//! Read-only queries about existing Backups, shared by the controllers of this crate.

pub mod choice;
pub mod health;
pub mod paths;
pub mod window;

use ashlar_api::{
    Wait,
    backup::{ActionSet, Backup, BackupPhase, BackupStatus, BackupType, Restore, RestorePhase},
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::index;

use crate::{definitions, scopes};

const MAX_CHAIN: usize = 1000;

/// Whether the Backup archives a WAL or binlog.
pub fn is_continuous(backup: &Backup) -> bool {
    backup.label(label::BACKUP_TYPE) == BackupType::Continuous.to_string()
}

/// Whether the Backup is complete and is not being deleted.
pub fn is_available(backup: &Backup) -> bool {
    backup.phase() == BackupPhase::Completed && !backup.is_terminating()
}

/// Whether a running Backup archives the WAL or binlog of the InstanceSet's pods.
pub fn is_archived(ctx: &Context, set: &dyn AnyObject) -> bool {
    let backups = ctx.list::<Backup>(&index::cluster(set.namespace(), set.label(label::INSTANCE)));
    let component_label = if set.label(label::SHARDING).is_empty() { label::COMPONENT } else { label::SHARDING };
    backups.into_iter().any(|backup| {
        is_continuous(backup)
            && backup.phase() == BackupPhase::Running
            && backup.label(component_label) == set.label(component_label)
            && set.annotation(annotation::CLUSTER_UID) == Some(backup.label(label::BACKUP_CLUSTER_UID))
    })
}

/// The UID in the backup's description. An imported Backup keeps that of the original.
pub fn original_uid(backup: &Backup) -> &str {
    backup.annotation(annotation::ORIGIN).unwrap_or(backup.uid())
}

/// The ActionSet of the method that the Backup was started with.
pub fn action_set<'a>(ctx: &Context<'a>, backup: &Backup) -> Result<&'a ActionSet, Wait> {
    let method = backup.status.as_ref().and_then(|status| status.backup_method.as_ref());
    definitions::action_set_of(ctx, method.map_or(&Default::default(), |method| &method.basics))
}

/// Whether the Backup may lack some of the data, as a dump does.
pub fn is_selective(backup: &Backup) -> bool {
    backup.label(label::BACKUP_TYPE) == BackupType::Selective.to_string()
}

/// Whether the Backup's data is in VolumeSnapshots.
pub fn is_snapshot(backup: &Backup) -> bool {
    backup.status.as_ref().is_some_and(BackupStatus::is_snapshot)
}

/// The folders that a restore of a built-in engine's backup reads: its own, and those of the backups that it builds on.
/// A Backup that was deleted with `Retain` has left its folder.
pub fn chain_folders(ctx: &Context, namespace: &str, status: &BackupStatus) -> Vec<String> {
    let mut names = Vec::new();
    let mut parent = status.parent_backup_name.as_str();
    while !parent.is_empty() && names.len() < MAX_CHAIN {
        names.push(parent);
        let earlier = ctx.get::<Backup>(namespace, parent).and_then(|backup| backup.status.as_ref());
        parent = earlier.map_or("", |earlier| &earlier.parent_backup_name);
    }
    names.extend(Some(status.base_backup_name.as_str()).filter(|base| !base.is_empty() && !names.contains(base)));
    let root = paths::root(status);
    [status.path.clone()].into_iter().chain(names.into_iter().map(|name| format!("{root}/{name}"))).collect()
}

/// The Backups that name this policy, including those of earlier Clusters of the same name.
pub fn of_policy<'a>(ctx: &Context<'a>, namespace: &str, policy: &str) -> Vec<&'a Backup> {
    ctx.list(&scopes::backup_policy(namespace, policy))
}

/// The other Backups of the same database.
pub fn siblings<'a>(ctx: &Context<'a>, backup: &Backup) -> Vec<&'a Backup> {
    let mut all = of_policy(ctx, backup.namespace(), &backup.spec.backup_policy_name);
    all.retain(|other| {
        other.uid() != backup.uid() && other.label(label::BACKUP_CLUSTER_UID) == backup.label(label::BACKUP_CLUSTER_UID)
    });
    all
}

/// A running Restore of this Backup, if there is one.
pub fn running_restore<'a>(ctx: &Context<'a>, backup: &Backup) -> Option<&'a Restore> {
    let restores = ctx.list::<Restore>(&scopes::restores_of(backup.namespace(), backup.name()));
    restores.into_iter().find(|restore| {
        restore.phase() == RestorePhase::Running
            && restore.status.as_ref().is_some_and(|status| status.start_timestamp.is_some())
    })
}
