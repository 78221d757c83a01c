//! The definitions, under upstream's names.

use std::sync::LazyLock;

use serde_json::json;

use ashlar_engine_replication::{
    REPLICATOR,
    definitions::{Account, Catalog, Series},
};

/// Tags name their Debian release, since another C library may sort text differently and so spoil indexes.
const SERIES: &[Series] = &[
    Series {
        name: "14",
        releases: &[
            ("14.7.2", "14.7-bullseye"),
            ("14.8.0", "14.8-bookworm"),
            ("14.18.0", "14.18-bookworm"),
            ("14.23.0", "14.23-bookworm"),
        ],
    },
    Series {
        name: "15",
        releases: &[("15.7.0", "15.7-bookworm"), ("15.13.0", "15.13-bookworm"), ("15.18.0", "15.18-bookworm")],
    },
    Series {
        name: "16",
        releases: &[("16.4.0", "16.4-bookworm"), ("16.9.0", "16.9-bookworm"), ("16.14.0", "16.14-bookworm")],
    },
    Series { name: "17", releases: &[("17.5.0", "17.5-bookworm"), ("17.10.0", "17.10-bookworm")] },
    Series { name: "18", releases: &[("18.1.0", "18.1-bookworm"), ("18.4.0", "18.4-bookworm")] },
];

const CREATE: &str = "DO $$ BEGIN CREATE ROLE $NAME; EXCEPTION WHEN duplicate_object THEN NULL; END $$; ";
const UPDATE: &str = "ALTER ROLE $NAME PASSWORD $PASSWORD";
const ADMINISTRATOR: &str = "ALTER ROLE $NAME LOGIN SUPERUSER PASSWORD $PASSWORD";
const MONITOR: &str = "ALTER ROLE $NAME LOGIN PASSWORD $PASSWORD; GRANT pg_monitor TO $NAME";

const fn account(name: &'static str, rights: &'static str) -> Account {
    Account { name, create: Some([CREATE, rights]), update: UPDATE, delete: "DROP ROLE IF EXISTS $NAME" }
}

const CATALOG: Catalog = Catalog {
    engine: "postgresql",
    metrics_port: "9187",
    definition: include_str!("definition.yaml"),
    series: SERIES,
    no_downgrade_to: &[],
    ignored_env: "POSTGRES_DB, POSTGRES_USER, POSTGRES_PASSWORD, POSTGRES_PASSWORD_FILE, POSTGRES_HOST_AUTH_METHOD, \
                  POSTGRES_INITDB_ARGS, POSTGRES_INITDB_WALDIR",
    memory_parameters: r#"{"shared_buffers": 8192}"#,
    accounts: &[
        Account { name: "postgres", create: None, update: UPDATE, delete: "" },
        Account { name: REPLICATOR, create: None, update: "", delete: "" },
        account("kbadmin", ADMINISTRATOR),
        account("kbdataprotection", ADMINISTRATOR),
        account("kbprobe", MONITOR),
        account("kbmonitoring", MONITOR),
    ],
    parameters: include_str!("../parameters.tsv"),
    parameter_place: || json!({"templateName": "postgresql-configuration", "fileName": "postgresql.conf", "fileFormatConfig": {"format": "properties"}}),
};

pub fn manifests() -> Vec<&'static str> {
    static ALL: LazyLock<Vec<String>> = LazyLock::new(|| CATALOG.manifests("docker.io/library/postgres"));
    ALL.iter().map(String::as_str).chain([include_str!("topology.yaml")]).collect()
}
