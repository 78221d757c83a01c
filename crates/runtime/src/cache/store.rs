//! The cache of all that is observed: Kubernetes objects, the agents' reports and the contents of external servers.

use std::{
    any::Any,
    cell::RefCell,
    collections::{BTreeSet, HashMap, HashSet},
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use ashlar_api::keys::annotation;
use ashlar_kinds::{AnyObject, Key, Kind, Object};
use ashlar_protocol::Report;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use super::content::{Content, Dictionaries};
use crate::{
    Cache, Document, Family, Group, Watched,
    external::{AnyId, ExternalCaches, ServerId},
};

/// How many objects keep their typed form. This is enough for the small Clusters that are reconciled at one time.
const MAX_TYPED: usize = 320;
/// An object that was read within this many ticks stays typed beyond [`MAX_TYPED`], so a large Cluster does too.
const RECENT_TICKS: u64 = 24;

/// Something that a reconcile has read. A change to it queues the reader again.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Dependency {
    /// One object, or its absence.
    Object(Key),
    /// The objects of a group, with their contents.
    Group(Group),
    /// Only which objects a group has.
    Names(Group),
    /// Only an object's [spec](crate::Cache::spec).
    Spec(Key),
    /// Only the specs of a group's objects.
    Specs(Group),
    /// The report of the agent in the pod with this UID.
    Agent(String),
    /// Whether the watches work.
    Watches,
    /// Only whether the object has the annotation that pauses it.
    Paused(Key),
    /// One entity in an external server.
    External(ServerId, AnyId),
}

/// A kind that the API server does not let the operator watch.
#[derive(Clone, Debug, PartialEq)]
pub struct WatchFailure {
    pub kind: Kind,
    /// What the API server answered.
    pub message: String,
    /// Some kind was never listed, so what is not in the store may well exist. Otherwise the store is merely stale.
    pub is_total: bool,
}

/// The watch that an object belongs to. An object changes sides when its label does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    /// The watch of whole objects: those with our label, or all of a kind that is [`Watched::All`].
    Managed,
    /// All other objects. They are in no index, and their content is fetched on demand.
    Foreign,
}

/// What the operator knows of the agent in one pod.
#[derive(Clone, Debug, PartialEq)]
pub struct Agent {
    /// None while there is no connection.
    pub report: Option<Report>,
    /// Set while the latest configuration is held back because the agent lacks this capability.
    pub missing_capability: Option<ashlar_protocol::Capability>,
    /// Why there is no connection.
    pub error: String,
    /// When the agent was first dialled, or last lost.
    pub silent_since: Timestamp,
    /// Orders claims to a role: it is larger for the agent whose role changed later. Zero for a first report, whose
    /// age is unknown.
    pub claim: u64,
}

struct Entry {
    version: u64,
    source: Source,
    content: Content,
    /// The hash of the object's [spec](crate::Cache::spec), or zero.
    spec: u64,
}

/// The latest known state of every watched object, agent and external server.
///
/// Watches and the answers to writes race, so each change carries its resource version. An object never goes back to
/// an older version, and a late answer does not bring back one that was deleted. Each change is recorded as a
/// [`Dependency`] until [`Self::take_changes`] is called.
pub struct Store {
    /// In the order of [`Kind::ALL`].
    caches: Box<[Cache]>,
    entries: HashMap<Arc<Key>, Entry>,
    groups: HashMap<Group, BTreeSet<Arc<Key>>>,
    /// The objects that have their typed form.
    typed: RefCell<HashSet<Arc<Key>>>,
    dictionaries: Dictionaries,
    clock: u64,
    hasher: RandomState,
    /// The recent deletions and those before them. They keep a late answer from bringing an object back.
    deleted: [HashMap<Key, (u64, Source)>; 2],
    agents: HashMap<String, Agent>,
    pub(crate) watch_failure: [Option<WatchFailure>; Family::ALL.len()],
    pub external: ExternalCaches,
    changes: Vec<Dependency>,
}

