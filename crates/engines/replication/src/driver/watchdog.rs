//! Detects a full volume, and an engine that takes no new connection.
//!
//! An engine that still answers a handshake is blocked, as by a lock on a catalog or a saturated disk. It is not
//! restarted: the cause passes, a lock reaches the standbys too, and a restart would only add a recovery. An engine
//! that answers no handshake is hung, and is killed.

use std::{convert::Infallible, pin::pin, time::Duration};

use tokio::time::{Instant, sleep, timeout};

use super::{Engine, ReplicationDriver, ReportedRole, state_file, supervision::MAINTENANCE_PERIOD};

/// The time for a connection, and again for a handshake. Both together are far more than a busy engine takes.
const ANSWER_SECONDS: u32 = 5;
const KILL_AFTER_MISSED_HANDSHAKES: u32 = 11;
/// After this long, a standby may do better than a primary that is blocked.
const FAIL_OVER_AFTER: Duration = Duration::from_secs(300);

/// Waits a second at a time, so that a pause of the agent's own process is not blamed on the engine.
async fn is_in_time(answer: impl Future<Output = ()>) -> bool {
    let mut answer = pin!(answer);
    for _ in 0..ANSWER_SECONDS {
        if timeout(Duration::from_secs(1), &mut answer).await.is_ok() {
            return true;
        }
    }
    false
}

impl<E: Engine> ReplicationDriver<E> {
    pub async fn run_watchdog(&self) -> Infallible {
        let mut slow_since = None;
        loop {
            sleep(MAINTENANCE_PERIOD).await;
            let is_full = state_file::is_full(&self.context.path(E::VOLUME));
            self.update_status(|status| status.is_full = is_full);
            let mut ping = self.engine.ping();
            // An engine that is recovering may have its port open already.
            if !self.engine.server().has_answered() || is_in_time(&mut ping).await {
                slow_since = None;
                self.update_status(|status| status.is_blocked = false);
                continue;
            }
            // The engine may drop a connection that has waited, so only a quick answer clears `is_blocked`.
            tokio::select! {
                () = ping => {}
                () = self.watch_handshakes(*slow_since.get_or_insert_with(Instant::now)) => self.engine.server().kill().await,
            }
            self.update_status(|status| status.is_hung = false);
        }
    }

    /// Returns when the engine has shown no life for a minute.
    async fn watch_handshakes(&self, slow_since: Instant) {
        let mut missed = 0;
        while missed < KILL_AFTER_MISSED_HANDSHAKES {
            if is_in_time(self.engine.handshake()).await {
                missed = 0;
                sleep(MAINTENANCE_PERIOD).await;
                let is_late = slow_since.elapsed() > FAIL_OVER_AFTER;
                self.update_status(|status| {
                    status.is_blocked = true;
                    status.is_hung = is_late && matches!(status.role, ReportedRole::Primary(_));
                });
            } else {
                missed += 1;
                self.update_status(|status| status.is_hung = true);
            }
        }
    }
}
