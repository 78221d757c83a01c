//! Base backups, the log in pieces, and recovery to a moment.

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

/// A commit after the mark, since recovery stops only at one that is later than its target.
const HEARTBEAT: &str = "SET synchronous_commit = local; \
    SELECT pg_logical_emit_message(true, 'ashlar', ''::text) - '0/0', pg_current_xact_id(), \
    pg_snapshot_xmin(pg_current_snapshot()), (extract(epoch FROM clock_timestamp()) * 1e6)::bigint";
const END_CLIENTS: &str = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity \
    WHERE backend_type = 'client backend' AND application_name <> 'ashlar-agent'";
const ACTIVITY: &str = "SELECT pg_snapshot_xmin(now), pg_snapshot_xmax(now), \
    (extract(epoch FROM statement_timestamp()) * 1e6)::bigint, (SELECT bytes_per_wal_segment FROM pg_control_init()) \
    FROM pg_current_snapshot() now";
/// A copy would take changes that are meant for the original, and dropping a subscription would drop the original's slot.
/// `ALTER SUBSCRIPTION` does the same, but only from within each database.
const DETACH_SUBSCRIPTIONS: &str = "UPDATE pg_subscription SET subenabled = false, subslotname = NULL";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cursor {
    history: History,
    segment_bytes: u64,
    /// Where the last heartbeat is.
    heartbeat: u64,
    /// While this is the next transaction to end, none has since the heartbeat.
    quiet_until: Option<u64>,
}

/// In a piece, a line of JSON before each stretch of a file.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Stretch {
    file: String,
    offset: u64,
    length: u64,
    /// Of the whole file.
    size: u64,
}

/// The stretches of segments that lead from one place to the other, if that is on the way.
fn route(from: &History, to: &History, size: u64) -> Option<Vec<Stretch>> {
    if from.system != to.system || !to.text.starts_with(&from.text) {
        return None;
    }
    // A timeline's first segment begins with a copy of its parent's last.
    let mut place = match from.timeline == to.timeline {
        true => Some(from.offset).filter(|offset| *offset <= to.offset)?,
        false => to.end_of(from.timeline)?.min(from.offset) / size * size,
    };
    let mut stretches = Vec::new();
    while place < to.offset {
        let segment = place / size;
        let offset = place % size;
        let holds = |timeline: &u32| to.end_of(*timeline).is_some_and(|end| segment < end / size);
        let timeline = (from.timeline..to.timeline).find(holds).unwrap_or(to.timeline);
        let file = segment_name(timeline, place, size);
        let length = (size - offset).min(to.offset - place);
        stretches.push(Stretch { file, offset, length, size });
        place += length;
    }
    Some(stretches)
}