impl Store {
    pub(crate) fn new(caches: Box<[Cache]>) -> Self {
        Self {
            caches,
            entries: HashMap::new(),
            groups: HashMap::new(),
            typed: RefCell::default(),
            dictionaries: Dictionaries::new(),
            clock: 0,
            hasher: RandomState::new(),
            deleted: Default::default(),
            agents: HashMap::new(),
            watch_failure: Default::default(),
            external: ExternalCaches::default(),
            changes: Vec::new(),
        }
    }

    /// As [`Self::put_document`], for an object that is parsed already.
    pub fn put(&mut self, kind: Kind, json: Value) {
        self.put_document(kind, &Document::of(&json));
    }

    /// Stores the object, unless the store has this version or a newer one.
    pub fn put_document(&mut self, kind: Kind, document: &Document) {
        let key = document.key(kind);
        let version = document.version;
        let cache = self.caches[kind as usize];
        let source =
            if cache.watched == Watched::All || document.has_our_label { Source::Managed } else { Source::Foreign };
        let held = self.entries.get(&key).filter(|entry| !matches!(entry.content, Content::NameOnly));
        if held.is_none_or(|entry| entry.version < version) {
            self.tick();
            self.insert(key, version, source, Content::new(kind, &cache, &document.text, self.clock));
        }
    }

    /// Counts a reconcile or a change, and now and then compresses the objects that have been idle longest.
    pub(crate) fn tick(&mut self) {
        self.clock += 1;
        if !self.clock.is_multiple_of(RECENT_TICKS) || self.typed.get_mut().len() <= MAX_TYPED {
            return;
        }
        let last_use = |key: &Arc<Key>| match self.content(key) {
            Some(Content::Full(full)) => full.last_use.get(),
            _ => 0,
        };
        let mut uses = Vec::from_iter(self.typed.borrow().iter().map(|key| (last_use(key), key.clone())));
        let surplus = uses.len() - MAX_TYPED;
        let (oldest, ..) = uses.select_nth_unstable_by_key(surplus, |(time, _)| *time);
        for (_, key) in oldest.iter().filter(|(time, _)| time + RECENT_TICKS < self.clock) {
            self.typed.get_mut().remove(key);
            if let Some(Entry { content: Content::Full(full), .. }) = self.entries.get_mut(key) {
                full.shrink(key.kind, &self.caches[key.kind as usize], &mut self.dictionaries);
            }
        }
    }

    /// Records that a foreign object exists at this version. Its content is fetched when a controller reads it.
    pub fn put_name(&mut self, key: Key, version: u64) {
        if self.version(&key) != Some(version) {
            self.insert(key, version, Source::Foreign, Content::NameOnly);
        }
    }

    fn insert(&mut self, key: Key, version: u64, source: Source, content: Content) {
        let mut deletions = self.deleted.iter().filter_map(|deleted| deleted.get(&key));
        if deletions.any(|&deletion| version < deletion.0 || deletion == (version, source))
            || self.version(&key).is_some_and(|held| version < held)
        {
            return;
        }
        let old = self.groups_of(&key);
        let was_paused = self.is_paused(&key);
        let key = self.entries.get_key_value(&key).map_or_else(|| Arc::new(key), |(key, _)| key.clone());
        let object = if let Content::Full(full) = &content {
            full.typed(key.kind, &self.caches[key.kind as usize], || ())
        } else {
            None
        };
        if object.is_some() {
            self.typed.get_mut().insert(key.clone());
        }
        let cache = self.caches[key.kind as usize];
        let spec = object.and_then(cache.spec).map_or(0, |bytes| self.hasher.hash_one(bytes));
        let replaced = self.entries.insert(key.clone(), Entry { version, source, content, spec });
        if self.is_paused(&key) != was_paused {
            self.changes.push(Dependency::Paused(Key::clone(&key)));
        }
        let new = self.groups_of(&key);
        let has_new_spec = replaced.map_or(0, |old| old.spec) != spec;
        if has_new_spec {
            self.record_spec_change(&key, old.iter().chain(&new));
        }
        if has_new_spec || !cache.ignores_status {
            self.update_groups(key, old, new);
        }
    }

