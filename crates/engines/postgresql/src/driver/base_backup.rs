//! A base backup as one tar archive. `pg_basebackup` can add the WAL only at the end, so the server would have to
//! retain all of it until then. Here each segment goes in between two data files as soon as it is complete.

use std::{fs, process::Stdio, time::Duration};

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::{Process, Sink};
use tokio::{
    io::{AsyncRead, AsyncReadExt, BufReader},
    process::Command,
    time::Instant,
};

use super::{Postgres, history, number, session::Connection};

const BLOCK_BYTES: usize = 512;
const BUFFER_BYTES: usize = 256 << 10;
const WAL_PERIOD: Duration = Duration::from_secs(1);
/// The end of the WAL that the data files can depend on.
const END: &str = "SELECT CASE WHEN pg_is_in_recovery() \
    THEN greatest(pg_last_wal_replay_lsn(), (pg_control_recovery()).min_recovery_end_lsn) \
    ELSE pg_current_wal_flush_lsn() END - '0/0'";
const SLOT: &str = "'ashlar_' || pg_backend_pid()";

/// The WAL that is not in the tar archive yet.
struct PendingWal {
    /// The connection whose temporary slot retains this WAL.
    holder: Connection,
    /// The timeline on which the backup begins. A standby may follow a later one meanwhile.
    timeline: u32,
    segment_bytes: u64,
    /// The LSN at which the next segment to send begins.
    next: u64,
}

impl Postgres {
    pub async fn send_base_backup(&self, sink: &mut Sink<'_>) -> Result<()> {
        let holder = self.session.connect().await?;
        let [is_standby, segment_bytes] =
            holder.row("SELECT pg_is_in_recovery(), bytes_per_wal_segment FROM pg_control_init()").await?;
        let is_standby = is_standby == "t";
        if is_standby {
            holder.run("CHECKPOINT").await?;
        }
        // If no slot is free, `wal_keep_size` may still retain enough.
        let _ = holder.run(&format!("SELECT pg_create_physical_replication_slot({SLOT}, true, true)")).await;
        let mut command = Command::new("pg_basebackup");
        command.args(["--pgdata=-", "--format=tar", "--no-manifest", "--checkpoint=fast"]);
        command.args(["--username", self.session.role(), "--host"]).arg(&self.run);
        // The backup begins with a checkpoint that is no earlier than this.
        let (start, timeline) = if is_standby {
            let [redo, timeline] =
                holder.row("SELECT redo_lsn - '0/0', timeline_id FROM pg_control_checkpoint()").await?;
            (redo, timeline.parse()?)
        } else {
            let [end] = holder.row(END).await?;
            (end, history::newest_timeline(&self.data)?)
        };
        let segment_bytes = number(&segment_bytes)?;
        let next = number(&start)? / segment_bytes * segment_bytes;
        let mut wal = PendingWal { holder, timeline, segment_bytes, next };

        command.arg("--wal-method=none").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = Process::spawn(&mut command)?;
        let (files, mut errors) = process.stdout.take().zip(process.stderr.take()).context("it has no output")?;
        // With the default pipe size of 64 KiB, the program and the agent would keep waiting for each other.
        #[cfg(target_os = "linux")]
        let _ = nix::fcntl::fcntl(&files, nix::fcntl::F_SETPIPE_SZ(4 * BUFFER_BYTES as i32));
        let stderr = tokio::spawn(async move {
            let mut text = Vec::new();
            let _ = errors.read_to_end(&mut text).await;
            String::from_utf8_lossy(&text).trim().to_owned()
        });
        let is_complete = self.send_files(BufReader::with_capacity(BUFFER_BYTES, files), &mut wal, sink).await?;
        ensure!(process.wait().await.success() && is_complete, "pg_basebackup has failed: {}", stderr.await?);
        let end = self.send_segments(&mut wal, sink).await?;
        // Only on a primary does the end of a backup complete its segment.
        if is_standby && end > wal.next {
            self.send_segment(&wal, end - wal.next, sink).await?;
        }
        for name in (2..=history::newest_timeline(&self.data)?).map(|timeline| format!("{timeline:08X}.history")) {
            if self.data.join("pg_wal").join(&name).exists() {
                self.send_wal_file(&name, u64::MAX, sink).await?;
            }
        }
        sink.send(&[0; 2 * BLOCK_BYTES]).await
    }

