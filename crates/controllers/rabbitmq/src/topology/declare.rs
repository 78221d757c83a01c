//! Makes the broker hold what a living object declares.

use ashlar_api::{
    Reason,
    topology::{EntityId, EntityKind, TopologyStatus},
};
use ashlar_runtime::{Context, Event};

use super::{
    Halt, Resource, Session, Spec, Step, links,
    session::{UNKNOWN_BROKER, about},
    status, wishes,
};
use crate::broker::{Change, Credential, Entity, Failure, Guard};

pub fn plan<'a>(ctx: &mut Context<'a>, resource: Resource<'a>, status: &mut TopologyStatus) -> Step {
    resource.check()?;
    let mut session = Session::open(ctx, resource, status)?;
    // Asked for first, so that one survey reads it with the rest.
    let broker = session.broker.clone();
    let broker_id = matches!(resource.spec, Spec::Queue(_) | Spec::Exchange(_)).then(|| session.cluster_id(&broker));
    let wishes = match wishes::gather(&mut session) {
        Err(Halt::Wait(wait)) if resource.grantee().is_some() && !resource.is_current() => {
            session.drop_predecessors(&EntityId::default(), true)?;
            return Err(wait.into());
        }
        wishes => wishes?,
    };
    let id = &wishes.id;
    // All are asked for at once, so that one survey reads them.
    wishes.limits.iter().for_each(|(limit, _)| _ = session.held(limit));

    // A right is taken away at once. A route or a login goes only when its successor is there.
    session.drop_predecessors(id, resource.grantee().is_some())?;
    session.declare(id, wishes.entity)?;
    match broker_id.transpose()? {
        Some("") if !session.status.broker_id.is_empty() => {}
        Some(id) => session.status.broker_id = if id.is_empty() { UNKNOWN_BROKER } else { id }.into(),
        None => {}
    }
    for (limit, wanted) in wishes.limits {
        if session.held(&limit)? != wanted.as_ref() {
            session.yield_to_elders(id, "other limits")?;
            let change = wanted.map_or(Change::Delete(limit.clone(), Vec::new()), |it| Change::Put(limit, it));
            return Err(session.change(change, None));
        }
    }
    session.drop_predecessors(id, true)
}

impl Session<'_, '_> {
    fn declare(&mut self, id: &EntityId, wanted: Entity) -> Step {
        let held = self.held(id)?;
        if self.has_finished(id, &wanted, held.is_some())? {
            return Ok(());
        }
        let is_narrow =
            matches!(&wanted, Entity::Rights { configure, write, read } if [configure, write, read] != [".*"; 3]);
        if is_narrow && self.is_own_access(id) && held != Some(&wanted) {
            let message = "the operator logs in as this user, and would lock itself out with less than .*";
            return Err(about(id, Reason::Conflict, message).with_remedy("Declare it for another user.").into());
        }
        let Some(held) = held else {
            self.await_prerequisites(id)?;
            return self.put(id, wanted);
        };
        let Some(difference) = wanted.difference(held) else {
            self.adopt(id)?;
            if id.kind == EntityKind::User {
                self.status.username.clone_from(&id.user);
            }
            return Ok(());
        };
        self.yield_to_elders(id, &difference)?;
        match &wanted {
            Entity::Queue { .. } | Entity::Exchange { .. } => Err(self.replace(id, held, &difference)),
            Entity::User { tags, credential } if self.is_own_access(id) => {
                let is_same = *credential == Credential::Password(self.broker.connection.password.clone());
                if is_same && tags.contains("administrator") {
                    return self.put(id, wanted);
                }
                let message =
                    format!("the operator logs in as this user, which has {difference}, and would lock itself out");
                Err(about(id, Reason::Conflict, message).with_remedy("Declare another user.").into())
            }
            _ => self.put(id, wanted),
        }
    }

