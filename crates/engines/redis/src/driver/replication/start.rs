//! Deciding whether a server starts as the primary or as a replica.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use ashlar_agent::Process;
use ashlar_protocol::Waiting;
use futures::future::join_all;
use tokio::time::{Instant, timeout};

use super::{
    PEER_TIMEOUT, ReplicationDriver, STATUS_QUESTION, awaiting_promotion,
    election::{self, Record, ReplicaStatus, Role},
    sentinels,
};
use crate::driver::{
    address::{self, addresses_of},
    awaiting_answers, pod_name,
    server::TICK,
    volume, waiting,
};

/// How long a restarted primary waits for pods that do not answer, before it is enough that the Sentinels name it.
const UNRESPONSIVE_PEER_TIMEOUT: Duration = Duration::from_secs(20);

/// How long a pod that lacks the data waits for a pod that is being scaled in and may be the primary.
pub const DEPARTING_POD_TIMEOUT: Duration = Duration::from_secs(60);

enum Decision {
    /// Start as a replica of this primary. Its record is None if only the Sentinels have named it.
    Replicate(SocketAddr, Option<Record>),
    /// Start as the primary of this term.
    StartAsPrimary(u64),
    Wait(Waiting),
}

/// What is known of the pods that are being scaled in: they still exist, but are no longer among the peers.
pub enum DepartingPods {
    None,
    Primary(ReplicaStatus),
    /// Such a pod exists and has not confirmed that it is a replica or empty, so it may have the newest data.
    Unsettled,
}

pub fn awaiting_departing_pod() -> Waiting {
    waiting("a pod that is being removed may still have the data", "If this lasts, read that pod's log.")
}

impl ReplicationDriver {
    /// Waits until this pod's role is decided, and starts the server in that role.
    pub(super) async fn start(&self) -> anyhow::Result<Process> {
        let server = &self.server;
        let began = Instant::now();
        server.damage.with(|damage| *damage = damage.or_else(|| volume::missing_file(&server.context, false)));
        let primary = loop {
            match self.decide_role(began.elapsed()).await? {
                Decision::Replicate(primary, record) => {
                    self.prepare_replica(record).await?;
                    break Some(primary);
                }
                Decision::StartAsPrimary(term) => {
                    self.save_record(Record { term, primary_address: Some(server.announced()?.0) })?;
                    break None;
                }
                Decision::Wait(reason) => server.context.set_waiting(Some(reason)),
            }
            tokio::time::sleep(TICK / 2).await;
        };
        self.role.set(if primary.is_some() { Role::Replica } else { Role::Primary });
        self.last_primary.set(primary);
        let (address, _) = server.announced()?;
        let mut settings = server.data_settings().await?;
        settings.add(&["replica-announce-ip", &address.ip().to_string()]);
        settings.add(&["replica-announce-port", &address.port().to_string()]);
        if let Some(primary) = primary {
            tracing::info!("starting as a replica of {primary}");
            settings.add(&["replicaof", &primary.ip().to_string(), &primary.port().to_string()]);
        } else {
            tracing::info!("starting as the primary");
        }
        server.start(&settings).await
    }

    /// Moves aside data that is damaged, or that a full sync would destroy although the primary never had it.
    ///
    /// The term is reset first, so that a crash cannot leave a record that vouches for data that is gone.
    async fn prepare_replica(&self, primary: Option<Record>) -> anyhow::Result<()> {
        let context = &self.server.context;
        let own = self.record.get();
        let has_data = volume::starts_with_data(context, self.server.flavor);
        let damage = self.server.damage.set(None);
        let folder = if has_data && primary.is_some_and(|primary| own.is_ahead_of(&primary)) {
            Some(volume::SUPERSEDED_FOLDER)
        } else {
            damage.map(|_| volume::DAMAGED_FOLDER)
        };
        let term = own.known_term().filter(|_| has_data && folder.is_none()).unwrap_or(0);
        self.save_record(Record { term, primary_address: None })?;
        self.primary_term.set(primary.map_or(0, |primary| primary.term));
        match folder {
            Some(folder) => volume::move_aside(context, folder).await,
            None => Ok(()),
        }
    }

