//! Full backups and the WAL archive.

use std::{fs, io::SeekFrom};

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::{RestoreSource, Sink};
use ashlar_engine_replication::driver::{Backups, Dumped, Engine};
use ashlar_protocol::backup::Advance;
use async_trait::async_trait;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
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
pub struct FileRange {
    pub file: String,
    pub offset: u64,
    pub length: u64,
    /// The size of the whole file.
    pub size: u64,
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

fn time(microseconds: &str) -> Result<Timestamp> {
    Ok(Timestamp::from_microsecond(microseconds.parse()?)?)
}

#[async_trait]
impl Backups for Postgres {
    type Cursor = Cursor;
    const DUMP_BLOCKS_FAILOVER: bool = false;

    async fn size(&self) -> Result<u64> {
        let [bytes] = self.session.connect().await?.row("SELECT sum(pg_database_size(oid)) FROM pg_database").await?;
        number(&bytes)
    }

    /// A standby's backup begins at the primary's last checkpoint, and must hold all WAL since.
    async fn prepare_primary(&self, address: &str) {
        self.request_checkpoint(address).await;
    }

    async fn dump(&self, _: bool, sink: &mut Sink<'_>) -> Result<Dumped> {
        self.send_base_backup(sink).await.map(|()| Dumped::default())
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
        self.restore_from(source).await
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
