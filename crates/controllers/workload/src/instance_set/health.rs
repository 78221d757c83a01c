//! How each pod is doing, and what it waits for.

use ashlar_api::{Reason, Wait};
use ashlar_kinds::AnyObject;
use ashlar_protocol::{ProbeResult, Report};
use ashlar_runtime::{Agent, Context};
use ashlar_shared::{deletion, pod_failure::container_failure, pods};
use k8s_openapi::api::core::v1::Pod;

use super::{Replica, Set, claims, inputs};

/// How long an agent may take to answer, as after a restart of the operator, before status says so.
const SILENCE_SECONDS: i64 = 15;
/// The same, once an attempt to reach it has failed.
const FAILURE_SECONDS: i64 = 4;
/// How long a pod may be unready before nothing waits for it to recover.
const UNREADY_TIMEOUT_SECONDS: i64 = 120;
/// How long past its grace period a pod may linger before its node is suspected.
const LINGER_SECONDS: i64 = 30;

#[derive(Default)]
pub struct Health {
    /// Ready, with a role if there are roles, and with nothing awaited by the engine.
    pub is_available: bool,
    /// The agent has not reported yet, so `is_available` is what the status said. No pod is disrupted on that
    /// assumption.
    pub is_assumed: bool,
    /// Not serving, and not about to.
    pub is_broken: bool,
    /// The pod's wait is a failure, such as a crash loop.
    pub has_failed: bool,
}

/// Sets each replica's health, and records a wait for each pod that is not available.
pub fn assess(ctx: &mut Context, set: &mut Set) {
    let all: Vec<Health> = set.replicas.iter().map(|replica| assess_one(ctx, set, replica)).collect();
    for (replica, health) in set.replicas.iter_mut().zip(all) {
        replica.health = health;
    }
}

fn assess_one(ctx: &mut Context, set: &Set, replica: &Replica) -> Health {
    let Some(pod) = replica.pod else { return Health::default() };
    let agent = ctx.agent(pod.uid());
    let report = agent.and_then(|agent| agent.report.as_ref());
    let has_agent = pods::action_port(pod).is_some();
    let is_silent = has_agent && report.is_none();
    let timeout = |agent: &Agent| if agent.error.is_empty() { SILENCE_SECONDS } else { FAILURE_SECONDS };
    let is_assumed = is_silent && !agent.is_some_and(|agent| ctx.has_elapsed(agent.silent_since, timeout(agent)));
    let key = pod.key();
    let min_ready = set.object.spec.min_ready_seconds.unwrap_or(0).into();

    let wait = if pod.is_terminating() {
        Some(lingering(ctx, pod))
    } else if (is_silent || !pods::is_ready(pod))
        && let Some(lost) = pods::lost_node(ctx, pod)
    {
        Some(lost)
    } else if let Some(obstacle) = obstacle(ctx, set, replica, pod) {
        Some(obstacle)
    } else if inputs::is_replacing(pod) {
        Some(key.wait(Reason::Updating, "its containers are being replaced"))
    } else if let Some(waiting) = report.and_then(|report| report.waiting.as_ref()) {
        Some(key.wait(Reason::EngineNotReady, &waiting.message).with_remedy(&waiting.remedy))
    } else if !pods::is_ready(pod) {
        Some(unready(pod))
    } else if is_assumed {
        let was_available = replica.record.is_some_and(|record| record.available);
        (!was_available).then(|| key.wait(Reason::PodStarting, "its agent has not reported yet"))
    } else if is_silent {
        let cause = agent.map_or("", |agent| &agent.error);
        let port = pods::action_port(pod).unwrap_or_default();
        let wait = key.wait(Reason::AgentUnreachable, format!("its agent does not answer: {cause}"));
        Some(wait.with_remedy(remedy_for_silence(cause, port)))
    } else if !set.object.spec.roles.is_empty() && replica.role.is_empty() && has_role_probe(set) {
        Some(key.wait(Reason::RoleUnknown, why_no_role(set, report)))
    } else if min_ready > 0 && !ctx.has_elapsed(pods::readiness_since(pod), min_ready) {
        Some(key.wait(Reason::PodStarting, "it has not been ready for minReadySeconds yet"))
    } else {
        None
    };

    let has_failed = wait.as_ref().is_some_and(|wait| wait.reason.is_failure());
    let cannot_start =
        wait.as_ref().is_some_and(|wait| matches!(wait.reason, Reason::Unschedulable | Reason::VolumeNotBound));
    let is_broken = !pods::is_ready(pod)
        && !pod.is_terminating()
        && wait.as_ref().is_none_or(|wait| wait.reason != Reason::NodeLost)
        && (has_failed || cannot_start || ctx.has_elapsed(pods::readiness_since(pod), UNREADY_TIMEOUT_SECONDS));
    let health = Health { is_available: wait.is_none(), is_assumed, is_broken, has_failed };
    // A pod that is on its way out has no need to be well.
    if let Some(wait) = wait.filter(|_| pod.is_terminating() || (replica.wanted && !set.is_stopped())) {
        ctx.wait(Wait { message: redact(set, wait.message), ..wait });
    }
    health
}

