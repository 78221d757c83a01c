//! One reconcile of an object whose broker has been resolved.

use ashlar_api::{
    Reason, Wait,
    topology::{EntityId, EntityKind, TopologyStatus},
};
use ashlar_kinds::{Key, Kind};
use ashlar_runtime::{Context, Event};
use ashlar_shared::pause;

use super::{Halt, Resource, Step, reference};
use crate::broker::{Broker, Change, Entity, Failure};

/// The placeholder for the ID of a broker that does not show it to this login.
pub const UNKNOWN_BROKER: &str = "unknown";

/// The global parameter that holds the random ID which a broker generated at its first start.
pub fn cluster_id() -> EntityId {
    EntityId::new(EntityKind::GlobalParameter, "", "internal_cluster_id")
}

pub struct Session<'s, 'a> {
    pub ctx: &'s mut Context<'a>,
    pub resource: Resource<'a>,
    pub status: &'s mut TopologyStatus,
    /// The cluster or connection Secret.
    pub target: Key,
    pub broker: Broker,
}

impl<'s, 'a> Session<'s, 'a> {
    pub fn open(ctx: &'s mut Context<'a>, resource: Resource<'a>, status: &'s mut TopologyStatus) -> Step<Self> {
        let (target, connection) = reference::resolve(ctx, resource)?;
        let broker = reference::complete(ctx, &target, connection)?;
        if target.kind == Kind::Cluster && ctx.pause.is_none() {
            ctx.pause = pause::of_cluster(ctx, &target);
        }
        Ok(Self { ctx, resource, status, target, broker })
    }

    /// The entity as the broker has it. Halts until a poll has read it.
    pub fn actual(&mut self, id: &EntityId) -> Step<Option<&'a Entity>> {
        let observation = self.ctx.observe(&self.broker, id).ok_or(Halt::Reading)?;
        observation.as_ref().map(Option::as_ref).map_err(|failure| self.explain(id, failure).into())
    }

    /// The broker's ID. Empty if the broker does not show it.
    pub fn cluster_id(&mut self, broker: &Broker) -> Step<&'a str> {
        match self.ctx.observe(broker, &cluster_id()) {
            None => Err(Halt::Reading),
            Some(Ok(Some(Entity::Parameter(id)))) => Ok(id.as_str().unwrap_or_default()),
            Some(_) => Ok(""),
        }
    }

    /// Requests a change and ends the reconcile. The next reconcile sees the result.
    pub fn change(&mut self, change: Change, event: Option<Event>) -> Halt {
        let id = change.id().clone();
        match self.ctx.mutate(&self.broker, change, event) {
            Ok(()) => Halt::Acting,
            Err(failure) => self.explain(&id, failure).into(),
        }
    }

    /// Whether the entity is the operator's own user or one of its permissions.
    pub fn is_own_access(&self, id: &EntityId) -> bool {
        matches!(id.kind, EntityKind::User | EntityKind::Permission) && id.user == self.broker.connection.username
    }

    fn explain(&self, id: &EntityId, failure: &Failure) -> Wait {
        match failure {
            Failure::Unreachable(cause) => self
                .target
                .wait(Reason::BrokerUnreachable, format!("{}: {cause}", self.broker.connection.url))
                .with_remedy("Check the broker, its address and its credentials."),
            Failure::Refused(cause) => entity_wait(id, Reason::BrokerRefused, format!("the broker refuses: {cause}"))
                .with_remedy("Remove the cause. The request is repeated."),
            Failure::Guarded(cause) => entity_wait(id, Reason::DeletionBlocked, cause)
                .with_remedy("Drain the queue, or take deleteIfEmpty and deleteIfUnused off its Queue."),
            Failure::NotTaken(cause) => {
                entity_wait(id, Reason::BrokerDiffers, cause).with_remedy("Declare it as the broker has it.")
            }
        }
    }
}

/// A wait whose subject is an entity in the broker.
pub fn entity_wait(id: &EntityId, reason: Reason, message: impl Into<String>) -> Wait {
    Wait { reason, object: id.object_name(), message: message.into(), ..Default::default() }
}
