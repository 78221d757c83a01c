//! What the user declares in a broker: some objects, each in one of a few forms.

use ashlar_planner::Kind;
use fastrand::Rng;
use serde_json::{Value, json};

pub const LIVE: &str = "http://live";
pub const DEAD: &str = "http://dead";

/// Each digit picks a form. For the last three objects, 0 means that there is none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Desired([u8; 9]);

impl Desired {
    pub fn new(rng: &mut Rng) -> Self {
        Self([(); 9].map(|()| rng.u8(..3)))
    }

    pub fn edited(mut self, rng: &mut Rng) -> Self {
        let index = rng.usize(..9);
        let partitions = self.0[0];
        self.0[index] = rng.u8(..3);
        self.0[0] = self.0[0].max(partitions);
        self
    }

    /// Each manifest, and whether its object is to exist.
    pub fn manifests(self) -> Vec<(Value, bool)> {
        let [partitions, limits, name, password, grant, uri, route, policy, twin] = self.0;
        let secret = |name: &str, data: Value| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data});
        let object = |kind: Kind, name: &str, mut spec: Value| {
            spec["rabbitmqClusterReference"] =
                json!({"connectionSecret": {"name": if name == "unlucky" { "dead" } else { "live" }}});
            json!({"apiVersion": kind.resource().api_version, "kind": kind.to_string(), "metadata": {"name": name}, "spec": spec})
        };
        let limit = (limits > 0).then_some(limits);
        let (vhost, user) = [("app", "imported"), ("/", "imported"), ("app", "generated")][usize::from(grant)];
        let constant = [
            secret("live", json!({"uri": LIVE, "username": "root", "password": "root"})),
            secret("dead", json!({"uri": DEAD, "username": "root", "password": "root"})),
            secret("login", json!({"username": format!("user-{name}"), "password": format!("password-{password}")})),
            secret("uris", json!({"srcUri": "amqp://", "destUri": format!("amqp://{uri}")})),
            object(Kind::Queue, "unlucky", json!({"name": "plain"})),
            object(Kind::Vhost, "app", json!({"name": "app", "limits": {"queues": limit}, "tracing": limits == 2})),
            object(
                Kind::User,
                "imported",
                json!({"importCredentialsSecret": {"name": "login"}, "limits": {"channels": limit}}),
            ),
            object(Kind::User, "generated", json!({})),
            object(
                Kind::Permission,
                "grant",
                json!({"vhost": vhost, "userReference": {"name": user}, "permissions": {"read": ".*"}}),
            ),
            object(Kind::Exchange, "events", json!({"name": "events", "vhost": "app"})),
            object(Kind::Queue, "plain", json!({"name": "plain", "vhost": "app"})),
            object(
                Kind::Queue,
                "guarded",
                json!({"name": "guarded", "vhost": "app", "type": "quorum", "deleteIfEmpty": true}),
            ),
            object(Kind::Queue, "retained", json!({"name": "retained", "vhost": "app", "deletionPolicy": "retain"})),
            object(
                Kind::Shovel,
                "mover",
                json!({"name": "mover", "vhost": "app", "srcQueue": "plain", "uriSecret": {"name": "uris"}}),
            ),
            object(Kind::SuperStream, "sales", json!({"name": "sales", "vhost": "app", "partitions": partitions + 1})),
        ];
        let binding = json!({"vhost": "app", "source": "events", "destination": "plain", "destinationType": "queue", "routingKey": route.to_string()});
        let optional = [
            (object(Kind::Binding, "route", binding), route > 0),
            (
                object(
                    Kind::Policy,
                    "cap",
                    json!({"name": "cap", "pattern": ".*", "definition": {"max-length": policy}}),
                ),
                policy > 0,
            ),
            (object(Kind::Queue, "twin", json!({"name": "plain", "vhost": "app"})), twin > 0),
        ];
        constant.into_iter().map(|manifest| (manifest, true)).chain(optional).collect()
    }
}
