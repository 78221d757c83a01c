//! The loop without its input and output, as the operator and the simulator both run it.

use std::{collections::HashMap, sync::Arc};

use ashlar_api::keys::label;
use ashlar_kinds::Key;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{
    Answer, CallId, Context, Dependency, Document, History, Input, Plan, Priority, Refusal, Registry, Settings, Source,
    Store, Verb, Watched, WorkQueue, Write, Written, back_off,
    digest::digest,
    external::{External, Failure, LastFailure, Listing, Mutation, MutationResult, Poll},
};

/// With so many in line, an Event for each change to a broker would delay them, and be read by nobody.
const EVENT_BACKLOG_LIMIT: usize = 100;

#[derive(Default)]
struct Memory {
    history: History,
    generation: Option<i64>,
    /// It has had its turn among the unbuilt.
    is_admitted: bool,
}

pub struct Reconciler {
    pub store: Store,
    pub queue: WorkQueue,
    registry: &'static Registry,
    settings: Settings,
    memories: HashMap<Arc<Key>, Memory>,
}

impl Reconciler {
    pub fn new(registry: &'static Registry, settings: Settings) -> Self {
        Self { store: registry.store(), registry, queue: WorkQueue::default(), settings, memories: HashMap::new() }
    }

    fn needs_reconcile(&self, key: &Key) -> bool {
        let registration = self.registry.get(key.kind);
        self.settings.controllers.contains(&registration.family)
            && (registration.needs_reconcile)(&self.store, key, &self.settings)
    }

    /// Wakes whoever the store's latest changes concern.
    pub fn notice_changes(&mut self) {
        for change in self.store.take_changes() {
            self.queue.wake_readers(&change);
            if let Dependency::Object(key) = change
                && (self.memories.contains_key(&key) || self.needs_reconcile(&key))
            {
                let registration = self.registry.get(key.kind);
                let object = self.store.object(&key);
                let instance = object.map_or("", |object| object.label(label::INSTANCE));
                if !instance.is_empty() && !registration.is_bulk {
                    self.queue.set_instance(&key, instance);
                }
                let is_known = self.memories.contains_key(&key);
                let priority = object.map_or(Priority::Prompt, |object| (registration.priority)(object, is_known));
                self.queue.wake_as(&key, priority);
            }
        }
    }

    /// The reads of external servers that are due. Each must end with [`Self::polled`].
    pub fn polls<E: External>(&mut self, now: Timestamp) -> Vec<Poll<E>> {
        let Some(cache) = self.store.external.get_mut::<E>() else { return Vec::new() };
        let (polls, admitted) = cache.tick(now);
        admitted.into_iter().for_each(|key| self.queue.wake_first(key));
        polls
    }

    /// Takes the answers to a poll's queries, in their order.
    pub fn polled<E: External>(&mut self, poll: Poll<E>, listings: Vec<Listing<E>>, now: Timestamp) {
        self.store.external.entry::<E>().polled(poll, listings, now, self.settings.poll_period);
    }

