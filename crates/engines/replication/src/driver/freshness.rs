//! How far a replica lags, and whether it should serve reads.
//!
//! A replica is stale when it lacks something and has applied nothing for a while. A replica that only lags keeps its
//! readers, or load would move them all to the others. So does a replica whose primary is down, since nothing newer
//! exists.

use std::{collections::VecDeque, time::Duration};

use ashlar_protocol::failover::Position;
use tokio::time::Instant;

use super::Progress;

/// The lag is rounded down to these seconds, because every change of the reported lag costs status writes.
const LAG_STEPS: [u32; 6] = [5, 15, 60, 300, 900, 3600];
const MAX_MARKS: usize = 1000;
const MARK_PERIOD: Duration = Duration::from_millis(2500);
/// Twice as long as PostgreSQL lets a query hold up replay by default.
const STALE_AFTER: Duration = Duration::from_secs(60);
const FRESH_WITHIN: Duration = Duration::from_secs(15);

/// What a replica knows of its primary.
#[derive(Clone, Copy)]
pub enum PrimaryState {
    Answers,
    /// The primary does not answer, and the operator has found that it serves without this replica.
    ServesOthers,
    Unknown,
}

#[derive(Default)]
pub struct Freshness {
    /// The primary's positions that are not applied yet, and when it had them.
    marks: VecDeque<(Instant, Position)>,
    /// When the primary had the newest position that is applied here.
    reached: Option<Instant>,
    applied: Option<Position>,
    stuck_since: Option<Instant>,
}

impl Freshness {
    pub fn mark(&mut self, position: &Position, now: Instant) {
        if self.marks.len() < MAX_MARKS && self.marks.back().is_none_or(|(time, _)| now - *time > MARK_PERIOD) {
            self.marks.push_back((now, position.clone()));
        }
    }

    pub fn observe(&mut self, progress: &Progress, primary: PrimaryState, now: Instant) {
        let is_applied = |(_, mark): &(Instant, Position)| progress.applied.contains(mark);
        self.reached = self.marks.iter().rfind(|mark| is_applied(mark)).map(|(time, _)| *time).or(self.reached);
        self.marks.retain(|mark| !is_applied(mark));
        let has_moved = progress.is_connected
            && self.applied.replace(progress.applied.clone()).is_some_and(|old| old != progress.applied);
        let lacks_something = match primary {
            PrimaryState::Answers => !self.marks.is_empty(),
            PrimaryState::ServesOthers | PrimaryState::Unknown if progress.is_connected => {
                !progress.applied.contains(&progress.received)
            }
            PrimaryState::ServesOthers => true,
            PrimaryState::Unknown => false,
        };
        self.stuck_since = (lacks_something && !has_moved).then(|| self.stuck_since.unwrap_or(now));
    }

    pub fn lag_seconds(&self, now: Instant) -> u32 {
        let seconds = self.marks.front().map_or(0, |(time, _)| (now - *time).as_secs());
        LAG_STEPS.into_iter().rfind(|step| u64::from(*step) <= seconds).unwrap_or(0)
    }

    pub fn is_stuck(&self, now: Instant) -> bool {
        self.stuck_since.is_some_and(|since| now - since >= STALE_AFTER)
    }

    /// A stale replica stays so until it has caught up.
    pub fn is_stale(&self, was_stale: bool, now: Instant) -> bool {
        self.is_stuck(now) || (was_stale && self.reached.is_none_or(|time| now - time > FRESH_WITHIN))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(offset: u64) -> Position {
        Position::Log { timeline: 1, offset }
    }

    /// `second` gives the primary, its position, the link and what is applied. Returns when staleness changed.
    fn changes(seconds: u64, second: impl Fn(u64) -> (PrimaryState, u64, bool, u64)) -> Vec<u64> {
        let mut freshness = Freshness::default();
        let mut is_stale = false;
        let start = Instant::now();
        let has_changed = |&time: &u64| {
            let (primary, written, is_connected, applied) = second(time);
            let now = start + Duration::from_secs(time);
            if matches!(primary, PrimaryState::Answers) {
                freshness.mark(&at(written), now);
            }
            let received = at(if is_connected { written } else { applied });
            freshness.observe(&Progress { is_connected, received, applied: at(applied) }, primary, now);
            let was_stale = is_stale;
            is_stale = freshness.is_stale(was_stale, now);
            is_stale != was_stale
        };
        (0..seconds).filter(has_changed).collect()
    }

    #[test]
    fn the_lag_is_the_age_of_the_oldest_position_that_is_not_applied() {
        let mut freshness = Freshness::default();
        let start = Instant::now();
        for (offset, time) in [(1, 0), (2, 56), (3, 67)] {
            freshness.mark(&at(offset), start + Duration::from_secs(time));
        }
        let now = start + Duration::from_secs(70);
        let lag = |applied| {
            freshness.observe(
                &Progress { is_connected: true, received: at(3), applied: at(applied) },
                PrimaryState::Answers,
                now,
            );
            freshness.lag_seconds(now)
        };
        assert_eq!([0, 1, 2, 3].map(lag), [60, 5, 0, 0]);
    }

    #[test]
    fn a_replica_that_stops_applying_is_stale_until_it_has_caught_up() {
        let applied = |time: u64| if time < 100 { 0 } else { time.min(2 * (time - 100)) };
        let changes = changes(400, |time| (PrimaryState::Answers, time + 1, true, applied(time)));
        assert!(matches!(changes[..], [60, 185..=190]), "{changes:?}");
    }

    #[test]
    fn an_idle_or_lagging_replica_is_not_stale() {
        assert_eq!(changes(900, |_| (PrimaryState::Answers, 7, true, 7)), [0; 0]);
        assert_eq!(changes(900, |time| (PrimaryState::Answers, time, true, time / 50)), [0; 0]);
    }

    #[test]
    fn a_lost_link_counts_only_while_the_primary_is_known_to_serve() {
        assert_eq!(changes(100, |time| (PrimaryState::Answers, time + 1, false, 0)), [60]);
        assert_eq!(changes(100, |_| (PrimaryState::ServesOthers, 0, false, 0)), [60]);
        // The primary has announced a position that it never sent, is away for long, and comes back.
        let outage = |time| match time {
            0 | 600..605 => (PrimaryState::Answers, 1, false, 0),
            1..600 => (PrimaryState::Unknown, 1, false, 0),
            _ => (PrimaryState::Answers, 1, true, 1),
        };
        assert_eq!(changes(700, outage), [0; 0]);
    }
}
