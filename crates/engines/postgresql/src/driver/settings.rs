//! The server's configuration files. They are rewritten for each change, outside the data directory.

use std::{collections::BTreeMap, fs, os::unix::fs::OpenOptionsExt, path::Path};

use anyhow::{Context as _, Result};
use ashlar_config::Format;
use ashlar_engine_kit::driver::disk_space;
use ashlar_engine_replication::driver::{Upstream, access, certificates};

use super::{LOOKUP_ROLE, Postgres, REPLICATOR, VOLUME, overrides::TEMPLATE, session::AGENT};
use crate::hba;

const USER_CONFIG_FOLDER: &str = "/home/postgres/conf";
pub const RUN_FOLDER: &str = "/var/run/postgresql";

/// These go on the command line, where not even `ALTER SYSTEM` overrides them.
pub const FIXED: [&str; 14] = [
    "listen_addresses=*",
    "port=5432",
    "fsync=on",
    "full_page_writes=on",
    "synchronous_commit=on",
    "wal_log_hints=on",
    "hot_standby=on",
    "restart_after_crash=off",
    "recovery_target_timeline=latest",
    "recovery_min_apply_delay=0",
    // For a primary that keeps no slot for this replica.
    "wal_receiver_create_temp_slot=on",
    "wal_receiver_timeout=4s",
    "ident_file=/dev/null",
    // On a new timeline the WAL receiver creates its slot twice, fails and waits this long, and commits wait with it.
    "wal_retrieve_retry_interval=200ms",
];

pub const STANDBY_NAMES: &str = "synchronous_standby_names";
pub const CONNECTION: &str = "primary_conninfo";
pub const SLOT: &str = "primary_slot_name";

/// All that the files are made from.
#[derive(Clone, PartialEq)]
pub struct Settings {
    /// The user's parameters, by name in lower case.
    pub users: BTreeMap<String, String>,
    /// `synchronous_standby_names`. It is never empty on a standby, so that commits wait from the moment of a
    /// promotion.
    pub standby_names: String,
    pub upstream: Option<Upstream>,
    /// The slot that the primary keeps for this pod.
    pub slot: Option<String>,
    /// Whether any client but the agent may log in.
    pub accepts_clients: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            users: BTreeMap::new(),
            standby_names: standby_names(&[]),
            upstream: None,
            slot: None,
            accepts_clients: false,
        }
    }
}

/// The name by which a primary recognises the standby with this data ID.
pub fn application_name(data_id: &str) -> String {
    format!("ashlar_{data_id}")
}

/// With no standby, the list has a name that nobody uses, so that commits wait.
pub fn standby_names(data_ids: &[String]) -> String {
    let names: Vec<String> = data_ids.iter().map(|data_id| application_name(data_id)).collect();
    format!("ANY 1 ({})", if names.is_empty() { "ashlar_nobody".into() } else { names.join(", ") })
}

/// Quotes text for a configuration file or a connection string.
fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'"))
}

/// Users write a value bare, or in quotes as the server's own file has it.
fn line(name: &str, value: &str) -> String {
    let is_quoted = value.len() > 1 && value.starts_with('\'') && value.ends_with('\'');
    format!("{name} = {}\n", if is_quoted { value.into() } else { quoted(value) })
}

/// The server ignores the case of a name, so the template's `timezone` would undo a user's `TimeZone`.
fn in_lower_case(settings: BTreeMap<String, String>) -> BTreeMap<String, String> {
    let (defaults, chosen): (Vec<_>, Vec<_>) =
        settings.iter().partition(|(name, value)| TEMPLATE.contains(&(name.as_str(), value.as_str())));
    let mut folded = BTreeMap::new();
    folded.extend(defaults.into_iter().chain(chosen).map(|(name, value)| (name.to_lowercase(), value.clone())));
    folded
}

