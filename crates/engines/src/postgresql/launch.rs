//! Creating, copying, starting and reloading.

use std::{collections::BTreeMap, fs, os::unix::fs::PermissionsExt, time::Duration};

use anyhow::{Context as _, Result};
use ashlar_agent::{Signal, output};
use tokio::{
    process::Command,
    time::{Instant, sleep},
};

use super::{
    Postgres, STOP_TIME,
    settings::{CONNECTION, FIXED, STANDBY_NAMES, Settings},
};
use crate::failover::{GLANCE, Upstream, discard, write_durably};

const TOOL_TIME: Duration = Duration::from_secs(60);
const STANDBY_SIGNAL: &str = "standby.signal";

/// A standby does not run with less of these than its primary had. Each with its name in `pg_controldata`.
const LIMITS: [(&str, &str); 5] = [
    ("max_connections", "max_connections"),
    ("max_worker_processes", "max_worker_processes"),
    ("max_wal_senders", "max_wal_senders"),
    ("max_prepared_transactions", "max_prepared_xacts"),
    ("max_locks_per_transaction", "max_locks_per_xact"),
];

pub type Limits = BTreeMap<&'static str, u64>;

impl Postgres {
    pub fn is_standby(&self) -> bool {
        self.data.join(STANDBY_SIGNAL).exists()
    }

    fn postgres(&self, file: &str) -> Command {
        let mut command = Command::new("postgres");
        command.arg("-D").arg(&self.data).arg(format!("--config_file={}", self.run.join(file).display()));
        command
    }

    /// The server's own reading of a file, which fails with its reason if it would not start.
    pub async fn read_setting(&self, file: &str, name: &str) -> Result<String> {
        let mut command = Command::new("postgres");
        // As the first argument it needs no lock on the data.
        command.args(["-C", name]).args(self.postgres(file).as_std().get_args());
        let printed = output(&mut command, TOOL_TIME).await?;
        let complaints: Vec<&str> = printed.stderr.lines().filter_map(|line| Some(line.split_once(":  ")?.1)).collect();
        anyhow::ensure!(printed.status.success(), "{}", complaints.join("; "));
        Ok(printed.stdout.trim().into())
    }

    /// The limits that the user has lowered and the data still demands.
    pub async fn raised_limits(&self) -> Result<Limits> {
        let mut command = Command::new("pg_controldata");
        let control = output(command.arg(&self.data).env("LC_ALL", "C"), TOOL_TIME).await?.checked()?;
        let (users, mut raised) = (self.settings.get().users, Limits::new());
        for (name, label) in LIMITS {
            let demanded =
                control.lines().find_map(|line| line.strip_prefix(label)?.split(':').nth(1)?.trim().parse().ok());
            let chosen = match users.get(name).and_then(|value| value.trim_matches('\'').parse().ok()) {
                Some(chosen) => chosen,
                None => self.read_setting("postgresql.conf", name).await?.parse()?,
            };
            raised.extend(demanded.filter(|demanded| *demanded > chosen).map(|demanded| (name, demanded)));
        }
        Ok(raised)
    }

    /// Returns when it answers. One that is running is left as it is.
    pub async fn start(&self, as_standby: bool) -> Result<()> {
        self.start_with(as_standby, &[]).await
    }

