//! PostgreSQL.

mod definitions;
mod driver;

use ashlar_agent::DriverEntry;
use ashlar_engine_replication::driver as replication;
pub use definitions::manifests;

pub const DRIVERS: &[DriverEntry] = &[DriverEntry {
    name: "postgresql",
    new: replication::new::<driver::Postgres>,
    restore: Some(replication::restore::<driver::Postgres>),
}];
