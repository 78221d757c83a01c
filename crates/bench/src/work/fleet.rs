//! A control plane with an operator, ready for Clusters.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ashlar_api::ComponentDefinition;
use ashlar_planner::Kind;
use kube::Api;
use serde_json::{Value, json};

use crate::rig::{
    Rig,
    audit::Requests,
    board::Board,
    contestant::Contestant,
    eventually,
    kubelet::Kubelet,
    plane::Plane,
    process::Process,
    server::{NAMESPACE, Server},
};

pub const PROBED: &str = include_str!("probed.yaml");
/// The operator needs one to make pods that have an agent. Nothing pulls it.
pub const WITH_AGENTS: Contestant = Contestant::Ashlar(&["--agent-image=ashlar"]);

/// What a namespace costs Kubernetes' controller manager grows faster than its size, and would hide what is measured.
const PER_NAMESPACE: usize = 300;

pub struct Fleet {
    pub operator: Process,
    pub clusters: Board,
    _kubelet: Kubelet,
    pub plane: Plane,
}

/// What it took until all were ready. Requests and the operator's costs are counted until it has fallen quiet.
pub struct Cost {
    pub times: Vec<Duration>,
    pub seconds: f64,
    pub requests: Requests,
    pub server_cpu: f64,
    pub cpu: f64,
    pub peak_mebibytes: f64,
}

impl Fleet {
    pub async fn start(rig: &Rig, contestant: Contestant<'_>) -> Result<Self> {
        let mut plane = Plane::start(rig, contestant).await?;
        let operator = contestant.start(rig, &plane).await?;
        define(&plane.admin, include_str!("definitions.yaml"), "store").await?;
        let clusters = Board::watch(&plane.admin, Kind::Cluster);
        let _kubelet = Kubelet::start(&plane.admin);
        plane.audit.take_all().await?;
        Ok(Self { operator, clusters, _kubelet, plane })
    }

    /// Creates Clusters of three replicas.
    pub async fn grow(&mut self, count: usize) -> Result<Cost> {
        make_namespaces(&self.plane.admin, count).await?;
        let clusters = (0..count).map(|number| {
            let mut object = cluster(&name(number), member("store", 3));
            object["metadata"]["namespace"] = namespace(number).into();
            object
        });
        create(&mut self.plane, &self.operator, &self.clusters, clusters.collect()).await
    }

    /// Creates one, and returns the seconds until it runs.
    pub async fn add(&self, name: &str) -> Result<f64> {
        let start = Instant::now();
        self.plane.admin.create(&cluster(name, member("store", 3))).await?;
        self.clusters.until_ready(name).await?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// Returns the seconds until the new operator's caches are filled.
    pub async fn restart(&mut self, rig: &Rig, contestant: Contestant<'_>) -> Result<f64> {
        self.operator.stop();
        let start = Instant::now();
        self.operator = contestant.start(rig, &self.plane).await?;
        Ok(start.elapsed().as_secs_f64())
    }
}

/// Creates the objects, which are the board's first.
pub async fn create(plane: &mut Plane, operator: &Process, board: &Board, objects: Vec<Value>) -> Result<Cost> {
    let server = plane.api_server.pid();
    let operator = operator.pid();
    let count = objects.len();
    let start = Instant::now();
    let server_before = server.cpu_seconds()?;
    let before = operator.cpu_seconds()?;
    plane.admin.create_all(objects.into_iter()).await?;
    board.until(|states| states.ready.len() == count).await?;
    Ok(Cost {
        seconds: start.elapsed().as_secs_f64(),
        server_cpu: server.cpu_seconds()? - server_before,
        times: board.times(start),
        requests: plane.audit.take_all().await?,
        cpu: operator.cpu_seconds()? - before,
        peak_mebibytes: operator.peak_mebibytes()?,
    })
}

/// Returns once the operator has accepted the ComponentDefinition of this name.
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

/// Those that so many Clusters need.
pub async fn make_namespaces(server: &Server, count: usize) -> Result<()> {
    let object = |number| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace(number)}});
    server.create_all((PER_NAMESPACE..count).step_by(PER_NAMESPACE).map(object)).await
}

pub fn member(definition: &str, replicas: usize) -> Value {
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    let claims = Vec::from_iter((definition == "store").then(|| json!({"name": "data", "spec": claim})));
    json!({"name": "store", "componentDef": definition, "replicas": replicas, "volumeClaimTemplates": claims})
}

pub fn cluster(name: &str, member: Value) -> Value {
    json!({
        "apiVersion": "apps.kubeblocks.io/v1",
        "kind": "Cluster",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {"terminationPolicy": "Delete", "componentSpecs": [member]},
    })
}
