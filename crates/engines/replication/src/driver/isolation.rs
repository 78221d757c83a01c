//! Fences a primary that has lost its replicas and hears nothing from the operator, once it finds a newer primary.

use std::time::Duration;

use ashlar_protocol::failover::Term;
use futures::future::join_all;
use tokio::time::sleep;

use super::{Engine, Question, ReplicationDriver, ReportedRole};

/// Twice the period in which a replica polls its primary.
const ISOLATED_AFTER: Duration = Duration::from_secs(10);
const SEARCH_PERIOD: Duration = Duration::from_secs(5);
pub const REPLACED: &str = "another pod has become the primary, and the operator has not told this one";

impl<E: Engine> ReplicationDriver<E> {
    /// Kills the engine, and with it the clients' connections, once another replica is the primary of a later epoch.
    pub async fn fence_when_replaced(&self, epoch: i64) {
        while !self.has_successor(epoch).await {
            sleep(SEARCH_PERIOD).await;
        }
        self.replaced_in_epoch.set(Some(epoch));
        self.update_status(|status| {
            status.role = ReportedRole::None;
            status.primary_term = None;
        });
        self.engine.server().kill().await;
        let _ = self.state_file.with(|file| file.update(|stored| stored.saved = None));
    }

    async fn has_successor(&self, epoch: i64) -> bool {
        let is_isolated = self.last_polled.get().elapsed() > ISOLATED_AFTER;
        let Some(configuration) = self.context.configuration().filter(|_| is_isolated) else { return false };
        let others = configuration.replicas.iter().filter(|replica| replica.name != self.context.pod().name);
        let questions = others.map(|peer| self.context.ask_peer::<Option<Term>>(&peer.fqdn, &Question::PrimaryTerm));
        join_all(Vec::from_iter(questions)).await.iter().flatten().flatten().any(|term| term.epoch > epoch)
    }
}
