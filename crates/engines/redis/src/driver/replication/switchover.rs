//! Switchover: a planned change of primary that loses no write.
//!
//! `SENTINEL FAILOVER` promotes a replica while the primary still takes writes, and those are lost. The server's own
//! `FAILOVER` pauses writes, waits for the replica's offset, and demotes the primary before the replica is promoted.

use std::{net::SocketAddr, time::Duration};

use ashlar_protocol::Outcome;
use tokio::time::Instant;

use super::{ReplicationDriver, election::Role};
use crate::driver::{no_candidate, server::POLL_INTERVAL};

/// How long writes are paused for the replica to catch up. Less than the Sentinels' `down-after-milliseconds`.
const CATCH_UP_MILLIS: u32 = 3000;

/// When to send `FAILOVER ABORT`. If the target dies after catching up, the server would pause writes for ever.
pub const ABORT_AFTER: Duration = Duration::from_secs(8);

impl ReplicationDriver {
    /// Makes `candidate`, or any replica in sync, the primary. Succeeds at once if this server is not the primary.
    pub(super) async fn switch_over(&self, candidate: Option<&str>) -> anyhow::Result<Outcome> {
        let _changing = self.changing.lock().await;
        let done = Outcome::Succeeded(String::new());
        if self.role.get() == Role::Undecided {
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
        let eligible =
            peers.iter().filter(|peer| peer.can_be_promoted && candidate.is_none_or(|name| name == peer.pod));
        let Some(successor) = eligible.filter_map(|peer| peer.address).find(|address| info.replicas.contains(address))
        else {
            return Ok(no_candidate(candidate));
        };
        if !self.fail_over_to(successor).await? {
            return Ok(Outcome::NotYet("the replica did not catch up while writes were paused".into()));
        }
        tracing::info!("switched over to {successor}");
        self.report(&self.observe().await?);
        self.tell_sentinels(successor).await;
        // Clients that came through the Service would otherwise stay connected, and get READONLY for ever.
        self.server.connection.run(("CLIENT", "KILL", "TYPE", "normal")).await?;
        Ok(done)
    }

    /// Runs `FAILOVER TO`, and returns whether this server is now a replica.
    async fn fail_over_to(&self, successor: SocketAddr) -> anyhow::Result<bool> {
        let connection = &self.server.connection;
        connection
            .run(("FAILOVER", "TO", successor.ip().to_string(), successor.port(), "TIMEOUT", CATCH_UP_MILLIS))
            .await?;
        let began = Instant::now();
        while began.elapsed() < ABORT_AFTER {
            match self.server.info().await {
                Ok(info) if !info.failover_in_progress => return Ok(!info.primary),
                _ => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
        connection.run(("FAILOVER", "ABORT")).await?;
        Ok(false)
    }

    /// Points the Sentinels at the new primary. Its own driver does so too, but up to a second later.
    async fn tell_sentinels(&self, successor: SocketAddr) {
        let views = self.sentinels.poll().await;
        let epoch = views.iter().map(|view| view.epoch).max().unwrap_or(0) + 1;
        for view in views.iter().filter(|view| view.primary.is_some_and(|primary| primary != successor)) {
            if let Err(error) = self.sentinels.set_primary(view, successor, epoch).await {
                self.server.log_error(&error);
            }
        }
    }
}
