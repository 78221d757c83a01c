//! The API server: versions, preconditions, finalizers, graceful deletion and the garbage collector.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use ashlar_planner::{Key, Kind, Refusal, RefusalCause, Verb};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::objects::{claims, is_terminating, items, text};

/// How the UIDs of objects that the model has made begin.
pub const UID_PREFIX: &str = "00000000-0000-0000-0000-";
const CLAIM_PROTECTION: &str = "kubernetes.io/pvc-protection";

/// One event of a watch.
#[derive(Clone)]
pub struct Change {
    pub key: Key,
    pub version: u64,
    pub object: Arc<Value>,
    pub is_gone: bool,
}

/// Holds every object as JSON. Tests set the public fields to inject faults.
pub struct Server {
    pub now: Timestamp,
    /// Every change, but for those that a [fast](crate::World::fast) world has delivered.
    pub log: Vec<Change>,
    version: u64,
    objects: BTreeMap<Key, Arc<Value>>,
    /// The labels and annotations of each object's last server-side apply.
    applied: HashMap<Key, Value>,
    created: u64,
    /// The namespaces that are being deleted. Once a namespace is empty, it can be used again.
    terminating_namespaces: HashSet<String>,
    /// The namespaces that do not exist.
    pub absent_namespaces: HashSet<String>,
    /// The namespaces in which a quota refuses every new pod and PVC.
    pub full_namespaces: HashSet<String>,
}

fn stale(message: &str) -> Refusal {
    Refusal::new(RefusalCause::Stale, message)
}

impl Server {
    pub fn new(now: Timestamp) -> Self {
        Self {
            now,
            log: Vec::new(),
            version: 0,
            objects: BTreeMap::new(),
            applied: HashMap::new(),
            created: 0,
            terminating_namespaces: HashSet::new(),
            absent_namespaces: HashSet::new(),
            full_namespaces: HashSet::new(),
        }
    }

