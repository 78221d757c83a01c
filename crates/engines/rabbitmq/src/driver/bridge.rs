//! Calls into the broker, which `ashlar_bridge.erl` answers.

use std::{path::PathBuf, time::Duration};

use anyhow::Context as _;
use serde::{
    Deserialize, Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use super::{
    definitions::{Definitions, Parameter},
    plugins::{Choices, Names},
    quorum::{Group, NodeName, Queue},
};

const STATUS_TIMEOUT: Duration = Duration::from_secs(15);
const CALL_TIMEOUT: Duration = Duration::from_secs(100);

/// The state of this node. Until the broker runs, only `named` and `connected` are known.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The Erlang node has its name, so it can connect to its peers.
    pub named: bool,
    pub running: bool,
    /// The node is marked as being in maintenance mode, so it gets no new queues.
    pub drained: bool,
    /// At least one listener is suspended, and accepts no clients.
    pub suspended: bool,
    pub connected: Vec<NodeName>,
    pub members: Vec<NodeName>,
    pub cluster_id: String,
    pub alarms: Vec<String>,
    /// All members run this node's version, and one of its stable feature flags is disabled.
    pub lacks_flags: bool,
    pub plugins: Choices,
    /// The settings that were changed by hand on this node.
    pub overridden: Vec<String>,
    /// The shovels and federation upstreams that a restore has left disabled.
    pub links_off: Vec<Link>,
    /// Notices about lost data, which stay until a user clears them.
    pub losses: Vec<String>,
    pub queue_count: usize,
}

/// A shovel or a federation upstream.
#[derive(Deserialize)]
pub struct Link {
    pub vhost: String,
    pub kind: String,
    pub name: String,
}

/// The result of inspecting every virtual host and queue.
#[derive(Deserialize)]
pub struct Findings {
    /// For each node that has one, the first durable queue that would be lost or lose its majority without that node.
    #[serde(rename = "scarce")]
    pub critical_queues: Vec<CriticalQueue>,
    /// The virtual hosts and queues that should run on this node, and do not.
    pub stopped_vhosts: Vec<String>,
    pub stopped_queues: Vec<Queue>,
}

#[derive(Deserialize)]
pub struct CriticalQueue {
    pub node: NodeName,
    pub copies: usize,
    pub queue: Queue,
}

/// What had to be created or reset for the administrator's account.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Repair {
    Account,
    Password,
    Tags,
    Permissions,
}

/// The calls that change the broker and return only success or failure. `ashlar_bridge.erl` matches their names.
#[derive(Serialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub enum Change<'a> {
    AddReplica {
        #[serde(flatten)]
        queue: &'a Queue,
        node: &'a NodeName,
    },
    RemoveReplica {
        #[serde(flatten)]
        queue: &'a Queue,
        node: &'a NodeName,
    },
    /// Removes a node from the cluster. Refused for a node that is up, unless `stop` is set.
    Forget {
        node: &'a NodeName,
        stop: bool,
    },
    /// Restarts this node's replica of a quorum queue.
    StartReplica {
        #[serde(flatten)]
        queue: &'a Queue,
    },
    StartVhost {
        vhost: &'a str,
    },
    /// Keeps new queues off this node.
    MarkAsLeaving,
    /// Closes the node's client connections and listeners, if it runs.
    Drain {
        node: &'a NodeName,
    },
    /// Takes a node out of maintenance mode.
    Revive {
        node: &'a NodeName,
    },
    /// Declares again what [`Bridge::give_up_queues`] has saved.
    TakeSavedQueues {
        node: &'a NodeName,
    },
    NoteLoss {
        text: &'a str,
    },
    RemoveGuest,
    /// Starts and stops plugins until they match the list.
    ApplyPlugins,
    /// Records a plugin's state for the whole cluster. None leaves it to the template.
    SharePlugin {
        name: &'a str,
        enabled: Option<bool>,
    },
    /// Stores a shovel or federation upstream without starting it.
    KeepOff(&'a Parameter),
    SetCookie {
        cookie: &'a str,
    },
    Import {
        definitions: &'a Definitions,
    },
    EnableFlags,
    /// Begins to spread the leaders of all queues over the nodes.
    Rebalance,
    ReloadCertificates,
}

