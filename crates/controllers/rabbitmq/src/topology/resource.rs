//! An object of any topology kind, and what it says by itself.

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
    /// Whether its spec has been Ready.
    pub fn is_current(&self) -> bool {
        let generation = self.object.metadata().generation;
        !self.object.is_terminating() && self.status.is_some_and(|status| status.observed_generation == generation)
    }

    pub fn finalizer(&self) -> String {
        finalizer::topology(&self.object.kind().resource().plural)
    }

    /// The two ways in which a permission names its user.
    pub fn grantee(&self) -> Option<(&'a str, Option<&'a LocalName>)> {
        match self.spec {
            Spec::Permission(it) => Some((&it.user, it.user_reference.as_ref())),
            Spec::TopicPermission(it) => Some((&it.user, it.user_reference.as_ref())),
            _ => None,
        }
    }

    /// Whether an edit can give it another id, so that its status must remember the old one.
    pub fn can_move(&self) -> bool {
        matches!(self.spec, Spec::Binding(_) | Spec::User(_)) || self.grantee().is_some()
    }

    /// None for a SuperStream, which is only its children.
    pub fn id(&self, user: &str) -> Option<EntityId> {
        let new = EntityId::new;
        let user = user.to_owned();
        Some(match self.spec {
            Spec::Vhost(it) => EntityId::vhost(&it.name),
            Spec::User(_) => EntityId::user(&user),
            Spec::Permission(it) => EntityId { user, ..new(EntityKind::Permission, &it.vhost, "") },
            Spec::TopicPermission(it) => EntityId {
                user,
                exchange: it.permissions.exchange.clone(),
                ..new(EntityKind::TopicPermission, &it.vhost, "")
            },
            Spec::Policy(it) => new(EntityKind::Policy, &it.vhost, &it.name),
            Spec::OperatorPolicy(it) => new(EntityKind::OperatorPolicy, &it.vhost, &it.name),
            Spec::Exchange(it) => new(EntityKind::Exchange, &it.vhost, &it.name),
            Spec::Queue(it) => new(EntityKind::Queue, &it.vhost, &it.name),
            Spec::Binding(it) => EntityId {
                exchange: it.source.clone(),
                to_exchange: it.destination_type == Some(DestinationType::Exchange),
                routing_key: it.routing_key.clone(),
                arguments: it.arguments.as_ref().map(Table::canonical).unwrap_or_default(),
                ..new(EntityKind::Binding, &it.vhost, &it.destination)
            },
            Spec::Federation(it) => new(EntityKind::FederationUpstream, &it.vhost, &it.name),
            Spec::Shovel(it) => new(EntityKind::Shovel, &it.vhost, &it.name),
            Spec::SchemaReplication(_) => new(EntityKind::GlobalParameter, "", SCHEMA_PARAMETER),
            Spec::SuperStream(_) => return None,
        })
    }

    /// What it declares. Where that depends on a Secret or a User, what it has declared so far.
    pub fn claims(&self) -> Vec<EntityId> {
        let recorded = || self.status.map(|status| status.declared.clone()).unwrap_or_default();
        match (self.spec, self.grantee()) {
            (Spec::User(_), _) => match self.status.filter(|it| it.declared.is_empty() && !it.username.is_empty()) {
                Some(status) => vec![EntityId::user(&status.username)],
                None => recorded(),
            },
            (_, Some(("", _))) => recorded(),
            (_, grantee) => self.id(grantee.map_or("", |(user, _)| user)).into_iter().collect(),
        }
    }

    /// Whether two objects that declare the same thing are sure to want it the same way.
    pub fn agrees_with(&self, other: Resource) -> bool {
        let [own, theirs] = [self.object, other.object].map(|object| {
            let mut spec = object.to_json()["spec"].take();
            let beside_the_point = [
                "rabbitmqClusterReference",
                "deletionPolicy",
                "deleteIfEmpty",
                "deleteIfUnused",
                "user",
                "userReference",
            ];
            spec.as_object_mut()
                .into_iter()
                .for_each(|spec| spec.retain(|name, _| !beside_the_point.contains(&name.as_str())));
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
            Spec::Vhost(it) => it.deletion_policy,
            Spec::Queue(it) => it.deletion_policy,
            Spec::Federation(it) => it.deletion_policy,
            Spec::Shovel(it) => it.deletion_policy,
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
        self.claims().iter().map(declaring).chain(vhost).collect()
    }

    /// Whether an earlier Queue has left its messages in this object's care.
    pub fn is_marked(&self) -> bool {
        self.object.annotation(annotation::RETAINED_QUEUES).is_some()
    }

    pub fn protects_messages(&self) -> bool {
        matches!(self.spec, Spec::Queue(_)) && (self.is_retained() || self.is_marked() || !self.guards().is_empty())
    }

    pub fn invalid(&self, field: &str, message: impl Into<String>) -> Wait {
        self.object.key().invalid(message).at(format!("spec.{field}"))
    }

    /// A name that the management API can address. It drops `.` and `..` from a path, however they are written.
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

    /// What would be refused whatever the broker holds.
    pub fn check(&self) -> Result<(), Wait> {
        let require =
            |holds: bool, field, message: &str| if holds { Ok(()) } else { Err(self.invalid(field, message)) };
        let is_clear = self.reference.name.is_empty() == self.reference.connection_secret.is_some();
        require(is_clear, "rabbitmqClusterReference", "it needs exactly one of name and connectionSecret")?;
        if let Some((user, reference)) = self.grantee() {
            require(user.is_empty() == reference.is_some(), "user", "it needs exactly one of user and userReference")?;
            reference.map_or_else(|| self.check_name("user", user), |_| Ok(()))?;
        }
        let names: &[(&str, &String)] = match self.spec {
            Spec::Vhost(it) => &[("name", &it.name)],
            Spec::Permission(PermissionSpec { vhost, .. }) | Spec::SuperStream(SuperStreamSpec { vhost, .. }) => {
                &[("vhost", vhost)]
            }
            Spec::TopicPermission(it) => &[("vhost", &it.vhost), ("permissions.exchange", &it.permissions.exchange)],
            Spec::Policy(PolicySpec { name, vhost, .. })
            | Spec::OperatorPolicy(OperatorPolicySpec { name, vhost, .. })
            | Spec::Exchange(ExchangeSpec { name, vhost, .. })
            | Spec::Queue(QueueSpec { name, vhost, .. })
            | Spec::Federation(FederationSpec { name, vhost, .. })
            | Spec::Shovel(ShovelSpec { name, vhost, .. }) => &[("name", name), ("vhost", vhost)],
            Spec::Binding(it) => &[("vhost", &it.vhost), ("source", &it.source), ("destination", &it.destination)],
            Spec::User(_) | Spec::SchemaReplication(_) => &[],
        };
        names.iter().try_for_each(|(field, name)| self.check_name(field, name))?;
        match self.spec {
            Spec::Queue(it) if matches!(queue_type(it).as_deref(), Some("quorum" | "stream")) => {
                require(it.durable != Some(false), "durable", "a quorum queue or stream must be durable")?;
                require(!it.auto_delete, "autoDelete", "a quorum queue or stream cannot delete itself")
            }
            Spec::Binding(it) => {
                require(it.destination_type.is_some(), "destinationType", "destinationType must be queue or exchange")?;
                require(it.routing_key.len() <= MAX_NAME_BYTES, "routingKey", "routingKey has more than 255 bytes")
            }
            Spec::Policy(PolicySpec { definition, .. })
            | Spec::OperatorPolicy(OperatorPolicySpec { definition, .. }) => {
                require(!definition.0.is_empty(), "definition", "definition is empty")
            }
            Spec::Shovel(ShovelSpec { settings: it, .. }) => {
                let is_addressed = |protocol, address: &str| protocol != Some(Protocol::Amqp10) || !address.is_empty();
                require(is_addressed(it.src_protocol, &it.src_address), "srcProtocol", "amqp10 needs srcAddress")?;
                require(is_addressed(it.dest_protocol, &it.dest_address), "destProtocol", "amqp10 needs destAddress")
            }
            _ => Ok(()),
        }
    }
}

/// The objects that declare this thing, in whichever broker.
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
