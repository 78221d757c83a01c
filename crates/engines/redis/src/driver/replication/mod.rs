//! The driver of a primary and its replicas, with or without Sentinels. A standalone server is a group of one.
//!
//! A server is not started until its part is settled: it follows a running primary, or leads once every member has
//! answered and none has newer data. So one that returns empty, or was deposed while away, never takes a write and
//! is never copied.

mod election;
mod handover;
mod mend;
mod sentinels;
mod start;

use std::{net::SocketAddr, process::ExitStatus, time::Duration};

use ashlar_agent::{Context, Driver, Metrics, Operation, Sink};
use ashlar_protocol::{Outcome, Waiting, backup::Extract};
use async_trait::async_trait;
use election::{Part, Record, Standing};
use sentinels::Sentinels;

use super::{
    Flavor, Shared,
    info::Info,
    link::Link,
    list, pod_name,
    replica::State,
    report::Role,
    server::{Server, TICK},
    volume, waiting,
};

pub const RECORD_FILE: &str = Record::PATH;

const PEER_TIME: Duration = Duration::from_secs(2);

/// How long a promotion waits to hear from the former primary, which is usually dead.
const FORMER_PRIMARY_TIME: Duration = Duration::from_millis(300);

pub struct Member {
    server: Server,
    sentinels: Sentinels,
    part: Shared<Part>,
    record: Shared<Record>,
    /// The address at which this member led before it had its present one.
    former_address: Shared<Option<SocketAddr>>,
    /// Whom the server followed when it was last seen.
    followed: Shared<Option<SocketAddr>>,
    /// The driver itself is promoting the server.
    is_promoting: Shared<bool>,
    /// The term of its primary. The record gets that only once the data is on disk.
    followed_term: Shared<u64>,
    /// What the mending loop is waiting for.
    obstacle: Shared<Option<Waiting>>,
    /// Held during a handover, so that nothing else changes the server's part meanwhile.
    changing: tokio::sync::Mutex<()>,
    /// Keeps an older answer of the server from being acted on after a newer one.
    observing: tokio::sync::Mutex<()>,
}

/// The other members' answers.
struct Peers {
    answered: Vec<Standing>,
    silent: Vec<String>,
}