    /// Passes on the tar archive without its end marker. Returns whether that marker was reached.
    async fn send_files(
        &self,
        mut tar: impl AsyncRead + Unpin,
        wal: &mut PendingWal,
        sink: &mut Sink<'_>,
    ) -> Result<bool> {
        let mut header = [0; BLOCK_BYTES];
        let mut checked_at = Instant::now();
        while tar.read_exact(&mut header).await.is_ok() {
            if header == [0; BLOCK_BYTES] {
                tokio::io::copy(&mut tar, &mut tokio::io::sink()).await?;
                return Ok(true);
            }
            if checked_at.elapsed() > WAL_PERIOD {
                self.send_segments(wal, sink).await?;
                checked_at = Instant::now();
            }
            let length = tar::Header::from_byte_slice(&header).entry_size()?.next_multiple_of(BLOCK_BYTES as u64);
            sink.copy(AsyncReadExt::chain(&header[..], (&mut tar).take(length))).await?;
        }
        Ok(false)
    }

    /// Sends the segments that are complete. Returns the end of the WAL.
    async fn send_segments(&self, wal: &mut PendingWal, sink: &mut Sink<'_>) -> Result<u64> {
        let [end] = wal.holder.row(END).await?;
        while wal.next + wal.segment_bytes <= number(&end)? {
            self.send_segment(wal, wal.segment_bytes, sink).await?;
            wal.next += wal.segment_bytes;
            let advance = format!(
                "SELECT pg_replication_slot_advance(slot_name, '0/0'::pg_lsn + {next}) FROM pg_replication_slots \
                 WHERE slot_name = {SLOT} AND restart_lsn - '0/0' < {next}",
                next = wal.next
            );
            wal.holder.run(&advance).await?;
        }
        number(&end)
    }

    /// Sends the next segment, of each timeline that has one.
    async fn send_segment(&self, wal: &PendingWal, length: u64, sink: &mut Sink<'_>) -> Result<()> {
        let name = |timeline| history::segment_name(timeline, wal.next, wal.segment_bytes);
        let timelines = wal.timeline..=history::newest_timeline(&self.data)?;
        let names = Vec::from_iter(timelines.map(name).filter(|name| self.data.join("pg_wal").join(name).exists()));
        ensure!(!names.is_empty(), "the server has dropped {}", name(wal.timeline));
        for name in names {
            self.send_wal_file(&name, length, sink).await?;
        }
        Ok(())
    }

    /// Sends the first `length` bytes of a file, and zeros in place of the rest.
    async fn send_wal_file(&self, name: &str, length: u64, sink: &mut Sink<'_>) -> Result<()> {
        let path = self.data.join("pg_wal").join(name);
        let gone = || format!("the server has dropped {name}");
        let size = fs::metadata(&path).with_context(gone)?.len();
        let file = tokio::fs::File::open(&path).await.with_context(gone)?;
        let mut header = tar::Header::new_ustar();
        header.set_path(format!("pg_wal/{name}"))?;
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(size);
        header.set_mode(0o600);
        header.set_cksum();
        sink.send(header.as_bytes()).await?;
        // The server renames a segment before it recycles it, so a path that still exists was not overwritten.
        let length = length.min(size);
        ensure!(sink.copy(file.take(length)).await? == length && path.exists(), gone());
        sink.copy(tokio::io::repeat(0).take(size.next_multiple_of(BLOCK_BYTES as u64) - length)).await.map(drop)
    }
}
