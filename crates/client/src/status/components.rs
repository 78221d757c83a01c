//! A Cluster's components, with their shards and replicas.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::{Cluster, DesiredState, InstanceSet, InstanceStatus, Phase, keys::label};
use ashlar_planner::{AnyObject, compare_names, is_leading};
use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;

use super::Health;

/// An entry of a Cluster's `componentSpecs` or `shardings`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Component {
    pub name: String,
    pub definition: String,
    pub version: String,
    pub phase: Option<Phase>,
    pub is_sharding: bool,
    /// One for each shard of a sharding, and otherwise only one.
    #[serde(rename = "components")]
    pub groups: Vec<PodGroup>,
}

/// The pods of one InstanceSet.
#[derive(Serialize)]
pub struct PodGroup {
    pub name: String,
    pub pods: Vec<Replica>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Replica {
    pub name: String,
    pub role: String,
    pub is_leader: bool,
    pub ready: bool,
    /// `Ready`, or the reason why the pod is not ready.
    pub state: String,
    pub health: Health,
    pub version: String,
    pub node: String,
    pub restarts: i32,
    /// A lower bound of the replication lag, for the engines that report one.
    pub lag_seconds: Option<i64>,
    /// Whether it is one of the synchronous standbys that commits wait for.
    pub synchronous: bool,
}

pub fn of(cluster: &Cluster, sets: &[InstanceSet], pods: &[Pod]) -> Vec<Component> {
    let pods = BTreeMap::from_iter(pods.iter().map(|pod| (pod.name(), pod)));
    let component = |name: &str| {
        let status = super::component_status(cluster, name).cloned().unwrap_or_default();
        let is_sharding = cluster.spec.shardings.iter().any(|sharding| sharding.name == name);
        let own =
            sets.iter().filter(|set| set.label(if is_sharding { label::SHARDING } else { label::COMPONENT }) == name);
        Component {
            name: name.into(),
            definition: status.comp_def,
            version: status.service_version,
            phase: status.phase,
            is_sharding,
            groups: own.map(|set| group(cluster, set, &pods)).collect(),
        }
    };
    super::component_names(cluster).into_iter().map(component).collect()
}

fn group(cluster: &Cluster, set: &InstanceSet, pods: &BTreeMap<&str, &Pod>) -> PodGroup {
    let replication = set.status.as_ref().and_then(|status| status.replication.clone()).unwrap_or_default();
    let synchronous = BTreeSet::from_iter(&replication.synchronous);
    let replica = |status: &InstanceStatus| {
        let name = &status.pod_name;
        let pod = pods.get(status.pod_name.as_str());
        let wait = cluster
            .status
            .iter()
            .flat_map(|status| &status.waits)
            .find(|wait| wait.object.kind == "Pod" && wait.object.name == *name);
        let is_off = set.spec.stop == Some(true) || status.desired_state == Some(DesiredState::Offline);
        let (state, health) = match (pod, wait) {
            (_, Some(wait)) => (wait.reason.to_string(), Health::of_wait(wait)),
            (None, _) if is_off => ("Stopped".into(), Health::Stopped),
            (Some(_), _) if status.ready => ("Ready".into(), Health::Healthy),
            _ => ("NotReady".into(), Health::Busy),
        };
        let containers =
            pod.iter().flat_map(|pod| &pod.status).flat_map(|status| status.container_statuses.iter().flatten());
        let role = pod.map_or("", |pod| pod.label(label::ROLE));
        Replica {
            name: name.clone(),
            role: role.into(),
            is_leader: is_leading(set, role),
            ready: status.ready && pod.is_some(),
            state,
            health,
            version: pod.map_or("", |pod| pod.label(label::SERVICE_VERSION)).into(),
            node: pod.and_then(|pod| pod.spec.as_ref()?.node_name.clone()).unwrap_or_default(),
            restarts: containers.map(|container| container.restart_count).fold(0, i32::saturating_add),
            lag_seconds: replication.lag_seconds.get(name).copied(),
            synchronous: synchronous.contains(name),
        }
    };
    let mut pods = Vec::from_iter(set.status.iter().flat_map(|status| &status.instance_status).map(replica));
    pods.sort_by(|left, right| compare_names(&left.name, &right.name));
    PodGroup { name: set.name().into(), pods }
}

impl Component {
    pub fn pods(&self) -> impl Iterator<Item = &Replica> {
        self.groups.iter().flat_map(|group| &group.pods)
    }
}

impl Replica {
    /// Such as `sync, lag <5s`, or empty if the engine reports neither.
    pub fn replication(&self) -> String {
        let mut parts = Vec::new();
        if self.synchronous {
            parts.push("sync".to_owned());
        }
        match self.lag_seconds {
            Some(0) => parts.push("lag <5s".into()),
            Some(seconds) => parts.push(format!("lag {seconds}s+")),
            None => {}
        }
        parts.join(", ")
    }
}
