//! What the RabbitmqCluster's controller, the engine and `ashlar adopt` agree on. Most names are those of RabbitMQ's
//! cluster operator.

pub const CRD: &str = "rabbitmqclusters.rabbitmq.com";
/// The ComponentDefinition without its revision. No pattern for the ordinary RabbitMQ definition selects it.
pub const DEFINITION: &str = "rmq-server";
pub const COMPONENT: &str = "server";
/// The end of the headless Service's name, which is part of every node's name.
pub const NODES_SERVICE: &str = "nodes";
pub const CONTAINER: &str = "rabbitmq";
pub const COOKIE_ACCOUNT: &str = "erlang-cookie";

pub const DATA_VOLUME: &str = "persistence";
pub const DATA_FOLDER: &str = "/var/lib/rabbitmq/mnesia/";
pub const LOGIN_VOLUME: &str = "rabbitmq-confd";
pub const LOGIN_FILE: &str = "default_user.conf";
/// The file in [`SETTINGS_FOLDER`] that Vault's agent writes in place of [`LOGIN_FILE`].
pub const VAULT_LOGIN_FILE: &str = "11-default_user.conf";
pub const SETTINGS_FOLDER: &str = "/etc/rabbitmq/conf.d";
pub const TLS_VOLUME: &str = "rabbitmq-tls";
pub const TLS_FOLDER: &str = "/etc/rabbitmq-tls";

/// The config's name, its volume, and its files. Each file holds the variable that stands beside it.
pub const CONFIG: &str = "conf";
pub const CONFIG_VOLUME: &str = "server-conf";
pub const DEFAULTS_FILE: (&str, &str) = ("operatorDefaults.conf", "defaults");
pub const SETTINGS_FILE: (&str, &str) = ("userDefinedConfiguration.conf", "settings");
pub const ADVANCED_FILE: (&str, &str) = ("advanced.config", "advancedConfig");
pub const ENV_FILE: (&str, &str) = ("rabbitmq-env.conf", "envConfig");
pub const INET_FILE: (&str, &str) = ("erl_inetrc", "erlangInetConfig");

/// Set in a pod whose driver is to enable feature flags.
pub const ENABLES_FLAGS: &str = "ASHLAR_ENABLE_FEATURE_FLAGS";
/// Set in a pod whose driver is not to rebalance the queues' leaders.
pub const SKIPS_REBALANCE: &str = "ASHLAR_SKIP_REBALANCE";

/// The settings of `rabbitmq.conf` that give the first user.
pub const USER_SETTING: &str = "default_user";
pub const PASSWORD_SETTING: &str = "default_pass";

#[derive(Clone, Copy)]
pub struct Port {
    pub name: &'static str,
    pub number: i32,
    /// The Service port's `appProtocol`.
    pub protocol: &'static str,
}

/// A protocol that the broker serves without TLS and with it.
#[derive(Clone, Copy)]
pub struct Listener {
    /// The plugin that serves it, and others that enable that plugin. Empty if the broker always serves it.
    pub plugins: &'static [&'static str],
    pub plain: Port,
    pub tls: Port,
    /// The setting that takes the TLS port. One that ends in `.port` needs its own certificate settings beside it.
    pub tls_setting: &'static str,
    /// The setting that closes the plain port with the value `none`. Without one, a TLS port replaces the plain one.
    pub closing_setting: Option<&'static str>,
}

const fn port(name: &'static str, number: i32, protocol: &'static str) -> Port {
    Port { name, number, protocol }
}

