//! The loop without its input and output, as the operator and the simulator both run it.

use std::{collections::HashMap, sync::Arc};

use ashlar_api::{keys::label, topology::EntityKind};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{
    Answer, Authority, CallId, Dependency, Document, History, Input, Key, Kind, Plan, Schedule, Setback, Settings,
    Source, Store, Verb, Write, Written,
    broker::{Change, Errand, Failure, Listing, Receipt, Survey},
    digest::digest,
    needs_plan, ranking,
    schedule::Rank,
};

const LONGEST_PAUSE: SignedDuration = SignedDuration::from_secs(15);
/// After so many failures in a row, which take about two minutes, the pause is twice as long.
const LASTING_FAILURES: u32 = 12;
/// With so many in line, an Event for each change to a broker would delay them, and be read by nobody.
const CROWD: usize = 100;

/// The pause after so many failures in a row.
pub fn back_off(first: SignedDuration, failures: u32) -> SignedDuration {
    let longest = if failures > LASTING_FAILURES { LONGEST_PAUSE * 2 } else { LONGEST_PAUSE };
    longest.min(first * (1 << failures.saturating_sub(1).min(16)))
}

#[derive(Clone, Debug)]
pub struct Refusal {
    pub message: String,
    /// The request was made from a picture that is out of date.
    pub stale: bool,
}

#[derive(Default)]
struct Memory {
    history: History,
    generation: Option<i64>,
    /// It has had its turn among the unbuilt.
    is_admitted: bool,
}

pub struct Reconciler {
    pub store: Store,
    pub schedule: Schedule,
    settings: Settings,
    memories: HashMap<Arc<Key>, Memory>,
}

impl Reconciler {
    pub fn new(settings: Settings) -> Self {
        let mut schedule = Schedule::default();
        schedule.wake(&Authority::key(&settings.namespace));
        Self { store: Store::default(), schedule, settings, memories: HashMap::new() }
    }

    /// Wakes whoever the store's latest changes concern.
    pub fn notice_changes(&mut self) {
        for change in self.store.take_changes() {
            self.schedule.wake_readers(&change);
            if let Dependency::Object(key) = change
                && (self.memories.contains_key(&key) || needs_plan(&self.store, &key, &self.settings))
            {
                let cluster = self.store.object(&key).map_or("", |object| object.label(label::INSTANCE));
                if !cluster.is_empty() && !key.kind.is_topology() {
                    self.schedule.set_cluster(&key, cluster);
                }
                self.schedule.wake_as(&key, ranking::of(&self.store, &key, self.memories.contains_key(&key)));
            }
        }
    }

    /// The reads of brokers that are due. Each is to end with [`Self::surveyed`].
    pub fn surveys(&mut self, now: Timestamp) -> Vec<Survey> {
        let (surveys, called) = self.store.ledger.tend(now);
        called.into_iter().for_each(|key| self.schedule.wake_first(key));
        surveys
    }

    pub fn surveyed(&mut self, survey: Survey, listings: Vec<Listing>, now: Timestamp) {
        self.store.ledger.surveyed(survey, listings, now, self.settings.broker_period);
    }

    /// Plans an object that the schedule gave out. If the plan has objects to fetch, the rest of it is void. If it has
    /// those or writes, the object is not planned again before [`Schedule::finish`]; if it has an errand, not
    /// before [`Self::returned`].
    pub fn plan(
        &mut self,
        key: &Arc<Key>,
        now: Timestamp,
        entropy: [u8; 32],
        answers: HashMap<CallId, Answer>,
    ) -> Plan {
        self.store.tick();
        self.store.ledger.note_plan(key);
        if !needs_plan(&self.store, key, &self.settings) {
            self.set_reads(key, &mut Plan::default());
            self.memories.remove(key);
            self.schedule.forget(key);
            return Plan::default();
        }
        let rank = self.schedule.rank(key);
        if !key.kind.is_topology() {
            self.schedule.set_rank(key, Rank::Prompt);
        }
        let Memory { history, generation, is_admitted } = self.memories.entry(key.clone()).or_default();
        let current = self.store.object(key).and_then(|object| object.metadata().generation);
        let is_edited = std::mem::replace(generation, current) != current;
        history.writes.retain(|(written, _), result| match result {
            Written::Accepted { version, .. } => self.store.version(written) == Some(*version),
            // A new spec may be the cure, so it is tried at once.
            Written::Refused { .. } => !is_edited,
        });
        history.setback.take_if(|_| is_edited);
        history.calls = answers;
        let mut plan = crate::plan(&self.store, key, &Input { settings: &self.settings, now, entropy, history });
        *is_admitted |= rank == Rank::Unbuilt;
        // One that has an obstacle goes ahead, so that it says why at once.
        if !*is_admitted
            && !plan.has_obstacle
            && plan.unfetched.is_empty()
            && !plan.writes.is_empty()
            && ranking::is_unbuilt(&self.store, key)
        {
            plan.writes.clear();
            self.schedule.wake_as(key, Rank::Unbuilt);
        }
        // Otherwise what the last whole plan read stays, or two objects that are read in turn would evict each other.
        if plan.unfetched.is_empty() {
            history.writes.retain(|(written, verb), result| match result {
                Written::Refused { retry_at, .. } if *retry_at <= now => {
                    plan.writes.iter().any(|write| (&write.key, &write.verb) == (written, verb))
                }
                Written::Refused { .. } => true,
                Written::Accepted { .. } => {
                    !plan.writes.is_empty() || plan.spared.iter().any(|(key, spared)| (key, spared) == (written, verb))
                }
            });
            history.writes.shrink_to_fit();
            history.asked = plan.calls.iter().map(|(id, _)| id.clone()).collect();
            history.sightings = std::mem::take(&mut plan.sightings);
            self.set_reads(key, &mut plan);
            let ledger = &mut self.store.ledger;
            let is_urgent = rank != Rank::Routine;
            for (broker, id) in plan.unseen.drain(..) {
                ledger.want(broker, id, is_urgent, now + self.settings.broker_period);
            }
            plan.errand.take_if(|errand| {
                !plan.writes.is_empty() || !ledger.begin(errand.broker.id, errand.change.id(), key, is_urgent)
            });
            if let Some(errand) = &mut plan.errand {
                let is_crowded = self.schedule.backlog()[0] + ledger.backlog(errand.broker.id) >= CROWD;
                errand.event.take_if(|event| is_crowded && !event.warning);
            }
        }
        if plan.unfetched.is_empty() && plan.writes.is_empty() && plan.errand.is_none() {
            plan.wake_at.into_iter().for_each(|time| self.schedule.wake_at(key, time));
        } else {
            self.schedule.begin(key, now);
        }
        plan
    }

