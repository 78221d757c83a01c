//! RabbitMQ: forms one cluster, and moves quorum queue replicas as nodes join and leave. See `docs/rabbitmq.md`.

mod account;
mod backup;
mod bridge;
mod damage;
mod definitions;
mod formation;
mod launch;
mod layout;
mod membership;
mod notices;
mod peers;
mod plugins;
mod quorum;
mod settings;
mod supervision;
mod volume;

use std::{
    collections::BTreeMap,
    process::ExitStatus,
    sync::{Arc, Weak},
    time::Duration,
};

use ashlar_agent::{Context, Driver, Operation, Sink};
use ashlar_engine_kit::driver::waiting;
use ashlar_protocol::{Outcome, backup::Extract};
use async_trait::async_trait;
use serde_json::Value;
use tokio::sync::Mutex;

pub use self::{
    backup::restore,
    layout::{LOGIN_FOLDER, Layout},
};
use self::{bridge::Bridge, membership::Eviction, plugins::Plugins, quorum::NodeName, volume::Volume};

const USER: &str = "RABBITMQ_DEFAULT_USER";
const PASSWORD: &str = "RABBITMQ_DEFAULT_PASS";
const COOKIE: &str = "ERLANG_COOKIE";

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

struct RabbitMq {
    this: Weak<Self>,
    context: Context,
    layout: Layout,
    node: NodeName,
    volume: Volume,
    bridge: Bridge,
    plugins: Plugins,
    evictions: Mutex<BTreeMap<NodeName, Eviction>>,
}

pub fn new(context: Context, layout: Layout) -> anyhow::Result<Arc<dyn Driver>> {
    context.var(PASSWORD).inspect(|password| context.add_secret(password));
    context.add_secret(&context.require(COOKIE)?);
    let node = NodeName(context.require("RABBITMQ_NODENAME")?);
    let volume = Volume::open(context.path(layout::DATA_DIR), &node, layout)?;
    let bridge = Bridge { socket: context.path(layout::BRIDGE_SOCKET) };
    let record = context.path(&layout.on_volume("ashlar-plugins-v1.json"));
    let plugins = Plugins::open(context.path(layout.plugin_list()), record)?;
    let evictions = Mutex::default();
    Ok(Arc::<RabbitMq>::new_cyclic(|this| RabbitMq {
        this: this.clone(),
        context,
        layout,
        node,
        volume,
        bridge,
        plugins,
        evictions,
    }))
}

#[async_trait]
impl Driver for RabbitMq {
    async fn run(&self) -> anyhow::Result<ExitStatus> {
        self.supervise().await
    }

    async fn operate(&self, operation: Operation) -> anyhow::Result<Outcome> {
        match operation {
            Operation::Bootstrap => self.bootstrap().await,
            Operation::PermitStop => self.permit_stop().await,
            Operation::Join => Ok(self.await_join()),
            Operation::Leave { pod } => self.leave(&pod).await,
            other => Err(other.unsupported()),
        }
    }

    async fn extract(&self, what: Extract, sink: &mut Sink<'_>) -> anyhow::Result<Value> {
        self.send_backup(what, sink).await
    }

    async fn answer(&self, question: Value) -> anyhow::Result<Value> {
        self.reply(serde_json::from_value(question)?).await
    }
}

impl RabbitMq {
    /// The nodes that the Component should have. None until the operator has sent its configuration.
    fn desired_nodes(&self) -> Option<Vec<NodeName>> {
        Some(self.context.configuration()?.replicas.iter().map(|replica| self.node.in_pod(&replica.name)).collect())
    }

    fn is_desired(&self) -> Option<bool> {
        Some(self.desired_nodes()?.contains(&self.node))
    }
}
