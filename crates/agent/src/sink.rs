//! Streaming bytes to a peer in chunks. Only the reply after the last chunk says whether the data is complete.

use std::{process::Stdio, time::Duration};

use anyhow::Context as _;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::Command,
};

use crate::{Process, capture::Capture, link::Link};

const CHUNK_BYTES: usize = 256 << 10;

/// Where a driver writes the data of a backup.
pub struct Sink<'a> {
    link: &'a mut Link,
    /// How long the peer may read nothing.
    timeout: Duration,
    is_inside_chunk: bool,
}

impl<'a> Sink<'a> {
    pub(crate) fn new(link: &'a mut Link, timeout: Duration) -> Self {
        Self { link, timeout, is_inside_chunk: false }
    }

    pub async fn send(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        for chunk in bytes.chunks(CHUNK_BYTES) {
            self.is_inside_chunk = true;
            let sending = async {
                // In one piece, or the length would be a packet of its own.
                self.link.stream.write_all(&[&(chunk.len() as u32).to_be_bytes(), chunk].concat()).await?;
                self.link.stream.flush().await
            };
            tokio::time::timeout(self.timeout, sending).await.context("the receiver has stopped reading")??;
            self.is_inside_chunk = false;
        }
        Ok(())
    }

    /// Sends all of `source`, and returns the number of bytes.
    pub async fn copy(&mut self, mut source: impl AsyncRead + Unpin) -> anyhow::Result<u64> {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        let mut total = 0;
        while source.read_buf(&mut chunk).await? > 0 {
            self.send(&chunk).await?;
            total += chunk.len() as u64;
            chunk.clear();
        }
        Ok(total)
    }

    /// Runs a program and sends its standard output. Fails if the program fails.
    pub async fn run(&mut self, command: &mut Command) -> anyhow::Result<()> {
        self.drain(Process::spawn_helper(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()))?)
            .await
    }

    pub(crate) async fn drain(&mut self, mut process: Process) -> anyhow::Result<()> {
        let stdout = process.stdout.take().context("the program has no output")?;
        // With the default pipe size of 64 KiB, the program and the agent would keep waiting for each other.
        #[cfg(target_os = "linux")]
        let _ = nix::fcntl::fcntl(&stdout, nix::fcntl::F_SETPIPE_SZ(4 * CHUNK_BYTES as i32));
        let running = async { Capture::default().finish(&mut process).await.checked() };
        tokio::try_join!(self.copy(stdout), running).map(drop)
    }

    /// Sends the empty chunk that ends the data. The outer error is the connection's; the inner one goes to the peer.
    pub(crate) async fn end<T>(self, result: anyhow::Result<T>) -> anyhow::Result<anyhow::Result<T>> {
        if self.is_inside_chunk {
            // Anything sent now would be taken for data.
            return result.map(Ok);
        }
        self.link.stream.write_u32(0).await?;
        Ok(result)
    }
}

/// Reads one chunk. Returns `None` after the last chunk.
pub async fn next_chunk(link: &mut Link) -> anyhow::Result<Option<Vec<u8>>> {
    // An agent that does not understand the request sends only a reply. No valid length begins with this byte.
    if link.stream.fill_buf().await.context("the data broke off")?.first() == Some(&b'{') {
        link.receive_reply().await?;
        anyhow::bail!("the agent has replied without any data");
    }
    let length = link.stream.read_u32().await.context("the data broke off")? as usize;
    anyhow::ensure!(length <= ashlar_protocol::MAX_MESSAGE_BYTES, "a chunk is too long");
    let mut chunk = vec![0; length];
    link.stream.read_exact(&mut chunk).await.context("the data broke off")?;
    Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
}
