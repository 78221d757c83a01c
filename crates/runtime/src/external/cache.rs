//! What is known of each external server, and which reads keep that fresh.
//!
//! Only the entities that some controller observes are held. A full poll reads them once per period, with a list for
//! each collection. The few that are new in between are read one by one. Reads and mutations overlap, so a counter
//! stamps each, and a read is ignored for an entity that was mutated, or first observed, after the read began.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use ashlar_kinds::Key;
use jiff::{SignedDuration, Timestamp};

use super::{AnyId, External, Failure, Listing, Observation, Poll, Query, Server, ServerId};
use crate::back_off;

/// How many mutations may be under way on each server. A slow server therefore delays no other.
const MAX_MUTATIONS: usize = 4;
/// When more entities than this are unread, their collections are listed.
const MAX_SINGLE_READS: usize = 16;
/// Lets the controllers ask for all the entities that they need before a list is read.
const BATCH_DELAY: SignedDuration = SignedDuration::from_millis(300);
const MIN_FULL_POLL_INTERVAL: SignedDuration = SignedDuration::from_secs(2);
const FIRST_RETRY_DELAY: SignedDuration = SignedDuration::from_millis(500);
const MAX_RETRY_DELAY: SignedDuration = SignedDuration::from_secs(5);
/// One failed read is not worth a change to the status of every object.
const FAILURES_BEFORE_REPORT: u32 = 2;
/// The stamp of an entity while a mutation is under way. No read is newer.
const MUTATING: u64 = u64::MAX;

/// The shared copy of an id, and what was last read under it.
type Cached<'a, E> = (&'a Arc<<E as External>::Id>, Option<&'a Observation<E>>);

struct Slot<E: External> {
    /// None until the entity has been read, and while it is being mutated.
    observation: Option<Observation<E>>,
    /// The cache's clock when the last read began, or when the entity was first observed or last mutated.
    stamp: u64,
}

struct ServerCache<E: External> {
    server: Server<E>,
    slots: BTreeMap<Arc<E::Id>, Slot<E>>,
    unread: BTreeSet<Arc<E::Id>>,
    /// The unread entities that new or edited objects wait for.
    urgent: BTreeSet<Arc<E::Id>>,
    /// The stamp of the poll of lists that is under way.
    list_poll: Option<u64>,
    /// The stamp of the poll of single entities that is under way.
    single_poll: Option<u64>,
    /// Whether `list_poll` covers every collection.
    is_full_poll: bool,
    next_full_poll: Timestamp,
    last_full_poll: Timestamp,
    /// When the collections of the unread entities are to be listed.
    batch_at: Option<Timestamp>,
    /// How many polls in a row found the server unreachable, and why.
    outage: Option<(u32, Failure)>,
    /// How many mutations are under way.
    mutations: usize,
    /// Objects whose mutation was over the limit. They are reconciled again, so a stale mutation is never sent.
    waiting: VecDeque<Arc<Key>>,
    /// The object that was woken to make its mutation, and has not been reconciled yet.
    admitted: Option<Arc<Key>>,
}

pub(crate) struct Cache<E: External> {
    servers: BTreeMap<ServerId, ServerCache<E>>,
    /// When to check each server for due work. A needless entry does no harm.
    alarms: BTreeSet<(Timestamp, ServerId)>,
    admitted: HashMap<Arc<Key>, ServerId>,
    clock: u64,
    pub(crate) changes: Vec<(ServerId, AnyId)>,
}

impl<E: External> Cache<E> {
    pub(crate) fn new() -> Self {
        Self {
            servers: BTreeMap::new(),
            alarms: BTreeSet::new(),
            admitted: HashMap::new(),
            clock: 0,
            changes: Vec::new(),
        }
    }

