//! The broker's files and command line.

use std::{fs, process::Stdio};

use anyhow::Context as _;
use ashlar_agent::Process;
use ashlar_api::topology::server::{ADVANCED_FILE, ENV_FILE};
use sha2::{Digest, Sha256};
use tokio::process::Command;

use super::{
    COOKIE, Layout, PASSWORD, RabbitMq, USER,
    layout::{DATA_DIR, TEMPLATE_DIR, WORK_DIR},
    plugins,
    volume::write_privately,
};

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
const ERLANG_FLAGS: &str = "+stbt u +sbwt none +sbwtdcpu none +sbwtdio none +Q";
const MAX_PORTS: u32 = 65536;
const FLAGS_VARIABLE: &str = "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS";

/// The built-in template's plugin list. Changing the template would restart every broker, so the driver replaces this
/// list with `DEFAULT_PLUGINS`. A user's own list is left as it is.
const TEMPLATE_PLUGINS: &str = "[rabbitmq_management, rabbitmq_prometheus].";
const DEFAULT_PLUGINS: &str = "[rabbitmq_federation, rabbitmq_management, rabbitmq_prometheus, rabbitmq_shovel].";
/// Replaces the template's list. It is hidden from the broker, which would overwrite the plugins enabled by hand.
const PLUGINS_VARIABLE: &str = "RABBITMQ_ENABLED_PLUGINS";

/// The plugins of every RabbitmqCluster. The last is unused, and stays because users' settings may name it.
const SERVER_PLUGINS: &str = "[rabbitmq_management, rabbitmq_prometheus, rabbitmq_peer_discovery_k8s].";

impl RabbitMq {
    pub(super) fn launch(&self) -> anyhow::Result<Process> {
        let context = &self.context;
        let work = context.path(WORK_DIR);
        self.write_files().with_context(|| format!("cannot prepare {WORK_DIR}"))?;
        self.write_cookie(&context.require(COOKIE)?)?;

        let mut command = Command::new("rabbitmq-server");
        command.args(["-eval", START_BRIDGE, "-s", "rabbit", "boot"]).current_dir(&work).stdin(Stdio::null());
        command.envs(context.container_environment()).env_remove(USER).env_remove(PASSWORD).env_remove(COOKIE);
        if self.plugins_of_variable().is_some() {
            command.env_remove(PLUGINS_VARIABLE);
        }
        for (variable, path) in [
            ("HOME", context.path(self.layout.home())),
            ("RABBITMQ_MNESIA_BASE", context.path(DATA_DIR)),
            ("RABBITMQ_CONFIG_FILE", work.join("resources.conf")),
            ("RABBITMQ_CONFIG_FILES", work.join("conf.d")),
            ("RABBITMQ_ADVANCED_CONFIG_FILE", context.path(TEMPLATE_DIR).join(ADVANCED_FILE.0)),
            ("RABBITMQ_ENABLED_PLUGINS_FILE", context.path(self.layout.plugin_list())),
            ("RABBITMQ_LOG_BASE", work.join("log")),
        ] {
            command.env(variable, path);
        }
        self.add_erlang_flags(&mut command)?;
        // With these, the start script leaves the boot to the arguments above, and replaces itself with Erlang.
        command.env("RABBITMQ_NODE_ONLY", "true").env("RUNNING_UNDER_SYSTEMD", "true");
        Process::spawn(command.env("ERL_CRASH_DUMP_SECONDS", "0"))
    }

    /// Puts the driver's flags before the user's, which therefore win.
    fn add_erlang_flags(&self, command: &mut Command) -> anyhow::Result<()> {
        let context = &self.context;
        let cores = self.number("CPU_LIMIT")?.max(1);
        if self.layout == Layout::RabbitmqCluster {
            // The user's flags may be in a shell script, which a variable in the environment would overrule.
            let users_file = context.path(TEMPLATE_DIR).join(ENV_FILE.0);
            let script = format!(
                "if [ -f {users_file:?} ]; then . {users_file:?}; fi\n\
                 {FLAGS_VARIABLE}=\"{ERLANG_FLAGS} ${{ERL_MAX_PORTS:-{MAX_PORTS}}} +S {cores}:{cores} \
                 ${{{FLAGS_VARIABLE}:-$SERVER_ADDITIONAL_ERL_ARGS}}\"\n"
            );
            let path = context.path(WORK_DIR).join(ENV_FILE.0);
            fs::write(&path, script)?;
            command.env("RABBITMQ_CONF_ENV_FILE", path);
            return Ok(());
        }
        // The broker passes its flags on to a helper node, which would have the TLS flags twice if `ERL_AFLAGS` stayed
        // set.
        let common_flags = context.container_environment().get("ERL_AFLAGS").map_or("", String::as_str);
        let users_flags = context.var(FLAGS_VARIABLE).unwrap_or_default();
        let flags = format!("{common_flags} {ERLANG_FLAGS} {MAX_PORTS} +S {cores}:{cores} {users_flags}");
        command.env(FLAGS_VARIABLE, flags).env_remove("ERL_AFLAGS");
        Ok(())
    }

    fn write_files(&self) -> anyhow::Result<()> {
        self.write_settings()?;
        let list = match self.layout {
            Layout::Cluster => fs::read_to_string(self.context.path(TEMPLATE_DIR).join("enabled_plugins"))
                .with_context(|| format!("cannot read {TEMPLATE_DIR}/enabled_plugins"))?,
            Layout::RabbitmqCluster => SERVER_PLUGINS.into(),
        };
        let list = if list.trim() == TEMPLATE_PLUGINS { DEFAULT_PLUGINS } else { &list };
        let list = plugins::parse(self.plugins_of_variable().unwrap_or(list));
        let restored = self.restored_plugins(&list)?;
        self.plugins.choose(restored)?;
        self.plugins.declare(self.declared_plugins());
        self.plugins.prepare(list)?;
        let work = self.context.path(WORK_DIR);
        MODULES.iter().try_for_each(|(name, source)| fs::write(work.join(name), source))?;
        let _ = fs::remove_file(&self.bridge.socket);
        Ok(())
    }

    /// The list in `RABBITMQ_ENABLED_PLUGINS`. `ALL` is left to the broker, which alone knows what it stands for.
    fn plugins_of_variable(&self) -> Option<&str> {
        let list = self.context.container_environment().get(PLUGINS_VARIABLE);
        list.map(String::as_str).filter(|list| !["", "ALL"].contains(list))
    }

    /// The container's variables that put queue data in other folders.
    pub(super) fn data_folders(&self) -> String {
        let variables = self.context.container_environment();
        let given = |name: &str| Some(format!("{name}={}", variables.get(name)?));
        Vec::from_iter(["RABBITMQ_QUORUM_DIR", "RABBITMQ_STREAM_DIR"].into_iter().filter_map(given)).join(" ")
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
        for (path, _) in self.settings_files() {
            digest.update(fs::read(path).unwrap_or_default());
        }
        for name in [ADVANCED_FILE.0, "enabled_plugins", ENV_FILE.0] {
            digest.update(self.user_file(name));
        }
        self.declared_plugins().iter().for_each(|name| digest.update(name));
        hex::encode(digest.finalize())
    }

    pub(super) fn write_cookie(&self, cookie: &str) -> anyhow::Result<()> {
        let is_valid = (1..=255).contains(&cookie.len()) && cookie.bytes().all(|byte| byte.is_ascii_graphic());
        anyhow::ensure!(is_valid, "the password of the account erlang-cookie must be ASCII, without spaces");
        Ok(write_privately(&self.context.path(self.layout.home()).join(".erlang.cookie"), cookie)?)
    }
}
