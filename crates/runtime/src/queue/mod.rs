//! The work queue, which decides the object that is reconciled next.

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

/// Two controllers that undo each other's writes would do so as fast as the API server lets them. So each reconcile
/// that writes adds this much to its object's debt, and an object whose debt is above [`MAX_DEBT`] has to wait.
const WRITE_COST: SignedDuration = SignedDuration::from_millis(250);
const MAX_DEBT: SignedDuration = SignedDuration::from_secs(30);

/// Each lower priority goes first once in this many reconciles, so that none starves. Building a Cluster takes far
/// fewer.
const STARVATION_PERIOD: usize = 192;

/// How many objects of one Cluster may be queued as [`Priority::Prompt`] or have requests under way. Others overflow.
const PROMPT_PER_INSTANCE: usize = 4;
/// [`Priority::Overflow`] waits while this many objects have requests under way, which leaves room for a failover.
const MAX_BUSY_FOR_OVERFLOW: usize = 6;

/// How soon a queued object is reconciled. Earlier variants go first.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Priority {
    /// The object is in service or being built, and something has happened to it.
    #[default]
    Prompt,
    /// As `Prompt`, but enough objects of the same Cluster are ahead of it. This keeps a large Cluster from delaying
    /// others.
    Overflow,
    /// The object is new, and may be one of thousands that were applied together.
    New,
    /// The object is ready to be built. Few are built at a time, so that each is done before its progress is worth a
    /// status update.
    Unbuilt,
    /// Nothing suggests that the object has work to do, as after a restart of the operator.
    Routine,
}

#[derive(Default)]
struct Entry {
    alarm: Option<Timestamp>,
    debt_ends: Timestamp,
    is_due: bool,
    /// The requests of the object's last plan are under way.
    is_busy: bool,
    priority: Priority,
    /// A hash of the namespace and name of the object's Cluster.
    instance: Option<u64>,
}

/// The objects that are due for a reconcile, because something that they read has changed or their alarm has come.
///
/// An object that is woken several times is reconciled once. It is never handed out while its last plan's requests are
/// under way. No priority starves, and an object that writes without end is slowed to four reconciles a second.
#[derive(Default)]
pub struct WorkQueue {
    entries: HashMap<Arc<Key>, Entry>,
    pub(crate) readers: Readers,
    alarms: BTreeSet<(Timestamp, Arc<Key>)>,
    /// One for each [`Priority`]. A key may be left over here from an earlier priority, so `Entry::is_due` decides.
    queues: [VecDeque<Arc<Key>>; 5],
    /// For each Cluster, its objects that are queued as [`Priority::Prompt`] or have requests under way.
    prompt_by_instance: HashMap<u64, Vec<Arc<Key>>>,
    /// How many objects of Clusters have requests under way.
    busy: usize,
    /// How many keys have been taken from the queues.
    taken: usize,
}

impl WorkQueue {
    fn shared_key(&self, key: &Key) -> Arc<Key> {
        self.entries.get_key_value(key).map_or_else(|| Arc::new(key.clone()), |(key, _)| key.clone())
    }

    /// Queues the object at its current priority. A busy object is queued when its requests have ended.
    pub fn wake(&mut self, key: &Key) {
        let key = self.shared_key(key);
        let entry = self.entries.entry(key.clone()).or_default();
        if !std::mem::replace(&mut entry.is_due, true) && !entry.is_busy {
            let mut priority = entry.priority;
            if let Some(instance) = entry.instance.filter(|_| priority == Priority::Prompt) {
                let prompt = self.prompt_by_instance.entry(instance).or_default();
                if prompt.len() < PROMPT_PER_INSTANCE {
                    prompt.push(key.clone());
                } else {
                    priority = Priority::Overflow;
                }
            }
            self.queues[priority as usize].push_back(key);
        }
    }

    /// Records which Cluster an object belongs to. Later calls change nothing.
    pub(crate) fn set_instance(&mut self, key: &Key, instance: &str) {
        let entry = self.entries.entry(self.shared_key(key)).or_default();
        if entry.instance.is_none() && !entry.is_busy {
            entry.instance = Some(BuildHasherDefault::<DefaultHasher>::default().hash_one((&key.namespace, instance)));
        }
    }

