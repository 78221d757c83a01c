//! Reading a file back.

use std::{
    io::{self, BufReader, BufWriter, Read, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Result, anyhow, ensure};
use futures::TryStreamExt;
use object_store::{GetOptions, GetRange, GetResultPayload, ObjectMeta, path::Path};
use tokio::runtime::Handle;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{
    Repository, cores,
    encryption::Decryptor,
    error::{Damage, Damaged, describe},
    names,
    read_ahead::{RANGE_BYTES, ReadAhead},
};

const BUFFER_BYTES: usize = 256 << 10;
/// What upstream's command adds to the name of a file that it has encrypted.
const UPSTREAM_SUFFIX: &str = ".enc";

/// One object of a file, while it is being read.
struct Piece {
    bytes: Box<dyn Read + Send>,
    meta: ObjectMeta,
    /// The offset at which this request began. `offset` is the position that it has reached.
    start: u64,
    offset: u64,
    is_remote: bool,
}

impl Piece {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer)?;
        self.offset += count as u64;
        if count == 0 && self.offset < self.meta.size {
            return Err(io::Error::other("the store has broken off"));
        }
        Ok(count)
    }
}

/// Reads the pieces of a file in order. Reading blocks the thread.
struct Pieces {
    repository: Repository,
    first: Path,
    number: usize,
    current: Piece,
    /// The first error. Every later read returns it again, or the caller would mistake the early end for damage.
    failure: Option<Failure>,
}

/// A read error that can be returned more than once.
#[derive(Clone)]
enum Failure {
    Damage(Damage),
    Other(String),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        error.downcast().map_or_else(|error| Self::Other(describe(&error)), Self::Damage)
    }
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Damage(damage) => damage.into(),
            Failure::Other(message) => Self::other(message),
        }
    }
}

impl Pieces {
    async fn open(&self, object: &Path, number: usize, offset: u64) -> Result<Piece> {
        let piece = self.repository.piece(object, offset).await?;
        Ok(piece.ok_or(Damage::MissingPiece(number))?)
    }

    fn advance(&mut self, buffer: &mut [u8]) -> Result<usize> {
        loop {
            match self.current.read(buffer) {
                Ok(0) if self.current.meta.size == self.repository.layout.piece_bytes() => {
                    let object = names::piece(&self.first, self.number + 1)?;
                    let number = self.number + 1;
                    self.current = Handle::current().block_on(self.open(&object, number, 0))?;
                    self.number = number;
                }
                Ok(count) => return Ok(count),
                // The store's client resumes only in a request's first three minutes, and a restore may take hours.
                Err(_)
                    if self.current.is_remote
                        && (self.current.start + 1..self.current.meta.size).contains(&self.current.offset) =>
                {
                    let old = &self.current.meta;
                    let rest =
                        Handle::current().block_on(self.open(&old.location, self.number, self.current.offset))?;
                    ensure!(
                        (&rest.meta.e_tag, rest.meta.size) == (&old.e_tag, old.size),
                        "it has been replaced meanwhile"
                    );
                    self.current = rest;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = match &self.failure {
            Some(failure) => Err(failure.clone()),
            None if buffer.is_empty() => Ok(0),
            None => self.advance(buffer).map_err(Failure::from),
        };
        self.failure = result.clone().err();
        let count = result?;
        self.repository.note_progress(count);
        self.repository.downloaded.fetch_add(count as u64, Relaxed);
        Ok(count)
    }
}

impl Repository {
    async fn piece(&self, object: &Path, start: u64) -> Result<Option<Piece>> {
        let options = GetOptions { range: (start > 0).then_some(GetRange::Offset(start)), ..Default::default() };
        let found = match self.outage.outlast(|| self.store.get_opts(object, options.clone())).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            found => found?,
        };
        let (bytes, is_remote): (Box<dyn Read + Send>, _) = match found.payload {
            GetResultPayload::File(file, _) => (Box::new(file), false),
            GetResultPayload::Stream(_) if found.meta.size > start + 2 * RANGE_BYTES => {
                (Box::new(SyncIoBridge::new(StreamReader::new(Box::pin(self.ranges(found.meta.clone(), start))))), true)
            }
            GetResultPayload::Stream(body) => {
                (Box::new(SyncIoBridge::new(StreamReader::new(body.map_err(io::Error::other)))), true)
            }
        };
        Ok(Some(Piece { bytes, meta: found.meta, start, offset: start, is_remote }))
    }

    /// Copies a file to `sink`. Damage to a compressed or encrypted file may be found only at its end, so what `sink`
    /// has received is valid only if the call succeeds.
    pub async fn pull(&self, path: &str, is_compressed: bool, sink: impl Write + Send + 'static) -> Result<()> {
        let copy = |source: &mut dyn Read| {
            let mut sink = BufWriter::with_capacity(BUFFER_BYTES, sink);
            Ok(io::copy(source, &mut sink).and_then(|_| sink.flush())?)
        };
        self.read(path, is_compressed, copy).await
    }

    /// Like [`Self::pull`], but passes the file's content to `consume`, which runs on a thread of its own.
    pub async fn read<T: Send + 'static>(
        &self,
        path: &str,
        is_compressed: bool,
        consume: impl FnOnce(&mut dyn Read) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let saw_damage = Arc::new(AtomicBool::new(false));
        let work = async {
            let first = self.object(path)?;
            let Some(current) = self.piece(&first, 0).await? else { return Err(self.explain_absence(path).await?) };
            let is_large = current.meta.size > RANGE_BYTES;
            let pieces = Pieces { repository: self.clone(), first, number: 0, current, failure: None };
            let passphrase = self.passphrase.clone();
            let saw_damage = saw_damage.clone();
            let decode = move || {
                let mut source: Box<dyn Read + Send> = Box::new(BufReader::with_capacity(BUFFER_BYTES, pieces));
                if let Some(passphrase) = passphrase {
                    source = Box::new(Decryptor::new(&passphrase, source)?);
                }
                if is_compressed {
                    source = Box::new(Decompressor(zstd::Decoder::new(Marked(source))?));
                }
                if is_large && cores() > 1 {
                    source = Box::new(ReadAhead::new(source));
                }
                consume(&mut BufReader::with_capacity(BUFFER_BYTES, DamageDetector { source, saw_damage }))
            };
            tokio::task::spawn_blocking(decode).await?
        };
        work.await.map_err(|error| {
            let is_damage = saw_damage.load(Relaxed)
                || error.is::<Damage>()
                || error.downcast_ref().is_some_and(Damage::is_cause_of);
            if is_damage {
                error.context(Damaged { path: path.into() })
            } else {
                error.context(format!("cannot read {path}"))
            }
        })
    }

    /// Returns the error for a file that was not found. The file may exist with another kind of encryption.
    async fn explain_absence(&self, path: &str) -> Result<anyhow::Error> {
        let others = [
            ("", "it is not encrypted, and a passphrase is set"),
            (names::ENCRYPTED, "it is encrypted, and no passphrase is set"),
            (UPSTREAM_SUFFIX, "KubeBlocks has encrypted it, and that format cannot be read yet"),
        ];
        for (suffix, explanation) in others.into_iter().filter(|(suffix, _)| *suffix != self.suffix()) {
            if self.find(&names::with_suffix(&self.locate(path)?, suffix)?).await?.is_some() {
                return Ok(anyhow!(explanation));
            }
        }
        Ok(Damage::MissingFile.into())
    }
}

/// Records whether a read has failed because of damage. The consumer may wrap the error in a way that hides its type.
struct DamageDetector<R> {
    source: R,
    saw_damage: Arc<AtomicBool>,
}

impl<R: Read> Read for DamageDetector<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.source.read(buffer).inspect_err(|error| {
            if Damage::is_cause_of(error) {
                self.saw_damage.store(true, Relaxed);
            }
        })
    }
}

