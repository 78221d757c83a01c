//! Whether a replica is in sync with its primary. A replica that is behind serves no reads and is never promoted.

use std::{net::SocketAddr, time::Duration};

use tokio::time::Instant;

use super::info::Info;

/// How long a replica gets to reconnect to a running primary before it counts as behind.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a replica may buffer writes without applying any, as under `CLIENT PAUSE`.
const APPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// The server's replication state, as the driver judges it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    /// The replica has not synced yet, or is known to have missed writes.
    #[default]
    Behind,
    /// The replica lacks at most its primary's last few writes. It stays in sync while the primary is down.
    InSync,
    Primary,
}

/// Derives the [`State`] from successive `INFO` replies.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub state: State,
    pub replica_of: Option<SocketAddr>,
    /// The replication offset at which the replica has unapplied writes, and since when.
    stuck: Option<(u64, Instant)>,
    /// When the primary was first seen running after the link went down.
    missing_writes_since: Option<Instant>,
}

impl Progress {
    pub fn observe(&mut self, info: &Info, now: Instant) {
        let waiting = self.stuck.filter(|(offset, _)| *offset == info.offset).unwrap_or((info.offset, now));
        self.stuck = (info.received > info.offset).then_some(waiting);
        let is_stuck = self.stuck.is_some_and(|(_, since)| now - since >= APPLY_TIMEOUT);
        let has_moved = std::mem::replace(&mut self.replica_of, info.replica_of) != info.replica_of;
        if info.linked || info.primary {
            self.missing_writes_since = None;
        }
        self.state = if info.primary || info.failover_in_progress {
            State::Primary
        } else if info.loading || info.syncing || is_stuck {
            State::Behind
        } else if info.linked || (self.state == State::InSync && !has_moved) {
            State::InSync
        } else {
            State::Behind
        };
    }

    /// Records that the primary runs while the link is down, and so accepts writes that this replica misses.
    pub fn note_running_primary(&mut self, now: Instant) {
        if self.state == State::InSync && now - *self.missing_writes_since.get_or_insert(now) >= RECONNECT_TIMEOUT {
            self.state = State::Behind;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{State::*, *};

    #[test]
    fn a_replica_is_in_sync_only_from_its_synchronisation_until_it_misses_writes() {
        let down = Info { replica_of: "10.0.0.1:6379".parse().ok(), ..Info::default() };
        let linked = Info { linked: true, ..down.clone() };
        let syncing = Info { syncing: true, ..down.clone() };
        let paused = Info { received: 9, offset: 5, ..linked.clone() };
        let moved = Info { replica_of: "10.0.0.2:6379".parse().ok(), ..Info::default() };
        let primary = Info { primary: true, ..Info::default() };
        let start = Instant::now();
        let mut progress = Progress::default();
        for (second, info, primary_runs, expected, why) in [
            (0, &down, false, Behind, "it waits for its first synchronisation"),
            (1, &linked, false, InSync, "it has the data"),
            (90, &down, false, InSync, "its primary is down"),
            (91, &down, true, InSync, "it may resume"),
            (94, &down, true, Behind, "its primary goes on without it"),
            (95, &down, false, Behind, "the primary's death brings nothing back"),
            (96, &linked, false, InSync, "it has caught up"),
            (97, &syncing, false, Behind, "it needs a new copy"),
            (98, &paused, false, InSync, "it is about to apply more"),
            (108, &paused, false, Behind, "it applies nothing"),
            (109, &linked, false, InSync, "it applies again"),
            (110, &moved, false, Behind, "another server is primary"),
            (111, &primary, false, Primary, "it is promoted"),
            (112, &down, false, Behind, "it is demoted"),
        ] {
            let now = start + Duration::from_secs(second);
            progress.observe(info, now);
            if primary_runs {
                progress.note_running_primary(now);
            }
            assert_eq!(progress.state, expected, "{why}");
        }
    }
}
