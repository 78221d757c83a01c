//! What a backup's worker asks of a database's agent, what it tells the operator, and what it finds in its pod.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Holds the repository's settings, and whatever else the operator has for the worker.
pub const FILES_DIR: &str = "/etc/datasafed";
pub const SETTINGS_FILE: &str = "datasafed.conf";
/// In a backup's folder. It is written last, so a folder without one is no backup.
pub const DESCRIPTION_FILE: &str = "ashlar-backup.json";
/// Beside it, and only in a backup that is encrypted.
pub const ACCOUNTS_FILE: &str = "ashlar-accounts.json";
pub const FORMAT_VERSION: u32 = 1;
/// How much older than a full backup the log is that is kept and replayed for it, since clocks differ.
pub const CLOCK_MARGIN_SECONDS: i64 = 60;
/// As long as a database's pod has to stop, since the worker of its archive must outlast it.
pub const ARCHIVE_GRACE_SECONDS: i64 = 70;
/// Why a replica refuses a backup. The next attempt goes to the primary.
pub const TOO_FAR_BEHIND: &str = "it is too far behind the primary";

/// Those without `ASHLAR` are the ones that add-ons' scripts read.
pub mod env {
    pub const BASE_PATH: &str = "DP_BACKUP_BASE_PATH";
    pub const INFO_FILE: &str = "DP_BACKUP_INFO_FILE";
    pub const ARCHIVE_INTERVAL: &str = "DP_ARCHIVE_INTERVAL";
    pub const RESTORE_TIME: &str = "ASHLAR_RESTORE_TIME";
    /// Restore beyond [`RESTORE_TIME`], to the end of the archive. The archive gets a moment to reach this time.
    pub const RESTORE_LATEST: &str = "ASHLAR_RESTORE_LATEST";
    /// The folder with the description. [`BASE_PATH`] may be one within it.
    pub const FOLDER: &str = "ASHLAR_BACKUP_FOLDER";
    /// A folder that is described by another UID is neither written nor removed.
    pub const UID: &str = "ASHLAR_BACKUP_UID";
    /// The agent of the pod that is backed up, as `address:port`.
    pub const SOURCE: &str = "ASHLAR_BACKUP_SOURCE";
    /// The folder of the full backup under a log.
    pub const FULL_PATH: &str = "ASHLAR_FULL_BACKUP_PATH";
    /// The data is to join a database that runs, so it must not be changed.
    pub const AS_REPLICA: &str = "ASHLAR_RESTORE_AS_REPLICA";
    /// In a [`crate::Configuration`]: no older log is needed. Until it is given, all is kept.
    pub const KEEP_FROM: &str = "ASHLAR_KEEP_FROM";
}

/// A cursor is a place in the engine's log, in a shape that only its driver knows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Extract {
    /// The whole database. The reply is a [`FullBackup`].
    Full,
    /// No bytes. The reply is a [`Mark`].
    Mark {
        /// The log up to here is in the store.
        since: Option<Value>,
        /// How long the agent may hold the request before it takes the mark.
        #[serde(default)]
        wait_seconds: u64,
    },
    /// The reply is the cursor to go on from.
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
}

/// All that was acknowledged by `time` lies before `cursor`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mark {
    pub time: Timestamp,
    pub cursor: Value,
    pub advance: Advance,
    /// The agent holds requests, so the worker need not pause between them.
    #[serde(default)]
    pub has_waited: bool,
    /// The database's pod is stopping, and a last mark is to come.
    #[serde(default)]
    pub is_stopping: bool,
    /// Writes have ended on this pod.
    #[serde(default)]
    pub is_last: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Advance {
    /// Nothing has been committed since.
    None,
    #[serde(rename = "whole")]
    Contiguous,
    /// The log from there on is not to be had.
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

/// What a worker that keeps running reports.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum WorkerReport {
    Archive(Archive),
    Backups { found: Vec<FoundBackup>, unreadable: Vec<String> },
    Accounts(BTreeMap<String, String>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Archive {
    /// Oldest first. Between two of them the log is missing.
    pub spans: Vec<Span>,
    pub size: String,
    /// The database has ended its writes, and all of them are stored.
    #[serde(default)]
    pub is_flushed: bool,
}

/// What a restore has found wrong with stored files. It ends the worker's message, which is all that outlasts the worker.
#[derive(Clone, Debug, PartialEq)]
pub enum Damage {
    /// A file of a full backup is damaged or missing.
    File(String),
    /// A piece of the log is there, and cannot be read.
    Log(Span),
    MissingLog(Span),
}

impl Damage {
    const FILE: &str = "the damaged file is ";
    const LOG: &str = "the damaged log is that from ";
    const MISSING_LOG: &str = "the missing log is that from ";

    pub fn find_in(message: &str) -> Option<Self> {
        let words = |lead| Some(message.rsplit_once(lead)?.1.split_whitespace().map(|it| it.trim_end_matches('.')));
        let span = |lead| {
            let mut words = words(lead)?;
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FoundBackup {
    pub folder: String,
    pub description: Description,
    pub archive: Option<Archive>,
}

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
