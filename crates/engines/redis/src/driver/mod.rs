//! Redis and Valkey: a primary with replicas, the Sentinels that watch it, and Redis Cluster.
//!
//! Sentinel and Redis Cluster decide failovers. The drivers add what those lack on Kubernetes: handling of pods that
//! return with another address or without their data, and switchovers that lose no write. Servers announce IP
//! addresses, since Sentinel blocks while it resolves a name. The drivers find each other by pod name.

mod account;
mod address;
mod backup;
mod cluster;
mod config;
mod connection;
mod info;
mod maintenance;
mod memory;
mod metrics;
mod replica;
mod replication;
mod report;
mod sentinel;
mod server;
mod users;
mod volume;

use std::sync::Arc;

use ashlar_agent::{Context, Driver};
use ashlar_engine_kit::driver::{Shared, waiting};
use ashlar_protocol::{Outcome, Waiting};
pub use backup::restore;

/// The two engines speak the same protocol and read the same settings.
#[derive(Clone, Copy)]
pub enum Flavor {
    Redis,
    Valkey,
}

impl Flavor {
    fn name(self) -> &'static str {
        match self {
            Self::Redis => "redis",
            Self::Valkey => "valkey",
        }
    }
}

pub fn redis(context: Context) -> anyhow::Result<Arc<dyn Driver>> {
    Ok(Arc::new(replication::ReplicationDriver::new(context, Flavor::Redis)?))
}

pub fn valkey(context: Context) -> anyhow::Result<Arc<dyn Driver>> {
    Ok(Arc::new(replication::ReplicationDriver::new(context, Flavor::Valkey)?))
}

pub fn redis_sentinel(context: Context) -> anyhow::Result<Arc<dyn Driver>> {
    Ok(Arc::new(sentinel::Sentinel::new(context, Flavor::Redis)?))
}

pub fn valkey_sentinel(context: Context) -> anyhow::Result<Arc<dyn Driver>> {
    Ok(Arc::new(sentinel::Sentinel::new(context, Flavor::Valkey)?))
}

pub fn redis_cluster(context: Context) -> anyhow::Result<Arc<dyn Driver>> {
    Ok(Arc::new(cluster::ClusterDriver::new(context)?))
}

/// The wait reason for pods that do not answer. It names only a few, so that status stays short and seldom changes.
fn awaiting_answers(hosts: &[String]) -> Waiting {
    let names: Vec<_> = hosts.iter().take(3).map(|host| pod_name(host)).collect();
    let others = if hosts.len() > names.len() { " and others" } else { "" };
    waiting(
        format!("no answer from pod {}{others}", names.join(", ")),
        "It may hold data, so it is awaited. If it is gone for good, list it in offlineInstances.",
    )
}

fn pod_name(fqdn: &str) -> &str {
    fqdn.split('.').next().unwrap_or(fqdn)
}

/// The items of a comma-separated var. An absent var has none.
fn list(context: &Context, name: &str) -> Vec<String> {
    let text = context.var(name).unwrap_or_default();
    text.split(',').filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

fn port(context: &Context, name: &str, default: u16) -> u16 {
    context.var(name).and_then(|text| text.parse().ok()).unwrap_or(default)
}

fn no_candidate(candidate: Option<&str>) -> Outcome {
    Outcome::NotYet(match candidate {
        Some(pod) => format!("pod {pod} is not a replica that is in sync with the primary"),
        None => "no replica is in sync with the primary".to_owned(),
    })
}