/// Wraps its reader's errors, so that [`Decompressor`] can tell them from zstd's own errors.
struct Marked<R>(R);

impl<R: Read> Read for Marked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| io::Error::new(error.kind(), error))
    }
}

struct Decompressor<R>(R);

impl<R: Read> Read for Decompressor<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| {
            error
                .downcast::<io::Error>()
                .unwrap_or_else(|zstd_error| Damage::Compression(zstd_error.to_string()).into())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use object_store::memory::InMemory;

    use super::*;
    use crate::Location;

    /// Reads a file whose connection ends after `length` bytes, and then reads once more.
    async fn read_cut(length: u64, is_replaced: bool) -> [Result<Vec<u8>, String>; 2] {
        let folder = Repository::open(&Location::Folder(std::env::temp_dir()), "", None).unwrap();
        let repository = Repository { store: Arc::new(InMemory::new()), mount: None, ..folder };
        repository.push("file", &b"0123456789"[..], None, pending()).await.unwrap();
        let first = repository.object("file").unwrap();
        let mut current = repository.piece(&first, 0).await.unwrap().unwrap();
        current.bytes = Box::new(current.bytes.take(length));
        if is_replaced {
            repository.push("file", &b"abcdefghij"[..], None, pending()).await.unwrap();
        }
        let mut pieces = Pieces { repository, first, number: 0, current, failure: None };
        let mut read = move || {
            let mut bytes = Vec::new();
            pieces.read_to_end(&mut bytes).map(|_| bytes).map_err(|error| error.to_string())
        };
        tokio::task::spawn_blocking(move || [read(), read()]).await.unwrap()
    }

    #[tokio::test]
    async fn a_download_that_breaks_off_goes_on_and_never_looks_like_a_short_file() {
        assert_eq!(read_cut(4, false).await, [Ok(b"0123456789".to_vec()), Ok(Vec::new())]);
        assert_eq!(read_cut(0, false).await, [0, 1].map(|_| Err("the store has broken off".to_owned())));
        assert_eq!(read_cut(4, true).await, [0, 1].map(|_| Err("it has been replaced meanwhile".to_owned())));
    }
}
