//! Making Backups of what a store describes, as after the loss of a Kubernetes cluster.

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

use super::{Access, crew};
use crate::backup::{
    Step,
    definitions::check_path,
    origin, proof, volumes, window,
    worker::{Crew, REPORTER, chore},
};

pub const IMPORTED: &str = "Imported";

pub fn advance<'a>(ctx: &mut Context<'a>, access: &Access<'a>, status: &mut RepoStatus) -> Step {
    let repo = access.repo;
    let crew = crew(ctx, access.repo);
    let wish = repo.annotation(annotation::IMPORT).map(str::trim).unwrap_or_default();
    let is_due = !wish.is_empty() && wish != status.imported;
    let within = wish.strip_prefix('/').unwrap_or_default();
    // Each namespace has a volume of its own, which only it can mount.
    let mut places = Vec::from_iter((is_due && access.claim.is_none()).then_some(crew.namespace));
    if is_due && access.claim.is_some() {
        let is_meant =
            |it: &&str| *it != crew.namespace && within.split('/').next().is_some_and(|one| ["", *it].contains(&one));
        places.extend(volumes::namespaces(ctx, repo).into_iter().filter(is_meant));
    }
    let name = crew.name("scan", &wish);
    let _ = crew.dismiss(ctx, |worker| places.contains(&worker.namespace()) && worker.name() == name);
    if !is_due {
        return Ok(());
    }
    check_path(within).map_err(|fault| repo.key().invalid(fault))?;
    let mut faults = Vec::new();
    let mut count = 0;
    let mut is_done = true;
    for place in places {
        let build = |ctx: &mut Context, name: &str| {
            let mut blueprint = chore("scan", [literal(env::FOLDER, format!("{}/{within}", repo.spec.path_prefix))]);
            blueprint.identity = Some(REPORTER.into());
            blueprint.build(ctx, access, place, name)
        };
        let report = Crew::of(repo).in_namespace(place, repo).post(ctx, &name, (REPORTER, Labels::new()), build)?;
        let Some(WorkerReport::Backups { found, unreadable }) = report.worker_report.as_deref() else {
            return Err(repo.key().wait(Reason::Transferring, "it is being searched").into());
        };
        count += found.len() + unreadable.len();
        faults.extend(unreadable.iter().cloned());
        for found in found {
            let is_foreign = access.claim.is_some() && found.description.backup["metadata"]["namespace"] != place;
            match if is_foreign {
                Err(format!("it is not of the namespace {place}"))
            } else {
                adopt(ctx, access, found)
            } {
                Ok(is_there) => is_done &= is_there,
                Err(fault) => faults.push(format!("{}: {fault}", found.folder)),
            }
        }
    }
    if !is_done {
        return Err(repo.key().wait(Reason::Reconciling, "its backups are being imported").into());
    }
    let mut conditions = Conditions::new(ctx, repo, &[]);
    let summary = format!("{} of {count} backups", count - faults.len());
    conditions.set(
        IMPORTED,
        faults.is_empty(),
        IMPORTED,
        Vec::from_iter([summary].into_iter().chain(faults).take(16)).join("\n"),
    );
    status.imported = wish.into();
    status.conditions = conditions.list;
    Ok(())
}

/// Returns whether its Backup is there. That leaves the files alone, since the original may still have them too.
fn adopt(
    ctx: &mut Context,
    access: &Access,
    FoundBackup { folder, description, archive }: &FoundBackup,
) -> Result<bool, String> {
    let mut backup: Backup = serde_json::from_value(description.backup.clone()).map_err(|error| error.to_string())?;
    let mut status = backup.status.take().ok_or("its description has no status")?;
    // A namespace can write any description into its own folder.
    if access.claim.is_none() && !access.tenants.owns(backup.namespace(), folder) {
        let namespace = backup.namespace();
        return Err(format!("it is not in the folder of its namespace, {namespace}; set pathPrefix to what it was"));
    }
    match ctx.get::<Backup>(backup.namespace(), backup.name()) {
        Some(live) if origin(live) != description.uid => Err(format!("{} is another", live.key())),
        Some(live) if live.phase() != BackupPhase::New || live.annotation(annotation::ORIGIN).is_none() => Ok(true),
        Some(live) => {
            status.path = folder.clone();
            status.backup_repo_name = access.repo.name().into();
            status.persistent_volume_claim_name = access.claim_name();
            status.phase = Some(BackupPhase::Completed);
            status.expiration = None;
            archive.iter().for_each(|archive| window::record(&mut status, archive));
            ctx.report_now(live, live.status.as_ref(), &status, Vec::new());
            Ok(false)
        }
        None => {
            let ObjectMeta { name, namespace, mut labels, mut annotations, .. } = backup.metadata;
            labels.get_or_insert_default().insert(label::BACKUP_REPO.into(), access.repo.name().into());
            labels.get_or_insert_default().remove(label::BACKUP_SCHEDULE);
            annotations.get_or_insert_default().insert(annotation::ORIGIN.into(), description.uid.clone());
            // A verdict lasts as long as this annotation. Without a verdict, it would start a verification of each.
            if ashlar_shared::conditions::find(&status.conditions, proof::VERIFIED).is_none() {
                annotations.get_or_insert_default().remove(annotation::VERIFY);
            }
            backup.metadata = ObjectMeta { name, namespace, labels, annotations, ..Default::default() };
            backup.spec.deletion_policy = "Retain".into();
            backup.spec.retention_period = String::new();
            // A search that stayed open for it would bring back every Backup that is deleted meanwhile, without files.
            if ctx.lacks_namespace(&backup.key()) {
                let namespace = backup.namespace();
                return Err(format!("its namespace, {namespace}, does not exist; create it and search again"));
            }
            ctx.create(&backup, None);
            Ok(false)
        }
    }
}
