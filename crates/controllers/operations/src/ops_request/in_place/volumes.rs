//! Sets a Cluster's volumes aside and puts them back, by binding each PersistentVolume to another PVC.
//!
//! A volume is reserved for the new PVC before the old one is deleted. So it is never released, and its reclaim policy
//! never applies. The new PVC is created last, so a quota never counts a volume twice.

use ashlar_api::{
    Reason, Wait,
    keys::{annotation, label},
    operations::{InPlaceStatus, KeptVolume},
};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_runtime::{Context, Event, digest::digest};
use ashlar_shared::{deletion, restore_request::RestoreRequest};
use k8s_openapi::{
    api::core::v1::{
        PersistentVolume, PersistentVolumeClaim as Claim, PersistentVolumeClaimSpec, VolumeResourceRequirements,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde_json::json;

use crate::ops_request::Operation;

pub fn volume_name(claim: &Claim) -> Option<&str> {
    claim.spec.as_ref()?.volume_name.as_deref()
}

/// None if the volume is deleted or is about to be, because a user has deleted its PVC.
fn surviving<'a>(ctx: &Context<'a>, kept: &KeptVolume) -> Option<&'a PersistentVolume> {
    let volume = ctx.get::<PersistentVolume>("", &kept.volume_name)?;
    let phase = volume.status.as_ref().and_then(|status| status.phase.as_deref());
    let is_retained = volume.spec.as_ref()?.persistent_volume_reclaim_policy.as_deref() == Some("Retain");
    (!volume.is_terminating() && (is_retained || phase != Some("Released"))).then_some(volume)
}

impl Operation<'_, '_> {
    pub(super) fn record_volumes(&self, record: &mut InPlaceStatus) {
        let word = if record.failure.is_none() { "old" } else { "undone" };
        let is_old = |volume: &str| record.old_volumes.iter().any(|old| old.volume_name == volume);
        let describe = |claim: &Claim| {
            let volume = volume_name(claim).filter(|volume| !is_old(volume) && RestoreRequest::on(claim).is_none())?;
            let mut annotations = claim.metadata.annotations.clone().unwrap_or_default();
            let of_record = [annotation::APPLIED, annotation::ORPHAN_OF, annotation::MEMBERSHIP];
            annotations.retain(|key, _| !key.contains("kubernetes.io/") && !of_record.contains(&key.as_str()));
            Some(KeptVolume {
                annotations,
                claim_name: claim.name().into(),
                kept_claim_name: format!("{}-{word}-{:.5}", claim.name(), digest(&self.request.uid())),
                labels: claim.metadata.labels.clone().unwrap_or_default(),
                volume_name: volume.into(),
            })
        };
        let all = Vec::from_iter(self.of_components::<Claim>(&record.components).into_iter().filter_map(describe));
        match record.failure {
            None => record.old_volumes = all,
            // No pod has started on a new volume before the InstanceSets were replaced.
            Some(_) if record.replaced_sets.is_empty() => {}
            Some(_) => record.new_volumes = all,
        }
    }

    /// Why the Cluster cannot get its old data back, if so. It would start empty, or on a stale replica.
    pub(super) fn lost_volume(&self, record: &InPlaceStatus) -> Option<Wait> {
        if record.old_volumes.is_empty() && !record.replaced_sets.is_empty() {
            return Some(self.cluster.key().wait(Reason::MissingObject, "it had no volume to go back to"));
        }
        let lost = record.old_volumes.iter().find(|kept| surviving(self.ctx, kept).is_none())?;
        let message = format!("it held the old data of {}, and has been deleted", lost.claim_name);
        Some(Key::new(Kind::PersistentVolume, "", &lost.volume_name).wait(Reason::MissingObject, message))
    }

