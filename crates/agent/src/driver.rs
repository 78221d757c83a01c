//! What a built-in engine implements.

use std::{collections::BTreeMap, process::ExitStatus, sync::Arc};

use ashlar_protocol::{Outcome, backup::Extract};
use async_trait::async_trait;

use crate::{Context, Sink, Vitals};

/// The variables of one call, such as `KB_LEAVE_MEMBER_POD_NAME`.
pub type Parameters = BTreeMap<String, String>;

/// Makes a driver. An error ends the container and becomes its termination message.
pub type Factory = fn(Context) -> anyhow::Result<Arc<dyn Driver>>;

/// Runs one engine inside its pod. The methods run concurrently on a single thread, so none may block for long.
#[async_trait]
pub trait Driver: Send + Sync + 'static {
    /// Starts the engine and looks after it. The agent exits when this returns, with the given status.
    ///
    /// Once [`Context::stopping`] resolves, stop the engine in whatever way is safe, then return.
    async fn run(&self) -> anyhow::Result<ExitStatus>;

    /// Runs the action or probe `ashlar-agent driver OPERATION`. An error counts as [`Outcome::Failed`].
    ///
    /// Calls are repeated, and the future is dropped at the action's timeout, so operations must be idempotent.
    async fn operate(&self, operation: &str, parameters: &Parameters) -> anyhow::Result<Outcome>;

    /// Answers [`Context::ask_peer`] from another pod of the Component, whose agent may be older or newer.
    async fn answer(&self, _question: serde_json::Value) -> anyhow::Result<serde_json::Value> {
        anyhow::bail!("this engine answers no questions")
    }

    /// Reads the engine's vital signs. What it has set is served even if it then fails or takes too long.
    async fn measure(&self, _vitals: &mut Vitals) -> anyhow::Result<()> {
        Ok(())
    }

    /// Sends a backup's worker what it asks for. The bytes count only if this succeeds.
    async fn extract(&self, _what: Extract, _sink: &mut Sink<'_>) -> anyhow::Result<serde_json::Value> {
        anyhow::bail!("this engine has nothing to back up")
    }
}
