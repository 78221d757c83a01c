//! What the way back needs, kept in Secrets because a broker's configuration may hold passwords.

use std::io::Write;

use anyhow::{Context, Result};
use ashlar_client::api_error::explain;
use ashlar_planner::{Key, Kind};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Client;
use kube::api::{Api, ObjectMeta, Patch, PatchParams};
use serde::{Serialize, de::DeserializeOwned};

use super::writes;
use crate::adopt::fields::HANDOVER_MANAGER;

const ENTRY: &str = "record.json.gz";

/// The place of one record.
pub struct Record(Key);

impl Record {
    pub fn of_operator(own_namespace: &str) -> Self {
        Self(Key::new(Kind::Secret, own_namespace, "rabbitmq-cluster-operator-before-ashlar"))
    }

    pub fn of_broker(broker: &Key) -> Self {
        Self(Key::new(Kind::Secret, &broker.namespace, &format!("{}-server-before-ashlar", broker.name)))
    }

    fn api(&self, client: &Client) -> Api<Secret> {
        Api::namespaced(client.clone(), &self.0.namespace)
    }

    pub async fn read<T: DeserializeOwned>(&self, client: &Client) -> Result<Option<T>> {
        let Some(secret) = self.api(client).get_opt(&self.0.name).await.map_err(explain)? else { return Ok(None) };
        let packed = secret.data.and_then(|mut data| data.remove(ENTRY)).unwrap_or_default();
        // The parser's message could quote the content.
        let content = serde_json::from_reader(GzDecoder::new(&packed.0[..])).ok();
        content.map(Some).with_context(|| format!("{} is damaged; delete it to go on without it", self.0))
    }

    pub async fn write(&self, client: &Client, content: &impl Serialize, owner: Option<OwnerReference>) -> Result<()> {
        let mut packed = GzEncoder::new(Vec::new(), Compression::default());
        packed.write_all(&serde_json::to_vec(content)?)?;
        let name = &self.0.name;
        let owner_references = owner.map(|owner| vec![owner]);
        let secret = Secret {
            metadata: ObjectMeta { name: Some(name.clone()), owner_references, ..Default::default() },
            data: Some([(ENTRY.into(), ByteString(packed.finish()?))].into()),
            ..Default::default()
        };
        let parameters = PatchParams::apply(HANDOVER_MANAGER).force();
        let written = self.api(client).patch(name, &parameters, &Patch::Apply(secret)).await;
        written.map(drop).map_err(explain).with_context(|| format!("cannot write {}", self.0))
    }

    pub async fn delete(&self, client: &Client) -> Result<()> {
        writes::delete(&writes::untyped::<Secret>(client, &self.0.namespace), &self.0.name, &Default::default()).await
    }
}