pub const AMQP: Listener = Listener {
    plugins: &[],
    plain: port("amqp", 5672, "amqp"),
    tls: port("amqps", 5671, "amqps"),
    tls_setting: "listeners.ssl.default",
    closing_setting: Some("listeners.tcp"),
};
pub const MANAGEMENT: Listener = Listener {
    plugins: &[],
    plain: port("management", 15672, "http"),
    tls: port("management-tls", 15671, "https"),
    tls_setting: "management.ssl.port",
    closing_setting: None,
};
pub const PROMETHEUS: Listener = Listener {
    plugins: &[],
    plain: port("prometheus", 15692, "prometheus.io/metrics"),
    tls: port("prometheus-tls", 15691, "prometheus.io/metric-tls"),
    tls_setting: "prometheus.ssl.port",
    closing_setting: Some("prometheus.tcp.listener"),
};
/// Only the commercial image has this plugin.
pub const WEB_AMQP: Listener = Listener {
    plugins: &["rabbitmq_web_amqp"],
    plain: port("web-amqp", 15678, "http"),
    tls: port("web-amqp-tls", 15677, "https"),
    tls_setting: "web_amqp.tls.port",
    closing_setting: None,
};
/// The listeners of the plugins in the official image.
pub const PLUGINS: [Listener; 5] = [
    Listener {
        plugins: &["rabbitmq_mqtt", "rabbitmq_web_mqtt"],
        plain: port("mqtt", 1883, "mqtt"),
        tls: port("mqtts", 8883, "mqtts"),
        tls_setting: "mqtt.listeners.ssl.default",
        closing_setting: Some("mqtt.listeners.tcp"),
    },
    Listener {
        plugins: &["rabbitmq_stomp", "rabbitmq_web_stomp"],
        plain: port("stomp", 61613, "stomp.github.io/stomp"),
        tls: port("stomps", 61614, "stomp.github.io/stomp-tls"),
        tls_setting: "stomp.listeners.ssl.1",
        closing_setting: Some("stomp.listeners.tcp"),
    },
    Listener {
        plugins: &["rabbitmq_stream", "rabbitmq_stream_management", "rabbitmq_multi_dc_replication"],
        plain: port("stream", 5552, "rabbitmq.com/stream"),
        tls: port("streams", 5551, "rabbitmq.com/stream-tls"),
        tls_setting: "stream.listeners.ssl.default",
        closing_setting: Some("stream.listeners.tcp"),
    },
    Listener {
        plugins: &["rabbitmq_web_mqtt"],
        plain: port("web-mqtt", 15675, "http"),
        tls: port("web-mqtt-tls", 15676, "https"),
        tls_setting: "web_mqtt.ssl.port",
        closing_setting: Some("web_mqtt.tcp.listener"),
    },
    Listener {
        plugins: &["rabbitmq_web_stomp"],
        plain: port("web-stomp", 15674, "http"),
        tls: port("web-stomp-tls", 15673, "https"),
        tls_setting: "web_stomp.ssl.port",
        closing_setting: Some("web_stomp.tcp.listener"),
    },
];

impl Listener {
    /// The start of the names of this listener's TLS settings, such as `mqtt.listeners.ssl`.
    pub fn tls_prefix(&self) -> &'static str {
        self.tls_setting.rsplit_once('.').map_or("", |(prefix, _)| prefix)
    }

    /// The settings that open the TLS port. `files` are pairs such as `certfile` and its path.
    pub fn tls_settings(&self, files: &[(&str, String)]) -> Vec<(String, String)> {
        let files = files.iter().filter(|_| self.tls_setting.ends_with(".port"));
        let files = files.map(|(name, path)| (format!("{}.{name}", self.tls_prefix()), path.clone()));
        [(self.tls_setting.to_owned(), self.tls.number.to_string())].into_iter().chain(files).collect()
    }
}

/// The names and values in a `rabbitmq.conf`. A line that is neither a setting nor a comment gives its number.
///
/// As in RabbitMQ's cluster operator, a colon may stand for the equals sign, and a value may be in quotes.
pub fn settings(text: &str) -> impl Iterator<Item = Result<(&str, &str), usize>> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
    lines.filter(|(line, _)| !line.is_empty() && !line.starts_with(['#', ';'])).map(|(line, number)| {
        let (name, value) =
            line.split_once(['=', ':']).map(|(name, value)| (name.trim(), value.trim())).ok_or(number)?;
        if name.is_empty() || name.contains(char::is_whitespace) {
            return Err(number);
        }
        let quoted = ['"', '\'', '`'].into_iter().find_map(|quote| {
            let (inner, rest) = value.strip_prefix(quote)?.rsplit_once(quote)?;
            (rest.is_empty() || rest.trim_start().starts_with('#')).then_some(inner)
        });
        Ok((name, quoted.unwrap_or_else(|| value.split('#').next().unwrap_or_default().trim_end())))
    })
}

/// The last value of a setting.
pub fn setting<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    settings(text).flatten().filter(|(found, _)| *found == name).last().map(|(_, value)| value)
}

/// One line of a `rabbitmq.conf`, which [`settings`] reads back.
pub fn line(name: &str, value: &str) -> String {
    let needs_quotes = value.contains('#') || value.starts_with(['"', '\'', '`']) || value.trim() != value;
    if needs_quotes { format!("{name} = '{value}'\n") } else { format!("{name} = {value}\n") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_people_type_them() {
        let text =
            "\u{feff}a=1\r\n\r\n  # note\n; note\n b : \"two\" # note\nc = /x # note\nd = 'p#q'\ne = u=v:w\nf g\n";
        let expected =
            [Ok(("a", "1")), Ok(("b", "two")), Ok(("c", "/x")), Ok(("d", "p#q")), Ok(("e", "u=v:w")), Err(9)];
        assert_eq!(Vec::from_iter(settings(text)), expected);
        assert_eq!(setting("a = 1\na = 2", "a"), Some("2"));
    }

    #[test]
    fn a_written_value_reads_back() {
        for value in ["plain", "a#b", "'a'", "\"a", " a ", "a'b#c", "a = b"] {
            assert_eq!(setting(&line("name", value), "name"), Some(value));
        }
    }
}
