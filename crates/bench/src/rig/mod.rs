//! What every measurement runs on: a network of its own, a control plane, and stand-ins for the nodes.

pub mod agents;
pub mod audit;
pub mod board;
pub mod broker;
pub mod contestant;
pub mod kubelet;
pub mod plane;
pub mod process;
pub mod server;

use std::{
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use ashlar_sandbox::Sandbox;
use nix::{
    sched::{CloneFlags, unshare},
    sys::resource::{Resource, getrlimit, setrlimit},
};
use tokio::runtime::Builder;

/// Programs that are built outside this project. Without one, Ashlar is measured alone.
#[derive(Default, clap::Args)]
pub struct Peers {
    /// A folder with KubeBlocks' `manager` and `kbagent`, and its `crds`.
    #[arg(long, value_name = "FOLDER")]
    pub kubeblocks: Option<PathBuf>,
    /// A folder with the Messaging Topology Operator's `manager` and `crds`, that of RabbitmqCluster among them.
    #[arg(long, value_name = "FOLDER")]
    pub topology: Option<PathBuf>,
    /// The broker for `queues`.
    #[arg(long, value_name = "PROGRAM", default_value = "rabbitmq-server")]
    pub rabbitmq_server: PathBuf,
}

pub struct Rig {
    /// The folder of Ashlar's three programs.
    pub ashlar: PathBuf,
    pub peers: Peers,
    /// The root of the tree that holds Kubernetes and etcd.
    kubernetes: PathBuf,
}

impl Rig {
    /// Downloads Kubernetes if need be.
    pub fn new(ashlar: PathBuf, peers: Peers) -> Result<Self> {
        ashlar_sandbox::install_tls_provider();
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let kubernetes = runtime.block_on(Sandbox::from_env()?.programs(&|_| {}))?;
        Ok(Self { ashlar, peers, kubernetes })
    }
}

/// Runs `work` in a new network without a route out, where every port is free and every pod's address is local.
pub fn isolate<T: Send>(work: impl Future<Output = Result<T>> + Send) -> Result<T> {
    let run = || {
        unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace, which takes root")?;
        for words in ["link set lo up", "route add local 10.0.0.0/8 dev lo"] {
            let status = Command::new("ip").args(words.split(' ')).status().context("cannot run `ip` of iproute2")?;
            ensure!(status.success(), "`ip {words}` failed");
        }
        Builder::new_current_thread().enable_all().build()?.block_on(work)
    };
    std::thread::scope(|scope| scope.spawn(run).join()).map_err(|_| anyhow!("the measurement has crashed"))?
}

/// Repeats `attempt` until it succeeds.
pub async fn eventually<T, F>(what: &str, seconds: u64, mut attempt: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(_) if start.elapsed().as_secs() < seconds => tokio::time::sleep(Duration::from_millis(100)).await,
            result => return result.with_context(|| format!("waited {seconds} s for {what}")),
        }
    }
}
