//! The things that a broker holds, and when one is as it is wanted.

use std::collections::BTreeSet;

use ashlar_api::topology::Table;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::Value;
use sha2::{Digest, Sha256, Sha512};

pub const SHA512: &str = "rabbit_password_hashing_sha512";
const SHA256: &str = "rabbit_password_hashing_sha256";
const SALT_BYTES: usize = 4;

/// In one that is wanted, `None` stands for whatever the broker chooses.
#[derive(Clone, PartialEq, Serialize)]
pub enum Entity {
    Vhost {
        description: String,
        tags: BTreeSet<String>,
        tracing: bool,
        default_queue_type: Option<String>,
    },
    Limit(i64),
    User {
        tags: BTreeSet<String>,
        credential: Credential,
    },
    Rights {
        configure: String,
        write: String,
        read: String,
    },
    Policy {
        pattern: String,
        apply_to: String,
        priority: i64,
        definition: Table,
    },
    Exchange {
        r#type: String,
        durable: bool,
        auto_delete: bool,
        arguments: Table,
    },
    /// The arguments are without `x-queue-type`, which only some versions report.
    Queue {
        r#type: Option<String>,
        durable: bool,
        auto_delete: bool,
        arguments: Table,
    },
    Binding,
    /// It may hold passwords.
    Parameter(Value),
}

#[derive(Clone, PartialEq, Serialize)]
pub enum Credential {
    Password(String),
    /// An empty hash lets nobody in by password.
    Hash {
        algorithm: String,
        hash: String,
    },
}

impl Credential {
    /// The form that the broker stores, by [`SHA512`].
    pub fn hash(&self, salt: [u8; SALT_BYTES]) -> String {
        match self {
            Self::Password(password) => salted::<Sha512>(&salt, password),
            Self::Hash { hash, .. } => hash.clone(),
        }
    }

    fn is_met_by(&self, held: &Self) -> bool {
        let (Self::Password(password), Self::Hash { algorithm, hash }) = (self, held) else {
            let is_passwordless = |it: &Self| matches!(it, Self::Hash { hash, .. } if hash.is_empty());
            return self == held || (is_passwordless(self) && is_passwordless(held));
        };
        let bytes = BASE64_STANDARD.decode(hash).unwrap_or_default();
        match (algorithm.as_str(), bytes.get(..SALT_BYTES)) {
            (SHA512, Some(salt)) => salted::<Sha512>(salt, password) == *hash,
            (SHA256, Some(salt)) => salted::<Sha256>(salt, password) == *hash,
            _ => false,
        }
    }
}

fn salted<D: Digest>(salt: &[u8], password: &str) -> String {
    BASE64_STANDARD.encode([salt, &D::new().chain_update(salt).chain_update(password).finalize()].concat())
}

