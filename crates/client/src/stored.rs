//! Reads objects untyped, so that the model gets every field that the API server has stored.

use anyhow::{Context, Result};
use ashlar_api::keys::label;
use ashlar_planner::{Key, Kind};
use kube::api::{Api, DynamicObject, ListParams, TypeMeta};
use kube::{Client, ResourceExt};
use serde_json::Value;

use crate::api_error::explain;

/// The API of a kind in one namespace, or in all if `namespace` is empty.
pub fn api(client: &Client, kind: Kind, namespace: &str) -> Api<DynamicObject> {
    match namespace {
        "" => Api::all_with(client.clone(), &kind.resource()),
        namespace => Api::namespaced_with(client.clone(), namespace, &kind.resource()),
    }
}

/// Lists the objects of a kind, or returns `None` if the server does not know the kind. Bulky objects that no controller
/// reads are left out: Helm's releases, and the pods and ClusterRoles that Ashlar does not manage.
pub async fn list(client: &Client, kind: Kind, namespace: &str) -> Result<Option<Vec<(Key, DynamicObject)>>> {
    let resource = kind.resource();
    let all = ListParams::default();
    let parameters = match kind {
        Kind::Pod | Kind::ClusterRole => all.labels(&format!("{}={}", label::MANAGED_BY, label::MANAGER)),
        Kind::Secret => all.fields("type!=helm.sh/release.v1"),
        _ => all,
    };
    let objects = match api(client, kind, namespace).list(&parameters).await {
        Err(kube::Error::Api(status)) if status.code == 404 => return Ok(None),
        result => result.map_err(explain).with_context(|| format!("cannot list {}", resource.plural))?,
    };
    let types = Some(TypeMeta { api_version: resource.api_version, kind: resource.kind });
    let keyed = |object: DynamicObject| {
        let key = Key::new(kind, &object.namespace().unwrap_or_default(), &object.name_any());
        (key, DynamicObject { types: types.clone(), ..object })
    };
    Ok(Some(objects.into_iter().map(keyed).collect()))
}

/// The name of the Cluster that a request is about, also in the API of KubeBlocks 0.8.
pub fn cluster_of(request: &Value) -> Option<&str> {
    request["spec"]["clusterName"].as_str().or(request["spec"]["clusterRef"].as_str())
}
