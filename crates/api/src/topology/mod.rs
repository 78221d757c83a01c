//! The `rabbitmq.com` kinds: a broker, and what it should hold.

mod access;
mod links;
mod rabbitmq_cluster;
mod routing;
pub(crate) mod rules;
pub mod server;
mod status;

use std::{borrow::Cow, collections::BTreeMap};

pub use access::*;
pub use links::*;
pub use rabbitmq_cluster::*;
pub use routing::*;
pub use rules::{MAX_PARTITIONS, immutable_change};
pub use status::*;

pub const GROUP: &str = "rabbitmq.com";
/// The argument that gives a queue its type.
pub const QUEUE_TYPE: &str = "x-queue-type";

api_enums! {
    #[derive(Default)]
    #[serde(rename_all = "lowercase")]
    pub enum DeletionPolicy {
        /// Delete it in the broker too.
        #[default]
        Delete,
        /// Leave it in the broker.
        Retain,
    }
}

api_structs! {
    /// Names a broker. Set either `name` or `connectionSecret`.
    pub struct BrokerReference {
        /// A Secret with the keys `uri`, `username` and `password` for the management API, and optionally `ca.crt`.
        pub connection_secret: Option<LocalName>,
        /// The name of a RabbitmqCluster or, if there is none of that name, a Cluster. Set either this or
        /// `connectionSecret`.
        pub name: String,
        /// The namespace of the cluster or Secret. Defaults to this object's. One elsewhere needs the annotation
        /// `rabbitmq.com/topology-allowed-namespaces`.
        pub namespace: String,
    }

    pub struct LocalName {
        /// The object's name.
        pub name: String,
    }

    pub struct SecretBackend {
        /// A secret in the operator's HashiCorp Vault.
        pub vault: Option<VaultPath>,
    }

    pub struct VaultPath {
        /// The path of a KV version 2 secret with the keys `username` and `password`, such as `secret/data/upstream`.
        pub secret_path: String,
    }
}

/// Arguments or settings that Ashlar passes to the broker without knowing their keys.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Table(pub BTreeMap<String, serde_json::Value>);

impl Table {
    /// A text that is the same for tables which the broker considers equal. It is empty for an empty table.
    pub fn canonical(&self) -> String {
        fn normalize(value: &serde_json::Value) -> serde_json::Value {
            match value {
                // Erlang has one form for an empty list and an empty table.
                serde_json::Value::Object(fields) if fields.is_empty() => serde_json::json!([]),
                serde_json::Value::Object(fields) => {
                    fields.iter().map(|(name, value)| (name, normalize(value))).collect()
                }
                serde_json::Value::Array(items) => items.iter().map(normalize).collect(),
                value => value.clone(),
            }
        }
        let mut json = serde_json::Value::from_iter(self.0.iter().map(|(name, value)| (name, normalize(value))));
        json.sort_all_objects();
        if self.0.is_empty() { String::new() } else { json.to_string() }
    }
}

impl schemars::JsonSchema for Table {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Table".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        crate::schema::any_object(generator)
    }
}

fn root_vhost() -> String {
    "/".into()
}
