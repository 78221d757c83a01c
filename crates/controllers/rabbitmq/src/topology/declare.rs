//! Creates or updates in the broker what an object declares.

use ashlar_api::{
    Reason,
    topology::{EntityId, EntityKind, TopologyStatus},
};
use ashlar_runtime::{Context, Event};

use super::{
    Halt, Resource, Session, Spec, Step, desired, links,
    session::{UNKNOWN_BROKER, entity_wait},
    status,
};
use crate::broker::{Change, Credential, Entity, Failure, Guard};

pub fn reconcile<'a>(ctx: &mut Context<'a>, resource: Resource<'a>, status: &mut TopologyStatus) -> Step {
    resource.check()?;
    let mut session = Session::open(ctx, resource, status)?;
    // The ID is requested first, so that one poll reads it together with the rest.
    let broker = session.broker.clone();
    let broker_id = matches!(resource.spec, Spec::Queue(_) | Spec::Exchange(_)).then(|| session.cluster_id(&broker));
    let desired = match desired::state(&mut session) {
        Err(Halt::Wait(wait)) if resource.grantee().is_some() && !resource.is_current() => {
            session.remove_previous(&EntityId::default(), true)?;
            return Err(wait.into());
        }
        result => result?,
    };
    let id = &desired.id;
    // All limits are requested before any is awaited, so that one poll reads them.
    for (limit, _) in &desired.limits {
        let _ = session.actual(limit);
    }

    // An old permission is revoked at once. An old binding or user is removed only once its successor exists.
    session.remove_previous(id, resource.grantee().is_some())?;
    session.declare(id, desired.entity)?;
    match broker_id.transpose()? {
        Some("") if !session.status.broker_id.is_empty() => {}
        Some(id) => session.status.broker_id = if id.is_empty() { UNKNOWN_BROKER } else { id }.into(),
        None => {}
    }
    for (limit, wanted) in desired.limits {
        if session.actual(&limit)? != wanted.as_ref() {
            session.check_older_declarers(id, "other limits")?;
            let change = wanted.map_or(Change::Delete(limit.clone(), Vec::new()), |entity| Change::Put(limit, entity));
            return Err(session.change(change, None));
        }
    }
    session.remove_previous(id, true)
}

impl Session<'_, '_> {
    fn declare(&mut self, id: &EntityId, wanted: Entity) -> Step {
        let actual = self.actual(id)?;
        if self.has_finished(id, &wanted, actual.is_some())? {
            return Ok(());
        }
        let is_restricted =
            matches!(&wanted, Entity::Rights { configure, write, read } if [configure, write, read] != [".*"; 3]);
        if is_restricted && self.is_own_access(id) && actual != Some(&wanted) {
            let message = "the operator logs in as this user, and would lock itself out with less than .*";
            return Err(entity_wait(id, Reason::Conflict, message).with_remedy("Declare it for another user.").into());
        }
        let Some(actual) = actual else {
            self.await_prerequisites(id)?;
            return self.put(id, wanted);
        };
        let Some(difference) = wanted.difference(actual) else {
            self.adopt(id)?;
            if id.kind == EntityKind::User {
                self.status.username.clone_from(&id.user);
            }
            return Ok(());
        };
        self.check_older_declarers(id, &difference)?;
        match &wanted {
            Entity::Queue { .. } | Entity::Exchange { .. } => Err(self.replace(id, actual, &difference)),
            Entity::User { tags, credential } if self.is_own_access(id) => {
                let is_same = *credential == Credential::Password(self.broker.connection.password.clone());
                if is_same && tags.contains("administrator") {
                    return self.put(id, wanted);
                }
                let message =
                    format!("the operator logs in as this user, which has {difference}, and would lock itself out");
                Err(entity_wait(id, Reason::Conflict, message).with_remedy("Declare another user.").into())
            }
            _ => self.put(id, wanted),
        }
    }

    fn put(&mut self, id: &EntityId, wanted: Entity) -> Step {
        self.adopt(id)?;
        if self.resource.can_change_id() && self.resource.status.is_none_or(|status| !status.declared.contains(id)) {
            self.ctx.report(self.resource.object, self.resource.status, self.status, Vec::new());
            // If nothing is pending, the write was accepted but not stored, as with CRDs that lack the field.
            if !self.ctx.is_settled() || !self.ctx.waits().is_empty() {
                return Err(Halt::Acting);
            }
        }
        let event = match id.kind {
            EntityKind::User if self.status.username == id.user => {
                Event::normal("PasswordUpdated", format!("updated {id}"))
            }
            _ => Event::normal("SuccessfulDeclare", format!("declared {id}")),
        };
        Err(self.change(Change::Put(id.clone(), wanted), Some(event)))
    }

