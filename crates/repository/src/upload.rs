//! Stores a file. It becomes visible only when it is complete.

use std::{
    fs,
    io::{self, BufReader, BufWriter, Read, Write},
    ops::RangeInclusive,
    os::unix::fs::PermissionsExt,
};

use anyhow::{Context, Result, anyhow};
use object_store::{ObjectStoreExt, PutPayload, path::Path};
use tokio::{
    io::{AsyncReadExt, DuplexStream},
    task::{JoinHandle, JoinSet},
    time::{Duration, timeout},
};
use tokio_util::io::SyncIoBridge;

use crate::{Passphrase, Repository, cores, encryption::Encryptor, multipart::Upload, names};

/// How many parts are sent at once, by the number of cores. With the part that is being filled, they are an upload's
/// memory use.
const PARTS_IN_FLIGHT: RangeInclusive<usize> = 2..=3;
const BUFFER_BYTES: usize = 256 << 10;
/// The time allowed for aborting an upload, which is well within a pod's grace period.
const ABORT_TIMEOUT: Duration = Duration::from_secs(10);

/// The bytes to be stored, from a thread that reads, compresses and encrypts them.
struct Parts {
    pipe: DuplexStream,
    encoder: JoinHandle<Result<()>>,
    size: usize,
}

impl Parts {
    /// Returns the next part. A short part is the last, and is returned only if all of the source was read.
    async fn next(&mut self) -> Result<Vec<u8>> {
        let mut part = Vec::with_capacity(self.size);
        while part.len() < self.size {
            if (&mut self.pipe).take((self.size - part.len()) as u64).read_buf(&mut part).await? == 0 {
                (&mut self.encoder).await?.context("cannot read the source")?;
                break;
            }
        }
        Ok(part)
    }
}

fn compress(
    produce: impl FnOnce(&mut dyn Write) -> Result<()>,
    level: Option<i32>,
    mut sink: impl Write,
) -> Result<()> {
    let Some(level) = level else { return produce(&mut sink) };
    let mut encoder = zstd::Encoder::new(sink, level)?;
    encoder.include_checksum(true)?;
    // The threads make one frame, just as a single thread does.
    if cores() > 1 {
        encoder.multithread(cores() as u32)?;
    }
    produce(&mut encoder)?;
    Ok(encoder.finish().map(drop)?)
}

fn encode(
    produce: impl FnOnce(&mut dyn Write) -> Result<()>,
    level: Option<i32>,
    passphrase: Option<Passphrase>,
    sink: impl Write,
) -> Result<()> {
    let mut sink = BufWriter::with_capacity(BUFFER_BYTES, sink);
    if let Some(passphrase) = passphrase {
        let mut encryptor = Encryptor::new(&passphrase, &mut sink)?;
        compress(produce, level, &mut encryptor)?;
        encryptor.finish()?;
    } else {
        compress(produce, level, &mut sink)?;
    }
    Ok(sink.flush()?)
}

impl Repository {
    /// Stores `source`, compressed with zstd if there is a `level`, and returns the stored size. If the upload fails,
    /// or `stop` resolves first, the upload is aborted.
    pub async fn push(
        &self,
        path: &str,
        source: impl Read + Send + 'static,
        level: Option<i32>,
        stop: impl Future<Output = ()>,
    ) -> Result<u64> {
        let copy =
            |sink: &mut dyn Write| Ok(io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, source), sink).map(drop)?);
        self.write(path, copy, level, stop).await
    }

    /// Like [`Self::push`], but stores what `produce` writes. It runs on a thread of its own.
    pub async fn write(
        &self,
        path: &str,
        produce: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
        level: Option<i32>,
        stop: impl Future<Output = ()>,
    ) -> Result<u64> {
        let object = self.object(path)?;
        let passphrase = self.passphrase.clone();
        self.create_shared_folders(&object).with_context(|| format!("cannot make a folder for {path}"))?;
        let (writer, pipe) = tokio::io::duplex(4 * BUFFER_BYTES);
        let writer = SyncIoBridge::new(writer);
        let encoder = tokio::task::spawn_blocking(move || encode(produce, level, passphrase, writer));
        let parts = Parts { pipe, encoder, size: self.layout.part_bytes };
        let mut unfinished = Vec::new();
        let outcome = tokio::select! {
            biased;
            () = stop => Err(anyhow!("it was interrupted")),
            outcome = self.send(&object, parts, &mut unfinished) => outcome,
        };
        let abort = futures::future::try_join_all(unfinished.iter_mut().map(|upload| upload.abort(self)));
        match timeout(ABORT_TIMEOUT, abort).await {
            Ok(Ok(_)) => outcome,
            _ => outcome.context("the store may be left with an unfinished upload"),
        }
        .with_context(|| format!("cannot store {path}"))
    }

    /// On a volume, creates the object's folders writable by all. The next step may run as another user, and
    /// Kubernetes does not always change the files' owner.
    fn create_shared_folders(&self, object: &Path) -> io::Result<()> {
        let Some(mut folder) = self.mount.clone() else { return Ok(()) };
        for part in object.as_ref().split('/').take(object.parts_count().saturating_sub(1)) {
            folder.push(part);
            match fs::create_dir(&folder) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => made.and_then(|()| fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)))?,
            }
        }
        Ok(())
    }

    async fn send(&self, object: &Path, mut parts: Parts, pieces: &mut Vec<Upload>) -> Result<u64> {
        let mut part = parts.next().await?;
        if part.len() < parts.size {
            let bytes = part.len() as u64;
            let payload = PutPayload::from(part);
            return Ok(self.outage.outlast(|| self.store.put(object, payload.clone())).await.map(|_| bytes)?);
        }
        let most_in_flight = cores().clamp(*PARTS_IN_FLIGHT.start(), *PARTS_IN_FLIGHT.end());
        let mut in_flight = JoinSet::new();
        let mut bytes = 0;
        for index in 0.. {
            if index % self.layout.parts_per_piece == 0 {
                pieces.push(self.begin_upload(names::piece(object, pieces.len())?).await?);
            }
            let is_last = part.len() < parts.size;
            bytes += part.len() as u64;
            self.note_progress(part.len());
            if let Some(piece) = pieces.last_mut().filter(|_| !part.is_empty()) {
                in_flight.spawn(piece.add(part, self.outage));
            }
            while in_flight.len() > if is_last { 0 } else { most_in_flight } {
                in_flight.join_next().await.transpose()?.transpose()?;
            }
            if is_last {
                break;
            }
            part = parts.next().await?;
        }
        // An old first piece is deleted first and the new one is completed last, so no reader mixes old and new pieces.
        if pieces.len() > 1 {
            self.delete(object).await?;
        }
        while let Some(piece) = pieces.last_mut() {
            piece.complete(self).await?;
            pieces.pop();
        }
        Ok(bytes)
    }
}
