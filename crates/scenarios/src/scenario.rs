//! The harness: a model of Kubernetes, and a transcript of what the operator does in it.

use ashlar_model::{JournalEntry, World};
use ashlar_planner::{Key, Kind, Verb};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Value, json};

pub struct Scenario {
    pub world: World,
    /// The steps that [`Self::step`] has recorded. It has reasons and names, and none of the operator's sentences.
    pub transcript: String,
    /// Where the last [`Self::settle`] began in the world's journal.
    journal_start: usize,
    /// How much of the server's log has been checked.
    checked_changes: usize,
}

/// The key of an object in the namespace `default`, or of a cluster-wide one.
pub fn key(kind: Kind, name: &str) -> Key {
    Key::new(kind, if kind.is_namespaced() { "default" } else { "" }, name)
}

pub fn parse(yaml: &str) -> Vec<Value> {
    ashlar_manifests::parse("scenario", yaml).unwrap().into_iter().map(|manifest| manifest.body).collect()
}

/// A manifest with `fields` beside its metadata.
pub fn object(kind: Kind, name: &str, fields: Value) -> Value {
    let api_version = kind.resource().api_version;
    merged(json!({"apiVersion": api_version, "kind": kind.name(), "metadata": {"name": name}}), fields)
}

pub fn merged(mut base: Value, patch: Value) -> Value {
    json_patch::merge(&mut base, &patch);
    base
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Null if the object has no such condition.
pub fn condition<'a>(object: &'a Value, name: &str) -> &'a Value {
    items(&object["status"]["conditions"]).find(|condition| condition["type"] == name).unwrap_or(&Value::Null)
}

/// The reason, the kind and the name, such as `MissingObject Secret mine`.
fn summary(wait: &Value) -> String {
    [&wait["reason"], &wait["object"]["kind"], &wait["object"]["name"]].map(text).join(" ")
}

impl Scenario {
    /// An empty world, without any definitions.
    pub fn new() -> Self {
        let world = World::new(Timestamp::from_second(1_800_000_000).unwrap(), "cluster.local").unwrap();
        Self { world, transcript: String::new(), journal_start: 0, checked_changes: 0 }
    }

    pub fn apply(&mut self, manifest: &Value) {
        self.world.apply(manifest).unwrap();
    }

