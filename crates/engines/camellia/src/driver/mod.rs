//! Camellia's Redis proxy. It reads its route once, so the driver starts it again when the route changes.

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
/// How long the proxy may fail to use a backend that answers the driver, before it is started again.
const PATIENCE: Duration = Duration::from_secs(10);
const START_TIME: Duration = Duration::from_secs(120);
const REDISCOVER_EVERY: Duration = Duration::from_secs(30);
/// How long Services take to stop sending clients to a pod that is being deleted.
const DRAIN_TIME: Duration = Duration::from_secs(3);

/// One in each quarter of a cluster's slots.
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
    /// As at the container's start. A new one rolls the pods, so that the proxies do not all restart at once.
    password: String,
    logins: Vec<Login>,
}

pub fn new(context: Context) -> anyhow::Result<Arc<dyn Driver>> {
    let given = |name: &str| context.container_environment().get(name).filter(|value| !value.is_empty()).cloned();
    let password = given("REDIS_DEFAULT_PASSWORD").context("the password of account redis-default is empty")?;
    let user = given("BACKEND_USER").unwrap_or("default".into());
    anyhow::ensure!(!user.contains(':'), "Camellia cannot log in as a user whose name holds a colon");
    let referred = given("BACKEND_PASSWORD").map(|password| Login { user, password });
    let logins: Vec<_> =
        referred.into_iter().chain([Login { user: "default".into(), password: password.clone() }]).collect();
    logins.iter().for_each(|login| context.add_secret(&login.password));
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
            // Our log masks passwords, and Camellia's does not.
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
            // The proxy also ends when the backend goes away while it starts.
            if let Some(status) = exit
                && self.discover().await.is_ok_and(|now| now == route)
            {
                anyhow::bail!("the proxy has ended ({status}); its log has the cause");
            }
        }
    }

    async fn collect_metrics(&self, vitals: &mut Metrics) -> anyhow::Result<()> {
        vitals.set("redis_up", &[], self.context.is_ready().into());
        Ok(())
    }
}

impl Camellia {
    async fn discover(&self) -> Result<Route, Waiting> {
        backend::discover(&self.context, &self.logins).await.map_err(|error| Waiting {
            // The innermost cause is the socket's, and changes from one attempt to the next.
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
        self.context.set_waiting(Some(trouble("the proxy is starting")));
        let mut command = Command::new("java");
        command.args(JAVA_OPTIONS).args(["-cp", "/opt/camellia/lib/*", "Launcher"]);
        command
            .env("CAMELLIA_ROUTE", route.url())
            .env("CAMELLIA_PASSWORD", &self.password)
            .env("CAMELLIA_PORT", PORT.to_string());
        Process::spawn(command.stdin(Stdio::null()).stderr(Stdio::piped()))
    }

    /// Returns when the proxy has to be started again.
    async fn watch(&self, route: &Route) {
        let started = Instant::now();
        while tokio::net::TcpStream::connect(("127.0.0.1", PORT)).await.is_err() && started.elapsed() < START_TIME {
            sleep(TICK / 10).await;
        }
        let mut connections = PROBE_TAGS.map(|_| None);
        let mut last_excused = Instant::now();
        let mut last_discovery = Instant::now();
        loop {
            let probes = PROBE_TAGS.iter().zip(&mut connections).map(|(tag, kept)| self.probe(tag, kept));
            let results = futures::future::join_all(probes).await;
            let is_whole = results.iter().all(Result::is_ok);
            let is_serving = results.iter().any(Result::is_ok);
            let mut obstacle = None;
            if !is_whole || last_discovery.elapsed() > REDISCOVER_EVERY {
                last_discovery = Instant::now();
                match self.discover().await {
                    Ok(now) if now != *route => return,
                    result => obstacle = result.err(),
                }
            }
            if is_whole || obstacle.is_some() {
                last_excused = Instant::now();
            }
            // A connection through a Service can outlast a switchover, and then leads to a replica.
            let is_on_replica =
                results.iter().any(|result| result.as_ref().is_err_and(|it| it.to_string().contains("read only")));
            if last_excused.elapsed() > PATIENCE || (is_on_replica && !is_whole && obstacle.is_none()) {
                return tracing::warn!("the backend answers, but not through the proxy");
            }
            self.context.set_ready(is_serving);
            self.context
                .set_waiting((!is_whole).then(|| obstacle.unwrap_or(trouble("the proxy cannot use its backend"))));
            sleep(if is_whole { 2 * TICK } else { TICK / 2 }).await;
        }
    }

    /// Deleting a key that nobody has changes nothing, and only a primary accepts it.
    async fn probe(&self, tag: &str, kept: &mut Option<MultiplexedConnection>) -> anyhow::Result<()> {
        let mut connection = match kept.take() {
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
        *kept = Some(connection);
        Ok(())
    }
}

fn trouble(message: &str) -> Waiting {
    Waiting { message: message.into(), remedy: "If this lasts, read the pod's log.".into() }
}
