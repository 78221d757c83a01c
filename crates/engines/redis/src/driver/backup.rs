//! Backups as RDB snapshots, and preparing a volume so that the server starts from one.

use std::{fs, ops::RangeInclusive, os::unix::fs::MetadataExt};

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::{Context, RestoreSource, Sink};
use ashlar_engine_kit::driver::remove_folder;
use ashlar_protocol::backup::{Extract, FullBackup};
use futures::future::BoxFuture;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Flavor,
    cluster::NODES_FILE,
    replication::RECORD_FILE,
    server::{POLL_INTERVAL, Server},
    users::{self, Users},
    volume::{self, AOF_FOLDER, MANIFEST, SNAPSHOT},
};

const AOF_BASE: &str = "appendonly.aof.1.base.rdb";

/// The hash slots of a shard. None for a server outside Redis Cluster.
pub type Slots = Option<Vec<RangeInclusive<u16>>>;

/// What is stored with a backup, beside the snapshot.
#[derive(Serialize, Deserialize)]
struct BackupMetadata {
    slots: Slots,
    /// The ACL users, which an RDB file does not hold.
    #[serde(default)]
    users: Users,
}

fn field<'a>(info: &'a str, name: &str) -> &'a str {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().trim()
}

impl Server {
    /// Takes a snapshot, streams it to `sink`, and returns the backup's metadata.
    pub async fn send_backup(&self, what: Extract, slots: Slots, sink: &mut Sink<'_>) -> Result<Value> {
        ensure!(what == Extract::Full, "this engine has no log to archive");
        ensure!(self.role().is_some(), "it is neither a primary nor a replica in sync");
        let start = Timestamp::now();
        let path = self.context.path(SNAPSHOT);
        let was_there = path.exists();
        self.save().await?;
        let users = self.sync_users().await?;
        let end = Timestamp::now();
        let file = tokio::fs::File::open(&path).await.context("there is no snapshot")?;
        // If the AOF were turned off later, the server would load this snapshot, however old it had become.
        if !was_there && volume::has_aof(&self.context) {
            fs::remove_file(path)?;
        }
        sink.copy(file).await?;
        Ok(json!(FullBackup { start, end, metadata: json!(BackupMetadata { slots, users }) }))
    }

    /// Runs `BGSAVE` to its end. A save that is already running does not count: it may predate the backup request.
    async fn save(&self) -> Result<()> {
        let persistence = async || self.connection.ask::<String>(("INFO", "persistence")).await;
        let stamp = || fs::metadata(self.context.path(SNAPSHOT)).ok().map(|file| (file.ino(), file.modified().ok()));
        let mut before = stamp();
        while let Err(error) = self.connection.run("BGSAVE").await {
            let text = error.to_string();
            ensure!(text.contains("in progress") || text.contains("is active"), "the server does not save: {text}");
            tokio::time::sleep(10 * POLL_INTERVAL).await;
            before = stamp();
        }
        loop {
            let info = persistence().await?;
            if field(&info, "rdb_bgsave_in_progress") == "0" {
                ensure!(field(&info, "rdb_last_bgsave_status") == "ok", "its snapshot has failed; is its volume full?");
                // When the server aborts a save itself, as for FLUSHALL or a full sync, it still reports `ok`.
                ensure!(stamp() != before, "the server has given up its snapshot");
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

/// Fills an unused volume from a backup. A shard gets a `nodes.conf` with its hash slots and a new node ID.
pub fn restore(
    context: Context,
    source: RestoreSource,
    flavor: Flavor,
    is_shard: bool,
) -> BoxFuture<'static, Result<()>> {
    Box::pin(async move {
        let BackupMetadata { slots, users } = serde_json::from_value(source.facts.clone())?;
        ensure!(
            slots.is_some() == is_shard,
            "a Redis Cluster and a server without shards cannot take each other's backups"
        );
        let nodes = context.path(NODES_FILE);
        let aof_folder = context.path(AOF_FOLDER);
        let has_met_others = fs::read_to_string(&nodes).is_ok_and(|text| !text.contains(" :0@0 myself"));
        ensure!(
            !has_met_others && !context.path(RECORD_FILE).exists(),
            "the volume holds data that has been in service"
        );
        // A replica gets a full sync from its primary anyway, and old data must never win an election.
        if source.as_replica {
            return Ok(());
        }
        users::store(&context, &users)?;
        remove_folder(&aof_folder).await?;
        source.save_full(&context.path(SNAPSHOT)).await?;
        // With `appendonly yes` the server loads only the AOF, so the snapshot becomes the AOF's base file.
        if volume::uses_aof(&context, flavor)? {
            fs::create_dir(&aof_folder)?;
            fs::rename(context.path(SNAPSHOT), aof_folder.join(AOF_BASE))?;
            fs::write(context.path(MANIFEST), format!("file {AOF_BASE} seq 1 type b\n"))?;
        }
        if let Some(slots) = slots {
            let mut id = [0; 20];
            getrandom::fill(&mut id).ok().context("the kernel gives no random bytes")?;
            let slots = String::from_iter(slots.iter().map(|range| format!(" {}-{}", range.start(), range.end())));
            let node = format!("{} :0@0 myself,master - 0 0 0 connected{slots}", hex::encode(id));
            fs::write(nodes, format!("{node}\nvars currentEpoch 0 lastVoteEpoch 0\n"))?;
        }
        Ok(())
    })
}
