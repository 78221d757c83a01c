//! What is known of each broker, and which reads keep that fresh.
//!
//! Only what some planner looks at is held. It is read in bulk, a list for each kind, once per period; the few things
//! that are new in between are read one by one. Reads and changes overlap, so each is stamped by a counter, and a read
//! counts only for what has not been changed, or first asked for, since it began.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use ashlar_kinds::Key;
use jiff::{SignedDuration, Timestamp};

use super::{AnyId, External, Failure, Listing, Observation, Poll, Query, Server, ServerId};
use crate::back_off;

/// For each broker, so that a slow one takes nothing from the others.
const MAX_CHANGES: usize = 4;
/// More unknown things than this are read in bulk.
const MAX_SINGLE_READS: usize = 16;
/// Lets the planners ask for all that they want before a list is read.
const GATHERING: SignedDuration = SignedDuration::from_millis(300);
const BETWEEN_ROUNDS: SignedDuration = SignedDuration::from_secs(2);
const FIRST_RETRY: SignedDuration = SignedDuration::from_millis(500);
const LAST_RETRY: SignedDuration = SignedDuration::from_secs(5);
/// One failed read is not worth a change to the status of every object.
const FAILURES_TOLD: u32 = 2;
const CHANGING: u64 = u64::MAX;

/// The shared copy of an id, and what was last read under it.
type Cached<'a, E> = (&'a Arc<<E as External>::Id>, Option<&'a Observation<E>>);

struct Slot<E: External> {
    /// None until it has been read, and while it is being changed.
    observation: Option<Observation<E>>,
    stamp: u64,
}

struct ServerCache<E: External> {
    server: Server<E>,
    slots: BTreeMap<Arc<E::Id>, Slot<E>>,
    unread: BTreeSet<Arc<E::Id>>,
    /// Those of the unread that new or edited objects wait for.
    urgent: BTreeSet<Arc<E::Id>>,
    /// The stamps of the surveys under way.
    listing: Option<u64>,
    looking: Option<u64>,
    is_round: bool,
    next_round: Timestamp,
    last_round: Timestamp,
    gathered_at: Option<Timestamp>,
    /// Surveys in a row that found it unreachable, and why.
    outage: Option<(u32, Failure)>,
    changing: usize,
    /// Objects that had a change when none could be made. They are planned again, so nothing stale is ever sent.
    waiting: VecDeque<Arc<Key>>,
    admitted: Option<Arc<Key>>,
}

pub(crate) struct Cache<E: External> {
    servers: BTreeMap<ServerId, ServerCache<E>>,
    /// When to look at a broker again. An entry too many does no harm.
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

