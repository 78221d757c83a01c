//! The one task that owns the store, and runs the planners over it.

use std::{
    collections::HashMap,
    convert::Infallible,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use ashlar_planner::{
    Authority, Dependency, History, Input, Key, Plan, Settings, Source, Store, Verb, Write, Written, needs_plan,
};
use jiff::{SignedDuration, Timestamp};
use kube::Client;
use serde_json::Value;
use tokio::{sync::mpsc, task::JoinSet};

use crate::{
    agents::Agents,
    executor::{Executor, REQUEST_TIME, Refusal, back_off},
    link::{Dialer, News, Origin},
    log::Reconcile,
    schedule::Schedule,
    watch::{Change, Watch, Watches},
};

const INBOX_SIZE: usize = 256;
/// How many objects may have requests under way.
const MAX_BUSY: usize = 16;

/// Messages are handled in the order in which they were sent. A list therefore never removes an object whose creation
/// was answered after the list began.
pub enum Message {
    Changed(Watch, Change),
    Heard(Origin, News),
    /// Someone else's object, or that the one of this version is gone.
    Fetched(Key, u64, Option<Value>),
    Wrote(Arc<Key>, Box<Write>, Result<Value, Refusal>),
    Finished(Arc<Key>),
}

#[derive(Clone)]
pub struct Inbox(mpsc::Sender<Message>);

impl Inbox {
    pub async fn send(&self, message: Message) {
        // The senders end with the controller.
        let _ = self.0.send(message).await;
    }
}

#[derive(Default)]
struct Memory {
    history: History,
    generation: Option<i64>,
}

pub struct Controller {
    settings: Settings,
    store: Store,
    watches: Watches,
    schedule: Schedule,
    agents: Agents,
    memories: HashMap<Arc<Key>, Memory>,
    executor: Executor,
    busy: usize,
    messages: mpsc::Receiver<Message>,
    tasks: JoinSet<()>,
}

impl Controller {
    pub fn new(client: Client, settings: Settings, dialer: Dialer) -> Self {
        let (sender, messages) = mpsc::channel(INBOX_SIZE);
        let (inbox, mut tasks, mut schedule) = (Inbox(sender), JoinSet::new(), Schedule::default());
        let watches = Watches::start(&client, &inbox, &mut tasks);
        schedule.wake(&Authority::key(&settings.namespace));
        let (agents, executor) = (Agents::new(dialer, inbox.clone()), Executor { client, inbox });
        let (store, memories) = Default::default();
        Self { settings, store, watches, schedule, agents, memories, executor, busy: 0, messages, tasks }
    }

    /// Dropping the future ends all that it started.
    pub async fn run(mut self) -> Infallible {
        let mut chores = tokio::time::interval(4 * REQUEST_TIME);
        loop {
            for _ in 0..self.messages.len() {
                self.messages.try_recv().into_iter().for_each(|message| self.handle(message));
            }
            while self.tasks.try_join_next().is_some() {}
            self.wake_readers();
            let (now, may_plan) = (Timestamp::now(), self.watches.are_synced() && self.busy < MAX_BUSY);
            if let Some(key) = may_plan.then(|| self.schedule.next(now)).flatten() {
                self.reconcile(Reconcile::new(key), now);
                tokio::task::yield_now().await;
                continue;
            }
            let alarm = self.schedule.next_alarm().filter(|_| may_plan);
            let pause = alarm.map_or(Duration::MAX, |alarm| alarm.duration_since(now).unsigned_abs());
            tokio::select! {
                Some(message) = self.messages.recv() => self.handle(message),
                () = tokio::time::sleep(pause) => {}
                _ = chores.tick() => self.store.forget_old_deletions(),
            }
        }
    }

    fn wake_readers(&mut self) {
        for change in self.store.take_changes() {
            self.schedule.wake_readers(&change);
            if let Dependency::Object(key) = change
                && (self.memories.contains_key(&key) || needs_plan(&self.store, &key, &self.settings))
            {
                self.schedule.wake(&key);
            }
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Changed(watch, change) => self.watches.apply(&mut self.store, watch, change),
            Message::Heard(origin, news) => {
                self.agents.hear(&mut self.store, &origin, news).iter().for_each(|asker| self.schedule.wake(asker));
            }
            Message::Fetched(key, _, Some(object)) => self.store.put(key.kind, object),
            Message::Fetched(key, version, None) => self.store.remove(key, version, Source::Foreign),
            Message::Wrote(owner, write, result) => self.remember(owner, *write, result),
            Message::Finished(key) => {
                self.busy -= 1;
                self.schedule.finish(&key);
            }
        }
    }

    fn reconcile(&mut self, reconcile: Reconcile, now: Timestamp) {
        let key = reconcile.key.clone();
        let Some(mut plan) = self.plan(&key, now) else {
            reconcile.error(format_args!("the planner has crashed, which is a bug; it runs again in a minute"));
            return self.schedule.wake_at(&key, now + SignedDuration::from_mins(1));
        };
        let is_gone = !needs_plan(&self.store, &key, &self.settings);
        if is_gone {
            plan.reads.clear();
        }
        if !plan.unfetched.is_empty() {
            // What the last whole plan read stays, or two objects that are read in turn would evict each other.
            plan.unfetched.sort();
            plan.unfetched.dedup();
            let versioned = |key: Key| (key.clone(), self.store.version(&key).unwrap_or_default());
            let fetch = self.executor.clone().fetch(reconcile, plan.unfetched.into_iter().map(versioned).collect());
            return self.begin(&key, now, fetch);
        }
        for unread in self.schedule.set_reads(&key, plan.reads) {
            if let Dependency::Object(unread) = unread {
                self.store.reduce_to_outline(&unread);
            }
        }
        let askers = self.agents.set_links(&mut self.store, &key, plan.links);
        let next_call = self.agents.set_calls(&reconcile, plan.calls, now);
        if is_gone {
            self.memories.remove(&key);
            self.schedule.forget(&key);
        } else if plan.writes.is_empty() {
            plan.wake_at.into_iter().chain(next_call).for_each(|time| self.schedule.wake_at(&key, time));
        } else {
            let uid = self.store.object(&key).map(|object| object.uid().to_owned()).unwrap_or_default();
            self.begin(&key, now, self.executor.clone().write(reconcile, uid, plan.writes));
        }
        askers.iter().for_each(|asker| self.schedule.wake(asker));
    }

    fn plan(&mut self, key: &Arc<Key>, now: Timestamp) -> Option<Plan> {
        let Memory { history, generation } = self.memories.entry(key.clone()).or_default();
        let current = self.store.object(key).and_then(|object| object.metadata().generation);
        let is_edited = std::mem::replace(generation, current) != current;
        history.writes.retain(|(written, _), result| match result {
            Written::Accepted { version, .. } => self.store.version(written) == Some(*version),
            // A new spec may be the cure, so it is tried at once.
            Written::Refused { .. } => !is_edited,
        });
        history.calls = self.agents.answers(key);
        let input = Input { settings: &self.settings, now, entropy: crate::entropy(), history };
        let plan = catch_unwind(AssertUnwindSafe(|| ashlar_planner::plan(&self.store, key, &input))).ok()?;
        history.writes.retain(|(written, verb), result| match result {
            Written::Refused { retry_at, .. } if *retry_at <= now && plan.unfetched.is_empty() => {
                plan.writes.iter().any(|write| (&write.key, &write.verb) == (written, verb))
            }
            _ => true,
        });
        Some(plan)
    }

    fn begin(&mut self, key: &Arc<Key>, now: Timestamp, requests: impl Future<Output = ()> + Send + 'static) {
        self.busy += 1;
        self.schedule.begin(key, now);
        self.tasks.spawn(requests);
    }

    /// The answer to a write goes into the store at once, so the next pass need not wait for the watch.
    fn remember(&mut self, owner: Arc<Key>, write: Write, result: Result<Value, Refusal>) {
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
            Err(Refusal { message, stale, .. }) => {
                let attempts = match writes.get(&slot) {
                    Some(Written::Refused { attempts, .. }) => attempts.saturating_add(1),
                    _ => 1,
                };
                let first_pause = SignedDuration::from_millis(if stale { 30 } else { 500 });
                Written::Refused {
                    message,
                    stale,
                    attempts,
                    retry_at: Timestamp::now() + back_off(first_pause, attempts),
                }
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
