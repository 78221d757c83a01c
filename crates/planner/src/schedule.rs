//! Which object is planned next: those whose reads have changed, and those whose time has come.

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use crate::{Dependency, Key};

/// Two controllers that undo each other's writes would do so as fast as the API server lets them. So each pass that
/// writes runs up this much debt, and an object whose debt is above the limit has to wait.
const COST_OF_WRITING: SignedDuration = SignedDuration::from_millis(250);
const MAX_DEBT: SignedDuration = SignedDuration::from_secs(30);

#[derive(Default)]
struct Slot {
    reads: HashSet<Dependency>,
    alarm: Option<Timestamp>,
    debt_ends: Timestamp,
    is_due: bool,
    /// Its requests are under way.
    is_busy: bool,
    /// Nothing suggests that it has work to do, so all others go first.
    is_routine: bool,
}

#[derive(Default)]
pub struct Schedule {
    slots: HashMap<Arc<Key>, Slot>,
    /// In order, so that a simulation can be replayed.
    readers: HashMap<Dependency, BTreeSet<Arc<Key>>>,
    alarms: BTreeSet<(Timestamp, Arc<Key>)>,
    queue: VecDeque<Arc<Key>>,
    routine: VecDeque<Arc<Key>>,
}

impl Schedule {
    pub fn wake(&mut self, key: &Key) {
        let key = self.slots.get_key_value(key).map_or_else(|| Arc::new(key.clone()), |(key, _)| key.clone());
        let slot = self.slots.entry(key.clone()).or_default();
        if !std::mem::replace(&mut slot.is_due, true) && !slot.is_busy {
            if slot.is_routine { self.routine.push_back(key) } else { self.queue.push_back(key) }
        }
    }

    /// Wakes the object, and sets its rank from now on.
    pub(crate) fn wake_as(&mut self, key: &Key, is_routine: bool) {
        let slot = self.slots.entry(Arc::new(key.clone())).or_default();
        slot.is_due &= std::mem::replace(&mut slot.is_routine, is_routine) == is_routine;
        self.wake(key);
    }

    /// Puts an object that is idle at the head of the queue.
    pub(crate) fn wake_first(&mut self, key: Arc<Key>) {
        self.wake(&key);
        self.queue.push_front(key);
    }

    pub(crate) fn is_routine(&self, key: &Key) -> bool {
        self.slots.get(key).is_some_and(|slot| slot.is_routine)
    }

    pub(crate) fn wake_readers(&mut self, change: &Dependency) {
        for key in self.readers.get(change).cloned().unwrap_or_default() {
            self.wake(&key);
        }
    }

    /// Of several times, the earliest counts.
    pub fn wake_at(&mut self, key: &Arc<Key>, time: Timestamp) {
        let slot = self.slots.entry(key.clone()).or_default();
        if slot.alarm.is_none_or(|alarm| time < alarm) {
            slot.alarm.replace(time).map(|later| self.alarms.remove(&(later, key.clone())));
            self.alarms.insert((time, key.clone()));
        }
    }

    /// How many objects are in line: with work to do, and for a routine check.
    pub fn backlog(&self) -> [usize; 2] {
        [self.queue.len(), self.routine.len()]
    }

    pub fn next_alarm(&self) -> Option<Timestamp> {
        self.alarms.first().map(|(time, _)| *time)
    }

    /// Takes an object that is due, and forgets its alarm: its plan sets a new one.
    pub fn next(&mut self, now: Timestamp) -> Option<Arc<Key>> {
        while self.next_alarm().is_some_and(|time| time <= now) {
            let (_, key) = self.alarms.pop_first()?;
            self.slots.entry(key.clone()).or_default().alarm = None;
            self.wake(&key);
        }
        loop {
            let key = self.queue.pop_front().or_else(|| self.routine.pop_front())?;
            let Some(slot) = self.slots.get_mut(&key) else { continue };
            if slot.is_busy || !std::mem::take(&mut slot.is_due) {
                continue;
            }
            slot.alarm.take().map(|alarm| self.alarms.remove(&(alarm, key.clone())));
            match slot.debt_ends - MAX_DEBT {
                allowed if allowed > now => self.wake_at(&key, allowed),
                _ => return Some(key),
            }
        }
    }

