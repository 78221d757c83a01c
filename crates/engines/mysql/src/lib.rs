//! MySQL.

mod definitions;
mod driver;

use ashlar_agent::DriverEntry;
use ashlar_engine_replication::driver as replication;
pub use definitions::manifests;

pub const DRIVERS: &[DriverEntry] = &[DriverEntry {
    name: "mysql",
    new: replication::new::<driver::MySql>,
    restore: Some(replication::restore::<driver::MySql>),
}];
