//! What is known of each broker, and which reads keep that fresh.
//!
//! Only what some planner looks at is held. It is read in bulk, a list for each kind, once per period; the few things
//! that are new in between are read one by one. Reads and changes overlap, so each is stamped by a counter, and a read
//! counts only for what has not been changed, or first asked for, since it began.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use ashlar_api::topology::{EntityId, EntityKind};
use jiff::{SignedDuration, Timestamp};

use super::{Broker, BrokerId, Failure, Listing, Query, Sighting, Survey};
use crate::{Dependency, Key, back_off};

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

struct Slot {
    /// None until it has been read, and while it is being changed.
    sighting: Option<Sighting>,
    stamp: u64,
}

struct Picture {
    broker: Broker,
    slots: BTreeMap<Arc<EntityId>, Slot>,
    unread: BTreeSet<Arc<EntityId>>,
    /// Those of the unread that new or edited objects wait for.
    urgent: BTreeSet<Arc<EntityId>>,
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
    line: VecDeque<Arc<Key>>,
    called: Option<Arc<Key>>,
}

#[derive(Default)]
pub struct Ledger {
    pictures: BTreeMap<BrokerId, Picture>,
    /// When to look at a broker again. An entry too many does no harm.
    alarms: BTreeSet<(Timestamp, BrokerId)>,
    called: HashMap<Arc<Key>, BrokerId>,
    clock: u64,
    pub(crate) changes: Vec<Dependency>,
}

impl Ledger {
    /// None if nobody has asked for it yet.
    pub(crate) fn get(&self, broker: BrokerId, id: &EntityId) -> Option<(&Arc<EntityId>, Option<&Sighting>)> {
        self.pictures.get(&broker)?.slots.get_key_value(id).map(|(id, slot)| (id, slot.sighting.as_ref()))
    }

    pub(crate) fn want(&mut self, broker: Broker, id: Arc<EntityId>, is_urgent: bool, round_at: Timestamp) {
        self.clock += 1;
        let picture = self.pictures.entry(broker.id).or_insert_with(|| Picture::new(broker, round_at));
        if picture.slots.contains_key(&id) {
            return;
        }
        picture.slots.insert(id.clone(), Slot { sighting: None, stamp: self.clock });
        match picture.told_outage() {
            Some(failure) => picture.see(&id, Err(failure), &mut self.changes),
            None => picture.mark_unread(id, is_urgent),
        }
        self.alarms.insert((Timestamp::MIN, picture.broker.id));
    }

    pub(crate) fn forget(&mut self, broker: BrokerId, id: &EntityId) {
        if let Some(picture) = self.pictures.get_mut(&broker) {
            picture.slots.remove(id);
            picture.unread.remove(id);
            picture.urgent.remove(id);
            self.alarms.insert((Timestamp::MIN, broker));
        }
    }

    pub fn next_alarm(&self) -> Option<Timestamp> {
        self.alarms.first().map(|(time, _)| *time)
    }

    /// The reads that are due, and the objects whose turn it is to make a change.
    pub(crate) fn tend(&mut self, now: Timestamp) -> (Vec<Survey>, Vec<Arc<Key>>) {
        let mut surveys = Vec::new();
        let mut keys = Vec::new();
        while self.next_alarm().is_some_and(|time| time <= now) {
            let Some(picture) = self.alarms.pop_first().and_then(|(_, broker)| self.pictures.get_mut(&broker)) else {
                continue;
            };
            let broker = picture.broker.id;
            if picture.slots.is_empty() {
                self.pictures.remove(&broker);
                continue;
            }
            if picture.changing < MAX_CHANGES && picture.called.is_none() {
                picture.called = picture.line.pop_front();
                self.called.extend(picture.called.clone().map(|key| (key, broker)));
                keys.extend(picture.called.clone());
            }
            self.clock += 2;
            surveys.extend(picture.look(self.clock - 1).into_iter().chain(picture.list(self.clock, now)));
            let times = [Some(picture.next_round), picture.gathered_at].into_iter().flatten();
            self.alarms.extend(times.filter(|time| *time > now).map(|time| (time, broker)));
        }
        (surveys, keys)
    }

    /// To be called for each object that is planned, so that the next in line gets its turn.
    pub(crate) fn note_plan(&mut self, key: &Key) {
        if let Some(picture) = self.called.remove(key).and_then(|broker| self.pictures.get_mut(&broker)) {
            picture.called = None;
            self.alarms.insert((Timestamp::MIN, picture.broker.id));
        }
    }

