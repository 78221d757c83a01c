//! A persistent connection to one server or Sentinel.

use std::{sync::Arc, time::Duration};

use anyhow::Context as _;
use ashlar_engine_kit::driver::Certificates;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, Pipeline, ToRedisArgs, aio::MultiplexedConnection};

use tokio::net::TcpStream;

use super::{Shared, account::Account};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);

/// Connects on first use, and again after a failure.
pub struct Connection {
    host: String,
    port: u16,
    account: Arc<Account>,
    user: String,
    connection: Shared<Option<MultiplexedConnection>>,
}

impl Connection {
    pub fn new(host: &str, port: u16, account: &Arc<Account>) -> Self {
        let user = account.user.clone();
        Self { host: host.to_owned(), port, account: account.clone(), user, connection: Shared::default() }
    }

    /// Logs in as `default`, which has the same password.
    pub fn into_default(self) -> Self {
        Self { user: "default".into(), ..self }
    }

    /// Sends a command and ignores any reply but an error.
    pub async fn run(&self, command: impl ToRedisArgs) -> anyhow::Result<()> {
        self.ask(command).await
    }

    /// Sends a command and parses its reply.
    pub async fn ask<T: FromRedisValue>(&self, command: impl ToRedisArgs) -> anyhow::Result<T> {
        let mut pipeline = redis::pipe();
        pipeline.add_command(Cmd::new()).arg(command);
        let (reply,) = self.send(&pipeline, RESPONSE_TIMEOUT).await?;
        Ok(reply)
    }

    /// Sends a pipeline. Commands may run twice: if the connection drops, as in a failover, they are sent on a new one.
    pub async fn send<T: FromRedisValue>(&self, commands: &Pipeline, limit: Duration) -> anyhow::Result<T> {
        if let Some(connection) = self.connection.get() {
            match self.send_on(connection, commands, limit).await {
                Err(error) if error.is_connection_dropped() && !error.is_timeout() => {}
                result => return Ok(result?),
            }
        }
        let connection = self.connect().await.with_context(|| format!("cannot log in to {}", self.host))?;
        self.connection.set(Some(connection.clone()));
        Ok(self.send_on(connection, commands, limit).await?)
    }

    async fn send_on<T: FromRedisValue>(
        &self,
        mut connection: MultiplexedConnection,
        commands: &Pipeline,
        limit: Duration,
    ) -> redis::RedisResult<T> {
        connection.set_response_timeout(limit);
        let result = commands.query_async(&mut connection).await;
        if result.as_ref().is_err_and(|error| error.is_io_error() || error.is_unrecoverable_error()) {
            self.connection.set(None);
        }
        result
    }

    async fn connect(&self) -> anyhow::Result<MultiplexedConnection> {
        let limits = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(Some(RESPONSE_TIMEOUT));
        let context = &self.account.context;
        let address = (self.host.as_str(), self.port);
        let mut connection = match Certificates::find(context) {
            None => Client::open(address)?.get_multiplexed_async_connection_with_config(&limits).await?,
            Some(certificates) => {
                let secured = async {
                    let socket = TcpStream::connect(address).await?;
                    socket.set_nodelay(true)?;
                    certificates.connect(socket, self.host == context.pod().ip).await
                };
                let stream = tokio::time::timeout(CONNECT_TIMEOUT, secured).await??;
                let (connection, traffic) =
                    MultiplexedConnection::new_with_config(&Default::default(), stream, limits).await?;
                tokio::spawn(traffic);
                connection
            }
        };
        let mut refusal = anyhow::anyhow!("no password is known");
        for password in self.account.candidates() {
            match redis::cmd("AUTH").arg(&self.user).arg(password).exec_async(&mut connection).await {
                Ok(()) => return Ok(connection),
                Err(error) => refusal = error.into(),
            }
        }
        Err(refusal)
    }
}
