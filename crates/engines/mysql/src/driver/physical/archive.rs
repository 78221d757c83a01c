//! Writes what a clone sends as a tar archive, in one pass.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, ensure};
use ashlar_agent::Sink;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;

use super::descriptor::{Data, File, Stage};

/// Holds what the files lack. No schema's folder has such a name, since the server escapes `#`.
pub const OWN_FOLDER: &str = "#ashlar";
pub const MANIFEST_FILE: &str = "files.json";
pub const IS_REDO_LOG: u32 = 1 << 31;
const WRITES_FILE_BYTES: usize = 4 << 20;
const TAR_BLOCK_BYTES: u64 = 512;

/// The files of a backup, by the index that the writes name. It is the archive's last entry.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest {
    pub files: BTreeMap<u32, Entry>,
    /// The number of files with writes, which are named by their numbers from 0.
    pub writes: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    /// Its name in the archive. None if none of it was copied.
    pub stored_as: Option<String>,
    /// Its name at the end of the backup. None if it has been dropped.
    pub path: Option<String>,
    pub size: u64,
    /// For a tablespace that was created during the backup, its ID and flags.
    pub created: Option<(u32, u32)>,
}

/// The file whose entry is being written.
struct OpenFile {
    index: u32,
    written: u64,
    size: u64,
}

pub struct Archive<'s, 'a> {
    sink: &'s mut Sink<'a>,
    stage: Stage,
    manifest: Manifest,
    open: Option<OpenFile>,
    /// Changed pages and redo log that are not sent yet, each after its file's index, its offset and its length.
    writes: Vec<u8>,
}

impl<'s, 'a> Archive<'s, 'a> {
    pub fn new(sink: &'s mut Sink<'a>) -> Self {
        Self { sink, stage: Stage::Start, manifest: Manifest::default(), open: None, writes: Vec::new() }
    }

    pub async fn begin_stage(&mut self, stage: Stage) -> Result<()> {
        self.close_file().await?;
        if self.stage == Stage::Files {
            let is_missing = |entry: &&Entry| entry.stored_as.is_none() && entry.created.is_none() && entry.size > 0;
            let missing = self.manifest.files.values().filter(is_missing).find_map(|entry| entry.path.as_ref());
            ensure!(missing.is_none(), "the server has not sent {}", missing.map_or("", |path| path));
        }
        self.stage = stage;
        Ok(())
    }

    /// Records a file that the server has, or has created, renamed or dropped.
    pub async fn describe(&mut self, file: File) -> Result<()> {
        let is_redo_log = self.stage == Stage::RedoLog;
        let (index, path) = if is_redo_log {
            (file.index | IS_REDO_LOG, format!("#innodb_redo/#ib_redo{}", file.index))
        } else {
            (file.index, file.path)
        };
        let created = (file.stage != self.stage).then_some((file.space_id, file.space_flags));
        let entry = self.manifest.files.entry(index).or_insert(Entry { stored_as: None, path: None, size: 0, created });
        entry.path = (!file.is_dropped).then_some(path);
        entry.size = entry.size.max(file.size);
        if file.is_dropped && self.open.as_ref().is_some_and(|open| open.index == index) {
            self.close_file().await?;
        }
        Ok(())
    }

    pub async fn write(&mut self, data: &Data, bytes: &[u8]) -> Result<()> {
        let index = if self.stage == Stage::RedoLog { data.index | IS_REDO_LOG } else { data.index };
        let entry =
            self.manifest.files.get_mut(&index).context("the server has sent data of a file that it did not name")?;
        let Some(path) = entry.path.clone() else { return Ok(()) };
        if self.stage != Stage::Files {
            // The server gives a tablespace's new size with its first page.
            if self.stage == Stage::Pages {
                entry.size = entry.size.max(data.file_size);
            }
            self.writes
                .extend([&index.to_be_bytes()[..], &data.offset.to_be_bytes(), &data.length.to_be_bytes()].concat());
            self.writes.extend_from_slice(bytes);
            return if self.writes.len() >= WRITES_FILE_BYTES { self.send_writes().await } else { Ok(()) };
        }
        if entry.stored_as.replace(path.clone()).is_none() {
            let size = entry.size;
            self.close_file().await?;
            self.send_header(&path, size).await?;
            self.open = Some(OpenFile { index, written: 0, size });
        }
        let is_next = |open: &&mut OpenFile| {
            open.index == index && open.written == data.offset && data.offset + bytes.len() as u64 <= open.size
        };
        let open =
            self.open.as_mut().filter(is_next).with_context(|| format!("the server has sent {path} out of order"))?;
        open.written += bytes.len() as u64;
        self.sink.send(bytes).await
    }

    pub async fn finish(mut self) -> Result<()> {
        ensure!(self.stage == Stage::Done, "the clone has ended early");
        self.send_writes().await?;
        self.send_own_file(MANIFEST_FILE, &serde_json::to_vec(&self.manifest)?).await?;
        self.send_zeros(2 * TAR_BLOCK_BYTES).await
    }

    /// A file that is dropped while it is copied is filled up with zeros, since its header has its size.
    async fn close_file(&mut self) -> Result<()> {
        let Some(OpenFile { index, written, size }) = self.open.take() else { return Ok(()) };
        let path = self.manifest.files.get(&index).and_then(|entry| entry.path.as_ref());
        ensure!(
            written == size || path.is_none(),
            "the server has sent only a part of {}",
            path.map_or("", |path| path)
        );
        self.send_zeros(size.next_multiple_of(TAR_BLOCK_BYTES) - written).await
    }

    async fn send_writes(&mut self) -> Result<()> {
        let writes = std::mem::take(&mut self.writes);
        self.send_own_file(&self.manifest.writes.to_string(), &writes).await?;
        self.manifest.writes += 1;
        Ok(())
    }

    async fn send_own_file(&mut self, name: &str, content: &[u8]) -> Result<()> {
        let size = content.len() as u64;
        self.send_header(&format!("{OWN_FOLDER}/{name}"), size).await?;
        self.sink.send(content).await?;
        self.send_zeros(size.next_multiple_of(TAR_BLOCK_BYTES) - size).await
    }

    async fn send_header(&mut self, path: &str, size: u64) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Regular);
        header.set_mode(0o600);
        header.set_size(size);
        // Given no data, the builder writes only the header, after an entry for the name if that is long.
        let mut builder = tar::Builder::new(Vec::new());
        builder.append_data(&mut header, path, std::io::empty()).with_context(|| format!("cannot store {path}"))?;
        self.sink.send(builder.get_ref()).await
    }

    async fn send_zeros(&mut self, count: u64) -> Result<()> {
        self.sink.copy(tokio::io::repeat(0).take(count)).await.map(drop)
    }
}
