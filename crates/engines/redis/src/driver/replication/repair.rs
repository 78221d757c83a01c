//! The loop that keeps a running server in the right role, and the Sentinels monitoring the right primary.
//!
//! While all is well the loop uses only persistent connections. It asks the other pods when something looks wrong.

use std::{net::SocketAddr, time::Duration};

use ashlar_protocol::Waiting;
use tokio::time::Instant;

use super::{
    Peers, ReplicationDriver, awaiting_promotion,
    election::{self, Record, Role},
    sentinels::{self, SentinelView},
    start::{DEPARTING_POD_TIMEOUT, DepartingPods, awaiting_departing_pod},
    switchover::ABORT_AFTER,
};
use crate::driver::{awaiting_answers, info::Info, replica::State, server::TICK, waiting};

/// How long the Sentinels get to promote a replica before the drivers do it themselves.
const SENTINEL_FAILOVER_TIMEOUT: Duration = Duration::from_secs(8);

/// Just after a promotion, the Sentinels may still name the old primary. The new one must not step down for that.
const STEP_DOWN_DELAY: Duration = Duration::from_secs(15);

/// The time between two `SENTINEL RESET`s, so that one Sentinel rediscovers its peers before the next forgets them.
const RESET_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Default)]
struct LoopState {
    /// The replication ID and address of the primary whose term this pod has recorded.
    replication_id: (String, Option<SocketAddr>),
    /// The server was primary, and no other primary has been seen since.
    was_primary: bool,
    awaits_departing_pod: ConditionTimer,
    failover_in_progress: ConditionTimer,
    no_primary: ConditionTimer,
    other_primary: ConditionTimer,
    last_reset: Option<Instant>,
}

/// Measures how long a condition has held in every round of the loop.
#[derive(Default)]
struct ConditionTimer {
    since: Option<Instant>,
    seen: bool,
}

impl ConditionTimer {
    /// Records that the condition holds in this round, and returns for how long it has.
    fn observe(&mut self) -> Duration {
        self.seen = true;
        self.since.get_or_insert_with(Instant::now).elapsed()
    }

    fn end_round(&mut self) {
        if !std::mem::take(&mut self.seen) {
            self.since = None;
        }
    }
}

impl ReplicationDriver {
    pub(super) async fn repair(&self) {
        let mut state = LoopState::default();
        loop {
            if let Err(error) = self.apply_pod_changes().await {
                self.server.log_error(&error);
            }
            match self.repair_once(&mut state).await {
                Ok(wait_reason) => drop(self.wait_reason.set(wait_reason)),
                Err(error) => self.server.log_error(&error),
            }
            state.no_primary.end_round();
            state.other_primary.end_round();
            state.awaits_departing_pod.end_round();
            state.failover_in_progress.end_round();
            tokio::time::sleep(TICK).await;
        }
    }

    async fn apply_pod_changes(&self) -> anyhow::Result<()> {
        let connection = &self.server.connection;
        self.server.reload_certificate().await?;
        let announce = |address: SocketAddr, _| async move {
            self.server.set("replica-announce-ip", &address.ip().to_string()).await?;
            self.server.set("replica-announce-port", &address.port().to_string()).await?;
            // A replica tells its address only when it connects.
            connection.run(("CLIENT", "KILL", "TYPE", "master")).await
        };
        self.server.update_announced_address(announce).await
    }

    async fn repair_once(&self, state: &mut LoopState) -> anyhow::Result<Option<Waiting>> {
        let _changing = self.changing.lock().await;
        let views = self.sentinels.poll().await;
        let info = self.observe().await?;
        if info.loading {
            Ok(None)
        } else if info.failover_in_progress {
            // The lock shows that this driver runs no switchover, so this one is an administrator's or was interrupted.
            if state.failover_in_progress.observe() >= ABORT_AFTER {
                self.server.connection.run(("FAILOVER", "ABORT")).await?;
            }
            Ok(None)
        } else if info.primary {
            state.was_primary = true;
            self.repair_primary(&info, &views, state).await
        } else {
            self.repair_replica(&info, &views, state).await
        }
    }

