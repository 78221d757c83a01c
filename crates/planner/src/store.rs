//! Everything that is observed: objects from the API server, what agents report, and what brokers hold.

use std::{
    any::Any,
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use ashlar_api::{
    Reason, Wait,
    backup::{Backup, Restore},
    keys::{annotation, label},
    names,
    operations::OpsRequest,
    parameters::Parameter,
    topology::EntityId,
};
use ashlar_protocol::Report;
use jiff::Timestamp;
use serde_json::Value;

use crate::{
    AnyObject, Family, Key, Kind,
    broker::{BrokerId, Ledger},
    topology,
};

/// Something that a planner looked at.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Dependency {
    Object(Key),
    /// The objects of a group, with their contents.
    Group(Group),
    /// Only which objects a group has.
    Members(Group),
    /// By the pod's UID.
    Agent(String),
    /// Whether the watches work.
    Sight,
    /// Only whether the brake is on for this Cluster.
    Brake(Key),
    Entity(BrokerId, Arc<EntityId>),
}

/// A kind that the API server does not let the operator watch.
#[derive(Clone, Debug, PartialEq)]
pub struct Blindness {
    pub kind: Kind,
    pub message: String,
    /// Some kind was never listed, so what is not in the store may well exist. Otherwise the store is merely stale.
    pub is_total: bool,
}

impl Blindness {
    pub(crate) fn wait(&self) -> Wait {
        let message = format!("the operator cannot watch {}: {}", self.kind.resource().plural, self.message);
        Key::new(Kind::ClusterRole, "", "ashlar-operator")
            .wait(Reason::Forbidden, message)
            .with_remedy("Restore it, and the CRDs.")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    pub kind: Kind,
    pub scope: Scope,
}

/// Scopes come from labels, or from what topology objects declare. The first of two strings is the namespace.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    All,
    Cluster(String, String),
    Component(String, String),
    Set(String, String),
    /// Other people's disruption budgets in this namespace.
    Foreign(String),
    /// The objects that use this definition.
    Definition(Kind, String),
    /// The objects that declare the thing with this digest, in whichever broker.
    Declaring(String),
    /// The Queues in a vhost of this name, in whichever broker.
    Vhost(String),
    /// The Backups of a BackupPolicy.
    Policy(String, String),
    /// The Restores of a Backup, by the namespace and name of that.
    Source(String, String),
    /// The pods and Secrets that work for the object with this UID.
    Workers(String),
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
    /// Why there is no connection.
    pub error: String,
    /// When the agent was first dialled, or last lost.
    pub silent_since: Timestamp,
    /// Grows over all agents each time one changes its role. Zero for a first report, whose age is unknown.
    pub claim: u64,
}

pub(crate) enum Content {
    Whole(Arc<dyn AnyObject>),
    /// Someone else's object, of which only the name is held until a planner wants more.
    Outline,
    Malformed(String),
}

struct Entry {
    version: u64,
    source: Source,
    content: Content,
}

/// Watches and the answers to writes race, so each change carries its resource version and the newest wins.
#[derive(Default)]
pub struct Store {
    entries: HashMap<Key, Entry>,
    groups: HashMap<Group, BTreeSet<Key>>,
    /// Two generations of what was deleted, so that a late answer cannot bring it back.
    deleted: [HashMap<Key, (u64, Source)>; 2],
    agents: HashMap<String, Agent>,
    pub(crate) blindness: [Option<Blindness>; Family::ALL.len()],
    pub ledger: Ledger,
    changes: Vec<Dependency>,
}

impl Store {
    pub fn put(&mut self, kind: Kind, mut json: Value) {
        let text = |field: &str| json["metadata"][field].as_str().unwrap_or_default();
        let key = Key::new(kind, text("namespace"), text("name"));
        let version = text("resourceVersion").parse().unwrap_or_default();
        let managed = kind.is_cached_whole() || json["metadata"]["labels"][label::MANAGED_BY] == label::MANAGER;
        let source = if managed { Source::Managed } else { Source::Foreign };
        let held = self.entries.get(&key).filter(|entry| !matches!(entry.content, Content::Outline));
        if held.is_some_and(|entry| entry.version == version) {
            return;
        }
        trim(kind, &mut json);
        let content = kind.parse(json).map_or_else(|error| Content::Malformed(error.to_string()), Content::Whole);
        self.insert(key, Entry { version, source, content });
    }

    pub fn put_outline(&mut self, key: Key, version: u64) {
        if self.version(&key) != Some(version) {
            self.insert(key, Entry { version, source: Source::Foreign, content: Content::Outline });
        }
    }

