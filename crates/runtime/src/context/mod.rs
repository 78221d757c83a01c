//! The context of one reconcile: what a controller reads, and what it decides.

mod external;
mod ownership;
mod writes;

pub use self::{ownership::terminating, writes::mark_removals};

use std::{any::Any, cell::RefCell, collections::HashSet};

use ashlar_api::{Reason, Wait};
use ashlar_kinds::{AnyObject, Key, Kind, Object};
use jiff::{SignedDuration, Timestamp};

use crate::{
    Agent, Dependency, Family, Group, Input, Plan, Scope, Settings, Store, WatchFailure, cache::Content, digest,
};

/// These limits keep a status small and writable, whatever an action or an API server had to say.
const MAX_WAITS: usize = 16;
const MAX_MESSAGE_CHARS: usize = 1000;

/// A controller's only access to the world, for one reconcile of one object.
///
/// All reads come from the [`Store`], which does not change during the reconcile. Each is recorded, whether it finds
/// something or not, and the object is reconciled again when its answer changes. Writes are only collected in the
/// [`Plan`], so a read never shows a write of the same reconcile.
pub struct Context<'a> {
    store: &'a Store,
    pub input: &'a Input<'a>,
    /// See [`crate::Registration::named_after`].
    named_after: Kind,
    reads: RefCell<HashSet<Dependency>>,
    unfetched: RefCell<Vec<Key>>,
    pub plan: Plan,
    waits: Vec<Wait>,
    /// A write has lost a race and is about to be retried, so the current state is not worth reporting.
    retrying: bool,
    /// How many of this reconcile's writes the API server has refused before.
    pub refusals: usize,
    /// While this is set, [`Self::ensure`] creates what is missing and leaves owned objects as they are.
    pub repair_only: bool,
    /// While this is set, nothing but status and role labels is written, and no agent is called.
    pub pause: Option<Wait>,
    /// The Component for which new waits are recorded.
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

    /// The time at which the reconcile began. It does not advance.
    pub fn now(&self) -> Timestamp {
        self.input.now
    }

    /// Whether `seconds` have gone by since `start`. If not, the object is reconciled again when they have.
    pub fn has_elapsed(&mut self, start: Timestamp, seconds: i64) -> bool {
        let end = start.saturating_add(SignedDuration::from_secs(seconds)).unwrap_or(Timestamp::MAX);
        if end > self.now() {
            self.plan.wake_at = Some(self.plan.wake_at.map_or(end, |earlier| earlier.min(end)));
        }
        end <= self.now()
    }

    /// When the object's reconciles began to name `state` without a gap. This dates a state that no object records.
    ///
    /// The time is held in memory, so it starts over when the operator restarts.
    pub fn first_seen(&mut self, state: String) -> Timestamp {
        let since = self.input.history.first_seen.get(&state).copied().unwrap_or(self.now());
        self.plan.first_seen.insert(state, since);
        since
    }

    /// Secret bytes, different for each purpose and each reconcile.
    pub fn random(&self, purpose: &str) -> [u8; 32] {
        digest::bytes(&(self.input.entropy, purpose))
    }

    fn record(&self, dependency: Dependency) {
        self.reads.borrow_mut().insert(dependency);
    }

    /// Whether the object exists, even if it is malformed. This fetches nothing.
    pub fn exists(&self, key: &Key) -> bool {
        self.record(Dependency::Object(key.clone()));
        self.store.content(key).is_some()
    }

    /// None if the object is absent or malformed.
    ///
    /// Also None for a foreign object that has not been fetched. The plan is then discarded, and the reconcile is
    /// repeated with the object, so a controller need not tell the cases apart.
    pub fn get_any(&self, key: &Key) -> Option<&'a dyn AnyObject> {
        if self.exists(key) && matches!(self.store.content(key), Some(Content::NameOnly)) {
            self.unfetched.borrow_mut().push(key.clone());
        }
        self.store.object(key)
    }

    /// As [`Self::get_any`], with the object's type. `namespace` is empty for a cluster-wide object.
    pub fn get<T: Object>(&self, namespace: &str, name: &str) -> Option<&'a T> {
        (self.get_any(&Key::new(T::KIND, namespace, name))? as &dyn Any).downcast_ref()
    }

    /// As [`Self::get`], with a wait that says why there is no object.
    pub fn require<T: Object>(&self, namespace: &str, name: &str) -> Result<&'a T, Wait> {
        self.get(namespace, name).ok_or_else(|| {
            let key = Key::new(T::KIND, namespace, name);
            match self.store.content(&key) {
                Some(Content::Malformed(error)) => key.invalid(format!("it cannot be read: {error}")),
                _ if key.kind.is_namespaced() && !self.watches(namespace) => key
                    .wait(Reason::MissingObject, "the operator does not watch its namespace")
                    .with_remedy(format!("Add {namespace} to the installation's watchNamespaces.")),
                _ => key.missing(),
            }
        })
    }

    fn watches(&self, namespace: &str) -> bool {
        let watched = &self.settings().watched_namespaces;
        watched.is_empty() || watched.contains(namespace)
    }

    /// The objects in a scope, ordered by namespace and name. Foreign and malformed objects are in no scope.
    pub fn list_any(&self, kind: Kind, scope: &Scope) -> Vec<&'a dyn AnyObject> {
        let group = Group { kind, scope: scope.clone() };
        let objects = self.store.keys_in(&group).filter_map(|key| self.store.object(key)).collect();
        self.record(Dependency::Group(group));
        objects
    }

    /// As [`Self::list_any`], with the objects' type.
    pub fn list<T: Object>(&self, scope: &Scope) -> Vec<&'a T> {
        self.list_any(T::KIND, scope).into_iter().filter_map(|object| (object as &dyn Any).downcast_ref()).collect()
    }

    /// As [`Self::get`], for a caller that reads only the [spec](crate::Cache::spec). No other change queues it again.
    pub fn get_spec<T: Object>(&self, namespace: &str, name: &str) -> Option<&'a T> {
        let key = Key::new(T::KIND, namespace, name);
        let object = self.store.get(&key);
        self.record(Dependency::Spec(key));
        object
    }

    /// As [`Self::get_spec`], for all objects in a scope.
    pub fn list_specs<T: Object>(&self, scope: Scope) -> Vec<&'a T> {
        let group = Group { kind: T::KIND, scope };
        let objects = self.store.keys_in(&group).filter_map(|key| self.store.get(key)).collect();
        self.record(Dependency::Specs(group));
        objects
    }

    /// The keys of the objects in a scope. The caller is queued again only when objects come or go.
    pub fn names(&self, kind: Kind, scope: &Scope) -> impl Iterator<Item = &'a Key> + use<'a> {
        let group = Group { kind, scope: scope.clone() };
        let keys = self.store.keys_in(&group);
        self.record(Dependency::Names(group));
        keys
    }

    /// What is known of a pod's agent. None until a plan has asked for a [`crate::Link`] to it.
    pub fn agent(&self, pod_uid: &str) -> Option<&'a Agent> {
        self.record(Dependency::Agent(pod_uid.into()));
        self.store.agent(pod_uid)
    }

    /// Why the store may be incomplete or stale for this family of controllers.
    pub fn watch_failure(&self, family: Family) -> Option<&'a WatchFailure> {
        self.record(Dependency::Watches);
        self.store.watch_failure[family as usize].as_ref()
    }

    /// Whether the object has the annotation that pauses it. Its other changes do not queue the caller.
    pub fn is_paused(&self, key: &Key) -> bool {
        self.record(Dependency::Paused(key.clone()));
        self.store.is_paused(key)
    }

    /// Records something that the object waits for, to be shown in its status. The reconcile goes on.
    pub fn wait(&mut self, wait: Wait) {
        self.waits.push(Wait { component: self.waiter.clone(), ..wait });
    }

    /// Records the wait, if the result is one, so that the controller can go on with whatever does not need the value.
    pub fn attempt<T>(&mut self, result: Result<T, Wait>) -> Option<T> {
        result.map_err(|wait| self.wait(wait)).ok()
    }

    /// The waits for a status: the deepest causes first, each once, and limited in number and length.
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
