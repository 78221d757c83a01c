//! The reconcile loop without its input and output, as the operator and the model both run it.

use std::{collections::HashMap, sync::Arc};

use ashlar_api::keys::label;
use ashlar_kinds::Key;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{
    Answer, CallId, Context, Dependency, Document, History, Input, Plan, Priority, Refusal, RefusalCause, Registry,
    Settings, Source, Store, Verb, Watched, WorkQueue, Write, Written, back_off,
    digest::digest,
    external::{External, Failure, LastFailure, Listing, Mutation, MutationResult, Poll},
};

/// With this many objects queued, an Event for each change to an external server would delay them, and go unread.
const EVENT_BACKLOG_LIMIT: usize = 100;

/// What is kept of one object from one reconcile to the next.
#[derive(Default)]
struct ObjectState {
    history: History,
    generation: Option<i64>,
    /// The object has been taken from the queue at [`Priority::Unbuilt`], so its writes are no longer held back.
    is_admitted: bool,
}

/// Runs the registered controllers over one [`Store`]. It does no input or output, and reads no clock.
///
/// The caller repeats these steps:
///
/// 1. Put what the watches and agents report into `store`, and call [`Self::notice_changes`].
/// 2. Take a key from [`WorkQueue::next`], and call [`Self::plan`].
/// 3. Carry out the plan. Give each write's result to [`Self::record_write`], and then call [`WorkQueue::finish`].
///
/// External servers also need [`Self::polls`], [`Self::polled`] and [`Self::mutated`].
pub struct Reconciler {
    pub store: Store,
    pub queue: WorkQueue,
    registry: &'static Registry,
    settings: Settings,
    states: HashMap<Arc<Key>, ObjectState>,
}

impl Reconciler {
    pub fn new(registry: &'static Registry, settings: Settings) -> Self {
        Self { store: registry.store(), registry, queue: WorkQueue::default(), settings, states: HashMap::new() }
    }

    fn needs_reconcile(&self, key: &Key) -> bool {
        let registration = self.registry.get(key.kind);
        self.settings.controllers.contains(&registration.family)
            && (registration.needs_reconcile)(&self.store, key, &self.settings)
    }

    /// Queues each object that has changed since the last call, and each that has read something that has.
    pub fn notice_changes(&mut self) {
        for change in self.store.take_changes() {
            self.queue.wake_readers(&change);
            if let Dependency::Object(key) = change
                && (self.states.contains_key(&key) || self.needs_reconcile(&key))
            {
                let registration = self.registry.get(key.kind);
                let object = self.store.object(&key);
                let instance = object.map_or("", |object| object.label(label::INSTANCE));
                if !instance.is_empty() && !registration.is_bulk {
                    self.queue.set_instance(&key, instance);
                }
                let is_known = self.states.contains_key(&key);
                let priority = object.map_or(Priority::Prompt, |object| (registration.priority)(object, is_known));
                self.queue.wake_as(&key, priority);
            }
        }
    }

    /// The reads of external servers that are due. Each must end with [`Self::polled`].
    pub fn polls<E: External>(&mut self, now: Timestamp) -> Vec<Poll<E>> {
        let Some(cache) = self.store.external.get_mut::<E>() else { return Vec::new() };
        let (polls, admitted) = cache.tick(now);
        for key in admitted {
            self.queue.wake_first(key);
        }
        polls
    }

    /// Takes the answers to a poll's queries, in their order.
    pub fn polled<E: External>(&mut self, poll: Poll<E>, listings: Vec<Listing<E>>, now: Timestamp) {
        self.store.external.entry::<E>().polled(poll, listings, now, self.settings.poll_period);
    }

