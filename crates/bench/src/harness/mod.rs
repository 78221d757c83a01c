//! The harness that every workload runs on: an isolated network, a control plane, and fake nodes.

pub mod agents;
pub mod audit;
pub mod broker;
pub mod control_plane;
pub mod kubelet;
pub mod operator;
pub mod process;
pub mod server;
pub mod tracker;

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
pub struct Baselines {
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

/// The programs that a workload runs.
pub struct Harness {
    /// The folder of Ashlar's three programs.
    pub ashlar: PathBuf,
    pub baselines: Baselines,
    /// The root of the tree that holds Kubernetes and etcd.
    kubernetes: PathBuf,
}

impl Harness {
    /// Raises the limit on open files, and downloads Kubernetes if needed.
    pub fn new(ashlar: PathBuf, baselines: Baselines) -> Result<Self> {
        ashlar_sandbox::install_tls_provider();
        let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let kubernetes = runtime.block_on(Sandbox::from_env()?.programs(&|_| {}))?;
        Ok(Self { ashlar, baselines, kubernetes })
    }
}

/// Runs `work` in a new network without a route out, where every port is free and every pod's address is local.
pub fn isolate<T: Send>(work: impl Future<Output = Result<T>> + Send) -> Result<T> {
    let run = || {
        unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace, which takes root")?;
        for arguments in ["link set lo up", "route add local 10.0.0.0/8 dev lo"] {
            let status =
                Command::new("ip").args(arguments.split(' ')).status().context("cannot run `ip` of iproute2")?;
            ensure!(status.success(), "`ip {arguments}` failed");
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
