//! The operator's input and output, around its real loop.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use ashlar_api::keys::label;
use ashlar_planner::{
    Agent, Answer, CallId, Key, Kind, Reconciler, Refusal, Settings, Source, Verb, Watched, Write, broker::RabbitMq,
    external::AnyMutation, registry, vault,
};
use ashlar_protocol::{ACCESS_REVISION, Call, Configuration, Outcome};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{
    Change, Engines, JournalEntry, Server, Trace, Workers, brokers::BrokerRequest, cluster_queue::ClusterQueue, text,
};

/// How long after a failure a call is repeated.
const CALL_RETRY_DELAY: SignedDuration = SignedDuration::from_secs(1);

/// A call that an object's last plan has asked for.
struct PendingCall {
    id: CallId,
    call: Call,
    answer: Option<Answer>,
}

/// The real reconcile loop, with watches, writes and agent connections that a test can step one by one.
pub struct Operator {
    pub core: Reconciler,
    /// Records reads and writes if it is set, in a [fast](crate::World::fast) world.
    pub trace: Option<Trace>,
    /// How many times a controller has run.
    pub reconciles: usize,
    /// Only a fast world has one.
    pub(crate) cluster_queue: Option<ClusterQueue>,
    last_reconciled: Option<Arc<Key>>,
    /// The version up to which each kind's watch has read the server's log.
    cursors: HashMap<Kind, u64>,
    /// The writes that each plan has left to make.
    outbox: Vec<(Arc<Key>, VecDeque<Write>)>,
    pub(crate) broker_requests: VecDeque<BrokerRequest>,
    pub(crate) vault_polls: VecDeque<vault::Poll>,
    /// The UIDs of the pods that each set is connected to.
    links: BTreeMap<Arc<Key>, BTreeSet<String>>,
    /// By pod UID, what each agent has been told. Only a configured agent can be called.
    configured: HashMap<String, Arc<Configuration>>,
    calls: BTreeMap<Arc<Key>, Vec<PendingCall>>,
    /// The name of each pod, by its UID.
    pods: HashMap<String, Key>,
    /// A source of entropy, and of the order of role changes. No restarted operator repeats its values.
    counter: u64,
}

impl Operator {
    pub(crate) fn start(settings: Settings, server: &Server) -> Self {
        let cursors = Kind::ALL.iter().map(|kind| (*kind, server.version())).collect();
        let mut operator = Self {
            core: ashlar_planner::reconciler(settings),
            trace: None,
            reconciles: 0,
            cluster_queue: None,
            last_reconciled: None,
            cursors,
            outbox: Vec::new(),
            broker_requests: VecDeque::new(),
            vault_polls: VecDeque::new(),
            links: BTreeMap::new(),
            configured: HashMap::new(),
            calls: BTreeMap::new(),
            pods: HashMap::new(),
            counter: server.version() << 20,
        };
        server.all().for_each(|(key, object)| operator.cache(key, object));
        operator
    }

    fn cache(&mut self, key: &Key, object: &Value) {
        let version = text(&object["metadata"]["resourceVersion"]).parse().unwrap_or_default();
        if key.kind == Kind::Pod {
            self.pods.insert(text(&object["metadata"]["uid"]).into(), key.clone());
        }
        if self.core.store.version(key) == Some(version) {
            return;
        }
        match source(key, object) {
            Source::Managed => self.core.store.put(key.kind, self.as_cached(key, object.clone())),
            Source::Foreign if key.kind == Kind::Pod => {
                self.core.store.remove_from_watch(key.clone(), version, Source::Managed)
            }
            Source::Foreign => self.core.store.put_name(key.clone(), version),
        }
    }

    pub(crate) fn is_fast(&self) -> bool {
        self.cluster_queue.is_some()
    }

    /// A fast operator creates all pods of an InstanceSet together. The outcome is the same, with fewer reconciles.
    fn as_cached(&self, key: &Key, mut object: Value) -> Value {
        if self.is_fast()
            && key.kind == Kind::InstanceSet
            && let Some(Value::Object(spec)) = object.get_mut("spec")
        {
            spec.insert("podManagementPolicy".into(), "Parallel".into());
            spec.remove("parallelPodManagementConcurrency");
        }
        object
    }

    /// Lets one watch deliver up to `count` changes. With `skips` it acts like a new list, and skips all but each object's last.
    pub fn deliver(&mut self, kind: Kind, count: usize, skips: bool, server: &Server) {
        let start = self.cursors.get(&kind).copied().unwrap_or_default();
        let unread = server.changes_after(start).iter().filter(|change| change.key.kind == kind);
        let changes: Vec<&Change> = unread.take(count).collect();
        let end =
            if changes.len() < count { server.version() } else { changes.last().map_or(start, |last| last.version) };
        self.cursors.insert(kind, end);
        for (index, change) in changes.iter().enumerate() {
            if skips && changes[index + 1..].iter().any(|later| later.key == change.key) {
                continue;
            }
            self.receive(change);
        }
    }