    async fn repair_replica(
        &self,
        info: &Info,
        views: &[SentinelView],
        state: &mut LoopState,
    ) -> anyhow::Result<Option<Waiting>> {
        let named_primary = sentinels::named_primary(views);
        let replication_id = (info.replication_id.clone(), info.replica_of);
        if info.linked
            && replication_id == state.replication_id
            && (named_primary.is_none() || named_primary == info.replica_of)
        {
            return Ok(None);
        }
        let peers = self.ask_peers().await;
        // This server may have been promoted while the peers were being asked.
        let me = self.status().await?;
        if me.role != Role::Replica {
            return Ok(None);
        }
        if let Some(primary) = election::primary(&peers.answered, named_primary) {
            if std::mem::take(&mut state.was_primary) {
                // The former primary's clients would otherwise stay connected, and get READONLY for ever.
                self.server.connection.run(("CLIENT", "KILL", "TYPE", "normal")).await?;
            }
            self.primary_term.set(primary.record.term);
            if primary.address != info.replica_of {
                self.replicate_from(primary.address).await?;
            } else if info.can_be_promoted() {
                self.save_record(Record { term: primary.record.term, primary_address: None })?;
                state.replication_id = replication_id;
            } else if !info.linked {
                self.server.progress.with(|progress| progress.note_running_primary(Instant::now()));
            }
            return Ok(None);
        }
        // A link that is up shows that a primary exists, unless this server was told to replicate from its own replica.
        if info.linked && !state.was_primary {
            return Ok(None);
        }
        if !peers.unresponsive.is_empty() {
            return Ok(Some(awaiting_answers(&peers.unresponsive)));
        }
        // A primary that is being scaled in is no longer among the peers, so it is asked directly.
        if let Some(last_primary) = info.replica_of
            && self.is_primary_at(last_primary).await
        {
            return Ok(None);
        }
        let is_failing_over = views.iter().any(|view| view.failing_over);
        if state.was_primary && !is_failing_over && election::newest_term(&peers.answered) <= me.record.term {
            tracing::warn!("REPLICAOF has demoted this primary, and no replica has replaced it: promoting it again");
            return self.promote().await;
        }
        if self.server.state() == State::Behind {
            match self.ask_departing_pods().await {
                DepartingPods::Primary(primary) => return self.replicate_from(primary.address).await.map(|()| None),
                DepartingPods::Unsettled if state.awaits_departing_pod.observe() < DEPARTING_POD_TIMEOUT => {
                    return Ok(Some(awaiting_departing_pod()));
                }
                _ => {}
            }
        }
        // No server is primary. Waiting for the Sentinels matters only if they could be promoting another replica.
        let has_other_replica = peers.answered.iter().any(|peer| peer.role == Role::Replica);
        let delay = if !has_other_replica {
            Duration::ZERO
        } else if views.iter().any(|view| view.primary_down || view.failing_over) {
            SENTINEL_FAILOVER_TIMEOUT
        } else {
            TICK
        };
        let overdue = state.no_primary.observe() >= delay;
        let winner = election::winner(peers.answered.iter().chain([&me])).unwrap_or(&me);
        if overdue && winner.pod == me.pod {
            tracing::info!("no pod is primary and this one has the newest data: promoting it");
            return self.promote().await;
        }
        Ok(Some(awaiting_promotion(winner)))
    }

    async fn promote(&self) -> anyhow::Result<Option<Waiting>> {
        self.is_promoting.set(true);
        let promoting = async {
            self.server.connection.run(("REPLICAOF", "NO", "ONE")).await?;
            self.observe().await
        };
        let result = promoting.await;
        self.is_promoting.set(false);
        self.report(&result?);
        Ok(None)
    }

    pub(super) async fn replicate_from(&self, primary: Option<SocketAddr>) -> anyhow::Result<()> {
        let Some(primary) = primary else { return Ok(()) };
        tracing::info!("replicating from {primary}");
        self.server.connection.run(("REPLICAOF", primary.ip().to_string(), primary.port())).await
    }

