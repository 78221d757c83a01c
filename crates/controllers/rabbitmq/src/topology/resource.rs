//! A common view of every topology kind, and what follows from such an object alone.

use std::any::Any;

use ashlar_api::{
    Wait,
    keys::{annotation, finalizer},
    topology::*,
};
use ashlar_kinds::AnyObject;
use ashlar_runtime::{Scope, digest::digest};

use crate::broker::Guard;

const SCHEMA_PARAMETER: &str = "schema_definition_sync_upstream";
/// AMQP's short strings.
const MAX_NAME_BYTES: usize = 255;

/// An object of any topology kind.
#[derive(Clone, Copy)]
pub struct Resource<'a> {
    pub object: &'a dyn AnyObject,
    pub reference: &'a BrokerReference,
    pub status: Option<&'a TopologyStatus>,
    pub spec: Spec<'a>,
}

macro_rules! specs {
    ($($kind:ident: $spec:ident),*) => {
        #[derive(Clone, Copy)]
        pub enum Spec<'a> { $($kind(&'a $spec)),* }

        impl<'a> Resource<'a> {
            pub fn of(object: &'a dyn AnyObject) -> Option<Self> {
                $(if let Some($kind { spec, status, .. }) = (object as &dyn Any).downcast_ref() {
                    let reference = &spec.rabbitmq_cluster_reference;
                    let status = status.as_ref();
                    return Some(Self { object, reference, status, spec: Spec::$kind(spec) });
                })*
                None
            }
        }
    };
}

specs! {
    Vhost: VhostSpec, User: UserSpec, Permission: PermissionSpec, TopicPermission: TopicPermissionSpec,
    Policy: PolicySpec, OperatorPolicy: OperatorPolicySpec, Exchange: ExchangeSpec, Queue: QueueSpec,
    Binding: BindingSpec, Federation: FederationSpec, Shovel: ShovelSpec, SchemaReplication: SchemaReplicationSpec,
    SuperStream: SuperStreamSpec
}

impl<'a> Resource<'a> {
    /// Whether the current spec has been Ready.
    pub fn is_current(&self) -> bool {
        let generation = self.object.metadata().generation;
        !self.object.is_terminating() && self.status.is_some_and(|status| status.observed_generation == generation)
    }

    pub fn finalizer(&self) -> String {
        finalizer::topology(&self.object.kind().resource().plural)
    }

    /// A permission's `user` and `userReference`. None for other kinds.
    pub fn grantee(&self) -> Option<(&'a str, Option<&'a LocalName>)> {
        match self.spec {
            Spec::Permission(spec) => Some((&spec.user, spec.user_reference.as_ref())),
            Spec::TopicPermission(spec) => Some((&spec.user, spec.user_reference.as_ref())),
            _ => None,
        }
    }

    /// Whether an edit can change the entity's ID, so that the status must remember the old one.
    pub fn can_change_id(&self) -> bool {
        matches!(self.spec, Spec::Binding(_) | Spec::User(_)) || self.grantee().is_some()
    }

    /// The ID of the declared entity. None for a SuperStream, which declares entities only through its children.
    pub fn id(&self, user: &str) -> Option<EntityId> {
        let new = EntityId::new;
        let user = user.to_owned();
        Some(match self.spec {
            Spec::Vhost(spec) => EntityId::vhost(&spec.name),
            Spec::User(_) => EntityId::user(&user),
            Spec::Permission(spec) => EntityId { user, ..new(EntityKind::Permission, &spec.vhost, "") },
            Spec::TopicPermission(spec) => EntityId {
                user,
                exchange: spec.permissions.exchange.clone(),
                ..new(EntityKind::TopicPermission, &spec.vhost, "")
            },
            Spec::Policy(spec) => new(EntityKind::Policy, &spec.vhost, &spec.name),
            Spec::OperatorPolicy(spec) => new(EntityKind::OperatorPolicy, &spec.vhost, &spec.name),
            Spec::Exchange(spec) => new(EntityKind::Exchange, &spec.vhost, &spec.name),
            Spec::Queue(spec) => new(EntityKind::Queue, &spec.vhost, &spec.name),
            Spec::Binding(spec) => EntityId {
                exchange: spec.source.clone(),
                to_exchange: spec.destination_type == Some(DestinationType::Exchange),
                routing_key: spec.routing_key.clone(),
                arguments: spec.arguments.as_ref().map(Table::canonical).unwrap_or_default(),
                ..new(EntityKind::Binding, &spec.vhost, &spec.destination)
            },
            Spec::Federation(spec) => new(EntityKind::FederationUpstream, &spec.vhost, &spec.name),
            Spec::Shovel(spec) => new(EntityKind::Shovel, &spec.vhost, &spec.name),
            Spec::SchemaReplication(_) => new(EntityKind::GlobalParameter, "", SCHEMA_PARAMETER),
            Spec::SuperStream(_) => return None,
        })
    }

