//! Binds a PersistentVolume to another PVC, which is the only way to rename a claim.
//!
//! The volume names the new PVC before the old one is deleted. So it is never released, and its reclaim policy never
//! applies.

use ashlar_api::{
    Reason, Wait,
    keys::{annotation, label},
    operations::KeptVolume,
};
use ashlar_kinds::{AnyObject, Labels, labels};
use ashlar_runtime::Context;
use ashlar_shared::deletion;
use k8s_openapi::{
    api::core::v1::{
        PersistentVolume, PersistentVolumeClaim as Claim, PersistentVolumeClaimSpec, VolumeResourceRequirements,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde_json::json;

pub fn volume_name(claim: &Claim) -> Option<&str> {
    claim.spec.as_ref()?.volume_name.as_deref()
}

/// Succeeds once the volume belongs to the PVC that keeps it.
pub fn set_aside(ctx: &mut Context, cluster: &dyn AnyObject, kept: &KeptVolume) -> Result<(), Wait> {
    let own = labels([(label::MANAGED_BY, label::MANAGER), (label::KEPT_FROM, cluster.name())]);
    rebind(ctx, cluster.namespace(), &kept.volume_name, [&kept.claim_name, &kept.kept_claim_name], own)
}

/// Succeeds once the volume belongs to the Cluster's PVC again.
pub fn put_back(ctx: &mut Context, cluster: &dyn AnyObject, kept: &KeptVolume) -> Result<(), Wait> {
    rebind(ctx, cluster.namespace(), &kept.volume_name, [&kept.kept_claim_name, &kept.claim_name], kept.labels.clone())
}

fn rebind(ctx: &mut Context, namespace: &str, volume: &str, [from, to]: [&str; 2], labels: Labels) -> Result<(), Wait> {
    let volume = ctx.require::<PersistentVolume>("", volume)?;
    let holder = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()?.uid.as_deref());
    let source = ctx.get::<Claim>(namespace, from).filter(|claim| volume_name(claim) == Some(volume.name()));
    let Some(target) = ctx.get::<Claim>(namespace, to) else {
        let claim = claim_for(
            volume,
            source,
            ObjectMeta {
                name: Some(to.into()),
                namespace: Some(namespace.into()),
                labels: Some(labels),
                ..Default::default()
            },
        );
        ctx.create(&claim, None);
        return Err(claim.key().wait(Reason::Reconciling, "it is being created"));
    };
    if target.is_terminating() {
        return Err(deletion::terminating(target));
    }
    if volume_name(target) != Some(volume.name()) {
        let wait = target.key().wait(Reason::NameTaken, format!("its name is needed for volume {}", volume.name()));
        return Err(wait.with_remedy("Delete it if it holds nothing that you need."));
    }
    if holder != Some(target.uid()) {
        let reference = json!({"name": to, "namespace": namespace, "uid": target.uid(), "resourceVersion": null});
        ctx.patch_if_unchanged(volume, json!({"spec": {"claimRef": reference}}));
    } else if let Some(source) = source {
        ctx.delete(source, None);
        return Err(deletion::terminating(source));
    } else if target.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound")) {
        return Ok(());
    }
    Err(target.key().wait(Reason::VolumePending, format!("it is being bound to volume {}", volume.name())))
}

/// A PVC that fits the volume, with the annotations that users and Ashlar gave the earlier one.
fn claim_for(volume: &PersistentVolume, earlier: Option<&Claim>, mut metadata: ObjectMeta) -> Claim {
    let mut annotations = earlier.and_then(|claim| claim.metadata.annotations.clone()).unwrap_or_default();
    let of_record = [annotation::APPLIED, annotation::ORPHAN_OF, annotation::MEMBERSHIP];
    annotations.retain(|key, _| !key.contains("kubernetes.io/") && !of_record.contains(&key.as_str()));
    metadata.annotations = Some(annotations);
    let own = volume.spec.clone().unwrap_or_default();
    let spec = PersistentVolumeClaimSpec {
        access_modes: own.access_modes,
        resources: Some(VolumeResourceRequirements { requests: own.capacity, limits: None }),
        storage_class_name: Some(own.storage_class_name.unwrap_or_default()),
        volume_attributes_class_name: own.volume_attributes_class_name,
        volume_mode: own.volume_mode,
        volume_name: Some(volume.name().into()),
        ..Default::default()
    };
    Claim { metadata, spec: Some(spec), status: None }
}
