//! Read-only queries about existing Backups, shared by the controllers of this crate.

pub mod health;
pub mod paths;
pub mod window;

use ashlar_api::{
    Wait,
    backup::{ActionSet, Backup, BackupPhase, BackupType, Restore, RestorePhase},
    keys::{annotation, label},
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::Context;
use ashlar_shared::index;

use crate::scopes;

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
    ctx.require("", method.map_or("", |method| &method.basics.action_set_name))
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
