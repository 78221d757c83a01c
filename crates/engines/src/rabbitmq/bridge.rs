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

use super::quorum::{Group, NodeName, Queue};

const STATUS_TIME: Duration = Duration::from_secs(15);
const CALL_TIME: Duration = Duration::from_secs(100);

/// Until the broker runs, only `named` and `connected` are known.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    /// Erlang has its node name, and so can meet its peers.
    pub named: bool,
    pub running: bool,
    /// In maintenance mode, in which it accepts no clients.
    pub drained: bool,
    pub connected: Vec<NodeName>,
    pub members: Vec<NodeName>,
    pub cluster_id: String,
    pub alarms: Vec<String>,
    /// All members run this node's version, and a stable feature flag of it is off.
    pub lacks_flags: bool,
}

#[derive(Deserialize)]
pub struct ClassicQueue {
    #[serde(flatten)]
    pub queue: Queue,
    /// Unknown while its node is down.
    pub messages: Option<u64>,
}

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
    /// Refused for a node that is up, unless `stop` is set.
    Forget {
        node: &'a NodeName,
        stop: bool,
    },
    SetAccount {
        user: &'a str,
        password: &'a str,
    },
    /// Gives the user every virtual host, and removes `guest`.
    FinishFounding {
        user: &'a str,
    },
    SetCookie {
        cookie: &'a str,
    },
    Import {
        definitions: &'a str,
    },
    EnableFlags,
    ReloadCertificates,
}

#[derive(Serialize)]
#[serde(tag = "call", rename_all = "snake_case")]
enum Query<'a> {
    Status,
    Queues,
    Definitions,
    GroupsOf { node: &'a NodeName },
    ClassicQueuesOf { node: &'a NodeName },
}

pub struct Bridge {
    pub socket: PathBuf,
}

impl Bridge {
    pub async fn status(&self) -> anyhow::Result<Status> {
        self.call(&Query::Status, STATUS_TIME).await
    }

    /// Every quorum queue and stream, without asking how its members are.
    pub async fn queues(&self) -> anyhow::Result<Vec<Group>> {
        self.call(&Query::Queues, CALL_TIME).await
    }

    pub async fn definitions(&self) -> anyhow::Result<serde_json::Value> {
        self.call(&Query::Definitions, CALL_TIME).await
    }

    pub async fn groups_of(&self, node: &NodeName) -> anyhow::Result<Vec<Group>> {
        self.call(&Query::GroupsOf { node }, CALL_TIME).await
    }

    /// The durable ones.
    pub async fn classic_queues_of(&self, node: &NodeName) -> anyhow::Result<Vec<ClassicQueue>> {
        self.call(&Query::ClassicQueuesOf { node }, CALL_TIME).await
    }

    pub async fn change(&self, change: Change<'_>) -> anyhow::Result<()> {
        self.call::<IgnoredAny>(&change, CALL_TIME).await.map(drop)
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
