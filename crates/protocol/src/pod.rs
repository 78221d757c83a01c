//! Where the agent and its files are in a pod. Running pods depend on these, so they never change.

use serde::{Deserialize, Serialize};

use crate::Action;

/// The agent in the operator's image. `ashlar-agent install` copies it to [`AGENT_PATH`].
pub const IMAGE_AGENT_PATH: &str = "/ashlar-agent";
pub const BIN_DIR: &str = "/ashlar/bin";
pub const AGENT_PATH: &str = "/ashlar/bin/ashlar-agent";

/// Holds `ca.crt`, `tls.crt` and `tls.key`, which are read again for each connection.
pub const TLS_DIR: &str = "/ashlar/tls";

/// The only name in the operator's certificate. Only its holder may configure an agent or call an action.
pub const OPERATOR_IDENTITY: &str = "operator.ashlar";

/// The only name in the certificate that a Component's agents share. It is valid for servers and clients.
pub fn agent_identity(namespace: &str, component: &str) -> String {
    format!("{component}.{namespace}.agent.ashlar")
}

pub const AGENT_PORT: u16 = 3501;
/// Plain HTTP for the kubelet: `/ready` and `/live`.
pub const HEALTH_PORT: u16 = 3502;
pub const AGENT_PORT_NAME: &str = "ashlar-agent";
pub const HEALTH_PORT_NAME: &str = "ashlar-health";
/// The name that KubeBlocks' add-ons give their exporters' port.
pub const METRICS_PORT_NAME: &str = "http-metrics";

/// The drivers' operations that the operator calls although no definition names them.
pub mod operation {
    pub const DRAIN: &str = "drain";
    pub const LIST_NEEDS: &str = "list-needs";
}

/// Variables that the operator sets on every container that runs the agent.
pub mod env {
    pub const POD_NAME: &str = "KB_AGENT_POD_NAME";
    pub const POD_UID: &str = "KB_AGENT_POD_UID";
    pub const NAMESPACE: &str = "KB_AGENT_NAMESPACE";
    pub const NODE_NAME: &str = "KB_AGENT_NODE_NAME";
    pub const POD_IP: &str = "ASHLAR_POD_IP";
    pub const HOST_IP: &str = "ASHLAR_HOST_IP";
    pub const POD_FQDN: &str = "ASHLAR_POD_FQDN";
    /// The value of [`super::agent_identity`] for this pod's Component.
    pub const IDENTITY: &str = "ASHLAR_IDENTITY";
    pub const AGENT_PORT: &str = "ASHLAR_AGENT_PORT";
    pub const HEALTH_PORT: &str = "ASHLAR_HEALTH_PORT";
    /// The component's `plugins`, separated by commas.
    pub const PLUGINS: &str = "ASHLAR_PLUGINS";
    /// Not set if the agent is to serve no metrics.
    pub const METRICS_PORT: &str = "ASHLAR_METRICS_PORT";
    /// For a reconfigure action: the parameter that has changed. Exec actions get both as arguments too.
    pub const PARAMETER_NAME: &str = "ASHLAR_PARAMETER_NAME";
    pub const PARAMETER_VALUE: &str = "ASHLAR_PARAMETER_VALUE";
    /// For the operation `drain`: the epoch of the primary that is about to step down.
    pub const EPOCH: &str = "ASHLAR_EPOCH";
    /// A [`crate::image::ImageCheck`] as JSON, for `ashlar-agent check-image`. The kubelet expands `$(NAME)` in it.
    pub const IMAGE_CHECK: &str = "ASHLAR_IMAGE_CHECK";
    /// A [`super::LoadTask`] as JSON, for `ashlar-agent load`. The kubelet expands `$(NAME)` in it.
    pub const LOAD_TASK: &str = "ASHLAR_LOAD_TASK";
}

/// Asks a new replica to pipe another replica's `dataDump` into its own `dataLoad` before the engine starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LoadTask {
    /// The source's agent, as `host:port`.
    pub source: String,
    pub load: Action,
}
