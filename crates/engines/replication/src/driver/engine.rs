//! What differs between the engines.

use std::time::Duration;

use anyhow::Result;
use ashlar_agent::{Context, Metrics};
use ashlar_engine_kit::driver::Server;
use ashlar_protocol::{
    Waiting,
    failover::{Commits, Position, Term},
};
use async_trait::async_trait;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::backup::Backups;

/// What a primary tells those that follow it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Source<H> {
    /// The orders that it has carried out.
    pub term: Term,
    pub position: Position,
    pub has_certificate: bool,
    /// The random name that all copies of its database share. The first agents give none.
    #[serde(default)]
    pub database: String,
    /// It is not stopping, blocked or out of room, so a replica may rely on it for the only good copy.
    #[serde(default)]
    pub is_healthy: bool,
    pub history: H,
}

#[derive(Clone, PartialEq)]
pub struct Upstream {
    pub address: String,
    /// This member's own.
    pub copy: String,
    pub acknowledges: bool,
    /// Both have a certificate, so the primary's is checked.
    pub verifies: bool,
    pub password: String,
}

/// Whether a member's data can go on from a primary's.
#[derive(Debug, PartialEq)]
pub enum Fit {
    Follows,
    /// The primary is not ready to be rewound to.
    Later,
    Rewind,
    Copy(&'static str),
    /// It is some other database, which only its owner may discard.
    Foreign,
}

pub struct Progress {
    pub is_linked: bool,
    pub received: Position,
    pub applied: Position,
}

/// An error that only a new copy of a replica's data mends.
#[derive(Debug)]
pub struct Damaged(pub String);

impl std::fmt::Display for Damaged {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Damaged {}

/// An error that says what a step waits for, and what the user can do about it.
#[derive(Debug)]
pub struct Held(pub Waiting);

impl Held {
    pub fn error(message: impl Into<String>, remedy: &str) -> anyhow::Error {
        Self(ashlar_engine_kit::driver::waiting(message, remedy)).into()
    }
}

impl std::fmt::Display for Held {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(format!("{}. {}", self.0.message, self.0.remedy).trim_end_matches(['.', ' ']))
    }
}

impl std::error::Error for Held {}

/// New orders drop any of these futures at any point, so each method starts from whatever it finds.
#[async_trait]
pub trait Engine: Backups + Sized + Send + Sync + 'static {
    type History: Serialize + DeserializeOwned + Send + Sync;
    /// Where the data volume is mounted.
    const VOLUME: &str;
    /// The variable with the password by which members log in to each other.
    const REPLICATION_PASSWORD: &str;

    fn new(context: &Context) -> Result<Self>;
    fn server(&self) -> &Server;
    fn has_files(&self) -> bool;
    /// Whether a complaint in the engine's log proves that its files are damaged. A replica's are discarded for that.
    fn is_damage(complaint: &str) -> bool;
    /// Read again after each [`Self::tend`].
    fn notices(&self) -> Vec<String>;

    /// Creates a new database in place of any files.
    async fn found(&self) -> Result<()>;
    /// Afterwards the engine runs, takes no write, and neither receives nor acknowledges one. A primary is killed for
    /// that, since any gentler way could report success for a commit that is waiting.
    async fn detach(&self) -> Result<Position>;
    /// Fails if it may lack data that its position claims. Only the user can then have it promoted.
    async fn allow_election(&self) -> Result<()> {
        Ok(())
    }

    /// Applies all that was received, and takes writes.
    async fn lead(&self, epoch: i64, commits: &Commits) -> Result<()>;
    /// Returns once no other copy can acknowledge, and one of these has all that was committed before.
    async fn confirm(&self, copies: &[String]) -> Result<()>;
    /// The copies that can acknowledge now.
    async fn attached(&self) -> Result<Vec<String>>;
    /// For an engine that reports success when a client cancels a commit that is waiting for a standby.
    async fn cut_waiting_commits(&self) -> Result<()> {
        Ok(())
    }
    async fn describe(&self) -> Result<(Position, Self::History)>;
    /// Does ahead of time what would make [`Self::step_down`] slow.
    /// It fails, with the cause and a remedy, to hold up a switchover that would lose something. [`Held`] only delays it.
    async fn prepare_to_step_down(&self) -> Result<()>;
    /// Ends writing. Returns what a successor must receive, unless the engine has seen to that.
    async fn step_down(&self, patience: Duration) -> Result<Option<Position>>;

    /// For an engine that does not come up without more of the log. Returns false if it cannot use this primary's.
    async fn feed(&self, _: &Upstream) -> Result<bool> {
        Ok(true)
    }
    async fn fit(&self, source: &Source<Self::History>) -> Result<Fit>;
    /// Fails if a copy of this primary would not be whole, or if this member has data that must not be discarded.
    async fn allow_copy(&self, _: &Upstream, _: &Source<Self::History>) -> Result<()> {
        Ok(())
    }
    /// Rewinds the data or replaces it, and returns when the engine answers.
    async fn copy(&self, upstream: &Upstream, rewinds: bool) -> Result<()>;
    async fn attach(&self, upstream: &Upstream) -> Result<()>;
    /// Fails if what is received cannot be applied.
    async fn progress(&self) -> Result<Progress>;

    /// Why a replica that is in step is not to count as available, so that no update hands over to it.
    fn objection(&self) -> Option<Waiting> {
        None
    }

    /// For what the engine of another member has asked with [`super::ask`].
    async fn answer(&self, _: Value) -> Result<Value> {
        anyhow::bail!("the engine answers no questions")
    }

    /// Opens a new connection. A refusal is an answer too.
    async fn knock(&self);
    /// The first step of [`Self::knock`] alone, which needs no lock and no disk.
    async fn greet(&self);
    /// What is done every few seconds while the engine plays a part.
    async fn tend(&self, is_leading: bool) -> Result<()>;
    /// On a connection of its own.
    async fn collect_metrics(&self, vitals: &mut Metrics) -> Result<()>;

    async fn reconfigure(&self, name: &str, value: &str) -> Result<()>;
    /// `$NAME` and `$PASSWORD` in the statement stand for the account's.
    async fn provision(&self, statement: &str, name: &str, password: &str) -> Result<()>;
    async fn stop(&self, patience: Duration);
}
