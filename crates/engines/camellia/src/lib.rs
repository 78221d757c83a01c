//! Camellia's Redis proxy.

mod definitions;
mod driver;

use ashlar_agent::DriverEntry;
pub use definitions::manifests;

pub const DRIVERS: &[DriverEntry] = &[DriverEntry { name: "camellia-redis-proxy", new: driver::new, restore: None }];