    async fn repair_primary(
        &self,
        info: &Info,
        views: &[SentinelView],
        state: &mut LoopState,
    ) -> anyhow::Result<Option<Waiting>> {
        let (address, _) = self.server.announced()?;
        let all_attached = info.replicas.len() >= self.other_hosts().len();
        if views.iter().any(|view| view.failing_over) {
            return Ok(None);
        }
        if !all_attached || views.iter().any(|view| view.primary != Some(address)) {
            let peers = self.ask_peers().await;
            let me = self.status().await?;
            if me.role != Role::Primary {
                return Ok(None);
            }
            let chosen =
                election::primary(peers.answered.iter().chain([&me]), sentinels::named_primary(views)).unwrap_or(&me);
            if chosen.pod != me.pod {
                if chosen.record.term > me.record.term || state.other_primary.observe() >= STEP_DOWN_DELAY {
                    self.replicate_from(chosen.address).await?;
                    self.server.connection.run(("CLIENT", "KILL", "TYPE", "normal")).await?;
                }
                return Ok(Some(waiting(format!("pod {} is primary too", chosen.pod), "One of them will step down.")));
            }
            if !self.may_correct_sentinels(views, address, &peers) {
                return Ok(Some(waiting("the Sentinels name another primary", "Look at the pods that are not ready.")));
            }
            self.correct_sentinels(views, address).await?;
        }
        for view in views.iter().filter(|view| view.primary == Some(address)) {
            self.sentinels.configure(view, &self.server.account).await?;
        }
        if all_attached {
            self.reset_stale_sentinel(info, views, state).await?;
        }
        Ok(self.missing_sentinel_quorum(info, views, address))
    }

    /// Whether the Sentinels may be pointed at this server. Not if the primary that they name could be a pod that does
    /// not answer: they may have promoted it while this one was partitioned.
    fn may_correct_sentinels(&self, views: &[SentinelView], address: SocketAddr, peers: &Peers) -> bool {
        peers.unresponsive.is_empty()
            || sentinels::named_primary(views).is_none_or(|named_primary| {
                named_primary == address
                    || Some(named_primary) == self.former_address.get()
                    || peers.answered.iter().any(|peer| peer.address == Some(named_primary))
            })
    }

    async fn correct_sentinels(&self, views: &[SentinelView], address: SocketAddr) -> anyhow::Result<()> {
        let epoch = views.iter().map(|view| view.epoch).max().unwrap_or(0) + 1;
        let mistaken = || views.iter().filter(|view| view.primary != Some(address));
        for view in mistaken() {
            self.sentinels.set_primary(view, address, epoch).await?;
            self.sentinels.configure(view, &self.server.account).await?;
        }
        // The Sentinels now list the former address as a replica. If that address still reaches this server, they
        // would make the server a replica of itself.
        for view in mistaken().filter(|view| view.primary.is_some() && view.primary == self.former_address.get()) {
            self.sentinels.reset(view).await?;
        }
        Ok(())
    }

    /// Resets one Sentinel that lists stale addresses. It never forgets them itself, and dead Sentinels count against
    /// the majority that a failover needs.
    async fn reset_stale_sentinel(
        &self,
        info: &Info,
        views: &[SentinelView],
        state: &mut LoopState,
    ) -> anyhow::Result<()> {
        let is_stale = |view: &&SentinelView| {
            view.replicas > info.replicas.len() || view.other_sentinels >= self.sentinels.count()
        };
        if let Some(view) = views.iter().find(is_stale)
            && state.last_reset.is_none_or(|time| time.elapsed() >= RESET_INTERVAL)
        {
            state.last_reset = Some(Instant::now());
            self.sentinels.reset(view).await?;
        }
        Ok(())
    }

    /// A wait reason while fewer than a quorum of Sentinels could fail this primary over.
    fn missing_sentinel_quorum(&self, info: &Info, views: &[SentinelView], address: SocketAddr) -> Option<Waiting> {
        let informed = |view: &&SentinelView| view.primary == Some(address) && view.replicas >= info.replicas.len();
        (self.sentinels.count() > 0 && views.iter().filter(informed).count() < self.sentinels.quorum()).then(|| {
            waiting("too few Sentinels know this primary and its replicas", "If this lasts, look at the Sentinel pods.")
        })
    }
}
