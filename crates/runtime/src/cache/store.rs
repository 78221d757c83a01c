//! Everything that is observed: objects from the API server, what agents report, and what brokers hold.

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

use super::content::{Content, Samples};
use crate::{
    Cache, Document, Family, Group, Watched,
    external::{AnyId, ExternalCaches, ServerId},
};

/// Enough for the small Clusters that are being worked on at one time.
const MAX_TYPED: usize = 320;
/// What was used within so many stays typed too, however large its Cluster.
const RECENT_TICKS: u64 = 24;

/// Something that a planner looked at.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Dependency {
    Object(Key),
    /// The objects of a group, with their contents.
    Group(Group),
    /// Only which objects a group has.
    Names(Group),
    /// Only an object's [spec](crate::Cache::spec).
    Spec(Key),
    /// Only the specs of a group's objects.
    Specs(Group),
    /// By the pod's UID.
    Agent(String),
    /// Whether the watches work.
    Watches,
    /// Only whether the object has the annotation that pauses it.
    Paused(Key),
    /// One thing in an external server.
    External(ServerId, AnyId),
}

/// A kind that the API server does not let the operator watch.
#[derive(Clone, Debug, PartialEq)]
pub struct WatchFailure {
    pub kind: Kind,
    pub message: String,
    /// Some kind was never listed, so what is not in the store may well exist. Otherwise the store is merely stale.
    pub is_total: bool,
}

/// The watch that an object belongs to. An object changes sides when its label does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Managed,
    Foreign,
}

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
    /// Grows over all agents each time one changes its role. Zero for a first report, whose age is unknown.
    pub claim: u64,
}

struct Entry {
    version: u64,
    source: Source,
    content: Content,
    /// The hash of its [spec](crate::Cache::spec), or zero.
    spec: u64,
}

