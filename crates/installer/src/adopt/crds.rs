//! Turns KubeBlocks' CRDs into Ashlar's in place, because deleting a CRD would delete its objects.

use anyhow::{Context, Result};
use ashlar_client::api_error::explain;
use ashlar_manifests::Manifest;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Api, ApiResource, DynamicObject, ListParams, Patch};
use kube::{Client, ResourceExt};
use serde_json::json;

use super::assessment::Assessment;
use crate::existing::GENERATOR;

fn api(client: &Client) -> Api<DynamicObject> {
    Api::all_with(client.clone(), &ApiResource::erase::<CustomResourceDefinition>(&()))
}

async fn kubeblocks_crds(client: &Client) -> Result<Vec<String>> {
    let all = api(client).list_metadata(&Default::default()).await.map_err(explain)?;
    let made = all.iter().filter(|crd| crd.annotations().contains_key(GENERATOR)).map(ResourceExt::name_any);
    Ok(made.filter(|name| name.ends_with(".kubeblocks.io")).collect())
}

/// Reports stored versions that Ashlar does not store, and objects of kinds that it does not have.
pub async fn examine(client: &Client, ours: &[Manifest], assessment: &mut Assessment) -> Result<()> {
    for name in kubeblocks_crds(client).await? {
        let crd = api(client).get(&name).await.map_err(explain)?.data;
        let mut stored =
            crd["status"]["storedVersions"].as_array().into_iter().flatten().filter_map(|version| version.as_str());
        if let Some(own) = ours.iter().find(|own| own.name == name) {
            let served = &own.body["spec"]["versions"][0]["name"];
            assessment.obstacles.extend(stored.filter(|version| served != version).map(|version| {
                format!(
                    "the CRD {name} may hold objects stored as {version}, and Ashlar stores only {served}. Finish the \
                     upgrade to KubeBlocks 1.0, then migrate the stored version as docs/migrating.md says."
                )
            }));
        } else if let Some(((plural, group), version)) = name.split_once('.').zip(stored.next_back()) {
            let kind = crd["spec"]["names"]["kind"].as_str().unwrap_or_default();
            let resource =
                ApiResource::from_gvk_with_plural(&kube::api::GroupVersionKind::gvk(group, version, kind), plural);
            let objects = Api::<DynamicObject>::all_with(client.clone(), &resource);
            let some = objects.list_metadata(&ListParams::default().limit(1)).await;
            if some.is_ok_and(|some| !some.items.is_empty()) {
                assessment.notes.push(format!("the objects of {name} stay, and Ashlar does not act on them"));
            }
        }
    }
    Ok(())
}

/// Removes what applying Ashlar's CRDs would leave behind: the annotation that marks another operator's CRD, and the
/// conversion webhook, which stops with KubeBlocks.
pub async fn prepare_for_apply(client: &Client, ours: &[Manifest]) -> Result<()> {
    let annotations = json!({GENERATOR: null, "kubectl.kubernetes.io/last-applied-configuration": null});
    let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}, "spec": {"conversion": null}}));
    for name in kubeblocks_crds(client).await?.iter().filter(|name| ours.iter().any(|own| own.name == **name)) {
        let patched = api(client).patch_metadata(name, &Default::default(), &patch).await;
        patched.map_err(explain).with_context(|| format!("cannot change the CRD {name}"))?;
    }
    Ok(())
}
