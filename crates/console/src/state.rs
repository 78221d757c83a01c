//! What the handlers share.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::Result;
use ashlar_api::operations::OpsRequest;
use ashlar_client::connection::{Connection, object_name};
use ashlar_client::request::submission::Baseline;
use axum::extract::State;
use tokio::sync::Mutex;

use crate::cache::ClusterCache;

const MAX_PLANS: usize = 32;

pub type Shared = State<Arc<Console>>;

pub struct Console {
    pub connection: Connection,
    pub cache: ClusterCache,
    /// The newest first.
    plans: Mutex<VecDeque<Plan>>,
}

/// A change that has been shown to the user, and that runs if they confirm it.
pub struct Plan {
    pub id: String,
    pub connection: Connection,
    pub baseline: Baseline,
    pub requests: Vec<OpsRequest>,
}

impl Console {
    pub fn new(connection: Connection, cache: ClusterCache) -> Self {
        Self { connection, cache, plans: Mutex::default() }
    }

    /// A connection to `namespace`. Both names are validated, because they become part of a URL of the API server.
    pub fn connection_for(&self, namespace: &str, name: &str) -> Result<Connection> {
        object_name(namespace)?;
        object_name(name)?;
        Ok(self.connection.within(namespace))
    }

    /// Keeps the plan until it runs, or until [`MAX_PLANS`] newer ones have been made.
    pub async fn keep_plan(&self, plan: Plan) {
        let mut plans = self.plans.lock().await;
        plans.push_front(plan);
        plans.truncate(MAX_PLANS);
    }

    /// Removes the plan, so that it runs at most once.
    pub async fn take_plan(&self, id: &str) -> Option<Plan> {
        let mut plans = self.plans.lock().await;
        let index = plans.iter().position(|plan| plan.id == id)?;
        plans.remove(index)
    }
}