    pub(crate) fn surveyed(&mut self, survey: Survey, listings: Vec<Listing>, now: Timestamp, period: SignedDuration) {
        let Some(picture) = self.pictures.get_mut(&survey.broker.id) else { return };
        let is_own = |stamp: &mut u64| *stamp == survey.begun;
        let is_round = match (picture.listing.take_if(is_own), picture.looking.take_if(is_own)) {
            (None, None) => return,
            (listing, _) => listing.is_some() && picture.is_round,
        };
        self.alarms.insert((Timestamp::MIN, survey.broker.id));
        for (query, listing) in survey.queries.iter().zip(listings) {
            if let Err(failure @ Failure::Unreachable(_)) = listing {
                return picture.fail(failure, now, &mut self.changes);
            }
            let mut found = listing.map(HashMap::<_, _>::from_iter);
            for id in picture.concerned(query, survey.begun) {
                let sighting = found.as_mut().map(|found| found.remove(&*id)).map_err(|failure| failure.clone());
                picture.see(&id, sighting, &mut self.changes);
            }
        }
        if is_round {
            picture.last_round = now;
            picture.next_round = picture.next_round.min(now + period);
            // What was first asked for during this round has been told of the outage too.
            if picture.outage.take().is_some() {
                let failed =
                    picture.slots.iter().filter(|(_, it)| matches!(it.sighting, Some(Err(Failure::Unreachable(_)))));
                picture.unread.extend(failed.map(|(id, _)| id.clone()));
            }
        }
    }

    /// Returns false if the broker has enough to do. The object is then woken when its turn has come.
    pub(crate) fn begin(&mut self, broker: BrokerId, id: &EntityId, key: &Arc<Key>, is_urgent: bool) -> bool {
        let Some(picture) = self.pictures.get_mut(&broker) else { return false };
        if picture.changing >= MAX_CHANGES {
            if is_urgent {
                picture.line.push_front(key.clone())
            } else {
                picture.line.push_back(key.clone())
            }
            return false;
        }
        picture.changing += 1;
        picture.slots.get_mut(id).into_iter().for_each(|slot| *slot = Slot { sighting: None, stamp: CHANGING });
        true
    }

    /// How many objects wait for their turn to make a change.
    pub(crate) fn backlog(&self, broker: BrokerId) -> usize {
        self.pictures.get(&broker).map_or(0, |picture| picture.line.len())
    }

    /// `has_side_effects` brings the next round forward.
    pub(crate) fn end(&mut self, broker: BrokerId, id: &EntityId, sighting: Sighting, has_side_effects: bool) {
        let Some(picture) = self.pictures.get_mut(&broker) else { return };
        self.clock += 1;
        self.alarms.insert((Timestamp::MIN, broker));
        picture.changing = picture.changing.saturating_sub(1);
        if has_side_effects {
            picture.next_round = picture.next_round.min(picture.last_round + BETWEEN_ROUNDS);
        }
        let Some(id) = picture.slots.get_key_value(id).map(|(id, _)| id.clone()) else { return };
        picture.slots.insert(id.clone(), Slot { sighting: None, stamp: self.clock });
        match (sighting, picture.told_outage()) {
            (Ok(held), _) => picture.see(&id, Ok(held), &mut self.changes),
            (Err(_), Some(failure)) => picture.see(&id, Err(failure), &mut self.changes),
            (Err(_), None) => picture.mark_unread(id, true),
        }
    }
}

impl Picture {
    fn new(broker: Broker, next_round: Timestamp) -> Self {
        let (slots, unread, urgent, line) = Default::default();
        Self {
            broker,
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
            line,
            called: None,
        }
    }

    fn told_outage(&self) -> Option<Failure> {
        self.outage.as_ref().filter(|(failures, _)| *failures >= FAILURES_TOLD).map(|(_, failure)| failure.clone())
    }

    fn mark_unread(&mut self, id: Arc<EntityId>, is_urgent: bool) {
        self.urgent.extend(is_urgent.then(|| id.clone()));
        self.unread.insert(id);
    }

    fn see(&mut self, id: &Arc<EntityId>, sighting: Sighting, changes: &mut Vec<Dependency>) {
        self.unread.remove(id);
        self.urgent.remove(id);
        if let Some(slot) = self.slots.get_mut(id).filter(|slot| slot.sighting.as_ref() != Some(&sighting)) {
            slot.sighting = Some(sighting);
            changes.push(Dependency::Entity(self.broker.id, id.clone()));
        }
    }

