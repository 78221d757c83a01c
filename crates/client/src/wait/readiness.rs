//! Judges from an object's status whether it is ready, and if not, why.

use ashlar_planner::{Kind, Readiness, registry};
use kube::api::GroupVersionKind;
use serde_json::Value;

/// After this many restarts, a container that is not ready counts as failing.
const CRASHES: u64 = 2;

/// How an object of some kind shows that it is ready.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sign {
    /// A kind that Ashlar serves, as its controller declares.
    Own(Readiness),
    /// A Deployment or a StatefulSet.
    Rollout,
    Pod,
    Job,
}

#[derive(Debug, PartialEq)]
pub struct Unready {
    pub reason: String,
    pub remedy: Option<String>,
    /// Waiting alone is unlikely to help.
    pub has_failed: bool,
}

impl Unready {
    pub fn pending(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), remedy: None, has_failed: false }
    }

    pub fn failed(reason: impl Into<String>) -> Self {
        Self { has_failed: true, ..Self::pending(reason) }
    }
}

impl Sign {
    /// `None` for kinds that are ready as soon as they exist.
    pub fn of(kind: &GroupVersionKind) -> Option<Self> {
        let own = Kind::of_manifest(&kind.api_version(), &kind.kind);
        if let Some(resource) = own.and_then(|own| registry().get(own).custom_resource.as_ref()) {
            return (resource.readiness != Readiness::Exists).then_some(Self::Own(resource.readiness));
        }
        Some(match (kind.group.as_str(), kind.kind.as_str()) {
            ("apps", "Deployment" | "StatefulSet") => Self::Rollout,
            ("batch", "Job") => Self::Job,
            ("", "Pod") => Self::Pod,
            _ => return None,
        })
    }

    /// The label selector of the object's pods.
    pub fn pods(self, object: &Value) -> Option<String> {
        let name = text(&object["metadata"]["name"]);
        match self {
            Self::Own(Readiness::Running) if object["kind"] == "Cluster" => {
                Some(format!("app.kubernetes.io/instance={name},workloads.kubeblocks.io/instance"))
            }
            Self::Own(Readiness::Running) | Self::Own(Readiness::ReadyWithPods) => {
                Some(format!("workloads.kubeblocks.io/instance={name}"))
            }
            Self::Rollout => {
                let labels = object["spec"]["selector"]["matchLabels"].as_object()?.iter();
                Some(labels.map(|(key, value)| format!("{key}={}", text(value))).collect::<Vec<_>>().join(","))
            }
            Self::Own(_) | Self::Pod | Self::Job => None,
        }
    }

