//! Follows an object to the root cause of what it waits for.

mod backup;
mod database;
mod operator;
mod rabbitmq_cluster;
mod request;
pub mod text;
mod topology;

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use ashlar_api::keys::{self, annotation};
use ashlar_api::{Cluster, ObjectName, Reason, Wait, names};
use ashlar_planner::{Key, Kind};
use k8s_openapi::api::core::v1::Event;
use kube::api::{Api, ListParams};
use kube::{Client, ResourceExt};
use serde::Serialize;

pub use self::{
    database::waits_of as waits_of_login, request::waits_of as waits_of_request,
    topology::waits_of as waits_of_topology,
};
use crate::api_error::explain;
use crate::connection::Connection;

const MAX_CLUSTERS: usize = 16;
const MAX_EVENTS: usize = 3;

/// Why an object is not ready. Its JSON form is the documented output of `ashlar why`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub object: ObjectName,
    /// The same as `object`, if that is a Cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<ObjectName>,
    pub phase: Option<String>,
    pub waiting: bool,
    /// `None` if the user may not read the operator's Lease.
    operator_running: Option<bool>,
    /// The objects from this one to the cause's, both included.
    pub chain: Vec<ObjectName>,
    pub cause: Option<Wait>,
    /// Kubernetes' latest warnings about the cause's object.
    pub events: Vec<String>,
    /// All waits in the object's own status.
    pub waits: Vec<Wait>,
}

/// Whether [`examine`] knows objects of this kind.
pub fn can_explain(kind: Kind) -> bool {
    matches!(kind, Kind::Cluster | Kind::OpsRequest | Kind::RabbitmqCluster)
        || backup::KINDS.contains(&kind)
        || kind.is_topology()
        || kind.is_login()
}

/// Whether the object itself has the annotation that pauses it.
pub fn is_paused(object: &impl ResourceExt) -> bool {
    object.annotations().get(annotation::PAUSED).and_then(|value| keys::flag(value)) == Some(true)
}

/// Finds the root cause of what the object waits for. Returns `None` if the object does not exist.
pub async fn examine(connection: &Connection, key: &Key) -> Result<Option<Explanation>> {
    let client = &connection.client;
    let Some(Trace { phase, waits, mut chain, mut cause }) = read_and_trace(client, key).await? else {
        return Ok(None);
    };
    let operator = operator::state(client, &connection.operator_namespace, key).await;
    if let Some(wait) = operator.and_then(|state| state.wait(&connection.operator_namespace, key)) {
        chain = vec![key.object_name(), wait.object.clone()];
        cause = Some(wait);
    }
    Ok(Some(Explanation {
        object: key.object_name(),
        cluster: (key.kind == Kind::Cluster).then(|| key.object_name()),
        phase,
        waiting: cause.is_some(),
        operator_running: operator.map(|state| state != operator::OperatorState::Absent),
        chain,
        events: warnings(client, cause.as_ref()).await.unwrap_or_default(),
        cause,
        waits,
    }))
}

/// An object's own status, and where following its first wait leads.
struct Trace {
    phase: Option<String>,
    waits: Vec<Wait>,
    chain: Vec<ObjectName>,
    cause: Option<Wait>,
}

