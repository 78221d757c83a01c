//! Reads a cluster's objects whole, for the model.

use anyhow::{Context, Result};
use ashlar_api::keys::label;
use ashlar_planner::{Key, Kind};
use kube::api::{Api, DynamicObject, ListParams, TypeMeta};
use kube::{Client, ResourceExt};

use crate::api_error::explain;

/// In all namespaces if that is empty.
pub fn api(client: &Client, kind: Kind, namespace: &str) -> Api<DynamicObject> {
    match namespace {
        "" => Api::all_with(client.clone(), &kind.resource()),
        namespace => Api::namespaced_with(client.clone(), namespace, &kind.resource()),
    }
}

/// None if the server does not know the kind. What no planner would read is left out where that is much.
pub async fn list(client: &Client, kind: Kind, namespace: &str) -> Result<Option<Vec<(Key, DynamicObject)>>> {
    let resource = kind.resource();
    let all = ListParams::default();
    let which = match kind {
        Kind::Pod | Kind::ClusterRole => all.labels(&format!("{}={}", label::MANAGED_BY, label::MANAGER)),
        Kind::Secret => all.fields("type!=helm.sh/release.v1"),
        _ => all,
    };
    let objects = match api(client, kind, namespace).list(&which).await {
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