    /// Adds the finalizer. From then on, deleting the object deletes the entity.
    fn adopt(&mut self, id: &EntityId) -> Step {
        if !self.ctx.add_finalizer(self.resource.object, &self.resource.finalizer()) {
            return Err(Halt::Acting);
        }
        if self.resource.can_change_id() && !self.status.declared.contains(id) {
            self.status.declared.push(id.clone());
        }
        Ok(())
    }

    fn await_prerequisites(&mut self, id: &EntityId) -> Step {
        let needed: Vec<_> =
            id.prerequisites().into_iter().map(|prerequisite| (self.actual(&prerequisite), prerequisite)).collect();
        for (actual, needed) in needed {
            match actual {
                Ok(None) => {
                    let wait = entity_wait(&needed, Reason::MissingObject, "the broker does not have it");
                    return Err(wait.with_remedy("Declare it, or correct the name.").into());
                }
                // A login may be allowed to use an entity that it may not read.
                Err(Halt::Wait(wait)) if wait.reason == Reason::BrokerRefused => {}
                actual => _ = actual?,
            }
        }
        Ok(())
    }

    /// Of two objects that disagree, the older one wins. Otherwise they would overwrite each other for ever.
    fn check_older_declarers(&mut self, id: &EntityId, difference: &str) -> Step {
        let age = |resource: &Resource| (resource.object.metadata().creation_timestamp.clone(), resource.object.key());
        let own = age(&self.resource);
        let resource = self.resource;
        let older = self.declarers(id, |other| {
            !other.object.is_terminating() && age(other) < own && !other.agrees_with(resource)
        })?;
        let Some(oldest) = older.first() else { return Ok(()) };
        let message = format!("it is older, and declares {id} too, which has {difference}");
        Err(oldest
            .object
            .key()
            .wait(Reason::Conflict, message)
            .with_remedy("Make the two agree, or delete one.")
            .into())
    }

    /// Deletes a queue or exchange so that it can be declared again, because the broker cannot change one.
    ///
    /// This is done only if Ashlar has seen the entity as declared, and nothing can be lost: no message, no binding,
    /// and nothing that a binding would route to it meanwhile. Among queues, the broker checks that atomically only for
    /// classic ones.
    fn replace(&mut self, id: &EntityId, actual: &Entity, difference: &str) -> Halt {
        let guards = match actual {
            Entity::Queue { r#type, .. } if r#type.as_deref() == Some("classic") => {
                vec![Guard::Empty(id.clone()), Guard::Unused(id.clone()), Guard::Unbound(id.clone())]
            }
            Entity::Exchange { .. } if !super::removal::is_built_in(id) => vec![Guard::Unbound(id.clone())],
            _ => Vec::new(),
        };
        let is_ours = !self.status.broker_id.is_empty() && !self.resource.is_retained();
        if is_ours && !guards.is_empty() {
            let event = Event::warning("Replaced", format!("deleted the unused {id}, which had {difference}"));
            match self.change(Change::Delete(id.clone(), guards), Some(event)) {
                Halt::Wait(wait) if wait.reason == Reason::DeletionBlocked => {}
                halt => return halt,
            }
        }
        entity_wait(id, Reason::BrokerDiffers, format!("in the broker it has {difference}, and that cannot be changed"))
            .with_remedy("Delete it in the broker once it is drained, or declare it as it is.")
            .into()
    }

    /// Removes the entities of earlier specs from status and, with `deletes`, from the broker.
    fn remove_previous(&mut self, id: &EntityId, deletes: bool) -> Step {
        for old in self.status.declared.clone().iter().filter(|old| *old != id) {
            if self.actual(old)?.is_some() {
                if !deletes {
                    continue;
                }
                self.remove(old)?;
            }
            self.status.declared.retain(|other| other != old);
        }
        Ok(())
    }

    /// Whether a shovel that deletes itself has finished, which means that it is gone from the same broker that had it.
    fn has_finished(&mut self, id: &EntityId, wanted: &Entity, exists: bool) -> Step<bool> {
        if !matches!(self.resource.spec, Spec::Shovel(spec) if links::deletes_itself(spec)) {
            status::set_finished(self.ctx, self.status, false);
            return Ok(false);
        }
        let broker = self.broker.clone();
        let is_current = self.resource.is_current();
        let cluster_id = self.cluster_id(&broker)?;
        let ran_here = is_current && ["", cluster_id].contains(&self.status.broker_id.as_str());
        let ended_at_once = matches!(
            self.ctx.last_failure(&broker, &Change::Put(id.clone(), wanted.clone())),
            Some(Failure::NotTaken(_))
        );
        let has_finished =
            !exists && (ran_here || ended_at_once || (is_current && self.status.holds(status::FINISHED)));
        if exists {
            self.status.broker_id = cluster_id.into();
        }
        status::set_finished(self.ctx, self.status, has_finished);
        Ok(has_finished)
    }
}
