//! Full backups, the WAL archive, and point-in-time recovery.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    path::Path,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::{RestoreSource, Signal, Sink};
use ashlar_engine_replication::driver::{Backups, Engine};
use ashlar_protocol::backup::Advance;
use async_trait::async_trait;
use jiff::Timestamp;
use postgres_protocol::{escape::escape_literal, password::scram_sha_256};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use super::{
    Postgres,
    history::{History, segment_name},
    number,
    settings::standby_names,
};

/// Commits a transaction after the mark, since recovery stops only at a commit that is later than its target.
const HEARTBEAT: &str = "SET synchronous_commit = local; \
    SELECT pg_logical_emit_message(true, 'ashlar', ''::text) - '0/0', pg_current_xact_id(), \
    pg_snapshot_xmin(pg_current_snapshot()), (extract(epoch FROM clock_timestamp()) * 1e6)::bigint";
const END_CLIENTS: &str = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity \
    WHERE backend_type = 'client backend' AND application_name <> 'ashlar-agent'";
const ACTIVITY: &str = "SELECT pg_snapshot_xmin(now), pg_snapshot_xmax(now), \
    (extract(epoch FROM statement_timestamp()) * 1e6)::bigint, (SELECT bytes_per_wal_segment FROM pg_control_init()) \
    FROM pg_current_snapshot() now";
/// A restored database would consume changes that are meant for the original, and dropping a subscription would drop
/// the original's slot. `ALTER SUBSCRIPTION` does the same, but only from within each database.
const DETACH_SUBSCRIPTIONS: &str = "UPDATE pg_subscription SET subenabled = false, subslotname = NULL";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cursor {
    history: History,
    segment_bytes: u64,
    /// The LSN of the last heartbeat.
    heartbeat: u64,
    /// A transaction ID. While it is the next to end, no transaction has ended since the heartbeat.
    quiet_until: Option<u64>,
}

/// A byte range of a file in `pg_wal`. In a piece of the archive, it is a line of JSON before those bytes.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct FileRange {
    file: String,
    offset: u64,
    length: u64,
    /// The size of the whole file.
    size: u64,
}

/// The ranges of WAL segments between two positions, or None if `from` is not in the history of `to`.
fn wal_ranges(from: &History, to: &History, size: u64) -> Option<Vec<FileRange>> {
    if from.system != to.system || !to.text.starts_with(&from.text) {
        return None;
    }
    // A timeline's first segment begins with a copy of its parent's last.
    let mut lsn = if from.timeline == to.timeline {
        Some(from.offset).filter(|offset| *offset <= to.offset)?
    } else {
        to.end_of(from.timeline)?.min(from.offset) / size * size
    };
    let mut ranges = Vec::new();
    while lsn < to.offset {
        let segment = lsn / size;
        let offset = lsn % size;
        let contains_segment = |timeline: &u32| to.end_of(*timeline).is_some_and(|end| segment < end / size);
        let timeline = (from.timeline..to.timeline).find(contains_segment).unwrap_or(to.timeline);
        let file = segment_name(timeline, lsn, size);
        let length = (size - offset).min(to.offset - lsn);
        ranges.push(FileRange { file, offset, length, size });
        lsn += length;
    }
    Some(ranges)
}

/// Writes a piece of the archive into `folder`, and returns the LSN of its heartbeat.
fn unpack_piece(source: &mut dyn Read, folder: &Path) -> Result<u64> {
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
        let mut file = File::options().write(true).create(true).truncate(false).open(folder.join(file))?;
        file.set_len(size)?;
        file.seek(SeekFrom::Start(offset))?;
        ensure!(io::copy(&mut source.by_ref().take(length), &mut file)? == length, "it is cut short");
    }
}

fn time(microseconds: &str) -> Result<Timestamp> {
    Ok(Timestamp::from_microsecond(microseconds.parse()?)?)
}

#[async_trait]
impl Backups for Postgres {
    type Cursor = Cursor;
    const DUMP_BLOCKS_FAILOVER: bool = false;

    async fn dump(&self, sink: &mut Sink<'_>) -> Result<Value> {
        self.send_base_backup(sink).await?;
        Ok(Value::Null)
    }

