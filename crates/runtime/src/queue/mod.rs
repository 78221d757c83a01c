//! Which object is planned next: those whose reads have changed, and those whose time has come.

mod readers;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use ashlar_kinds::Key;
use jiff::{SignedDuration, Timestamp};

use self::readers::Readers;
use crate::Dependency;

/// Two controllers that undo each other's writes would do so as fast as the API server lets them. So each pass that
/// writes runs up this much debt, and an object whose debt is above the limit has to wait.
const COST_OF_WRITING: SignedDuration = SignedDuration::from_millis(250);
const MAX_DEBT: SignedDuration = SignedDuration::from_secs(30);

/// Each lower rank goes first once in so many turns, so that none starves. A Cluster takes far fewer to build.
const ROUND: usize = 192;

/// How many objects of one Cluster may be in the first line or have requests under way. The others overflow.
const PROMPT_PER_INSTANCE: usize = 4;
/// What has overflowed waits while so many objects have requests under way, which leaves room for a failover.
const MAX_BUSY_FOR_OVERFLOW: usize = 6;

/// Which line an object stands in. The earlier ones go first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Priority {
    /// It is in service or being built, and something has happened to it.
    #[default]
    Prompt,
    /// The same, but its Cluster has enough objects ahead of it. So a large Cluster delays no other.
    Overflow,
    /// It may be one of thousands that were applied together.
    New,
    /// Nothing stands in the way of building it. Few are built at a time, so that each is done before its progress
    /// is worth a report.
    Unbuilt,
    /// Nothing suggests that it has work to do.
    Routine,
}

#[derive(Default)]
struct Slot {
    alarm: Option<Timestamp>,
    debt_ends: Timestamp,
    is_due: bool,
    /// Its requests are under way.
    is_busy: bool,
    priority: Priority,
    /// A hash of its Cluster's namespace and name.
    instance: Option<u64>,
}

#[derive(Default)]
pub struct WorkQueue {
    slots: HashMap<Arc<Key>, Slot>,
    pub(crate) readers: Readers,
    alarms: BTreeSet<(Timestamp, Arc<Key>)>,
    /// One for each rank.
    lines: [VecDeque<Arc<Key>>; 5],
    /// For each Cluster, its objects that are in the first line or have requests under way.
    ahead: HashMap<u64, Vec<Arc<Key>>>,
    /// How many objects of Clusters have requests under way.
    busy: usize,
    turn: usize,
}

impl WorkQueue {
    fn shared(&self, key: &Key) -> Arc<Key> {
        self.slots.get_key_value(key).map_or_else(|| Arc::new(key.clone()), |(key, _)| key.clone())
    }

    pub fn wake(&mut self, key: &Key) {
        let key = self.shared(key);
        let slot = self.slots.entry(key.clone()).or_default();
        if !std::mem::replace(&mut slot.is_due, true) && !slot.is_busy {
            let mut priority = slot.priority;
            if let Some(instance) = slot.instance.filter(|_| priority == Priority::Prompt) {
                let ahead = self.ahead.entry(instance).or_default();
                if ahead.len() < PROMPT_PER_INSTANCE {
                    ahead.push(key.clone());
                } else {
                    priority = Priority::Overflow;
                }
            }
            self.lines[priority as usize].push_back(key);
        }
    }

    /// Says which Cluster an object belongs to. The first answer stands.
    pub(crate) fn set_instance(&mut self, key: &Key, instance: &str) {
        let slot = self.slots.entry(self.shared(key)).or_default();
        if slot.instance.is_none() && !slot.is_busy {
            slot.instance = Some(BuildHasherDefault::<DefaultHasher>::default().hash_one((&key.namespace, instance)));
        }
    }

    fn remove_from_ahead(&mut self, key: &Key) {
        let Some(instance) = self.slots.get(key).and_then(|slot| slot.instance) else { return };
        if let Some(ahead) = self.ahead.get_mut(&instance) {
            ahead.retain(|other| **other != *key);
            if ahead.is_empty() {
                self.ahead.remove(&instance);
            }
        }
    }

    /// Wakes the object, and sets its rank from now on.
    pub(crate) fn wake_as(&mut self, key: &Key, priority: Priority) {
        self.set_priority(key, priority);
        self.wake(key);
    }

    /// For an object that was just taken from its line.
    pub(crate) fn set_priority(&mut self, key: &Key, priority: Priority) {
        let slot = self.slots.entry(self.shared(key)).or_default();
        slot.is_due &= std::mem::replace(&mut slot.priority, priority) == priority;
    }

    /// Puts an object that is idle at the head of the queue.
    pub(crate) fn wake_first(&mut self, key: Arc<Key>) {
        self.wake(&key);
        self.lines[Priority::Prompt as usize].push_front(key);
    }

    pub(crate) fn priority(&self, key: &Key) -> Priority {
        self.slots.get(key).map(|slot| slot.priority).unwrap_or_default()
    }

