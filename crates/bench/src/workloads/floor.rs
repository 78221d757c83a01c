//! The least that Clusters can cost: a client creates the objects that Ashlar made, and writes each status once.

use std::time::Instant;

use anyhow::{Context, Result};
use ashlar_planner::{Key, Kind};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::fleet::{self, Cost};
use crate::harness::{
    Harness,
    control_plane::ControlPlane,
    kubelet::Kubelet,
    operator::ASHLAR,
    server::{CONCURRENCY, NAMESPACE, Server},
    tracker::Tracker,
};

/// In the order of creation: owners come before what they own, and a ServiceAccount before its pods.
const KINDS: [Kind; 10] = [
    Kind::Cluster,
    Kind::Component,
    Kind::ServiceAccount,
    Kind::Secret,
    Kind::ConfigMap,
    Kind::InstanceSet,
    Kind::Service,
    Kind::PodDisruptionBudget,
    Kind::PersistentVolumeClaim,
    Kind::Pod,
];

/// The objects of the fleet's first Cluster.
pub struct Pattern(Vec<Template>);

struct Template {
    kind: Kind,
    uid: String,
    object: String,
    /// Set for the kinds whose status the operator writes.
    status: Option<String>,
}

impl Pattern {
    pub async fn of_first(server: &Server) -> Result<Self> {
        let mut templates = Vec::new();
        for kind in KINDS {
            let is_of_first = |object: &Value| object["metadata"]["name"].to_string().contains(&fleet::name(0));
            for mut object in server.list(kind).await?.into_iter().filter(is_of_first) {
                let uid = object["metadata"]["uid"].as_str().context("an object has no UID")?.into();
                let status = object.as_object_mut().and_then(|fields| fields.remove("status"));
                let metadata = object["metadata"].as_object_mut().context("an object has no metadata")?;
                metadata.retain(|name, _| !matches!(name.as_str(), "uid" | "resourceVersion" | "managedFields"));
                if kind == Kind::Service && object["spec"]["clusterIP"] != "None" {
                    object["spec"]["clusterIP"] = Value::Null;
                    object["spec"]["clusterIPs"] = Value::Null;
                }
                let status = status.filter(|_| ashlar_planner::is_served(kind)).map(|status| status.to_string());
                templates.push(Template { kind, uid, object: object.to_string(), status });
            }
        }
        Ok(Self(templates))
    }

    async fn copy(&self, admin: &Server, client: &Server, number: usize) -> Result<()> {
        let namespace = fleet::namespace(number);
        let field = |name: &str| format!(r#""namespace":"{name}""#);
        let mut replacements = vec![(fleet::name(0), fleet::name(number)), (field(NAMESPACE), field(&namespace))];
        let mut statuses = Vec::new();
        for Template { kind, uid, object, status } in &self.0 {
            let adapt = |text: &String| {
                serde_json::from_str::<Value>(
                    &replacements.iter().fold(text.clone(), |text, (old, new)| text.replace(old, new)),
                )
            };
            // As with the operators, the Cluster itself is the user's request, and is not counted.
            let made = if *kind == Kind::Cluster { admin } else { client }.create(&adapt(object)?).await?;
            let text = |field: &str| made["metadata"][field].as_str().unwrap_or_default().to_owned();
            let key = Key::new(*kind, &namespace, &text("name"));
            if let Some(status) = status {
                statuses.push((key, adapt(status)?));
            }
            replacements.push((uid.clone(), text("uid")));
        }
        for (key, status) in statuses.iter().rev() {
            client.set_status(key, status).await?;
        }
        Ok(())
    }
}

pub async fn measure(harness: &Harness, pattern: &Pattern, count: usize) -> Result<Cost> {
    let mut plane = ControlPlane::start(harness, ASHLAR).await?;
    let client = plane.audited_client().await?;
    let tracker = Tracker::watch(&plane.admin, Kind::Cluster);
    let mut kubelet = Kubelet::start(&plane.admin);
    fleet::make_namespaces(&plane.admin, count).await?;
    plane.audit.take_when_idle().await?;
    let server = plane.api_server.pid();
    let start = Instant::now();
    let before = server.cpu_seconds()?;
    let copies = stream::iter(0..count).map(|number| pattern.copy(&plane.admin, &client, number));
    copies.buffer_unordered(CONCURRENCY).try_collect::<()>().await?;
    tracker.until(|states| states.ready.len() == count).await?;
    let marks =
        pattern.0.iter().filter(|template| matches!(template.kind, Kind::Pod | Kind::PersistentVolumeClaim)).count();
    let marked = kubelet.marked.wait_for(|marked| *marked == marks * count);
    tokio::time::timeout(std::time::Duration::from_secs(180), marked).await?.map(drop)?;
    Ok(Cost {
        seconds: start.elapsed().as_secs_f64(),
        server_cpu: server.cpu_seconds()? - before,
        times: tracker.times(start),
        requests: plane.audit.take_when_idle().await?,
        cpu: 0.0,
        peak_mebibytes: 0.0,
    })
}
