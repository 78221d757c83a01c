//! The agent's connections, over the server's socket.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context as _, Result};
use ashlar_engine_kit::driver::Shared;
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    net::UnixStream,
};
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage, error::SqlState};

/// The agent's own role.
pub const AGENT: &str = "ashlar_agent";
/// The other superusers stand in until the agent's role has been made or repaired.
const ROLES: [&str; 4] = [AGENT, "postgres", "kbadmin", "kbdataprotection"];
/// A connection to `template1` holds up `CREATE DATABASE`, so that is the last resort.
pub const DATABASES: [&str; 2] = ["postgres", "template1"];
/// The login errors that another role or database may avoid.
const BAD_LOGIN: [SqlState; 4] = [
    SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
    SqlState::INSUFFICIENT_PRIVILEGE,
    SqlState::INVALID_CATALOG_NAME,
    SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
];

/// These override whatever `ALTER ROLE` or `ALTER DATABASE` has set. Only a superuser may set all of them, so a role
/// that has lost that attribute is refused.
const OPTIONS: &str = "-c statement_timeout=0 -c lock_timeout=0 -c idle_session_timeout=0 -c search_path=pg_catalog \
                       -c default_transaction_read_only=off -c log_statement=none -c synchronous_commit=on \
                       -c default_transaction_isolation=read\\ committed -c role=none -c exit_on_error=off \
                       -c session_preload_libraries= -c local_preload_libraries=";
const OPTIONS_SINCE_17: &str = "-c transaction_timeout=0 -c event_triggers=off";
/// A statement that waits for a client's lock would hold up every user of the shared connection.
const SHORT_LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '500ms'";

/// A shared connection for short queries, and a source of new connections.
pub struct Session {
    socket: PathBuf,
    data: PathBuf,
    shared: Shared<Option<Arc<Connection>>>,
    /// The last login that worked.
    login: Shared<Login>,
}

#[derive(Clone, Copy, PartialEq)]
struct Login {
    role: &'static str,
    database: &'static str,
}

const OWN_LOGIN: Login = Login { role: AGENT, database: DATABASES[0] };

pub struct Connection(Client);

/// The server runs, and lets in none of the superusers that the agent knows.
#[derive(Debug, thiserror::Error)]
#[error("the agent cannot log in as any of {roles}: {0}", roles = ROLES.join(", "))]
pub struct LockedOut(String);

impl Session {
    pub fn new(socket: PathBuf, data: PathBuf) -> Self {
        Self { socket, data, shared: Shared::default(), login: Shared::new(OWN_LOGIN) }
    }

    /// Opens a new connection, for statements that may take long and must hold nothing else up.
    pub async fn connect(&self) -> Result<Connection> {
        let last = self.login.get();
        let all = DATABASES.map(|database| ROLES.map(|role| Login { role, database }));
        let logins = Vec::from_iter([last].into_iter().chain(all.into_iter().flatten().filter(|login| *login != last)));
        let mut refusal = None;
        for login in logins {
            match self.open(login.role, login.database).await {
                Ok(connection) => {
                    self.login.set(login);
                    return Ok(connection);
                }
                Err(error) if code(&error).is_some_and(|code| BAD_LOGIN.contains(code)) => {
                    refusal.get_or_insert(with_server_message(error).to_string());
                }
                Err(error) => return Err(with_server_message(error)),
            }
        }
        Err(LockedOut(refusal.unwrap_or_default()).into())
    }

    pub async fn connect_to(&self, database: &str) -> Result<Connection> {
        self.open(self.role(), database).await.map_err(with_server_message)
    }

