//! The loop that keeps a running member in its right part, and the Sentinels on the right primary.
//!
//! While all is well it uses kept connections only. The other members are asked when something looks wrong.

use std::{net::SocketAddr, time::Duration};

use ashlar_protocol::Waiting;
use tokio::time::Instant;

use super::{
    Member, Peers, awaiting,
    election::{self, Part, Record},
    handover::ABORT_AFTER,
    sentinels::{self, Belief},
    start::{LEAVER_PATIENCE, Leavers, awaiting_leaver},
};
use crate::driver::{info::Info, replica::State, server::TICK, unanswered, waiting};

/// How long the Sentinels get to promote a replica before the members do it themselves.
const SENTINEL_PATIENCE: Duration = Duration::from_secs(8);

/// A replica that was just promoted sees its predecessor named for a moment, and must not yield to it.
const RIVAL_PATIENCE: Duration = Duration::from_secs(15);

/// One Sentinel has found its peers again before the next forgets them.
const RESET_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Memory {
    /// The history whose primary's term is on record, and that primary's address.
    history: (String, Option<SocketAddr>),
    /// The server was primary, and no other has been seen to be since.
    has_led: bool,
    awaits_leaver: Streak,
    handing_over: Streak,
    leaderless: Streak,
    rivalled: Streak,
    last_reset: Option<Instant>,
}

/// How long something has been so in every round.
#[derive(Default)]
struct Streak {
    since: Option<Instant>,
    seen: bool,
}

impl Streak {
    fn extend(&mut self) -> Duration {
        self.seen = true;
        self.since.get_or_insert_with(Instant::now).elapsed()
    }

    fn end_round(&mut self) {
        if !std::mem::take(&mut self.seen) {
            self.since = None;
        }
    }
}

impl Member {
    pub(super) async fn mend(&self) {
        let mut memory = Memory::default();
        loop {
            if let Err(error) = self.follow_changes().await {
                self.server.complain(&error);
            }
            match self.mend_once(&mut memory).await {
                Ok(obstacle) => drop(self.obstacle.set(obstacle)),
                Err(error) => self.server.complain(&error),
            }
            memory.leaderless.end_round();
            memory.rivalled.end_round();
            memory.awaits_leaver.end_round();
            memory.handing_over.end_round();
            tokio::time::sleep(TICK).await;
        }
    }

    async fn follow_changes(&self) -> anyhow::Result<()> {
        let link = &self.server.link;
        self.server.follow_certificate().await?;
        let announce = |address: SocketAddr, _| async move {
            self.server.set("replica-announce-ip", &address.ip().to_string()).await?;
            self.server.set("replica-announce-port", &address.port().to_string()).await?;
            // A replica tells its address only when it connects.
            link.run(("CLIENT", "KILL", "TYPE", "master")).await
        };
        self.server.follow_address(announce).await
    }

    async fn mend_once(&self, memory: &mut Memory) -> anyhow::Result<Option<Waiting>> {
        let _changing = self.changing.lock().await;
        let beliefs = self.sentinels.poll().await;
        let info = self.observe().await?;
        if info.loading {
            Ok(None)
        } else if info.handing_over {
            // No handover of ours is running, so it is an administrator's, or one that was cut short.
            if memory.handing_over.extend() >= ABORT_AFTER {
                self.server.link.run(("FAILOVER", "ABORT")).await?;
            }
            Ok(None)
        } else if info.primary {
            memory.has_led = true;
            self.mend_primary(&info, &beliefs, memory).await
        } else {
            self.mend_replica(&info, &beliefs, memory).await
        }
    }

    async fn mend_replica(
        &self,
        info: &Info,
        beliefs: &[Belief],
        memory: &mut Memory,
    ) -> anyhow::Result<Option<Waiting>> {
        let named = sentinels::named(beliefs);
        let history = (info.history.clone(), info.follows);
        if info.linked && history == memory.history && (named.is_none() || named == info.follows) {
            return Ok(None);
        }
        let peers = self.ask_peers().await;
        // Asking takes time, in which this server may have been promoted.
        let me = self.standing().await?;
        if me.part != Part::Replica {
            return Ok(None);
        }
        if let Some(primary) = election::primary(&peers.answered, named) {
            if std::mem::take(&mut memory.has_led) {
                // Its clients would otherwise stay, and get READONLY for ever.
                self.server.link.run(("CLIENT", "KILL", "TYPE", "normal")).await?;
            }
            self.followed_term.set(primary.record.term);
            if primary.address != info.follows {
                self.follow(primary.address).await?;
            } else if info.can_succeed() {
                self.remember(Record { term: primary.record.term, led_at: None })?;
                memory.history = history;
            } else if !info.linked {
                self.server.progress.with(|progress| progress.note_running_primary(Instant::now()));
            }
            return Ok(None);
        }
        // A primary that was told to follow its own replica is linked too.
        if info.linked && !memory.has_led {
            return Ok(None);
        }
        if !peers.silent.is_empty() {
            return Ok(Some(unanswered(&peers.silent)));
        }
        // A primary that is being scaled in is no longer among the members.
        if let Some(followed) = info.follows
            && self.leads_at(followed).await
        {
            return Ok(None);
        }
        let is_failing_over = beliefs.iter().any(|belief| belief.failing_over);
        if memory.has_led && !is_failing_over && election::newest_term(&peers.answered) <= me.record.term {
            tracing::warn!("REPLICAOF has demoted this primary, and no member has succeeded it: promoting it again");
            return self.promote().await;
        }
        if self.server.state() == State::Behind {
            match self.ask_leavers().await {
                Leavers::Primary(primary) => return self.follow(primary.address).await.map(|()| None),
                Leavers::Unsettled if memory.awaits_leaver.extend() < LEAVER_PATIENCE => {
                    return Ok(Some(awaiting_leaver()));
                }
                _ => {}
            }
        }
        // No server leads, so the Sentinels matter only if they may be choosing another replica.
        let has_rival = peers.answered.iter().any(|peer| peer.part == Part::Replica);
        let patience = match beliefs.iter().any(|belief| belief.suspects || belief.failing_over) {
            _ if !has_rival => Duration::ZERO,
            true => SENTINEL_PATIENCE,
            false => TICK,
        };
        let overdue = memory.leaderless.extend() >= patience;
        let winner = election::winner(peers.answered.iter().chain([&me])).unwrap_or(&me);
        if overdue && winner.pod == me.pod {
            tracing::info!("no member is primary and this one has the newest data: promoting it");
            return self.promote().await;
        }
        Ok(Some(awaiting(winner)))
    }

