//! The driver of a Sentinel.
//!
//! A Sentinel starts with no saved state, so it can never act on addresses that other pods have taken since. The
//! primary's driver tells it what to monitor, and it learns the epoch from the other Sentinels.

use std::{collections::BTreeMap, io::Write, os::unix::fs::OpenOptionsExt, process::ExitStatus};

use anyhow::Context as _;
use ashlar_agent::{Context, Driver, Metrics, Process};
use ashlar_protocol::Waiting;
use async_trait::async_trait;
use sha2::{Digest, Sha256};

use super::{
    Flavor,
    server::{Server, Settings, TICK},
    waiting,
};

pub const PORT: u16 = 26379;

pub struct Sentinel {
    server: Server,
}

impl Sentinel {
    pub fn new(context: Context, flavor: Flavor) -> anyhow::Result<Self> {
        Ok(Self { server: Server::new(context, flavor, PORT)? })
    }

    fn start(&self) -> anyhow::Result<Process> {
        let server = &self.server;
        let context = &self.server.context;
        let (address, _) = server.announced()?;
        // With a stable ID, the other Sentinels see one that has moved, not a new one beside a dead one.
        let id = hex::encode(Sha256::digest(format!("{}/{}", server.account.user, context.pod().name)));
        let mut settings = Settings::default();
        let password = server.add_access(&mut settings)?;
        settings.add(&["sentinel", "myid", &id[..40]]);
        settings.add(&["sentinel", "announce-ip", &address.ip().to_string()]);
        settings.add(&["sentinel", "announce-port", &address.port().to_string()]);
        settings.add(&["sentinel", "sentinel-user", &server.account.user]);
        settings.add(&["sentinel", "sentinel-pass", &password]);

        // Sentinel requires a config file that it can rewrite.
        let path = context.path("/run/sentinel/sentinel.conf");
        let file = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(settings.text().as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))?;
        Process::spawn(server.command().arg(path).arg("--sentinel"))
    }

    async fn monitor(&self) {
        let server = &self.server;
        // Sentinel learns of a replica only from INFO, and cannot fail over until it has. The default is 10 s.
        if let Err(error) = server.connection.run(("SENTINEL", "DEBUG", "info-period", 2000)).await {
            server.log_error(&error);
        }
        loop {
            if let Err(error) = self.apply_pod_changes().await {
                server.log_error(&error);
            }
            match server.connection.ask::<Vec<BTreeMap<String, String>>>(("SENTINEL", "MASTERS")).await {
                Ok(watched) => server.report(None, !watched.is_empty(), self.problem(&watched).await),
                Err(error) => server.report_unresponsive(&error),
            }
            server.update_notices(None);
            tokio::time::sleep(TICK).await;
        }
    }

    async fn apply_pod_changes(&self) -> anyhow::Result<()> {
        let connection = &self.server.connection;
        let announce = |address: std::net::SocketAddr, _| async move {
            connection.run(("SENTINEL", "CONFIG", "SET", "announce-ip", address.ip().to_string())).await?;
            connection.run(("SENTINEL", "CONFIG", "SET", "announce-port", address.port())).await
        };
        self.server.update_announced_address(announce).await
    }

    async fn problem(&self, watched: &[BTreeMap<String, String>]) -> Option<Waiting> {
        const SERVERS: &str = "Look at the pods of the Component that holds the data.";
        if watched.is_empty() {
            return Some(waiting("this Sentinel watches nothing: no primary has introduced itself", SERVERS));
        }
        for primary in watched {
            let name = primary.get("name")?;
            if primary.get("flags").is_some_and(|flags| flags.contains("down") || flags.contains("disconnected")) {
                return Some(waiting(format!("this Sentinel cannot reach the primary of {name}"), SERVERS));
            }
            if self.server.connection.run(("SENTINEL", "CKQUORUM", name)).await.is_err() {
                let message = format!("too few Sentinels are in touch to fail {name} over");
                return Some(waiting(message, "Look at the other Sentinel pods."));
            }
        }
        None
    }
}

#[async_trait]
impl Driver for Sentinel {
    async fn run(&self) -> anyhow::Result<ExitStatus> {
        let server = &self.server;
        let group = || {
            let replicas =
                server.context.configuration().map(|configuration| configuration.replicas.clone()).unwrap_or_default();
            replicas.into_iter().map(|replica| (replica.fqdn, server.listening.client)).collect()
        };
        while let Some(process) = server.before_start(async { self.start() }).await.transpose()? {
            if let Some(status) = server.supervise(&process, group, self.monitor(), async {}).await {
                return Ok(status);
            }
        }
        Ok(ExitStatus::default())
    }

    async fn collect_metrics(&self, metrics: &mut Metrics) -> anyhow::Result<()> {
        super::metrics::collect(&self.server.connection, metrics).await
    }
}
