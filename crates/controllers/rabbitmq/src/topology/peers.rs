//! Finds the other objects that declare entities in the same broker, by whichever reference.
//!
//! They are looked up only just before an overwrite or a deletion, because many brokers may have a queue of one name.

use ashlar_api::topology::EntityId;
use ashlar_kinds::Kind;
use ashlar_runtime::Scope;

use super::{Halt, Resource, Session, Step, reference, resource::declaring, session::UNKNOWN_BROKER};
use crate::broker::Failure;

impl<'a> Session<'_, 'a> {
    /// The other objects that declare this entity in the same broker.
    pub fn declarers(&mut self, id: &EntityId, is_relevant: impl Fn(&Resource) -> bool) -> Step<Vec<Resource<'a>>> {
        self.peers(self.resource.object.kind(), &declaring(id), is_relevant)
    }

    pub fn peers(
        &mut self,
        kind: Kind,
        scope: &Scope,
        is_relevant: impl Fn(&Resource) -> bool,
    ) -> Step<Vec<Resource<'a>>> {
        let own_uid = self.resource.object.uid();
        let others = self.ctx.list_any(kind, scope).into_iter().filter(|other| other.uid() != own_uid);
        // Every broker is queried before any answer is awaited.
        let results: Vec<_> = others
            .filter_map(Resource::of)
            .filter(is_relevant)
            .map(|other| Ok(self.is_peer(other)?.then_some(other)))
            .collect();
        results.into_iter().filter_map(Result::transpose).collect()
    }

    /// Whether `other` uses the same broker. Naming it is not enough: `other` must be able to log in, or have done so.
    fn is_peer(&mut self, other: Resource) -> Step<bool> {
        let own = self.broker.clone();
        let was_ready = other.status.is_some_and(|status| status.observed_generation.is_some());
        let mut theirs = None;
        if let Ok((target, connection)) = reference::resolve(self.ctx, other) {
            // This needs no login, so an outage of Vault does not cost `other` its entity.
            if was_ready && connection.url == own.connection.url {
                return Ok(true);
            }
            theirs = match reference::complete(self.ctx, &target, connection) {
                Err(Halt::Wait(_)) => None,
                broker => Some(broker?),
            };
        }
        if theirs.as_ref().is_some_and(|theirs| theirs.id == own.id) {
            return Ok(true);
        }
        let observation =
            theirs.as_ref().map(|theirs| self.ctx.observe(theirs, &super::session::cluster_id()).ok_or(Halt::Reading));
        let own_id = self.cluster_id(&own)?;
        let own_id = if own_id.is_empty() { self.status.broker_id.clone() } else { own_id.into() };
        let is_own = |id: &str| id == own_id && !["", UNKNOWN_BROKER].contains(&id);
        let was_here = other.status.is_some_and(|status| is_own(&status.broker_id));
        let Some((theirs, observation)) = theirs.zip(observation.transpose()?) else { return Ok(was_here) };
        let has_logged_in = !matches!(observation, Err(Failure::Unreachable(_)));
        Ok(was_here
            || (has_logged_in && theirs.connection.url == own.connection.url)
            || is_own(self.cluster_id(&theirs)?))
    }
}