    fn insert(&mut self, key: Key, entry: Entry) {
        let mut deletions = self.deleted.iter().filter_map(|deleted| deleted.get(&key));
        if deletions.any(|&deletion| entry.version < deletion.0 || deletion == (entry.version, entry.source))
            || self.version(&key).is_some_and(|held| entry.version < held)
        {
            return;
        }
        let groups = groups_of(&entry);
        let was_paused = self.is_paused(&key);
        let old = self.entries.insert(key.clone(), entry);
        if self.is_paused(&key) != was_paused {
            self.changes.push(Dependency::Brake(key.clone()));
        }
        self.regroup(key, old.as_ref().map(groups_of).unwrap_or_default(), groups);
    }

    /// Removes the object, unless what is held is newer than `version` or has moved to the other watch.
    pub fn remove(&mut self, key: Key, version: u64, source: Source) {
        self.deleted[0].insert(key.clone(), (version, source));
        if self.entries.get(&key).is_some_and(|entry| entry.version <= version && entry.source == source) {
            self.changes.extend(self.is_paused(&key).then(|| Dependency::Brake(key.clone())));
            let old = self.entries.remove(&key);
            self.regroup(key, old.as_ref().map(groups_of).unwrap_or_default(), Vec::new());
        }
    }

    /// Removes the object with this UID, whose last version the server may not have told.
    pub fn remove_object(&mut self, key: Key, uid: &str, version: u64) {
        if let Some(entry) = self.entries.get(&key).filter(|_| self.object(&key).is_some_and(|it| it.uid() == uid)) {
            self.remove(key, entry.version.max(version), entry.source);
        }
    }

    fn regroup(&mut self, key: Key, old: Vec<Group>, new: Vec<Group>) {
        for group in old.into_iter().filter(|group| !new.contains(group)) {
            if self.groups.get_mut(&group).is_some_and(|members| members.remove(&key) && members.is_empty()) {
                self.groups.remove(&group);
            }
            self.changes.extend([Dependency::Members(group.clone()), Dependency::Group(group)]);
        }
        for group in new {
            if self.groups.entry(group.clone()).or_default().insert(key.clone()) {
                self.changes.push(Dependency::Members(group.clone()));
            }
            self.changes.push(Dependency::Group(group));
        }
        self.changes.push(Dependency::Object(key));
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

    pub fn version(&self, key: &Key) -> Option<u64> {
        self.entries.get(key).map(|entry| entry.version)
    }

    pub fn source(&self, key: &Key) -> Option<Source> {
        self.entries.get(key).map(|entry| entry.source)
    }

    /// What the watches of one kind and source have delivered, with versions.
    pub fn keys(&self, kind: Kind, source: Source) -> HashMap<Key, u64> {
        let entries = self.entries.iter().filter(|(key, entry)| key.kind == kind && entry.source == source);
        entries.map(|(key, entry)| (key.clone(), entry.version)).collect()
    }

    pub fn object(&self, key: &Key) -> Option<&dyn AnyObject> {
        match self.content(key)? {
            Content::Whole(object) => Some(&**object),
            _ => None,
        }
    }

    pub(crate) fn content(&self, key: &Key) -> Option<&Content> {
        self.entries.get(key).map(|entry| &entry.content)
    }

    pub(crate) fn members(&self, group: &Group) -> impl Iterator<Item = &Key> + use<'_> {
        self.groups.get(group).into_iter().flatten()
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

    pub fn set_blindness(&mut self, family: Family, blindness: Option<Blindness>) {
        if self.blindness[family as usize] != blindness {
            self.blindness[family as usize] = blindness;
            self.changes.push(Dependency::Sight);
        }
    }

    pub(crate) fn is_paused(&self, key: &Key) -> bool {
        self.object(key).is_some_and(|object| object.annotation(annotation::PAUSED) == Some("true"))
    }

    /// What has changed since the last call.
    pub fn take_changes(&mut self) -> Vec<Dependency> {
        self.changes.append(&mut self.ledger.changes);
        std::mem::take(&mut self.changes)
    }
}

fn trim(kind: Kind, json: &mut Value) {
    if kind == Kind::Node {
        let conditions = json["status"]["conditions"].as_array().into_iter().flatten();
        let ready: Vec<&Value> = conditions.filter(|condition| condition["type"] == "Ready").collect();
        let spec =
            serde_json::json!({"unschedulable": json["spec"]["unschedulable"], "taints": json["spec"]["taints"]});
        *json = serde_json::json!({"metadata": {"name": json["metadata"]["name"]}, "spec": spec, "status": {"conditions": ready}});
    }
    if let Some(metadata) = json.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("managedFields");
        if let Some(annotations) = metadata.get_mut("annotations").and_then(Value::as_object_mut) {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        }
    }
}

