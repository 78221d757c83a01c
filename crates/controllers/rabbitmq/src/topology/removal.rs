//! Takes out of the broker what a deleted object declared, unless something protects it.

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
    session::about,
};
use crate::broker::{Change, Guard};

/// Two of the ticks at which the broker counts messages, and a timestamp's rounding.
const COUNTING_SECONDS: i64 = 12;

/// Why a thing stays in the broker although its object goes.
type Kept = Option<String>;

pub fn plan<'a>(ctx: &mut Context<'a>, resource: Resource<'a>, status: &mut TopologyStatus) -> Step {
    let object = resource.object;
    let finalizer = resource.finalizer();
    if !object.has_finalizer(&finalizer) {
        return Err(deletion::terminating(object).into());
    }
    let event = match Session::open(ctx, resource, status) {
        // Waiting for a broker that is gone, or no longer ours to use, would hold up its namespace for ever.
        Err(wait) => {
            let is_neighbour =
                |it: &Resource| it.object.namespace() == object.namespace() && it.reference == resource.reference;
            let heirs = heirs(resource)
                .into_iter()
                .flat_map(|(kind, scope)| ctx.list_any(kind, &scope))
                .filter_map(Resource::of);
            let heirs =
                heirs.filter(|it| is_neighbour(it) && it.object.uid() != object.uid() && !it.is_marked()).collect();
            mark(ctx, heirs)?;
            Event::warning(
                "SuccessfulDelete",
                format!("left the broker as it is, because of {}: {}", wait.object, wait.message),
            )
        }
        Ok(mut session) => match session.remove_all()? {
            Some(reason) => {
                for (kind, scope) in heirs(resource) {
                    let heirs = session.peers(kind, &scope, |it| !it.is_marked())?;
                    mark(session.ctx, heirs)?;
                }
                Event::normal("SuccessfulDelete", format!("left it in the broker, because {reason}"))
            }
            None => Event::normal("SuccessfulDelete", "deleted it in the broker"),
        },
    };
    ctx.remove_finalizers_with_event(object, &[&finalizer], Some(event));
    Err(Halt::Acting)
}

/// Where to find the objects whose deletion could take the messages that this one protects.
fn heirs(resource: Resource) -> Vec<(Kind, Scope)> {
    let queue = resource.id("").filter(|_| resource.protects_messages());
    queue.map_or(Vec::new(), |id| {
        vec![(Kind::Vhost, declaring(&EntityId::vhost(&id.vhost))), (Kind::Queue, declaring(&id))]
    })
}

/// Once the Queue is gone, only this mark protects its messages.
fn mark(ctx: &mut Context, heirs: Vec<Resource>) -> Step {
    heirs.iter().for_each(|heir| _ = ctx.annotate(heir.object, annotation::RETAINED_QUEUES, "true", None));
    if heirs.is_empty() { Ok(()) } else { Err(Halt::Acting) }
}

/// The broker makes these itself, and refuses to delete them.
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

    /// RabbitMQ's own operator keeps no record, so what it left follows from the spec.
    fn recorded(&self) -> Vec<EntityId> {
        let resource = self.resource;
        let user =
            resource.grantee().and_then(|(_, user)| self.ctx.get::<User>(resource.object.namespace(), &user?.name));
        let username = user.and_then(|user| user.status.as_ref()).map(|it| &it.username).filter(|it| !it.is_empty());
        match username {
            _ if !self.status.declared.is_empty() => self.status.declared.clone(),
            _ if (resource.check().is_err() || resource.can_move()) && !self.was_declared() => Vec::new(),
            Some(username) => resource.id(username).into_iter().collect(),
            None => resource.claims(),
        }
    }

    fn was_declared(&self) -> bool {
        self.status.observed_generation.is_some() || !self.status.username.is_empty()
    }

    /// Succeeds once the thing is gone, or is to stay.
    pub fn remove(&mut self, id: &EntityId) -> Step<Kept> {
        if is_built_in(id) || self.is_own_access(id) {
            return Ok(Some("the broker or the operator needs it".into()));
        }
        if self.held(id)?.is_none() {
            return Ok(None);
        }
        let mut guards = self.resource.guards();
        // One that is being deleted too counts only if it is more careful.
        let still_wants = |other: &Resource| {
            !other.object.is_terminating()
                || other.is_retained()
                || other.guards().iter().any(|it| !guards.contains(it))
        };
        if let Some(other) = self.declarers(id, still_wants)?.first() {
            return Ok(Some(format!("{} declares it too", other.object.key())));
        }
        if id.kind == EntityKind::Vhost {
            let namespace = self.resource.object.namespace();
            let is_anothers = |it: &Resource| it.object.namespace() != namespace && !it.object.is_terminating();
            let queues =
                self.peers(Kind::Queue, &in_vhost(&id.vhost), |it| it.protects_messages() || is_anothers(it))?;
            if let Some(queue) =
                queues.iter().find(|queue| queue.is_retained() || queue.is_marked() || is_anothers(queue))
            {
                return Ok(Some(format!("{} in it is to stay", queue.object.key())));
            }
            guards.extend(queues.iter().flat_map(Resource::guards));
        }
        let spares_queues = self.resource.is_marked() && matches!(id.kind, EntityKind::Vhost | EntityKind::Queue);
        if spares_queues {
            guards.retain(|guard| *guard == Guard::Unused(id.clone()));
            guards.push(Guard::Empty(id.clone()));
        }
        let is_counted = |guard: &Guard| *guard != Guard::Empty(EntityId::vhost(&id.vhost));
        let since =
            self.resource.object.metadata().deletion_timestamp.as_ref().filter(|_| guards.iter().any(is_counted));
        if since.is_some_and(|since| !self.ctx.has_elapsed(since.0, COUNTING_SECONDS)) {
            return Err(
                about(id, Reason::Terminating, "its delete guards wait for the broker's counts to be fresh").into()
            );
        }
        match self.change(Change::Delete(id.clone(), guards), None) {
            Halt::Wait(wait) if spares_queues && wait.reason == Reason::DeletionBlocked => {
                Ok(Some("it holds what an earlier Queue protected".into()))
            }
            halt => Err(halt),
        }
    }
}
