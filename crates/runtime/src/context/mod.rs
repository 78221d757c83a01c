//! One run of one planner: what it reads, and what it decides.

mod external;
mod ownership;
mod writes;

pub use self::{
    ownership::terminating,
    writes::{ALLOW_ESCALATION, ESCALATION_REFUSED, mark_removals},
};

use std::{any::Any, cell::RefCell, collections::HashSet};

use ashlar_api::{Reason, Wait};
use ashlar_kinds::{AnyObject, Key, Kind, Object};
use jiff::{SignedDuration, Timestamp};

use crate::{
    Agent, Dependency, Family, Group, Input, Plan, Scope, Settings, Store, WatchFailure, cache::Content, digest,
};

/// Status stays small and writable whatever an action or an API server had to say.
const MAX_WAITS: usize = 16;
const MAX_MESSAGE_CHARS: usize = 1000;

pub struct Context<'a> {
    store: &'a Store,
    pub input: &'a Input<'a>,
    /// See [`crate::Registration::named_after`].
    named_after: Kind,
    reads: RefCell<HashSet<Dependency>>,
    unfetched: RefCell<Vec<Key>>,
    pub plan: Plan,
    waits: Vec<Wait>,
    /// A write is about to be tried again, so the picture is not worth reporting.
    retrying: bool,
    /// How many of this pass's writes the API server has refused before.
    pub refusals: usize,
    /// Make what is missing, and leave what exists as it is.
    pub repair_only: bool,
    /// While this is set, nothing but status and role labels is written, and no agent is called.
    pub pause: Option<Wait>,
    /// The Component that waits are noted for.
    pub waiter: String,
}

impl<'a> Context<'a> {
    pub(crate) fn new(store: &'a Store, input: &'a Input<'a>, named_after: Kind) -> Self {
        Self {
            store,
            input,
            named_after,
            reads: RefCell::default(),
            unfetched: RefCell::default(),
            plan: Plan::default(),
            waits: Vec::new(),
            retrying: false,
            refusals: 0,
            repair_only: false,
            pause: None,
            waiter: String::new(),
        }
    }

