//! Where messages go: vhosts, exchanges, queues, bindings and the policies over them.

use super::{BrokerReference, DeletionPolicy, MAX_PARTITIONS, Table, TopologyStatus, root_vhost};
use crate::Required;

api_enums! {
    #[serde(rename_all = "lowercase")]
    #[strum(serialize_all = "lowercase")]
    pub enum QueueType { Classic, Quorum, Stream }

    #[serde(rename_all = "lowercase")]
    pub enum DestinationType { Exchange, Queue }

    #[derive(Default)]
    #[serde(rename_all = "snake_case")]
    #[strum(serialize_all = "snake_case")]
    pub enum PolicyTarget { #[default] All, ClassicQueues, Exchanges, Queues, QuorumQueues, Streams }

    #[derive(Default)]
    #[serde(rename_all = "snake_case")]
    #[strum(serialize_all = "snake_case")]
    pub enum OperatorPolicyTarget { ClassicQueues, #[default] Queues, QuorumQueues, Streams }
}

api_structs! {
    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Vhost", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "A virtual host in a RabbitMQ broker.")]
    pub struct VhostSpec {
        pub default_queue_type: Option<QueueType>,
        #[serde(default)]
        pub deletion_policy: DeletionPolicy,
        pub limits: Option<VhostLimits>,
        pub name: Required<String>,
        pub rabbitmq_cluster_reference: BrokerReference,
        pub tags: Vec<String>,
        pub tracing: bool,
    }

    pub struct VhostLimits {
        pub connections: Option<i32>,
        pub queues: Option<i32>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Exchange", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "An exchange in a RabbitMQ broker.")]
    pub struct ExchangeSpec {
        pub arguments: Option<Table>,
        pub auto_delete: bool,
        pub durable: bool,
        pub name: Required<String>,
        pub rabbitmq_cluster_reference: BrokerReference,
        #[serde(default = "direct")]
        pub r#type: Required<String>,
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Queue", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "A queue or stream in a RabbitMQ broker.")]
    pub struct QueueSpec {
        pub arguments: Option<Table>,
        pub auto_delete: bool,
        /// Deletion waits until it holds no message.
        pub delete_if_empty: bool,
        /// Deletion waits until it has no consumer.
        pub delete_if_unused: bool,
        #[serde(default)]
        pub deletion_policy: DeletionPolicy,
        /// If unset, a new queue is durable, and one that exists stays as it is.
        pub durable: Option<bool>,
        pub name: Required<String>,
        pub rabbitmq_cluster_reference: BrokerReference,
        pub r#type: String,
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Binding", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "A route from an exchange to a queue or exchange.")]
    pub struct BindingSpec {
        pub arguments: Option<Table>,
        pub destination: String,
        pub destination_type: Option<DestinationType>,
        pub rabbitmq_cluster_reference: BrokerReference,
        pub routing_key: String,
        pub source: String,
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "Policy", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "Settings for all that matches a pattern.")]
    pub struct PolicySpec {
        #[serde(default)]
        pub apply_to: PolicyTarget,
        pub definition: Table,
        pub name: Required<String>,
        pub pattern: Required<String>,
        #[serde(default)]
        pub priority: i64,
        pub rabbitmq_cluster_reference: BrokerReference,
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "OperatorPolicy", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "Bounds on queues that no Policy can lift.")]
    pub struct OperatorPolicySpec {
        #[serde(default)]
        pub apply_to: OperatorPolicyTarget,
        pub definition: Table,
        pub name: Required<String>,
        pub pattern: Required<String>,
        #[serde(default)]
        pub priority: i64,
        pub rabbitmq_cluster_reference: BrokerReference,
        #[serde(default = "root_vhost")]
        pub vhost: Required<String>,
    }

    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1alpha1", kind = "SuperStream", namespaced)]
    #[kube(status = "TopologyStatus", category = "rabbitmq", doc = "An exchange with a stream for each routing key.")]
    pub struct SuperStreamSpec {
        /// Not used: names in the broker come from metadata.name.
        pub name: Required<String>,
        #[serde(default = "three")]
        pub partitions: i64,
        pub rabbitmq_cluster_reference: BrokerReference,
        #[schemars(length(max = MAX_PARTITIONS), inner(length(max = 255)))]
        pub routing_keys: Vec<String>,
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
