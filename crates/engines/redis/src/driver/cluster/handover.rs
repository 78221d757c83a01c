//! Passing a shard to a replica: on purpose, or because its primary has restarted.

use std::time::Duration;

use ashlar_protocol::Outcome;
use tokio::time::Instant;

use super::{
    Member, reshard, saved_view,
    survey::{Answer, Survey, roster},
    view::Node,
};
use crate::driver::{
    address::component_of,
    info::Info,
    link::Link,
    no_successor, pod_name,
    server::{MOMENT, TICK},
    unanswered, volume, waiting,
};

/// Redis gives up on a manual failover after five seconds, and lets writes go on.
const FAILOVER_TIME: Duration = Duration::from_millis(5500);

/// How many rounds a replica asks for votes before it does without them.
const VOTING_ROUNDS: u32 = 4;

/// Promotes a replica whose primary is known to be down. Votes are better, since they settle the epoch, but the
/// other primaries may be down as well.
pub async fn promote(replica: &Link, round: u32) -> anyhow::Result<()> {
    replica.run(("CLUSTER", "FAILOVER", if round < VOTING_ROUNDS { "FORCE" } else { "TAKEOVER" })).await
}

/// Whether a pod of the shard has all that the node `damaged` had. A deposed primary claims its slots for a moment.
fn has_copy(answer: &Answer, damaged: Option<&Node>) -> bool {
    let node = answer.node();
    let is_successor = node.serves() && damaged.is_none_or(|damaged| !damaged.serves() || damaged.epoch < node.epoch);
    let is_primary = node.follows.is_none() && damaged.is_some_and(|damaged| damaged.is_replica_of(&node.id));
    !answer.info.loading && (is_successor || is_primary)
}

impl Member {
    async fn survey_siblings(&self) -> Survey {
        let context = &self.server.context;
        let me = &context.pod().fqdn;
        let siblings = roster(context).into_iter().filter(|host| host != me && component_of(host) == component_of(me));
        Survey::take(&self.server, siblings.collect()).await
    }

    /// `CLUSTER FAILOVER` pauses the primary's writes until the replica has them all and has taken over.
    pub(super) async fn hand_over(&self, candidate: Option<&str>) -> anyhow::Result<Outcome> {
        let done = Outcome::Succeeded(String::new());
        let me = self.view().await?.myself;
        if !me.serves() || candidate == Some(pod_name(&me.host)) {
            return Ok(done);
        }
        let siblings = self.survey_siblings().await;
        if candidate.is_none() && siblings.answers.is_empty() && siblings.silent.is_empty() {
            return Ok(done);
        }
        let Some(successor) = siblings.answers.iter().find(|answer| {
            let wanted = candidate.is_none_or(|name| name == pod_name(&answer.node().host));
            wanted && answer.node().is_replica_of(&me.id) && answer.info.can_succeed()
        }) else {
            return Ok(no_successor(candidate));
        };
        // A replica does not know that a slot is half moved. It would take the keys that have left for absent, and
        // what clients then write to them would replace the real ones.
        let _paused = reshard::pause(&self.server).await;
        if self.view().await?.myself.has_open_slots() {
            return Ok(Outcome::NotYet("slots of this shard are being moved".into()));
        }
        successor.link(&self.server.account).run(("CLUSTER", "FAILOVER")).await?;
        let began = Instant::now();
        while began.elapsed() < FAILOVER_TIME {
            if !self.server.info().await?.primary {
                tracing::info!("handed over to {}", pod_name(&successor.node().host));
                self.observe().await?;
                return Ok(done);
            }
            tokio::time::sleep(MOMENT).await;
        }
        Ok(Outcome::NotYet("the replica did not catch up, or did not win the vote".into()))
    }

    /// Holds back a server with a damaged file until another pod has the shard's data. It then joins as a new node.
    pub(super) async fn await_copy(&self, file: &str) -> anyhow::Result<()> {
        let saved = saved_view(&self.server.context).map(|view| view.myself);
        while !self.survey_siblings().await.answers.iter().any(|answer| has_copy(answer, saved.as_ref())) {
            self.server.context.set_waiting(Some(self.server.lacks_copy(file)));
            tokio::time::sleep(TICK).await;
        }
        self.server.damage.set(None);
        volume::put_aside(&self.server.context, volume::DAMAGED_FOLDER).await
    }

    /// Holds back a server that was primary until a replica with better data has taken its slots. Otherwise it
    /// would resume with whatever its disk holds, perhaps nothing, and its replicas would copy that.
    pub(super) async fn yield_to_replica(&self) {
        let context = &self.server.context;
        let Some(saved) = saved_view(context).filter(|saved| saved.myself.serves()) else { return };
        let id = &saved.myself.id;
        let has_log = volume::has_log(context);
        let has_data = volume::has_data(context);
        // A replica that is still being sent its first copy is worse than any snapshot.
        let is_better = |info: &Info| info.is_current() || (!has_log && (info.keys > 0 || !has_data));
        let was_replica = |host: &String| saved.others.iter().any(|node| node.host == *host && node.is_replica_of(id));
        for round in 0.. {
            let siblings = self.survey_siblings().await;
            if siblings.nodes().any(|node| node.serves()) {
                return;
            }
            if let Some(best) = siblings.best_replica(id).filter(|best| is_better(&best.info)) {
                let message = format!("pod {} is taking over the shard", pod_name(&best.node().host));
                context.set_waiting(Some(waiting(message, "If this lasts, read that pod's log.")));
                if let Err(error) = promote(&best.link(&self.server.account), round).await {
                    self.server.complain(&error);
                }
            } else if !has_log && siblings.silent.iter().any(was_replica) {
                context.set_waiting(Some(unanswered(&siblings.silent)));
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
    use crate::driver::cluster::fixture::{primary, replica, survey};

    #[test]
    fn damaged_files_give_way_only_to_a_primary_that_has_their_data() {
        let leader = |id, epoch| Node { epoch, ..primary(id, "a-0", 0..=99) };
        for (why, other, damaged, expected) in [
            ("its primary runs", leader("p", 1), Some(replica("d", "a-1", "p")), true),
            ("it was replaced", leader("p", 5), Some(leader("d", 4)), true),
            ("nothing is known of it, and the shard is served", leader("p", 1), None, true),
            ("it had replaced the other", leader("p", 3), Some(leader("d", 4)), false),
            ("its replica has not taken over", replica("r", "a-0", "d"), Some(leader("d", 4)), false),
            ("the other is new", Node { slots: Vec::new(), ..leader("n", 9) }, Some(leader("d", 4)), false),
        ] {
            assert_eq!(has_copy(&survey(&[other], &[]).answers[0], damaged.as_ref()), expected, "{why}");
        }
    }
}
