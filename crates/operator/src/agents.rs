//! The connections to agents that plans ask for, and the calls that are made over them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use ashlar_planner::{Agent, Answer, CallId, Key, Link, Store, back_off};
use ashlar_protocol::{Call, Configuration, Handler, Outcome, Report, ToAgent};
use jiff::{SignedDuration, Timestamp};
use tokio::sync::mpsc::UnboundedSender;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    inbox::{AgentEvent, Inbox, Origin},
    kbagent,
    link::Dialer,
    log::Reconcile,
};

/// The delay after an agent has answered `NotYet` this many times. An action may wait for days, so the delay grows.
fn not_yet_delay(answers: u32) -> SignedDuration {
    SignedDuration::from_millis(500) * (1 + answers / 20).min(10).cast_signed()
}

struct Connection {
    link: Link,
    serial: u64,
    outbox: Option<UnboundedSender<ToAgent>>,
    /// The last configuration that was queued on this connection. No call goes out before the first, because it would
    /// run without its vars.
    sent_configuration: Option<Arc<Configuration>>,
    _task: AbortOnDropHandle<()>,
}

enum Progress {
    DueAt(Timestamp),
    Sent,
    Succeeded,
}

/// A call that a plan asks for.
struct Pending {
    caller: Reconcile,
    progress: Progress,
    /// The call stays open after it has succeeded, and the agent answers it again when the outcome changes.
    is_declaration: bool,
    failures: u32,
    /// How often the agent has answered `NotYet`.
    postponements: u32,
    answer: Option<Answer>,
}

pub struct Agents {
    dialer: Dialer,
    inbox: Inbox,
    /// By pod UID.
    connections: HashMap<String, Connection>,
    /// By pod UID, and then by the calling object and the call's id.
    calls: HashMap<String, HashMap<(Arc<Key>, String), Pending>>,
    /// The UIDs of the pods that each object wants a connection to.
    linked_by: HashMap<Arc<Key>, HashSet<String>>,
    /// The calls that each object asks for.
    called_by: HashMap<Arc<Key>, HashSet<CallId>>,
    /// Numbers connections and changes of role.
    counter: u64,
}

impl Agents {
    pub fn new(dialer: Dialer, inbox: Inbox) -> Self {
        Self {
            dialer,
            inbox,
            connections: HashMap::new(),
            calls: HashMap::new(),
            linked_by: HashMap::new(),
            called_by: HashMap::new(),
            counter: 0,
        }
    }

    /// Keeps exactly these connections for `owner`. Returns the objects whose calls can now be sent.
    pub fn set_links(&mut self, store: &mut Store, owner: &Arc<Key>, links: Vec<Link>) -> Vec<Arc<Key>> {
        let wanted = links.iter().map(|link| link.pod_uid.clone()).collect();
        for pod_uid in replace(&mut self.linked_by, owner, wanted) {
            self.connections.remove(&pod_uid);
            store.set_agent(&pod_uid, None);
        }
        let mut callers = Vec::new();
        for link in links {
            let pod_uid = link.pod_uid.clone();
            let is_same = |current: &Link| current.address == link.address && current.container_id == link.container_id;
            match self.connections.get_mut(&pod_uid).filter(|connection| is_same(&connection.link)) {
                Some(connection) => connection.link = link,
                None => self.connect(store, link),
            }
            callers.extend(self.configure(&pod_uid));
        }
        callers
    }

    fn connect(&mut self, store: &mut Store, link: Link) {
        self.counter += 1;
        let origin = Origin { pod_uid: link.pod_uid.clone(), serial: self.counter };
        let address = link.address;
        let inbox = self.inbox.clone();
        let task = if link.is_kbagent {
            tokio::spawn(kbagent::stay_connected(origin, address, inbox))
        } else {
            tokio::spawn(self.dialer.clone().stay_connected(origin, address, link.identity.clone(), inbox))
        };
        store.set_agent(&link.pod_uid, Some(disconnected(String::new(), Timestamp::now())));
        let _task = AbortOnDropHandle::new(task);
        let connection = Connection { link, serial: self.counter, outbox: None, sent_configuration: None, _task };
        self.connections.insert(connection.link.pod_uid.clone(), connection);
    }

    /// Sends the configuration if it has changed. The first one on a connection makes every unfinished call due again,
    /// and the objects that asked for those calls are returned.
    fn configure(&mut self, pod_uid: &str) -> Vec<Arc<Key>> {
        let Some(Connection { link, outbox: Some(outbox), sent_configuration, .. }) = self.connections.get_mut(pod_uid)
        else {
            return Vec::new();
        };
        let Some(wanted) = link.configuration.as_ref().filter(|wanted| sent_configuration.as_ref() != Some(wanted))
        else {
            return Vec::new();
        };
        let _ = outbox.send(ToAgent::Configure(Box::new(Configuration::clone(wanted))));
        let is_first = sent_configuration.replace(wanted.clone()).is_none();
        let calls = self.calls.get_mut(pod_uid).into_iter().flat_map(|calls| calls.values_mut());
        let unfinished = calls.filter(|pending| is_first && !matches!(pending.progress, Progress::Succeeded));
        let make_due = |pending: &mut Pending| {
            pending.progress = Progress::DueAt(Timestamp::MIN);
            pending.caller.key.clone()
        };
        unfinished.map(make_due).collect()
    }

