//! The lines of `pg_hba.conf` for a Cluster's `access.rules`, for the server and for its pooler.

use ashlar_protocol::{
    access::{Method, Rule},
    declaration::ALTERNATE_SUFFIX,
};

/// The role whose members log in by certificate.
pub const CERTIFICATE_GROUP: &str = "ashlar_certificate";

/// Who reads the file.
#[derive(Clone, Copy, PartialEq)]
pub enum Reader {
    Server {
        has_tls: bool,
    },
    /// PgBouncer knows no groups, and could not pass a client's certificate on.
    Pooler,
}

/// In quotes, a name is no keyword, group or file.
fn list(names: impl Iterator<Item = String>, otherwise: &str) -> String {
    let quoted = Vec::from_iter(names.map(|name| format!("\"{}\"", name.replace('"', "\"\""))));
    if quoted.is_empty() { otherwise.into() } else { quoted.join(",") }
}

pub fn lines(rules: &[Rule], reader: Reader) -> String {
    let mut text = String::new();
    for rule in rules {
        let databases = list(rule.databases.iter().cloned(), "all,replication");
        let logins = rule.users.iter().flat_map(|name| [name.clone(), format!("{name}{ALTERNATE_SUFFIX}")]);
        let users = list(logins, "all");
        let everywhere = rule.addresses.is_empty().then_some("all");
        for address in rule.addresses.iter().map(String::as_str).chain(everywhere) {
            text += &match rule.method {
                Method::Reject => format!("host {databases} {users} {address} reject\n"),
                Method::Certificate => by_certificate(&format!("{databases} {users} {address}"), reader),
                Method::Password => {
                    let group =
                        if rule.users.is_empty() { for_group(&databases, address, reader) } else { String::new() };
                    format!("{group}host {databases} {users} {address} scram-sha-256\n")
                }
            };
        }
    }
    text + &for_group("all,replication", "all", reader)
}

/// A rule for everybody must not let the password of a login with `clientCertificate` suffice.
fn for_group(databases: &str, address: &str, reader: Reader) -> String {
    match reader {
        Reader::Server { .. } => by_certificate(&format!("{databases} +{CERTIFICATE_GROUP} {address}"), reader),
        Reader::Pooler => String::new(),
    }
}

fn by_certificate(clients: &str, reader: Reader) -> String {
    let accepted =
        if reader == (Reader::Server { has_tls: true }) { format!("hostssl {clients} cert\n") } else { String::new() };
    format!("{accepted}host {clients} reject\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_a_name_and_a_certificate_is_never_waived() {
        let names = |names: &[&str]| names.iter().map(|name| name.to_string()).collect();
        let rules = [
            Rule {
                databases: names(&["a\" b"]),
                users: names(&["+x"]),
                addresses: Vec::new(),
                method: Method::Certificate,
            },
            Rule {
                databases: Vec::new(),
                users: Vec::new(),
                addresses: names(&["10.0.0.0/8"]),
                method: Method::Password,
            },
        ];
        let expected = r#"hostssl "a"" b" "+x","+x__2" all cert
host "a"" b" "+x","+x__2" all reject
hostssl all,replication +ashlar_certificate 10.0.0.0/8 cert
host all,replication +ashlar_certificate 10.0.0.0/8 reject
host all,replication all 10.0.0.0/8 scram-sha-256
hostssl all,replication +ashlar_certificate all cert
host all,replication +ashlar_certificate all reject
"#;
        assert_eq!(lines(&rules, Reader::Server { has_tls: true }), expected);
        for reader in [Reader::Server { has_tls: false }, Reader::Pooler] {
            let text = lines(&rules, reader);
            assert!(text.starts_with(r#"host "a"" b" "+x","+x__2" all reject"#) && !text.contains(" cert\n"), "{text}");
        }
    }
}
