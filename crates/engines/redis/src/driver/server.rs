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
use ashlar_engine_kit::driver::{CertificateWatch, Certificates, remove_folder};
use ashlar_protocol::Waiting;
use tokio::{io::AsyncWriteExt, process::Command, time::Instant};

use super::{
    Flavor, Shared,
    account::Account,
    address::{Advertised, Ports},
    config::Config,
    info::{self, Info},
    link::Link,
    memory::{Fit, Memory},
    port,
    replica::{Progress, State},
    report::Reported,
    sentinel,
    users::{Address, Keeper, REVISIONS_USER},
    volume, waiting,
};

/// The period of every loop in the drivers.
pub const TICK: Duration = Duration::from_secs(1);

/// The pause between looks at something that should happen any moment.
pub const MOMENT: Duration = Duration::from_millis(50);

/// Together these fit in the pod's grace period of 60 s.
const FAREWELL_TIME: Duration = Duration::from_secs(15);
const SHUTDOWN_TIME: Duration = Duration::from_secs(40);

/// Where the official image of Redis 8 keeps JSON, search and its other bundled data types.
const MODULES: &str = "/usr/local/lib/redis/modules";

/// The engine's own limit for what a primary buffers for one replica.
const REPLICA_BUFFER_BYTES: u64 = 256 << 20;

/// Why the driver starts a running server again.
#[derive(Clone, Copy, PartialEq)]
pub enum Restart {
    /// The start gives the driver its login back, and frees the connections.
    ShutOut,
    /// A replica that has taken writes gets a whole new copy.
    Diverged,
}

pub struct Server {
    pub context: Context,
    pub account: Arc<Account>,
    pub link: Link,
    pub listening: Ports,
    pub certificates: Option<Certificates>,
    /// The certificate that the server has read.
    loaded: CertificateWatch,
    pub flavor: Flavor,
    standard: Ports,
    announced: Shared<Option<(Advertised, SocketAddr)>>,
    pub config: tokio::sync::Mutex<Config>,
    /// The settings that `CONFIG SET` has changed, and that are not set back.
    pub overridden: Shared<Vec<String>>,
    pub users: Keeper,
    pub progress: Shared<Progress>,
    memory: Shared<Memory>,
    /// The file that the server cannot start with.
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
            link: Link::new(&context.pod().ip, listening.client, &account),
            certificates: Certificates::find(&context),
            loaded: CertificateWatch::default(),
            users: Keeper::read(&context),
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

