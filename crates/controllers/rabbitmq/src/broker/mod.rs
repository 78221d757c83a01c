//! RabbitMQ brokers as controllers see them: the entities that they hold, and the changes that can be requested.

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

    fn difference(desired: &Entity, actual: &Entity) -> Option<String> {
        desired.difference(actual)
    }

    fn has_side_effects(change: &Change) -> bool {
        match change {
            // A new vhost comes with exchanges.
            Change::Put(id, _) => id.kind == EntityKind::Vhost,
            // The broker also deletes whatever depends on a deleted entity.
            Change::Delete(id, _) => {
                matches!(id.kind, EntityKind::Vhost | EntityKind::User | EntityKind::Exchange | EntityKind::Queue)
            }
        }
    }
}

/// An address and login of a broker. Two logins may see different entities, so each is cached separately.
#[derive(Clone, Default, Serialize)]
pub struct Connection {
    /// The URL up to `/api/`, without credentials.
    pub url: String,
    pub username: String,
    pub password: String,
    /// CA certificates in PEM, trusted besides the system's roots.
    pub authorities: String,
    /// The name that the certificate must hold, if that is not the URL's.
    pub server_name: String,
}

/// A condition that is checked with the broker just before a deletion. An entity that does not exist meets it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Guard {
    /// A queue without messages, or a vhost without queues.
    Empty(EntityId),
    /// A queue without consumers.
    Unused(EntityId),
    /// A queue or exchange without bindings.
    Unbound(EntityId),
}
