//! Camellia's Redis proxy. The proxy reads its route only at the start, so the driver restarts it when the route
//! changes.

mod backend;

use std::{
    process::{ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::Context as _;
use ashlar_agent::{Context, Driver, Metrics, Process};
use ashlar_protocol::Waiting;
use async_trait::async_trait;
use redis::aio::MultiplexedConnection;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
    time::{Instant, sleep},
};

use self::backend::{Login, Route};

const PORT: u16 = 6380;
const TICK: Duration = Duration::from_secs(1);
/// How long the proxy may fail to use a backend that the driver can reach, before the proxy is restarted.
const BACKEND_FAILURE_TIMEOUT: Duration = Duration::from_secs(10);
const START_TIMEOUT: Duration = Duration::from_secs(120);
const REDISCOVER_EVERY: Duration = Duration::from_secs(30);
/// How long Services take to stop sending clients to a pod that is being deleted.
const DRAIN_TIME: Duration = Duration::from_secs(3);

/// Hash tags that fall into each quarter of a Redis Cluster's hash slots.
const PROBE_TAGS: [&str; 4] = ["b", "c", "d", "a"];

const JAVA_OPTIONS: [&str; 6] = [
    "--add-opens=java.base/java.lang=ALL-UNNAMED",
    "-XX:+UseSerialGC",
    "-Xms16m",
    "-XX:MaxRAMPercentage=50",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:+DisplayVMOutputToStderr",
];

struct Camellia {
    context: Context,
    /// The password at the container's start. A change rolls the pods, so that the proxies do not all restart at once.
    password: String,
    logins: Vec<Login>,
}

pub fn new(context: Context) -> anyhow::Result<Arc<dyn Driver>> {
    let given = |name: &str| context.container_environment().get(name).filter(|value| !value.is_empty()).cloned();
    let password = given("REDIS_DEFAULT_PASSWORD").context("the password of account redis-default is empty")?;
    let user = given("BACKEND_USER").unwrap_or("default".into());
    anyhow::ensure!(!user.contains(':'), "Camellia cannot log in as a user whose name holds a colon");
    let mut logins = Vec::new();
    if let Some(password) = given("BACKEND_PASSWORD") {
        logins.push(Login { user, password });
    }
    logins.push(Login { user: "default".into(), password: password.clone() });
    for login in &logins {
        context.add_secret(&login.password);
    }
    Ok(Arc::new(Camellia { context, password, logins }))
}

#[async_trait]
impl Driver for Camellia {
    async fn run(&self) -> anyhow::Result<ExitStatus> {
        loop {
            let route = tokio::select! {
                route = self.await_backend() => route,
                () = self.context.stopping() => return Ok(ExitStatus::default()),
            };
            let mut process = self.launch(&route)?;
            let mut lines = BufReader::new(process.stderr.take().context("the proxy has no output")?).lines();
            // The proxy's output goes through the agent's log, which masks passwords.
            tokio::spawn(async move {
                while let Ok(Some(line)) = lines.next_line().await {
                    tracing::info!("{line}");
                }
            });
            let exit = tokio::select! {
                status = process.wait() => Some(status),
                () = self.watch(&route) => None,
                () = async { self.context.stopping().await; sleep(DRAIN_TIME).await } => None,
            };
            self.context.set_ready(false);
            process.terminate(5 * TICK).await;
            if self.context.is_stopping() {
                return Ok(ExitStatus::default());
            }
            // The proxy also exits if the backend goes away during its start. That is retried, and is no failure.
            if let Some(status) = exit
                && self.discover().await.is_ok_and(|now| now == route)
            {
                anyhow::bail!("the proxy has ended ({status}); its log has the cause");
            }
        }
    }

    async fn collect_metrics(&self, metrics: &mut Metrics) -> anyhow::Result<()> {
        metrics.set("redis_up", &[], self.context.is_ready().into());
        Ok(())
    }
}

impl Camellia {
    async fn discover(&self) -> Result<Route, Waiting> {
        backend::discover(&self.context, &self.logins).await.map_err(|error| Waiting {
            // Socket errors are left out, because they change from one attempt to the next.
            message: error
                .chain()
                .filter(|cause| !cause.is::<redis::RedisError>() && !cause.is::<std::io::Error>())
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join(": "),
            remedy: "Check that it runs, the serviceRef named redis, and the secretRef of account redis-default."
                .into(),
        })
    }

    async fn await_backend(&self) -> Route {
        loop {
            match self.discover().await {
                Ok(route) => return route,
                Err(reason) => self.context.set_waiting(Some(reason)),
            }
            sleep(TICK).await;
        }
    }

    fn launch(&self, route: &Route) -> anyhow::Result<Process> {
        tracing::info!("starting in front of {}", route.addresses);
        self.context.set_waiting(Some(waiting("the proxy is starting")));
        let mut command = Command::new("java");
        command.args(JAVA_OPTIONS).args(["-cp", "/opt/camellia/lib/*", "Launcher"]);
        command
            .env("CAMELLIA_ROUTE", route.url())
            .env("CAMELLIA_PASSWORD", &self.password)
            .env("CAMELLIA_PORT", PORT.to_string());
        Process::spawn(command.stdin(Stdio::null()).stderr(Stdio::piped()))
    }

    /// Probes the proxy and reports its readiness. Returns when the proxy has to be restarted.
    async fn watch(&self, route: &Route) {
        let started = Instant::now();
        while tokio::net::TcpStream::connect(("127.0.0.1", PORT)).await.is_err() && started.elapsed() < START_TIMEOUT {
            sleep(TICK / 10).await;
        }
        let mut connections = PROBE_TAGS.map(|_| None);
        let mut last_not_at_fault = Instant::now();
        let mut last_discovery = Instant::now();
        loop {
            let probes = PROBE_TAGS.iter().zip(&mut connections).map(|(tag, cached)| self.probe(tag, cached));
            let results = futures::future::join_all(probes).await;
            let all_probes_pass = results.iter().all(Result::is_ok);
            let is_serving = results.iter().any(Result::is_ok);
            let mut backend_problem = None;
            if !all_probes_pass || last_discovery.elapsed() > REDISCOVER_EVERY {
                last_discovery = Instant::now();
                match self.discover().await {
                    Ok(now) if now != *route => return,
                    result => backend_problem = result.err(),
                }
            }
            if all_probes_pass || backend_problem.is_some() {
                last_not_at_fault = Instant::now();
            }
            // A connection through a Service can outlive a switchover, and then ends at a replica.
            let is_on_replica = results
                .iter()
                .any(|result| result.as_ref().is_err_and(|error| error.to_string().contains("read only")));
            if last_not_at_fault.elapsed() > BACKEND_FAILURE_TIMEOUT
                || (is_on_replica && !all_probes_pass && backend_problem.is_none())
            {
                return tracing::warn!("the backend answers, but not through the proxy");
            }
            self.context.set_ready(is_serving);
            self.context.set_waiting(
                (!all_probes_pass).then(|| backend_problem.unwrap_or(waiting("the proxy cannot use its backend"))),
            );
            sleep(if all_probes_pass { 2 * TICK } else { TICK / 2 }).await;
        }
    }

    /// Deletes a key that does not exist. That changes nothing, and only a primary accepts the command.
    async fn probe(&self, tag: &str, cached: &mut Option<MultiplexedConnection>) -> anyhow::Result<()> {
        let mut connection = match cached.take() {
            Some(connection) => connection,
            None => {
                let mut connection = backend::connect(&format!("127.0.0.1:{PORT}")).await?;
                redis::cmd("AUTH").arg(&self.password).exec_async(&mut connection).await?;
                connection
            }
        };
        redis::cmd("DEL")
            .arg(format!("ashlar-probe:{{{tag}}}:{}", self.context.pod().uid))
            .exec_async(&mut connection)
            .await?;
        *cached = Some(connection);
        Ok(())
    }
}

fn waiting(message: &str) -> Waiting {
    Waiting { message: message.into(), remedy: "If this lasts, read the pod's log.".into() }
}