    /// None if no controller has observed the entity yet.
    pub(crate) fn get(&self, server: ServerId, id: &E::Id) -> Option<Cached<'_, E>> {
        self.servers.get(&server)?.slots.get_key_value(id).map(|(id, slot)| (id, slot.observation.as_ref()))
    }

    pub(crate) fn subscribe(&mut self, server: Server<E>, id: Arc<E::Id>, is_urgent: bool, full_poll_at: Timestamp) {
        self.clock += 1;
        let cached = self.servers.entry(server.id).or_insert_with(|| ServerCache::new(server, full_poll_at));
        if cached.slots.contains_key(&id) {
            return;
        }
        cached.slots.insert(id.clone(), Slot { observation: None, stamp: self.clock });
        match cached.reported_outage() {
            Some(failure) => cached.set_observation(&id, Err(failure), &mut self.changes),
            None => cached.mark_unread(id, is_urgent),
        }
        self.alarms.insert((Timestamp::MIN, cached.server.id));
    }

    pub(crate) fn unsubscribe(&mut self, server: ServerId, id: &E::Id) {
        if let Some(cached) = self.servers.get_mut(&server) {
            cached.slots.remove(id);
            cached.unread.remove(id);
            cached.urgent.remove(id);
            self.alarms.insert((Timestamp::MIN, server));
        }
    }

    pub fn next_alarm(&self) -> Option<Timestamp> {
        self.alarms.first().map(|(time, _)| *time)
    }

    /// The reads that are due, and the waiting objects that may now make a mutation.
    pub(crate) fn tick(&mut self, now: Timestamp) -> (Vec<Poll<E>>, Vec<Arc<Key>>) {
        let mut polls = Vec::new();
        let mut keys = Vec::new();
        while self.next_alarm().is_some_and(|time| time <= now) {
            let Some(cached) = self.alarms.pop_first().and_then(|(_, server)| self.servers.get_mut(&server)) else {
                continue;
            };
            let server = cached.server.id;
            if cached.slots.is_empty() {
                self.servers.remove(&server);
                continue;
            }
            if cached.mutations < MAX_MUTATIONS && cached.admitted.is_none() {
                cached.admitted = cached.waiting.pop_front();
                if let Some(key) = &cached.admitted {
                    self.admitted.insert(key.clone(), server);
                    keys.push(key.clone());
                }
            }
            self.clock += 2;
            polls.extend(cached.poll_singly(self.clock - 1).into_iter().chain(cached.poll_lists(self.clock, now)));
            let times = [Some(cached.next_full_poll), cached.batch_at].into_iter().flatten();
            self.alarms.extend(times.filter(|time| *time > now).map(|time| (time, server)));
        }
        (polls, keys)
    }

    /// Must be called for each object that is reconciled, so that the next waiting object is admitted.
    pub(crate) fn note_reconcile(&mut self, key: &Key) {
        if let Some(cached) = self.admitted.remove(key).and_then(|server| self.servers.get_mut(&server)) {
            cached.admitted = None;
            self.alarms.insert((Timestamp::MIN, cached.server.id));
        }
    }

    pub(crate) fn polled(&mut self, poll: Poll<E>, listings: Vec<Listing<E>>, now: Timestamp, period: SignedDuration) {
        let Some(cached) = self.servers.get_mut(&poll.server.id) else { return };
        let is_own = |stamp: &mut u64| *stamp == poll.begun;
        let is_full_poll = match (cached.list_poll.take_if(is_own), cached.single_poll.take_if(is_own)) {
            (None, None) => return,
            (listing, _) => listing.is_some() && cached.is_full_poll,
        };
        self.alarms.insert((Timestamp::MIN, poll.server.id));
        for (query, listing) in poll.queries.iter().zip(listings) {
            if let Err(failure @ Failure::Unreachable(_)) = listing {
                return cached.fail(failure, now, &mut self.changes);
            }
            let mut found = listing.map(HashMap::<_, _>::from_iter);
            for id in cached.stamp_covered(query, poll.begun) {
                let observation = found.as_mut().map(|found| found.remove(&*id)).map_err(|failure| failure.clone());
                cached.set_observation(&id, observation, &mut self.changes);
            }
        }
        if is_full_poll {
            cached.last_full_poll = now;
            cached.next_full_poll = cached.next_full_poll.min(now + period);
            // Entities that were first observed during this poll were given the outage too, and have to be read.
            if cached.outage.take().is_some() {
                let failed = cached
                    .slots
                    .iter()
                    .filter(|(_, slot)| matches!(slot.observation, Some(Err(Failure::Unreachable(_)))));
                cached.unread.extend(failed.map(|(id, _)| id.clone()));
            }
        }
    }

    /// Begins a mutation. Returns false if the server is at its limit, and `key` is then woken when it may try again.
    pub(crate) fn begin(&mut self, server: ServerId, id: &E::Id, key: &Arc<Key>, is_urgent: bool) -> bool {
        let Some(cached) = self.servers.get_mut(&server) else { return false };
        if cached.mutations >= MAX_MUTATIONS {
            if is_urgent {
                cached.waiting.push_front(key.clone())
            } else {
                cached.waiting.push_back(key.clone())
            }
            return false;
        }
        cached.mutations += 1;
        if let Some(slot) = cached.slots.get_mut(id) {
            *slot = Slot { observation: None, stamp: MUTATING };
        }
        true
    }

    /// How many objects wait to make a mutation.
    pub(crate) fn backlog(&self, server: ServerId) -> usize {
        self.servers.get(&server).map_or(0, |cached| cached.waiting.len())
    }

    /// Ends a mutation. `has_side_effects` brings the next full poll forward.
    pub(crate) fn end(&mut self, server: ServerId, id: &E::Id, observation: Observation<E>, has_side_effects: bool) {
        let Some(cached) = self.servers.get_mut(&server) else { return };
        self.clock += 1;
        self.alarms.insert((Timestamp::MIN, server));
        cached.mutations = cached.mutations.saturating_sub(1);
        if has_side_effects {
            cached.next_full_poll = cached.next_full_poll.min(cached.last_full_poll + MIN_FULL_POLL_INTERVAL);
        }
        let Some(id) = cached.slots.get_key_value(id).map(|(id, _)| id.clone()) else { return };
        cached.slots.insert(id.clone(), Slot { observation: None, stamp: self.clock });
        match (observation, cached.reported_outage()) {
            (Ok(held), _) => cached.set_observation(&id, Ok(held), &mut self.changes),
            (Err(_), Some(failure)) => cached.set_observation(&id, Err(failure), &mut self.changes),
            (Err(_), None) => cached.mark_unread(id, true),
        }
    }
}

