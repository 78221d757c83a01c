//! Streaming data from a database's agent into the repository.

use std::{
    io::{self, Cursor, Read, Write},
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use anyhow::{Context as _, Result};
use ashlar_protocol::{
    backup::{Extract, env},
    peer::Request,
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::{sync::mpsc, time::timeout};

use super::Worker;
use crate::{link::Link, sink::next_chunk};

pub const COMPRESSION_LEVEL: Option<i32> = Some(1);
const CHUNKS_IN_FLIGHT: usize = 8;
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the agent may send nothing. An engine may write a snapshot, or make a checkpoint, before its first byte.
const MAX_SILENCE: Duration = Duration::from_secs(1800);

/// Reads chunks from a channel. The data ends without an error only at an empty chunk, which is sent once the agent
/// has confirmed that the data is complete.
pub struct Chunks {
    receiver: mpsc::Receiver<Vec<u8>>,
    current: Cursor<Vec<u8>>,
    is_over: bool,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 && !self.is_over {
            let chunk = self.receiver.blocking_recv().ok_or(io::ErrorKind::UnexpectedEof)?;
            self.is_over = chunk.is_empty();
            self.current = Cursor::new(chunk);
        }
        self.current.read(buffer)
    }
}

impl Worker {
    /// Stores the requested data at `path`. Returns the agent's reply and the size of the file.
    pub async fn store<T: DeserializeOwned>(&self, what: Extract, path: &str) -> Result<(T, u64)> {
        self.receive(what, async |mut source| {
            let copy = move |sink: &mut dyn Write| Ok(io::copy(&mut source, sink).map(drop)?);
            self.repository.write(path, copy, COMPRESSION_LEVEL, self.upload_cancelled()).await
        })
        .await
    }

    /// Gives the requested data to `upload`. Returns the agent's reply and the result of `upload`.
    pub async fn receive<T: DeserializeOwned, U>(
        &self,
        what: Extract,
        upload: impl AsyncFnOnce(Chunks) -> Result<U>,
    ) -> Result<(T, U)> {
        let (sender, receiver) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let receiving = async move {
            let reply = tokio::select! {
                reply = self.extract(what, Some(&sender)) => reply?,
                () = sender.closed() => return Ok(None),
            };
            let _ = sender.send(Vec::new()).await;
            anyhow::Ok(Some(reply))
        };
        // Both futures run to their ends, so that the upload is aborted if its source fails.
        let (reply, stored) =
            tokio::join!(receiving, upload(Chunks { receiver, current: Cursor::default(), is_over: false }));
        let reply = reply?;
        let stored = stored?;
        Ok((reply.context("the upload has ended early")?, stored))
    }

    /// Sends a request to the database's agent, passes its chunks to `sink`, and returns its reply.
    pub async fn extract<T: DeserializeOwned>(&self, what: Extract, sink: Option<&mpsc::Sender<Vec<u8>>>) -> Result<T> {
        let address = self.context.require(env::SOURCE)?;
        let exchange = async {
            self.awaits_database.store(true, Relaxed);
            let mut link = timeout(DIAL_TIMEOUT, Link::connect(&self.context, &address)).await??;
            link.send(&Request::Extract { what }).await?;
            while let Some(chunk) =
                timeout(MAX_SILENCE, next_chunk(&mut link)).await.context("it has fallen silent")??
            {
                self.repository.note_progress(chunk.len());
                self.received.fetch_add(chunk.len() as u64, Relaxed);
                self.awaits_database.store(false, Relaxed);
                let _ = sink.context("it sends data that was not asked for")?.send(chunk).await;
                self.awaits_database.store(true, Relaxed);
            }
            timeout(MAX_SILENCE, link.receive_reply()).await?
        };
        let pod = self.context.var("DP_TARGET_POD_NAME").unwrap_or_default();
        let reply = exchange.await;
        self.awaits_database.store(false, Relaxed);
        let reply: Value = reply.with_context(|| format!("cannot read from pod {pod}"))?;
        serde_json::from_value(reply).with_context(|| format!("the agent of pod {pod} cannot be understood"))
    }
}
