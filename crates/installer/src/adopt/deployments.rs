//! The Deployments of an operator that Ashlar takes over from.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_client::api_error::explain;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Container, EnvVar, Pod, PodSpec};
use kube::api::{Api, ListParams, Patch};
use kube::core::Selector;
use kube::{Client, ResourceExt};
use serde_json::json;
use tokio::time::{sleep, timeout};

/// An operator renews its lease every few seconds.
const LEASE_AGE: SignedDuration = SignedDuration::from_secs(60);

pub fn pod_spec(deployment: &Deployment) -> Option<&PodSpec> {
    deployment.spec.as_ref()?.template.spec.as_ref()
}

pub fn variable<'a>(container: &'a Container, name: &str) -> Option<&'a EnvVar> {
    container.env.iter().flatten().rfind(|variable| variable.name == name)
}

pub fn namespace_of(deployment: &Deployment) -> &str {
    deployment.metadata.namespace.as_deref().unwrap_or_default()
}

pub fn replicas(deployment: &Deployment) -> i32 {
    deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1)
}

/// The Deployment's pods that have not terminated.
pub async fn pods(client: &Client, deployment: &Deployment) -> Result<Vec<Pod>> {
    let selector = Selector::try_from(deployment.spec.clone().unwrap_or_default().selector)?;
    let which = ListParams::default().labels_from(&selector).fields("status.phase!=Failed,status.phase!=Succeeded");
    Ok(Api::<Pod>::namespaced(client.clone(), namespace_of(deployment)).list(&which).await.map_err(explain)?.items)
}

pub async fn scale(client: &Client, deployment: &Deployment, replicas: i32) -> Result<()> {
    let api = Api::<Deployment>::namespaced(client.clone(), namespace_of(deployment));
    let name = deployment.name_any();
    let scaled =
        api.patch_scale(&name, &Default::default(), &Patch::Merge(json!({"spec": {"replicas": replicas}}))).await;
    scaled.map(drop).map_err(explain).with_context(|| format!("cannot scale the Deployment {name}"))
}

/// Scales the Deployments to zero, and waits until their pods have terminated.
pub async fn stop(client: &Client, deployments: &[Deployment], operator: &str, limit: Duration) -> Result<()> {
    for deployment in deployments {
        scale(client, deployment, 0).await?;
    }
    let ending = async {
        for deployment in deployments {
            while !pods(client, deployment).await?.is_empty() {
                sleep(Duration::from_millis(250)).await;
            }
        }
        Ok(())
    };
    timeout(limit, ending)
        .await
        .ok()
        .with_context(|| format!("a pod of {operator} does not end, so nothing was taken over"))?
}

/// The user names of the Deployments' ServiceAccounts, as the API server sees them.
pub fn users(deployments: &[Deployment]) -> BTreeSet<String> {
    let user = |deployment| {
        let account = pod_spec(deployment)?.service_account_name.as_ref()?;
        Some(format!("system:serviceaccount:{}:{account}", namespace_of(deployment)))
    };
    deployments.iter().filter_map(user).collect()
}

pub fn is_held(lease: &Lease) -> bool {
    let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
    renewed.is_some_and(|time| time.0 > Timestamp::now() - LEASE_AGE)
}
