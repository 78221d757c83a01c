//! Runs PgBouncer, points it at the primary, and pauses it while there is none.
//!
//! PgBouncer fails its clients as soon as a login to the server has failed. Only a pause makes them wait instead.

use std::{collections::BTreeMap, convert::Infallible, process::ExitStatus, sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use ashlar_agent::{Context, Driver, Metrics, Operation, Signal};
use ashlar_engine_kit::driver::{CertificateWatch, Server, Shared, ensure_series, waiting};
use ashlar_engine_replication::driver::certificates;
use ashlar_protocol::{Configuration, Outcome, image::ImageCheck};
use async_trait::async_trait;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    process::Command,
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    CONFIG_FILE, NAME, PRIMARY_SERVICE, RUN_FOLDER,
    console::{Console, has},
    files::{self, Files, Route},
    metrics,
};

const TICK: Duration = Duration::from_secs(1);
const SHORT_PAUSE: Duration = Duration::from_millis(5);
/// How long a drain holds the clients if no switchover follows.
const DRAIN_TIME: Duration = Duration::from_secs(8);
/// How long clients are held for want of a primary. The operator may be away, so they then go to the primary's Service.
const HOLD_TIME: Duration = Duration::from_secs(60);
/// How long a restarted container waits for the operator before it uses its saved configuration.
const RESUME_AFTER: Duration = Duration::from_secs(5);
const CHECK_PERIOD: Duration = Duration::from_secs(10);
/// How many checks in a row must fail before that is reported.
const FAILED_CHECKS: u32 = 2;
/// How long a stopping pod goes on serving, until no Service sends it new clients.
const LINGER_TIME: Duration = Duration::from_secs(3);
const STOP_TIME: Duration = Duration::from_secs(20);

struct Pooler {
    context: Context,
    server: Server,
    console: Console,
    parameters: Shared<BTreeMap<String, String>>,
    /// The epoch of the primary that is about to step down, and when that was announced.
    draining: Shared<Option<(i64, Instant)>>,
    /// What PgBouncer has loaded. It is locked while PgBouncer is being changed.
    loaded: tokio::sync::Mutex<Loaded>,
    wake: Notify,
    certificate: CertificateWatch,
}

#[derive(Default)]
struct Loaded {
    configuration: Arc<Configuration>,
    files: Files,
    route: Route,
    /// Whether the route is the primary's Service, and not a pod.
    is_fallback: bool,
    without_primary_since: Option<Instant>,
}

pub fn new(context: Context) -> Result<Arc<dyn Driver>> {
    let run = context.path(RUN_FOLDER);
    Ok(Arc::new(Pooler {
        server: Server::new(NAME, run.clone(), log_error),
        console: Console::new(run),
        parameters: Shared::new(files::read_parameters(&context).context("cannot read pgbouncer.ini")?),
        draining: Shared::default(),
        loaded: Default::default(),
        wake: Notify::new(),
        certificate: CertificateWatch::default(),
        context,
    }))
}

pub async fn check_image(check: ImageCheck) -> Result<()> {
    ensure_series(NAME, "--version", &check.version, 1).await
}

fn log_error(line: &str) -> Option<&str> {
    ["] FATAL ", "] ERROR "].iter().find_map(|level| Some(line.split_once(level)?.1))
}

impl Pooler {
    /// A configuration without a password is that of a pooler whose database has no InstanceSet at the moment.
    fn sent_configuration(&self) -> Option<Arc<Configuration>> {
        self.context.configuration().filter(|configuration| configuration.pooler_password.is_some())
    }

    async fn start(&self) -> Result<()> {
        self.context.set_waiting(Some(waiting("it waits for the operator to name its database", "")));
        let began = Instant::now();
        let mut loaded = self.loaded.lock().await;
        loaded.configuration = loop {
            if let Some(configuration) = self.sent_configuration() {
                break configuration;
            }
            if let Some(saved) = files::saved_configuration(&self.context).filter(|_| began.elapsed() > RESUME_AFTER) {
                loaded.without_primary_since = Instant::now().checked_sub(HOLD_TIME);
                break saved;
            }
            sleep(20 * SHORT_PAUSE).await;
        };
        // Nothing listens here. PgBouncer is paused or has a route before the pod is ready.
        loaded.route.address = "127.0.0.1".into();
        let files = Files::new(&self.context, &loaded.configuration, &self.parameters.get(), &loaded.route)?;
        files.write(&self.context, &Files::default())?;
        loaded.files = files;
        // A container's default limit may be as low as 1,024 files.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
        let mut command = Command::new(NAME);
        self.server
            .spawn(command.arg(files::path(&self.context, CONFIG_FILE)).current_dir(self.context.path(RUN_FOLDER)))?;
        self.server.wait_until_ready(|| async { Ok(self.console.is_paused().await.is_ok()) }).await
    }

    /// Where clients are to go now. None holds them.
    async fn route(&self, loaded: &mut Loaded) -> Option<(Route, bool)> {
        let Some(backend) = loaded.configuration.backend.clone() else {
            self.draining.set(None);
            if loaded.without_primary_since.get_or_insert_with(Instant::now).elapsed() < HOLD_TIME {
                return None;
            }
            let service = (self.context.var(PRIMARY_SERVICE)?, 0);
            let found = timeout(TICK, tokio::net::lookup_host(service)).await.ok().and_then(|found| found.ok()?.next());
            let address = found
                .map(|address| address.ip().to_string())
                .or(loaded.is_fallback.then(|| loaded.route.address.clone()))?;
            return Some((Route { address, ..loaded.route.clone() }, true));
        };
        loaded.without_primary_since = None;
        let is_draining =
            self.draining.get().is_some_and(|(epoch, since)| backend.epoch <= epoch && since.elapsed() < DRAIN_TIME);
        (!is_draining).then_some((Route { address: backend.address, authorities: backend.authorities }, false))
    }

