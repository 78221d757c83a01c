//! The operator: runs the controllers against a real API server.
//!
//! ```text
//! watches, agents ─▶ inbox ─▶ event loop ─▶ controller ─▶ executor ─▶ API server, brokers
//!                      ▲      (the store)                    │
//!                      └────────────── answers ──────────────┘
//! ```
//!
//! One task owns all state. The others only do input and output, and send it what they learn.

mod agents;
mod authority;
mod event_loop;
mod executor;
mod health;
mod inbox;
mod kbagent;
mod lease;
mod link;
mod log;
mod management;
mod metrics;
mod refusal;
mod unparsed;
mod vault;
mod watch;
mod web;

use std::{
    collections::BTreeSet, convert::Infallible, net::SocketAddr, path::PathBuf, process::ExitCode, time::Duration,
};

use anyhow::Context;
use ashlar_api::names;
use ashlar_planner::{Family, Mirror, POLL_PERIOD, Registries, Settings};
use clap::Parser;
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, Config, config::Kubeconfig, core::ObjectMeta};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use self::{event_loop::EventLoop, health::Readiness, lease::Election, metrics::Metrics, vault::VaultReader};

/// Runs databases and message brokers on Kubernetes.
#[derive(Parser)]
#[command(name = "ashlar-operator", version)]
struct Options {
    /// Which to run: clusters, topology (the rabbitmq.com kinds) or both.
    #[arg(long, value_delimiter = ',', default_values_t = Family::ALL)]
    controllers: Vec<Family>,
    /// The image from which pods copy the agent. Engines with actions, and backups, need it.
    #[arg(long)]
    agent_image: Option<String>,
    /// Work only in these namespaces and the operator's own [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = namespace_name)]
    watch_namespaces: Vec<String>,
    /// Leave the Clusters of all other namespaces, and the status of what is cluster-wide, to KubeBlocks.
    #[arg(long, value_delimiter = ',', value_name = "NAMESPACE")]
    adopted_namespaces: Vec<String>,
    /// Have new pods pull what is under SOURCE from MIRROR; may be repeated.
    #[arg(long = "registry-mirror", value_name = "SOURCE=MIRROR")]
    registry_mirrors: Vec<Mirror>,
    /// Give new pods this Secret of their own namespace to pull images with; may be repeated.
    #[arg(long = "image-pull-secret", value_name = "NAME")]
    image_pull_secrets: Vec<String>,
    /// How often each RabbitMQ broker is compared with its manifests.
    #[arg(long, value_name = "SECONDS", default_value_t = POLL_PERIOD.as_secs(), value_parser = 1..=86_400)]
    broker_period: i64,
    /// Reach a RabbitmqCluster without TLS, where it allows that.
    #[arg(long, env = "CONNECT_USING_PLAIN_HTTP")]
    connect_using_plain_http: bool,
    /// Where the operator keeps its lease, its certificate authority and its record of host ports.
    #[arg(long, default_value = "ashlar-system")]
    namespace: String,
    /// Work only while holding the lease, so that several operators can run.
    #[arg(long)]
    leader_elect: bool,
    /// This operator's name in the lease.
    #[arg(long, env = "POD_NAME", default_value_t = hex::encode(&entropy()[..8]), hide_default_value = true)]
    identity: String,
    /// Where /healthz, /readyz and /metrics are served.
    #[arg(long, default_value = "127.0.0.1:8081")]
    health_address: SocketAddr,
    #[arg(long, value_enum, default_value_t)]
    log_format: log::Format,
    /// error, warn, info or debug.
    #[arg(long, default_value = "info")]
    log_level: tracing::Level,
    #[arg(long, env = "KUBERNETES_CLUSTER_DOMAIN", default_value = "cluster.local")]
    cluster_domain: String,
    /// Use this file instead of those in KUBECONFIG, or else the pod's own account.
    #[arg(long)]
    kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    vault: vault::Options,
}

impl Options {
    fn runs_clusters(&self) -> bool {
        self.controllers.contains(&Family::Clusters)
    }

    /// Empty for all.
    fn watched_namespaces(&self) -> BTreeSet<String> {
        let own = (!self.watch_namespaces.is_empty()).then_some(&self.namespace);
        self.watch_namespaces.iter().chain(own).cloned().collect()
    }
}

