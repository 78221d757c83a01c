//! Finds the newest data that a Cluster of some name has left, for a manifest that restores if there is any.
//!
//! An empty result lets the Cluster start empty. So anything that could be its data is an error or a wait instead.

use std::collections::BTreeSet;

use ashlar_api::{
    Reason,
    backup::{Backup, BackupPhase, BackupSearch, FoundSource, Restore},
};
use ashlar_kinds::{AnyObject, Labels};
use ashlar_protocol::backup::{WorkerReport, env};
use ashlar_runtime::Context;
use ashlar_shared::{deletion, index, lookup, pods::literal};

use crate::{
    catalog::{
        choice::{Choice, NoChoice},
        is_continuous, window,
    },
    repository::import_backup,
    step::{Step, Stop},
    storage::Access,
    worker::{DEFAULT_IDENTITY, Workers, agent_task},
};

/// How long an imported archive gets to work out its recovery windows, which need its full backups to be imported.
const WINDOW_SECONDS: i64 = 15;

pub fn run<'a>(ctx: &mut Context<'a>, restore: &'a Restore, search: &BackupSearch) -> Step<Vec<FoundSource>> {
    let mut all = ctx.list::<Backup>(&index::cluster(restore.namespace(), &search.cluster_name));
    all.retain(|backup| backup.phase() != BackupPhase::Failed);
    // A scan that began earlier would import files that are about to be removed, or miss a description.
    let unsettled = all.iter().find(|backup| backup.is_terminating() || backup.phase() == BackupPhase::Running);
    if let Some(backup) = unsettled {
        let _ = Workers::of(restore).delete_except(ctx, |_| false);
        let running = || backup.key().wait(Reason::Predecessor, "it has not ended yet");
        return Err(if backup.is_terminating() { deletion::terminating(*backup) } else { running() }.into());
    }
    import(ctx, restore, search)?;
    all.retain(|backup| {
        backup.status.as_ref().is_some_and(|status| status.time_range.is_some() || !is_continuous(backup))
    });
    all.retain(|backup| backup.phase() != BackupPhase::New);
    let lacks_window = |backup: &&&Backup| {
        let last = backup.status.as_ref().and_then(|status| status.recovery_windows.last()).and_then(window::span);
        is_continuous(backup) && last.map(|span| span.end) != window::span_of(backup).map(|span| span.end)
    };
    if let Some(archive) = all.iter().find(lacks_window) {
        let since = ctx.first_seen("no window".into());
        if !ctx.has_elapsed(since, WINDOW_SECONDS) {
            return Err(archive.key().wait(Reason::Reconciling, "its recovery windows are being worked out").into());
        }
    }
    let components = BTreeSet::from_iter(all.iter().map(|backup| lookup::name_of(*backup)));
    let newest = |component: &str| {
        let own = Vec::from_iter(all.iter().copied().filter(|backup| lookup::name_of(*backup) == component));
        let choice = Choice::newest(&own).map_err(|cause| refusal(cause, own[0]))?;
        Ok(FoundSource {
            backup_name: choice.backup.name().into(),
            component_name: component.into(),
            restore_time: choice.latest().unwrap_or_default(),
        })
    };
    components.into_iter().map(newest).collect()
}

fn refusal(cause: NoChoice, any: &Backup) -> Stop {
    let (backup, message) = match cause {
        NoChoice::Importing(backup) => return backup.key().wait(Reason::Reconciling, "it is being imported").into(),
        NoChoice::Recreated(each) => {
            let names = Vec::from_iter(each.iter().map(|choice| choice.backup.name())).join(", ");
            let message =
                format!("the Cluster has started empty more than once, and the newest data of each is in {names}");
            (each.first().map_or(any, |choice| choice.backup), message)
        }
        NoChoice::OnlyBad(bad) => {
            (bad, "it is damaged or has failed its verification, and there is no good backup".into())
        }
        NoChoice::Superseded(backup) => {
            (backup, "it is the newest, but the Cluster was restored in place after it".into())
        }
        NoChoice::None => (any, "it has no full backup to start from".into()),
    };
    let remedy = "Name a Backup in the Cluster's spec.restore, or remove spec.restore to start empty.";
    backup.key().wait(Reason::BackupFailed, message).with_remedy(remedy).into()
}

/// Succeeds once each of the Cluster's backups in the store has a Backup.
fn import<'a>(ctx: &mut Context<'a>, restore: &'a Restore, search: &BackupSearch) -> Step {
    let access = Access::ready(ctx, &search.repo_name)?;
    let workers = Workers::of(restore);
    let unsure = |message: String| {
        let wait = access
            .repo
            .key()
            .wait(Reason::RepositoryUnusable, format!("it may hold a backup of the Cluster: {message}"));
        Stop::Wait(wait.with_remedy(format!("Remove the cause, and delete {} to search again.", restore.key())))
    };
    let folders = access.tenants.folders(restore.namespace());
    if folders.is_empty() {
        return Err(unsure("the namespace has no folder of its own".into()));
    }
    let mut is_done = true;
    for folder in folders {
        let build = |ctx: &mut Context<'a>, name: &str| {
            let variables = [literal(env::FOLDER, &folder), literal(env::ONLY_CLUSTER, &search.cluster_name)];
            agent_task("scan", variables).build(ctx, &access, workers.namespace, name)
        };
        let name = workers.name("scan", &(&folder, access.fingerprint(ctx)));
        let report =
            workers.keep_running(ctx, &name, (DEFAULT_IDENTITY, Labels::new()), build).map_err(Stop::into_wait)?;
        let Some(WorkerReport::Backups { found, unreadable }) = report.worker_report.as_deref() else {
            return Err(access.repo.key().wait(Reason::Transferring, "it is being searched").into());
        };
        if let Some(fault) = unreadable.first() {
            return Err(unsure(fault.clone()));
        }
        for found in found {
            if found.description.backup["metadata"]["namespace"] != restore.namespace() {
                return Err(unsure(format!("{} is of another namespace", found.folder)));
            }
            is_done &=
                import_backup(ctx, &access, found).map_err(|fault| unsure(format!("{}: {fault}", found.folder)))?;
        }
    }
    if is_done {
        Ok(())
    } else {
        Err(access.repo.key().wait(Reason::Reconciling, "its backups are being imported").into())
    }
}
