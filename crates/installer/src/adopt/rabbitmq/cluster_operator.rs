//! RabbitMQ's cluster operator: its Deployments and webhooks, and how they are put aside and back.

use std::time::Duration;

use anyhow::Result;
use ashlar_client::api_error::explain;
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use kube::api::{Api, DynamicObject, ListParams};
use kube::{Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{crd, record::Record, writes};
use crate::adopt::deployments::{self, is_held, namespace_of, pod_spec, replicas, variable};

pub const NAME: &str = "RabbitMQ's cluster operator";
/// How the paths of its webhooks end.
pub const WEBHOOK_PATH: &str = "-rabbitmq-com-v1beta1-rabbitmqcluster";
const LEASE: &str = "rabbitmq-cluster-operator-leader-election";
/// It does not start without this environment variable.
const VARIABLE: &str = "OPERATOR_NAMESPACE";
/// Kubernetes cuts a pod's name to this length before it adds five random characters.
const POD_PREFIX_BYTES: usize = 58;

pub struct ClusterOperator {
    pub deployments: Vec<Deployment>,
    leases: Vec<Lease>,
    webhooks: Vec<Webhooks>,
    /// The CRD of RabbitmqCluster, while that is this operator's.
    pub crd: Option<DynamicObject>,
    /// What an earlier run has put aside.
    pub saved: Option<Saved>,
    record: Record,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Saved {
    deployments: Vec<Scale>,
    webhooks: Vec<Webhooks>,
    pub crd: Option<DynamicObject>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Scale {
    namespace: String,
    name: String,
    replicas: i32,
}

/// A webhook configuration.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Webhooks {
    is_mutating: bool,
    object: DynamicObject,
}

impl Scale {
    fn is_of(&self, deployment: &Deployment) -> bool {
        self.namespace == namespace_of(deployment) && self.name == deployment.name_any()
    }
}

impl Webhooks {
    fn api(client: &Client, is_mutating: bool) -> Api<DynamicObject> {
        if is_mutating {
            writes::untyped::<MutatingWebhookConfiguration>(client, "")
        } else {
            writes::untyped::<ValidatingWebhookConfiguration>(client, "")
        }
    }

    /// For each webhook, whether it calls the cluster operator.
    fn are_theirs(&self) -> impl Iterator<Item = bool> {
        let is_theirs = |webhook: &Value| {
            webhook["clientConfig"]["service"]["path"].as_str().is_some_and(|path| path.ends_with(WEBHOOK_PATH))
        };
        self.object.data["webhooks"].as_array().into_iter().flatten().map(is_theirs)
    }

    fn is_namesake(&self, other: &Self) -> bool {
        self.is_mutating == other.is_mutating && self.object.metadata.name == other.object.metadata.name
    }
}

/// Whether one of the Deployment's pods holds the lease, or was the last to. A holder is named `POD_UUID`.
fn holds(deployment: &Deployment, lease: &Lease) -> bool {
    let holder = lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default();
    let pod = holder.split('_').next().unwrap_or_default();
    let prefix = format!("{}-", deployment.name_any());
    let random_part = pod.strip_prefix(prefix.get(..POD_PREFIX_BYTES).unwrap_or(&prefix));
    lease.metadata.namespace == deployment.metadata.namespace
        && random_part.is_some_and(|rest| rest.matches('-').count() == 1 || pod.len() > POD_PREFIX_BYTES)
}

/// The lease identifies it whatever its image is called, and the image does before it has ever led.
pub(super) fn is_cluster_operator(deployment: &Deployment, leases: &[Lease]) -> bool {
    let mut containers = pod_spec(deployment).into_iter().flat_map(|spec| &spec.containers);
    let Some(container) = containers.find(|container| variable(container, VARIABLE).is_some()) else { return false };
    let image = container.image.as_deref().unwrap_or_default();
    if image.contains("topology-operator") {
        return false;
    }
    (image.contains("rabbitmq") && image.contains("cluster-operator"))
        || leases.iter().any(|lease| holds(deployment, lease))
}

impl ClusterOperator {
    pub async fn find(client: &Client, own_namespace: &str) -> Result<Self> {
        let named = ListParams::default().fields(&format!("metadata.name={LEASE}"));
        let leases = Api::<Lease>::all(client.clone()).list(&named).await.map_err(explain)?.items;
        let mut deployments =
            Api::<Deployment>::all(client.clone()).list(&Default::default()).await.map_err(explain)?.items;
        deployments.retain(|deployment| is_cluster_operator(deployment, &leases));
        let mut webhooks = Vec::new();
        for is_mutating in [true, false] {
            let all = Webhooks::api(client, is_mutating).list(&Default::default()).await.map_err(explain)?;
            webhooks.extend(all.into_iter().map(|object| Webhooks { is_mutating, object }));
        }
        webhooks.retain(|configuration| configuration.are_theirs().any(|is_theirs| is_theirs));
        let record = Record::of_operator(own_namespace);
        let saved = record.read(client).await?;
        Ok(Self { deployments, leases, webhooks, crd: crd::foreign(client).await?, saved, record })
    }

    /// Describes each reason why the operator cannot be put aside.
    pub fn obstacles(&self) -> Vec<String> {
        let mut found = Vec::new();
        for lease in self.leases.iter().filter(|lease| is_held(lease)) {
            if !self.deployments.iter().any(|deployment| holds(deployment, lease)) {
                found.push(format!(
                    "{NAME} holds the Lease {}/{LEASE}, and is no Deployment. Stop it, and wait for a minute.",
                    lease.namespace().unwrap_or_default()
                ));
            }
        }
        for deployment in &self.deployments {
            found.extend(deployment.owner_references().iter().map(|owner| {
                format!(
                    "Deployment {}/{}: the {} {} would start it again. Delete that, but keep the CRD.",
                    namespace_of(deployment),
                    deployment.name_any(),
                    owner.kind,
                    owner.name
                )
            }));
        }
        for configuration in self.webhooks.iter().filter(|own| own.are_theirs().any(|is_theirs| !is_theirs)) {
            found.push(format!(
                "the webhook configuration {} also has webhooks of others. Remove those for RabbitmqClusters from it.",
                configuration.object.name_any()
            ));
        }
        found
    }

    /// Stops the operator. Its webhooks go too, because without it they would refuse every change to a RabbitmqCluster.
    pub async fn put_aside(&mut self, client: &Client, limit: Duration) -> Result<()> {
        let mut saved = self.saved.clone().unwrap_or_default();
        for deployment in self.deployments.iter().filter(|deployment| replicas(deployment) > 0) {
            saved.deployments.retain(|scale| !scale.is_of(deployment));
            let (namespace, name) = (namespace_of(deployment).into(), deployment.name_any());
            saved.deployments.push(Scale { namespace, name, replicas: replicas(deployment) });
        }
        saved.webhooks.retain(|old| !self.webhooks.iter().any(|new| new.is_namesake(old)));
        saved.webhooks.extend(self.webhooks.iter().cloned());
        saved.crd = self.crd.clone().or(saved.crd);
        self.record.write(client, &saved, None).await?;
        self.saved = Some(saved);

        for Webhooks { is_mutating, object } in &self.webhooks {
            writes::delete(&Webhooks::api(client, *is_mutating), &object.name_any(), &Default::default()).await?;
        }
        deployments::stop(client, &self.deployments, NAME, limit).await
    }

    /// Undoes [`Self::put_aside`]. The CRD must be the cluster operator's.
    pub async fn put_back(&self, client: &Client) -> Result<()> {
        let Some(saved) = &self.saved else { return Ok(()) };
        for deployment in &self.deployments {
            let scale = saved.deployments.iter().find(|scale| scale.is_of(deployment));
            deployments::scale(client, deployment, scale.map_or(1, |scale| scale.replicas)).await?;
        }
        for Webhooks { is_mutating, object } in saved.webhooks.iter().filter(|_| !self.deployments.is_empty()) {
            writes::recreate(&Webhooks::api(client, *is_mutating), object).await?;
        }
        self.record.delete(client).await
    }
}