    /// Reconciles an object that [`WorkQueue::next`] has returned. `answers` are the latest outcomes of its calls.
    ///
    /// A plan with [`Plan::unfetched`] objects was made from incomplete input: fetch those, and ignore the rest of it.
    /// After such a plan, or one with writes, the object is not handed out again before [`WorkQueue::finish`]. After
    /// one with a mutation, it is not handed out before [`Self::mutated`].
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
            self.states.remove(key);
            self.queue.forget(key);
            return Plan::default();
        }
        let priority = self.queue.priority(key);
        if !registration.is_bulk {
            self.queue.set_priority(key, Priority::Prompt);
        }
        let ObjectState { history, generation, is_admitted } = self.states.entry(key.clone()).or_default();
        let current = self.store.object(key).and_then(|object| object.metadata().generation);
        let is_edited = std::mem::replace(generation, current) != current;
        history.writes.retain(|(written, _), result| match result {
            Written::Accepted { version, .. } => self.store.version(written) == Some(*version),
            // A new spec may remove the cause, so the write is tried again at once.
            Written::Refused { .. } => !is_edited,
        });
        history.last_failure.take_if(|_| is_edited);
        history.calls = answers;
        let input = Input { settings: &self.settings, now, entropy, history };
        let mut ctx = Context::new(&self.store, &input, registration.named_after);
        (registration.reconcile)(&mut ctx, key);
        let mut plan = ctx.finish();
        *is_admitted |= priority == Priority::Unbuilt;
        // An object that has an obstacle is not held back, so that its status names the obstacle at once.
        if !*is_admitted
            && !plan.has_obstacle
            && plan.unfetched.is_empty()
            && !plan.writes.is_empty()
            && self.store.object(key).is_some_and(|object| (registration.is_unbuilt)(&self.store, object))
        {
            plan.writes.clear();
            self.queue.wake_as(key, Priority::Unbuilt);
        }
        // An incomplete plan leaves the last dependencies in place. Otherwise two foreign objects that are read one
        // after the other would evict each other.
        if plan.unfetched.is_empty() {
            history.writes.retain(|(written, verb), result| match result {
                Written::Refused { retry_at, .. } if *retry_at <= now => {
                    plan.writes.iter().any(|write| (&write.key, &write.verb) == (written, verb))
                }
                Written::Refused { .. } => true,
                Written::Accepted { .. } => {
                    !plan.writes.is_empty()
                        || plan.skipped.iter().any(|(key, skipped)| (key, skipped) == (written, verb))
                }
            });
            history.writes.shrink_to_fit();
            history.requested_calls = plan.calls.iter().map(|(id, _)| id.clone()).collect();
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
            if let Some(time) = plan.wake_at {
                self.queue.wake_at(key, time);
            }
        } else {
            self.queue.begin(key, now);
        }
        plan
    }

    fn set_reads(&mut self, key: &Arc<Key>, plan: &Plan) {
        let is_retained = |read: &Dependency| match read {
            Dependency::Object(key) => self.store.source(key) == Some(Source::Foreign),
            read => matches!(read, Dependency::External(..)),
        };
        for unread in self.queue.readers.set(key, &plan.reads, is_retained) {
            match unread {
                Dependency::Object(unread) => self.store.drop_content(&unread),
                Dependency::External(server, id) => self.store.external.forget(server, &id),
                _ => {}
            }
        }
    }

    /// Records the result of the mutation that `owner`'s plan asked for, and queues `owner` again.
    pub fn mutated<E: External>(
        &mut self,
        owner: &Arc<Key>,
        mutation: Mutation<E>,
        result: MutationResult<E>,
        now: Timestamp,
    ) {
        let Mutation { server, change, .. } = mutation;
        let failure = result.failure(&change);
        let last_failure = &mut self.states.entry(owner.clone()).or_default().history.last_failure;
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

    /// As [`Self::record_write`], for an answer that is parsed already.
    pub fn record_write_json(&mut self, owner: Arc<Key>, write: Write, result: Result<Value, Refusal>, now: Timestamp) {
        self.record_write(owner, write, result.map(|answer| Document::of(&answer)), now);
    }

    /// Records the result of a write that `owner`'s plan asked for.
    ///
    /// The answer goes into the store at once, so the next reconcile need not wait for the watch.
    pub fn record_write(&mut self, owner: Arc<Key>, write: Write, result: Result<Document, Refusal>, now: Timestamp) {
        let writes = &mut self.states.entry(owner).or_default().history.writes;
        let slot = (write.key.clone(), write.verb);
        let result = match result {
            Ok(_) if write.verb == Verb::DryRun => Err(Refusal::new(RefusalCause::Stale, "it was a dry run")),
            result => result,
        };
        let written = match result {
            Ok(answer) => {
                let is_gone =
                    if answer.is_terminating { answer.is_deletable_at_once } else { write.verb == Verb::Delete };
                if is_gone {
                    let uid = write.body["preconditions"]["uid"].as_str().unwrap_or(&answer.uid);
                    self.store.remove_object(write.key, uid, answer.version);
                } else {
                    self.store.put_document(write.key.kind, &answer);
                }
                Written::Accepted { digest: write.digest, version: answer.version }
            }
            Err(refusal) => {
                let is_unwatched = write.verb == Verb::Create || self.store.source(&write.key) == Some(Source::Foreign);
                let watched = self.registry.get(write.key.kind).cache.watched;
                if refusal.is_stale() && watched == Watched::OnlyOurs && is_unwatched {
                    self.store.fetch_when_read(write.key);
                }
                let attempts = match writes.get(&slot) {
                    Some(Written::Refused { attempts, .. }) => attempts.saturating_add(1),
                    _ => 1,
                };
                let first_delay = SignedDuration::from_millis(if refusal.is_stale() { 30 } else { 500 });
                Written::Refused { refusal, attempts, retry_at: now + back_off(first_delay, attempts) }
            }
        };
        writes.insert(slot, written);
    }
}
