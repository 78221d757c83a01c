//! The BackupRepo and StorageProvider controllers.
//!
//! A BackupRepo is checked whenever its settings change, and cannot be deleted while it has a Backup.

mod gateway;
mod import;
mod left_behind;

use ashlar_api::{
    Reason, Wait,
    backup::{BackupRepo, ProviderPhase, ProviderStatus, ReclaimPolicy, RepoPhase, RepoStatus, StorageProvider},
    keys::finalizer,
};
use ashlar_kinds::{AnyObject, Key, Kind};
use ashlar_protocol::backup::{SETTINGS_FILE, env};
use ashlar_runtime::{Context, Event};
use ashlar_shared::{
    conditions::{Conditions, FIELDS_IGNORED, NOTICE},
    index,
    pods::literal,
};

use crate::{
    step::{Step, Stop, dated_waits},
    storage::{Access, Tenants, access, volumes},
    worker::{Workers, agent_task},
};

pub use self::import::import_backup;

/// Checks that the provider's templates parse.
pub fn reconcile_provider(ctx: &mut Context, provider: &StorageProvider) {
    let templates = [
        ("datasafedConfigTemplate", &provider.spec.datasafed_config_template),
        ("persistentVolumeClaimTemplate", &provider.spec.persistent_volume_claim_template),
    ];
    let fault = templates.into_iter().find_map(|(name, source)| ashlar_config::check(name, source).err());
    let phase = Some(if fault.is_none() { ProviderPhase::Ready } else { ProviderPhase::NotReady });
    let status = ProviderStatus {
        phase,
        message: fault.map(|error| error.to_string()).unwrap_or_default(),
        ..Default::default()
    };
    ctx.report(provider, provider.status.as_ref(), &status, Vec::new());
}

pub fn reconcile<'a>(ctx: &mut Context<'a>, repo: &'a BackupRepo) {
    let old = repo.status.clone().unwrap_or_default();
    let mut unused = Vec::new();
    let tenants = Tenants::of(ctx, repo);
    let mut status = RepoStatus {
        legacy_access_namespaces: tenants.legacy.into_iter().collect(),
        path_prefixes: tenants.prefixes.into_iter().collect(),
        is_default: access::is_default(repo),
        observed_generation: repo.metadata.generation,
        ..old.clone()
    };
    let outcome = if repo.is_terminating() {
        status.phase = Some(RepoPhase::Deleting);
        // The gateway keeps running, so that the remaining Backups can still be restored.
        if let Some(access) = Access::of(ctx, repo).ok().filter(|_| users(ctx, repo).next().is_some()) {
            let _ = gateway::ensure(ctx, &access);
        }
        remove(ctx, repo)
    } else if ctx.add_finalizer(repo, finalizer::BACKUP) {
        Access::of(ctx, repo).map_err(Stop::Fail).and_then(|access| {
            unused.clone_from(&access.unused);
            status.backup_pvc_name = access.claim_name();
            let gateway_state = gateway::ensure(ctx, &access);
            ctx.attempt(gateway_state);
            check(ctx, &access, &mut status)?;
            import::advance(ctx, &access, &mut status).map_err(|stop| stop.into_wait().into())
        })
    } else {
        Ok(())
    };
    match outcome {
        Ok(()) => {}
        Err(Stop::Wait(wait)) => ctx.wait(wait),
        Err(Stop::Fail(fault)) => {
            status.phase = Some(RepoPhase::Failed);
            ctx.wait(fault);
        }
    }
    volumes::retain_and_reserve(ctx, repo, &status.backup_pvc_name);
    let left_behind = left_behind::refresh(ctx, repo, &mut status);
    status.waits = dated_waits(ctx, &old.waits);
    status.message = status.waits.first().map(ToString::to_string).unwrap_or_default();
    let mut conditions = Conditions::new(ctx, repo, &old.conditions);
    let phase = *status.phase.get_or_insert(RepoPhase::PreChecking);
    conditions.set("Ready", phase == RepoPhase::Ready, phase, &status.message);
    conditions.set_list(left_behind::LEFT_BEHIND, left_behind);
    conditions.set_list(FIELDS_IGNORED, unused.iter().map(|name| format!("the provider has no parameter {name}")));
    conditions.set_list(NOTICE, legacy_notice(&status).filter(|_| status.backup_pvc_name.is_empty()));
    conditions.list.extend(status.conditions.iter().filter(|condition| condition.type_ == import::IMPORTED).cloned());
    status.conditions = conditions.list;
    let event = if old.phase == status.phase {
        None
    } else if phase == RepoPhase::Failed {
        Some(Event::warning(phase, &status.message))
    } else {
        Some(Event::normal(phase, format!("the phase is {phase}")))
    };
    let events = event.into_iter().chain(left_behind::warnings(&old, &status)).collect();
    ctx.report(repo, repo.status.as_ref(), &status, events);
}

