//! The default storage class: one root-owned folder on a node for each PVC, removed when the PVC is deleted.

use anyhow::{Context, Result};
use ashlar_config::quantity::thousandths;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::{DeleteParams, Patch, Preconditions};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;

use super::changes::for_each_change;
use super::folders::{HOSTNAME, PROVISIONER, folder, ignore_status};
use super::snapshots;
use crate::home::{self, State};
use crate::machine::VOLUMES;

const CLASS: &str = "local";
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
/// A StorageClass parameter that imitates a provider's limit on the size of a volume.
const MAX_SIZE: &str = "maxSize";

/// Creates the default class. An existing class only gets `allowVolumeExpansion`, because the user may have made
/// another class the default.
pub async fn create_class(client: &Client) -> Result<()> {
    let class: StorageClass = serde_json::from_value(json!({
        "metadata": {"name": CLASS, "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}},
        "provisioner": PROVISIONER,
        "reclaimPolicy": "Delete",
        "volumeBindingMode": "WaitForFirstConsumer",
    }))?;
    let classes = Api::all(client.clone());
    ignore_status(409, classes.create(&Default::default(), &class).await)?;
    let expandable = Patch::Merge(json!({"allowVolumeExpansion": true}));
    Ok(classes.patch(CLASS, &Default::default(), &expandable).await.map(drop)?)
}

pub async fn run(client: &Client, state: &State) {
    tokio::join!(
        for_each_change(client, async |claim| provision(client, state, claim).await),
        for_each_change(client, async |volume| reclaim(client, state, volume).await),
    );
}

async fn provision(client: &Client, state: &State, claim: &PersistentVolumeClaim) -> Result<()> {
    let annotation = |key| claim.annotations().get(key).map(String::as_str);
    let (Some(spec), Some(node)) = (&claim.spec, annotation("volume.kubernetes.io/selected-node")) else {
        return Ok(());
    };
    let is_ours = annotation("volume.kubernetes.io/storage-provisioner") == Some(PROVISIONER);
    if !is_ours || claim.metadata.deletion_timestamp.is_some() {
        return Ok(());
    }
    if let Some(volume) = &spec.volume_name {
        return expand(client, claim, volume).await;
    }
    let snapshot = spec.data_source.as_ref().filter(|source| source.kind == "VolumeSnapshot");
    if spec.volume_mode.as_deref() == Some("Block") || (spec.data_source_ref.is_some() && snapshot.is_none()) {
        let event = Event {
            type_: EventType::Warning,
            reason: "ProvisioningFailed".into(),
            note: Some("The sandbox provides folders only: no block devices or clones.".into()),
            action: "Provision".into(),
            secondary: None,
        };
        return Ok(Recorder::new(client.clone(), PROVISIONER.into()).publish(&event, &claim.object_ref(&())).await?);
    }

    let name = format!("pvc-{}", claim.uid().context("the claim has no UID")?);
    let class =
        Api::<StorageClass>::all(client.clone()).get(&spec.storage_class_name.clone().unwrap_or_default()).await?;
    let volume: PersistentVolume = serde_json::from_value(json!({
        "metadata": {"name": name, "labels": {HOSTNAME: node}, "annotations": {PROVISIONED_BY: PROVISIONER}},
        "spec": {
            "accessModes": spec.access_modes,
            "capacity": spec.resources.as_ref().map(|resources| &resources.requests),
            "claimRef": claim.object_ref(&()),
            "local": {"path": format!("/var/lib/{VOLUMES}/{name}")},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [
                {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [node]}]},
            ]}},
            "persistentVolumeReclaimPolicy": class.reclaim_policy,
            "storageClassName": spec.storage_class_name,
        },
    }))?;
    let folder = folder(state, &volume)?;
    match snapshot {
        Some(snapshot) => snapshots::restore(client, state, claim, &snapshot.name, folder).await?,
        None => std::fs::create_dir_all(folder)?,
    }
    ignore_status(409, Api::all(client.clone()).create(&Default::default(), &volume).await)
}

/// Expands a volume. A folder has no size, so only the recorded capacity changes. Kubernetes lets a request grow,
/// and never fall below the capacity.
async fn expand(client: &Client, claim: &PersistentVolumeClaim, volume: &str) -> Result<()> {
    let requested = claim.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.requests.as_ref());
    let capacity = claim.status.as_ref().and_then(|status| status.capacity.as_ref());
    if capacity.is_none() || requested == capacity {
        return Ok(());
    }
    // The PVC is updated before the volume. In the other order, the kubelet would try to grow the file system.
    let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &claim.namespace().unwrap_or_default());
    let class = claim.spec.as_ref().and_then(|spec| spec.storage_class_name.as_deref()).unwrap_or_default();
    let class = Api::<StorageClass>::all(client.clone()).get_opt(class).await?;
    let limit = class.and_then(|class| class.parameters?.remove(MAX_SIZE));
    let size = requested.and_then(|requested| thousandths(&requested.get("storage")?.0));
    if let Some(limit) = limit.filter(|limit| thousandths(limit).is_some_and(|limit| size > Some(limit))) {
        let cause = json!({"type": "ControllerResizeError", "status": "True", "message": format!("a volume has at most {limit}")});
        let states = json!({"storage": "ControllerResizeInfeasible"});
        let status = json!({"status": {"allocatedResources": requested, "allocatedResourceStatuses": states, "conditions": [cause]}});
        return ignore_status(
            404,
            claims.patch_status(&claim.name_any(), &Default::default(), &Patch::Merge(status)).await,
        );
    }
    let status = json!({"capacity": requested, "allocatedResources": null, "allocatedResourceStatuses": null, "conditions": null});
    let status = json!({"metadata": {"uid": claim.uid()}, "status": status});
    ignore_status(404, claims.patch_status(&claim.name_any(), &Default::default(), &Patch::Merge(status)).await)?;
    let spec = Patch::Merge(json!({"spec": {"capacity": requested}}));
    ignore_status(404, Api::<PersistentVolume>::all(client.clone()).patch(volume, &Default::default(), &spec).await)
}

/// Deletes a released volume and its folder, if its reclaim policy is `Delete`.
async fn reclaim(client: &Client, state: &State, watched: &PersistentVolume) -> Result<()> {
    if !is_discarded(watched) {
        return Ok(());
    }
    // The watched object may be stale, and the user may have changed the reclaim policy since.
    let volumes = Api::<PersistentVolume>::all(client.clone());
    let Some(volume) = volumes.get_opt(&watched.name_any()).await?.filter(is_discarded) else { return Ok(()) };
    let folder = folder(state, &volume)?;
    tokio::task::spawn_blocking(move || home::remove_tree(&folder)).await??;
    let same = DeleteParams::default().preconditions(Preconditions { uid: volume.uid(), resource_version: None });
    ignore_status(404, volumes.delete(&volume.name_any(), &same).await)
}

fn is_discarded(volume: &PersistentVolume) -> bool {
    volume.annotations().get(PROVISIONED_BY).is_some_and(|name| name == PROVISIONER)
        && volume.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Released")
        && volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref()) == Some("Delete")
}
