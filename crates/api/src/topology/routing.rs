//! Where messages go: vhosts, exchanges, queues, bindings and the policies over them.

use super::{BrokerReference, DeletionPolicy, MAX_PARTITIONS, Table, TopologyStatus, root_vhost};
use crate::Required;

api_enums! {
    #[serde(rename_all = "lowercase")]
    #[strum(serialize_all = "lowercase")]
    pub enum QueueType {
        /// A queue on one node.
        Classic,
        /// A replicated queue.
        Quorum,
        /// A replicated log that consumers can read again.
        Stream,
    }

    #[serde(rename_all = "lowercase")]
    pub enum DestinationType {
        /// Route to another exchange.
        Exchange,
        /// Route to a queue or stream.
        Queue,
    }

    #[derive(Default)]
    #[serde(rename_all = "snake_case")]
    #[strum(serialize_all = "snake_case")]
    pub enum PolicyTarget {
        /// Exchanges, queues and streams.
        #[default]
        All,
        /// Classic queues only.
        ClassicQueues,
        /// Exchanges only.
        Exchanges,
        /// Queues of every type, and streams.
        Queues,
        /// Quorum queues only.
        QuorumQueues,
        /// Streams only.
        Streams,
    }

    #[derive(Default)]
    #[serde(rename_all = "snake_case")]
    #[strum(serialize_all = "snake_case")]
    pub enum OperatorPolicyTarget {
        /// Classic queues only.
        ClassicQueues,
        /// Queues of every type, and streams.
        #[default]
        Queues,
        /// Quorum queues only.
        QuorumQueues,
        /// Streams only.
        Streams,
    }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Vhost", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "A virtual host in a RabbitMQ broker.")]
    pub struct VhostSpec {
        /// The type of queues that are declared without one. If unset, the broker's setting stays.
        pub default_queue_type: Option<QueueType>,
        /// What deleting this object does to the vhost and all that is in it.
        #[serde(default)]
        pub deletion_policy: DeletionPolicy,
        /// Limits on the vhost's connections and queues.
        pub limits: Option<VhostLimits>,
        /// The vhost's name in the broker. It cannot be changed.
        pub name: Required<String>,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        /// The vhost's tags.
        pub tags: Vec<String>,
        /// Turn on the broker's message tracing for the vhost.
        pub tracing: bool,
    }

    pub struct VhostLimits {
        /// The most connections that the vhost may have. Unlimited if unset or negative.
        pub connections: Option<i32>,
        /// The most queues that the vhost may have. Unlimited if unset or negative.
        pub queues: Option<i32>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Exchange", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "An exchange in a RabbitMQ broker.")]
    pub struct ExchangeSpec {
        /// The exchange's arguments, such as `alternate-exchange`. A change is applied only while the exchange has no
        /// bindings.
        pub arguments: Option<Table>,
        /// The broker deletes the exchange when its last binding is removed. It cannot be changed.
        pub auto_delete: bool,
        /// The exchange survives a restart of the broker. Defaults to false. It cannot be changed.
        pub durable: bool,
        /// The exchange's name in the broker. It cannot be changed.
        pub name: Required<String>,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        /// `direct`, `fanout`, `headers`, `topic`, or a type that a plugin adds. It cannot be changed.
        #[serde(default = "direct")]
        pub r#type: Required<String>,
        /// The vhost that has the exchange. It cannot be changed.
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Queue", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "A queue or stream in a RabbitMQ broker.")]
    pub struct QueueSpec {
        /// The queue's arguments, such as `x-max-length`. They cannot be changed, so prefer a Policy.
        pub arguments: Option<Table>,
        /// The broker deletes the queue when its last consumer leaves. For classic queues only. It cannot be changed.
        pub auto_delete: bool,
        /// Deleting this object waits until the queue holds no messages.
        pub delete_if_empty: bool,
        /// Deleting this object waits until the queue has no consumers.
        pub delete_if_unused: bool,
        /// What deleting this object does to the queue and its messages.
        #[serde(default)]
        pub deletion_policy: DeletionPolicy,
        /// The queue survives a restart of the broker. If unset, a new queue is durable, and an existing one stays as
        /// it is.
        pub durable: Option<bool>,
        /// The queue's name in the broker. It cannot be changed.
        pub name: Required<String>,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        /// `classic`, `quorum` or `stream`. Defaults to the argument `x-queue-type`, or else the vhost's default. It
        /// cannot be changed.
        pub r#type: String,
        /// The vhost that has the queue. It cannot be changed.
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Binding", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "A route from an exchange to a queue or exchange.")]
    pub struct BindingSpec {
        /// The binding's arguments, such as the headers to match.
        pub arguments: Option<Table>,
        /// The name of the queue or exchange that gets the messages. It must be set.
        pub destination: String,
        /// Whether `destination` is a queue or an exchange. It must be set.
        pub destination_type: Option<DestinationType>,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        /// The routing key, or for a topic exchange the pattern, of the messages to route.
        pub routing_key: String,
        /// The name of the exchange that the messages come from. It must be set.
        pub source: String,
        /// The vhost that has the source and the destination.
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Policy", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "Settings for the queues or exchanges that match a pattern.")]
    pub struct PolicySpec {
        /// What the policy applies to.
        #[serde(default)]
        pub apply_to: PolicyTarget,
        /// The settings, such as `max-length`. It must not be empty.
        pub definition: Table,
        /// The policy's name in the broker. It cannot be changed.
        pub name: Required<String>,
        /// A regular expression for the names of the queues or exchanges.
        pub pattern: Required<String>,
        /// Where several policies match, only the one with the highest priority applies.
        #[serde(default)]
        pub priority: i64,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        /// The vhost that has the policy. It cannot be changed.
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "OperatorPolicy", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "Limits on queues that no Policy can raise.")]
    pub struct OperatorPolicySpec {
        /// What the policy applies to.
        #[serde(default)]
        pub apply_to: OperatorPolicyTarget,
        /// The limits, such as `max-length`. It must not be empty.
        pub definition: Table,
        /// The operator policy's name in the broker. It cannot be changed.
        pub name: Required<String>,
        /// A regular expression for the names of the queues.
        pub pattern: Required<String>,
        /// Where several operator policies match, only the one with the highest priority applies.
        #[serde(default)]
        pub priority: i64,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        /// The vhost that has the policy. It cannot be changed.
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1alpha1", kind = "SuperStream", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "An exchange with a stream for each routing key.")]
    pub struct SuperStreamSpec {
        /// Not used: the names in the broker come from `metadata.name`. It cannot be changed.
        pub name: Required<String>,
        /// The number of streams, from 1 to 1024. It can only grow.
        #[serde(default = "three")]
        pub partitions: i64,
        /// The broker in which to declare this object. It cannot be changed.
        pub rabbitmq_cluster_reference: BrokerReference,
        /// One routing key for each partition. Defaults to the numbers from 0. Keys can only be appended.
        #[schemars(length(max = MAX_PARTITIONS), inner(length(max = 255)))]
        pub routing_keys: Vec<String>,
        /// The vhost that has the super stream. It cannot be changed.
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }
}

fn direct() -> String {
    "direct".into()
}

fn three() -> i64 {
    3
}
