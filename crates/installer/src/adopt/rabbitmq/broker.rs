//! A RabbitmqCluster, with the objects that either operator has made for it.

use anyhow::Result;
use ashlar_api::keys::{finalizer, label};
use ashlar_api::topology::{RabbitmqClusterSpec, server};
use ashlar_api::{InstanceSet, names};
use ashlar_client::api_error::explain;
use ashlar_client::stored;
use ashlar_planner::{AnyObject, Key, Kind};
use ashlar_protocol::pod::AGENT_PATH;
use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, PodSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Client;
use kube::api::{Api, DynamicObject, ListParams, ObjectMeta};
use serde::{Deserialize, Serialize};

use super::record::Record;

pub struct Broker {
    pub key: Key,
    /// The RabbitmqCluster as it is stored.
    pub object: DynamicObject,
    /// The error says why Ashlar cannot read it.
    pub spec: Result<RabbitmqClusterSpec, String>,
    /// One that is being deleted does not count.
    pub stateful_set: Option<StatefulSet>,
    pub pods: Vec<Pod>,
    /// The PVCs of the nodes that are wanted or running.
    pub claims: Vec<PersistentVolumeClaim>,
    /// The Cluster of the broker's name, whoever has made it.
    pub cluster: Option<ObjectMeta>,
    /// Likewise the InstanceSet that has the name of the StatefulSet.
    pub instance_set: Option<InstanceSet>,
    pub before: Option<Before>,
}

/// The broker as the cluster operator left it. With these objects back in place, that operator finds nothing to restart.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Before {
    pub spec: RabbitmqClusterSpec,
    pub stateful_set: DynamicObject,
    pub config: Option<ConfigMap>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// Neither operator has made anything for it.
    New,
    Theirs,
    /// It has no StatefulSet, and Ashlar has not taken it up, so nothing replaces its pods.
    Between,
    Ours,
}