    pub(super) fn move_volumes(&mut self, record: &InPlaceStatus) -> Result<(), Wait> {
        let cluster = self.cluster;
        let metadata = |name: &str, kept: &KeptVolume, labels| ObjectMeta {
            name: Some(name.into()),
            namespace: Some(cluster.namespace().into()),
            annotations: Some(kept.annotations.clone()),
            labels: Some(labels),
            ..Default::default()
        };
        let mut results = Vec::new();
        for kept in if record.failure.is_none() { &record.old_volumes } else { &record.new_volumes } {
            let own = labels([(label::MANAGED_BY, label::MANAGER), (label::KEPT_FROM, cluster.name())]);
            results.push(rebind(self.ctx, kept, &kept.claim_name, metadata(&kept.kept_claim_name, kept, own)));
        }
        // What is left has no data: a PVC that never got a volume, or one that was not filled.
        for claim in self.of_components::<Claim>(&record.components) {
            if volume_name(claim).is_none() || RestoreRequest::on(claim).is_some() {
                self.ctx.delete_unchanged(
                    claim,
                    Event::normal("Deleted", format!("deleted the unused claim {}", claim.name())),
                );
                results.push(Err(deletion::terminating(claim)));
            }
        }
        for restore in self.restores(record) {
            self.ctx.delete(restore, None);
            results.push(Err(deletion::terminating(restore)));
        }
        results.drain(..).collect::<Result<(), Wait>>()?;
        for kept in record.old_volumes.iter().filter(|_| record.failure.is_some()) {
            results.push(rebind(
                self.ctx,
                kept,
                &kept.kept_claim_name,
                metadata(&kept.claim_name, kept, kept.labels.clone()),
            ));
        }
        results.into_iter().collect()
    }
}

/// Succeeds once the volume is bound to the PVC `to`, or is gone.
fn rebind(ctx: &mut Context, kept: &KeptVolume, from: &str, to: ObjectMeta) -> Result<(), Wait> {
    let desired = Claim { metadata: to, ..Default::default() };
    let namespace = desired.namespace();
    let Some(volume) = surviving(ctx, kept) else { return Ok(()) };
    let own = volume.spec.clone().unwrap_or_default();
    let target = ctx.get::<Claim>(namespace, desired.name());
    if let Some(target) = target.filter(|target| target.is_terminating()) {
        return Err(deletion::terminating(target));
    }
    if target.is_some_and(|target| volume_name(target) != Some(volume.name())) {
        let wait = desired.key().wait(Reason::NameTaken, format!("its name is needed for volume {}", volume.name()));
        return Err(wait.with_remedy("Delete it if it holds nothing that you need."));
    }
    let holder = own.claim_ref.unwrap_or_default();
    let is_reserved = holder.name.as_deref() == Some(desired.name())
        && holder.uid.as_deref().is_none_or(|uid| target.is_some_and(|target| target.uid() == uid));
    if !is_reserved {
        let reference = json!({"name": desired.name(), "namespace": namespace, "uid": null, "resourceVersion": null});
        ctx.patch_if_unchanged(volume, json!({"spec": {"claimRef": reference}}));
    } else if let Some(source) =
        ctx.get::<Claim>(namespace, from).filter(|claim| volume_name(claim) == Some(volume.name()))
    {
        ctx.delete(source, None);
        return Err(deletion::terminating(source));
    } else if let Some(target) = target {
        if target.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound")) {
            return Ok(());
        }
    } else {
        let spec = PersistentVolumeClaimSpec {
            access_modes: own.access_modes,
            resources: Some(VolumeResourceRequirements { requests: own.capacity, limits: None }),
            storage_class_name: Some(own.storage_class_name.unwrap_or_default()),
            volume_attributes_class_name: own.volume_attributes_class_name,
            volume_mode: own.volume_mode,
            volume_name: Some(volume.name().into()),
            ..Default::default()
        };
        ctx.create(&Claim { spec: Some(spec), ..desired.clone() }, None);
    }
    Err(desired.key().wait(Reason::VolumePending, format!("it is being bound to volume {}", volume.name())))
}
