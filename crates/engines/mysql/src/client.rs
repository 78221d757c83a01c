//! The `mysql` program, for `ashlar connect` and for the conformance test.

use ashlar_engine_kit::{
    client::{Client, Ports, Program},
    conformance::Conformance,
};

pub const MYSQL: Client = Client {
    service_kinds: &["mysql"],
    program: Program::Interactive {
        names: &["mysql"],
        script: r#"MYSQL_PWD=$password exec mysql -h 127.0.0.1 -P "$port" -u "$user" "$@""#,
        flags: &[],
        statement_flag: Some("-e"),
    },
    ports: Ports::First { scheme: "mysql", tls_scheme: "mysql" },
    url_has_user: true,
    url_path: "",
};

pub const CONFORMANCE: Conformance = Conformance {
    example: "mysql.yaml",
    needs: &[],
    write: |key, value| {
        vec![format!(
            "CREATE DATABASE IF NOT EXISTS app; \
             CREATE TABLE IF NOT EXISTS app.entries (name varchar(64) PRIMARY KEY, value text); \
             REPLACE INTO app.entries VALUES ('{key}', '{value}')"
        )]
    },
    read: |key| vec![format!("SELECT value FROM app.entries WHERE name = '{key}'")],
    skips: &[],
};
