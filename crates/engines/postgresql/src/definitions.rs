//! The definitions, under the names that KubeBlocks' add-on uses. The folder `rendered` has them as YAML.

use ashlar_api::{
    AccountStatements, AgentRevision, ClientFeature, ClientSupport, ComponentDefinition, ComponentDefinitionSpec,
    ComponentService, SystemAccount,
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
    api::core::v1::{Container, EmptyDirVolumeSource, PodSpec, ServicePort, Volume},
    apimachinery::pkg::api::resource::Quantity,
};

use crate::{NAME, backup, pooler, versions};

/// This revision adds the pooler, port 6432 and `pg_stat_statements`, and refuses plain text if it has TLS.
pub const WITH_POOLER: Revision = Revision(1, 1, 0);

const CATALOG: Catalog = Catalog {
    name: NAME,
    repository: versions::REPOSITORY,
    series: versions::SERIES,
    image_rules: versions::image_rules,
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
    let statistics = if revision >= WITH_POOLER { include_str!("../templates/statistics.conf") } else { "" };
    let settings = [include_str!("../templates/postgresql.conf"), statistics].concat();
    // The driver's WAL sizes come before these files, and the settings that replication needs override them.
    let files = [(CONFIG_FILE, &*settings), ("pg_hba.conf", include_str!("../templates/pg_hba.conf"))];
    let mut all = PodDefinitions {
        components: CATALOG.series.iter().map(|series| definition(series, revision, &template)).collect(),
        templates: vec![config_template(&template, &files)],
    };
    if revision >= WITH_POOLER {
        let (definition, template) = pooler::definitions::for_pods(revision);
        all.components.push(definition);
        all.templates.push(template);
    }
    all
}

pub fn shared(revisions: &[Revision]) -> SharedDefinitions {
    let file = ParametersDefinitionSpec {
        template_name: CONFIG.into(),
        file_name: CONFIG_FILE.into(),
        file_format_config: Some(file_format(FileFormat::Properties)),
        ..Default::default()
    };
    let with_pooler = Vec::from_iter(revisions.iter().copied().filter(|revision| *revision >= WITH_POOLER));
    let mut replication = topology("replication", &[(NAME, "postgresql-")]);
    replication.components.push(pooler::definitions::in_topology());
    let mut parameters = CATALOG.parameters(revisions, include_str!("../parameters.tsv"), &file);
    parameters.push(pooler::definitions::parameters(&with_pooler));
    SharedDefinitions {
        clusters: vec![cluster_definition(NAME, vec![replication])],
        versions: vec![CATALOG.component_version(revisions), pooler::definitions::versions(&with_pooler)],
        parameters,
        backups: vec![backup::METHODS],
        ..Default::default()
    }
}

fn definition(series: &Series, revision: Revision, template: &str) -> ComponentDefinition {
    let ports = || vec![service_port(PORT_NAME, PORT)];
    // KubeBlocks has a PgBouncer in session mode here, which a client cannot tell from the server.
    let alias = ServicePort { name: Some(pooler::PORT_NAME.into()), ..service_port(PORT_NAME, pooler::PORT.into()) };
    let primary_ports = ports().into_iter().chain((revision >= WITH_POOLER).then_some(alias)).collect();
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
            ComponentService { role_selector: PRIMARY.into(), ..service(NAME, primary_ports) },
            read_only_service(ports()),
        ],
        system_accounts: accounts(),
        clients: Some(clients(revision)),
        image_user: SUPERUSER.into(),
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

fn clients(revision: Revision) -> ClientSupport {
    use ClientFeature::*;
    ClientSupport {
        binding_type: NAME.into(),
        features: vec![
            AccessRules,
            AlternateLogins,
            ClientCertificates,
            ConnectionLimit,
            Databases,
            Extensions,
            RequiredTls,
            Schemas,
            Timeouts,
        ],
        scheme: NAME.into(),
        tls_parameter: "sslmode=require".into(),
        jdbc_scheme: NAME.into(),
        jdbc_tls_parameter: "sslmode=require".into(),
        max_database_name: Some(63),
        // The name of a login's second role is three bytes longer.
        max_login_name: Some(60),
        reserved_names: "^(postgres|template[01]|public|none|pgbouncer|replication|pg_.*|ashlar_.*)$".into(),
        service: NAME.into(),
        read_only_service: "ro".into(),
        requires_tls: revision >= WITH_POOLER,
        ..Default::default()
    }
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
