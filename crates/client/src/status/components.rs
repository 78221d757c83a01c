//! A Cluster's members, their shards, and their pods.

use std::collections::{BTreeMap, BTreeSet};

use ashlar_api::{Cluster, DesiredState, InstanceSet, InstanceStatus, Phase, keys::label};
use ashlar_planner::{AnyObject, compare_names, is_leading};
use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;

use super::Health;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Member {
    pub name: String,
    pub definition: String,
    pub version: String,
    pub phase: Option<Phase>,
    pub is_sharding: bool,
    /// One, unless it is a sharding.
    pub components: Vec<Group>,
}

#[derive(Serialize)]
pub struct Group {
    pub name: String,
    pub pods: Vec<Instance>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Instance {
    pub name: String,
    pub role: String,
    pub is_leader: bool,
    pub ready: bool,
    /// `Ready`, or the reason why it is not.
    pub state: String,
    pub health: Health,
    pub version: String,
    pub node: String,
    pub restarts: i32,
    /// At least this much, for the engines that report it.
    pub lag_seconds: Option<i64>,
    /// Commits wait for it, or for another such replica.
    pub synchronous: bool,
}

pub fn of(cluster: &Cluster, sets: &[InstanceSet], pods: &[Pod]) -> Vec<Member> {
    let pods = BTreeMap::from_iter(pods.iter().map(|pod| (pod.name(), pod)));
    let member = |name: &str| {
        let status = super::member_status(cluster, name).cloned().unwrap_or_default();
        let is_sharding = cluster.spec.shardings.iter().any(|sharding| sharding.name == name);
        let own =
            sets.iter().filter(|set| set.label(if is_sharding { label::SHARDING } else { label::COMPONENT }) == name);
        let components = own.map(|set| group(cluster, set, &pods)).collect();
        let definition = status.comp_def;
        let version = status.service_version;
        let phase = status.phase;
        Member { name: name.into(), definition, version, phase, is_sharding, components }
    };
    super::member_names(cluster).into_iter().map(member).collect()
}

fn group(cluster: &Cluster, set: &InstanceSet, pods: &BTreeMap<&str, &Pod>) -> Group {
    let replication = set.status.as_ref().and_then(|status| status.replication.clone()).unwrap_or_default();
    let synchronous = BTreeSet::from_iter(&replication.synchronous);
    let instance = |status: &InstanceStatus| {
        let name = &status.pod_name;
        let pod = pods.get(status.pod_name.as_str());
        let wait = cluster
            .status
            .iter()
            .flat_map(|it| &it.waits)
            .find(|it| it.object.kind == "Pod" && it.object.name == *name);
        let is_off = set.spec.stop == Some(true) || status.desired_state == Some(DesiredState::Offline);
        let (state, health) = match (pod, wait) {
            (_, Some(wait)) => (wait.reason.to_string(), Health::of_wait(wait)),
            (None, _) if is_off => ("Stopped".into(), Health::Stopped),
            (Some(_), _) if status.ready => ("Ready".into(), Health::Well),
            _ => ("NotReady".into(), Health::Busy),
        };
        let containers = pod.iter().flat_map(|pod| &pod.status).flat_map(|it| it.container_statuses.iter().flatten());
        let role = pod.map_or("", |pod| pod.label(label::ROLE));
        Instance {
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
    let mut pods = Vec::from_iter(set.status.iter().flat_map(|status| &status.instance_status).map(instance));
    pods.sort_by(|left, right| compare_names(&left.name, &right.name));
    Group { name: set.name().into(), pods }
}

impl Member {
    pub fn pods(&self) -> impl Iterator<Item = &Instance> {
        self.components.iter().flat_map(|group| &group.pods)
    }
}

impl Instance {
    pub fn replication(&self) -> String {
        let lag =
            self.lag_seconds.map(|seconds| if seconds == 0 { "lag <5s".into() } else { format!("lag {seconds}s+") });
        Vec::from_iter(self.synchronous.then(|| "sync".to_owned()).into_iter().chain(lag)).join(", ")
    }
}
