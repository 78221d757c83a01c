//! The definitions, under the names that KubeBlocks' add-on uses. The folder `rendered` has them as YAML.

use ashlar_api::{
    AccountStatements, AgentRevision, ClientFeature, ClientSupport, ComponentDefinition, ComponentDefinitionSpec,
    ComponentService, SystemAccount, Topology,
    parameters::{FileFormat, FormatConfig, IniConfig, ParametersDefinitionSpec},
};
use ashlar_engine_kit::{
    PodDefinitions, Revision, SharedDefinitions,
    definitions::{
        DATA_VOLUME, PRIMARY, cluster_definition, config_template, container_port, default_service, memory_limit_var,
        mount, password_var, patch_releases, reloadable_config, service_port, topology, username_var,
    },
};
use ashlar_engine_replication::{
    REPLICATOR,
    definitions::{Catalog, Series, bootstrap_account, pod, provisioned_account, read_only_service},
};
use k8s_openapi::api::core::v1::Container;

use crate::{NAME, backup, versions};

/// This revision lets a database's owner create functions and triggers, and refuses plain text if it has TLS.
pub const FOR_APPLICATIONS: Revision = Revision(1, 1, 0);
const REPOSITORY: &str = "docker.io/library/mysql";

const CATALOG: Catalog = Catalog {
    name: NAME,
    repository: REPOSITORY,
    series: versions::SERIES,
    image_rules: |series| vec![patch_releases([series.name], format!("{REPOSITORY}:${{1}}"))],
    no_downgrade_to: &[("8.0.33", "8.0")],
    metrics_port: 9104,
    ignored_env: &[
        "MYSQL_DATABASE",
        "MYSQL_USER",
        "MYSQL_PASSWORD",
        "MYSQL_ROOT_PASSWORD",
        "MYSQL_ROOT_PASSWORD_FILE",
        "MYSQL_ALLOW_EMPTY_PASSWORD",
        "MYSQL_RANDOM_ROOT_PASSWORD",
        "MYSQL_ONETIME_PASSWORD",
    ],
    memory_parameter: ("innodb_buffer_pool_size", 1),
};

const PORT: i32 = 3306;
const ROOT: &str = "root";
const CONFIG: &str = "mysql-replication-config";
const CONFIG_VOLUME: &str = "mysql-config";
const CONFIG_FILE: &str = "my.cnf";

pub fn for_pods(revision: Revision) -> PodDefinitions {
    let template = revision.name("mysql-config-template");
    // The server's default guards statement-based replication, and these replicas get rows.
    let routines = if revision >= FOR_APPLICATIONS { include_str!("../templates/routines.cnf") } else { "" };
    let settings = [include_str!("../templates/my.cnf"), routines].concat();
    // The driver's own settings are on the command line, and override this file.
    let files = [(CONFIG_FILE, &*settings)];
    PodDefinitions {
        components: CATALOG.series.iter().map(|series| definition(series, revision, &template)).collect(),
        templates: vec![config_template(&template, &files)],
    }
}

pub fn shared(revisions: &[Revision]) -> SharedDefinitions {
    let section = IniConfig { section_name: "mysqld".into() };
    let file = ParametersDefinitionSpec {
        template_name: CONFIG.into(),
        file_name: CONFIG_FILE.into(),
        file_format_config: Some(FormatConfig { format: FileFormat::Ini, ini_config: Some(section) }),
        ..Default::default()
    };
    SharedDefinitions {
        clusters: vec![cluster_definition(NAME, topologies())],
        versions: vec![CATALOG.component_version(revisions)],
        parameters: CATALOG.parameters(revisions, include_str!("../parameters.tsv"), &file),
        backups: vec![backup::METHODS],
        ..Default::default()
    }
}

fn topologies() -> Vec<Topology> {
    let semisync = (NAME, r"^mysql-\d");
    // No built-in definition matches these three. A Cluster that asks for one is told so.
    let group_replication = (NAME, "mysql-mgr-");
    let orchestrated = (NAME, "mysql-orc-");
    let proxysql = ("proxysql", "proxysql-mysql-");
    vec![
        topology("semisync", &[semisync]),
        topology("semisync-proxysql", &[semisync, proxysql]),
        topology("mgr", &[group_replication]),
        topology("mgr-proxysql", &[group_replication, proxysql]),
        topology("orc", &[orchestrated]),
        topology("orc-proxysql", &[orchestrated, proxysql]),
    ]
}

