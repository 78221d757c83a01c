//! The status that all topology kinds share, and how things in a broker are named.

use std::fmt;

use super::LocalName;
use crate::{ObjectName, Required, Wait};

api_enums! {
    /// Each comes after those that it can depend on.
    #[derive(Default, PartialOrd, Ord, Hash)]
    #[strum(serialize_all = "kebab-case")]
    pub enum EntityKind {
        GlobalParameter, #[default] Vhost, VhostLimit, User, UserLimit, Permission, TopicPermission,
        Policy, OperatorPolicy, Exchange, Queue, Binding, FederationUpstream, Shovel,
    }
}

api_structs! {
    /// A kind's CRD has only the fields that concern it.
    pub struct TopologyStatus {
        /// The broker in which the thing was last seen as declared.
        #[serde(rename = "brokerID")]
        pub broker_id: String,
        pub conditions: Vec<TopologyCondition>,
        /// The Secret that holds the password.
        pub credentials: Option<LocalName>,
        /// What may exist in the broker for this object, so that an edit can remove it.
        pub declared: Vec<EntityId>,
        /// What an unset spec.durable has come to mean.
        pub durable: Option<bool>,
        /// The last generation that was Ready.
        pub observed_generation: Option<i64>,
        pub partitions: Vec<String>,
        pub username: String,
        pub waits: Vec<Wait>,
    }

    pub struct TopologyCondition {
        pub last_transition_time: String,
        pub message: String,
        pub reason: String,
        pub status: Required<String>,
        pub r#type: Required<String>,
    }

    /// Names one thing in a broker. The fields that its kind lacks are empty.
    #[derive(Eq, PartialOrd, Ord, Hash)]
    pub struct EntityId {
        pub kind: EntityKind,
        pub vhost: String,
        /// For a binding, the destination's.
        pub name: String,
        pub user: String,
        /// For a binding, the source.
        pub exchange: String,
        pub to_exchange: bool,
        pub routing_key: String,
        /// A binding's, as JSON with sorted keys.
        pub arguments: String,
    }
}

impl TopologyStatus {
    pub fn holds(&self, condition: &str) -> bool {
        self.conditions.iter().any(|it| it.r#type == condition && it.status == "True")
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

    /// What the broker must hold first. When one of these goes, the broker drops this too.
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

    /// The lower-case kind tells it from a Kubernetes object.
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
