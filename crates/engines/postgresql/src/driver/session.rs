//! The agent's connections, over the server's socket.

use std::{
    fmt, fs, io,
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
/// The refusals that another role or database may get around.
const BAD_LOGIN: [SqlState; 4] = [
    SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
    SqlState::INSUFFICIENT_PRIVILEGE,
    SqlState::INVALID_CATALOG_NAME,
    SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
];

/// What `ALTER ROLE` or `ALTER DATABASE` may have set does not reach the agent. Only a superuser may set all of these,
/// so a role that is none any more is refused.
const OPTIONS: &str = "-c statement_timeout=0 -c lock_timeout=0 -c idle_session_timeout=0 -c search_path=pg_catalog \
                       -c default_transaction_read_only=off -c log_statement=none -c synchronous_commit=on \
                       -c default_transaction_isolation=read\\ committed -c role=none -c exit_on_error=off \
                       -c session_preload_libraries= -c local_preload_libraries=";
const OPTIONS_SINCE_17: &str = "-c transaction_timeout=0 -c event_triggers=off";
/// All users of the kept connection would wait with a statement that waits for a client's lock.
const BRIEF_WAIT: &str = "SET LOCAL lock_timeout = '500ms'";

pub struct Session {
    socket: PathBuf,
    data: PathBuf,
    kept: Shared<Option<Arc<Connection>>>,
    /// The last that worked.
    login: Shared<Login>,
}

#[derive(Clone, Copy, PartialEq)]
struct Login {
    role: &'static str,
    database: &'static str,
}

const OWN_LOGIN: Login = Login { role: AGENT, database: DATABASES[0] };

pub struct Connection(Client);

/// The server runs, and lets no superuser in that the agent knows.
#[derive(Debug)]
pub struct LockedOut(String);

impl fmt::Display for LockedOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the agent cannot log in as any of {}: {}", ROLES.join(", "), self.0)
    }
}

impl std::error::Error for LockedOut {}

impl Session {
    pub fn new(socket: PathBuf, data: PathBuf) -> Self {
        Self { socket, data, kept: Shared::default(), login: Shared::new(OWN_LOGIN) }
    }

    /// For what may take long, and must hold nothing else up.
    pub async fn connect(&self) -> Result<Connection> {
        let last = self.login.get();
        let all = DATABASES.map(|database| ROLES.map(|role| Login { role, database }));
        let logins = Vec::from_iter([last].into_iter().chain(all.into_iter().flatten().filter(|it| *it != last)));
        let mut refusal = None;
        for login in logins {
            match self.open(login.role, login.database).await {
                Ok(connection) => {
                    self.login.set(login);
                    return Ok(connection);
                }
                Err(error) if code(&error).is_some_and(|code| BAD_LOGIN.contains(code)) => {
                    refusal.get_or_insert(explain(error).to_string());
                }
                Err(error) => return Err(explain(error)),
            }
        }
        Err(LockedOut(refusal.unwrap_or_default()).into())
    }

    pub async fn connect_to(&self, database: &str) -> Result<Connection> {
        self.open(self.role(), database).await.map_err(explain)
    }

    /// The superuser that could last log in.
    pub fn role(&self) -> &'static str {
        self.login.get().role
    }

    pub fn has_own_login(&self) -> bool {
        self.login.get() == OWN_LOGIN
    }

    pub async fn return_to_own_login(&self) -> Result<()> {
        let connection = self.open(OWN_LOGIN.role, OWN_LOGIN.database).await.map_err(explain)?;
        self.kept.set(Some(Arc::new(connection)));
        self.login.set(OWN_LOGIN);
        Ok(())
    }

    /// Clients that are superusers can take all of `max_connections`. A WAL sender counts against `max_wal_senders`
    /// instead, and runs SQL too.
    async fn open(&self, role: &str, database: &str) -> Result<Connection> {
        let version = fs::read_to_string(self.data.join("PG_VERSION")).unwrap_or_default();
        let newer = if version.trim().parse().is_ok_and(|it: u32| it >= 17) { OPTIONS_SINCE_17 } else { "" };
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

    /// The last row. Somebody may have ended the kept connection, so a second one is tried.
    pub async fn row<const N: usize>(&self, query: &str) -> Result<[String; N]> {
        if let Some(kept) = self.kept.get()
            && let Ok(row) = kept.row(query).await
        {
            return Ok(row);
        }
        // One whose role has lost its rights still answers some queries, and would hide that the agent is locked out.
        let forget = |error: &anyhow::Error| {
            if error.is::<LockedOut>() {
                self.kept.set(None);
            }
        };
        let connection = Arc::new(self.connect().await.inspect_err(forget)?);
        self.kept.set(Some(connection.clone()));
        connection.row(query).await
    }

    pub async fn holds(&self, condition: &str) -> Result<bool> {
        Ok(self.row(&format!("SELECT {condition}")).await? == ["t"])
    }

    /// Each row, by the names of its columns.
    pub async fn rows<T: DeserializeOwned>(&self, query: &str) -> Result<Vec<T>> {
        parse_rows(self.row(&format!("{BRIEF_WAIT}; {}", as_json(query))).await?)
    }

    /// Waits for no standby, since none may be able to log in without the change.
    pub async fn repair(&self, statements: &str) -> Result<()> {
        self.row::<0>(&format!("{BRIEF_WAIT}; SET LOCAL synchronous_commit = local; {statements}")).await.map(drop)
    }
}

impl Connection {
    /// NULL is empty, and so is every value if there is no row.
    pub async fn row<const N: usize>(&self, query: &str) -> Result<[String; N]> {
        let messages = self.0.simple_query(query).await.map_err(|error| explain(error.into()))?;
        let row =
            messages.iter().rev().find_map(|it| if let SimpleQueryMessage::Row(row) = it { Some(row) } else { None });
        Ok(std::array::from_fn(|index| row.and_then(|row| row.try_get(index).ok()?).unwrap_or_default().into()))
    }

    pub async fn rows<T: DeserializeOwned>(&self, query: &str) -> Result<Vec<T>> {
        parse_rows(self.row(&as_json(query)).await?)
    }

    pub async fn run(&self, statements: &str) -> Result<()> {
        self.0.batch_execute(statements).await.map_err(|error| explain(error.into()))
    }
}

pub fn as_json(query: &str) -> String {
    format!("SELECT coalesce(json_agg(r), '[]') FROM ({query}) r")
}

fn parse_rows<T: DeserializeOwned>([json]: [String; 1]) -> Result<Vec<T>> {
    serde_json::from_str(&json).context("cannot understand the server's answer")
}

/// The client library cannot ask for a WAL sender, so its startup message gets the parameter on the way.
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

fn explain(error: anyhow::Error) -> anyhow::Error {
    let refusal = error.downcast_ref::<tokio_postgres::Error>().and_then(tokio_postgres::Error::as_db_error);
    refusal.map(|refusal| anyhow::anyhow!("{}", refusal.message())).unwrap_or(error)
}
