//! Who may use a broker, and for what.

use super::{BrokerReference, LocalName, TopologyStatus};
use crate::Required;

api_enums! {
    #[serde(rename_all = "lowercase")]
    #[strum(serialize_all = "lowercase")]
    pub enum UserTag {
        /// May manage everything in the broker.
        Administrator,
        /// May use the management UI and API for the vhosts that the user can access.
        Management,
        /// Like `management`, and may see all connections and nodes.
        Monitoring,
        /// Like `management`, and may manage policies and parameters.
        Policymaker,
    }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "User", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "A user of a RabbitMQ broker.")]
    pub struct UserSpec {
        /// A Secret with the key `username`, and optionally `password` or `passwordHash` (SHA-512). What is not given
        /// is generated into the Secret `NAME-user-credentials`.
        pub import_credentials_secret: Option<LocalName>,
        /// Limits on the user's connections and channels.
        pub limits: Option<UserLimits>,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        /// The user's rights in the management UI and API.
        pub tags: Vec<UserTag>,
    }

    pub struct UserLimits {
        /// The most channels that the user may have open. Unlimited if unset or negative.
        pub channels: Option<i32>,
        /// The most connections that the user may have open. Unlimited if unset or negative.
        pub connections: Option<i32>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Permission", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "What a user may do in a vhost.")]
    pub struct PermissionSpec {
        /// What the user may do in the vhost.
        pub permissions: VhostRights,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        /// The user's name in the broker. Set either this or `userReference`.
        pub user: String,
        /// A User in the same namespace. This object is deleted with it.
        pub user_reference: Option<LocalName>,
        /// The vhost that the permissions apply to.
        pub vhost: Required<String>,
    }

    /// Regular expressions over the names of queues and exchanges. An empty one allows nothing.
    pub struct VhostRights {
        /// A regular expression for the queues and exchanges that the user may declare and delete.
        pub configure: String,
        /// A regular expression for the queues and exchanges that the user may read from.
        pub read: String,
        /// A regular expression for the queues and exchanges that the user may write to.
        pub write: String,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "TopicPermission", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "The routing keys that a user may use on an exchange.")]
    pub struct TopicPermissionSpec {
        /// The exchange, and the routing keys that the user may use on it.
        pub permissions: TopicRights,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        /// The user's name in the broker. Set either this or `userReference`.
        pub user: String,
        /// A User in the same namespace. This object is deleted with it.
        pub user_reference: Option<LocalName>,
        /// The vhost that has the exchange.
        pub vhost: Required<String>,
    }

    pub struct TopicRights {
        /// The topic exchange's name.
        pub exchange: Required<String>,
        /// A regular expression for the routing keys that the user may bind with.
        pub read: String,
        /// A regular expression for the routing keys that the user may publish with.
        pub write: String,
    }
}
