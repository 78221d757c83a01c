//! What the engines share whose failovers the operator decides: one primary, and replicas that stream its log.

pub mod definitions;
pub mod driver;

/// The account by which replicas log in to their primary.
pub const REPLICATOR: &str = "kbreplicator";