impl Member {
    pub fn new(context: Context, flavor: Flavor) -> anyhow::Result<Self> {
        let record = Record::read(&context.path(Record::PATH));
        Ok(Self {
            sentinels: Sentinels::new(&context)?,
            server: Server::new(context, flavor, 6379)?,
            part: Shared::default(),
            record: Shared::new(record),
            former_address: Shared::new(record.led_at),
            followed: Shared::default(),
            is_promoting: Shared::default(),
            followed_term: Shared::default(),
            obstacle: Shared::default(),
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
            let answer = tokio::time::timeout(PEER_TIME, self.server.context.ask_peer::<Standing>(&host, &"standing"));
            // A cached name may lead to the pod that has the address now.
            answer.await.ok().and_then(Result::ok).filter(|standing| standing.pod == pod_name(&host)).ok_or(host)
        };
        let mut peers = Peers { answered: Vec::new(), silent: Vec::new() };
        for answer in futures::future::join_all(self.other_hosts().into_iter().map(ask)).await {
            match answer {
                Ok(standing) => peers.answered.push(standing),
                Err(host) => peers.silent.push(host),
            }
        }
        peers
    }

    /// Fails while a started server does not answer, since it may have been promoted.
    async fn standing(&self) -> anyhow::Result<Standing> {
        let context = &self.server.context;
        let info = if self.part.get() == Part::Undecided { Info::default() } else { self.observe().await? };
        let is_in_step = self.server.state() == State::InStep;
        Ok(Standing {
            pod: context.pod().name.clone(),
            address: Some(self.server.announced()?.0),
            part: self.part.get(),
            record: self.record.get(),
            has_log: volume::has_log(context),
            has_data: volume::starts_with_data(context, self.server.flavor),
            has_keys: info.keys > 0,
            fresh: info.fresh && is_in_step,
            offset: info.offset,
            can_succeed: info.can_succeed() && is_in_step && !context.is_stopping(),
        })
    }

    fn remember(&self, record: Record) -> anyhow::Result<()> {
        if self.record.get() != record {
            record.write(&self.server.context.path(Record::PATH))?;
            self.record.set(record);
        }
        Ok(())
    }

    /// Asks the server what it is, and records a change: Sentinel promotes and demotes without telling the driver.
    async fn observe(&self) -> anyhow::Result<Info> {
        let _in_order = self.observing.lock().await;
        let mut info = self.server.info().await?;
        if let Some(primary) = self.followed.get().filter(|_| info.primary && !self.is_promoting.get())
            && self.is_wrongly_promoted(primary).await
        {
            tracing::warn!("REPLICAOF has promoted this replica, and it must not lead");
            self.follow(Some(primary)).await?;
            info = self.server.info().await?;
        }
        self.followed.set(info.follows.filter(|_| !info.handing_over));
        let leads = info.primary || info.handing_over;
        let Record { term, led_at } = self.record.get();
        let address = self.server.announced()?.0;
        if leads && led_at.is_some_and(|former| former != address) {
            self.former_address.set(led_at);
        }
        self.part.set(if leads { Part::Primary } else { Part::Replica });
        let term = if leads && led_at.is_none() { term.max(self.followed_term.get()) + 1 } else { term };
        let record = Record { term, led_at: leads.then_some(address) };
        if let Err(error) = self.remember(record) {
            self.server.complain(&error);
        }
        self.server.assess(&info).await?;
        Ok(info)
    }

    /// A replica that is behind never leads, nor does one whose primary runs, unless the Sentinels have chosen it.
    async fn is_wrongly_promoted(&self, primary: SocketAddr) -> bool {
        if self.server.state() == State::Behind {
            return true;
        }
        if tokio::time::timeout(FORMER_PRIMARY_TIME, self.leads_at(primary)).await != Ok(true) {
            return false;
        }
        let beliefs = self.sentinels.poll().await;
        let is_named = sentinels::named(&beliefs).is_some_and(|named| named != primary);
        !is_named && !beliefs.iter().any(|belief| belief.failing_over)
    }

    async fn leads_at(&self, address: SocketAddr) -> bool {
        let link = Link::new(&address.ip().to_string(), address.port(), &self.server.account);
        link.ask::<String>(("INFO", "replication")).await.is_ok_and(|text| Info::parse(&text).primary)
    }

    /// Reports the server's state. A dead peer delays a new role by a moment at most.
    async fn watch(&self) {
        loop {
            match self.observe().await {
                Ok(info) => self.report(&info),
                Err(error) => self.server.report_silence(&error),
            }
            self.server.update_notices(Some("It is lost when all pods are replaced at once."));
            tokio::time::sleep(TICK).await;
        }
    }

    fn report(&self, info: &Info) {
        let obstacle = self.obstacle.get();
        if self.part.get() == Part::Primary {
            return self.server.report_data(info, Some(Role::Primary), obstacle);
        }
        let trouble = self.server.replica_trouble(info).map(|trouble| obstacle.unwrap_or(trouble));
        self.server.report_data(info, self.server.replica_role(), trouble);
    }

    async fn farewell(&self) {
        if let Err(error) = self.hand_over(None).await {
            self.server.complain(&error);
        }
    }
}

fn awaiting(winner: &Standing) -> Waiting {
    let message = format!("there is no primary, and pod {} is next in line", winner.pod);
    waiting(message, "If this lasts, read that pod's log.")
}

#[async_trait]
impl Driver for Member {
    async fn run(&self) -> anyhow::Result<ExitStatus> {
        let server = &self.server;
        let group = || {
            let hosts = list(&server.context, "REDIS_POD_FQDN_LIST");
            hosts.into_iter().map(|host| (host, server.listening.client)).collect()
        };
        while let Some(process) = server.before_start(self.start()).await.transpose()? {
            let tending = futures::future::join(self.watch(), self.mend());
            if let Some(status) = server.supervise(&process, group, tending, self.farewell()).await {
                return Ok(status);
            }
            self.part.set(Part::Undecided);
            self.is_promoting.set(false);
        }
        Ok(ExitStatus::default())
    }

    async fn collect_metrics(&self, vitals: &mut Metrics) -> anyhow::Result<()> {
        super::vitals::measure(&self.server.link, vitals).await
    }

    async fn operate(&self, operation: Operation) -> anyhow::Result<Outcome> {
        match operation {
            Operation::Role => Ok(self.server.role_probe()),
            Operation::Reconfigure { parameter } => self.server.reconfigure(parameter).await,
            Operation::Switchover { candidate, .. } => self.hand_over(candidate.as_deref()).await,
            other => Err(other.unsupported()),
        }
    }

    async fn extract(&self, what: Extract, sink: &mut Sink<'_>) -> anyhow::Result<serde_json::Value> {
        self.server.give(what, None, sink).await
    }

    async fn answer(&self, question: serde_json::Value) -> anyhow::Result<serde_json::Value> {
        anyhow::ensure!(question == "standing", "unknown question");
        Ok(serde_json::to_value(self.standing().await?)?)
    }
}
