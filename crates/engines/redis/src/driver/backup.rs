//! Backups as RDB snapshots, and preparing a volume so that the server starts from one.

use std::{fs, ops::RangeInclusive, os::unix::fs::MetadataExt, time::Duration};

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::{Context, RestoreSource, Sink};
use ashlar_engine_kit::driver::{remove_file, remove_folder, sync_volume};
use ashlar_protocol::{
    Outcome,
    backup::{Extract, FullBackup, TOO_FAR_BEHIND},
};
use futures::future::BoxFuture;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Flavor,
    cluster::{NODES_FILE, saved_view},
    connection::Connection,
    info::{self, Info},
    replication::RECORD_FILE,
    server::{POLL_INTERVAL, Server},
    users::{self, Peers, Users},
    volume::{self, AOF_FOLDER, DAMAGED_FOLDER, MANIFEST, SNAPSHOT, SUPERSEDED_FOLDER},
};

const AOF_BASE: &str = "appendonly.aof.1.base.rdb";

const VOLUME: &str = "/data";
const CATCH_UP_TIME: Duration = Duration::from_secs(60);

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
        if what == Extract::Size {
            return Ok(Value::Null);
        }
        ensure!(matches!(what, Extract::Full | Extract::Files), "this engine has no log to archive");
        ensure!(self.role().is_some(), "it is neither a primary nor a replica in sync");
        let start = Timestamp::now();
        self.catch_up().await?;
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
        Ok(json!(FullBackup { start, end, metadata: json!(BackupMetadata { slots, users }), notices: Vec::new() }))
    }

    /// A connection to this replica's primary. None on a primary.
    pub async fn primary_connection(&self) -> Result<Option<Connection>> {
        let primary = self.info().await?.replica_of;
        Ok(primary.map(|address| Connection::new(&address.ip().to_string(), address.port(), &self.account)))
    }

    /// Returns once a replica has every key and every user that its primary had when this was called.
    async fn catch_up(&self) -> Result<()> {
        let Some(address) = self.info().await?.replica_of else { return Ok(()) };
        let host = address.ip().to_string();
        let primary = Connection::new(&host, address.port(), &self.account);
        let goal = Info::parse(
            &primary.ask::<String>(&info::COMMAND[..]).await.context("cannot ask the primary how far it is")?,
        );
        ensure!(goal.primary, "the server that it follows is no primary");
        let caught_up = async {
            loop {
                let own = self.info().await?;
                if own.linked && own.replication_id == goal.replication_id && own.offset >= goal.offset {
                    return anyhow::Ok(());
                }
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        tokio::time::timeout(CATCH_UP_TIME, caught_up).await.context(TOO_FAR_BEHIND)??;
        // The primary's agent publishes a change of its users in its next round.
        tokio::time::sleep(2 * users::PROPAGATION_TIME).await;
        Peers::default().read(self, vec![(host, address.port())]).await;
        Ok(())
    }

    /// Puts every acknowledged write on disk, for a volume snapshot.
    pub async fn flush(&self) -> Result<Outcome> {
        ensure!(self.role().is_some(), "it is neither a primary nor a replica in sync");
        let persistence = async || self.connection.ask::<String>(("INFO", "persistence")).await;
        if field(&persistence().await?, "aof_enabled") == "1" {
            // The server holds writes back for up to two seconds while a sync is under way, and has no AOF to write
            // them to until its first rewrite has ended.
            while field(&persistence().await?, "aof_pending_bio_fsync") != "0" || !self.context.path(MANIFEST).exists()
            {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            persistence().await?;
        } else {
            self.save().await?;
        }
        self.sync_users().await?;
        sync_volume(&self.context.path(VOLUME)).await?;
        Ok(Outcome::Succeeded(String::new()))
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

/// Fills an unused volume from a backup, or prepares one that was made from a volume snapshot. A shard gets a
/// `nodes.conf` with its hash slots and a new node ID.
pub fn restore(
    context: Context,
    source: RestoreSource,
    flavor: Flavor,
    is_shard: bool,
) -> BoxFuture<'static, Result<()>> {
    Box::pin(async move {
        let slots =
            if source.is_snapshot() { forget_peers(&context, &source).await? } else { load(&context, &source).await? };
        ensure!(
            slots.is_some() == is_shard,
            "a Redis Cluster and a server without shards cannot take each other's backups"
        );
        // A replica gets a full sync from its primary anyway, and old data must never win an election.
        if source.as_replica {
            return sync_volume(&context.path(VOLUME)).await;
        }
        // With `appendonly yes` the server loads only the AOF, so the snapshot becomes the AOF's base file.
        if volume::uses_aof(&context, flavor)? && !volume::has_aof(&context) {
            let aof_folder = context.path(AOF_FOLDER);
            fs::create_dir_all(&aof_folder)?;
            fs::rename(context.path(SNAPSHOT), aof_folder.join(AOF_BASE))?;
            fs::write(context.path(MANIFEST), format!("file {AOF_BASE} seq 1 type b\n"))?;
        }
        if let Some(slots) = slots {
            let mut id = [0; 20];
            getrandom::fill(&mut id).ok().context("the kernel gives no random bytes")?;
            let slots = String::from_iter(slots.iter().map(|range| format!(" {}-{}", range.start(), range.end())));
            let node = format!("{} :0@0 myself,master - 0 0 0 connected{slots}", hex::encode(id));
            fs::write(context.path(NODES_FILE), format!("{node}\nvars currentEpoch 0 lastVoteEpoch 0\n"))?;
        }
        sync_volume(&context.path(VOLUME)).await
    })
}

async fn load(context: &Context, source: &RestoreSource) -> Result<Slots> {
    let BackupMetadata { slots, users } = serde_json::from_value(source.facts.clone())?;
    let has_met_others = fs::read_to_string(context.path(NODES_FILE)).is_ok_and(|text| !text.contains(" :0@0 myself"));
    ensure!(!has_met_others && !context.path(RECORD_FILE).exists(), "the volume holds data that has been in service");
    if !source.as_replica {
        users::store(context, &users)?;
        remove_folder(&context.path(AOF_FOLDER)).await?;
        source.save_full(&context.path(SNAPSHOT)).await?;
    }
    Ok(slots)
}

/// Removes from a snapshot's files what ties them to the original's other pods.
async fn forget_peers(context: &Context, source: &RestoreSource) -> Result<Slots> {
    ensure!(volume::has_data(context), "the volume holds no data of the snapshot");
    let node = saved_view(context).map(|view| view.myself);
    ensure!(
        node.as_ref().is_none_or(|node| !node.has_open_slots()),
        "the snapshot was taken while slots were being moved"
    );
    let (folders, files): (&[&str], &[&str]) =
        if source.as_replica { (&[AOF_FOLDER], &[SNAPSHOT, NODES_FILE]) } else { (&[], &[]) };
    for folder in folders.iter().chain(&[DAMAGED_FOLDER, SUPERSEDED_FOLDER]) {
        remove_folder(&context.path(folder)).await?;
    }
    files.iter().chain(&[RECORD_FILE]).try_for_each(|file| remove_file(&context.path(file)))?;
    Ok(node.map(|node| node.slots))
}
