//! RabbitmqCluster, the kind of RabbitMQ's own cluster operator, as far as Ashlar reads it.

use super::LocalName;

api_structs! {
    /// The fields that Ashlar reads of the RabbitMQ cluster operator's kind, to reach its broker. Ashlar does not serve
    /// it.
    #[derive(kube::CustomResource)]
    #[kube(group = "rabbitmq.com", version = "v1beta1", kind = "RabbitmqCluster", namespaced)]
    #[kube(status = "RabbitmqClusterStatus", schema = "disabled")]
    pub struct RabbitmqClusterSpec {
        pub rabbitmq: Option<RabbitmqConfig>,
        pub replicas: Option<i32>,
        pub secret_backend: Option<RabbitmqSecretBackend>,
        pub tls: Option<RabbitmqTls>,
    }

    pub struct RabbitmqConfig {
        pub additional_config: String,
    }

    pub struct RabbitmqSecretBackend {
        pub vault: Option<RabbitmqVault>,
    }

    pub struct RabbitmqVault {
        pub default_user_path: String,
        pub tls: Option<RabbitmqVaultTls>,
    }

    pub struct RabbitmqVaultTls {
        pub pki_issuer_path: String,
    }

    pub struct RabbitmqTls {
        pub ca_secret_name: String,
        /// Whether the broker listens with TLS only.
        #[serde(rename = "disableNonTLSListeners")]
        pub is_required: bool,
        pub secret_name: String,
    }

    pub struct RabbitmqClusterStatus {
        pub binding: Option<LocalName>,
        pub default_user: Option<RabbitmqDefaultUser>,
    }

    pub struct RabbitmqDefaultUser {
        pub service_reference: Option<LocalName>,
    }
}
