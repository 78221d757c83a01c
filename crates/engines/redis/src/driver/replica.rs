//! Whether a replica has its primary's data. One that does not serves no reads and is never promoted.

use std::{net::SocketAddr, time::Duration};

use tokio::time::Instant;

use super::info::Info;

/// Time enough to resume after a broken connection.
const RELINK_TIME: Duration = Duration::from_secs(3);
/// How long a replica may hold writes without applying any, as under `CLIENT PAUSE`.
const APPLY_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum State {
    #[default]
    Behind,
    /// It lacks at most the last moments of its primary. That stays so while the primary is down.
    InStep,
    Primary,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub state: State,
    pub follows: Option<SocketAddr>,
    /// The offset at which it has had more to apply, and since when.
    stuck: Option<(u64, Instant)>,
    /// When its primary was first seen running since the link went down.
    left_out: Option<Instant>,
}

impl Progress {
    pub fn observe(&mut self, info: &Info, now: Instant) {
        let waiting = self.stuck.filter(|(offset, _)| *offset == info.offset).unwrap_or((info.offset, now));
        self.stuck = (info.received > info.offset).then_some(waiting);
        let is_stuck = self.stuck.is_some_and(|(_, since)| now - since >= APPLY_TIME);
        let has_moved = std::mem::replace(&mut self.follows, info.follows) != info.follows;
        self.left_out.take_if(|_| info.linked || info.primary);
        self.state = match self.state {
            _ if info.primary || info.handing_over => State::Primary,
            _ if info.loading || info.syncing || is_stuck => State::Behind,
            _ if info.linked => State::InStep,
            State::InStep if !has_moved => State::InStep,
            _ => State::Behind,
        };
    }

    /// The link is down while the primary runs, and so takes writes that this replica misses.
    pub fn note_running_primary(&mut self, now: Instant) {
        if self.state == State::InStep && now - *self.left_out.get_or_insert(now) >= RELINK_TIME {
            self.state = State::Behind;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{State::*, *};

    #[test]
    fn a_replica_is_in_step_only_from_its_synchronisation_until_it_misses_writes() {
        let down = Info { follows: "10.0.0.1:6379".parse().ok(), ..Info::default() };
        let linked = Info { linked: true, ..down.clone() };
        let syncing = Info { syncing: true, ..down.clone() };
        let paused = Info { received: 9, offset: 5, ..linked.clone() };
        let moved = Info { follows: "10.0.0.2:6379".parse().ok(), ..Info::default() };
        let primary = Info { primary: true, ..Info::default() };
        let start = Instant::now();
        let mut progress = Progress::default();
        for (second, info, primary_runs, expected, why) in [
            (0, &down, false, Behind, "it waits for its first synchronisation"),
            (1, &linked, false, InStep, "it has the data"),
            (90, &down, false, InStep, "its primary is down"),
            (91, &down, true, InStep, "it may resume"),
            (94, &down, true, Behind, "its primary goes on without it"),
            (95, &down, false, Behind, "the primary's death brings nothing back"),
            (96, &linked, false, InStep, "it has caught up"),
            (97, &syncing, false, Behind, "it needs a new copy"),
            (98, &paused, false, InStep, "it is about to apply more"),
            (108, &paused, false, Behind, "it applies nothing"),
            (109, &linked, false, InStep, "it applies again"),
            (110, &moved, false, Behind, "another server leads"),
            (111, &primary, false, Primary, "it is promoted"),
            (112, &down, false, Behind, "it is deposed"),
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
