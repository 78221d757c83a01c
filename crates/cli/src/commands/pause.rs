//! `ashlar pause` and `ashlar resume`.

use anyhow::{Context, Result};
use ashlar_api::keys::{annotation, label};
use ashlar_api::{Cluster, names};
use ashlar_client::api_error::explain;
use ashlar_client::connection::{Connection, object_name};
use ashlar_client::why::is_paused as is_on;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::json;

use crate::target::Place;

const EFFECT: &str = "Failover goes on, but no change is applied and no deleted pod is replaced.";

#[derive(clap::Args)]
pub struct Options {
    /// The Cluster
    #[arg(required_unless_present = "all", value_parser = object_name)]
    name: Option<String>,
    /// Every Cluster in every namespace, and those that are created meanwhile
    #[arg(long, conflicts_with_all = ["name", "namespace"])]
    all: bool,
    #[command(flatten)]
    place: Place,
}

pub async fn set(options: Options, is_paused: bool) -> Result<String> {
    let Connection { client, namespace, operator_namespace, .. } = options.place.connect().await?;
    let annotations = json!({annotation::PAUSED: is_paused.then_some("true")});
    let brakes = Api::<ConfigMap>::namespaced(client.clone(), &operator_namespace);
    let Some(name) = options.name else {
        let annotations = if is_paused { annotations } else { json!({annotation::PAUSED: "false"}) };
        let metadata =
            json!({"name": names::PAUSE, "labels": {label::MANAGED_BY: label::MANAGER}, "annotations": annotations});
        let brake = Patch::Apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}));
        brakes.patch(names::PAUSE, &PatchParams::apply("ashlar-pause").force(), &brake).await.map_err(explain)?;
        return if is_paused { Ok(format!("All Clusters are paused. {EFFECT}\n")) } else { still_paused(client).await };
    };
    let subject = format!("Cluster {namespace}/{name}");
    let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
    let clusters = Api::<Cluster>::namespaced(client, &namespace);
    clusters.patch_metadata(&name, &Default::default(), &patch).await.map_err(explain).context(subject.clone())?;
    let brake = brakes.get_metadata_opt(names::PAUSE).await.ok().flatten();
    Ok(match (is_paused, brake.is_some_and(|brake| is_on(&brake))) {
        (true, _) => format!("{subject} is paused. {EFFECT}\n"),
        (false, true) => format!("{subject} stays paused until `ashlar resume --all`.\n"),
        (false, false) => format!("{subject} is resumed.\n"),
    })
}

async fn still_paused(client: Client) -> Result<String> {
    let clusters = Api::<Cluster>::all(client).list_metadata(&Default::default()).await.map_err(explain)?;
    let paused = clusters.iter().filter(|cluster| is_on(*cluster));
    let lines = paused
        .map(|it| format!("Cluster {}/{} has its own brake on.\n", it.namespace().unwrap_or_default(), it.name_any()));
    Ok(["The brake for all Clusters is off.\n".to_owned()].into_iter().chain(lines).collect())
}
