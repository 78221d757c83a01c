//! Who may use a broker, and for what.

use super::{BrokerReference, LocalName, TopologyStatus};
use crate::Required;

api_enums! {
    #[serde(rename_all = "lowercase")]
    #[strum(serialize_all = "lowercase")]
    pub enum UserTag { Administrator, Management, Monitoring, Policymaker }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "User", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "A user of a RabbitMQ broker.")]
    pub struct UserSpec {
        /// A Secret with username, and perhaps password or passwordHash. What is not given is generated.
        pub import_credentials_secret: Option<LocalName>,
        pub limits: Option<UserLimits>,
        pub rabbitmq_cluster_reference: BrokerReference,
        pub tags: Vec<UserTag>,
    }

    pub struct UserLimits {
        pub channels: Option<i32>,
        pub connections: Option<i32>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Permission", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "What a user may do in a vhost.")]
    pub struct PermissionSpec {
        pub permissions: VhostRights,
        pub rabbitmq_cluster_reference: BrokerReference,
        /// A name in the broker.
        pub user: String,
        /// A User of this namespace.
        pub user_reference: Option<LocalName>,
        pub vhost: Required<String>,
    }

    /// Regular expressions over the names of queues and exchanges.
    pub struct VhostRights {
        pub configure: String,
        pub read: String,
        pub write: String,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "TopicPermission", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "The routing keys that a user may use on an exchange.")]
    pub struct TopicPermissionSpec {
        pub permissions: TopicRights,
        pub rabbitmq_cluster_reference: BrokerReference,
        /// A name in the broker.
        pub user: String,
        /// A User of this namespace.
        pub user_reference: Option<LocalName>,
        pub vhost: Required<String>,
    }

    pub struct TopicRights {
        pub exchange: Required<String>,
        pub read: String,
        pub write: String,
    }
}
