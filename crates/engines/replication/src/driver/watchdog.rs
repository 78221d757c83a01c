//! Noticing a full volume, and an engine that takes no new connection.
//!
//! One that still greets is blocked, as by a lock on a catalog or a saturated disk. That passes, a lock reaches the
//! standbys too, and a restart would only add a recovery. One that does not even greet is hung.

use std::{convert::Infallible, pin::pin, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use super::{Engine, Member, ReportedRole, ledger, supervision::CHORES_PERIOD};

/// For a connection, and again for a greeting. Both together are far more than a busy engine takes.
const ANSWER_SECONDS: u32 = 5;
const KILL_AFTER_MISSED_GREETINGS: u32 = 11;
/// After so long a standby may do better than a primary that is blocked.
const GIVE_WAY_AFTER: Duration = Duration::from_secs(300);

/// In steps, so that a pause of this process itself is not taken for the engine's.
async fn is_in_time(answer: impl Future<Output = ()>) -> bool {
    let mut answer = pin!(answer);
    for _ in 0..ANSWER_SECONDS {
        if timeout(Duration::from_secs(1), &mut answer).await.is_ok() {
            return true;
        }
    }
    false
}

impl<E: Engine> Member<E> {
    pub async fn watch_over(&self) -> Infallible {
        let mut slow_since = None;
        loop {
            sleep(CHORES_PERIOD).await;
            let is_full = ledger::is_full(&self.context.path(E::VOLUME));
            self.change(|condition| condition.is_full = is_full);
            let mut knock = self.engine.knock();
            // An engine that is recovering may have its port open already.
            if !self.engine.server().has_answered() || is_in_time(&mut knock).await {
                slow_since = None;
                self.change(|condition| condition.is_blocked = false);
                continue;
            }
            // The engine may give up a connection that waits, so only a quick answer ends the trouble.
            tokio::select! {
                () = knock => {}
                () = self.watch_greetings(*slow_since.get_or_insert_with(Instant::now)) => self.engine.server().kill().await,
            }
            self.change(|condition| condition.is_hung = false);
        }
    }

    /// Returns when the engine has shown no life for a minute.
    async fn watch_greetings(&self, slow_since: Instant) {
        let mut missed = 0;
        while missed < KILL_AFTER_MISSED_GREETINGS {
            if is_in_time(self.engine.greet()).await {
                missed = 0;
                sleep(CHORES_PERIOD).await;
                let is_late = slow_since.elapsed() > GIVE_WAY_AFTER;
                self.change(|it| {
                    (it.is_blocked, it.is_hung) = (true, is_late && matches!(it.role, ReportedRole::Primary(_)))
                });
            } else {
                missed += 1;
                self.change(|condition| condition.is_hung = true);
            }
        }
    }
}
