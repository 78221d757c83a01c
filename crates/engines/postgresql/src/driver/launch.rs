//! Creates, clones, rewinds, starts and reloads the server.

use std::{collections::BTreeMap, fs, os::unix::fs::PermissionsExt, time::Duration};

use anyhow::{Context as _, Result};
use ashlar_agent::{Signal, output};
use ashlar_engine_kit::driver::{POLL_INTERVAL, remove_folder, write_durably};
use ashlar_engine_replication::driver::Upstream;
use tokio::{
    process::Command,
    time::{Instant, sleep},
};

use super::{
    Postgres, STOP_TIME,
    image::initdb,
    overrides::unquoted,
    session::LockedOut,
    settings::{CONNECTION, FIXED, STANDBY_NAMES, Settings},
};

const TOOL_TIME: Duration = Duration::from_secs(60);
const STANDBY_SIGNAL: &str = "standby.signal";
/// The content of `standby.signal`, which the server never reads, until the standby is first given a primary.
const OWN_WAL: &[u8] = b"It has received no log.\n";
const BACKUP_LABEL: &str = "backup_label";
/// How long a replica may refuse the agent's login. Meanwhile it streams the WAL in which the primary has repaired the
/// role.
const LOGIN_TIME: Duration = Duration::from_secs(25);
const NEEDS_SUPERUSER: &str = "(pg_stat_file('PG_VERSION')).size > 0";
const PREPARED: &str = "max_prepared_transactions";

/// A standby does not run with lower values of these than its primary had. Each has its label in `pg_controldata`.
const LIMITS: [(&str, &str); 5] = [
    ("max_connections", "max_connections"),
    ("max_worker_processes", "max_worker_processes"),
    ("max_wal_senders", "max_wal_senders"),
    (PREPARED, "max_prepared_xacts"),
    ("max_locks_per_transaction", "max_locks_per_xact"),
];

pub type Limits = BTreeMap<&'static str, u64>;

impl Postgres {
    pub fn is_standby(&self) -> bool {
        self.data.join(STANDBY_SIGNAL).exists()
    }

    /// Whether this server wrote the end of its WAL. Such data may run as a primary for a moment, as any former primary
    /// may.
    fn has_own_wal(&self) -> bool {
        match fs::read(self.data.join(STANDBY_SIGNAL)) {
            Ok(content) => content == OWN_WAL,
            Err(_) => !self.data.join(BACKUP_LABEL).exists(),
        }
    }

    pub fn clear_own_wal_marker(&self) -> Result<()> {
        if self.is_standby() && self.has_own_wal() {
            write_durably(&self.data.join(STANDBY_SIGNAL), b"")?;
        }
        Ok(())
    }

    pub fn set_standby(&self, is_standby: bool) -> Result<()> {
        let signal = self.data.join(STANDBY_SIGNAL);
        match (self.is_standby(), is_standby) {
            (false, true) => write_durably(&signal, if self.has_own_wal() { OWN_WAL } else { &[] })?,
            (true, false) => fs::remove_file(signal)?,
            _ => {}
        }
        Ok(())
    }

    /// `mode` has the options that `postgres` accepts only as its first arguments.
    fn postgres(&self, mode: &[&str], file: &str) -> Command {
        let mut command = Command::new("postgres");
        command.args(mode).arg("-D").arg(&self.data).arg(format!("--config_file={}", self.run.join(file).display()));
        command
    }

    /// Has `postgres` read a setting from a configuration file. Fails with its reason if it would not start with that
    /// file.
    pub async fn read_setting(&self, file: &str, name: &str) -> Result<String> {
        // With `-C` as the first argument, `postgres` needs no lock on the data directory.
        let printed = output(&mut self.postgres(&["-C", name], file), TOOL_TIME).await?;
        let log_errors: Vec<&str> = printed.stderr.lines().filter_map(|line| Some(line.split_once(":  ")?.1)).collect();
        anyhow::ensure!(printed.status.success(), "{}", log_errors.join("; "));
        Ok(printed.stdout.trim().into())
    }

    /// What `pg_controldata` shows, by its labels.
    pub async fn control(&self) -> Result<BTreeMap<String, String>> {
        let mut command = Command::new("pg_controldata");
        let text = output(command.arg(&self.data).env("LC_ALL", "C"), TOOL_TIME).await?.checked()?;
        let fields = text.lines().filter_map(|line| line.split_once(':'));
        Ok(fields.map(|(label, value)| (label.into(), value.trim().into())).collect())
    }

