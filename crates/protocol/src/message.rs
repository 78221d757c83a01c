//! The messages on a held connection. Each side opens with `Hello`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Action, Probe,
    backup::WorkerReport,
    failover::{DesiredRole, ReplicaStatus},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum ToAgent {
    Hello {
        version: u32,
    },
    /// Sent after `Hello` and on every change. It stays in force while the operator is away.
    Configure(Box<Configuration>),
    Call(Box<Call>),
    Ping,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum FromAgent {
    /// The operator hangs up on another pod's UID: addresses are reused. `boot` differs for each agent process.
    Hello {
        version: u32,
        pod_uid: String,
        boot: String,
    },
    /// Sent after `Hello` and on every change. `sequence` grows within one boot.
    Report {
        sequence: u64,
        report: Report,
    },
    Finished {
        id: String,
        outcome: Outcome,
    },
    Pong,
    #[serde(other)]
    Unknown,
}

/// What the operator knows now; a container's environment is only as new as its start.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Configuration {
    /// The definition's literal vars. They overlay the environment of actions, probes and drivers.
    pub vars: BTreeMap<String, String>,
    /// The vars that come from Secrets, likewise. Their values are masked in whatever the agent reports.
    pub credentials: BTreeMap<String, String>,
    /// The password of each account that the engine has been given, for a driver that keeps them. Masked likewise.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub accounts: BTreeMap<String, String>,
    /// The pods that the Component should have, in ordinal order.
    #[serde(rename = "members")]
    pub replicas: Vec<Replica>,
    /// Whether the pod has a volume claim, and so keeps its data when it is replaced.
    pub durable: bool,
    /// Whether the success of `postProvision` is on record.
    pub provisioned: bool,
    /// Whether a Backup archives the Component's log.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub archived: bool,
    pub role_probe: Option<Probe>,
    pub available_probe: Option<Probe>,
    /// What a new member of the same Component may ask this agent to stream.
    pub data_dump: Option<Action>,
    /// None leaves the last ones in force.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "orders")]
    pub desired_role: Option<DesiredRole>,
}

impl std::fmt::Debug for Configuration {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Configuration")
            .field("vars", &self.vars)
            .field("members", &self.replicas)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Replica {
    pub name: String,
    pub fqdn: String,
}

/// A request to run an action, at least once.
///
/// An action outlives the connection that asked for it. Repeating the id of a running call joins it, and an
/// outcome that could not be delivered is kept for a minute, so a new operator resumes where the last one stopped.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Call {
    pub id: String,
    /// The action's name in its definition, for logs.
    pub name: String,
    pub action: Action,
    /// Variables for this call alone, such as `KB_LEAVE_MEMBER_POD_NAME`. They may hold a password.
    #[serde(default)]
    pub parameters: BTreeMap<String, String>,
    /// The SHA-256 of files, by path. The kubelet refreshes them late, and the answer is `NotYet` until it has.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, String>,
}

impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Call").field("id", &self.id).field("name", &self.name).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Outcome {
    /// The action's output.
    Succeeded(String),
    /// The end of what the action printed, shortened.
    Failed(String),
    /// A driver's answer that it is too early; the operator asks again soon.
    NotYet(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Report {
    /// None until the probe has a result. Its output is `ROLE` or `ROLE VERSION`.
    pub role: Option<ProbeResult>,
    pub available: Option<ProbeResult>,
    /// Why the driver's engine is not serving, or not whole. A Component with such a pod is not `Running`.
    pub waiting: Option<Waiting>,
    /// Lasting facts that users should know and that hold nothing up, such as that data is not kept.
    pub notices: Vec<String>,
    /// Whether the agent heeds [`Call::files`], and its drivers can reconfigure. The first agents could not.
    pub reconfigures: bool,
    /// The agent's [`crate::REVISION`]. The first agents send none, which reads as 0.
    pub revision: i32,
    /// The agent could not parse the last configuration, and still acts on the one before.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub rejects_configuration: bool,
    /// By pod of the Component: data that no other pod holds, such as a queue without replicas. Such a pod is not rebuilt.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[serde(rename = "soleCopies")]
    pub unreplicated_data: BTreeMap<String, String>,
    /// Only from an engine whose failovers the operator decides.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "standing")]
    pub replica_status: Option<Box<ReplicaStatus>>,
    /// Only from a backup's worker.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "findings")]
    pub worker_report: Option<Box<WorkerReport>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProbeResult {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

/// Each change costs a status write, so the text holds no counters or times.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Waiting {
    pub message: String,
    pub remedy: String,
}
