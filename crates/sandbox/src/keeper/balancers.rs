//! Addresses for Services of type LoadBalancer. kube-proxy does the rest.

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use kube::api::Patch;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::changes::for_each_change;
use crate::network::balancer_address;

pub async fn provide(client: &Client) {
    for_each_change(client, async |service| assign(client, service).await).await;
}

async fn assign(client: &Client, service: &Service) -> Result<()> {
    let spec = service.spec.as_ref().filter(|spec| spec.type_.as_deref() == Some("LoadBalancer"));
    let spec = spec.filter(|spec| spec.load_balancer_class.is_none());
    let Some(cluster_address) = spec.and_then(|spec| spec.cluster_ip.as_ref()?.parse().ok()) else { return Ok(()) };
    if service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref()?.first()).is_none() {
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": balancer_address(cluster_address)}]}}});
        let services = Api::<Service>::namespaced(client.clone(), &service.namespace().unwrap_or_default());
        services.patch_status(&service.name_any(), &Default::default(), &Patch::Merge(status)).await?;
    }
    Ok(())
}
