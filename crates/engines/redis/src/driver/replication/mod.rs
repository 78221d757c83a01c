//! The driver of a primary and its replicas, with or without Sentinels. A standalone server is a group of one.
//!
//! A server is not started until its role is decided. It replicates from a running primary, or becomes primary once
//! every pod has answered and none has newer data. So a server that returns empty, or was replaced while it was
//! down, never accepts a write, and no replica syncs from it.

mod election;
mod repair;
mod sentinels;
mod start;
mod switchover;

use std::{net::SocketAddr, process::ExitStatus, time::Duration};

use ashlar_agent::{Context, Driver, Metrics, Operation, Sink};
use ashlar_protocol::{Outcome, Waiting, backup::Extract};
use async_trait::async_trait;
use election::{Record, ReplicaStatus, Role};
use sentinels::Sentinels;

use super::{
    Flavor, Shared,
    connection::Connection,
    info::Info,
    list, pod_name,
    replica::State,
    report::ReportedRole,
    server::{Server, TICK},
    volume, waiting,
};

pub const RECORD_FILE: &str = Record::PATH;

/// The only question that these drivers ask each other, as spelled on the wire. The answer is a [`ReplicaStatus`].
const STATUS_QUESTION: &str = "standing";

const PEER_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a promotion waits to hear from the former primary, which is usually dead.
const FORMER_PRIMARY_TIMEOUT: Duration = Duration::from_millis(300);

pub struct ReplicationDriver {
    server: Server,
    sentinels: Sentinels,
    role: Shared<Role>,
    record: Shared<Record>,
    /// The address that this pod had as primary before its present one. The Sentinels may still name it.
    former_address: Shared<Option<SocketAddr>>,
    /// The primary that the server was replicating from when it was last observed.
    last_primary: Shared<Option<SocketAddr>>,
    /// The driver itself is promoting the server.
    is_promoting: Shared<bool>,
    /// The term of this replica's primary. It is recorded only once that primary's data is on disk here.
    primary_term: Shared<u64>,
    /// What the repair loop is waiting for.
    wait_reason: Shared<Option<Waiting>>,
    /// Held during a switchover or a repair, so that only one of them changes the server's role at a time.
    changing: tokio::sync::Mutex<()>,
    /// Keeps an older `INFO` reply from being acted on after a newer one.
    observing: tokio::sync::Mutex<()>,
}

/// The other pods' answers, and the FQDNs of those that gave none.
struct Peers {
    answered: Vec<ReplicaStatus>,
    unresponsive: Vec<String>,
}

impl ReplicationDriver {
    pub fn new(context: Context, flavor: Flavor) -> anyhow::Result<Self> {
        let record = Record::read(&context.path(Record::PATH));
        Ok(Self {
            sentinels: Sentinels::new(&context)?,
            server: Server::new(context, flavor, 6379)?,
            role: Shared::default(),
            record: Shared::new(record),
            former_address: Shared::new(record.primary_address),
            last_primary: Shared::default(),
            is_promoting: Shared::default(),
            primary_term: Shared::default(),
            wait_reason: Shared::default(),
            changing: tokio::sync::Mutex::default(),
            observing: tokio::sync::Mutex::default(),
        })
    }

    fn other_hosts(&self) -> Vec<String> {
        let context = &self.server.context;
        list(context, "REDIS_POD_FQDN_LIST").into_iter().filter(|host| pod_name(host) != context.pod().name).collect()
    }

    async fn ask_peers(&self) -> Peers {
        let ask = |host: String| async move {
            let answer = tokio::time::timeout(
                PEER_TIMEOUT,
                self.server.context.ask_peer::<ReplicaStatus>(&host, &STATUS_QUESTION),
            );
            // A stale DNS entry may lead to another pod, which has the address now.
            answer.await.ok().and_then(Result::ok).filter(|status| status.pod == pod_name(&host)).ok_or(host)
        };
        let mut peers = Peers { answered: Vec::new(), unresponsive: Vec::new() };
        for answer in futures::future::join_all(self.other_hosts().into_iter().map(ask)).await {
            match answer {
                Ok(status) => peers.answered.push(status),
                Err(host) => peers.unresponsive.push(host),
            }
        }
        peers
    }

    /// This pod's status. Fails while a started server does not answer, since it may have been promoted.
    async fn status(&self) -> anyhow::Result<ReplicaStatus> {
        let context = &self.server.context;
        let info = if self.role.get() == Role::Undecided { Info::default() } else { self.observe().await? };
        let is_in_sync = self.server.state() == State::InSync;
        Ok(ReplicaStatus {
            pod: context.pod().name.clone(),
            address: Some(self.server.announced()?.0),
            role: self.role.get(),
            record: self.record.get(),
            has_aof: volume::has_aof(context),
            has_data: volume::starts_with_data(context, self.server.flavor),
            has_keys: info.keys > 0,
            fresh: info.fresh && is_in_sync,
            offset: info.offset,
            can_be_promoted: info.can_be_promoted() && is_in_sync && !context.is_stopping(),
        })
    }

    fn save_record(&self, record: Record) -> anyhow::Result<()> {
        if self.record.get() != record {
            record.write(&self.server.context.path(Record::PATH))?;
            self.record.set(record);
        }
        Ok(())
    }