impl Broker {
    pub async fn all(client: &Client) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (key, object) in stored::list(client, Kind::RabbitmqCluster, "").await?.into_iter().flatten() {
            all.push(Self::new(key, object).with_parts(client).await?);
        }
        Ok(all)
    }

    /// The broker without any of its parts.
    pub fn new(key: Key, object: DynamicObject) -> Self {
        let spec = Option::<RabbitmqClusterSpec>::deserialize(&object.data["spec"]);
        Self {
            spec: spec.map(Option::unwrap_or_default).map_err(|error| error.to_string()),
            key,
            object,
            stateful_set: None,
            pods: Vec::new(),
            claims: Vec::new(),
            cluster: None,
            instance_set: None,
            before: None,
        }
    }

    pub async fn with_parts(mut self, client: &Client) -> Result<Self> {
        let (namespace, name) = (self.key.namespace.clone(), self.set_name());
        let set = Api::<StatefulSet>::namespaced(client.clone(), &namespace).get_opt(&name).await.map_err(explain)?;
        self.stateful_set = set.filter(|set| set.metadata.deletion_timestamp.is_none());

        self.before = Record::of_broker(&self.key).read(client).await?;

        let labelled = ListParams::default().labels(&format!("{}={}", label::APP_NAME, self.key.name));
        let mut pods = Api::<Pod>::namespaced(client.clone(), &namespace).list(&labelled).await.map_err(explain)?.items;
        pods.retain(|pod| self.ordinal(pod.name()).is_some());
        self.pods = pods;
        let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &namespace).list(&labelled).await;
        self.claims = claims.map_err(explain)?.into_iter().filter(|claim| self.uses(claim.name())).collect();

        // Neither kind is known before Ashlar is installed, and the API server then answers as for a missing object.
        let cluster = stored::api(client, Kind::Cluster, &namespace).get_metadata_opt(&self.key.name).await;
        self.cluster = absent_if_unknown(cluster)?.map(|cluster| cluster.metadata);
        let set = Api::<InstanceSet>::namespaced(client.clone(), &namespace).get_opt(&name).await;
        self.instance_set = absent_if_unknown(set)?;
        Ok(self)
    }

    fn ordinal(&self, pod: &str) -> Option<u32> {
        pod.strip_prefix(&self.set_name())?.strip_prefix('-')?.parse().ok()
    }

    /// A PVC that an earlier scale-in has left behind holds a node that is no member, and must not pass for one.
    fn uses(&self, claim: &str) -> bool {
        let pod = claim.rfind(&format!("-{}-", self.set_name())).map_or("", |start| &claim[start + 1..]);
        let is_wanted =
            |ordinal| self.spec.as_ref().is_ok_and(|spec| i64::from(ordinal) < i64::from(spec.node_count()));
        self.ordinal(pod).is_some_and(is_wanted) || self.pods.iter().any(|running| running.name() == pod)
    }

    pub fn stage(&self) -> Stage {
        let was_ours = self.has_own_cluster() || self.has_finalizer(finalizer::RABBITMQ_CLUSTER);
        match (self.stateful_set.is_some(), self.has_finalizer(finalizer::CLUSTER_OPERATOR)) {
            (true, _) if !was_ours => Stage::Theirs,
            (false, true) if was_ours || self.before.is_some() => Stage::Between,
            (_, true) => Stage::Theirs,
            _ if was_ours && self.has_own_status() => Stage::Ours,
            _ if was_ours => Stage::Between,
            _ => Stage::New,
        }
    }

    pub fn has_finalizer(&self, name: &str) -> bool {
        self.object.metadata.finalizers.iter().flatten().any(|own| own == name)
    }

    /// Whether Ashlar has reported on it. The cluster operator has no condition `Ready`.
    fn has_own_status(&self) -> bool {
        let mut conditions = self.object.data["status"]["conditions"].as_array().into_iter().flatten();
        conditions.any(|condition| condition["type"] == "Ready")
    }

    pub fn has_own_cluster(&self) -> bool {
        self.cluster.as_ref().is_some_and(|cluster| self.owns(cluster))
    }

    pub fn owns(&self, object: &ObjectMeta) -> bool {
        object.owner_references.iter().flatten().any(|owner| self.is(owner))
    }

    pub fn is(&self, owner: &OwnerReference) -> bool {
        self.object.metadata.uid.as_ref() == Some(&owner.uid)
    }

    /// An owner reference that does not make the broker the object's controller.
    pub fn as_owner(&self) -> OwnerReference {
        OwnerReference {
            api_version: self.key.kind.resource().api_version,
            kind: self.key.kind.to_string(),
            name: self.key.name.clone(),
            uid: self.object.metadata.uid.clone().unwrap_or_default(),
            ..Default::default()
        }
    }

    /// The name of the StatefulSet, and of the Component and the InstanceSet that replace it.
    pub fn set_name(&self) -> String {
        names::join(&self.key.name, server::COMPONENT)
    }

    /// The key of `NAME-suffix`, or of `NAME` if the suffix is empty.
    pub fn part(&self, kind: Kind, suffix: &str) -> Key {
        Key::new(kind, &self.key.namespace, &names::join(&self.key.name, suffix))
    }

    pub fn services(&self) -> [Key; 2] {
        ["", server::NODES_SERVICE].map(|suffix| self.part(Kind::Service, suffix))
    }

    pub fn config_map(&self) -> Key {
        self.part(Kind::ConfigMap, &names::join(server::COMPONENT, server::CONFIG))
    }

    pub fn pods_and_claims(&self) -> Vec<Key> {
        self.claims.iter().map(AnyObject::key).chain(self.pods.iter().map(AnyObject::key)).collect()
    }

    /// The pods that Ashlar has made.
    pub fn pods_with_agent(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| pod.spec.as_ref().is_some_and(runs_agent))
    }

    /// The image that Ashlar runs, or would run.
    pub fn own_image(&self) -> Option<&str> {
        image_of(self.instance_set.as_ref()?.spec.template.spec.as_ref()?)
    }

    /// The record of the broker, if its spec has not changed since.
    pub fn unchanged_before(&self) -> Option<&Before> {
        self.before.as_ref().filter(|before| self.spec.as_ref() == Ok(&before.spec))
    }
}

pub fn image_of(pod: &PodSpec) -> Option<&str> {
    pod.containers.iter().find(|container| container.name == server::CONTAINER)?.image.as_deref()
}

fn runs_agent(pod: &PodSpec) -> bool {
    pod.containers.iter().flat_map(|container| container.command.iter().flatten()).any(|word| word == AGENT_PATH)
}

fn absent_if_unknown<T>(result: kube::Result<Option<T>>) -> Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        result => result.map_err(explain),
    }
}