    /// None if nobody has asked for it yet.
    pub(crate) fn get(&self, server: ServerId, id: &E::Id) -> Option<Cached<'_, E>> {
        self.servers.get(&server)?.slots.get_key_value(id).map(|(id, slot)| (id, slot.observation.as_ref()))
    }

    pub(crate) fn subscribe(&mut self, server: Server<E>, id: Arc<E::Id>, is_urgent: bool, round_at: Timestamp) {
        self.clock += 1;
        let cached = self.servers.entry(server.id).or_insert_with(|| ServerCache::new(server, round_at));
        if cached.slots.contains_key(&id) {
            return;
        }
        cached.slots.insert(id.clone(), Slot { observation: None, stamp: self.clock });
        match cached.told_outage() {
            Some(failure) => cached.see(&id, Err(failure), &mut self.changes),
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

    /// The reads that are due, and the objects whose turn it is to make a change.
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
            if cached.changing < MAX_CHANGES && cached.admitted.is_none() {
                cached.admitted = cached.waiting.pop_front();
                self.admitted.extend(cached.admitted.clone().map(|key| (key, server)));
                keys.extend(cached.admitted.clone());
            }
            self.clock += 2;
            polls.extend(cached.look(self.clock - 1).into_iter().chain(cached.list(self.clock, now)));
            let times = [Some(cached.next_round), cached.gathered_at].into_iter().flatten();
            self.alarms.extend(times.filter(|time| *time > now).map(|time| (time, server)));
        }
        (polls, keys)
    }

    /// To be called for each object that is planned, so that the next in line gets its turn.
    pub(crate) fn note_reconcile(&mut self, key: &Key) {
        if let Some(cached) = self.admitted.remove(key).and_then(|server| self.servers.get_mut(&server)) {
            cached.admitted = None;
            self.alarms.insert((Timestamp::MIN, cached.server.id));
        }
    }

    pub(crate) fn polled(&mut self, poll: Poll<E>, listings: Vec<Listing<E>>, now: Timestamp, period: SignedDuration) {
        let Some(cached) = self.servers.get_mut(&poll.server.id) else { return };
        let is_own = |stamp: &mut u64| *stamp == poll.begun;
        let is_round = match (cached.listing.take_if(is_own), cached.looking.take_if(is_own)) {
            (None, None) => return,
            (listing, _) => listing.is_some() && cached.is_round,
        };
        self.alarms.insert((Timestamp::MIN, poll.server.id));
        for (query, listing) in poll.queries.iter().zip(listings) {
            if let Err(failure @ Failure::Unreachable(_)) = listing {
                return cached.fail(failure, now, &mut self.changes);
            }
            let mut found = listing.map(HashMap::<_, _>::from_iter);
            for id in cached.concerned(query, poll.begun) {
                let observation = found.as_mut().map(|found| found.remove(&*id)).map_err(|failure| failure.clone());
                cached.see(&id, observation, &mut self.changes);
            }
        }
        if is_round {
            cached.last_round = now;
            cached.next_round = cached.next_round.min(now + period);
            // What was first asked for during this round has been told of the outage too.
            if cached.outage.take().is_some() {
                let failed =
                    cached.slots.iter().filter(|(_, it)| matches!(it.observation, Some(Err(Failure::Unreachable(_)))));
                cached.unread.extend(failed.map(|(id, _)| id.clone()));
            }
        }
    }

    /// Returns false if the broker has enough to do. The object is then woken when its turn has come.
    pub(crate) fn begin(&mut self, server: ServerId, id: &E::Id, key: &Arc<Key>, is_urgent: bool) -> bool {
        let Some(cached) = self.servers.get_mut(&server) else { return false };
        if cached.changing >= MAX_CHANGES {
            if is_urgent {
                cached.waiting.push_front(key.clone())
            } else {
                cached.waiting.push_back(key.clone())
            }
            return false;
        }
        cached.changing += 1;
        cached.slots.get_mut(id).into_iter().for_each(|slot| *slot = Slot { observation: None, stamp: CHANGING });
        true
    }

    /// How many objects wait for their turn to make a change.
    pub(crate) fn backlog(&self, server: ServerId) -> usize {
        self.servers.get(&server).map_or(0, |cached| cached.waiting.len())
    }

    /// `has_side_effects` brings the next round forward.
    pub(crate) fn end(&mut self, server: ServerId, id: &E::Id, observation: Observation<E>, has_side_effects: bool) {
        let Some(cached) = self.servers.get_mut(&server) else { return };
        self.clock += 1;
        self.alarms.insert((Timestamp::MIN, server));
        cached.changing = cached.changing.saturating_sub(1);
        if has_side_effects {
            cached.next_round = cached.next_round.min(cached.last_round + BETWEEN_ROUNDS);
        }
        let Some(id) = cached.slots.get_key_value(id).map(|(id, _)| id.clone()) else { return };
        cached.slots.insert(id.clone(), Slot { observation: None, stamp: self.clock });
        match (observation, cached.told_outage()) {
            (Ok(held), _) => cached.see(&id, Ok(held), &mut self.changes),
            (Err(_), Some(failure)) => cached.see(&id, Err(failure), &mut self.changes),
            (Err(_), None) => cached.mark_unread(id, true),
        }
    }
}

impl<E: External> ServerCache<E> {
    fn new(server: Server<E>, next_round: Timestamp) -> Self {
        let (slots, unread, urgent, waiting) = Default::default();
        Self {
            server,
            slots,
            unread,
            urgent,
            listing: None,
            looking: None,
            is_round: false,
            next_round,
            last_round: Timestamp::MIN,
            gathered_at: None,
            outage: None,
            changing: 0,
            waiting,
            admitted: None,
        }
    }

    fn told_outage(&self) -> Option<Failure> {
        self.outage.as_ref().filter(|(failures, _)| *failures >= FAILURES_TOLD).map(|(_, failure)| failure.clone())
    }

    fn mark_unread(&mut self, id: Arc<E::Id>, is_urgent: bool) {
        self.urgent.extend(is_urgent.then(|| id.clone()));
        self.unread.insert(id);
    }

    fn see(&mut self, id: &Arc<E::Id>, observation: Observation<E>, changes: &mut Vec<(ServerId, AnyId)>) {
        self.unread.remove(id);
        self.urgent.remove(id);
        if let Some(slot) = self.slots.get_mut(id).filter(|slot| slot.observation.as_ref() != Some(&observation)) {
            slot.observation = Some(observation);
            changes.push((self.server.id, AnyId::new(id.clone())));
        }
    }

    /// The slots for which a read that began then is the latest news.
    fn concerned(&mut self, query: &Query<E>, begun: u64) -> Vec<Arc<E::Id>> {
        let slots = match query {
            Query::All(kind) => self.slots.range_mut(E::first_id(*kind)..),
            Query::One(id) => self.slots.range_mut::<E::Id, _>(&**id..=&**id),
        };
        let own = slots.take_while(|(id, _)| !matches!(query, Query::All(kind) if E::collection(id) != *kind));
        let stamp = |(id, slot): (&Arc<E::Id>, &mut Slot<E>)| {
            slot.stamp = begun;
            id.clone()
        };
        own.filter(|(_, slot)| slot.stamp < begun).map(stamp).collect()
    }

