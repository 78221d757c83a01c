//! The agent as a backup worker: a pod that moves data between a database and a repository.
//!
//! A worker that exits leaves its result, or its error, as the container's termination message. A worker that keeps
//! running reports to the operator as any agent does. `docs/repositories.md` has the formats.

mod archive;
mod catalog;
mod entry;
mod extract;
mod facts;
mod gateway;
mod index;
mod restore;
mod script;
mod stall;
mod take;
mod transfer;

use std::{
    ffi::OsString,
    io::Cursor,
    path::Path,
    sync::atomic::{AtomicBool, AtomicU64},
    time::Duration,
};

use anyhow::{Context as _, Result};
use ashlar_protocol::backup::{ARCHIVE_GRACE_SECONDS, FILES_DIR, SETTINGS_FILE, WorkerReport, env};
use ashlar_repository::{Repository, datasafed};
use futures::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};

pub use self::entry::{DriverEntry, Factory, ImageChecker};
pub use self::restore::RestoreSource;
use crate::{Context, server};

/// The settings of a repository that no message may quote.
const SECRET_SETTINGS: [&str; 5] =
    ["access_key_id", "secret_access_key", "session_token", "key", "service_account_credentials"];
/// The size limit of the files that are read into memory.
const MAX_JSON_BYTES: u64 = 4 << 20;
/// How long an archive worker may go on after it was told to stop. Its pod's grace period is ten seconds longer.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(ARCHIVE_GRACE_SECONDS as u64 - 10);

/// Fills an engine's volume, which may hold the leftovers of an earlier attempt. The PVC is marked as restored next, so
/// the files must be on disk by the end.
pub type Restorer = fn(Context, RestoreSource) -> BoxFuture<'static, Result<()>>;

#[derive(clap::Subcommand)]
pub enum Task {
    /// Take a full or an incremental backup of a built-in engine
    Take {
        /// Take a logical dump, even if the engine's files could be copied
        #[arg(long)]
        dump: bool,
    },
    /// Keep archiving a built-in engine's WAL or binlog
    Archive,
    /// Fill the volume of a built-in engine
    Restore { engine: String },
    /// Run a command of an add-on's ActionSet
    Script {
        /// The command is not meant to exit
        #[arg(long)]
        continuous: bool,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Write a backup's description
    Describe,
    /// Remove a backup's files
    Remove,
    /// Let the workers of other namespaces reach their folders of the repository
    Gateway,
    /// Check that the repository can be written, read and listed
    Check,
    /// Report the backups that the repository describes
    Scan,
    /// Report the passwords that an encrypted backup holds
    Accounts,
}

/// Runs a task, and returns the termination message.
pub async fn run(task: Task, context: &Context, drivers: &[DriverEntry]) -> Result<String> {
    let delay = if matches!(task, Task::Archive) { FLUSH_TIMEOUT } else { Duration::ZERO };
    let worker = Worker { stop_delay: delay, ..Worker::new(context)? };
    let is_step = matches!(
        task,
        Task::Take { .. }
            | Task::Restore { .. }
            | Task::Script { continuous: false, .. }
            | Task::Describe
            | Task::Remove
    );
    // The other tasks open the ports themselves. A step goes ahead even if it cannot open them and report.
    let _tasks = if is_step { server::listen(context, None).await.ok() } else { None };
    let stall_timeout = match task {
        Task::Archive => stall::TIMEOUT.max(worker.archive_period() + stall::TIMEOUT / 2),
        _ => stall::TIMEOUT,
    };
    let is_watched = is_step || matches!(task, Task::Archive);
    let work = async {
        match task {
            Task::Take { dump } => return worker.take_backup(dump).await,
            Task::Script { continuous, command } => return worker.run_script(&command, continuous).await,
            Task::Archive => worker.archive().await?,
            Task::Restore { engine } => {
                let restorer = drivers.iter().find(|entry| entry.name == engine).and_then(|entry| entry.restore);
                let restore = restorer.with_context(|| format!("no engine named {engine} can be restored"))?;
                let restored = async {
                    let source = RestoreSource::find(&worker).await?;
                    let total = Some(source.stored_bytes);
                    let before = worker.repository.downloaded();
                    let notice = source.notice.clone();
                    tokio::select! {
                        result = restore(context.clone(), source) => result.map(|()| notice.get().cloned()),
                        never = worker.report_transfer(total, || worker.repository.downloaded() - before) => match never {},
                    }
                };
                let error = match restored.await {
                    Ok(notice) => return Ok(notice.unwrap_or_default()),
                    Err(error) => error,
                };
                let damage = worker.find_damage(&error).await.map(|damage| format!("; {damage}"));
                anyhow::bail!("{}{}", ashlar_repository::describe(&error), damage.unwrap_or_default());
            }
            Task::Describe => worker.describe().await?,
            Task::Remove => worker.remove().await?,
            Task::Gateway => match gateway::serve(context).await? {},
            Task::Check => worker.check().await?,
            Task::Scan => worker.report_and_wait(worker.scan().await?).await?,
            Task::Accounts => worker.report_and_wait(worker.accounts().await?).await?,
        }
        Ok(String::new())
    };
    // The pause gives a running upload time to abort.
    let stopped = async {
        worker.upload_cancelled().await;
        tokio::time::sleep(Duration::from_secs(2)).await;
    };
    tokio::select! {
        result = work => result.map_err(|error| anyhow::anyhow!(ashlar_repository::describe(&error))),
        never = worker.report_stalls(stall_timeout), if is_watched => match never {},
        () = stopped => anyhow::bail!("its pod was stopped"),
    }
}

struct Worker {
    context: Context,
    /// The root of the repository. It encrypts files if the backup has a passphrase.
    repository: Repository,
    /// How long the worker goes on after its pod was told to stop.
    stop_delay: Duration,
    /// Whether the worker is waiting for the database rather than the store. A stall's message says which.
    awaits_database: AtomicBool,
    /// The bytes that the database has sent.
    received: AtomicU64,
}

impl Worker {
    fn new(context: &Context) -> Result<Self> {
        let path = Path::new(FILES_DIR).join(SETTINGS_FILE);
        let settings = datasafed::settings(&path)?;
        for value in SECRET_SETTINGS.iter().filter_map(|name| settings.get(name)) {
            context.add_secret(value);
        }
        let outage = context.var(env::OUTAGE_SECONDS).and_then(|text| text.parse::<u16>().ok()).unwrap_or(0);
        Ok(Self {
            context: context.clone(),
            repository: datasafed::open_at(&path, "")?.outlasting(Duration::from_secs(outage.into())),
            stop_delay: Duration::ZERO,
            awaits_database: false.into(),
            received: 0.into(),
        })
    }

