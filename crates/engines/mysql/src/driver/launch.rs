//! Creates, clones and starts the server.

use std::{fs, os::unix::fs::OpenOptionsExt, time::Duration};

use anyhow::Result;
use ashlar_agent::output;
use ashlar_engine_kit::driver::remove_folder;
use ashlar_engine_replication::driver::{Upstream, access, ask, certificates};
use tokio::process::Command;

use super::{
    MySql, REFUSED_ENGINE, VOLUME, log_error,
    logins::{self, NO_POLICY, REPLICA_LOGIN},
    session::{ADDRESS, PORT, USER, error_code, is_access_denied, literal},
    settings,
    standbys::Question,
};

pub const RUN_FOLDER: &str = "/var/run/mysqld";
/// The clone is complete, and the server has no supervisor that it knows of to restart it.
const CANNOT_RESTART: u16 = 3707;
/// A new data directory has no named time zones, and a server does not start with one that it lacks.
const WITHOUT_ZONES: &str = "--default-time-zone=+00:00";
const SHUTDOWN_TIME: Duration = Duration::from_secs(30);

/// The settings that keep acknowledged commits. The semi-synchronous timeout is thirty years, so a commit never gives
/// up waiting.
pub const DURABLE: [(&str, &str); 6] = [
    ("sync_binlog", "1"),
    ("sync_relay_log", "1"),
    ("innodb_flush_log_at_trx_commit", "1"),
    ("rpl_semi_sync_source_timeout", "1000000000000"),
    ("rpl_semi_sync_source_wait_no_replica", "1"),
    ("rpl_semi_sync_source_wait_for_replica_count", "1"),
];

const FIXED: [&str; 25] = [
    "--port=3306",
    "--mysqlx=OFF",
    "--skip-name-resolve",
    "--create-admin-listener-thread",
    "--persisted-globals-load=OFF",
    "--plugin-load-add=semisync_source.so;semisync_replica.so;mysql_clone.so",
    "--rpl-semi-sync-source=FORCE_PLUS_PERMANENT",
    "--rpl-semi-sync-replica=FORCE_PLUS_PERMANENT",
    // A dump of all databases may list the plugins under their old names, and the server does not start with both.
    "--loose-rpl-semi-sync-master=OFF",
    "--loose-rpl-semi-sync-slave=OFF",
    "--clone=FORCE_PLUS_PERMANENT",
    "--rpl-semi-sync-source-wait-point=AFTER_SYNC",
    "--rpl-semi-sync-source-enabled=OFF",
    "--rpl-semi-sync-replica-enabled=OFF",
    "--read-only=ON",
    "--gtid-mode=ON",
    "--enforce-gtid-consistency=ON",
    "--log-replica-updates=ON",
    // A former primary that starts again from a backup needs what it once wrote itself.
    "--replicate-same-server-id=ON",
    "--replica-preserve-commit-order=ON",
    "--skip-replica-start=ON",
    // Relay log recovery would discard what was acknowledged and not applied yet.
    "--relay-log-recovery=OFF",
    "--replica-net-timeout=4",
    "--binlog-error-action=ABORT_SERVER",
    "--binlog-expire-logs-auto-purge=OFF",
];

impl MySql {
    pub fn write_private(&self, name: &str, text: &str) -> Result<String> {
        let path = self.run.join(name);
        let mut file = fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
        std::io::Write::write_all(&mut file, text.as_bytes())?;
        Ok(path.to_string_lossy().into_owned())
    }

    fn mysqld(&self) -> Result<Command> {
        let file = self.write_private("my.cnf", &self.options_file()?)?;
        // The pod would be evicted if a large sort filled its /tmp.
        let scratch = self.context.path(VOLUME).join("tmp");
        let _ = fs::remove_dir_all(&scratch);
        fs::create_dir_all(&scratch)?;
        let mut command = Command::new("mysqld");
        command.arg(format!("--defaults-file={file}")).arg(format!("--datadir={}", self.data.display()));
        command.arg(format!("--tmpdir={}", scratch.display()));
        command.args(
            ["socket=mysqld.sock", "pid-file=mysqld.pid"]
                .map(|option| format!("--{}", option.replace('=', &format!("={}/", self.run.display())))),
        );
        Ok(command)
    }