    pub async fn start_with(&self, as_standby: bool, overrides: &[String]) -> Result<()> {
        if !self.server.is_running() {
            self.server.kill().await;
            // The kubelet loosens the mode for fsGroup, and the process id may be another's by now.
            fs::set_permissions(&self.data, fs::Permissions::from_mode(0o700))?;
            let _ = fs::remove_file(self.data.join("postmaster.pid"));
            if as_standby && !self.is_standby() {
                write_durably(&self.data.join(STANDBY_SIGNAL), b"")?;
            }
            let settings = self.settings.with(|settings| {
                settings.is_open = as_standby;
                settings.clone()
            });
            self.publish(&settings)?;
            // A bad setting is for the server to report.
            let raised = if as_standby { self.raised_limits().await.unwrap_or_default() } else { Limits::new() };
            let mut command = self.postgres("postgresql.conf");
            command
                .args(FIXED.map(|it| format!("--{it}")))
                .args(raised.iter().map(|(name, it)| format!("--{name}={it}")));
            command.arg(format!("--hba_file={}", self.run.join("pg_hba.conf").display()));
            command.arg(format!("--unix_socket_directories={}", self.run.display())).args(overrides);
            self.raised.set(raised);
            self.may_be_primary.set(!as_standby);
            self.needs_checkpoint.set(!as_standby);
            self.server.spawn(&mut command)?;
        }
        let attempt = || async {
            let complaints = self.server.complaints();
            anyhow::ensure!(
                !complaints.contains("has already been removed") || self.session.holds("true").await.is_ok(),
                "{complaints}"
            );
            Ok(self.session.holds("true").await.is_ok())
        };
        self.server.until_it_answers(attempt).await
    }

    /// Returns once the agent's own backend has the new settings. Whichever process starts after that has them too.
    pub async fn reload(&self, change: impl FnOnce(&mut Settings)) -> Result<()> {
        self.settings.with(change);
        let mut sent: Option<Instant> = None;
        loop {
            let query = format!("SELECT current_setting('{STANDBY_NAMES}'), current_setting('{CONNECTION}')");
            let (held, settings) = (self.session.row(&query).await?, self.settings.get());
            let connection = settings.upstream.as_ref().map(|upstream| self.connection(upstream)).unwrap_or_default();
            let is_published = self.published.get().as_ref() == Some(&settings);
            if held == [settings.standby_names.clone(), connection] && is_published {
                return Ok(());
            }
            if !is_published || sent.is_none_or(|time| time.elapsed() > 10 * GLANCE) {
                self.publish(&settings)?;
                sent = Some(Instant::now());
            }
            sleep(GLANCE).await;
        }
    }

    pub fn publish(&self, settings: &Settings) -> Result<()> {
        self.write_files(settings)?;
        self.server.signal(Signal::SIGHUP);
        self.published.set(Some(settings.clone()));
        Ok(())
    }

    pub async fn clear(&self) -> Result<()> {
        self.server.kill().await;
        discard(&self.data).await?;
        Ok(fs::create_dir_all(&self.data)?)
    }

    pub async fn initialize(&self) -> Result<()> {
        self.clear().await?;
        self.write_private("first-password", &self.context.require("POSTGRES_PASSWORD")?)?;
        let (mut command, password) = (Command::new("initdb"), self.run.join("first-password"));
        command.args([
            "--username=postgres",
            "--encoding=UTF8",
            "--data-checksums",
            "--auth=scram-sha-256",
            "--pwfile",
        ]);
        let result = output(command.arg(&password).arg(&self.data), Duration::MAX).await;
        fs::remove_file(password)?;
        result?.checked().map(drop).context("initdb has failed")
    }

    pub async fn copy_from(&self, upstream: &Upstream, rewinds: bool) -> Result<()> {
        let settings =
            Settings { upstream: Some(upstream.clone()), users: self.settings.get().users, ..Default::default() };
        // Under another name, so that it is not taken for the standby, and with the usual patience.
        let source = format!("{} application_name=ashlar-copy options=''", self.connection(upstream));
        let mut command = Command::new(if rewinds { "pg_rewind" } else { "pg_basebackup" });
        if rewinds {
            self.server.stop(Signal::SIGINT, STOP_TIME).await;
            command.args(["--no-ensure-shutdown", "--source-server", &source, "--target-pgdata"]);
        } else {
            self.clear().await?;
            command.args(["--checkpoint=fast", "--no-manifest", "--no-password", "--dbname", &source, "--pgdata"]);
        }
        self.write_files(&settings)?;
        self.settings.set(settings);
        output(command.arg(&self.data), Duration::MAX).await?.checked().context("it cannot copy the primary's data")?;
        self.start(true).await
    }
}
