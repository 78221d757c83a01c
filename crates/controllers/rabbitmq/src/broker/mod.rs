//! RabbitMQ brokers as controllers see them: what they hold, and what can be asked of them.

mod entity;

use ashlar_api::topology::{EntityId, EntityKind};
use ashlar_runtime::external::{self, External};
use serde::Serialize;

pub use self::entity::{Credential, Entity, SHA512};
pub use ashlar_runtime::external::Failure;

pub type Broker = external::Server<RabbitMq>;
pub type Change = external::Change<RabbitMq>;
pub type Listing = external::Listing<RabbitMq>;
pub type Mutation = external::Mutation<RabbitMq>;
pub type MutationResult = external::MutationResult<RabbitMq>;
pub type Observation = external::Observation<RabbitMq>;
pub type Poll = external::Poll<RabbitMq>;
pub type Query = external::Query<RabbitMq>;

/// A broker's management API.
#[derive(Clone, Debug)]
pub struct RabbitMq;

impl External for RabbitMq {
    const NAME: &'static str = "broker";

    type Connection = Connection;
    type Collection = EntityKind;
    type Id = EntityId;
    type Entity = Entity;
    type Guard = Guard;

    fn collection(id: &EntityId) -> EntityKind {
        id.kind
    }

    fn first_id(kind: EntityKind) -> EntityId {
        EntityId::new(kind, "", "")
    }

    fn difference(desired: &Entity, held: &Entity) -> Option<String> {
        desired.difference(held)
    }

    fn has_side_effects(change: &Change) -> bool {
        match change {
            // A new vhost comes with exchanges.
            Change::Put(id, _) => id.kind == EntityKind::Vhost,
            // The broker drops what depends on a deleted thing.
            Change::Delete(id, _) => {
                matches!(id.kind, EntityKind::Vhost | EntityKind::User | EntityKind::Exchange | EntityKind::Queue)
            }
        }
    }
}

/// One way into a broker. Two logins may see different things, so each has its own picture.
#[derive(Clone, Default, Serialize)]
pub struct Connection {
    /// What precedes `/api/`. It holds no credentials.
    pub url: String,
    pub username: String,
    pub password: String,
    /// PEM, trusted besides the system's roots.
    pub authorities: String,
    /// The name that the certificate must hold, if that is not the URL's.
    pub server_name: String,
}

/// Checked with the broker just before a deletion. It holds for a thing that does not exist.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Guard {
    /// A queue without messages, or a vhost without queues.
    Empty(EntityId),
    /// A queue without consumers.
    Unused(EntityId),
    /// A queue or exchange without bindings.
    Unbound(EntityId),
}
