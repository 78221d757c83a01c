//! The Cluster that a user asks for, and random edits to it.

use fastrand::Rng;
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Single,
    /// A store, and a proxy after it.
    Ordered,
    /// Shards, and a second Cluster that borrows their address and password.
    Sharded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Desired {
    pub shape: Shape,
    pub replicas: usize,
    pub shards: usize,
    pub is_stopped: bool,
    is_large: bool,
    is_upgraded: bool,
    is_protected: bool,
    /// Which of the user's own passwords is in use. None lets the operator generate one.
    pub password: Option<u8>,
}

impl Desired {
    pub fn plain(shape: Shape) -> Self {
        Self {
            shape,
            replicas: 3,
            shards: 3,
            is_stopped: false,
            is_large: false,
            is_upgraded: false,
            is_protected: false,
            password: None,
        }
    }

    pub fn new(rng: &mut Rng) -> Self {
        let shape = [Shape::Single, Shape::Single, Shape::Ordered, Shape::Sharded][rng.usize(..4)];
        Self { password: rng.bool().then_some(0), ..Self::plain(shape) }.resized(rng).resharded(rng)
    }

    fn resized(self, rng: &mut Rng) -> Self {
        Self {
            replicas: if self.shape == Shape::Single { [1, 2, 3, 3, 3, 4][rng.usize(..6)] } else { rng.usize(1..=2) },
            ..self
        }
    }

    fn resharded(self, rng: &mut Rng) -> Self {
        Self { shards: if self.shape == Shape::Sharded { rng.usize(1..=3) } else { 1 }, ..self }
    }

    pub fn edited(self, rng: &mut Rng) -> Self {
        match rng.u8(..9) {
            0 | 1 => self.resized(rng),
            2 | 3 if self.shape == Shape::Sharded => self.resharded(rng),
            2..=4 => Self { is_large: !self.is_large, ..self },
            5 => Self { is_upgraded: !self.is_upgraded, ..self },
            6 => Self { password: self.password.map(|number| 1 - number), ..self },
            7 => Self { is_protected: !self.is_protected, ..self },
            _ => Self { is_stopped: !self.is_stopped, ..self },
        }
    }

    /// Pods that are stopped cannot join or leave, so a run ends with them started.
    pub fn started(self) -> Self {
        Self { is_stopped: false, ..self }
    }

    /// Takes from a spec that OpsRequests have edited the fields that decide which data may be deleted.
    pub fn with_spec(self, spec: &Value) -> Self {
        let sharding = &spec["shardings"][0];
        let components = spec["componentSpecs"].as_array().into_iter().flatten();
        let store = components.last().unwrap_or(&sharding["template"]);
        let count = |number: &Value| number.as_u64().unwrap_or(1) as usize;
        Self {
            replicas: count(&store["replicas"]),
            shards: count(&sharding["shards"]),
            is_stopped: store["stop"] == true,
            ..self
        }
    }

    pub fn unprotected(self) -> Self {
        Self { is_protected: false, ..self }
    }

    pub fn manifests(self) -> Vec<Value> {
        let mut store = json!({
            "name": "store",
            "componentDef": "store",
            "serviceVersion": if self.is_upgraded { "2.0.0" } else { "1.0.0" },
            "replicas": self.replicas,
            "stop": self.is_stopped,
            "tls": self.password.is_some(),
            "resources": {"limits": {"cpu": "1", "memory": if self.is_large { "2Gi" } else { "1Gi" }}},
            "volumeClaimTemplates": [{"name": "data", "spec": {"resources": {"requests": {"storage": "1Gi"}}}}],
        });
        let secret = self.password.map(|number| {
            store["systemAccounts"] = json!([{"name": "admin", "secretRef": {"name": "mine"}}]);
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "mine"}, "stringData": {"password": format!("password-{number}")}})
        });
        let proxy = |secret: &str| json!({"name": "proxy", "componentDef": "proxy", "systemAccounts": [{"name": "borrowed", "secretRef": {"name": secret}}]});
        let mut all = Vec::from_iter(secret);
        let mut spec = match self.shape {
            Shape::Single => json!({"componentSpecs": [store]}),
            Shape::Ordered => {
                json!({"clusterDef": "tiers", "componentSpecs": [proxy("db-store-account-admin"), store]})
            }
            Shape::Sharded => {
                let mut proxy = proxy("db-shard-admin");
                proxy["serviceRefs"] = json!([{"name": "store", "clusterServiceSelector": {"cluster": "db", "service": {"service": "any"}}}]);
                all.push(cluster("front", json!({"terminationPolicy": "Delete", "componentSpecs": [proxy]})));
                json!({
                    "services": [{"name": "any", "componentSelector": "shard", "spec": {"ports": [{"port": 1}]}}],
                    "shardings": [{"name": "shard", "shardingDef": "store", "shards": self.shards, "template": store}],
                })
            }
        };
        spec["terminationPolicy"] = if self.is_protected { "DoNotTerminate" } else { "Delete" }.into();
        all.push(cluster("db", spec));
        all
    }
}

fn cluster(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "apps.kubeblocks.io/v1", "kind": "Cluster", "metadata": {"name": name}, "spec": spec})
}