/// Watches and the answers to writes race, so each change carries its resource version and the newest wins.
pub struct Store {
    /// In the order of [`Kind::ALL`].
    caches: Box<[Cache]>,
    entries: HashMap<Arc<Key>, Entry>,
    groups: HashMap<Group, BTreeSet<Arc<Key>>>,
    /// The objects that have their typed form.
    typed: RefCell<HashSet<Arc<Key>>>,
    samples: Samples,
    clock: u64,
    hasher: RandomState,
    /// Two generations of what was deleted, so that a late answer cannot bring it back.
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
            samples: Samples::new(),
            clock: 0,
            hasher: RandomState::new(),
            deleted: Default::default(),
            agents: HashMap::new(),
            watch_failure: Default::default(),
            external: ExternalCaches::default(),
            changes: Vec::new(),
        }
    }

    pub fn put(&mut self, kind: Kind, json: Value) {
        self.put_document(kind, &Document::of(&json));
    }

    pub fn put_document(&mut self, kind: Kind, document: &Document) {
        let key = document.key(kind);
        let version = document.version;
        let cache = self.caches[kind as usize];
        let source =
            if cache.watched == Watched::All || document.has_our_label { Source::Managed } else { Source::Foreign };
        let held = self.entries.get(&key).filter(|entry| !matches!(entry.content, Content::Outline));
        if held.is_none_or(|entry| entry.version < version) {
            self.tick();
            self.insert(key, version, source, Content::new(kind, &cache, &document.text, self.clock));
        }
    }

    /// Counts a pass or a change, and now and then shrinks the objects that have been idle longest.
    pub(crate) fn tick(&mut self) {
        self.clock += 1;
        if !self.clock.is_multiple_of(RECENT_TICKS) || self.typed.get_mut().len() <= MAX_TYPED {
            return;
        }
        let last_use = |key: &Arc<Key>| match self.content(key) {
            Some(Content::Whole(whole)) => whole.last_use.get(),
            _ => 0,
        };
        let mut uses = Vec::from_iter(self.typed.borrow().iter().map(|key| (last_use(key), key.clone())));
        let surplus = uses.len() - MAX_TYPED;
        let (oldest, ..) = uses.select_nth_unstable_by_key(surplus, |(time, _)| *time);
        for (_, key) in oldest.iter().filter(|(time, _)| time + RECENT_TICKS < self.clock) {
            self.typed.get_mut().remove(key);
            if let Some(Entry { content: Content::Whole(whole), .. }) = self.entries.get_mut(key) {
                whole.shrink(key.kind, &self.caches[key.kind as usize], &mut self.samples);
            }
        }
    }

    pub fn put_outline(&mut self, key: Key, version: u64) {
        if self.version(&key) != Some(version) {
            self.insert(key, version, Source::Foreign, Content::Outline);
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
        let object = if let Content::Whole(whole) = &content {
            whole.typed(key.kind, &self.caches[key.kind as usize], || ())
        } else {
            None
        };
        self.typed.get_mut().extend(object.map(|_| key.clone()));
        let cache = self.caches[key.kind as usize];
        let spec = object.and_then(cache.spec).map_or(0, |bytes| self.hasher.hash_one(bytes));
        let replaced = self.entries.insert(key.clone(), Entry { version, source, content, spec });
        if self.is_paused(&key) != was_paused {
            self.changes.push(Dependency::Paused(Key::clone(&key)));
        }
        let new = self.groups_of(&key);
        let has_new_spec = replaced.map_or(0, |old| old.spec) != spec;
        if has_new_spec {
            self.note_spec(&key, old.iter().chain(&new));
        }
        if has_new_spec || !cache.ignores_status {
            self.regroup(key, old, new);
        }
    }

    fn note_spec<'g>(&mut self, key: &Key, groups: impl Iterator<Item = &'g Group>) {
        self.changes.extend(groups.cloned().map(Dependency::Specs).chain([Dependency::Spec(key.clone())]));
    }

    /// The groups in which controllers find this object.
    pub fn groups_of(&self, key: &Key) -> Vec<Group> {
        let object = self.object(key).filter(|_| self.source(key) == Some(Source::Managed));
        let scopes = object.map(self.caches[key.kind as usize].indexes).unwrap_or_default();
        scopes.into_iter().map(|scope| Group { kind: key.kind, scope }).collect()
    }

    /// Removes the object, unless what is held is newer than `version` or has moved to the other watch.
    pub fn remove(&mut self, key: Key, version: u64, source: Source) {
        self.deleted[0].insert(key.clone(), (version, source));
        if self.entries.get(&key).is_some_and(|entry| entry.version <= version && entry.source == source) {
            self.changes.extend(self.is_paused(&key).then(|| Dependency::Paused(key.clone())));
            let old = self.groups_of(&key);
            self.note_spec(&key, old.iter());
            self.entries.remove(&key);
            self.regroup(key.into(), old, Vec::new());
        }
    }

    /// For an object that a watch reports as deleted, which it also does when the object loses our label.
    pub fn remove_from_watch(&mut self, key: Key, version: u64, source: Source) {
        let may_exist = self.object(&key).is_some_and(self.caches[key.kind as usize].may_have_lost_label);
        self.remove(key.clone(), version, source);
        if may_exist {
            self.fetch_when_read(key);
        }
    }

    /// For an object that may exist outside of every watch. What is held of it may be out of date.
    pub(crate) fn fetch_when_read(&mut self, key: Key) {
        self.reduce_to_outline(&key);
        let outline = Entry { version: 0, source: Source::Foreign, content: Content::Outline, spec: 0 };
        self.entries.entry(key.into()).or_insert(outline);
    }

    /// Removes the object with this UID, whose last version the server may not have told.
    pub fn remove_object(&mut self, key: Key, uid: &str, version: u64) {
        if let Some(entry) = self.entries.get(&key).filter(|_| self.object(&key).is_some_and(|it| it.uid() == uid)) {
            self.remove(key, entry.version.max(version), entry.source);
        }
    }

    fn regroup(&mut self, key: Arc<Key>, old: Vec<Group>, new: Vec<Group>) {
        for group in old.into_iter().filter(|group| !new.contains(group)) {
            if self.groups.get_mut(&group).is_some_and(|members| members.remove(&key) && members.is_empty()) {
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

    /// Drops the contents of a foreign object that no planner reads any more.
    pub fn reduce_to_outline(&mut self, key: &Key) {
        if let Some(entry) = self.entries.get_mut(key).filter(|entry| entry.source == Source::Foreign) {
            entry.content = Content::Outline;
        }
    }

    /// To be called at intervals longer than any request takes.
    pub fn forget_old_deletions(&mut self) {
        self.deleted[1] = std::mem::take(&mut self.deleted[0]);
    }

    /// How many objects are held in their typed form, which is many times the size of their text.
    pub fn typed_count(&self) -> usize {
        self.typed.borrow().len()
    }

    pub fn version(&self, key: &Key) -> Option<u64> {
        self.entries.get(key).map(|entry| entry.version)
    }

    pub fn source(&self, key: &Key) -> Option<Source> {
        self.entries.get(key).map(|entry| entry.source)
    }

    /// What the watches of one kind and source have delivered, with versions.
    pub fn keys(&self, kind: Kind, source: Source) -> HashMap<Key, u64> {
        let entries = self.entries.iter().filter(|(key, entry)| key.kind == kind && entry.source == source);
        entries.map(|(key, entry)| (Key::clone(key), entry.version)).collect()
    }

    pub fn object(&self, key: &Key) -> Option<&dyn AnyObject> {
        let (key, Entry { content: Content::Whole(whole), .. }) = self.entries.get_key_value(key)? else { return None };
        whole.last_use.set(self.clock);
        whole.typed(key.kind, &self.caches[key.kind as usize], || _ = self.typed.borrow_mut().insert(key.clone()))
    }

    /// Whether the object meets the wish. Once `test` has found that it does, it is not asked again about the same two.
    pub(crate) fn meets(&self, key: &Key, wish: &impl Serialize, test: impl FnOnce() -> bool) -> bool {
        let Some(Content::Whole(whole)) = self.content(key) else { return false };
        let hash = serde_json::to_vec(wish).ok().map(|text| self.hasher.hash_one(text));
        let is_met = (hash.is_some() && whole.meets.get() == hash) || test();
        whole.meets.set(if is_met { hash } else { whole.meets.get() });
        is_met
    }

    pub fn get<T: Object>(&self, key: &Key) -> Option<&T> {
        (self.object(key)? as &dyn Any).downcast_ref()
    }

    pub(crate) fn content(&self, key: &Key) -> Option<&Content> {
        self.entries.get(key).map(|entry| &entry.content)
    }

    pub(crate) fn members(&self, group: &Group) -> impl Iterator<Item = &Key> + use<'_> {
        self.groups.get(group).into_iter().flatten().map(Arc::as_ref)
    }

    pub fn agent(&self, pod_uid: &str) -> Option<&Agent> {
        self.agents.get(pod_uid)
    }

    pub fn set_agent(&mut self, pod_uid: &str, agent: Option<Agent>) {
        if self.agent(pod_uid) != agent.as_ref() {
            match agent {
                Some(agent) => self.agents.insert(pod_uid.into(), agent),
                None => self.agents.remove(pod_uid),
            };
            self.changes.push(Dependency::Agent(pod_uid.into()));
        }
    }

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