    fn fail(&mut self, failure: Failure, now: Timestamp, changes: &mut Vec<(ServerId, AnyId)>) {
        let failures = self.outage.take().map_or(1, |(failures, _)| failures.saturating_add(1));
        self.next_round = now + back_off(FIRST_RETRY, failures).min(LAST_RETRY);
        self.outage = Some((failures, failure));
        if let Some(failure) = self.told_outage() {
            let idle = self.slots.iter().filter(|(_, slot)| slot.stamp != CHANGING);
            for id in idle.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
                self.see(&id, Err(failure.clone()), changes);
            }
        }
    }

    fn look(&mut self, begun: u64) -> Option<Poll<E>> {
        let ids = if self.unread.len() <= MAX_SINGLE_READS { &self.unread } else { &self.urgent };
        if ids.is_empty() || self.looking.is_some() || self.outage.is_some() {
            return None;
        }
        self.looking = Some(begun);
        let queries = ids.iter().take(MAX_SINGLE_READS).cloned().map(Query::One).collect();
        Some(Poll { server: self.server.clone(), queries, begun })
    }

    fn list(&mut self, begun: u64, now: Timestamp) -> Option<Poll<E>> {
        if self.listing.is_some() {
            return None;
        }
        let has_many_unread = self.unread.len() > MAX_SINGLE_READS && self.outage.is_none();
        self.gathered_at = has_many_unread.then(|| self.gathered_at.unwrap_or(now + GATHERING));
        self.is_round = self.next_round <= now;
        let kinds: BTreeSet<E::Collection> = if self.is_round {
            self.next_round = Timestamp::MAX;
            self.slots.keys().map(|id| E::collection(id)).collect()
        } else if self.gathered_at.is_some_and(|time| time <= now) {
            self.unread.iter().map(|id| E::collection(id)).collect()
        } else {
            return None;
        };
        self.listing = Some(begun);
        self.gathered_at = None;
        Some(Poll { server: self.server.clone(), queries: kinds.into_iter().map(Query::All).collect(), begun })
    }
}

#[cfg(test)]
mod tests {
    use ashlar_kinds::Kind;

    use super::*;
    use crate::external::Change;

    /// A server that holds numbered things, all in one collection.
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

    fn thing(number: usize) -> Arc<usize> {
        Arc::new(number)
    }

    /// A cache that has found so many things absent, and whose next round is due at 20.
    fn cache(things: usize) -> (Cache<Numbers>, Server<Numbers>) {
        let mut cache = Cache::new();
        let server = Server::new(());
        (0..things).for_each(|number| cache.subscribe(server.clone(), thing(number), false, at(20)));
        for poll in [0, 1].into_iter().flat_map(|time| cache.tick(at(time)).0).collect::<Vec<_>>() {
            let listings = vec![Ok(Vec::new()); poll.queries.len()];
            cache.polled(poll, listings, at(1), PERIOD);
        }
        (cache, server)
    }

    #[test]
    fn a_list_that_began_before_a_change_does_not_undo_it() {
        let (mut cache, server) = cache(1);
        let round = cache.tick(at(20)).0.pop().unwrap();
        assert!(cache.begin(server.id, &thing(0), &Arc::new(Key::new(Kind::ALL[0], "n", "a")), false));
        cache.end(server.id, &thing(0), Ok(Some(())), false);
        cache.polled(round, vec![Ok(Vec::new())], at(21), PERIOD);
        assert!(cache.get(server.id, &thing(0)).unwrap().1 == Some(&Ok(Some(()))));
    }

    #[test]
    fn many_things_are_read_in_one_list_and_a_new_one_does_not_wait_for_it() {
        let (mut cache, server) = cache(1_000);
        assert!(matches!(cache.tick(at(20)).0[0].queries[..], [Query::All(())]));
        cache.subscribe(server, thing(1_000), true, at(40));
        assert!(matches!(&cache.tick(at(20)).0[0].queries[..], [Query::One(id)] if *id == thing(1_000)));
    }

    #[test]
    fn one_failed_read_wakes_nobody_and_a_second_wakes_all() {
        let (mut cache, _) = cache(100);
        let mut woken_at = |time| {
            cache.changes.clear();
            let round = cache.tick(at(time)).0.pop().unwrap();
            cache.polled(round, vec![Err(Failure::Unreachable("refused".into()))], at(time), PERIOD);
            cache.changes.len()
        };
        assert_eq!([20, 21, 23].map(&mut woken_at), [0, 100, 0]);
    }
}
