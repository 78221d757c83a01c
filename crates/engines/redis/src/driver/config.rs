//! The settings of a running server: changing them, and detecting drift that a client's `CONFIG SET` has caused.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use ashlar_protocol::Outcome;

use super::{
    memory::{self, Fit},
    replica::State,
    server::{Server, Settings},
};

type Values = BTreeMap<String, Vec<u8>>;

/// Settings that the driver overrides temporarily: the name, the engine's default, and the override.
///
/// The first three keep a replica that is behind from being promoted or serving reads. The last keeps a server from
/// evicting keys until its data is known to fit.
const OVERRIDES: [(&str, &str, &str); 4] = [
    ("replica-priority", "100", "0"),
    ("cluster-replica-no-failover", "no", "yes"),
    ("replica-serve-stale-data", "yes", "no"),
    (POLICY, "noeviction", "noeviction"),
];
const POLICY: &str = "maxmemory-policy";
const READ_ONLY: &str = "replica-read-only";

/// Settings that are reverted even if the file does not set them, since replication and persistence depend on them.
const GUARDED: [&str; 13] = [
    READ_ONLY,
    "appendonly",
    "masterauth",
    "masteruser",
    "replica-ignore-maxmemory",
    "replica-announce-ip",
    "replica-announce-port",
    "cluster-allow-replica-migration",
    "cluster-announce-hostname",
    "cluster-announce-ip",
    "cluster-announce-port",
    "cluster-announce-tls-port",
    "cluster-announce-bus-port",
];
/// Settings that change with the server's role and passwords, and so never count as drift.
const UNWATCHED: [&str; 4] = ["replicaof", "slaveof", "requirepass", "primaryauth"];

/// The values that the server's settings should have.
#[derive(Default)]
pub struct Config {
    /// The values from the config file, and from `reconfigure` actions since.
    chosen: BTreeMap<String, String>,
    /// Every setting as `CONFIG GET` returned it after the start, updated with the driver's own changes.
    expected: Values,
}

fn canonical_name(name: &str) -> String {
    name.to_ascii_lowercase().replace("slave", "replica")
}

fn is_overridden(name: &str, state: State, fit: Fit) -> bool {
    if name == POLICY { fit != Fit::Fits } else { state == State::Behind }
}

/// Parses a config file. Of several lines with the same name, the last wins.
pub fn read(text: &str) -> BTreeMap<String, String> {
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#')).filter_map(ashlar_config::redis_words);
    lines
        .filter_map(|words| words.split_first().map(|(name, values)| (canonical_name(name), values.join(" "))))
        .collect()
}

impl Config {
    /// Reads the config file and adds every override to `settings`, since nothing is known of the data at the start.
    pub fn start(file: &str, settings: &mut Settings) -> Self {
        for (name, _, override_value) in OVERRIDES {
            settings.add(&[name, override_value]);
        }
        Self { chosen: read(file), expected: Values::new() }
    }

    /// The value that each overridable setting should have now.
    fn due(&self, state: State, fit: Fit) -> impl Iterator<Item = (&'static str, String)> {
        OVERRIDES.into_iter().map(move |(name, default, override_value)| {
            let chosen = self.chosen.get(name).map_or(default, String::as_str);
            (name, if is_overridden(name, state, fit) { override_value } else { chosen }.to_ascii_lowercase())
        })
    }

    /// Records the effect of setting `name`, including the effect on its aliases.
    fn note(&mut self, name: &str, before: &Values, after: &Values) {
        // If the server had the value already, nothing changes, and aliases can be recognised only by equal values.
        let was_expected = self.expected.get(name).cloned().filter(|_| before.get(name) == after.get(name));
        for (other, expected) in &mut self.expected {
            let is_alias = Some(&*expected) == was_expected.as_ref() && after.get(other) == after.get(name);
            if let Some(value) = after.get(other).filter(|value| is_alias || before.get(other) != Some(value)) {
                expected.clone_from(value);
            }
        }
    }

    fn changed(&self, actual: &Values) -> Vec<String> {
        let differs = |name: &&String| actual.get(*name) != self.expected.get(*name);
        self.expected.keys().filter(differs).filter(|name| !UNWATCHED.contains(&name.as_str())).cloned().collect()
    }

    fn is_managed(&self, name: &str) -> bool {
        self.chosen.contains_key(name)
            || GUARDED.contains(&name)
            || OVERRIDES.iter().any(|(overridden, ..)| *overridden == name)
    }
}

/// What clients had changed with `CONFIG SET`.
pub struct Drift {
    /// The changed settings that were not reverted, because neither the user nor the driver has chosen a value.
    pub remaining: Vec<String>,
    /// `replica-read-only` had been changed, so a replica may have accepted writes.
    pub was_writable: bool,
}

impl Server {
    async fn settings(&self) -> Result<Values> {
        self.connection.ask(("CONFIG", "GET", "*")).await
    }