    pub(crate) fn wake_readers(&mut self, change: &Dependency) {
        for key in Vec::from_iter(self.readers.of(change).cloned()) {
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
        let [prompt, overflow, new, unbuilt, routine] = self.lines.each_ref().map(VecDeque::len);
        [prompt + overflow + new + unbuilt, routine]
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
            let favoured = self.lines.get_mut(ROUND - self.turn % ROUND).and_then(VecDeque::pop_front);
            let is_open =
                |priority: usize| priority != Priority::Overflow as usize || self.busy < MAX_BUSY_FOR_OVERFLOW;
            let mut open = self.lines.iter_mut().enumerate().filter(|(priority, _)| is_open(*priority));
            let key = favoured.or_else(|| open.find_map(|(_, line)| line.pop_front()))?;
            self.turn += 1;
            if self.slots.get(&key).is_some_and(|slot| !slot.is_busy) {
                self.remove_from_ahead(&key);
            }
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

    /// The object is not planned again before [`Self::finish`].
    pub(crate) fn begin(&mut self, key: &Arc<Key>, now: Timestamp) {
        let slot = self.slots.entry(key.clone()).or_default();
        if let Some(instance) = slot.instance.filter(|_| !slot.is_busy) {
            self.ahead.entry(instance).or_default().push(key.clone());
            self.busy += 1;
        }
        (slot.is_busy, slot.debt_ends) = (true, slot.debt_ends.max(now) + COST_OF_WRITING);
    }

    pub fn finish(&mut self, key: &Arc<Key>) {
        let slot = self.slots.entry(key.clone()).or_default();
        self.busy -= usize::from(slot.is_busy && slot.instance.is_some());
        slot.is_busy = false;
        slot.is_due = false;
        self.remove_from_ahead(key);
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
    use ashlar_kinds::Kind;

    fn key(name: &str) -> Arc<Key> {
        Arc::new(Key::new(Kind::Cluster, "n", name))
    }

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(1_000 + seconds).unwrap()
    }

    #[test]
    fn only_the_readers_of_a_change_are_woken_and_each_once() {
        let mut schedule = WorkQueue::default();
        let read = Dependency::Agent("pod".into());
        schedule.readers.set(&key("a"), &[read.clone()].into(), |_| true);
        schedule.readers.set(&key("b"), &[read.clone()].into(), |_| true);
        assert_eq!(schedule.readers.set(&key("b"), &[].into(), |_| true), []);
        schedule.wake_readers(&read);
        schedule.wake_readers(&read);
        assert_eq!([schedule.next(at(0)), schedule.next(at(0))], [Some(key("a")), None]);
        assert_eq!(schedule.readers.set(&key("a"), &[].into(), |_| true), [read]);
    }

    #[test]
    fn an_object_that_is_edited_overtakes_those_that_are_only_looked_over() {
        let mut schedule = WorkQueue::default();
        [("a", Priority::Routine), ("b", Priority::Routine), ("b", Priority::New)]
            .iter()
            .for_each(|(name, priority)| schedule.wake_as(&key(name), *priority));
        assert_eq!([(); 3].map(|()| schedule.next(at(0))), [Some(key("b")), Some(key("a")), None]);
    }

    #[test]
    fn an_object_that_is_always_due_starves_no_rank() {
        let mut schedule = WorkQueue::default();
        let lower = [("routine", Priority::Routine), ("unbuilt", Priority::Unbuilt), ("new", Priority::New)];
        lower.iter().for_each(|(name, priority)| schedule.wake_as(&key(name), *priority));
        let turns = (0..ROUND).filter_map(|_| {
            schedule.wake(&key("greedy"));
            schedule.next(at(0)).filter(|next| *next != key("greedy"))
        });
        assert_eq!(Vec::from_iter(turns), lower.map(|(name, _)| key(name)));
    }

    #[test]
    fn a_large_cluster_keeps_neither_the_line_nor_the_requests_from_another() {
        let mut schedule = WorkQueue::default();
        let shards = Vec::from_iter((0..64).map(|number| key(&format!("shard-{number}"))));
        shards.iter().for_each(|shard| schedule.set_instance(shard, "large"));
        schedule.set_instance(&key("small"), "small");
        shards.iter().chain([&key("small")]).for_each(|key| schedule.wake(key));
        let mut started = Vec::new();
        while let Some(key) = schedule.next(at(0)) {
            schedule.begin(&key, at(0));
            started.push(key);
        }
        assert_eq!(started.iter().position(|it| *it == key("small")), Some(PROMPT_PER_INSTANCE));
        assert_eq!(started.len(), MAX_BUSY_FOR_OVERFLOW);

        started.iter().for_each(|key| schedule.finish(key));
        let rest = BTreeSet::from_iter(std::iter::from_fn(|| schedule.next(at(0))));
        assert_eq!(rest.len(), shards.len() + 1);
        assert!(schedule.ahead.is_empty() && schedule.busy == 0);
    }

    #[test]
    fn an_object_is_not_planned_while_its_writes_are_under_way() {
        let mut schedule = WorkQueue::default();
        schedule.begin(&key("a"), at(0));
        schedule.wake(&key("a"));
        schedule.wake_at(&key("a"), at(1));
        assert_eq!(schedule.next(at(2)), None);
        schedule.finish(&key("a"));
        assert_eq!([schedule.next(at(2)), schedule.next(at(2))], [Some(key("a")), None]);
    }

    #[test]
    fn an_object_that_never_stops_writing_is_slowed_down() {
        let mut schedule = WorkQueue::default();
        schedule.wake(&key("a"));
        let mut passes_at = |now| {
            let ctx =
                |_: &i32| schedule.next(now).map(|key| (schedule.begin(&key, now), schedule.finish(&key))).is_some();
            (0..1_000).take_while(ctx).count()
        };
        assert_eq!([passes_at(at(0)), passes_at(at(1))], [121, 4]);
    }
}
