//! The stored files from which a built-in engine is restored.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    process::Stdio,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context as _, Result};
use ashlar_protocol::backup::{DatabaseCopy, env};
use ashlar_repository::{Depth, Repository, increments};
use jiff::Timestamp;
use serde_json::Value;
use tokio::{
    process::Command,
    time::{Instant, sleep},
};

use super::{
    Worker,
    facts::Facts,
    index::{INDEX_FILE, Index, Piece},
};
use crate::{Output, Process, capture::Capture};

const ARCHIVE_WAIT: Duration = Duration::from_secs(30);

/// A full backup or a volume snapshot, any incremental backups, and any pieces of WAL or binlog that follow.
pub struct RestoreSource {
    repository: Repository,
    /// The data of the full backup, and then the changes of each increment. Empty for a volume snapshot.
    files: Vec<String>,
    /// The size of those files and of the log.
    pub(super) stored_bytes: u64,
    /// The pieces of the log to apply on top, in order.
    pub log: Vec<String>,
    /// The target of a point-in-time recovery. Later commits are left out.
    pub until: Option<Timestamp>,
    /// Whether the log goes on beyond `until`.
    pub reaches_past: bool,
    /// The restored data will join a running database as a replica, so the restore must not change it.
    pub as_replica: bool,
    /// The metadata that the driver gave when the backup was taken. Null for a volume snapshot.
    pub facts: Value,
    /// The volume is only scratch space, from which this database is to be copied.
    pub database: Option<DatabaseCopy>,
    pub(super) notice: Arc<OnceLock<String>>,
}

/// How far the archive goes without a gap, from a full backup that began at `start`.
fn end_of_run(index: &Index, start: Timestamp) -> Option<Timestamp> {
    index.summary().spans.iter().rfind(|span| span.start <= start).map(|span| span.end)
}

impl Worker {
    /// Reads the index. A running archive gets some time to store what was committed by `awaited`.
    async fn read_index(&self, start: Timestamp, awaited: Option<Timestamp>) -> Result<Index> {
        let deadline = Instant::now() + ARCHIVE_WAIT;
        loop {
            let index: Option<Index> = self.read_json(&self.file(INDEX_FILE)?).await?;
            let index = index.context("the archive of the log has no index")?.checked()?;
            if end_of_run(&index, start) >= awaited || Instant::now() >= deadline {
                return Ok(index);
            }
            sleep(Duration::from_secs(1)).await;
        }
    }
}

impl RestoreSource {
    pub(super) async fn find(worker: &Worker) -> Result<Self> {
        let context = &worker.context;
        let repository = worker.repository.clone();
        let own = context.require(env::BASE_PATH)?;
        let full = context.var(env::FULL_PATH).unwrap_or(own.clone());
        let time = |name: &str| context.var(name).map(|time| time.parse::<Timestamp>()).transpose();
        let (start, files, facts) = match time(env::SNAPSHOT_TIME)? {
            Some(start) => (start, Vec::new(), Value::Null),
            None => {
                let facts = Facts::read(&repository, &full).await?;
                (facts.backup.start, facts.chain(&repository, &full).await?, facts.backup.metadata)
            }
        };
        let mut stored_bytes = 0;
        for file in &files {
            stored_bytes += repository.list(file, Depth::Children).await?.iter().map(|entry| entry.bytes).sum::<u64>();
        }
        let mut until = time(env::RESTORE_TIME)?;
        let latest = time(env::RESTORE_LATEST)?;
        let mut log = Vec::new();
        let mut reaches_past = false;
        if let Some(time) = &mut until {
            let index = worker.read_index(start, latest).await?;
            if latest.is_some() {
                *time = end_of_run(&index, start).map_or(*time, |end| end.max(*time));
            }
            let time = *time;
            let route = index.route(&Piece::list(&repository, &own).await?, start, time)?;
            reaches_past = route.last().is_some_and(|last| last.time > time);
            stored_bytes += route.iter().map(|piece| piece.bytes).sum::<u64>();
            log = route.iter().map(|piece| piece.path(&own)).collect();
        }
        let as_replica = context.var(env::AS_REPLICA).is_some();
        let database = context.var(env::DATABASE_COPY).map(|text| serde_json::from_str(&text)).transpose()?;
        Ok(Self {
            repository,
            files,
            stored_bytes,
            log,
            until,
            reaches_past,
            as_replica,
            facts,
            database,
            notice: Arc::default(),
        })
    }

    /// Tells the user what the restored data lacks. Only the first call counts.
    pub fn set_notice(&self, text: String) {
        self.notice.get_or_init(|| text);
    }

    /// Whether the volume was made from a snapshot, and so already holds the files of a server that was running.
    pub fn is_snapshot(&self) -> bool {
        self.files.is_empty()
    }

    /// Writes the files of a backup that is a tar archive into an empty folder, and applies each increment.
    pub async fn unpack(&self, folder: &Path) -> Result<()> {
        for (index, file) in self.files.iter().enumerate() {
            let write = if index == 0 { increments::unpack } else { increments::apply };
            let folder = folder.to_owned();
            self.read(file, move |source| write(source, &folder)).await?;
        }
        Ok(())
    }

    /// Passes a stored file to `consume`, which runs on a thread of its own.
    ///
    /// Whatever `consume` leaves unread is read too, because the checksum is at the end. If the file is damaged, that
    /// error replaces the one of `consume`, which is only its consequence.
    pub async fn read<T: Send + 'static>(
        &self,
        path: &str,
        consume: impl FnOnce(&mut dyn Read) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let whole = |source: &mut dyn Read| {
            let result = consume(source);
            match io::copy(source, &mut io::sink()) {
                Err(damage) if result.is_ok() || damage.kind() == io::ErrorKind::InvalidData => Err(damage.into()),
                _ => result,
            }
        };
        self.repository.read(path, true, whole).await
    }

    /// Like [`Self::read`], for the full backup.
    pub async fn read_full<T: Send + 'static>(
        &self,
        consume: impl FnOnce(&mut dyn Read) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.read(self.files.first().context("a volume snapshot has no file")?, consume).await
    }

    /// Writes the full backup to a local file.
    pub async fn save_full(&self, path: &Path) -> Result<()> {
        let mut file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        self.read_full(move |source| Ok(io::copy(source, &mut file).map(drop)?)).await
    }

    /// Gives the full backup to a program as its input.
    pub async fn pipe_into(&self, command: &mut Command) -> Result<Output> {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = Process::spawn_helper(command)?;
        let mut input = File::from(process.stdin.take().context("the program has no input")?.into_owned_fd()?);
        let writing = self.read_full(move |source| match io::copy(source, &mut input) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
            copied => Ok(copied.map(|_| true)?),
        });
        let (has_read_all, output) = tokio::join!(writing, async { Capture::default().finish(&mut process).await });
        anyhow::ensure!(has_read_all? || !output.status.success(), "the program has not read all of the backup");
        Ok(output)
    }
}
