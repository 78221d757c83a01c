//! Redis and Valkey.

mod definitions;
mod driver;

use ashlar_agent::DriverEntry;
pub use definitions::manifests;

pub const DRIVERS: &[DriverEntry] = &[
    DriverEntry {
        name: "redis",
        new: driver::redis,
        restore: Some(|context, source| driver::restore(context, source, driver::Flavor::Redis, false)),
    },
    DriverEntry {
        name: "redis-cluster",
        new: driver::redis_cluster,
        restore: Some(|context, source| driver::restore(context, source, driver::Flavor::Redis, true)),
    },
    DriverEntry { name: "redis-sentinel", new: driver::redis_sentinel, restore: None },
    DriverEntry {
        name: "valkey",
        new: driver::valkey,
        restore: Some(|context, source| driver::restore(context, source, driver::Flavor::Valkey, false)),
    },
    DriverEntry { name: "valkey-sentinel", new: driver::valkey_sentinel, restore: None },
];
