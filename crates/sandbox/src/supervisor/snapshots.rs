//! Imitates the snapshot controller and a CSI driver behind Kubernetes' real snapshot CRDs.
//!
//! A snapshot is a copy of the volume's folder, made while the processes that use the volume are stopped. So it holds
//! what a crash of those processes would leave.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ashlar_api::backup::{SNAPSHOT_GROUP, VolumeSnapshot, VolumeSnapshotClass};
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use k8s_openapi::jiff::Timestamp;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::RETRY_DELAY;
use super::changes::for_each_change;
use super::folders::{PROVISIONER, folder, ignore_status};
use crate::home::{self, State};
use crate::packages::{BuildContext, Download, Source};
use crate::process;

const CLASS: &str = "local";
const FINALIZER: &str = "snapshot.storage.kubernetes.io/volumesnapshot-bound-protection";
const MODULE: &str = "github.com/kubernetes-csi/external-snapshotter/client/v8";
const VERSION: &str = "v8.4.0";
const SHA256: &str = "d3a6e7b0b66203fe6edb6e04a3b1ded9162d07901422c190936942161c3ea021";
/// How long a process gets to finish the write that it was in when it was told to stop.
const STOP_DELAY: Duration = Duration::from_millis(50);

/// The CRDs of the Kubernetes CSI project, which publishes them in its Go module.
pub fn download_crds(ctx: &BuildContext) -> Result<Vec<CustomResourceDefinition>> {
    let download = Download { path: format!("{MODULE}/@v/{VERSION}.zip"), sha256: SHA256.into() };
    let file = ctx.download(Source::GoProxy, &[download])?.pop().context("nothing was downloaded")?;
    let mut archive = zip::ZipArchive::new(fs::File::open(file)?)?;
    let read = |plural| {
        let mut text = String::new();
        archive
            .by_name(&format!("{MODULE}@{VERSION}/config/crd/{SNAPSHOT_GROUP}_{plural}.yaml"))?
            .read_to_string(&mut text)?;
        Ok(serde_saphyr::from_str(&text)?)
    };
    ["volumesnapshotclasses", "volumesnapshotcontents", "volumesnapshots"].into_iter().map(read).collect()
}

/// Installs the CRDs, and a class for the sandbox's volumes.
pub async fn install(client: &Client, crds: &[CustomResourceDefinition]) -> Result<()> {
    let params = PatchParams::apply("ashlar-sandbox").force();
    for crd in crds {
        Api::<CustomResourceDefinition>::all(client.clone())
            .patch(&crd.name_any(), &params, &Patch::Apply(crd))
            .await?;
    }
    let class = json!({
        "apiVersion": VolumeSnapshotClass::api_version(&()),
        "kind": VolumeSnapshotClass::kind(&()),
        "metadata": {"name": CLASS},
        "driver": PROVISIONER,
        "deletionPolicy": "Delete",
    });
    let classes = Api::<VolumeSnapshotClass>::all(client.clone());
    // The API server takes a moment to serve a new CRD.
    for _ in 0..10 {
        if classes.list(&Default::default()).await.is_ok() {
            break;
        }
        sleep(RETRY_DELAY / 4).await;
    }
    Ok(classes.patch(CLASS, &params, &Patch::Apply(class)).await.map(drop)?)
}

pub async fn run(client: &Client, state: &State) {
    let crds = Api::<CustomResourceDefinition>::all(client.clone());
    while !matches!(crds.get_metadata_opt(&format!("volumesnapshots.{SNAPSHOT_GROUP}")).await, Ok(Some(_))) {
        sleep(RETRY_DELAY).await;
    }
    for_each_change(client, async |snapshot| reconcile(client, state, snapshot).await).await
}

fn content_name(snapshot: &VolumeSnapshot) -> String {
    format!("snapcontent-{}", snapshot.uid().unwrap_or_default())
}

fn content_folder(state: &State, snapshot: &VolumeSnapshot) -> PathBuf {
    state.folder().join("snapshots").join(content_name(snapshot))
}

fn is_ready(snapshot: &VolumeSnapshot) -> bool {
    snapshot.status.as_ref().is_some_and(|status| status.ready_to_use)
}