    /// The operator's word lags behind its pods, so they must agree.
    pub fn judge(self, object: &Value, pods: &[Value]) -> Result<(), Unready> {
        let status = &object["status"];
        if !object["metadata"]["deletionTimestamp"].is_null() {
            let cause = first_wait(object).map(|wait| format!(": {}", wait.reason)).unwrap_or_default();
            return Err(Unready::pending(format!("it is being deleted{cause}")));
        }
        let is_current = status["observedGeneration"] == object["metadata"]["generation"];
        let phase = text(&status["phase"]);
        let pods_are_ready = || pods.iter().try_for_each(judge_pod);
        match self {
            Self::Pod => judge_pod(object),
            Self::Job => match (condition(object, "Complete"), condition(object, "Failed")) {
                (Some(_), _) => Ok(()),
                (_, Some(failure)) => Err(Unready::failed(text(&failure["message"]))),
                _ => Err(Unready::pending("it has not completed")),
            },
            Self::Rollout => {
                let is_leaving = |pod: &&Value| !pod["metadata"]["deletionTimestamp"].is_null();
                pods.iter().filter(|pod| !is_leaving(pod)).try_for_each(judge_pod)?;
                judge_rollout(object, is_current)
            }
            Self::Own(Readiness::Running) if is_current && matches!(phase, "Running" | "Stopped") => pods_are_ready(),
            Self::Own(Readiness::ReadyWithPods) if is_current && condition(object, "Ready").is_some() => {
                pods_are_ready()
            }
            Self::Own(Readiness::Succeeded) if phase == "Succeed" => Ok(()),
            Self::Own(Readiness::Succeeded) if !status["completionTimestamp"].is_null() => {
                Err(Unready::failed(format!("{phase}: {}", text(&status["message"]))))
            }
            Self::Own(Readiness::Finished) if is_current && phase == "Finished" => Ok(()),
            Self::Own(Readiness::Finished) if is_current && phase.contains("Failed") => {
                Err(Unready::failed(format!("{phase}: {}", text(&status["message"]))))
            }
            Self::Own(Readiness::ReadyOrFailed) if condition(object, "Ready").is_some() => Ok(()),
            Self::Own(Readiness::ReadyOrFailed) if phase == "Failed" => {
                Err(Unready::failed(format!("{phase}: {}", text(&status["message"]))))
            }
            Self::Own(Readiness::Ready) if is_current && condition(object, "Ready").is_some() => Ok(()),
            Self::Own(Readiness::Available) if is_current && phase == "Available" => Ok(()),
            Self::Own(Readiness::Available) if is_current => {
                Err(Unready::failed(format!("{phase}: {}", text(&status["message"]))))
            }
            _ => Err(match first_wait(object) {
                Some(wait) => {
                    Unready { has_failed: is_current && (phase == "Failed" || status["state"] == "Error"), ..wait }
                }
                None if is_current => Unready::pending(phase),
                None => Unready::pending("the operator has not acted on it yet"),
            }),
        }
    }
}

/// The operator lists the deepest cause first.
fn first_wait(object: &Value) -> Option<Unready> {
    let wait = object["status"]["waits"].get(0)?;
    let phase = object["status"]["phase"].as_str().map(|phase| format!("{phase}: ")).unwrap_or_default();
    let remedy = wait["remedy"].as_str().filter(|remedy| !remedy.is_empty()).map(str::to_owned);
    let kind = text(&wait["object"]["kind"]);
    let name = text(&wait["object"]["name"]);
    Some(Unready { remedy, ..Unready::pending(format!("{phase}{kind} {name}: {}", text(&wait["message"]))) })
}

fn judge_rollout(object: &Value, is_current: bool) -> Result<(), Unready> {
    let count = |key: &str| object["status"][key].as_u64().unwrap_or(0);
    let wanted = object["spec"]["replicas"].as_u64().unwrap_or(1);
    if is_current && ["replicas", "updatedReplicas", "readyReplicas"].iter().all(|key| count(key) == wanted) {
        return Ok(());
    }
    Err(Unready::pending(match condition(object, "ReplicaFailure") {
        Some(failure) => text(&failure["message"]).to_owned(),
        None => format!(
            "{} of {wanted} pods are up to date and ready",
            count("updatedReplicas").min(count("readyReplicas"))
        ),
    }))
}

fn judge_pod(pod: &Value) -> Result<(), Unready> {
    let name = text(&pod["metadata"]["name"]);
    let status = &pod["status"];
    if status["phase"] == "Succeeded" {
        return Ok(());
    }
    if condition(pod, "Ready").is_some() && pod["metadata"]["deletionTimestamp"].is_null() {
        return Ok(());
    }
    for container in items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"])) {
        let waiting = &container["state"]["waiting"];
        let ends = ["state", "lastState"].map(|key| &container[key]["terminated"]);
        // A stop of the sandbox ends containers for an unknown reason, which says nothing against them.
        let end = ends.into_iter().find(|end| !end.is_null() && end["reason"] != "Unknown");
        if let Some(end) =
            end.filter(|_| container["restartCount"].as_u64() >= Some(CRASHES) && container["ready"] != true)
        {
            let code = &end["exitCode"];
            let last_words = text(&end["message"]).lines().last();
            let last_words = last_words.unwrap_or(text(&end["reason"]));
            return Err(Unready::failed(format!("the pod {name} keeps exiting with code {code}: {last_words}")));
        }
        if let Some(message) = waiting["message"].as_str().filter(|_| waiting["reason"] != "CrashLoopBackOff") {
            return Err(Unready::pending(format!("the pod {name} cannot start: {message}")));
        }
    }
    let unscheduled = items(&status["conditions"]).find(|c| c["type"] == "PodScheduled" && c["status"] == "False");
    Err(match unscheduled {
        Some(cause) => Unready::pending(format!("the pod {name} has no node: {}", text(&cause["message"]))),
        None if status["phase"] == "Failed" => Unready::failed(format!("the pod {name} has failed")),
        None => Unready::pending(format!("the pod {name} is not ready")),
    })
}

