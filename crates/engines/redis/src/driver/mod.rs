//! Redis and Valkey: a primary with replicas, the Sentinels that watch it, and Redis Cluster.
//!
//! The engine's own consensus decides failovers. The drivers add what it lacks on Kubernetes: members that come back
//! on other addresses or without their data, and handovers that lose no write. Members announce IP addresses, since
//! Sentinel blocks while it resolves a name; the drivers use pod names to find who is where now.

mod account;
mod address;
mod backup;
mod cluster;
mod config;
mod info;
mod link;
mod memory;
mod replica;
mod replication;
mod report;
mod sentinel;
mod server;
mod upkeep;
mod users;
mod vitals;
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
    Ok(Arc::new(replication::Member::new(context, Flavor::Redis)?))
}

pub fn valkey(context: Context) -> anyhow::Result<Arc<dyn Driver>> {
    Ok(Arc::new(replication::Member::new(context, Flavor::Valkey)?))
}

pub fn redis_sentinel(context: Context) -> anyhow::Result<Arc<dyn Driver>> {
    Ok(Arc::new(sentinel::Sentinel::new(context, Flavor::Redis)?))
}

pub fn valkey_sentinel(context: Context) -> anyhow::Result<Arc<dyn Driver>> {
    Ok(Arc::new(sentinel::Sentinel::new(context, Flavor::Valkey)?))
}

pub fn redis_cluster(context: Context) -> anyhow::Result<Arc<dyn Driver>> {
    Ok(Arc::new(cluster::Member::new(context)?))
}

/// Names the first few pods only, so that a large cluster's status stays short and changes seldom.
fn unanswered(hosts: &[String]) -> Waiting {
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

fn no_successor(candidate: Option<&str>) -> Outcome {
    Outcome::NotYet(match candidate {
        Some(pod) => format!("pod {pod} is not a replica that is in step with the primary"),
        None => "no replica is in step with the primary".to_owned(),
    })
}
