//! What a built-in engine is made with.
//!
//! An engine is a crate beside this one, with two public constants:
//!
//! - `ENGINES: &[Engine]` is all that the `ashlar` command and the tests need to know.
//! - `DRIVERS: &[DriverEntry]` is the code that runs in the pods. It is a list of its own so that only the agent
//!   links the drivers and their database clients.

pub mod backup;
pub mod client;
pub mod conformance;
pub mod definitions;
pub mod driver;
mod engine;
pub mod parameters;
mod revision;

pub use ashlar_agent::{DriverEntry, OperationName};
pub use engine::{Engine, Example, PodDefinitions, SharedDefinitions};
pub use revision::{Revision, every_revision};
