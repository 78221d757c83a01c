//! The scheduler and the kubelet, for which every image works. A pod fits unless it is larger than every node.

use ashlar_config::quantity::thousandths;
use ashlar_planner::{Key, Kind};
use serde_json::{Value, json};

use crate::{
    Server,
    objects::{claims, is_ready, is_terminating, items, text},
    server::UID_PREFIX,
};

/// A pod takes one step: from pending to running, from running to ready, or from terminating to gone.
pub fn step(server: &mut Server, key: &Key) {
    let Some(pod) = server.get(key) else { return };
    // The model does not start a pod that was copied from a real cluster, since it cannot know what holds that pod up.
    let is_own = text(&pod["metadata"]["uid"]).starts_with(UID_PREFIX);
    if is_terminating(pod) {
        server.edit(key, |pod| pod["metadata"]["deletionGracePeriodSeconds"] = 0.into());
    } else if pod["status"]["phase"] == "Failed" {
        // A pod that has ended never starts again.
    } else if !pod["status"]["resize"].is_null() {
        set_status(server, key, false);
    } else if is_own && pod["spec"]["nodeName"].is_null() {
        let claims = claims(key, pod);
        if let Some(message) = unschedulable(server, pod) {
            let unscheduled =
                json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message});
            server.edit(key, |pod| pod["status"] = json!({"phase": "Pending", "conditions": [unscheduled]}));
        } else if claims.iter().all(|claim| server.get(claim).is_some_and(|claim| !is_terminating(claim))) {
            claims.iter().for_each(|claim| _ = server.edit(claim, bind));
            set_status(server, key, false);
        }
    } else if !is_ready(pod) && pod["status"]["podIP"] == ADDRESS {
        set_status(server, key, true);
    } else if is_own && !is_ready(pod) {
        set_status(server, key, false);
    } else {
        claims(key, pod).iter().for_each(|claim| _ = server.edit(claim, bind));
    }
}

/// Why even an empty node could not take the pod. Only nodes that were copied from a real cluster have a size.
fn unschedulable(server: &Server, pod: &Value) -> Option<String> {
    ["memory", "cpu"].into_iter().find_map(|name| {
        let sizes = server.list(Kind::Node).map(|(_, node)| text(&node["status"]["allocatable"][name]));
        let (largest, size) = sizes.filter_map(|size| Some((thousandths(size)?, size))).max()?;
        let request = |container: &Value| {
            let resources = &container["resources"];
            thousandths(resources["requests"][name].as_str().or(resources["limits"][name].as_str())?)
        };
        let needed = items(&pod["spec"]["containers"]).filter_map(request).fold(0, u128::saturating_add);
        (needed > largest).then(|| format!("it asks for more {name} than any node has; the largest has {size}"))
    })
}

/// Treats a pod from a real cluster as one that the model has started, unless its status shows a problem.
pub fn assume_starting(server: &mut Server, key: &Key) {
    let Some(pod) = server.get(key).filter(|pod| !is_ready(pod) && !is_terminating(pod)) else { return };
    let status = &pod["status"];
    let is_starting = |container: &Value| {
        ["", "ContainerCreating", "PodInitializing"].contains(&text(&container["state"]["waiting"]["reason"]))
    };
    if items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"])).all(is_starting)
        && items(&status["conditions"]).all(|condition| condition["reason"] != "Unschedulable")
        && status["phase"] != "Failed"
    {
        set_status(server, key, false);
    }
}

/// Puts the pod's first container into `CrashLoopBackOff`.
pub fn crash(server: &mut Server, key: &Key) {
    server.edit(key, |pod| {
        let first = &mut pod["status"]["containerStatuses"][0];
        first["state"] = json!({"waiting": {"reason": "CrashLoopBackOff"}});
        first["lastState"] = json!({"terminated": {"exitCode": 1, "message": "it cannot start"}});
    });
}

/// The address of every pod that the model has started.
const ADDRESS: &str = "192.0.2.2";

fn bind(claim: &mut Value) {
    claim["status"] = json!({"phase": "Bound", "capacity": claim["spec"]["resources"]["requests"]});
}

fn set_status(server: &mut Server, key: &Key, is_ready: bool) {
    let now = server.timestamp();
    let version = server.version();
    server.edit(key, |pod| {
        let status = |container: &Value| {
            let id = format!("model://{}/{version}", text(&container["name"]));
            let state = json!({"running": {}});
            json!({"name": container["name"], "image": container["image"], "imageID": "", "containerID": id, "ready": is_ready, "restartCount": 0, "state": state})
        };
        let started = pod["status"].get("startTime").unwrap_or(&now);
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": now});
        let containers: Vec<Value> = items(&pod["spec"]["containers"]).map(status).collect();
        pod["status"] = json!({"phase": "Running", "podIP": ADDRESS, "startTime": started, "conditions": [ready], "containerStatuses": containers});
        if pod["spec"]["nodeName"].is_null() {
            pod["spec"]["nodeName"] = "model".into();
        }
    });
}
