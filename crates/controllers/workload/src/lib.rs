//! The controller of InstanceSets: pods, volume claims, roles, updates and failover.

mod controllers;
pub mod failover;
pub mod instance_set;

pub use self::controllers::*;
