//! For engines without a consensus of their own: what the operator orders each member to be, and what it is.

use serde::{Deserialize, Serialize};

pub use crate::position::Position;

/// An agent writes it to disk before it acts, and refuses an older one ever after.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term {
    /// Grows with each election.
    pub epoch: i64,
    /// Grows with every change.
    pub revision: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DesiredRole {
    pub term: Term,
    #[serde(rename = "part")]
    pub role: Role,
    /// Unless it is empty, the agent looks at its engine at once, and repeats it in [`ReplicaStatus::answered_challenge`].
    #[serde(default)]
    pub challenge: String,
    /// The set has no other member. Until a primary hears otherwise it lets nobody follow it, so it has no successor.
    #[serde(default)]
    #[serde(rename = "isSole")]
    pub is_only_replica: bool,
}

impl DesiredRole {
    /// Whether a container that restarts may go on with them unasked. That is as safe as a process that was paused,
    /// but a primary that needs no standby would acknowledge writes beside a successor that it has not heard of.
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
    /// Neither take writes nor replicate, and report a position. A founder without data creates some.
    #[serde(rename = "detach")]
    Detached {
        #[serde(rename = "founds")]
        bootstrap: bool,
    },
    /// Only for the member that still has this very copy.
    #[serde(rename = "lead")]
    Primary {
        #[serde(rename = "copy")]
        data_id: String,
        commits: Commits,
    },
    /// Stop taking writes, and let the successor at this address have all that there is.
    #[serde(rename = "yield")]
    SwitchOver { address: String },
    /// `standby` is the copy that the record lists. Only that one may acknowledge, and only if `synchronous`.
    #[serde(rename = "follow")]
    Replica { primary: String, address: String, standby: Option<String>, synchronous: bool },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Commits {
    #[serde(rename = "alone")]
    Local,
    /// Each needs one of these copies, and no other can stand in. With none, nothing is committed.
    #[serde(rename = "with")]
    Synchronous(Vec<String>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ReplicaStatus {
    /// Names the data on the volume. It changes before any is discarded, and so with the volume.
    #[serde(rename = "copy")]
    pub data_id: String,
    pub has_data: bool,
    pub term: Term,
    /// The last primary that the member was, or was told to follow.
    #[serde(rename = "reign")]
    pub last_primary: Option<LastPrimary>,
    /// How far it has come with the orders of `term`.
    pub state: State,
    #[serde(rename = "echo")]
    pub answered_challenge: String,
    /// Counts the changes of `state`, so that no challenge is ever the same as an earlier one.
    pub changes: u64,
    pub is_stopping: bool,
    /// It is copying the primary's data, which a restart would begin again.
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
    /// The engine has ended, hangs, or cannot play its part.
    Down,
    /// None for a member without data.
    Detached(Option<Position>),
    #[serde(rename = "leading")]
    Primary(PrimaryStatus),
    #[serde(rename = "yielded")]
    Demoted,
    #[serde(rename = "following")]
    Replicating { link: Link, lag_seconds: u32 },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PrimaryStatus {
    /// No copy can acknowledge but those of this term, and one of them has all that was committed before it.
    pub is_confirmed: bool,
    /// The copies of this term that are not attached.
    pub missing: Vec<String>,
    /// Those of them that have been so for a while.
    pub overdue: Vec<String>,
    /// It has been asked to hand over, to this pod. An empty name means any.
    #[serde(rename = "handsTo")]
    pub switchover_to: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Link {
    CatchingUp,
    #[serde(rename = "inStep")]
    InSync,
    Broken,
    /// Broken for a while.
    Lost,
}

impl Link {
    pub fn is_up(self) -> bool {
        matches!(self, Self::CatchingUp | Self::InSync)
    }
}