    /// Brings every watch up to date. In a fast world, the server then forgets the changes.
    pub(crate) fn deliver_all(&mut self, server: &mut Server) {
        if !self.is_fast() {
            for kind in Kind::ALL {
                self.deliver(*kind, usize::MAX, false, server);
            }
            return;
        }
        for change in std::mem::take(&mut server.log) {
            let is_outdated = change.key.kind == Kind::Pod
                && !change.is_gone
                && server.get(&change.key).is_some_and(|pod| !std::ptr::eq(pod, &*change.object));
            if !is_outdated {
                self.receive(&change);
            }
        }
    }

    fn receive(&mut self, change: &Change) {
        if change.is_gone {
            self.core.store.remove(change.key.clone(), change.version, source(&change.key, &change.object));
        } else {
            self.cache(&change.key, &change.object);
        }
        if let Some(trace) = &mut self.trace {
            trace.record_change(&change.key, &self.core.store);
        }
    }

    fn next_due(&mut self, now: Timestamp) -> Option<Arc<Key>> {
        let Some(queue) = &mut self.cluster_queue else { return self.core.queue.next(now) };
        while let Some(key) = self.core.queue.next(now) {
            queue.push(key, &self.core.store);
        }
        queue.pop()
    }

    /// When the operator next has something to do, if nothing changes before.
    pub fn next_alarm(&self) -> Option<Timestamp> {
        self.core.queue.next_alarm().into_iter().chain(self.core.store.external.next_alarm()).min()
    }

    /// Plans the next object that is due. Returns whether there was one.
    pub fn plan(&mut self, server: &Server) -> bool {
        self.core.notice_changes();
        self.broker_requests
            .extend(self.core.polls::<RabbitMq>(server.now).into_iter().map(|poll| BrokerRequest::Poll(poll, None)));
        self.vault_polls.extend(self.core.polls(server.now));
        let Some(key) = self.next_due(server.now) else { return false };
        self.last_reconciled = Some(key.clone());
        self.reconciles += 1;
        self.counter += 1;
        let mut entropy = [0; 32];
        entropy[..8].copy_from_slice(&self.counter.to_le_bytes());
        let answered =
            self.calls.get(&key).into_iter().flatten().filter_map(|call| Some((call.id.clone(), call.answer.clone()?)));
        let plan = self.core.plan(&key, server.now, entropy, answered.collect());
        if let Some(trace) = &mut self.trace {
            trace.record_reads(&key, &plan.reads);
        }
        if !plan.unfetched.is_empty() {
            for wanted in plan.unfetched {
                match server.get(&wanted) {
                    Some(object) => self.core.store.put(wanted.kind, object.clone()),
                    None => self.core.store.remove(wanted, server.version(), Source::Foreign),
                }
            }
            self.core.queue.finish(&key);
            return true;
        }
        self.configured
            .extend(plan.links.iter().filter_map(|link| Some((link.pod_uid.clone(), link.configuration.clone()?))));
        let links: BTreeSet<String> = plan.links.into_iter().map(|link| link.pod_uid).collect();
        for dropped in self.links.remove(&key).unwrap_or_default().difference(&links) {
            self.configured.remove(dropped);
            self.core.store.set_agent(dropped, None);
        }
        if !links.is_empty() {
            self.links.insert(key.clone(), links);
        }

        let old = self.calls.remove(&key).unwrap_or_default();
        let keep_answer = |(id, call)| PendingCall {
            answer: old.iter().find(|old| old.id == id).and_then(|old| old.answer.clone()),
            id,
            call,
        };
        let calls: Vec<PendingCall> = plan.calls.into_iter().map(keep_answer).collect();
        calls
            .iter()
            .filter_map(PendingCall::retry_at)
            .filter(|time| *time > server.now)
            .for_each(|time| self.core.queue.wake_at(&key, time));
        if !calls.is_empty() {
            self.calls.insert(key.clone(), calls);
        }
        if let Some(Ok(mutation)) = plan.mutation.map(AnyMutation::downcast::<RabbitMq>) {
            self.broker_requests.push_back(BrokerRequest::Mutation(key.clone(), Box::new(mutation), None));
        }
        if !plan.writes.is_empty() {
            self.outbox.push((key, plan.writes.into()));
        }
        true
    }

    /// The write that [`crate::World::write`] would take.
    pub fn next_write(&self, index: usize) -> Option<&Write> {
        self.next_write_with_writer(index).map(|(_, write)| write)
    }

    /// The same write, after the object whose reconcile has planned it.
    pub(crate) fn next_write_with_writer(&self, index: usize) -> Option<(&Key, &Write)> {
        let (writer, writes) = self.outbox.get(index.checked_rem(self.outbox.len())?)?;
        Some((writer, writes.front()?))
    }