async fn read_and_trace(client: &Client, key: &Key) -> Result<Option<Trace>> {
    if key.kind == Kind::RabbitmqCluster {
        rabbitmq_cluster::trace(client, key).await
    } else if key.kind == Kind::Cluster {
        let found = Api::<Cluster>::namespaced(client.clone(), &key.namespace).get_opt(&key.name).await;
        let found = found.map_err(explain)?;
        // A RabbitmqCluster may be waiting before it has made or changed its Cluster.
        if found.as_ref().is_none_or(|cluster| ashlar_planner::rabbitmq_cluster_of(cluster).is_some())
            && let Ok(Some(trace)) = rabbitmq_cluster::trace(client, key).await
        {
            return Ok(Some(trace));
        }
        let Some(cluster) = found else { return Ok(None) };
        let phase = cluster.status.as_ref().and_then(|status| Some(status.phase?.to_string()));
        let waits = waits_of(&cluster);
        let (chain, cause) = trace(client, cluster).await;
        Ok(Some(Trace { phase, waits, chain, cause }))
    } else if key.kind == Kind::OpsRequest {
        let Some(request) = request::get(client, &key.namespace, &key.name).await? else { return Ok(None) };
        let phase = Some(request.phase().to_string());
        let waits = request::waits_of(&request);
        let (chain, cause) = request::trace(client, request).await;
        Ok(Some(Trace { phase, waits, chain, cause }))
    } else if backup::KINDS.contains(&key.kind) {
        let Some((phase, waits)) = backup::get(client, key).await? else { return Ok(None) };
        let cause = waits.first().cloned();
        let mut chain = vec![key.object_name()];
        if let Some(cause) = &cause {
            chain.push(cause.object.clone());
        }
        chain.dedup();
        Ok(Some(Trace { phase, waits, chain, cause }))
    } else {
        let Some(object) = get(client, key).await? else { return Ok(None) };
        let (waits, (chain, cause)) = if key.kind.is_login() {
            (database::waits_of(&*object), database::trace(client, object).await)
        } else {
            (topology::waits_of(&*object), topology::trace(client, object).await)
        };
        Ok(Some(Trace { phase: None, waits, chain, cause }))
    }
}

async fn get(client: &Client, key: &Key) -> Result<Option<Arc<dyn ashlar_planner::AnyObject>>> {
    let found = crate::stored::api(client, key.kind, &key.namespace).get_opt(&key.name).await.map_err(explain)?;
    Ok(found.map(|object| key.kind.parse(serde_json::to_value(object)?)).transpose()?)
}

/// Ends the chain in the first of these Clusters that waits, or else with the wait itself.
async fn trace_on(
    client: &Client,
    mut chain: Vec<ObjectName>,
    wait: Wait,
    clusters: Vec<(String, String)>,
) -> (Vec<ObjectName>, Option<Wait>) {
    let (rest, cause) = match first_waiting(client, clusters).await {
        Some(cluster) => trace(client, cluster).await,
        None => (vec![wait.object.clone()], Some(wait)),
    };
    chain.extend(rest);
    chain.dedup();
    (chain, cause)
}

/// A wait that says that no operator is running. A list of Clusters shows it, because their status is then out of date.
pub async fn absent_operator(connection: &Connection) -> Option<Wait> {
    let namespace = &connection.operator_namespace;
    let any = connection.key(Kind::ClusterDefinition, "");
    operator::state(&connection.client, namespace, &any).await?.wait(namespace, &any)
}

fn name_of(cluster: &Cluster) -> ObjectName {
    ObjectName { kind: "Cluster".into(), namespace: cluster.namespace().unwrap_or_default(), name: cluster.name_any() }
}

/// The waits in the Cluster's status. If that describes an earlier spec, the one wait is for the operator to catch up.
pub fn waits_of(cluster: &Cluster) -> Vec<Wait> {
    let status = cluster.status.clone().unwrap_or_default();
    let reports_pause = status.waits.first().is_some_and(|wait| wait.reason == Reason::Paused);
    let is_current =
        status.observed_generation == cluster.metadata.generation && (reports_pause || !is_paused(cluster));
    if is_current || status.waits.first().is_some_and(|wait| wait.reason == Reason::Forbidden) {
        return status.waits;
    }
    vec![unseen_change(name_of(cluster))]
}

fn unseen_change(object: ObjectName) -> Wait {
    let message = "the operator has not acted on its latest change yet".into();
    Wait { reason: Reason::Reconciling, object, message, ..Default::default() }
}

