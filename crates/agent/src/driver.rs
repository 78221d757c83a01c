//! What a built-in engine implements.

use std::{collections::BTreeMap, process::ExitStatus};

use anyhow::Context as _;
use ashlar_protocol::{Outcome, backup::Extract, image::Needs, pod::env};
use async_trait::async_trait;

use crate::{Metrics, Sink};

/// The variables of one call, such as `KB_LEAVE_MEMBER_POD_NAME`.
pub type Parameters = BTreeMap<String, String>;

/// A lifecycle action that a driver carries out, with its arguments.
///
/// A definition asks for one with the command `ashlar-agent driver NAME`, where `NAME` is an [`OperationName`].
#[derive(strum::EnumDiscriminants)]
#[strum_discriminants(
    name(OperationName),
    derive(strum::Display, strum::EnumString),
    strum(serialize_all = "kebab-case")
)]
pub enum Operation {
    /// `roleProbe`: output this replica's role.
    Role,
    /// `switchover`: move the primary role from pod `current` to pod `candidate`, or else to any replica.
    Switchover { current: String, candidate: Option<String> },
    /// `switchover` of an engine without a primary: succeed once the other replicas can do without this one.
    PermitStop,
    /// `reconfigure`: apply a parameter's name and value. There is none if a file has changed in another way.
    Reconfigure { parameter: Option<(String, String)> },
    /// `accountProvision`: run a statement, in which `$NAME` and `$PASSWORD` stand for the account's.
    Account { statement: String, name: String, password: String },
    /// `postProvision`: form a new cluster.
    #[strum_discriminants(strum(serialize = "found"))]
    Bootstrap,
    /// `memberJoin`: succeed once this replica has joined the cluster.
    Join,
    /// `memberLeave`: take a pod out of the cluster.
    Leave { pod: String },
    /// `shardAdd`: move data to a new shard.
    AddShard { shard: String },
    /// `shardRemove`: move all data off a shard.
    RemoveShard { shard: String },
    /// For a pooler: hold new transactions, and succeed once none is left on the primary of this epoch.
    Drain { epoch: i64 },
    /// Before a volume snapshot: put every acknowledged write on disk.
    Flush,
    /// Output [`Driver::needs`] as JSON. The agent does this itself.
    ListNeeds,
}

impl Operation {
    /// Reads the operation's arguments from the variables of the call.
    pub(crate) fn parse(name: &str, parameters: &Parameters) -> anyhow::Result<Self> {
        let optional = |key: &str| parameters.get(key).cloned();
        let required = |key: &str| optional(key).with_context(|| format!("{key} is not given"));
        Ok(match name.parse().ok().with_context(|| format!("the driver has no operation {name}"))? {
            OperationName::Role => Self::Role,
            OperationName::Switchover => Self::Switchover {
                current: required("KB_SWITCHOVER_CURRENT_NAME")?,
                candidate: optional("KB_SWITCHOVER_CANDIDATE_NAME").filter(|pod| !pod.is_empty()),
            },
            OperationName::PermitStop => Self::PermitStop,
            OperationName::Reconfigure => {
                Self::Reconfigure { parameter: optional(env::PARAMETER_NAME).zip(optional(env::PARAMETER_VALUE)) }
            }
            OperationName::Account => Self::Account {
                statement: required("KB_ACCOUNT_STATEMENT")?,
                name: required("KB_ACCOUNT_NAME")?,
                password: required("KB_ACCOUNT_PASSWORD")?,
            },
            OperationName::Bootstrap => Self::Bootstrap,
            OperationName::Join => Self::Join,
            OperationName::Leave => Self::Leave { pod: required("KB_LEAVE_MEMBER_POD_NAME")? },
            OperationName::AddShard => Self::AddShard { shard: required("KB_ADD_SHARD_NAME")? },
            OperationName::RemoveShard => Self::RemoveShard { shard: required("KB_REMOVE_SHARD_NAME")? },
            OperationName::Drain => Self::Drain { epoch: required(env::EPOCH)?.parse()? },
            OperationName::Flush => Self::Flush,
            OperationName::ListNeeds => Self::ListNeeds,
        })
    }

    /// The error of a driver that does not implement this operation.
    pub fn unsupported(&self) -> anyhow::Error {
        anyhow::anyhow!("the driver has no operation {}", OperationName::from(self))
    }
}

/// Runs one engine inside its pod. The methods run concurrently on a single thread, so none may block for long.
#[async_trait]
pub trait Driver: Send + Sync + 'static {
    /// Starts the engine and supervises it. The agent exits when this returns, with the given status.
    ///
    /// Once [`Context::stopping`] resolves, stop the engine in whatever way is safe, then return.
    async fn run(&self) -> anyhow::Result<ExitStatus>;

    /// Runs the action or probe `ashlar-agent driver OPERATION`. An error counts as [`Outcome::Failed`].
    ///
    /// Calls are repeated, and the future is dropped at the action's timeout, so operations must be idempotent.
    async fn operate(&self, operation: Operation) -> anyhow::Result<Outcome> {
        Err(operation.unsupported())
    }

    /// What the data needs of an image, beside the engine's series.
    async fn needs(&self) -> anyhow::Result<Needs> {
        Ok(Needs::default())
    }

    /// Answers [`Context::ask_peer`] from another pod of the Component, whose agent may be older or newer.
    async fn answer(&self, _question: serde_json::Value) -> anyhow::Result<serde_json::Value> {
        anyhow::bail!("this engine answers no questions")
    }

    /// Collects the engine's metrics. The samples that are set are served even if this then fails or times out.
    async fn collect_metrics(&self, _metrics: &mut Metrics) -> anyhow::Result<()> {
        Ok(())
    }

    /// Streams the data that a backup worker asks for. The worker keeps the bytes only if this succeeds.
    async fn extract(&self, _what: Extract, _sink: &mut Sink<'_>) -> anyhow::Result<serde_json::Value> {
        anyhow::bail!("this engine has nothing to back up")
    }
}