/// Returns the place of its heartbeat.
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
        let Stretch { file, offset, length, size } = serde_json::from_str(&line)?;
        ensure!(file.trim_end_matches(".history").bytes().all(|it| it.is_ascii_hexdigit()), "{file} is no log");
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
    const DUMP_HOLDS_UP: bool = false;

    async fn dump(&self, sink: &mut Sink<'_>) -> Result<Value> {
        self.send_base_backup(sink).await?;
        Ok(Value::Null)
    }

    /// Clients can still come in over the socket, and their commits wait for a standby that does not exist.
    async fn end_writes(&self) -> Result<()> {
        self.reload(|settings| (settings.standby_names, settings.is_open) = (standby_names(&[]), false)).await?;
        while self.session.row(END_CLIENTS).await? != ["0"] {
            tokio::time::sleep(ashlar_engine_kit::driver::POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn mark(&self, since: Option<Cursor>) -> Result<(Timestamp, Cursor, Advance)> {
        let [oldest, next, now, segment_bytes] = self.session.row(ACTIVITY).await?;
        let segment_bytes = number(&segment_bytes)?;
        let (_, history) = self.describe().await?;
        if let Some(stored) = since.as_ref().map(|it| &it.history).filter(|it| history.text.starts_with(&it.text)) {
            let needed = history.end_of(stored.timeline).unwrap_or(u64::MAX).min(stored.offset);
            // A slot that stays behind only holds more of the log.
            let _ = self.release_archived_log(needed).await;
        }
        let is_quiet = |since: &&Cursor| {
            let old = &since.history;
            [&oldest, &next].map(|it| it.parse().ok()) == [since.quiet_until; 2]
                && (&old.system, &old.text, old.offset / segment_bytes)
                    == (&history.system, &history.text, history.offset / segment_bytes)
        };
        if let Some(since) = since.as_ref().filter(is_quiet) {
            return Ok((time(&now)?, since.clone(), Advance::None));
        }
        let [heartbeat, own, oldest, now] = self.session.connect().await?.row(HEARTBEAT).await?;
        let quiet_until = Some(number(&own)? + 1).filter(|_| own == oldest);
        let history = self.describe().await?.1;
        let stretches = since.and_then(|since| route(&since.history, &history, segment_bytes));
        let is_whole =
            stretches.is_some_and(|all| all.iter().all(|it| self.data.join("pg_wal").join(&it.file).exists()));
        let cursor = Cursor { history, segment_bytes, heartbeat: number(&heartbeat)?, quiet_until };
        Ok((time(&now)?, cursor, if is_whole { Advance::Contiguous } else { Advance::Gap }))
    }

    async fn send_log(&self, from: Cursor, to: Cursor, sink: &mut Sink<'_>) -> Result<Cursor> {
        let folder = self.data.join("pg_wal");
        let mut stretches = route(&from.history, &to.history, to.segment_bytes).context("the log has forked")?;
        for timeline in from.history.timeline + 1..=to.history.timeline {
            let file = format!("{timeline:08X}.history");
            let size = fs::metadata(folder.join(&file)).map(|it| it.len());
            stretches.extend(size.map(|size| Stretch { file, offset: 0, length: size, size }));
        }
        sink.send(format!("{}\n", to.heartbeat).as_bytes()).await?;
        for stretch in stretches {
            let path = folder.join(&stretch.file);
            let gone = || format!("the server has dropped {}", stretch.file);
            let mut file = tokio::fs::File::open(&path).await.with_context(gone)?;
            file.seek(SeekFrom::Start(stretch.offset)).await?;
            sink.send(format!("{}\n", serde_json::to_string(&stretch)?).as_bytes()).await?;
            // A segment that is recycled gets another name before it is written over.
            ensure!(sink.copy(file.take(stretch.length)).await? == stretch.length && path.exists(), gone());
        }
        // A rewind or a new copy may have replaced the files meanwhile.
        ensure!(self.describe().await?.1.text == to.history.text, "the log has forked");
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
        // As a hot standby it would demand the limits that the original had.
        let mut recovery = vec!["--hot_standby=off".to_owned(), "--max_logical_replication_workers=0".into()];
        let target = source.until.filter(|_| source.reaches_past);
        if !source.log.is_empty() {
            fs::write(self.data.join("recovery.signal"), "")?;
            // The server then looks in its own folder.
            recovery.extend(["--restore_command=exit 1".into(), "--recovery_target_action=promote".into()]);
            recovery.extend(target.map(|time| time.strftime("--recovery_target_time=%F %T%.6f+00").to_string()));
        }
        self.start_with(false, &recovery).await?;
        let has_all = format!("coalesce(pg_last_wal_replay_lsn(), pg_current_wal_flush_lsn()) - '0/0' >= {heartbeat}");
        ensure!(target.is_some() || self.session.holds(&has_all).await?, "recovery has ended before the log did");
        let secret = escape_literal(&scram_sha_256(self.context.require("POSTGRES_PASSWORD")?.as_bytes()));
        if self.session.holds("to_regrole('postgres') IS NOT NULL").await? {
            self.session.repair(&format!("ALTER ROLE postgres PASSWORD {secret}")).await?;
        }
        self.session.repair(DETACH_SUBSCRIPTIONS).await?;
        self.server.stop(Signal::SIGINT, Duration::MAX).await;
        // Its first promotion takes it off the original's timeline.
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
            let short = |it: Stretch| format!("{}/{} {}+{}", &it.file[7..8], &it.file[23..], it.offset, it.length);
            Some(Vec::from_iter(route(from, to, SIZE)?.into_iter().map(short)).join(", "))
        };
        let second = at(2, "1\t0/2000010\treason\n", 3 * SIZE + 5);
        assert_eq!(files(&at(1, "", SIZE + 7), &at(1, "", SIZE + 9)).unwrap(), "1/1 7+2");
        assert_eq!(files(&at(1, "", SIZE + 7), &second).unwrap(), format!("1/1 0+{SIZE}, 2/2 0+{SIZE}, 2/3 0+5"));
        assert_eq!(files(&at(1, "", 3 * SIZE + 1), &second).unwrap(), format!("2/2 0+{SIZE}, 2/3 0+5"));
        assert_eq!(files(&at(2, "1\t0/2000020\treason\n", 3 * SIZE), &second), None);
        assert_eq!(files(&at(1, "", 9), &at(1, "", 8)), None);
    }
}
