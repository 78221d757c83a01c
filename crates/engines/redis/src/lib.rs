//! Redis and Valkey: a primary with replicas, the Sentinels that watch it, and Redis Cluster.
//! `docs/redis.md` has the user's view.

mod backup;
mod client;
mod definitions;
mod driver;
mod versions;

use ashlar_agent::ImageChecker;
use ashlar_engine_kit::{DriverEntry, Engine, Revision, driver::ensure_series, example};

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

const CHECK_REDIS: ImageChecker =
    |check| Box::pin(async move { ensure_series("redis-server", "--version", &check.version, 2).await });
const CHECK_VALKEY: ImageChecker =
    |check| Box::pin(async move { ensure_series("valkey-server", "--version", &check.version, 2).await });

pub const DRIVERS: &[DriverEntry] = &[
    DriverEntry {
        name: "redis",
        new: driver::redis,
        restore: Some(|context, source| driver::restore(context, source, Flavor::Redis, false)),
        check_image: Some(CHECK_REDIS),
    },
    DriverEntry {
        name: "redis-cluster",
        new: driver::redis_cluster,
        restore: Some(|context, source| driver::restore(context, source, Flavor::Redis, true)),
        check_image: Some(CHECK_REDIS),
    },
    DriverEntry { name: "redis-sentinel", new: driver::redis_sentinel, restore: None, check_image: Some(CHECK_REDIS) },
    DriverEntry {
        name: "valkey",
        new: driver::valkey,
        restore: Some(|context, source| driver::restore(context, source, Flavor::Valkey, false)),
        check_image: Some(CHECK_VALKEY),
    },
    DriverEntry {
        name: "valkey-sentinel",
        new: driver::valkey_sentinel,
        restore: None,
        check_image: Some(CHECK_VALKEY),
    },
];