    fn release_prompt_place(&mut self, key: &Key) {
        let Some(instance) = self.entries.get(key).and_then(|entry| entry.instance) else { return };
        if let Some(prompt) = self.prompt_by_instance.get_mut(&instance) {
            prompt.retain(|other| **other != *key);
            if prompt.is_empty() {
                self.prompt_by_instance.remove(&instance);
            }
        }
    }

    /// Queues the object, and gives it this priority from now on.
    pub(crate) fn wake_as(&mut self, key: &Key, priority: Priority) {
        self.set_priority(key, priority);
        self.wake(key);
    }

    /// An object whose priority changes is no longer due, so the caller must just have taken it, or must wake it.
    pub(crate) fn set_priority(&mut self, key: &Key, priority: Priority) {
        let entry = self.entries.entry(self.shared_key(key)).or_default();
        entry.is_due &= std::mem::replace(&mut entry.priority, priority) == priority;
    }

    /// Puts an object that is idle at the head of the queue.
    pub(crate) fn wake_first(&mut self, key: Arc<Key>) {
        self.wake(&key);
        self.queues[Priority::Prompt as usize].push_front(key);
    }

    pub(crate) fn priority(&self, key: &Key) -> Priority {
        self.entries.get(key).map(|entry| entry.priority).unwrap_or_default()
    }

    pub(crate) fn wake_readers(&mut self, change: &Dependency) {
        for key in Vec::from_iter(self.readers.of(change).cloned()) {
            self.wake(&key);
        }
    }

    /// Sets the object's alarm, unless it has an earlier one.
    pub fn wake_at(&mut self, key: &Arc<Key>, time: Timestamp) {
        let entry = self.entries.entry(key.clone()).or_default();
        if entry.alarm.is_none_or(|alarm| time < alarm) {
            if let Some(later) = entry.alarm.replace(time) {
                self.alarms.remove(&(later, key.clone()));
            }
            self.alarms.insert((time, key.clone()));
        }
    }

    /// How many objects are queued: those that may have work to do, and those at [`Priority::Routine`].
    pub fn backlog(&self) -> [usize; 2] {
        let [prompt, overflow, new, unbuilt, routine] = self.queues.each_ref().map(VecDeque::len);
        [prompt + overflow + new + unbuilt, routine]
    }

    /// When [`Self::next`] will have an object even if nothing changes.
    pub fn next_alarm(&self) -> Option<Timestamp> {
        self.alarms.first().map(|(time, _)| *time)
    }

    /// Takes the next object that is due, and clears its alarm: its plan sets a new one.
    pub fn next(&mut self, now: Timestamp) -> Option<Arc<Key>> {
        while self.next_alarm().is_some_and(|time| time <= now) {
            let (_, key) = self.alarms.pop_first()?;
            self.entries.entry(key.clone()).or_default().alarm = None;
            self.wake(&key);
        }
        loop {
            let favoured =
                self.queues.get_mut(STARVATION_PERIOD - self.taken % STARVATION_PERIOD).and_then(VecDeque::pop_front);
            let is_open =
                |priority: usize| priority != Priority::Overflow as usize || self.busy < MAX_BUSY_FOR_OVERFLOW;
            let mut open = self.queues.iter_mut().enumerate().filter(|(priority, _)| is_open(*priority));
            let key = favoured.or_else(|| open.find_map(|(_, queue)| queue.pop_front()))?;
            self.taken += 1;
            if self.entries.get(&key).is_some_and(|entry| !entry.is_busy) {
                self.release_prompt_place(&key);
            }
            let Some(entry) = self.entries.get_mut(&key) else { continue };
            if entry.is_busy || !std::mem::take(&mut entry.is_due) {
                continue;
            }
            if let Some(alarm) = entry.alarm.take() {
                self.alarms.remove(&(alarm, key.clone()));
            }
            let allowed_at = entry.debt_ends - MAX_DEBT;
            if allowed_at <= now {
                return Some(key);
            }
            self.wake_at(&key, allowed_at);
        }
    }

    /// Marks the object as busy. It is not handed out again before [`Self::finish`].
    pub(crate) fn begin(&mut self, key: &Arc<Key>, now: Timestamp) {
        let entry = self.entries.entry(key.clone()).or_default();
        if let Some(instance) = entry.instance.filter(|_| !entry.is_busy) {
            self.prompt_by_instance.entry(instance).or_default().push(key.clone());
            self.busy += 1;
        }
        entry.is_busy = true;
        entry.debt_ends = entry.debt_ends.max(now) + WRITE_COST;
    }