    /// Resolves when an upload must be aborted. The delay starts over for each upload; the grace period bounds the total.
    async fn upload_cancelled(&self) {
        self.context.stopping().await;
        tokio::time::sleep(self.stop_delay).await;
    }

    /// The path in the repository of a file that belongs to the pod being backed up.
    fn file(&self, name: &str) -> Result<String> {
        Ok(format!("{}/{name}", self.context.require(env::BASE_PATH)?))
    }

    /// Writes a file without encryption, so that backups can be listed without the passphrase.
    async fn write_json(&self, path: &str, value: &impl Serialize) -> Result<()> {
        let source = Cursor::new(serde_json::to_vec_pretty(value)?);
        self.repository.plain().push(path, source, None, self.upload_cancelled()).await.map(drop)
    }

    async fn read_json<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let repository = self.repository.plain();
        if repository.has(path).await? { read_json(&repository, path, false).await.map(Some) } else { Ok(None) }
    }

    fn report(&self, result: WorkerReport) {
        self.context.update_report(|report| report.worker_report = Some(Box::new(result)));
    }

    /// Reports a result that is too large or too secret for a termination message, and waits. The operator deletes the
    /// pod once it has the result.
    async fn report_and_wait(&self, result: WorkerReport) -> Result<()> {
        self.report(result);
        let _tasks = server::listen(&self.context, None).await?;
        std::future::pending().await
    }
}

async fn read_json<T: DeserializeOwned>(repository: &Repository, path: &str, is_compressed: bool) -> Result<T> {
    let read = |source: &mut dyn std::io::Read| {
        let mut bytes = Vec::new();
        std::io::Read::read_to_end(&mut std::io::Read::take(source, MAX_JSON_BYTES), &mut bytes)?;
        Ok(bytes)
    };
    // The parser's error could quote a password.
    serde_json::from_slice(&repository.read(path, is_compressed, read).await?)
        .ok()
        .with_context(|| format!("{path} is damaged, or from a newer Ashlar"))
}
