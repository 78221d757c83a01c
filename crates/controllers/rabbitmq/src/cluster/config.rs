//! The texts of a RabbitmqCluster's configuration files.

use ashlar_api::{
    Wait,
    topology::server::{self, PASSWORD_SETTING, USER_SETTING},
};
use ashlar_kinds::Labels;
use ashlar_shared::quantity;
use k8s_openapi::api::core::v1::ResourceRequirements;

use super::{Broker, Ignored};

const SETTINGS_FIELD: &str = "rabbitmq.additionalConfig";
const ENV_FIELD: &str = "rabbitmq.envConfig";
const MAX_HEADROOM: u64 = 2 << 30;

/// Variables that give a node its identity or its files, without the prefix `RABBITMQ_`.
const FIXED_VARIABLES: [&str; 8] = [
    "NODENAME",
    "USE_LONGNAME",
    "MNESIA_BASE",
    "MNESIA_DIR",
    "CONFIG_FILE",
    "CONFIG_FILES",
    "CONF_ENV_FILE",
    "ENABLED_PLUGINS_FILE",
];

type Settings = Vec<(String, String)>;

/// The variables of the definition's config, one for each file.
pub fn variables(broker: &Broker, resources: &ResourceRequirements, ignored: &mut Ignored) -> Result<Labels, Wait> {
    let config = &broker.config;
    let users = users_settings(broker, ignored)?;
    check_environment(broker)?;
    let mut derived = tls_settings(broker)?;
    let limit = resources.limits.as_ref().and_then(|limits| quantity::whole(limits.get("memory")?));
    if let Some(limit) = limit.filter(|limit| *limit > 0) {
        let available = limit - (limit / 5).min(MAX_HEADROOM);
        derived.push(("total_memory_available_override_value".into(), available.to_string()));
    }
    let text = |settings: &[(String, String)]| settings.iter().map(|(name, value)| server::line(name, value)).collect();
    let files = [
        (server::DEFAULTS_FILE, text(&defaults(broker, &users))),
        (server::SETTINGS_FILE, text(&overlay(derived, users))),
        (server::ADVANCED_FILE, config.advanced_config.clone()),
        (server::ENV_FILE, config.env_config.replace("\r\n", "\n")),
        (server::INET_FILE, config.erlang_inet_config.clone()),
    ];
    Ok(files.into_iter().filter(|(_, text)| !text.is_empty()).map(|((_, name), text)| (name.into(), text)).collect())
}

/// `base`, without what the user has set too, and then the user's settings.
fn overlay(mut base: Settings, users: Settings) -> Settings {
    // Two names for one listener would both try to open its port.
    let listener = |name: &str| name.split_once("listeners.ssl.").map(|(plugin, _)| plugin.to_owned());
    let is_same =
        |own: &str, given: &str| own == given || listener(own).is_some_and(|own| listener(given) == Some(own));
    base.retain(|(own, _)| !users.iter().any(|(given, _)| is_same(own, given)));
    base.extend(users);
    base
}

fn users_settings(broker: &Broker, ignored: &mut Ignored) -> Result<Settings, Wait> {
    let mut settings = Settings::new();
    for line in server::settings(&broker.config.additional_config) {
        // The line is not quoted, because it may hold a password.
        let (name, value) = line.map_err(|number| {
            let message = format!("line {number} of additionalConfig is not a setting");
            broker.invalid(SETTINGS_FIELD, message, "Write each setting on one line, as `name = value`.")
        })?;
        if name.starts_with("cluster_formation.") {
            ignored.push(format!("{SETTINGS_FIELD}: {name} is left out, since the operator forms the cluster"));
        } else if ![USER_SETTING, PASSWORD_SETTING].contains(&name) {
            settings.push((name.into(), value.into()));
        }
    }
    Ok(settings)
}

fn defaults(broker: &Broker, users: &Settings) -> Settings {
    let all = [
        ("cluster_name", broker.name()),
        ("cluster_partition_handling", "pause_minority"),
        ("log.console", "true"),
        ("log.console.use_colors", "off"),
        ("queue_leader_locator", "balanced"),
        ("disk_free_limit.absolute", "2GB"),
        ("auth_mechanisms.1", "PLAIN"),
        ("auth_mechanisms.2", "AMQPLAIN"),
    ];
    // These would win over the user's settings of other names, or add to them.
    let groups = [
        ("disk_free_limit.", "disk_free_limit."),
        ("auth_mechanisms.", "auth_mechanisms."),
        ("queue_leader", "queue_master"),
    ];
    let is_replaced = |name: &str| {
        let is_given = |prefix: &str| users.iter().any(|(given, _)| given.starts_with(prefix));
        groups.iter().any(|(own, theirs)| name.starts_with(own) && is_given(theirs))
    };
    all.into_iter().filter(|(name, _)| !is_replaced(name)).map(|(name, value)| (name.into(), value.into())).collect()
}

fn tls_settings(broker: &Broker) -> Result<Settings, Wait> {
    let tls = &broker.tls;
    if !broker.has_tls() {
        if tls.is_required || !tls.ca_secret_name.is_empty() {
            return Err(broker.invalid("tls", "it has TLS settings, but no certificate", "Set tls.secretName."));
        }
        return Ok(Settings::new());
    }
    if broker.has_vault_tls() && !tls.secret_name.is_empty() {
        return Err(broker.invalid("tls", "its certificate is both in a Secret and from Vault", "Remove one of them."));
    }
    let verifies = !tls.ca_secret_name.is_empty() || broker.has_vault_tls();
    let files = [("certfile", "tls.crt"), ("keyfile", "tls.key")].into_iter();
    let files = files.chain(verifies.then_some(("cacertfile", "ca.crt")));
    let files = Vec::from_iter(files.map(|(name, file)| (name, format!("{}/{file}", server::TLS_FOLDER))));
    let mut settings = Vec::from_iter(files.iter().map(|(name, path)| (format!("ssl_options.{name}"), path.clone())));
    settings.extend(verifies.then(|| ("ssl_options.verify".into(), "verify_peer".into())));
    for listener in broker.listeners() {
        settings.extend(listener.tls_settings(&files));
        let plugin = listener.tls_setting.split('.').next().unwrap_or_default();
        match listener.closing_setting {
            Some(name) if tls.is_required => settings.push((name.into(), "none".into())),
            None if !tls.is_required => {
                settings.push((format!("{plugin}.tcp.port"), listener.plain.number.to_string()))
            }
            _ => {}
        }
    }
    Ok(settings)
}

fn check_environment(broker: &Broker) -> Result<(), Wait> {
    let script = &broker.config.env_config;
    if script.contains("$(") || script.contains('`') {
        return Err(broker.invalid(ENV_FIELD, "envConfig holds a command substitution", "Write the value itself."));
    }
    assignments(script).try_for_each(|(name, _)| check_variable(broker, ENV_FIELD, name))
}

/// The variables that an `envConfig` sets, without the prefix `RABBITMQ_`, and their values.
pub fn assignments(script: &str) -> impl Iterator<Item = (&str, &str)> {
    let pairs = script.lines().filter_map(|line| line.trim().trim_start_matches("export ").split_once('='));
    pairs.map(|(name, value)| (name.trim().trim_start_matches("RABBITMQ_"), value.trim().trim_matches(['"', '\''])))
}

pub fn check_variable(broker: &Broker, field: &str, name: &str) -> Result<(), Wait> {
    if !FIXED_VARIABLES.contains(&name) {
        return Ok(());
    }
    let message = format!("it sets RABBITMQ_{name}, on which the nodes' names or files depend");
    Err(broker.invalid(field, message, "Remove that variable."))
}
