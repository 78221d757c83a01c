//! Links between brokers.

use super::{BrokerReference, DeletionPolicy, LocalName, SecretBackend, Table, TopologyStatus, root_vhost};
use crate::Required;

api_enums! {
    #[serde(rename_all = "kebab-case")]
    pub enum AckMode { NoAck, OnConfirm, OnPublish }

    #[serde(rename_all = "lowercase")]
    pub enum LinkQueueType { Classic, Quorum }

    #[serde(rename_all = "lowercase")]
    pub enum CleanupMode { Default, Never }

    #[serde(rename_all = "lowercase")]
    pub enum Protocol { Amqp091, Amqp10 }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Federation", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "An upstream that a Policy can federate from.")]
    pub struct FederationSpec {
        #[serde(default)]
        pub deletion_policy: DeletionPolicy,
        pub name: Required<String>,
        pub rabbitmq_cluster_reference: BrokerReference,
        #[serde(flatten)]
        pub settings: FederationSettings,
        /// A Secret whose key uri holds URIs, joined by commas.
        pub uri_secret: LocalName,
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    /// The broker takes these under the same names, in kebab case.
    pub struct FederationSettings {
        pub ack_mode: Option<AckMode>,
        pub exchange: String,
        pub expires: Option<i64>,
        pub max_hops: Option<i64>,
        #[serde(rename = "messageTTL")]
        pub message_ttl: Option<i64>,
        #[serde(rename = "prefetch-count")]
        pub prefetch_count: Option<i64>,
        pub queue: String,
        pub queue_type: Option<LinkQueueType>,
        pub reconnect_delay: Option<i64>,
        pub resource_cleanup_mode: Option<CleanupMode>,
        pub trust_user_id: bool,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Shovel", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "Moves messages from one place to another.")]
    pub struct ShovelSpec {
        #[serde(default)]
        pub deletion_policy: DeletionPolicy,
        pub name: Required<String>,
        pub rabbitmq_cluster_reference: BrokerReference,
        #[serde(flatten)]
        pub settings: ShovelSettings,
        /// A Secret whose keys srcUri and destUri hold URIs, joined by commas.
        pub uri_secret: LocalName,
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    /// The broker takes these under the same names, in kebab case.
    pub struct ShovelSettings {
        pub ack_mode: Option<AckMode>,
        pub add_forward_headers: bool,
        pub delete_after: String,
        pub dest_add_forward_headers: bool,
        pub dest_add_timestamp_header: bool,
        pub dest_address: String,
        pub dest_application_properties: Option<Table>,
        pub dest_exchange: String,
        pub dest_exchange_key: String,
        pub dest_message_annotations: Option<Table>,
        pub dest_properties: Option<Table>,
        pub dest_protocol: Option<Protocol>,
        pub dest_publish_properties: Option<Table>,
        pub dest_queue: String,
        pub dest_queue_args: Option<Table>,
        pub prefetch_count: Option<i64>,
        pub reconnect_delay: Option<i64>,
        pub src_address: String,
        pub src_consumer_args: Option<Table>,
        /// never, queue-length or a number of messages.
        pub src_delete_after: String,
        pub src_exchange: String,
        pub src_exchange_key: String,
        pub src_prefetch_count: Option<i64>,
        pub src_protocol: Option<Protocol>,
        pub src_queue: String,
        pub src_queue_args: Option<Table>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "SchemaReplication", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "Where a commercial RabbitMQ copies definitions from.")]
    pub struct SchemaReplicationSpec {
        /// Joined by commas. If unset, the Secret's key endpoints.
        pub endpoints: String,
        pub rabbitmq_cluster_reference: BrokerReference,
        pub secret_backend: Option<SecretBackend>,
        /// A Secret with username and password.
        pub upstream_secret: Option<LocalName>,
    }
}