    /// Returns when the server answers. A new process is read-only and not replicating, and a running one is left as it
    /// is.
    pub async fn start(&self) -> Result<()> {
        // In a rolling restart the primary may still accept a storage engine that a replica already refuses.
        if self.server.has_answered()
            && !self.may_be_writable.get()
            && self.replica_status().await.is_ok_and(|replica| &replica["Last_SQL_Errno"] == REFUSED_ENGINE)
        {
            tracing::warn!(
                "the primary has made a table that this server refuses, so it starts again and refuses none"
            );
            self.allows_any_engine.set(true);
            self.server.stop(ashlar_agent::Signal::SIGTERM, SHUTDOWN_TIME).await;
        }
        let overrides: &[&str] = if self.allows_any_engine.get() { &["--disabled-storage-engines="] } else { &[] };
        self.start_on("*", overrides).await
    }

    pub async fn start_on(&self, clients_address: &str, overrides: &[&str]) -> Result<()> {
        // The last way to get the agent's login back, when none of its connections is left.
        if self.server.has_answered() && self.probe.run("DO 0").await.is_err_and(|error| is_access_denied(&error)) {
            tracing::warn!("the server no longer lets the agent in, and is started again");
            self.server.kill().await;
        }
        if !self.server.is_running() {
            let mut command = self.mysqld()?;
            let agent = format!("{USER}@'{ADDRESS}'");
            // The init file runs before any client is let in.
            let first = format!(
                "SET sql_log_bin = 0;\nSET GLOBAL super_read_only = OFF;\nDROP USER IF EXISTS {agent};\nCREATE USER {agent} IDENTIFIED BY '{}' {NO_POLICY};\n\
                 GRANT ALL ON *.* TO {agent} WITH GRANT OPTION;\nSET GLOBAL super_read_only = ON;\n",
                self.password
            );
            command.arg(format!("--init-file={}", self.write_private("first.sql", &first)?));
            fs::create_dir_all(&self.logs)?;
            let _ = fs::remove_file(self.run.join("mysqld.sock.lock"));
            command.args(FIXED).args(DURABLE.map(|(name, value)| format!("--{name}={value}")));
            command.args([
                format!("--bind-address={clients_address}"),
                format!("--admin-address={ADDRESS}"),
                format!("--admin-port={PORT}"),
                format!("--server-id={}", self.server_id()),
            ]);
            command.args(
                ["log-bin=mysql-bin", "relay-log=relay-bin"]
                    .map(|option| format!("--{}", option.replace('=', &format!("={}/", self.logs.display())))),
            );
            if let Some(files) = certificates(&self.context) {
                let given = [("ssl-ca", files.authorities), ("ssl-cert", files.certificate), ("ssl-key", files.key)];
                command.args(
                    given
                        .iter()
                        .filter(|(_, file)| file.exists())
                        .map(|(name, file)| format!("--{name}={}", file.display())),
                );
            }
            self.reset_process_state();
            self.enforces_tls.set(access(&self.context).requires_tls);
            command.args(self.enforces_tls.get().then_some("--require-secure-transport=ON"));
            self.server.spawn(command.args(overrides))?;
        }
        self.server.wait_until_ready(|| async { Ok(self.probe.run("DO 0").await.is_ok()) }).await?;
        if self.settings.with(|settings| settings.is_empty()) {
            self.remember_own_login().await?;
            self.settings.set(settings::read(&self.probe).await?);
        }
        Ok(())
    }

