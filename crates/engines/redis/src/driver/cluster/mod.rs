//! The driver of one node of a Redis Cluster. A shard is a Component.
//!
//! Each node announces its pod's FQDN as its hostname, which ties the cluster's node ids to pods.

mod balance;
#[cfg(test)]
mod fixture;
mod handover;
mod mend;
mod mover;
mod reshard;
mod room;
mod survey;
mod view;

use std::{net::SocketAddr, process::ExitStatus};

use anyhow::Context as _;
use ashlar_agent::{Context, Driver, Metrics, Operation, Process, Sink};
use ashlar_protocol::{Outcome, Waiting, backup::Extract};
use async_trait::async_trait;
use mend::Step;
use reshard::Change;
use survey::{Survey, port_of, roster};
use view::View;

use super::{
    Flavor, Shared,
    address::{addresses_of, component_of, is_in_use},
    pod_name,
    report::Role,
    server::{Server, TICK},
    unanswered, volume, waiting,
};

pub const NODES_FILE: &str = "/data/nodes.conf";

/// None if the file is missing or damaged.
pub fn saved_view(context: &Context) -> Option<View> {
    View::parse(&std::fs::read_to_string(context.path(NODES_FILE)).ok()?).ok()
}

/// A survey connects to every pod. After this many in a row, trouble is lasting and they are spaced out.
const EAGER_SURVEYS: u32 = 60;

pub struct Member {
    server: Server,
    /// Whether the shard's other pods were asked since the start. Until then `nodes.conf` may be out of date.
    confirmed: Shared<bool>,
    /// The pods that did not answer the last survey.
    silent: Shared<Vec<String>>,
    resharding: tokio::sync::Mutex<()>,
}

impl Member {
    pub fn new(context: Context) -> anyhow::Result<Self> {
        component_of(&context.pod().fqdn).context("this pod's FQDN names no headless Service")?;
        Ok(Self {
            server: Server::new(context, Flavor::Redis, 6379)?,
            confirmed: Shared::default(),
            silent: Shared::default(),
            resharding: tokio::sync::Mutex::default(),
        })
    }

    async fn start(&self) -> anyhow::Result<Process> {
        self.yield_to_replica().await;
        let context = &self.server.context;
        if let Some(file) = self.server.damage.get().or_else(|| volume::missing_file(context, true)) {
            self.await_copy(file).await?;
        }
        let (address, bus_port) = self.server.announced()?;
        let mut settings = self.server.data_settings().await?;
        settings.add(&["cluster-enabled", "yes"]);
        settings.add_path("cluster-config-file", &context.path(NODES_FILE));
        settings.add(&["cluster-port", &self.server.listening.bus.to_string()]);
        settings.add(&["cluster-announce-hostname", &context.pod().fqdn]);
        // A pod belongs to its Component, so it must never join another shard.
        settings.add(&["cluster-allow-replica-migration", "no"]);
        if self.server.certificates.is_some() {
            settings.add(&["tls-cluster", "yes"]);
            // Clients that verify need a name that the certificate holds, but those outside cannot resolve a pod's.
            if address.ip().to_string() == context.pod().ip && context.pod().ip != context.pod().host_ip {
                settings.add(&["cluster-preferred-endpoint-type", "hostname"]);
            }
        }
        for (name, value) in self.announcement(address, bus_port) {
            settings.add(&[name, &value]);
        }
        self.server.start(&settings).await
    }

