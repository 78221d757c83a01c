//! The state that a spec asks the broker to have.

use ashlar_api::{
    Wait,
    topology::{EntityId, EntityKind, QUEUE_TYPE, QueueSpec, Table},
};

use super::{Session, Spec, Step, links, resource::queue_type, users};
use crate::broker::Entity;

/// The desired entity and its limits. A limit that is None must not exist.
pub struct Desired {
    pub id: EntityId,
    pub entity: Entity,
    pub limits: Vec<(EntityId, Option<Entity>)>,
}

pub fn state(session: &mut Session) -> Step<Desired> {
    let resource = session.resource;
    let (user, credential) = match resource.spec {
        Spec::User(spec) => users::credentials(session, spec).map(|(name, credential)| (name, Some(credential)))?,
        _ => (users::grantee(session)?, None),
    };
    let id = resource.id(&user).unwrap_or_default();
    let limit = |kind, name: &str, value: Option<i32>| {
        // The broker treats a negative limit as no limit.
        let entity = value.filter(|value| *value >= 0).map(|value| Entity::Limit(value.into()));
        (EntityId { kind, name: name.into(), ..id.clone() }, entity)
    };
    let policy = |pattern: &String, apply_to: String, priority, definition: &Table| Entity::Policy {
        pattern: pattern.clone(),
        apply_to,
        priority,
        definition: definition.clone(),
    };
    let rights = |configure: &str, write: &String, read: &String| Entity::Rights {
        configure: configure.into(),
        write: write.clone(),
        read: read.clone(),
    };
    let mut limits = Vec::new();
    let entity = match (resource.spec, credential) {
        (Spec::Vhost(spec), _) => {
            let given = spec.limits.clone().unwrap_or_default();
            limits.push(limit(EntityKind::VhostLimit, "max-connections", given.connections));
            limits.push(limit(EntityKind::VhostLimit, "max-queues", given.queues));
            // The API resets the fields that a request omits, so the current values are sent back.
            let (description, actual_type) = match session.actual(&id)? {
                Some(Entity::Vhost { description, default_queue_type, .. }) => {
                    (description.clone(), default_queue_type.clone())
                }
                _ => Default::default(),
            };
            let tags = spec.tags.iter().flat_map(|tag| tag.split(',')).map(str::trim).filter(|tag| !tag.is_empty());
            let default_queue_type = spec.default_queue_type.map(|queue_type| queue_type.to_string()).or(actual_type);
            Entity::Vhost {
                description,
                tags: tags.map(Into::into).collect(),
                tracing: spec.tracing,
                default_queue_type,
            }
        }
        (Spec::User(spec), Some(credential)) => {
            let given = spec.limits.clone().unwrap_or_default();
            limits.push(limit(EntityKind::UserLimit, "max-channels", given.channels));
            limits.push(limit(EntityKind::UserLimit, "max-connections", given.connections));
            Entity::User { tags: spec.tags.iter().map(ToString::to_string).collect(), credential }
        }
        (Spec::Permission(spec), _) => {
            rights(&spec.permissions.configure, &spec.permissions.write, &spec.permissions.read)
        }
        (Spec::TopicPermission(spec), _) => rights("", &spec.permissions.write, &spec.permissions.read),
        (Spec::Policy(spec), _) => policy(&spec.pattern, spec.apply_to.to_string(), spec.priority, &spec.definition),
        (Spec::OperatorPolicy(spec), _) => {
            policy(&spec.pattern, spec.apply_to.to_string(), spec.priority, &spec.definition)
        }
        (Spec::Exchange(spec), _) => Entity::Exchange {
            r#type: spec.r#type.clone(),
            durable: spec.durable,
            auto_delete: spec.auto_delete,
            arguments: spec.arguments.clone().unwrap_or_default(),
        },
        (Spec::Queue(spec), _) => queue(session, spec, &id)?,
        (Spec::Federation(spec), _) => from_link(links::federation(session, spec))?,
        (Spec::Shovel(spec), _) => from_link(links::shovel(session, spec))?,
        (Spec::SchemaReplication(spec), _) => Entity::Parameter(links::schema_replication(session, spec)?),
        (Spec::Binding(_) | Spec::User(_) | Spec::SuperStream(_), _) => Entity::Binding,
    };
    Ok(Desired { id, entity, limits })
}

fn from_link(value: Result<serde_json::Value, Wait>) -> Step<Entity> {
    Ok(Entity::Parameter(value.map_err(|wait| wait.at("spec.uriSecret"))?))
}

fn queue(session: &mut Session, spec: &QueueSpec, id: &EntityId) -> Step<Entity> {
    let r#type = queue_type(spec);
    let mut arguments = spec.arguments.clone().unwrap_or_default();
    arguments.0.remove(QUEUE_TYPE);
    let actual = match session.actual(id)? {
        Some(Entity::Queue { durable, .. }) => Some(*durable),
        _ => None,
    };
    // RabbitMQ's own operator now fills in `durable`. A queue that it made Ready without the field is older, and transient.
    let is_durable_by_default =
        session.status.observed_generation.is_none() || r#type.as_ref().is_some_and(|name| name != "classic");
    let durable = spec.durable.or(session.status.durable).or(actual).unwrap_or(is_durable_by_default);
    session.status.durable =
        Some(durable).filter(|_| spec.durable.is_none() && actual.is_some()).or(session.status.durable);
    Ok(Entity::Queue { r#type, durable, auto_delete: spec.auto_delete, arguments })
}
