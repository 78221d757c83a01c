//! Why a pod does not run, read from its status.

use ashlar_api::{Reason, Wait};
use ashlar_kinds::AnyObject;
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod};

use crate::pods;

/// What keeps a pod of no InstanceSet, such as a worker, from running.
pub fn pod_failure(pod: &Pod) -> Option<Wait> {
    let refusal = pods::condition(pod, "PodScheduled").and_then(|condition| condition.message.as_deref());
    let refusal = refusal.map(|message| pod.key().wait(Reason::Unschedulable, message));
    refusal.or_else(|| pods::statuses(pod).find_map(|status| container_failure(pod, status)))
}

/// Why a container keeps crashing or cannot start. None while it may still be starting normally.
pub fn container_failure(pod: &Pod, status: &ContainerStatus) -> Option<Wait> {
    let key = pod.key();
    let name = &status.name;
    let state = status.state.as_ref()?;
    let last_end = status.last_state.as_ref().and_then(|state| state.terminated.as_ref());
    let crash = |end: &ContainerStateTerminated| {
        if end.reason.as_deref() == Some("OOMKilled") {
            let wait = key.wait(Reason::OutOfMemory, format!("container {name} ran out of memory"));
            return wait.with_remedy("Raise the memory limit.");
        }
        let output = end.message.as_deref().map(|message| format!(": {}", message.trim())).unwrap_or_default();
        key.wait(Reason::CrashLooping, format!("container {name} exits with code {}{output}", end.exit_code))
            .with_remedy(format!("See `kubectl logs -n {} {} -c {name} --previous`.", pod.namespace(), pod.name()))
    };
    let Some(waiting) = &state.waiting else {
        // Between two crashes a container runs for a moment, and is still the same problem.
        let is_looping = status.restart_count + i32::from(state.terminated.is_some()) >= 2 && !status.ready;
        // A node that restarts ends its containers for an unknown reason.
        let end = state
            .terminated
            .as_ref()
            .or(last_end)
            .filter(|end| end.exit_code != 0 && end.reason.as_deref() != Some("Unknown"));
        let lifetime_seconds = |end: &&ContainerStateTerminated| {
            Some(end.finished_at.as_ref()?.0.as_second() - end.started_at.as_ref()?.0.as_second())
        };
        let is_recent = |end: &&ContainerStateTerminated| {
            end.finished_at.as_ref().is_some_and(|time| time.0 > pods::readiness_since(pod))
        };
        return end
            .filter(|end| is_looping && is_recent(end) && lifetime_seconds(end).is_some_and(|seconds| seconds < 60))
            .map(crash);
    };
    let message = waiting.message.as_deref().unwrap_or_default();
    match waiting.reason.as_deref()? {
        reason if pods::PULL_FAILURES.contains(&reason) => {
            // The kubelet alternates between the cause and the cause with a prefix.
            let cause = message.rsplit("ErrImagePull: ").next().unwrap_or(message);
            let wait = key.wait(Reason::ImagePullFailed, format!("image {} cannot be pulled: {cause}", status.image));
            Some(wait.with_remedy("Correct the image's name, or give the node access to it."))
        }
        "CrashLoopBackOff" | "RunContainerError" => last_end.map(crash),
        "ContainerCreating" | "PodInitializing" => None,
        _ if message.is_empty() => None,
        _ => Some(key.wait(Reason::PodFailed, format!("container {name} cannot start: {message}"))),
    }
}
