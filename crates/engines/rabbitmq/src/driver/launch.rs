//! The broker's files and command line.

use std::{
    fs::{self, DirBuilder, Permissions},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    process::Stdio,
};

use anyhow::Context as _;
use ashlar_agent::{Context, Process};
use ashlar_engine_kit::driver::Certificates;
use sha2::{Digest, Sha256};
use tokio::process::Command;

use super::{COOKIE, PASSWORD, RabbitMq, USER, plugins, quorum::NodeName, volume::Stage};

pub const DATA_DIR: &str = "/var/lib/rabbitmq/mnesia";
pub const BRIDGE_SOCKET: &str = "/tmp/rabbitmq/bridge";
pub const PLUGIN_LIST: &str = "/tmp/rabbitmq/enabled_plugins";
pub const PLUGIN_RECORD: &str = "/var/lib/rabbitmq/ashlar-plugins-v1.json";
const TEMPLATE_DIR: &str = "/etc/rabbitmq";
/// Not on the data volume, so that no snapshot holds the cookie.
const HOME_DIR: &str = "/tmp/rabbitmq";

/// The bridge's source. It is compiled at each start, because no compiled form suits every Erlang version.
const MODULES: [(&str, &str); 4] = [
    ("ashlar_bridge.erl", include_str!("ashlar_bridge.erl")),
    ("ashlar_definitions.erl", include_str!("ashlar_definitions.erl")),
    ("ashlar_links.erl", include_str!("ashlar_links.erl")),
    ("ashlar_queues.erl", include_str!("ashlar_queues.erl")),
];
const START_BRIDGE: &str = r#"
    [begin
         {ok, Module, Code} = compile:file(File, [binary, report_errors, no_ssa_opt]),
         {module, Module} = code:load_binary(Module, File, Code)
     end || File <- filelib:wildcard("ashlar_*.erl")],
    ashlar_bridge:start("bridge")."#;

/// Without these, Erlang spins while idle, pins itself to the first cores, and sizes its port table by the open-file
/// limit.
const ERLANG_FLAGS: &str = "+stbt u +sbwt none +sbwtdcpu none +sbwtdio none +Q 65536";

/// The built-in template's plugin list. Changing the template would restart every broker, so the driver replaces this
/// list with `DEFAULT_PLUGINS`. A user's own list is left as it is.
const TEMPLATE_PLUGINS: &str = "[rabbitmq_management, rabbitmq_prometheus].";
const DEFAULT_PLUGINS: &str = "[rabbitmq_federation, rabbitmq_management, rabbitmq_prometheus, rabbitmq_shovel].";
/// Replaces the template's list. It is hidden from the broker, which would overwrite the plugins enabled by hand.
const PLUGINS_VARIABLE: &str = "RABBITMQ_ENABLED_PLUGINS";

const MIB: u64 = 1 << 20;

impl RabbitMq {
    pub(super) fn launch(&self) -> anyhow::Result<Process> {
        let context = &self.context;
        let home = context.path(HOME_DIR);
        self.write_files().with_context(|| format!("cannot prepare {HOME_DIR}"))?;
        write_cookie(context, &context.require(COOKIE)?)?;

        let cores = number(context, "CPU_LIMIT")?.max(1);
        let users_flags = context.var("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS").unwrap_or_default();
        let mut command = Command::new("rabbitmq-server");
        command.args(["-eval", START_BRIDGE, "-s", "rabbit", "boot"]).current_dir(&home).stdin(Stdio::null());
        command.envs(context.container_environment()).env_remove(USER).env_remove(PASSWORD).env_remove(COOKIE);
        if self.plugins_of_variable().is_some() {
            command.env_remove(PLUGINS_VARIABLE);
        }
        command.env("HOME", &home).env("RABBITMQ_MNESIA_BASE", context.path(DATA_DIR));
        for (variable, name) in [
            ("RABBITMQ_CONFIG_FILE", "resources.conf"),
            ("RABBITMQ_CONFIG_FILES", "conf.d"),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", "enabled_plugins"),
            ("RABBITMQ_LOG_BASE", "log"),
        ] {
            command.env(variable, home.join(name));
        }
        command.env("RABBITMQ_ADVANCED_CONFIG_FILE", context.path(TEMPLATE_DIR).join("advanced.config"));
        // The broker passes its flags on to a helper node, which would have the TLS flags twice if `ERL_AFLAGS` stayed
        // set.
        let common_flags = context.container_environment().get("ERL_AFLAGS").map_or("", String::as_str);
        let flags = format!("{common_flags} {ERLANG_FLAGS} +S {cores}:{cores} {users_flags}");
        command.env("RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS", flags).env_remove("ERL_AFLAGS");
        // With these, the start script leaves the boot to the arguments above, and replaces itself with Erlang.
        command.env("RABBITMQ_NODE_ONLY", "true").env("RUNNING_UNDER_SYSTEMD", "true");
        Process::spawn(command.env("ERL_CRASH_DUMP_SECONDS", "0"))
    }

