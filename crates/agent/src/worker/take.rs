//! Takes a full or an incremental backup of a built-in engine.

use std::{
    fs::File,
    io::{self, BufWriter, Cursor, Read, Write},
    sync::atomic::Ordering::Relaxed,
};

use anyhow::{Context as _, Result};
use ashlar_protocol::backup::{Extract, FullBackup, SCRATCH_DIR, env};
use ashlar_repository::{
    Damaged,
    increments::{self, BlockChecksums, Scheme},
};
use serde_json::json;

use super::{
    Worker,
    extract::{COMPRESSION_LEVEL, Chunks},
    facts::{self, CHANGES_FILE, CHECKSUMS_FILE, DATA_FILE, FACTS_FILE, Facts, Parent},
};

const BUFFER_BYTES: usize = 256 << 10;
/// An increment spends its time on reading, so it can afford to compress its few changes harder.
const CHANGES_LEVEL: Option<i32> = Some(7);

/// What an upload has stored.
struct Stored {
    bytes: u64,
    has_checksums: bool,
    parent: Option<Parent>,
}

impl Worker {
    /// Returns the termination message, with the size, the time range and any notices.
    pub async fn take_backup(&self, is_dump: bool) -> Result<String> {
        self.check_folder_owner().await?;
        let parent = self.read_parent().await?;
        // An agent that does not know this request does not know `Files` either.
        let estimate = match self.extract::<Option<u64>>(Extract::Size, None).await {
            Err(error) if is_unknown_request(&error) => None,
            estimate => Some(estimate?),
        };
        let what = if is_dump || estimate.is_none() { Extract::Full } else { Extract::Files };
        let size = estimate.flatten().filter(|_| !is_dump);
        let (mut backup, stored) = tokio::select! {
            result = self.receive::<FullBackup, _>(what, async |source| self.upload(source, parent, size).await) => result?,
            never = self.report_transfer(size, || self.received.load(Relaxed)) => match never {},
        };
        if stored.parent.is_none() && self.context.var(env::PARENT).is_some() {
            backup.notices.push("It holds all of the data, because it could not be compared with its parent.".into());
        }
        let time_range = json!({"start": backup.start, "end": backup.end});
        let notices = Vec::from_iter(backup.notices.iter().map(|notice| json!({"notice": notice})));
        let id = stored.has_checksums.then(|| self.context.pod().uid.clone());
        let facts = Cursor::new(serde_json::to_vec(&Facts { backup, id, parent: stored.parent })?);
        self.repository.push(&self.file(FACTS_FILE)?, facts, COMPRESSION_LEVEL, self.context.stopping()).await?;
        Ok(json!({"totalSize": stored.bytes.to_string(), "timeRange": time_range, "extras": notices}).to_string())
    }

    /// The backup to compare with. None if there is none, if it lacks checksums or a file of its own chain, or if a
    /// longer chain could not be restored.
    async fn read_parent(&self) -> Result<Option<(Parent, BlockChecksums)>> {
        let Some(name) = self.context.var(env::PARENT) else { return Ok(None) };
        let own = self.context.require(env::BASE_PATH)?;
        let within = own.strip_prefix(&self.context.require(env::FOLDER)?).unwrap_or_default();
        let path = format!("{}{name}{within}", "../".repeat(1 + within.matches('/').count()));
        let folder = facts::resolve(&own, &path);
        let read = async {
            let facts = Facts::read(&self.repository, &folder).await?;
            let chain = facts.chain(&self.repository, &folder).await?;
            let Some(id) = facts.id.filter(|_| chain.len() < facts::MAX_CHAIN) else { return Ok(None) };
            let mut checksums: Option<BlockChecksums> = None;
            for (index, file) in chain.iter().enumerate() {
                if !self.repository.has(file).await? {
                    return Ok(None);
                }
                let stored = facts::resolve(file, &format!("../{CHECKSUMS_FILE}"));
                let local = self.context.path(SCRATCH_DIR).join(format!("checksums-{}", index % 2));
                let mut local = File::options().read(true).write(true).create(true).truncate(true).open(local)?;
                let read = move |source: &mut dyn Read| match checksums {
                    Some(earlier) => earlier.advance(source, local),
                    None => io::copy(source, &mut local).map_err(Into::into).and_then(|_| BlockChecksums::open(local)),
                };
                checksums = Some(self.repository.read(&stored, true, read).await?);
            }
            anyhow::Ok(checksums.map(|checksums| (Parent { path, id }, checksums)))
        };
        match read.await {
            Err(error) if error.is::<Damaged>() => Ok(None),
            read => read.with_context(|| format!("cannot read its parent, {name}")),
        }
    }

    /// Only a copy of files can be compared block by block. Whether the agent sends one shows in its first bytes.
    async fn upload(
        &self,
        mut source: Chunks,
        parent: Option<(Parent, BlockChecksums)>,
        size: Option<u64>,
    ) -> Result<Stored> {
        let peek = move || {
            let mut start = Vec::new();
            source.by_ref().take(increments::HEADER_BYTES as u64).read_to_end(&mut start)?;
            io::Result::Ok((increments::is_archive(&start), Cursor::new(start).chain(source)))
        };
        let (is_archive, source) = tokio::task::spawn_blocking(peek).await??;
        let stop = || self.upload_cancelled();
        if !is_archive {
            let bytes = self.repository.push(&self.file(DATA_FILE)?, source, COMPRESSION_LEVEL, stop()).await?;
            return Ok(Stored { bytes, has_checksums: false, parent: None });
        }
        let (parent, earlier) = parent.unzip();
        let scheme = Scheme::new(size)?;
        let (checksums, checksums_sink) = io::pipe()?;
        let produce = move |sink: &mut dyn Write| {
            let checksums = BufWriter::with_capacity(BUFFER_BYTES, checksums_sink);
            match earlier {
                Some(earlier) => {
                    increments::compare(source, BufWriter::with_capacity(BUFFER_BYTES, sink), earlier, checksums)
                }
                None => increments::copy(source, sink, scheme, checksums),
            }
        };
        let data_path = self.file(if parent.is_some() { CHANGES_FILE } else { DATA_FILE })?;
        let level = if parent.is_some() { CHANGES_LEVEL } else { COMPRESSION_LEVEL };
        let checksums_path = self.file(CHECKSUMS_FILE)?;
        let (data, checksums) = tokio::join!(
            self.repository.write(&data_path, produce, level, stop()),
            self.repository.push(&checksums_path, checksums, COMPRESSION_LEVEL, stop()),
        );
        Ok(Stored { bytes: checksums? + data?, has_checksums: true, parent })
    }
}

/// The first release closes the connection on a request that it does not know, and later ones say so.
fn is_unknown_request(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    text.contains("does not understand") || text.contains("the data broke off")
}
