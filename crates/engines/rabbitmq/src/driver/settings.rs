//! The settings that the broker starts with. Later files win: the user's settings override resource limits, but not
//! peer discovery.

use std::{
    fs::{self, DirBuilder},
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
};

use anyhow::Context as _;
use ashlar_api::topology::server;
use ashlar_engine_kit::driver::Certificates;

use super::{
    Layout, RabbitMq,
    layout::{TEMPLATE_DIR, WORK_DIR},
    quorum::NodeName,
    volume::{Stage, unless_absent},
};

const MIB: u64 = 1 << 20;

impl RabbitMq {
    pub(super) fn write_settings(&self) -> anyhow::Result<()> {
        let work = self.context.path(WORK_DIR);
        let folder = work.join("conf.d");
        unless_absent(fs::remove_dir_all(&folder))?;
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let mut settings = String::new();
        for (path, name) in self.settings_files() {
            let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            settings += &format!("{}\n", String::from_utf8_lossy(&bytes));
            fs::write(folder.join(name), bytes)?;
        }
        fs::write(work.join("resources.conf"), resource_settings(self.number("MEMORY_LIMIT")?, &settings))?;
        let seed = match self.volume.stage() {
            Stage::Joining { seed } => Some(seed),
            _ => None,
        };
        fs::write(folder.join("zz-formation.conf"), formation_settings(&self.node, seed.as_ref()))?;
        if self.layout == Layout::RabbitmqCluster {
            fs::write(folder.join(server::VAULT_LOGIN_FILE), self.login_file()?.unwrap_or_default())?;
        } else if let Some(certificates) = self.certificates() {
            fs::write(folder.join("05-tls.conf"), listener_settings(&certificates, &settings))?;
            fs::write(work.join("peers.config"), peer_settings(&certificates))?;
        }
        Ok(())
    }

    /// The pod's files in the format of `rabbitmq.conf`, each with the name of its copy.
    pub(super) fn settings_files(&self) -> Vec<(PathBuf, String)> {
        let main = self.context.path(TEMPLATE_DIR).join("rabbitmq.conf");
        if self.layout == Layout::Cluster {
            return vec![(main, "10-rabbitmq.conf".into())];
        }
        // The image and the user's overrides may bring files of their own.
        let entries = fs::read_dir(self.context.path(server::SETTINGS_FOLDER)).into_iter().flatten().flatten();
        let mut files = Vec::from_iter(entries.map(|entry| (entry.path(), entry.file_name().to_string_lossy().into())));
        files.push((main, "0-rabbitmq.conf".to_owned()));
        files.retain(|(path, name)| name.ends_with(".conf") && name != server::VAULT_LOGIN_FILE && path.is_file());
        files.sort();
        files
    }

    pub(super) fn certificates(&self) -> Option<Certificates> {
        if self.layout == Layout::Cluster {
            return Certificates::find(&self.context);
        }
        let [authorities, certificate, key] =
            ["ca.crt", "tls.crt", "tls.key"].map(|name| self.context.path(server::TLS_FOLDER).join(name));
        let authorities = if authorities.exists() { authorities } else { certificate.clone() };
        key.exists().then_some(Certificates { authorities, certificate, key })
    }

    pub(super) fn number(&self, variable: &str) -> anyhow::Result<u64> {
        self.context.require(variable)?.parse().with_context(|| format!("{variable} is not a whole number"))
    }
}

/// Memory and disk limits. RabbitMQ sees the machine's memory, not the container's, and quorum queues use several
/// times the size of their write-ahead log.
fn resource_settings(memory: u64, users_settings: &str) -> String {
    let log = (memory / 16).clamp(16 * MIB, 512 * MIB);
    let mut settings = format!("total_memory_available_override_value = {memory}\nraft.wal_max_size_bytes = {log}\n");
    // An absolute limit wins over a relative one, whichever file comes later.
    if !users_settings.lines().any(|line| line.trim_start().starts_with("disk_free_limit.relative")) {
        settings += &format!("disk_free_limit.absolute = {}\n", (2 * log).max(64 * MIB));
    }
    settings
}

/// The TLS ports of all plugins are set, because a plugin that is enabled later gets the settings of the start.
fn listener_settings(Certificates { authorities, certificate, key }: &Certificates, users_settings: &str) -> String {
    let files = [("cacertfile", authorities), ("certfile", certificate), ("keyfile", key)];
    let files = files.map(|(name, path)| (name, path.display().to_string()));
    // A second listener on the user's port would keep the broker from starting.
    let is_free = |listener: &server::Listener| {
        server::settings(users_settings).flatten().all(|(name, _)| !name.starts_with(listener.tls_prefix()))
    };
    let listeners = [server::AMQP, server::MANAGEMENT].into_iter().chain(server::PLUGINS.into_iter().filter(is_free));
    let ports = listeners.flat_map(|listener| listener.tls_settings(&files));
    let options = files.iter().map(|(name, path)| (format!("ssl_options.{name}"), path.clone()));
    let common = "ssl_options.verify = verify_none\n\
                  ssl_options.fail_if_no_peer_cert = false\n\
                  management.tcp.port = 15672\n";
    ports.chain(options).fold(common.into(), |text, (name, value)| text + &server::line(&name, &value))
}

/// TLS between nodes. A node verifies its peer's certificate chain but not its name, which a user's certificate may
/// lack. The Erlang cookie authenticates the peer.
fn peer_settings(Certificates { authorities, certificate, key }: &Certificates) -> String {
    format!(
        "[{{server, [{{certfile, {certificate:?}}}, {{keyfile, {key:?}}}, {{verify, verify_none}}]}},\n \
         {{client, [{{cacertfile, {authorities:?}}}, {{verify, verify_peer}}, {{server_name_indication, disable}}]}}].\n"
    )
}

fn formation_settings(node: &NodeName, seed: Option<&NodeName>) -> String {
    // Mnesia connects to its peers only at the start, so a boot that they do not answer should fail soon and be
    // retried.
    let mut settings = "cluster_formation.peer_discovery_backend = classic_config\n\
                        cluster_formation.discovery_retry_limit = 20\n\
                        cluster_formation.discovery_retry_interval = 1000\n\
                        mnesia_table_loading_retry_limit = 4\n"
        .to_owned();
    if let Some(seed) = seed {
        settings += &format!("cluster_formation.classic_config.nodes.1 = {}\n", seed.0);
        settings += &format!("cluster_formation.classic_config.nodes.2 = {}\n", node.0);
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plugin_gets_a_tls_port_unless_the_user_has_set_one() {
        let files = Certificates { authorities: "/ca".into(), certificate: "/crt".into(), key: "/key".into() };
        let written = listener_settings(&files, "mqtt.listeners.ssl.1 = 8883\n");
        assert_eq!(server::setting(&written, "mqtt.listeners.ssl.default"), None);
        assert_eq!(server::setting(&written, "stream.listeners.ssl.default"), Some("5551"));
        assert_eq!(server::setting(&written, "web_mqtt.ssl.keyfile"), Some("/key"));
    }

    #[test]
    fn a_users_relative_disk_limit_is_not_overruled() {
        let has_own = |settings| resource_settings(512 * MIB, settings).contains("disk_free_limit.absolute");
        assert!(has_own("# disk_free_limit.relative = 1.0\n"));
        assert!(!has_own("log.console = true\ndisk_free_limit.relative = 1.0\n"));
    }
}
