//! The definitions, under upstream's names.

use std::sync::LazyLock;

use serde_json::json;

use ashlar_engine_replication::{
    REPLICATOR,
    definitions::{Account, Catalog, Series},
};

const SERIES: &[Series] = &[
    Series {
        name: "8.0",
        releases: &[("8.0.33", "8.0.33"), ("8.0.35", "8.0.35"), ("8.0.45", "8.0.45"), ("8.0.46", "8.0.46")],
    },
    Series {
        name: "8.4",
        releases: &[("8.4.0", "8.4.0"), ("8.4.2", "8.4.2"), ("8.4.9", "8.4.9"), ("8.4.10", "8.4.10")],
    },
];

const CREATE: &str = "DROP USER IF EXISTS $NAME; CREATE USER $NAME IDENTIFIED BY $PASSWORD; ";
const MONITOR: &str =
    "GRANT PROCESS, REPLICATION CLIENT ON *.* TO $NAME; GRANT SELECT ON performance_schema.* TO $NAME";

const fn account(name: &'static str, rights: &'static str) -> Account {
    Account {
        name,
        create: Some([CREATE, rights]),
        update: "ALTER USER $NAME IDENTIFIED BY $PASSWORD",
        delete: "DROP USER IF EXISTS $NAME",
    }
}

const CATALOG: Catalog = Catalog {
    engine: "mysql",
    metrics_port: "9104",
    definition: include_str!("definition.yaml"),
    series: SERIES,
    no_downgrade_to: &[("8.0.33", "8.0")],
    ignored_env: "MYSQL_DATABASE, MYSQL_USER, MYSQL_PASSWORD, MYSQL_ROOT_PASSWORD, MYSQL_ROOT_PASSWORD_FILE, \
                  MYSQL_ALLOW_EMPTY_PASSWORD, MYSQL_RANDOM_ROOT_PASSWORD, MYSQL_ONETIME_PASSWORD",
    memory_parameters: r#"{"innodb_buffer_pool_size": 1}"#,
    accounts: &[
        Account {
            name: "root",
            create: None,
            update: "ALTER USER IF EXISTS $NAME IDENTIFIED BY $PASSWORD, $NAME@localhost IDENTIFIED BY $PASSWORD",
            delete: "",
        },
        Account { name: REPLICATOR, create: None, update: "", delete: "" },
        account("kbadmin", "GRANT ALL ON *.* TO $NAME WITH GRANT OPTION"),
        account(
            "kbdataprotection",
            "GRANT SELECT, SHOW VIEW, EVENT, TRIGGER, RELOAD, LOCK TABLES, PROCESS, REPLICATION CLIENT, BACKUP_ADMIN ON *.* TO $NAME",
        ),
        account("kbprobe", MONITOR),
        account("kbmonitoring", MONITOR),
        account("proxysql", MONITOR),
    ],
    parameters: include_str!("../parameters.tsv"),
    parameter_place: || {
        let format = json!({"format": "ini", "iniConfig": {"sectionName": "mysqld"}});
        json!({"templateName": "mysql-replication-config", "fileName": "my.cnf", "fileFormatConfig": format})
    },
};

pub fn manifests() -> Vec<&'static str> {
    static ALL: LazyLock<Vec<String>> = LazyLock::new(|| CATALOG.manifests("docker.io/library/mysql"));
    ALL.iter().map(String::as_str).chain([include_str!("topology.yaml")]).collect()
}
