//! The interface between the replication driver and an engine.

use std::time::Duration;

use anyhow::Result;
use ashlar_agent::{Context, Metrics};
use ashlar_engine_kit::driver::{Logins, Server};
use ashlar_protocol::{
    Waiting,
    failover::{Commits, Position, Term},
    image::Needs,
};
use async_trait::async_trait;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::backup::Backups;

/// What a primary tells the replicas that poll it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PrimaryInfo<H> {
    /// The term of the desired role that the primary has reached.
    pub term: Term,
    pub position: Position,
    pub has_certificate: bool,
    /// The random ID that all replicas of this database share. Empty from an older agent.
    #[serde(default)]
    pub database: String,
    /// The primary is not stopping, blocked or out of disk space, so a replica may rely on it for the only good data.
    #[serde(default)]
    pub is_healthy: bool,
    pub history: H,
}

/// How a replica connects to its primary.
#[derive(Clone, PartialEq)]
pub struct Upstream {
    pub address: String,
    /// The replica's own data ID, by which the primary recognises a standby.
    pub data_id: String,
    /// Whether the replica is a synchronous standby.
    pub acknowledges: bool,
    /// Both have a certificate, so the primary's is checked.
    pub verifies: bool,
    pub password: String,
}

/// How a replica's data can rejoin a primary.
#[derive(Debug, PartialEq)]
pub enum Rejoin {
    /// The data is a prefix of the primary's, and the primary still has the log that follows it.
    Replicate,
    /// The primary's answer does not allow a decision yet, so it must be polled again.
    Later,
    /// The data has diverged, and can be rewound to the fork.
    Rewind,
    /// The data must be replaced, for this reason.
    Clone(&'static str),
    /// The data is another database, which only its owner may discard.
    Foreign,
}

/// How far a replica has received and applied the primary's log.
pub struct Progress {
    pub is_connected: bool,
    pub received: Position,
    pub applied: Position,
}

/// An error that only a new clone of the primary repairs.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Damaged(pub String);

/// An error that says what a step waits for, and what the user can do about it.
#[derive(Debug)]
pub struct Postponed(pub Waiting);

impl Postponed {
    pub fn error(message: impl Into<String>, remedy: &str) -> anyhow::Error {
        Self(ashlar_engine_kit::driver::waiting(message, remedy)).into()
    }
}

impl std::fmt::Display for Postponed {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(format!("{}. {}", self.0.message, self.0.remedy).trim_end_matches(['.', ' ']))
    }
}

impl std::error::Error for Postponed {}

