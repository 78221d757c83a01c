//! RabbitMQ brokers: what they hold, what they refuse, and what a deletion takes with it.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use ashlar_api::topology::{EntityId, EntityKind};
use ashlar_planner::{
    Key, Reconciler,
    broker::{Change, Credential, Entity, Failure, Guard, Listing, Mutation, MutationResult, Poll, Query, SHA512},
};
use jiff::Timestamp;

use crate::JournalEntry;

const BUILT_IN_EXCHANGES: [(&str, &str); 5] = [
    ("amq.direct", "direct"),
    ("amq.fanout", "fanout"),
    ("amq.headers", "headers"),
    ("amq.match", "headers"),
    ("amq.topic", "topic"),
];

/// A request that is under way, with its answer once the broker has given one.
pub(crate) enum BrokerRequest {
    Poll(Poll, Option<Vec<Listing>>),
    Mutation(Arc<Key>, Box<Mutation>, Option<Box<MutationResult>>),
}

/// Every URL has a broker, which is new at first.
#[derive(Default)]
pub struct Brokers(BTreeMap<String, Broker>);

/// One broker. Tests set the fields to inject faults.
pub struct Broker {
    pub entities: BTreeMap<EntityId, Entity>,
    /// The queues that hold messages.
    pub with_messages: BTreeSet<EntityId>,
    /// The queues that the operator has deleted while they held messages.
    pub deleted_with_messages: Vec<EntityId>,
    pub is_down: bool,
}

impl Default for Broker {
    fn default() -> Self {
        let mut broker = Self {
            entities: BTreeMap::new(),
            with_messages: BTreeSet::new(),
            deleted_with_messages: Vec::new(),
            is_down: false,
        };
        let vhost = Entity::Vhost {
            description: Default::default(),
            tags: Default::default(),
            tracing: Default::default(),
            default_queue_type: Default::default(),
        };
        broker.insert(&EntityId::vhost("/"), vhost);
        broker
    }
}

impl Brokers {
    /// The broker with this management URL.
    pub fn at(&mut self, url: &str) -> &mut Broker {
        self.0.entry(url.into()).or_default()
    }

    pub(crate) fn step_request(
        &mut self,
        index: usize,
        is_answer_lost: bool,
        requests: &mut VecDeque<BrokerRequest>,
        core: &mut Reconciler,
        now: Timestamp,
        journal: &mut Vec<JournalEntry>,
    ) -> bool {
        let Some(request) = index.checked_rem(requests.len()).and_then(|index| requests.remove(index)) else {
            return false;
        };
        let timeout = || Failure::Unreachable("no answer in time".into());
        match request {
            BrokerRequest::Poll(poll, None) => {
                let broker = self.at(&poll.server.connection.url);
                let listings = if broker.is_down || is_answer_lost {
                    vec![Err(timeout())]
                } else {
                    poll.queries.iter().map(|query| Ok(broker.list(query))).collect()
                };
                requests.push_back(BrokerRequest::Poll(poll, Some(listings)));
            }
            BrokerRequest::Mutation(owner, mutation, None) => {
                let broker = self.at(&mutation.server.connection.url);
                let mut outcome = MutationResult { result: Err(timeout()), observation: Err(timeout()) };
                if !broker.is_down {
                    let result = broker.change(&mutation.change).map(|entry| journal.extend(entry));
                    if !is_answer_lost {
                        let observation = Ok(broker.entities.get(mutation.change.id()).cloned());
                        outcome = MutationResult { result, observation };
                    }
                }
                requests.push_back(BrokerRequest::Mutation(owner, mutation, Some(outcome.into())));
            }
            BrokerRequest::Poll(poll, Some(listings)) => core.polled(poll, listings, now),
            BrokerRequest::Mutation(owner, mutation, Some(outcome)) => core.mutated(&owner, *mutation, *outcome, now),
        }
        true
    }
}

impl Broker {
    fn list(&self, query: &Query) -> Vec<(EntityId, Entity)> {
        let copy = |(id, entity): (&EntityId, &Entity)| (id.clone(), entity.clone());
        match query {
            Query::One(id) => self.entities.get_key_value(id).map(copy).into_iter().collect(),
            Query::All(kind) => self.entities.iter().filter(|(id, _)| id.kind == *kind).map(copy).collect(),
        }
    }

    fn change(&mut self, change: &Change) -> Result<Option<JournalEntry>, Failure> {
        match change {
            Change::Put(id, desired) => {
                let existing = self.entities.get(id);
                if let Some(missing) = id.prerequisites().iter().find(|needed| !self.entities.contains_key(needed)) {
                    return Err(Failure::Refused(format!("there is no {missing}")));
                }
                if matches!(id.kind, EntityKind::Queue | EntityKind::Exchange)
                    && existing.is_none()
                    && id.name.starts_with("amq.")
                {
                    return Err(Failure::Refused("names that begin with amq. are reserved".into()));
                }
                let is_fixed = matches!(id.kind, EntityKind::Queue | EntityKind::Exchange);
                if let Some(difference) =
                    existing.filter(|_| is_fixed).and_then(|existing| desired.difference(existing))
                {
                    return Err(Failure::Refused(format!("it has {difference}")));
                }
                let is_new = existing.is_none();
                self.insert(id, desired.clone());
                Ok(Some(JournalEntry::Declared { id: id.clone(), is_new }))
            }
            Change::Delete(id, _) if !self.entities.contains_key(id) => Ok(None),
            Change::Delete(id, guards) => {
                guards.iter().try_for_each(|guard| self.check(guard))?;
                let deleted_with_messages = self.remove(id);
                self.deleted_with_messages.extend(deleted_with_messages);
                Ok(Some(JournalEntry::Deleted(id.clone())))
            }
        }
    }

    fn check(&self, guard: &Guard) -> Result<(), Failure> {
        let has = |kind, id: &EntityId| {
            self.entities.keys().any(|other| other.kind == kind && other.prerequisites().contains(id))
        };
        match guard {
            Guard::Empty(id) if self.with_messages.contains(id) || has(EntityKind::Queue, id) => {
                Err(Failure::Guarded(format!("{id} is not empty")))
            }
            Guard::Unbound(id) if has(EntityKind::Binding, id) => Err(Failure::Guarded(format!("{id} has bindings"))),
            _ => Ok(()),
        }
    }

    /// Stores the entity with the defaults that a broker adds, and without any check.
    pub fn insert(&mut self, id: &EntityId, mut entity: Entity) {
        match &mut entity {
            Entity::Queue { r#type, .. } => _ = r#type.get_or_insert_with(|| "classic".into()),
            Entity::User { credential, .. } => {
                *credential = Credential::Hash { algorithm: SHA512.into(), hash: credential.hash([0; 4]) }
            }
            Entity::Vhost { .. } => self.entities.extend(BUILT_IN_EXCHANGES.map(|(name, r#type)| {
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
        self.entities.insert(id.clone(), entity);
    }

    /// Removes the entity and all that depends on it. Returns the removed queues that held messages.
    pub fn remove(&mut self, id: &EntityId) -> Vec<EntityId> {
        self.entities.retain(|other, _| other != id && !other.prerequisites().contains(id));
        self.with_messages.extract_if(.., |queue| !self.entities.contains_key(queue)).collect()
    }
}
