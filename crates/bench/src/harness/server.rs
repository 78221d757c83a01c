//! Requests to the API server, for objects of any kind.

use anyhow::{Context, Result};
use ashlar_planner::{Key, Kind};
use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    Api, Client,
    api::{ListParams, Patch},
    core::{ApiResource, DynamicObject, GroupVersionKind, Request},
};
use serde_json::Value;

pub const NAMESPACE: &str = "default";
/// How many requests the benchmark has in flight for one job.
pub const CONCURRENCY: usize = 16;

#[derive(Clone)]
pub struct Server(pub Client);

impl Server {
    /// Creates an object, in its namespace if it names one.
    pub async fn create(&self, object: &Value) -> Result<Value> {
        let text = |field: &str| object[field].as_str().unwrap_or_default();
        let (group, version) = text("apiVersion").rsplit_once('/').unwrap_or(("", text("apiVersion")));
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, text("kind")));
        let path = <DynamicObject as kube::Resource>::url_path(&resource, object["metadata"]["namespace"].as_str());
        let request = Request::new(path).create(&Default::default(), serde_json::to_vec(object)?)?;
        let failure = || format!("cannot create {} {}", text("kind"), object["metadata"]["name"]);
        self.0.request(request).await.with_context(failure)
    }

    pub async fn create_all(&self, objects: impl Iterator<Item = Value>) -> Result<()> {
        let creations = stream::iter(objects).map(async |object| self.create(&object).await.map(drop));
        creations.buffer_unordered(CONCURRENCY).try_collect().await
    }

    /// Creates the objects of a YAML stream, in order.
    pub async fn create_yaml(&self, documents: &str) -> Result<()> {
        for object in serde_saphyr::from_multiple::<Value>(documents)? {
            self.create(&object).await?;
        }
        Ok(())
    }

    pub fn api(&self, kind: Kind) -> Api<DynamicObject> {
        Api::namespaced_with(self.0.clone(), NAMESPACE, &kind.resource())
    }

    pub fn everywhere(&self, kind: Kind) -> Api<DynamicObject> {
        Api::all_with(self.0.clone(), &kind.resource())
    }

    pub async fn list(&self, kind: Kind) -> Result<Vec<Value>> {
        let ApiResource { api_version, kind: name, .. } = kind.resource();
        let complete = |object: DynamicObject| {
            let mut object = serde_json::to_value(object)?;
            object["apiVersion"] = api_version.as_str().into();
            object["kind"] = name.as_str().into();
            Ok(object)
        };
        self.api(kind).list(&ListParams::default()).await?.into_iter().map(complete).collect()
    }

    pub async fn set_status(&self, key: &Key, status: &Value) -> kube::Result<()> {
        let patch = Patch::Merge(serde_json::json!({"status": status}));
        let api = Api::<DynamicObject>::namespaced_with(self.0.clone(), &key.namespace, &key.kind.resource());
        api.patch_status(&key.name, &Default::default(), &patch).await.map(drop)
    }
}
