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
const END: &str = "SELECT pg_current_wal_flush_lsn() - '0/0'";
const SLOT: &str = "'ashlar_' || pg_backend_pid()";

/// The WAL that is not in the tar archive yet.
struct PendingWal {
    /// The connection whose temporary slot retains this WAL.
    holder: Connection,
    timeline: u32,
    segment_bytes: u64,
    /// The LSN at which the next segment to send begins.
    next: u64,
}

impl Postgres {
    pub async fn send_base_backup(&self, sink: &mut Sink<'_>) -> Result<()> {
        let holder = self.session.connect().await?;
        // If no slot is free, `wal_keep_size` may still retain enough.
        let _ = holder.run(&format!("SELECT pg_create_physical_replication_slot({SLOT}, true, true)")).await;
        let mut command = Command::new("pg_basebackup");
        command.args(["--pgdata=-", "--format=tar", "--no-manifest", "--checkpoint=fast"]);
        command.args(["--username", self.session.role(), "--host"]).arg(&self.run);
        let [is_standby, segment_bytes] =
            holder.row("SELECT pg_is_in_recovery(), bytes_per_wal_segment FROM pg_control_init()").await?;
        // A standby cannot complete the last segment.
        if is_standby == "t" {
            return sink.run(command.arg("--wal-method=fetch")).await;
        }
        // The backup begins with a checkpoint that is later than this.
        let [start] = holder.row(END).await?;
        let segment_bytes = number(&segment_bytes)?;
        let timeline = history::newest_timeline(&self.data)?;
        let next = number(&start)? / segment_bytes * segment_bytes;
        let mut wal = PendingWal { holder, timeline, segment_bytes, next };

        command.arg("--wal-method=none").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = Process::spawn(&mut command)?;
        let (files, mut errors) = process.stdout.take().zip(process.stderr.take()).context("it has no output")?;
        let stderr = tokio::spawn(async move {
            let mut text = Vec::new();
            let _ = errors.read_to_end(&mut text).await;
            String::from_utf8_lossy(&text).trim().to_owned()
        });
        let is_complete = self.send_files(BufReader::with_capacity(BUFFER_BYTES, files), &mut wal, sink).await?;
        ensure!(process.wait().await.success() && is_complete, "pg_basebackup has failed: {}", stderr.await?);
        // The end of a backup completes its segment.
        self.send_segments(&mut wal, sink).await?;
        for name in (2..=timeline).map(|timeline| format!("{timeline:08X}.history")) {
            if self.data.join("pg_wal").join(&name).exists() {
                self.send_wal_file(&name, sink).await?;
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

    async fn send_segments(&self, wal: &mut PendingWal, sink: &mut Sink<'_>) -> Result<()> {
        let [end] = wal.holder.row(END).await?;
        while wal.next + wal.segment_bytes <= number(&end)? {
            self.send_wal_file(&history::segment_name(wal.timeline, wal.next, wal.segment_bytes), sink).await?;
            wal.next += wal.segment_bytes;
            let advance = format!(
                "SELECT pg_replication_slot_advance(slot_name, '0/0'::pg_lsn + {next}) FROM pg_replication_slots \
                 WHERE slot_name = {SLOT} AND restart_lsn - '0/0' < {next}",
                next = wal.next
            );
            wal.holder.run(&advance).await?;
        }
        Ok(())
    }

    async fn send_wal_file(&self, name: &str, sink: &mut Sink<'_>) -> Result<()> {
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
        ensure!(sink.copy(file.take(size)).await? == size && path.exists(), gone());
        sink.send(&vec![0; (size.next_multiple_of(BLOCK_BYTES as u64) - size) as usize]).await
    }
}
