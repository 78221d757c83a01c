//! Capabilities: the groups of messages that a build understands.
//!
//! Each side names its capabilities in its `Hello`, and neither sends a message that needs one which the other side
//! lacks. A new field that an old reader may safely ignore needs no capability. A new message type or enum variant
//! does, and so does a field that must not be ignored: add a [`Capability`], list it in [`Capabilities::current`], and
//! return it from the `required_capability` of what needs it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "camelCase")]
pub enum Capability {
    /// Calls and probes with an exec, HTTP, gRPC or driver handler.
    Actions,
    /// The roles that the operator assigns to an engine without a consensus of its own.
    Failover,
    /// Calls that declare a database or a login, and the message `Withdraw`.
    Declarations,
    /// The message `Rejected`.
    Rejections,
    /// A capability of a newer build. No message of this build needs it.
    #[serde(other)]
    Unknown,
}

/// What one side of a connection understands. The default is the base set, which a `Hello` without a list stands for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Capabilities(BTreeSet<Capability>);

impl Default for Capabilities {
    fn default() -> Self {
        Self([Capability::Actions, Capability::Failover].into())
    }
}

impl Capabilities {
    /// The capabilities of this build.
    pub fn current() -> Self {
        Self([Capability::Actions, Capability::Failover, Capability::Declarations, Capability::Rejections].into())
    }

    pub fn contains(&self, capability: Capability) -> bool {
        self.0.contains(&capability)
    }

    pub(crate) fn is_base(&self) -> bool {
        *self == Self::default()
    }
}