    /// Runs what must happen before the start. None when the pod is asked to stop first.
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
        let wanted = self.advertised();
        let address = wanted.resolve().await;
        let address = address.map_err(|error| waiting(error.to_string(), "Check this pod's LoadBalancer Service."))?;
        self.announced.set(Some((wanted, address)));
        Ok(())
    }

    pub fn advertised(&self) -> Advertised {
        Advertised::wanted(&self.context, self.listening, self.standard)
    }

    /// The client address and the bus port that the server announces.
    pub fn announced(&self) -> anyhow::Result<(SocketAddr, u16)> {
        let (advertised, address) = self.announced.get().context("this pod's address is not known yet")?;
        Ok((address, advertised.ports.bus))
    }

    /// Calls `announce` with the new address and bus port when this pod's Services have changed.
    pub async fn follow_address<F>(&self, announce: impl FnOnce(SocketAddr, u16) -> F) -> anyhow::Result<()>
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let wanted = self.advertised();
        if self.announced.get().is_none_or(|(announced, _)| announced != wanted) {
            let address = wanted.resolve().await?;
            announce(address, wanted.ports.bus).await?;
            tracing::info!("announcing {address}");
            self.announced.set(Some((wanted, address)));
        }
        Ok(())
    }

    /// Setting the same path again makes the server read all three files. Open connections are not affected.
    pub async fn follow_certificate(&self) -> anyhow::Result<()> {
        let Some(certificates) = &self.certificates else { return Ok(()) };
        let reload = async {
            self.set("tls-cert-file", &certificates.certificate.to_string_lossy()).await?;
            tracing::info!("the server has a new certificate");
            Ok(())
        };
        self.loaded.reload_if_changed(Some(certificates), reload).await
    }

    /// Adds the port and the accounts, and returns the password that they have.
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
            // The writes during a full synchronisation must fit, or that starts over for ever.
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

    /// The settings go through a pipe, so the password is on no disk and in no command line.
    pub async fn start(&self, settings: &Settings) -> anyhow::Result<Process> {
        let mut process = Process::spawn(self.command().arg("-").stdin(Stdio::piped()))?;
        let mut input = process.stdin.take().context("the server has no input")?;
        input.write_all(settings.text().as_bytes()).await.context("cannot hand the server its settings")?;
        Ok(process)
    }

    /// Runs `tending` until the server ends or the pod must stop. In that case `farewell` runs before the shutdown.
    /// `group` lists the servers that share their users. None means that the server is to be started again.
    pub async fn supervise(
        &self,
        process: &Process,
        group: impl Fn() -> Vec<Address>,
        tending: impl Future,
        farewell: impl Future,
    ) -> Option<ExitStatus> {
        self.context.set_waiting(Some(waiting("the server is starting", "If this lasts, read the pod's log.")));
        self.users.forget_server().await;
        let answering = async {
            while self.link.run("INFO").await.is_err() {
                tokio::time::sleep(MOMENT).await;
            }
            let peers = self.load_users(group()).await;
            tokio::join!(tending, self.follow_users(peers, group));
        };
        let stopped = async {
            self.context.stopping().await;
            let leaving = async {
                farewell.await;
                let _ = self.keep_users().await;
                self.users.spread().await;
            };
            let _ = tokio::time::timeout(FAREWELL_TIME, leaving).await;
        };
        let restart = tokio::select! {
            _ = process.wait() => None,
            () = answering => None,
            () = stopped => None,
            restart = self.upkeep() => Some(restart),
        };
        self.report(None, false, Some(waiting("the server has stopped", "If this lasts, read the pod's log.")));
        let status = process.terminate(SHUTDOWN_TIME).await;
        self.progress.set(Progress::default());
        self.memory.with(|memory| memory.fit = Fit::Unknown);
        let starts_again = tokio::select! {
            biased;
            () = self.context.stopping() => false,
            starts_again = self.prepare_restart(restart, status) => starts_again,
        };
        (!starts_again).then_some(status)
    }

    async fn prepare_restart(&self, restart: Option<Restart>, status: ExitStatus) -> bool {
        let has_loaded = self.has_loaded.set(false);
        match restart {
            Some(Restart::ShutOut) => tracing::warn!("starting the server again, since it turns its agent away"),
            Some(Restart::Diverged) => {
                tracing::warn!("starting the server again for a new copy, since replica-read-only was off");
                // With a snapshot it would resume where it was.
                let _ = std::fs::remove_file(self.context.path(volume::SNAPSHOT));
            }
            // Only the kernel or a person kills a server, and its files are not the cause.
            None if has_loaded || self.is_sentinel() || status.success() || status.signal() == Some(9) => return false,
            None => {
                let damage = self.find_damage().await;
                self.damage.set(damage);
                return damage.is_some();
            }
        }
        true
    }

    /// Until it has been seen to have read its files.
    pub fn may_be_loading(&self) -> bool {
        !self.is_sentinel() && !self.has_loaded.get()
    }

    pub fn state(&self) -> State {
        self.progress.get().state
    }

    pub fn fit(&self) -> Fit {
        self.memory.with(|memory| memory.fit)
    }

    /// Draws the conclusions from `info`, and has the server act on them before any role is reported.
    pub async fn assess(&self, info: &Info) -> anyhow::Result<()> {
        self.progress.with(|progress| progress.observe(info, Instant::now()));
        // The rights of `default` have waited for this.
        if !info.loading
            && !self.has_loaded.set(true)
            && let Err(error) = self.keep_users().await
        {
            self.complain(&error);
        }
        if self.state() == State::Behind {
            self.memory.with(|memory| memory.fit = Fit::Unknown);
        } else if !info.loading {
            if let Err(error) = self.memory.with(|memory| memory.observe(info)) {
                self.complain(&error);
            }
            let damaged = self.context.path(volume::DAMAGED_FOLDER);
            if info.can_succeed() && damaged.exists() {
                tokio::spawn(async move { remove_folder(&damaged).await });
            }
        }
        self.apply_overrides().await
    }

    pub async fn info(&self) -> anyhow::Result<Info> {
        Ok(Info::parse(&self.link.ask::<String>(&info::COMMAND).await?))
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
