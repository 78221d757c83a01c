//! The agents that plans ask for: their connections, and the calls that are made over them.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use ashlar_planner::{Agent, Answer, CallId, Key, Link, Store, back_off};
use ashlar_protocol::{Call, Configuration, Outcome, Report, ToAgent};
use jiff::{SignedDuration, Timestamp};
use tokio::sync::mpsc::UnboundedSender;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    controller::Inbox,
    kbagent,
    link::{Dialer, News, Origin},
    log::Reconcile,
};

/// The pause after an agent has answered that it is too early. An action may wait for days, so the pause grows.
fn ask_again(answers: u32) -> SignedDuration {
    SignedDuration::from_millis(500) * (1 + answers / 20).min(10).cast_signed()
}

struct Connection {
    link: Link,
    serial: u64,
    outbox: Option<UnboundedSender<ToAgent>>,
    /// What this connection has been told. No call goes out before, or it would run without its vars.
    told: Option<Arc<Configuration>>,
    _task: AbortOnDropHandle<()>,
}

enum Progress {
    DueAt(Timestamp),
    Sent,
    Succeeded,
}

struct Pending {
    asker: Reconcile,
    progress: Progress,
    failures: u32,
    /// How often the agent has answered that it is too early.
    postponements: u32,
    answer: Option<Answer>,
}

pub struct Agents {
    dialer: Dialer,
    inbox: Inbox,
    /// By the pod's UID, as are the calls.
    connections: HashMap<String, Connection>,
    calls: HashMap<String, HashMap<(Arc<Key>, String), Pending>>,
    linked_by: HashMap<Arc<Key>, HashSet<String>>,
    called_by: HashMap<Arc<Key>, HashSet<CallId>>,
    /// Numbers connections and claims to a role.
    counter: u64,
}

impl Agents {
    pub fn new(dialer: Dialer, inbox: Inbox) -> Self {
        let (connections, calls, linked_by, called_by) = Default::default();
        Self { dialer, inbox, connections, calls, linked_by, called_by, counter: 0 }
    }

    /// Keeps exactly these connections for `owner`. Returns those who may now send a call.
    pub fn set_links(&mut self, store: &mut Store, owner: &Arc<Key>, links: Vec<Link>) -> Vec<Arc<Key>> {
        let wanted = links.iter().map(|link| link.pod_uid.clone()).collect();
        for pod_uid in replace(&mut self.linked_by, owner, wanted) {
            self.connections.remove(&pod_uid);
            store.set_agent(&pod_uid, None);
        }
        let mut askers = Vec::new();
        for link in links {
            let pod_uid = link.pod_uid.clone();
            let is_same = |held: &Link| (held.address, &held.container_id) == (link.address, &link.container_id);
            match self.connections.get_mut(&pod_uid).filter(|held| is_same(&held.link)) {
                Some(connection) => connection.link = link,
                None => self.connect(store, link),
            }
            askers.extend(self.configure(&pod_uid));
        }
        askers
    }

    fn connect(&mut self, store: &mut Store, link: Link) {
        self.counter += 1;
        let origin = Origin { pod_uid: link.pod_uid.clone(), serial: self.counter };
        let address = link.address;
        let inbox = self.inbox.clone();
        let _task = AbortOnDropHandle::new(match link.is_kbagent {
            true => tokio::spawn(kbagent::stay_connected(origin, address, inbox)),
            false => tokio::spawn(self.dialer.clone().stay_connected(origin, address, link.identity.clone(), inbox)),
        });
        let agent = Agent { report: None, error: String::new(), silent_since: Timestamp::now(), claim: 0 };
        store.set_agent(&link.pod_uid, Some(agent));
        let connection = Connection { link, serial: self.counter, outbox: None, told: None, _task };
        self.connections.insert(connection.link.pod_uid.clone(), connection);
    }

    /// Sends the configuration if it is new. The first on a connection makes every unfinished call due again.
    fn configure(&mut self, pod_uid: &str) -> Vec<Arc<Key>> {
        let Some(Connection { link, outbox: Some(outbox), told, .. }) = self.connections.get_mut(pod_uid) else {
            return Vec::new();
        };
        let Some(wanted) = link.configuration.as_ref().filter(|wanted| told.as_ref() != Some(wanted)) else {
            return Vec::new();
        };
        let _ = outbox.send(ToAgent::Configure(Box::new(Configuration::clone(wanted))));
        let is_first = told.replace(wanted.clone()).is_none();
        let calls = self.calls.get_mut(pod_uid).into_iter().flat_map(|calls| calls.values_mut());
        let unfinished = calls.filter(|pending| is_first && !matches!(pending.progress, Progress::Succeeded));
        let make_due = |pending: &mut Pending| {
            pending.progress = Progress::DueAt(Timestamp::MIN);
            pending.asker.key.clone()
        };
        unfinished.map(make_due).collect()
    }