    /// The resource version of the latest change.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub(crate) fn changes_after(&self, version: u64) -> &[Change] {
        &self.log[self.log.partition_point(|change| change.version <= version)..]
    }

    /// Goes on numbering UIDs as if at least `count` objects had been created. Shard IDs derive from a Cluster's UID.
    pub fn skip_uids(&mut self, count: usize) {
        self.created = self.created.max(count as u64);
    }

    pub(crate) fn len(&self) -> usize {
        self.objects.len()
    }

    pub fn get(&self, key: &Key) -> Option<&Value> {
        self.objects.get(key).map(|object| &**object)
    }

    pub fn all(&self) -> impl Iterator<Item = (&Key, &Value)> {
        self.objects.iter().map(|(key, object)| (key, &**object))
    }

    pub fn list(&self, kind: Kind) -> impl Iterator<Item = (&Key, &Value)> {
        let own = self.objects.range(Key::new(kind, "", "")..).take_while(move |(key, _)| key.kind == kind);
        own.map(|(key, object)| (key, &**object))
    }

    /// The objects of `prefix`'s kind and namespace whose names begin with its name.
    pub fn list_from<'a>(&'a self, prefix: &Key) -> impl Iterator<Item = (&'a Key, &'a Value)> {
        let is_own = |key: &Key| {
            (key.kind, &key.namespace) == (prefix.kind, &prefix.namespace) && key.name.starts_with(&prefix.name)
        };
        self.objects.range(prefix..).take_while(move |(key, _)| is_own(key)).map(|(key, object)| (key, &**object))
    }

    pub fn keys(&self, kind: Kind) -> Vec<Key> {
        self.list(kind).map(|(key, _)| key.clone()).collect()
    }

    /// The present time, as Kubernetes writes it.
    pub fn timestamp(&self) -> Value {
        format!("{:.0}", self.now).into()
    }

    /// Answers a write request as the API server would.
    pub fn execute(&mut self, key: &Key, verb: Verb, body: &Value) -> Result<Value, Refusal> {
        let is_creation =
            matches!(verb, Verb::Create | Verb::DryRun) || (verb == Verb::Apply && self.get(key).is_none());
        if is_creation && self.terminating_namespaces.contains(&key.namespace) {
            let message =
                format!("unable to create new content in namespace {} because it is being terminated", key.namespace);
            return Err(Refusal::new(RefusalCause::NamespaceTerminating, message));
        }
        if is_creation && self.absent_namespaces.contains(&key.namespace) {
            return Err(Refusal::new(
                RefusalCause::NamespaceMissing,
                format!("namespaces {:?} not found", key.namespace),
            ));
        }
        let Some(old) = self.objects.get(key).cloned() else {
            return match verb {
                Verb::Create | Verb::Apply if body["metadata"]["uid"].is_null() => self.create(key, body),
                Verb::DryRun => Ok(body.clone()),
                _ => Err(stale("not found")),
            };
        };
        let expected = if verb == Verb::Delete { &body["preconditions"] } else { &body["metadata"] };
        if ["uid", "resourceVersion"]
            .iter()
            .any(|field| !expected[field].is_null() && expected[field] != old["metadata"][field])
        {
            return Err(stale("the object has been modified"));
        }
        let mut new = Value::clone(&old);
        match verb {
            Verb::Create | Verb::DryRun => return Err(stale("already exists")),
            Verb::Delete => return Ok(self.delete(key).unwrap_or_default()),
            Verb::Apply => self.apply(key, &mut new, body),
            Verb::Patch => json_patch::merge(&mut new, body),
            Verb::Edit => {
                let patch: json_patch::Patch = serde_json::from_value(body.clone()).unwrap_or_default();
                let result = json_patch::patch(&mut new, &patch);
                result.map_err(|error| Refusal::other(error.to_string()))?;
                if new["metadata"]["resourceVersion"] != old["metadata"]["resourceVersion"] {
                    return Err(stale("the object has been modified"));
                }
            }
            Verb::Report => json_patch::merge(&mut new["status"], &body["status"]),
            Verb::Update | Verb::Resize => {
                json_patch::merge(&mut new["metadata"], &body["metadata"]);
                for container in new["spec"]["containers"].as_array_mut().into_iter().flatten() {
                    for patch in items(&body["spec"]["containers"]) {
                        if patch["name"] == container["name"] {
                            json_patch::merge(container, patch);
                        }
                    }
                }
                // This tells the model's kubelet to restart the containers.
                if verb == Verb::Update && !body["spec"].is_null() {
                    new["status"]["resize"] = "Proposed".into();
                }
            }
        }
        if items(&new["metadata"]["ownerReferences"]).filter(|owner| owner["controller"] == true).count() > 1 {
            return Err(Refusal::other("only one reference can have Controller set to true"));
        }
        let was_present = |name: &Value| items(&old["metadata"]["finalizers"]).any(|old| old == name);
        if is_terminating(&old) && !items(&new["metadata"]["finalizers"]).all(was_present) {
            return Err(Refusal::other("no new finalizers can be added if the object is being deleted"));
        }
        Ok(self.put(key, new))
    }

    fn create(&mut self, key: &Key, body: &Value) -> Result<Value, Refusal> {
        let account = body["spec"]["serviceAccountName"].as_str().filter(|_| key.kind == Kind::Pod);
        if let Some(name) =
            account.filter(|name| self.get(&Key::new(Kind::ServiceAccount, &key.namespace, name)).is_none())
        {
            return Err(Refusal::other(format!("serviceaccount {name:?} not found")));
        }
        if matches!(key.kind, Kind::Pod | Kind::PersistentVolumeClaim) && self.full_namespaces.contains(&key.namespace)
        {
            return Err(Refusal::other("exceeded quota"));
        }
        self.created += 1;
        let mut object = body.clone();
        let metadata = &mut object["metadata"];
        self.applied.insert(key.clone(), json!({"labels": metadata["labels"], "annotations": metadata["annotations"]}));
        metadata["uid"] = format!("{UID_PREFIX}{:012}", self.created).into();
        metadata["creationTimestamp"] = self.timestamp();
        metadata["generation"] = 1.into();
        if !key.namespace.is_empty() {
            metadata["namespace"] = key.namespace.as_str().into();
        }
        if key.kind == Kind::PersistentVolumeClaim {
            metadata["finalizers"] = json!([CLAIM_PROTECTION]);
        }
        Ok(self.put(key, object))
    }

    /// Server-side apply. Each object has one field manager here, which owns all but the status and metadata that others set.
    fn apply(&mut self, key: &Key, object: &mut Value, body: &Value) {
        let mut metadata = object["metadata"].take();
        let status = object["status"].take();
        let given = &body["metadata"];
        let last =
            self.applied.insert(key.clone(), json!({"labels": given["labels"], "annotations": given["annotations"]}));
        for field in ["labels", "annotations"] {
            for name in last.iter().filter_map(|last| last[field].as_object()).flat_map(|entries| entries.keys()) {
                metadata.get_mut(field).and_then(Value::as_object_mut).map(|entries| entries.remove(name));
            }
            for (name, value) in given[field].as_object().into_iter().flatten() {
                metadata[field][name] = value.clone();
            }
        }
        for field in ["finalizers", "ownerReferences"].into_iter().filter(|field| !given[field].is_null()) {
            let is_same = |one: &Value, other: &Value| one == other || (one.is_object() && one["uid"] == other["uid"]);
            let added =
                items(&given[field]).filter(|item| !items(&metadata[field]).any(|existing| is_same(existing, item)));
            let newest = |existing| items(&given[field]).find(|item| is_same(existing, item)).unwrap_or(existing);
            metadata[field] = items(&metadata[field]).map(newest).chain(added).cloned().collect();
        }
        *object = body.clone();
        object["metadata"] = metadata;
        if !status.is_null() {
            object["status"] = status;
        }
    }

    /// Stores the object as it is, with defaults. Returns what the server would answer.
    pub fn put(&mut self, key: &Key, mut object: Value) -> Value {
        let old = self.objects.get(key).cloned();
        set_defaults(key, &mut object, old.as_deref());
        if old.as_deref() == Some(&object) {
            return object;
        }
        if let Some(old) =
            old.filter(|old| old["spec"] != object["spec"] || is_terminating(old) != is_terminating(&object))
        {
            object["metadata"]["generation"] = (old["metadata"]["generation"].as_i64().unwrap_or(0) + 1).into();
        }
        self.version += 1;
        let version = self.version;
        let metadata = &object["metadata"];
        let is_finalized = items(&metadata["finalizers"]).next().is_none()
            && metadata["deletionGracePeriodSeconds"].as_i64().unwrap_or(0) == 0;
        let is_gone = is_terminating(&object) && is_finalized;
        object["metadata"]["resourceVersion"] = version.to_string().into();
        let shared = Arc::new(object.clone());
        if is_gone {
            self.objects.remove(key);
            self.applied.remove(key);
        } else {
            self.objects.insert(key.clone(), shared.clone());
        }
        self.log.push(Change { key: key.clone(), version, object: shared, is_gone });
        object
    }

    /// Changes an object in place, without any check. None if it does not exist.
    pub fn edit(&mut self, key: &Key, change: impl FnOnce(&mut Value)) -> Option<Value> {
        let mut object = self.get(key)?.clone();
        change(&mut object);
        Some(self.put(key, object))
    }

    /// Deletes in the background. A pod that has a node stays until its kubelet is done with it.
    pub fn delete(&mut self, key: &Key) -> Option<Value> {
        let now = self.timestamp();
        self.edit(key, |object| {
            if !is_terminating(object) {
                let is_running = key.kind == Kind::Pod && !object["spec"]["nodeName"].is_null();
                object["metadata"]["deletionTimestamp"] = now;
                object["metadata"]["deletionGracePeriodSeconds"] = if is_running { 30 } else { 0 }.into();
            }
        })
    }

    /// The namespace's objects are deleted when garbage is next collected.
    pub fn delete_namespace(&mut self, name: &str) {
        self.terminating_namespaces.insert(name.into());
    }

    /// Deletes what has lost its owners or its namespace, and removes the protection from deleted PVCs that no pod uses.
    pub fn collect_garbage(&mut self) {
        if !self.terminating_namespaces.is_empty() {
            let contents = Vec::from_iter(
                self.objects.keys().filter(|key| self.terminating_namespaces.contains(&key.namespace)).cloned(),
            );
            self.terminating_namespaces.retain(|name| contents.iter().any(|key| key.namespace == *name));
            contents.iter().for_each(|key| _ = self.delete(key));
        }
        let uids: HashSet<&str> = self.all().map(|(_, object)| text(&object["metadata"]["uid"])).collect();
        let is_gone =
            |owner: &Value| !uids.contains(text(&owner["uid"])) && text(&owner["kind"]).parse::<Kind>().is_ok();
        let is_orphan = |object: &Value| {
            let mut owners = items(&object["metadata"]["ownerReferences"]).peekable();
            owners.peek().is_some() && !is_terminating(object) && owners.all(is_gone)
        };
        let orphans: Vec<Key> =
            self.all().filter(|(_, object)| is_orphan(object)).map(|(key, _)| key.clone()).collect();
        orphans.iter().for_each(|key| _ = self.delete(key));

        let deleted = self.list(Kind::PersistentVolumeClaim).filter(|(_, claim)| is_terminating(claim));
        let mut deleted: Vec<Key> = deleted.map(|(key, _)| key.clone()).collect();
        if !deleted.is_empty() {
            let used: HashSet<Key> = self.list(Kind::Pod).flat_map(|(key, pod)| claims(key, pod)).collect();
            deleted.retain(|key| !used.contains(key));
        }
        for key in deleted {
            self.edit(&key, |claim| {
                claim["metadata"]["finalizers"] =
                    items(&claim["metadata"]["finalizers"]).filter(|name| *name != CLAIM_PROTECTION).cloned().collect();
            });
        }
    }
}

