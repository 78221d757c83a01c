//! Other objects that declare things in the same broker, by whichever reference. They are looked for only just before
//! something is overwritten or deleted, since many brokers may each have a queue of one name.

use ashlar_api::topology::EntityId;
use ashlar_kinds::Kind;
use ashlar_runtime::Scope;

use super::{Halt, Resource, Session, Step, reference, resource::declaring, session::UNKNOWN_BROKER};
use crate::broker::Failure;

impl<'a> Session<'_, 'a> {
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
        // All are asked about before any answer is awaited.
        let verdicts: Vec<_> =
            others.filter_map(Resource::of).filter(is_relevant).map(|it| Ok(self.is_peer(it)?.then_some(it))).collect();
        verdicts.into_iter().filter_map(Result::transpose).collect()
    }

    /// Naming a broker is not enough: the object must be able to log in, or have been.
    fn is_peer(&mut self, other: Resource) -> Step<bool> {
        let own = self.broker.clone();
        let theirs = reference::resolve(self.ctx, other).ok().map(|(_, broker)| broker);
        if theirs.as_ref().is_some_and(|theirs| theirs.id == own.id) {
            return Ok(true);
        }
        let sighting =
            theirs.as_ref().map(|theirs| self.ctx.observe(theirs, &super::session::cluster_id()).ok_or(Halt::Reading));
        let own_id = self.cluster_id(&own)?;
        let own_id = if own_id.is_empty() { self.status.broker_id.clone() } else { own_id.into() };
        let is_own = |id: &str| id == own_id && !["", UNKNOWN_BROKER].contains(&id);
        let was_here = other.status.is_some_and(|status| is_own(&status.broker_id));
        let Some((theirs, sighting)) = theirs.zip(sighting.transpose()?) else { return Ok(was_here) };
        let has_logged_in = !matches!(sighting, Err(Failure::Unreachable(_)))
            || other.status.is_some_and(|it| it.observed_generation.is_some());
        Ok(was_here
            || (has_logged_in && theirs.connection.url == own.connection.url)
            || is_own(self.cluster_id(&theirs)?))
    }
}
