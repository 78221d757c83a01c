//! The input of a reconcile besides the store, and its output.

use std::{
    collections::{HashMap, HashSet},
    net::SocketAddr,
    sync::Arc,
};

use ashlar_kinds::Key;
use ashlar_protocol::{Call, Configuration, Outcome};
use jiff::Timestamp;
use serde_json::Value;

use crate::{
    Dependency, Event, Refusal, Settings,
    external::{AnyMutation, LastFailure, Subscription},
};

/// All that a reconcile depends on besides the [`crate::Store`].
pub struct Input<'a> {
    pub settings: &'a Settings,
    pub now: Timestamp,
    /// The seed of [`crate::Context::random`]. It is new for each reconcile, and secret.
    pub entropy: [u8; 32],
    pub history: &'a History,
}

/// The results of one object's earlier plans. They are held in memory only, so a new operator starts without them.
#[derive(Default)]
pub struct History {
    /// The result of the last write with each target and verb.
    pub writes: HashMap<(Key, Verb), Written>,
    /// The latest outcome of each call that is still asked for.
    pub calls: HashMap<CallId, Answer>,
    /// The calls that the last plan asked for.
    pub requested_calls: Vec<CallId>,
    /// The last mutation of an external server, if it failed.
    pub last_failure: Option<Box<LastFailure>>,
    /// The last plan's [`Plan::first_seen`].
    pub first_seen: HashMap<String, Timestamp>,
}

/// The result of a write.
#[derive(Clone, Debug)]
pub enum Written {
    /// While the object stays at this version, the same write would change nothing, whatever the server made of it.
    Accepted { digest: String, version: u64 },
    /// The write has failed `attempts` times in a row, and is not sent again before `retry_at`.
    Refused { refusal: Refusal, attempts: u32, retry_at: Timestamp },
}

/// What an agent answered to a call, and when.
#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub outcome: Outcome,
    pub at: Timestamp,
}

/// What one reconcile has read, and the requests that it asks for.
///
/// The writes do not depend on each other. Whatever must follow a write waits for a reconcile that observes it.
#[derive(Default)]
pub struct Plan {
    /// A change to any of these queues the object again.
    pub reads: HashSet<Dependency>,
    /// Foreign objects that were read and are not in the store. If there are any, fetch them and discard the rest of
    /// the plan.
    pub unfetched: Vec<Key>,
    pub writes: Vec<Write>,
    /// The writes that were left out because of a [`Written::Accepted`].
    pub skipped: Vec<(Key, Verb)>,
    /// Calls to agents. Each is repeated until it succeeds or is no longer asked for.
    pub calls: Vec<(CallId, Call)>,
    /// The agents to stay connected to.
    pub links: Vec<Link>,
    /// The entities of external servers that the controller observed, and that are not polled yet.
    pub(crate) unpolled: Vec<Subscription>,
    /// A change to an external server. A plan that has one has no writes.
    pub mutation: Option<AnyMutation>,
    /// When to reconcile the object again even if nothing changes.
    pub wake_at: Option<Timestamp>,
    /// The object waits for something other than its own next step.
    pub has_obstacle: bool,
    /// When each state was first seen. See [`crate::Context::first_seen`].
    pub first_seen: HashMap<String, Timestamp>,
}

/// The kind of request that a [`Write`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Verb {
    Create,
    /// A creation as a dry run. Its result is always a [`Refusal`], which is stale if the creation would succeed or the
    /// name is taken.
    #[strum(serialize = "dry-run")]
    DryRun,
    /// Server-side apply.
    Apply,
    /// A JSON merge patch.
    Patch,
    /// A JSON patch.
    Edit,
    /// A strategic merge patch.
    Update,
    /// A strategic merge patch of a pod's resize subresource.
    Resize,
    /// The body is DeleteOptions.
    Delete,
    /// A JSON merge patch of the status subresource.
    Report,
}

/// One request to the API server.
pub struct Write {
    pub key: Key,
    pub verb: Verb,
    pub body: Value,
    /// The digest of `body`, by which a later reconcile recognises the same write.
    pub digest: String,
    /// Recorded on the reconciled object if the write succeeds.
    pub events: Vec<Event>,
}

/// Names a call to one pod's agent. A call with the same ID is the same call, also in a later plan.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    pub pod_uid: String,
    pub id: String,
}

/// A connection to the agent in one pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub pod_uid: String,
    pub address: SocketAddr,
    /// The name that the agent's certificate must hold.
    pub identity: String,
    /// The pod was adopted and has KubeBlocks' agent, which has no certificate.
    pub is_kbagent: bool,
    /// When this changes the agent has restarted, and is dialled at once.
    pub container_id: String,
    /// None while a part of the configuration is missing. The agent then keeps the one that it has.
    pub configuration: Option<Arc<Configuration>>,
}
