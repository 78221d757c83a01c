//! Deletes from the broker what a deleted object declared, unless something protects it.

use ashlar_api::{
    Reason,
    keys::annotation,
    topology::{EntityId, EntityKind, TopologyStatus, User},
};
use ashlar_kinds::Kind;
use ashlar_runtime::{Context, Event, Scope};
use ashlar_shared::deletion;

use super::{
    Halt, Resource, Session, Step,
    resource::{declaring, in_vhost},
    session::entity_wait,
    vault_login,
};
use crate::broker::{Change, Guard};

/// Two of the intervals at which the broker counts messages, plus the rounding of a timestamp.
const COUNTING_SECONDS: i64 = 12;

/// Why an entity stays in the broker although its object is deleted. None if the entity is gone.
type Kept = Option<String>;

pub fn reconcile<'a>(ctx: &mut Context<'a>, resource: Resource<'a>, status: &mut TopologyStatus) -> Step {
    let object = resource.object;
    let finalizer = resource.finalizer();
    if !object.has_finalizer(&finalizer) {
        return Err(deletion::terminating(object).into());
    }
    let event = match Session::open(ctx, resource, status) {
        // Waiting for a broker that is gone, or may no longer be used, would block the namespace's deletion for ever.
        Err(Halt::Wait(wait)) if !vault_login::is_outage(&wait) => {
            let has_same_reference = |other: &Resource| {
                other.object.namespace() == object.namespace() && other.reference == resource.reference
            };
            let dependents = dependents(resource)
                .into_iter()
                .flat_map(|(kind, scope)| ctx.list_any(kind, &scope))
                .filter_map(Resource::of);
            let dependents = dependents
                .filter(|other| {
                    has_same_reference(other) && other.object.uid() != object.uid() && !other.has_retained_queues()
                })
                .collect();
            mark_retained(ctx, dependents)?;
            Event::warning(
                "SuccessfulDelete",
                format!("left the broker as it is, because of {}: {}", wait.object, wait.message),
            )
        }
        Err(Halt::Wait(wait)) => {
            let remedy = format!("{} Or remove the finalizer {finalizer}, to leave the broker as it is.", wait.remedy);
            return Err(wait.with_remedy(remedy).into());
        }
        Err(halt) => return Err(halt),
        Ok(mut session) => match session.remove_all()? {
            Some(reason) => {
                for (kind, scope) in dependents(resource) {
                    let dependents = session.peers(kind, &scope, |other| !other.has_retained_queues())?;
                    mark_retained(session.ctx, dependents)?;
                }
                Event::normal("SuccessfulDelete", format!("left it in the broker, because {reason}"))
            }
            None => Event::normal("SuccessfulDelete", "deleted it in the broker"),
        },
    };
    ctx.remove_finalizers_with_event(object, &[&finalizer], Some(event));
    Err(Halt::Acting)
}

/// Where to find the objects whose deletion could destroy the messages that this Queue protects.
fn dependents(resource: Resource) -> Vec<(Kind, Scope)> {
    let queue = resource.id("").filter(|_| resource.protects_messages());
    queue.map_or(Vec::new(), |id| {
        vec![(Kind::Vhost, declaring(&EntityId::vhost(&id.vhost))), (Kind::Queue, declaring(&id))]
    })
}

/// Annotates the objects. Once the Queue is gone, only this annotation protects its messages.
fn mark_retained(ctx: &mut Context, dependents: Vec<Resource>) -> Step {
    for dependent in &dependents {
        let _ = ctx.annotate(dependent.object, annotation::RETAINED_QUEUES, "true", None);
    }
    if dependents.is_empty() { Ok(()) } else { Err(Halt::Acting) }
}

/// Whether the broker creates the entity itself, and refuses to delete it.
pub fn is_built_in(id: &EntityId) -> bool {
    id.kind == EntityKind::Exchange && id.name.starts_with("amq.")
}

impl Session<'_, '_> {
    fn remove_all(&mut self) -> Step<Kept> {
        if self.resource.is_retained() {
            return Ok(Some("its deletionPolicy is retain".into()));
        }
        let mut kept = None;
        for id in self.recorded() {
            kept = self.remove(&id)?.or(kept);
        }
        Ok(kept)
    }

    /// The entities to delete. RabbitMQ's own operator records none in status, so for its objects they follow from the spec.
    fn recorded(&self) -> Vec<EntityId> {
        let resource = self.resource;
        let user =
            resource.grantee().and_then(|(_, user)| self.ctx.get::<User>(resource.object.namespace(), &user?.name));
        let username =
            user.and_then(|user| user.status.as_ref()).map(|status| &status.username).filter(|name| !name.is_empty());
        if !self.status.declared.is_empty() {
            return self.status.declared.clone();
        }
        if (resource.check().is_err() || resource.can_change_id()) && !self.was_declared() {
            return Vec::new();
        }
        match username {
            Some(username) => resource.id(username).into_iter().collect(),
            None => resource.declared_ids(),
        }
    }

    fn was_declared(&self) -> bool {
        self.status.observed_generation.is_some() || !self.status.username.is_empty()
    }

    /// Succeeds once the entity is gone, or is known to stay.
    pub fn remove(&mut self, id: &EntityId) -> Step<Kept> {
        if is_built_in(id) || self.is_own_access(id) {
            return Ok(Some("the broker or the operator needs it".into()));
        }
        if self.actual(id)?.is_none() {
            return Ok(None);
        }
        let mut guards = self.resource.guards();
        // Another terminating object counts only if it retains the entity or has more guards.
        let still_wants = |other: &Resource| {
            !other.object.is_terminating()
                || other.is_retained()
                || other.guards().iter().any(|guard| !guards.contains(guard))
        };
        if let Some(other) = self.declarers(id, still_wants)?.first() {
            return Ok(Some(format!("{} declares it too", other.object.key())));
        }
        if id.kind == EntityKind::Vhost {
            let namespace = self.resource.object.namespace();
            let is_foreign = |queue: &Resource| queue.object.namespace() != namespace && !queue.object.is_terminating();
            let queues =
                self.peers(Kind::Queue, &in_vhost(&id.vhost), |queue| queue.protects_messages() || is_foreign(queue))?;
            if let Some(queue) =
                queues.iter().find(|queue| queue.is_retained() || queue.has_retained_queues() || is_foreign(queue))
            {
                return Ok(Some(format!("{} in it is to stay", queue.object.key())));
            }
            guards.extend(queues.iter().flat_map(Resource::guards));
        }
        let keeps_messages =
            self.resource.has_retained_queues() && matches!(id.kind, EntityKind::Vhost | EntityKind::Queue);
        if keeps_messages {
            guards.retain(|guard| *guard == Guard::Unused(id.clone()));
            guards.push(Guard::Empty(id.clone()));
        }
        let is_counted = |guard: &Guard| *guard != Guard::Empty(EntityId::vhost(&id.vhost));
        let since =
            self.resource.object.metadata().deletion_timestamp.as_ref().filter(|_| guards.iter().any(is_counted));
        if since.is_some_and(|since| !self.ctx.has_elapsed(since.0, COUNTING_SECONDS)) {
            return Err(entity_wait(
                id,
                Reason::Terminating,
                "its delete guards wait for the broker's counts to be fresh",
            )
            .into());
        }
        match self.change(Change::Delete(id.clone(), guards), None) {
            Halt::Wait(wait) if keeps_messages && wait.reason == Reason::DeletionBlocked => {
                Ok(Some("it holds what an earlier Queue protected".into()))
            }
            halt => Err(halt),
        }
    }
}
