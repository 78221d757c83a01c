//! The backup methods of each engine.

use ashlar_engine_kit::backup::Methods;

pub fn all() -> Vec<String> {
    let redis = |engine, definitions| Methods {
        engine,
        definitions,
        roles: ["primary", ""],
        full: "datafile",
        ..Default::default()
    };
    let all = [
        Methods {
            engine: "postgresql",
            definitions: r"^postgresql-\d+-\d+\.\d+\.\d+$",
            // A standby's backup may end before what was committed when it was asked for.
            roles: ["primary", ""],
            full: "pg-basebackup",
            log: Some("archive-wal"),
            check: &["pg_dumpall", "--username=ashlar_agent", "--no-sync", "--file=/dev/null"],
        },
        Methods {
            engine: "mysql",
            definitions: r"^mysql-\d\.\d-\d+\.\d+\.\d+$",
            // A dump holds up changes of the schema.
            roles: ["secondary", "primary"],
            full: "xtrabackup",
            log: Some("archive-binlog"),
            check: &[],
        },
        Methods {
            engine: "rabbitmq",
            definitions: r"^rabbitmq-\d+\.\d+\.\d+$",
            full: "definitions",
            ..Default::default()
        },
        redis("redis", r"^redis-\d+-\d+\.\d+\.\d+$"),
        redis("redis-cluster", r"^redis-cluster-\d+-\d+\.\d+\.\d+$"),
        redis("valkey", r"^valkey-\d+(-\d+\.\d+\.\d+)?$"),
    ];
    all.iter().flat_map(Methods::manifests).collect()
}
