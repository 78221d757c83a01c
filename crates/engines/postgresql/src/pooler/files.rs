//! The files that PgBouncer reads, and the saved configuration that they are made from.

use std::{collections::BTreeMap, fs, path::PathBuf, sync::Arc};

use anyhow::Result;
use ashlar_agent::Context;
use ashlar_engine_kit::driver::write_durably;
use ashlar_engine_replication::driver::certificates;
use ashlar_protocol::Configuration;

use super::{CONFIG_FILE, CONFIG_FOLDER, LOOKUP_FUNCTION, LOOKUP_ROLE, PORT, RUN_FOLDER};
use crate::hba;

const SAVED: &str = "configuration.json";
/// The database's port.
const SERVER_PORT: u16 = 5432;

/// Where the pooler sends its clients.
#[derive(Clone, Default, PartialEq)]
pub struct Route {
    pub address: String,
    /// What the server's certificate is checked against. None if it has none.
    pub authorities: Option<String>,
}

/// The content of each file, by its name.
#[derive(Default, PartialEq)]
pub struct Files(BTreeMap<&'static str, String>);

pub fn path(context: &Context, name: &str) -> PathBuf {
    context.path(RUN_FOLDER).join(name)
}

pub fn read_parameters(context: &Context) -> Result<BTreeMap<String, String>> {
    let text = fs::read_to_string(context.path(CONFIG_FOLDER).join(CONFIG_FILE))?;
    let lines = text.lines().map(str::trim).filter(|line| !line.starts_with([';', '#']));
    Ok(lines
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name.trim().into(), value.trim().into()))
        .collect())
}

/// What a container that starts while the operator is away goes by. It has no backend, since that may be out of date.
pub fn saved_configuration(context: &Context) -> Option<Arc<Configuration>> {
    serde_json::from_slice(&fs::read(path(context, SAVED)).ok()?).ok().map(Arc::new)
}

impl Files {
    pub fn new(
        context: &Context,
        configuration: &Configuration,
        parameters: &BTreeMap<String, String>,
        route: &Route,
    ) -> Result<Self> {
        let file = |name: &str| path(context, name).display().to_string();
        let access = configuration.access.clone().unwrap_or_default();
        let mut settings = parameters.clone();
        let mut set = |name: &str, value: &str| settings.insert(name.into(), value.into());
        set("listen_addr", "*");
        set("listen_port", &PORT.to_string());
        set("listen_backlog", "4096");
        set("unix_socket_dir", &context.path(RUN_FOLDER).display().to_string());
        set("auth_type", "hba");
        set("auth_hba_file", &file("hba.conf"));
        set("auth_file", &file("users.txt"));
        set("auth_user", LOOKUP_ROLE);
        set("auth_dbname", "postgres");
        set("auth_query", &format!("SELECT * FROM {LOOKUP_FUNCTION}($1)"));
        // After a failed login, PgBouncer refuses clients until the next login has succeeded.
        set("server_login_retry", "0.1");
        set("server_connect_timeout", "5");
        // A client whose node is lost must not keep its transaction open for hours.
        set("tcp_keepidle", "30");
        set("tcp_keepintvl", "10");
        set("tcp_keepcnt", "3");
        set("server_tls_sslmode", if route.authorities.is_some() { "verify-ca" } else { "prefer" });
        if route.authorities.is_some() {
            set("server_tls_ca_file", &file("server-ca.pem"));
        }
        if let Some(own) = certificates(context) {
            set("client_tls_sslmode", if access.requires_tls { "require" } else { "prefer" });
            // Without this file PgBouncer reads the system's, and does not start in an image that has none.
            let authorities = if own.authorities.exists() { &own.authorities } else { &own.certificate };
            set("client_tls_ca_file", &authorities.display().to_string());
            set("client_tls_cert_file", &own.certificate.display().to_string());
            set("client_tls_key_file", &own.key.display().to_string());
        }
        // A request to cancel a query comes on a new connection, which the Service may give to another pod.
        let mut peers = String::new();
        for (id, replica) in (1..).zip(&configuration.replicas) {
            peers += &format!("{id} = host={} port={PORT}\n", replica.fqdn);
            if replica.name == context.pod().name {
                set("peer_id", &id.to_string());
            }
        }
        let lines = String::from_iter(
            settings.iter().map(|(name, value)| format!("{name} = {}\n", value.replace(['\r', '\n'], " "))),
        );
        let databases = format!("* = host={} port={SERVER_PORT}", route.address);
        let rules = hba::lines(&access.rules, hba::Reader::Pooler);
        let password = configuration.pooler_password.clone().unwrap_or_default();
        let saved = Configuration { backend: None, ..configuration.clone() };
        Ok(Self(BTreeMap::from([
            (CONFIG_FILE, format!("[databases]\n{databases}\n[peers]\n{peers}[pgbouncer]\n{lines}")),
            ("hba.conf", format!("local all all scram-sha-256\n{rules}host all,replication all all scram-sha-256\n")),
            ("users.txt", format!("\"{LOOKUP_ROLE}\" \"{password}\"\n")),
            ("server-ca.pem", route.authorities.clone().unwrap_or_default()),
            (SAVED, serde_json::to_string(&saved)?),
        ])))
    }

    /// Writes the files that differ from `old`. Clients may be waiting, so the others cost no flush.
    pub fn write(&self, context: &Context, old: &Self) -> Result<()> {
        let mut changed = self.0.iter().filter(|(name, text)| old.0.get(*name) != Some(text));
        changed.try_for_each(|(name, text)| match *name {
            // A container that is killed in this write starts with new files.
            CONFIG_FILE => Ok(fs::write(path(context, name), text)?),
            _ => Ok(write_durably(&path(context, name), text.as_bytes())?),
        })
    }
}
