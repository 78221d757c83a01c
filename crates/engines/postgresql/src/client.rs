//! `psql`, for `ashlar connect` and for the conformance test.

use ashlar_engine_kit::{
    client::{Client, Ports, Program},
    conformance::Conformance,
};

pub const PSQL: Client = Client {
    service_kinds: &["postgresql"],
    program: Program::Interactive {
        names: &["psql"],
        script: r#"PGPASSWORD=$password exec psql -U "$user" "$@""#,
        flags: &[],
        statement_flag: Some("-c"),
    },
    ports: Ports::First { scheme: "postgresql", tls_scheme: "postgresql" },
    url_has_user: true,
    url_path: "/postgres",
};

pub const CONFORMANCE: Conformance = Conformance {
    example: "postgresql.yaml",
    needs: &[],
    write: |key, value| {
        vec![format!(
            "CREATE TABLE IF NOT EXISTS entries (name text PRIMARY KEY, value text); \
             INSERT INTO entries VALUES ('{key}', '{value}') ON CONFLICT DO NOTHING"
        )]
    },
    read: |key| vec![format!("SELECT value FROM entries WHERE name = '{key}'")],
    skips: &[],
};