fn groups_of(entry: &Entry) -> Vec<Group> {
    let (Content::Whole(object), Source::Managed) = (&entry.content, entry.source) else { return Vec::new() };
    let kind = object.kind();
    if let Some(resource) = topology::Resource::of(&**object) {
        return resource.scopes().into_iter().map(|scope| Group { kind, scope }).collect();
    }
    let namespace = || object.namespace().to_owned();
    if let Some(request) = (&**object as &dyn Any).downcast_ref::<OpsRequest>() {
        return vec![Group { kind, scope: Scope::Cluster(namespace(), request.spec.cluster_name.clone()) }];
    }
    if let Some(request) = (&**object as &dyn Any).downcast_ref::<Parameter>() {
        return vec![Group { kind, scope: Scope::Cluster(namespace(), request.spec.cluster_name.clone()) }];
    }
    if kind == Kind::PodDisruptionBudget && object.label(label::SET_MANAGED_BY).is_empty() {
        return vec![Group { kind, scope: Scope::Foreign(namespace()) }];
    }
    let value = |name| Some(object.label(name)).filter(|value| !value.is_empty());
    let definition = |kind, name| value(name).map(|name| Scope::Definition(kind, name.into()));
    let component = value(label::INSTANCE).zip(value(label::COMPONENT));
    let (backup, restore) =
        ((&**object as &dyn Any).downcast_ref::<Backup>(), (&**object as &dyn Any).downcast_ref::<Restore>());
    let source = restore.map(|restore| &restore.spec.backup);
    let scopes = [
        backup.map(|backup| Scope::Policy(namespace(), backup.spec.backup_policy_name.clone())),
        source.map(|it| {
            Scope::Source(if it.namespace.is_empty() { namespace() } else { it.namespace.clone() }, it.name.clone())
        }),
        value(label::WORKER_OF).map(|uid| Scope::Workers(uid.into())),
        definition(Kind::BackupRepo, label::BACKUP_REPO),
        object.namespace().is_empty().then_some(Scope::All),
        value(label::INSTANCE).map(|cluster| Scope::Cluster(namespace(), cluster.into())),
        component.map(|(cluster, component)| Scope::Component(namespace(), names::join(cluster, component))),
        value(label::SET).map(|set| Scope::Set(namespace(), set.into())),
        definition(Kind::ClusterDefinition, label::CLUSTER_DEFINITION),
        definition(Kind::ComponentDefinition, label::COMPONENT_DEFINITION),
        definition(Kind::ShardingDefinition, label::SHARDING_DEFINITION),
    ];
    scopes.into_iter().flatten().map(|scope| Group { kind, scope }).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn config_map(version: u64) -> Value {
        let labels = json!({label::MANAGED_BY: label::MANAGER});
        json!({"metadata": {"namespace": "n", "name": "a", "resourceVersion": version.to_string(), "labels": labels}})
    }

    #[test]
    fn late_news_neither_undoes_a_change_nor_revives_an_object() {
        let (mut store, key) = (Store::default(), Key::new(Kind::ConfigMap, "n", "a"));
        store.put(Kind::ConfigMap, config_map(10));
        store.put(Kind::ConfigMap, config_map(9));
        store.remove(key.clone(), 8, Source::Managed);
        assert_eq!(store.version(&key), Some(10));

        store.remove(key.clone(), 11, Source::Managed);
        store.put(Kind::ConfigMap, config_map(10));
        assert_eq!(store.version(&key), None);
        store.put(Kind::ConfigMap, config_map(12));
        assert_eq!(store.version(&key), Some(12));
    }

    #[test]
    fn an_object_that_loses_its_label_is_still_known_whichever_watch_speaks_first() {
        for removal_first in [true, false] {
            let (mut store, key) = (Store::default(), Key::new(Kind::ConfigMap, "n", "a"));
            store.put(Kind::ConfigMap, config_map(1));
            if removal_first {
                store.remove(key.clone(), 2, Source::Managed);
            }
            store.put_outline(key.clone(), 2);
            store.remove(key.clone(), 2, Source::Managed);
            assert_eq!(store.source(&key), Some(Source::Foreign));
        }
    }
}
