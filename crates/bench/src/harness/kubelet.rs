//! Replaces nodes and storage: marks each new pod as ready and each new PVC as bound, with one write.

use std::{collections::HashSet, future::ready, net::Ipv4Addr};

use ashlar_planner::{Key, Kind};
use futures::{StreamExt, future::join};
use kube::{
    ResourceExt,
    core::DynamicObject,
    runtime::{WatchStreamExt, watcher::watcher},
};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::server::{CONCURRENCY, Server};

/// The pods of a Cluster whose name has this prefix are never marked as ready.
pub const NEVER_STARTS: &str = "never-starts";

pub struct Kubelet {
    /// How many pods and PVCs have been marked.
    pub marked: watch::Receiver<usize>,
    _task: AbortOnDropHandle<((), ())>,
}

impl Kubelet {
    pub fn start(server: &Server) -> Self {
        let (count, marked) = watch::channel(0);
        let pods = mark(server.clone(), Kind::Pod, count.clone(), |pod| running(&pod.data["spec"]));
        let claims = mark(server.clone(), Kind::PersistentVolumeClaim, count, |claim| {
            let spec = &claim.data["spec"];
            json!({"phase": "Bound", "accessModes": spec["accessModes"], "capacity": spec["resources"]["requests"]})
        });
        Self { marked, _task: AbortOnDropHandle::new(tokio::spawn(join(pods, claims))) }
    }
}

async fn mark(server: Server, kind: Kind, count: watch::Sender<usize>, status: fn(&DynamicObject) -> Value) {
    let mut seen = HashSet::new();
    let objects = watcher(server.everywhere(kind), Default::default()).default_backoff().applied_objects();
    let new = objects.filter_map(|object| {
        ready(object.ok().filter(|object| seen.insert(object.uid()) && !object.name_any().starts_with(NEVER_STARTS)))
    });
    let server = &server;
    let count = &count;
    new.for_each_concurrent(2 * CONCURRENCY, |object| async move {
        let key = Key::new(kind, &object.namespace().unwrap_or_default(), &object.name_any());
        match server.set_status(&key, &status(&object)).await {
            Ok(()) => count.send_modify(|count| *count += 1),
            Err(error) => eprintln!("cannot mark {key}: {error}"),
        }
    })
    .await
}

fn running(spec: &Value) -> Value {
    let containers = spec["containers"].as_array().into_iter().flatten().map(|container| {
        json!({
            "name": container["name"], "image": container["image"], "imageID": container["image"], "restartCount": 0,
            "containerID": "bench://1", "ready": true, "started": true, "state": {"running": {"startedAt": now()}},
        })
    });
    json!({"phase": "Running", "conditions": readiness(true)["conditions"], "containerStatuses": Vec::from_iter(containers)})
}

/// Returns a status patch that sets a pod's Ready condition.
pub fn readiness(is_ready: bool) -> Value {
    let status = if is_ready { "True" } else { "False" };
    json!({"conditions": [{"type": "Ready", "status": status, "lastTransitionTime": now()}]})
}

/// Returns a status patch that sets a pod's IP address.
pub fn address(address: Ipv4Addr) -> Value {
    json!({"podIP": address, "podIPs": [{"ip": address}]})
}

fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