fn remedy_for_silence(cause: &str, port: u16) -> String {
    if ["BadSignature", "UnknownIssuer"].iter().any(|fault| cause.contains(fault)) {
        return "The operator has a new authority. The pod gets its new certificate within about two minutes.".into();
    }
    format!("Check the pod's node, and that the operator may reach port {port} of the pod.")
}

fn has_role_probe(set: &Set) -> bool {
    set.object.spec.agent.as_ref().is_some_and(|agent| agent.role_probe.is_some())
}

fn why_no_role(set: &Set, report: Option<&Report>) -> String {
    match report.and_then(|report| report.role.as_ref()) {
        None => "its role probe has no result yet".into(),
        Some(ProbeResult { succeeded: false, stderr, .. }) => format!("its role probe fails: {stderr}"),
        Some(ProbeResult { stdout, .. }) => {
            let claimed = stdout.split_whitespace().next().unwrap_or_default();
            match set.replicas.iter().find(|other| !claimed.is_empty() && other.role.eq_ignore_ascii_case(claimed)) {
                Some(holder) => format!("it claims to be {claimed}, but {} is", holder.name()),
                None => format!("its role probe says {:?}, which is none of the definition's roles", stdout.trim()),
            }
        }
    }
}

/// Removes the set's passwords from a message, which may quote the output of a crashed container.
fn redact(set: &Set, message: String) -> String {
    let secrets = set.credentials.iter().flatten().filter(|(name, value)| value.len() >= 4 && !name.contains("USER"));
    secrets.fold(message, |message, (_, value)| message.replace(value, "***"))
}

/// The wait for a terminating pod. It points to the node once the pod has outlasted its grace period.
pub fn lingering(ctx: &mut Context, pod: &Pod) -> Wait {
    if let Some(lost) = pods::lost_node(ctx, pod) {
        return lost;
    }
    let wait = deletion::terminating(pod);
    // The timestamp is the end of the grace period.
    if !wait.remedy.is_empty()
        || !pod.metadata.deletion_timestamp.as_ref().is_some_and(|end| ctx.has_elapsed(end.0, LINGER_SECONDS))
    {
        return wait;
    }
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default();
    wait.with_remedy(format!("Check node {node}. If it is gone for good, delete the Node; the pod is never forced."))
}

/// What keeps a pod's containers from running.
fn obstacle(ctx: &Context, set: &Set, replica: &Replica, pod: &Pod) -> Option<Wait> {
    let key = pod.key();
    if let Some(status) =
        pod.status.as_ref().filter(|status| matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")))
    {
        let cause = status.message.as_deref().or(status.reason.as_deref());
        return Some(key.wait(Reason::PodFailed, cause.unwrap_or("its containers have ended")));
    }
    if !pods::is_ready(pod) && pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_none()) {
        let refusal = pods::condition(pod, "PodScheduled").and_then(|condition| condition.message.as_deref());
        // What follows is the scheduler's account of whom it could not evict.
        let refusal = refusal.map(|message| message.split(" preemption:").next().unwrap_or(message));
        return claims::obstacle(ctx, set, replica, refusal.is_some()).or(Some(match refusal {
            Some(message) => key
                .wait(Reason::Unschedulable, message)
                .with_remedy("Add capacity, or change the resources or the scheduling policy."),
            None => key.wait(Reason::PodStarting, "it waits for a node"),
        }));
    }
    let failure = pods::statuses(pod).find_map(|status| container_failure(pod, status));
    failure.or_else(|| {
        let first =
            pods::statuses(pod).find(|status| status.state.as_ref().is_some_and(|state| state.waiting.is_some()));
        let is_starting = first.is_some() || (!pods::is_ready(pod) && pods::statuses(pod).next().is_none());
        let missing = || super::creation::missing_input(ctx, set, pod.spec.as_ref()?);
        is_starting.then(|| missing().unwrap_or_else(|| key.wait(Reason::PodStarting, "its containers are starting")))
    })
}

fn unready(pod: &Pod) -> Wait {
    let containers = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let names: Vec<&str> = containers.filter(|status| !status.ready).map(|status| status.name.as_str()).collect();
    if names.is_empty() {
        let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default();
        let gate = pods::condition(pod, "Ready").and_then(|ready| ready.message.clone());
        let message = gate.unwrap_or(format!("it is not ready, as when its node {node} does not answer"));
        return pod.key().wait(Reason::PodNotReady, message);
    }
    pod.key().wait(Reason::PodNotReady, format!("container {} has not passed its readiness probe", names.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_certificate_of_an_earlier_authority_is_not_blamed_on_the_network() {
        assert!(remedy_for_silence("invalid peer certificate: BadSignature", 3501).contains("new certificate"));
        assert!(remedy_for_silence("no answer in time", 3501).contains("port 3501"));
    }
}
