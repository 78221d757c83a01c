//! Creates Backups from the descriptions in a store, as after the loss of a Kubernetes cluster.

use ashlar_api::{
    Reason,
    backup::{Backup, BackupPhase, RepoStatus},
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Labels};
use ashlar_protocol::backup::{FoundBackup, WorkerReport, env};
use ashlar_runtime::Context;
use ashlar_shared::{conditions::Conditions, pods::literal};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::workers;
use crate::{
    catalog::{health::VERIFIED, original_uid, window},
    definitions::check_path,
    step::Step,
    storage::{Access, volumes},
    worker::{DEFAULT_IDENTITY, Workers, agent_task},
};

pub const IMPORTED: &str = "Imported";

#[derive(Debug, thiserror::Error)]
pub enum ImportError {
    #[error("it is not of the namespace {0}")]
    OtherNamespace(String),
    #[error(transparent)]
    Unreadable(#[from] serde_json::Error),
    #[error("its description has no status")]
    NoStatus,
    #[error("it is not in the folder of its namespace, {0}; set pathPrefix to what it was")]
    OutsideFolder(String),
    #[error("{0} is another")]
    NameTaken(ashlar_kinds::Key),
    #[error("its namespace, {0}, does not exist; create it and search again")]
    MissingNamespace(String),
}

/// Scans the store and imports its backups whenever the import annotation has a new value.
pub fn advance<'a>(ctx: &mut Context<'a>, access: &Access<'a>, status: &mut RepoStatus) -> Step {
    let repo = access.repo;
    let workers = workers(ctx, access.repo);
    let requested = repo.annotation(annotation::IMPORT).map(str::trim).unwrap_or_default();
    let is_due = !requested.is_empty() && requested != status.imported;
    let within = requested.strip_prefix('/').unwrap_or_default();
    // Each namespace has a volume of its own, which only it can mount.
    let mut namespaces = Vec::new();
    if is_due && access.claim.is_none() {
        namespaces.push(workers.namespace);
    } else if is_due {
        let is_requested = |namespace: &&str| {
            *namespace != workers.namespace
                && within.split('/').next().is_some_and(|first| ["", *namespace].contains(&first))
        };
        namespaces.extend(volumes::namespaces(ctx, repo).into_iter().filter(is_requested));
    }
    let name = workers.name("scan", &requested);
    let _ = workers.delete_except(ctx, |worker| namespaces.contains(&worker.namespace()) && worker.name() == name);
    if !is_due {
        return Ok(());
    }
    check_path(within).map_err(|error| repo.key().invalid(error.to_string()))?;
    let mut errors = Vec::new();
    let mut count = 0;
    let mut is_done = true;
    for worker_namespace in namespaces {
        let build = |ctx: &mut Context, name: &str| {
            let mut worker_spec =
                agent_task("scan", [literal(env::FOLDER, format!("{}/{within}", repo.spec.path_prefix))]);
            worker_spec.identity = Some(DEFAULT_IDENTITY.into());
            worker_spec.build(ctx, access, worker_namespace, name)
        };
        let report = Workers::of(repo).in_namespace(worker_namespace, repo).keep_running(
            ctx,
            &name,
            (DEFAULT_IDENTITY, Labels::new()),
            build,
        )?;
        let Some(WorkerReport::Backups { found, unreadable }) = report.worker_report.as_deref() else {
            return Err(repo.key().wait(Reason::Transferring, "it is being searched").into());
        };
        count += found.len() + unreadable.len();
        errors.extend(unreadable.iter().cloned());
        for found in found {
            let is_foreign =
                access.claim.is_some() && found.description.backup["metadata"]["namespace"] != worker_namespace;
            let result = if is_foreign {
                Err(ImportError::OtherNamespace(worker_namespace.into()))
            } else {
                import_backup(ctx, access, found)
            };
            match result {
                Ok(exists) => is_done &= exists,
                Err(fault) => errors.push(format!("{}: {fault}", found.folder)),
            }
        }
    }
    if !is_done {
        return Err(repo.key().wait(Reason::Reconciling, "its backups are being imported").into());
    }
    let mut conditions = Conditions::new(ctx, repo, &[]);
    let summary = format!("{} of {count} backups", count - errors.len());
    conditions.set(
        IMPORTED,
        errors.is_empty(),
        IMPORTED,
        Vec::from_iter([summary].into_iter().chain(errors).take(16)).join("\n"),
    );
    status.imported = requested.into();
    status.conditions = conditions.list;
    Ok(())
}

/// Returns whether the Backup exists with its status. Its deletionPolicy is Retain, because the original Backup may
/// still use the files.
pub fn import_backup(
    ctx: &mut Context,
    access: &Access,
    FoundBackup { folder, description, archive }: &FoundBackup,
) -> Result<bool, ImportError> {
    let mut backup: Backup = serde_json::from_value(description.backup.clone())?;
    let mut status = backup.status.take().ok_or(ImportError::NoStatus)?;
    // A namespace can write any description into its own folder.
    if access.claim.is_none() && !access.tenants.owns(backup.namespace(), folder) {
        return Err(ImportError::OutsideFolder(backup.namespace().into()));
    }
    match ctx.get::<Backup>(backup.namespace(), backup.name()) {
        Some(live) if original_uid(live) != description.uid => Err(ImportError::NameTaken(live.key())),
        Some(live) if live.phase() != BackupPhase::New || live.annotation(annotation::ORIGIN).is_none() => Ok(true),
        Some(live) => {
            status.path = folder.clone();
            status.backup_repo_name = access.repo.name().into();
            status.persistent_volume_claim_name = access.claim_name();
            status.phase = Some(BackupPhase::Completed);
            status.expiration = None;
            if let Some(archive) = archive {
                window::record(&mut status, archive);
            }
            ctx.report_now(live, live.status.as_ref(), &status, Vec::new());
            Ok(false)
        }
        None => {
            let ObjectMeta { name, namespace, mut labels, mut annotations, .. } = backup.metadata;
            labels.get_or_insert_default().insert(label::BACKUP_REPO.into(), access.repo.name().into());
            labels.get_or_insert_default().remove(label::BACKUP_SCHEDULE);
            annotations.get_or_insert_default().insert(annotation::ORIGIN.into(), description.uid.clone());
            // The annotation keeps an existing result. Without a result, it would start verifying every imported backup.
            if ashlar_shared::conditions::find(&status.conditions, VERIFIED).is_none() {
                annotations.get_or_insert_default().remove(annotation::VERIFY);
            }
            backup.metadata = ObjectMeta { name, namespace, labels, annotations, ..Default::default() };
            backup.spec.deletion_policy = "Retain".into();
            backup.spec.retention_period = String::new();
            // An import that waited for the namespace would recreate each Backup deleted meanwhile, without its files.
            if ctx.lacks_namespace(&backup.key()) {
                return Err(ImportError::MissingNamespace(backup.namespace().into()));
            }
            ctx.create(&backup, None);
            Ok(false)
        }
    }
}
