//! Requests between the agents of one Component: one request per connection, as a line of JSON.
//!
//! An agent answers a request that it does not understand with a [`Reply::Failed`] line, and no chunks.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Request {
    /// A question whose shape the driver defines. The reply is one [`Reply`] line.
    Ask { question: serde_json::Value },
    /// Asks for the output of `dataDump`. It comes in chunks, each prefixed by its length as four big-endian bytes.
    /// An empty chunk ends them, and a [`Reply`] line then says whether the dump succeeded.
    Dump { target_pod: String },
    /// Asks for data to back up. A backup worker sends it, and the answer is chunked like a dump.
    Extract { what: crate::backup::Extract },
    /// A request type of a newer build.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Done(serde_json::Value),
    Failed(String),
}