async fn reconcile(client: &Client, state: &State, watched: &VolumeSnapshot) -> Result<()> {
    let namespace = watched.namespace().unwrap_or_default();
    let name = watched.name_any();
    let snapshots = Api::<VolumeSnapshot>::namespaced(client.clone(), &namespace);
    // The watch also reports this function's own earlier writes.
    let Some(snapshot) = snapshots.get_opt(&name).await? else { return Ok(()) };
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(SNAPSHOT_GROUP, "v1", "VolumeSnapshotContent"));
    let contents = Api::<DynamicObject>::all_with(client.clone(), &resource);
    let content = content_name(&snapshot);
    let stored = content_folder(state, &snapshot);
    let set_finalizers = async |finalizers: &[&str]| {
        let patch = Patch::Merge(json!({"metadata": {"finalizers": finalizers}}));
        ignore_status(404, snapshots.patch(&name, &Default::default(), &patch).await)
    };
    if snapshot.metadata.deletion_timestamp.is_some() {
        tokio::task::spawn_blocking(move || home::remove_tree(&stored)).await??;
        ignore_status(404, contents.delete(&content, &Default::default()).await)?;
        return set_finalizers(&[]).await;
    }
    if is_ready(&snapshot) {
        return Ok(());
    }
    let set_status = async |status: Value| {
        ignore_status(
            404,
            snapshots.patch_status(&name, &Default::default(), &Patch::Merge(json!({"status": status}))).await,
        )
    };
    set_finalizers(&[FINALIZER]).await?;
    let volume = match cut(client, state, &snapshot, stored).await {
        Ok(volume) => volume,
        Err(error) => return set_status(json!({"error": {"message": format!("{error:#}")}})).await.and(Err(error)),
    };
    let spec = json!({
        "deletionPolicy": "Delete",
        "driver": PROVISIONER,
        "source": {"volumeHandle": volume.name_any()},
        "volumeSnapshotRef": snapshot.object_ref(&()),
    });
    let object = DynamicObject::new(&content, &resource).data(json!({"spec": spec}));
    ignore_status(409, contents.create(&Default::default(), &object).await)?;
    let size = volume.spec.and_then(|spec| spec.capacity?.remove("storage"));
    set_status(json!({
        "boundVolumeSnapshotContentName": content,
        "creationTime": format!("{:.0}", Timestamp::now()),
        "error": null,
        "readyToUse": true,
        "restoreSize": size,
    }))
    .await
}

async fn cut(client: &Client, state: &State, snapshot: &VolumeSnapshot, stored: PathBuf) -> Result<PersistentVolume> {
    let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &snapshot.namespace().unwrap_or_default());
    let claim = claims.get(&snapshot.spec.source.persistent_volume_claim_name).await?;
    let name = claim.spec.and_then(|spec| spec.volume_name).context("the claim has no volume")?;
    let volume = Api::<PersistentVolume>::all(client.clone()).get(&name).await?;
    let source = folder(state, &volume)?;
    let copy_at_rest = move || {
        let stopped = stop_users(&name);
        let copied = copy(&source, &stored);
        for pid in stopped {
            let _ = kill(pid, Signal::SIGCONT);
        }
        copied
    };
    tokio::task::spawn_blocking(copy_at_rest).await?.map(|()| volume)
}

/// Stops the processes of the containers that mount the volume, including those that they start meanwhile.
fn stop_users(volume: &str) -> BTreeSet<Pid> {
    // A node has the volume mounted too, under a path with the volume's name.
    let is_user = |pid: &Pid| {
        let mounts = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
        let has =
            |field| mounts.lines().any(|line| line.split(' ').nth(field).is_some_and(|path| path.contains(volume)));
        has(3) && !has(4)
    };
    let mut stopped = BTreeSet::new();
    loop {
        let all = fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let new = Vec::from_iter(all.map(Pid::from_raw).filter(|pid| !stopped.contains(pid) && is_user(pid)));
        if new.is_empty() {
            return stopped;
        }
        for pid in new {
            let _ = kill(pid, Signal::SIGSTOP);
            stopped.insert(pid);
        }
        std::thread::sleep(STOP_DELAY);
    }
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    home::remove_tree(to)?;
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut command = Command::new("cp");
    command.args(["--archive", "--reflink=auto", "--no-target-directory"]).args([from, to]);
    process::run(&mut command)
}

/// Fills a new volume's folder from the snapshot that its claim names.
pub async fn restore(
    client: &Client,
    state: &State,
    claim: &PersistentVolumeClaim,
    name: &str,
    folder: PathBuf,
) -> Result<()> {
    // The claim is seen again after its volume was made, and a pod may be using that by now.
    if folder.exists() {
        return Ok(());
    }
    let snapshot =
        Api::<VolumeSnapshot>::namespaced(client.clone(), &claim.namespace().unwrap_or_default()).get(name).await?;
    ensure!(is_ready(&snapshot), "the snapshot {name} is not ready");
    let stored = content_folder(state, &snapshot);
    let partial = folder.with_extension("partial");
    tokio::task::spawn_blocking(move || copy(&stored, &partial).and_then(|()| Ok(fs::rename(partial, folder)?))).await?
}
