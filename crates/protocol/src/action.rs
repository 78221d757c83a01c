//! Actions and probes. They are sent with each request, so editing one restarts no pod.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::declaration::Declaration;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Action {
    pub handler: Handler,
    /// The time limit of each attempt. `None` means no limit.
    #[serde(default)]
    pub timeout_seconds: Option<u64>,
    /// Further attempts after the first has failed.
    #[serde(default)]
    pub retries: u32,
    #[serde(default)]
    pub retry_interval_millis: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Handler {
    /// A program and its arguments, run without a shell.
    Exec(Vec<String>),
    Http(Http),
    Grpc(Grpc),
    /// An operation of the driver in this agent. Definitions write it as the command
    /// `/ashlar/bin/ashlar-agent driver OPERATION`; no process is started.
    Driver(String),
    /// Only in a call, which then stays open until it is withdrawn.
    Declare(Box<Declaration>),
}

/// The body and the header values are Go templates over the action's environment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Http {
    pub https: bool,
    pub host: String,
    pub port: u16,
    pub method: String,
    pub path: String,
    pub headers: Vec<(String, String)>,
    pub body: String,
}

/// A unary plaintext call, whose message types come from server reflection. Request values are Go templates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Grpc {
    pub host: String,
    pub port: u16,
    pub service: String,
    pub method: String,
    pub request: BTreeMap<String, String>,
    /// The response field that means failure when it is not empty.
    pub status_field: Option<String>,
    /// The response field that holds the output.
    pub message_field: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Probe {
    pub action: Action,
    pub initial_delay_seconds: u64,
    pub period_seconds: u64,
    /// How many successes in a row it takes before success is reported.
    pub success_threshold: u32,
    /// How many failures in a row it takes before failure is reported.
    pub failure_threshold: u32,
}
