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

/// Those without `ASHLAR` are the ones that add-ons' scripts read.
pub mod env {
    pub const BASE_PATH: &str = "DP_BACKUP_BASE_PATH";
    pub const INFO_FILE: &str = "DP_BACKUP_INFO_FILE";
    pub const ARCHIVE_INTERVAL: &str = "DP_ARCHIVE_INTERVAL";
    pub const RESTORE_TIME: &str = "ASHLAR_RESTORE_TIME";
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
#[serde(rename_all = "camelCase")]
pub enum Extract {
    /// The whole database. The reply is a [`Taken`].
    Full,
    /// No bytes. The reply is a [`Mark`].
    Mark { since: Option<Value> },
    /// The reply is the cursor to go on from.
    Log { from: Value, to: Value },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Taken {
    pub start: Timestamp,
    pub end: Timestamp,
    /// What the driver needs to know to restore it.
    pub facts: Value,
}

/// All that was acknowledged by `time` lies before `cursor`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mark {
    pub time: Timestamp,
    pub cursor: Value,
    pub advance: Advance,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Advance {
    /// Nothing has been committed since.
    None,
    Whole,
    /// The log from there on is not to be had.
    Broken,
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
pub enum Findings {
    Archive(Archive),
    Backups { found: Vec<Found>, unreadable: Vec<String> },
    Accounts(BTreeMap<String, String>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Archive {
    /// Oldest first. Between two of them the log is missing.
    pub spans: Vec<Span>,
    pub size: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Found {
    pub folder: String,
    pub description: Description,
    pub archive: Option<Archive>,
}

impl std::fmt::Debug for Findings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Findings")
    }
}
