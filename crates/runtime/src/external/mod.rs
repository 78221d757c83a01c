//! State outside Kubernetes, which cannot be watched and so is polled: what a broker or a database holds.
//!
//! A controller [observes](crate::Context::observe) entities by ID and asks for at most one
//! [change](crate::Context::mutate) in a reconcile. The runtime decides what to read and when, limits the changes under
//! way on each server, and repeats those that fail. Whoever drives the [`crate::Reconciler`] does the input and output.

mod cache;
mod erased;

use std::{fmt::Debug, hash::Hash, sync::Arc};

use jiff::Timestamp;
use serde::Serialize;

pub(crate) use self::erased::Subscription;
pub use self::erased::{AnyId, AnyMutation, ExternalCaches};
use crate::{Event, digest};

/// One sort of server. The type is only a name for it, and has no values that matter.
pub trait External: Clone + Debug + Send + Sync + 'static {
    /// What messages call such a server.
    const NAME: &'static str;

    /// An address with a login. Two logins may see different things, so each has a cache of its own.
    type Connection: Serialize + Send + Sync;
    /// Entities that one request can list together.
    type Collection: Copy + Debug + Ord + Send;
    /// Names one entity. The IDs of a collection must sort next to each other.
    type Id: Clone + Debug + Hash + Ord + Serialize + Send + Sync;
    /// What the server holds under an id.
    type Entity: PartialEq + Serialize + Send;
    /// A condition that the server is asked about just before a deletion.
    type Guard: Serialize + Send;

    /// The collection that lists the entity.
    fn collection(id: &Self::Id) -> Self::Collection;

    /// No id of the collection sorts before this one.
    fn first_id(collection: Self::Collection) -> Self::Id;

    /// The first way in which `held` differs from `desired`, if any. The text must hold no secret.
    fn difference(desired: &Self::Entity, held: &Self::Entity) -> Option<String>;

    /// Whether the change creates or deletes other entities too. The server is then read again soon.
    fn has_side_effects(change: &Change<Self>) -> bool;
}

/// A digest of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServerId([u8; 16]);

/// One external server, as one login sees it. Equal connections have the same ID, and so share a cache.
pub struct Server<E: External> {
    pub id: ServerId,
    pub connection: Arc<E::Connection>,
}

// A derived implementation would need the connection itself to be `Clone`.
impl<E: External> Clone for Server<E> {
    fn clone(&self) -> Self {
        Self { id: self.id, connection: self.connection.clone() }
    }
}

impl<E: External> Server<E> {
    pub fn new(connection: E::Connection) -> Self {
        let digest = digest::bytes(&(E::NAME, &connection));
        Self { id: ServerId(std::array::from_fn(|index| digest[index])), connection: Arc::new(connection) }
    }
}

/// Why a read or a change failed. The messages hold no secrets, and nothing that differs between attempts.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// No request would work: the server is down, or refuses the login.
    Unreachable(String),
    /// The server refused this request.
    Refused(String),
    /// A [guard](External::Guard) does not hold.
    Guarded(String),
    /// The server accepted the change, but holds something else.
    NotTaken(String),
}

/// What the server holds under an id, if anything.
pub type Observation<E> = Result<Option<<E as External>::Entity>, Failure>;

/// One read: of a whole collection, or of one entity.
#[derive(Clone, Debug)]
pub enum Query<E: External> {
    All(E::Collection),
    One(Arc<E::Id>),
}

/// Reads that are made in order, until one finds the server unreachable.
pub struct Poll<E: External> {
    pub server: Server<E>,
    pub queries: Vec<Query<E>>,
    /// The cache's clock when the poll began.
    begun: u64,
}

/// The answer to a [`Query`]. It may hold more than was asked for.
pub type Listing<E> = Result<Vec<(<E as External>::Id, <E as External>::Entity)>, Failure>;

/// A change to one entity. It may be repeated, so making it twice must do no harm.
#[derive(Serialize)]
#[serde(bound = "")]
pub enum Change<E: External> {
    /// Creates the entity, or updates it.
    Put(E::Id, E::Entity),
    /// Deletes the entity if all guards hold.
    Delete(E::Id, Vec<E::Guard>),
}

impl<E: External> Change<E> {
    pub fn id(&self) -> &E::Id {
        let (Self::Put(id, _) | Self::Delete(id, _)) = self;
        id
    }
}

/// A change that a plan asks for.
pub struct Mutation<E: External> {
    pub server: Server<E>,
    pub change: Change<E>,
    /// Recorded on the reconciled object if the change succeeds.
    pub event: Option<Event>,
}

/// What became of a [`Mutation`].
pub struct MutationResult<E: External> {
    pub result: Result<(), Failure>,
    /// The entity as it was read afterwards, whatever the result.
    pub observation: Observation<E>,
}

impl<E: External> MutationResult<E> {
    /// A change has succeeded only if the server accepted it, and what was read afterwards agrees.
    pub fn failure(&self, change: &Change<E>) -> Option<Failure> {
        if let Err(failure) = &self.result {
            return Some(failure.clone());
        }
        let difference = match (change, self.observation.as_ref().ok()?) {
            (Change::Put(_, desired), Some(held)) => format!("has {}", E::difference(desired, held)?),
            (Change::Put(..), None) => "is not there".into(),
            (Change::Delete(..), Some(_)) => "is still there".into(),
            (Change::Delete(..), None) => return None,
        };
        Some(Failure::NotTaken(format!("the {} accepted the request, but it {difference}", E::NAME)))
    }
}

/// An object's last mutation, which failed.
pub struct LastFailure {
    pub(crate) server: ServerId,
    /// The digest of the change.
    pub(crate) digest: String,
    pub(crate) failure: Failure,
    pub(crate) attempts: u32,
    pub(crate) retry_at: Timestamp,
}
