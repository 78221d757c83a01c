//! The built-in engines: definitions, templates and drivers.

mod backup;
mod camellia;
mod failover;
mod mysql;
mod parameters;
mod postgresql;
mod rabbitmq;
mod redis;
mod shared;
mod storage;
mod tls;

use std::sync::LazyLock;

use ashlar_agent::{Factory, Restorer};
use ashlar_protocol::Waiting;

/// The definitions and templates of every built-in engine, each a YAML stream of several documents.
pub fn manifests() -> Vec<&'static str> {
    static BACKUPS: LazyLock<Vec<String>> = LazyLock::new(|| [backup::all(), storage::manifests()].concat());
    [camellia::MANIFESTS, &mysql::manifests(), &postgresql::manifests(), &rabbitmq::manifests(), &redis::manifests()]
        .concat()
        .into_iter()
        .chain(BACKUPS.iter().map(String::as_str))
        .collect()
}

/// The drivers, by the name that follows `ashlar-agent run`.
pub const DRIVERS: &[(&str, Factory)] = &[
    ("camellia-redis-proxy", camellia::driver),
    ("mysql", failover::driver::<mysql::MySql>),
    ("postgresql", failover::driver::<postgresql::Postgres>),
    ("rabbitmq", rabbitmq::driver),
    ("redis", redis::redis),
    ("redis-cluster", redis::redis_cluster),
    ("redis-sentinel", redis::redis_sentinel),
    ("valkey", redis::valkey),
    ("valkey-sentinel", redis::valkey_sentinel),
];

/// By the name that follows `ashlar-agent worker restore`.
pub const RESTORERS: &[(&str, Restorer)] = &[
    ("mysql", failover::restore::<mysql::MySql>),
    ("postgresql", failover::restore::<postgresql::Postgres>),
    ("rabbitmq", rabbitmq::restore),
    ("redis", |context, source| redis::restore(context, source, redis::Flavor::Redis, false)),
    ("redis-cluster", |context, source| redis::restore(context, source, redis::Flavor::Redis, true)),
    ("valkey", |context, source| redis::restore(context, source, redis::Flavor::Valkey, false)),
];

fn waiting(message: impl Into<String>, remedy: &str) -> Waiting {
    Waiting { message: message.into(), remedy: remedy.to_owned() }
}

/// Puts values in the `${name}` blanks of a manifest.
fn fill(text: &str, blanks: &[(&str, &str)]) -> String {
    blanks.iter().fold(text.to_owned(), |text, (name, value)| text.replace(&format!("${{{name}}}"), value))
}