    pub(crate) fn write(
        &mut self,
        index: usize,
        is_answer_lost: bool,
        server: &mut Server,
        journal: &mut Vec<JournalEntry>,
    ) -> bool {
        let Some(index) = index.checked_rem(self.outbox.len()) else { return false };
        let (owner, writes) = &mut self.outbox[index];
        let owner = owner.clone();
        let Some(write) = writes.pop_front() else { return false };
        let is_last = writes.is_empty();
        let version = server.version();
        let is_new = server.get(&write.key).is_none();
        if let Some(trace) = &mut self.trace {
            trace.record_write(&owner, &write.key, is_new);
        }
        let mut result =
            server.execute(&write.key, write.verb, &write.body).map(|answer| self.as_cached(&write.key, answer));
        if server.version() != version && write.verb != Verb::Report {
            let remark = write.events.first().map(|event| event.message.clone()).unwrap_or_default();
            journal.push(JournalEntry::Wrote { key: write.key.clone(), verb: write.verb, is_new, remark });
        }
        if is_answer_lost {
            result = Err(Refusal::other("no answer in time"));
        }
        self.core.record_write_json(owner.clone(), write, result, server.now);
        if is_last {
            self.outbox.remove(index);
            self.core.queue.finish(&owner);
        }
        true
    }

    fn pod<'a>(&self, uid: &str, server: &'a Server) -> Option<(&Key, &'a Value)> {
        let key = self.pods.get(uid)?;
        server.get(key).filter(|pod| pod["metadata"]["uid"] == uid).map(|pod| (key, pod))
    }

    pub(crate) fn due_call(&self, index: usize, server: &Server) -> Option<(Key, Call)> {
        let is_due = |pending: &&PendingCall| {
            pending.answer.is_none() || pending.retry_at().is_some_and(|time| time <= server.now)
        };
        let due = self
            .calls
            .values()
            .flatten()
            .filter(is_due)
            .filter(|pending| self.configured.contains_key(&pending.id.pod_uid));
        let due = due.filter_map(|pending| Some((self.pod(&pending.id.pod_uid, server)?.0, &pending.call)));
        due.cycle().nth(index).map(|(key, call)| (key.clone(), call.clone()))
    }

    pub(crate) fn answer(&mut self, pod: &Key, call: &Call, outcome: Outcome, server: &Server) {
        for (owner, calls) in &mut self.calls {
            for pending in calls
                .iter_mut()
                .filter(|pending| pending.id.id == call.id && self.pods.get(&pending.id.pod_uid) == Some(pod))
            {
                pending.answer = Some(Answer { outcome: outcome.clone(), at: server.now });
                self.core.queue.wake(owner);
            }
        }
    }

    pub(crate) fn poll_agents(&mut self, engines: &mut Engines, workers: &mut Workers, server: &Server) {
        for owner in Vec::from_iter(self.links.keys().cloned()) {
            self.poll_agents_of(&owner, engines, workers, server);
        }
    }

    /// Polls only the agents of the object that was reconciled last.
    pub(crate) fn poll_latest_agents(&mut self, engines: &mut Engines, workers: &mut Workers, server: &Server) {
        if let Some(owner) = self.last_reconciled.take() {
            self.poll_agents_of(&owner, engines, workers, server);
        }
    }

    fn poll_agents_of(&mut self, owner: &Key, engines: &mut Engines, workers: &mut Workers, server: &Server) {
        for uid in self.links.get(owner).into_iter().flatten() {
            let configuration = self.configured.get(uid);
            let desired_role = configuration.and_then(|configuration| configuration.desired_role.as_ref());
            let report = self.pod(uid, server).map(|(key, pod)| {
                let mut report =
                    workers.report(server, key, pod).unwrap_or_else(|| engines.report(server, key, pod, desired_role));
                if report.revision >= ACCESS_REVISION {
                    report.access = configuration.and_then(|configuration| configuration.access.clone()).map(Box::new);
                }
                report
            });
            let old = self.core.store.agent(uid);
            if old.is_none_or(|old| old.report != report) {
                self.counter += 1;
                let is_change = old.is_some_and(|old| old.report.is_some()) && report.is_some();
                let claim = if is_change { self.counter } else { 0 };
                self.core.store.set_agent(
                    uid,
                    Some(Agent {
                        report,
                        missing_capability: None,
                        error: String::new(),
                        silent_since: server.now,
                        claim,
                    }),
                );
            }
        }
    }
}

impl PendingCall {
    fn retry_at(&self) -> Option<Timestamp> {
        self.answer
            .as_ref()
            .filter(|answer| !matches!(answer.outcome, Outcome::Succeeded(_)))
            .map(|answer| answer.at + CALL_RETRY_DELAY)
    }
}

fn source(key: &Key, object: &Value) -> Source {
    let is_managed = registry().get(key.kind).cache.watched == Watched::All
        || object["metadata"]["labels"][label::MANAGED_BY] == label::MANAGER;
    if is_managed { Source::Managed } else { Source::Foreign }
}
