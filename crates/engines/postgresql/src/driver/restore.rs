//! Fills a volume from a base backup or a volume snapshot, and replays the archived WAL.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    path::Path,
    time::Duration,
};

use anyhow::{Result, ensure};
use ashlar_agent::{RestoreSource, Signal};
use ashlar_engine_kit::driver::remove_folder;
use postgres_protocol::{escape::escape_literal, password::scram_sha_256};

use super::{Postgres, backup::FileRange};

/// Holds the archived WAL during the recovery of a snapshot. It is beside the data directory.
const ARCHIVE_FOLDER: &str = "archived-wal";
/// A restored database would consume changes that are meant for the original, and dropping a subscription would drop
/// the original's slot. `ALTER SUBSCRIPTION` does the same, but only from within each database.
const DETACH_SUBSCRIPTIONS: &str = "UPDATE pg_subscription SET subenabled = false, subslotname = NULL";

/// Writes a piece of the archive into `folder`, and returns the LSN of its heartbeat. A piece may begin within a
/// segment whose start only `pg_wal` has.
fn unpack_piece(source: &mut dyn Read, pg_wal: &Path, folder: &Path) -> Result<u64> {
    let mut source = BufReader::new(source);
    let mut line = String::new();
    source.read_line(&mut line)?;
    let heartbeat = line.trim().parse()?;
    loop {
        line.clear();
        if source.by_ref().take(1024).read_line(&mut line)? == 0 {
            return Ok(heartbeat);
        }
        let FileRange { file, offset, length, size } = serde_json::from_str(&line)?;
        ensure!(file.trim_end_matches(".history").bytes().all(|byte| byte.is_ascii_hexdigit()), "{file} is no log");
        if offset > 0 && !folder.join(&file).exists() && pg_wal.join(&file).exists() {
            fs::copy(pg_wal.join(&file), folder.join(&file))?;
        }
        let mut file = File::options().write(true).create(true).truncate(false).open(folder.join(file))?;
        file.set_len(size)?;
        file.seek(SeekFrom::Start(offset))?;
        ensure!(io::copy(&mut source.by_ref().take(length), &mut file)? == length, "it is cut short");
    }
}

impl Postgres {
    pub async fn restore_from(&self, source: &RestoreSource) -> Result<()> {
        if let Some(copy) = &source.database {
            self.check_database_copy(copy).await?;
        }
        if source.is_snapshot() {
            self.remove_slots().await?;
        } else {
            self.clear().await?;
            source.unpack(&self.data).await?;
        }
        if source.as_replica {
            return Ok(());
        }
        self.recover(source).await?;
        if let Some(copy) = &source.database {
            let copied = self.copy_database(copy).await;
            self.server.kill().await;
            return copied;
        }
        let secret = escape_literal(&scram_sha_256(self.context.require("POSTGRES_PASSWORD")?.as_bytes()));
        if self.session.is_true("to_regrole('postgres') IS NOT NULL").await? {
            self.session.repair(&format!("ALTER ROLE postgres PASSWORD {secret}")).await?;
        }
        self.session.repair(DETACH_SUBSCRIPTIONS).await?;
        self.server.stop(Signal::SIGINT, Duration::MAX).await;
        // As a standby it must be promoted, which takes it off the original's timeline.
        self.set_standby(true)
    }

    /// The slots are for the original's replicas and clients. A base backup leaves them out too.
    async fn remove_slots(&self) -> Result<()> {
        let slots = self.data.join("pg_replslot");
        self.remove_slot_record()?;
        remove_folder(&slots).await?;
        Ok(fs::create_dir(slots)?)
    }

    /// Starts the server, and returns once it has replayed all that it should.
    async fn recover(&self, source: &RestoreSource) -> Result<()> {
        // The backup may be a replica's.
        self.set_standby(false)?;
        let pg_wal = self.data.join("pg_wal");
        let archive = self.data.with_file_name(ARCHIVE_FOLDER);
        // A snapshot first recovers as after a crash, from all of `pg_wal`, and cannot stop at a target until it has.
        let (folder, fetch) = if source.is_snapshot() {
            fs::create_dir_all(&archive)?;
            (archive.clone(), format!("cp ../{ARCHIVE_FOLDER}/%f %p"))
        } else {
            // When restore_command fails, the server looks in pg_wal.
            (pg_wal.clone(), "exit 1".into())
        };
        let mut heartbeat = 0;
        for piece in &source.log {
            let folders = (pg_wal.clone(), folder.clone());
            heartbeat = source.read(piece, move |piece| unpack_piece(piece, &folders.0, &folders.1)).await?;
        }
        // As a hot standby the server would require the original's limits, such as max_connections.
        let mut recovery = vec!["--hot_standby=off".to_owned(), "--max_logical_replication_workers=0".into()];
        // Without this the server syncs each file by itself before it starts.
        recovery.push("--recovery_init_sync_method=syncfs".into());
        let target = source.until.filter(|_| source.reaches_past);
        if !source.log.is_empty() {
            fs::write(self.data.join("recovery.signal"), "")?;
            recovery.extend([format!("--restore_command={fetch}"), "--recovery_target_action=promote".into()]);
            recovery.extend(target.map(|time| time.strftime("--recovery_target_time=%F %T%.6f+00").to_string()));
        }
        self.start_with(false, &recovery).await?;
        let has_all = format!("coalesce(pg_last_wal_replay_lsn(), pg_current_wal_flush_lsn()) - '0/0' >= {heartbeat}");
        ensure!(target.is_some() || self.session.is_true(&has_all).await?, "recovery has ended before the log did");
        remove_folder(&archive).await
    }
}
