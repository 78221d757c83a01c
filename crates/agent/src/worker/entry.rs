//! How an engine hands its driver and its restore to the agent.

use std::sync::Arc;

use super::Restorer;
use crate::{Context, Driver};

/// Makes a driver. An error ends the container and becomes its termination message.
pub type Factory = fn(Context) -> anyhow::Result<Arc<dyn Driver>>;

/// A driver, as the agent finds it.
#[derive(Clone, Copy)]
pub struct DriverEntry {
    /// The word after `ashlar-agent run` and after `ashlar-agent worker restore`.
    pub name: &'static str,
    pub new: Factory,
    /// `None` for an engine that has no backups.
    pub restore: Option<Restorer>,
}
