//! Backup workers: their requests to a database's agent, their reports to the operator, and their files and variables.
//!
//! "Log" stands for an engine's WAL or binlog.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Holds the repository's settings, and whatever else the operator has for the worker.
pub const FILES_DIR: &str = "/etc/datasafed";
/// An empty volume of a worker that takes a backup.
pub const SCRATCH_DIR: &str = "/scratch";
pub const SETTINGS_FILE: &str = "datasafed.conf";
/// The description in a backup's folder. It is written last, so a folder without it is not a complete backup.
pub const DESCRIPTION_FILE: &str = "ashlar-backup.json";
/// The accounts' passwords, beside the description. Only an encrypted backup has this file.
pub const ACCOUNTS_FILE: &str = "ashlar-accounts.json";
pub const FORMAT_VERSION: u32 = 1;
/// The log is kept and replayed from this long before a full backup, because clocks differ.
pub const CLOCK_MARGIN_SECONDS: i64 = 60;
/// The grace period of an archive worker's pod. The worker must outlast the database's pod when both are stopped.
pub const ARCHIVE_GRACE_SECONDS: i64 = 70;
/// Why a replica refuses a backup. The next attempt goes to the primary.
pub const TOO_FAR_BEHIND: &str = "it is too far behind the primary";

/// A worker's environment variables. Add-ons' scripts read those that begin with `DP_`.
pub mod env {
    pub const BASE_PATH: &str = "DP_BACKUP_BASE_PATH";
    pub const INFO_FILE: &str = "DP_BACKUP_INFO_FILE";
    pub const ARCHIVE_INTERVAL: &str = "DP_ARCHIVE_INTERVAL";
    pub const RESTORE_TIME: &str = "ASHLAR_RESTORE_TIME";
    /// Restore beyond [`RESTORE_TIME`], to the end of the archive. The restore waits briefly for the archive to
    /// reach this time.
    pub const RESTORE_LATEST: &str = "ASHLAR_RESTORE_LATEST";
    /// The folder with the description. [`BASE_PATH`] may be a folder within it.
    pub const FOLDER: &str = "ASHLAR_BACKUP_FOLDER";
    /// The Backup's UID. A folder whose description has another UID is neither written nor removed.
    pub const UID: &str = "ASHLAR_BACKUP_UID";
    /// The agent of the pod that is backed up, as `address:port`.
    pub const SOURCE: &str = "ASHLAR_BACKUP_SOURCE";
    /// The folder of the full backup onto which the log is replayed.
    pub const FULL_PATH: &str = "ASHLAR_FULL_BACKUP_PATH";
    /// The restored data will join a running database as a replica, so the restore must not change it.
    pub const AS_REPLICA: &str = "ASHLAR_RESTORE_AS_REPLICA";
    /// The Backup that an incremental backup builds on. Its folder is beside [`FOLDER`].
    pub const PARENT: &str = "DP_PARENT_BACKUP_NAME";
    /// The volume was made from a volume snapshot that began at this time, so no full backup is read.
    pub const SNAPSHOT_TIME: &str = "ASHLAR_SNAPSHOT_TIME";
    /// A [`super::DatabaseCopy`] as JSON.
    pub const DATABASE_COPY: &str = "ASHLAR_DATABASE_COPY";
    /// For how many seconds a transfer waits for a store that fails.
    pub const OUTAGE_SECONDS: &str = "ASHLAR_OUTAGE_SECONDS";
    /// A scan reports only the backups of the Cluster with this name.
    pub const ONLY_CLUSTER: &str = "ASHLAR_ONLY_CLUSTER";
    /// A var of a [`crate::Configuration`]: no log from before this time is needed. Without it, the whole log is kept.
    pub const KEEP_FROM: &str = "ASHLAR_KEEP_FROM";
}

/// A worker's request for data. A cursor is a position in the engine's log, in a format that only its driver knows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Extract {
    /// The whole database, in a form that every release restores. The reply is a [`FullBackup`].
    Full,
    /// Like `Full`, but as a copy of the files wherever the engine can make one. An agent that answers `Size` knows it.
    Files,
    /// The reply is the approximate number of bytes that `Files` would send, or null. No data is sent.
    Size,
    /// The current end of the log. The reply is a [`Mark`], and no data is sent.
    Mark {
        /// The cursor up to which the log is archived.
        since: Option<Value>,
        /// How long the agent may wait before it replies.
        #[serde(default)]
        wait_seconds: u64,
    },
    /// The log between two cursors. The reply is the cursor to continue from.
    Log { from: Value, to: Value },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FullBackup {
    pub start: Timestamp,
    pub end: Timestamp,
    /// What the driver needs to know to restore it.
    #[serde(rename = "facts")]
    pub metadata: Value,
    /// What users should know of this backup.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notices: Vec<String>,
}

/// Asks a restore to copy one database into a running Cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DatabaseCopy {
    pub name: String,
    pub target_name: String,
    /// The Service of the Cluster's primary.
    pub host: String,
}