impl<E: External> ServerCache<E> {
    fn new(server: Server<E>, next_full_poll: Timestamp) -> Self {
        Self {
            server,
            slots: BTreeMap::new(),
            unread: BTreeSet::new(),
            urgent: BTreeSet::new(),
            list_poll: None,
            single_poll: None,
            is_full_poll: false,
            next_full_poll,
            last_full_poll: Timestamp::MIN,
            batch_at: None,
            outage: None,
            mutations: 0,
            waiting: VecDeque::new(),
            admitted: None,
        }
    }

    fn reported_outage(&self) -> Option<Failure> {
        self.outage
            .as_ref()
            .filter(|(failures, _)| *failures >= FAILURES_BEFORE_REPORT)
            .map(|(_, failure)| failure.clone())
    }

    fn mark_unread(&mut self, id: Arc<E::Id>, is_urgent: bool) {
        if is_urgent {
            self.urgent.insert(id.clone());
        }
        self.unread.insert(id);
    }

    fn set_observation(&mut self, id: &Arc<E::Id>, observation: Observation<E>, changes: &mut Vec<(ServerId, AnyId)>) {
        self.unread.remove(id);
        self.urgent.remove(id);
        if let Some(slot) = self.slots.get_mut(id).filter(|slot| slot.observation.as_ref() != Some(&observation)) {
            slot.observation = Some(observation);
            changes.push((self.server.id, AnyId::new(id.clone())));
        }
    }

    /// The entities that the query covers and that have no news from after `begun`. They get that stamp.
    fn stamp_covered(&mut self, query: &Query<E>, begun: u64) -> Vec<Arc<E::Id>> {
        let slots = match query {
            Query::All(collection) => self.slots.range_mut(E::first_id(*collection)..),
            Query::One(id) => self.slots.range_mut::<E::Id, _>(&**id..=&**id),
        };
        let own =
            slots.take_while(|(id, _)| !matches!(query, Query::All(collection) if E::collection(id) != *collection));
        let stamp = |(id, slot): (&Arc<E::Id>, &mut Slot<E>)| {
            slot.stamp = begun;
            id.clone()
        };
        own.filter(|(_, slot)| slot.stamp < begun).map(stamp).collect()
    }

