//! Failover for engines without a consensus of their own: the role that the operator assigns to each replica, and the
//! status that the replica reports.

use serde::{Deserialize, Serialize};

pub use crate::position::Position;

/// The version of a [`DesiredRole`]. An agent writes the term to disk before it acts, and then refuses any older term.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term {
    /// Grows with each election.
    pub epoch: i64,
    /// Grows with every change.
    pub revision: i64,
}

/// What the operator wants one replica to be.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DesiredRole {
    pub term: Term,
    #[serde(rename = "part")]
    pub role: Role,
    /// If this is not empty, the agent checks its engine at once and repeats the text in
    /// [`ReplicaStatus::answered_challenge`]. The operator then knows that the status is newer than the challenge.
    #[serde(default)]
    pub challenge: String,
    /// The InstanceSet has no other replica. While this is set, the primary lets no pod replicate from it, so no pod
    /// can succeed it.
    #[serde(rename = "isSole", default)]
    pub is_only_replica: bool,
}

impl DesiredRole {
    /// Whether a restarted container may resume this role without hearing from the operator.
    ///
    /// Resuming is as safe as continuing a paused process. The exception is a primary that needs no standby: it
    /// would acknowledge writes beside a successor that it has not heard of.
    pub fn survives_restart(&self) -> bool {
        match &self.role {
            Role::Primary { commits: Commits::Local, .. } => self.is_only_replica,
            Role::Primary { .. } | Role::Replica { .. } => true,
            Role::Detached { .. } | Role::SwitchOver { .. } => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Role {
    /// Neither take writes nor replicate, and report a position. With `bootstrap`, a replica without data creates an
    /// empty database.
    #[serde(rename = "detach")]
    Detached {
        #[serde(rename = "founds")]
        bootstrap: bool,
    },
    /// Take writes, but only if the volume still has the data with this ID.
    #[serde(rename = "lead")]
    Primary {
        #[serde(rename = "copy")]
        data_id: String,
        commits: Commits,
    },
    /// Stop taking writes, and let the successor at this address catch up.
    #[serde(rename = "yield")]
    SwitchOver { address: String },
    /// Replicate from `primary`. `standby` is the data ID that the failover record lists for this pod. The replica may
    /// acknowledge commits only if it has that data and `synchronous` is set.
    #[serde(rename = "follow")]
    Replica { primary: String, address: String, standby: Option<String>, synchronous: bool },
}

/// What a commit on the primary waits for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Commits {
    /// A commit waits for no standby.
    #[serde(rename = "alone")]
    Local,
    /// A commit waits for a standby with one of these data IDs. If the list is empty, nothing is committed.
    #[serde(rename = "with")]
    Synchronous(Vec<String>),
}

/// What one replica reports about its data and its role.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ReplicaStatus {
    /// A random ID of the data on the volume. It changes before any data is discarded, and when the volume is replaced.
    #[serde(rename = "copy")]
    pub data_id: String,
    pub has_data: bool,
    pub term: Term,
    /// The last primary that this replica was, or was told to replicate from.
    #[serde(rename = "reign")]
    pub last_primary: Option<LastPrimary>,
    /// How far the replica has come with the desired role of `term`.
    pub state: State,
    /// The last [`DesiredRole::challenge`] after which the agent has checked its engine.
    #[serde(rename = "echo")]
    pub answered_challenge: String,
    /// Counts the changes of `state`, so that no challenge is ever the same as an earlier one.
    pub changes: u64,
    pub is_stopping: bool,
    /// The replica is cloning the primary's data. A restart would begin the clone again.
    #[serde(rename = "isCopying")]
    pub is_cloning: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LastPrimary {
    pub epoch: i64,
    pub primary: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum State {
    #[default]
    Starting,
    /// The engine has exited, hangs, or cannot take its role.
    Down,
    /// The position is `None` for a replica without data.
    Detached(Option<Position>),
    #[serde(rename = "leading")]
    Primary(PrimaryStatus),
    /// The replica has carried out [`Role::SwitchOver`], and takes no writes.
    #[serde(rename = "yielded")]
    Demoted,
    #[serde(rename = "following")]
    Replicating { link: Link, lag_seconds: u32 },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PrimaryStatus {
    /// Only the standbys of this term can acknowledge commits, and one of them has every commit from before the term.
    pub is_confirmed: bool,
    /// The data IDs of this term's standbys that are not connected.
    pub missing: Vec<String>,
    /// The data IDs in `missing` that have been missing for a while.
    pub overdue: Vec<String>,
    /// A switchover to this pod has been requested. An empty name means any pod.
    #[serde(rename = "handsTo")]
    pub switchover_to: Option<String>,
}

/// The state of a replica's connection to its primary.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Link {
    CatchingUp,
    #[serde(rename = "inStep")]
    InSync,
    Broken,
    /// The connection has been broken for a while.
    Lost,
}

impl Link {
    pub fn is_up(self) -> bool {
        matches!(self, Self::CatchingUp | Self::InSync)
    }
}
