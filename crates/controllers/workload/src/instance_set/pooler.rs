//! Poolers: where they send their clients, and how they hold them while the primary changes.

use ashlar_api::{Action, ExecAction, FailoverStage, InstanceSet, Reason, TargetPods, Wait, names};
use ashlar_kinds::{AnyObject, Key, Kind, labels};
use ashlar_protocol::{
    access::Backend,
    failover::State,
    pod::{AGENT_PATH, env, operation},
};
use ashlar_runtime::Context;
use ashlar_shared::{action::Request, index, pods, tls};
use k8s_openapi::api::core::v1::Pod;

use super::Set;

/// How long running transactions get to end before a switchover. All other clients wait meanwhile.
pub const DRAIN_SECONDS: i64 = 3;
/// The same for a primary that is shutting down, and that waits only 3 s for its switchover to begin.
pub const SHUTDOWN_DRAIN_SECONDS: i64 = 1;

/// For a pooler, the InstanceSet of its database.
pub fn database<'a>(ctx: &Context<'a>, pooler: &InstanceSet) -> Option<&'a InstanceSet> {
    let name = pooler.spec.agent.as_ref().map(|agent| &agent.pooler_of).filter(|name| !name.is_empty())?;
    ctx.get(pooler.namespace(), name)
}

/// The poolers of a set whose failovers the operator decides.
pub fn poolers<'a>(ctx: &Context<'a>, set: &InstanceSet) -> Vec<&'a Key> {
    if set.spec.agent.as_ref().is_none_or(|agent| agent.failover.is_none()) {
        return Vec::new();
    }
    ctx.names(Kind::InstanceSet, &index::poolers(set.namespace(), set.name())).collect()
}

/// The password by which a pooler looks up its clients' passwords, for the pooler and for its database. It is stored
/// nowhere.
pub fn password(ctx: &Context, set: &InstanceSet) -> Option<String> {
    let database = database(ctx, set).or_else(|| (!poolers(ctx, set).is_empty()).then_some(set))?;
    Some(ctx.settings().authority.derive_key(&("pooler", database.namespace(), database.name())))
}

/// The primary of the database, if it takes clients. An agent's silence alone does not count against it.
pub fn backend(ctx: &Context, database: &InstanceSet) -> Option<Backend> {
    let record = database.status.as_ref()?.failover.as_ref().filter(|record| record.stage == FailoverStage::Serving)?;
    let pod = ctx.get::<Pod>(database.namespace(), &record.primary.as_ref()?.pod)?;
    let status = ctx.agent(pod.uid()).and_then(|agent| agent.report.as_ref()?.replica_status.as_deref());
    let serves = status.map_or(pods::is_ready(pod) && pods::running_agent(pod).is_some(), |status| {
        matches!(status.state, State::Primary(_)) && status.term.epoch == record.epoch && !status.is_stopping
    });
    let secret = names::tls_secret(database.name());
    let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let has_certificate =
        volumes.any(|volume| volume.secret.as_ref().is_some_and(|source| source.secret_name.as_ref() == Some(&secret)));
    (serves && !pod.is_terminating()).then_some(Backend {
        epoch: record.epoch,
        address: pod.status.as_ref()?.pod_ip.clone()?,
        authorities: has_certificate
            .then(|| tls::authorities(ctx, database.namespace(), database.name()).unwrap_or_default().into()),
    })
}

/// Has the poolers hold their clients. Succeeds once no transaction of theirs is left on the primary, or after
/// `seconds`. A pooler lets its clients go on by itself if the primary then stays.
pub fn drain(ctx: &mut Context, set: &Set, seconds: i64) -> Result<(), Wait> {
    let of_pooler = |key: &Key| pods::of_set(ctx, &key.namespace, &key.name);
    let mut pods = Vec::from_iter(poolers(ctx, set.object).into_iter().flat_map(of_pooler));
    pods.retain(|pod| ctx.agent(pod.uid()).is_some_and(|agent| agent.report.is_some()) && !pod.is_terminating());
    let record = set.object.status.as_ref().and_then(|status| status.failover.as_ref());
    let Some(record) = record.filter(|_| !pods.is_empty() && ctx.pause.is_none()) else { return Ok(()) };

    let command = [AGENT_PATH, "driver", operation::DRAIN].map(String::from).into();
    let exec = Some(ExecAction { command, ..Default::default() });
    let action = &Action { exec, target_pod_selector: Some(TargetPods::All), ..Default::default() };
    let parameters = labels([(env::EPOCH, &record.epoch.to_string())]);
    let began = ctx.first_seen(format!("draining in epoch {}", record.epoch));
    let drained =
        Request { name: "drain", action, parameters, set: set.object.key(), pods: &pods, subject: None }.run(ctx);
    if drained.is_ok() || ctx.has_elapsed(began, seconds) {
        return Ok(());
    }
    Err(set.object.key().wait(Reason::Replication, "its poolers are finishing their transactions"))
}
