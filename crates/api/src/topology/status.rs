//! The status that all topology kinds share, and how things in a broker are named.

use std::fmt;

use super::LocalName;
use crate::{ObjectName, Required, Wait};

api_enums! {
    /// The kinds of things in a broker. Each is listed after those that it can depend on.
    #[derive(Default, PartialOrd, Ord, Hash)]
    #[strum(serialize_all = "kebab-case")]
    pub enum EntityKind {
        /// A global runtime parameter.
        GlobalParameter,
        /// A virtual host.
        #[default]
        Vhost,
        /// A limit on a vhost.
        VhostLimit,
        /// A user.
        User,
        /// A limit on a user.
        UserLimit,
        /// A user's permissions in a vhost.
        Permission,
        /// A user's permissions on a topic exchange.
        TopicPermission,
        /// A policy.
        Policy,
        /// An operator policy.
        OperatorPolicy,
        /// An exchange.
        Exchange,
        /// A queue or stream.
        Queue,
        /// A binding.
        Binding,
        /// A federation upstream.
        FederationUpstream,
        /// A shovel.
        Shovel,
    }
}

api_structs! {
    /// The status of all kinds in this group. A kind's CRD has only the fields that concern it.
    pub struct TopologyStatus {
        /// For a Queue, Exchange or Shovel, the ID of the broker in which it was last seen as declared.
        #[serde(rename = "brokerID")]
        pub broker_id: String,
        /// `Ready`. A User also has `PasswordSynced`, and a Shovel that has removed itself has `Finished`.
        pub conditions: Vec<TopologyCondition>,
        /// For a User, the Secret that holds the user name and password.
        pub credentials: Option<LocalName>,
        /// For a Binding, User, Permission or TopicPermission, what may exist in the broker for it, so that an edit can
        /// remove that.
        pub declared: Vec<EntityId>,
        /// For a Queue without `spec.durable`, whether the queue is durable.
        pub durable: Option<bool>,
        /// The last `metadata.generation` that was ready.
        pub observed_generation: Option<i64>,
        /// For a SuperStream, the names of its streams.
        pub partitions: Vec<String>,
        /// For a User, its name in the broker.
        pub username: String,
        /// What the operator is waiting for, with the root cause first.
        pub waits: Vec<Wait>,
    }

    pub struct TopologyCondition {
        /// When `status` last changed.
        pub last_transition_time: String,
        /// The details, as a sentence.
        pub message: String,
        /// The cause of the condition's status, as one word.
        pub reason: String,
        /// `True` or `False`.
        pub status: Required<String>,
        /// The condition's name.
        pub r#type: Required<String>,
    }

    /// Identifies one thing in a broker. The fields that do not apply to its kind are empty.
    #[derive(Eq, PartialOrd, Ord, Hash)]
    pub struct EntityId {
        /// What kind of thing it is.
        pub kind: EntityKind,
        /// The vhost that it is in.
        pub vhost: String,
        /// Its name. For a binding, the destination's name.
        pub name: String,
        /// The user that it is, or belongs to.
        pub user: String,
        /// The source of a binding, or the exchange of a topic permission.
        pub exchange: String,
        /// Whether a binding's destination is an exchange.
        pub to_exchange: bool,
        /// A binding's routing key.
        pub routing_key: String,
        /// A binding's arguments, as JSON with sorted keys.
        pub arguments: String,
    }
}

impl TopologyStatus {
    /// Whether the condition of this name is true.
    pub fn holds(&self, name: &str) -> bool {
        self.conditions.iter().any(|condition| condition.r#type == name && condition.status == "True")
    }
}

impl EntityId {
    pub fn new(kind: EntityKind, vhost: &str, name: &str) -> Self {
        Self { kind, vhost: vhost.into(), name: name.into(), ..Default::default() }
    }

    pub fn vhost(vhost: &str) -> Self {
        Self::new(EntityKind::Vhost, vhost, "")
    }

    pub fn user(user: &str) -> Self {
        Self { kind: EntityKind::User, user: user.into(), ..Default::default() }
    }

    /// The entities that must exist in the broker first. When one of them is deleted, the broker deletes this one too.
    pub fn prerequisites(&self) -> Vec<Self> {
        use EntityKind::*;
        let vhost = Self::vhost(&self.vhost);
        let user = Self::user(&self.user);
        match self.kind {
            GlobalParameter | Vhost | User => Vec::new(),
            UserLimit => vec![user],
            Permission | TopicPermission => vec![vhost, user],
            Binding => {
                let destination = Self::new(if self.to_exchange { Exchange } else { Queue }, &self.vhost, &self.name);
                vec![vhost, Self::new(Exchange, &self.vhost, &self.exchange), destination]
            }
            VhostLimit | Policy | OperatorPolicy | Exchange | Queue | FederationUpstream | Shovel => vec![vhost],
        }
    }

    /// The name for waits and events. Its kind is in lower case, to tell the entity from a Kubernetes object.
    pub fn object_name(&self) -> ObjectName {
        use EntityKind::*;
        let Self { kind, vhost, name, user, exchange, routing_key, .. } = self;
        let name = match kind {
            GlobalParameter => format!("{name:?}"),
            Vhost => format!("{vhost:?}"),
            User => format!("{user:?}"),
            UserLimit => format!("{name} of {user:?}"),
            VhostLimit => format!("{name} of {vhost:?}"),
            Permission => format!("of {user:?} in vhost {vhost:?}"),
            TopicPermission => format!("of {user:?} on {exchange:?} in vhost {vhost:?}"),
            Binding => format!("from {exchange:?} to {name:?} by {routing_key:?} in vhost {vhost:?}"),
            Policy | OperatorPolicy | Exchange | Queue | FederationUpstream | Shovel => {
                format!("{name:?} in vhost {vhost:?}")
            }
        };
        ObjectName { kind: kind.to_string(), namespace: String::new(), name }
    }
}

impl fmt::Display for EntityId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.object_name().fmt(f)
    }
}