fn definition(series: &Series, revision: Revision, template: &str) -> ComponentDefinition {
    let container = Container {
        ports: Some(vec![container_port(NAME, PORT)]),
        volume_mounts: Some(vec![
            mount(DATA_VOLUME, "/var/lib/mysql"),
            mount(CONFIG_VOLUME, "/etc/mysql/conf.d"),
            mount("run", "/var/run/mysqld"),
            mount("scratch", "/tmp"),
        ]),
        ..CATALOG.container(series)
    };
    let ports = || vec![service_port(NAME, PORT)];
    let spec = ComponentDefinitionSpec {
        description: "A primary and any number of replicas, with semi-synchronous commits and automatic failover."
            .into(),
        agent_revisions: vec![
            AgentRevision {
                revision: 1,
                protections:
                    "the refusal of tables that are not InnoDB, events that follow the primary, time zones, the \
                repair of passwords and overridden settings, a grace period for old passwords, a flush of the archive \
                at a stop, the checks for stale and damaged replicas, and a restart without the operator"
                        .into(),
            },
            AgentRevision { revision: 3, protections: "physical backups, which hold every FLOAT exactly".into() },
        ],
        runtime: pod(container),
        configs: vec![reloadable_config(CONFIG, template, CONFIG_VOLUME)],
        services: vec![
            ComponentService { role_selector: PRIMARY.into(), ..default_service(ports()) },
            read_only_service(ports()),
        ],
        system_accounts: accounts(),
        clients: Some(clients(revision)),
        vars: vec![
            memory_limit_var("MEMORY_LIMIT"),
            username_var("MYSQL_ROOT_USER", ROOT),
            password_var("MYSQL_ROOT_PASSWORD", ROOT),
            password_var("MYSQL_REPLICATION_PASSWORD", REPLICATOR),
        ],
        ..CATALOG.spec(series)
    };
    CATALOG.definition(series, revision, spec)
}

fn clients(revision: Revision) -> ClientSupport {
    use ClientFeature::*;
    ClientSupport {
        binding_type: NAME.into(),
        features: vec![ClientCertificates, ConnectionLimit, Databases, QueryLimit, RequiredTls],
        scheme: NAME.into(),
        tls_parameter: "ssl-mode=REQUIRED".into(),
        jdbc_scheme: NAME.into(),
        jdbc_tls_parameter: "sslMode=REQUIRED".into(),
        // mysqldump fails on a database with one of these in its name, and with it every dump of the Cluster.
        forbidden_characters: r#"\'""#.into(),
        max_database_name: Some(64),
        max_login_name: Some(32),
        reserved_names: r"(?i)^(mysql|sys|information_schema|performance_schema|mysql\..*|ashlar|ashlar_.*)$".into(),
        service: "default".into(),
        read_only_service: "ro".into(),
        requires_tls: revision >= FOR_APPLICATIONS,
        ..Default::default()
    }
}

fn accounts() -> Vec<SystemAccount> {
    const UPDATE_ROOT: &str =
        "ALTER USER IF EXISTS $NAME IDENTIFIED BY $PASSWORD, $NAME@localhost IDENTIFIED BY $PASSWORD";
    const BACK_UP: &str = "GRANT SELECT, SHOW VIEW, EVENT, TRIGGER, RELOAD, LOCK TABLES, PROCESS, REPLICATION CLIENT, \
        BACKUP_ADMIN ON *.* TO $NAME";
    const MONITOR: &str =
        "GRANT PROCESS, REPLICATION CLIENT ON *.* TO $NAME; GRANT SELECT ON performance_schema.* TO $NAME";
    let account = |name, grants| {
        let statements = AccountStatements {
            create: format!("DROP USER IF EXISTS $NAME; CREATE USER $NAME IDENTIFIED BY $PASSWORD; {grants}"),
            update: "ALTER USER $NAME IDENTIFIED BY $PASSWORD".into(),
            delete: "DROP USER IF EXISTS $NAME".into(),
        };
        provisioned_account(name, statements)
    };
    vec![
        bootstrap_account(ROOT, Some(UPDATE_ROOT)),
        bootstrap_account(REPLICATOR, None),
        account("kbadmin", "GRANT ALL ON *.* TO $NAME WITH GRANT OPTION"),
        account("kbdataprotection", BACK_UP),
        account("kbprobe", MONITOR),
        account("kbmonitoring", MONITOR),
        account("proxysql", MONITOR),
    ]
}
