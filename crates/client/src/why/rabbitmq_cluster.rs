//! Follows a RabbitmqCluster to its own obstacle, or on into its Cluster.

use anyhow::Result;
use ashlar_api::{Cluster, Reason, topology::RabbitmqCluster};
use ashlar_planner::{AnyObject, Key};
use kube::{Api, Client};

use super::Trace;
use crate::api_error::explain;

/// Only the namespace and the name of `key` count.
pub async fn trace(client: &Client, key: &Key) -> Result<Option<Trace>> {
    let found = Api::<RabbitmqCluster>::namespaced(client.clone(), &key.namespace).get_opt(&key.name).await;
    let Some(broker) = found.map_err(explain)? else { return Ok(None) };
    let own = broker.key();
    let status = broker.status.clone().unwrap_or_default();
    let stands_still = status.waits.first().is_some_and(|wait| wait.reason.info().depth <= Reason::Paused.info().depth);
    let waits = if !broker.has_own_crd() {
        let wait = own.wait(Reason::NotAdopted, "RabbitMQ's cluster operator runs it, so Ashlar does not");
        vec![wait.with_remedy("Run `ashlar adopt --from rabbitmq`.")]
    } else if status.observed_generation == broker.metadata.generation || stands_still || broker.is_terminating() {
        status.waits
    } else {
        vec![super::unseen_change(own.object_name())]
    };
    let cluster = Api::<Cluster>::namespaced(client.clone(), &key.namespace).get_opt(&key.name).await;
    let cluster = cluster.ok().flatten().filter(|cluster| cluster.is_owned_by(&broker));
    let phase = cluster.as_ref().and_then(|cluster| Some(cluster.status.as_ref()?.phase?.to_string()));
    let mut chain = vec![own.object_name()];
    let mut cause = waits.first().cloned();
    match (cluster, &cause) {
        (Some(cluster), None) => {
            let (rest, deepest) = super::trace(client, cluster).await;
            chain.extend(rest.into_iter().filter(|_| deepest.is_some()));
            cause = deepest;
        }
        (Some(cluster), Some(wait)) if !wait.component.is_empty() && wait.object != own.object_name() => {
            chain.extend(super::trace(client, cluster).await.0);
        }
        (_, wait) => chain.extend(wait.iter().map(|wait| wait.object.clone())),
    }
    chain.dedup();
    Ok(Some(Trace { phase, waits, chain, cause }))
}