    /// The IDs that the object declares. Where they depend on a Secret or a User, those that it has declared so far.
    pub fn declared_ids(&self) -> Vec<EntityId> {
        let recorded = || self.status.map(|status| status.declared.clone()).unwrap_or_default();
        match (self.spec, self.grantee()) {
            (Spec::User(_), _) => {
                match self.status.filter(|status| status.declared.is_empty() && !status.username.is_empty()) {
                    Some(status) => vec![EntityId::user(&status.username)],
                    None => recorded(),
                }
            }
            (_, Some(("", _))) => recorded(),
            (_, grantee) => self.id(grantee.map_or("", |(user, _)| user)).into_iter().collect(),
        }
    }

    /// Whether two objects that declare the same entity are certain to want the same settings.
    pub fn agrees_with(&self, other: Resource) -> bool {
        let [own, theirs] = [self.object, other.object].map(|object| {
            let mut spec = object.to_json()["spec"].take();
            let ignored = [
                "rabbitmqClusterReference",
                "deletionPolicy",
                "deleteIfEmpty",
                "deleteIfUnused",
                "user",
                "userReference",
            ];
            if let Some(fields) = spec.as_object_mut() {
                fields.retain(|name, _| !ignored.contains(&name.as_str()));
            }
            spec
        });
        match self.spec {
            // Each may generate a password of its own.
            Spec::User(_) => false,
            Spec::Federation(_) | Spec::Shovel(_) | Spec::SchemaReplication(_) => {
                own == theirs && self.object.namespace() == other.object.namespace()
            }
            _ => own == theirs,
        }
    }

    pub fn is_retained(&self) -> bool {
        let policy = match self.spec {
            Spec::Vhost(spec) => spec.deletion_policy,
            Spec::Queue(spec) => spec.deletion_policy,
            Spec::Federation(spec) => spec.deletion_policy,
            Spec::Shovel(spec) => spec.deletion_policy,
            _ => DeletionPolicy::Delete,
        };
        policy == DeletionPolicy::Retain
    }

    pub fn guards(&self) -> Vec<Guard> {
        let (Spec::Queue(queue), Some(id)) = (self.spec, self.id("")) else { return Vec::new() };
        let empty = queue.delete_if_empty.then(|| Guard::Empty(id.clone()));
        empty.into_iter().chain(queue.delete_if_unused.then_some(Guard::Unused(id))).collect()
    }

    pub fn scopes(&self) -> Vec<Scope> {
        let vhost = if let Spec::Queue(queue) = self.spec { Some(in_vhost(&queue.vhost)) } else { None };
        self.declared_ids().iter().map(declaring).chain(vhost).collect()
    }

    /// Whether a deleted Queue has left messages that this object's deletion must not destroy.
    pub fn has_retained_queues(&self) -> bool {
        self.object.annotation(annotation::RETAINED_QUEUES).is_some()
    }

    pub fn protects_messages(&self) -> bool {
        matches!(self.spec, Spec::Queue(_))
            && (self.is_retained() || self.has_retained_queues() || !self.guards().is_empty())
    }

    pub fn invalid(&self, field: &str, message: impl Into<String>) -> Wait {
        self.object.key().invalid(message).at(format!("spec.{field}"))
    }

    /// Refuses a name that the management API cannot address. It drops `.` and `..` from a path, however they are encoded.
    pub fn check_name(&self, field: &str, name: &str) -> Result<(), Wait> {
        match name {
            "" => Err(self.invalid(field, format!("{field} is empty"))),
            "." | ".." => {
                Err(self.invalid(field, format!("RabbitMQ's management API cannot address the name {name:?}")))
            }
            _ if name.len() > MAX_NAME_BYTES => {
                Err(self.invalid(field, format!("{field} has more than {MAX_NAME_BYTES} bytes")))
            }
            _ if name.contains(['\n', '\r']) => Err(self.invalid(field, format!("{field} holds a line break"))),
            _ => Ok(()),
        }
    }

