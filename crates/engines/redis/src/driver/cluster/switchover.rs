//! Promoting a shard's replica: in a planned switchover, or because the primary has restarted.

use std::time::Duration;

use ashlar_protocol::Outcome;
use tokio::time::Instant;

use super::{
    ClusterDriver,
    poll::{Answer, Poll, expected_pods},
    reshard, saved_view,
    view::Node,
};
use crate::driver::{
    address::component_of,
    awaiting_answers,
    connection::Connection,
    info::Info,
    no_candidate, pod_name,
    server::{POLL_INTERVAL, TICK},
    volume, waiting,
};

/// Redis aborts a manual failover after five seconds, and resumes writes.
const FAILOVER_TIMEOUT: Duration = Duration::from_millis(5500);

/// How many attempts use `FORCE`, which needs the primaries' votes, before `TAKEOVER` is used.
const VOTING_ROUNDS: u32 = 4;

/// Promotes a replica whose primary is known to be down. A vote is tried first, because it gives a unique config
/// epoch, but a majority of the primaries may be down as well.
pub async fn promote(replica: &Connection, round: u32) -> anyhow::Result<()> {
    replica.run(("CLUSTER", "FAILOVER", if round < VOTING_ROUNDS { "FORCE" } else { "TAKEOVER" })).await
}

/// Whether the answering node has all the data that the node `damaged` had. The config epochs are compared, because
/// a primary that has been replaced still claims its slots for a moment.
fn has_copy(answer: &Answer, damaged: Option<&Node>) -> bool {
    let node = answer.node();
    let is_successor =
        node.serves_slots() && damaged.is_none_or(|damaged| !damaged.serves_slots() || damaged.epoch < node.epoch);
    let is_primary = node.replica_of.is_none() && damaged.is_some_and(|damaged| damaged.is_replica_of(&node.id));
    !answer.info.loading && (is_successor || is_primary)
}

impl ClusterDriver {
    async fn poll_siblings(&self) -> Poll {
        let context = &self.server.context;
        let me = &context.pod().fqdn;
        let siblings =
            expected_pods(context).into_iter().filter(|host| host != me && component_of(host) == component_of(me));
        Poll::take(&self.server, siblings.collect()).await
    }

    /// Switches over with `CLUSTER FAILOVER`, which loses no write: the primary pauses writes until the replica has
    /// reached its replication offset and taken over.
    pub(super) async fn switch_over(&self, candidate: Option<&str>) -> anyhow::Result<Outcome> {
        let done = Outcome::Succeeded(String::new());
        let me = self.view().await?.myself;
        if !me.serves_slots() || candidate == Some(pod_name(&me.host)) {
            return Ok(done);
        }
        let siblings = self.poll_siblings().await;
        if candidate.is_none() && siblings.answers.is_empty() && siblings.unresponsive.is_empty() {
            return Ok(done);
        }
        let Some(successor) = siblings.answers.iter().find(|answer| {
            let is_requested = candidate.is_none_or(|name| name == pod_name(&answer.node().host));
            is_requested && answer.node().is_replica_of(&me.id) && answer.info.can_be_promoted()
        }) else {
            return Ok(no_candidate(candidate));
        };
        // A replica does not know that a slot is migrating. Once promoted, it would treat the keys that have moved as
        // absent, and what clients then write to those keys would overwrite the real values.
        let _paused = reshard::pause(&self.server).await;
        if self.view().await?.myself.has_open_slots() {
            return Ok(Outcome::NotYet("slots of this shard are being moved".into()));
        }
        successor.connection(&self.server.account).run(("CLUSTER", "FAILOVER")).await?;
        let began = Instant::now();
        while began.elapsed() < FAILOVER_TIMEOUT {
            if !self.server.info().await?.primary {
                tracing::info!("switched over to {}", pod_name(&successor.node().host));
                self.observe().await?;
                return Ok(done);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(Outcome::NotYet("the replica did not catch up, or did not win the vote".into()))
    }

    /// Waits until another pod has the shard's data, then moves the damaged files aside. The server joins as a new
    /// node.
    pub(super) async fn await_copy(&self, file: &str) -> anyhow::Result<()> {
        let saved = saved_view(&self.server.context).map(|view| view.myself);
        while !self.poll_siblings().await.answers.iter().any(|answer| has_copy(answer, saved.as_ref())) {
            self.server.context.set_waiting(Some(self.server.damaged_file_reason(file)));
            tokio::time::sleep(TICK).await;
        }
        self.server.damage.set(None);
        volume::move_aside(&self.server.context, volume::DAMAGED_FOLDER).await
    }

    /// Keeps a former primary from starting until a replica with better data has taken over its slots. Otherwise the
    /// primary would resume with whatever is on its disk, perhaps nothing, and its replicas would sync from that.
    pub(super) async fn fail_over_before_start(&self) {
        let context = &self.server.context;
        let Some(saved) = saved_view(context).filter(|saved| saved.myself.serves_slots()) else { return };
        let id = &saved.myself.id;
        let has_aof = volume::has_aof(context);
        let has_data = volume::has_data(context);
        // A replica that has not finished its first full sync is worse than any snapshot.
        let is_better = |info: &Info| info.is_current() || (!has_aof && (info.keys > 0 || !has_data));
        let was_replica = |host: &String| saved.others.iter().any(|node| node.host == *host && node.is_replica_of(id));
        for round in 0.. {
            let siblings = self.poll_siblings().await;
            if siblings.nodes().any(|node| node.serves_slots()) {
                return;
            }
            if let Some(best) = siblings.best_replica(id).filter(|best| is_better(&best.info)) {
                let message = format!("pod {} is taking over the shard", pod_name(&best.node().host));
                context.set_waiting(Some(waiting(message, "If this lasts, read that pod's log.")));
                if let Err(error) = promote(&best.connection(&self.server.account), round).await {
                    self.server.log_error(&error);
                }
            } else if !has_aof && siblings.unresponsive.iter().any(was_replica) {
                context.set_waiting(Some(awaiting_answers(&siblings.unresponsive)));
            } else {
                return;
            }
            tokio::time::sleep(TICK).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::cluster::fixture::{poll, primary, replica};

    #[test]
    fn damaged_files_are_replaced_only_from_a_primary_that_has_their_data() {
        let shard_primary = |id, epoch| Node { epoch, ..primary(id, "a-0", 0..=99) };
        for (why, other, damaged, expected) in [
            ("its primary runs", shard_primary("p", 1), Some(replica("d", "a-1", "p")), true),
            ("it was replaced", shard_primary("p", 5), Some(shard_primary("d", 4)), true),
            ("nothing is known of it, and the shard is served", shard_primary("p", 1), None, true),
            ("it had replaced the other", shard_primary("p", 3), Some(shard_primary("d", 4)), false),
            ("its replica has not taken over", replica("r", "a-0", "d"), Some(shard_primary("d", 4)), false),
            (
                "the other is new",
                Node { slots: Vec::new(), ..shard_primary("n", 9) },
                Some(shard_primary("d", 4)),
                false,
            ),
        ] {
            assert_eq!(has_copy(&poll(&[other], &[]).answers[0], damaged.as_ref()), expected, "{why}");
        }
    }
}
