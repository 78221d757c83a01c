//! The messages that the tasks send to the event loop, and the channel that carries them.

use std::sync::Arc;

use ashlar_planner::{
    Document, Key, Kind, Refusal, Source, Write,
    broker::{Listing, Mutation, MutationResult, Poll},
    external,
    vault::{self, Vault},
};
use ashlar_protocol::{Capability, Outcome, Report, ToAgent};
use tokio::sync::mpsc;

const CAPACITY: usize = 256;

/// The sending end of the event loop's channel.
///
/// Messages are handled in the order in which they were sent. A list therefore never removes an object whose creation
/// was answered after the list began.
#[derive(Clone)]
pub struct Inbox(mpsc::Sender<Message>);

impl Inbox {
    pub fn channel() -> (Self, mpsc::Receiver<Message>) {
        let (sender, receiver) = mpsc::channel(CAPACITY);
        (Self(sender), receiver)
    }

    /// Waits while the channel is full.
    pub async fn send(&self, message: Message) {
        // This fails only once the event loop has ended, which also ends the sender's task.
        let _ = self.0.send(message).await;
    }
}

/// What a task has learnt. An `Arc<Key>` names the object whose plan started the task.
pub enum Message {
    Changed(Watch, WatchEvent),
    Heard(Origin, AgentEvent),
    /// A foreign object, or None if the object of this version is gone.
    Fetched(Key, u64, Option<Document>),
    Wrote(Arc<Key>, Box<Write>, Result<Document, Refusal>),
    /// All fetches or writes of the object's plan have ended.
    Finished(Arc<Key>),
    Polled(Poll, Vec<Listing>),
    PolledVault(vault::Poll, Vec<external::Listing<Vault>>),
    Mutated(Arc<Key>, Box<(Mutation, MutationResult)>),
}

/// Names one watch.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Watch {
    pub kind: Kind,
    pub source: Source,
    /// None for all namespaces.
    pub namespace: Option<Arc<str>>,
}

pub enum WatchEvent {
    /// A list begins.
    Listing,
    /// An object exists at this version. A watch of foreign objects delivers no document.
    Seen(Key, u64, Option<Document>),
    /// The list is complete.
    Listed,
    Deleted(Key, u64),
    /// The API server refuses the watch. None once it no longer does.
    Refused(Option<WatchRefusal>),
}

pub struct WatchRefusal {
    pub message: String,
    /// The kind has no CRD.
    pub is_absent: bool,
}

/// What a connection's task tells the event loop.
#[derive(Debug)]
pub enum AgentEvent {
    /// The agent has answered. Messages for it go into this channel.
    Connected(mpsc::UnboundedSender<ToAgent>),
    Reported(Report),
    /// The outcome of the call with this id.
    Finished(String, Outcome),
    /// The latest configuration is held back because the agent lacks this capability. `None` ends that state.
    MissingCapability(Option<Capability>),
    /// The connection has broken or could not be made, for this reason.
    Lost(String),
}

/// The source of an event. `serial` tells the tasks for one pod apart: an earlier task's events may still be queued.
#[derive(Clone)]
pub struct Origin {
    pub pod_uid: String,
    pub serial: u64,
}

impl Origin {
    /// Queues an event for the event loop.
    pub async fn notify(&self, inbox: &Inbox, event: AgentEvent) {
        inbox.send(Message::Heard(self.clone(), event)).await;
    }
}
