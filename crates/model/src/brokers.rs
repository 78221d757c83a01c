//! RabbitMQ brokers: what they hold, what they refuse, and what goes with a deleted thing.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use ashlar_api::topology::{EntityId, EntityKind};
use ashlar_planner::{
    Key,
    broker::{Change, Credential, Entity, Failure, Guard, Listing, Mutation, MutationResult, Poll, Query, SHA512},
};
use jiff::Timestamp;

use crate::{Deed, Operator};

const BUILT_IN_EXCHANGES: [(&str, &str); 5] = [
    ("amq.direct", "direct"),
    ("amq.fanout", "fanout"),
    ("amq.headers", "headers"),
    ("amq.match", "headers"),
    ("amq.topic", "topic"),
];

/// A request that is under way, with its answer once the broker has given one.
pub(crate) enum Trip {
    Poll(Poll, Option<Vec<Listing>>),
    Mutation(Arc<Key>, Box<Mutation>, Option<Box<MutationResult>>),
}

/// Every URL has a broker, which is new at first.
#[derive(Default)]
pub struct Brokers(BTreeMap<String, Broker>);

pub struct Broker {
    pub held: BTreeMap<EntityId, Entity>,
    /// The queues that hold messages.
    pub filled: BTreeSet<EntityId>,
    /// Those that the operator has deleted with their messages.
    pub spilled: Vec<EntityId>,
    pub is_down: bool,
}

impl Default for Broker {
    fn default() -> Self {
        let (held, filled, spilled) = Default::default();
        let mut broker = Self { held, filled, spilled, is_down: false };
        let (description, tags, tracing, default_queue_type) = Default::default();
        broker.insert(&EntityId::vhost("/"), Entity::Vhost { description, tags, tracing, default_queue_type });
        broker
    }
}

impl Brokers {
    pub fn at(&mut self, url: &str) -> &mut Broker {
        self.0.entry(url.into()).or_default()
    }

    pub(crate) fn travel(
        &mut self,
        index: usize,
        is_answer_lost: bool,
        operator: &mut Operator,
        now: Timestamp,
        journal: &mut Vec<Deed>,
    ) -> bool {
        let Some(trip) = index.checked_rem(operator.trips.len()).and_then(|index| operator.trips.remove(index)) else {
            return false;
        };
        let silence = || Failure::Unreachable("no answer in time".into());
        match trip {
            Trip::Poll(poll, None) => {
                let broker = self.at(&poll.server.connection.url);
                let listings = match broker.is_down || is_answer_lost {
                    true => vec![Err(silence())],
                    false => poll.queries.iter().map(|query| Ok(broker.list(query))).collect(),
                };
                operator.trips.push_back(Trip::Poll(poll, Some(listings)));
            }
            Trip::Mutation(owner, mutation, None) => {
                let broker = self.at(&mutation.server.connection.url);
                let result =
                    (!broker.is_down).then(|| broker.change(&mutation.change).map(|deed| journal.extend(deed)));
                let receipt = match result.filter(|_| !is_answer_lost) {
                    Some(result) => {
                        MutationResult { result, observation: Ok(broker.held.get(mutation.change.id()).cloned()) }
                    }
                    None => MutationResult { result: Err(silence()), observation: Err(silence()) },
                };
                operator.trips.push_back(Trip::Mutation(owner, mutation, Some(receipt.into())));
            }
            Trip::Poll(poll, Some(listings)) => operator.core.polled(poll, listings, now),
            Trip::Mutation(owner, mutation, Some(receipt)) => operator.core.mutated(&owner, *mutation, *receipt, now),
        }
        true
    }
}

impl Broker {
    fn list(&self, query: &Query) -> Vec<(EntityId, Entity)> {
        let copy = |(id, entity): (&EntityId, &Entity)| (id.clone(), entity.clone());
        match query {
            Query::One(id) => self.held.get_key_value(id).map(copy).into_iter().collect(),
            Query::All(kind) => self.held.iter().filter(|(id, _)| id.kind == *kind).map(copy).collect(),
        }
    }

    fn change(&mut self, change: &Change) -> Result<Option<Deed>, Failure> {
        match change {
            Change::Put(id, wanted) => {
                let held = self.held.get(id);
                if let Some(missing) = id.prerequisites().iter().find(|it| !self.held.contains_key(it)) {
                    return Err(Failure::Refused(format!("there is no {missing}")));
                }
                if matches!(id.kind, EntityKind::Queue | EntityKind::Exchange)
                    && held.is_none()
                    && id.name.starts_with("amq.")
                {
                    return Err(Failure::Refused("names that begin with amq. are reserved".into()));
                }
                let is_fixed = matches!(id.kind, EntityKind::Queue | EntityKind::Exchange);
                if let Some(difference) = held.filter(|_| is_fixed).and_then(|held| wanted.difference(held)) {
                    return Err(Failure::Refused(format!("it has {difference}")));
                }
                let is_new = held.is_none();
                self.insert(id, wanted.clone());
                Ok(Some(Deed::Declared { id: id.clone(), is_new }))
            }
            Change::Delete(id, _) if !self.held.contains_key(id) => Ok(None),
            Change::Delete(id, guards) => {
                guards.iter().try_for_each(|guard| self.check(guard))?;
                let spilled = self.remove(id);
                self.spilled.extend(spilled);
                Ok(Some(Deed::Deleted(id.clone())))
            }
        }
    }

    fn check(&self, guard: &Guard) -> Result<(), Failure> {
        let has = |kind, id: &EntityId| self.held.keys().any(|it| it.kind == kind && it.prerequisites().contains(id));
        match guard {
            Guard::Empty(id) if self.filled.contains(id) || has(EntityKind::Queue, id) => {
                Err(Failure::Guarded(format!("{id} is not empty")))
            }
            Guard::Unbound(id) if has(EntityKind::Binding, id) => Err(Failure::Guarded(format!("{id} has bindings"))),
            _ => Ok(()),
        }
    }

    pub fn insert(&mut self, id: &EntityId, mut entity: Entity) {
        match &mut entity {
            Entity::Queue { r#type, .. } => _ = r#type.get_or_insert_with(|| "classic".into()),
            Entity::User { credential, .. } => {
                *credential = Credential::Hash { algorithm: SHA512.into(), hash: credential.hash([0; 4]) }
            }
            Entity::Vhost { .. } => self.held.extend(BUILT_IN_EXCHANGES.map(|(name, r#type)| {
                let exchange = Entity::Exchange {
                    r#type: r#type.into(),
                    durable: true,
                    auto_delete: false,
                    arguments: Default::default(),
                };
                (EntityId::new(EntityKind::Exchange, &id.vhost, name), exchange)
            })),
            _ => {}
        }
        self.held.insert(id.clone(), entity);
    }

    /// Returns the queues that went with their messages.
    pub fn remove(&mut self, id: &EntityId) -> Vec<EntityId> {
        self.held.retain(|other, _| other != id && !other.prerequisites().contains(id));
        self.filled.extract_if(.., |queue| !self.held.contains_key(queue)).collect()
    }
}
