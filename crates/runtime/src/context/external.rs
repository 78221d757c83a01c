//! How a controller reads and changes an external server.

use std::sync::Arc;

use super::Context;
use crate::{
    Dependency, Event,
    digest::digest,
    external::{AnyId, AnyMutation, Change, External, Failure, Observation, Server},
};

impl<'a> Context<'a> {
    /// What the server holds under `id`. None while that is being read or changed; the object is queued again
    /// afterwards.
    pub fn observe<E: External>(&mut self, server: &Server<E>, id: &E::Id) -> Option<&'a Observation<E>> {
        let cached = self.store.external.get::<E>().and_then(|cache| cache.get(server.id, id));
        let (id, observation) = match cached {
            Some((id, observation)) => (id.clone(), observation),
            None => {
                let id = Arc::new(id.clone());
                let subscription = (server.clone(), id.clone());
                self.plan.unpolled.push(Box::new(move |caches, is_urgent, first_full_poll| {
                    let (server, id) = subscription;
                    caches.entry::<E>().subscribe(server, id, is_urgent, first_full_poll);
                }));
                (id, None)
            }
        };
        self.record(Dependency::External(server.id, AnyId::new(id)));
        observation
    }

    /// Why this change failed, if it is the last one that the object asked for.
    pub fn last_failure<E: External>(&self, server: &Server<E>, change: &Change<E>) -> Option<&'a Failure> {
        let last = self.input.history.last_failure.as_ref()?;
        (last.server == server.id && last.digest == digest(change)).then_some(&last.failure)
    }

    /// Asks for the change, unless it has just failed. Only a reconcile that writes nothing makes a change, so whatever
    /// had to be recorded first is stored by then.
    pub fn mutate<E: External>(
        &mut self,
        server: &Server<E>,
        change: Change<E>,
        event: Option<Event>,
    ) -> Result<(), &'a Failure> {
        if let Some(failure) = self.last_failure(server, &change)
            && let Some(last) = &self.input.history.last_failure
            && !self.has_elapsed(last.retry_at, 0)
        {
            return Err(failure);
        }
        if self.pause.is_none() && self.is_settled() {
            self.plan.mutation = Some(AnyMutation::new(server.clone(), change, event));
        }
        Ok(())
    }
}
