//! Passing a shard to a replica: on purpose, or because its primary has restarted.

use std::time::Duration;

use ashlar_protocol::Outcome;
use tokio::time::Instant;

use super::{
    Member, NODES_FILE,
    survey::{Survey, roster},
    view::View,
};
use crate::redis::{
    address::component_of,
    link::Link,
    no_successor, pod_name,
    server::{MOMENT, TICK},
    unanswered, waiting,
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
        if me.has_open_slots() {
            return Ok(Outcome::NotYet("slots of this shard are being moved".into()));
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

    /// Holds back a server that was primary until a replica with better data has taken its slots. Otherwise it
    /// would resume with whatever its disk holds, perhaps nothing, and its replicas would copy that.
    pub(super) async fn yield_to_replica(&self) {
        let context = &self.server.context;
        let saved = std::fs::read_to_string(context.path(NODES_FILE)).ok().and_then(|text| View::parse(&text).ok());
        let Some(saved) = saved.filter(|saved| saved.myself.serves()) else { return };
        let (id, has_log) = (&saved.myself.id, self.server.has_log());
        let was_replica = |host: &String| saved.others.iter().any(|node| node.host == *host && node.is_replica_of(id));
        for round in 0.. {
            let siblings = self.survey_siblings().await;
            if siblings.nodes().any(|node| node.serves()) {
                return;
            }
            if let Some(best) = siblings.best_replica(id).filter(|best| best.info.fresh || !has_log) {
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