    /// Reports that the requests of the object's plan have ended, and queues it to see their results.
    pub fn finish(&mut self, key: &Arc<Key>) {
        let entry = self.entries.entry(key.clone()).or_default();
        self.busy -= usize::from(entry.is_busy && entry.instance.is_some());
        entry.is_busy = false;
        entry.is_due = false;
        self.release_prompt_place(key);
        self.wake(key);
    }

    /// Drops an object that is gone. It must have no dependencies, and must just have been taken from the queue.
    pub(crate) fn forget(&mut self, key: &Key) {
        self.entries.remove(key);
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
        let mut queue = WorkQueue::default();
        let read = Dependency::Agent("pod".into());
        queue.readers.set(&key("a"), &[read.clone()].into(), |_| true);
        queue.readers.set(&key("b"), &[read.clone()].into(), |_| true);
        assert_eq!(queue.readers.set(&key("b"), &[].into(), |_| true), []);
        queue.wake_readers(&read);
        queue.wake_readers(&read);
        assert_eq!([queue.next(at(0)), queue.next(at(0))], [Some(key("a")), None]);
        assert_eq!(queue.readers.set(&key("a"), &[].into(), |_| true), [read]);
    }

    #[test]
    fn an_edited_object_overtakes_routine_ones() {
        let mut queue = WorkQueue::default();
        for (name, priority) in [("a", Priority::Routine), ("b", Priority::Routine), ("b", Priority::New)] {
            queue.wake_as(&key(name), priority);
        }
        assert_eq!([(); 3].map(|()| queue.next(at(0))), [Some(key("b")), Some(key("a")), None]);
    }

    #[test]
    fn an_object_that_is_always_due_starves_no_priority() {
        let mut queue = WorkQueue::default();
        let lower = [("routine", Priority::Routine), ("unbuilt", Priority::Unbuilt), ("new", Priority::New)];
        lower.iter().for_each(|(name, priority)| queue.wake_as(&key(name), *priority));
        let others = (0..STARVATION_PERIOD).filter_map(|_| {
            queue.wake(&key("greedy"));
            queue.next(at(0)).filter(|next| *next != key("greedy"))
        });
        assert_eq!(Vec::from_iter(others), lower.map(|(name, _)| key(name)));
    }

    #[test]
    fn a_large_cluster_does_not_delay_a_small_one() {
        let mut queue = WorkQueue::default();
        let shards = Vec::from_iter((0..64).map(|number| key(&format!("shard-{number}"))));
        shards.iter().for_each(|shard| queue.set_instance(shard, "large"));
        queue.set_instance(&key("small"), "small");
        shards.iter().chain([&key("small")]).for_each(|key| queue.wake(key));
        let mut started = Vec::new();
        while let Some(key) = queue.next(at(0)) {
            queue.begin(&key, at(0));
            started.push(key);
        }
        assert_eq!(started.iter().position(|started| *started == key("small")), Some(PROMPT_PER_INSTANCE));
        assert_eq!(started.len(), MAX_BUSY_FOR_OVERFLOW);

        started.iter().for_each(|key| queue.finish(key));
        let rest = BTreeSet::from_iter(std::iter::from_fn(|| queue.next(at(0))));
        assert_eq!(rest.len(), shards.len() + 1);
        assert!(queue.prompt_by_instance.is_empty() && queue.busy == 0);
    }

    #[test]
    fn an_object_is_not_reconciled_while_its_writes_are_under_way() {
        let mut queue = WorkQueue::default();
        queue.begin(&key("a"), at(0));
        queue.wake(&key("a"));
        queue.wake_at(&key("a"), at(1));
        assert_eq!(queue.next(at(2)), None);
        queue.finish(&key("a"));
        assert_eq!([queue.next(at(2)), queue.next(at(2))], [Some(key("a")), None]);
    }

    #[test]
    fn an_object_that_never_stops_writing_is_slowed_down() {
        let mut queue = WorkQueue::default();
        queue.wake(&key("a"));
        let mut reconciles_at = |now| {
            let mut count = 0;
            while count < 1_000
                && let Some(key) = queue.next(now)
            {
                queue.begin(&key, now);
                queue.finish(&key);
                count += 1;
            }
            count
        };
        assert_eq!([reconciles_at(at(0)), reconciles_at(at(1))], [121, 4]);
    }
}