    /// Replaces what the object depends on. Returns what nobody reads any more.
    pub(crate) fn set_reads(&mut self, key: &Arc<Key>, reads: HashSet<Dependency>) -> Vec<Dependency> {
        let slot = self.slots.entry(key.clone()).or_default();
        for read in reads.difference(&slot.reads) {
            self.readers.entry(read.clone()).or_default().insert(key.clone());
        }
        let mut unread = Vec::new();
        for old in std::mem::replace(&mut slot.reads, reads).into_iter().filter(|old| !slot.reads.contains(old)) {
            if self.readers.get_mut(&old).is_some_and(|readers| readers.remove(key) && readers.is_empty()) {
                self.readers.remove(&old);
                unread.push(old);
            }
        }
        unread
    }

    /// The object is not planned again before [`Self::finish`].
    pub(crate) fn begin(&mut self, key: &Arc<Key>, now: Timestamp) {
        let slot = self.slots.entry(key.clone()).or_default();
        (slot.is_busy, slot.debt_ends) = (true, slot.debt_ends.max(now) + COST_OF_WRITING);
    }

    pub fn finish(&mut self, key: &Arc<Key>) {
        let slot = self.slots.entry(key.clone()).or_default();
        (slot.is_busy, slot.is_due) = (false, false);
        self.wake(key);
    }

    /// For an object that is gone, reads nothing and was just taken from the queue.
    pub(crate) fn forget(&mut self, key: &Key) {
        self.slots.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;

    fn key(name: &str) -> Arc<Key> {
        Arc::new(Key::new(Kind::Cluster, "n", name))
    }

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(1_000 + seconds).unwrap()
    }

    #[test]
    fn only_the_readers_of_a_change_are_woken_and_each_once() {
        let (mut schedule, read) = (Schedule::default(), Dependency::Agent("pod".into()));
        schedule.set_reads(&key("a"), [read.clone()].into());
        schedule.set_reads(&key("b"), [read.clone()].into());
        assert_eq!(schedule.set_reads(&key("b"), HashSet::new()), []);
        schedule.wake_readers(&read);
        schedule.wake_readers(&read);
        assert_eq!([schedule.next(at(0)), schedule.next(at(0))], [Some(key("a")), None]);
        assert_eq!(schedule.set_reads(&key("a"), HashSet::new()), [read]);
    }

    #[test]
    fn an_object_that_is_edited_overtakes_those_that_are_only_looked_over() {
        let mut schedule = Schedule::default();
        [("a", true), ("b", true), ("b", false)]
            .iter()
            .for_each(|(name, is_routine)| schedule.wake_as(&key(name), *is_routine));
        assert_eq!([(); 3].map(|()| schedule.next(at(0))), [Some(key("b")), Some(key("a")), None]);
    }

    #[test]
    fn an_object_is_not_planned_while_its_writes_are_under_way() {
        let mut schedule = Schedule::default();
        schedule.begin(&key("a"), at(0));
        schedule.wake(&key("a"));
        schedule.wake_at(&key("a"), at(1));
        assert_eq!(schedule.next(at(2)), None);
        schedule.finish(&key("a"));
        assert_eq!([schedule.next(at(2)), schedule.next(at(2))], [Some(key("a")), None]);
    }

    #[test]
    fn an_object_that_never_stops_writing_is_slowed_down() {
        let mut schedule = Schedule::default();
        schedule.wake(&key("a"));
        let mut passes_at = |now| {
            let pass =
                |_: &i32| schedule.next(now).map(|key| (schedule.begin(&key, now), schedule.finish(&key))).is_some();
            (0..1_000).take_while(pass).count()
        };
        assert_eq!([passes_at(at(0)), passes_at(at(1))], [121, 4]);
    }
}
