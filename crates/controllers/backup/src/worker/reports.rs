//! Reads a worker's state: its agent's reports and its pod's status.

use std::net::SocketAddr;

use ashlar_api::{Reason, backup::TransferProgress};
use ashlar_kinds::AnyObject;
use ashlar_protocol::{
    Report,
    backup::WorkerReport,
    pod::{AGENT_PORT, env},
};
use ashlar_runtime::{Context, Link};
use ashlar_shared::pods::{self, lost_node};
use k8s_openapi::api::core::v1::Pod;

use crate::step::Stop;

/// How long a worker runs before the operator connects to it. Most steps end sooner.
const UNWATCHED_SECONDS: i64 = 5;

/// The value of an environment variable of the worker.
pub fn variable<'a>(worker: &'a Pod, name: &str) -> Option<&'a str> {
    let variables = worker.spec.as_ref()?.containers.first()?.env.as_ref()?;
    variables.iter().find(|variable| variable.name == name)?.value.as_deref()
}

pub fn termination_message(worker: &Pod) -> &str {
    let ends = pods::statuses(worker).filter_map(|status| status.state.as_ref()?.terminated.as_ref());
    ends.last().and_then(|end| end.message.as_deref()).unwrap_or_default()
}

/// Connects to a worker without configuring it. None if it is not running; `Some(None)` until it has reported.
pub fn listen<'a>(ctx: &mut Context<'a>, worker: &Pod) -> Option<Option<&'a Report>> {
    let status = worker.status.as_ref()?;
    let container = status.container_statuses.as_ref()?.first()?;
    container.state.as_ref()?.running.as_ref()?;
    ctx.plan.links.push(Link {
        pod_uid: worker.uid().into(),
        address: SocketAddr::new(status.pod_ip.as_ref()?.parse().ok()?, AGENT_PORT),
        identity: variable(worker, env::IDENTITY)?.into(),
        is_kbagent: false,
        container_id: container.container_id.clone().unwrap_or_default(),
        configuration: None,
    });
    Some(ctx.agent(worker.uid()).and_then(|agent| agent.report.as_ref()))
}

/// What blocks an unfinished step. The step has failed once Kubernetes evicts its worker from a lost node.
pub fn obstacle(ctx: &mut Context, worker: &Pod) -> Option<Stop> {
    if let Some(lost) = lost_node(ctx, worker) {
        return Some(if worker.is_terminating() { Stop::Fail(lost) } else { lost.into() });
    }
    let created = worker.metadata.creation_timestamp.as_ref()?.0;
    if worker.is_terminating() || !ctx.has_elapsed(created, UNWATCHED_SECONDS) {
        return None;
    }
    let stall = listen(ctx, worker)??.waiting.as_ref()?;
    Some(worker.key().wait(Reason::Stalled, &stall.message).with_remedy(&stall.remedy).into())
}

/// The sum of the transfers that the running workers report.
pub fn progress(ctx: &Context, workers: &[&Pod]) -> Option<TransferProgress> {
    let is_running = |worker: &&&Pod| super::phase(worker) == "Running";
    let transfer = |worker: &&Pod| match ctx.agent(worker.uid())?.report.as_ref()?.worker_report.as_deref()? {
        WorkerReport::Transfer(transfer) => Some(*transfer),
        _ => None,
    };
    let all = Vec::from_iter(workers.iter().filter(is_running).filter_map(transfer));
    let sum = |amounts: Vec<u64>| i64::try_from(amounts.into_iter().fold(0, u64::saturating_add)).unwrap_or(i64::MAX);
    let seconds_left =
        all.iter().map(|one| one.total_bytes?.saturating_sub(one.bytes).checked_div(one.bytes_per_second));
    (!all.is_empty()).then(|| TransferProgress {
        bytes: sum(all.iter().map(|one| one.bytes).collect()),
        bytes_per_second: sum(all.iter().map(|one| one.bytes_per_second).collect()),
        seconds_left: seconds_left.collect::<Option<Vec<_>>>().and_then(|each| each.into_iter().max()?.try_into().ok()),
        total_bytes: all.iter().map(|one| one.total_bytes).collect::<Option<_>>().map(sum),
    })
}
