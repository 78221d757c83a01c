//! Snapshots, and the volume that a server starts from one with.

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
    server::{MOMENT, Server},
    users::{self, Users},
    volume::{self, LOG_FOLDER, MANIFEST, SNAPSHOT},
};

const LOG_BASE: &str = "appendonly.aof.1.base.rdb";

/// The slots of a shard, and none for a server that is no shard.
pub type Slots = Option<Vec<RangeInclusive<u16>>>;

#[derive(Serialize, Deserialize)]
struct Facts {
    slots: Slots,
    /// Snapshots do not hold them.
    #[serde(default)]
    users: Users,
}

fn field<'a>(info: &'a str, name: &str) -> &'a str {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().trim()
}

impl Server {
    pub async fn give(&self, what: Extract, slots: Slots, sink: &mut Sink<'_>) -> Result<Value> {
        ensure!(what == Extract::Full, "this engine has no log to archive");
        ensure!(self.role().is_some(), "it neither leads nor follows");
        let start = Timestamp::now();
        let path = self.context.path(SNAPSHOT);
        let was_there = path.exists();
        self.save().await?;
        let users = self.keep_users().await?;
        let end = Timestamp::now();
        let file = tokio::fs::File::open(&path).await.context("there is no snapshot")?;
        // A server without a log would take it for its data, however old it had become.
        if !was_there && volume::has_log(&self.context) {
            fs::remove_file(path)?;
        }
        sink.copy(file).await?;
        Ok(json!(FullBackup { start, end, metadata: json!(Facts { slots, users }) }))
    }

    /// One that is under way may have begun before the backup was asked for, so it does not count.
    async fn save(&self) -> Result<()> {
        let persistence = async || self.link.ask::<String>(("INFO", "persistence")).await;
        let stamp = || fs::metadata(self.context.path(SNAPSHOT)).ok().map(|it| (it.ino(), it.modified().ok()));
        let mut before = stamp();
        while let Err(error) = self.link.run("BGSAVE").await {
            let text = error.to_string();
            ensure!(text.contains("in progress") || text.contains("is active"), "the server does not save: {text}");
            tokio::time::sleep(10 * MOMENT).await;
            before = stamp();
        }
        loop {
            let info = persistence().await?;
            if field(&info, "rdb_bgsave_in_progress") == "0" {
                ensure!(field(&info, "rdb_last_bgsave_status") == "ok", "its snapshot has failed; is its volume full?");
                // One that the server itself breaks off, as for FLUSHALL or a full sync, counts as no failure.
                ensure!(stamp() != before, "the server has given up its snapshot");
                return Ok(());
            }
            tokio::time::sleep(MOMENT).await;
        }
    }
}

pub fn restore(
    context: Context,
    source: RestoreSource,
    flavor: Flavor,
    is_shard: bool,
) -> BoxFuture<'static, Result<()>> {
    Box::pin(async move {
        let Facts { slots, users } = serde_json::from_value(source.facts.clone())?;
        ensure!(
            slots.is_some() == is_shard,
            "a Redis Cluster and a server without shards cannot take each other's backups"
        );
        let nodes = context.path(NODES_FILE);
        let log = context.path(LOG_FOLDER);
        let has_met_others = fs::read_to_string(&nodes).is_ok_and(|text| !text.contains(" :0@0 myself"));
        ensure!(
            !has_met_others && !context.path(RECORD_FILE).exists(),
            "the volume holds data that has been in service"
        );
        // A replica is sent all of its primary's data anyway, and an old copy must never be taken for the newest.
        if source.as_replica {
            return Ok(());
        }
        users::store(&context, &users)?;
        remove_folder(&log).await?;
        source.save_full(&context.path(SNAPSHOT)).await?;
        // A server that keeps a log reads nothing else.
        if volume::keeps_log(&context, flavor)? {
            fs::create_dir(&log)?;
            fs::rename(context.path(SNAPSHOT), log.join(LOG_BASE))?;
            fs::write(context.path(MANIFEST), format!("file {LOG_BASE} seq 1 type b\n"))?;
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
