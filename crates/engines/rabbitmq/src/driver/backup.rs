//! Backup and restore of the broker's definitions. Messages are not backed up.

use std::{fs, path::PathBuf};

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::{Context, RestoreSource, Sink};
use ashlar_engine_kit::driver::waiting;
use ashlar_protocol::{
    Waiting,
    backup::{Extract, FullBackup},
};
use futures::future::BoxFuture;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Layout, RabbitMq,
    bridge::{Change, Status},
    definitions::Definitions,
    layout::DATA_DIR,
    plugins::{Choices, Names},
    quorum::NodeName,
    volume::{RECORD_FILE, unless_absent},
};

/// Holds the restored definitions until the broker has imported them.
const RESTORED: &str = "restored-definitions.json";
pub const SHOVEL_PLUGIN: &str = "rabbitmq_shovel";

/// Saves a backup on an unused volume, for the broker to import once the cluster has formed.
pub fn restore(context: Context, source: RestoreSource, layout: Layout) -> BoxFuture<'static, Result<()>> {
    Box::pin(async move {
        let mut names =
            fs::read_dir(context.path(DATA_DIR)).into_iter().flatten().flatten().map(|file| file.file_name());
        let has_served = names.any(|name| name == RECORD_FILE || name.to_string_lossy().contains('@'));
        ensure!(!has_served, "the volume holds a node that has been in service");
        // A node that joins gets the cluster's definitions, and must not bring back what has been deleted there.
        if source.as_replica {
            return Ok(());
        }
        let path = context.path(&layout.on_volume(RESTORED));
        source.save_full(&path).await?;
        ashlar_engine_kit::driver::sync_volume(&path).await
    })
}

impl RabbitMq {
    pub(super) async fn send_backup(&self, what: Extract, sink: &mut Sink<'_>) -> Result<Value> {
        if what == Extract::Size {
            return Ok(Value::Null);
        }
        ensure!(matches!(what, Extract::Full | Extract::Files), "this engine has no log to archive");
        ensure!(!self.restored_path().exists(), "this broker has not imported its own backup yet");
        let start = Timestamp::now();
        self.membership().await?;
        let status = self.bridge.status().await?;
        let mut definitions = self.bridge.definitions().await?;
        self.plugins.note_edits()?;
        definitions.set_plugins(self.plugins.with_pending(&status.plugins));
        sink.send(&serde_json::to_vec(&definitions)?).await?;
        Ok(json!(FullBackup { start, end: Timestamp::now(), metadata: Value::Null, notices: Vec::new() }))
    }

    fn restored_path(&self) -> PathBuf {
        self.context.path(&self.layout.on_volume(RESTORED))
    }

    fn restored(&self) -> Result<Option<Definitions>> {
        let text = unless_absent(fs::read(self.restored_path()))?;
        text.map(|text| serde_json::from_slice(&text).context("the backup's definitions are damaged")).transpose()
    }

    /// The plugins of a restored cluster. Static shovels start with their plugin and could take the original's
    /// messages, so that plugin is disabled if there are any.
    pub(super) fn restored_plugins(&self, template: &Names) -> Result<Choices> {
        let Some(definitions) = self.restored()? else { return Ok(Choices::new()) };
        let mut choices = definitions.plugins();
        if self.has_static_shovels() {
            let listed = self.listed_plugins();
            let all =
                template.iter().chain(&listed).chain(choices.keys()).filter(|name| name.starts_with(SHOVEL_PLUGIN));
            let off = Vec::from_iter(all.map(|name| (name.clone(), false)));
            choices.extend(off);
        }
        Ok(choices)
    }

    /// Imports the restored definitions once all nodes have joined, so that queues get all their replicas from the
    /// start.
    pub(super) async fn import_restored(&self, status: &Status) -> Result<Option<Waiting>> {
        if !self.restored_path().exists() {
            return Ok(None);
        }
        let is_up =
            |node: &NodeName| *node == self.node || (status.members.contains(node) && status.connected.contains(node));
        let desired_nodes = self.desired_nodes();
        if !desired_nodes.as_ref().is_some_and(|nodes| nodes.iter().all(is_up)) {
            return Ok(Some(waiting("the backup's definitions are imported once all nodes have joined", "")));
        }
        self.context.set_waiting(Some(waiting("the backup's definitions are being imported", "")));
        if let Some(definitions) = self.restored()? {
            self.import(definitions).await.context("cannot import the backup's definitions")?;
        }
        fs::remove_file(self.restored_path())?;
        nix::unistd::sync();
        Ok(None)
    }

    async fn import(&self, definitions: Definitions) -> Result<()> {
        let parts = definitions.split(&self.login()?.unwrap_or_default().user);
        self.bridge.change(Change::Import { definitions: &parts.base }).await?;
        for link in &parts.links {
            self.bridge.change(Change::KeepOff(link)).await?;
        }
        if let Some(exchange) = self.bridge.declare(&parts.queues).await?.first() {
            let text =
                format!("The backup lacks the internal exchange {exchange:?}, so its bindings were not restored.");
            self.bridge.change(Change::NoteLoss { text: &text }).await?;
        }
        self.bridge.change(Change::Import { definitions: &parts.limits }).await?;
        self.ensure_account(false).await.map(drop)
    }
}
