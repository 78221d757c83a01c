//! What goes into a planner besides the store, and what comes out.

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
    Dependency, Event, Settings,
    external::{AnyMutation, LastFailure, Subscription},
};

pub struct Input<'a> {
    pub settings: &'a Settings,
    pub now: Timestamp,
    pub entropy: [u8; 32],
    pub history: &'a History,
}

/// What became of one object's earlier plans.
#[derive(Default)]
pub struct History {
    pub writes: HashMap<(Key, Verb), Written>,
    /// The latest outcome of each call that is still asked for.
    pub calls: HashMap<CallId, Answer>,
    /// The calls that the last plan asked for.
    pub asked: Vec<CallId>,
    /// The last mutation of an external server, if it failed.
    pub last_failure: Option<Box<LastFailure>>,
    /// The last plan's [`Plan::first_seen`].
    pub first_seen: HashMap<String, Timestamp>,
}

#[derive(Clone, Debug)]
pub enum Written {
    /// While the object stays at this version, the same write would change nothing, whatever the server made of it.
    Accepted { digest: String, version: u64 },
    /// `stale` means that the cache was behind, which is worth no report unless it goes on.
    Refused { message: String, stale: bool, attempts: u32, retry_at: Timestamp },
}

/// Why the API server did not carry out a write.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub message: String,
    /// The request was made from a picture that is out of date.
    pub stale: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub outcome: Outcome,
    pub at: Timestamp,
}

/// Writes do not depend on each other: whatever must come after a write waits for a pass that observes it.
#[derive(Default)]
pub struct Plan {
    pub reads: HashSet<Dependency>,
    /// Foreign objects that the planner wanted. If there are any, fetch them and plan again.
    pub unfetched: Vec<Key>,
    pub writes: Vec<Write>,
    /// The writes that were left out because of a [`Written::Accepted`].
    pub spared: Vec<(Key, Verb)>,
    /// Each is repeated until it succeeds or is no longer asked for.
    pub calls: Vec<(CallId, Call)>,
    /// The agents to stay connected to.
    pub links: Vec<Link>,
    /// What the controller looked for in an external server, and nobody had before.
    pub(crate) unpolled: Vec<Subscription>,
    /// A change to an external server. A plan that has one has no writes.
    pub mutation: Option<AnyMutation>,
    pub wake_at: Option<Timestamp>,
    /// It waits for more than its own next step.
    pub has_obstacle: bool,
    /// Since when each state has been seen, for those that no object dates.
    pub first_seen: HashMap<String, Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Verb {
    Create,
    /// A creation as a dry run. Its result is always a refusal, which is stale if nothing but the name is in the way.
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

pub struct Write {
    pub key: Key,
    pub verb: Verb,
    pub body: Value,
    pub digest: String,
    /// Recorded on the planned object if the write succeeds.
    pub events: Vec<Event>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CallId {
    pub pod_uid: String,
    pub id: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub pod_uid: String,
    pub address: SocketAddr,
    /// The name that the agent's certificate must hold.
    pub identity: String,
    /// The pod was adopted, and has KubeBlocks' agent. That has no certificate.
    pub is_kbagent: bool,
    /// A new container is worth dialling at once.
    pub container_id: String,
    /// None while part of it is missing; the agent then keeps what it has.
    pub configuration: Option<Arc<Configuration>>,
}
