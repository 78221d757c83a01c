//! Passes the CRD of RabbitmqCluster from one operator to the other in place, because deleting it would delete every
//! broker.

use std::time::Duration;

use anyhow::{Context, Result};
use ashlar_api::topology::server;
use ashlar_client::api_error::explain;
use ashlar_client::stored;
use ashlar_planner::Kind;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Api, DynamicObject, ListParams};
use kube::{Client, ResourceExt};

use super::writes;
use crate::existing::{self, GENERATOR};

/// With it, `kubectl apply` would take the other operator's CRD for unchanged.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub fn api(client: &Client) -> Api<DynamicObject> {
    writes::untyped::<CustomResourceDefinition>(client, "")
}

/// The CRD, if it is the cluster operator's.
pub async fn foreign(client: &Client) -> Result<Option<DynamicObject>> {
    if existing::foreign_broker_crd(client).await?.is_none() {
        return Ok(None);
    }
    api(client).get_opt(server::CRD).await.map_err(explain)
}

pub async fn make_ours(client: &Client, limit: Duration) -> Result<()> {
    let served = ashlar_planner::served().into_iter().find(|kind| kind.resource.kind == Kind::RabbitmqCluster.name());
    let spec = serde_json::to_value(served.context("Ashlar has no such CRD")?.crd().spec)?;
    let api = api(client);
    let replaced = writes::edit_in(&api, server::CRD, |crd| {
        crd.annotations_mut().retain(|name, _| name != GENERATOR && name != LAST_APPLIED);
        crd.data["spec"] = spec.clone();
    });
    replaced.await.context("cannot replace the CRD")?;
    await_effect(client, true, limit).await
}

pub async fn restore(client: &Client, saved: &DynamicObject, limit: Duration) -> Result<()> {
    let api = api(client);
    let replaced = writes::edit_in(&api, server::CRD, |crd| {
        crd.annotations_mut().extend(saved.annotations().clone());
        crd.data["spec"] = saved.data["spec"].clone();
    });
    replaced.await.context("cannot replace the CRD")?;
    writes::restore_managers(&api, saved).await?;
    await_effect(client, false, limit).await
}

/// The API server goes on using the old schema for a moment.
async fn await_effect(client: &Client, is_ours: bool, limit: Duration) -> Result<()> {
    let brokers = stored::api(client, Kind::RabbitmqCluster, "");
    writes::until(limit, "the API server does not use the new CRD", async || {
        let some = brokers.list(&ListParams::default().limit(1)).await.map_err(explain)?;
        Ok(some.iter().all(|broker| broker.data["status"]["operator"].is_string() == is_ours))
    })
    .await
}
