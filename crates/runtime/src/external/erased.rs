//! Lets the store and plans hold the state of any [`External`] without naming it.

use std::{
    any::Any,
    fmt::Debug,
    hash::{Hash, Hasher},
    sync::Arc,
};

use ashlar_kinds::Key;
use jiff::Timestamp;

use super::{Change, External, Mutation, Server, ServerId, cache::Cache};
use crate::Event;

trait Id: Any + Debug + Send + Sync {
    fn equals(&self, other: &dyn Any) -> bool;
    fn hash_into(&self, hasher: &mut dyn Hasher);
}

impl<T: Any + Debug + Eq + Hash + Send + Sync> Id for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }

    fn hash_into(&self, mut hasher: &mut dyn Hasher) {
        self.hash(&mut hasher);
    }
}

/// An [`External::Id`] of any sort of server.
#[derive(Clone, Debug)]
pub struct AnyId(Arc<dyn Id>);

impl AnyId {
    pub(crate) fn new<T: Any + Debug + Eq + Hash + Send + Sync>(id: Arc<T>) -> Self {
        Self(id)
    }

    fn as_any(&self) -> &dyn Any {
        &*self.0
    }
}

impl PartialEq for AnyId {
    fn eq(&self, other: &Self) -> bool {
        (*self.0).equals(other.as_any())
    }
}

impl Eq for AnyId {}

impl Hash for AnyId {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (*self.0).hash_into(hasher);
    }
}

/// A [`Mutation`] for any sort of server.
pub struct AnyMutation {
    pub(crate) server: ServerId,
    pub(crate) event: Option<Event>,
    id: AnyId,
    /// The [`Mutation`], without its event.
    typed: Box<dyn Any + Send>,
}

impl AnyMutation {
    pub(crate) fn new<E: External>(server: Server<E>, change: Change<E>, event: Option<Event>) -> Self {
        let id = AnyId::new(Arc::new(change.id().clone()));
        Self { server: server.id, event, id, typed: Box::new(Mutation { server, change, event: None }) }
    }

    /// Gives the value back if it is for another sort of server.
    pub fn downcast<E: External>(self) -> Result<Mutation<E>, Self> {
        match self.typed.downcast::<Mutation<E>>() {
            Ok(mutation) => Ok(Mutation { event: self.event, ..*mutation }),
            Err(typed) => Err(Self { typed, ..self }),
        }
    }
}

/// Starts polling one entity. The arguments say whether a new or edited object waits for it, and when a server that is
/// new to the cache is first read in full.
pub(crate) type Subscription = Box<dyn FnOnce(&mut ExternalCaches, bool, Timestamp) + Send>;

/// What the reconciler needs of each cache. A cache ignores the servers and ids of the others.
trait AnyCache: Any + Send {
    fn next_alarm(&self) -> Option<Timestamp>;
    fn unsubscribe(&mut self, server: ServerId, id: &AnyId);
    fn note_reconcile(&mut self, key: &Key);
    fn begin(&mut self, mutation: &AnyMutation, key: &Arc<Key>, is_urgent: bool) -> bool;
    fn backlog(&self, server: ServerId) -> usize;
    fn changes(&mut self) -> &mut Vec<(ServerId, AnyId)>;
}

impl<E: External> AnyCache for Cache<E> {
    fn next_alarm(&self) -> Option<Timestamp> {
        self.next_alarm()
    }

    fn unsubscribe(&mut self, server: ServerId, id: &AnyId) {
        if let Some(id) = id.as_any().downcast_ref() {
            self.unsubscribe(server, id);
        }
    }

    fn note_reconcile(&mut self, key: &Key) {
        self.note_reconcile(key);
    }

    fn begin(&mut self, mutation: &AnyMutation, key: &Arc<Key>, is_urgent: bool) -> bool {
        mutation.id.as_any().downcast_ref().is_some_and(|id| self.begin(mutation.server, id, key, is_urgent))
    }

    fn backlog(&self, server: ServerId) -> usize {
        self.backlog(server)
    }

    fn changes(&mut self) -> &mut Vec<(ServerId, AnyId)> {
        &mut self.changes
    }
}

/// One cache for each [`External`] that a controller has observed.
#[derive(Default)]
pub struct ExternalCaches(Vec<Box<dyn AnyCache>>);

impl ExternalCaches {
    /// When [`crate::Reconciler::polls`] next has something to do.
    pub fn next_alarm(&self) -> Option<Timestamp> {
        self.0.iter().filter_map(|cache| cache.next_alarm()).min()
    }

    pub(crate) fn get<E: External>(&self) -> Option<&Cache<E>> {
        self.0.iter().find_map(|cache| (&**cache as &dyn Any).downcast_ref())
    }

    pub(crate) fn get_mut<E: External>(&mut self) -> Option<&mut Cache<E>> {
        self.0.iter_mut().find_map(|cache| (&mut **cache as &mut dyn Any).downcast_mut())
    }

    pub(crate) fn entry<E: External>(&mut self) -> &mut Cache<E> {
        if self.get::<E>().is_none() {
            self.0.push(Box::new(Cache::<E>::new()));
        }
        self.get_mut().expect("the cache has just been added")
    }

    pub(crate) fn forget(&mut self, server: ServerId, id: &AnyId) {
        self.0.iter_mut().for_each(|cache| cache.unsubscribe(server, id));
    }

    pub(crate) fn note_reconcile(&mut self, key: &Key) {
        self.0.iter_mut().for_each(|cache| cache.note_reconcile(key));
    }

    /// Returns false if the server has enough changes under way. `key` is then woken when it may try again.
    pub(crate) fn begin(&mut self, mutation: &AnyMutation, key: &Arc<Key>, is_urgent: bool) -> bool {
        self.0.iter_mut().any(|cache| cache.begin(mutation, key, is_urgent))
    }

    pub(crate) fn backlog(&self, server: ServerId) -> usize {
        self.0.iter().map(|cache| cache.backlog(server)).sum()
    }

    pub(crate) fn take_changes(&mut self) -> impl Iterator<Item = (ServerId, AnyId)> {
        self.0.iter_mut().flat_map(|cache| std::mem::take(cache.changes()))
    }
}