    /// Writes the config files. Later files win: the user's settings override resource limits, but not peer discovery.
    fn write_files(&self) -> anyhow::Result<()> {
        let home = self.context.path(HOME_DIR);
        let templates = self.context.path(TEMPLATE_DIR);
        DirBuilder::new().recursive(true).mode(0o700).create(home.join("conf.d"))?;
        let template =
            |name| fs::read(templates.join(name)).with_context(|| format!("cannot read {TEMPLATE_DIR}/{name}"));
        let seed = match self.volume.stage() {
            Stage::Joining { seed } => Some(seed),
            _ => None,
        };
        let settings = template("rabbitmq.conf")?;
        let memory = number(&self.context, "MEMORY_LIMIT")?;
        fs::write(home.join("resources.conf"), resource_settings(memory, &String::from_utf8_lossy(&settings)))?;
        fs::write(home.join("conf.d/10-rabbitmq.conf"), settings)?;
        fs::write(home.join("conf.d/20-formation.conf"), formation_settings(&self.node, seed.as_ref()))?;
        if let Some(certificates) = Certificates::find(&self.context) {
            fs::write(home.join("conf.d/05-tls.conf"), listener_settings(&certificates))?;
            fs::write(home.join("peers.config"), peer_settings(&certificates))?;
        }
        let list = String::from_utf8_lossy(&template("enabled_plugins")?).into_owned();
        let list = if list.trim() == TEMPLATE_PLUGINS { DEFAULT_PLUGINS } else { &list };
        let list = plugins::parse(self.plugins_of_variable().unwrap_or(list));
        let restored = self.restored_plugins(&list)?;
        self.plugins.prepare(list, restored)?;
        MODULES.iter().try_for_each(|(name, source)| fs::write(home.join(name), source))?;
        let _ = fs::remove_file(&self.bridge.socket);
        Ok(())
    }

    /// The list in `RABBITMQ_ENABLED_PLUGINS`. `ALL` is left to the broker, which alone knows what it stands for.
    fn plugins_of_variable(&self) -> Option<&str> {
        let list = self.context.container_environment().get(PLUGINS_VARIABLE);
        list.map(String::as_str).filter(|list| !["", "ALL"].contains(list))
    }

    fn user_file(&self, name: &str) -> Vec<u8> {
        fs::read(self.context.path(TEMPLATE_DIR).join(name)).unwrap_or_default()
    }

    pub(super) fn has_static_shovels(&self) -> bool {
        plugins::parse(&String::from_utf8_lossy(&self.user_file("advanced.config"))).contains("shovels")
    }

    /// A digest of everything but the data that could keep the broker from starting. The variables include the version.
    pub(super) fn launch_digest(&self) -> String {
        let mut digest = Sha256::new();
        let is_input = |name: &str| {
            name != PASSWORD && (name.starts_with("RABBITMQ_") || ["MEMORY_LIMIT", "ERL_AFLAGS"].contains(&name))
        };
        for (name, value) in self.context.container_environment().iter().filter(|(name, _)| is_input(name)) {
            digest.update(format!("{name}={value}\n"));
        }
        for name in ["rabbitmq.conf", "advanced.config", "enabled_plugins"] {
            digest.update(self.user_file(name));
        }
        hex::encode(digest.finalize())
    }
}

pub fn write_cookie(context: &Context, cookie: &str) -> anyhow::Result<()> {
    let is_valid = (1..=255).contains(&cookie.len()) && cookie.bytes().all(|byte| byte.is_ascii_graphic());
    anyhow::ensure!(is_valid, "the password of the account erlang-cookie must be ASCII, without spaces");
    let path = context.path(HOME_DIR).join(".erlang.cookie");
    let partial = path.with_extension("partial");
    fs::write(&partial, cookie)?;
    fs::set_permissions(&partial, Permissions::from_mode(0o600))?;
    Ok(fs::rename(partial, path)?)
}

fn number(context: &Context, variable: &str) -> anyhow::Result<u64> {
    context.require(variable)?.parse().with_context(|| format!("{variable} is not a whole number"))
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

fn listener_settings(Certificates { authorities, certificate, key }: &Certificates) -> String {
    let files = [("cacertfile", authorities), ("certfile", certificate), ("keyfile", key)];
    let lines = |prefix| files.map(|(name, path)| format!("{prefix}.{name} = {}\n", path.display())).concat();
    let listeners = "listeners.ssl.default = 5671\n\
                     ssl_options.verify = verify_none\n\
                     ssl_options.fail_if_no_peer_cert = false\n\
                     management.tcp.port = 15672\n\
                     management.ssl.port = 15671\n";
    [listeners, &lines("ssl_options"), &lines("management.ssl")].concat()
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
    fn a_users_relative_disk_limit_is_not_overruled() {
        let has_own = |settings| resource_settings(512 * MIB, settings).contains("disk_free_limit.absolute");
        assert!(has_own("# disk_free_limit.relative = 1.0\n"));
        assert!(!has_own("log.console = true\ndisk_free_limit.relative = 1.0\n"));
    }
}