/// The calls that return a value.
#[derive(Serialize)]
#[serde(tag = "call", rename_all = "snake_case")]
enum Query<'a> {
    Status,
    Queues,
    Definitions,
    GroupsOf { node: &'a NodeName },
    ClassicQueuesOf { node: &'a NodeName },
    Remembers { node: &'a NodeName },
    GiveUpQueues { node: &'a NodeName },
    Declare { definitions: &'a Definitions },
    KeepAccount { user: &'a str, password: &'a str, is_new: bool },
    JoinCoordinator,
    Inspect,
    Applications,
    UnsharedPlugins,
    UnknownExchangeTypes,
}

pub struct Bridge {
    pub socket: PathBuf,
}

impl Bridge {
    pub async fn status(&self) -> anyhow::Result<Status> {
        self.call(&Query::Status, STATUS_TIMEOUT).await
    }

    /// Every quorum queue and stream, without the health of its members.
    pub async fn queues(&self) -> anyhow::Result<Vec<Group>> {
        self.call(&Query::Queues, CALL_TIMEOUT).await
    }

    pub async fn definitions(&self) -> anyhow::Result<Definitions> {
        self.call(&Query::Definitions, CALL_TIMEOUT).await
    }

    /// The groups that the node is a member of, with the health of their members.
    pub async fn groups_of(&self, node: &NodeName) -> anyhow::Result<Vec<Group>> {
        self.call(&Query::GroupsOf { node }, CALL_TIMEOUT).await
    }

    /// The node's durable classic queues that no other node mirrors.
    pub async fn classic_queues_of(&self, node: &NodeName) -> anyhow::Result<Vec<Queue>> {
        self.call(&Query::ClassicQueuesOf { node }, CALL_TIMEOUT).await
    }

    /// Whether the cluster or a queue still lists the node as a member, or its saved queues are yet to be declared.
    pub async fn remembers(&self, node: &NodeName) -> anyhow::Result<bool> {
        self.call(&Query::Remembers { node }, CALL_TIMEOUT).await
    }

    /// Saves the declarations and bindings of the queues that only a lost node held, and returns those queues.
    pub async fn give_up_queues(&self, node: &NodeName) -> anyhow::Result<Vec<Queue>> {
        self.call(&Query::GiveUpQueues { node }, CALL_TIMEOUT).await
    }

    /// Declares queues and bindings. Returns the exchanges that bindings name and the broker lacks.
    pub async fn declare(&self, definitions: &Definitions) -> anyhow::Result<Vec<String>> {
        self.call(&Query::Declare { definitions }, CALL_TIMEOUT).await
    }

    /// Makes the user an administrator of every virtual host. Unless `is_new`, a password that another node's agent has
    /// set is left alone.
    pub async fn ensure_account(&self, user: &str, password: &str, is_new: bool) -> anyhow::Result<Vec<Repair>> {
        self.call(&Query::KeepAccount { user, password, is_new }, STATUS_TIMEOUT).await
    }

    /// Adds this node to the stream coordinator. True once it is a member, or if there is no coordinator.
    pub async fn join_coordinator(&self) -> anyhow::Result<bool> {
        self.call(&Query::JoinCoordinator, CALL_TIMEOUT).await
    }

    pub async fn inspect(&self) -> anyhow::Result<Findings> {
        self.call(&Query::Inspect, CALL_TIMEOUT).await
    }

    /// The Erlang applications that run, which include the plugins.
    pub async fn applications(&self) -> anyhow::Result<Names> {
        self.call(&Query::Applications, STATUS_TIMEOUT).await
    }

    /// The plugins that are enabled on nodes whose choices no agent shares with the cluster.
    pub async fn unshared_plugins(&self) -> anyhow::Result<Names> {
        self.call(&Query::UnsharedPlugins, CALL_TIMEOUT).await
    }

    /// The types of declared exchanges that no running plugin provides.
    pub async fn unknown_exchange_types(&self) -> anyhow::Result<Vec<String>> {
        self.call(&Query::UnknownExchangeTypes, CALL_TIMEOUT).await
    }

    pub async fn change(&self, change: Change<'_>) -> anyhow::Result<()> {
        self.call::<IgnoredAny>(&change, CALL_TIMEOUT).await.map(drop)
    }

    async fn call<R: DeserializeOwned>(&self, request: &impl Serialize, limit: Duration) -> anyhow::Result<R> {
        let request = serde_json::to_vec(request)?;
        let exchange = async {
            let mut stream = UnixStream::connect(&self.socket).await?;
            stream.write_u32(request.len() as u32).await?;
            stream.write_all(&request).await?;
            let mut reply = vec![0; stream.read_u32().await? as usize];
            stream.read_exact(&mut reply).await.map(|_| reply)
        };
        let reply = tokio::time::timeout(limit, exchange).await.unwrap_or_else(|late| Err(late.into()));
        let reply: Result<R, String> = serde_json::from_slice(&reply.context("RabbitMQ does not answer")?)?;
        reply.map_err(|cause| anyhow::anyhow!("RabbitMQ answered {cause}"))
    }
}