    fn announcement(&self, address: SocketAddr, bus_port: u16) -> [(&'static str, String); 3] {
        let port =
            if self.server.certificates.is_some() { "cluster-announce-tls-port" } else { "cluster-announce-port" };
        [
            ("cluster-announce-ip", address.ip().to_string()),
            (port, address.port().to_string()),
            ("cluster-announce-bus-port", bus_port.to_string()),
        ]
    }

    async fn view(&self) -> anyhow::Result<View> {
        View::parse(&self.server.link.ask::<String>(("CLUSTER", "NODES")).await?)
    }

    /// Reports the server's state. It talks to nobody else, so a dead peer cannot delay a new role.
    async fn watch(&self) {
        loop {
            if let Err(error) = self.observe().await {
                self.server.report_silence(&error);
            }
            self.server.update_notices(Some("A shard whose pods are all replaced at once forms again, empty."));
            tokio::time::sleep(TICK).await;
        }
    }

    async fn observe(&self) -> anyhow::Result<()> {
        let info = self.server.info().await?;
        self.server.assess(&info).await?;
        if info.loading {
            self.server.report_data(&info, self.server.role().filter(|_| info.primary), None);
            return Ok(());
        }
        let view = self.view().await?;
        let role = if view.myself.follows.is_some() {
            self.server.replica_role()
        } else {
            (self.confirmed.get() && self.leads(&view)).then_some(Role::Primary)
        };
        let trouble = if !view.serves_all_slots() {
            Some(waiting("not all slots are served", "If this lasts, look at the pods of the other shards."))
        } else if view.myself.follows.is_some() {
            self.server.replica_trouble(&info)
        } else {
            role.is_none().then(|| waiting("this pod is joining its shard", "If this lasts, read this pod's log."))
        };
        let silent = self.silent.get();
        let reason = trouble.map(|trouble| if silent.is_empty() { trouble } else { explain(trouble, &silent) });
        self.server.report_data(&info, role, reason);
        Ok(())
    }

    /// A shard that was just added or drained has a primary too, without slots.
    fn leads(&self, view: &View) -> bool {
        let me = &view.myself;
        let alone = || {
            roster(&self.server.context).iter().all(|host| *host == me.host || component_of(host) != Some(me.shard()))
        };
        me.serves()
            || (view.serves_all_slots()
                && !view.siblings().any(|node| node.serves())
                && (view.siblings().any(|node| node.is_replica_of(&me.id)) || alone()))
    }

    /// Whether this node's own view shows nothing to mend, in which case nobody else is asked.
    async fn is_settled(&self) -> bool {
        let Ok(view) = self.view().await else { return false };
        let roster = roster(&self.server.context);
        let placed = match &view.myself.follows {
            Some(id) => {
                view.siblings().any(|node| node.id == *id && node.follows.is_none())
                    && self.server.info().await.is_ok_and(|info| info.linked)
            }
            None => self.confirmed.get() && self.leads(&view),
        };
        placed
            && view.serves_all_slots()
            && view.nodes().count() == roster.len()
            && roster.iter().all(|host| view.nodes().any(|node| node.host == *host && !node.failing))
    }

    async fn mend(&self) {
        let mut surveys = 0;
        let mut promotions = 0;
        loop {
            if let Err(error) = self.follow_changes().await {
                self.server.complain(&error);
            }
            // The first survey is unconditional: at the start no node is known to be failing, however stale.
            if self.confirmed.get() && self.is_settled().await {
                self.silent.set(Vec::new());
                surveys = 0;
                promotions = 0;
            } else {
                surveys += 1;
                if let Err(error) = self.mend_once(&mut promotions).await {
                    self.server.complain(&error);
                }
            }
            tokio::time::sleep(if surveys < EAGER_SURVEYS { TICK } else { 5 * TICK }).await;
        }
    }

    async fn follow_changes(&self) -> anyhow::Result<()> {
        self.server.follow_certificate().await?;
        let announce = |address, bus_port| async move {
            for (name, value) in self.announcement(address, bus_port) {
                self.server.set(name, &value).await?;
            }
            Ok(())
        };
        self.server.follow_address(announce).await
    }

    /// A primary that is being scaled in is not in the roster, but has the shard's data for as long as its pod is there.
    async fn hosts_to_ask(&self) -> Vec<String> {
        let mut hosts = roster(&self.server.context);
        let view = self.view().await.unwrap_or_default();
        let leavers = Vec::from_iter(view.siblings().filter(|node| node.serves() && !hosts.contains(&node.host)));
        for node in leavers {
            if let Some(ip) = addresses_of(&node.host).await.pop()
                && is_in_use(ip, self.server.listening.client).await
            {
                hosts.push(node.host.clone());
            }
        }
        hosts
    }

    async fn mend_once(&self, promotions: &mut u32) -> anyhow::Result<()> {
        let context = &self.server.context;
        let survey = Survey::take(&self.server, self.hosts_to_ask().await).await;
        self.silent.set(survey.silent.clone());
        let Some(own) = survey.by_host(&context.pod().fqdn).filter(|own| !own.info.loading) else { return Ok(()) };
        let me = own.node();
        if !own.info.linked
            && me.follows.as_ref().is_some_and(|id| survey.by_id(id).is_some_and(|it| it.node().serves()))
        {
            self.server.progress.with(|progress| progress.note_running_primary(tokio::time::Instant::now()));
        }
        let deposed = me.serves() && survey.leader(me.shard()).is_some_and(|leader| leader.node().id != me.id);
        self.confirmed.with(|confirmed| *confirmed |= !deposed);
        // A survey can take seconds. Acting on it is safe only if this node has not changed meanwhile.
        let view = self.view().await?;
        if view.myself != *me {
            return Ok(());
        }
        for step in mend::plan(&view, &survey) {
            self.take(step, &view, promotions).await?;
        }
        Ok(())
    }

    async fn take(&self, step: Step, view: &View, promotions: &mut u32) -> anyhow::Result<()> {
        let link = &self.server.link;
        let name = |id: &str| view.node(id).map_or("", |node| pod_name(&node.host)).to_owned();
        match step {
            Step::Meet(address, bus_port) => {
                link.run(("CLUSTER", "MEET", address.ip().to_string(), address.port(), bus_port)).await
            }
            Step::Follow(id) => {
                tracing::info!("following {}", name(&id));
                link.run(("CLUSTER", "REPLICATE", id)).await
            }
            Step::Promote => {
                tracing::info!("the primary is gone for good: taking over");
                *promotions += 1;
                handover::promote(link, *promotions).await
            }
            Step::Claim(slots) => {
                tracing::info!("claiming {} slots that nobody serves", slots.len());
                let held: Vec<_> = slots.iter().filter(|slot| view.nodes().any(|node| node.owns(**slot))).collect();
                if !held.is_empty() {
                    link.run(("CLUSTER", "DELSLOTS", held)).await?;
                }
                link.run(("CLUSTER", "BUMPEPOCH")).await?;
                link.run(("CLUSTER", "ADDSLOTS", slots)).await
            }
            Step::Forget(id) => {
                tracing::info!("forgetting node {id}, once pod {}", name(&id));
                link.run(("CLUSTER", "FORGET", id)).await
            }
        }
    }

    async fn reshard(&self, shard: &str, change: Change) -> anyhow::Result<Outcome> {
        let _alone = self.resharding.lock().await;
        reshard::reshard(&self.server, shard, change).await
    }

    async fn farewell(&self) {
        if let Err(error) = self.hand_over(None).await {
            self.server.complain(&error);
        }
        // A move that this pod runs ends after its batch, and so leaves no slot half moved.
        drop(self.resharding.lock().await);
    }
}

fn explain(trouble: Waiting, silent: &[String]) -> Waiting {
    let cause = unanswered(silent);
    Waiting { message: format!("{}: {}", trouble.message, cause.message), remedy: cause.remedy }
}

#[async_trait]
impl Driver for Member {
    async fn run(&self) -> anyhow::Result<ExitStatus> {
        let server = &self.server;
        let group = || roster(&server.context).into_iter().map(|host| (host.clone(), port_of(server, &host))).collect();
        while let Some(process) = server.before_start(self.start()).await.transpose()? {
            let tending = futures::future::join(self.watch(), self.mend());
            if let Some(status) = server.supervise(&process, group, tending, self.farewell()).await {
                return Ok(status);
            }
            self.confirmed.set(false);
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
            Operation::AddShard { shard } => self.reshard(&shard, Change::Add).await,
            Operation::RemoveShard { shard } => self.reshard(&shard, Change::Remove).await,
            other => Err(other.unsupported()),
        }
    }

    async fn extract(&self, what: Extract, sink: &mut Sink<'_>) -> anyhow::Result<serde_json::Value> {
        let slots = async || {
            let me = self.view().await?.myself;
            anyhow::ensure!(me.follows.is_none(), "it is not the primary of its shard");
            anyhow::ensure!(!me.has_open_slots(), "slots are being moved");
            Ok(me.slots)
        };
        let before = slots().await?;
        let taken = self.server.give(what, Some(before.clone()), sink).await?;
        anyhow::ensure!(slots().await? == before, "slots were moved meanwhile");
        Ok(taken)
    }
}