/// Warns of namespaces that still have the store's keys from before the gateway existed.
fn legacy_notice(status: &RepoStatus) -> Option<String> {
    let (first, others) = status.legacy_access_namespaces.split_first()?;
    let others = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    Some(format!(
        "as before the upgrade, the namespace {first}{others} can read the store's keys, which open all of its backups; \
         set spec.directAccessNamespaces to [], and then change the keys"
    ))
}

fn workers<'a>(ctx: &Context<'a>, repo: &'a BackupRepo) -> Workers<'a> {
    Workers::of(repo).in_namespace(&ctx.settings().namespace, repo)
}

/// Tests the store with a worker. Succeeds once the status records that the current settings have passed.
fn check<'a>(ctx: &mut Context<'a>, access: &Access<'a>, status: &mut RepoStatus) -> Step {
    let repo = access.repo;
    let fingerprint = access.fingerprint(ctx);
    let workers = workers(ctx, access.repo);
    if status.checked == fingerprint && status.phase == Some(RepoPhase::Ready) {
        // The PVC in the operator's namespace was only for the check, unless that namespace has Backups.
        let check_claim = ctx.get_any(&Key::new(Kind::PersistentVolumeClaim, workers.namespace, &access.claim_name()));
        if let Some(check_claim) =
            check_claim.filter(|_| users(ctx, repo).all(|key| key.namespace != workers.namespace))
        {
            ctx.delete(check_claim, None);
        }
        return Ok(());
    }
    if std::mem::replace(&mut status.checked, fingerprint.clone()) != fingerprint {
        status.phase = Some(RepoPhase::PreChecking);
    }
    let build = |ctx: &mut Context, name: &str| {
        let mut fast_failing = access.clone();
        fast_failing.files.entry(SETTINGS_FILE.into()).and_modify(|settings| *settings += "\nlow_level_retries = 3\n");
        agent_task("check", [literal(env::FOLDER, &repo.spec.path_prefix)]).build(
            ctx,
            &fast_failing,
            workers.namespace,
            name,
        )
    };
    let current = workers.name("check", &(&fingerprint, 0));
    let _ = workers.delete_except(ctx, |worker| worker.name() == current);
    match workers.run_until_success(ctx, ("check", &fingerprint), build) {
        Ok(_) => status.phase = Some(RepoPhase::Ready),
        Err(Stop::Fail(fault)) => {
            let wait = Wait { reason: Reason::RepositoryUnusable, object: repo.key().object_name(), ..fault };
            return Err(Stop::Fail(wait.with_remedy("Correct its settings or the store. It is tried every minute.")));
        }
        // The last failure is reported until the next check has a result.
        Err(Stop::Wait(_))
            if status.waits.first().is_some_and(|wait| wait.reason == Reason::RepositoryUnusable)
                && status.phase == Some(RepoPhase::Failed) =>
        {
            return Err(status.waits[0].clone().into());
        }
        Err(wait) => return Err(wait),
    }
    Err(repo.key().wait(Reason::Reconciling, "its check has passed").into())
}

/// The Backups in the BackupRepo.
fn users<'a>(ctx: &Context<'a>, repo: &BackupRepo) -> impl Iterator<Item = &'a Key> + use<'a> {
    ctx.names(Kind::Backup, &index::users_of(Kind::BackupRepo, repo.name()))
}

fn remove(ctx: &mut Context, repo: &BackupRepo) -> Step {
    if let Some(backup) = users(ctx, repo).next() {
        let wait = repo.key().wait(Reason::StillNeeded, format!("{backup} is in it"));
        return Err(wait
            .with_remedy("Delete its Backups. Those whose deletionPolicy is Retain leave their files.")
            .into());
    }
    let mut claims = ctx.list_any(Kind::PersistentVolumeClaim, &index::users_of(Kind::BackupRepo, repo.name()));
    let deletes_claims = repo.spec.pv_reclaim_policy == ReclaimPolicy::Delete;
    // An earlier BackupRepo of this name may have retained its own.
    claims.retain(|claim| {
        deletes_claims && claim.name().ends_with(&format!("-{:.6}", repo.uid())) && !claim.is_terminating()
    });
    claims.retain(|claim| {
        repo.status.iter().flat_map(|status| &status.left_behind).all(|entry| entry.namespace != claim.namespace())
    });
    for claim in &claims {
        if volumes::restore_reclaim_policy(ctx, *claim) {
            ctx.delete(*claim, None);
        }
    }
    if claims.is_empty() {
        ctx.remove_finalizers_with_event(repo, &finalizer::ALL, left_behind::last_warning(repo));
    }
    Err(ashlar_shared::deletion::terminating(repo).into())
}