fn set_defaults(key: &Key, object: &mut Value, old: Option<&Value>) {
    match key.kind {
        Kind::RabbitmqCluster => ashlar_api::topology::RabbitmqCluster::fill_defaults(object),
        Kind::Secret => {
            let Some(Value::Object(texts)) = object.as_object_mut().and_then(|fields| fields.remove("stringData"))
            else {
                return;
            };
            let encoded = texts.into_iter().map(|(name, value)| (name, BASE64_STANDARD.encode(text(&value)).into()));
            json_patch::merge(object, &json!({"data": Value::Object(encoded.collect())}));
        }
        Kind::Service if ["NodePort", "LoadBalancer"].contains(&text(&object["spec"]["type"])) => {
            let existing = old.into_iter().flat_map(|old| items(&old["spec"]["ports"]));
            let ports = object["spec"].get_mut("ports").and_then(Value::as_array_mut).into_iter().flatten();
            for port in ports.filter(|port| port.is_object() && port["nodePort"].is_null()) {
                let kept = existing
                    .clone()
                    .find(|existing| existing["port"] == port["port"])
                    .and_then(|existing| existing["nodePort"].as_u64());
                let mixed = key
                    .name
                    .bytes()
                    .fold(port["port"].as_u64().unwrap_or(0) % 2768, |sum, byte| (sum * 31 + u64::from(byte)) % 2768);
                port["nodePort"] = kept.unwrap_or(30_000 + mixed).into();
            }
            if object["spec"]["type"] == "LoadBalancer" && object["status"].is_null() {
                object["status"] = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}});
            }
        }
        _ => {}
    }
}