/// Follows the Cluster's first wait, and goes on into other Clusters for as long as one of them is the cause.
async fn trace(client: &Client, mut cluster: Cluster) -> (Vec<ObjectName>, Option<Wait>) {
    let mut chain = Vec::new();
    let mut seen = BTreeSet::new();
    loop {
        let own = name_of(&cluster);
        seen.insert((own.namespace.clone(), own.name.clone()));
        let wait = waits_of(&cluster).into_iter().next();
        chain.push(own.clone());
        let Some(wait) = wait else { return (chain, None) };
        let is_of_set = matches!(wait.object.kind.as_str(), "Pod" | "PersistentVolumeClaim" | "Node" | "StorageClass");
        if !wait.component.is_empty() {
            let named = |kind: &str| ObjectName { kind: kind.into(), name: wait.component.clone(), ..own.clone() };
            chain.push(named("Component"));
            if is_of_set {
                chain.push(named("InstanceSet"));
            }
        }
        chain.push(wait.object.clone());
        chain.dedup();

        let mut candidates = candidates(&cluster, &wait);
        candidates.retain(|candidate| !seen.contains(candidate) && seen.len() < MAX_CLUSTERS);
        match first_waiting(client, candidates).await {
            Some(other) => {
                chain.pop_if(|last| *last == name_of(&other));
                cluster = other;
            }
            None => return (chain, Some(wait)),
        }
    }
}

async fn first_waiting(client: &Client, clusters: Vec<(String, String)>) -> Option<Cluster> {
    for (namespace, name) in clusters {
        let cluster = Api::<Cluster>::namespaced(client.clone(), &namespace).get_opt(&name).await.ok().flatten();
        if let Some(cluster) = cluster.filter(|cluster| !waits_of(cluster).is_empty()) {
            return Some(cluster);
        }
    }
    None
}

/// The other Clusters that could be the cause of this wait, by namespace and name.
fn candidates(cluster: &Cluster, wait: &Wait) -> Vec<(String, String)> {
    let is_derived = matches!(wait.object.kind.as_str(), "Secret" | "Service" | "Component");
    match wait.reason {
        Reason::MissingObject | Reason::MissingValue | Reason::RoleUnknown | Reason::Reconciling if is_derived => {
            names::prefixes(&wait.object.name).map(|name| (wait.object.namespace.clone(), name.into())).collect()
        }
        // A pod that cannot reach its backend reports only an address, so every referenced Cluster is a candidate.
        Reason::EngineNotReady | Reason::PodNotReady => {
            let is_waiting = |component: &str| wait.component.starts_with(&names::join(&cluster.name_any(), component));
            let components = cluster.spec.component_specs.iter().filter(|spec| is_waiting(&spec.name));
            let templates = cluster
                .spec
                .shardings
                .iter()
                .filter(|sharding| is_waiting(&sharding.name))
                .flat_map(|sharding| &sharding.template);
            let references = components.chain(templates).flat_map(|component| &component.settings.service_refs);
            let selected = references.filter_map(|reference| {
                Some((reference.namespace.clone(), reference.cluster_service_selector.as_ref()?.cluster.clone()))
            });
            selected
                .map(|(namespace, name)| {
                    (if namespace.is_empty() { name_of(cluster).namespace } else { namespace }, name)
                })
                .collect()
        }
        _ => Vec::new(),
    }
}

/// The latest warning events of the cause's pod or PVC. Only events report some causes, such as a failed mount.
async fn warnings(client: &Client, cause: Option<&Wait>) -> Option<Vec<String>> {
    let wait = cause.filter(|wait| matches!(wait.object.kind.as_str(), "Pod" | "PersistentVolumeClaim"))?;
    let ObjectName { kind, namespace, name } = &wait.object;
    // Selecting by UID leaves out the events of an earlier pod of the same name.
    let uid = crate::stored::api(client, kind.parse().ok()?, namespace).get_metadata(name).await.ok()?.metadata.uid?;
    let about = ListParams::default().fields(&format!("type=Warning,involvedObject.uid={uid}"));
    let mut events = Api::<Event>::namespaced(client.clone(), namespace).list(&about).await.ok()?.items;
    let time = |event: &Event| {
        event.last_timestamp.as_ref().map(|time| time.0).or(event.event_time.as_ref().map(|time| time.0))
    };
    events.retain(|event| time(event) >= wait.since.as_ref().map(|since| since.0));
    events.sort_by_key(|event| std::cmp::Reverse(time(event)));
    let messages = events.into_iter().filter_map(|event| event.message);
    Some(
        messages
            .filter(|message| wait.message.is_empty() || !message.starts_with(&wait.message))
            .take(MAX_EVENTS)
            .collect(),
    )
}
