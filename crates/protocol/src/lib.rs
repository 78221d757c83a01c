//! What the operator and the agent say to each other.
//!
//! The operator dials the agent over mutual TLS and holds the connection. Each message is one line of JSON.
//! Agents outlive operators by years, so changes only ever add: unknown fields are ignored, new fields have
//! defaults, and a message of an unknown type is skipped.

mod action;
pub mod backup;
pub mod failover;
pub mod gateway;
mod message;
pub mod peer;
pub mod pod;
mod position;

pub use action::{Action, Grpc, Handler, Http, Probe};
pub use message::{Call, Configuration, FromAgent, Outcome, ProbeResult, Replica, Report, ToAgent, Waiting};

/// The newest protocol version that this build speaks. Both sides use the lower of the two in their greetings.
pub const VERSION: u32 = 1;

/// Grows with each release whose drivers protect against something new. A definition's `agentRevisions` say what.
pub const REVISION: i32 = 1;

/// Neither side accepts a longer line.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// The operator pings this often. The agent drops a connection that was silent for three periods.
pub const PING_SECONDS: u64 = 10;