fn namespace_name(text: &str) -> Result<String, &'static str> {
    let is_valid = !text.is_empty() && text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
    if is_valid { Ok(text.into()) } else { Err("a namespace's name holds only small letters, digits and dashes") }
}

/// Runs the operator until it gets SIGTERM or SIGINT.
pub fn main() -> ExitCode {
    let options = Options::parse();
    log::start(options.log_format, options.log_level);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.context("cannot start").and_then(|runtime| runtime.block_on(run(&options))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(options: &Options) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let _ = link::cryptography().install_default();
    if let Err(error) = raise_open_file_limit() {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    let client = connect(options).await?;
    let metrics = Metrics::default();
    let readiness = health::serve(options.health_address, metrics.registry()).await?;
    let lease = if options.runs_clusters() { names::LEASE } else { names::TOPOLOGY_LEASE };
    let mut election = options.leader_elect.then(|| {
        Election::new(client.clone(), &options.namespace, lease, &options.identity, &options.watched_namespaces())
    });
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "started");
    // The controllers are safe to stop after any write, so there is nothing to finish.
    tokio::select! {
        never = work_while_leading(election.as_mut(), &readiness, async || work(&client, options, &readiness, &metrics).await) => match never {},
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    if let Some(election) = election {
        election.release().await;
    }
    tracing::info!("stopped");
    Ok(())
}

async fn connect(options: &Options) -> anyhow::Result<Client> {
    let file = match &options.kubeconfig {
        Some(path) => Some(Kubeconfig::read_from(path)?),
        None => Kubeconfig::from_env()?,
    };
    let Some(file) = file else {
        return Ok(Config::incluster().context("outside a pod, the operator needs KUBECONFIG")?.try_into()?);
    };
    let client = Client::try_from(Config::from_custom_kubeconfig(file, &Default::default()).await?)?;
    // Outside a pod only the CRDs need be installed, so the namespace is created here. If that fails, its users say so.
    let namespaces = Api::<Namespace>::all(client.clone());
    if (options.runs_clusters() || options.leader_elect)
        && matches!(namespaces.get_opt(&options.namespace).await, Ok(None))
    {
        let metadata = ObjectMeta { name: Some(options.namespace.clone()), ..Default::default() };
        let _ = namespaces.create(&Default::default(), &Namespace { metadata, ..Default::default() }).await;
    }
    Ok(client)
}

/// Each agent takes a connection, and containers start with a soft limit of 1,024 files.
fn raise_open_file_limit() -> nix::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)
}

/// A lost lease ends the work but not the process, because the kubelet would delay each restart longer.
async fn work_while_leading(
    election: Option<&mut Election>,
    readiness: &Readiness,
    work: impl AsyncFn() -> Infallible,
) -> Infallible {
    let Some(election) = election else { return work().await };
    loop {
        election.acquire(readiness).await;
        tokio::select! {
            () = election.keep_renewing() => {}
            never = work() => return never,
        }
    }
}

async fn work(client: &Client, options: &Options, readiness: &Readiness, metrics: &Metrics) -> Infallible {
    loop {
        let loaded = if options.runs_clusters() {
            authority::load(client, &options.namespace).await
        } else {
            authority::ephemeral()
        };
        match loaded {
            Ok((authority, dialer)) => {
                readiness.set(true);
                let settings = Settings {
                    namespace: options.namespace.clone(),
                    agent_image: options.agent_image.clone().unwrap_or_default(),
                    cluster_domain: options.cluster_domain.clone(),
                    authority,
                    controllers: options.controllers.clone(),
                    poll_period: SignedDuration::from_secs(options.broker_period),
                    prefers_plain_http: options.connect_using_plain_http,
                    registries: Registries {
                        mirrors: options.registry_mirrors.clone(),
                        pull_secrets: options.image_pull_secrets.clone(),
                    },
                    watched_namespaces: options.watched_namespaces(),
                    adopted_namespaces: options.adopted_namespaces.iter().cloned().collect(),
                };
                let vault = VaultReader::new(options.vault.clone());
                return EventLoop::new(client.clone(), settings, dialer, vault, metrics.clone()).run().await;
            }
            Err(error) => {
                readiness.set(false);
                tracing::error!("{error:#}");
                tokio::time::sleep(Duration::from_secs(5)).await;
            }
        }
    }
}

fn entropy() -> [u8; 32] {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}
