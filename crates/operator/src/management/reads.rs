//! Where the management API shows each kind of entity, and how its answers are read.

use ashlar_api::topology::{EntityId, EntityKind, QUEUE_TYPE, Table};
use ashlar_planner::broker::{Credential, Entity, Failure, Listing, Observation, Query};
use serde::Deserialize;
use serde_json::Value;
use serde_with::DefaultOnError;

use super::client::{Client, path};

/// Statistics are most of what a list costs the broker.
const ROUTING_COLUMNS: &str = "?disable_stats=true&columns=vhost,name,type,durable,auto_delete,arguments";

/// An item of any list. Versions differ in how they show what is unset, and one odd item must not spoil the rest.
#[serde_with::apply(_ => #[serde(with = "serde_with::As::<DefaultOnError>")])]
#[derive(Default, Deserialize)]
#[serde(default)]
struct Record {
    #[serde(rename = "apply-to")]
    apply_to: String,
    arguments: Table,
    auto_delete: bool,
    configure: String,
    default_queue_type: String,
    definition: Table,
    description: String,
    destination: String,
    destination_type: String,
    durable: bool,
    exchange: String,
    hashing_algorithm: String,
    name: String,
    password_hash: String,
    pattern: String,
    priority: i64,
    properties_key: String,
    read: String,
    routing_key: String,
    source: String,
    tags: Vec<String>,
    tracing: bool,
    r#type: String,
    user: String,
    value: Value,
    vhost: String,
    write: String,
}

fn collection(kind: EntityKind) -> &'static str {
    match kind {
        EntityKind::GlobalParameter => "global-parameters",
        EntityKind::Vhost => "vhosts",
        EntityKind::VhostLimit => "vhost-limits",
        EntityKind::User => "users",
        EntityKind::UserLimit => "user-limits",
        EntityKind::Permission => "permissions",
        EntityKind::TopicPermission => "topic-permissions",
        EntityKind::Policy => "policies",
        EntityKind::OperatorPolicy => "operator-policies",
        EntityKind::Exchange => "exchanges",
        EntityKind::Queue => "queues",
        EntityKind::Binding => "bindings",
        EntityKind::FederationUpstream => "parameters/federation-upstream",
        EntityKind::Shovel => "parameters/shovel",
    }
}

/// The path of the entity or, for a kind that [`is_listed`], of the shortest list that has it.
pub fn location(id: &EntityId) -> String {
    use EntityKind::*;
    let EntityId { vhost, name, user, exchange, .. } = id;
    let segments: &[&str] = match id.kind {
        GlobalParameter => &[name],
        Vhost | VhostLimit => &[vhost],
        User | UserLimit => &[user],
        Permission | TopicPermission => &[vhost, user],
        Binding => &[vhost, "e", exchange, if id.to_exchange { "e" } else { "q" }, name],
        Policy | OperatorPolicy | Exchange | Queue | FederationUpstream | Shovel => &[vhost, name],
    };
    format!("{}/{}", collection(id.kind), path(segments))
}

/// Whether the entities of this kind can be read only as part of a list.
fn is_listed(kind: EntityKind) -> bool {
    matches!(kind, EntityKind::VhostLimit | EntityKind::UserLimit | EntityKind::TopicPermission | EntityKind::Binding)
}

fn options(kind: EntityKind) -> &'static str {
    match kind {
        EntityKind::Queue | EntityKind::Exchange => ROUTING_COLUMNS,
        EntityKind::Vhost => "?disable_stats=true",
        _ => "",
    }
}

async fn records(client: &Client, id: &EntityId) -> Result<Vec<Record>, Failure> {
    let path = location(id) + options(id.kind);
    if is_listed(id.kind) {
        Ok(client.list(&path).await?.collect())
    } else {
        Ok(client.get::<Record>(&path).await?.into_iter().collect())
    }
}

pub async fn list(client: &Client, query: &Query) -> Listing {
    let (kind, records) = match query {
        Query::One(id) => (id.kind, records(client, id).await?),
        Query::All(kind) => (*kind, client.list(&[collection(*kind), options(*kind)].concat()).await?.collect()),
    };
    Ok(records.into_iter().flat_map(|record| record.entities(kind)).collect())
}

pub async fn one(client: &Client, id: &EntityId) -> Observation {
    let listing = list(client, &Query::One(id.clone().into())).await?;
    Ok(listing.into_iter().find(|(other, _)| other == id).map(|(_, entity)| entity))
}

/// What the broker calls a binding among those with the same ends. It cannot be worked out from the binding.
pub async fn properties_key(client: &Client, id: &EntityId) -> Result<Option<String>, Failure> {
    let records = records(client, id).await?;
    let is_same =
        |record: &Record| record.routing_key == id.routing_key && record.arguments.canonical() == id.arguments;
    Ok(records.into_iter().find(is_same).map(|record| record.properties_key))
}

impl Record {
    fn entities(mut self, kind: EntityKind) -> Vec<(EntityId, Entity)> {
        use EntityKind::*;
        let Self { durable, auto_delete, tracing, priority, .. } = self;
        let tags = self.tags.into_iter().filter(|tag| !tag.is_empty()).collect();
        let id = EntityId { kind, vhost: self.vhost, name: self.name, ..Default::default() };
        let found = match kind {
            VhostLimit | UserLimit => {
                let id = EntityId { user: self.user, name: String::new(), ..id };
                let limit = |(name, value): (&String, &Value)| {
                    let value = value.as_i64().filter(|value| *value >= 0)?;
                    Some((EntityId { name: name.clone(), ..id.clone() }, Entity::Limit(value)))
                };
                return self.value.as_object().into_iter().flatten().filter_map(limit).collect();
            }
            GlobalParameter | FederationUpstream | Shovel => (id, Entity::Parameter(self.value)),
            Vhost => {
                let default_queue_type =
                    Some(self.default_queue_type).filter(|name| !matches!(name.as_str(), "" | "undefined"));
                (
                    EntityId::vhost(&id.name),
                    Entity::Vhost { description: self.description, tags, tracing, default_queue_type },
                )
            }
            User => {
                let credential = Credential::Hash { algorithm: self.hashing_algorithm, hash: self.password_hash };
                (EntityId::user(&id.name), Entity::User { tags, credential })
            }
            Permission | TopicPermission => (
                EntityId { user: self.user, exchange: self.exchange, ..id },
                Entity::Rights { configure: self.configure, write: self.write, read: self.read },
            ),
            Policy | OperatorPolicy => (
                id,
                Entity::Policy {
                    pattern: self.pattern,
                    apply_to: self.apply_to,
                    priority,
                    definition: self.definition,
                },
            ),
            Exchange => (id, Entity::Exchange { r#type: self.r#type, durable, auto_delete, arguments: self.arguments }),
            Queue => {
                self.arguments.0.remove(QUEUE_TYPE);
                (id, Entity::Queue { r#type: Some(self.r#type), durable, auto_delete, arguments: self.arguments })
            }
            // Each queue has a binding from the default exchange, which nobody can declare.
            Binding if self.source.is_empty() => return Vec::new(),
            Binding => {
                let to_exchange = self.destination_type == "exchange";
                let arguments = self.arguments.canonical();
                let name = self.destination;
                let exchange = self.source;
                let routing_key = self.routing_key;
                (EntityId { name, exchange, to_exchange, routing_key, arguments, ..id }, Entity::Binding)
            }
        };
        vec![found]
    }
}
