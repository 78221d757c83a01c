//! Follows an OpsRequest along its queue, to what the first request in the queue waits for.

use anyhow::Result;
use ashlar_api::operations::{OpsPhase, OpsRequest};
use ashlar_api::{ObjectName, Reason, Wait};
use ashlar_planner::AnyObject;
use kube::{Api, Client};

use crate::api_error::explain;

pub async fn get(client: &Client, namespace: &str, name: &str) -> Result<Option<OpsRequest>> {
    Api::namespaced(client.clone(), namespace).get_opt(name).await.map_err(explain)
}

/// The request's waits. One that ended without success waits for nothing, so its failure is returned as a wait.
pub fn waits_of(request: &OpsRequest) -> Vec<Wait> {
    let status = request.status.clone().unwrap_or_default();
    let object = request.key().object_name();
    let phase = request.phase();
    let ending = status
        .conditions
        .iter()
        .find(|condition| condition.type_ == phase.to_string() && !condition.message.is_empty());
    // KubeBlocks also writes a message when a request succeeds.
    match ending.filter(|_| phase != OpsPhase::Succeed) {
        Some(ending) => {
            let reason = serde_json::from_value(ending.reason.as_str().into()).unwrap_or_default();
            let remedy = "A request runs only once, so make a new one.".into();
            vec![Wait { reason, object, message: ending.message.clone(), remedy, ..Default::default() }]
        }
        None if phase.is_final() || !status.waits.is_empty() => status.waits,
        None => vec![super::unseen_change(object)],
    }
}

pub async fn trace(client: &Client, mut request: OpsRequest) -> (Vec<ObjectName>, Option<Wait>) {
    let mut chain = Vec::new();
    loop {
        chain.push(request.key().object_name());
        let Some(wait) = waits_of(&request).into_iter().next() else { return (chain, None) };
        let ObjectName { kind, namespace, name } = &wait.object;
        if wait.reason == Reason::Predecessor
            && kind == "OpsRequest"
            && !chain.contains(&wait.object)
            && let Some(first) =
                get(client, namespace, name).await.ok().flatten().filter(|earlier| !earlier.phase().is_final())
        {
            request = first;
            continue;
        }
        let is_about_cluster = wait.reason == Reason::WrongPhase || !wait.component.is_empty();
        let mut candidates = Vec::new();
        if is_about_cluster && !request.phase().is_final() {
            candidates.push((request.namespace().into(), request.spec.cluster_name.clone()));
        }
        let (rest, cause) = match super::first_waiting(client, candidates).await {
            Some(cluster) => super::trace(client, cluster).await,
            None => (vec![wait.object.clone()], Some(wait)),
        };
        chain.extend(rest);
        chain.dedup();
        return (chain, cause);
    }
}
