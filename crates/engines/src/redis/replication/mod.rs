//! The driver of a primary and its replicas, with or without Sentinels. A standalone server is a group of one.
//!
//! A server is not started until its part is settled: it follows a running primary, or leads once every member has
//! answered and none has newer data. So one that returns empty, or was deposed while away, never takes a write and
//! is never copied.

mod election;
mod handover;
mod mend;
mod sentinels;

use std::{net::SocketAddr, process::ExitStatus, time::Duration};

use ashlar_agent::{Context, Driver, Parameters, Process, Sink, Vitals};
use ashlar_protocol::{Outcome, Waiting, backup::Extract};
use async_trait::async_trait;
use election::{Part, Record, Standing};
use sentinels::Sentinels;
use tokio::time::Instant;

use super::{
    Flavor, Shared,
    info::Info,
    link::Link,
    list, pod_name,
    server::{Role, Server, TICK},
    unanswered, waiting,
};

pub const RECORD_FILE: &str = Record::PATH;

const PEER_TIME: Duration = Duration::from_secs(2);

/// How long a returning primary waits for silent members before the Sentinels' word is enough.
const ABSENCE_PATIENCE: Duration = Duration::from_secs(20);

pub struct Member {
    server: Server,
    sentinels: Sentinels,
    part: Shared<Part>,
    record: Shared<Record>,
    /// The address at which this member led before it had its present one.
    former_address: Shared<Option<SocketAddr>>,
    /// What the mending loop is waiting for.
    obstacle: Shared<Option<Waiting>>,
    /// Held during a handover, so that nothing else changes the server's part meanwhile.
    changing: tokio::sync::Mutex<()>,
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
            obstacle: Shared::default(),
            changing: tokio::sync::Mutex::default(),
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
        let has_log = self.server.has_log();
        Ok(Standing {
            pod: context.pod().name.clone(),
            address: Some(self.server.announced()?.0),
            part: self.part.get(),
            record: self.record.get(),
            has_log,
            has_data: has_log || context.path("/data/dump.rdb").exists(),
            fresh: info.fresh,
            offset: info.offset,
            can_succeed: info.can_succeed() && !context.is_stopping(),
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
        let info = self.server.info().await?;
        let leads = info.primary || info.handing_over;
        let Record { term, led_at } = self.record.get();
        let address = self.server.announced()?.0;
        if leads && led_at.is_some_and(|former| former != address) {
            self.former_address.set(led_at);
        }
        self.part.set(if leads { Part::Primary } else { Part::Replica });
        let record = Record { term: term + u64::from(leads && led_at.is_none()), led_at: leads.then_some(address) };
        if let Err(error) = self.remember(record) {
            self.server.complain(&error);
        }
        Ok(info)
    }

    /// Waits until this member's part is settled, and starts the server in it.
    async fn start(&self) -> anyhow::Result<Process> {
        let began = Instant::now();
        let follow = loop {
            match self.settle(began.elapsed()).await? {
                Ok(follow) => break follow,
                Err(reason) => self.server.context.set_waiting(Some(reason)),
            }
            tokio::time::sleep(TICK / 2).await;
        };
        let (address, _) = self.server.announced()?;
        let mut settings = self.server.data_settings()?;
        settings.add(&["replica-announce-ip", &address.ip().to_string()]);
        settings.add(&["replica-announce-port", &address.port().to_string()]);
        let term = self.record.get().term;
        if let Some(primary) = follow {
            tracing::info!("starting as a replica of {primary}");
            settings.add(&["replicaof", &primary.ip().to_string(), &primary.port().to_string()]);
            self.remember(Record { term, led_at: None })?;
            self.part.set(Part::Replica);
        } else {
            tracing::info!("starting as the primary");
            self.remember(Record { term: term + 1, led_at: Some(address) })?;
            self.part.set(Part::Primary);
        }
        self.server.start(&settings).await
    }

    /// The primary to follow, or None to lead.
    async fn settle(&self, waited: Duration) -> anyhow::Result<Result<Option<SocketAddr>, Waiting>> {
        let have_tls = self.server.context.var("SENTINEL_TLS_ENABLED").is_some_and(|value| value == "true");
        if self.sentinels.count() > 0 && have_tls != self.server.certificates.is_some() {
            return Ok(Err(waiting(
                "either the servers or the Sentinels have TLS, and not both",
                "Give both the same `tls`.",
            )));
        }
        let (peers, beliefs) = tokio::join!(self.ask_peers(), self.sentinels.poll());
        let named = sentinels::named(&beliefs);
        if let Some(primary) = election::primary(&peers.answered, named) {
            return Ok(Ok(primary.address));
        }
        // A primary that is being scaled in is no longer among the members.
        if let Some(address) = named
            && self.leads_at(address).await
        {
            return Ok(Ok(Some(address)));
        }
        let me = self.standing().await?;
        let undisputed = me.has_log
            && waited >= ABSENCE_PATIENCE
            && beliefs.len() >= self.sentinels.quorum()
            && me.record.led_at.is_some_and(|mine| named == Some(mine))
            && !beliefs.iter().any(|belief| belief.failing_over);
        if !peers.silent.is_empty() && !undisputed {
            return Ok(Err(unanswered(&peers.silent)));
        }
        Ok(match election::winner(peers.answered.iter().chain([&me])) {
            Some(winner) if winner.pod != me.pod => Err(awaiting(winner)),
            _ => Ok(None),
        })
    }

    async fn leads_at(&self, address: SocketAddr) -> bool {
        let link = Link::new(&address.ip().to_string(), address.port(), &self.server.account);
        link.ask::<String>(("INFO", "replication")).await.is_ok_and(|text| Info::parse(&text).primary)
    }

    /// Reports the server's state. It talks to nobody else, so a dead peer cannot delay a new role.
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
        // A replica serves reads from its first synchronisation on, even while its primary is away.
        let role = (info.linked || self.server.role().is_some()).then_some(Role::Secondary);
        let unlinked = || waiting("the link to the primary is down", "If this lasts, read this pod's log.");
        self.server.report_data(info, role, (!info.linked).then(|| obstacle.unwrap_or_else(unlinked)));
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
        let Some(process) = self.server.before_start(self.start()).await.transpose()? else {
            return Ok(ExitStatus::default());
        };
        let tending = futures::future::join(self.watch(), self.mend());
        Ok(self.server.supervise(&process, tending, self.farewell()).await)
    }

    async fn measure(&self, vitals: &mut Vitals) -> anyhow::Result<()> {
        super::vitals::measure(&self.server.link, vitals).await
    }

    async fn operate(&self, operation: &str, parameters: &Parameters) -> anyhow::Result<Outcome> {
        match operation {
            "role" => Ok(self.server.role_probe()),
            "reconfigure" => self.server.reconfigure(parameters).await,
            "switchover" => self.hand_over(super::candidate(parameters)).await,
            _ => anyhow::bail!("this engine has no operation {operation:?}"),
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
