//! How an engine hands its driver and its restore to the agent.

use std::sync::Arc;

use ashlar_protocol::image::ImageCheck;
use futures::future::BoxFuture;

use super::Restorer;
use crate::{Context, Driver};

/// Makes a driver. An error ends the container and becomes its termination message.
pub type Factory = fn(Context) -> anyhow::Result<Arc<dyn Driver>>;

/// Fails, with what is lacking, unless the image that the agent runs in can run the engine and its data.
pub type ImageChecker = fn(ImageCheck) -> BoxFuture<'static, anyhow::Result<()>>;

/// A driver, as the agent finds it.
#[derive(Clone, Copy)]
pub struct DriverEntry {
    /// The word after `ashlar-agent run` and after `ashlar-agent worker restore`.
    pub name: &'static str,
    pub new: Factory,
    /// `None` accepts every image that can be pulled.
    pub check_image: Option<ImageChecker>,
    /// `None` for an engine that has no backups.
    pub restore: Option<Restorer>,
}
