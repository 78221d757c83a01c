//! The controllers of this crate, as the runtime sees them.

use ashlar_api::{
    Wait,
    backup::{
        ActionSet, Backup, BackupPolicy, BackupPolicyTemplate, BackupRepo, BackupSchedule, MergedBackup, Restore,
        StorageProvider,
    },
    keys::annotation,
};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::{Access, Context, Readiness, Scope};
use ashlar_shared::{Controller, index};
use serde_json::{Value, json};

use crate::{backup, definitions, repository, restore, schedule, scopes};

pub struct BackupController;

impl Controller for BackupController {
    type Object = Backup;

    const READINESS: Readiness = Readiness::ReadyOrFailed;
    const USES: &'static [(Kind, Access)] = &[
        (Kind::Pod, Access::Manage),
        (Kind::Secret, Access::Manage),
        (Kind::PersistentVolumeClaim, Access::Manage),
        (Kind::Cluster, Access::Manage),
        (Kind::Backup, Access::Delete),
        (Kind::PersistentVolume, Access::Patch),
        (Kind::BackupPolicy, Access::Read),
        (Kind::BackupRepo, Access::Read),
        (Kind::ActionSet, Access::Read),
        (Kind::Restore, Access::Read),
        (Kind::Component, Access::Read),
        (Kind::InstanceSet, Access::Read),
        (Kind::ComponentParameter, Access::Read),
        (Kind::VolumeSnapshot, Access::Create),
        (Kind::VolumeSnapshot, Access::Delete),
        (Kind::VolumeSnapshotClass, Access::Read),
        (Kind::StorageClass, Access::Read),
    ];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a Backup) {
        backup::reconcile(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"message": wait.to_string(), "waits": [wait]})
    }

    /// Release 0.1.0 kept the retention policy in an annotation, which its backups also have in their repository.
    fn migrate(object: &mut Backup) {
        let annotated = object.annotation(annotation::RETENTION_POLICY);
        let annotated = annotated.and_then(|text| serde_json::from_value(text.into()).ok());
        if let Some(status) = &mut object.status {
            status.retention_policy = status.retention_policy.or(annotated);
        }
    }

    fn indexes(object: &Backup) -> Vec<Scope> {
        let mut all = vec![scopes::backup_policy(object.namespace(), &object.spec.backup_policy_name)];
        all.extend(index::by_labels(object));
        all
    }
}

pub struct RestoreController;

impl Controller for RestoreController {
    type Object = Restore;

    const READINESS: Readiness = Readiness::ReadyOrFailed;
    const USES: &'static [(Kind, Access)] = &[
        (Kind::Pod, Access::Manage),
        (Kind::Secret, Access::Manage),
        (Kind::PersistentVolumeClaim, Access::Manage),
        (Kind::Backup, Access::Create),
        (Kind::Service, Access::Read),
        (Kind::BackupRepo, Access::Read),
        (Kind::ActionSet, Access::Read),
    ];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a Restore) {
        restore::reconcile(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"message": wait.to_string(), "waits": [wait]})
    }

    fn indexes(object: &Restore) -> Vec<Scope> {
        let source = &object.spec.backup;
        let namespace = if source.namespace.is_empty() { object.namespace() } else { &source.namespace };
        let mut all = vec![scopes::restores_of(namespace, &source.name)];
        all.extend(index::by_labels(object));
        all
    }
}

pub struct BackupRepoController;

impl Controller for BackupRepoController {
    type Object = BackupRepo;

    const READINESS: Readiness = Readiness::ReadyOrFailed;
    const USES: &'static [(Kind, Access)] = &[
        (Kind::Pod, Access::Manage),
        (Kind::Secret, Access::Manage),
        (Kind::Service, Access::Manage),
        (Kind::PersistentVolumeClaim, Access::Manage),
        (Kind::Backup, Access::Create),
        (Kind::PersistentVolume, Access::Patch),
        (Kind::StorageProvider, Access::Read),
    ];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a BackupRepo) {
        repository::reconcile(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"message": wait.to_string(), "waits": [wait]})
    }
}

pub struct BackupScheduleController;

impl Controller for BackupScheduleController {
    type Object = BackupSchedule;

    const READINESS: Readiness = Readiness::Exists;
    const USES: &'static [(Kind, Access)] = &[
        (Kind::Backup, Access::Manage),
        (Kind::BackupPolicy, Access::Read),
        (Kind::ActionSet, Access::Read),
        (Kind::Cluster, Access::Read),
    ];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a BackupSchedule) {
        schedule::reconcile(ctx, object);
    }

    /// Release 0.1.0 kept `spec.merged` in an annotation, as a pair.
    fn migrate(object: &mut BackupSchedule) {
        if object.spec.merged.is_none() {
            let pair = object.annotation(annotation::MERGED_BACKUP).and_then(|text| serde_json::from_str(text).ok());
            object.spec.merged = pair.map(|(backup, verify)| MergedBackup { backup, verify });
        }
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"message": wait.to_string(), "waits": [wait]})
    }
}

pub struct BackupPolicyController;

impl Controller for BackupPolicyController {
    type Object = BackupPolicy;

    const READINESS: Readiness = Readiness::Exists;
    const USES: &'static [(Kind, Access)] = &[(Kind::ActionSet, Access::Read)];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a BackupPolicy) {
        definitions::reconcile_policy(ctx, object);
    }
}

pub struct BackupPolicyTemplateController;

impl Controller for BackupPolicyTemplateController {
    type Object = BackupPolicyTemplate;

    const READINESS: Readiness = Readiness::Exists;
    const USES: &'static [(Kind, Access)] = &[(Kind::ActionSet, Access::Read)];

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a BackupPolicyTemplate) {
        definitions::reconcile_template(ctx, object);
    }
}

pub struct ActionSetController;

impl Controller for ActionSetController {
    type Object = ActionSet;

    const READINESS: Readiness = Readiness::Exists;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a ActionSet) {
        definitions::reconcile_action_set(ctx, object);
    }
}

pub struct StorageProviderController;

impl Controller for StorageProviderController {
    type Object = StorageProvider;

    const READINESS: Readiness = Readiness::Exists;

    fn reconcile<'a>(ctx: &mut Context<'a>, object: &'a StorageProvider) {
        repository::reconcile_provider(ctx, object);
    }

    fn refusal_status(wait: &Wait, _: Option<i64>) -> Value {
        json!({"phase": "NotReady", "message": wait.message})
    }
}