    /// Keeps exactly these calls going for the reconcile's object. Returns when one is next due.
    pub fn set_calls(&mut self, asker: &Reconcile, calls: Vec<(CallId, Call)>, now: Timestamp) -> Option<Timestamp> {
        let wanted = calls.iter().map(|(id, _)| id.clone()).collect();
        for CallId { pod_uid, id } in replace(&mut self.called_by, &asker.key, wanted) {
            let calls = self.calls.get_mut(&pod_uid);
            if calls.is_some_and(|calls| calls.remove(&(asker.key.clone(), id)).is_some() && calls.is_empty()) {
                self.calls.remove(&pod_uid);
            }
        }
        let mut times = Vec::new();
        for (CallId { pod_uid, id }, call) in calls {
            let connection = self.connections.get(&pod_uid).filter(|connection| connection.told.is_some());
            let new = || Pending {
                asker: asker.clone(),
                progress: Progress::DueAt(now),
                failures: 0,
                postponements: 0,
                answer: None,
            };
            let pending = self.calls.entry(pod_uid).or_default().entry((asker.key.clone(), id)).or_insert_with(new);
            match (&pending.progress, connection.and_then(|connection| connection.outbox.as_ref())) {
                (Progress::DueAt(time), _) if *time > now => times.push(*time),
                (Progress::DueAt(_), Some(outbox)) => {
                    pending.progress = Progress::Sent;
                    pending.asker = asker.clone();
                    let _ = outbox.send(ToAgent::Call(Box::new(call)));
                }
                _ => {}
            }
        }
        times.into_iter().min()
    }

    pub fn answers(&self, asker: &Arc<Key>) -> HashMap<CallId, Answer> {
        let answer = |id: &CallId| self.calls.get(&id.pod_uid)?.get(&(asker.clone(), id.id.clone()))?.answer.clone();
        self.called_by.get(asker).into_iter().flatten().filter_map(|id| Some((id.clone(), answer(id)?))).collect()
    }

    /// Returns those whose calls the news concerns.
    pub fn hear(&mut self, store: &mut Store, origin: &Origin, news: News) -> Vec<Arc<Key>> {
        let pod_uid = &origin.pod_uid;
        let connection = self.connections.get_mut(pod_uid).filter(|connection| connection.serial == origin.serial);
        let (Some(connection), Some(mut agent)) = (connection, store.agent(pod_uid).cloned()) else {
            return Vec::new();
        };
        match news {
            News::Connected(outbox) => {
                connection.outbox = Some(outbox);
                return self.configure(pod_uid);
            }
            News::Finished(id, outcome) => return self.finish(pod_uid, &id, &outcome),
            News::Reported(report) => {
                let role = |report: &Report| report.role.clone().map(|result| result.stdout);
                if agent.report.as_ref().is_some_and(|old| role(old) != role(&report)) {
                    self.counter += 1;
                    agent.claim = self.counter;
                }
                agent.report = Some(report);
                agent.error = String::new();
            }
            News::Lost(error) => {
                connection.outbox = None;
                connection.told = None;
                let silent_since = if agent.report.is_some() { Timestamp::now() } else { agent.silent_since };
                agent = Agent { report: None, error, silent_since, claim: 0 };
            }
        }
        store.set_agent(pod_uid, Some(agent));
        Vec::new()
    }

    fn finish(&mut self, pod_uid: &str, id: &str, outcome: &Outcome) -> Vec<Arc<Key>> {
        let now = Timestamp::now();
        let mut askers = Vec::new();
        for (_, pending) in self.calls.get_mut(pod_uid).into_iter().flatten().filter(|((_, own), _)| own == id) {
            let name = id.rsplit_once('-').map_or(id, |(name, _)| name);
            pending.progress = match outcome {
                Outcome::Succeeded(_) => {
                    pending.asker.info(format_args!("{name} succeeded"));
                    Progress::Succeeded
                }
                Outcome::NotYet(_) => {
                    pending.postponements = pending.postponements.saturating_add(1);
                    Progress::DueAt(now + ask_again(pending.postponements))
                }
                Outcome::Failed(cause) => {
                    pending.asker.warn(format_args!("{name} failed: {cause}"));
                    pending.failures = pending.failures.saturating_add(1);
                    Progress::DueAt(now + back_off(SignedDuration::from_secs(1), pending.failures))
                }
            };
            pending.answer = Some(Answer { outcome: outcome.clone(), at: now });
            askers.push(pending.asker.key.clone());
        }
        askers
    }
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