    /// The superuser that could last log in.
    pub fn role(&self) -> &'static str {
        self.login.get().role
    }

    pub fn has_own_login(&self) -> bool {
        self.login.get() == OWN_LOGIN
    }

    pub async fn return_to_own_login(&self) -> Result<()> {
        let connection = self.open(OWN_LOGIN.role, OWN_LOGIN.database).await.map_err(with_server_message)?;
        self.shared.set(Some(Arc::new(connection)));
        self.login.set(OWN_LOGIN);
        Ok(())
    }

    /// Clients that are superusers can take all of `max_connections`. A WAL sender counts against `max_wal_senders`
    /// instead, and runs SQL too.
    async fn open(&self, role: &str, database: &str) -> Result<Connection> {
        let version = fs::read_to_string(self.data.join("PG_VERSION")).unwrap_or_default();
        let newer = if version.trim().parse().is_ok_and(|major: u32| major >= 17) { OPTIONS_SINCE_17 } else { "" };
        let mut config = Config::new();
        config.host_path(&self.socket).user(role).dbname(database).application_name("ashlar-agent");
        config.options(format!("{OPTIONS} {newer}"));
        match config.connect(NoTls).await {
            Ok((client, connection)) => {
                tokio::spawn(connection);
                Ok(Connection(client))
            }
            Err(error) if error.code() == Some(&SqlState::TOO_MANY_CONNECTIONS) => {
                let (client, connection) = config.connect_raw(wal_sender(&self.socket).await?, NoTls).await?;
                tokio::spawn(connection);
                Ok(Connection(client))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Returns the last row. Somebody may have ended the shared connection, so a new one is tried after a failure.
    pub async fn row<const N: usize>(&self, query: &str) -> Result<[String; N]> {
        if let Some(shared) = self.shared.get()
            && let Ok(row) = shared.row(query).await
        {
            return Ok(row);
        }
        // A connection whose role has lost its rights still answers some queries, and would hide the lockout.
        let forget = |error: &anyhow::Error| {
            if error.is::<LockedOut>() {
                self.shared.set(None);
            }
        };
        let connection = Arc::new(self.connect().await.inspect_err(forget)?);
        self.shared.set(Some(connection.clone()));
        connection.row(query).await
    }

    pub async fn is_true(&self, condition: &str) -> Result<bool> {
        Ok(self.row(&format!("SELECT {condition}")).await? == ["t"])
    }

    /// Deserializes each row by the names of its columns.
    pub async fn rows<T: DeserializeOwned>(&self, query: &str) -> Result<Vec<T>> {
        parse_rows(self.row(&format!("{SHORT_LOCK_TIMEOUT}; {}", as_json(query))).await?)
    }

    /// Commits without waiting for a standby, since no standby may be able to log in without this change.
    pub async fn repair(&self, statements: &str) -> Result<()> {
        self.row::<0>(&format!("{SHORT_LOCK_TIMEOUT}; SET LOCAL synchronous_commit = local; {statements}"))
            .await
            .map(drop)
    }
}

impl Connection {
    /// NULL is empty, and so is every value if there is no row.
    pub async fn row<const N: usize>(&self, query: &str) -> Result<[String; N]> {
        let messages = self.0.simple_query(query).await.map_err(|error| with_server_message(error.into()))?;
        let row = messages
            .iter()
            .rev()
            .find_map(|message| if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None });
        Ok(std::array::from_fn(|index| row.and_then(|row| row.try_get(index).ok()?).unwrap_or_default().into()))
    }

    pub async fn rows<T: DeserializeOwned>(&self, query: &str) -> Result<Vec<T>> {
        parse_rows(self.row(&as_json(query)).await?)
    }

    pub async fn run(&self, statements: &str) -> Result<()> {
        self.0.batch_execute(statements).await.map_err(|error| with_server_message(error.into()))
    }
}

pub fn as_json(query: &str) -> String {
    format!("SELECT coalesce(json_agg(r), '[]') FROM ({query}) r")
}

fn parse_rows<T: DeserializeOwned>([json]: [String; 1]) -> Result<Vec<T>> {
    serde_json::from_str(&json).context("cannot understand the server's answer")
}

/// Connects as a WAL sender. The client library cannot ask for that, so this adds the parameter to its startup message.
async fn wal_sender(folder: &Path) -> io::Result<DuplexStream> {
    let mut server = UnixStream::connect(folder.join(".s.PGSQL.5432")).await?;
    let (near, mut client) = tokio::io::duplex(16 << 10);
    tokio::spawn(async move {
        let mut message = vec![0; (client.read_u32().await? as usize).saturating_sub(4)];
        client.read_exact(&mut message).await?;
        // An empty name ends the parameters.
        message.pop();
        message.extend(b"replication\0database\0\0");
        server.write_u32(message.len() as u32 + 4).await?;
        server.write_all(&message).await?;
        tokio::io::copy_bidirectional(&mut client, &mut server).await
    });
    Ok(near)
}

fn code(error: &anyhow::Error) -> Option<&SqlState> {
    error.downcast_ref::<tokio_postgres::Error>()?.code()
}

pub fn with_server_message(error: anyhow::Error) -> anyhow::Error {
    let refusal = error.downcast_ref::<tokio_postgres::Error>().and_then(tokio_postgres::Error::as_db_error);
    refusal.map(|refusal| anyhow::anyhow!("{}", refusal.message())).unwrap_or(error)
}