    /// Refuses a spec that is invalid whatever the broker holds.
    pub fn check(&self) -> Result<(), Wait> {
        let require =
            |holds: bool, field, message: &str| if holds { Ok(()) } else { Err(self.invalid(field, message)) };
        let is_unambiguous = self.reference.name.is_empty() == self.reference.connection_secret.is_some();
        require(is_unambiguous, "rabbitmqClusterReference", "it needs exactly one of name and connectionSecret")?;
        if let Some((user, reference)) = self.grantee() {
            require(user.is_empty() == reference.is_some(), "user", "it needs exactly one of user and userReference")?;
            if reference.is_none() {
                self.check_name("user", user)?;
            }
        }
        let names: &[(&str, &String)] = match self.spec {
            Spec::Vhost(spec) => &[("name", &spec.name)],
            Spec::Permission(PermissionSpec { vhost, .. }) | Spec::SuperStream(SuperStreamSpec { vhost, .. }) => {
                &[("vhost", vhost)]
            }
            Spec::TopicPermission(spec) => {
                &[("vhost", &spec.vhost), ("permissions.exchange", &spec.permissions.exchange)]
            }
            Spec::Policy(PolicySpec { name, vhost, .. })
            | Spec::OperatorPolicy(OperatorPolicySpec { name, vhost, .. })
            | Spec::Exchange(ExchangeSpec { name, vhost, .. })
            | Spec::Queue(QueueSpec { name, vhost, .. })
            | Spec::Federation(FederationSpec { name, vhost, .. })
            | Spec::Shovel(ShovelSpec { name, vhost, .. }) => &[("name", name), ("vhost", vhost)],
            Spec::Binding(spec) => {
                &[("vhost", &spec.vhost), ("source", &spec.source), ("destination", &spec.destination)]
            }
            Spec::User(_) | Spec::SchemaReplication(_) => &[],
        };
        names.iter().try_for_each(|(field, name)| self.check_name(field, name))?;
        match self.spec {
            Spec::Queue(spec) if matches!(queue_type(spec).as_deref(), Some("quorum" | "stream")) => {
                require(spec.durable != Some(false), "durable", "a quorum queue or stream must be durable")?;
                require(!spec.auto_delete, "autoDelete", "a quorum queue or stream cannot delete itself")
            }
            Spec::Binding(spec) => {
                require(
                    spec.destination_type.is_some(),
                    "destinationType",
                    "destinationType must be queue or exchange",
                )?;
                require(spec.routing_key.len() <= MAX_NAME_BYTES, "routingKey", "routingKey has more than 255 bytes")
            }
            Spec::Policy(PolicySpec { definition, .. })
            | Spec::OperatorPolicy(OperatorPolicySpec { definition, .. }) => {
                require(!definition.0.is_empty(), "definition", "definition is empty")
            }
            Spec::Shovel(ShovelSpec { settings, .. }) => {
                let is_addressed = |protocol, address: &str| protocol != Some(Protocol::Amqp10) || !address.is_empty();
                require(
                    is_addressed(settings.src_protocol, &settings.src_address),
                    "srcProtocol",
                    "amqp10 needs srcAddress",
                )?;
                require(
                    is_addressed(settings.dest_protocol, &settings.dest_address),
                    "destProtocol",
                    "amqp10 needs destAddress",
                )
            }
            _ => Ok(()),
        }
    }
}

/// The objects that declare this entity, in whichever broker.
pub fn declaring(id: &EntityId) -> Scope {
    Scope::new("declares", "", &digest(id))
}

/// The Queues in a vhost of this name, in whichever broker.
pub fn in_vhost(name: &str) -> Scope {
    Scope::new("vhost", "", name)
}

/// `type`, or else the argument that means the same.
pub fn queue_type(queue: &QueueSpec) -> Option<String> {
    let argument = || Some(queue.arguments.as_ref()?.0.get(QUEUE_TYPE)?.as_str()?.to_owned());
    Some(queue.r#type.clone()).filter(|name| !name.is_empty()).or_else(argument)
}
