//! KubeBlocks' own Deployments: where they are, what they manage, and stopping them.

use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_client::api_error::explain;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Container, EnvVar, Pod, PodSpec, Secret};
use kube::api::{Api, ListParams, Patch};
use kube::core::Selector;
use kube::{Client, ResourceExt};
use serde_json::json;
use tokio::time::{sleep, timeout};

/// Both of KubeBlocks' controllers have this environment variable, whatever its release and its images are called.
const CONTROLLER_VARIABLE: &str = "KUBEBLOCKS_TOOLS_IMAGE";
const KEY_VARIABLE: &str = "DP_ENCRYPTION_KEY";
const NAMESPACES_FLAG: &str = "--managed-namespaces=";
/// KubeBlocks renews its leases every few seconds.
const LEASE_AGE: SignedDuration = SignedDuration::from_secs(60);

pub struct KubeBlocks {
    pub deployments: Vec<Deployment>,
    /// The key with which KubeBlocks encrypts the passwords in its backups.
    pub key: Option<Vec<u8>>,
}

fn pod_spec(deployment: &Deployment) -> Option<&PodSpec> {
    deployment.spec.as_ref()?.template.spec.as_ref()
}

fn variable<'a>(container: &'a Container, name: &str) -> Option<&'a EnvVar> {
    container.env.iter().flatten().rfind(|variable| variable.name == name)
}

fn controller(spec: &PodSpec) -> Option<&Container> {
    spec.containers.iter().find(|container| variable(container, CONTROLLER_VARIABLE).is_some())
}

fn manages(spec: &PodSpec, namespace: &str) -> bool {
    let mut words = controller(spec).into_iter().flat_map(|container| container.args.iter().flatten());
    let list = words.rfind(|word| word.starts_with(NAMESPACES_FLAG)).map_or("", |word| &word[NAMESPACES_FLAG.len()..]);
    list.is_empty() || list.split(',').any(|name| name.trim() == namespace)
}

pub fn namespace_of(deployment: &Deployment) -> &str {
    deployment.metadata.namespace.as_deref().unwrap_or_default()
}

fn replicas(deployment: &Deployment) -> i32 {
    deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1)
}

/// The Deployment's pods that have not terminated.
async fn pods(client: &Client, deployment: &Deployment) -> Result<Vec<Pod>> {
    let selector = Selector::try_from(deployment.spec.clone().unwrap_or_default().selector)?;
    let which = ListParams::default().labels_from(&selector).fields("status.phase!=Failed,status.phase!=Succeeded");
    Ok(Api::<Pod>::namespaced(client.clone(), namespace_of(deployment)).list(&which).await.map_err(explain)?.items)
}

async fn scale(client: &Client, deployment: &Deployment, replicas: i32) -> Result<()> {
    let api = Api::<Deployment>::namespaced(client.clone(), namespace_of(deployment));
    let name = deployment.name_any();
    let scaled =
        api.patch_scale(&name, &Default::default(), &Patch::Merge(json!({"spec": {"replicas": replicas}}))).await;
    scaled.map(drop).map_err(explain).with_context(|| format!("cannot scale the Deployment {name}"))
}

async fn key_of(client: &Client, deployment: &Deployment) -> Result<Option<Vec<u8>>> {
    let Some(key) = pod_spec(deployment).and_then(|spec| variable(controller(spec)?, KEY_VARIABLE)) else {
        return Ok(None);
    };
    let Some(reference) = key.value_from.as_ref().and_then(|source| source.secret_key_ref.as_ref()) else {
        return Ok(key.value.clone().map(String::into_bytes));
    };
    let secret = Api::<Secret>::namespaced(client.clone(), namespace_of(deployment)).get_opt(&reference.name).await;
    Ok(secret.map_err(explain)?.and_then(|secret| Some(secret.data?.remove(&reference.key)?.0)))
}

impl KubeBlocks {
    pub async fn find(client: &Client) -> Result<Self> {
        let mut deployments =
            Api::<Deployment>::all(client.clone()).list(&Default::default()).await.map_err(explain)?.items;
        deployments.retain(|deployment| pod_spec(deployment).and_then(controller).is_some());
        let mut key = None;
        for deployment in &deployments {
            key = key.or(key_of(client, deployment).await?);
        }
        Ok(Self { deployments, key })
    }

    /// The user names of KubeBlocks' ServiceAccounts, as the API server sees them.
    pub fn users(&self) -> Vec<String> {
        let user = |deployment| {
            let account = pod_spec(deployment)?.service_account_name.as_ref()?;
            Some(format!("system:serviceaccount:{}:{account}", namespace_of(deployment)))
        };
        self.deployments.iter().filter_map(user).collect()
    }

    /// Describes each way in which KubeBlocks would go on acting on the objects that are taken over.
    pub async fn conflicts(&self, client: &Client, only: &[String]) -> Result<Vec<String>> {
        let mut found = Vec::new();
        for lease in Api::<Lease>::all(client.clone()).list(&Default::default()).await.map_err(explain)? {
            let name = lease.name_any();
            let namespace = lease.namespace().unwrap_or_default();
            let renewed = lease.spec.and_then(|spec| spec.renew_time);
            let is_held = renewed.is_some_and(|time| time.0 > Timestamp::now() - LEASE_AGE);
            if is_held
                && name.ends_with(".kubeblocks.io")
                && !self.deployments.iter().any(|deployment| namespace_of(deployment) == namespace)
            {
                found.push(format!("a KubeBlocks that is no Deployment holds the Lease {namespace}/{name}. Stop it."));
            }
        }
        if only.is_empty() {
            // All its Deployments are stopped before the handover.
            return Ok(found);
        }
        for deployment in &self.deployments {
            let pods = pods(client, deployment).await?;
            let desired = pod_spec(deployment).filter(|_| replicas(deployment) > 0);
            let specs = Vec::from_iter(pods.iter().filter_map(|pod| pod.spec.as_ref()).chain(desired));
            found.extend(only.iter().filter(|name| specs.iter().any(|spec| manages(spec, name))).map(|namespace| {
                format!(
                    "Deployment {}/{} manages the namespace {namespace}. Set its chart's managedNamespaces to the \
                     others, and wait until its old pod has gone.",
                    namespace_of(deployment),
                    deployment.name_any()
                )
            }));
        }
        Ok(found)
    }

    /// Scales the Deployments to zero, and waits until their pods have terminated.
    pub async fn stop(&self, client: &Client, limit: Duration) -> Result<()> {
        for deployment in &self.deployments {
            scale(client, deployment, 0).await?;
        }
        let ending = async {
            for deployment in &self.deployments {
                while !pods(client, deployment).await?.is_empty() {
                    sleep(Duration::from_millis(250)).await;
                }
            }
            Ok(())
        };
        timeout(limit, ending).await.ok().context("a pod of KubeBlocks does not end, so nothing was taken over")?
    }

    /// Undoes [`Self::stop`].
    pub async fn start_again(&self, client: &Client) -> Result<()> {
        for deployment in &self.deployments {
            scale(client, deployment, replicas(deployment)).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_list_every_namespace_is_managed() {
        let manages_shop = |args: &[&str]| {
            let spec =
                json!({"containers": [{"name": "manager", "args": args, "env": [{"name": CONTROLLER_VARIABLE}]}]});
            manages(&serde_json::from_value(spec).unwrap(), "shop")
        };
        assert!(manages_shop(&[]) && manages_shop(&["--managed-namespaces="]));
        assert!(manages_shop(&["--managed-namespaces=a,shop"]));
        assert!(!manages_shop(&["--managed-namespaces=shops,a"]));
    }
}