    fn put(&mut self, id: &EntityId, wanted: Entity) -> Step {
        self.adopt(id)?;
        if self.resource.can_move() && self.resource.status.is_none_or(|it| !it.declared.contains(id)) {
            self.ctx.report(self.resource.object, self.resource.status, self.status, Vec::new());
            // Otherwise the write was accepted and left no trace, as under CRDs that lack the field.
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

    /// From here on, deleting the object deletes the thing.
    fn adopt(&mut self, id: &EntityId) -> Step {
        if !self.ctx.add_finalizer(self.resource.object, &self.resource.finalizer()) {
            return Err(Halt::Acting);
        }
        if self.resource.can_move() && !self.status.declared.contains(id) {
            self.status.declared.push(id.clone());
        }
        Ok(())
    }

    fn await_prerequisites(&mut self, id: &EntityId) -> Step {
        let needed: Vec<_> = id.prerequisites().into_iter().map(|it| (self.held(&it), it)).collect();
        for (held, needed) in needed {
            match held {
                Ok(None) => {
                    let wait = about(&needed, Reason::MissingObject, "the broker does not have it");
                    return Err(wait.with_remedy("Declare it, or correct the name.").into());
                }
                // A login may be allowed to use what it may not look at.
                Err(Halt::Wait(wait)) if wait.reason == Reason::BrokerRefused => {}
                held => _ = held?,
            }
        }
        Ok(())
    }

    /// Of two objects that disagree, the older has its way. Otherwise they would take turns for ever.
    fn yield_to_elders(&mut self, id: &EntityId, difference: &str) -> Step {
        let age = |it: &Resource| (it.object.metadata().creation_timestamp.clone(), it.object.key());
        let own = age(&self.resource);
        let resource = self.resource;
        let elders = self.declarers(id, |other| {
            !other.object.is_terminating() && age(other) < own && !other.agrees_with(resource)
        })?;
        let Some(elder) = elders.first() else { return Ok(()) };
        let message = format!("it is older, and declares {id} too, which has {difference}");
        Err(elder.object.key().wait(Reason::Conflict, message).with_remedy("Make the two agree, or delete one.").into())
    }

    /// The broker cannot change a queue or an exchange. One that Ashlar has seen as declared is deleted and declared again if that can
    /// lose nothing: not its messages, not a binding, and not what a binding would bring in meanwhile. Only for a
    /// classic queue does the broker check that in the same step.
    fn replace(&mut self, id: &EntityId, held: &Entity, difference: &str) -> Halt {
        let guards = match held {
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
        about(id, Reason::BrokerDiffers, format!("in the broker it has {difference}, and that cannot be changed"))
            .with_remedy("Delete it in the broker once it is drained, or declare it as it is.")
            .into()
    }

    /// Removes what earlier specs declared, from the record and, if `deletes`, from the broker.
    fn drop_predecessors(&mut self, id: &EntityId, deletes: bool) -> Step {
        for old in self.status.declared.clone().iter().filter(|old| *old != id) {
            if self.held(old)?.is_some() {
                if !deletes {
                    continue;
                }
                self.remove(old)?;
            }
            self.status.declared.retain(|other| other != old);
        }
        Ok(())
    }

    /// A shovel that removes itself has finished if it is gone from the very broker that had it.
    fn has_finished(&mut self, id: &EntityId, wanted: &Entity, is_held: bool) -> Step<bool> {
        if !matches!(self.resource.spec, Spec::Shovel(spec) if links::ends(spec)) {
            status::set_finished(self.ctx, self.status, false);
            return Ok(false);
        }
        let broker = self.broker.clone();
        let is_current = self.resource.is_current();
        let cluster_id = self.cluster_id(&broker)?;
        let ran_here = is_current && ["", cluster_id].contains(&self.status.broker_id.as_str());
        let was_quick = matches!(
            self.ctx.last_failure(&broker, &Change::Put(id.clone(), wanted.clone())),
            Some(Failure::NotTaken(_))
        );
        let has_finished = !is_held && (ran_here || was_quick || (is_current && self.status.holds(status::FINISHED)));
        if is_held {
            self.status.broker_id = cluster_id.into();
        }
        status::set_finished(self.ctx, self.status, has_finished);
        Ok(has_finished)
    }
}