    /// Why an object that exists cannot be read. A CRD's schema lets through a little that the types refuse.
    pub fn parse_error(&self, key: &Key) -> Option<&'a str> {
        match self.store.content(key)? {
            Content::Malformed(error) => Some(error),
            _ => None,
        }
    }

    pub(crate) fn finish(mut self) -> Plan {
        if self.pause.is_some() {
            self.plan.calls.clear();
        }
        self.plan.has_obstacle = self.waits.iter().any(|wait| wait.reason != Reason::Reconciling);
        self.unfetched.get_mut().sort();
        self.unfetched.get_mut().dedup();
        Plan { reads: self.reads.into_inner(), unfetched: self.unfetched.into_inner(), ..self.plan }
    }

    pub fn settings(&self) -> &'a Settings {
        self.input.settings
    }

    pub fn now(&self) -> Timestamp {
        self.input.now
    }

    /// Whether `seconds` have gone by since `start`. If not, the object is planned again when they have.
    pub fn has_elapsed(&mut self, start: Timestamp, seconds: i64) -> bool {
        let end = start.saturating_add(SignedDuration::from_secs(seconds)).unwrap_or(Timestamp::MAX);
        if end > self.now() {
            self.plan.wake_at = Some(self.plan.wake_at.map_or(end, |earlier| earlier.min(end)));
        }
        end <= self.now()
    }

    /// Since when every pass has seen this state. A new operator starts over.
    pub fn first_seen(&mut self, state: String) -> Timestamp {
        let since = self.input.history.first_seen.get(&state).copied().unwrap_or(self.now());
        self.plan.first_seen.insert(state, since);
        since
    }

    /// Secret bytes, different for each purpose and pass.
    pub fn random(&self, purpose: &str) -> [u8; 32] {
        digest::bytes(&(self.input.entropy, purpose))
    }

    fn record(&self, dependency: Dependency) {
        self.reads.borrow_mut().insert(dependency);
    }

    pub fn exists(&self, key: &Key) -> bool {
        self.record(Dependency::Object(key.clone()));
        self.store.content(key).is_some()
    }

    pub fn get_any(&self, key: &Key) -> Option<&'a dyn AnyObject> {
        if self.exists(key) && matches!(self.store.content(key), Some(Content::Outline)) {
            self.unfetched.borrow_mut().push(key.clone());
        }
        self.store.object(key)
    }

    pub fn get<T: Object>(&self, namespace: &str, name: &str) -> Option<&'a T> {
        (self.get_any(&Key::new(T::KIND, namespace, name))? as &dyn Any).downcast_ref()
    }

    pub fn require<T: Object>(&self, namespace: &str, name: &str) -> Result<&'a T, Wait> {
        self.get(namespace, name).ok_or_else(|| {
            let key = Key::new(T::KIND, namespace, name);
            match self.store.content(&key) {
                Some(Content::Malformed(error)) => key.invalid(format!("it cannot be read: {error}")),
                _ if key.kind.is_namespaced() && !self.sees(namespace) => key
                    .wait(Reason::MissingObject, "the operator does not watch its namespace")
                    .with_remedy(format!("Add {namespace} to the installation's watchNamespaces.")),
                _ => key.missing(),
            }
        })
    }

    fn sees(&self, namespace: &str) -> bool {
        let watched = &self.settings().watched_namespaces;
        watched.is_empty() || watched.contains(namespace)
    }

    /// In the order of their names.
    pub fn list_any(&self, kind: Kind, scope: &Scope) -> Vec<&'a dyn AnyObject> {
        let group = Group { kind, scope: scope.clone() };
        let objects = self.store.members(&group).filter_map(|key| self.store.object(key)).collect();
        self.record(Dependency::Group(group));
        objects
    }

    pub fn list<T: Object>(&self, scope: &Scope) -> Vec<&'a T> {
        self.list_any(T::KIND, scope).into_iter().filter_map(|object| (object as &dyn Any).downcast_ref()).collect()
    }

    /// For a reader of the object's [spec](crate::Cache::spec) alone, whom no other change wakes.
    pub fn get_spec<T: Object>(&self, namespace: &str, name: &str) -> Option<&'a T> {
        let key = Key::new(T::KIND, namespace, name);
        let object = self.store.get(&key);
        self.record(Dependency::Spec(key));
        object
    }

    /// As [`Self::get_spec`], for all objects in a scope.
    pub fn list_specs<T: Object>(&self, scope: Scope) -> Vec<&'a T> {
        let group = Group { kind: T::KIND, scope };
        let objects = self.store.members(&group).filter_map(|key| self.store.get(key)).collect();
        self.record(Dependency::Specs(group));
        objects
    }

    /// Wakes the reader only when objects come or go.
    pub fn names(&self, kind: Kind, scope: &Scope) -> impl Iterator<Item = &'a Key> + use<'a> {
        let group = Group { kind, scope: scope.clone() };
        let members = self.store.members(&group);
        self.record(Dependency::Names(group));
        members
    }

    pub fn agent(&self, pod_uid: &str) -> Option<&'a Agent> {
        self.record(Dependency::Agent(pod_uid.into()));
        self.store.agent(pod_uid)
    }

    pub fn watch_failure(&self, family: Family) -> Option<&'a WatchFailure> {
        self.record(Dependency::Watches);
        self.store.watch_failure[family as usize].as_ref()
    }

    /// Does not wake the reader for the object's other changes.
    pub fn is_paused(&self, key: &Key) -> bool {
        self.record(Dependency::Paused(key.clone()));
        self.store.is_paused(key)
    }

    pub fn wait(&mut self, wait: Wait) {
        self.waits.push(Wait { component: self.waiter.clone(), ..wait });
    }

    /// Notes the wait, if the result is one, and lets the planner go on with what does not need it.
    pub fn attempt<T>(&mut self, result: Result<T, Wait>) -> Option<T> {
        result.map_err(|wait| self.wait(wait)).ok()
    }

    /// The deepest causes first, and each once.
    pub fn waits(&self) -> Vec<Wait> {
        let mut all: Vec<&Wait> = self.waits.iter().collect();
        all.sort_by_key(|wait| wait.reason.info().depth);
        let mut shown: Vec<Wait> = Vec::new();
        for wait in all {
            let wait = Wait { message: shorten(&wait.message), ..wait.clone() };
            let is_cause_known = wait.reason == Reason::Reconciling && !shown.is_empty();
            let is_same = |other: &Wait| {
                (other.reason, &other.object, &other.message) == (wait.reason, &wait.object, &wait.message)
            };
            if !is_cause_known && !shown.iter().any(is_same) {
                shown.push(wait);
            }
            if shown.len() == MAX_WAITS {
                break;
            }
        }
        shown
    }
}

/// Keeps both ends: the start says what failed, and the end usually says why.
fn shorten(message: &str) -> String {
    let characters: Vec<char> = message.trim().chars().collect();
    if characters.len() <= MAX_MESSAGE_CHARS {
        return characters.into_iter().collect();
    }
    let head = MAX_MESSAGE_CHARS / 4;
    let tail = MAX_MESSAGE_CHARS - MAX_MESSAGE_CHARS / 4 - 1;
    characters[..head].iter().chain(&['…']).chain(&characters[characters.len() - tail..]).collect()
}