/// In megabytes. The WAL may take a third of the volume, and replication slots another fifth.
fn wal_sizes(volume_bytes: u64) -> [(&'static str, u64); 4] {
    let share = |parts: u64, most: u64| ((volume_bytes >> 20) / parts).clamp(32, most);
    [
        ("min_wal_size", 32),
        ("max_wal_size", share(5, 4096)),
        ("wal_keep_size", share(8, 4096)),
        ("max_slot_wal_keep_size", share(5, 1 << 20)),
    ]
}

impl Postgres {
    pub fn read_users_settings(&self) -> Result<BTreeMap<String, String>> {
        let text = fs::read_to_string(self.context.path(USER_CONFIG_FOLDER).join("postgresql.conf"))?;
        let settings = Format::Properties.read(&text);
        settings.map(in_lower_case).map_err(|fault| anyhow::anyhow!("postgresql.conf cannot be read: {fault}"))
    }

    /// The `primary_conninfo` for this primary.
    pub fn connection(&self, upstream: &Upstream) -> String {
        let authorities = certificates(&self.context)
            .map(|files| files.authorities)
            .filter(|file| upstream.verifies && file.exists());
        let security = match authorities {
            Some(file) => format!("sslmode=verify-ca sslrootcert={}", file.display()),
            None => format!("sslmode={}", if upstream.verifies { "require" } else { "prefer" }),
        };
        format!(
            "host={} user={REPLICATOR} dbname=postgres application_name={} passfile={} {security} connect_timeout=4 \
             keepalives_idle=10 keepalives_interval=5 keepalives_count=3 options='-c wal_sender_timeout=5s'",
            upstream.address,
            application_name(&upstream.data_id),
            self.run.join("pgpass").display()
        )
    }

    pub fn main_file(&self, settings: &Settings) -> String {
        let volume = disk_space(&self.context.path(VOLUME)).map_or(0, |(size, _)| size);
        let mut text = String::from_iter(wal_sizes(volume).map(|(name, size)| format!("{name} = {size}MB\n")));
        text.extend(settings.users.iter().map(|(name, value)| line(name, value)));
        let mut set = |name: &str, value: &str| text += &format!("{name} = {}\n", quoted(value));
        let path = |path: &Path| path.to_string_lossy().into_owned();
        set(STANDBY_NAMES, &settings.standby_names);
        set(CONNECTION, &settings.upstream.as_ref().map(|upstream| self.connection(upstream)).unwrap_or_default());
        set(SLOT, settings.slot.as_deref().filter(|_| settings.upstream.is_some()).unwrap_or_default());
        if let Some(files) = certificates(&self.context) {
            set("ssl", "on");
            set("ssl_cert_file", &path(&files.certificate));
            set("ssl_key_file", &path(&files.key));
            set("ssl_ca_file", &if files.authorities.exists() { path(&files.authorities) } else { String::new() });
        }
        text
    }

    pub fn write_files(&self, settings: &Settings) -> Result<()> {
        let mut rules = "local all all trust\nlocal replication all trust\n".to_owned();
        if settings.accepts_clients {
            rules += &format!("host all {AGENT} all reject\n");
            let access = access(&self.context);
            if access.requires_tls {
                rules += "hostnossl all,replication all all reject\n";
            }
            // No rule of the user's can lock out the replicas or the pooler.
            rules += &format!("host replication,postgres {REPLICATOR} all scram-sha-256\n");
            rules += &format!("host postgres {LOOKUP_ROLE} all scram-sha-256\n");
            rules += &hba::lines(&access.rules, hba::Reader::Server { has_tls: certificates(&self.context).is_some() });
            rules += &fs::read_to_string(self.context.path(USER_CONFIG_FOLDER).join("pg_hba.conf"))
                .context("cannot read pg_hba.conf")?;
        }
        if settings.upstream.is_some() {
            self.clear_own_wal_marker()?;
        }
        // Without the password, not even a WAL receiver that started with the old settings can log in.
        let password =
            settings.upstream.as_ref().map(|upstream| upstream.password.replace('\\', r"\\").replace(':', r"\:"));
        self.write_private("pgpass", &password.map(|password| format!("*:*:*:*:{password}\n")).unwrap_or_default())?;
        self.write_private("pg_hba.conf", &rules)?;
        self.write_private("postgresql.conf", &self.main_file(settings))?;
        self.reconcile_overrides(self.overrides())
    }

    pub fn write_private(&self, name: &str, text: &str) -> Result<()> {
        let partial = self.run.join("partial");
        let _ = fs::remove_file(&partial);
        let mut file = fs::File::options().write(true).create_new(true).mode(0o600).open(&partial)?;
        std::io::Write::write_all(&mut file, text.as_bytes())?;
        fs::rename(partial, self.run.join(name)).with_context(|| format!("cannot write {name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_means_the_same_with_and_without_quotes() {
        assert_eq!(line("a", "read committed"), line("a", "'read committed'"));
        assert_eq!(line("search_path", r#""$user", it's"#), "search_path = '\"$user\", it\\'s'\n");
    }

    #[test]
    fn a_parameter_replaces_the_default_whatever_its_case() {
        let pair = |name: &str, value: &str| (name.to_owned(), value.to_owned());
        let settings = in_lower_case([pair("TimeZone", "Asia/Tokyo"), pair("timezone", "UTC")].into());
        assert_eq!(Vec::from_iter(settings), [pair("timezone", "Asia/Tokyo")]);
    }

    #[test]
    fn the_wal_leaves_half_of_a_small_volume_to_the_data() {
        let [_, (_, between_checkpoints), (_, kept), (_, for_slots)] = wal_sizes(1 << 30);
        assert!(between_checkpoints + kept.max(for_slots) < 512);
    }
}
