//! The one task that owns the store, and runs the planners over it.

use std::{
    convert::Infallible,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use ashlar_planner::{
    Document, Key, Reconciler, Refusal, Settings, Source, Write,
    broker::{Listing, Mutation, MutationResult, Poll, RabbitMq},
    external::AnyMutation,
};
use jiff::{SignedDuration, Timestamp};
use kube::Client;
use tokio::{sync::mpsc, task::JoinSet};

use crate::{
    agents::Agents,
    executor::{Executor, REQUEST_TIME},
    link::{AgentEvent, Dialer, Origin},
    log::Reconcile,
    management::Clients,
    metrics::{Metrics, Recorder},
    watch::{Change, Watch, Watches},
};

const INBOX_SIZE: usize = 256;
/// How many objects may have requests to the API server under way. Each broker has a limit of its own.
const MAX_BUSY: usize = 16;

/// Messages are handled in the order in which they were sent. A list therefore never removes an object whose creation
/// was answered after the list began.
pub enum Message {
    Changed(Watch, Change),
    Heard(Origin, AgentEvent),
    /// Someone else's object, or that the one of this version is gone.
    Fetched(Key, u64, Option<Document>),
    Wrote(Arc<Key>, Box<Write>, Result<Document, Refusal>),
    Finished(Arc<Key>),
    Polled(Poll, Vec<Listing>),
    Mutated(Arc<Key>, Box<(Mutation, MutationResult)>),
}

#[derive(Clone)]
pub struct Inbox(pub mpsc::Sender<Message>);

impl Inbox {
    pub async fn send(&self, message: Message) {
        // The senders end with the controller.
        let _ = self.0.send(message).await;
    }
}

pub struct Controller {
    core: Reconciler,
    watches: Watches,
    agents: Agents,
    brokers: Clients,
    executor: Executor,
    recorder: Recorder,
    busy: usize,
    messages: mpsc::Receiver<Message>,
    tasks: JoinSet<()>,
}

impl Controller {
    pub fn new(client: Client, settings: Settings, dialer: Dialer, metrics: Metrics) -> Self {
        let (sender, messages) = mpsc::channel(INBOX_SIZE);
        let inbox = Inbox(sender);
        let mut tasks = JoinSet::new();
        let watches = Watches::start(&client, &settings, &inbox, &mut tasks);
        let agents = Agents::new(dialer, inbox.clone());
        let executor = Executor { client, inbox };
        let core = ashlar_planner::reconciler(settings);
        let recorder = Recorder::new(metrics);
        Self { core, watches, agents, brokers: Clients::default(), executor, recorder, busy: 0, messages, tasks }
    }

    /// Dropping the future ends all that it started.
    pub async fn run(mut self) -> Infallible {
        let mut chores = tokio::time::interval(4 * REQUEST_TIME);
        loop {
            for _ in 0..self.messages.len() {
                self.messages.try_recv().into_iter().for_each(|message| self.handle(message));
            }
            while self.tasks.try_join_next().is_some() {}
            self.core.notice_changes();
            self.recorder.set_backlog(self.core.queue.backlog(), self.busy);
            let now = Timestamp::now();
            let may_plan = self.watches.have_started() && self.busy < MAX_BUSY;
            for poll in self.core.polls::<RabbitMq>(now) {
                self.tasks.spawn(self.executor.clone().poll(self.brokers.get(&poll.server), poll));
            }
            if let Some(key) = may_plan.then(|| self.core.queue.next(now)).flatten() {
                self.reconcile(Reconcile::new(key), now);
                tokio::task::yield_now().await;
                continue;
            }
            let alarm = self
                .core
                .queue
                .next_alarm()
                .filter(|_| may_plan)
                .into_iter()
                .chain(self.core.store.external.next_alarm())
                .min();
            let pause = alarm.map_or(Duration::MAX, |alarm| alarm.duration_since(now).unsigned_abs());
            tokio::select! {
                Some(message) = self.messages.recv() => self.handle(message),
                () = tokio::time::sleep(pause) => {}
                _ = chores.tick() => {
                    self.core.store.forget_old_deletions();
                    self.brokers.forget_unused();
                }
            }
        }
    }

    fn handle(&mut self, message: Message) {
        let Reconciler { store, queue, .. } = &mut self.core;
        match message {
            Message::Changed(watch, change) => self.watches.apply(store, watch, change),
            Message::Heard(origin, event) => {
                self.agents.handle(store, &origin, event).iter().for_each(|asker| queue.wake(asker))
            }
            Message::Fetched(key, _, Some(object)) => store.put_document(key.kind, &object),
            Message::Fetched(key, version, None) => store.remove(key, version, Source::Foreign),
            Message::Wrote(owner, write, result) => {
                self.recorder.wrote(write.key.kind, result.is_ok());
                self.core.remember_document(owner, *write, result, Timestamp::now());
            }
            Message::Finished(key) => {
                self.busy -= 1;
                queue.finish(&key);
            }
            Message::Polled(poll, listings) => self.core.polled(poll, listings, Timestamp::now()),
            Message::Mutated(owner, trip) => self.core.mutated(&owner, trip.0, trip.1, Timestamp::now()),
        }
    }

    fn reconcile(&mut self, reconcile: Reconcile, now: Timestamp) {
        let key = reconcile.key.clone();
        self.recorder.update(&self.core.store, &key, now);
        let answers = self.agents.answers(&key);
        let began = Instant::now();
        let plan = catch_unwind(AssertUnwindSafe(|| self.core.plan(&key, now, crate::entropy(), answers)));
        let Reconciler { store, queue, .. } = &mut self.core;
        let Ok(plan) = plan else {
            reconcile.error(format_args!("the planner has crashed, which is a bug; it runs again in a minute"));
            return queue.wake_at(&key, now + SignedDuration::from_mins(1));
        };
        self.recorder.planned(&key, &plan, began.elapsed(), now);
        if !plan.unfetched.is_empty() {
            let versioned = |key: Key| (key.clone(), store.version(&key).unwrap_or_default());
            self.tasks
                .spawn(self.executor.clone().fetch(reconcile, plan.unfetched.into_iter().map(versioned).collect()));
            self.busy += 1;
            return;
        }
        self.agents.set_links(store, &key, plan.links).iter().for_each(|asker| queue.wake(asker));
        self.agents.set_calls(&reconcile, plan.calls, now).into_iter().for_each(|time| queue.wake_at(&key, time));
        let uid = || store.object(&key).map(|object| object.uid().to_owned()).unwrap_or_default();
        if let Some(Ok(mutation)) = plan.mutation.map(AnyMutation::downcast::<RabbitMq>) {
            self.tasks.spawn(self.executor.clone().mutate(
                self.brokers.get(&mutation.server),
                reconcile,
                uid(),
                mutation,
            ));
        } else if !plan.writes.is_empty() {
            self.tasks.spawn(self.executor.clone().write(reconcile, uid(), plan.writes));
            self.busy += 1;
        }
    }
}
