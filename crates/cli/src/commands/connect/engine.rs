//! How each kind of engine is talked to.

use k8s_openapi::api::core::v1::Container;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Postgres,
    MySql,
    Redis {
        is_sharded: bool,
    },
    RabbitMq,
    /// Camellia, whose image has no client.
    RedisProxy,
    Other,
}

/// Each script starts with `$password`, `$user` and `$port`, and has the user's words as its arguments.
const PSQL: &str = r#"PGPASSWORD=$password exec psql -U "$user" "$@""#;
const MYSQL: &str = r#"MYSQL_PWD=$password exec mysql -h 127.0.0.1 -P "$port" -u "$user" "$@""#;
const REDIS_CLI: &str = r#"tls=/etc/pki/tls
if [ -f $tls/ca.crt ]; then set -- --tls --cacert $tls/ca.crt --cert $tls/tls.crt --key $tls/tls.key "$@"; fi
REDISCLI_AUTH=$password exec "$(command -v valkey-cli || echo redis-cli)" -e -p "$port" --user "$user" "$@""#;
const AS_GIVEN: &str = r#"exec "$@""#;

impl Engine {
    pub fn of(service_kind: &str) -> Self {
        match service_kind.to_lowercase().as_str() {
            "postgresql" => Self::Postgres,
            "mysql" => Self::MySql,
            "redis" | "redis-sentinel" | "valkey" | "valkey-sentinel" => Self::Redis { is_sharded: false },
            "redis-cluster" => Self::Redis { is_sharded: true },
            "rabbitmq" => Self::RabbitMq,
            "camellia-redis-proxy" => Self::RedisProxy,
            _ => Self::Other,
        }
    }

    pub fn has_prompt(self) -> bool {
        !matches!(self, Self::RabbitMq | Self::RedisProxy)
    }

    /// The script and its arguments. Words are a statement, unless they start with a flag or with the client's name.
    pub fn command(self, words: &[String]) -> (&'static str, Vec<String>) {
        let first = words.first().map_or("-", String::as_str);
        let is_named = ["psql", "mysql", "redis-cli", "valkey-cli"].contains(&first);
        let given = |start: &[&str], rest: &[String]| {
            start.iter().map(|it| it.to_string()).chain(rest.iter().cloned()).collect()
        };
        let rest = &words[usize::from(is_named)..];
        let statement =
            |flag| if is_named || first.starts_with('-') { rest.to_vec() } else { given(&[flag], &[words.join(" ")]) };
        match self {
            Self::Postgres => (PSQL, statement("-c")),
            Self::MySql => (MYSQL, statement("-e")),
            Self::Redis { is_sharded } => (REDIS_CLI, given(if is_sharded { &["-c"] } else { &[] }, rest)),
            Self::RabbitMq if !first.starts_with("rabbitmq") => (AS_GIVEN, given(&["rabbitmqctl"], words)),
            _ if words.is_empty() => (AS_GIVEN, vec!["sh".into()]),
            _ => (AS_GIVEN, words.to_vec()),
        }
    }

    /// The ports that clients use, each with the scheme of its URL.
    pub fn entrances(self, container: &Container, has_tls: bool) -> Vec<(&'static str, u16)> {
        let ports = container.ports.as_deref().unwrap_or_default();
        let first = |scheme| {
            ports.first().and_then(|port| Some((scheme, port.container_port.try_into().ok()?))).into_iter().collect()
        };
        match self {
            Self::RabbitMq if has_tls => vec![("amqps", 5671), ("https", 15671)],
            Self::RabbitMq => vec![("amqp", 5672), ("http", 15672)],
            Self::Postgres => first("postgresql"),
            Self::MySql => first("mysql"),
            Self::Redis { .. } | Self::RedisProxy => first(if has_tls { "rediss" } else { "redis" }),
            Self::Other => first("tcp"),
        }
    }

    pub fn url(self, scheme: &str, user: &str, password: Option<&str>, port: u16) -> String {
        let encoded = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
        let user = if self == Self::RedisProxy { "" } else { user };
        let login = match password {
            Some(password) => format!("{}:{}@", encoded(user), encoded(password)),
            None if user.is_empty() => String::new(),
            None => format!("{}@", encoded(user)),
        };
        format!("{scheme}://{login}127.0.0.1:{port}{}", if self == Self::Postgres { "/postgres" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_a_statement_unless_they_are_the_clients_own() {
        let arguments =
            |engine: Engine, words: &[&str]| engine.command(&Vec::from_iter(words.iter().map(|it| it.to_string()))).1;
        assert_eq!(arguments(Engine::Postgres, &["select", "'$(x)'"]), ["-c", "select '$(x)'"]);
        assert_eq!(arguments(Engine::Postgres, &["psql", "shop"]), ["shop"]);
        assert_eq!(arguments(Engine::MySql, &["-Ne", "DO 1"]), ["-Ne", "DO 1"]);
        assert_eq!(arguments(Engine::Redis { is_sharded: true }, &["GET", "a b"]), ["-c", "GET", "a b"]);
        assert_eq!(arguments(Engine::RabbitMq, &["list_queues"]), ["rabbitmqctl", "list_queues"]);
        assert!(arguments(Engine::MySql, &[]).is_empty());
    }

    #[test]
    fn a_password_stays_one_part_of_a_url() {
        assert_eq!(Engine::MySql.url("mysql", "root", Some("a@/:b"), 1), "mysql://root:a%40%2F%3Ab@127.0.0.1:1");
    }
}