/// How far a backup or a restore has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Transfer {
    pub bytes: u64,
    pub total_bytes: Option<u64>,
    pub bytes_per_second: u64,
}

/// A point in the log: every commit that was acknowledged by `time` lies before `cursor`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mark {
    pub time: Timestamp,
    pub cursor: Value,
    pub advance: Advance,
    /// The agent honours `wait_seconds`, so the worker need not pause between requests.
    #[serde(default)]
    pub has_waited: bool,
    /// The database's pod is stopping, and a last mark is to come.
    #[serde(default)]
    pub is_stopping: bool,
    /// Writes have ended on this pod.
    #[serde(default)]
    pub is_last: bool,
}

/// How the log has grown since the cursor in [`Extract::Mark`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Advance {
    /// Nothing has been committed.
    None,
    /// There are new commits, and the engine has all of their log.
    #[serde(rename = "whole")]
    Contiguous,
    /// The engine does not have the log from the cursor on.
    #[serde(rename = "broken")]
    Gap,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub start: Timestamp,
    pub end: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Description {
    pub version: u32,
    pub uid: String,
    /// The Backup object.
    pub backup: Value,
}

/// The result of a worker that keeps running, which it sends in its [`crate::Report`].
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum WorkerReport {
    Archive(Archive),
    Backups { found: Vec<FoundBackup>, unreadable: Vec<String> },
    Accounts(BTreeMap<String, String>),
    Transfer(Transfer),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Archive {
    /// The time ranges that the archive covers, oldest first. Between two ranges the log is missing.
    pub spans: Vec<Span>,
    pub size: String,
    /// The database has ended its writes, and all of them are stored.
    #[serde(default)]
    pub is_flushed: bool,
}

/// Damage that a restore has found in stored files. Its text ends the worker's termination message, because nothing
/// else outlasts the worker.
#[derive(Clone, Debug, PartialEq)]
pub enum Damage {
    /// A file of a full backup is damaged or missing.
    File(String),
    /// A piece of the log exists but cannot be read.
    Log(Span),
    MissingLog(Span),
}

impl Damage {
    const FILE: &str = "the damaged file is ";
    const LOG: &str = "the damaged log is that from ";
    const MISSING_LOG: &str = "the missing log is that from ";

    /// Parses the damage out of a message that contains its `Display` text.
    pub fn find_in(message: &str) -> Option<Self> {
        let words =
            |prefix| Some(message.rsplit_once(prefix)?.1.split_whitespace().map(|word| word.trim_end_matches('.')));
        let span = |prefix| {
            let mut words = words(prefix)?;
            Some(Span { start: words.next()?.parse().ok()?, end: words.nth(1)?.parse().ok()? })
        };
        let file = || Some(Self::File(words(Self::FILE)?.next()?.into()));
        span(Self::LOG).map(Self::Log).or(span(Self::MISSING_LOG).map(Self::MissingLog)).or_else(file)
    }
}

impl std::fmt::Display for Damage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(path) => write!(f, "{}{path}", Self::FILE),
            Self::Log(span) => write!(f, "{}{} to {}", Self::LOG, span.start, span.end),
            Self::MissingLog(span) => write!(f, "{}{} to {}", Self::MISSING_LOG, span.start, span.end),
        }
    }
}

/// A backup that a scan has found in a repository.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FoundBackup {
    pub folder: String,
    pub description: Description,
    pub archive: Option<Archive>,
}

impl FoundBackup {
    /// The name of the Cluster that was backed up.
    pub fn cluster(&self) -> &str {
        self.description.backup["metadata"]["labels"]["app.kubernetes.io/instance"].as_str().unwrap_or_default()
    }
}

/// Prints no contents, which may be passwords.
impl std::fmt::Debug for WorkerReport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("WorkerReport")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_is_found_again_in_a_status() {
        let span = Span { start: Timestamp::UNIX_EPOCH, end: "2026-01-01T00:00:00.25Z".parse().unwrap() };
        for damage in [Damage::File("/a/today/data.zst".into()), Damage::Log(span), Damage::MissingLog(span)] {
            assert_eq!(Damage::find_in(&format!("Pod x: cannot read it; {damage}. Remove the cause.")), Some(damage));
        }
        assert_eq!(Damage::find_in("the passphrase is not the one, or its header is damaged"), None);
    }

    #[test]
    fn the_marks_of_the_first_release_are_understood() {
        let request = serde_json::from_str::<Extract>(r#"{"mark":{"since":null}}"#).unwrap();
        assert_eq!(request, Extract::Mark { since: None, wait_seconds: 0 });
        let mark: Mark =
            serde_json::from_str(r#"{"time":"2026-01-01T00:00:00Z","cursor":1,"advance":"none"}"#).unwrap();
        assert!(!mark.has_waited && !mark.is_last);
    }
}
