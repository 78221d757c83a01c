//! What a primary does by itself when it has lost its replicas and no new orders come.

use std::time::Duration;

use ashlar_protocol::failover::Term;
use futures::future::join_all;
use tokio::time::sleep;

use super::{Engine, Member, Question, ReportedRole};

/// Twice the period in which a replica asks its primary.
const DESERTED_AFTER: Duration = Duration::from_secs(10);
const SEARCH_PERIOD: Duration = Duration::from_secs(5);
pub const REPLACED: &str = "another pod has become the primary, and the operator has not told this one";

impl<E: Engine> Member<E> {
    /// Ends the engine, and so its clients' connections, once another member leads in a later epoch.
    pub async fn give_way_to_successor(&self, epoch: i64) {
        while !self.has_successor(epoch).await {
            sleep(SEARCH_PERIOD).await;
        }
        self.replaced_in.set(Some(epoch));
        self.change(|condition| (condition.role, condition.led_in) = (ReportedRole::None, None));
        self.engine.server().kill().await;
        let _ = self.ledger.with(|ledger| ledger.update(|entry| entry.kept = None));
    }

    async fn has_successor(&self, epoch: i64) -> bool {
        let is_deserted = self.last_asked.get().elapsed() > DESERTED_AFTER;
        let Some(configuration) = self.context.configuration().filter(|_| is_deserted) else { return false };
        let others = configuration.replicas.iter().filter(|member| member.name != self.context.pod().name);
        let questions = others.map(|it| self.context.ask_peer::<Option<Term>>(&it.fqdn, &Question::LedIn));
        join_all(Vec::from_iter(questions)).await.iter().flatten().flatten().any(|term| term.epoch > epoch)
    }
}