    /// Keeps exactly these calls going for the reconciled object. Returns when the next one is due.
    pub fn set_calls(&mut self, caller: &Reconcile, calls: Vec<(CallId, Call)>, now: Timestamp) -> Option<Timestamp> {
        let wanted = calls.iter().map(|(id, _)| id.clone()).collect();
        for CallId { pod_uid, id } in replace(&mut self.called_by, &caller.key, wanted) {
            let Some(calls) = self.calls.get_mut(&pod_uid) else { continue };
            if calls.remove(&(caller.key.clone(), id.clone())).is_some_and(|pending| pending.is_declaration)
                && let Some(outbox) = self.connections.get(&pod_uid).and_then(|connection| connection.outbox.as_ref())
            {
                let _ = outbox.send(ToAgent::Withdraw { id });
            }
            if calls.is_empty() {
                self.calls.remove(&pod_uid);
            }
        }
        let mut times = Vec::new();
        for (CallId { pod_uid, id }, call) in calls {
            let connection =
                self.connections.get(&pod_uid).filter(|connection| connection.sent_configuration.is_some());
            let new = || Pending {
                caller: caller.clone(),
                progress: Progress::DueAt(now),
                is_declaration: matches!(call.action.handler, Handler::Declare(_)),
                failures: 0,
                postponements: 0,
                answer: None,
            };
            let pending = self.calls.entry(pod_uid).or_default().entry((caller.key.clone(), id)).or_insert_with(new);
            match (&pending.progress, connection.and_then(|connection| connection.outbox.as_ref())) {
                (Progress::DueAt(time), _) if *time > now => times.push(*time),
                (Progress::DueAt(_), Some(outbox)) => {
                    pending.progress = Progress::Sent;
                    pending.caller = caller.clone();
                    let _ = outbox.send(ToAgent::Call(Box::new(call)));
                }
                _ => {}
            }
        }
        times.into_iter().min()
    }

    /// The latest answer to each of an object's calls.
    pub fn answers(&self, caller: &Arc<Key>) -> HashMap<CallId, Answer> {
        let answer = |id: &CallId| self.calls.get(&id.pod_uid)?.get(&(caller.clone(), id.id.clone()))?.answer.clone();
        self.called_by.get(caller).into_iter().flatten().filter_map(|id| Some((id.clone(), answer(id)?))).collect()
    }

    /// Applies an event of a connection. Returns the objects whose calls it concerns.
    pub fn handle(&mut self, store: &mut Store, origin: &Origin, event: AgentEvent) -> Vec<Arc<Key>> {
        let pod_uid = &origin.pod_uid;
        let connection = self.connections.get_mut(pod_uid).filter(|connection| connection.serial == origin.serial);
        let (Some(connection), Some(mut agent)) = (connection, store.agent(pod_uid).cloned()) else {
            return Vec::new();
        };
        match event {
            AgentEvent::Connected(outbox) => {
                connection.outbox = Some(outbox);
                return self.configure(pod_uid);
            }
            AgentEvent::Finished(id, outcome) => return self.finish(pod_uid, &id, &outcome),
            AgentEvent::Reported(report) => {
                let role = |report: &Report| report.role.clone().map(|result| result.stdout);
                if agent.report.as_ref().is_some_and(|old| role(old) != role(&report)) {
                    self.counter += 1;
                    agent.claim = self.counter;
                }
                agent.report = Some(report);
                agent.error = String::new();
            }
            AgentEvent::MissingCapability(capability) => agent.missing_capability = capability,
            AgentEvent::Lost(error) => {
                connection.outbox = None;
                connection.sent_configuration = None;
                let silent_since = if agent.report.is_some() { Timestamp::now() } else { agent.silent_since };
                agent = disconnected(error, silent_since);
            }
        }
        store.set_agent(pod_uid, Some(agent));
        Vec::new()
    }

    fn finish(&mut self, pod_uid: &str, id: &str, outcome: &Outcome) -> Vec<Arc<Key>> {
        let now = Timestamp::now();
        let mut callers = Vec::new();
        for (_, pending) in self.calls.get_mut(pod_uid).into_iter().flatten().filter(|((_, own), _)| own == id) {
            let name = id.rsplit_once('-').map_or(id, |(name, _)| name);
            pending.progress = match outcome {
                Outcome::Succeeded(_) if pending.is_declaration => Progress::Sent,
                Outcome::Succeeded(_) => {
                    pending.caller.info(format_args!("{name} succeeded"));
                    Progress::Succeeded
                }
                Outcome::NotYet(_) => {
                    pending.postponements = pending.postponements.saturating_add(1);
                    Progress::DueAt(now + not_yet_delay(pending.postponements))
                }
                Outcome::Failed(cause) => {
                    pending.caller.warn(format_args!("{name} failed: {cause}"));
                    pending.failures = pending.failures.saturating_add(1);
                    Progress::DueAt(now + back_off(SignedDuration::from_secs(1), pending.failures))
                }
            };
            pending.answer = Some(Answer { outcome: outcome.clone(), at: now });
            callers.push(pending.caller.key.clone());
        }
        callers
    }
}

fn disconnected(error: String, silent_since: Timestamp) -> Agent {
    Agent { report: None, missing_capability: None, error, silent_since, claim: 0 }
}
/// Records what `owner` wants now. Returns what it no longer wants.
fn replace<T: Eq + std::hash::Hash>(
    all: &mut HashMap<Arc<Key>, HashSet<T>>,
    owner: &Arc<Key>,
    wanted: HashSet<T>,
) -> Vec<T> {
    let dropped = all.remove(owner).into_iter().flatten().filter(|old| !wanted.contains(old)).collect();
    if !wanted.is_empty() {
        all.insert(owner.clone(), wanted);
    }
    dropped
}
