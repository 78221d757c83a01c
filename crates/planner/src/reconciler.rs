//! The loop without its input and output, as the operator and the simulator both run it.

use std::{collections::HashMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{
    Answer, Authority, CallId, Dependency, History, Input, Key, Plan, Schedule, Settings, Store, Verb, Write, Written,
    needs_plan,
};

const LONGEST_PAUSE: SignedDuration = SignedDuration::from_secs(15);

/// The pause after so many failures in a row.
pub fn back_off(first: SignedDuration, failures: u32) -> SignedDuration {
    LONGEST_PAUSE.min(first * (1 << failures.saturating_sub(1).min(16)))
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
                self.schedule.wake(&key);
            }
        }
    }

    /// Plans an object that the schedule gave out. If the plan has objects to fetch, the rest of it is void. If it has
    /// those or writes, the object is not planned again before [`Schedule::finish`].
    pub fn plan(
        &mut self,
        key: &Arc<Key>,
        now: Timestamp,
        entropy: [u8; 32],
        answers: HashMap<CallId, Answer>,
    ) -> Plan {
        if !needs_plan(&self.store, key, &self.settings) {
            self.set_reads(key, &mut Plan::default());
            self.memories.remove(key);
            self.schedule.forget(key);
            return Plan::default();
        }
        let Memory { history, generation } = self.memories.entry(key.clone()).or_default();
        let current = self.store.object(key).and_then(|object| object.metadata().generation);
        let is_edited = std::mem::replace(generation, current) != current;
        history.writes.retain(|(written, _), result| match result {
            Written::Accepted { version, .. } => self.store.version(written) == Some(*version),
            // A new spec may be the cure, so it is tried at once.
            Written::Refused { .. } => !is_edited,
        });
        history.calls = answers;
        let mut plan = crate::plan(&self.store, key, &Input { settings: &self.settings, now, entropy, history });
        // Otherwise what the last whole plan read stays, or two objects that are read in turn would evict each other.
        if plan.unfetched.is_empty() {
            history.writes.retain(|(written, verb), result| match result {
                Written::Refused { retry_at, .. } if *retry_at <= now => {
                    plan.writes.iter().any(|write| (&write.key, &write.verb) == (written, verb))
                }
                _ => true,
            });
            history.asked = plan.calls.iter().map(|(id, _)| id.clone()).collect();
            self.set_reads(key, &mut plan);
        }
        if plan.unfetched.is_empty() && plan.writes.is_empty() {
            plan.wake_at.into_iter().for_each(|time| self.schedule.wake_at(key, time));
        } else {
            self.schedule.begin(key, now);
        }
        plan
    }

    fn set_reads(&mut self, key: &Arc<Key>, plan: &mut Plan) {
        for unread in self.schedule.set_reads(key, std::mem::take(&mut plan.reads)) {
            if let Dependency::Object(unread) = unread {
                self.store.reduce_to_outline(&unread);
            }
        }
    }

    /// The answer to a write goes into the store at once, so the next pass need not wait for the watch.
    pub fn remember(&mut self, owner: Arc<Key>, write: Write, result: Result<Value, Refusal>, now: Timestamp) {
        let (writes, slot) =
            (&mut self.memories.entry(owner).or_default().history.writes, (write.key.clone(), write.verb));
        let written = match result {
            Ok(answer) => {
                let version =
                    answer["metadata"]["resourceVersion"].as_str().and_then(|it| it.parse().ok()).unwrap_or_default();
                if is_final(write.verb, &answer) {
                    let uid = write.body["preconditions"]["uid"].as_str().or(answer["metadata"]["uid"].as_str());
                    self.store.remove_object(write.key, uid.unwrap_or_default(), version);
                } else {
                    self.store.put(write.key.kind, answer);
                }
                Written::Accepted { digest: write.digest, version }
            }
            Err(Refusal { message, stale }) => {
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

/// Whether the answer to a write is the object's last.
fn is_final(verb: Verb, answer: &Value) -> bool {
    let metadata = &answer["metadata"];
    if metadata["deletionTimestamp"].is_null() {
        return verb == Verb::Delete;
    }
    metadata["finalizers"].as_array().is_none_or(Vec::is_empty)
        && metadata["deletionGracePeriodSeconds"].as_i64().unwrap_or(0) == 0
}