    fn record_spec_change<'g>(&mut self, key: &Key, groups: impl Iterator<Item = &'g Group>) {
        self.changes.extend(groups.cloned().map(Dependency::Specs).chain([Dependency::Spec(key.clone())]));
    }

    /// The groups in which controllers find this object.
    pub fn groups_of(&self, key: &Key) -> Vec<Group> {
        let object = self.object(key).filter(|_| self.source(key) == Some(Source::Managed));
        let scopes = object.map(self.caches[key.kind as usize].indexes).unwrap_or_default();
        scopes.into_iter().map(|scope| Group { kind: key.kind, scope }).collect()
    }

    /// Removes the object, unless the store has a version newer than `version`, or has it from the other watch.
    pub fn remove(&mut self, key: Key, version: u64, source: Source) {
        self.deleted[0].insert(key.clone(), (version, source));
        if self.entries.get(&key).is_some_and(|entry| entry.version <= version && entry.source == source) {
            if self.is_paused(&key) {
                self.changes.push(Dependency::Paused(key.clone()));
            }
            let old = self.groups_of(&key);
            self.record_spec_change(&key, old.iter());
            self.entries.remove(&key);
            self.update_groups(key.into(), old, Vec::new());
        }
    }

    /// Removes an object that a watch reports as deleted. A watch also does so for an object that loses our label.
    pub fn remove_from_watch(&mut self, key: Key, version: u64, source: Source) {
        let may_exist = self.object(&key).is_some_and(self.caches[key.kind as usize].may_have_lost_label);
        self.remove(key.clone(), version, source);
        if may_exist {
            self.fetch_when_read(key);
        }
    }

    /// Has the next reader fetch an object that may exist outside of every watch, and whose content may be out of date.
    pub(crate) fn fetch_when_read(&mut self, key: Key) {
        self.drop_content(&key);
        let name_only = Entry { version: 0, source: Source::Foreign, content: Content::NameOnly, spec: 0 };
        self.entries.entry(key.into()).or_insert(name_only);
    }

    /// Removes the object if it has this UID. The answer to a deletion may lack the last version, so that is not
    /// compared.
    pub fn remove_object(&mut self, key: Key, uid: &str, version: u64) {
        if let Some(entry) =
            self.entries.get(&key).filter(|_| self.object(&key).is_some_and(|object| object.uid() == uid))
        {
            self.remove(key, entry.version.max(version), entry.source);
        }
    }

    fn update_groups(&mut self, key: Arc<Key>, old: Vec<Group>, new: Vec<Group>) {
        for group in old.into_iter().filter(|group| !new.contains(group)) {
            if self.groups.get_mut(&group).is_some_and(|keys| keys.remove(&key) && keys.is_empty()) {
                self.groups.remove(&group);
            }
            self.changes.extend([Dependency::Names(group.clone()), Dependency::Group(group)]);
        }
        for group in new {
            if self.groups.entry(group.clone()).or_default().insert(key.clone()) {
                self.changes.push(Dependency::Names(group.clone()));
            }
            self.changes.push(Dependency::Group(group));
        }
        self.changes.push(Dependency::Object(Arc::unwrap_or_clone(key)));
    }

    /// Keeps only the name of a foreign object. Does nothing to a managed one.
    pub fn drop_content(&mut self, key: &Key) {
        if let Some(entry) = self.entries.get_mut(key).filter(|entry| entry.source == Source::Foreign) {
            entry.content = Content::NameOnly;
        }
    }

    /// Forgets the deletions from before the previous call. Calls must be further apart than any request takes.
    pub fn forget_old_deletions(&mut self) {
        self.deleted[1] = std::mem::take(&mut self.deleted[0]);
    }

    /// How many objects are held in their typed form, which is many times the size of their text.
    pub fn typed_count(&self) -> usize {
        self.typed.borrow().len()
    }

    /// The resource version. None if the object is not known to exist.
    pub fn version(&self, key: &Key) -> Option<u64> {
        self.entries.get(key).map(|entry| entry.version)
    }

    pub fn source(&self, key: &Key) -> Option<Source> {
        self.entries.get(key).map(|entry| entry.source)
    }

    /// The objects that the watches of one kind and source have delivered, with their versions.
    pub fn keys(&self, kind: Kind, source: Source) -> HashMap<Key, u64> {
        let entries = self.entries.iter().filter(|(key, entry)| key.kind == kind && entry.source == source);
        entries.map(|(key, entry)| (Key::clone(key), entry.version)).collect()
    }

    /// None if the object is absent or malformed, or if only its name is held. No dependency is recorded.
    pub fn object(&self, key: &Key) -> Option<&dyn AnyObject> {
        let (key, Entry { content: Content::Full(full), .. }) = self.entries.get_key_value(key)? else { return None };
        full.last_use.set(self.clock);
        full.typed(key.kind, &self.caches[key.kind as usize], || _ = self.typed.borrow_mut().insert(key.clone()))
    }

    /// Whether the object satisfies `desired`. After `test` has said yes, it is not called again until either changes.
    pub(crate) fn satisfies(&self, key: &Key, desired: &impl Serialize, test: impl FnOnce() -> bool) -> bool {
        let Some(Content::Full(full)) = self.content(key) else { return false };
        let hash = serde_json::to_vec(desired).ok().map(|text| self.hasher.hash_one(text));
        let is_satisfied = (hash.is_some() && full.satisfied.get() == hash) || test();
        if is_satisfied {
            full.satisfied.set(hash);
        }
        is_satisfied
    }

    /// As [`Self::object`], with the object's type.
    pub fn get<T: Object>(&self, key: &Key) -> Option<&T> {
        (self.object(key)? as &dyn Any).downcast_ref()
    }

    pub(crate) fn content(&self, key: &Key) -> Option<&Content> {
        self.entries.get(key).map(|entry| &entry.content)
    }

    pub(crate) fn keys_in(&self, group: &Group) -> impl Iterator<Item = &Key> + use<'_> {
        self.groups.get(group).into_iter().flatten().map(Arc::as_ref)
    }

    pub fn agent(&self, pod_uid: &str) -> Option<&Agent> {
        self.agents.get(pod_uid)
    }

    /// Sets or removes what is known of a pod's agent. Its readers are queued only if that differs.
    pub fn set_agent(&mut self, pod_uid: &str, agent: Option<Agent>) {
        if self.agent(pod_uid) != agent.as_ref() {
            match agent {
                Some(agent) => self.agents.insert(pod_uid.into(), agent),
                None => self.agents.remove(pod_uid),
            };
            self.changes.push(Dependency::Agent(pod_uid.into()));
        }
    }

    /// Sets or clears the failure that keeps a family of controllers from seeing all that it reads.
    pub fn set_watch_failure(&mut self, family: Family, watch_failure: Option<WatchFailure>) {
        if self.watch_failure[family as usize] != watch_failure {
            self.watch_failure[family as usize] = watch_failure;
            self.changes.push(Dependency::Watches);
        }
    }

    pub(crate) fn is_paused(&self, key: &Key) -> bool {
        self.object(key).is_some_and(|object| object.flag(annotation::PAUSED))
    }

    /// What has changed since the last call.
    pub fn take_changes(&mut self) -> Vec<Dependency> {
        self.changes.extend(self.external.take_changes().map(|(server, id)| Dependency::External(server, id)));
        std::mem::take(&mut self.changes)
    }
}
