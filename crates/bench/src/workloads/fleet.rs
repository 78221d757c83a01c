//! A control plane with an operator, ready for Clusters.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ashlar_api::ComponentDefinition;
use ashlar_planner::Kind;
use kube::Api;
use serde_json::{Value, json};

use crate::harness::{
    Harness,
    audit::Requests,
    control_plane::ControlPlane,
    eventually,
    kubelet::Kubelet,
    operator::Operator,
    process::Process,
    server::{NAMESPACE, Server},
    tracker::Tracker,
};

pub const PROBED: &str = include_str!("probed.yaml");
/// The operator needs an agent image to make pods that have an agent. Nothing pulls this image.
pub const WITH_AGENTS: Operator = Operator::Ashlar(&["--agent-image=ashlar"]);

/// Clusters per namespace. The controller manager's cost for a namespace grows faster than the namespace's size, and
/// would hide what is measured.
const PER_NAMESPACE: usize = 300;

pub struct Fleet {
    pub operator: Process,
    pub clusters: Tracker,
    _kubelet: Kubelet,
    pub plane: ControlPlane,
}

/// The cost of making all objects ready. Requests and the operator's use are counted until the operator is idle.
pub struct Cost {
    pub times: Vec<Duration>,
    pub seconds: f64,
    pub requests: Requests,
    pub server_cpu: f64,
    pub cpu: f64,
    pub peak_mebibytes: f64,
}

impl Fleet {
    pub async fn start(harness: &Harness, under_test: Operator<'_>) -> Result<Self> {
        let mut plane = ControlPlane::start(harness, under_test).await?;
        let operator = under_test.start(harness, &plane).await?;
        define(&plane.admin, include_str!("definitions.yaml"), "store").await?;
        let clusters = Tracker::watch(&plane.admin, Kind::Cluster);
        let _kubelet = Kubelet::start(&plane.admin);
        plane.audit.take_when_idle().await?;
        Ok(Self { operator, clusters, _kubelet, plane })
    }

    /// Creates Clusters of three replicas.
    pub async fn grow(&mut self, count: usize) -> Result<Cost> {
        make_namespaces(&self.plane.admin, count).await?;
        let clusters = (0..count).map(|number| {
            let mut object = cluster(&name(number), component("store", 3));
            object["metadata"]["namespace"] = namespace(number).into();
            object
        });
        create(&mut self.plane, &self.operator, &self.clusters, clusters.collect()).await
    }

    /// Creates one Cluster, and returns the seconds until it is running.
    pub async fn add(&self, name: &str) -> Result<f64> {
        let start = Instant::now();
        self.plane.admin.create(&cluster(name, component("store", 3))).await?;
        self.clusters.until_ready(name).await?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// Returns the seconds until the new operator's caches are filled.
    pub async fn restart(&mut self, harness: &Harness, under_test: Operator<'_>) -> Result<f64> {
        self.operator.stop();
        let start = Instant::now();
        self.operator = under_test.start(harness, &self.plane).await?;
        Ok(start.elapsed().as_secs_f64())
    }
}

/// Creates the objects and waits until they are ready. The tracker must have no other objects.
pub async fn create(
    plane: &mut ControlPlane,
    operator: &Process,
    tracker: &Tracker,
    objects: Vec<Value>,
) -> Result<Cost> {
    let server = plane.api_server.pid();
    let operator = operator.pid();
    let count = objects.len();
    let start = Instant::now();
    let server_before = server.cpu_seconds()?;
    let before = operator.cpu_seconds()?;
    plane.admin.create_all(objects.into_iter()).await?;
    tracker.until(|states| states.ready.len() == count).await?;
    Ok(Cost {
        seconds: start.elapsed().as_secs_f64(),
        server_cpu: server.cpu_seconds()? - server_before,
        times: tracker.times(start),
        requests: plane.audit.take_when_idle().await?,
        cpu: operator.cpu_seconds()? - before,
        peak_mebibytes: operator.peak_mebibytes()?,
    })
}

/// Creates the documents, and waits until the operator has accepted the ComponentDefinition called `name`.
pub async fn define(server: &Server, documents: &str, name: &str) -> Result<()> {
    server.create_yaml(documents).await?;
    eventually("the definition", 120, || async {
        let status = Api::<ComponentDefinition>::all(server.0.clone()).get(name).await?.status;
        ensure!(json!(status)["phase"] == "Available", "its status is {status:?}");
        Ok(())
    })
    .await
}

pub fn name(number: usize) -> String {
    format!("c{number:05}")
}

pub fn namespace(number: usize) -> String {
    match number / PER_NAMESPACE {
        0 => NAMESPACE.into(),
        team => format!("team-{team}"),
    }
}

/// Creates the namespaces that `count` Clusters need.
pub async fn make_namespaces(server: &Server, count: usize) -> Result<()> {
    let object = |number| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace(number)}});
    server.create_all((PER_NAMESPACE..count).step_by(PER_NAMESPACE).map(object)).await
}

/// Returns an entry for a Cluster's `componentSpecs`.
pub fn component(definition: &str, replicas: usize) -> Value {
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claims = if definition == "store" { json!([{"name": "data", "spec": claim}]) } else { json!([]) };
    json!({"name": "store", "componentDef": definition, "replicas": replicas, "volumeClaimTemplates": claims})
}

pub fn cluster(name: &str, component: Value) -> Value {
    json!({
        "apiVersion": "apps.kubeblocks.io/v1",
        "kind": "Cluster",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {"terminationPolicy": "Delete", "componentSpecs": [component]},
    })
}
