//! Links between brokers.

use super::{BrokerReference, DeletionPolicy, LocalName, SecretBackend, Table, TopologyStatus, root_vhost};
use crate::Required;

api_enums! {
    /// When a message is acknowledged at its source.
    #[serde(rename_all = "kebab-case")]
    pub enum AckMode {
        /// Never. This is fastest, and a failure can lose messages.
        NoAck,
        /// After the destination has confirmed it. No message is lost.
        OnConfirm,
        /// After it has been sent to the destination. A broker's failure can lose messages.
        OnPublish,
    }

    #[serde(rename_all = "lowercase")]
    pub enum LinkQueueType {
        /// A classic queue.
        Classic,
        /// A replicated quorum queue.
        Quorum,
    }

    #[serde(rename_all = "lowercase")]
    pub enum CleanupMode {
        /// The broker deletes the upstream queue when the link is removed.
        Default,
        /// The upstream queue stays.
        Never,
    }

    #[serde(rename_all = "lowercase")]
    pub enum Protocol {
        /// AMQP 0-9-1.
        Amqp091,
        /// AMQP 1.0.
        Amqp10,
    }
}

api_structs! {
    /// The link's settings go to the broker under the same names, in kebab case. A zero counts as not set.
    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Federation", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "An upstream that a Policy can federate from.")]
    pub struct FederationSpec {
        /// What deleting this object does to the upstream in the broker.
        #[serde(default)]
        pub deletion_policy: DeletionPolicy,
        /// The upstream's name in the broker. It cannot be changed.
        pub name: Required<String>,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        #[serde(flatten)]
        pub settings: FederationSettings,
        /// A Secret whose key `uri` holds the upstream's AMQP URIs, separated by commas.
        pub uri_secret: LocalName,
        /// The vhost that has the upstream. It cannot be changed.
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    /// Settings that the broker takes under the same names, in kebab case. A zero counts as not set.
    pub struct FederationSettings {
        /// When a message is acknowledged upstream.
        pub ack_mode: Option<AckMode>,
        /// The upstream exchange. Defaults to the federated exchange's name.
        pub exchange: String,
        /// How long the upstream queue outlives a lost link, in milliseconds.
        pub expires: Option<i64>,
        /// How many federation links a message may cross.
        pub max_hops: Option<i64>,
        /// How long a message may wait in the upstream queue, in milliseconds.
        #[serde(rename = "messageTTL")]
        pub message_ttl: Option<i64>,
        /// How many unacknowledged messages a link may hold.
        #[serde(rename = "prefetch-count")]
        pub prefetch_count: Option<i64>,
        /// The upstream queue. Defaults to the federated queue's name.
        pub queue: String,
        /// The type of the queue that exchange federation creates upstream.
        pub queue_type: Option<LinkQueueType>,
        /// How long to wait before reconnecting, in seconds.
        pub reconnect_delay: Option<i64>,
        /// Whether the upstream queue is deleted with the link.
        pub resource_cleanup_mode: Option<CleanupMode>,
        /// Keep the `user-id` property of messages from upstream.
        pub trust_user_id: bool,
    }

    /// The shovel's settings go to the broker under the same names, in kebab case. A zero counts as not set.
    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Shovel", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "Moves messages from a source to a destination.")]
    pub struct ShovelSpec {
        /// What deleting this object does to the shovel in the broker.
        #[serde(default)]
        pub deletion_policy: DeletionPolicy,
        /// The shovel's name in the broker. It cannot be changed.
        pub name: Required<String>,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        #[serde(flatten)]
        pub settings: ShovelSettings,
        /// A Secret whose keys `srcUri` and `destUri` each hold AMQP URIs, separated by commas.
        pub uri_secret: LocalName,
        /// The vhost that has the shovel. It cannot be changed.
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    /// Settings that the broker takes under the same names, in kebab case. A zero counts as not set.
    pub struct ShovelSettings {
        /// When a message is acknowledged at the source.
        pub ack_mode: Option<AckMode>,
        /// The older name of `destAddForwardHeaders`.
        pub add_forward_headers: bool,
        /// The older name of `srcDeleteAfter`.
        pub delete_after: String,
        /// Add headers that say where each message was shovelled from.
        pub dest_add_forward_headers: bool,
        /// Add a header that says when each message was shovelled.
        pub dest_add_timestamp_header: bool,
        /// The AMQP 1.0 address to send to. Required if `destProtocol` is `amqp10`.
        pub dest_address: String,
        /// The AMQP 1.0 application properties to set on each message.
        pub dest_application_properties: Option<Table>,
        /// The exchange to publish to, in place of `destQueue`.
        pub dest_exchange: String,
        /// The routing key to publish with. Defaults to the message's own.
        pub dest_exchange_key: String,
        /// The AMQP 1.0 message annotations to set on each message.
        pub dest_message_annotations: Option<Table>,
        /// The AMQP 1.0 properties to set on each message.
        pub dest_properties: Option<Table>,
        /// The protocol for the destination. The broker's default is `amqp091`.
        pub dest_protocol: Option<Protocol>,
        /// The AMQP 0-9-1 properties to set on each message.
        pub dest_publish_properties: Option<Table>,
        /// The queue to publish to, in place of `destExchange`.
        pub dest_queue: String,
        /// The arguments with which the shovel declares `destQueue` if it is missing.
        pub dest_queue_args: Option<Table>,
        /// The older name of `srcPrefetchCount`.
        pub prefetch_count: Option<i64>,
        /// How long to wait before reconnecting, in seconds.
        pub reconnect_delay: Option<i64>,
        /// The AMQP 1.0 address to read from. Required if `srcProtocol` is `amqp10`.
        pub src_address: String,
        /// The arguments of the shovel's consumer.
        pub src_consumer_args: Option<Table>,
        /// When the shovel removes itself: `never`, `queue-length` or a number of messages. The condition `Finished`
        /// then appears.
        pub src_delete_after: String,
        /// The exchange to read from, in place of `srcQueue`.
        pub src_exchange: String,
        /// The routing key with which the shovel binds to `srcExchange`.
        pub src_exchange_key: String,
        /// How many unacknowledged messages the shovel may hold.
        pub src_prefetch_count: Option<i64>,
        /// The protocol for the source. The broker's default is `amqp091`.
        pub src_protocol: Option<Protocol>,
        /// The queue to read from, in place of `srcExchange`.
        pub src_queue: String,
        /// The arguments with which the shovel declares `srcQueue` if it is missing.
        pub src_queue_args: Option<Table>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "SchemaReplication", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "Where a commercial RabbitMQ copies definitions from.")]
    pub struct SchemaReplicationSpec {
        /// The upstream's addresses, separated by commas. Defaults to the key `endpoints` of `upstreamSecret`.
        pub endpoints: String,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        /// Where the login for the upstream is, in place of `upstreamSecret`. It needs `endpoints`.
        pub secret_backend: Option<SecretBackend>,
        /// A Secret with the keys `username` and `password` for the upstream.
        pub upstream_secret: Option<LocalName>,
    }
}
