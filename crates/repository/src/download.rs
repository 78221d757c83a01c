//! Reading a file back.

use std::io::{self, BufReader, BufWriter, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use futures::TryStreamExt;
use object_store::{GetOptions, GetRange, GetResultPayload, ObjectMeta, path::Path};
use tokio::runtime::Handle;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{Repository, names, seal::Opener};

const BUFFER_BYTES: usize = 256 << 10;
/// What upstream's command adds to the name of a file that it has encrypted.
const UPSTREAM_SUFFIX: &str = ".enc";
const ABSENT: &str = "the repository has no such file";
/// How the causes begin that lie in the file, and not in the store or the passphrase.
const DAMAGE: [&str; 3] = ["it is damaged", "its header is damaged", ABSENT];

/// In the error of a read: the file is missing, or not as it was written.
#[derive(Debug)]
pub struct Damaged {
    pub path: String,
}

impl std::fmt::Display for Damaged {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "cannot read {}", self.path)
    }
}

struct Piece {
    bytes: Box<dyn Read + Send>,
    meta: ObjectMeta,
    /// Where this request began, and how far it has come.
    start: u64,
    offset: u64,
    is_remote: bool,
}

impl Piece {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.bytes.read(buffer)?;
        self.offset += count as u64;
        match count == 0 && self.offset < self.meta.size {
            true => Err(io::Error::other("the store has broken off")),
            false => Ok(count),
        }
    }
}

/// The pieces of a file, one after the other. It blocks.
struct Pieces {
    repository: Repository,
    first: Path,
    number: usize,
    current: Piece,
    /// It is given again to whoever reads on, who would otherwise take the early end for damage.
    failure: Option<String>,
}

impl Pieces {
    async fn open(&self, object: &Path, number: usize, offset: u64) -> Result<Piece> {
        let piece = self.repository.piece(object, offset).await?;
        piece.with_context(|| format!("it is damaged: piece {number} is missing"))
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
                // The client itself resumes only in a request's first three minutes, and a restore may take hours.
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
            None => self.advance(buffer).map_err(|error| crate::datasafed::describe(&error)),
        };
        self.failure = result.clone().err();
        result.inspect(|count| self.repository.note_progress(*count)).map_err(io::Error::other)
    }
}

impl Repository {
    async fn piece(&self, object: &Path, start: u64) -> Result<Option<Piece>> {
        let options = GetOptions { range: (start > 0).then_some(GetRange::Offset(start)), ..Default::default() };
        let found = match self.store.get_opts(object, options).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            found => found?,
        };
        let (bytes, is_remote): (Box<dyn Read + Send>, _) = match found.payload {
            GetResultPayload::File(file, _) => (Box::new(file), false),
            GetResultPayload::Stream(body) => {
                (Box::new(SyncIoBridge::new(StreamReader::new(body.map_err(io::Error::other)))), true)
            }
        };
        Ok(Some(Piece { bytes, meta: found.meta, start, offset: start, is_remote }))
    }

    /// Damage to a compressed or encrypted file is found by its end at the latest, so `sink` holds the file only if
    /// this succeeds.
    pub async fn pull(&self, path: &str, is_compressed: bool, sink: impl Write + Send + 'static) -> Result<()> {
        let copy = |source: &mut dyn Read| {
            let mut sink = BufWriter::with_capacity(BUFFER_BYTES, sink);
            Ok(io::copy(source, &mut sink).and_then(|_| sink.flush())?)
        };
        self.read(path, is_compressed, copy).await
    }

    /// The same for a reader, which runs on a thread of its own.
    pub async fn read<T: Send + 'static>(
        &self,
        path: &str,
        is_compressed: bool,
        consume: impl FnOnce(&mut dyn Read) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let work = async {
            let first = self.object(path)?;
            let Some(current) = self.piece(&first, 0).await? else { bail!(self.explain_absence(path).await?) };
            let pieces = Pieces { repository: self.clone(), first, number: 0, current, failure: None };
            let passphrase = self.passphrase.clone();
            let decode = move || {
                let mut source: Box<dyn Read> = Box::new(BufReader::with_capacity(BUFFER_BYTES, pieces));
                if let Some(passphrase) = passphrase {
                    source = Box::new(Opener::new(&passphrase, source)?);
                }
                if is_compressed {
                    source = Box::new(Decompressor(zstd::Decoder::new(Marked(source))?));
                }
                consume(&mut BufReader::with_capacity(BUFFER_BYTES, source))
            };
            tokio::task::spawn_blocking(decode).await?
        };
        work.await.map_err(|error| {
            let is_damage = |cause: String| DAMAGE.iter().any(|words| cause.starts_with(words));
            match error.chain().map(ToString::to_string).any(is_damage) {
                true => error.context(Damaged { path: path.into() }),
                false => error.context(format!("cannot read {path}")),
            }
        })
    }

    async fn explain_absence(&self, path: &str) -> Result<&'static str> {
        let others = [
            ("", "it is not encrypted, and a passphrase is set"),
            (names::SEALED, "it is encrypted, and no passphrase is set"),
            (UPSTREAM_SUFFIX, "KubeBlocks has encrypted it, and that format cannot be read yet"),
        ];
        for (suffix, explanation) in others.into_iter().filter(|(suffix, _)| *suffix != self.suffix()) {
            if self.find(&names::with_suffix(&self.locate(path)?, suffix)?).await?.is_some() {
                return Ok(explanation);
            }
        }
        Ok(ABSENT)
    }
}

/// Wraps its reader's errors, so that they can be told from those of zstd.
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
            error.downcast::<io::Error>().unwrap_or_else(|own| {
                io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged, or not compressed with zstd: {own}"))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, sync::Arc};

    use object_store::memory::InMemory;

    use super::*;
    use crate::Location;

    /// Reads a file whose connection ends after so many bytes, and then tries once more.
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