    /// Reads the server's role and records any change, since Sentinel promotes and demotes without telling the driver.
    async fn observe(&self) -> anyhow::Result<Info> {
        let _in_order = self.observing.lock().await;
        let mut info = self.server.info().await?;
        if let Some(primary) = self.last_primary.get().filter(|_| info.primary && !self.is_promoting.get())
            && self.is_wrongly_promoted(primary).await
        {
            tracing::warn!("REPLICAOF has promoted this replica, and it must not be primary");
            self.replicate_from(Some(primary)).await?;
            info = self.server.info().await?;
        }
        self.last_primary.set(info.replica_of.filter(|_| !info.failover_in_progress));
        let is_primary = info.primary || info.failover_in_progress;
        let Record { term, primary_address } = self.record.get();
        let address = self.server.announced()?.0;
        if is_primary && primary_address.is_some_and(|former| former != address) {
            self.former_address.set(primary_address);
        }
        self.role.set(if is_primary { Role::Primary } else { Role::Replica });
        let term = if is_primary && primary_address.is_none() { term.max(self.primary_term.get()) + 1 } else { term };
        let record = Record { term, primary_address: is_primary.then_some(address) };
        if let Err(error) = self.save_record(record) {
            self.server.log_error(&error);
        }
        self.server.update_state(&info).await?;
        Ok(info)
    }

    /// Whether a promotion that the driver did not make must be undone: the replica was behind, or its primary still
    /// runs and the Sentinels have not chosen another.
    async fn is_wrongly_promoted(&self, primary: SocketAddr) -> bool {
        if self.server.state() == State::Behind {
            return true;
        }
        if tokio::time::timeout(FORMER_PRIMARY_TIMEOUT, self.is_primary_at(primary)).await != Ok(true) {
            return false;
        }
        let views = self.sentinels.poll().await;
        let is_named = sentinels::named_primary(&views).is_some_and(|named_primary| named_primary != primary);
        !is_named && !views.iter().any(|view| view.failing_over)
    }

    async fn is_primary_at(&self, address: SocketAddr) -> bool {
        let connection = Connection::new(&address.ip().to_string(), address.port(), &self.server.account);
        connection.ask::<String>(("INFO", "replication")).await.is_ok_and(|text| Info::parse(&text).primary)
    }

    /// Reports the server's state. A dead peer delays the report of a new role by `FORMER_PRIMARY_TIMEOUT` at most.
    async fn watch(&self) {
        loop {
            match self.observe().await {
                Ok(info) => self.report(&info),
                Err(error) => self.server.report_unresponsive(&error),
            }
            self.server.update_notices(Some("It is lost when all pods are replaced at once."));
            tokio::time::sleep(TICK).await;
        }
    }

    fn report(&self, info: &Info) {
        let wait_reason = self.wait_reason.get();
        if self.role.get() == Role::Primary {
            return self.server.report_data(info, Some(ReportedRole::Primary), wait_reason);
        }
        let problem = self.server.replica_problem(info).map(|problem| wait_reason.unwrap_or(problem));
        self.server.report_data(info, self.server.replica_role(), problem);
    }

    async fn before_shutdown(&self) {
        if let Err(error) = self.switch_over(None).await {
            self.server.log_error(&error);
        }
    }
}

fn awaiting_promotion(winner: &ReplicaStatus) -> Waiting {
    let message = format!("there is no primary, and pod {} is next in line", winner.pod);
    waiting(message, "If this lasts, read that pod's log.")
}

#[async_trait]
impl Driver for ReplicationDriver {
    async fn run(&self) -> anyhow::Result<ExitStatus> {
        let server = &self.server;
        let group = || {
            let hosts = list(&server.context, "REDIS_POD_FQDN_LIST");
            hosts.into_iter().map(|host| (host, server.listening.client)).collect()
        };
        while let Some(process) = server.before_start(self.start()).await.transpose()? {
            let control_loops = futures::future::join(self.watch(), self.repair());
            if let Some(status) = server.supervise(&process, group, control_loops, self.before_shutdown()).await {
                return Ok(status);
            }
            self.role.set(Role::Undecided);
            self.is_promoting.set(false);
        }
        Ok(ExitStatus::default())
    }

    async fn collect_metrics(&self, metrics: &mut Metrics) -> anyhow::Result<()> {
        super::metrics::collect(&self.server.connection, metrics).await
    }

    async fn operate(&self, operation: Operation) -> anyhow::Result<Outcome> {
        match operation {
            Operation::Role => Ok(self.server.role_probe()),
            Operation::Reconfigure { parameter } => self.server.reconfigure(parameter).await,
            Operation::Flush => self.server.flush().await,
            Operation::Switchover { candidate, .. } => self.switch_over(candidate.as_deref()).await,
            other => Err(other.unsupported()),
        }
    }

    async fn extract(&self, what: Extract, sink: &mut Sink<'_>) -> anyhow::Result<serde_json::Value> {
        self.server.send_backup(what, None, sink).await
    }

    async fn answer(&self, question: serde_json::Value) -> anyhow::Result<serde_json::Value> {
        anyhow::ensure!(question == STATUS_QUESTION, "unknown question");
        Ok(serde_json::to_value(self.status().await?)?)
    }
}