    async fn promote(&self) -> anyhow::Result<Option<Waiting>> {
        self.is_promoting.set(true);
        let promoting = async {
            self.server.link.run(("REPLICAOF", "NO", "ONE")).await?;
            self.observe().await
        };
        let result = promoting.await;
        self.is_promoting.set(false);
        self.report(&result?);
        Ok(None)
    }

    pub(super) async fn follow(&self, primary: Option<SocketAddr>) -> anyhow::Result<()> {
        let Some(primary) = primary else { return Ok(()) };
        tracing::info!("following {primary}");
        self.server.link.run(("REPLICAOF", primary.ip().to_string(), primary.port())).await
    }

    async fn mend_primary(
        &self,
        info: &Info,
        beliefs: &[Belief],
        memory: &mut Memory,
    ) -> anyhow::Result<Option<Waiting>> {
        let (address, _) = self.server.announced()?;
        let all_attached = info.replicas.len() >= self.other_hosts().len();
        if beliefs.iter().any(|belief| belief.failing_over) {
            return Ok(None);
        }
        if !all_attached || beliefs.iter().any(|belief| belief.primary != Some(address)) {
            let peers = self.ask_peers().await;
            let me = self.standing().await?;
            if me.part != Part::Primary {
                return Ok(None);
            }
            let keeper =
                election::primary(peers.answered.iter().chain([&me]), sentinels::named(beliefs)).unwrap_or(&me);
            if keeper.pod != me.pod {
                if keeper.record.term > me.record.term || memory.rivalled.extend() >= RIVAL_PATIENCE {
                    self.follow(keeper.address).await?;
                    self.server.link.run(("CLIENT", "KILL", "TYPE", "normal")).await?;
                }
                return Ok(Some(waiting(format!("pod {} is primary too", keeper.pod), "One of them will step down.")));
            }
            if !self.may_correct(beliefs, address, &peers) {
                return Ok(Some(waiting("the Sentinels name another primary", "Look at the pods that are not ready.")));
            }
            self.correct(beliefs, address).await?;
        }
        for belief in beliefs.iter().filter(|belief| belief.primary == Some(address)) {
            self.sentinels.equip(belief, &self.server.account).await?;
        }
        if all_attached {
            self.prune(info, beliefs, memory).await?;
        }
        Ok(self.unprotected(info, beliefs, address))
    }

    /// The primary that the Sentinels name may be a silent member, elected while this one was cut off.
    fn may_correct(&self, beliefs: &[Belief], address: SocketAddr, peers: &Peers) -> bool {
        peers.silent.is_empty()
            || sentinels::named(beliefs).is_none_or(|named| {
                named == address
                    || Some(named) == self.former_address.get()
                    || peers.answered.iter().any(|peer| peer.address == Some(named))
            })
    }

    async fn correct(&self, beliefs: &[Belief], address: SocketAddr) -> anyhow::Result<()> {
        let epoch = beliefs.iter().map(|belief| belief.epoch).max().unwrap_or(0) + 1;
        let mistaken = || beliefs.iter().filter(|belief| belief.primary != Some(address));
        for belief in mistaken() {
            self.sentinels.point(belief, address, epoch).await?;
            self.sentinels.equip(belief, &self.server.account).await?;
        }
        // They now take the former address for a replica. If it still leads here, they would make this server
        // follow itself.
        for belief in
            mistaken().filter(|belief| belief.primary.is_some() && belief.primary == self.former_address.get())
        {
            self.sentinels.reset(belief).await?;
        }
        Ok(())
    }

    /// A Sentinel never forgets an address by itself, and dead Sentinels count against its majority.
    async fn prune(&self, info: &Info, beliefs: &[Belief], memory: &mut Memory) -> anyhow::Result<()> {
        let cluttered = |b: &&Belief| b.replicas > info.replicas.len() || b.other_sentinels >= self.sentinels.count();
        if let Some(belief) = beliefs.iter().find(cluttered)
            && memory.last_reset.is_none_or(|time| time.elapsed() >= RESET_INTERVAL)
        {
            memory.last_reset = Some(Instant::now());
            self.sentinels.reset(belief).await?;
        }
        Ok(())
    }

    fn unprotected(&self, info: &Info, beliefs: &[Belief], address: SocketAddr) -> Option<Waiting> {
        let informed = |belief: &&Belief| belief.primary == Some(address) && belief.replicas >= info.replicas.len();
        (self.sentinels.count() > 0 && beliefs.iter().filter(informed).count() < self.sentinels.quorum()).then(|| {
            waiting("too few Sentinels know this primary and its replicas", "If this lasts, look at the Sentinel pods.")
        })
    }
}
