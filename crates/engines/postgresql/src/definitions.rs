//! The definitions, under the names that KubeBlocks' add-on uses. The folder `rendered` has them as YAML.

use ashlar_api::{
    AccountStatements, AgentRevision, ComponentDefinition, ComponentDefinitionSpec, ComponentService, SystemAccount,
    parameters::{FileFormat, ParametersDefinitionSpec},
};
use ashlar_engine_kit::{
    PodDefinitions, Revision, SharedDefinitions,
    definitions::{
        DATA_VOLUME, PRIMARY, cluster_definition, config_template, container_port, env, memory_limit_var, mount,
        password_var, reloadable_config, service, service_port, topology, username_var,
    },
    parameters::file_format,
};
use ashlar_engine_replication::{
    REPLICATOR,
    definitions::{Catalog, Series, bootstrap_account, pod, provisioned_account, read_only_service},
};
use k8s_openapi::{
    api::core::v1::{Container, EmptyDirVolumeSource, PodSpec, Volume},
    apimachinery::pkg::api::resource::Quantity,
};

use crate::{NAME, backup, versions};

const CATALOG: Catalog = Catalog {
    name: NAME,
    repository: "docker.io/library/postgres",
    series: versions::SERIES,
    no_downgrade_to: &[],
    metrics_port: 9187,
    ignored_env: &[
        "POSTGRES_DB",
        "POSTGRES_USER",
        "POSTGRES_PASSWORD",
        "POSTGRES_PASSWORD_FILE",
        "POSTGRES_HOST_AUTH_METHOD",
        "POSTGRES_INITDB_ARGS",
        "POSTGRES_INITDB_WALDIR",
    ],
    memory_parameter: ("shared_buffers", 8192),
};

const PORT_NAME: &str = "tcp-postgresql";
const PORT: i32 = 5432;
const SUPERUSER: &str = "postgres";
const CONFIG: &str = "postgresql-configuration";
const CONFIG_VOLUME: &str = "postgresql-config";
const CONFIG_FILE: &str = "postgresql.conf";

pub fn for_pods(revision: Revision) -> PodDefinitions {
    let template = revision.name("postgresql-config-template");
    // The driver's WAL sizes come before these files, and the settings that replication needs override them.
    let files = [
        (CONFIG_FILE, include_str!("../templates/postgresql.conf")),
        ("pg_hba.conf", include_str!("../templates/pg_hba.conf")),
    ];
    PodDefinitions {
        components: CATALOG.series.iter().map(|series| definition(series, revision, &template)).collect(),
        templates: vec![config_template(&template, &files)],
    }
}

pub fn shared(revisions: &[Revision]) -> SharedDefinitions {
    let file = ParametersDefinitionSpec {
        template_name: CONFIG.into(),
        file_name: CONFIG_FILE.into(),
        file_format_config: Some(file_format(FileFormat::Properties)),
        ..Default::default()
    };
    SharedDefinitions {
        clusters: vec![cluster_definition(NAME, vec![topology("replication", &[(NAME, "postgresql-")])])],
        versions: vec![CATALOG.component_version(revisions)],
        parameters: CATALOG.parameters(revisions, include_str!("../parameters.tsv"), &file),
        backups: vec![backup::METHODS],
        ..Default::default()
    }
}

fn definition(series: &Series, revision: Revision, template: &str) -> ComponentDefinition {
    let ports = || vec![service_port(PORT_NAME, PORT)];
    let spec = ComponentDefinitionSpec {
        description: "A primary and any number of replicas, with synchronous commits and automatic failover.".into(),
        agent_revisions: vec![AgentRevision {
            revision: 1,
            protections: "slots that follow the primary and hold WAL, the check for unlogged tables, its own login, \
                the repair of passwords and overridden settings, a flush of the archive at a stop, the checks for \
                stale and damaged replicas, and a restart without the operator"
                .into(),
        }],
        runtime: runtime(series),
        configs: vec![reloadable_config(CONFIG, template, CONFIG_VOLUME)],
        services: vec![
            ComponentService { role_selector: PRIMARY.into(), ..service(NAME, ports()) },
            read_only_service(ports()),
        ],
        system_accounts: accounts(),
        vars: vec![
            memory_limit_var("MEMORY_LIMIT"),
            username_var("POSTGRES_USER", SUPERUSER),
            password_var("POSTGRES_PASSWORD", SUPERUSER),
            password_var("REPLICATION_PASSWORD", REPLICATOR),
        ],
        ..CATALOG.spec(series)
    };
    CATALOG.definition(series, revision, spec)
}

fn runtime(series: &Series) -> PodSpec {
    let container = Container {
        // With these, `kubectl exec ... psql` works.
        env: Some(vec![env("PGHOST", "/var/run/postgresql"), env("PGDATA", "/home/postgres/pgdata/pgroot/data")]),
        ports: Some(vec![container_port(PORT_NAME, PORT)]),
        volume_mounts: Some(vec![
            mount(DATA_VOLUME, "/home/postgres/pgdata"),
            mount(CONFIG_VOLUME, "/home/postgres/conf"),
            mount("run", "/var/run/postgresql"),
            mount("scratch", "/tmp"),
            mount("dshm", "/dev/shm"),
        ]),
        ..CATALOG.container(series)
    };
    let memory = EmptyDirVolumeSource { medium: Some("Memory".into()), size_limit: Some(Quantity("1Gi".into())) };
    let shared_memory = Volume { name: "dshm".into(), empty_dir: Some(memory), ..Default::default() };
    PodSpec { volumes: Some(vec![shared_memory]), ..pod(container) }
}

fn accounts() -> Vec<SystemAccount> {
    const CREATE: &str = "DO $$ BEGIN CREATE ROLE $NAME; EXCEPTION WHEN duplicate_object THEN NULL; END $$;";
    const UPDATE: &str = "ALTER ROLE $NAME PASSWORD $PASSWORD";
    const ADMINISTRATOR: &str = "ALTER ROLE $NAME LOGIN SUPERUSER PASSWORD $PASSWORD";
    const MONITOR: &str = "ALTER ROLE $NAME LOGIN PASSWORD $PASSWORD; GRANT pg_monitor TO $NAME";
    let account = |name, grants| {
        let create = format!("{CREATE} {grants}");
        let statements =
            AccountStatements { create, update: UPDATE.into(), delete: "DROP ROLE IF EXISTS $NAME".into() };
        provisioned_account(name, statements)
    };
    vec![
        bootstrap_account(SUPERUSER, Some(UPDATE)),
        bootstrap_account(REPLICATOR, None),
        account("kbadmin", ADMINISTRATOR),
        account("kbdataprotection", ADMINISTRATOR),
        account("kbprobe", MONITOR),
        account("kbmonitoring", MONITOR),
    ]
}
