//! The messages between the operator and the agent, and between agents.
//!
//! The operator dials the agent over mutual TLS and keeps the connection open. Each message is one line of JSON.
//! An upgrade of the operator restarts no pod, so agents can be years older than the operator. Three rules allow that:
//!
//! - Changes only add. Unknown fields are ignored, and new fields have defaults.
//! - Neither side sends a message that needs a [`Capability`] which the other side has not named.
//! - A line that its receiver does not understand is answered with a [`Rejection`].

pub mod access;
mod action;
pub mod backup;
mod capability;
pub mod declaration;
pub mod failover;
pub mod gateway;
pub mod image;
mod message;
pub mod peer;
pub mod pod;
mod position;
mod rejection;
mod requirements;

pub use action::{Action, Grpc, Handler, Http, Probe};
pub use capability::{Capabilities, Capability};
pub use message::{Call, Configuration, FromAgent, Outcome, ProbeResult, Replica, Report, ToAgent, Waiting};
pub use rejection::Rejection;

/// The `version` of each `Hello`. Released builds require the field; [`Capabilities`] decide what may be sent.
pub const VERSION: u32 = 1;

/// Grows with each release whose drivers protect against something new. Unlike a [`Capability`], it holds back no
/// message: it tells users what an older agent lacks, as listed in a definition's `agentRevisions`.
pub const REVISION: i32 = 3;

/// The first [`REVISION`] with which every replica makes sure that its backup has all acknowledged writes.
pub const REPLICA_BACKUP_REVISION: i32 = 3;

/// The first [`REVISION`] that applies [`access::Access`], serves a pooler, and lists what its data needs of an image.
pub const ACCESS_REVISION: i32 = 2;

/// Neither side accepts a longer line.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// The operator pings this often. The agent drops a connection that was silent for three periods.
pub const PING_SECONDS: u64 = 10;
