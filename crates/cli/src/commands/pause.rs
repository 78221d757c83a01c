//! `ashlar pause` and `ashlar resume`.

use anyhow::{Context, Result};
use ashlar_api::keys::{annotation, label};
use ashlar_api::{Cluster, names};
use ashlar_client::api_error::explain;
use ashlar_client::connection::{Connection, object_name};
use ashlar_client::why;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::json;

use crate::target::NamespaceFlags;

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
    scope: NamespaceFlags,
}

pub async fn set(options: Options, is_paused: bool) -> Result<String> {
    let Connection { client, namespace, operator_namespace, .. } = options.scope.connect().await?;
    let annotations = json!({annotation::PAUSED: is_paused.then_some("true")});
    let config_maps = Api::<ConfigMap>::namespaced(client.clone(), &operator_namespace);
    let Some(name) = options.name else {
        let annotations = if is_paused { annotations } else { json!({annotation::PAUSED: "false"}) };
        let metadata =
            json!({"name": names::PAUSE, "labels": {label::MANAGED_BY: label::MANAGER}, "annotations": annotations});
        let global_pause = Patch::Apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}));
        config_maps
            .patch(names::PAUSE, &PatchParams::apply("ashlar-pause").force(), &global_pause)
            .await
            .map_err(explain)?;
        return if is_paused { Ok(format!("All Clusters are paused. {EFFECT}\n")) } else { still_paused(client).await };
    };
    let subject = format!("Cluster {namespace}/{name}");
    let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
    let clusters = Api::<Cluster>::namespaced(client, &namespace);
    clusters.patch_metadata(&name, &Default::default(), &patch).await.map_err(explain).context(subject.clone())?;
    let global_pause = config_maps.get_metadata_opt(names::PAUSE).await.ok().flatten();
    Ok(match (is_paused, global_pause.is_some_and(|global_pause| why::is_paused(&global_pause))) {
        (true, _) => format!("{subject} is paused. {EFFECT}\n"),
        (false, true) => format!("{subject} stays paused until `ashlar resume --all`.\n"),
        (false, false) => format!("{subject} is resumed.\n"),
    })
}

async fn still_paused(client: Client) -> Result<String> {
    let clusters = Api::<Cluster>::all(client).list_metadata(&Default::default()).await.map_err(explain)?;
    let paused = clusters.iter().filter(|cluster| why::is_paused(*cluster));
    let mut text = "The pause of all Clusters is lifted.\n".to_owned();
    for cluster in paused {
        let namespace = cluster.namespace().unwrap_or_default();
        text += &format!("Cluster {namespace}/{} is still paused by its own annotation.\n", cluster.name_any());
    }
    Ok(text)
}