/// A database engine with one primary, and replicas that stream its log.
///
/// A new desired role cancels any of these futures at any point, so each method must start from whatever it finds.
#[async_trait]
pub trait Engine: Backups + Logins + Sized + Send + Sync + 'static {
    /// What a replica must know of the primary's log to tell whether it has diverged.
    type History: Serialize + DeserializeOwned + Send + Sync;
    /// Where the data volume is mounted.
    const VOLUME: &str;
    /// The environment variable with the password by which replicas log in to each other.
    const REPLICATION_PASSWORD: &str;

    // The process and its files.

    fn new(context: &Context) -> Result<Self>;
    fn server(&self) -> &Server;
    /// Whether the volume has a data directory, complete or not.
    fn has_files(&self) -> bool;
    /// Whether an error in the engine's log shows that its files are damaged. A replica's files are then discarded.
    fn is_damage(log_error: &str) -> bool;
    /// Shuts the engine down, and kills it if that takes too long.
    async fn stop(&self, time_limit: Duration);

    // Elections.

    /// Creates a new database in place of any files.
    async fn bootstrap(&self) -> Result<()>;
    /// Fences the engine and returns its position. Afterwards it runs, takes no write, and neither receives nor
    /// acknowledges one. A primary is killed for this, since any gentler way could report success for a commit that is
    /// waiting for a standby.
    async fn detach(&self) -> Result<Position>;
    /// Fails if the engine may lack data that its position claims. Only the user can then have it promoted.
    async fn check_electable(&self) -> Result<()> {
        Ok(())
    }

    // As the primary.

    /// Applies all that was received, and then takes writes.
    async fn become_primary(&self, epoch: i64, commits: &Commits) -> Result<()>;
    /// Returns once only these standbys can acknowledge a commit, and one of them has every earlier commit.
    async fn confirm_standbys(&self, data_ids: &[String]) -> Result<()>;
    /// The data IDs of the standbys that can acknowledge a commit now.
    async fn connected_standbys(&self) -> Result<Vec<String>>;
    /// Disconnects the clients whose commits wait for a standby. This is for an engine that reports success when a
    /// client cancels such a commit.
    async fn disconnect_waiting_commits(&self) -> Result<()> {
        Ok(())
    }
    /// The primary's position and history, for [`PrimaryInfo`].
    async fn describe_primary(&self) -> Result<(Position, Self::History)>;
    /// Does ahead of time what would make [`Self::step_down`] slow. Fails, with the cause and a remedy, if a switchover
    /// would lose something. A [`Postponed`] error only delays the switchover.
    async fn prepare_to_step_down(&self) -> Result<()>;
    /// Ends writes. Returns the position that the next primary must receive, or None if there is nothing to wait for.
    async fn step_down(&self, time_limit: Duration) -> Result<Option<Position>>;

    // As a replica.

    /// Streams the log to an engine that cannot finish its recovery without more of it. Returns false if the engine
    /// cannot use this primary's log.
    async fn stream_during_recovery(&self, _: &Upstream) -> Result<bool> {
        Ok(true)
    }
    /// Compares the replica's data with the primary's.
    async fn plan_rejoin(&self, source: &PrimaryInfo<Self::History>) -> Result<Rejoin>;
    /// Fails if a clone of this primary would be incomplete, or if this replica has data that must not be discarded.
    async fn check_clone(&self, _: &Upstream, _: &PrimaryInfo<Self::History>) -> Result<()> {
        Ok(())
    }
    /// Rewinds the data or replaces it, and returns when the engine answers.
    async fn clone_or_rewind(&self, upstream: &Upstream, rewind: bool) -> Result<()>;
    /// Starts replication, or corrects its settings. It is called after every poll of the primary.
    async fn replicate_from(&self, upstream: &Upstream) -> Result<()>;
    /// Fails if what is received cannot be applied.
    async fn replication_progress(&self) -> Result<Progress>;

    /// Why a replica that is in sync must not count as available, which keeps a rolling update from switching over.
    fn unavailable_reason(&self) -> Option<Waiting> {
        None
    }

    // Health and maintenance, in either role.

    /// Opens a new connection. A refusal counts as an answer.
    async fn ping(&self);
    /// Only the first step of [`Self::ping`], which needs no lock and no disk.
    async fn handshake(&self);
    /// Runs every few seconds on a primary or a replica.
    async fn maintain(&self, is_primary: bool) -> Result<()>;
    /// What users should know of this engine. It is read again after each [`Self::maintain`].
    fn notices(&self) -> Vec<String>;
    /// Uses a connection of its own.
    async fn collect_metrics(&self, metrics: &mut Metrics) -> Result<()>;

    // Requests from the operator and from peers.

    /// Sets a parameter in the running engine.
    async fn reconfigure(&self, name: &str, value: &str) -> Result<()>;
    /// Puts [`super::access`] in force. An engine that is not running reads it when it starts.
    async fn apply_access(&self) -> Result<()>;
    /// What the data needs of an image, beside the engine's series.
    async fn needs(&self) -> Result<Needs> {
        Ok(Needs::default())
    }
    /// `$NAME` and `$PASSWORD` in the statement stand for the account's.
    async fn provision_account(&self, statement: &str, name: &str, password: &str) -> Result<()>;
    /// Answers what the engine of another replica has asked with [`super::ask`].
    async fn answer(&self, _: Value) -> Result<Value> {
        anyhow::bail!("the engine answers no questions")
    }
}
