//! Redis and Valkey: a primary with replicas, the Sentinels that watch it, and Redis Cluster.
//! `docs/redis.md` has the user's view.

mod backup;
mod client;
mod definitions;
mod driver;
mod versions;

use ashlar_engine_kit::{DriverEntry, Engine, Revision, example};

use crate::driver::Flavor;

pub const ENGINES: &[Engine] = &[
    Engine {
        name: "redis",
        revisions: &[Revision::FIRST],
        pod_definitions: |revision| definitions::for_pods(&versions::REDIS, revision),
        shared_definitions: definitions::shared_by_redis,
        clients: &[client::REDIS_CLI, client::REDIS_CLUSTER_CLI],
        examples: &[example!("redis.yaml"), example!("redis-sentinel.yaml"), example!("redis-shards.yaml")],
        conformance: client::conformance("redis-sentinel.yaml"),
    },
    Engine {
        name: "valkey",
        revisions: &[Revision::FIRST],
        pod_definitions: |revision| definitions::for_pods(&versions::VALKEY, revision),
        shared_definitions: definitions::shared_by_valkey,
        clients: &[client::VALKEY_CLI],
        examples: &[example!("valkey.yaml")],
        conformance: client::conformance("valkey.yaml"),
    },
];

pub const DRIVERS: &[DriverEntry] = &[
    DriverEntry {
        name: "redis",
        new: driver::redis,
        restore: Some(|context, source| driver::restore(context, source, Flavor::Redis, false)),
    },
    DriverEntry {
        name: "redis-cluster",
        new: driver::redis_cluster,
        restore: Some(|context, source| driver::restore(context, source, Flavor::Redis, true)),
    },
    DriverEntry { name: "redis-sentinel", new: driver::redis_sentinel, restore: None },
    DriverEntry {
        name: "valkey",
        new: driver::valkey,
        restore: Some(|context, source| driver::restore(context, source, Flavor::Valkey, false)),
    },
    DriverEntry { name: "valkey-sentinel", new: driver::valkey_sentinel, restore: None },
];