impl Entity {
    /// The first thing that `held` has otherwise. It names no secret.
    pub fn difference(&self, held: &Self) -> Option<String> {
        use Entity::*;
        match (self, held) {
            (
                Vhost { tags, tracing, default_queue_type, .. },
                Vhost { tags: held_tags, tracing: held_tracing, default_queue_type: held_type, .. },
            ) => compare("tags", tags, held_tags)
                .or(compare("tracing", tracing, held_tracing))
                .or(default_queue_type.as_ref().and(compare("default queue type", default_queue_type, held_type))),
            (User { tags, credential }, User { tags: held_tags, credential: held }) => {
                compare("tags", tags, held_tags).or((!credential.is_met_by(held)).then(|| "another password".into()))
            }
            (
                Exchange { r#type, durable, auto_delete, arguments },
                Exchange { r#type: held_type, durable: held_durable, auto_delete: held_auto, arguments: held },
            ) => compare("type", r#type, held_type)
                .or(compare("durable", durable, held_durable))
                .or(compare("autoDelete", auto_delete, held_auto))
                .or(compare_tables("argument", arguments, held)),
            (
                Queue { r#type, durable, auto_delete, arguments },
                Queue { r#type: held_type, durable: held_durable, auto_delete: held_auto, arguments: held },
            ) => (r#type.as_ref().and(compare("type", r#type, held_type)))
                .or(compare("durable", durable, held_durable))
                .or(compare("autoDelete", auto_delete, held_auto))
                .or(compare_tables("argument", arguments, held)),
            (
                Policy { pattern, apply_to, priority, definition },
                Policy { pattern: held_pattern, apply_to: held_target, priority: held_priority, definition: held },
            ) => compare("pattern", pattern, held_pattern)
                .or(compare("applyTo", apply_to, held_target))
                .or(compare("priority", priority, held_priority))
                .or(compare_tables("definition", definition, held)),
            (Parameter(Value::Object(wanted)), Parameter(Value::Object(held))) => {
                let mut names = wanted.keys().chain(held.keys());
                let differing = names.find(|name| !is_same(&setting(wanted.get(*name)), &setting(held.get(*name))));
                differing.map(|name| format!("another {name}"))
            }
            _ => (self != held).then(|| "other settings".into()),
        }
    }
}

fn compare<T: PartialEq + Serialize>(name: &str, wanted: &T, held: &T) -> Option<String> {
    let shown = ashlar_kinds::json_of;
    (wanted != held).then(|| format!("{name} {}, not {}", shown(held), shown(wanted)))
}

fn compare_tables(noun: &str, Table(wanted): &Table, Table(held): &Table) -> Option<String> {
    wanted.keys().chain(held.keys()).find_map(|name| match (wanted.get(name), held.get(name)) {
        (Some(wanted), Some(held)) if is_same(wanted, held) => None,
        (Some(wanted), Some(held)) => Some(format!("{noun} {name} {held}, not {wanted}")),
        (Some(_), None) => Some(format!("no {noun} {name}")),
        (None, _) => Some(format!("the further {noun} {name}")),
    })
}

/// Erlang has one form for an empty list and an empty table.
fn is_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Object(one), Value::Object(other)) => {
            one.len() == other.len() && one.iter().all(|(name, it)| other.get(name).is_some_and(|its| is_same(it, its)))
        }
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(it, its)| is_same(it, its))
        }
        (Value::Object(table), Value::Array(list)) | (Value::Array(list), Value::Object(table)) => {
            table.is_empty() && list.is_empty()
        }
        _ => one == other,
    }
}

/// Clients differ in whether they send zeros, and in whether they send a single URI as a list.
fn setting(value: Option<&Value>) -> Value {
    match value {
        None => Value::Null,
        Some(Value::Array(items)) if items.len() <= 1 => setting(items.first()),
        Some(Value::Object(fields)) if fields.is_empty() => Value::Null,
        Some(value) if *value == 0 || *value == false || *value == "" => Value::Null,
        Some(value) => value.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_password_is_recognised_in_a_hash_with_any_salt() {
        // The example in RabbitMQ's guide to passwords.
        let held = Credential::Hash {
            algorithm: SHA256.into(),
            hash: "kI3GCqW5JLMJa4iX1lo7X4D6XbYqlLgxIs30+P6tENUV2POR".into(),
        };
        assert!(Credential::Password("test12".into()).is_met_by(&held));
        assert!(!Credential::Password("test13".into()).is_met_by(&held));

        let wanted = Credential::Password("p@ss wörd".into());
        assert!(wanted.is_met_by(&Credential::Hash { algorithm: SHA512.into(), hash: wanted.hash([1, 2, 3, 4]) }));
        assert!(!wanted.is_met_by(&Credential::Hash { algorithm: SHA512.into(), hash: String::new() }));
    }

    #[test]
    fn parameters_differ_only_in_what_matters_and_their_values_are_not_told() {
        let wanted = Entity::Parameter(json!({"uri": ["amqp://u:secret@a"], "args": {"x": {}}}));
        let difference = |held| wanted.difference(&Entity::Parameter(held));
        assert_eq!(difference(json!({"uri": "amqp://u:secret@a", "args": {"x": []}, "trust-user-id": false})), None);
        assert_eq!(difference(json!({"uri": "amqp://u:other@a", "args": {"x": []}})).unwrap(), "another uri");
        assert_eq!(
            difference(json!({"uri": "amqp://u:secret@a", "args": {"x": []}, "ttl": 1})).unwrap(),
            "another ttl"
        );
    }
}
