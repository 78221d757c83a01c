//! The volumes of a BackupRepo whose store is a PVC in each namespace.
//!
//! A PVC is deleted with its namespace, so its volume is retained and then reserved for the next PVC of that name.

use std::collections::BTreeSet;

use ashlar_api::{
    Reason, Wait,
    backup::BackupRepo,
    keys::{annotation, label},
};
use ashlar_kinds::{AnyObject, Kind};
use ashlar_runtime::{Context, Scope};
use ashlar_shared::index;
use k8s_openapi::api::core::v1::{ObjectReference, PersistentVolume, PersistentVolumeClaim};
use serde_json::json;

const RETAIN: &str = "Retain";

fn scope(repo: &BackupRepo) -> Scope {
    index::users_of(Kind::BackupRepo, repo.name())
}

fn volume_of<'a>(ctx: &Context<'a>, claim: &PersistentVolumeClaim) -> Option<&'a PersistentVolume> {
    ctx.get("", claim.spec.as_ref()?.volume_name.as_deref()?)
}

fn policy(volume: &PersistentVolume) -> &str {
    volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref()).unwrap_or(RETAIN)
}

fn claim_of(volume: &PersistentVolume) -> Option<&ObjectReference> {
    volume.spec.as_ref()?.claim_ref.as_ref()
}

fn phase(volume: &PersistentVolume) -> &str {
    volume.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

/// Succeeds once the PVC's volume has the reclaim policy Retain.
pub fn retain(ctx: &mut Context, namespace: &str, claim: &str) -> Result<(), Wait> {
    let claim = Some(claim).filter(|name| !name.is_empty());
    let Some(claim) = claim.and_then(|name| ctx.get::<PersistentVolumeClaim>(namespace, name)) else { return Ok(()) };
    let Some(volume) = volume_of(ctx, claim) else { return Ok(()) };
    let repo = claim.label(label::BACKUP_REPO);
    if policy(volume) == RETAIN && volume.label(label::BACKUP_REPO) == repo {
        return Ok(());
    }
    let former = volume.annotation(annotation::RECLAIM_POLICY).unwrap_or(policy(volume));
    let metadata = json!({
        "labels": {label::MANAGED_BY: label::MANAGER, label::BACKUP_REPO: repo},
        "annotations": {annotation::RECLAIM_POLICY: former},
    });
    ctx.patch(volume, json!({"metadata": metadata, "spec": {"persistentVolumeReclaimPolicy": RETAIN}}), None);
    Err(volume.key().wait(Reason::Reconciling, "it is being set to outlive its claim"))
}

/// Restores the original reclaim policy of a PVC's volume before the PVC is deleted. Returns whether that is done.
pub fn restore_reclaim_policy(ctx: &mut Context, claim: &dyn AnyObject) -> bool {
    let claim = ctx.get::<PersistentVolumeClaim>(claim.namespace(), claim.name());
    let volume = claim.and_then(|claim| volume_of(ctx, claim));
    let Some((volume, former)) =
        volume.and_then(|volume| Some((volume, volume.annotation(annotation::RECLAIM_POLICY)?)))
    else {
        return true;
    };
    let metadata = json!({"labels": {label::BACKUP_REPO: null}, "annotations": {annotation::RECLAIM_POLICY: null}});
    ctx.patch(volume, json!({"metadata": metadata, "spec": {"persistentVolumeReclaimPolicy": former}}), None);
    false
}

/// Retains the volumes that hold backups, and reserves those whose PVCs are gone for a PVC named `claim`.
pub fn retain_and_reserve(ctx: &mut Context, repo: &BackupRepo, claim: &str) {
    if claim.is_empty() {
        return;
    }
    let namespaces = BTreeSet::from_iter(ctx.names(Kind::Backup, &scope(repo)).map(|key| &key.namespace));
    for namespace in namespaces {
        let retained = retain(ctx, namespace, claim);
        ctx.attempt(retained);
    }
    for volume in ctx.list::<PersistentVolume>(&scope(repo)) {
        let Some(former) = claim_of(volume).filter(|_| policy(volume) == RETAIN) else { continue };
        let is_due = match phase(volume) {
            "Released" => former.uid.is_some(),
            "Available" => former.uid.is_none() && former.name.as_deref() != Some(claim),
            _ => false,
        };
        if is_due {
            ctx.patch_if_unchanged(
                volume,
                json!({"spec": {"claimRef": {"name": claim, "uid": null, "resourceVersion": null}}}),
            );
        }
    }
}

/// The retained volume that a new PVC must name. A provisioner could otherwise bind an empty volume to the PVC before
/// the retained one is reserved.
pub fn retained_for<'a>(ctx: &Context<'a>, repo: &BackupRepo, namespace: &str, claim: &str) -> Option<&'a str> {
    let is_own = |volume: &&PersistentVolume| {
        let Some(former) = claim_of(volume).filter(|claim_ref| claim_ref.namespace.as_deref() == Some(namespace))
        else {
            return false;
        };
        let is_free = former.name.as_deref() == Some(claim) || matches!(phase(volume), "Released" | "Available");
        is_free && policy(volume) == RETAIN && !volume.is_terminating()
    };
    let volumes = ctx.list::<PersistentVolume>(&scope(repo)).into_iter().filter(is_own);
    volumes.max_by_key(|volume| &volume.metadata.creation_timestamp).map(AnyObject::name)
}

/// The namespaces that have a volume, with or without a claim.
pub fn namespaces<'a>(ctx: &Context<'a>, repo: &BackupRepo) -> BTreeSet<&'a str> {
    let volumes = ctx.list::<PersistentVolume>(&scope(repo));
    volumes.into_iter().filter_map(|volume| claim_of(volume)?.namespace.as_deref()).collect()
}

/// A line for each volume that has outlived its claim.
pub fn unclaimed(ctx: &Context, repo: &BackupRepo) -> Vec<String> {
    let line = |volume: &PersistentVolume| {
        let namespace = claim_of(volume).filter(|_| phase(volume) != "Bound")?.namespace.as_deref()?;
        Some(format!("{} is kept for the backups of the namespace {namespace}.", volume.key()))
    };
    ctx.list::<PersistentVolume>(&scope(repo)).into_iter().filter_map(line).collect()
}