    async fn decide_role(&self, waited: Duration) -> anyhow::Result<Decision> {
        let have_tls = self.server.context.var("SENTINEL_TLS_ENABLED").is_some_and(|value| value == "true");
        if self.sentinels.count() > 0 && have_tls != self.server.certificates.is_some() {
            let message = "either the servers or the Sentinels have TLS, and not both";
            return Ok(Decision::Wait(waiting(message, "Give both the same `tls`.")));
        }
        let (peers, views) = tokio::join!(self.ask_peers(), self.sentinels.poll());
        let named_primary = sentinels::named_primary(&views);
        let replicate_from =
            |primary: &ReplicaStatus| primary.address.map(|address| Decision::Replicate(address, Some(primary.record)));
        if let Some(decision) = election::primary(&peers.answered, named_primary).and_then(replicate_from) {
            return Ok(decision);
        }
        // A primary that is being scaled in is no longer among the peers, but the Sentinels still name it.
        if let Some(address) = named_primary
            && self.is_primary_at(address).await
        {
            return Ok(Decision::Replicate(address, None));
        }
        let me = self.status().await?;
        let undisputed = me.has_aof
            && waited >= UNRESPONSIVE_PEER_TIMEOUT
            && views.len() >= self.sentinels.quorum()
            && me.record.primary_address.is_some_and(|mine| named_primary == Some(mine))
            && !views.iter().any(|view| view.failing_over);
        if !peers.unresponsive.is_empty() && !undisputed {
            return Ok(Decision::Wait(awaiting_answers(&peers.unresponsive)));
        }
        let all = || peers.answered.iter().chain([&me]);
        if let Some(winner) = election::winner(all()).filter(|winner| winner.pod != me.pod) {
            return Ok(Decision::Wait(awaiting_promotion(winner)));
        }
        if me.record.primary_address.is_none() || !me.has_data {
            match self.ask_departing_pods().await {
                DepartingPods::Primary(primary) => {
                    return Ok(replicate_from(&primary).unwrap_or(Decision::Wait(awaiting_departing_pod())));
                }
                DepartingPods::Unsettled if waited < DEPARTING_POD_TIMEOUT => {
                    return Ok(Decision::Wait(awaiting_departing_pod()));
                }
                _ => {}
            }
        }
        let newest = election::newest_term(all());
        let path = Record::PATH;
        Ok(match self.server.damage.get() {
            Some(file) => Decision::Wait(self.server.damaged_file_reason(file)),
            None if me.record.known_term().is_none() && peers.answered.iter().any(|peer| peer.has_data) => {
                let remedy = format!(
                    "If this pod was the last primary, write {{\"term\": {}}} into the file; if not, delete the file. \
                     Then delete the pod.",
                    newest + 1
                );
                Decision::Wait(waiting(format!("{path} is damaged, so it is not known whose data is newest"), &remedy))
            }
            None => Decision::StartAsPrimary(newest + 1),
        })
    }

    /// Asks the pods that are being scaled in. They are found through the headless Service, which lists every pod.
    pub(super) async fn ask_departing_pods(&self) -> DepartingPods {
        let context = &self.server.context;
        let others = self.other_hosts();
        let service = context.pod().fqdn.split_once('.').map_or("", |(_, service)| service);
        let mut listed = Vec::new();
        for host in &others {
            listed.push(addresses_of(host));
        }
        let (all, listed) = tokio::join!(addresses_of(service), join_all(listed));
        let listed = BTreeSet::from_iter(listed.into_iter().flatten());
        let mut found = DepartingPods::None;
        for ip in all.into_iter().filter(|ip| !listed.contains(ip) && ip.to_string() != context.pod().ip) {
            match timeout(PEER_TIMEOUT, context.ask_peer::<ReplicaStatus>(&ip.to_string(), &STATUS_QUESTION)).await {
                Ok(Ok(status)) if status.role == Role::Primary => return DepartingPods::Primary(status),
                Ok(Ok(status)) if status.role == Role::Replica || !status.has_data => {}
                Ok(Ok(status)) if others.iter().any(|host| pod_name(host) == status.pod) => {}
                _ => {
                    if address::is_in_use(ip, self.server.listening.client).await {
                        found = DepartingPods::Unsettled;
                    }
                }
            }
        }
        found
    }
}
