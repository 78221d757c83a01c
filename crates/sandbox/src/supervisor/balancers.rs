//! Services of type LoadBalancer: assigns each an address, and routes it to a node that has a ready endpoint.
//! kube-proxy does the rest.

use std::net::Ipv4Addr;

use anyhow::Result;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{ListParams, Patch};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::changes::for_each_change;
use crate::home::State;
use crate::machine::{Machine, control_ip};
use crate::network::{balancer_address, node_address};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";

pub async fn run(client: &Client, state: &State) {
    let on_slice_change = async |slice: &EndpointSlice| {
        let Some(name) = slice.labels().get(SERVICE_LABEL) else { return Ok(()) };
        let service =
            Api::<Service>::namespaced(client.clone(), &slice.namespace().unwrap_or_default()).get_opt(name).await?;
        match service {
            Some(service) => assign(client, state, &service).await,
            None => Ok(()),
        }
    };
    tokio::join!(
        for_each_change(client, async |service| assign(client, state, service).await),
        for_each_change(client, on_slice_change)
    );
}

async fn assign(client: &Client, state: &State, service: &Service) -> Result<()> {
    let spec = service.spec.as_ref().filter(|spec| spec.type_.as_deref() == Some("LoadBalancer"));
    let spec = spec.filter(|spec| spec.load_balancer_class.is_none());
    let Some(cluster_address) = spec.and_then(|spec| spec.cluster_ip.as_ref()?.parse().ok()) else { return Ok(()) };
    if service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref()?.first()).is_none() {
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": balancer_address(cluster_address)}]}}});
        let services = Api::<Service>::namespaced(client.clone(), &service.namespace().unwrap_or_default());
        services.patch_status(&service.name_any(), &Default::default(), &Patch::Merge(status)).await?;
    }
    route(client, state, service, balancer_address(cluster_address)).await
}

/// Routes the address to a node with a ready endpoint. With the traffic policy `Local`, other nodes drop the packets.
async fn route(client: &Client, state: &State, service: &Service, address: Ipv4Addr) -> Result<()> {
    let of_service = ListParams::default().labels(&format!("{SERVICE_LABEL}={}", service.name_any()));
    let slices = Api::<EndpointSlice>::namespaced(client.clone(), &service.namespace().unwrap_or_default())
        .list(&of_service)
        .await?;
    let mut endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
    let ready = endpoints
        .find(|endpoint| endpoint.conditions.as_ref().is_none_or(|conditions| conditions.ready != Some(false)));
    let Some(Machine::Node(node)) = ready.and_then(|endpoint| Machine::named(endpoint.node_name.as_ref()?)) else {
        return Ok(());
    };
    control_ip(state, &["route", "replace", &address.to_string(), "via", &node_address(node).to_string()])
}
