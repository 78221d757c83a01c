//! An application: it writes numbered keys, and remembers which were acknowledged.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ashlar_e2e::eventually;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::{AsyncConnectionConfig, Cmd, ConnectionInfo, FromRedisValue, IntoConnectionInfo, RedisConnectionInfo};
use tokio::time::{sleep, timeout};

const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_KEYS: u64 = 500_000;

/// How a client finds the server that takes writes.
#[derive(Clone)]
pub enum Route {
    /// One server, a Service or a proxy.
    Direct,
    Cluster,
    Sentinel {
        name: String,
        password: String,
    },
}

#[derive(Clone)]
pub struct Target {
    pub host: String,
    pub port: u16,
    pub password: String,
    pub route: Route,
    /// For TLS. Every server must have a certificate for `host`.
    pub authorities: Option<String>,
}

#[derive(Clone)]
pub enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    pub async fn ask<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T> {
        let reply = match self {
            Self::Single(connection) => connection.req_packed_command(command),
            Self::Cluster(connection) => connection.req_packed_command(command),
        };
        Ok(T::from_redis_value(timeout(5 * TIMEOUT, reply).await??.extract_error()?)?)
    }
}

fn address(host: &str, port: u16, password: &str) -> Result<ConnectionInfo> {
    Ok((host, port).into_connection_info()?.set_redis_settings(RedisConnectionInfo::default().set_password(password)))
}

impl Target {
    async fn connect_to(&self, host: &str, port: u16, password: &str) -> Result<Connection> {
        let limits =
            AsyncConnectionConfig::new().set_connection_timeout(Some(TIMEOUT)).set_response_timeout(Some(TIMEOUT));
        let Some(authorities) = &self.authorities else {
            let client = redis::Client::open(address(host, port, password)?)?;
            return Ok(Connection::Single(client.get_multiplexed_async_connection_with_config(&limits).await?));
        };
        let stream = timeout(TIMEOUT, crate::tls::connect((host, port), &self.host, authorities)).await??;
        let login = RedisConnectionInfo::default().set_password(password);
        let (connection, traffic) = MultiplexedConnection::new_with_config(&login, stream, limits).await?;
        tokio::spawn(traffic);
        Ok(Connection::Single(connection))
    }

    pub fn new(host: String, port: u16, password: &str, route: Route) -> Self {
        Self { host, port, password: password.into(), route, authorities: None }
    }

    pub async fn connect(&self) -> Result<Connection> {
        let own = address(&self.host, self.port, &self.password)?;
        match &self.route {
            Route::Direct => self.connect_to(&self.host, self.port, &self.password).await,
            Route::Cluster => {
                let client = ClusterClientBuilder::new([own]).connection_timeout(TIMEOUT).response_timeout(TIMEOUT);
                Ok(Connection::Cluster(
                    client.retries(3).max_retry_wait(200).min_retry_wait(50).build()?.get_async_connection().await?,
                ))
            }
            Route::Sentinel { name, password } => {
                let mut sentinel = self.connect_to(&self.host, self.port, password).await?;
                let (host, port): (String, u16) =
                    sentinel.ask(redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name)).await?;
                self.connect_to(&host, port, &self.password).await
            }
        }
    }

    pub async fn ask<T: FromRedisValue>(&self, words: &[&str]) -> Result<T> {
        self.connect().await?.ask(Cmd::new().arg(words)).await
    }
}

/// Writes keys, and remembers when each was acknowledged.
#[derive(Clone, Default)]
pub struct Writes {
    next: Cell<u64>,
    /// How often a write or a connection has failed in `write_during`.
    pub failures: Cell<u64>,
    acknowledged: RefCell<BTreeMap<u64, Instant>>,
}

impl Writes {
    fn take_number(&self) -> u64 {
        self.next.replace(self.next.get() + 1)
    }

    async fn write_one(&self, connection: &mut Connection, number: u64) -> Result<()> {
        connection.ask::<()>(redis::cmd("SET").arg(format!("key:{number}")).arg(number)).await?;
        self.acknowledged.borrow_mut().insert(number, Instant::now());
        Ok(())
    }

    /// Returns once at least `count` more writes are acknowledged.
    pub async fn write(&self, target: &Target, count: usize) -> Result<()> {
        let goal = self.acknowledged.borrow().len() + count;
        eventually("writes to be acknowledged", 120, async || {
            let connection = target.connect().await?;
            let writer = async |mut connection| {
                while self.acknowledged.borrow().len() < goal {
                    self.write_one(&mut connection, self.take_number()).await?;
                }
                Ok(())
            };
            futures::future::try_join_all((0..count.min(16)).map(|_| writer(connection.clone()))).await.map(drop)
        })
        .await
    }

    /// Keeps writing for as long as `work` takes. A write that fails is repeated, so any one shard can cause a pause.
    pub async fn write_during<T>(&self, target: &Target, work: impl Future<Output = Result<T>>) -> Result<T> {
        let writing = async {
            let mut number = self.take_number();
            while number < MAX_KEYS {
                if let Ok(mut connection) = target.connect().await {
                    while number < MAX_KEYS && self.write_one(&mut connection, number).await.is_ok() {
                        number = self.take_number();
                        sleep(Duration::from_millis(2)).await;
                    }
                }
                self.failures.update(|count| count + 1);
                sleep(Duration::from_millis(100)).await;
            }
        };
        self.write(target, 100).await?;
        tokio::select! {
            result = work => result,
            () = writing => anyhow::bail!("the work outlasted {MAX_KEYS} writes"),
        }
    }

    /// The longest time between two acknowledgements since `start`.
    pub fn longest_pause(&self, start: Instant) -> Duration {
        let acknowledged = self.acknowledged.borrow();
        let times: Vec<_> =
            [start].into_iter().chain(acknowledged.values().copied().filter(|time| *time > start)).collect();
        times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(start.elapsed())
    }

    /// Fails unless every acknowledged key has its value.
    pub async fn check(&self, target: &Target) -> Result<()> {
        let numbers: Vec<u64> = self.acknowledged.borrow().keys().copied().collect();
        ensure!(!numbers.is_empty(), "nothing was written");
        let lost = eventually("every key to be read", 120, async || {
            let connection = target.connect().await?;
            let mut lost = Vec::new();
            for batch in numbers.chunks(200) {
                let read = async |number| {
                    connection.clone().ask::<Option<u64>>(redis::cmd("GET").arg(format!("key:{number}"))).await
                };
                let values = futures::future::try_join_all(batch.iter().map(read)).await.context("reading")?;
                lost.extend(
                    batch
                        .iter()
                        .zip(values)
                        .filter(|(number, value)| *value != Some(**number))
                        .map(|(number, _)| *number),
                );
            }
            Ok(lost)
        })
        .await?;
        ensure!(
            lost.is_empty(),
            "{} of {} acknowledged keys are lost, from key:{}",
            lost.len(),
            numbers.len(),
            lost[0]
        );
        println!("read back all {} acknowledged keys", numbers.len());
        Ok(())
    }
}
