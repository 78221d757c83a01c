//! The least that Clusters can cost: a client that creates what Ashlar ended with, and writes each status once.

use std::time::Instant;

use anyhow::{Context, Result};
use ashlar_planner::{Key, Kind};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::fleet::{self, Cost};
use crate::rig::{
    Rig,
    board::Board,
    contestant::ASHLAR,
    kubelet::Kubelet,
    plane::Plane,
    server::{NAMESPACE, Server, WIDTH},
};

/// Owners come before what they own, and an account before its pods.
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
pub struct Pattern(Vec<Piece>);

struct Piece {
    kind: Kind,
    uid: String,
    object: String,
    /// For the operator's own kinds.
    status: Option<String>,
}

impl Pattern {
    pub async fn of_first(server: &Server) -> Result<Self> {
        let mut pieces = Vec::new();
        for kind in KINDS {
            let is_its = |object: &Value| object["metadata"]["name"].to_string().contains(&fleet::name(0));
            for mut object in server.list(kind).await?.into_iter().filter(is_its) {
                let uid = object["metadata"]["uid"].as_str().context("an object has no UID")?.into();
                let status = object.as_object_mut().and_then(|fields| fields.remove("status"));
                let metadata = object["metadata"].as_object_mut().context("an object has no metadata")?;
                metadata.retain(|name, _| !matches!(name.as_str(), "uid" | "resourceVersion" | "managedFields"));
                if kind == Kind::Service && object["spec"]["clusterIP"] != "None" {
                    (object["spec"]["clusterIP"], object["spec"]["clusterIPs"]) = Default::default();
                }
                let status = status.filter(|_| kind.is_planned()).map(|status| status.to_string());
                pieces.push(Piece { kind, uid, object: object.to_string(), status });
            }
        }
        Ok(Self(pieces))
    }

    async fn copy(&self, admin: &Server, client: &Server, number: usize) -> Result<()> {
        let (namespace, field) = (fleet::namespace(number), |name: &str| format!(r#""namespace":"{name}""#));
        let mut words = vec![(fleet::name(0), fleet::name(number)), (field(NAMESPACE), field(&namespace))];
        let mut statuses = Vec::new();
        for Piece { kind, uid, object, status } in &self.0 {
            let adapt = |text: &String| {
                serde_json::from_str::<Value>(
                    &words.iter().fold(text.clone(), |text, (old, new)| text.replace(old, new)),
                )
            };
            // As for every contestant, the Cluster itself is the user's request.
            let made = if *kind == Kind::Cluster { admin } else { client }.create(&adapt(object)?).await?;
            let text = |field: &str| made["metadata"][field].as_str().unwrap_or_default().to_owned();
            let key = Key::new(*kind, &namespace, &text("name"));
            statuses.extend(status.as_ref().map(adapt).transpose()?.map(|status| (key, status)));
            words.push((uid.clone(), text("uid")));
        }
        for (key, status) in statuses.iter().rev() {
            client.set_status(key, status).await?;
        }
        Ok(())
    }
}

pub async fn measure(rig: &Rig, pattern: &Pattern, count: usize) -> Result<Cost> {
    let mut plane = Plane::start(rig, ASHLAR).await?;
    let client = plane.contestant().await?;
    let board = Board::watch(&plane.admin, Kind::Cluster);
    let mut kubelet = Kubelet::start(&plane.admin);
    fleet::make_namespaces(&plane.admin, count).await?;
    plane.audit.take_all().await?;
    let server = plane.api_server.pid();
    let start = Instant::now();
    let before = server.cpu_seconds()?;
    let copies = stream::iter(0..count).map(|number| pattern.copy(&plane.admin, &client, number));
    copies.buffer_unordered(WIDTH).try_collect::<()>().await?;
    board.until(|states| states.ready.len() == count).await?;
    let marks = pattern.0.iter().filter(|it| matches!(it.kind, Kind::Pod | Kind::PersistentVolumeClaim)).count();
    let marked = kubelet.marked.wait_for(|marked| *marked == marks * count);
    tokio::time::timeout(std::time::Duration::from_secs(180), marked).await?.map(drop)?;
    Ok(Cost {
        seconds: start.elapsed().as_secs_f64(),
        server_cpu: server.cpu_seconds()? - before,
        times: board.times(start),
        requests: plane.audit.take_all().await?,
        cpu: 0.0,
        peak_mebibytes: 0.0,
    })
}
