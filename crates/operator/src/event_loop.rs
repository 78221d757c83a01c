//! The event loop: the one task that owns the store, and runs the controllers over it.

use std::{
    convert::Infallible,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::{Duration, Instant},
};

use ashlar_planner::{Key, Reconciler, Settings, Source, broker::RabbitMq, external::AnyMutation, vault::Vault};
use jiff::{SignedDuration, Timestamp};
use kube::Client;
use tokio::{sync::mpsc, task::JoinSet};

use crate::{
    agents::Agents,
    executor::{Executor, REQUEST_TIMEOUT},
    inbox::{Inbox, Message},
    link::Dialer,
    log::Reconcile,
    management::Clients,
    metrics::{Metrics, Recorder},
    vault::VaultReader,
    watch::Watches,
};

/// How many objects may have requests to the API server under way. Each broker has a limit of its own.
const MAX_BUSY: usize = 16;

pub struct EventLoop {
    reconciler: Reconciler,
    watches: Watches,
    agents: Agents,
    brokers: Clients,
    vault: Arc<VaultReader>,
    executor: Executor,
    recorder: Recorder,
    busy: usize,
    messages: mpsc::Receiver<Message>,
    tasks: JoinSet<()>,
}

impl EventLoop {
    pub fn new(client: Client, settings: Settings, dialer: Dialer, vault: VaultReader, metrics: Metrics) -> Self {
        let (inbox, messages) = Inbox::channel();
        let mut tasks = JoinSet::new();
        let watches = Watches::start(&client, &settings, &inbox, &mut tasks);
        let agents = Agents::new(dialer, inbox.clone());
        let executor = Executor { client, inbox };
        let reconciler = ashlar_planner::reconciler(settings);
        let recorder = Recorder::new(metrics);
        let brokers = Clients::default();
        Self { reconciler, watches, agents, brokers, vault: vault.into(), executor, recorder, busy: 0, messages, tasks }
    }

    /// Runs until the future is dropped, which ends every task that it started.
    pub async fn run(mut self) -> Infallible {
        let mut maintenance = tokio::time::interval(4 * REQUEST_TIMEOUT);
        loop {
            for _ in 0..self.messages.len() {
                if let Ok(message) = self.messages.try_recv() {
                    self.handle(message);
                }
            }
            while self.tasks.try_join_next().is_some() {}
            self.reconciler.notice_changes();
            self.recorder.set_backlog(self.reconciler.queue.backlog(), self.busy);
            let now = Timestamp::now();
            let may_reconcile = self.watches.have_started() && self.busy < MAX_BUSY;
            for poll in self.reconciler.polls::<RabbitMq>(now) {
                self.tasks.spawn(self.executor.clone().poll(self.brokers.get(&poll.server), poll));
            }
            for poll in self.reconciler.polls::<Vault>(now) {
                self.tasks.spawn(self.executor.clone().poll_vault(self.vault.clone(), poll));
            }
            if may_reconcile && let Some(key) = self.reconciler.queue.next(now) {
                self.reconcile(Reconcile::new(key), now);
                tokio::task::yield_now().await;
                continue;
            }
            let queue_alarm = self.reconciler.queue.next_alarm().filter(|_| may_reconcile);
            let alarm = queue_alarm.into_iter().chain(self.reconciler.store.external.next_alarm()).min();
            let pause = alarm.map_or(Duration::MAX, |alarm| alarm.duration_since(now).unsigned_abs());
            tokio::select! {
                Some(message) = self.messages.recv() => self.handle(message),
                () = tokio::time::sleep(pause) => {}
                _ = maintenance.tick() => {
                    self.reconciler.store.forget_old_deletions();
                    self.brokers.forget_unused();
                }
            }
        }
    }

    fn handle(&mut self, message: Message) {
        let Reconciler { store, queue, .. } = &mut self.reconciler;
        match message {
            Message::Changed(watch, change) => self.watches.apply(store, watch, change),
            Message::Heard(origin, event) => {
                self.agents.handle(store, &origin, event).iter().for_each(|asker| queue.wake(asker))
            }
            Message::Fetched(key, _, Some(object)) => store.put_document(key.kind, &object),
            Message::Fetched(key, version, None) => store.remove(key, version, Source::Foreign),
            Message::Wrote(owner, write, result) => {
                self.recorder.wrote(write.key.kind, result.is_ok());
                self.reconciler.record_write(owner, *write, result, Timestamp::now());
            }
            Message::Finished(key) => {
                self.busy -= 1;
                queue.finish(&key);
            }
            Message::Polled(poll, listings) => self.reconciler.polled(poll, listings, Timestamp::now()),
            Message::PolledVault(poll, listings) => self.reconciler.polled(poll, listings, Timestamp::now()),
            Message::Mutated(owner, mutated) => {
                let (mutation, result) = *mutated;
                self.reconciler.mutated(&owner, mutation, result, Timestamp::now());
            }
        }
    }

    fn reconcile(&mut self, reconcile: Reconcile, now: Timestamp) {
        let key = reconcile.key.clone();
        self.recorder.update(&self.reconciler.store, &key, now);
        let answers = self.agents.answers(&key);
        let began = Instant::now();
        let plan = catch_unwind(AssertUnwindSafe(|| self.reconciler.plan(&key, now, crate::entropy(), answers)));
        let Reconciler { store, queue, .. } = &mut self.reconciler;
        let Ok(plan) = plan else {
            reconcile.error(format_args!("the controller has crashed, which is a bug; it runs again in a minute"));
            return queue.wake_at(&key, now + SignedDuration::from_mins(1));
        };
        self.recorder.reconciled(&key, &plan, began.elapsed(), now);
        if !plan.unfetched.is_empty() {
            let versioned = |key: Key| (key.clone(), store.version(&key).unwrap_or_default());
            self.tasks
                .spawn(self.executor.clone().fetch(reconcile, plan.unfetched.into_iter().map(versioned).collect()));
            self.busy += 1;
            return;
        }
        self.agents.set_links(store, &key, plan.links).iter().for_each(|asker| queue.wake(asker));
        if let Some(time) = self.agents.set_calls(&reconcile, plan.calls, now) {
            queue.wake_at(&key, time);
        }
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