    /// Locks the configuration. The first call reads the expected values from the server.
    async fn config(&self) -> Result<tokio::sync::MutexGuard<'_, Config>> {
        let mut config = self.config.lock().await;
        if config.expected.is_empty() {
            config.expected = self.settings().await?;
        }
        Ok(config)
    }

    async fn change(&self, config: &mut Config, name: &str, value: &str) -> Result<()> {
        let before = self.settings().await?;
        self.connection.run(("CONFIG", "SET", name, value)).await?;
        config.note(name, &before, &self.settings().await?);
        Ok(())
    }

    /// Runs `CONFIG SET` and records the new value, so that it does not count as drift.
    pub async fn set(&self, name: &str, value: &str) -> Result<()> {
        self.change(&mut *self.config().await?, name, value).await
    }

    /// Applies or lifts the overrides. Sends no command while they are as they should be.
    pub async fn apply_overrides(&self) -> Result<()> {
        let mut config = self.config().await?;
        for (name, value) in Vec::from_iter(config.due(self.state(), self.fit())) {
            if config.expected.get(name).is_some_and(|expected| expected != value.as_bytes()) {
                self.change(&mut config, name, &value).await?;
            }
        }
        Ok(())
    }

    /// Reverts the managed settings that a client has changed.
    pub async fn revert_drift(&self) -> Result<Drift> {
        let mut config = self.config().await?;
        config.expected.extend(self.account.accepted().pop().map(|password| ("masterauth".into(), password.into())));
        let changed = config.changed(&self.settings().await?);
        let mut is_any_set = false;
        for (name, value) in config.expected.iter().filter(|(name, _)| changed.contains(name)) {
            let limit = str::from_utf8(value).ok().and_then(memory::bytes).filter(|_| name == "maxmemory");
            if config.is_managed(name) && self.data_fits(limit).await? {
                tracing::warn!("setting {name} back, which CONFIG SET had changed");
                self.connection.run(("CONFIG", "SET", name, value)).await?;
                is_any_set = true;
            }
        }
        let was_writable = changed.iter().any(|name| name == READ_ONLY);
        let remaining = if is_any_set { config.changed(&self.settings().await?) } else { changed };
        Ok(Drift { remaining, was_writable })
    }

    /// False if `maxmemory` would shrink to less than the data.
    async fn data_fits(&self, limit: Option<u64>) -> Result<bool> {
        let Some(limit) = limit else { return Ok(true) };
        let info = self.info().await?;
        Ok((1..=limit).contains(&info.maxmemory) || !memory::exceeds(&info, limit))
    }

    /// The `reconfigure` action. The parameter is parsed as the server parses a line of its config file.
    pub async fn reconfigure(&self, parameter: Option<(String, String)>) -> Result<Outcome> {
        let Some((name, value)) = parameter else {
            return Ok(Outcome::Succeeded("the server reads the file when it next starts".into()));
        };
        let words = ashlar_config::redis_words(&format!("{name} {value}")).context("the quotes do not match")?;
        let (name, values) = words.split_first().context("no parameter is named")?;
        let name = canonical_name(name);
        let value = values.join(" ");
        let unresponsive = Ok(Outcome::NotYet("the server does not answer".into()));
        let limit = memory::bytes(&value).filter(|_| name == "maxmemory");
        let (Ok(data_fits), Ok(mut config)) = (self.data_fits(limit).await, self.config().await) else {
            return unresponsive;
        };
        anyhow::ensure!(data_fits, "the data does not fit in {value}; delete keys first, or choose more");
        // An active override stays, and the new value takes effect when the override is lifted.
        let is_held = OVERRIDES.iter().any(|(overridden, ..)| *overridden == name)
            && is_overridden(&name, self.state(), self.fit());
        match if is_held { Ok(()) } else { self.change(&mut config, &name, &value).await } {
            Ok(()) => {
                config.chosen.insert(name, value);
                Ok(Outcome::Succeeded(String::new()))
            }
            // Only an error reply to `CONFIG SET` fails the action. After any other error it is retried.
            Err(error) if error.to_string().contains("CONFIG SET") => Err(error),
            Err(_) => unresponsive,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(pairs: &[(&str, &str)]) -> Values {
        pairs.iter().map(|(name, value)| (name.to_string(), value.as_bytes().to_vec())).collect()
    }

    #[test]
    fn the_users_values_return_when_an_override_ends() {
        let config = Config::start("Slave-Priority 7\nmaxmemory-policy allkeys-lru\n", &mut Settings::default());
        let due = |state, fit| Vec::from_iter(config.due(state, fit).map(|(_, value)| value)).join(" ");
        assert_eq!(due(State::Behind, Fit::Unknown), "0 yes no noeviction");
        assert_eq!(due(State::InSync, Fit::TooLarge), "7 no yes noeviction");
        assert_eq!(due(State::Primary, Fit::Fits), "7 no yes allkeys-lru");
    }

    #[test]
    fn only_what_others_have_set_counts_as_changed() {
        let all = |hz, limit| values(&[("hz", hz), ("lua-time-limit", limit), ("busy-reply-threshold", limit)]);
        let mut config = Config { expected: all("10", "5000"), ..Config::default() };
        config.note("lua-time-limit", &all("20", "5000"), &all("20", "9"));
        assert_eq!(config.changed(&all("20", "9")), ["hz"]);
        // A client has already set the same value.
        config.note("lua-time-limit", &all("10", "7"), &all("10", "7"));
        assert!(config.changed(&all("10", "7")).is_empty());
    }
}
