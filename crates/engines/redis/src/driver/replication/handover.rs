//! A planned change of primary.
//!
//! `SENTINEL FAILOVER` promotes a replica while the primary still takes writes, and those are lost. The server's own
//! `FAILOVER` pauses writes, waits for the replica's offset, and demotes the primary before the replica is promoted.

use std::{net::SocketAddr, time::Duration};

use ashlar_protocol::Outcome;
use tokio::time::Instant;

use super::{Member, election::Part};
use crate::driver::{no_successor, server::MOMENT};

/// How long writes are paused for the replica to catch up. It is less than the Sentinels' patience.
const CATCH_UP_MILLIS: u32 = 3000;

/// The server would wait for ever, with writes paused, for a successor that died after catching up.
pub const ABORT_AFTER: Duration = Duration::from_secs(8);

impl Member {
    pub(super) async fn hand_over(&self, candidate: Option<&str>) -> anyhow::Result<Outcome> {
        let _changing = self.changing.lock().await;
        let done = Outcome::Succeeded(String::new());
        if self.part.get() == Part::Undecided {
            return Ok(done);
        }
        let info = self.observe().await?;
        if !info.primary || candidate == Some(&self.server.context.pod().name) {
            return Ok(done);
        }
        if candidate.is_none() && self.other_hosts().is_empty() {
            return Ok(done);
        }
        let peers = self.ask_peers().await.answered;
        let eligible = peers.iter().filter(|peer| peer.can_succeed && candidate.is_none_or(|name| name == peer.pod));
        let Some(successor) = eligible.filter_map(|peer| peer.address).find(|address| info.replicas.contains(address))
        else {
            return Ok(no_successor(candidate));
        };
        if !self.fail_over_to(successor).await? {
            return Ok(Outcome::NotYet("the replica did not catch up while writes were paused".into()));
        }
        tracing::info!("handed over to {successor}");
        self.report(&self.observe().await?);
        self.tell_sentinels(successor).await;
        // Clients that came through the Service would otherwise stay, and get READONLY for ever.
        self.server.link.run(("CLIENT", "KILL", "TYPE", "normal")).await?;
        Ok(done)
    }

    /// Whether this server is now a replica.
    async fn fail_over_to(&self, successor: SocketAddr) -> anyhow::Result<bool> {
        let link = &self.server.link;
        link.run(("FAILOVER", "TO", successor.ip().to_string(), successor.port(), "TIMEOUT", CATCH_UP_MILLIS)).await?;
        let began = Instant::now();
        while began.elapsed() < ABORT_AFTER {
            match self.server.info().await {
                Ok(info) if !info.handing_over => return Ok(!info.primary),
                _ => tokio::time::sleep(MOMENT).await,
            }
        }
        link.run(("FAILOVER", "ABORT")).await?;
        Ok(false)
    }

    /// The new primary's driver does this too, but up to a second later.
    async fn tell_sentinels(&self, successor: SocketAddr) {
        let beliefs = self.sentinels.poll().await;
        let epoch = beliefs.iter().map(|belief| belief.epoch).max().unwrap_or(0) + 1;
        for belief in beliefs.iter().filter(|belief| belief.primary.is_some_and(|primary| primary != successor)) {
            if let Err(error) = self.sentinels.point(belief, successor, epoch).await {
                self.server.complain(&error);
            }
        }
    }
}
