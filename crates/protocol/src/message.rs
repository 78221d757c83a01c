//! The messages on the connection between the operator and an agent. Each side opens with `Hello`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};

use crate::{
    Action, Capabilities, Probe, Rejection,
    access::{Access, Backend},
    backup::WorkerReport,
    failover::{DesiredRole, ReplicaStatus},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum ToAgent {
    Hello {
        version: u32,
        #[serde(default, skip_serializing_if = "Capabilities::is_base")]
        capabilities: Capabilities,
    },
    /// Sent after `Hello` and on every change. It stays in force while the operator is away.
    Configure(Box<Configuration>),
    Call(Box<Call>),
    /// Ends the call that has made a declaration. What the declaration has created stays.
    Withdraw {
        id: String,
    },
    Ping,
    /// The operator does not understand a line that the agent has sent.
    Rejected(Rejection),
    /// A message type of a newer build.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum FromAgent {
    /// The operator closes the connection if `pod_uid` is another pod's, because pod addresses are reused. `boot`
    /// differs for each agent process.
    Hello {
        version: u32,
        pod_uid: String,
        boot: String,
        #[serde(default, skip_serializing_if = "Capabilities::is_base")]
        capabilities: Capabilities,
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
    /// The agent does not understand a line that the operator has sent.
    Rejected(Rejection),
    /// A message type of a newer build.
    #[serde(other)]
    Unknown,
}

/// The current settings of an agent. They are sent because a container's environment is fixed when it starts.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Configuration {
    /// The definition's literal vars. They overlay the environment of actions, probes and drivers.
    pub vars: BTreeMap<String, String>,
    /// The vars that come from Secrets, which overlay it too. Their values are masked in whatever the agent reports.
    pub credentials: BTreeMap<String, String>,
    /// The password of each provisioned account, for a driver that repairs passwords. They are masked too.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub accounts: BTreeMap<String, String>,
    /// The pods that the Component should have, in ordinal order.
    #[serde(rename = "members")]
    pub replicas: Vec<Replica>,
    /// Whether the pod has a volume claim, and so keeps its data when it is replaced.
    pub durable: bool,
    /// Whether `postProvision` is recorded as having succeeded.
    pub provisioned: bool,
    /// Whether a Backup archives the Component's WAL or binlog.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub archived: bool,
    pub role_probe: Option<Probe>,
    pub available_probe: Option<Probe>,
    /// The action whose output a new replica of the same Component may ask this agent to stream.
    pub data_dump: Option<Action>,
    /// `None` leaves the last desired role in force.
    #[serde(rename = "orders", skip_serializing_if = "Option::is_none")]
    pub desired_role: Option<DesiredRole>,
    /// An older agent ignores this, so the operator waits for it in [`Report::access`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access: Option<Access>,
    /// For a pooler and its database: the password of the login that looks up the clients' passwords.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pooler_password: Option<String>,
    /// For a pooler. While it is None, the pooler holds its clients.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backend: Option<Backend>,
}

impl std::fmt::Debug for Configuration {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Configuration")
            .field("vars", &self.vars)
            .field("replicas", &self.replicas)
            .finish_non_exhaustive()
    }
}

/// A pod of the Component.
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
    /// The action cannot run yet, for this reason. The operator repeats the call soon.
    NotYet(String),
}

/// The state of an agent and its engine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Report {
    /// None until the probe has a result. Its output is `ROLE` or `ROLE VERSION`.
    pub role: Option<ProbeResult>,
    pub available: Option<ProbeResult>,
    /// Why the driver's engine is not serving, or is degraded. A Component with such a pod is not `Running`.
    pub waiting: Option<Waiting>,
    /// Lasting facts that users should know but that block nothing, such as that data is not persisted.
    pub notices: Vec<String>,
    /// Always written as `true`, and never read. Released operators restart a pod to change a parameter unless its
    /// agent sends this, and they meet newer agents after a rollback.
    #[serde(skip_deserializing, serialize_with = "serialize_true")]
    pub reconfigures: (),
    /// The agent's [`crate::REVISION`]. Agents of the first release send none, which reads as 0.
    pub revision: i32,
    /// The agent could not parse the last configuration, and still acts on the one before.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub rejects_configuration: bool,
    /// For each pod of the Component, the data that no other pod holds, such as a queue without replicas. The
    /// operator refuses to rebuild such a pod.
    #[serde(rename = "soleCopies", skip_serializing_if = "BTreeMap::is_empty")]
    pub unreplicated_data: BTreeMap<String, String>,
    /// Only from an engine whose failovers the operator decides.
    #[serde(rename = "standing", skip_serializing_if = "Option::is_none")]
    pub replica_status: Option<Box<ReplicaStatus>>,
    /// The [`Configuration::access`] that is in force.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access: Option<Box<Access>>,
    /// Only from a backup's worker.
    #[serde(rename = "findings", skip_serializing_if = "Option::is_none")]
    pub worker_report: Option<Box<WorkerReport>>,
}

fn serialize_true<S: Serializer>((): &(), serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bool(true)
}
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProbeResult {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

/// Why an engine is not serving, and what users can do. Each change costs a status write, so the text holds no
/// counters or times.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Waiting {
    pub message: String,
    pub remedy: String,
}
