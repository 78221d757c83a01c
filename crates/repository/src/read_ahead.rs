//! Keeps the network and the cores busy while a large file is read.

use std::{
    io::{self, Cursor, Read},
    ops::Range,
    sync::mpsc::{Receiver, sync_channel},
};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use object_store::{GetOptions, ObjectMeta};

use crate::Repository;

/// One connection to a store carries far less than a disk writes, so an object is fetched in several ranges at once.
pub const RANGE_BYTES: u64 = 8 << 20;
const RANGES_IN_FLIGHT: usize = 4;
const CHUNK_BYTES: u64 = 512 << 10;
const CHUNKS_IN_FLIGHT: usize = 4;

impl Repository {
    /// The object's bytes from `start` on.
    pub(crate) fn ranges(&self, meta: ObjectMeta, start: u64) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        let repository = self.clone();
        let size = meta.size;
        let fetch = move |start: u64| {
            let range = start..size.min(start + RANGE_BYTES);
            let task = tokio::spawn(repository.clone().range(meta.clone(), range));
            async { io::Result::Ok(stream::iter(task.await??.into_iter().map(Ok))) }
        };
        stream::iter((start..size).step_by(RANGE_BYTES as usize)).map(fetch).buffered(RANGES_IN_FLIGHT).try_flatten()
    }

    async fn range(self, meta: ObjectMeta, range: Range<u64>) -> io::Result<Vec<Bytes>> {
        let attempt = || async {
            let found = self.store.get_opts(&meta.location, GetOptions::new().with_range(Some(range.clone()))).await?;
            Ok((found.meta.clone(), found.into_stream().try_collect::<Vec<_>>().await?))
        };
        let (found, chunks) = self.outage.outlast(attempt).await.map_err(io::Error::other)?;
        if (&found.e_tag, found.size) != (&meta.e_tag, meta.size) {
            return Err(io::Error::other("it has been replaced meanwhile"));
        }
        if chunks.iter().map(|chunk| chunk.len() as u64).sum::<u64>() != range.end - range.start {
            return Err(io::Error::other("the store has broken off"));
        }
        Ok(chunks)
    }
}

/// Reads its source on another thread, so that decoding and writing overlap.
pub struct ReadAhead {
    /// An empty chunk is the end.
    receiver: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
    is_over: bool,
}

impl ReadAhead {
    pub fn new(mut source: impl Read + Send + 'static) -> Self {
        let (sender, receiver) = sync_channel(CHUNKS_IN_FLIGHT);
        // After an error the source is read again, because each later read must fail as the source would make it.
        tokio::task::spawn_blocking(move || {
            loop {
                let mut chunk = Vec::with_capacity(CHUNK_BYTES as usize);
                let read = source.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk);
                let is_last = matches!(read, Ok(0));
                if sender.send(read.map(|_| chunk)).is_err() || is_last {
                    break;
                }
            }
        });
        Self { receiver, current: Cursor::default(), is_over: false }
    }
}

impl Read for ReadAhead {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 && !self.is_over {
            let chunk = self.receiver.recv().map_err(io::Error::other)??;
            self.is_over = chunk.is_empty();
            self.current = Cursor::new(chunk);
        }
        self.current.read(buffer)
    }
}