    /// The slots for which a read that began then is the latest news.
    fn concerned(&mut self, query: &Query, begun: u64) -> Vec<Arc<EntityId>> {
        let slots = match query {
            Query::All(kind) => self.slots.range_mut(EntityId::new(*kind, "", "")..),
            Query::One(id) => self.slots.range_mut::<EntityId, _>(&**id..=&**id),
        };
        let own = slots.take_while(|(id, _)| !matches!(query, Query::All(kind) if id.kind != *kind));
        let stamp = |(id, slot): (&Arc<EntityId>, &mut Slot)| {
            slot.stamp = begun;
            id.clone()
        };
        own.filter(|(_, slot)| slot.stamp < begun).map(stamp).collect()
    }

    fn fail(&mut self, failure: Failure, now: Timestamp, changes: &mut Vec<Dependency>) {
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

    fn look(&mut self, begun: u64) -> Option<Survey> {
        let ids = if self.unread.len() <= MAX_SINGLE_READS { &self.unread } else { &self.urgent };
        if ids.is_empty() || self.looking.is_some() || self.outage.is_some() {
            return None;
        }
        self.looking = Some(begun);
        let queries = ids.iter().take(MAX_SINGLE_READS).cloned().map(Query::One).collect();
        Some(Survey { broker: self.broker.clone(), queries, begun })
    }

    fn list(&mut self, begun: u64, now: Timestamp) -> Option<Survey> {
        if self.listing.is_some() {
            return None;
        }
        let has_many_unread = self.unread.len() > MAX_SINGLE_READS && self.outage.is_none();
        self.gathered_at = has_many_unread.then(|| self.gathered_at.unwrap_or(now + GATHERING));
        self.is_round = self.next_round <= now;
        let kinds: BTreeSet<EntityKind> = if self.is_round {
            self.next_round = Timestamp::MAX;
            self.slots.keys().map(|id| id.kind).collect()
        } else if self.gathered_at.is_some_and(|time| time <= now) {
            self.unread.iter().map(|id| id.kind).collect()
        } else {
            return None;
        };
        self.listing = Some(begun);
        self.gathered_at = None;
        Some(Survey { broker: self.broker.clone(), queries: kinds.into_iter().map(Query::All).collect(), begun })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::{Connection, Entity};

    const PERIOD: SignedDuration = SignedDuration::from_secs(20);

    fn at(seconds: i64) -> Timestamp {
        Timestamp::from_second(1_000 + seconds).unwrap()
    }

    fn queue(number: usize) -> Arc<EntityId> {
        Arc::new(EntityId::new(EntityKind::Queue, "/", &number.to_string()))
    }

    /// A ledger that has found so many queues absent, and whose next round is due at 20.
    fn ledger(queues: usize) -> (Ledger, Broker) {
        let mut ledger = Ledger::default();
        let broker = Broker::from(Connection::default());
        (0..queues).for_each(|number| ledger.want(broker.clone(), queue(number), false, at(20)));
        for survey in [0, 1].into_iter().flat_map(|time| ledger.tend(at(time)).0).collect::<Vec<_>>() {
            let listings = vec![Ok(Vec::new()); survey.queries.len()];
            ledger.surveyed(survey, listings, at(1), PERIOD);
        }
        (ledger, broker)
    }

    #[test]
    fn a_list_that_began_before_a_change_does_not_undo_it() {
        let (mut ledger, broker) = ledger(1);
        let round = ledger.tend(at(20)).0.pop().unwrap();
        assert!(ledger.begin(broker.id, &queue(0), &Arc::new(Key::new(crate::Kind::Queue, "n", "a")), false));
        ledger.end(broker.id, &queue(0), Ok(Some(Entity::Binding)), false);
        ledger.surveyed(round, vec![Ok(Vec::new())], at(21), PERIOD);
        assert!(ledger.get(broker.id, &queue(0)).unwrap().1 == Some(&Ok(Some(Entity::Binding))));
    }

    #[test]
    fn many_things_are_read_in_one_list_and_a_new_one_does_not_wait_for_it() {
        let (mut ledger, broker) = ledger(1_000);
        assert!(matches!(ledger.tend(at(20)).0[0].queries[..], [Query::All(EntityKind::Queue)]));
        ledger.want(broker, queue(1_000), true, at(40));
        assert!(matches!(&ledger.tend(at(20)).0[0].queries[..], [Query::One(id)] if *id == queue(1_000)));
    }

    #[test]
    fn one_failed_read_wakes_nobody_and_a_second_wakes_all() {
        let (mut ledger, _) = ledger(100);
        let mut woken_at = |time| {
            ledger.changes.clear();
            let round = ledger.tend(at(time)).0.pop().unwrap();
            ledger.surveyed(round, vec![Err(Failure::Unreachable("refused".into()))], at(time), PERIOD);
            ledger.changes.len()
        };
        assert_eq!([20, 21, 23].map(&mut woken_at), [0, 100, 0]);
    }
}
