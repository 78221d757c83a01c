//! What the agents of one Component say to each other: one request to a connection, as a line of JSON.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Request {
    /// A question whose shape the driver defines. The reply is one [`Reply`] line.
    Ask { question: serde_json::Value },
    /// Asks for the output of `dataDump`. It comes in chunks, each led by its length as four big-endian bytes.
    /// An empty chunk ends them, and a [`Reply`] line then says whether the dump succeeded.
    Dump { target_pod: String },
    /// From a backup's worker. The answer comes as a dump does.
    Extract { what: crate::backup::Extract },
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Reply {
    Done(serde_json::Value),
    Failed(String),
}