    fn fail(&mut self, failure: Failure, now: Timestamp, changes: &mut Vec<(ServerId, AnyId)>) {
        let failures = self.outage.take().map_or(1, |(failures, _)| failures.saturating_add(1));
        self.next_full_poll = now + back_off(FIRST_RETRY_DELAY, failures).min(MAX_RETRY_DELAY);
        self.outage = Some((failures, failure));
        if let Some(failure) = self.reported_outage() {
            let idle = self.slots.iter().filter(|(_, slot)| slot.stamp != MUTATING);
            for id in idle.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
                self.set_observation(&id, Err(failure.clone()), changes);
            }
        }
    }

    fn poll_singly(&mut self, begun: u64) -> Option<Poll<E>> {
        let ids = if self.unread.len() <= MAX_SINGLE_READS { &self.unread } else { &self.urgent };
        if ids.is_empty() || self.single_poll.is_some() || self.outage.is_some() {
            return None;
        }
        self.single_poll = Some(begun);
        let queries = ids.iter().take(MAX_SINGLE_READS).cloned().map(Query::One).collect();
        Some(Poll { server: self.server.clone(), queries, begun })
    }

    fn poll_lists(&mut self, begun: u64, now: Timestamp) -> Option<Poll<E>> {
        if self.list_poll.is_some() {
            return None;
        }
        let has_many_unread = self.unread.len() > MAX_SINGLE_READS && self.outage.is_none();
        self.batch_at = has_many_unread.then(|| self.batch_at.unwrap_or(now + BATCH_DELAY));
        self.is_full_poll = self.next_full_poll <= now;
        let collections: BTreeSet<E::Collection> = if self.is_full_poll {
            self.next_full_poll = Timestamp::MAX;
            self.slots.keys().map(|id| E::collection(id)).collect()
        } else if self.batch_at.is_some_and(|time| time <= now) {
            self.unread.iter().map(|id| E::collection(id)).collect()
        } else {
            return None;
        };
        self.list_poll = Some(begun);
        self.batch_at = None;
        Some(Poll { server: self.server.clone(), queries: collections.into_iter().map(Query::All).collect(), begun })
    }
}

#[cfg(test)]
mod tests {
    use ashlar_kinds::Kind;

    use super::*;
    use crate::external::Change;

    /// A server that holds numbered entities, all in one collection.
    #[derive(Clone, Debug)]
    struct Numbers;

    impl External for Numbers {
        const NAME: &'static str = "server";
        type Connection = ();
        type Collection = ();
        type Id = usize;
        type Entity = ();
        type Guard = ();

        fn collection(_: &usize) {}

        fn first_id((): ()) -> usize {
            0
        }

        fn difference((): &(), (): &()) -> Option<String> {
            None
        }

        fn has_side_effects(_: &Change<Self>) -> bool {
            false
        }
    }

    const PERIOD: SignedDuration = SignedDuration::from_secs(20);

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(1_000 + seconds).unwrap()
    }

    fn entity(number: usize) -> Arc<usize> {
        Arc::new(number)
    }

    /// A cache that has found this many entities absent, and whose next full poll is due at 20.
    fn cache(entities: usize) -> (Cache<Numbers>, Server<Numbers>) {
        let mut cache = Cache::new();
        let server = Server::new(());
        (0..entities).for_each(|number| cache.subscribe(server.clone(), entity(number), false, at(20)));
        for poll in [0, 1].into_iter().flat_map(|time| cache.tick(at(time)).0).collect::<Vec<_>>() {
            let listings = vec![Ok(Vec::new()); poll.queries.len()];
            cache.polled(poll, listings, at(1), PERIOD);
        }
        (cache, server)
    }

    #[test]
    fn a_list_that_began_before_a_change_does_not_undo_it() {
        let (mut cache, server) = cache(1);
        let poll = cache.tick(at(20)).0.pop().unwrap();
        assert!(cache.begin(server.id, &entity(0), &Arc::new(Key::new(Kind::ALL[0], "n", "a")), false));
        cache.end(server.id, &entity(0), Ok(Some(())), false);
        cache.polled(poll, vec![Ok(Vec::new())], at(21), PERIOD);
        assert!(cache.get(server.id, &entity(0)).unwrap().1 == Some(&Ok(Some(()))));
    }

    #[test]
    fn many_entities_are_read_in_one_list_and_a_new_one_does_not_wait_for_it() {
        let (mut cache, server) = cache(1_000);
        assert!(matches!(cache.tick(at(20)).0[0].queries[..], [Query::All(())]));
        cache.subscribe(server, entity(1_000), true, at(40));
        assert!(matches!(&cache.tick(at(20)).0[0].queries[..], [Query::One(id)] if *id == entity(1_000)));
    }

    #[test]
    fn one_failed_read_wakes_nobody_and_a_second_wakes_all() {
        let (mut cache, _) = cache(100);
        let mut woken_at = |time| {
            cache.changes.clear();
            let poll = cache.tick(at(time)).0.pop().unwrap();
            cache.polled(poll, vec![Err(Failure::Unreachable("refused".into()))], at(time), PERIOD);
            cache.changes.len()
        };
        assert_eq!([20, 21, 23].map(&mut woken_at), [0, 100, 0]);
    }
}