/// What the user should know although the object is ready.
pub fn notices(object: &Value) -> impl Iterator<Item = &str> {
    ["Notice", "FieldsIgnored"].into_iter().filter_map(|kind| condition(object, kind)?["message"].as_str())
}

pub fn images(pod: &Value) -> impl Iterator<Item = &str> {
    let containers = items(&pod["spec"]["initContainers"]).chain(items(&pod["spec"]["containers"]));
    containers.filter_map(|container| container["image"].as_str())
}

/// The condition, if it holds.
fn condition<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).find(|condition| condition["type"] == kind && condition["status"] == "True")
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn cluster(generation: u32, status: Value) -> Value {
        json!({"kind": "Cluster", "metadata": {"name": "c", "generation": generation}, "status": status})
    }

    #[test]
    fn running_counts_only_at_the_current_generation() {
        let status = json!({"phase": "Running", "observedGeneration": 1});
        assert_eq!(Sign::Own(Readiness::Running).judge(&cluster(1, status.clone()), &[]), Ok(()));
        assert!(Sign::Own(Readiness::Running).judge(&cluster(2, status), &[]).is_err());
    }

    #[test]
    fn running_is_not_believed_while_a_pod_is_not_ready() {
        let running = cluster(1, json!({"phase": "Running", "observedGeneration": 1}));
        let pod =
            |ready| json!({"metadata": {"name": "p"}, "status": {"conditions": [{"type": "Ready", "status": ready}]}});
        assert_eq!(
            Sign::Own(Readiness::Running).judge(&running, &[pod("False")]),
            Err(Unready::pending("the pod p is not ready"))
        );
        assert_eq!(Sign::Own(Readiness::Running).judge(&running, &[pod("True")]), Ok(()));
    }

    #[test]
    fn a_pod_that_keeps_exiting_has_failed_unless_the_sandbox_stopped_it() {
        let judge = |reason| {
            let end = json!({"terminated": {"exitCode": 3, "reason": reason, "message": "starting\nbad flag"}});
            let status = json!({"containerStatuses": [{"restartCount": 4, "ready": false, "lastState": end}]});
            Sign::Pod.judge(&json!({"metadata": {"name": "p"}, "status": status}), &[])
        };
        assert_eq!(judge("Error"), Err(Unready::failed("the pod p keeps exiting with code 3: bad flag")));
        assert_eq!(judge("Unknown"), Err(Unready::pending("the pod p is not ready")));
    }

    #[test]
    fn the_deepest_wait_is_the_reason() {
        let waits = json!([
            {"object": {"kind": "Secret", "name": "s"}, "message": "absent", "remedy": "create it"},
            {"message": "no pod"},
        ]);
        let creating = cluster(1, json!({"phase": "Creating", "observedGeneration": 1, "waits": waits}));
        let expected = Unready { remedy: Some("create it".into()), ..Unready::pending("Creating: Secret s: absent") };
        assert_eq!(Sign::Own(Readiness::Running).judge(&creating, &[]), Err(expected));
    }

    #[test]
    fn a_rollout_is_not_done_while_an_old_pod_serves() {
        let deployment = |replicas| {
            let status =
                json!({"observedGeneration": 2, "replicas": replicas, "updatedReplicas": 1, "readyReplicas": 1});
            json!({"metadata": {"generation": 2}, "spec": {"replicas": 1}, "status": status})
        };
        assert!(Sign::Rollout.judge(&deployment(2), &[]).is_err());
        assert_eq!(Sign::Rollout.judge(&deployment(1), &[]), Ok(()));
    }
}
