//! Settling a member's part before its server starts.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use ashlar_agent::Process;
use ashlar_protocol::Waiting;
use futures::future::join_all;
use tokio::time::{Instant, timeout};

use super::{
    Member, PEER_TIME, awaiting,
    election::{self, Part, Record, Standing},
    sentinels,
};
use crate::driver::{
    address::{self, addresses_of},
    pod_name,
    server::TICK,
    unanswered, volume, waiting,
};

/// How long a returning primary waits for silent members before the Sentinels' word is enough.
const ABSENCE_PATIENCE: Duration = Duration::from_secs(20);

/// How long a member that lacks the data waits for a pod that is being removed, and may be the primary.
pub const LEAVER_PATIENCE: Duration = Duration::from_secs(60);

enum Decision {
    /// The primary's record is known unless only the Sentinels have led to it.
    Follow(SocketAddr, Option<Record>),
    /// In this term.
    Lead(u64),
    Wait(Waiting),
}

/// What is known of the pods that still exist, but are no longer among the members.
pub enum Leavers {
    None,
    Primary(Standing),
    /// One is there, and does not say that it is a replica.
    Unsettled,
}

pub fn awaiting_leaver() -> Waiting {
    waiting("a pod that is being removed may still have the data", "If this lasts, read that pod's log.")
}

impl Member {
    /// Waits until this member's part is settled, and starts the server in it.
    pub(super) async fn start(&self) -> anyhow::Result<Process> {
        let server = &self.server;
        let began = Instant::now();
        server.damage.with(|damage| *damage = damage.or_else(|| volume::missing_file(&server.context, false)));
        let follow = loop {
            match self.settle(began.elapsed()).await? {
                Decision::Follow(primary, record) => {
                    self.prepare_to_follow(record).await?;
                    break Some(primary);
                }
                Decision::Lead(term) => {
                    self.remember(Record { term, led_at: Some(server.announced()?.0) })?;
                    break None;
                }
                Decision::Wait(reason) => server.context.set_waiting(Some(reason)),
            }
            tokio::time::sleep(TICK / 2).await;
        };
        self.part.set(if follow.is_some() { Part::Replica } else { Part::Primary });
        self.followed.set(follow);
        let (address, _) = server.announced()?;
        let mut settings = server.data_settings().await?;
        settings.add(&["replica-announce-ip", &address.ip().to_string()]);
        settings.add(&["replica-announce-port", &address.port().to_string()]);
        if let Some(primary) = follow {
            tracing::info!("starting as a replica of {primary}");
            settings.add(&["replicaof", &primary.ip().to_string(), &primary.port().to_string()]);
        } else {
            tracing::info!("starting as the primary");
        }
        server.start(&settings).await
    }

    /// A term vouches for the data beside it, so it goes first when that data goes.
    async fn prepare_to_follow(&self, primary: Option<Record>) -> anyhow::Result<()> {
        let context = &self.server.context;
        let own = self.record.get();
        let has_data = volume::starts_with_data(context, self.server.flavor);
        let folder = match self.server.damage.set(None) {
            _ if has_data && primary.is_some_and(|primary| own.is_ahead_of(&primary)) => {
                Some(volume::SUPERSEDED_FOLDER)
            }
            damage => damage.map(|_| volume::DAMAGED_FOLDER),
        };
        let term = own.known_term().filter(|_| has_data && folder.is_none()).unwrap_or(0);
        self.remember(Record { term, led_at: None })?;
        self.followed_term.set(primary.map_or(0, |primary| primary.term));
        match folder {
            Some(folder) => volume::put_aside(context, folder).await,
            None => Ok(()),
        }
    }

    async fn settle(&self, waited: Duration) -> anyhow::Result<Decision> {
        let have_tls = self.server.context.var("SENTINEL_TLS_ENABLED").is_some_and(|value| value == "true");
        if self.sentinels.count() > 0 && have_tls != self.server.certificates.is_some() {
            let message = "either the servers or the Sentinels have TLS, and not both";
            return Ok(Decision::Wait(waiting(message, "Give both the same `tls`.")));
        }
        let (peers, beliefs) = tokio::join!(self.ask_peers(), self.sentinels.poll());
        let named = sentinels::named(&beliefs);
        let follow =
            |primary: &Standing| primary.address.map(|address| Decision::Follow(address, Some(primary.record)));
        if let Some(decision) = election::primary(&peers.answered, named).and_then(follow) {
            return Ok(decision);
        }
        // A primary that is being scaled in is no longer among the members.
        if let Some(address) = named
            && self.leads_at(address).await
        {
            return Ok(Decision::Follow(address, None));
        }
        let me = self.standing().await?;
        let undisputed = me.has_log
            && waited >= ABSENCE_PATIENCE
            && beliefs.len() >= self.sentinels.quorum()
            && me.record.led_at.is_some_and(|mine| named == Some(mine))
            && !beliefs.iter().any(|belief| belief.failing_over);
        if !peers.silent.is_empty() && !undisputed {
            return Ok(Decision::Wait(unanswered(&peers.silent)));
        }
        let all = || peers.answered.iter().chain([&me]);
        if let Some(winner) = election::winner(all()).filter(|winner| winner.pod != me.pod) {
            return Ok(Decision::Wait(awaiting(winner)));
        }
        if me.record.led_at.is_none() || !me.has_data {
            match self.ask_leavers().await {
                Leavers::Primary(primary) => return Ok(follow(&primary).unwrap_or(Decision::Wait(awaiting_leaver()))),
                Leavers::Unsettled if waited < LEAVER_PATIENCE => return Ok(Decision::Wait(awaiting_leaver())),
                _ => {}
            }
        }
        let newest = election::newest_term(all());
        let path = Record::PATH;
        Ok(match self.server.damage.get() {
            Some(file) => Decision::Wait(self.server.lacks_copy(file)),
            None if me.record.known_term().is_none() && peers.answered.iter().any(|peer| peer.has_data) => {
                let remedy = format!(
                    "If this pod was the last primary, write {{\"term\": {}}} into the file; if not, delete the file. \
                     Then delete the pod.",
                    newest + 1
                );
                Decision::Wait(waiting(format!("{path} is damaged, so it is not known whose data is newest"), &remedy))
            }
            None => Decision::Lead(newest + 1),
        })
    }

    /// The headless Service lists every pod that exists.
    pub(super) async fn ask_leavers(&self) -> Leavers {
        let context = &self.server.context;
        let others = self.other_hosts();
        let service = context.pod().fqdn.split_once('.').map_or("", |(_, service)| service);
        let mut listed = Vec::new();
        for host in &others {
            listed.push(addresses_of(host));
        }
        let (all, listed) = tokio::join!(addresses_of(service), join_all(listed));
        let listed = BTreeSet::from_iter(listed.into_iter().flatten());
        let mut found = Leavers::None;
        for ip in all.into_iter().filter(|ip| !listed.contains(ip) && ip.to_string() != context.pod().ip) {
            match timeout(PEER_TIME, context.ask_peer::<Standing>(&ip.to_string(), &"standing")).await {
                Ok(Ok(standing)) if standing.part == Part::Primary => return Leavers::Primary(standing),
                Ok(Ok(standing)) if standing.part == Part::Replica || !standing.has_data => {}
                Ok(Ok(standing)) if others.iter().any(|host| pod_name(host) == standing.pod) => {}
                _ if address::is_in_use(ip, self.server.listening.client).await => found = Leavers::Unsettled,
                _ => {}
            }
        }
        found
    }
}