    async fn chosen_limit(&self, name: &str) -> Result<u64> {
        let written = self.overrides().remove(name).or_else(|| self.settings.get().users.remove(name));
        match written.and_then(|value| unquoted(&value).parse().ok()) {
            Some(chosen) => Ok(chosen),
            None => Ok(self.read_setting("postgresql.conf", name).await?.parse()?),
        }
    }

    /// The primary's limits, as far as its WAL has been replayed.
    async fn required_limits(&self) -> Result<Limits> {
        let control = self.control().await?;
        let required = |label: &str| control.get(&format!("{label} setting"))?.parse::<u64>().ok();
        Ok(LIMITS.into_iter().filter_map(|(name, label)| Some((name, required(label)?))).collect())
    }

    /// The limits that the user has lowered, with the higher values that the WAL still requires.
    pub async fn raised_limits(&self) -> Result<Limits> {
        let mut raised = Limits::new();
        for (name, required) in self.required_limits().await? {
            if required > self.chosen_limit(name).await? {
                raised.insert(name, required);
            }
        }
        Ok(raised)
    }

    /// A standby pauses its replay until a restart when it finds that its primary has started with a higher limit.
    pub async fn is_paused_by_a_limit(&self) -> Result<bool> {
        if !self.session.is_true("pg_is_wal_replay_paused()").await? {
            return Ok(false);
        }
        for (name, required) in self.required_limits().await? {
            if self.session.is_true(&format!("current_setting('{name}')::bigint < {required}")).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The `max_prepared_transactions` that the server needs to start, if the user's is too low. Only after a shutdown
    /// does each prepared transaction have a file.
    async fn room_for_prepared(&self) -> Result<Option<u64>> {
        if self.data.join(BACKUP_LABEL).exists() {
            return Ok(self.raised_limits().await?.remove(PREPARED));
        }
        let count = fs::read_dir(self.data.join("pg_twophase"))?.count() as u64;
        Ok((count > 0 && count > self.chosen_limit(PREPARED).await?).then_some(count))
    }

    pub async fn server_command(&self, mode: &[&str], as_standby: bool) -> Command {
        // A bad setting is for the server to report.
        let raised = if as_standby { self.raised_limits().await.unwrap_or_default() } else { Limits::new() };
        let prepared = if as_standby { None } else { self.room_for_prepared().await.unwrap_or_default() };
        let mut command = self.postgres(mode, "postgresql.conf");
        command.args(FIXED.map(|setting| format!("--{setting}")));
        command.args(raised.iter().map(|(name, value)| format!("--{name}={value}")));
        command.args(prepared.map(|count| format!("--{PREPARED}={count}")));
        command.arg(format!("--hba_file={}", self.run.join("pg_hba.conf").display()));
        command.arg(format!("--unix_socket_directories={}", self.run.display()));
        self.raised.set(raised);
        command
    }

    /// Returns when the server answers. A server that is running is left as it is.
    pub async fn start(&self, as_standby: bool) -> Result<()> {
        self.start_with(as_standby, &[]).await
    }

    pub async fn start_with(&self, as_standby: bool, arguments: &[String]) -> Result<()> {
        let result = loop {
            self.spawn(as_standby, arguments).await?;
            let result = self.wait_until_answering().await;
            // The retry happens here, because a restore that started over would unpack the fatal setting again.
            if result.is_ok() || self.server.is_running() || !self.undo_fatal_overrides()? {
                break result;
            }
        };
        match result {
            Err(error) if error.is::<LockedOut>() && self.has_own_wal() => {
                self.server.stop(Signal::SIGINT, STOP_TIME).await;
                self.set_standby(false)?;
                self.repair_login().await?;
                self.spawn(as_standby, arguments).await?;
                self.wait_until_answering().await
            }
            result => result,
        }
    }

    async fn spawn(&self, as_standby: bool, arguments: &[String]) -> Result<()> {
        if self.server.is_running() {
            return Ok(());
        }
        self.server.kill().await;
        // The kubelet loosens the mode for fsGroup, and the PID in the lock file may be another process's by now.
        fs::set_permissions(&self.data, fs::Permissions::from_mode(0o700))?;
        let _ = fs::remove_file(self.data.join("postmaster.pid"));
        self.refuse_tablespaces(false)?;
        if as_standby {
            self.set_standby(true)?;
        }
        let settings = self.settings.with(|settings| {
            settings.accepts_clients = as_standby;
            settings.clone()
        });
        self.publish(&settings)?;
        let mut command = self.server_command(&[], as_standby).await;
        self.may_be_primary.set(!as_standby);
        self.needs_checkpoint.set(!as_standby);
        self.server.spawn(command.args(arguments))
    }

    async fn wait_until_answering(&self) -> Result<()> {
        let began = Instant::now();
        let attempt = || async {
            let log_errors = self.server.recent_errors();
            match self.session.is_true(NEEDS_SUPERUSER).await {
                Ok(_) => Ok(true),
                Err(error) if error.is::<LockedOut>() && (self.has_own_wal() || began.elapsed() > LOGIN_TIME) => {
                    Err(error)
                }
                Err(_) if log_errors.contains("has already been removed") => anyhow::bail!("{log_errors}"),
                Err(_) => Ok(false),
            }
        };
        self.server.wait_until_ready(attempt).await
    }

    /// Returns once the agent's own backend has the new settings. Any process that starts after that has them too.
    pub async fn reload(&self, change: impl FnOnce(&mut Settings)) -> Result<()> {
        self.settings.with(change);
        let mut sent: Option<Instant> = None;
        loop {
            let query = format!("SELECT current_setting('{STANDBY_NAMES}'), current_setting('{CONNECTION}')");
            let current = self.session.row(&query).await?;
            let settings = self.settings.get();
            let connection = settings.upstream.as_ref().map(|upstream| self.connection(upstream)).unwrap_or_default();
            let is_published = self.published.get().as_ref() == Some(&settings);
            if current == [settings.standby_names.clone(), connection] && is_published {
                return Ok(());
            }
            if !is_published || sent.is_none_or(|time| time.elapsed() > 10 * POLL_INTERVAL) {
                self.publish(&settings)?;
                sent = Some(Instant::now());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Writes the configuration files and signals the server, without waiting for it to read them.
    pub fn publish(&self, settings: &Settings) -> Result<()> {
        self.write_files(settings)?;
        self.server.signal(Signal::SIGHUP);
        self.published.set(Some(settings.clone()));
        Ok(())
    }

    /// Kills the server and empties the data directory.
    pub async fn clear(&self) -> Result<()> {
        self.server.kill().await;
        self.remove_slot_record()?;
        remove_folder(&self.data).await?;
        Ok(fs::create_dir_all(&self.data)?)
    }

    pub async fn initialize(&self) -> Result<()> {
        self.clear().await?;
        self.write_private("first-password", &self.context.require("POSTGRES_PASSWORD")?)?;
        let mut command = initdb().await;
        let password = self.run.join("first-password");
        command.args(["--data-checksums", "--auth=scram-sha-256", "--pwfile"]);
        let result = output(command.arg(&password).arg(&self.data), Duration::MAX).await;
        fs::remove_file(password)?;
        result?.checked().map(drop).context("initdb has failed")
    }

    pub async fn clone_or_rewind_from(&self, upstream: &Upstream, rewind: bool) -> Result<()> {
        let slot = self.fetch(upstream).await.ok().and_then(|state| state.slot_of(&self.context.pod().name));
        let users = self.settings.get().users;
        let settings = Settings { upstream: Some(upstream.clone()), slot, users, ..Default::default() };
        // Another application_name keeps the tool from counting as the standby, and it gets the default timeouts.
        let source = format!("{} application_name=ashlar-copy options=''", self.connection(upstream));
        let mut command = Command::new(if rewind { "pg_rewind" } else { "pg_basebackup" });
        if rewind {
            self.server.stop(Signal::SIGINT, STOP_TIME).await;
            self.remove_slot_record()?;
            command.args(["--no-ensure-shutdown", "--source-server", &source, "--target-pgdata"]);
        } else {
            self.clear().await?;
            // The slot goes on retaining the WAL while the clone replays it.
            command.args(settings.slot.iter().map(|slot| format!("--slot={slot}")));
            command.args(["--checkpoint=fast", "--no-manifest", "--no-password", "--dbname", &source, "--pgdata"]);
        }
        self.write_files(&settings)?;
        self.settings.set(settings);
        output(command.arg(&self.data), Duration::MAX).await?.checked().context("it cannot copy the primary's data")?;
        self.start(true).await?;
        // The replica may be promoted before its first maintenance, which also reports any failure of this.
        let _ = self.sync_with_primary().await;
        Ok(())
    }
}