    /// Without one, a pod that has no node is blamed on its PVC.
    pub fn add_default_storage_class(&mut self) {
        let metadata = json!({"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}});
        let binding = "WaitForFirstConsumer";
        let class = json!({"metadata": metadata, "provisioner": "example.test/disks", "volumeBindingMode": binding});
        self.apply(&object(Kind::StorageClass, "standard", class));
    }

    pub fn apply_yaml(&mut self, yaml: &str) {
        for manifest in parse(yaml) {
            self.apply(&manifest);
        }
    }

    #[track_caller]
    pub fn patch(&mut self, kind: Kind, name: &str, patch: Value) {
        self.world.server.execute(&key(kind, name), Verb::Patch, &patch).map_err(|refusal| refusal.message).unwrap();
    }

    /// Sets the field at a JSON pointer. Its parent must exist.
    #[track_caller]
    pub fn set(&mut self, kind: Kind, name: &str, pointer: &str, value: Value) {
        let patch = json!([{"op": "add", "path": pointer, "value": value}]);
        self.world.server.execute(&key(kind, name), Verb::Edit, &patch).map_err(|refusal| refusal.message).unwrap();
    }

    /// Sets a field of the Cluster's first component.
    #[track_caller]
    pub fn change(&mut self, cluster: &str, field: &str, value: Value) {
        self.set(Kind::Cluster, cluster, &format!("/spec/componentSpecs/0/{field}"), value);
    }

    #[track_caller]
    pub fn delete(&mut self, kind: Kind, name: &str) {
        assert!(self.world.server.delete(&key(kind, name)).is_some(), "there is no {}", key(kind, name));
    }

    /// Makes a lifecycle action fail in every pod, until [`Self::allow`].
    pub fn refuse(&mut self, action: &str) {
        self.world.engines.failing_actions.insert(action.into(), "the engine refuses".into());
    }

    pub fn allow(&mut self, action: &str) {
        self.world.engines.failing_actions.remove(action);
    }

    /// Makes a pod the primary, as an election would.
    pub fn elect(&mut self, pod: &str) {
        let object = self.get(Kind::Pod, pod).clone();
        self.world.engines.elect(&key(Kind::Pod, pod), &object);
    }

    /// Runs until nothing happens any more, and checks what must hold in every scenario: each write is permitted, and
    /// no Cluster or Component is ever unready without a wait.
    #[track_caller]
    pub fn settle(&mut self) {
        self.journal_start = self.world.journal.len();
        self.world.settle().unwrap();
        assert!(self.world.forbidden_writes.is_empty(), "{:#?}", self.world.forbidden_writes);
        for change in &self.world.server.log[self.checked_changes..] {
            let status = &change.object["status"];
            let is_unready = !["", "Running", "Stopped"].contains(&text(&status["phase"]));
            if is_unready && matches!(change.key.kind, Kind::Cluster | Kind::Component) {
                assert!(!text(&status["waits"][0]["message"]).is_empty(), "{} has no wait: {status}", change.key);
            }
        }
        self.checked_changes = self.world.server.log.len();
    }

    /// Settles, and records under `title` what was created, deleted and called, and how things stand afterwards.
    #[track_caller]
    pub fn step(&mut self, title: &str) {
        self.settle();
        let mut lines = vec![format!("# {title}")];
        lines.extend(self.world.journal[self.journal_start..].iter().filter_map(describe));
        for kind in [Kind::Cluster, Kind::OpsRequest, Kind::Rollout, Kind::Backup] {
            for (key, object) in self.world.server.list(kind) {
                let status = &object["status"];
                if kind == Kind::OpsRequest && status["completionTimestamp"].is_string() {
                    continue;
                }
                let phase = status["phase"].as_str().unwrap_or(text(&status["state"]));
                lines.push(format!("=> {} {} is {phase}", kind.name(), key.name));
                lines.extend(items(&status["waits"]).map(|wait| format!("     waits: {}", summary(wait))));
            }
        }
        self.transcript += &(lines.join("\n") + "\n\n");
    }

    pub fn find(&self, kind: Kind, name: &str) -> Option<&Value> {
        self.world.server.get(&key(kind, name))
    }

    #[track_caller]
    pub fn get(&self, kind: Kind, name: &str) -> &Value {
        let Some(object) = self.find(kind, name) else { panic!("there is no {name} among {:?}", self.names(kind)) };
        object
    }

    #[track_caller]
    pub fn uid(&self, kind: Kind, name: &str) -> String {
        text(&self.get(kind, name)["metadata"]["uid"]).into()
    }

    pub fn names(&self, kind: Kind) -> Vec<&str> {
        self.world.server.list(kind).map(|(key, _)| key.name.as_str()).collect()
    }

    pub fn uids(&self, kind: Kind) -> Vec<String> {
        self.world.server.list(kind).map(|(_, object)| text(&object["metadata"]["uid"]).into()).collect()
    }

    #[track_caller]
    pub fn password(&self, secret: &str) -> String {
        let encoded = text(&self.get(Kind::Secret, secret)["data"]["password"]);
        String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap()).unwrap()
    }

    /// The value of `parameter` in each call of `action` that succeeded during the last [`Self::settle`].
    pub fn calls(&self, action: &str, parameter: &str) -> Vec<&str> {
        let mut values = Vec::new();
        for entry in &self.world.journal[self.journal_start..] {
            if let JournalEntry::Called { action: called, parameters, .. } = entry
                && called == action
            {
                values.push(parameters.get(parameter).map_or("", String::as_str));
            }
        }
        values
    }

    /// Settles, and returns the Cluster's first wait. That must be `expected` (reason, kind and name), have `words` in
    /// its message, and be the reason why the Cluster is not ready.
    #[track_caller]
    pub fn expect_wait(&mut self, cluster: &str, expected: &str, words: &str) -> Value {
        self.settle();
        let object = self.get(Kind::Cluster, cluster);
        let wait = &object["status"]["waits"][0];
        assert!(summary(wait) == expected && text(&wait["message"]).contains(words), "{:#}", object["status"]);
        let ready = condition(object, "Ready");
        assert!(ready["status"] == "False" && ready["reason"] == wait["reason"], "{:#}", object["status"]);
        wait.clone()
    }

    /// Settles. The Cluster must then be running, and wait for nothing.
    #[track_caller]
    pub fn expect_running(&mut self, cluster: &str) {
        self.settle();
        let status = &self.get(Kind::Cluster, cluster)["status"];
        assert!(status["phase"] == "Running" && status["waits"].is_null(), "{status:#}");
    }

    /// Neither the Cluster exists, nor anything that is named after it.
    #[track_caller]
    pub fn assert_nothing_left(&self, cluster: &str) {
        let prefix = format!("{cluster}-");
        let keys = self.world.server.all().map(|(key, _)| key);
        let left = Vec::from_iter(keys.filter(|key| key.name == cluster || key.name.contains(&prefix)));
        assert!(left.is_empty(), "{left:?}");
    }
}

/// A line of the transcript. Changes to the metadata or spec of an existing object are left out, except those that
/// restart or resize a pod.
fn describe(entry: &JournalEntry) -> Option<String> {
    match entry {
        JournalEntry::Wrote { key, is_new: true, .. } => Some(format!("create {} {}", key.kind.name(), key.name)),
        JournalEntry::Wrote { key, verb: verb @ (Verb::Delete | Verb::Update | Verb::Resize), .. } => {
            Some(format!("{verb} {} {}", key.kind.name(), key.name))
        }
        JournalEntry::Wrote { .. } => None,
        JournalEntry::Called { action, pod, parameters } => {
            let shown = parameters.iter().filter(|(name, _)| name.ends_with("_NAME") || name.ends_with("_ROLE"));
            let shown: String = shown.map(|(name, value)| format!(" {name}={value}")).collect();
            Some(format!("call {action} in {}{shown}", pod.name))
        }
        JournalEntry::DeclaredLogin { pod, declaration } => {
            Some(format!("declare {} ({:?}) in {}", declaration.login.current_name(), declaration.intent, pod.name))
        }
        JournalEntry::Declared { id, .. } => Some(format!("declare {id}")),
        JournalEntry::Deleted(id) => Some(format!("delete {id}")),
    }
}
