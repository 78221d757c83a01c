//! The server process in this pod: its settings, its start and its stop.

use std::{
    fmt::Write as _,
    net::SocketAddr,
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::Context as _;
use ashlar_agent::{Context, Process};
use ashlar_engine_kit::driver::{CertificateWatch, Certificates, keep_declarations, remove_folder};
use ashlar_protocol::Waiting;
use tokio::{io::AsyncWriteExt, process::Command, time::Instant};

use super::{
    Flavor, Shared,
    account::Account,
    address::{Advertised, Ports},
    config::Config,
    connection::Connection,
    info::{self, Info},
    memory::{Fit, Memory},
    port,
    replica::{Progress, State},
    report::Reported,
    sentinel,
    users::{Address, REVISIONS_USER, UserStore},
    volume, waiting,
};

/// The period of every loop in the drivers.
pub const TICK: Duration = Duration::from_secs(1);

/// The interval for polling something that is about to happen.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// This and `SHUTDOWN_TIMEOUT` together fit in the pod's grace period of 60 s.
const PRE_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(15);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(40);

/// Where the official image of Redis 8 keeps JSON, search and its other bundled data types.
const MODULES: &str = "/usr/local/lib/redis/modules";

/// The engine's default hard limit for a replica's output buffer.
const REPLICA_BUFFER_BYTES: u64 = 256 << 20;

/// Why the driver restarts a running server.
#[derive(Clone, Copy, PartialEq)]
pub enum Restart {
    /// The server refuses the driver. A restart restores the driver's ACL user and frees the connections.
    LockedOut,
    /// The replica may have accepted writes, so it needs a full sync.
    Diverged,
}

/// The `redis-server` process and what the three drivers share about it.
pub struct Server {
    pub context: Context,
    pub account: Arc<Account>,
    pub connection: Connection,
    pub listening: Ports,
    pub certificates: Option<Certificates>,
    /// The certificate that the server has loaded.
    loaded: CertificateWatch,
    pub flavor: Flavor,
    standard: Ports,
    announced: Shared<Option<(Advertised, SocketAddr)>>,
    pub config: tokio::sync::Mutex<Config>,
    /// The settings that a client has changed with `CONFIG SET`, and that are not reverted.
    pub overridden: Shared<Vec<String>>,
    pub users: UserStore,
    pub progress: Shared<Progress>,
    memory: Shared<Memory>,
    /// The damaged or missing file that keeps the server from starting.
    pub damage: Shared<Option<&'static str>>,
    has_loaded: Shared<bool>,
    pub reported: Reported,
}

impl Server {
    pub fn new(context: Context, flavor: Flavor, standard_port: u16) -> anyhow::Result<Self> {
        let standard = Ports { client: standard_port, bus: standard_port + 10_000 };
        let listening = Ports {
            client: port(&context, "REDIS_HOST_NETWORK_PORT", standard.client),
            bus: port(&context, "REDIS_HOST_NETWORK_BUS_PORT", standard.bus),
        };
        let account = Arc::new(Account::new(&context, "REDIS_DEFAULT_PASSWORD")?);
        Ok(Self {
            connection: Connection::new(&context.pod().ip, listening.client, &account),
            certificates: Certificates::find(&context),
            loaded: CertificateWatch::default(),
            users: UserStore::read(&context),
            memory: Shared::new(Memory::read(&context)),
            context,
            account,
            listening,
            flavor,
            standard,
            announced: Shared::default(),
            config: Default::default(),
            overridden: Shared::default(),
            progress: Shared::default(),
            damage: Shared::default(),
            has_loaded: Shared::default(),
            reported: Reported::default(),
        })
    }

    pub fn is_sentinel(&self) -> bool {
        self.standard.client == sentinel::PORT
    }

    /// Waits for a password and an address, then runs `preparation`. None if the pod is asked to stop first.
    pub async fn before_start<T>(&self, preparation: impl Future<Output = T>) -> Option<T> {
        let prepared = async {
            while let Err(reason) = self.prerequisites().await {
                self.context.set_waiting(Some(reason));
                tokio::time::sleep(TICK).await;
            }
            preparation.await
        };
        tokio::select! {
            value = prepared => Some(value),
            () = self.context.stopping() => None,
        }
    }

    async fn prerequisites(&self) -> Result<(), Waiting> {
        if self.account.desired().is_none() {
            return Err(waiting("the password of account default is empty", "Put a password in its Secret."));
        }
        let desired = self.advertised();
        let address = desired.resolve().await;
        let address = address.map_err(|error| waiting(error.to_string(), "Check this pod's LoadBalancer Service."))?;
        self.announced.set(Some((desired, address)));
        Ok(())
    }

    pub fn advertised(&self) -> Advertised {
        Advertised::desired(&self.context, self.listening, self.standard)
    }

    /// The client address and the bus port that the server announces.
    pub fn announced(&self) -> anyhow::Result<(SocketAddr, u16)> {
        let (advertised, address) = self.announced.get().context("this pod's address is not known yet")?;
        Ok((address, advertised.ports.bus))
    }

    /// Calls `announce` with the new address and bus port when this pod's Services have changed.
    pub async fn update_announced_address<F>(&self, announce: impl FnOnce(SocketAddr, u16) -> F) -> anyhow::Result<()>
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let desired = self.advertised();
        if self.announced.get().is_none_or(|(announced, _)| announced != desired) {
            let address = desired.resolve().await?;
            announce(address, desired.ports.bus).await?;
            tracing::info!("announcing {address}");
            self.announced.set(Some((desired, address)));
        }
        Ok(())
    }

    /// Reloads a changed certificate. Setting the same path rereads all three files, and keeps connections open.
    pub async fn reload_certificate(&self) -> anyhow::Result<()> {
        let Some(certificates) = &self.certificates else { return Ok(()) };
        let reload = async {
            self.set("tls-cert-file", &certificates.certificate.to_string_lossy()).await?;
            tracing::info!("the server has a new certificate");
            Ok(())
        };
        self.loaded.reload_if_changed(Some(certificates), reload).await
    }

    /// Adds the port, TLS and the system users to `settings`, and returns their password.
    pub fn add_access(&self, settings: &mut Settings) -> anyhow::Result<String> {
        let password = self.account.desired().context("the password of account default is empty")?;
        self.account.start_with(&password);
        let port = self.listening.client.to_string();
        settings.add(&["port", if self.certificates.is_some() { "0" } else { &port }]);
        if let Some(certificates) = &self.certificates {
            self.loaded.mark_loaded(certificates)?;
            settings.add(&["tls-port", &port]);
            settings.add_path("tls-ca-cert-file", &certificates.authorities);
            settings.add_path("tls-cert-file", &certificates.certificate);
            settings.add_path("tls-key-file", &certificates.key);
            settings.add(&["tls-auth-clients", "no"]);
            settings.add(&["tls-replication", "yes"]);
        }
        settings.add(&["requirepass", &password]);
        settings.add(&["user", &self.account.user, "on", &format!(">{password}"), "~*", "&*", "+@all"]);
        settings.add(&["user", REVISIONS_USER, "off"]);
        Ok(password)
    }

    /// The settings of a server that holds data. Later lines win, so the template can override the sizes only.
    pub async fn data_settings(&self) -> anyhow::Result<Settings> {
        let mut settings = Settings::default();
        if let Some(limit) = self.context.var("REDIS_MEMORY_LIMIT").and_then(|bytes| bytes.parse::<u64>().ok()) {
            // The rest is for buffers, for pages copied while a fork writes to disk, and for the agent.
            settings.add(&["maxmemory", &(limit / 4 * 3).to_string()]);
            // The writes made during a full sync must fit in this buffer, or the sync restarts for ever.
            let buffer = (limit / 8).to_string();
            if limit / 8 > REPLICA_BUFFER_BYTES {
                settings.add(&["client-output-buffer-limit", "replica", &buffer, &buffer, "60"]);
            }
        }
        let modules = std::fs::read_dir(self.context.path(MODULES)).into_iter().flatten().flatten();
        let mut modules: Vec<_> = modules.map(|entry| entry.path()).collect();
        modules.sort();
        for module in modules.iter().filter(|path| path.extension().is_some_and(|extension| extension == "so")) {
            settings.add_path("loadmodule", module);
        }
        let file = self.context.path(&format!("/etc/conf/{}.conf", self.flavor.name()));
        settings.add_path("include", &file);
        let text = std::fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
        *self.config.lock().await = Config::start(&String::from_utf8_lossy(&text), &mut settings);
        settings.add_path("dir", &self.context.path("/data"));
        settings.add(&["daemonize", "no"]);
        let password = self.add_access(&mut settings)?;
        settings.add(&["masteruser", &self.account.user]);
        settings.add(&["masterauth", &password]);
        Ok(settings)
    }

    pub fn command(&self) -> Command {
        Command::new(format!("{}-server", self.flavor.name()))
    }

    /// Starts the server. The settings go through a pipe, so the password is on no disk and in no command line.
    pub async fn start(&self, settings: &Settings) -> anyhow::Result<Process> {
        let mut process = Process::spawn(self.command().arg("-").stdin(Stdio::piped()))?;
        let mut input = process.stdin.take().context("the server has no input")?;
        input.write_all(settings.text().as_bytes()).await.context("cannot hand the server its settings")?;
        Ok(process)
    }

    /// Runs `control_loops` until the server exits or the pod must stop, in which case `before_shutdown` runs first.
    ///
    /// `group` lists the servers that share their ACL users. Returns None if the server is to be started again.
    pub async fn supervise(
        &self,
        process: &Process,
        group: impl Fn() -> Vec<Address>,
        control_loops: impl Future,
        before_shutdown: impl Future,
    ) -> Option<ExitStatus> {
        self.context.set_waiting(Some(waiting("the server is starting", "If this lasts, read the pod's log.")));
        self.users.reset_applied().await;
        let answering = async {
            while self.connection.run("INFO").await.is_err() {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
            let peers = self.load_users(group()).await;
            tokio::join!(control_loops, self.poll_peer_users(peers, group), keep_declarations(&self.context, self));
        };
        let stopped = async {
            self.context.stopping().await;
            let leaving = async {
                before_shutdown.await;
                let _ = self.sync_users().await;
                self.users.await_propagation().await;
            };
            let _ = tokio::time::timeout(PRE_SHUTDOWN_TIMEOUT, leaving).await;
        };
        let restart = tokio::select! {
            _ = process.wait() => None,
            () = answering => None,
            () = stopped => None,
            restart = self.maintain() => Some(restart),
        };
        self.report(None, false, Some(waiting("the server has stopped", "If this lasts, read the pod's log.")));
        let status = process.terminate(SHUTDOWN_TIMEOUT).await;
        self.progress.set(Progress::default());
        self.memory.with(|memory| memory.fit = Fit::Unknown);
        let starts_again = tokio::select! {
            biased;
            () = self.context.stopping() => false,
            starts_again = self.prepare_restart(restart, status) => starts_again,
        };
        (!starts_again).then_some(status)
    }

    /// Returns whether the driver should start the server again, rather than exit.
    async fn prepare_restart(&self, restart: Option<Restart>, status: ExitStatus) -> bool {
        let has_loaded = self.has_loaded.set(false);
        match restart {
            Some(Restart::LockedOut) => tracing::warn!("starting the server again, since it turns its agent away"),
            Some(Restart::Diverged) => {
                tracing::warn!("starting the server again for a new copy, since replica-read-only was off");
                // With a snapshot, the replica would do a partial resync and keep its own writes.
                let _ = std::fs::remove_file(self.context.path(volume::SNAPSHOT));
            }
            // SIGKILL comes from the kernel or a person, so the server's files are not the cause.
            None if has_loaded || self.is_sentinel() || status.success() || status.signal() == Some(9) => return false,
            None => {
                let damage = self.find_damage().await;
                self.damage.set(damage);
                return damage.is_some();
            }
        }
        true
    }

    /// True until the server has been seen to have loaded its files.
    pub fn may_be_loading(&self) -> bool {
        !self.is_sentinel() && !self.has_loaded.get()
    }

    pub fn state(&self) -> State {
        self.progress.get().state
    }

    pub fn fit(&self) -> Fit {
        self.memory.with(|memory| memory.fit)
    }

    /// Updates the replication and memory state from `info`, and applies the overrides before any role is reported.
    pub async fn update_state(&self, info: &Info) -> anyhow::Result<()> {
        self.progress.with(|progress| progress.observe(info, Instant::now()));
        // The ACL rules of `default` are applied only once the AOF has been replayed.
        if !info.loading
            && !self.has_loaded.set(true)
            && let Err(error) = self.sync_users().await
        {
            self.log_error(&error);
        }
        if self.state() == State::Behind {
            self.memory.with(|memory| memory.fit = Fit::Unknown);
        } else if !info.loading {
            if let Err(error) = self.memory.with(|memory| memory.observe(info)) {
                self.log_error(&error);
            }
            let damaged = self.context.path(volume::DAMAGED_FOLDER);
            if info.can_be_promoted() && damaged.exists() {
                tokio::spawn(async move { remove_folder(&damaged).await });
            }
        }
        self.apply_overrides().await
    }

    pub async fn info(&self) -> anyhow::Result<Info> {
        Ok(Info::parse(&self.connection.ask::<String>(&info::COMMAND).await?))
    }
}

/// Lines of a configuration file. Values are escaped, so a password stays one word whatever it holds.
#[derive(Default)]
pub struct Settings(String);

impl Settings {
    pub fn add(&mut self, words: &[&str]) {
        for word in words {
            self.0.push('"');
            for byte in word.bytes() {
                if byte.is_ascii_alphanumeric() || b"-./:".contains(&byte) {
                    self.0.push(char::from(byte));
                } else {
                    let _ = write!(self.0, "\\x{byte:02x}");
                }
            }
            self.0.push_str("\" ");
        }
        self.0.push('\n');
    }

    pub fn add_path(&mut self, name: &str, path: &Path) {
        self.add(&[name, &path.to_string_lossy()]);
    }

    pub fn text(&self) -> &str {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_cannot_end_its_word_or_its_line() {
        let mut settings = Settings::default();
        settings.add(&["requirepass", "a\" b\n\\é"]);
        assert_eq!(settings.text(), "\"requirepass\" \"a\\x22\\x20b\\x0a\\x5c\\xc3\\xa9\" \n");
    }
}