    /// Clients can still connect over the Unix socket, but their commits wait for a standby that does not exist.
    async fn end_writes(&self) -> Result<()> {
        self.reload(|settings| {
            settings.standby_names = standby_names(&[]);
            settings.accepts_clients = false;
        })
        .await?;
        while self.session.row(END_CLIENTS).await? != ["0"] {
            tokio::time::sleep(ashlar_engine_kit::driver::POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn mark(&self, since: Option<Cursor>) -> Result<(Timestamp, Cursor, Advance)> {
        let [oldest, next, now, segment_bytes] = self.session.row(ACTIVITY).await?;
        let segment_bytes = number(&segment_bytes)?;
        let (_, history) = self.describe_primary().await?;
        if let Some(Cursor { history: stored, .. }) = &since
            && history.text.starts_with(&stored.text)
        {
            let needed = history.end_of(stored.timeline).unwrap_or(u64::MAX).min(stored.offset);
            // A failure is harmless: a slot that stays behind only retains more WAL.
            let _ = self.release_archived_wal(needed).await;
        }
        let is_quiet = |since: &&Cursor| {
            let old = &since.history;
            [&oldest, &next].map(|xid| xid.parse().ok()) == [since.quiet_until; 2]
                && (&old.system, &old.text, old.offset / segment_bytes)
                    == (&history.system, &history.text, history.offset / segment_bytes)
        };
        if let Some(since) = since.as_ref().filter(is_quiet) {
            return Ok((time(&now)?, since.clone(), Advance::None));
        }
        let [heartbeat, own, oldest, now] = self.session.connect().await?.row(HEARTBEAT).await?;
        let quiet_until = Some(number(&own)? + 1).filter(|_| own == oldest);
        let history = self.describe_primary().await?.1;
        let ranges = since.and_then(|since| wal_ranges(&since.history, &history, segment_bytes));
        let is_complete =
            ranges.is_some_and(|all| all.iter().all(|range| self.data.join("pg_wal").join(&range.file).exists()));
        let cursor = Cursor { history, segment_bytes, heartbeat: number(&heartbeat)?, quiet_until };
        Ok((time(&now)?, cursor, if is_complete { Advance::Contiguous } else { Advance::Gap }))
    }

    async fn send_log(&self, from: Cursor, to: Cursor, sink: &mut Sink<'_>) -> Result<Cursor> {
        let folder = self.data.join("pg_wal");
        let mut ranges = wal_ranges(&from.history, &to.history, to.segment_bytes).context("the log has forked")?;
        for timeline in from.history.timeline + 1..=to.history.timeline {
            let file = format!("{timeline:08X}.history");
            let size = fs::metadata(folder.join(&file)).map(|metadata| metadata.len());
            if let Ok(size) = size {
                ranges.push(FileRange { file, offset: 0, length: size, size });
            }
        }
        sink.send(format!("{}\n", to.heartbeat).as_bytes()).await?;
        for range in ranges {
            let path = folder.join(&range.file);
            let gone = || format!("the server has dropped {}", range.file);
            let mut file = tokio::fs::File::open(&path).await.with_context(gone)?;
            file.seek(SeekFrom::Start(range.offset)).await?;
            sink.send(format!("{}\n", serde_json::to_string(&range)?).as_bytes()).await?;
            // The server renames a segment before it recycles it, so a path that still exists was not overwritten.
            ensure!(sink.copy(file.take(range.length)).await? == range.length && path.exists(), gone());
        }
        // pg_rewind or a new clone may have replaced the files meanwhile.
        ensure!(self.describe_primary().await?.1.text == to.history.text, "the log has forked");
        Ok(to)
    }

    async fn restore(&self, source: &RestoreSource) -> Result<()> {
        self.clear().await?;
        let data = self.data.clone();
        source.read_full(move |tar| Ok(tar::Archive::new(tar).unpack(data)?)).await?;
        if source.as_replica {
            return Ok(());
        }
        // The backup may be a replica's.
        self.set_standby(false)?;
        let mut heartbeat = 0;
        for piece in &source.log {
            let folder = self.data.join("pg_wal");
            heartbeat = source.read(piece, move |piece| unpack_piece(piece, &folder)).await?;
        }
        // As a hot standby the server would require the original's limits, such as max_connections.
        let mut recovery = vec!["--hot_standby=off".to_owned(), "--max_logical_replication_workers=0".into()];
        let target = source.until.filter(|_| source.reaches_past);
        if !source.log.is_empty() {
            fs::write(self.data.join("recovery.signal"), "")?;
            // When restore_command fails, the server looks in pg_wal.
            recovery.extend(["--restore_command=exit 1".into(), "--recovery_target_action=promote".into()]);
            recovery.extend(target.map(|time| time.strftime("--recovery_target_time=%F %T%.6f+00").to_string()));
        }
        self.start_with(false, &recovery).await?;
        let has_all = format!("coalesce(pg_last_wal_replay_lsn(), pg_current_wal_flush_lsn()) - '0/0' >= {heartbeat}");
        ensure!(target.is_some() || self.session.is_true(&has_all).await?, "recovery has ended before the log did");
        let secret = escape_literal(&scram_sha_256(self.context.require("POSTGRES_PASSWORD")?.as_bytes()));
        if self.session.is_true("to_regrole('postgres') IS NOT NULL").await? {
            self.session.repair(&format!("ALTER ROLE postgres PASSWORD {secret}")).await?;
        }
        self.session.repair(DETACH_SUBSCRIPTIONS).await?;
        self.server.stop(Signal::SIGINT, Duration::MAX).await;
        // As a standby it must be promoted, which takes it off the original's timeline.
        self.set_standby(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: u64 = 0x100_0000;

    #[test]
    fn the_log_is_followed_over_a_promotion_and_never_onto_another_branch() {
        let at = |timeline, text: &str, offset| History { timeline, text: text.into(), offset, ..Default::default() };
        let files = |from: &History, to: &History| {
            let short = |range: FileRange| {
                format!("{}/{} {}+{}", &range.file[7..8], &range.file[23..], range.offset, range.length)
            };
            Some(Vec::from_iter(wal_ranges(from, to, SIZE)?.into_iter().map(short)).join(", "))
        };
        let second = at(2, "1\t0/2000010\treason\n", 3 * SIZE + 5);
        assert_eq!(files(&at(1, "", SIZE + 7), &at(1, "", SIZE + 9)).unwrap(), "1/1 7+2");
        assert_eq!(files(&at(1, "", SIZE + 7), &second).unwrap(), format!("1/1 0+{SIZE}, 2/2 0+{SIZE}, 2/3 0+5"));
        assert_eq!(files(&at(1, "", 3 * SIZE + 1), &second).unwrap(), format!("2/2 0+{SIZE}, 2/3 0+5"));
        assert_eq!(files(&at(2, "1\t0/2000020\treason\n", 3 * SIZE), &second), None);
        assert_eq!(files(&at(1, "", 9), &at(1, "", 8)), None);
    }
}