    /// The ID must differ between replicas, and from those of servers that users attach.
    fn server_id(&self) -> u32 {
        let pod = self.context.pod();
        let digest = <sha2::Sha256 as sha2::Digest>::digest(format!("{}/{}", pod.namespace, pod.name));
        u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]]) | 1 << 31
    }

    pub async fn initialize(&self, overrides: &[&str]) -> Result<()> {
        self.server.kill().await;
        self.has_usable_files.set(false);
        remove_folder(&self.data).await?;
        remove_folder(&self.logs).await?;
        let printed =
            output(self.mysqld()?.args(["--initialize-insecure", "--skip-log-bin", WITHOUT_ZONES]), Duration::MAX)
                .await?;
        if !printed.status.success() {
            self.server.failed_starts.with(|count| *count += 1);
            let log_errors = Vec::from_iter(printed.stderr.lines().filter_map(log_error).take(3));
            anyhow::bail!("mysqld cannot create its data directory: {}", log_errors.join("; "));
        }
        self.start_on("*", overrides).await?;
        self.has_usable_files.set(true);
        Ok(())
    }

    /// Makes the first transactions, by whose GTIDs the replicas of this database recognise each other.
    pub async fn create_database(&self) -> Result<()> {
        let has_zone = self.options()?.get("default_time_zone").is_some();
        self.initialize(if has_zone { &[WITHOUT_ZONES] } else { &[] }).await?;
        let password = literal(&self.context.require("MYSQL_ROOT_PASSWORD")?);
        let statements = format!(
            "SET GLOBAL super_read_only = OFF; SET sql_log_bin = 1; ALTER USER root@localhost IDENTIFIED BY {password}; \
             CREATE USER root IDENTIFIED BY {password}; GRANT ALL ON *.* TO root WITH GRANT OPTION"
        );
        self.control.another().run(&statements).await?;
        self.load_zones(false).await?;
        self.control.run("SET GLOBAL super_read_only = ON").await?;
        if has_zone {
            self.server.stop(ashlar_agent::Signal::SIGTERM, SHUTDOWN_TIME).await;
        }
        Ok(())
    }

    pub async fn clone_from(&self, upstream: &Upstream) -> Result<()> {
        // CLONE needs a running server, whose files cannot be trusted after a failed attempt.
        // A prepared XA transaction outlives a restart, and a clone would wait for ever to drop the tables that it locks.
        let is_usable = self.has_usable_files.set(false) && self.server.is_running();
        if is_usable && self.probe.rows("XA RECOVER").await.is_ok_and(|prepared| prepared.is_empty()) {
            // The server must be writable to clone, so it listens on loopback: a node with stale Service rules may
            // still send it clients.
            self.server.kill().await;
            self.start_on(ADDRESS, &[WITHOUT_ZONES, "--event-scheduler=OFF"]).await?;
        } else {
            // A new data directory has no login for other hosts.
            self.initialize(&[WITHOUT_ZONES]).await?;
        }
        self.has_usable_files.set(false);
        let host =
            if upstream.address.contains(':') { format!("[{}]", upstream.address) } else { upstream.address.clone() };
        let statements = format!(
            "STOP REPLICA IO_THREAD; SET GLOBAL super_read_only = OFF, GLOBAL clone_valid_donor_list = {}, GLOBAL clone_ssl_ca = {}; \
             CLONE INSTANCE FROM {REPLICA_LOGIN}@{}:3306 IDENTIFIED BY {} REQUIRE SSL",
            literal(&format!("{host}:3306")),
            self.authorities(upstream).map_or("DEFAULT".into(), |file| literal(&file)),
            literal(&host),
            literal(&logins::derive_password(&upstream.password)),
        );
        // An older agent does not know the question, and takes no physical backups either.
        let _ = ask::<()>(&self.context, &upstream.address, &Question::AllowClone).await;
        self.may_be_writable.set(true);
        if let Err(error) = self.control.another().run(&statements).await
            && error_code(&error) != Some(CANNOT_RESTART)
        {
            return Err(error.context("it cannot clone the primary"));
        }
        self.server.stop(ashlar_agent::Signal::SIGTERM, SHUTDOWN_TIME).await;
        remove_folder(&self.logs).await?;
        // Under its old UUID the server could give a new transaction the GTID of one that was just discarded.
        fs::remove_file(self.data.join("auto.cnf"))?;
        self.allows_any_engine.set(false);
        self.start().await?;
        self.control.run("RESET REPLICA ALL").await
    }

    pub fn authorities(&self, upstream: &Upstream) -> Option<String> {
        let file = certificates(&self.context).filter(|_| upstream.verifies)?.authorities;
        file.exists().then(|| file.to_string_lossy().into_owned())
    }
}