    fn set_reads(&mut self, key: &Arc<Key>, plan: &mut Plan) {
        let is_held = |read: &Dependency| match read {
            Dependency::Object(key) => self.store.source(key) == Some(Source::Foreign),
            read => matches!(read, Dependency::Entity(..)),
        };
        for unread in self.schedule.readers.set(key, std::mem::take(&mut plan.reads), is_held) {
            match unread {
                Dependency::Object(unread) => self.store.reduce_to_outline(&unread),
                Dependency::Entity(broker, id) => self.store.ledger.forget(broker, &id),
                _ => {}
            }
        }
    }

    pub fn returned(
        &mut self,
        owner: &Arc<Key>,
        Errand { broker, change, .. }: Errand,
        receipt: Receipt,
        now: Timestamp,
    ) {
        let failure = receipt.shortfall(&change);
        let setback = &mut self.memories.entry(owner.clone()).or_default().history.setback;
        let digest = digest(&change);
        let attempts =
            setback.take().filter(|last| last.digest == digest).map_or(1, |last| last.attempts.saturating_add(1));
        // A first refusal may mean that the picture is stale, and the broker drops what depends on a deleted thing.
        let has_side_effects = match (&failure, &change) {
            (Some(failure), _) => attempts == 1 && !matches!(failure, Failure::Guarded(_)),
            // A new vhost comes with exchanges.
            (None, Change::Put(id, _)) => id.kind == EntityKind::Vhost,
            (None, Change::Delete(id, _)) => {
                matches!(id.kind, EntityKind::Vhost | EntityKind::User | EntityKind::Exchange | EntityKind::Queue)
            }
        };
        let retry_at = now + back_off(SignedDuration::from_millis(500), attempts);
        *setback = failure.map(|failure| Box::new(Setback { broker: broker.id, digest, failure, attempts, retry_at }));
        self.store.ledger.end(broker.id, change.id(), receipt.sighting, has_side_effects);
        self.schedule.finish(owner);
    }

    pub fn remember(&mut self, owner: Arc<Key>, write: Write, result: Result<Value, Refusal>, now: Timestamp) {
        self.remember_document(owner, write, result.map(|answer| Document::of(&answer)), now);
    }

    /// The answer to a write goes into the store at once, so the next pass need not wait for the watch.
    pub fn remember_document(
        &mut self,
        owner: Arc<Key>,
        write: Write,
        result: Result<Document, Refusal>,
        now: Timestamp,
    ) {
        let writes = &mut self.memories.entry(owner).or_default().history.writes;
        let slot = (write.key.clone(), write.verb);
        let unmade = || Err(Refusal { message: "it was a dry run".into(), stale: true });
        let written = match result.and_then(|answer| if write.verb == Verb::Rehearse { unmade() } else { Ok(answer) }) {
            Ok(answer) => {
                let is_last = if answer.is_terminating { answer.is_free } else { write.verb == Verb::Delete };
                if is_last {
                    let uid = write.body["preconditions"]["uid"].as_str().unwrap_or(&answer.uid);
                    self.store.remove_object(write.key, uid, answer.version);
                } else {
                    self.store.put_document(write.key.kind, &answer);
                }
                Written::Accepted { digest: write.digest, version: answer.version }
            }
            Err(Refusal { message, stale }) => {
                let is_unwatched = write.verb == Verb::Create || self.store.source(&write.key) == Some(Source::Foreign);
                if stale && write.key.kind == Kind::Pod && is_unwatched {
                    self.store.fetch_when_read(write.key);
                }
                let attempts = match writes.get(&slot) {
                    Some(Written::Refused { attempts, .. }) => attempts.saturating_add(1),
                    _ => 1,
                };
                let first_pause = SignedDuration::from_millis(if stale { 30 } else { 500 });
                Written::Refused { message, stale, attempts, retry_at: now + back_off(first_pause, attempts) }
            }
        };
        writes.insert(slot, written);
    }
}
