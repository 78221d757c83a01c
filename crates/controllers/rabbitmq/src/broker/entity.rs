//! The entities that a broker holds, and how one differs from its desired state.

use std::collections::BTreeSet;

use ashlar_api::topology::Table;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::Value;
use sha2::{Digest, Sha256, Sha512};

pub const SHA512: &str = "rabbit_password_hashing_sha512";
const SHA256: &str = "rabbit_password_hashing_sha256";
const SALT_BYTES: usize = 4;

/// A vhost, user, queue or the like. In a desired entity, `None` means whatever the broker chooses.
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
    /// A runtime parameter, such as a shovel. It may contain passwords.
    Parameter(Value),
}

#[derive(Clone, PartialEq, Serialize)]
pub enum Credential {
    Password(String),
    /// An empty hash disables login by password.
    Hash {
        algorithm: String,
        hash: String,
    },
}

impl Credential {
    /// The salted hash that the broker stores, with the algorithm [`SHA512`].
    pub fn hash(&self, salt: [u8; SALT_BYTES]) -> String {
        match self {
            Self::Password(password) => salted::<Sha512>(&salt, password),
            Self::Hash { hash, .. } => hash.clone(),
        }
    }

    fn matches(&self, actual: &Self) -> bool {
        let (Self::Password(password), Self::Hash { algorithm, hash }) = (self, actual) else {
            let is_passwordless = |credential: &Self| matches!(credential, Self::Hash { hash, .. } if hash.is_empty());
            return self == actual || (is_passwordless(self) && is_passwordless(actual));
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
    /// Describes the first way in which `actual` differs from this entity. The text contains no secret.
    pub fn difference(&self, actual: &Self) -> Option<String> {
        use Entity::*;
        match (self, actual) {
            (
                Vhost { tags, tracing, default_queue_type, .. },
                Vhost { tags: actual_tags, tracing: actual_tracing, default_queue_type: actual_type, .. },
            ) => compare("tags", tags, actual_tags)
                .or(compare("tracing", tracing, actual_tracing))
                .or(default_queue_type.as_ref().and(compare("default queue type", default_queue_type, actual_type))),
            (User { tags, credential }, User { tags: actual_tags, credential: actual }) => {
                compare("tags", tags, actual_tags).or((!credential.matches(actual)).then(|| "another password".into()))
            }
            (
                Exchange { r#type, durable, auto_delete, arguments },
                Exchange {
                    r#type: actual_type,
                    durable: actual_durable,
                    auto_delete: actual_auto_delete,
                    arguments: actual,
                },
            ) => compare("type", r#type, actual_type)
                .or(compare("durable", durable, actual_durable))
                .or(compare("autoDelete", auto_delete, actual_auto_delete))
                .or(compare_tables("argument", arguments, actual)),
            (
                Queue { r#type, durable, auto_delete, arguments },
                Queue {
                    r#type: actual_type,
                    durable: actual_durable,
                    auto_delete: actual_auto_delete,
                    arguments: actual,
                },
            ) => (r#type.as_ref().and(compare("type", r#type, actual_type)))
                .or(compare("durable", durable, actual_durable))
                .or(compare("autoDelete", auto_delete, actual_auto_delete))
                .or(compare_tables("argument", arguments, actual)),
            (
                Policy { pattern, apply_to, priority, definition },
                Policy {
                    pattern: actual_pattern,
                    apply_to: actual_target,
                    priority: actual_priority,
                    definition: actual,
                },
            ) => compare("pattern", pattern, actual_pattern)
                .or(compare("applyTo", apply_to, actual_target))
                .or(compare("priority", priority, actual_priority))
                .or(compare_tables("definition", definition, actual)),
            (Parameter(Value::Object(wanted)), Parameter(Value::Object(actual))) => {
                let mut names = wanted.keys().chain(actual.keys());
                let differing = names.find(|name| !is_same(&setting(wanted.get(*name)), &setting(actual.get(*name))));
                differing.map(|name| format!("another {name}"))
            }
            _ => (self != actual).then(|| "other settings".into()),
        }
    }
}

fn compare<T: PartialEq + Serialize>(name: &str, wanted: &T, actual: &T) -> Option<String> {
    let shown = ashlar_kinds::json_of;
    (wanted != actual).then(|| format!("{name} {}, not {}", shown(actual), shown(wanted)))
}

fn compare_tables(noun: &str, Table(wanted): &Table, Table(actual): &Table) -> Option<String> {
    wanted.keys().chain(actual.keys()).find_map(|name| match (wanted.get(name), actual.get(name)) {
        (Some(wanted), Some(actual)) if is_same(wanted, actual) => None,
        (Some(wanted), Some(actual)) => Some(format!("{noun} {name} {actual}, not {wanted}")),
        (Some(_), None) => Some(format!("no {noun} {name}")),
        (None, _) => Some(format!("the further {noun} {name}")),
    })
}

/// Compares values, treating an empty list and an empty table as equal, because Erlang has one form for both.
fn is_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Object(one), Value::Object(other)) => {
            one.len() == other.len()
                && one.iter().all(|(name, left)| other.get(name).is_some_and(|right| is_same(left, right)))
        }
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(left, right)| is_same(left, right))
        }
        (Value::Object(table), Value::Array(list)) | (Value::Array(list), Value::Object(table)) => {
            table.is_empty() && list.is_empty()
        }
        _ => one == other,
    }
}

/// Normalises a setting, because clients differ in whether they send zeros, and a single URI as a list.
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
        let actual = Credential::Hash {
            algorithm: SHA256.into(),
            hash: "kI3GCqW5JLMJa4iX1lo7X4D6XbYqlLgxIs30+P6tENUV2POR".into(),
        };
        assert!(Credential::Password("test12".into()).matches(&actual));
        assert!(!Credential::Password("test13".into()).matches(&actual));

        let wanted = Credential::Password("p@ss wörd".into());
        assert!(wanted.matches(&Credential::Hash { algorithm: SHA512.into(), hash: wanted.hash([1, 2, 3, 4]) }));
        assert!(!wanted.matches(&Credential::Hash { algorithm: SHA512.into(), hash: String::new() }));
    }

    #[test]
    fn parameters_differ_only_in_what_matters_and_their_values_are_not_shown() {
        let wanted = Entity::Parameter(json!({"uri": ["amqp://u:secret@a"], "args": {"x": {}}}));
        let difference = |actual| wanted.difference(&Entity::Parameter(actual));
        assert_eq!(difference(json!({"uri": "amqp://u:secret@a", "args": {"x": []}, "trust-user-id": false})), None);
        assert_eq!(difference(json!({"uri": "amqp://u:other@a", "args": {"x": []}})).unwrap(), "another uri");
        assert_eq!(
            difference(json!({"uri": "amqp://u:secret@a", "args": {"x": []}, "ttl": 1})).unwrap(),
            "another ttl"
        );
    }
}
