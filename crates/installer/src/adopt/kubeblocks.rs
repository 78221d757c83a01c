//! KubeBlocks' own Deployments: where they are, what they manage, and stopping them.

use std::time::Duration;

use anyhow::Result;
use ashlar_client::api_error::explain;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Container, PodSpec, Secret};
use kube::{Api, Client, ResourceExt};

use super::deployments::{self, is_held, namespace_of, pod_spec, pods, replicas, scale, variable};

/// Both of KubeBlocks' controllers have this environment variable, whatever its release and its images are called.
const CONTROLLER_VARIABLE: &str = "KUBEBLOCKS_TOOLS_IMAGE";
const KEY_VARIABLE: &str = "DP_ENCRYPTION_KEY";
const NAMESPACES_FLAG: &str = "--managed-namespaces=";

pub struct KubeBlocks {
    pub deployments: Vec<Deployment>,
    /// The key with which KubeBlocks encrypts the passwords in its backups.
    pub key: Option<Vec<u8>>,
}

fn controller(spec: &PodSpec) -> Option<&Container> {
    spec.containers.iter().find(|container| variable(container, CONTROLLER_VARIABLE).is_some())
}

fn manages(spec: &PodSpec, namespace: &str) -> bool {
    let mut words = controller(spec).into_iter().flat_map(|container| container.args.iter().flatten());
    let list = words.rfind(|word| word.starts_with(NAMESPACES_FLAG)).map_or("", |word| &word[NAMESPACES_FLAG.len()..]);
    list.is_empty() || list.split(',').any(|name| name.trim() == namespace)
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

    /// Describes each way in which KubeBlocks would go on acting on the objects that are taken over.
    pub async fn conflicts(&self, client: &Client, only: &[String]) -> Result<Vec<String>> {
        let mut found = Vec::new();
        for lease in Api::<Lease>::all(client.clone()).list(&Default::default()).await.map_err(explain)? {
            let name = lease.name_any();
            let namespace = lease.namespace().unwrap_or_default();
            if is_held(&lease)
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
        deployments::stop(client, &self.deployments, "KubeBlocks", limit).await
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
    use serde_json::json;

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
