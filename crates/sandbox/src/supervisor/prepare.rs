//! Prepares the cluster after the API server has started and before the nodes start.

use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::sleep;

use super::{RETRY_DELAY, volumes};
use crate::home::{self, Boot, State};
use crate::machine::Machine;
use crate::readiness;

pub async fn cluster(client: &Client, state: &State, boot: &Boot) -> Result<()> {
    while readiness::api_server(client).await.is_err() {
        sleep(Duration::from_millis(250)).await;
    }
    Machine::announce_api(state)?;
    while let Err(error) = tokio::try_join!(
        volumes::create_class(client),
        remove_surplus_nodes(client, boot.nodes),
        mark_pods_not_ready(client)
    ) {
        tracing::warn!("cannot prepare the cluster yet: {error:#}");
        sleep(RETRY_DELAY).await;
    }
    home::write(&state.prepared(), "")
}

/// Deletes the Nodes numbered above `count`. Their volumes stay on disk, and are usable again when they return.
async fn remove_surplus_nodes(client: &Client, count: u8) -> Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    for name in nodes.list_metadata(&Default::default()).await?.iter().map(ResourceExt::name_any) {
        if matches!(Machine::named(&name), Some(Machine::Node(number)) if number > count) {
            nodes.delete(&name, &Default::default()).await?;
        }
    }
    Ok(())
}

/// Marks every running pod as not ready. No container survives a stop of the sandbox, but the API would show the
/// pods as ready until each kubelet reports.
async fn mark_pods_not_ready(client: &Client) -> Result<()> {
    let condition = |kind| {
        json!({"type": kind, "status": "False", "reason": "SandboxRestarted",
            "lastTransitionTime": Time(Timestamp::now())})
    };
    let patch =
        &Patch::Strategic(json!({"status": {"conditions": [condition("Ready"), condition("ContainersReady")]}}));
    let running = kube::api::ListParams::default().fields("status.phase=Running");
    let pods = Api::<Pod>::all(client.clone()).list_metadata(&running).await?;
    let mark = |pod: kube::core::PartialObjectMeta<Pod>| async move {
        let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
        pods.patch_status(&pod.name_any(), &PatchParams::default(), patch).await.map(drop)
    };
    Ok(stream::iter(pods).map(mark).buffer_unordered(8).try_collect().await?)
}
