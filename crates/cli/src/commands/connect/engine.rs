//! Turns an engine's [`Client`] into the command to run in its pod, and into URLs.

use ashlar_engines::client::{Client, Ports, Program};
use k8s_openapi::api::core::v1::Container;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

/// The script that runs its arguments as a command.
const AS_GIVEN: &str = r#"exec "$@""#;

/// The client of a definition's engine, or `None` if no built-in engine is of its kind.
#[derive(Clone, Copy)]
pub struct Engine(Option<&'static Client>);

impl Engine {
    pub fn of(service_kind: &str) -> Self {
        let kind = service_kind.to_lowercase();
        let mut clients = ashlar_engines::all().into_iter().flat_map(|engine| engine.clients);
        Self(clients.find(|client| client.service_kinds.contains(&kind.as_str())))
    }

    /// An unknown engine gets a shell's prompt.
    pub fn has_prompt(self) -> bool {
        self.0.is_none_or(|client| matches!(client.program, Program::Interactive { .. }))
    }

    /// The script and its arguments. Words are a statement, unless they start with a flag or with the client's name.
    pub fn command(self, words: &[String]) -> (&'static str, Vec<String>) {
        let first = words.first().map(String::as_str);
        match self.0.map_or(Program::None, |client| client.program) {
            Program::Interactive { names, script, flags, statement_flag } => {
                let mut arguments = Vec::from_iter(flags.iter().map(|&flag| flag.to_owned()));
                match (first, statement_flag) {
                    (Some(first), _) if names.contains(&first) => arguments.extend_from_slice(&words[1..]),
                    (Some(first), Some(flag)) if !first.starts_with('-') => {
                        arguments.extend([flag.to_owned(), words.join(" ")])
                    }
                    _ => arguments.extend_from_slice(words),
                }
                (script, arguments)
            }
            Program::Tools { prefix, default } if !first.is_some_and(|first| first.starts_with(prefix)) => {
                (AS_GIVEN, [&[default.to_owned()], words].concat())
            }
            Program::None if words.is_empty() => (AS_GIVEN, vec!["sh".into()]),
            Program::Tools { .. } | Program::None => (AS_GIVEN, words.to_vec()),
        }
    }

    /// The ports that clients use, each with the scheme of its URL.
    pub fn entrances(self, container: &Container, has_tls: bool) -> Vec<(&'static str, u16)> {
        match self.0.map_or(Ports::First { scheme: "tcp", tls_scheme: "tcp" }, |client| client.ports) {
            Ports::Fixed { plain, tls } => if has_tls { tls } else { plain }.to_vec(),
            Ports::First { scheme, tls_scheme } => {
                let scheme = if has_tls { tls_scheme } else { scheme };
                let first = container.ports.iter().flatten().next();
                Vec::from_iter(first.and_then(|port| Some((scheme, port.container_port.try_into().ok()?))))
            }
        }
    }

    pub fn url(self, scheme: &str, user: &str, password: Option<&str>, port: u16) -> String {
        let encoded = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
        let user = if self.0.is_none_or(|client| client.url_has_user) { user } else { "" };
        let login = match password {
            Some(password) => format!("{}:{}@", encoded(user), encoded(password)),
            None if user.is_empty() => String::new(),
            None => format!("{}@", encoded(user)),
        };
        format!("{scheme}://{login}127.0.0.1:{port}{}", self.0.map_or("", |client| client.url_path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_a_statement_unless_they_are_the_clients_own() {
        let arguments = |engine: Engine, words: &[&str]| {
            engine.command(&Vec::from_iter(words.iter().map(|word| word.to_string()))).1
        };
        assert_eq!(arguments(Engine::of("postgresql"), &["select", "'$(x)'"]), ["-c", "select '$(x)'"]);
        assert_eq!(arguments(Engine::of("postgresql"), &["psql", "shop"]), ["shop"]);
        assert_eq!(arguments(Engine::of("mysql"), &["-Ne", "DO 1"]), ["-Ne", "DO 1"]);
        assert_eq!(arguments(Engine::of("redis-cluster"), &["GET", "a b"]), ["-c", "GET", "a b"]);
        assert_eq!(arguments(Engine::of("rabbitmq"), &["list_queues"]), ["rabbitmqctl", "list_queues"]);
        assert!(arguments(Engine::of("mysql"), &[]).is_empty());
    }

    #[test]
    fn a_password_stays_one_part_of_a_url() {
        assert_eq!(Engine::of("mysql").url("mysql", "root", Some("a@/:b"), 1), "mysql://root:a%40%2F%3Ab@127.0.0.1:1");
    }
}
