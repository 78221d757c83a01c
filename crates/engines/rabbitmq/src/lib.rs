//! RabbitMQ.

mod definitions;
mod driver;

use ashlar_agent::DriverEntry;
pub use definitions::manifests;

pub const DRIVERS: &[DriverEntry] =
    &[DriverEntry { name: "rabbitmq", new: driver::new, restore: Some(driver::restore) }];
