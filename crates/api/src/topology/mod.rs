//! The `rabbitmq.com` kinds: what a broker should hold.

mod access;
mod links;
mod routing;
pub(crate) mod rules;
mod status;

use std::{borrow::Cow, collections::BTreeMap};

pub use access::*;
pub use links::*;
pub use routing::*;
pub use rules::{MAX_PARTITIONS, immutable_change};
pub use status::*;

pub const GROUP: &str = "rabbitmq.com";
/// The argument that gives a queue its type.
pub const QUEUE_TYPE: &str = "x-queue-type";

api_enums! {
    #[derive(Default)]
    #[serde(rename_all = "lowercase")]
    pub enum DeletionPolicy { #[default] Delete, Retain }
}

api_structs! {
    pub struct BrokerReference {
        /// A Secret with the keys uri, username and password.
        pub connection_secret: Option<LocalName>,
        /// A RabbitmqCluster or, if there is none, a Cluster.
        pub name: String,
        pub namespace: String,
    }

    pub struct LocalName {
        pub name: String,
    }

    pub struct SecretBackend {
        pub vault: Option<VaultPath>,
    }

    pub struct VaultPath {
        pub secret_path: String,
    }

    /// The little that is read of RabbitMQ's own cluster kind, which Ashlar does not serve.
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

/// Settings whose keys only the broker knows.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Table(pub BTreeMap<String, serde_json::Value>);

impl Table {
    /// The same text for tables that are equal to the broker, and none for an empty one.
    pub fn canonical(&self) -> String {
        fn tidy(value: &serde_json::Value) -> serde_json::Value {
            match value {
                // Erlang has one form for an empty list and an empty table.
                serde_json::Value::Object(fields) if fields.is_empty() => serde_json::json!([]),
                serde_json::Value::Object(fields) => fields.iter().map(|(name, value)| (name, tidy(value))).collect(),
                serde_json::Value::Array(items) => items.iter().map(tidy).collect(),
                value => value.clone(),
            }
        }
        let mut json = serde_json::Value::from_iter(self.0.iter().map(|(name, value)| (name, tidy(value))));
        json.sort_all_objects();
        if self.0.is_empty() { String::new() } else { json.to_string() }
    }
}

impl schemars::JsonSchema for Table {
    fn schema_name() -> Cow<'static, str> {
        "Table".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}

fn root_vhost() -> String {
    "/".into()
}
