//! Backups of what is declared in the broker. Messages are not among it.

use std::{fs, io::ErrorKind};

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::{Context, Restoration, Sink};
use ashlar_protocol::{
    Waiting,
    backup::{Extract, Taken},
};
use futures::future::BoxFuture;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    RabbitMq, USER,
    bridge::{Change, Status},
    launch::DATA_DIR,
    quorum::NodeName,
};
use crate::waiting;

/// There from the restore until the broker has taken it in.
const RESTORED: &str = "/var/lib/rabbitmq/restored-definitions.json";
/// They would make the new cluster pass for the old one.
const IDENTITY: [&str; 2] = ["internal_cluster_id", "cluster_name"];

pub fn restore(context: Context, source: Restoration) -> BoxFuture<'static, Result<()>> {
    Box::pin(async move {
        ensure!(!context.path(DATA_DIR).exists(), "the volume holds a node that has been in service");
        // A node that joins gets the definitions of the others, and must not bring back what they have deleted.
        if source.as_replica { Ok(()) } else { source.save_full(&context.path(RESTORED)).await }
    })
}

impl RabbitMq {
    pub(super) async fn give(&self, what: Extract, sink: &mut Sink<'_>) -> Result<Value> {
        ensure!(what == Extract::Full, "this engine has no log to archive");
        let start = Timestamp::now();
        sink.send(&serde_json::to_vec(&self.bridge.definitions().await?)?).await?;
        Ok(json!(Taken { start, end: Timestamp::now(), facts: Value::Null }))
    }

    /// It waits for all members, so that queues get their replicas from the start.
    pub(super) async fn import_restored(&self, status: &Status) -> Result<Option<Waiting>> {
        let path = self.context.path(RESTORED);
        let text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            text => text?,
        };
        let is_up =
            |node: &NodeName| *node == self.node || (status.members.contains(node) && status.connected.contains(node));
        let wanted = self.wanted();
        if !wanted.as_ref().is_some_and(|nodes| nodes.iter().all(is_up)) {
            return Ok(Some(waiting("the backup's definitions are imported once all nodes have joined", "")));
        }
        self.context.set_waiting(Some(waiting("the backup's definitions are being imported", "")));
        let (mut definitions, user): (Value, _) = (serde_json::from_slice(&text)?, self.context.require(USER)?);
        for (list, names) in [("users", &[user.as_str()][..]), ("global_parameters", &IDENTITY)] {
            let entries = definitions.get_mut(list).and_then(Value::as_array_mut);
            entries.into_iter().for_each(|all| all.retain(|entry| !names.iter().any(|name| entry["name"] == *name)));
        }
        let import = Change::Import { definitions: &definitions.to_string() };
        self.bridge.change(import).await.context("cannot import the backup's definitions")?;
        fs::remove_file(&path)?;
        nix::unistd::sync();
        Ok(None)
    }
}