    /// Plans an object that the schedule gave out. If the plan has objects to fetch, the rest of it is void. If it has
    /// those or writes, the object is not planned again before [`WorkQueue::finish`]; if it has a mutation, not
    /// before [`Self::mutated`].
    pub fn plan(
        &mut self,
        key: &Arc<Key>,
        now: Timestamp,
        entropy: [u8; 32],
        answers: HashMap<CallId, Answer>,
    ) -> Plan {
        self.store.tick();
        self.store.external.note_reconcile(key);
        let registration = self.registry.get(key.kind);
        if !self.needs_reconcile(key) {
            self.set_reads(key, &Plan::default());
            self.memories.remove(key);
            self.queue.forget(key);
            return Plan::default();
        }
        let priority = self.queue.priority(key);
        if !registration.is_bulk {
            self.queue.set_priority(key, Priority::Prompt);
        }
        let Memory { history, generation, is_admitted } = self.memories.entry(key.clone()).or_default();
        let current = self.store.object(key).and_then(|object| object.metadata().generation);
        let is_edited = std::mem::replace(generation, current) != current;
        history.writes.retain(|(written, _), result| match result {
            Written::Accepted { version, .. } => self.store.version(written) == Some(*version),
            // A new spec may be the cure, so it is tried at once.
            Written::Refused { .. } => !is_edited,
        });
        history.last_failure.take_if(|_| is_edited);
        history.calls = answers;
        let input = Input { settings: &self.settings, now, entropy, history };
        let mut ctx = Context::new(&self.store, &input, registration.named_after);
        (registration.reconcile)(&mut ctx, key);
        let mut plan = ctx.finish();
        *is_admitted |= priority == Priority::Unbuilt;
        // One that has an obstacle goes ahead, so that it says why at once.
        if !*is_admitted
            && !plan.has_obstacle
            && plan.unfetched.is_empty()
            && !plan.writes.is_empty()
            && self.store.object(key).is_some_and(|object| (registration.is_unbuilt)(&self.store, object))
        {
            plan.writes.clear();
            self.queue.wake_as(key, Priority::Unbuilt);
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
            history.first_seen = std::mem::take(&mut plan.first_seen);
            self.set_reads(key, &plan);
            let external = &mut self.store.external;
            let is_urgent = priority != Priority::Routine;
            for subscribe in plan.unpolled.drain(..) {
                subscribe(external, is_urgent, now + self.settings.poll_period);
            }
            plan.mutation.take_if(|mutation| !plan.writes.is_empty() || !external.begin(mutation, key, is_urgent));
            if let Some(mutation) = &mut plan.mutation
                && self.queue.backlog()[0] + external.backlog(mutation.server) >= EVENT_BACKLOG_LIMIT
            {
                mutation.event.take_if(|event| !event.warning);
            }
        }
        if plan.unfetched.is_empty() && plan.writes.is_empty() && plan.mutation.is_none() {
            plan.wake_at.into_iter().for_each(|time| self.queue.wake_at(key, time));
        } else {
            self.queue.begin(key, now);
        }
        plan
    }

    fn set_reads(&mut self, key: &Arc<Key>, plan: &Plan) {
        let is_held = |read: &Dependency| match read {
            Dependency::Object(key) => self.store.source(key) == Some(Source::Foreign),
            read => matches!(read, Dependency::External(..)),
        };
        for unread in self.queue.readers.set(key, &plan.reads, is_held) {
            match unread {
                Dependency::Object(unread) => self.store.reduce_to_outline(&unread),
                Dependency::External(server, id) => self.store.external.forget(server, &id),
                _ => {}
            }
        }
    }

    /// Takes the result of the mutation that `owner`'s plan asked for.
    pub fn mutated<E: External>(
        &mut self,
        owner: &Arc<Key>,
        mutation: Mutation<E>,
        result: MutationResult<E>,
        now: Timestamp,
    ) {
        let Mutation { server, change, .. } = mutation;
        let failure = result.failure(&change);
        let last_failure = &mut self.memories.entry(owner.clone()).or_default().history.last_failure;
        let digest = digest(&change);
        let attempts =
            last_failure.take().filter(|last| last.digest == digest).map_or(1, |last| last.attempts.saturating_add(1));
        let may_be_stale = match &failure {
            // The cause of a first refusal may be that the cache is behind.
            Some(failure) => attempts == 1 && !matches!(failure, Failure::Guarded(_)),
            None => E::has_side_effects(&change),
        };
        let retry_at = now + back_off(SignedDuration::from_millis(500), attempts);
        *last_failure =
            failure.map(|failure| Box::new(LastFailure { server: server.id, digest, failure, attempts, retry_at }));
        self.store.external.entry::<E>().end(server.id, change.id(), result.observation, may_be_stale);
        self.queue.finish(owner);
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
        let written = match result.and_then(|answer| if write.verb == Verb::DryRun { unmade() } else { Ok(answer) }) {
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
                let watched = self.registry.get(write.key.kind).cache.watched;
                if stale && watched == Watched::OnlyOurs && is_unwatched {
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