    /// Brings PgBouncer's files and its pause in line with the configuration.
    async fn reconcile(&self) -> Result<()> {
        let loaded = &mut *self.loaded.lock().await;
        loaded.configuration = self.sent_configuration().unwrap_or(loaded.configuration.clone());
        let wanted = self.route(loaded).await;
        let (route, is_fallback) = wanted.clone().unwrap_or((loaded.route.clone(), loaded.is_fallback));
        let leaves_a_pod = route.address != loaded.route.address && !loaded.is_fallback;
        // A pause also gives up the connections that are still being opened to the former primary.
        if wanted.is_none() || leaves_a_pod {
            while !self.console.is_paused().await? {
                self.server.signal(Signal::SIGUSR1);
                sleep(SHORT_PAUSE).await;
            }
        }
        if leaves_a_pod {
            self.console.disconnect_clients_of(&loaded.route.address).await?;
        }
        let files = Files::new(&self.context, &loaded.configuration, &self.parameters.get(), &route)?;
        if files != loaded.files {
            files.write(&self.context, &std::mem::take(&mut loaded.files))?;
            self.console.run("RELOAD").await?;
            loaded.files = files;
        }
        if route.address != loaded.route.address {
            tracing::info!("clients go to {}", route.address);
        }
        loaded.route = route;
        loaded.is_fallback = is_fallback;
        if wanted.is_some() && self.console.is_paused().await? {
            self.console.run("RESUME").await?;
        }
        self.context.set_access(loaded.configuration.access.clone());
        let reload = async { self.console.run("RELOAD").await.map(drop) };
        self.certificate.reload_if_changed(certificates(&self.context).as_ref(), reload).await
    }

    async fn supervise(&self) -> Result<Infallible> {
        let mut configurations = self.context.watch_configuration();
        loop {
            self.server.ensure_running().await?;
            match self.reconcile().await {
                Ok(()) => self.context.set_ready(!self.context.is_stopping()),
                Err(error) => tracing::warn!("cannot change PgBouncer: {error:#}"),
            }
            tokio::select! {
                () = sleep(TICK) => {}
                () = self.wake.notified() => {}
                () = self.server.ended() => {}
                _ = configurations.changed() => {}
            }
        }
    }

    /// Reports a pooler that runs, but through which no client could log in.
    async fn check_logins(&self) -> Infallible {
        let mut failures = FAILED_CHECKS;
        loop {
            let configuration = self.loaded.lock().await.configuration.clone();
            let password = configuration.pooler_password.as_deref().unwrap_or_default();
            let fault = if self.console.is_paused().await.unwrap_or(false) {
                Some(waiting("it holds its clients until the database has a primary", ""))
            } else {
                let result = timeout(CHECK_PERIOD, self.console.try_lookup(password)).await;
                let error = result.unwrap_or_else(|_| Err(anyhow::anyhow!("there is no answer"))).err();
                let remedy = "If this lasts, check that the pooler may reach port 5432 of the database's pods.";
                error.map(|error| waiting(format!("it cannot look up passwords in the database: {error:#}"), remedy))
            };
            failures = if fault.is_some() { failures.saturating_add(1) } else { 0 };
            self.context.set_waiting(fault.filter(|_| failures > FAILED_CHECKS));
            sleep(if failures > FAILED_CHECKS { TICK } else { CHECK_PERIOD }).await;
        }
    }

    async fn drain(&self, epoch: i64) -> Result<()> {
        self.draining.set(Some((epoch, Instant::now())));
        self.reconcile().await?;
        self.wake.notify_one();
        // A session keeps its server until its client leaves, which is not worth waiting for.
        let has_sessions = self.parameters.with(|all| all.get("pool_mode").is_none_or(|mode| mode == "session"));
        while !has_sessions
            && self.console.is_paused().await?
            && self.console.run("SHOW SERVERS").await?.iter().any(|server| has(server, "state", "active"))
        {
            sleep(SHORT_PAUSE).await;
        }
        Ok(())
    }
}

#[async_trait]
impl Driver for Pooler {
    async fn run(&self) -> Result<ExitStatus> {
        let serve = async {
            self.start().await?;
            tokio::select! {
                result = self.supervise() => result,
                never = self.check_logins() => match never {},
            }
        };
        let linger = async {
            self.context.stopping().await;
            self.context.set_ready(false);
            sleep(LINGER_TIME).await;
        };
        tokio::select! {
            Err(error) = serve => return Err(error),
            () = linger => {}
        }
        // PgBouncer lets running transactions end, and then disconnects its clients.
        self.server.signal(Signal::SIGINT);
        if self.server.is_running() {
            let _ = timeout(STOP_TIME, self.server.ended()).await;
        }
        self.server.kill().await;
        Ok(ExitStatus::default())
    }

    async fn operate(&self, operation: Operation) -> Result<Outcome> {
        if !self.server.has_answered() {
            return Ok(Outcome::NotYet("PgBouncer is starting".into()));
        }
        match operation {
            Operation::Drain { epoch } => self.drain(epoch).await?,
            Operation::Reconfigure { parameter } => {
                let (name, value) = parameter.context("no parameter is given")?;
                let before = self.parameters.get();
                self.parameters.with(|all| all.insert(name, value));
                self.reconcile().await.inspect_err(|_| _ = self.parameters.set(before))?;
            }
            other => return Err(other.unsupported()),
        }
        Ok(Outcome::Succeeded(String::new()))
    }

    async fn collect_metrics(&self, metrics: &mut Metrics) -> Result<()> {
        metrics::collect(&self.console, metrics).await
    }
}
